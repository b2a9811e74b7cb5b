"""The pytest plugin that gives each test its copies."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable, Collection, Generator, Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypedDict, cast

import pytest

from ...protocol.choices import Fixtures
from ...protocol.messages import AboutTest
from ...protocol.outcomes import FAILING, Result
from ..compat import pytest_for_copies as internals
from ..compat.run_parallel import RunParallel, Test
from ..registering import HooksOf
from ..results import COPY_ERRORS
from . import sharing, turns
from .reporting import FRESH_ITERATIONS, Reporting

if TYPE_CHECKING:
    from .copies import Account, Copies

__tracebackhide__ = True

_AS_WRITTEN = pytest.StashKey[Test]()
_THREADS = pytest.StashKey[int]()  # only where there are several
_WHY_ONE_THREAD = pytest.StashKey[str]()
_AFTER_A_STOP = (
    "Copies of {} were stopped halfway in this process, and may have left something behind. "
    "The marker thread_unsafe avoids that."
)


class Settings(TypedDict):
    """What a group says about copies."""

    threads: int
    iterations: int
    fixtures: Fixtures


class Threads:
    """Decides at collection which tests get copies, runs them, and describes what they did."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._is_threaded = settings["threads"] > 1
        self._has_own_fixtures = settings["fixtures"] == "per-thread"
        self._is_per_thread = self._is_threaded and self._has_own_fixtures
        self.copies: Copies | None = None  # of the running test
        self._reporting: Reporting | None = None
        self._blocking: set[str] = set()  # steps of a set-up that cannot exist twice
        self._stopped: dict[str, None] = {}  # tests whose copies were stopped in this process
        self._run_parallel: RunParallel
        self.has_stuck_threads = False

    @pytest.hookimpl(trylast=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        self._run_parallel = RunParallel(config)
        if self._is_threaded or (self._has_own_fixtures and self._settings["iterations"] > 1):
            self._reporting = Reporting(self)
            config.pluginmanager.register(HooksOf(self._reporting))
        if self._is_threaded:
            from .per_thread import copies_for  # a worker with one thread starts faster without it
            from .watch import Watch

            self._copies_for = copies_for
            self._watch = Watch(config, self._copies_here)
            self._unsafe = self._run_parallel.unsafe_fixtures
            # Registered after other plugins, so that `tryfirst` puts these outside their wrappers.
            config.pluginmanager.register(
                _Hooks(
                    pytest_itemcollected=self._on_item_collected,
                    pytest_runtest_setup=self._set_up,
                    pytest_runtest_call=self._call,
                    pytest_runtest_teardown=self._tear_down,
                )
            )
            internals.route_fixtures_through(config, self._make_fixture)
            internals.lock_temporary_folders(config)

    def _copies_here(self) -> Copies | None:
        """The running test's copies, if the calling thread is one of them."""
        copies = self.copies
        return copies if copies and copies.pool.index_here() is not None else None

    def _make_fixture(
        self, definition: internals.Definition, make: Callable[[], object], asker: str | None
    ) -> object:
        if copies := self.copies:
            name = definition.argname
            if name in self._unsafe or internals.is_single_use(copies.item, name):
                copies.before_single_use_fixture(_uses_fixture(name, asker))
        copies = self._copies_here()
        return copies.make_fixture(definition, make) if copies else make()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def _on_item_collected(self, item: pytest.Item) -> Generator[None]:
        """Note each test before any other plugin can wrap it."""
        self._note_as_written(item)
        return (yield)

    def _note_as_written(self, item: Any) -> None:
        if callable(getattr(item, "obj", None)):
            item.stash[_AS_WRITTEN] = item.obj
            item.obj = self._on_own_instance(item)

    def _on_own_instance(self, item: Any) -> Test:
        """Wrap a method so that each copy gets its own `self`, even within a conftest's wrapper."""
        method: Test = item.obj
        if not self._is_per_thread or not inspect.ismethod(method):
            return method
        if method.__self__ is not getattr(item, "instance", None) or _is_coroutine(method):
            return method
        function = method.__func__

        @functools.wraps(function)
        def on_own(_: object, /, *args: Any, **kwargs: Any) -> object:
            of_copy = self.copies.instance_here() if self.copies else None
            return function(item.instance if of_copy is None else of_copy, *args, **kwargs)

        vars(on_own)["as_written"] = method
        return types.MethodType(on_own, method.__self__)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        items: list[Any] = session.items
        if self._is_threaded:
            self._decide(items)
        for item in items:
            if _THREADS in item.stash:
                item.obj = self._with_copies(item.obj)
                self._plan_fresh_iterations(item)
            else:
                self._keep_on_main_thread(item)

    def _decide(self, items: list[Any]) -> None:
        written: dict[Any, Test | None] = {}
        for item in items:
            if _AS_WRITTEN not in item.stash and isinstance(item, pytest.Function):
                self._note_as_written(item)  # a hook has made this item
            test = written[item] = item.stash.get(_AS_WRITTEN, None)
            if test is not None:
                del item.stash[_AS_WRITTEN]
                reason = _why_not_repeated(item, test)
                reason = reason or _why_not_copied(item, self._unsafe)
                if reason and not item.get_closest_marker("thread_unsafe"):
                    item.add_marker(pytest.mark.thread_unsafe(reason=reason))
        self._run_parallel.decide(written)
        for item, test in written.items():
            if test is not None and (threads := self._run_parallel.threads_of(item)) > 1:
                item.stash[_THREADS] = threads
                continue
            item.stash[_WHY_ONE_THREAD] = self._run_parallel.why_one_thread(item)
            if inspect.ismethod(test) and inspect.ismethod(item.obj):
                item.obj = getattr(item.obj, "as_written", item.obj)

    def _iterations(self, item: pytest.Item) -> int:
        if self._is_threaded:
            return self._run_parallel.iterations_of(item)
        return self._settings["iterations"]

    def _keep_on_main_thread(self, item: Any) -> None:
        iterations = self._iterations(item)
        self._run_parallel.override_markers(item, iterations)
        repeats = iterations > 1 and isinstance(item, pytest.Function)
        repeats = repeats and not _why_not_repeated(item, item.obj)
        if repeats and not self._plan_fresh_iterations(item):
            item.obj = _repeated(item.obj, iterations)

    def _plan_fresh_iterations(self, item: pytest.Item) -> bool:
        """Leave the iterations to `Reporting` if each has its own fixtures. Returns True if so."""
        is_fresh = self._has_own_fixtures and isinstance(item, pytest.Function)
        if is_fresh and self._iterations(item) > 1:
            item.stash[FRESH_ITERATIONS] = self._iterations(item)
        return is_fresh

    def begin_iteration(self, item: Any, index: int, parameters: Mapping[str, object]) -> None:
        """Give a test that is about to be set up again its own `self` and parameters."""
        if index and (self._is_per_thread or inspect.ismethod(item.obj)):
            method, old = item.obj, internals.forget_instance(item)
            if inspect.ismethod(method) and method.__self__ is old:
                item.obj = types.MethodType(method.__func__, item.instance)
        internals.renew_request(item, parameters)
        if "iteration_index" in item.fixturenames:
            item.funcargs["iteration_index"] = index

    def run_once(self, item: pytest.Item, reason: str) -> None:
        """Take the copies from a test that was seen to do what only one thread may do."""
        if _THREADS in item.stash:
            del item.stash[_THREADS]
            item.stash[_WHY_ONE_THREAD] = reason
            item.add_marker(pytest.mark.parallel_threads(1))
            self._keep_on_main_thread(item)

    def avoid(self, blocking: Iterable[str]) -> None:
        """Run each test once whose set-up has one of these steps, which cannot exist twice."""
        self._blocking.update(blocking)

    def _with_copies(self, test: Test) -> Test:
        @functools.wraps(test)
        def with_copies(*args: Any, **kwargs: Any) -> object:
            if not self.copies or self._copies_here():  # it runs once, or `UnittestCopies` calls
                return test(*args, **kwargs)
            return self.copies.call(test, args, kwargs)

        return with_copies

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def _set_up(self, item: pytest.Item) -> Generator[None]:
        if _THREADS not in item.stash:
            return (yield)
        if self.copies:  # of an earlier iteration, or a plugin runs the test again
            self.copies.skip_if_void()
            self._end_copies(item)
        self._watch.cover_new_modules()
        threads, iterations = item.stash[_THREADS], self._iterations(item)
        self.copies = self._copies_for(item, threads, iterations, self._is_per_thread)
        return (yield from _with_methods(item, self.copies.stand_ins("setup")))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def _call(self, item: Any) -> Generator[None]:
        if _THREADS not in item.stash:
            return (yield)
        if inspect.ismethod(item.obj):  # a plugin that reruns a method gets it afresh
            item.obj = self._with_copies(self._on_own_instance(item))
        stand_ins = self.copies.stand_ins("call") if self.copies else {}
        return (yield from _with_methods(item, stand_ins))

    @pytest.hookimpl(wrapper=True, trylast=True)
    def _tear_down(self) -> Generator[None]:
        if self.copies:
            self.copies.pass_notes_on()
        return (yield)

    def _end_copies(self, item: pytest.Item) -> Account | None:
        copies, self.copies = self.copies, None
        if COPY_ERRORS in item.stash:
            del item.stash[COPY_ERRORS]
        if not copies:
            return None
        copies.close()
        self.has_stuck_threads |= copies.is_stuck
        account = copies.account()
        copies.forget()
        return account

    def end(self, item: pytest.Item) -> Account | None:
        """Let go of a test's copies, and return what they did."""
        account = self._end_copies(item)
        if self._reporting and self._reporting.account:
            account, self._reporting.account = self._reporting.account, None
        if account and account["is_void"]:
            self.run_once(item, account["why_alone"])
            self._stopped[item.nodeid] = None
        return account

    def plan(self, item: pytest.Item) -> AboutTest:
        """Decide a test's threads, and return what its record must say if the process dies."""
        if self._blocking:
            steps = [*map(turns.fixture_step, getattr(item, "fixturenames", ()))]
            steps.append(turns.setup_of(getattr(item, "cls", None)))
            for step in self._blocking.intersection(steps):
                self.run_once(item, f"{step} cannot exist twice")
        if _THREADS not in item.stash:
            return {}
        shared = sharing.shared_by_copies(item, self._is_per_thread)
        return {"threads": item.stash[_THREADS], "shared_fixtures": shared}

    def describe(self, item: pytest.Item, account: Account | None, result: Result) -> None:
        """Add what the copies did to the result."""
        result["threads"] = max(1, account["threads"]) if account else 1
        if self._is_threaded and result["threads"] == 1:
            reason = account["why_alone"] if account else item.stash.get(_WHY_ONE_THREAD, "")
            result["single_thread_reason"] = reason or "ended before its body ran"
            if not reason:
                result["ended_early"] = True
        if account and (used := sharing.fixtures_used(item)):
            result["uses"] = used
        if self._stopped and result["outcome"] in FAILING:
            result["details"] += "\n\n" + _AFTER_A_STOP.format(", ".join([*self._stopped][-3:]))
        if account and result["outcome"] in FAILING:
            result.update(cast(Result, account["fields"]))
            result["details"] = "\n\n".join([result["details"], *account["details"]])
            if account["note"]:
                result["error"] = result["message"]
                result["message"] += f" ({account['note']})"
            if "blocked_on" in result:
                self.avoid([result["blocked_on"]])


def _is_coroutine(test: Any) -> bool:
    inner = getattr(getattr(test, "hypothesis", None), "inner_test", test)
    return inspect.iscoroutinefunction(inner) or inspect.isasyncgenfunction(inner)


def _why_not_repeated(item: Any, written: Test) -> str | None:
    """Why the test can have neither copies nor iterations."""
    if _is_coroutine(written) or _is_coroutine(item.obj):
        return "is a coroutine"
    if hasattr(getattr(item, "cls", None), "asyncSetUp"):
        return "runs in an event loop"
    names = getattr(getattr(inspect.unwrap(written), "__code__", None), "co_names", ())
    if "subtests" in getattr(item, "fixturenames", ()) or "subTest" in names:
        return "uses subtests, which report through shared state"
    return None


def _why_not_copied(item: pytest.Item, unsafe: Collection[str]) -> str | None:
    """Name a fixture that rules out copies. `unsafe` are those that pytest-run-parallel knows."""
    names = getattr(item, "fixturenames", ())
    for name in names:
        if name in unsafe or internals.is_single_use(item, name):
            askers = (
                other
                for other in names
                if other != name and name not in internals.arguments_of(item)
                for definition in internals.definitions_of(item, other)
                if name in definition.argnames
            )
            return _uses_fixture(name, next(askers, None))
    return None


def _uses_fixture(name: str, asker: str | None) -> str:
    through = f" through the fixture {asker}" if asker else ""
    return f"uses the fixture {name}{through}, which copies cannot share or each have"


def _with_methods(item: pytest.Item, methods: Mapping[str, object]) -> Generator[None]:
    """Replace some of the item's methods while a hook's wrapper yields."""
    vars(item).update(methods)
    try:
        return (yield)
    finally:
        for name in methods:
            del vars(item)[name]


def _repeated(test: Test, iterations: int) -> Test:
    @functools.wraps(test)
    def repeated(*args: Any, **kwargs: Any) -> object:
        for index in range(iterations):
            returned = test(*args, **sharing.for_iteration(kwargs, index, f"iteration_{index}"))
        return returned

    return repeated


class _Hooks:
    """A plugin made of the hooks that it is given."""

    def __init__(self, **hooks: object) -> None:
        vars(self).update(hooks)
