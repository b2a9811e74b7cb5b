"""Leaks and bounded workers, with no GPU."""

import pytest
from harness import FREE_THREADED, PYTHON, exhaustive, linux_only, posix_only

SUITE = """
    import gc, mmap, os, threading, pytest
    KEPT, LIVE = [], [0]

    def mapping(): return mmap.mmap(-1, 64 << 30, mmap.MAP_PRIVATE, 0)
    def descriptors(): return [open(os.devnull) for _ in range(20)]

    class Pool:
        def __init__(self): LIVE[0] += 1; self.itself = self
        def __del__(self): LIVE[0] -= 1

    def test_keeps_a_mapping(): KEPT.append(mapping())
    def test_keeps_descriptors(): KEPT.append(descriptors())
    def test_keeps_a_pool(): KEPT.append(Pool())

    def test_cycle():
        cycle = [mapping(), descriptors(), Pool()]
        cycle.append(cycle)

    class TestInstance:
        def test_on_self(self): self.held = mapping()

    @pytest.mark.xfail
    def test_in_a_traceback():
        held = mapping()
        assert not held

    @pytest.fixture(scope="module")
    def shared(): return mapping(), descriptors(), Pool()
    def test_first_with_a_shared_fixture(shared): pass

    def test_many_threads():
        meeting = threading.Barrier(100)
        threads = [threading.Thread(target=lambda: (bytearray(9999), meeting.wait())) for _ in range(100)]
        [one.start() for one in threads], [one.join() for one in threads]

    def test_last_keeps_a_mapping(shared): KEPT.append(mapping())
"""
GAUGE = """
    import sys, pytest
    @pytest.hookimpl(optionalhook=True)
    def pytest_orchestrator_gauges():
        return {"live pools": getattr(sys.modules.get("test_a"), "LIVE", [0])[0]}
"""


@linux_only
@pytest.mark.parametrize("python", [PYTHON, exhaustive(FREE_THREADED)])
def test_only_what_survives_a_collection_is_a_leak(project, python):
    project.write("test_a.py", SUITE)
    project.write("conftest.py", GAUGE)
    project.matrix("threads = 1", python)
    tests = project.run().expect(0).tests
    leaks = {name: test["leaks"][0]["text"] for name, test in tests.items() if "leaks" in test}
    assert leaks == {
        "test_keeps_a_mapping": "64.0 GiB of address space",
        "test_keeps_descriptors": "20 open descriptors",
        "test_keeps_a_pool": "1 live pools",
        "test_last_keeps_a_mapping": "64.0 GiB of address space",
    }
    project.matrix('leaks = "fail"', python)
    outcomes = project.run().expect(1).outcomes
    assert {name for name, outcome in outcomes.items() if outcome == "failed"} == leaks.keys()
    project.matrix('leaks = "ignore"', python)
    assert not any("leaks" in test for test in project.run().expect(0).tests.values())


def test_nothing_is_collected_or_imported_while_no_gauge_rises(project):
    project.matrix("threads = 1", FREE_THREADED, axes="cuda = 13")
    project.write(
        "test_a.py",
        """
        import gc, sys, pytest
        RUNS = []
        def test_first():
            gc.disable()
            gc.callbacks.append(lambda *_: RUNS.append(1))
        @pytest.mark.parametrize("n", range(20))
        def test_later(n):
            assert not RUNS
            assert "cuda.bindings" not in sys.modules
        """,
    )
    assert set(project.run().expect(0).outcomes.values()) == {"passed"}


def test_max_memory_replaces_the_worker_between_tests(project):
    project.matrix('max-memory = "300MiB"\nthreads = 1')
    project.write(
        "test_a.py",
        """
        KEPT = []
        def test_small(): KEPT.append(b"x")
        def test_large(): KEPT.append(b"x" * (400 << 20))
        def test_fresh(): assert not KEPT
        """,
    )
    workers = project.run().expect(0).cell["workers"]
    assert [(len(one["tests"]), one["exit"]) for one in workers] == [
        (2, "passed max-memory (300 MiB)"),
        (1, "finished"),
    ]


def test_what_was_imported_earlier_can_still_be_collected(project):
    project.matrix("threads = 1")
    project.write("pytest.ini", "[pytest]\nfilterwarnings = error")
    project.write(
        "conftest.py",
        """
        import pytest
        class Cycle:
            def __init__(self, held): self.itself, self.held = self, held
        POOL = [Cycle(open(__file__)), Cycle(None)]
        @pytest.fixture
        def pool(): return POOL
        """,
    )
    project.write(
        "test_a.py",
        """
        import gc, weakref
        def test_collects(pool):
            assert any(one is pool for one in gc.get_referrers(pool[1]))
            gone = weakref.ref(pool.pop())
            gc.collect()
            assert gone() is None
        def test_drops_an_open_file(pool): pool.clear()
        """,
    )
    result = project.run().expect(1)
    assert result.outcomes["test_collects"] == "passed"
    assert "ResourceWarning" in result.stderr


@posix_only  # Windows has no gauge for descriptors
def test_a_collection_for_the_gauges_hides_no_warning(project):
    project.matrix("threads = 1")
    project.write("pytest.ini", "[pytest]\nfilterwarnings = error")
    project.write(
        "test_a.py",
        """
        def test_drops_open_files():
            cycle = [open(__file__) for _ in range(20)]
            cycle.append(cycle)
        def test_innocent(): pass
        """,
    )
    result = project.run().expect(1)
    assert result.outcomes == {"test_drops_open_files": "failed", "test_innocent": "passed"}
    assert "ResourceWarning" in result.tests["test_drops_open_files"]["details"]
    result = project.run("--", "-Wdefault").expect(0)
    assert "ResourceWarning" in (result.out / "report.json").read_text(encoding="utf-8")


@linux_only
def test_the_gauges_see_through_a_fake_file_system(project):
    project.matrix('deps = "pyfakefs"\nthreads = 1')
    project.write(
        "test_a.py",
        """
        import mmap, os, socket
        KEPT = []
        def test_creates(fs_module): fs_module.create_file("/x/y")
        def test_keeps_sockets(fs_module): KEPT.extend(socket.socket() for _ in range(20))
        def test_keeps_a_mapping(fs_module): KEPT.append(mmap.mmap(-1, 64 << 30, mmap.MAP_PRIVATE, 0))
        def test_finds(fs_module): assert os.listdir("/x") == ["y"]
        """,
    )
    tests = project.run().expect(0).tests
    assert {name: test["leaks"][0]["text"] for name, test in tests.items() if "leaks" in test} == {
        "test_keeps_sockets": "20 open descriptors",
        "test_keeps_a_mapping": "64.0 GiB of address space",
    }
