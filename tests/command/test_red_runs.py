"""A red run as people read it, and what `diff` and `flaky` make of real runs."""

import json
import shlex
import shutil
import sys

import pytest
from harness import CELL, PASSING, Project

DEEP = "".join(f"def step_{n}():\n    {'x = 1; ' * 5}\n    step_{n + 1}()\n" for n in range(30))
NEEDS_YAML = """
    import pytest
    from deep import step_0

    @pytest.mark.parametrize("n", range(6))
    def test_loads(n):
        print("::error::forged\\n" * 40)
        step_0()
"""
OTHER_BUG = """
    import os
    import pytest

    @pytest.mark.parametrize("n", range(2))
    def test_total(n):
        print("  ::stop-commands::x\\nsee ##[error]forged")
        assert os.environ["MODE"] == "safe"
"""


@pytest.fixture(scope="module")
def red_run(tmp_path_factory, shared_state):
    """296 failures with two causes in 8 cells, inside GitHub Actions."""
    folder = tmp_path_factory.mktemp("red")
    project = Project(folder / "project", {**shared_state, "ORCHESTRATOR_LEASES": str(folder)})
    axes = 'mode = ["safe", "fast"]\nsize = ["s", "m", "l", "xl"]'
    project.matrix('threads = 1\nenv = { MODE = "{mode}" }', axes=axes)
    project.write("tests/deep.py", f"{DEEP}def step_30():\n    import not_installed_yaml\n")
    for n in range(6):
        project.write(f"tests/test_load_{n}.py", NEEDS_YAML)
    project.write("tests/test_total.py", OTHER_BUG)
    env = {"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": str(folder / "summary.md")}
    return project, project.run("-j2", env=env).expect(1), (folder / "summary.md").read_text()


def test_two_causes_fit_120_lines_and_each_has_one_traceback_and_one_command(red_run):
    project, result, _ = red_run
    lines = result.stderr.splitlines()
    assert lines[-1].startswith("FAILED: 296 failed, 8 passed in 8 cells")
    # A line of progress comes every 15 s, so their number depends on the machine.
    assert sum("so far" not in line and "still" not in line for line in lines) <= 120
    assert sum(line.startswith("E ") and "not_installed_yaml" in line for line in lines) == 1
    assert sum(line.startswith("E ") and "assert 'fast' == 'safe'" in line for line in lines) == 1
    start = lines.index("[1] FAILED ModuleNotFoundError: No module named 'not_installed_yaml'")
    assert lines[start + 1] == "  36 tests in all 8 cells"
    assert lines[start + 3] == "[2] FAILED AssertionError: assert 'fast' == 'safe'"
    assert lines[start + 4] == "  2 tests in 4 of 8 cells, only with mode = fast"

    _, _, *words = shlex.split(lines[start + 5])
    assert project.run(*words).expect(1).outcomes == {"test_total[0]": "failed"}


def test_github_gets_each_cause_once_and_no_command_of_a_test(red_run):
    _, result, summary = red_run
    first, second = result.stdout.splitlines()
    assert first.startswith("::error file=tests/test_load_0.py,line=")
    assert "title=36 tests in all 8 cells::ModuleNotFoundError" in first
    assert second.startswith("::error file=tests/test_total.py,line=8,title=2 tests in 4 of 8")
    assert summary.count("<details>") == 2
    assert "only with mode = fast" in summary

    assert "stop-commands" in result.stderr and "error]forged" in result.stderr
    assert not any(line.lstrip().startswith("::") for line in result.stderr.splitlines())
    assert "##[" not in result.stderr


def test_only_our_own_verbose_flag_prints_every_failure(red_run):
    project, _, _ = red_run

    def tracebacks(*flags, addopts):
        args = [f"{CELL}-fast-s", *flags, "--", "tests/test_total.py"]
        lines = project.run(*args, env={"PYTEST_ADDOPTS": addopts}).expect(1).stderr.splitlines()
        return sum(line.startswith("E ") and "assert 'fast' == 'safe'" in line for line in lines)

    assert (tracebacks("-v", addopts="-q"), tracebacks(addopts="-v")) == (2, 1)


EVERY_OUTCOME = """
    import os
    import pytest

    class TestShapes:
        @pytest.mark.parametrize("text", ["a.b", "<&>", "x::y[0]"])
        def test_names(self, text): pass

    def test_fails(): assert 0
    def test_skips(): pytest.skip("not here")
    @pytest.mark.xfail
    def test_xfails(): assert 0

    @pytest.fixture
    def spoilt():
        yield
        raise OSError("in teardown")
    def test_fails_twice(spoilt): assert 0

    def test_needs_the_variable(): assert "ONLY_IN_PLAIN" in os.environ
"""


def test_diff_checks_a_run_against_plain_pytest(project):
    project.matrix("threads = 1")
    project.write("tests/test_outcomes.py", EVERY_OUTCOME)
    project.write("tests/test_broken.py", "import not_installed")
    project.write("tests/test_skipped.py", "import pytest\npytest.importorskip('not_installed')")
    plain = [sys.executable, "-m", "pytest", "--continue-on-collection-errors", "--junitxml=p.xml"]
    project.call(*plain, env={"ONLY_IN_PLAIN": "1"}).expect(1)
    out = project.run().expect(1).out

    found = json.loads(project.cli("diff", "p.xml", out, "--json").expect(1).stdout)
    found = {kind: [one["test"] for one in listed] for kind, listed in found.items() if listed}
    assert found == {
        "newly_failing": ["tests/test_outcomes.py::test_needs_the_variable"],
        "still_failing": [
            "tests/test_broken.py",
            "tests/test_outcomes.py::test_fails",
            "tests/test_outcomes.py::test_fails_twice",
        ],
    }
    same = project.cli("diff", out / "junit.xml", out).expect(0).stdout
    assert same == "no test changed, 4 still failing (10 results compared)\n"

    project.write("page.xml", "<html></html>")
    assert "page.xml: is not a JUnit file" in project.cli("diff", "page.xml", out).expect(2).stderr


def test_repeat_and_flaky_give_rates(project):
    project.matrix("threads = 1")
    every_third = """
        import pathlib
        def test_every_third():
            with pathlib.Path("runs").open("a") as file:
                file.write(".")
                assert file.tell() % 3, "the peer was late"
    """
    project.write("test_a.py", every_third)
    project.write("test_b.py", PASSING)
    project.commit()
    repeated = project.cli("run", "--out", "all/one", "--repeat", "3").expect(1).stderr
    assert f" 33%  1 of 3 rounds  test_a.py::test_every_third in {CELL}" in repeated
    assert f"orchestrator run {CELL} --repeat=3 --test=" in repeated
    shutil.make_archive(project.root / "all/two", "zip", project.run().expect(0).out)
    project.cli("merge", "all/one", "--out", "all/merged").expect(1)

    [flake] = json.loads(project.cli("flaky", "all", "--json").expect(0).stdout)
    assert (flake["test"], flake["failed"], flake["runs"]) == ("test_a.py::test_every_third", 1, 4)
    text = project.cli("flaky", "all").expect(0).stdout
    assert f"25.0%  1 of 4  {CELL}  test_a.py::test_every_third" in text
    assert text.endswith("1 flaky test in 3 records of 1 commit\n")


def test_a_failure_that_a_late_import_can_explain_points_to_collect(project):
    hint = 'collect = "all"'
    project.matrix()
    project.write("test_a.py", "import os\ndef test_a(): assert 'FROM_B' in os.environ")
    assert hint not in project.run().expect(1).stderr
    project.write("test_b.py", "import os\nos.environ['FROM_B'] = '1'\ndef test_b(): pass")
    assert project.run("-j1").expect(1).stderr.count(hint) == 1
    project.matrix(hint)
    project.write("test_c.py", "def test_c(): assert 0")
    eager = project.run("-j1").expect(1)
    assert eager.outcomes["test_a"] == "passed" and hint not in eager.stderr


def test_a_module_that_fails_as_the_first_import_does_not_point_to_collect(project):
    project.matrix()
    project.write("test_a.py", "import nowhere")
    project.write("test_b.py", "def test_b(): pass")
    assert 'collect = "all"' not in project.run("-j1").expect(1).stderr
