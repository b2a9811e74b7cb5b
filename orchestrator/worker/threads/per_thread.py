"""One run of a test whose copies each have their own fixtures, instance and parameters.

The threads last from pytest's set-up to its teardown, so each error is reported in its own phase.
Copies are set up one at a time and torn down in reverse, so fixtures that save and restore nest.
The first copy has the item that hooks see, and each of the others a twin of it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from contextvars import Context, copy_context
from typing import Any, cast

import pytest

from ...protocol.unpatched import Real
from ..compat import pytest_for_copies as internals
from ..compat.pytest_for_copies import Definition
from ..compat.run_parallel import Test
from .copies import Account, Copies
from .pool import Task
from .sharing import (
    definition_for_copy,
    make_shared_fixtures,
    own_parameters,
    shared_by_copies,
)
from .turns import Step, Turns

__tracebackhide__ = True

_GRACE_SECONDS = 2  # for a blocked copy to wake, once the others are torn down

Finalizer = Callable[[], object]


class PerThreadCopies(Copies):
    """Takes over an item's `setup`, and has its finalizers run in the threads that added them."""

    def __init__(self, item: pytest.Function, threads: int) -> None:
        super().__init__(item, threads, iterations=1)
        self._items = [item]
        self._turns = Turns()
        self._own_definitions: set[Definition] = set()
        self._notes: list[dict[Any, object]] = []
        self._put_off: list[tuple[int | None, Finalizer]] = []  # finalizers of blocked copies
        self._teardown_errors: dict[tuple[type, str], set[int | None]] = {}
        self._failed_set_up: Step | None = None

    def instance_here(self) -> object:
        index = self.pool.index_here()
        return None if index is None else self._items[index].instance

    def stand_ins(self, phase: str) -> dict[str, Callable[[], None]]:
        return {"setup": self._set_up} if phase == "setup" else {}

    def _set_up(self) -> None:
        """Make the shared fixtures on the main thread, then set up each copy in its own."""
        item = self._items[0]
        internals.prepare_teardown(item)
        make_shared_fixtures(item)
        item.addfinalizer(self._finish)
        parameters = internals.parameters_of(item)
        for _ in range(1, self._threads):
            self._items.append(internals.twin_of_item(item, own_parameters(parameters)))
        for index, copy_item in enumerate(self._items):
            internals.swap_definitions(copy_item, functools.partial(self._own_definition, index))
            vars(copy_item)["addfinalizer"] = self._add_finalizer
        try:
            if not self._start_threads():
                raise self._worst_error()
            while self.started < self._threads:
                self._set_up_next_copy()
            context = self.pool.submit(0, copy_context)
            self._wait_for([context])
            self.pool.show_to_hooks(cast(Context, context.result()))
            self.twins = self._items[1:]
        finally:
            self._phase = "unwatched"
            self._remember_notes()

    def _set_up_next_copy(self) -> None:
        index, copy_item = self.started, self._items[self.started]
        self.started += 1
        task = self.pool.submit(index, functools.partial(type(copy_item).setup, copy_item))
        self._wait_for([task])
        error, step = None if index in self._stopped else task.error, self._turns.failed
        if error is not None and not self._goes_alone_after(error, index, str(step or "set-up")):
            self._stopped.clear()
            self._failed_set_up = step
            raise error
        self.skip_if_void()

    def _goes_alone_after(self, error: BaseException, index: int, step: str) -> bool:
        """If a later copy has skipped, as on a busy device, go on with the first and say so."""
        if is_skip := index > 0 and self._severity(error) <= 1:
            self._go_alone(f"{step} skipped a second copy")
        return is_skip

    def _own_definition(self, index: int, definition: Definition) -> Definition:
        for_copy = definition_for_copy(self.item, index, definition)
        if for_copy is not definition:
            self._own_definitions.add(for_copy)
        return for_copy

    def make_fixture(self, definition: Definition, make: Callable[[], object]) -> object:
        if definition not in self._own_definitions:
            return super().make_fixture(definition, make)
        step = Step(definition.argname, definition.func, self.pool.index_here() or 0)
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

    def _remember_notes(self) -> None:
        """Note what is on the item by now, so that only later additions go to the twins."""
        self._notes = [dict(notes) for notes in internals.notes_on(self.item)]

    def pass_notes_on(self) -> None:
        """Give the twins what hooks have since left on the item, such as a phase's report."""
        for place, before in enumerate(self._notes):
            fresh = {
                key: value
                for key, value in internals.notes_on(self.item)[place].items()
                if internals.is_inherited(key) and (key not in before or before[key] is not value)
            }
            for twin in self._items[1:]:
                internals.notes_on(twin)[place].update(fresh)

    def twins_that_differ(self, read: Collection[str]) -> list[pytest.Function]:
        self.pass_notes_on()
        self._remember_notes()
        running = self.twins[: self._threads - 1]
        return [twin for twin in running if internals.differs(twin, self.item, read)]

    def call(self, test: Test, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        self._raised, self._returned = [], []
        self.pass_notes_on()
        try:
            self._run_together(test, args, kwargs)
        finally:
            self._remember_notes()
        return self._verdict()

    def _arguments(self, kwargs: dict[str, Any], index: int, iteration: int) -> dict[str, Any]:
        first, of_copy = self._items[0].funcargs, self._items[index].funcargs
        return {
            name: of_copy[name] if name in of_copy and value is first.get(name) else value
            for name, value in kwargs.items()
        }

    def note_what_is_shared(self) -> None:
        self._shared = shared_by_copies(self.item, is_per_thread=True)

    def _add_finalizer(self, finalizer: Finalizer) -> None:
        index = self.pool.index_here()
        if self._turns.is_given_up:  # pytest may be done with the item
            self._put_off.append((index, finalizer))
        else:
            pytest.Item.addfinalizer(
                self.item, functools.partial(self._finalize_or_put_off, index, finalizer)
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
        if task.error is not None and (index or 0) < self._threads:  # else that copy never ran
            # One fault in every copy is one error, not a group of four.
            copies = self._teardown_errors.setdefault(_kind_of(task.error), set())
            is_new = not copies or index in copies
            copies.add(index)
            if is_new:
                raise task.error

    def _finish(self) -> None:
        """Let a copy that was blocked clean up, and end the threads. The item's last finalizer."""
        try:
            if self._turns.is_given_up:
                end = Real.clock() + _GRACE_SECONDS
                busy = self.pool.is_busy
                self._wait(lambda: Real.clock() > end or not any(map(busy, range(self.pool.size))))
                while self._put_off:
                    self._finalize(*self._put_off.pop())
        finally:
            self.close()

    def forget(self) -> None:
        super().forget()
        self._notes, self.twins = [], []
        if not self.is_stuck:
            for copy_item in self._items:
                vars(copy_item).pop("addfinalizer", None)
            for twin in self._items[1:]:
                internals.release_twin(twin)

    def account(self) -> Account:
        account = super().account()
        if (blamed := self._turns.blocked or self._failed_set_up) and blamed.fixture:
            account["fields"]["blamed_fixture"] = blamed.fixture
        if self._turns.blocked:
            account["fields"]["blocked_on"] = str(self._turns.blocked)
        if step := self._failed_set_up:
            account["note"] = f"{step} failed in copy {step.copy + 1} of {self.pool.size}"
            advice = f" Perhaps it cannot exist twice. {step.advice()}" if step.copy else ""
            account["details"].append(f"The set-up of {account['note']}.{advice}")
        failed = {index for copies in self._teardown_errors.values() for index in copies} - {None}
        if failed:
            account["details"].append(
                f"The teardown failed in {len(failed)} of {self.started} copies."
            )
        return account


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

    def __init__(self, item: pytest.Function, threads: int) -> None:
        super().__init__(item, threads)
        self._waiting: set[int] = set()

    def stand_ins(self, phase: str) -> dict[str, Callable[[], None]]:
        if phase == "call":
            return {"runtest": functools.partial(self._run_test_cases, self._items[0].obj)}
        return super().stand_ins(phase)

    def _run_test_cases(self, test: Test) -> None:
        self._raised, self._returned = [], []
        self.pass_notes_on()
        item = self._items[0]
        tasks: list[Task] = []
        method = item.obj
        try:
            self._phase = "set-up"
            while (index := len(tasks)) < self._threads:
                tasks.append(self._enter(index, method))
                errors = internals.unittest_errors(self._items[index])
                if index not in self._waiting and not (
                    errors and self._goes_alone_after(errors[0], index, "setUp")
                ):
                    break
            else:
                if not self._stopped:
                    self._run_together(test, (), {})
        finally:
            self._phase = "unwatched"
            try:
                for index, task in reversed(list(enumerate(tasks))):
                    self._leave(index, task)
            finally:
                item.obj = method
                self._remember_notes()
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

        copy_item = self._items[index]
        copy_item.obj = stand_in
        self._turns.begin(Step(None, type(copy_item.instance), index))
        try:
            task = self.pool.submit(index, functools.partial(type(copy_item).runtest, copy_item))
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
        raised, later = [], []
        for index, task in enumerate(tasks):
            errors = internals.unittest_errors(self._items[index])
            internals.give_unittest_errors(self._items[index], [])
            if task.error is not None:
                errors.append(task.error)
            if index < self._threads:
                raised += [(index, error) for error in errors[:1]]
                later += errors[1:]
        if not self._stopped:  # else unittest has seen only half a test
            self._raised = raised
        if self._raised and not self.is_void:
            internals.give_unittest_errors(self.item, [self._worst_error(), *later[:1]])
        else:
            self._verdict()


def copies_for(item: pytest.Item, threads: int, iterations: int, is_per_thread: bool) -> Copies:
    if not is_per_thread or not isinstance(item, pytest.Function):
        return Copies(item, threads, iterations)
    kind = UnittestCopies if internals.is_unittest(item) else PerThreadCopies
    return kind(item, threads)
