"""What a run lost to its settings, and the line that would mend it."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from orchestrator.matrix.model import Group
from orchestrator.record.types import Cell, Test, module_of
from orchestrator.runner.core.scheduling.queue import GroupQueue
from orchestrator.runner.core.scheduling.scheduler import CONTEXT_SECONDS, Scheduler

FEWER_QUEUES = "CUDA_DEVICE_MAX_CONNECTIONS"
_LEAST_SHARE = 0.2
_LEAST_SECONDS = 3
_SAVED_ON_A_CONTEXT = 0.1  # by `FEWER_QUEUES`
_QUICKEST_CUDA_CHILD = 0.4


class _Loss(NamedTuple):
    seconds: float
    cell: str
    setting: tuple[str, ...]  # the same in all cells that one line would mend
    cause: str
    remedy: str


Queues = Mapping[str, GroupQueue]  # of one cell, by group


def advice(
    queues: Sequence[Queues], cells: Sequence[Cell], scheduler: Scheduler
) -> dict[str, list[str]]:
    """The advice for each cell. A setting is named once, in the cell that lost the most to it."""
    workers = [worker for cell in cells for worker in cell.get("workers", [])]
    if not workers:
        return {}
    began = min(worker["started"] for worker in workers)
    took = max(worker.get("ended", 0) for worker in workers) - began
    if took <= _LEAST_SECONDS:
        return {}
    pairs = list(zip(queues, cells, strict=True))
    possible = _shortest_possible(pairs, scheduler)
    losses = [loss for queues, cell in pairs for loss in _narrow_groups(queues, cell, possible)]
    found: dict[str, list[str]] = {}
    named = set()
    for loss in sorted([*losses, *_queueing_contexts(pairs)], reverse=True):
        if loss.seconds > max(_LEAST_SECONDS, _LEAST_SHARE * took) and loss.setting not in named:
            named.add(loss.setting)
            lost = f"about {min(loss.seconds, took):.0f} s of {took:.0f} s were lost"
            found.setdefault(loss.cell, []).append(f"{lost}: {loss.cause}. {loss.remedy}")
    return found


def _seconds(test: Test) -> float:
    return sum(attempt["seconds"] for attempt in test.get("attempts", [test]))


def _shortest_possible(pairs: Sequence[tuple[Queues, Cell]], scheduler: Scheduler) -> float:
    """The run's time if every test could go to any CPU, and GPU workers paid for contexts."""
    spread = on_gpus = longest = 0.0
    for queues, cell in pairs:
        for test in cell["tests"]:
            if queue := queues.get(test["group"]):
                seconds, share = _seconds(test), scheduler.weight(queue) / scheduler.capacity
                spread += seconds * (1 if queue.group.exclusive else share)
                on_gpus += seconds if queue.group.gpus else 0
                longest = max(longest, seconds)
    return max(spread, longest, 2 * math.sqrt(on_gpus * CONTEXT_SECONDS))


def _is_declared(cell: Cell, group: Group, key: str) -> bool:
    """Whether the matrix gives the key. A value that was chosen gets no advice."""
    settings = cell.get("settings", {})
    return key in settings or key in settings.get("groups", {}).get(group.name, {})


def _narrow_groups(queues: Queues, cell: Cell, possible: float) -> Iterator[_Loss]:
    matrix = cell.get("matrix", "")
    by_group: dict[str, dict[str, float]] = {name: defaultdict(float) for name in queues}
    for test in cell["tests"]:
        if test["group"] in by_group:
            by_group[test["group"]][module_of(test["id"])] += _seconds(test)
    for name, queue in queues.items():
        group, modules = queue.group, by_group[name]
        if not modules or group.exclusive or group.command or queue.is_held_to_one_worker:
            continue
        module = max(modules, key=modules.__getitem__)
        longest, total = modules[module], sum(modules.values())
        where = f"add to [groups.{name}] of matrix {matrix}"
        if group.workers == 1:
            if _is_declared(cell, group, "workers"):
                continue
            yield _Loss(
                total - possible,
                cell["id"],
                (matrix, name, "workers"),
                f"group {name} ran {total:.0f} s of tests in one worker",
                f'If they may run side by side, {where}: workers = "auto"',
            )
        if group.split == "module" and not _is_declared(cell, group, "split"):
            yield _Loss(
                longest - possible,
                cell["id"],
                (matrix, name, "split"),
                f"{module} took {longest:.0f} s, and stayed whole in one worker",
                f'If its tests do not need each other, {where}: split = "test"',
            )


def _contexts(queues: Queues, cell: Cell) -> int:
    """Count the contexts that were made with the driver's default number of queues."""
    if FEWER_QUEUES in cell.get("environment", {}):
        return 0
    groups = {
        name
        for name, queue in queues.items()
        if queue.group.gpus and FEWER_QUEUES not in queue.group.env
    }
    workers = sum(
        worker["group"] in groups and bool(worker["tests"]) for worker in cell.get("workers", [])
    )
    return workers + sum(
        test["group"] in groups and test["seconds"] >= _QUICKEST_CUDA_CHILD
        for test in cell["tests"]
        if test.get("ran_child")
    )


def _queueing_contexts(pairs: Sequence[tuple[Queues, Cell]]) -> Iterator[_Loss]:
    counts = {cell["id"]: _contexts(queues, cell) for queues, cell in pairs}
    total = sum(counts.values())
    yield _Loss(
        total * _SAVED_ON_A_CONTEXT,
        max(counts, key=lambda cell_id: counts[cell_id]),
        (FEWER_QUEUES,),
        f"{total} workers and child processes queued for the driver to make their contexts",
        f'Unless a test needs two streams to overlap, add to the matrix: env.{FEWER_QUEUES} = "1"',
    )
