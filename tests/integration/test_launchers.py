"""The recipes of docs/launchers.md with the real launchers, and what is red about a command."""

import json
import re
import subprocess

import psutil
import pytest
from harness import CELL, PASSING, REPOSITORY, linux_only

PAGE = (REPOSITORY / "docs/launchers.md").read_text(encoding="utf-8")
MPI, _, UNITTEST = re.findall(r"(?s)```toml\n(.*?)```", PAGE)
RANKS = """
    import os, time, pytest
    from mpi4py import MPI
    comm = MPI.COMM_WORLD

    def test_sum(): assert comm.allreduce(1) == 2
    class TestRank:
        @pytest.mark.parametrize("text", ["a.b::c"])
        def test_first(self, text): assert comm.rank == 0 or "MENDED" in os.environ
    def test_skips_on_one():
        if comm.rank: pytest.skip()

    def receive(): comm.recv()
    def sleep(): time.sleep(99)
    def test_hangs():
        if "HANG" in os.environ: receive() if comm.rank else sleep()
"""


@linux_only
def test_mpiexec(project):
    # mpiexec listens on every address, so it gets a network of its own.
    if subprocess.run(["unshare", "-rn", "true"]).returncode:
        pytest.skip("needs user namespaces")
    project.matrix(f'{MPI}wrapper = ["unshare", "-rn"]\ntimeout = "{{limit}}"\n[vars]\nlimit = 99')
    project.write("tests/mpi/test_a.py", RANKS)
    red = project.run().expect(1)
    failing = "TestRank::test_first[a.b::c]"
    passing = dict.fromkeys(("test_sum", "test_skips_on_one", "test_hangs"), "passed")
    assert red.outcomes == {**passing, failing: "failed"}
    test = red.tests[failing]
    assert (test["id"], test["group"]) == (f"tests/mpi/test_a.py::{failing}", "mpi")
    assert test["message"].endswith("(in rank-1.xml)")
    assert "In rank-1.xml:" in red.stderr
    assert f"orchestrator run {CELL} --group=mpi\n" in red.stderr
    assert project.reporting("repro", red.out).expect(1).outcomes == red.outcomes

    green = project.run("--failed", env={"MENDED": "1"}).expect(0)
    assert "4 passed" in green.stderr
    assert "nothing failed last time" not in green.stderr
    changes = json.loads(project.cli("diff", red.out, green.out, "--json").expect(0).stdout)
    assert [change["test"] for change in changes["mended"]] == [test["id"]]
    [own] = red.out.glob("workers/*.files/rank-1.xml")
    assert "no test changed" not in project.cli("diff", own, green.out).expect(0).stdout
    assert test["id"] in project.cli("flaky", red.out, green.out).stdout

    matrix = project.root / "matrices/m.toml"
    matrix.write_text(matrix.read_text().replace("limit = 99", "limit = 8"))
    hung = project.run(env={"HANG": "1"}).expect(1)
    assert hung.outcomes == {"mpi": "timeout"}
    assert re.findall(r" in (receive|sleep)\n", hung.tests["mpi"]["details"]) in (
        ["receive", "sleep"],
        ["sleep", "receive"],
    )
    assert [p for p in psutil.process_iter(["cwd"]) if p.info["cwd"] == str(project.root)] == []


def test_unittest(project):
    project.matrix(UNITTEST)
    project.write("tests/unit/test_broken.py", "import absent")
    project.write(
        "tests/unit/test_a.py",
        """
        import unittest
        class Cases(unittest.TestCase):
            def test_ok(self): pass
            def test_bad(self): self.assertEqual(1, 2)
            @unittest.expectedFailure
            def test_known(self): 1 / 0
            @unittest.skip("no")
            def test_skipped(self): pass
        """,
    )
    result = project.run().expect(1)
    assert {test["id"]: test["outcome"] for test in result.cell["tests"]} == {
        "tests/unit/test_a.py::Cases::test_ok": "passed",
        "tests/unit/test_a.py::Cases::test_bad": "failed",
        "tests/unit/test_a.py::Cases::test_known": "xfailed",
        "tests/unit/test_a.py::Cases::test_skipped": "skipped",
        "unittest.loader._FailedTest::test_broken": "error",
    }
    assert result.tests["Cases::test_bad"]["message"] == "AssertionError: 1 != 2"
    assert result.junit.find(".//*[@name='test_ok']").get("classname") == "test_a.Cases"


WRITER = """
    import html, os, pathlib, sys
    mode, path = sys.argv[1], pathlib.Path(sys.argv[2])
    if mode == "retried" and not os.path.isdir("tried"):
        os.mkdir("tried")
        mode = "fails"
    assert os.listdir(os.environ["OUT"]) == []
    inner = f'<failure message="{html.escape(os.environ["WORD"])}"/>' * (mode == "fails")
    case = f'<testcase classname="test_a" name="test_ok">{inner}</testcase>'
    cases = {"empty": "", "unfinished": case + "<testcase/>"}.get(mode, case)
    text = f'<testsuite errors="{int(mode == "counts")}">{cases}</testsuite>'
    if mode == "stale":
        path.chmod(0o644)
    elif mode != "missing":
        path.write_text(text[:-5] if mode == "cut" else text)
    sys.exit(3 * (mode == "exits"))
"""
FLAWS = {
    "missing": "it wrote no JUnit file {out}/*.xml",
    "stale": "stale.xml is stale",
    "cut": "a.xml is cut off",
    "unfinished": "a test in it did not finish",
    "counts": "it counts a failure that none of its tests has",
    "empty": "hold no test",
    "exits": "exit code 3, though no test failed",
}


def test_a_command_is_green_only_by_whole_files_that_it_wrote(project):
    lines = []
    for mode in (*FLAWS, "fails", "retried", "rewritten"):
        is_outside = mode in ("stale", "rewritten")
        path, glob = [f"{mode}.xml"] * 2 if is_outside else ["{out}/a.xml", "{out}/*.xml"]
        lines += [f"[groups.{mode}]", f'command = ["python", "write.py", "{mode}", "{path}"]']
        lines += [f'junit = "{glob}"', f"retries = {int(mode == 'retried')}"]
        lines += ['env = { OUT = "{out}", WORD = "{cell} {env:TOKEN}" }']
        project.write(f"{mode}.xml", '<testsuite><testcase name="old"/></testsuite>')
    project.matrix("\n".join(lines))
    project.write("write.py", WRITER)
    project.write("test_a.py", PASSING)
    project.env["TOKEN"] = "hunter2&"
    result = project.run().expect(1)
    kept = ("", "@unfinished", "@counts", "@exits", "@rewritten")
    assert result.outcomes == {
        **dict.fromkeys(FLAWS, "failed"),
        **{f"test_ok{mark}": "passed" for mark in kept},
        "test_ok@fails": "failed",  # though the command exits with 0, and other groups pass it
        "test_ok@retried": "flaky",
    }
    for mode, message in FLAWS.items():
        assert message in result.tests[mode]["message"]
    assert result.tests["test_ok@fails"]["message"] == f"{CELL} {{env:TOKEN}}"
    assert not [path for path in result.out.rglob("*.xml") if "hunter2" in path.read_text()]
    names = [case.get("name") for case in result.junit.iter("testcase")]
    assert len(set(names)) == len(names)
    assert "no test changed" in project.cli("diff", result.out / "junit.xml", result.out).stdout
    assert project.reporting("merge", result.out / "journal.jsonl").outcomes == result.outcomes

    project.write("write.py", WRITER.replace('"exits"', '"never"'))
    again = project.run("--group=exits").expect(0)
    assert project.reporting("merge", result.out, again.out).outcomes["exits"] == "flaky"


CRASHES_ONCE = """
    import os, pathlib, sys
    inner = pathlib.Path("next").read_text()
    if "LINK" in os.environ:
        os.symlink(os.path.abspath("users.xml"), sys.argv[1])
    elif inner.startswith("crash "):
        pathlib.Path("next").write_text(inner[6:])
        sys.exit(1)
    else:  # as Node writes a test that has no suite
        case = f'<testcase name="a">{inner}</testcase>'
        pathlib.Path(sys.argv[1]).write_text(f"<testsuites><testsuite/>{case}</testsuites>")
"""


@linux_only
def test_a_commands_own_failure_is_judged_like_a_tests(project):
    matrix = """
        environment = "current"
        tests = false
        groups.g = { command = ["python", "write.py", "{out}/a.xml"], junit = "{out}/a.xml" }
        env.WORD = "{env:TOKEN}"
    """
    project.env["TOKEN"] = "hunter2"
    project.write("write.py", CRASHES_ONCE)
    project.write("next", "crash <skipped/>")
    project.write("matrices/m.toml", matrix + "    retries = 1")
    red = project.run().expect(1)
    assert red.outcomes == {"g": "failed", "a": "skipped"}
    skipped = project.run("--failed")
    assert project.reporting("merge", red.out, skipped.out).expect(1).outcomes["g"] == "failed"

    project.write("next", "")
    green = project.run().expect(0)
    assert green.outcomes == {"a": "passed"}
    merged = project.reporting("merge", red.out, green.out).expect(0)
    assert merged.outcomes == {"g": "flaky", "a": "passed"}
    changes = json.loads(project.cli("diff", red.out, green.out, "--json").stdout)
    assert [change["test"] for change in changes["mended"]] == ["command::g"]
    assert "command::g" in project.cli("flaky", red.out, green.out).stdout

    users = project.write("users.xml", '<testsuite><testcase name="hunter2"/></testsuite>')
    project.run(env={"LINK": "1"}).expect(0)
    assert "hunter2" in users.read_text()


def test_a_workers_pass_does_not_excuse_a_commands_failure(project):
    project.write(
        "matrices/m.toml",
        """
        environment = "current"
        tests = "unit"
        pytest-args = "mpi"
        [groups.ranks]
        command = ["python", "-m", "pytest", "mpi", "--junitxml={out}/a.xml"]
        junit = "{out}/a.xml"
        env.RANK = "1"
        """,
    )
    project.write("unit/test_a.py", PASSING)
    slow = "assert 'RANK' not in os.environ; time.sleep(1)"
    project.write("mpi/test_b.py", f"import os, time\ndef test_rank(): {slow}")
    assert project.run("-j2").expect(1).outcomes["test_rank"] == "failed"
    parts = [project.run(f"--group={name}").out for name in ("ranks", "parallel")]
    assert project.reporting("merge", *parts).expect(1).outcomes["test_rank"] == "failed"


def test_cases_of_one_name_in_different_suites_are_different_tests(project):
    command = '["python", "-c", "import shutil, sys; shutil.copy(*sys.argv[1:])", "r.xml", "{out}"]'
    project.matrix(f'tests = false\n[groups.js]\ncommand = {command}\njunit = "{{out}}/r.xml"')
    suite = '<testsuite name="{}"><testcase classname="test" name="works"/></testsuite>'
    project.write("r.xml", f"<testsuites>{suite.format('add')}{suite.format('sub')}</testsuites>")
    ids = [test["id"] for test in project.run().expect(0).cell["tests"]]
    assert ids == ["test.add::works", "test.sub::works"]
