"""`orchestrator races` on planted races, and on code that only looks racy."""

import json
import shlex

import pytest
from compiling import shared_library
from harness import CELL, FREE_THREADED, exhaustive, interrupt, linux_only

LIBRARY = """
    import threading, time
    _cache, _guarded, _lock = {}, {}, threading.Lock()
    _scale = _mode = None

    def cached(key):
        if key not in _cache:
            _cache[key] = object()
        return _cache[key]

    def guarded(key):
        with _lock:
            if key not in _guarded:
                time.sleep(0.02)
                _guarded[key] = object()
            return _guarded[key]

    def scaled(number, scale):
        global _scale
        _scale = scale
        return number * _scale

    def set_mode(mode):
        global _mode
        _mode = mode

    def mode():
        return _mode
"""
TESTS = """
    import os, unittest, helper, mylib, pytest
    SEEN, RUNS = [], []

    def test_cached(): assert mylib.cached("a") is mylib.cached("a")

    class TestAgain(unittest.TestCase):
        def test_cached(self): self.assertIs(mylib.cached("b"), mylib.cached("b"))

    def test_guarded(tmp_path):
        (tmp_path / "own").mkdir()
        assert mylib.guarded("a") is mylib.guarded("a")

    @pytest.mark.parametrize("scale", [2, 3])
    def test_scaled(scale): assert mylib.scaled(5, scale) == 5 * scale

    def test_global():
        SEEN.append(1)
        assert len(SEEN) == 1
        SEEN.clear()

    def test_setting():
        mylib.set_mode("fast")
        assert mylib.mode() == "fast"
        mylib.set_mode(None)

    def test_variable():
        with helper.zone("UTC"):
            assert os.environ["ZONE"] == "UTC"

    def test_only_once():
        RUNS.append(1)
        assert len(RUNS) == 1
"""
HELPER = """
    import contextlib, os
    @contextlib.contextmanager
    def zone(name):
        os.environ["ZONE"] = name
        yield
        os.environ.pop("ZONE", None)
"""
ON_PATH = 'pytest-args = ["-o", "pythonpath=."]\n'


def races(project, *args, code=1, **options):
    result = project.reporting("races", "--json", *args, **options).expect(code)
    return result, json.loads(result.stdout.splitlines()[-1])


def line_of(text, source):
    return next(n for n, line in enumerate(text.split("\n"), 1) if source in line)


@pytest.fixture
def planted(project):
    project.write("mylib.py", LIBRARY)
    project.write("tests/test_a.py", TESTS)
    project.write("tests/helper.py", HELPER)
    return project


@pytest.mark.parametrize("python", ["3.12", exhaustive("3.10")])
def test_each_race_is_found_once_with_its_owner_and_shown_in_every_report(planted, python):
    planted.matrix(ON_PATH, python)
    result, found = races(planted, env={"GITHUB_ACTIONS": "true"})
    line = line_of(LIBRARY, "_cache[key] = object()")
    library = {
        race["test"].split("::")[-1][:11]: race for race in found if race["owner"] == "library"
    }
    assert len(found) == 5
    assert library.keys() == {"test_cached", "test_scaled"}
    cached = library["test_cached"]
    assert (cached["kind"], cached["file"], cached["line"]) == ("interleaving", "mylib.py", line)
    assert library["test_scaled"]["line"] == line_of(LIBRARY, "return number * _scale")
    titles = {
        test["race"]["test"]: test["message"] for test in result.cell["tests"] if "race" in test
    }
    assert titles["tests/test_a.py::test_global"].startswith("the test's own race")
    assert titles["tests/test_a.py::test_global"].endswith("on test_a.SEEN")
    assert titles["tests/test_a.py::test_setting"].startswith("the process's race in test_setting")
    assert titles["tests/test_a.py::test_setting"].endswith("on mylib._mode")
    assert titles["tests/test_a.py::test_variable"].endswith("on os.environ['ZONE']")

    assert "it fails when it is merely run twice" in result.tests["test_only_once"]["message"]
    assert "of the library that they reach (100%)" in result.stderr
    assert f"mylib.py:{line} in cached: _cache[key] = object()" in result.stderr
    assert f"::error file=mylib.py,line={line}," in result.stdout
    assert len(result.junit.findall(".//failure")) == 2
    assert "race in cached of mylib.py, on mylib._cache" in result.junit.find(".//failure").get(
        "message"
    )
    assert "--replay=" in (result.out / "report.html").read_text()
    assert "has a command of its own" in planted.cli("repro", result.out).expect(2).stderr

    command = shlex.split(cached["command"])[1:]
    for _ in range(2):
        assert "race in cached of mylib.py" in planted.cli(*command).expect(1).stderr
    planted.write(
        "mylib.py", LIBRARY.replace("_cache[key] = object()", "_cache.setdefault(key, object())")
    )
    planted.cli(*command).expect(0)
    planted.write("mylib.py", "\n" * 50 + LIBRARY.replace("\n    ", "\n"))
    assert "no longer comes to the place" in planted.cli(*command).expect(3).stderr


def test_a_known_race_is_green_until_a_new_one_comes(planted):
    planted.matrix(ON_PATH + '[[xfail]]\nerror = "on mylib._cache"\nreason = "a ticket"')
    result, [known] = races(planted, "--", "-k", "test_cached", code=0)
    assert known["owner"] == "library"
    assert "known failure: a ticket" in result.stderr
    races(planted, "--", "-k", "test_cached or test_scaled")


def test_a_group_with_one_thread_is_tried_only_by_name(planted):
    planted.matrix(ON_PATH + '[groups.serial]\npaths = "tests/test_a.py::*cached"\nthreads = 1')
    result, found = races(planted, "--", "-k", "cached or guarded", code=0)
    assert (found, list(result.tests)) == ([], ["test_guarded"])
    races(planted, f"{CELL}-serial")
    assert "no test could be tried" in races(planted, "--", "-k", "only_once", code=3)[0].stderr
    assert "is not a trial" in planted.cli("races", "--replay={").expect(2).stderr


def test_where_a_fork_is_unsafe_each_trial_has_a_fresh_worker(planted):
    planted.matrix(ON_PATH)
    planted.write(
        "conftest.py",
        """
        import os, threading
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        os.register_at_fork(before=lambda: open("forked", "w").close())
        """,
    )
    _, [race] = races(planted, "--test=tests/test_a.py::test_cached")
    assert race["line"] == line_of(LIBRARY, "_cache[key] = object()")
    assert not (planted.root / "forked").exists()


def test_a_patch_is_not_the_librarys_race_and_one_fault_on_two_states_is_one(project):
    project.matrix(ON_PATH)
    project.write(
        "mylib.py",
        """
        import functools, platform
        _is_on, _table = False, None

        @functools.cache
        def system():
            return platform.system()

        def prepare(): pass

        def turn_on(is_large):
            global _is_on, _table
            if _is_on:
                return len(_table)
            _is_on = True
            if is_large:
                _table = [0] * 9
            else:
                _table = [0]
        """,
    )
    project.write(
        "tests/test_a.py",
        """
        import mylib
        from unittest import mock
        def test_patches():
            with mock.patch("platform.system", return_value="Plan 9"):
                mylib.prepare()
                assert mylib.system() == "Plan 9"
        def test_large(): mylib.turn_on(True)
        def test_small(): mylib.turn_on(False)
        """,
    )
    result, found = races(project)
    assert sorted(race["owner"] for race in found) == ["library", "process"]
    assert (
        "the process's race in test_patches of tests/test_a.py, on platform.system" in result.stderr
    )


def test_a_deadlock_is_told_from_a_slow_call(project):
    project.matrix(ON_PATH)
    project.write(
        "mylib.py",
        """
        import threading, time
        A, B = threading.Lock(), threading.Lock()
        def both(first, second):
            with first:
                with second:
                    return True
        def slow():
            with A:
                time.sleep(1.2)
        """,
    )
    project.write(
        "tests/test_a.py",
        """
        import mylib, pytest
        @pytest.mark.parametrize("locks", ["AB", "BA"])
        def test_both(locks): assert mylib.both(*(getattr(mylib, name) for name in locks))
        def test_slow(): mylib.slow()
        """,
    )
    _, [race] = races(project, "--budget=20")
    assert (race["kind"], race["owner"], race["line"]) == ("deadlock", "library", 6)


BUFFER = """
    #include <stdlib.h>
    #include <unistd.h>
    static int crashes;  // a second abort would cut off the stack that the first one writes
    static void crash(void) { if (__sync_fetch_and_add(&crashes, 1)) sleep(5); abort(); }
    void use(volatile int *is_busy) { if ((*is_busy)++) crash(); usleep(200); (*is_busy)--; }
"""


@linux_only
def test_sharing_counts_only_what_one_thread_does_not_show_and_repeats_no_write(project):
    project.matrix(ON_PATH, FREE_THREADED)
    shared_library(project.write("buffer.c", BUFFER), project.root / "buffer.so")
    project.write(
        "native.py",
        """
        import ctypes, os
        use = ctypes.CDLL(os.path.abspath("buffer.so")).use
        class Buffer:
            def __init__(self): self.is_busy = ctypes.c_int()
            def use(self): use(ctypes.byref(self.is_busy))
        """,
    )
    project.write(
        "brittle.py",
        """
        import os
        class Handle:
            is_closed = False
            def close(self):
                if self.is_closed: os.abort()
                self.is_closed = True
        """,
    )
    project.write(
        "pure.py",
        """
        import os
        LOG = os.path.abspath("log")
        class Pair:
            left = right = 0
            def step(self):
                self.left += 1; os.sched_yield()  # or busy CPUs seldom let another thread in
                self.right += 1
                assert self.left == self.right
            def save(self):
                with open(LOG, "a") as file: file.write("x" if self.left == 1 else "repeated")
        """,
    )
    project.write(
        "tests/test_a.py",
        """
        import brittle, native, pure
        def test_native():
            buffer = native.Buffer()
            buffer.use()
        def test_brittle():
            handle = brittle.Handle()
            handle.close()
        def test_pure():
            pair = pure.Pair()
            pair.step()
            pair.save()
        """,
    )
    result, found = races(project, "--budget=20")
    assert {(race["kind"], race["owner"], race["file"]) for race in found} == {
        ("crash", "library", "native.py"),
        ("crash", "library", "pure.py"),
    }
    assert "tests/test_a.py:5: buffer.use()" in result.stderr
    assert "Fatal Python error: Aborted" in result.stderr
    assert set((project.root / "log").read_text()) == {"x"}


def test_no_trial_changes_a_file_of_the_projects(project):
    project.matrix()
    project.write("data/precious.txt", "kept")
    project.write(
        "tests/test_a.py",
        """
        import os, pathlib, shutil, sqlite3, pytest
        def test_uri(): sqlite3.connect("file:data/precious.txt?mode=rw", uri=True)
        HOME = os.getcwd()
        def test_cleans_up(tmp_path):
            os.chdir(tmp_path)
            pathlib.Path("data").mkdir(exist_ok=True)
            shutil.rmtree("data")
            os.chdir(HOME)
        def test_restores():
            path = pathlib.Path("data/precious.txt")
            before = path.read_text()
            path.write_text("spoilt")
            path.write_text(before)
        """,
    )
    result, _ = races(project, code=0)
    assert "pauses of tests/test_a.py::test_cleans_up say nothing" in result.stderr
    for name in ("test_restores", "test_uri"):
        assert result.tests[name]["message"] == "it would change the file data/precious.txt"
    assert (project.root / "data/precious.txt").read_text() == "kept"


@linux_only
def test_no_trial_reaches_a_file_through_a_descriptor_or_a_link(project):
    project.matrix()
    precious = project.write("data/precious.txt", "kept")
    dangling = precious.with_name("dangling")
    dangling.symlink_to("absent")
    project.write(
        "tests/test_a.py",
        """
        import os, shutil
        def test_removes(): os.remove("precious.txt", dir_fd=os.open("data", os.O_RDONLY))
        def test_renames():
            data = os.open("data", os.O_RDONLY)
            os.rename("precious.txt", "moved", src_dir_fd=data, dst_dir_fd=data)
        def test_links(tmp_path):
            os.link("data/precious.txt", tmp_path / "same")
            (tmp_path / "same").write_text("spoilt")
        def test_unlinks(): os.remove("data/dangling")
        def test_cleans_up(tmp_path):
            (tmp_path / "own").mkdir()
            (tmp_path / "own/link").symlink_to(os.path.abspath("data/precious.txt"))
            shutil.rmtree(tmp_path / "own")
        """,
    )
    result, _ = races(project, code=0)
    assert (precious.read_text(), dangling.is_symlink()) == ("kept", True)
    for name in ("test_removes", "test_renames", "test_links"):
        assert result.tests[name]["message"] == "it would change the file data/precious.txt"
    assert result.tests["test_unlinks"]["message"] == "it would change the file data/dangling"
    assert result.tests["test_cleans_up"]["outcome"] == "passed"


@pytest.mark.exhaustive
def test_with_no_matrix_races_are_told_apart_and_told_from_what_the_tests_do(project):
    store = """
        class {name}:
            known = {{}}
            def get(self, key):
                if key not in self.known:
                    self.known[key] = object()
                return self.known[key]
    """
    project.write(
        "mylib/__init__.py",
        store.format(name="Colours")
        + store.format(name="Units")
        + """
        import threading, time
        def timed():
            start = time.time()
            return time.time() - start
        class Database:
            def __init__(self): self.lock = threading.RLock()
            def begin(self): self.lock.acquire()
        class Contract:
            def test_units(self): assert Units().get(1) is Units().get(1)
        """,
    )
    project.write("mylib/tests/__init__.py")
    project.write(
        "mylib/tests/test_a.py",
        """
        import os, mylib
        from unittest import mock
        class TestUnits(mylib.Contract): pass
        def test_colours():
            os.environ["UNRELATED"] = "1"
            assert mylib.Colours().get(1) is mylib.Colours().get(1)
        def test_timed():
            with mock.patch("mylib.time") as clock:
                clock.time.side_effect = [1, 3]
                assert mylib.timed() == 2
        def test_transaction():
            database = mylib.Database()
            database.begin()
        """,
    )
    result, _ = races(project, "--", "mylib")
    failed = sorted(test["message"] for test in result.cell["tests"] if test["outcome"] == "failed")
    assert [message.rpartition(", on ")[2] for message in failed] == [
        "Colours.known",
        "Units.known",
    ]
    project.write("mylib/tests/test_b.py", "import missing")
    assert "could not be collected" in races(project, "--", "-k", "timed", code=3)[0].stderr


def test_an_interrupt_keeps_what_was_found(planted):
    planted.matrix(ON_PATH)
    planted.write("tests/test_b.py", "".join(f"def test_{n}(): pass\n" for n in range(300)))
    planted.write(
        "tests/test_a.py",
        "import mylib\n"
        + "".join(
            f"def test_{n}(): assert mylib.cached(1) is mylib.cached(1)\n" for n in range(300)
        ),
    )
    process, out = planted.start(command="races")
    assert any("FOUND race in cached" in line for line in process.stderr)
    interrupt(process)
    assert "failed" in [
        test["outcome"] for test in planted.finish(process, out).expect(130).cell["tests"]
    ]


def test_triage_says_whose_race_it_is_and_sets_each_aside_by_its_cause(project):
    project.matrix(ON_PATH, FREE_THREADED)
    slow = LIBRARY.replace("_cache[key] = object()", "_cache[key] = time.sleep(0.05) or object()")
    project.write("mylib.py", slow)
    project.write("tests/helper.py", HELPER)
    project.write(
        "tests/test_a.py",
        """
        import os, time, helper, mylib, pytest
        @pytest.fixture(scope="session")
        def inbox(): return []
        def take_turn(inbox):
            inbox.append(1)
            time.sleep(0.05)
            assert inbox == [inbox.pop()][:0]
        def test_first(inbox): take_turn(inbox)
        def test_second(inbox): take_turn(inbox)
        def test_cached(thread_index):
            time.sleep(0.01 * thread_index)
            first = mylib.cached("a")
            time.sleep(0.1)
            assert first is mylib.cached("a")
        def test_variable(thread_index):
            with helper.zone(str(thread_index)):
                time.sleep(0.05)
                assert os.environ.get("ZONE") == str(thread_index)
        """
        + "".join(f"def test_fine_{n}(): pass\n        " for n in range(20)),
    )
    out = project.run().expect(1).out
    result = project.cli("triage", out, "--apply", "--json", "--budget=80").expect(1)
    found = {finding["test"].partition("::")[2]: finding for finding in json.loads(result.stdout)}
    assert {name: finding["owner"] for name, finding in found.items()} == {
        "test_first": "test",
        "test_second": "test",
        "test_cached": "library",
        "test_variable": "process",
    }
    line = line_of(slow, "_cache[key] =")
    assert (found["test_cached"]["file"], found["test_cached"]["line"]) == ("mylib.py", line)
    written = (project.root / "matrices/m.toml").read_text()
    assert f'test_cached", # the library races at mylib.py:{line}, on mylib._cache' in written
    assert '"inbox", # 2 of its 2 tests race; the copies share the fixture inbox' in written
    assert "# the copies share os.environ['ZONE'], of the whole process" in written
    after = project.run().expect(0)
    assert after.tests["test_cached"]["group"] == "library-races"
    assert "known races of the library: 1 test set aside" in after.stderr


def test_triage_does_not_hide_a_crash_behind_per_thread_fixtures(project):
    project.matrix(python=FREE_THREADED)
    project.write(
        "test_a.py",
        """
        import os, time, pytest
        @pytest.fixture
        def handle(): return []
        def test_shared(handle):
            handle.append(1)
            time.sleep(0.05)
            if len(handle) > 1: os.abort()
            handle.clear()
        """,
    )
    project.cli("triage", project.run().expect(1).out, "--apply", "--budget=40").expect(1)
    written = (project.root / "matrices/m.toml").read_text()
    assert "per-thread" not in written
    assert "[groups.library-races]" in written
    assert "# CRASHES with copies" in written


@pytest.mark.exhaustive
def test_an_entry_is_needed_as_long_as_pausing_shows_its_race(planted):
    paths = ["tests/test_a.py::test_cached", "tests/test_a.py::test_guarded"]
    groups = f"[groups.serial]\npaths = {json.dumps(paths)}\nthreads = 1"
    planted.matrix(ON_PATH + groups)
    late = 'test_cached(thread_index): __import__("time").sleep(thread_index / 10); assert'
    planted.write("tests/test_a.py", TESTS.replace("test_cached(): assert", late))
    said = planted.run("--group=serial", "--threads=2").expect(0).stderr
    assert f"still needed      paths: {paths[0]} (pausing shows it: race in cached" in said
    assert f"no longer needed  paths: {paths[1]}" in said


def test_a_race_in_the_librarys_own_testing_package_is_the_librarys(project):
    project.matrix(ON_PATH)
    project.write("mylib/__init__.py")
    project.write("mylib/testing/__init__.py", LIBRARY)
    project.write(
        "mylib/testing/test_a.py",
        "from mylib.testing import cached\ndef test_a(): assert cached(1) is cached(1)",
    )
    project.write("tests/__init__.py")
    project.write("tests/testing.py", LIBRARY)
    project.write(
        "tests/test_b.py",
        "import pytest\nfrom .testing import scaled\n@pytest.mark.parametrize('n', [2, 3])\n"
        "def test_b(n): assert scaled(5, n) == 5 * n",
    )
    owners = {race["file"]: race["owner"] for race in races(project)[1]}
    assert owners == {"mylib/testing/__init__.py": "library", "tests/testing.py": "test"}


@linux_only
@pytest.mark.parametrize("end", ["os._exit(5)", "libc.mkdir(ONCE, 0o700) or os.abort()"])
def test_an_exit_under_a_pause_and_a_crash_that_comes_once_are_the_librarys(project, tmp_path, end):
    project.matrix()
    project.write(
        "mylib.py",
        f"""
        import ctypes, os
        BUSY, ONCE, libc = [], {bytes(tmp_path / "once")}, ctypes.CDLL(None)
        def solve():
            BUSY.append(1)
            if len(BUSY) > 1 and not os.path.exists(ONCE):
                {end}
            BUSY.pop()
        """,
    )
    project.write("test_a.py", "import mylib\ndef test_a(): mylib.solve()")
    _, [found] = races(project, "-j1")
    assert (found["kind"], found["owner"]) == ("crash", "library")
