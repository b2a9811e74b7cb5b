"""One run of a test whose copies share its fixtures."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import pytest

from ...protocol.outcomes import Result
from ..compat.pytest_for_copies import Definition
from ..compat.run_parallel import Test
from ..cuda import driver
from ..results import COPY_ERRORS
from .pool import Pool, Task
from .sharing import for_iteration, separable_in, shared_by_copies

__tracebackhide__ = True

_SWITCH_SECONDS = 1e-6  # so that copies interleave on a build with the GIL too


class Copies:
    """Runs a test in several threads at once, and raises the worst that any copy did."""

    def __init__(self, item: pytest.Item, threads: int, iterations: int) -> None:
        self._item = item
        self._threads = threads
        self._iterations = iterations
        self._pool: Pool | None = None
        self._has_context = False
        self._raised: list[tuple[int, BaseException]] = []
        self._returned: list[object] = []
        self._shared: list[str] = []
        self._separable: list[str] = []
        self.started = 0  # copies that have begun
        self.is_stuck = False

    @property
    def pool(self) -> Pool:
        assert self._pool is not None
        return self._pool

    def index_here(self) -> int | None:
        return self._pool.index_here() if self._pool else None

    def instance_here(self) -> object:
        """The calling copy's own `self`, if it has one."""
        return None

    def stand_ins(self, phase: str) -> dict[str, Callable[[], None]]:
        """The item's methods that this object replaces during `setup` or `call`."""
        return {}

    def pass_notes_on(self) -> None:
        """Let every copy see what hooks have left on the item. Here they share the item."""

    def call(self, test: Test, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        """Run the test in all copies. pytest calls this on the main thread, in the test's place."""
        self._raised, self._returned = [], []
        try:
            if self._start_threads():
                self._run_together(test, args, kwargs)
        finally:
            self.close()
        return self._verdict()

    def _start_threads(self) -> bool:
        """Start and prepare the threads. Returns False on errors, which are left in `_raised`."""
        self._pool = Pool(self._threads)
        make_current = driver.context_for_threads()
        self._has_context = make_current is not None
        hook = self._item.ihook.pytest_orchestrator_thread_setup

        def prepare(index: int) -> None:
            if make_current:
                make_current()
            hook(item=self._item, index=index)

        if make_current or hook.get_hookimpls():
            self._in_all(prepare)
        return not self._raised

    def _in_all(self, function: Callable[[int], object]) -> None:
        indexes = range(self._threads)
        tasks = [self.pool.submit(index, functools.partial(function, index)) for index in indexes]
        self.started = self._threads
        self._wait_for(tasks)
        self._raised += [(n, task.error) for n, task in enumerate(tasks) if task.error is not None]

    def _wait_for(self, tasks: Sequence[Task]) -> None:
        self.pool.wait(lambda: all(task.is_done for task in tasks))

    def _run_together(self, test: Test, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        start = threading.Barrier(self._threads)

        def run_copy(index: int) -> None:
            for iteration in range(self._iterations):
                try:
                    try:
                        own = self._arguments(kwargs, index, iteration)
                    finally:
                        start.wait()
                    self._returned.append(test(*args, **own))
                except BaseException as error:
                    self.pool.exit_if_forked(error)
                    self._raised.append((index, error))
                self.pool.exit_if_forked(None)

        interval = sys.getswitchinterval()
        sys.setswitchinterval(_SWITCH_SECONDS)
        try:
            self._in_all(run_copy)
        finally:
            sys.setswitchinterval(interval)

    def _arguments(self, kwargs: dict[str, Any], index: int, iteration: int) -> dict[str, Any]:
        own = for_iteration(kwargs, iteration, f"thread_{index}_iter_{iteration}")
        if "thread_index" in own:
            own["thread_index"] = index
        return own

    def _verdict(self) -> object:
        if self._raised:
            raise self._worst_error()
        expected = self._threads * self._iterations
        if not expected or len(self._returned) != expected:
            pytest.fail(f"only {len(self._returned)} of {expected} runs happened", False)
        return next((value for value in self._returned if value is not None), None)

    def _worst_error(self) -> BaseException:
        self._item.stash[COPY_ERRORS] = [error for _, error in self._failures()]
        self._note_what_is_shared()
        return max((error for _, error in self._raised), key=self._severity)

    def _note_what_is_shared(self) -> None:
        """Note what the copies share, before a teardown takes the test's instance away."""
        self._shared = shared_by_copies(self._item, is_per_thread=False)
        self._separable = separable_in(self._item)

    def _failures(self) -> list[tuple[int, BaseException]]:
        return [(index, error) for index, error in self._raised if self._severity(error) > 1]

    def _severity(self, error: BaseException) -> int:
        """0 for a skip, 1 for `pytest.xfail()`, 2 for what an xfail marker expects, else 3."""
        unittest = sys.modules.get("unittest")
        if isinstance(error, (pytest.skip.Exception, getattr(unittest, "SkipTest", ()))):
            return 0
        if isinstance(error, pytest.xfail.Exception):
            return 1
        marker = self._item.get_closest_marker("xfail")
        excused = marker.kwargs.get("raises") if marker else None
        return 2 if isinstance(excused, (type, tuple)) and isinstance(error, excused) else 3

    def make_fixture(self, definition: Definition, make: Callable[[], object]) -> object:
        """Make a shared fixture that a copy asks for by name, on the main thread."""
        value = self.pool.on_main(make)
        if not self._has_context:  # the fixture may have made the first one
            make_current = self.pool.on_main(driver.context_for_threads)
            if callable(make_current):
                make_current()
        return value

    def close(self) -> None:
        if self._pool and not self._pool.close():
            self.is_stuck = True

    def forget(self) -> None:
        """Drop the test's frames and values, since fixtures of wider scope may keep this object."""
        self._raised, self._returned = [], []

    def describe(self, result: Result) -> None:
        """Add to a test's result what its copies did."""
        result["threads"] = self.started
        failed = len({index for index, _ in self._failures()})
        if failed and result["outcome"] == "failed":
            tally = f"{failed} of {self.started} copies failed"
            add_note(result, tally)
            result["details"] += f"\n\n{tally}."
            result["failed_copies"] = failed
            result["shared_fixtures"] = self._shared
            result["separable_fixtures"] = self._separable
            if self._shared:
                result["details"] += f" They share {', '.join(self._shared)}."
            if self._separable:
                result["details"] += (
                    ' With fixtures = "per-thread" in the matrix, each copy has its own '
                    f"{', '.join(self._separable)}."
                )


def add_note(result: Result, note: str) -> None:
    """End a failure's message with a note on its copies, and keep the bare error beside it."""
    result.setdefault("error", result["message"])
    result["message"] += f" ({note})"
