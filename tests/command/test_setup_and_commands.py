"""`[[setup]]` commands and `command` groups."""

import os

import psutil
import pytest
from harness import CELL, PASSING, posix_only, wait_for
from packages import pyproject

MAKE = """
    import os, pathlib, sys
    print("compiling for", os.environ.get("FLAVOUR"))
    source = pathlib.Path("source.txt").read_text()
    if source == "broken":
        sys.exit("syntax error in source.txt")
    pathlib.Path("built.txt").write_text(source + os.environ.get("FLAVOUR", ""))
"""


def test_setup_runs_when_its_inputs_or_outputs_change_and_its_failure_runs_no_test(project):
    project.matrix('setup = [{ run = ["python", "make.py"], inputs = ["*source.txt"] }]')
    project.write("make.py", MAKE)
    project.write("source.txt", "one")
    project.write("pyproject.toml", pyproject("demo"))  # which the output makes stale
    project.write("demo.py")
    project.write(
        "test_a.py",
        "from pathlib import Path\n"
        "def test_built(): assert Path('built.txt').read_text() == Path('source.txt').read_text()",
    )

    def setup_outcome():
        return project.run().expect(0).cell["setup"][0]["outcome"]

    first = project.run().expect(0)
    assert "compiling for" in first.cell["setup"][0]["output"]
    assert setup_outcome() == "skipped"
    (project.root / "built.txt").unlink()
    assert setup_outcome() == "passed"

    project.write("source.txt", "broken")
    failed = project.run().expect(1)
    assert (failed.cell["tests"], failed.cell.get("workers", [])) == ([], [])
    assert "setup failed: python make.py" in failed.problems
    assert "syntax error in source.txt" in failed.stderr
    assert failed.junit.find("testsuite").get("errors") == "1"

    project.write("source.txt", "two")
    replayed = project.reporting("repro", first.out, CELL).expect(0)
    assert replayed.cell["setup"][0]["outcome"] == "passed"


@posix_only
def test_setup_is_skipped_only_while_it_is_known_to_be_done(own_project):
    project = own_project
    project.matrix('setup = [{ run = ["python", "spec/make.py"], inputs = ["spec"] }]')
    project.write(
        "spec/make.py",
        """
        import os, pathlib, sysconfig
        source = pathlib.Path("spec/linked/value.txt")
        text = source.read_text() + os.environ.get("SUFFIX", "")
        pathlib.Path(sysconfig.get_path("purelib"), "made.txt").write_text(text)
        if text == "first":
            source.write_text("saved meanwhile")
        """,
    )
    project.write(
        "test_a.py",
        """
        import os, pathlib, sysconfig
        def test_made():
            assert pathlib.Path(sysconfig.get_path("purelib"), "made.txt").read_text() == os.environ["WANTED"]
        """,
    )
    project.write("real/value.txt", "first")
    (project.root / "spec/linked").symlink_to("../real")
    (project.root / "spec/.#make.py").symlink_to("nowhere")

    def outcome(wanted, *args, **env):
        return (
            project.run(*args, env={"WANTED": wanted, **env}).expect(0).cell["setup"][0]["outcome"]
        )

    assert outcome("first") == "passed"
    assert [outcome("saved meanwhile") for _ in range(2)] == ["passed", "skipped"]
    assert outcome("saved meanwhile", "--refresh") == "passed"
    assert outcome("saved meanwhile!", SUFFIX="!") == "passed"


@pytest.mark.exhaustive
def test_cells_and_runs_do_not_trample_each_others_setup(project):
    project.matrix(
        'setup = [{ run = ["python", "make.py"] }]\nenv.FLAVOUR = "{flavour}"\nthreads = 1',
        axes='flavour = ["a", "b", "c"]',
    )
    project.write("make.py", MAKE)
    project.write("source.txt")
    project.write(
        "test_a.py",
        """
        import os, pathlib, time
        def test_own_build():
            time.sleep(0.5)
            assert pathlib.Path("built.txt").read_text() == os.environ["FLAVOUR"]
        """,
    )
    runs = [project.start("--where", f"flavour={which}", "-j2") for which in ("a,b", "c")]
    cells = [cell for run in runs for cell in project.finish(*run).expect(0).record["cells"]]
    assert [len(cell["tests"]) for cell in cells] == [1, 1, 1]


def test_a_command_is_one_entry_with_a_timeout_retries_and_clean_up(project):
    project.matrix(
        """
        groups.good.command = ["python", "-c", "import pytest, os; print(os.environ['WORD'])"]
        groups.good.env.WORD = "a b; $c"
        groups.bad.command = ["python", "-c", "print('it broke'); exit(4)"]
        groups.second_time = { command = ["python", "second_time.py"], retries = 1 }
        groups.stuck = { command = ["python", "stuck.py"], timeout = 3 }
        """
    )
    project.write("test_a.py", PASSING)
    project.write(
        "second_time.py", "import os; exit(0 if os.path.isdir('x') else os.mkdir('x') or 1)"
    )
    project.write(
        "stuck.py",
        """
        import pathlib, subprocess, sys
        child = subprocess.Popen([sys.executable, "-Sc", "import time; time.sleep(99)"])
        pathlib.Path("pid").write_text(str(child.pid))
        child.wait()
        """,
    )
    result = project.run("-j3").expect(1)
    assert result.outcomes == {
        "test_ok": "passed",
        "good": "passed",
        "bad": "failed",
        "second_time": "flaky",
        "stuck": "timeout",
    }
    assert "exit code 4" in result.tests["bad"]["message"]
    assert "it broke" in result.stderr
    assert any("a b; $c" in log.read_text() for log in result.out.glob("workers/*-good.log"))
    wait_for(lambda: not psutil.pid_exists(int((project.root / "pid").read_text())))

    chosen = ("--group", "good", "--group", "second_time")
    shards = [project.run("--shard", f"{n}/2", *chosen).expect(0) for n in (1, 2)]
    assert sorted(name for shard in shards for name in shard.outcomes) == ["good", "second_time"]


def test_setup_that_had_nothing_to_do_is_not_taken_for_done(project):
    project.matrix('setup = [{ run = ["python", "make.py"], inputs = ["make.py"] }]')
    project.write("make.py", "import os\nos.path.exists('made') or open('made', 'w').close()")
    project.write("test_a.py", "def test_a(): open('made').close()")
    made = project.write("made")
    project.run().expect(0)
    made.unlink()
    project.run().expect(0)


def test_setup_cannot_replace_a_version_that_the_matrix_names(project):
    from orchestrator.environments.uv.tools import uv_path

    setup = f"setup = [{{ run = {[uv_path(), 'pip', 'install', 'six==1.17.0']} }}]"
    project.write("test_a.py", "def test_a(): pass")
    project.matrix(f'deps = ["six==1.16.0"]\n{setup}')
    assert "after setup, the cell asks for six==1.16.0" in project.run().expect(1).problems
    project.matrix(f'deps = ["six"]\nconstraints = ["six<1.17"]\n{setup}')
    assert project.run().expect(0).cell["packages"]["six"] == "1.17.0"


@posix_only
def test_setup_runs_again_for_a_variable_in_a_package_or_an_output_of_the_same_date(project):
    project.matrix('setup = [{ run = ["python", "-Bm", "tools.make"], inputs = ["tools"] }]')
    project.write("tools/__init__.py")
    project.write("tools/make.py", "import os\nopen('made', 'w').write(os.environ['LEVEL'])")
    project.write("test_a.py", "def test_a(): assert open('made').read() == '2'")
    project.run(env={"LEVEL": "1"}).expect(1)
    project.run(env={"LEVEL": "2"}).expect(0)
    made = project.root / "made"
    date = made.stat().st_mtime_ns
    made.write_text("3")
    os.utime(made, ns=(date, date))
    project.run(env={"LEVEL": "2"}).expect(0)


def test_the_runs_own_files_are_no_output_of_setup(project):
    project.matrix('setup = [{ run = ["python", "-V"], inputs = ["test_a.py"] }]')
    project.write("test_a.py", PASSING)
    for out in (project.root / "first", project.root / "second"):
        result = project.cli("run", "--out", out, out=out).expect(0)
        assert result.cell["setup"][0]["outcome"] == "passed"


def test_a_command_does_not_make_up_for_a_suite_of_which_nothing_ran(project):
    command = 'groups.smoke.command = ["python", "-V"]'
    project.matrix(command)
    assert "pytest found no test" in project.run().expect(0).stderr
    project.write("tests/test_a.py", "import pytest\npytest.importorskip('absent')")
    assert "only commands" in project.run().expect(1).problems
    assert "only commands" in project.run("--", "-o", "log_cli=true").expect(1).problems
    project.run("--group", "smoke").expect(0)
    project.write("tests/test_a.py")
    project.matrix(f'tests = ["tests"]\n{command}')
    assert "only commands" in project.run().expect(1).problems


def test_only_a_choice_of_tests_leaves_a_command_out_and_the_run_says_so(project):
    project.matrix('groups.smoke.command = ["python", "-c", "exit(1)"]')
    project.write("test_a.py", PASSING)
    assert project.run("--", "-o", "log_cli=true").expect(1).outcomes["smoke"] == "failed"
    assert "leave out the command of smoke" in project.run("--", "-kok").expect(0).stderr
