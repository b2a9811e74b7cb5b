"""What a run remembers, and when it starts and ends workers."""

import shutil

import pytest
from harness import CELL, wait_for

from orchestrator.runner.history import read_history


def test_runs_at_the_same_time_keep_each_others_failures(project):
    project.matrix('groups.a.paths = "test_a.py"\ngroups.b.paths = "test_b.py"\nthreads = 1')
    for name in "ab":
        project.write(
            f"test_{name}.py",
            f"""
            import pathlib, time
            def test_ok_{name}(): pass
            def test_{name}():
                pathlib.Path("{name}").touch()
                while not pathlib.Path("go").exists(): time.sleep(0.01)
                assert False
            """,
        )
    history = project.write(f".orchestrator/history/{CELL}.json", '{"times": {"a": {"x": [1, 0]}}}')
    runs = [project.start("--group", name) for name in "ab"]
    wait_for(lambda: all((project.root / name).exists() for name in "ab"))
    project.write("go")
    for run in runs:
        project.finish(*run).expect(1)
    assert project.run("--failed").expect(1).outcomes == {"test_a": "failed", "test_b": "failed"}
    history.write_text('{"times": [1], "fail')
    assert len(project.run("--failed").expect(1).outcomes) == 4


def test_a_failure_brings_a_fresh_worker_and_the_log_says_why(project):
    project.matrix('after-failure = "restart"\nthreads = 1\nworkers = 1')
    project.write(
        "test_a.py",
        """
        SPOILT = []
        def test_spoils():
            SPOILT.append(1)
            assert False
        def test_innocent(): assert not SPOILT
        """,
    )
    result = project.run().expect(1)
    assert result.outcomes == {"test_spoils": "failed", "test_innocent": "passed"}
    log = (result.out / "workers/schedule.log").read_text()
    first, second = (worker["id"] for worker in result.cell["workers"])
    assert f"{first} starts: to find the tests" in log
    assert f"{first} leaves: a test failed" in log
    assert f"{second} starts: its group has work and no worker" in log
    assert f"{second} ended: finished" in log


def test_a_first_run_starts_at_once_unless_a_hook_may_want_one_process(project):
    note = 'import os\nprint(os.getpid(), file=open("imports", "a"), flush=True)\n'
    project.write("conftest.py", note + "def pytest_sessionstart(): pass")
    for name in "abcd":
        project.write(f"test_{name}.py", f"def test_{name}(): pass")
    imports = project.write("imports")

    def run(settings, jobs):
        project.matrix(f"threads = 1\n{settings}")
        imports.write_text("")
        result = project.run(jobs).expect(0)
        workers = result.cell["workers"]
        assert len(imports.read_text().split()) == len(workers)
        return result, workers

    assert len(run("", "-j2")[1]) == 1
    shutil.rmtree(project.root / ".orchestrator/history")
    _, workers = run('session-hooks = "xdist"', "-j2")
    assert [worker["group"] for worker in workers] == ["parallel", "lead", "parallel"]
    assert max(worker["started"] for worker in workers) < workers[0]["ready"]
    project.write("conftest.py", note)  # so the lead that is expected is not needed
    result, workers = run("", "-j1")
    assert [worker["group"] for worker in workers] == ["parallel"]
    assert "no worker needs a lead" in (result.out / "workers/schedule.log").read_text()


def test_out_spares_a_folder_with_another_programs_journal(project):
    project.matrix()
    project.write("theirs/journal.jsonl", '{"event": "theirs"}\n')
    precious = project.write("theirs/workers/precious")
    assert "no run made" in project.cli("run", "--out", "theirs").expect(2).stderr
    assert precious.exists()


@pytest.mark.exhaustive
def test_a_run_that_lost_time_ends_with_the_line_to_add(fake_gpu_project):
    project = fake_gpu_project
    project.matrix('groups.ipc = { paths = "test_ipc.py", gpus = 1, threads = 1 }')
    project.write(
        "test_ipc.py",
        """
        import subprocess, sys, time, pytest
        @pytest.mark.parametrize("number", range(10))
        def test_waits(number): time.sleep(0.7)
        def test_spawns(): subprocess.run([sys.executable, "-c", "sum(range(3_000_000))"])
        """,
    )
    result = project.run("-j8").expect(0)
    assert 'add to [groups.ipc] of matrix m: workers = "auto"' in " ".join(result.stderr.split())
    assert [name for name, test in result.tests.items() if test.get("ran_child")] == ["test_spawns"]
    history = read_history(project.root, CELL)
    assert history.times["ipc"]["test_ipc.py"].tests == 11
    assert history.long["test_ipc.py::test_waits[9]"] >= 0.7
