import json
import os
import re
import subprocess

import pytest
from harness import CELL, NOX, NOXFILE, ORCHESTRATOR, PASSING, posix_only

from orchestrator.cli.main import COMMANDS, command_parser


@pytest.mark.parametrize("name", COMMANDS)
def test_each_help_is_short_and_has_an_example(name):
    text = command_parser(name).format_help()
    assert len(text.splitlines()) <= 40
    assert f"orchestrator {name}" in text.partition("example:")[2]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["rnu"], "did you mean 'run'"),
        (["run", "-k", "x"], "pytest's options go after --"),
        (["run", "--shard", "0/2"], "I from 1 to N"),
        (["run", "--fail"], "does not take --fail"),
        (["run", "--group", "paralel"], "did you mean 'parallel'"),
        (["run", "--timings", "absent.json"], "no such file"),
        (["run", "--out", "matrices/m.toml"], "is a file"),
    ],
)
def test_bad_usage_is_one_message(project, args, message):
    project.matrix()
    result = project.cli(*args).expect(2)
    assert (message in result.stderr, result.stdout) == (True, "")


def test_outside_a_project_it_points_to_init(project):
    assert "orchestrator init" in project.cli("list").expect(2).stderr


@posix_only
@pytest.mark.parametrize(
    ("command", "line"), [(ORCHESTRATOR, "orchestrator run m-"), (NOX, "nox -s m-")]
)
def test_session_names_complete(project, tmp_path, command, line):
    project.matrix()
    project.write("noxfile.py", NOXFILE)
    env = {"_ARGCOMPLETE": "1", "COMP_LINE": line, "COMP_POINT": str(len(line))}
    env["_ARGCOMPLETE_STDOUT_FILENAME"] = str(tmp_path / "words")
    project.call(*command, env=env).expect(0)
    assert {CELL, f"{CELL}-parallel"} <= set((tmp_path / "words").read_text().split("\v"))
    assert "orchestrator" in project.cli("completion", "bash").expect(0).stdout


@posix_only
def test_a_terminal_gets_live_progress(project):
    project.matrix()
    project.write("test_a.py", f"import time\n{PASSING}def test_slow(): time.sleep(2)")
    screen, terminal = os.openpty()
    env = {**project.env, "TERM": "xterm", "COLUMNS": "100"}
    with subprocess.Popen(
        [*ORCHESTRATOR, "run"], cwd=project.root, env=env, stderr=terminal
    ) as run:
        os.close(terminal)
        shown = b""
        while b"PASSED" not in shown:
            shown += os.read(screen, 4096)
        assert run.wait() == 0
    os.close(screen)
    assert re.search(rb"\x1b\[.*1 done, 2 found so far", shown)


def without_a_reader(project, command, descriptors, how):
    """Run a command whose descriptors are closed, or are pipes that nobody reads."""

    def spoil():
        reading, writing = os.pipe()
        os.close(reading)
        for descriptor in descriptors:
            os.close(descriptor) if how == "closed" else os.dup2(writing, descriptor)

    env = {**project.env, "GITHUB_ACTIONS": "true"}  # so that a run writes to both streams
    options = {"cwd": project.root, "env": env, "capture_output": True, "text": True}
    return subprocess.run(command, preexec_fn=spoil, timeout=300, **options)


@posix_only
@pytest.mark.parametrize(
    ("command", "descriptors", "how"),
    [
        ([*ORCHESTRATOR, "run"], [0, 1, 2], "closed"),
        ([*ORCHESTRATOR, "run"], [1, 2], "cut"),
        ([*NOX, "-s", "m", "--"], [0, 2], "closed"),
        ([*NOX, "-s", "m", "--"], [1, 2], "cut"),
    ],
)
def test_streams_without_a_reader_change_no_verdict(project, command, descriptors, how):
    project.matrix("threads = 1")
    project.write("noxfile.py", NOXFILE)
    for code, verdict in enumerate(["passed", "failed"]):
        project.write("test_a.py", f"def test_a(): assert {verdict!r} == 'passed'")
        done = without_a_reader(project, [*command, "--out", verdict], descriptors, how)
        record = json.loads((project.root / verdict / "report.json").read_text())
        assert (done.returncode, record["verdict"]) == (code, verdict)


@posix_only
@pytest.mark.parametrize("how", ["closed", "cut"])
def test_streams_without_a_reader_change_no_exit_code(project, how):
    project.matrix()
    for words, code in [("list", 0), ("check", 0), ("--help", 0), ("show nothing", 2)]:
        done = without_a_reader(project, [*ORCHESTRATOR, *words.split()], [1, 2], how)
        assert done.returncode == code, words
    assert without_a_reader(project, [*ORCHESTRATOR, "check"], [2], how).stdout == ""


@posix_only
def test_no_file_takes_the_place_of_a_closed_stream(project):
    project.matrix()
    probe = "import os; print([os.path.samestat(os.fstat(n), os.stat(os.devnull)) for n in (0, 2)])"
    command = [*ORCHESTRATOR, "exec", CELL, "--", "python", "-c", probe]
    assert without_a_reader(project, command, [0, 2], "closed").stdout == "[True, True]\n"
