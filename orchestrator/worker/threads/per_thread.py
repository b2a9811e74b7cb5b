"""One run of a test whose copies each have their own fixtures, instance and parameters.

The threads last from pytest's set-up to its teardown, so each error is reported in its own phase.
Copies are set up one at a time and torn down in reverse, so fixtures that save and restore nest.
The first copy has the item that hooks see, and each of the others a twin of it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import pytest

from ...protocol.outcomes import FAILING, Result
from ..compat import pytest_for_copies as internals
from ..compat import run_parallel
from ..compat.pytest_for_copies import Definition
from ..compat.run_parallel import Test
from .copies import Copies, add_note
from .pool import Task
from .sharing import can_be_per_thread, for_iteration, own_parameters, shared_by_copies
from .turns import CLOCK, Step, Turns

__tracebackhide__ = True

_GRACE_SECONDS = 2  # for a blocked copy to wake, once the others are torn down

Finalizer = Callable[[], object]


class PerThreadCopies(Copies):
    """Takes over an item's `setup`, and has its finalizers run in the threads that added them."""

    def __init__(self, item: pytest.Function, threads: int, iterations: int) -> None:
        super().__init__(item, threads, iterations)
        self._items = [item]
        self._turns = Turns()
        self._own_definitions: set[Definition] = set()
        self._notes: list[dict[Any, object]] = []
        self._put_off: list[tuple[int | None, Finalizer]] = []
        self._teardown_errors: dict[tuple[type, str], set[int | None]] = {}
        self._failed_set_up: Step | None = None

    def instance_here(self) -> object:
        index = self.index_here()
        return None if index is None else self._items[index].instance

    def stand_ins(self, phase: str) -> dict[str, Callable[[], None]]:
        return {"setup": self._set_up} if phase == "setup" else {}

    def _set_up(self) -> None:
        item = self._items[0]
        for name in item.fixturenames:
            definitions = internals.definitions_of(item, name)
            if definitions and not can_be_per_thread(item, definitions[-1]):
                internals.make_fixture(item, name)
        item.addfinalizer(self._finish)
        parameters = internals.parameters_of(item)
        for _ in range(1, self._threads):
            self._items.append(internals.twin_of_item(item, own_parameters(parameters)))
        for index, own in enumerate(self._items):
            internals.swap_definitions(own, functools.partial(self._own_definition, index))
            vars(own)["addfinalizer"] = self._add_finalizer
        try:
            if not self._start_threads():
                raise self._worst_error()
            for index, own in enumerate(self._items):
                self.started = index + 1
                task = self.pool.submit(index, functools.partial(type(item).setup, own))
                self._wait_for([task])
                if task.error is not None:
                    self._failed_set_up = self._turns.failed
                    raise task.error
        finally:
            self.remember_notes()

    def _own_definition(self, index: int, definition: Definition) -> Definition:
        if not can_be_per_thread(self._item, definition):
            return definition
        is_index = internals.package_of(definition) == run_parallel.PACKAGE
        twin = internals.twin_of_definition(definition, (lambda: index) if is_index else None)
        self._own_definitions.add(twin)
        return twin

    def make_fixture(self, definition: Definition, make: Callable[[], object]) -> object:
        if definition not in self._own_definitions:
            return super().make_fixture(definition, make)
        step = Step(definition.argname, definition.func, self.index_here() or 0)
        return self._turns.take(step, make)

    def _wait_for(self, tasks: Sequence[Task]) -> None:
        self._wait(lambda: all(task.is_done for task in tasks))

    def _wait(self, condition: Callable[[], bool]) -> None:
        def is_over() -> bool:
            if not self._turns.is_given_up:
                self._turns.fail_if_blocked()
            return condition()

        try:
            self.pool.wait(is_over)
        except BaseException:  # also a time limit that has broken into the wait
            self._turns.is_given_up = True
            raise

    def remember_notes(self) -> None:
        """Note what is on the item by now, so that only later additions go to the twins."""
        self._notes = [dict(notes) for notes in internals.notes_on(self._item)]

    def pass_notes_on(self) -> None:
        """Give the twins what hooks have since left on the item, such as a phase's report."""
        for place, before in enumerate(self._notes):
            fresh = {
                key: value
                for key, value in internals.notes_on(self._item)[place].items()
                if internals.is_inherited(key) and (key not in before or before[key] is not value)
            }
            for twin in self._items[1:]:
                internals.notes_on(twin)[place].update(fresh)

    def call(self, test: Test, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        self._raised, self._returned = [], []
        self.pass_notes_on()
        try:
            self._run_together(test, args, kwargs)
        finally:
            self.remember_notes()
        return self._verdict()

    def _arguments(self, kwargs: dict[str, Any], index: int, iteration: int) -> dict[str, Any]:
        first, own = self._items[0].funcargs, self._items[index].funcargs
        swapped = {
            name: own[name] if name in own and value is first.get(name) else value
            for name, value in kwargs.items()
        }
        # The test and its fixtures must see one `tmp_path`, unless iterations need several.
        folder = f"iteration_{iteration}" if self._iterations > 1 else None
        return for_iteration(swapped, iteration, folder)

    def _note_what_is_shared(self) -> None:
        self._shared = shared_by_copies(self._item, is_per_thread=True)

    def _add_finalizer(self, finalizer: Finalizer) -> None:
        index = self.index_here()
        if self._turns.is_given_up:  # pytest may be done with the item
            self._put_off.append((index, finalizer))
        else:
            pytest.Item.addfinalizer(
                self._item, functools.partial(self._finalize_or_put_off, index, finalizer)
            )

    def _finalize_or_put_off(self, index: int | None, finalizer: Finalizer) -> None:
        if index is not None and self.pool.is_busy(index):
            self._put_off.insert(0, (index, finalizer))
        else:
            self._finalize(index, finalizer)

    def _finalize(self, index: int | None, finalizer: Finalizer) -> None:
        if index is None or self.pool.is_busy(index):
            task = Task(finalizer)
            task.run()
        else:
            task = self.pool.submit(index, finalizer)
            self._wait_for([task])
        if task.error is not None:
            # One fault in every copy is one error, not a group of four.
            copies = self._teardown_errors.setdefault(_kind_of(task.error), set())
            is_news = not copies or index in copies
            copies.add(index)
            if is_news:
                raise task.error

    def _finish(self) -> None:
        """Let a copy that was blocked clean up, and end the threads. The item's last finalizer."""
        try:
            if self._pool and self._turns.is_given_up:
                end = CLOCK[0]() + _GRACE_SECONDS
                busy = self.pool.is_busy
                self._wait(lambda: CLOCK[0]() > end or not any(map(busy, range(self._threads))))
                while self._put_off:
                    self._finalize(*self._put_off.pop())
        finally:
            self.close()

    def close(self) -> None:
        super().close()
        self._notes = []
        if not self.is_stuck:
            for own in self._items:
                vars(own).pop("addfinalizer", None)
            for twin in self._items[1:]:
                internals.release_twin(twin)

    def describe(self, result: Result) -> None:
        super().describe(result)
        if result["outcome"] not in FAILING:
            return
        if (blamed := self._turns.blocked or self._failed_set_up) and blamed.fixture:
            result["blamed_fixture"] = blamed.fixture
        if step := self._failed_set_up:
            where = f"{step} failed in copy {step.copy + 1} of {self._threads}"
            add_note(result, where)
            result["details"] += f"\n\nThe set-up of {where}."
            if step.copy:
                result["details"] += f" Perhaps it cannot exist twice. {step.advice()}"
        failed = {index for copies in self._teardown_errors.values() for index in copies} - {None}
        if failed:
            result["details"] += (
                f"\n\nThe teardown failed in {len(failed)} of {self.started} copies."
            )


def _kind_of(error: BaseException) -> tuple[type, str]:
    """An error's type and the line that raised it."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    return type(error), f"{last.tb_frame.f_code.co_filename}:{last.tb_lineno}" if last else ""


class UnittestCopies(PerThreadCopies):
    """Copies of a `unittest.TestCase` method that each have their own instance.

    unittest calls `setUp`, the method and `tearDown` in one go. So each copy's thread makes that
    call with a stand-in for the method, in which it waits while the other copies are set up, runs
    the real method with them, and waits for its turn to leave.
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
        """Start a copy, and return once it waits in its method, or was skipped or failed."""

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
        """Hand pytest the worst of unittest's results for the copies, and a `tearDown` error."""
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


def copies_for(item: pytest.Item, threads: int, iterations: int, is_per_thread: bool) -> Copies:
    if not is_per_thread or not isinstance(item, pytest.Function):
        return Copies(item, threads, iterations)
    kind = UnittestCopies if internals.is_unittest(item) else PerThreadCopies
    return kind(item, threads, iterations)
