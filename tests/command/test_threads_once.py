"""Copies change the number of threads, and nothing else."""

import pytest
from harness import FREE_THREADED, PYTHON, exhaustive, posix_only

PER_THREAD = 'fixtures = "per-thread"\n'
LIBRARY = """
    import os, signal
    def listen(): signal.signal(signal.SIGINT, signal.default_int_handler)
    def remember(value): os.environ["REMEMBERED"] = value
"""
HELPERS = """
    import os
    def set_zone(): os.environ["ZONE"] = "UTC"
"""
ONCE = """
    import contextlib, io, math, os, signal, threading, unittest, pytest
    from unittest.mock import patch
    import helpers, library
    pytest_plugins = "helpers"

    RUNS = []
    MEETING = threading.Barrier(4)

    @patch.object(math, "erfc")
    def test_decorator(fake): assert math.erfc is fake

    @patch("math.gamma")
    class TestPatched(unittest.TestCase):
        def test_method(self, fake): assert math.gamma is fake

    class TestStarted(unittest.TestCase):
        def setUp(self):
            patcher = patch.object(math, "erf")
            self.fake = patcher.start()
            self.addCleanup(patcher.stop)
        def test_set_up(self): assert math.erf is self.fake

    @pytest.fixture
    def patcher(request): return request.getfixturevalue("monkeypatch")

    def test_through_a_fixture(patcher): patcher.setenv("LEAKED", "1")

    def test_nothing_has_leaked():
        assert "LEAKED" not in os.environ and math.erfc(0) + math.gamma(1) + math.erf(0) == 2

    def test_one_copy_on_purpose(thread_index):
        if thread_index == 0: os.environ["ON_PURPOSE"] = "1"
        MEETING.wait(60)

    def test_signal(num_parallel_threads):
        RUNS.append(num_parallel_threads)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        assert RUNS == [1]

    def test_child():
        if hasattr(os, "fork"):
            if not (child := os.fork()):
                signal.signal(signal.SIGINT, signal.SIG_DFL)
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0

    def test_helper(): helpers.set_zone()

    def test_fails_once_too():
        with contextlib.redirect_stdout(io.StringIO()): assert False, "also alone"

    def test_race_before_the_change(thread_index):
        assert thread_index != 2, "a real race"
        os.chdir(".")

    def test_race_before_the_clean_up(thread_index):
        try:
            if thread_index == 2: raise KeyError("a real race")
        finally: os.chdir(".")

    def test_library_signal(): library.listen()

    def test_library_variable(thread_index):
        library.remember(str(thread_index))
        MEETING.wait(60)
        assert os.environ["REMEMBERED"] == str(thread_index)
"""


@pytest.mark.parametrize(
    ("fixtures", "version"), [("per-thread", "9"), exhaustive("shared", "8.4")]
)
def test_a_test_that_changes_the_process_runs_once_and_a_library_is_not_excused(
    project, fixtures, version
):
    settings = f'fixtures = "{fixtures}"\ndeps = ["pytest=={version}.*", "pytest-asyncio"]'
    project.matrix(f'{settings}\nafter-failure = "continue"\nsplit = "test"', FREE_THREADED)
    project.write("tests/library.py", LIBRARY)  # the name of its folder excuses nothing
    project.write("tests/helpers.py", HELPERS)
    project.write("tests/test_a.py", ONCE)
    result = project.run("-j1").expect(1)
    tests = result.tests
    if fixtures == "shared":  # where setUp runs once, before the copies
        assert tests.pop("TestStarted::test_set_up")["outcome"] == "passed"
    else:
        assert "patches an object" in tests.pop("TestStarted::test_set_up")["single_thread_reason"]
    assert {name: (test["outcome"], test["threads"]) for name, test in tests.items()} == {
        "test_decorator": ("passed", 1),
        "TestPatched::test_method": ("passed", 1),
        "test_through_a_fixture": ("passed", 1),
        "test_nothing_has_leaked": ("passed", 4),
        "test_one_copy_on_purpose": ("passed", 4),
        "test_signal": ("passed", 1),
        "test_child": ("passed", 4),
        "test_helper": ("passed", 1),
        "test_fails_once_too": ("failed", 1),
        "test_race_before_the_change": ("failed", 4),
        "test_race_before_the_clean_up": ("failed", 4),
        "test_library_signal": ("failed", 4),
        "test_library_variable": ("failed", 4),
    }
    reasons = {name: test.get("single_thread_reason") for name, test in tests.items()}
    assert reasons["test_signal"].startswith("sets a signal handler at test_a.py:")
    assert reasons["test_helper"] == "changes os.environ at helpers.py:3"
    assert "monkeypatch through the fixture patcher" in reasons["test_through_a_fixture"]
    assert "a real race" in tests["test_race_before_the_clean_up"]["message"]
    assert "sets a signal handler at library.py:3" in tests["test_library_signal"]["details"]
    assert "changes os.environ at library.py:4" in tests["test_library_variable"]["details"]
    assert not any("attempts" in test for test in tests.values())
    # Only the three that were stopped halfway cost a worker.
    exits = [worker["exit"] for worker in result.cell["workers"]]
    assert (exits, result.problems) == (["copies were stopped"] * 3 + ["finished"], "")


@pytest.mark.parametrize(
    ("split", "last_user"), [("module", "test_moves"), ("test", "test_leaves")]
)
def test_stopped_copies_hide_no_failure_of_a_wider_fixture_and_exec_runs_them_once(
    project, split, last_user
):
    project.matrix(f'{PER_THREAD}threads = 4\nsplit = "{split}"')
    project.write(
        "test_a.py",
        """
        import os, pytest
        @pytest.fixture(scope="module")
        def ledger():
            yield (entries := [])
            assert not entries, "left behind"
        def test_leaves(ledger): ledger.append(1)
        def test_moves(ledger): os.chdir(".")
        """,
    )
    outcomes = project.run("-j1").expect(1).outcomes
    assert outcomes == {"test_leaves": "passed", "test_moves": "passed", last_user: "error"}
    outside = project.cli("exec", f"m-py{PYTHON}-parallel", "--", "pytest", "-k", "moves")
    assert "1 passed" in outside.expect(0).stdout


IN_ORDER = """
    import os, threading, pytest
    import selfplugged

    SEEN, LOCK, MEETING = set(), threading.Lock(), threading.Barrier(4)

    def test_first(): SEEN.add("first")
    def test_needs_the_first(): os.chdir("."); assert "first" in SEEN
    def test_spoilt_by_the_first(): os.chdir("."); assert "first" not in SEEN

    def test_cleans_its_own_folder(tmp_path):
        before = os.getcwd()
        try:
            os.chdir(tmp_path)
            open("data.txt", "w").close()
        finally:
            os.remove("data.txt")
            os.chdir(before)

    def test_some_copies(thread_index):
        if thread_index % 2: os.environ["ODD"] = "1"
        MEETING.wait(60)

    def test_in_turn():
        assert LOCK.acquire(timeout=60)
        os.environ["IN_TURN"] = "1"
        LOCK.release()

    def test_library_that_is_a_plugin(): selfplugged.remember("1")
    def test_fixture_of_a_plugin(zone): assert os.path.exists("data.txt")
"""
SELF_PLUGGED = """
    import os, pytest
    def remember(value): os.environ["REMEMBERED"] = value
    @pytest.fixture
    def zone(): os.environ["ZONE"] = "UTC"
"""


STAYS_AWAY = """
    import os, pytest

    @pytest.fixture
    def tidy():
        before = os.getcwd()
        yield
        os.remove("data.txt")
        os.chdir(before)

    @pytest.fixture
    def at_home():
        yield
        open("came-home", "a").write("x")

    def test_stays(tidy, tmp_path):
        os.chdir(tmp_path)
        open("data.txt", "w").close()

    def test_returns(at_home, tmp_path):
        before = os.getcwd()
        try: os.chdir(tmp_path)
        finally: os.chdir(before)

    def test_afterwards(): assert os.path.exists("data.txt")
"""


@pytest.mark.parametrize(("fixtures", "teardowns"), [("shared", 2), ("per-thread", 3)])
def test_a_teardown_that_counts_on_a_stopped_chdir_deletes_nothing(project, fixtures, teardowns):
    project.matrix(f'fixtures = "{fixtures}"\nthreads = 2')
    project.write("data.txt", "the user's")
    project.write("test_a.py", STAYS_AWAY)
    project.run("-j1").expect(0)
    assert (project.root / "data.txt").read_text().strip() == "the user's"
    assert (project.root / "came-home").read_text() == "x" * teardowns


def test_a_stop_loses_no_state_and_no_file_and_leaves_no_copy_waiting(project):
    project.matrix(f'{PER_THREAD}threads = 4\nafter-failure = "continue"')
    project.write("pytest.ini", "[pytest]\npythonpath = site")
    project.write("site/selfplugged.py", SELF_PLUGGED)
    project.write("site/selfplugged-1.dist-info/METADATA", "Name: selfplugged\nVersion: 1")
    project.write("site/selfplugged-1.dist-info/entry_points.txt", "[pytest11]\nown = selfplugged")
    project.write("data.txt", "the user's")
    project.write("test_a.py", IN_ORDER)
    tests = project.run("-j1").expect(1).tests
    assert {name: (test["outcome"], test["threads"]) for name, test in tests.items()} == {
        "test_first": ("passed", 4),
        "test_needs_the_first": ("passed", 1),
        "test_spoilt_by_the_first": ("failed", 1),
        "test_cleans_its_own_folder": ("passed", 1),
        "test_some_copies": ("passed", 4),
        "test_in_turn": ("passed", 4),
        "test_library_that_is_a_plugin": ("passed", 4),
        "test_fixture_of_a_plugin": ("passed", 1),
    }
    assert "were stopped halfway" in tests["test_spoilt_by_the_first"]["details"]
    assert (project.root / "data.txt").read_text().strip() == "the user's"


HOOKS = """
    import decimal, warnings, pytest

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(item, call):
        report = yield
        left = getattr(item, "problems", None) or item.stash.get(KEY, None)
        if "by_argument" in item.name and call.when == "call":
            left = item.funcargs["problems"]
        if left and call.when == "call":
            report.outcome, report.longrepr = "failed", "softly"
        return report

    KEY = pytest.StashKey()

    @pytest.fixture
    def problems(): return []

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(item):
        with warnings.catch_warnings(), decimal.localcontext() as context:
            if "by_hook" in item.name:
                warnings.simplefilter("error")
                context.prec = 3
            return (yield)
"""
NOT_LOST = """
    import decimal, os, threading, types, unittest, warnings, pytest
    from conftest import KEY

    def test_note(request, thread_index): request.node.problems = thread_index == 3
    def test_stash(request, thread_index): request.node.stash[KEY] = thread_index == 1
    def test_by_argument(problems, thread_index): problems.extend([1] * (thread_index == 2))

    @pytest.mark.iterations(3)
    def test_note_in_an_iteration(request, iteration_index, thread_index):
        request.node.problems = (iteration_index, thread_index) == (1, 2)

    def test_note_before_a_stop(request, thread_index):
        request.node.problems = thread_index == 3
        os.chdir(".")

    LOCK = threading.Lock()

    @pytest.fixture
    def device():
        if not LOCK.acquire(blocking=False): pytest.skip("busy")
        yield
        LOCK.release()

    def test_busy(device): assert False

    class TestBusy(unittest.TestCase):
        def setUp(self):
            if not LOCK.acquire(blocking=False): self.skipTest("busy")
            self.addCleanup(LOCK.release)
        def test_it(self): self.fail()

    def test_filter_by_hook(): warnings.warn("careful")

    @pytest.fixture
    def strict():
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            yield

    def test_filter_by_fixture(strict): warnings.warn("careful")

    def test_precision_by_hook(): assert str(decimal.Decimal(1) / 3) == "0.333"

    @pytest.fixture(scope="module")
    def coarse():
        with decimal.localcontext() as context:
            context.prec = 2
            yield

    @unittest.skip("elsewhere")
    class TestSkipped(unittest.TestCase):
        def test_it(self): self.fail()

    @pytest.mark.iterations(3)
    class TestIterations:
        @pytest.mark.parametrize("stack", [[1]])
        def test_fresh(self, problems, stack):
            assert not vars(self) and not problems
            self.used = problems.append(stack.pop())
        @pytest.mark.thread_unsafe
        def test_fresh_on_one_thread(self, problems):
            assert not vars(self) and not problems
            self.used = problems.append(1)
        def test_fresh_after_a_stop(self):
            assert not vars(self)
            self.used = os.chdir(".")

    @pytest.mark.parametrize("round", range(3))
    def test_recwarn(recwarn, round):
        warnings.warn("old")
        assert len(recwarn) == 1

    MEETING = threading.Barrier(4)

    @pytest.mark.parametrize("outcome", [pytest.raises(UserWarning)], ids=["raises"])
    def test_expects(outcome):
        with outcome:
            MEETING.wait(60)
            raise UserWarning

    @pytest.mark.parametrize("box", [types.SimpleNamespace(jobs=[1])], ids=["box"])
    def test_shares(box): box.jobs.pop()

    def test_late_fixture(request):
        request.getfixturevalue("coarse")
        assert str(decimal.Decimal(1) / 3) == "0.33"
"""
PROXY = """
    import types
    class Proxy:
        def __getattr__(self, name):
            raise (AttributeError if name.startswith("_") else RuntimeError)(name)
    web = types.SimpleNamespace(g=Proxy())
    def test_proxy():
        def view(): return web.g.get("x")
"""


@pytest.mark.parametrize("python", [FREE_THREADED, PYTHON])
def test_no_copys_failure_is_lost_and_none_is_made_up(project, python):
    project.matrix(f'{PER_THREAD}threads = 4\nafter-failure = "continue"', python)
    project.write("pytest.ini", "[pytest]\nfilterwarnings = error::RuntimeWarning")
    project.write("conftest.py", HOOKS)
    project.write("test_a.py", NOT_LOST)
    project.write("test_b.py", PROXY)
    tests = project.run("-j1").expect(1).tests
    red = [
        "test_note",
        "test_note_before_a_stop",
        "test_stash",
        "test_by_argument",
        "test_note_in_an_iteration",
        "test_busy",
    ]
    red += [
        "TestBusy::test_it",
        "test_filter_by_hook",
        "test_filter_by_fixture",
        "test_shares[box]",
    ]
    assert {
        name: test["outcome"] for name, test in tests.items() if test["outcome"] != "passed"
    } == {
        **dict.fromkeys(red, "failed"),
        "TestSkipped::test_it": "skipped",
    }
    assert tests["test_note"]["message"] == "softly (1 of 4 copies failed)"
    assert tests["test_busy"]["single_thread_reason"] == "fixture 'device' skipped a second copy"
    assert tests["test_shares[box]"]["shared_fixtures"] == ["box"]
    copied = ("test_proxy", "test_expects[raises]", "TestIterations::test_fresh[stack0]")
    assert {tests[name]["threads"] for name in copied} == {4}


@posix_only
@pytest.mark.older_tools
def test_a_forked_test_has_its_copies_on_record_and_coverage_follows_them(project):
    project.matrix(f'{PER_THREAD}threads = 4\ndeps = ["pytest-forked", "pytest-cov", "pytest<9"]')
    project.write(".coveragerc", "[run]\nconcurrency = multiprocessing\n[report]\nfail_under = 100")
    project.write("library.py", "def double(x):\n    return 2 * x")
    project.write(
        "test_a.py",
        """
        import os, library, pytest
        @pytest.mark.forked
        def test_apart(): pass
        @pytest.mark.forked
        def test_moves(): os.chdir(".")
        def test_double(): assert library.double(1) == 2
        """,
    )
    tests = project.run("-j1", "--", "--cov=library").expect(0).tests
    assert [test["threads"] for test in tests.values()] == [4, 1, 4]


def test_min_threaded_names_the_fixture_and_is_judged_over_all_shards(project):
    project.matrix('threads = 4\nmin-threaded = "60%"')
    project.write("test_a.py", "def test_a(): pass\ndef test_b(): pass")
    unsafe = "import pytest\n@pytest.fixture(autouse=True)\ndef tidy(monkeypatch): pass\n"
    project.write("test_b.py", f"{unsafe}def test_c(): pass\ndef test_d(): pass")
    shards = [project.run("--shard", f"{index}/2").expect(0).out for index in (1, 2)]
    problems = project.reporting("merge", *shards).expect(1).problems
    assert 'threaded 2 of 4 tests, less than min-threaded = "60%"' in problems
    assert "monkeypatch through the fixture tidy" in problems
    assert project.run().expect(1).problems == problems
    project.run("--", "-k", "test_c").expect(0)
    project.run("--threads", "1").expect(0)
    project.write("test_b.py", "def test_c(): pass\ndef test_d(): pass")
    shards = [project.run("--shard", f"{n}/2", "--threads", str(n)).expect(0).out for n in (1, 2)]
    assert "threaded 2 of 4 tests" in project.reporting("merge", *shards).expect(1).problems


def test_one_worker_shows_output_as_it_comes_and_a_breakpoint_names_the_command(project):
    project.matrix("threads = 2")
    project.write(
        "test_a.py",
        """
        import os, time
        def test_waits():
            print("can you hear me")
            while not os.path.exists("heard"): time.sleep(0.02)
        def test_stops(): breakpoint()
        """,
    )
    process, out = project.start("-j1", "--", "-s")
    assert any("can you hear me" in line for line in process.stderr)
    project.write("heard")
    stopped = project.finish(process, out).expect(1).tests["test_stops"]
    command = f"exec m-py{PYTHON}-parallel -- pytest --parallel-threads=1 test_a.py::test_stops"
    assert f"needs a terminal: orchestrator {command}" in stopped["message"]
    assert "(Pdb)" in project.cli(*command.split()).stdout


def test_a_late_teardown_survives_an_old_style_hook_where_warnings_are_errors(project):
    project.matrix("threads = 2")
    project.write("pytest.ini", "[pytest]\nfilterwarnings = error")
    project.write(
        "conftest.py",
        """
        import pytest
        @pytest.hookimpl(hookwrapper=True)
        def pytest_runtest_protocol(item):
            item.note = 1
            yield
            del item.note
        @pytest.hookimpl(hookwrapper=True)
        def pytest_runtest_makereport(item):
            yield
            item.note
        """,
    )
    wide = "import pytest\n@pytest.fixture(scope='module')\ndef wide(): yield\n"
    project.write("test_a.py", f"{wide}def test_a(wide): assert False\ndef test_b(wide): pass")
    assert project.run().expect(1).outcomes == {"test_a": "failed", "test_b": "passed"}


def test_a_test_that_depends_on_another_is_not_skipped_for_running_once(project):
    project.matrix('threads = 2\ndeps = "pytest-dependency"')
    project.write(
        "test_a.py",
        """
        import os, pytest
        @pytest.mark.dependency()
        def test_first(): pass
        @pytest.mark.dependency(depends=["test_first"])
        def test_moves(): os.chdir(".")
        @pytest.mark.dependency(depends=["test_moves"])
        def test_last(): assert False
        """,
    )
    assert list(project.run().expect(1).outcomes.values()) == ["passed", "passed", "failed"]


def test_a_stopped_copys_clean_up_follows_the_variable_at_which_it_was_stopped(project):
    project.matrix("threads = 2")
    kept = [project.write(f"{folder}/notes.txt", "precious") for folder in ("data", "cache")]
    project.write(
        "test_a.py",
        """
        import os, pathlib, shutil, pytest
        HERE = pathlib.Path(__file__).parent
        def purge(name): shutil.rmtree(pathlib.Path(os.environ.get("BASE", HERE), name), True)
        def redirect(path): os.environ.update(BASE=str(path))
        @pytest.fixture
        def cache():
            assert "BASE" not in os.environ
            yield
            purge("cache")
        def test_first(): pass  # so that the next runs again in this process
        def test_a(tmp_path, cache):
            try:
                redirect(tmp_path)
            finally:
                purge("data")
        """,
    )
    assert "changes os.environ" in project.run().expect(0).tests["test_a"]["single_thread_reason"]
    assert [path.read_text() for path in kept] == ["precious"] * 2


def test_one_copys_error_that_no_xfail_expects_is_red(project):
    project.matrix("threads = 2")
    project.write(
        "test_a.py",
        """
        import pytest
        @pytest.mark.xfail(raises=pytest.RaisesExc(ValueError))
        @pytest.mark.xfail(False, reason="elsewhere")
        def test_differs(thread_index): raise [ValueError, KeyError][thread_index]
        """,
    )
    assert project.run().expect(1).outcomes == {"test_differs": "failed"}
