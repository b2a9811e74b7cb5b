"""Two tests that are set up side by side, and run in two threads that take turns."""

from __future__ import annotations

import contextlib
import functools
import math
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pytest

from ...protocol.unpatched import Real
from ..compat import pytest_for_copies as internals
from ..cuda import driver
from ..threads.pool import Pool
from ..threads.sharing import definition_for_copy, make_shared_fixtures, own_parameters
from .monitor import DEADLOCK_SECONDS, Idleness, Monitor

__tracebackhide__ = True

_SPARE_SECONDS = 2


def call(item: pytest.Item) -> None:
    """Call a test that has been set up, and raise its failure."""
    item.runtest()
    for error in internals.unittest_errors(item):
        raise error


class Turns:
    """Lets one of two threads run at a time. The other waits at its next step."""

    def __init__(self) -> None:
        self.holder = 0
        self.steps = [0, 0]
        self.is_done = [False, False]
        self._changed = threading.Condition()

    def step(self, index: int) -> None:
        if self.holder != index:
            with self._changed:
                self._changed.wait_for(lambda: self.holder == index)
        self.steps[index] += 1

    def pass_on(self, index: int) -> None:
        with self._changed:
            if not self.is_done[1 - index]:
                self.holder = 1 - index
                self._changed.notify_all()


class Pair:
    """Each test has its own thread, instance and function-scoped fixtures."""

    def __init__(self, first: pytest.Function, second: pytest.Function) -> None:
        self.items = [first, _another(second)]
        self.turns = Turns()
        self.longest_wait = 0.0
        self._pool = Pool(2)
        self._second_by = math.inf  # when the second set-up counts as blocked by the first

    def _in_thread(self, index: int, function: Callable[[], object]) -> Any:
        task = self._pool.submit(index, function)
        self._pool.wait(lambda: task.is_done or (index == 1 and Real.clock() > self._second_by))
        if not task.is_done:
            pytest.fail("a fixture cannot exist twice", pytrace=False)
        return task.result()

    def _set_up(self, index: int) -> None:
        item = self.items[index]
        make_shared_fixtures(item)
        if make_current := driver.context_for_threads():
            self._in_thread(index, make_current)
        hook = item.ihook.pytest_orchestrator_thread_setup
        self._in_thread(index, functools.partial(hook, item=item, index=index))
        self._in_thread(index, functools.partial(type(item).setup, item))

    @contextlib.contextmanager
    def set_up(self) -> Iterator[None]:
        """Set the second up within the first, so that fixtures that save and restore nest."""
        first, second = self.items
        began = Real.clock()
        with contextlib.ExitStack() as undo:
            for index, following in enumerate((None, first)):
                item = self.items[index]
                if index:
                    self._second_by = Real.clock() + 2 * (Real.clock() - began) + _SPARE_SECONDS
                    undo.enter_context(internals.set_aside(first, second))
                undo.callback(self._tear_down, index, following)
                vars(item)["setup"] = functools.partial(self._set_up, index)
                item.ihook.pytest_runtest_setup(item=item)
            self._second_by = math.inf
            yield

    def _tear_down(self, index: int, following: pytest.Item | None) -> None:
        item = self.items[index]
        hook = functools.partial(item.ihook.pytest_runtest_teardown, item=item, nextitem=following)
        with contextlib.suppress(BaseException):
            self._in_thread(index, hook)

    def run(
        self, tracers: Sequence[Any], patience: float, seconds: float, monitor: Monitor
    ) -> tuple[pytest.Item, BaseException] | None:
        """Call both tests, and return the first that failed. A blocked one passes its turn on."""
        turns, failures = self.turns, []
        threads = [self._in_thread(index, threading.current_thread) for index in range(2)]

        def run_traced(index: int) -> None:
            turns.step(index)
            sys.settrace(tracers[index])
            try:
                call(self.items[index])
            except BaseException as error:
                failures.append((self.items[index], error))
            finally:
                sys.settrace(None)
                tracers[index].finish()
                turns.is_done[index] = True
                turns.pass_on(index)

        # Python 3.12 needs one such frame beforehand, and crashes if that is still running.
        (lambda: sys._getframe())().f_trace_opcodes = True
        monitor.take_output()
        for index in range(2):
            self._pool.submit(index, functools.partial(run_traced, index))
        of_holder, of_both = Idleness(), Idleness()
        for _ in monitor.polls(seconds, lambda: all(turns.is_done)):
            holder, steps = turns.holder, tuple(turns.steps)
            idle = of_holder.seconds((holder, steps), threads[holder : holder + 1])
            self.longest_wait = max(self.longest_wait, idle)
            if of_both.seconds(steps, threads) > 2 * patience + DEADLOCK_SECONDS:
                monitor.end_in_deadlock()
            if idle > patience:
                turns.pass_on(holder)
        return failures[0] if failures else None


def _another(item: pytest.Function) -> pytest.Function:
    """An item that shares no function-scoped fixture with any other."""
    twin = internals.another_item(item, own_parameters(internals.parameters_of(item)))
    internals.swap_definitions(twin, functools.partial(definition_for_copy, twin, 1))
    return twin
