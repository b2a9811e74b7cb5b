"""What earlier runs of a cell found: how long modules took, and what failed."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import NamedTuple

from orchestrator.record.types import FAILING, Cell, module_of, runnable_id

_LONGEST_CONTEXT_WAIT = 5.0  # seconds, behind other workers that have just started


class ModuleTime(NamedTuple):
    """A group's share of one module."""

    seconds: float
    tests: int
    parents: int = 0  # tests on a GPU that ran a child process


class History(NamedTuple):
    """A cell's timings by group and module, and the group of each test that failed."""

    times: Mapping[str, Mapping[str, ModuleTime]] = MappingProxyType({})
    failed: Mapping[str, str] = MappingProxyType({})

    def seconds(self, group: str, module: str) -> float:
        known = self.times.get(group, {}).get(module)
        return known.seconds if known else 0

    def after(
        self, cell: Cell, saw_everything: bool, is_gone: Callable[[str, str], bool]
    ) -> History:
        """Add a run's results. If it `saw_everything`, drop what its groups no longer have."""
        replaced = cell.get("groups", []) if saw_everything else []
        failed = {
            test: group
            for test, group in self.failed.items()
            if group not in replaced and not is_gone(test, group)
        }
        measured: dict[str, dict[str, ModuleTime]] = {}
        discounted = _without_context_time(cell)
        red = {runnable_id(test) for test in cell["tests"] if test["outcome"] in FAILING}
        for test in cell["tests"]:
            if test["outcome"] == "not-run":
                continue
            if (test_id := runnable_id(test)) in red:
                failed[test_id] = test["group"]
            else:
                failed.pop(test_id, None)
            if not cell.get("narrowed"):
                modules, module = measured.setdefault(test["group"], {}), module_of(test_id)
                seconds, tests, parents = modules.get(module, ModuleTime(0, 0))
                parents += test.get("ran_child", False)
                seconds += discounted.get(test["id"], test["seconds"])
                modules[module] = ModuleTime(seconds, tests + 1, parents)
        times = {group: past for group, past in self.times.items() if group not in replaced}
        times.update({group: {**times.get(group, {}), **new} for group, new in measured.items()})
        return History(times, failed)


def _without_context_time(cell: Cell) -> dict[str, float]:
    """Time each GPU worker's first test as its module's next longest, as it made the context."""
    workers = (worker for worker in cell.get("workers", []) if worker.get("gpus"))
    firsts = {test_id for worker in workers for test_id in worker["tests"][:1]}
    longest: dict[str, float] = {}
    for test in cell["tests"] if firsts else ():
        if test["id"] not in firsts:
            module = module_of(test["id"])
            longest[module] = max(test["seconds"], longest.get(module, 0))
    return {
        test["id"]: max(
            test["seconds"] - _LONGEST_CONTEXT_WAIT,
            min(test["seconds"], longest.get(module_of(test["id"]), test["seconds"])),
        )
        for test in cell["tests"]
        if test["id"] in firsts
    }
