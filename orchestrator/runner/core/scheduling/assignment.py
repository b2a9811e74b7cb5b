"""What one worker holds, and what it is given next."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Collection, Sequence
from typing import NamedTuple

from orchestrator.protocol.messages import RunTests
from orchestrator.runner.core.scheduling.queue import GroupQueue, Unit
from orchestrator.runner.core.scheduling.shares import BATCH_SECONDS, Share
from orchestrator.runner.core.worker import Worker


class Import(NamedTuple):
    """The worker must import a module before it can go on."""

    module: str


class Batch(NamedTuple):
    """Tests for the worker to run, and planned ones that its import of the module did not find."""

    tests: list[str]
    absent: list[str]


class Dismissal(NamedTuple):
    """The worker can take nothing more."""

    reason: str


class Assignment:
    """Takes work from a group's queue for one worker, and gives back what is left undone."""

    def __init__(self, worker: Worker, queue: GroupQueue) -> None:
        self.worker = worker
        self.queue = queue
        self.module: str | None = None  # that it works on, or last did
        self.is_scripted = False  # it runs one retry or replay, and nothing else
        self.is_warming_up = False  # from the order for such an import until that has succeeded
        self._held: deque[Unit] = deque()  # for this worker alone
        self._batch: deque[str] = deque()  # sent, and still without a result
        self._share: Share | None = None  # that it takes its batches from
        self._imported: dict[str, Collection[str]] = {}  # each module's ids, as it has them
        self._has_run_a_test = False
        self._is_tied = False  # what it holds must stay together
        self._only_collects = False  # since it has imported another group's module
        if worker.role == "command":  # its process starts as its one test
            [(self.module, tests, _)] = queue.take_script()
            self._batch.extend(tests or ())
            self.is_scripted = True

    @property
    def is_about_to_share(self) -> bool:
        """Whether the worker imports a module that the others of its group may help with."""
        return self.shares_modules and self.holds_work

    @property
    def holds_work(self) -> bool:
        return bool(self._held) or self.is_scripted

    @property
    def is_idle(self) -> bool:
        """Whether the worker is yet to be given work, or has been through all that it had."""
        return not (self._held or self._batch or (self._share and self._share.tests))

    @property
    def has_imported(self) -> bool:
        return bool(self._imported)

    @property
    def running_test(self) -> str:
        return self._batch[0]

    @property
    def next_test(self) -> str | None:
        rest = self._held[0].tests if self._held else self._share and self._share.tests
        return rest[0] if rest else None

    @property
    def tests_behind(self) -> int:
        """How many tests wait behind the worker's next one, for another worker to take over."""
        held = sum(len(unit.tests or ()) for unit in self._held)
        return 0 if self.is_scripted else max(0, len(self._batch) + held - 1)

    @property
    def needs_its_process(self) -> bool:
        """Whether the next tests rely on earlier ones, and might skip in a fresh worker."""
        is_in_mid_script = self.is_scripted and self._has_run_a_test
        return is_in_mid_script or self._is_tied or self.queue.is_held_to_one_worker

    def own_seconds(self, seconds: float) -> float:
        """A test's time, less what a worker's first test pays for all, such as a CUDA context."""
        timing = self.queue.timing
        shared = 0 if self.worker.tests_run else timing.start_seconds + timing.context_wait
        return max(0.0, seconds - shared)

    def may_get_more(self, group_may_have_more: bool) -> bool:
        """Whether the worker may be given anything after the batch that it has."""
        queue = self.queue
        if queue.is_closed or queue.group.isolate == "test":
            return False
        if self._held or self.is_scripted:
            return bool(self._held)
        if queue.group.isolate == "module":
            return self.module in queue.shares
        return group_may_have_more

    def next_step(self) -> Import | Batch | Dismissal | None:
        """Take the worker's next step from the queue. None if there is nothing for now."""
        if self._has_run_a_test and self.queue.group.isolate == "test":
            return Dismissal("each test gets a fresh process")
        if self.is_warming_up:
            return Dismissal("the module that it was to warm up with does not import twice")
        while True:
            if not self._held and (dismissal := self._take_more()):
                return dismissal
            if not (source := self._held[0] if self._held else self._share):
                return None
            module = self.module = source.module
            if module not in self._imported:
                return Import(module)
            if batch := self._next_batch(module):
                return batch

    def _take_more(self) -> Dismissal | None:
        queue, is_fresh = self.queue, self.module is None
        is_bound = queue.group.isolate != "none" and not is_fresh
        share = queue.shares.best(self, self.module, anywhere=not is_bound)
        self._leave_share()
        if self.is_scripted:
            return Dismissal("its retry or replay is through")
        self._is_tied = False
        if self._only_collects:
            if not (unit := queue.take_import()):
                return Dismissal("it has imported other groups' modules, so it runs no test")
            self._held.append(unit)
        elif is_fresh and queue.scripts_waiting:
            self._held.extend(queue.take_script())
            self.is_scripted = True
        elif queue.scripts_waiting and not queue.has_modules:
            return Dismissal("a retry or replay needs a fresh process")
        elif is_bound and not share:
            return Dismissal("each module gets a fresh process")
        elif share and (
            is_bound or queue.shares.goes_before(share, self, queue.longest_in_next_unit)
        ):
            self._share = queue.shares.claim(share, self)
        elif unit := queue.take_unit():
            self._held.extend(unit.steps)
            self._is_tied = unit.then is not None
        elif share:
            self._share = queue.shares.claim(share, self)
        return None

    def _leave_share(self) -> None:
        if self._share and self._share.taker is self:
            self._share.taker = None
        self._share = None

    @property
    def shares_modules(self) -> bool:
        return self.queue.group.split == "test" and not (self.is_scripted or self._is_tied)

    def _next_batch(self, module: str) -> Batch | None:
        taken: Sequence[str] = ()
        if self._share:
            most = 1 if self.queue.group.isolate == "test" else math.inf
            taken = self.queue.shares.take_batch(self._share, most)
        elif self.shares_modules:
            self.queue.put_back(Unit(module, self._held.popleft().tests or ()), self)
        else:
            taken = self._held.popleft().tests or ()
            if self.queue.group.isolate == "test" and len(taken) > 1:
                self._held.appendleft(Unit(module, taken[1:]))
                taken = taken[:1]
        found = self._imported[module]
        self._batch.extend(test for test in taken if test in found)
        absent = [test for test in taken if test not in found]
        return Batch(list(self._batch), absent) if taken else None

    @property
    def failures_until_restart(self) -> int | None:
        """How many more tests may fail before the worker is replaced. None if it never is."""
        if not self.queue.group.restarts_after_failure or self.is_scripted:
            return None
        return max(0, self.queue.restarts.failures_per_restart - self.worker.red_results)

    def command(self, is_last: bool, failures_left: int | None) -> RunTests:
        """The order to run the present batch. `failures_left` counts down to `--maxfail`."""
        more = self.shares_modules and self.module in self.queue.shares
        command = RunTests(do="run", tests=list(self._batch), more=more)
        if is_last:
            command["last"] = True
        if self.shares_modules:
            command["budget"] = 2 * BATCH_SECONDS
        if failures_left is not None:
            # A failure that may yet pass on retry does not count, so the worker cannot tell.
            may_retry = self.queue.group.retries > 0
            command["failures_left"] = len(self._batch) + 1 if may_retry else failures_left
        if restart_after := self.failures_until_restart:
            command["restart_after"] = restart_after
        if once := {test: self.queue.once[test] for test in self._batch if test in self.queue.once}:
            command["once"] = once
        if self.queue.blocking and not self.is_scripted:
            command["blocking"] = sorted(self.queue.blocking)
        return command

    def imported(
        self, module: str, found: Collection[str], planned: Sequence[str], is_foreign: bool
    ) -> None:
        """Take note of an import, and of the new tests in it that are `planned` for this group.

        A module `is_foreign` if it has none of the group's tests, and may spoil the process.
        """
        if not self.has_imported:
            self.queue.timing.first_import = self.worker.seconds_on_this
        self.module, self._imported[module] = module, found
        self.is_warming_up = False
        if not (self._held and self._held[0].tests is None):
            self.queue.put_back(Unit(module, planned), self)
        elif is_foreign or self._only_collects:
            self._only_collects = True
            self._held.popleft()
            if planned:
                self.queue.add(Unit(module, planned))
        else:
            self._held[0] = Unit(module, planned)

    def finish_test(self) -> str:
        """Take the running test off the batch, and return its id."""
        self._has_run_a_test = True
        return self._batch.popleft()

    def drop(self, module: str) -> None:
        """Forget a module that cannot be imported."""
        if self._held and self._held[0].module == module:
            self._held.popleft()
        self.queue.shares.drop(module)

    def take_back_batch(self) -> None:
        """Take back the tests that the worker has stopped short of."""
        if self._batch and self.module:
            rest, self._batch = Unit(self.module, list(self._batch)), deque()
            if self.shares_modules:
                self.queue.put_back(rest, self)
            else:
                self._held.appendleft(rest)

    def end_teardown(self) -> None:
        """Let other workers go on with the module that this one gave back."""
        self.queue.in_teardown.pop(self, None)

    def give_back(self) -> None:
        """Return all that the worker has left undone to the queue."""
        self.take_back_batch()
        self._leave_share()
        held, self._held = self._held, deque()
        if self._has_run_a_test and self.module and (held or self.module in self.queue.shares):
            self.queue.turnover.note(self.module)
            if not self.shares_modules:
                self.queue.in_teardown[self] = self.module
        self._has_run_a_test = False  # so that a second call does not count the loss again
        if self._is_tied and held:
            self.queue.put_back(Unit.tied(list(held)), self)
        elif not self.is_scripted:
            for unit in reversed(held):
                self.queue.put_back(unit, self)
        elif any(unit.tests for unit in held):
            self.queue.add_script(held, first=True)
