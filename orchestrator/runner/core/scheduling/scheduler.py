"""Which group gets the next worker: the one with the most left to do, if a start repays itself."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from orchestrator.runner.core.scheduling import contexts
from orchestrator.runner.core.scheduling.outlook import Outlook
from orchestrator.runner.core.scheduling.queue import GroupQueue


class StartRequest(NamedTuple):
    """A group's case for one more worker."""

    seconds: float  # of work for each of its workers, with the new one
    cell: str
    queue: GroupQueue
    reason: str


class Scheduler:
    """Says who should start or make room. Each method takes all groups, and changes nothing."""

    def __init__(self, workers: int | None, cpus: int) -> None:
        self._counts_cpus = workers is None
        self.capacity = workers or cpus

    def weight(self, queue: GroupQueue) -> int:
        """The places that a worker takes. Copies need CPUs, but `-j` counts plain workers."""
        if not (self._counts_cpus and queue.is_threaded):
            return 1
        return min(self.capacity, max(2, queue.group.threads // 2))

    def load(self, groups: Sequence[Outlook]) -> int:
        return sum(group.workers * self.weight(group.queue) for group in groups)

    def has_room(self, request: StartRequest, groups: Sequence[Outlook]) -> bool:
        busy = [group for group in groups if group.workers]
        if request.queue.group.exclusive or any(group.queue.group.exclusive for group in busy):
            return not busy
        return self.load(busy) + self.weight(request.queue) <= self.capacity

    def requests(self, groups: Sequence[Outlook]) -> list[StartRequest]:
        """The groups that should have one more worker, the most pressing first."""
        on_gpus = [group for group in groups if group.queue.group.gpus]
        waiting = [group for group in groups if group.queue.has_work]
        requests = list(filter(None, (_request(group, on_gpus) for group in waiting)))
        if not requests and self.load(groups) < self.capacity * 7 // 8:
            requests = list(filter(None, map(_head_start, waiting)))
        # An exclusive group has the machine to itself, so it goes when the others are through.
        requests = [each for each in requests if not each.queue.group.exclusive] or requests
        requests.sort(key=lambda request: -request.seconds)
        starved = next((each for each in requests if self._needs_cpus_freed(each, groups)), None)
        if starved is None:
            return requests
        # A worker that started now would only have to yield its place again.
        outweighed = {
            group.queue
            for group in groups
            if group.workers and _outweighs(starved, group.queue, group.workers)
        }
        return [request for request in requests if request.queue not in outweighed]

    def _needs_cpus_freed(self, request: StartRequest, groups: Sequence[Outlook]) -> bool:
        """Whether a group has no worker and no room, but would if the others kept just one each."""
        busy = [group for group in groups if group.workers]
        if request.queue.group.exclusive or any(group.queue is request.queue for group in busy):
            return False
        one_each = [group._replace(workers=1) for group in busy]
        return not self.has_room(request, busy) and self.has_room(request, one_each)

    def should_yield(self, own: Outlook, groups: Sequence[Outlook], waiting: StartRequest) -> bool:
        """Whether a worker of `own` should leave for a group that has none, and more to do."""
        for group in groups:
            if group.staying < group.workers or (group.workers and group.queue is waiting.queue):
                return False
        needs_its_gpu = (
            own.queue.group.gpus and waiting.queue.group.gpus and self.has_room(waiting, groups)
        )
        if not (needs_its_gpu or self._needs_cpus_freed(waiting, groups)):
            return False
        return own.workers > 1 and _outweighs(waiting, own.queue, own.workers - 1)


def _outweighs(request: StartRequest, queue: GroupQueue, workers: int) -> bool:
    return request.seconds > (queue.seconds_left() or 0) / workers + queue.timing.start_seconds


def _head_start(outlook: Outlook) -> StartRequest | None:
    if outlook.is_full or not contexts.deserves_a_head_start(outlook):
        return None
    reason = "its group has no timings, and CPUs are idle"
    return StartRequest(1 / (outlook.staying + 1), outlook.cell, outlook.queue, reason)


def _request(outlook: Outlook, on_gpus: Sequence[Outlook]) -> StartRequest | None:
    cell, queue, seconds, _, staying, starting, is_full, _ = outlook
    if is_full:
        return None
    if not staying:
        # A group is usually set apart because it is slow or serial, so an unknown one goes first.
        reason = (
            "to find the tests" if queue.awaits_discovery else "its group has work and no worker"
        )
        return StartRequest(math.inf if seconds is None else seconds, cell, queue, reason)
    if queue.scripts_waiting > starting:
        return StartRequest(seconds or 0, cell, queue, "a retry or replay needs a fresh process")
    repays_its_start = outlook.seconds_each > queue.timing.start_seconds
    if seconds is None or starting >= queue.takers() or not repays_its_start:
        return None
    if queue.group.gpus and not contexts.repays_one_more(outlook, on_gpus):
        return None
    reason = f"{seconds:.1f} s of work wait for {staying}"
    return StartRequest(seconds / (staying + 1), cell, queue, reason)
