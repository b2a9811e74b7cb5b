"""The pytest plugin that gives each test its copies."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable, Generator, Mapping
from typing import TYPE_CHECKING, Any, Protocol, TypedDict

import pytest

from ...protocol.choices import Fixtures
from ...protocol.messages import AboutTest
from ...protocol.outcomes import Result
from ..compat import pytest_for_copies as internals
from ..compat.run_parallel import RunParallel, Test
from ..results import COPY_ERRORS
from . import run_once, sharing

if TYPE_CHECKING:
    from .copies import Copies

__tracebackhide__ = True

_AS_WRITTEN = pytest.StashKey[Test]()
_THREADS = pytest.StashKey[int]()  # only where there are several
_WHY_ONE_THREAD = pytest.StashKey[str]()


class Settings(TypedDict):
    """What a group says about copies."""

    threads: int
    iterations: int
    fixtures: Fixtures


class Configured(Protocol):
    """A worker's link, or whatever else knows the settings."""

    @property
    def config(self) -> Settings: ...


class Threads:
    """Decides at collection which tests get copies, runs them, and describes what they did."""

    def __init__(self, link: Configured) -> None:
        self._settings = link.config
        self._is_threaded = self._settings["threads"] > 1
        self._is_per_thread = self._is_threaded and self._settings["fixtures"] == "per-thread"
        self._copies: Copies | None = None
        self._run_parallel: RunParallel
        self.has_stuck_threads = False

    @pytest.hookimpl(trylast=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        self._run_parallel = RunParallel(config)
        if self._is_threaded:
            from .per_thread import copies_for  # a worker with one thread starts faster without it

            self._copies_for = copies_for
            config.pluginmanager.register(_FirstToSee(self._note_as_written))
            config.pluginmanager.register(_AroundPhases(self))
            internals.route_fixtures_through(config, self._make_fixture)
            internals.lock_temporary_folders(config)

    def _make_fixture(self, definition: internals.Definition, make: Callable[[], object]) -> object:
        copies = self._copies
        if copies and copies.index_here() is not None:
            return copies.make_fixture(definition, make)
        return make()

    def _note_as_written(self, item: Any) -> None:
        if callable(getattr(item, "obj", None)):
            item.stash[_AS_WRITTEN] = item.obj
            item.obj = self._on_own_instance(item)

    def _on_own_instance(self, item: Any) -> Test:
        """A method that finds the calling copy's `self`, even from inside a conftest's wrapper."""
        method: Test = item.obj
        if not self._is_per_thread or not inspect.ismethod(method):
            return method
        if method.__self__ is not getattr(item, "instance", None) or run_once.is_coroutine(method):
            return method
        function = method.__func__

        @functools.wraps(function)
        def on_own(instance: object, /, *args: Any, **kwargs: Any) -> object:
            own = self._copies.instance_here() if self._copies else None
            return function(instance if own is None else own, *args, **kwargs)

        vars(on_own)["as_written"] = method
        return types.MethodType(on_own, method.__self__)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        items: list[Any] = session.items
        if self._is_threaded:
            self._decide(items)
        for item in items:
            if _THREADS in item.stash:
                item.obj = self._with_copies(item, item.obj)
            else:
                self._keep_on_main_thread(item)

    def _decide(self, items: list[Any]) -> None:
        written: dict[Any, Test | None] = {}
        unsafe = self._run_parallel.unsafe_fixtures
        for item in items:
            if _AS_WRITTEN not in item.stash and isinstance(item, pytest.Function):
                self._note_as_written(item)  # a hook has made this item
            test = written[item] = item.stash.get(_AS_WRITTEN, None)
            if test is not None:
                del item.stash[_AS_WRITTEN]
                reason = run_once.why_not_repeated(item, test, item.obj)
                if reason := reason or run_once.why_not_copied(item, test, unsafe):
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
        if repeats and not run_once.why_not_repeated(item, item.obj, item.obj):
            item.obj = _repeated(item.obj, iterations)

    def _with_copies(self, item: Any, test: Test) -> Test:
        @functools.wraps(test)
        def with_copies(*args: Any, **kwargs: Any) -> object:
            assert self._copies is not None
            if self._copies.index_here() is not None:  # from `UnittestCopies`
                return test(*args, **kwargs)
            return self._copies.call(test, args, kwargs)

        return with_copies

    def set_up(self, item: Any) -> Generator[None]:
        self.end_copies(item)  # of an earlier attempt, where a plugin runs the test again
        threads, iterations = item.stash[_THREADS], self._iterations(item)
        self._copies = self._copies_for(item, threads, iterations, self._is_per_thread)
        return (yield from _with_methods(item, self._copies.stand_ins("setup")))

    def call(self, item: Any) -> Generator[None]:
        if inspect.ismethod(item.obj):  # a plugin that reruns a method gets it afresh
            item.obj = self._with_copies(item, self._on_own_instance(item))
        stand_ins = self._copies.stand_ins("call") if self._copies else {}
        return (yield from _with_methods(item, stand_ins))

    def tear_down(self) -> None:
        if self._copies:
            self._copies.pass_notes_on()

    def end_copies(self, item: pytest.Item) -> Copies | None:
        copies, self._copies = self._copies, None
        if copies:
            copies.close()
            self.has_stuck_threads |= copies.is_stuck
        if COPY_ERRORS in item.stash:
            del item.stash[COPY_ERRORS]
        return copies

    def plan(self, item: pytest.Item) -> AboutTest:
        """What the supervisor should say of this test's threads if the process dies in it."""
        if _THREADS not in item.stash:
            return {}
        shared = sharing.shared_by_copies(item, self._is_per_thread)
        return {"threads": item.stash[_THREADS], "shared_fixtures": shared}

    def describe(self, item: pytest.Item, result: Result) -> None:
        """Add what the copies did to the result, and let go of them."""
        copies = self.end_copies(item)
        if copies and copies.started:
            copies.describe(result)
            copies.forget()
        else:
            result["threads"] = 1
        if self._is_threaded and result["threads"] == 1:
            reason = item.stash.get(_WHY_ONE_THREAD, "ended before its body ran")
            result["single_thread_reason"] = reason
            if _WHY_ONE_THREAD not in item.stash:
                result["ended_early"] = True
        if copies and (used := sharing.fixtures_used(item)):
            result["uses"] = used


def _with_methods(item: pytest.Item, methods: Mapping[str, object]) -> Generator[None]:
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


class _FirstToSee:
    """Sees each test before any other plugin can wrap it."""

    def __init__(self, note: Callable[[pytest.Item], None]) -> None:
        self._note = note

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_itemcollected(self, item: pytest.Item) -> Generator[None]:
        self._note(item)
        return (yield)


class _AroundPhases:
    """Hooks that cost each test time, so that a group with one thread does without them."""

    def __init__(self, threads: Threads) -> None:
        self._threads = threads

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None]:
        if _THREADS not in item.stash:
            return (yield)
        return (yield from self._threads.set_up(item))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        if _THREADS not in item.stash:
            return (yield)
        return (yield from self._threads.call(item))

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_teardown(self) -> Generator[None]:
        self._threads.tear_down()
        return (yield)
