"""Which group gets the next worker: the one with the most left to do, if a start repays itself."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from orchestrator.runner.core.cell import CellRun
from orchestrator.runner.core.scheduling import contexts
from orchestrator.runner.core.scheduling.outlook import Outlook
from orchestrator.runner.core.scheduling.queue import GroupQueue
from orchestrator.runner.core.worker import Worker


class StartRequest(NamedTuple):
    """A group's case for one more worker."""

    seconds: float  # of work for each of its workers, with the new one
    run: CellRun
    queue: GroupQueue
    reason: str


class Scheduler:
    """Takes the cells and their living workers, and says who should start or make room."""

    def __init__(self, workers: int | None, cpus: int) -> None:
        self._counts_cpus = workers is None
        self.capacity = workers or cpus

    def weight(self, run: CellRun, queue: GroupQueue) -> int:
        """Copies overlap only if they have CPUs. `-j` counts plain workers, as the user said."""
        group = queue.group
        if not self._counts_cpus or group.threads == 1 or group.command or not run.free_threaded:
            return 1
        return min(self.capacity, max(2, group.threads // 2))

    def _load(self, workers: Iterable[Worker]) -> int:
        return sum(self.weight(worker.run, worker.queue) for worker in workers)

    def has_room(self, request: StartRequest, workers: Collection[Worker]) -> bool:
        if any(worker.group.exclusive for worker in workers):
            return False
        if request.queue.group.exclusive:
            return not workers
        return self._load(workers) + self.weight(request.run, request.queue) <= self.capacity

    def requests(self, runs: Iterable[CellRun], workers: Collection[Worker]) -> list[StartRequest]:
        """The groups that should have one more worker, the most pressing first."""
        by_queue: dict[GroupQueue, list[Worker]] = {}
        for worker in workers:
            by_queue.setdefault(worker.queue, []).append(worker)
        contexts.note_waits(by_queue)
        load = self._load(workers)
        if load < self.capacity:
            _note_running_tests(by_queue)
        outlooks = [
            Outlook.of(run, queue, by_queue.get(queue, []))
            for run in runs
            for queue in run.queues.values()
            if queue.has_work or queue in by_queue
        ]
        on_gpus = [one for one in outlooks if one.queue.group.gpus]
        outlooks = [one for one in outlooks if one.queue.has_work]
        requests = list(filter(None, (_request(one, on_gpus) for one in outlooks)))
        if not requests and load < self.capacity * 7 // 8:
            requests = list(filter(None, map(_head_start, outlooks)))
        # An exclusive group has the machine to itself, so it goes when the others are through.
        requests = [one for one in requests if not one.queue.group.exclusive] or requests
        requests.sort(key=lambda request: -request.seconds)
        starved = next((one for one in requests if self._needs_cpus_freed(one, workers)), None)
        if starved is None:
            return requests
        # A worker that started now would only have to yield its place again.
        return [
            one
            for one in requests
            if one.queue not in by_queue
            or not _outweighs(starved, one.queue, len(by_queue[one.queue]))
        ]

    def _needs_cpus_freed(self, request: StartRequest, workers: Collection[Worker]) -> bool:
        """Whether a group has no worker and no room, but would if the others kept just one each."""
        if request.queue.group.exclusive or any(one.queue is request.queue for one in workers):
            return False
        one_each = {worker.queue: worker for worker in workers}
        return not self.has_room(request, workers) and self.has_room(request, one_each.values())

    def should_yield(
        self, worker: Worker, workers: Collection[Worker], waiting: StartRequest
    ) -> bool:
        """Whether a worker should leave so that a group with none, and more to do, can start."""
        # One that has done nothing yet stays, or starting and yielding could go on for ever.
        if worker.holds_work or not worker.has_run_a_test or waiting.queue is worker.queue:
            return False
        if any(one.is_leaving or one.queue is waiting.queue for one in workers):
            return False
        needs_its_gpu = (
            worker.group.gpus and waiting.queue.group.gpus and self.has_room(waiting, workers)
        )
        if not (needs_its_gpu or self._needs_cpus_freed(waiting, workers)):
            return False
        peers = sum(one.queue is worker.queue for one in workers) - 1
        return peers > 0 and _outweighs(waiting, worker.queue, peers)


def _note_running_tests(by_queue: Mapping[GroupQueue, Sequence[Worker]]) -> None:
    for queue, own in by_queue.items():
        running = filter(None, (worker.running_test() for worker in own))
        queue.timing.note_running(dict(sorted(running, key=lambda pair: pair[1])))


def _outweighs(request: StartRequest, queue: GroupQueue, workers: int) -> bool:
    return request.seconds > (queue.seconds_left() or 0) / workers + queue.timing.start_seconds


def _head_start(outlook: Outlook) -> StartRequest | None:
    if outlook.is_full or not contexts.deserves_a_head_start(outlook):
        return None
    reason = "its group has no timings, and CPUs are idle"
    return StartRequest(1 / (outlook.staying + 1), outlook.run, outlook.queue, reason)


def _request(outlook: Outlook, on_gpus: Sequence[Outlook]) -> StartRequest | None:
    run, queue, seconds, staying, starting, is_full, _ = outlook
    if is_full:
        return None
    if not staying:
        # A group is usually set apart because it is slow or serial, so an unknown one goes first.
        reason = (
            "to find the tests" if queue.awaits_discovery else "its group has work and no worker"
        )
        return StartRequest(math.inf if seconds is None else seconds, run, queue, reason)
    if queue.scripts_waiting > starting:
        return StartRequest(seconds or 0, run, queue, "a retry or replay needs a fresh process")
    repays_its_start = outlook.seconds_each > queue.timing.start_seconds
    if seconds is None or starting >= queue.takers() or not repays_its_start:
        return None
    if queue.group.gpus and not contexts.repays_one_more(outlook, on_gpus):
        return None
    reason = f"{seconds:.1f} s of work wait for {staying}"
    return StartRequest(seconds / (staying + 1), run, queue, reason)
