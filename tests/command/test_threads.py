"""Threads tell the truth, and the cell is the one that was named."""

import json
import subprocess
import sys

import pytest
from compiling import shared_library
from harness import FREE_THREADED, PASSING, PYTHON, exhaustive, posix_only

from orchestrator.environments.uv.tools import uv_path

TRAPS = """
    import gc, sys, threading, unittest, warnings
    from unittest.mock import patch as aliased
    import pytest

    def on_main():
        return threading.current_thread() is threading.main_thread()

    MEETING = threading.Barrier(4)
    def test_copies_overlap(): MEETING.wait(20)

    @pytest.mark.filterwarnings("error")
    def test_warning_as_error(): warnings.warn("careful")

    def test_exits(): sys.exit(3)

    def test_skip_and_failure(thread_index):
        if thread_index: pytest.skip("not me")
        assert False

    def test_all_skip(): pytest.skip("nobody")

    def test_xfail_and_failure(thread_index):
        if thread_index: pytest.xfail("known")
        raise BaseException("unknown")

    @pytest.mark.iterations(2)
    def test_one_thread_exits(thread_index):
        if thread_index == 1: raise SystemExit

    async def test_coroutine_without_a_plugin(): pass

    @pytest.mark.asyncio
    async def test_good_coroutine(): assert on_main()

    @pytest.mark.asyncio
    async def test_bad_coroutine(): assert False

    class TestLoop(unittest.IsolatedAsyncioTestCase):
        async def test_bad(self): self.fail()

    class TestCase(unittest.TestCase):
        def test_skips(self): self.skipTest("no")
        def test_fails(self): self.assertEqual(1, 2)

    def test_mocks():
        with aliased("os.getcwd"): assert on_main()

    @pytest.mark.iterations(2)
    def test_collects():
        gc.collect()
        assert on_main()

    @pytest.mark.force_parallel_threads(2)
    def test_forced(): pass
"""
WRAPPING = """
    import pytest

    def wrapped(test):
        def wrapper(*args, **kwargs):
            return test(*args, **kwargs)
        return wrapper

    def pytest_collection_modifyitems(items):
        for item in items:
            if item.name in ("test_mocks", "test_collects", "test_exits"):
                item.obj = wrapped(item.obj)
"""


@pytest.mark.parametrize("version", [exhaustive("8.4"), "9"])
def test_every_trap_of_the_plugin_gives_the_right_result(project, version):
    project.matrix(f'deps = ["pytest=={version}.*", "pytest-asyncio"]\ntimeout = 60', FREE_THREADED)
    project.write("test_traps.py", TRAPS)
    project.write("conftest.py", WRAPPING)
    result = project.run().expect(1)
    assert {name: (test["outcome"], test["threads"]) for name, test in result.tests.items()} == {
        "test_copies_overlap": ("passed", 4),
        "test_warning_as_error": ("failed", 4),
        "test_exits": ("failed", 4),
        "test_skip_and_failure": ("failed", 4),
        "test_all_skip": ("skipped", 4),
        "test_xfail_and_failure": ("failed", 4),
        "test_one_thread_exits": ("failed", 4),
        "test_coroutine_without_a_plugin": ("failed", 1),
        "test_good_coroutine": ("passed", 1),
        "test_bad_coroutine": ("failed", 1),
        "TestLoop::test_bad": ("failed", 1),
        "TestCase::test_skips": ("skipped", 4),
        "TestCase::test_fails": ("failed", 4),
        "test_mocks": ("passed", 1),
        "test_collects": ("passed", 1),
        "test_forced": ("passed", 2),
    }
    assert "1 of 4 copies failed" in result.tests["test_one_thread_exits"]["message"]
    assert result.tests["test_one_thread_exits"]["error"] == "SystemExit"
    assert "gc.collect" in result.tests["test_collects"]["single_thread_reason"]
    assert result.cell["packages"]["pytest"].startswith(version)
    facts = result.cell["facts"]
    assert (facts["free_threaded"], facts["gil_enabled"]) == (True, False)


def test_one_thread_means_the_main_thread_whatever_markers_and_flags_say(project):
    project.matrix("threads = 1\niterations = 3", FREE_THREADED)
    project.write("pytest.ini", "[pytest]\naddopts = --parallel-threads=8 --strict-markers")
    project.write(
        "test_a.py",
        """
        import threading, pytest
        RUNS = []
        @pytest.mark.force_parallel_threads(4)
        @pytest.mark.iterations(9)
        def test_forced(num_parallel_threads, iteration_index):
            RUNS.append((threading.current_thread().name, num_parallel_threads, iteration_index))
        def test_after():
            assert RUNS == [("MainThread", 1, n) for n in range(3)]
        """,
    )
    result = project.run("--", "--parallel-threads=2").expect(0)
    assert result.tests["test_forced"]["threads"] == 1


def test_the_hook_sets_each_thread_up_and_a_group_that_threads_nothing_is_named(project):
    project.matrix('groups.unsafe.paths = "test_b.py"', FREE_THREADED)
    project.write(
        "conftest.py",
        """
        import threading, pytest
        @pytest.hookimpl(optionalhook=True)
        def pytest_orchestrator_thread_setup(item, index):
            threading.current_thread().name = f"{item.name} {index}"
        """,
    )
    project.write(
        "test_a.py",
        """
        import threading
        def test_a(thread_index):
            assert threading.current_thread().name == f"test_a {thread_index}"
        """,
    )
    project.write("test_b.py", "def test_b(monkeypatch): pass")
    notices = project.run().expect(0).cell["notices"]
    assert notices == ["group unsafe is threaded but threaded no test"]


@posix_only
def test_a_stuck_copy_under_pytest_timeout_does_not_keep_the_worker(project):
    project.matrix('deps = "pytest-timeout"', FREE_THREADED)
    stuck = "import time, pytest\n@pytest.mark.timeout(0.5)\ndef test_stuck(): time.sleep(999)\n"
    project.write("test_a.py", stuck + PASSING)
    result = project.run().expect(1)
    assert (result.outcomes, result.problems) == ({"test_stuck": "failed", "test_ok": "passed"}, "")


@pytest.fixture
def old_extension(project):
    """A real extension module that does not say it can do without the GIL."""
    project.matrix(python=FREE_THREADED)
    code = "import sysconfig; print(sysconfig.get_path('include'))"
    include = project.cli("exec", "m", "--", "python", "-c", code).expect(0).stdout.strip()
    source = project.write(
        "old.c",
        """
        #include <Python.h>
        static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "needs_the_gil"};
        PyMODINIT_FUNC PyInit_needs_the_gil(void) { return PyModule_Create(&definition); }
        """,
    )
    shared_library(source, project.root / "needs_the_gil.so", f"-I{include}")


@pytest.mark.parametrize(
    "source", [f"import needs_the_gil\n{PASSING}", "def test_ok():\n    import needs_the_gil"]
)
def test_the_module_that_turns_the_gil_on_is_named(project, old_extension, source):
    project.write("test_a.py", source)
    project.matrix('threads = 1\npytest-args = "-Wignore"', FREE_THREADED)
    result = project.run(env={"PYTHON_GIL": "0"}).expect(1)
    assert result.problems == "importing needs_the_gil turned the GIL on"
    assert result.junit.find("testsuite").get("errors") == "1"
    for setting, is_on in (("allow", True), ("force-off", False)):
        project.matrix(f'gil = "{setting}"', FREE_THREADED)
        assert project.run().expect(0).cell["facts"]["gil_enabled"] == is_on


def test_races_does_not_pass_with_the_gil_on(project, old_extension):
    project.write("test_a.py", "def test_a():\n    import needs_the_gil")
    assert "test_a turns the GIL on" in project.reporting("races").expect(3).problems


@pytest.mark.skipif(PYTHON.endswith("t"), reason="needs a GIL build")
def test_python_gil_does_not_reach_a_gil_build(project):
    project.write("test_a.py", "import os\ndef test_a(): assert 'PYTHON_GIL' not in os.environ")
    project.matrix('env.PYTHON_GIL = "0"')
    assert project.run().expect(0).cell["facts"]["free_threaded"] is False


@posix_only
def test_a_worker_on_the_wrong_interpreter_is_red(project):
    project.matrix(python=FREE_THREADED, name="other")
    where = ["python", "-c", "import sys; print(sys.executable)"]
    other = project.cli("exec", "other", "--", *where).expect(0).stdout.strip()
    project.write("swap.sh", f'shift\nexec {subprocess.list2cmdline([other])} "$@"\n')
    project.matrix('wrapper = ["sh", "swap.sh"]', "3.12")
    project.write("test_a.py", PASSING)
    assert "free-threaded, not 3.12" in project.run("m").expect(1).problems


@posix_only
@pytest.mark.parametrize("threads", [1, 2])
def test_a_rerun_keeps_its_threads_and_a_forked_child_its_failure(project, threads):
    project.matrix(f'deps = "pytest-rerunfailures"\nthreads = {threads}', FREE_THREADED)
    project.write(
        "test_a.py",
        """
        import os, threading, pytest
        class TestRerun:
            @pytest.mark.flaky(reruns=1)
            def test_it(self): assert threading.current_thread() is threading.main_thread()
        def test_fork():
            assert (child := os.fork())
            assert os.waitpid(child, 0)[1] == 0
        """,
    )
    rerun = "passed" if threads == 1 else "failed"
    assert project.run().expect(1).outcomes == {"TestRerun::test_it": rerun, "test_fork": "failed"}


def test_no_copy_begins_an_iteration_before_all_have_ended_the_last(project):
    project.matrix("iterations = 2", FREE_THREADED)
    project.write(
        "test_a.py",
        """
        import threading
        a_copy_went_on = threading.Event()
        def test_in_step(thread_index, iteration_index):
            if iteration_index:
                a_copy_went_on.set()
            elif thread_index == 0:
                assert not a_copy_went_on.wait(1)
        """,
    )
    assert project.run().expect(0).tests["test_in_step"]["threads"] == 4


@pytest.mark.parametrize("version", ["0.4.4", "0.7.1"])
@pytest.mark.older_tools
def test_one_thread_does_with_an_older_pytest_run_parallel(project, tmp_path, version):
    older = tmp_path / "older"
    install = [uv_path(), "pip", "install", "--python", sys.executable, "--no-deps", "--target"]
    project.call(*install, older, f"pytest-run-parallel=={version}").expect(0)
    project.matrix(f"threads = 1\nenv.PYTHONPATH = {json.dumps(str(older))}")
    project.write(
        "test_a.py",
        f"""
        import importlib.metadata, threading, pytest
        @pytest.mark.parallel_threads(3)
        def test_marked(num_parallel_threads):
            assert importlib.metadata.version("pytest-run-parallel") == "{version}"
            assert threading.current_thread() is threading.main_thread()
            assert num_parallel_threads == 1
        """,
    )
    project.run("--", "--strict-markers").expect(0)


def test_one_thread_does_without_pytest_run_parallel(project):
    project.matrix("threads = 1\niterations = 2")
    project.write("conftest.py", "def pytest_sessionfinish(): pass")
    project.write("test_a.py", "calls = []\ndef test_twice(): calls.append(1); assert calls == [1]")
    result = project.run("--", "-p", "no:run-parallel").expect(1)
    assert result.tests["test_twice"]["message"].startswith("assert [1, 1] == [1]")
