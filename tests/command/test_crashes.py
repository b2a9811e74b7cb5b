"""No result is lost: crashes, hangs, strays, interrupts and a full disk."""

import os
import random
import sys
import time

import psutil
import pytest
from harness import ORCHESTRATOR, PASSING, WINDOWS, interrupt, linux_only, posix_only, wait_for

HANGING = """
    import os, pathlib, subprocess, sys, time, pytest
    @pytest.fixture
    def tidy():
        yield
        pathlib.Path("tidied").touch()
    def test_before(): pass
    def test_hangs(tidy):
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(999)"], start_new_session=True)
        pathlib.Path("pids.part").write_text(f"{os.getpid()} {child.pid}")
        os.rename("pids.part", "pids")
        time.sleep(999)
    def test_after(): pass
"""


def is_gone(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_crash_is_blamed_on_its_test_and_the_rest_go_on(project):
    project.matrix()
    project.write(
        "test_a.py",
        """
        import ctypes, os, pytest
        def test_segfault():
            print("last words")
            ctypes.cast(8, ctypes.py_object).value
        def test_abort(): os.abort()
        def test_exit(): os._exit(0)
        def test_exit_like_an_abort(): os._exit(3)
        def test_killed(): os.kill(os.getpid(), 9)
        @pytest.fixture
        def fatal():
            yield
            os.abort()
        def test_fails_then_crashes(fatal): assert "first" == "failure"
        def test_ok(): pass
        """,
    )
    project.write("test_b.py", f"import os\nos.abort()\n{PASSING}")
    project.write("test_c.py", "import absent")
    result = project.run().expect(1)
    assert {name: (test["outcome"], test["message"]) for name, test in result.tests.items()} == {
        "test_segfault": ("crashed", "access violation (0xC0000005)" if WINDOWS else "SIGSEGV"),
        "test_abort": ("crashed", "SIGABRT"),
        "test_exit": ("crashed", "exit code 0"),
        "test_exit_like_an_abort": ("crashed", "exit code 3"),
        "test_killed": ("crashed", "exit code 9" if WINDOWS else "SIGKILL"),
        "test_fails_then_crashes": ("crashed", "SIGABRT"),
        "test_ok": ("passed", ""),
        "test_b.py": ("crashed", "SIGABRT while importing"),
        "test_c.py": ("error", "ModuleNotFoundError: No module named 'absent'"),
    }
    segfault = result.tests["test_segfault"]
    assert "last words" in segfault["output"]
    assert "line 5 in test_segfault" in segfault["details"]
    assert "'first' == 'failure'" in result.tests["test_fails_then_crashes"]["details"]
    assert result.junit.find("testsuite").get("errors") == "8"


@pytest.mark.parametrize("how", ['collect = "all"', 'tests = ["test_a.py::test_ok", "test_b.py"]'])
def test_a_crash_in_an_import_at_start_up_does_not_loop(project, how):
    project.matrix(how)
    project.write("test_a.py", f"import os\nos._exit(5)\n{PASSING}")
    project.write("test_b.py", PASSING)
    result = project.run("-j1").expect(1)
    assert result.outcomes["test_a.py"] == "crashed"
    assert len(result.cell["workers"]) == 3


@pytest.mark.parametrize(
    ("conftest", "problem"),
    [
        ("import atexit, os\natexit.register(os._exit, 7)", "died at shutdown: exit code 7"),
        ("import os\nos._exit(0)", "died at start-up: exit code 0"),
        ("import absent", "No module named 'absent'"),
        ("def pytest_sessionfinish(session): session.exitstatus = 1", "exit status to 1"),
        ("import pytest\ndef pytest_runtest_setup(): pytest.exit('no', 0)", "told to stop"),
        (
            "import pytest\n@pytest.hookimpl(wrapper=True)\ndef pytest_runtestloop(session):\n"
            "    yield\n    session.testsfailed += 1",
            "a failure of its own",
        ),
        ("def pytest_runtest_protocol(): return True", "1 planned tests or modules did not run"),
        ("import pytest\ndef pytest_runtest_setup(): pytest.skip()", "every test was skipped"),
        ("def pytest_collection_modifyitems(items): items.clear()", "no test ran"),
    ],
)
def test_what_no_test_is_to_blame_for_is_red_in_junit_too(project, conftest, problem):
    project.matrix()
    project.write("conftest.py", conftest)
    project.write("test_a.py", PASSING)
    result = project.run().expect(1)
    assert problem in result.problems
    assert any(problem in error.get("message") for error in result.junit.iter("error"))
    assert len(result.cell["workers"]) <= 2


def test_timeouts_are_enforced_from_outside_with_the_stacks(project):
    project.matrix("timeout = 1\ngroups = { b.paths = 'test_b.py', c.paths = 'test_c.py' }")
    project.write(
        "test_a.py",
        """
        import ctypes, os, signal, time, pytest
        def test_native():
            if os.name == "nt":
                ctypes.PyDLL("kernel32").Sleep(999_000)  # with the GIL held
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            ctypes.PyDLL(None).sleep(999)
        @pytest.fixture
        def endless(): time.sleep(999)
        def test_fixture(endless): pass
        @pytest.mark.skipif(os.name == "nt", reason="no signal is sent there")
        def test_woken_by_the_signal_for_its_stacks(): ctypes.CDLL(None).pause()
        def test_ok():
            if os.name != "nt":
                os.setpgrp()  # the leader of a session may not
        """,
    )
    project.write("test_b.py", "import time\ntime.sleep(999)")
    project.write(
        "test_c.py",
        "import threading, time\ndef test_c(): threading.Thread(target=time.sleep, args=[999]).start()",
    )
    result = project.run("-j3").expect(1)
    hung = dict.fromkeys(("test_native", "test_fixture", "test_b.py"), "timeout")
    hung["test_woken_by_the_signal_for_its_stacks"] = "skipped" if WINDOWS else "timeout"
    assert result.outcomes == {**hung, "test_ok": "passed", "test_c": "passed"}
    assert "in endless" in result.tests["test_fixture"]["details"]
    if WINDOWS:
        assert "in test_native" in result.tests["test_native"]["details"]
    assert "hung at shutdown" in result.problems


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS cannot adopt orphans")
def test_descendants_end_with_their_worker_and_nothing_else_does(project):
    project.matrix()
    project.write(
        "test_a.py",
        """
        import os, subprocess, sys
        APART = {"start_new_session": True}
        if os.name == "nt":
            APART = {"creationflags": subprocess.DETACHED_PROCESS | subprocess.CREATE_BREAKAWAY_FROM_JOB}
        BARE = {name: os.environ[name] for name in os.environ.keys() & {"SYSTEMROOT", "LD_LIBRARY_PATH"}}
        def test_leaves_some():
            for n, options in enumerate(({}, APART, {**APART, "env": BARE})):
                child = subprocess.Popen([sys.executable, "-Sc", f"import time; time.sleep(99{n})"], **options)
                print(child.pid, file=open("pids", "a"), flush=True)
        """,
    )
    bystander = psutil.Popen(
        [sys.executable, "-Sc", "import time; time.sleep(990)"], cwd=project.root
    )
    try:
        result = project.run().expect(0)
        assert bystander.poll() is None
    finally:
        bystander.kill()
        bystander.wait()
    assert all(map(is_gone, (project.root / "pids").read_text().split()))
    assert all(f"sleep(99{n})" in result.stderr for n in range(3))


@pytest.mark.parametrize("how", ["interrupt", pytest.param("terminate", marks=posix_only), "kill"])
def test_a_stopped_run_leaves_whole_reports_and_no_process(project, how):
    project.matrix()
    project.write("test_a.py", HANGING)
    project.write("test_b.py", PASSING)
    process, out = project.start("-j1")
    wait_for((project.root / "pids").exists)
    time.sleep(0.2)
    if how == "interrupt":
        interrupt(process)
    else:
        getattr(process, how)()
    result = project.finish(process, out)
    if how == "kill":
        assert not (out / "report.json").exists()
        result = project.reporting("merge", out).expect(1)
    else:
        result.expect(130)
        assert (project.root / "tidied").exists()
    rest = dict.fromkeys(("test_hangs", "test_after", "test_b.py"), "not-run")
    assert result.outcomes == {"test_before": "passed", **rest}
    assert result.junit.find("testsuite").get("errors") == "1"
    wait_for(lambda: all(map(is_gone, (project.root / "pids").read_text().split())))


def test_errors_of_psutil_lose_no_report(project):
    project.matrix()
    project.write(
        "test_a.py",
        f"import subprocess, sys\nsubprocess.Popen([sys.executable, '-Sc', 'import time; time.sleep(99)'])\n{PASSING}",
    )
    refusing = """
        import psutil
        from orchestrator.cli.main import console
        def refuse(*args, **options): raise OSError("refused")
        psutil.Process.cmdline = psutil.Process.name = psutil.Process.environ = psutil.wait_procs = refuse
        console()
    """
    out = project.new_out()
    result = project.call(
        sys.executable, project.write("refusing.py", refusing), "run", "--out", out, out=out
    )
    assert result.expect(0).outcomes == {"test_ok": "passed"}
    strays = result.cell["workers"][0]["strays"]
    assert all(is_gone(stray.removeprefix("process ")) for stray in strays)


@linux_only
def test_a_full_disk_is_a_clear_error(project):
    project.matrix()
    project.write("test_a.py", "".join(f"def test_{n}(): pass\n" for n in range(3000)))
    project.cli("run", "--install-only").expect(0)
    # A limit on the size of files fails writes as a full disk does, and needs no privilege.
    limit = "import os, resource, sys; resource.setrlimit(resource.RLIMIT_FSIZE, (200_000,) * 2)"
    launcher = [sys.executable, "-c", f"{limit}; os.execv(sys.argv[1], sys.argv[1:])"]
    result = project.call(*launcher, *ORCHESTRATOR, "run", "--", "-p", "no:cacheprovider").expect(3)
    assert "the disk is full" in result.stderr
    assert "Traceback" not in result.stderr


def test_retries_failed_and_repeat(project):
    project.write(
        "test_a.py",
        """
        import os, pathlib
        def turn(name):
            with open(name, "a+") as file:
                print(os.getpid(), file=file, flush=True)
            return len(pathlib.Path(name).read_text().split())
        def test_flaky():
            if turn("flaky") == 1: os._exit(1)
        def test_bad(): assert turn("bad") in (4, 5, 7)
        def test_good(): turn("good")
        """,
    )
    project.matrix("retries = 2")
    result = project.run().expect(1)
    assert result.outcomes == {"test_flaky": "flaky", "test_bad": "failed", "test_good": "passed"}
    assert [one["outcome"] for one in result.tests["test_flaky"]["attempts"]] == [
        "crashed",
        "passed",
    ]
    assert len(set((project.root / "bad").read_text().split())) == 3
    assert project.run("--failed").expect(0).outcomes == {"test_bad": "passed"}

    project.matrix()
    result = project.run("--repeat", "3").expect(1)
    attempts = [one["outcome"] for one in result.tests["test_bad"]["attempts"]]
    assert (attempts, result.outcomes["test_bad"]) == (["passed", "failed", "passed"], "failed")
    assert len(result.tests["test_good"]["attempts"]) == 3


def test_a_reused_out_folder_keeps_what_is_not_ours(project):
    project.matrix()
    project.write("test_a.py", PASSING)
    project.write("out/notes.txt")
    for _ in range(2):
        project.cli("run", "--out", "out").expect(0)
    assert (project.root / "out/notes.txt").exists()
    project.write("theirs/workers/precious")
    assert "no run made" in project.cli("run", "--out", "theirs").expect(2).stderr
    assert (project.root / "theirs/workers/precious").exists()


@posix_only
@pytest.mark.parametrize("seed", range(int(os.environ.get("CHAOS_ROUNDS", "1"))))
def test_chaos(project, seed):
    """Kill workers at random moments: each test has one entry, ran at most once, and none stays."""
    project.matrix("""
        groups.marked = { markers = "marked", workers = 2 }
        groups.spread = { paths = "test_1*.py", workers = 2, split = "test" }
    """)
    project.write("pytest.ini", "[pytest]\nmarkers = marked")
    body = """
        import os, pytest
        @pytest.mark.parametrize("n", [pytest.param(n, marks=[pytest.mark.marked] * (n < 9)) for n in range(100)])
        def test_it(n, request):
            with open("ran", "a") as file:
                file.write(request.node.nodeid + "\\n")
    """
    for module in range(20):
        project.write(f"test_{module}.py", body)
    chance, seen, kills = random.Random(seed), set(), 0
    process, out = project.start("-j3")
    supervisor = psutil.Process(process.pid)
    while process.poll() is None and kills < 7:
        time.sleep(chance.uniform(0, 0.4))
        try:
            seen.update(supervisor.children())
            workers = [one for one in supervisor.children() if "boot.py" in "".join(one.cmdline())]
            if workers:
                chance.choice(workers).kill()
                kills += 1
        except psutil.Error:
            continue
    result = project.finish(process, out)
    tests = result.cell["tests"]
    expected = [f"test_{module}.py::test_it[{n}]" for module in range(20) for n in range(100)]
    assert sorted(test["id"] for test in tests if "::" in test["id"]) == sorted(expected)
    assert {test["outcome"] for test in tests} <= {"passed", "crashed"}
    ran = (project.root / "ran").read_text().split()
    assert len(ran) == len(set(ran))
    assert {test["id"] for test in tests if test["outcome"] == "passed"} <= set(ran)
    died = [worker for worker in result.cell["workers"] if worker["exit"] == "SIGKILL"]
    assert kills
    result.expect(1 if died else 0)
    assert not [one for one in seen if one.is_running()]
    print(f"chaos: {len(died)} workers killed")


def test_a_retry_does_not_excuse_another_tests_fixture(project):
    project.matrix("retries = 1")
    project.write(
        "test_a.py",
        """
        import pytest
        @pytest.fixture(scope="module")
        def shared():
            yield
            raise OSError
        def test_uses_it(shared): pass
        def test_last(): pass
        """,
    )
    assert project.run().expect(1).outcomes["test_last"] == "error"


def test_running_out_of_memory_while_collecting_does_not_loop(project):
    project.matrix()
    hook = "def pytest_generate_tests(self): raise OSError('CUDA_ERROR_OUT_OF_MEMORY')"
    project.write("test_a.py", f"class TestA:\n    {hook}\n    def test_a(self): pass\n{PASSING}")
    result = project.run().expect(1)
    assert result.outcomes == {"TestA": "error", "test_ok": "passed"}
    assert "diagnosis" in result.tests["TestA"]
