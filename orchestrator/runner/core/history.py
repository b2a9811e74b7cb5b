"""What earlier runs of a cell found: how long modules and long tests took, and what failed."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import NamedTuple

from orchestrator.record.types import FAILING, Cell, had_lead, module_of, runnable_id

_LONGEST_CONTEXT_WAIT = 5.0  # seconds, behind other workers that have just started
_LONG_SECONDS = 0.5
_MOST_LONG_TESTS = 1000


class ModuleTime(NamedTuple):
    """A group's share of one module."""

    seconds: float
    tests: int


class History(NamedTuple):
    """A cell's timings by group and module, and the group of each test that failed."""

    times: Mapping[str, Mapping[str, ModuleTime]] = MappingProxyType({})
    failed: Mapping[str, str] = MappingProxyType({})
    long: Mapping[str, float] = MappingProxyType({})  # seconds by test
    had_lead: bool = False

    def seconds(self, group: str, module: str) -> float:
        known = self.times.get(group, {}).get(module)
        return known.seconds if known else 0

    def after(
        self, cell: Cell, saw_everything: bool, is_gone: Callable[[str, str], bool]
    ) -> History:
        """Add a run's results. With `saw_everything`, drop what its groups no longer have."""
        replaced = cell.get("groups", []) if saw_everything else []
        failed = {
            test: group
            for test, group in self.failed.items()
            if group not in replaced and not is_gone(test, group)
        }
        measured: dict[str, dict[str, ModuleTime]] = {}
        own_seconds: dict[str, float] = {}
        discounted = _without_context_time(cell, self.long)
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
                seconds, tests = modules.get(module, ModuleTime(0, 0))
                own_seconds[test_id] = test_seconds = discounted.get(test["id"], test["seconds"])
                modules[module] = ModuleTime(seconds + test_seconds, tests + 1)
        times = {group: past for group, past in self.times.items() if group not in replaced}
        kept = {module for past in times.values() for module in past}
        times.update({group: {**times.get(group, {}), **new} for group, new in measured.items()})
        known = {test: time for test, time in self.long.items() if module_of(test) in kept}
        return History(times, failed, _longest({**known, **own_seconds}), had_lead(cell))


def _longest(seconds: Mapping[str, float]) -> dict[str, float]:
    long = (test for test in seconds if seconds[test] >= _LONG_SECONDS)
    return {
        test: seconds[test]
        for test in heapq.nlargest(_MOST_LONG_TESTS, long, key=seconds.__getitem__)
    }


def _without_context_time(cell: Cell, long: Mapping[str, float]) -> dict[str, float]:
    """Take the making of a context out of each GPU worker's first test.

    That test gets its time of the last run if it was long then, and else its module's next longest.
    """
    workers = (worker for worker in cell.get("workers", []) if worker.get("gpus"))
    firsts = {test_id for worker in workers for test_id in worker["tests"][:1]}
    longest: dict[str, float] = {}
    for test in cell["tests"] if firsts else ():
        if test["id"] not in firsts:
            module = module_of(test["id"])
            longest[module] = max(test["seconds"], longest.get(module, 0))
    discounted = {}
    for test in cell["tests"]:
        if test["id"] in firsts:
            took = test["seconds"]
            likely = long.get(test["id"]) or longest.get(module_of(test["id"]), took)
            discounted[test["id"]] = max(took - _LONGEST_CONTEXT_WAIT, min(took, likely))
    return discounted
