"""What the copies of a test share, and what each has for itself.

These run on the oldest and the newest pytest, and so notice when a release moves a private name
that worker/compat/pytest_for_copies.py uses.
"""

import pytest
from harness import FREE_THREADED, exhaustive

CONFTEST = """
    import threading, pytest

    MADE, EVENTS = [], []

    @pytest.fixture(scope="session")
    def wide():
        MADE.append(threading.current_thread())
        return object()

    @pytest.fixture(scope="module")
    def wide_by_name():
        MADE.append(threading.current_thread())
        return object()

    @pytest.fixture
    def own(wide, thread_index):
        thread = threading.current_thread()
        EVENTS.append(f"up {thread_index}")
        yield [thread]
        assert threading.current_thread() is thread
        EVENTS.append(f"down {thread_index}")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(item, call):
        report = yield
        setattr(item, f"report_{call.when}", report)
        return report

    def pytest_collection_modifyitems(items):
        for item in items:
            if "wrapped" in item.name:
                item.obj = (lambda test: lambda **kwargs: test(**kwargs))(item.obj)
"""
OWN = """
    import gc, threading, unittest, weakref, pytest
    from conftest import EVENTS, MADE

    here = threading.current_thread
    MEETING = threading.Barrier(4)
    LOCAL = threading.local()

    @pytest.fixture(autouse=True)
    def unasked(request):
        LOCAL.node = request.node
        request.node.owner = here()
        yield
        assert request.node.owner is here() or not hasattr(request.node, "report_call")

    def test_own(own, request):
        MEETING.wait(20)
        assert own.pop() is here() and LOCAL.node is request.node

    def test_nested():
        __thread_safe__ = False
        assert EVENTS == [*(f"up {n}" for n in range(4)), *(f"down {n}" for n in (3, 2, 1, 0))]

    def test_by_name(request):
        assert request.getfixturevalue("own").pop() is here()
        request.getfixturevalue("wide_by_name")

    def test_wider_ones_are_made_once_on_the_main_thread(wide):
        assert MADE == [threading.main_thread()] * 2

    @pytest.fixture
    def folder(tmp_path): return tmp_path

    def test_folders(tmp_path, folder):
        (folder / "x").mkdir()
        assert tmp_path == folder

    @pytest.fixture
    def reads_the_report(request):
        yield
        assert request.node.report_call.passed

    def test_hooks_reach_every_copy(reads_the_report): pass

    ONE = [1]
    @pytest.mark.parametrize(("stack", "same", "nested"), [(ONE, ONE, ({"a": {1}},))])
    def test_parameters(stack, same, nested):
        assert stack is same and stack.pop() == nested[0]["a"].pop() == 1

    def test_comparator(thread_comp): thread_comp(value=1)

    class Value: pass
    VALUES = weakref.WeakSet()

    @pytest.fixture
    def value(wide):
        VALUES.add(value := Value())
        return value

    def test_makes_values(value): assert len(VALUES) == 4

    def test_values_are_let_go():
        gc.collect()
        assert not VALUES

    class TestPlain:
        def setup_method(self): self.jobs = [here()]
        def test_take(self): assert self.jobs.pop() is here()
        def test_wrapped(self): assert self.jobs.pop() is here()

    class TestCase(unittest.TestCase):
        order = []
        def setUp(self):
            self.jobs = [here()]
            self.order.append(self)
        def tearDown(self): assert self.order.pop() is self
        def test_take(self):
            MEETING.wait(20)
            self.assertIs(self.jobs.pop(), here())
        @unittest.expectedFailure
        def test_known(self): self.fail()
        @unittest.skip("no")
        def test_skipped(self): self.fail()
"""
FAULTS = """
    import itertools, threading, unittest, pytest

    @pytest.fixture
    def third_fails(thread_index): assert thread_index != 2, "no third"
    def test_set_up(third_fails): pass

    @pytest.fixture
    def last_word(thread_index):
        yield
        assert thread_index == 0, "bad end"
    def test_teardown(last_word): pass

    @pytest.fixture
    def absent(): pytest.skip("absent")
    def test_skipped_by_fixture(absent): pass

    class TestBroken(unittest.TestCase):
        count = itertools.count()
        def setUp(self): self.number = next(self.count) % 4
        def tearDown(self): assert self.number != 3 or "body" in self.id(), "bad end"
        def test_body(self): self.assertNotEqual(self.number, 1)
        def test_tear_down(self): pass
"""
BLOCKING = """
    import threading, pytest
    LOCK = threading.Lock()

    @pytest.fixture
    def licence():
        with LOCK: yield

    def test_blocked(licence): pass

    def test_not_waited_for_again(licence): pass

    def test_lock_is_free_again(): assert not LOCK.locked()
"""
EITHER_MODE = """
    import logging, time, pytest

    @pytest.fixture
    def slow():
        time.sleep(0.01)
        yield "ready"

    @pytest.mark.parametrize("round", range(5))
    def test_by_name(request, round, tmp_path_factory):
        assert request.getfixturevalue("slow") == "ready"
        for _ in range(20): (tmp_path_factory.mktemp("one") / "x").mkdir()

    def test_caplog(caplog):
        logging.warning("a")
        assert caplog.messages == ["a"]

    @pytest.fixture
    def patcher(monkeypatch): pass

    @pytest.mark.parametrize("name", ["patcher"])
    def test_unsafe_by_name(request, name): request.getfixturevalue(name)

    @pytest.fixture
    def snapshot(): return 1

    def test_own_fixture_of_a_known_name(snapshot): pass
"""


def check_either_mode(tests):
    for number in range(5):
        test = tests[f"test_by_name[{number}]"]
        assert (test["outcome"], test["threads"]) == ("passed", 4)
    for name, fixture in (
        ("test_caplog", "caplog"),
        ("test_unsafe_by_name[patcher]", "monkeypatch"),
    ):
        assert tests[name]["outcome"] == "passed"
        assert f"uses the fixture {fixture}" in tests[name]["single_thread_reason"]
    assert tests["test_own_fixture_of_a_known_name"]["threads"] == 4


@pytest.mark.parametrize("version", [exhaustive("8.4"), "9"])
def test_each_copy_has_its_own_fixtures_and_their_faults_are_named(project, version):
    deps = f'deps = ["pytest=={version}.*", "pytest-asyncio"]'
    project.matrix(f'{deps}\nfixtures = "per-thread"\nafter-failure = "continue"', FREE_THREADED)
    project.write("conftest.py", CONFTEST)
    project.write("test_a.py", OWN)
    project.write("test_b.py", FAULTS)
    project.write("test_c.py", EITHER_MODE)
    tests = project.run("-j1").expect(1).tests
    assert {name: one["outcome"] for name, one in tests.items() if one["outcome"] != "passed"} == {
        "TestCase::test_known": "xfailed",
        "TestCase::test_skipped": "skipped",
        "test_set_up": "error",
        "test_teardown": "error",
        "test_skipped_by_fixture": "skipped",
        "TestBroken::test_body": "failed",
        "TestBroken::test_tear_down": "failed",
    }
    copied = ("test_own", "test_by_name", "TestPlain::test_wrapped", "TestCase::test_take")
    assert {tests[name]["threads"] for name in copied} == {4}
    assert tests["test_own"]["uses"][-3:] == ["wide", "unasked", "own"]
    assert "(fixture 'third_fails' failed in copy 3 of 4)" in tests["test_set_up"]["message"]
    assert tests["test_set_up"]["blamed_fixture"] == "third_fails"
    assert "bad end" in tests["test_teardown"]["message"]
    assert "The teardown failed in 3 of 4 copies" in tests["test_teardown"]["details"]
    assert tests["TestBroken::test_body"]["failed_copies"] == 1
    check_either_mode(tests)


@pytest.mark.parametrize(("after", "workers"), [("continue", 1), ("restart", 2)])
def test_a_fixture_that_cannot_exist_twice_is_waited_for_once(project, after, workers):
    project.matrix(f'fixtures = "per-thread"\nafter-failure = "{after}"', FREE_THREADED)
    project.write("test_a.py", BLOCKING)
    result = project.run().expect(1)
    assert list(result.outcomes.values()) == ["error", "passed", "passed"]
    reason = result.tests["test_not_waited_for_again"]["single_thread_reason"]
    assert reason == "fixture 'licence' cannot exist twice"
    assert "fixture 'licence' cannot exist twice" in result.tests["test_blocked"]["message"]
    assert result.tests["test_blocked"]["blamed_fixture"] == "licence"
    assert len(result.cell["workers"]) == workers


def test_copies_that_share_do_not_break_pytest_and_a_failure_says_what_they_share(project):
    project.matrix('after-failure = "continue"', FREE_THREADED)
    project.write("test_a.py", EITHER_MODE)
    project.write(
        "test_b.py",
        """
        import pytest
        @pytest.fixture
        def jobs(): return [1]
        class TestIt:
            @pytest.mark.parametrize(("stack", "number"), [([1], 1)])
            def test_pop(self, jobs, stack, number, tmp_path): jobs.pop()
        """,
    )
    tests = project.run("-j1").expect(1).tests
    check_either_mode(tests)
    failed = tests["TestIt::test_pop[stack0-1]"]
    assert failed["shared_fixtures"] == ["self", "jobs", "stack"]
    assert failed["separable_fixtures"] == ["self", "jobs", "stack"]
    assert 'With fixtures = "per-thread"' in failed["details"]
