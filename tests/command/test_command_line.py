import os
import re
import subprocess

import pytest
from harness import CELL, NOX, NOXFILE, ORCHESTRATOR, PASSING, posix_only

from orchestrator.cli.commands import COMMANDS, command_parser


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
