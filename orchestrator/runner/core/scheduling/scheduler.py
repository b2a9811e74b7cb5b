"""Which group gets the next worker: the one with the most left to do, if a start repays itself."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from orchestrator.runner.core.scheduling.crew import Outlook
from orchestrator.runner.core.scheduling.queue import GroupQueue

CONTEXT_SECONDS = 0.22  # the driver makes one at a time, also when several workers ask at once
_LEAST_MODULES_FOR_A_GUESS = 4  # a smaller suite shows first whether it is slow
_MOST_GPU_WORKERS_ON_A_GUESS = 16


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
        waiting = [group for group in groups if group.queue.has_work]
        contexts = workers_on_gpus(groups)
        requests = list(filter(None, (_request(group, contexts) for group in waiting)))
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

    def offers(self, groups: Sequence[Outlook], cells: int) -> list[StartRequest]:
        """The workers that are worth an idle CPU, though no estimate calls for them.

        The `cells` that are still open each keep their part of the CPUs from a guess.
        """
        found = []
        for group in groups:
            peers = [peer for peer in groups if peer.cell == group.cell]
            if reason := _offer(group, peers, may_guess=self.load(peers) * cells < self.capacity):
                found.append(StartRequest(1 / (group.staying + 1), group.cell, group.queue, reason))
        return sorted(found, key=lambda offer: -offer.seconds)

    def _needs_cpus_freed(self, request: StartRequest, groups: Sequence[Outlook]) -> bool:
        """Whether a group has no worker and no room, but would if the others kept just one each."""
        busy = [group for group in groups if group.workers]
        if request.queue.group.exclusive or any(group.queue is request.queue for group in busy):
            return False
        one_each = [group._replace(workers=1) for group in busy]
        return not self.has_room(request, busy) and self.has_room(request, one_each)

    def should_yield(
        self, holder: Outlook, groups: Sequence[Outlook], waiting: StartRequest
    ) -> bool:
        """Whether a worker of `holder` should leave for a group that has none, and more to do."""
        for group in groups:
            if group.staying < group.workers or (group.workers and group.queue is waiting.queue):
                return False
        needs_its_gpu = (
            holder.queue.group.gpus and waiting.queue.group.gpus and self.has_room(waiting, groups)
        )
        if not (needs_its_gpu or self._needs_cpus_freed(waiting, groups)):
            return False
        return holder.workers > 1 and _outweighs(waiting, holder.queue, holder.workers - 1)


def _outweighs(request: StartRequest, queue: GroupQueue, workers: int) -> bool:
    """Whether a request has more work than each of a queue's workers, by more than a start."""
    return request.seconds > (queue.seconds_left() or 0) / workers + queue.timing.start_seconds


def workers_on_gpus(groups: Sequence[Outlook]) -> int:
    return sum(group.workers for group in groups if group.queue.group.gpus)


def _offer(outlook: Outlook, peers: Sequence[Outlook], may_guess: bool) -> str | None:
    queue = outlook.queue
    if outlook.is_full or not outlook.staying:
        return None
    if outlook.idle < outlook.spares:
        return "to stand by, since its group's tests use up workers"
    if outlook.idle >= queue.takers():
        return None
    is_guess = outlook.seconds is None
    if is_guess and queue.group.gpus and workers_on_gpus(peers) >= _MOST_GPU_WORKERS_ON_A_GUESS:
        return None
    modules = sum(peer.queue.modules_waiting + peer.staying - peer.idle for peer in peers)
    if is_guess and may_guess and modules >= _LEAST_MODULES_FOR_A_GUESS:
        return "its group has no timings, and CPUs are idle"
    if outlook.is_overdue and (may_guess or not queue.awaits_discovery):
        return "work has waited beside idle CPUs for longer than a start takes"
    return None


def _request(outlook: Outlook, contexts: int) -> StartRequest | None:
    cell, queue, seconds, staying = outlook.cell, outlook.queue, outlook.seconds, outlook.staying
    if outlook.is_full:
        return None
    if not staying:
        # A group is usually set apart because it is slow or serial, so an unknown one goes first.
        reason = (
            "to find the tests" if queue.awaits_discovery else "its group has work and no worker"
        )
        return StartRequest(math.inf if seconds is None else seconds, cell, queue, reason)
    if queue.scripts_waiting > outlook.fresh:
        return StartRequest(seconds or 0, cell, queue, "a retry or replay needs a fresh process")
    cost = queue.timing.start_seconds + CONTEXT_SECONDS * contexts * bool(queue.group.gpus)
    if seconds is None or outlook.idle >= queue.takers() or seconds / staying <= cost:
        return None
    reason = f"{seconds:.1f} s of work wait for {staying}"
    return StartRequest(seconds / (staying + 1), cell, queue, reason)
