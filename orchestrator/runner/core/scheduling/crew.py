"""The workers of one group together: how many are idle, and how many should stand by."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from orchestrator.runner.core.scheduling.assignment import Assignment
from orchestrator.runner.core.scheduling.queue import GroupQueue

_LEAST_PATIENCE = 1.0  # seconds
_STARTS_TO_STAY_IDLE = 4


class Outlook(NamedTuple):
    """A group's waiting work and workers, for the scheduler. The queue is only to be read."""

    cell: str
    queue: GroupQueue
    seconds: float | None  # of work that waits
    workers: int
    staying: int  # workers that are not leaving
    idle: int  # those of them that are starting, or have nothing to do
    fresh: int  # those of them that have had no work yet
    spares: int  # idle workers that it should have, to take over from those that it will lose
    is_full: bool  # it may have no further worker now
    is_overdue: bool  # its work has waited beside idle CPUs for longer than a start takes


class Crew:
    """A view of a group's living workers at one moment. It changes nothing."""

    def __init__(self, queue: GroupQueue, members: Sequence[Assignment], now: float) -> None:
        self.queue = queue
        self.members = members
        self.staying = [member for member in members if not member.worker.is_leaving]
        self._idle = sum(member.is_idle for member in self.staying)
        patience = max(_LEAST_PATIENCE, queue.timing.start_seconds)
        self._is_overdue = queue.waits_since is not None and now - queue.waits_since > patience

    def outlook(self, cell: str, is_taken: bool) -> Outlook:
        queue, staying = self.queue, self.staying
        spares = self._losses_to_come(None, is_sure=True)
        if spares and queue.group.split == "test":  # any of the others can take over
            spares -= len(staying) - self._idle - 1
        return Outlook(
            cell,
            queue,
            queue.seconds_left(),
            workers=len(self.members),
            staying=len(staying),
            idle=self._idle,
            fresh=sum(member.module is None for member in staying),
            spares=spares,
            is_full=is_taken or len(self.members) >= queue.worker_limit,
            is_overdue=self._is_overdue,
        )

    def oldest_tests(self) -> dict[str, float]:
        """By module, the age of its oldest running test."""
        ages = (
            (member.own_seconds(member.worker.seconds_on_this), member.module)
            for member in self.members
            if member.worker.is_in_a_test and member.module is not None
        )
        return {module: age for age, module in sorted(ages)}

    @property
    def keeps_work_waiting(self) -> bool:
        """Whether work waits for these workers, and not for a start that an estimate foresaw."""
        if not self.members:
            return False
        queue = self.queue
        is_starting = self._idle or any(
            not member.has_imported or (member.worker.is_in_a_test and not member.worker.tests_run)
            for member in self.members
        )
        is_foreseen = is_starting and not self._is_overdue and queue.seconds_left() is not None
        return queue.takers() > self._idle and not is_foreseen

    def _losses_to_come(self, but: Assignment | None, *, is_sure: bool) -> int:
        """How many more workers the tests will use up, leaving out the tests that `but` holds."""
        turnover, timing = self.queue.turnover, self.queue.timing
        if self.queue.is_closed or not turnover.modules:
            return 0
        in_hand: Counter[str] = Counter()
        for member in self.staying:
            if member is not but and member.module in turnover.modules:
                in_hand[member.module] += member.tests_behind
        return sum(
            turnover.expected(
                module,
                timing.tests_timed(module),
                in_hand[module] + timing.tests_waiting(module),
                is_sure=is_sure,
            )
            for module in (turnover.losses if is_sure else in_hand)
        )

    def has_use_for(self, member: Assignment) -> bool:
        """Whether a worker with nothing to do should stay, for tests that others may hand back."""
        worker = member.worker
        # Its fixtures may hold a lock for which another worker's test is waiting.
        patience = _STARTS_TO_STAY_IDLE * self.queue.timing.start_seconds
        if worker.is_waiting and worker.tests_run and worker.seconds_on_this > patience:
            return False
        peers = (peer for peer in self.staying if peer is not member)
        wanted = sum(peer.tests_behind for peer in peers if peer.shares_modules)
        wanted += self._losses_to_come(member, is_sure=False)
        return wanted > sum(peer.worker.is_waiting and peer is not member for peer in self.members)

    def module_to_warm_up(self) -> str | None:
        """A module whose import loads the suite's libraries, and cannot disturb its own tests."""
        if not self.queue.may_warm_up or self.queue.group.isolate != "none":
            return None
        in_use = {member.module for member in self.staying if not member.is_idle}
        through = self.queue.timing.modules_handed_out()
        is_shared = self.queue.group.split == "test"
        return next((module for module in through if is_shared or module not in in_use), None)
