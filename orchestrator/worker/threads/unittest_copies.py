"""Copies of a `unittest.TestCase` method that each have their own instance."""

from __future__ import annotations

import functools
from collections.abc import Callable

import pytest

from ..compat import pytest_for_copies as internals
from ..compat.run_parallel import Test
from .per_thread import PerThreadCopies
from .pool import Task
from .turns import Step

__tracebackhide__ = True


class UnittestCopies(PerThreadCopies):
    """unittest calls `setUp`, the method and `tearDown` in one go.

    So each copy's thread makes that call with a stand-in for the method, in which it waits while
    the other copies are set up, runs the real method with them, and waits for its turn to leave.
    """

    def __init__(self, item: pytest.Function, threads: int, iterations: int) -> None:
        super().__init__(item, threads, iterations)
        self._waiting: set[int] = set()

    def stand_ins(self, phase: str) -> dict[str, Callable[[], None]]:
        if phase == "call":
            return {"runtest": functools.partial(self._run_test_cases, self._items[0].obj)}
        return super().stand_ins(phase)

    def _run_test_cases(self, test: Test) -> None:
        self._raised, self._returned = [], []
        self.pass_notes_on()
        item, tasks = self._items[0], []
        method = item.obj
        try:
            for index in range(self._threads):
                tasks.append(self._enter(index, method))
                if index not in self._waiting:
                    break
            else:
                self._run_together(test, (), {})
        finally:
            try:
                for index, task in reversed(list(enumerate(tasks))):
                    self._leave(index, task)
            finally:
                item.obj = method
                self.remember_notes()
        self._gather(tasks)

    def _enter(self, index: int, method: Test) -> Task:
        """Returns once the copy waits in its method, or unittest has skipped or failed it."""

        @functools.wraps(method)
        def stand_in() -> None:
            if self._turns.is_given_up:
                return
            self._waiting.add(index)
            self.pool.wake_main()
            self.pool.serve(index)
            if errors := [error for copy, error in self._raised if copy == index]:
                raise max(errors, key=self._severity)  # for `expectedFailure` and `skipTest`

        own = self._items[index]
        own.obj = stand_in
        self._turns.begin(Step(None, type(own.instance), index))
        try:
            task = self.pool.submit(index, functools.partial(type(own).runtest, own))
            self._wait(lambda: index in self._waiting or task.is_done)
        finally:
            self._turns.end()
        return task

    def _leave(self, index: int, task: Task) -> None:
        if index in self._waiting:
            self._waiting.remove(index)
            self.pool.dismiss(index)
            if not self._turns.is_given_up:  # else the copy may be stuck in the method
                self._wait_for([task])

    def _gather(self, tasks: list[Task]) -> None:
        """unittest has judged each copy. Hand pytest the worst, and an error in a `tearDown`."""
        self._raised, later = [], []
        for index, task in enumerate(tasks):
            errors = internals.take_unittest_errors(self._items[index])
            if task.error is not None:
                errors.append(task.error)
            self._raised += [(index, error) for error in errors[:1]]
            later += errors[1:]
        if self._raised:
            internals.give_unittest_errors(self._item, [self._worst_error(), *later[:1]])
        else:
            self._verdict()
