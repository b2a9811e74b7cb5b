"""What a run lost to its settings, and the line that would mend it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from orchestrator.matrix.model import Group
from orchestrator.record.types import Cell, Test, module_of
from orchestrator.runner.core.cell import CellRun
from orchestrator.runner.core.scheduling.contexts import FEWER_QUEUES, has_fewer_queues
from orchestrator.runner.core.scheduling.scheduler import Scheduler

_LEAST_SHARE = 0.2
_LEAST_SECONDS = 3
# What the driver spends on each of several contexts at once, and what `FEWER_QUEUES` saves of it.
_CONTEXT_SECONDS = 0.22
_SAVED_ON_A_CONTEXT = 0.1
_QUICKEST_CUDA_CHILD = 0.4


class _Loss(NamedTuple):
    seconds: float
    cell: str
    setting: tuple[str, ...]  # the same in all cells that one line would mend
    cause: str
    remedy: str


def advice(
    runs: Sequence[CellRun], cells: Sequence[Cell], scheduler: Scheduler
) -> dict[str, list[str]]:
    """By cell id. Each setting is named once, in the cell that lost the most to it."""
    workers = [worker for cell in cells for worker in cell.get("workers", [])]
    if not workers:
        return {}
    took = max(one.get("ended", 0) for one in workers) - min(one["started"] for one in workers)
    pairs = list(zip(runs, cells, strict=True))
    possible = _shortest_possible(pairs, scheduler)
    losses = [loss for run, cell in pairs for loss in _narrow_groups(run, cell, possible)]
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


def _shortest_possible(pairs: Sequence[tuple[CellRun, Cell]], scheduler: Scheduler) -> float:
    """If every test could go to any CPU, and each worker on a GPU had to pay for a context."""
    spread = on_gpus = longest = 0.0
    for run, cell in pairs:
        for test in cell["tests"]:
            if queue := run.queues.get(test["group"]):
                share = scheduler.weight(run, queue) / scheduler.capacity
                spread += _seconds(test) * (1 if queue.group.exclusive else share)
                on_gpus += _seconds(test) if queue.group.gpus else 0
                longest = max(longest, _seconds(test))
    return max(spread, longest, 2 * math.sqrt(on_gpus * _CONTEXT_SECONDS))


def _is_declared(run: CellRun, group: Group, key: str) -> bool:
    """A value that the matrix gives was chosen, so it gets no advice."""
    settings = run.cell.settings
    return key in settings or key in settings.get("groups", {}).get(group.name, {})


def _narrow_groups(run: CellRun, cell: Cell, possible: float) -> Iterator[_Loss]:
    by_group: dict[str, Counter[str]] = {name: Counter() for name in run.queues}
    for test in cell["tests"]:
        if test["group"] in by_group:
            by_group[test["group"]].update({module_of(test["id"]): _seconds(test)})
    for name, queue in run.queues.items():
        group, modules = queue.group, by_group[name]
        if not modules or group.exclusive or group.command or queue.is_held_to_one_worker:
            continue
        [(module, longest)], total = modules.most_common(1), sum(modules.values())
        where = f"add to [groups.{name}] of matrix {run.cell.matrix}"
        if group.workers == 1:
            if _is_declared(run, group, "workers"):
                continue
            yield _Loss(
                total - possible,
                cell["id"],
                (run.cell.matrix, name, "workers"),
                f"group {name} ran {total:.0f} s of tests in one worker",
                f'If they may run side by side, {where}: workers = "auto"',
            )
        if group.split == "module" and not _is_declared(run, group, "split"):
            yield _Loss(
                longest - possible,
                cell["id"],
                (run.cell.matrix, name, "split"),
                f"{module} took {longest:.0f} s, and stayed whole in one worker",
                f'If its tests do not need each other, {where}: split = "test"',
            )


def _contexts(run: CellRun, cell: Cell) -> int:
    """Those that were made with the driver's default number of queues."""
    groups = {
        name
        for name, queue in run.queues.items()
        if queue.group.gpus and not has_fewer_queues(run, queue)
    }
    workers = sum(one["group"] in groups and bool(one["tests"]) for one in cell.get("workers", []))
    return workers + sum(
        test["group"] in groups and test["seconds"] >= _QUICKEST_CUDA_CHILD
        for test in cell["tests"]
        if test.get("ran_child")
    )


def _queueing_contexts(pairs: Sequence[tuple[CellRun, Cell]]) -> Iterator[_Loss]:
    counts = {cell["id"]: _contexts(run, cell) for run, cell in pairs}
    total = sum(counts.values())
    yield _Loss(
        total * _SAVED_ON_A_CONTEXT,
        max(counts, key=lambda cell_id: counts[cell_id]),
        (FEWER_QUEUES,),
        f"{total} workers and child processes queued for the driver to make their contexts",
        f'Unless a test needs two streams to overlap, add to the matrix: env.{FEWER_QUEUES} = "1"',
    )
