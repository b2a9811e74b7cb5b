"""Split a cell's modules over machines.

A module is the unit because its name is known without an import, and is the same whatever the
hash seed or a shuffling plugin does to the tests inside it.
"""

from __future__ import annotations

import hashlib
import heapq
import json
from collections.abc import Iterable, Mapping

from orchestrator.runner.core.history import History

_IMPORT_SECONDS = 0.01


def split(modules: Iterable[str], count: int, seconds: Mapping[str, float]) -> dict[str, int]:
    """Each module's shard, from 1: the longest first, each to the shard with the least so far."""
    names = sorted(set(modules))
    known = [seconds[name] for name in names if name in seconds]
    usual = sum(known) / len(known) if known else 1
    loads = [(0.0, index) for index in range(1, min(count, len(names)) + 1)]
    shards = {}
    for name in sorted(names, key=lambda name: -seconds.get(name, usual)):
        load, shards[name] = loads[0]
        heapq.heapreplace(loads, (load + seconds.get(name, usual) + _IMPORT_SECONDS, shards[name]))
    return shards


def fingerprint(assignment: Mapping[str, int]) -> str:
    """A digest of a split, by which a merge tells whether shards fit together."""
    return hashlib.sha256(json.dumps(assignment, sort_keys=True).encode()).hexdigest()[:16]


def seconds_of(timings: Mapping[str, History], cell_id: str) -> dict[str, float]:
    """Return each module's time in a cell. A cell that is new gets the longest of any other."""
    is_known = cell_id in timings and any(timings[cell_id].times.values())
    longest: dict[str, float] = {}
    for history in [timings[cell_id]] if is_known else timings.values():
        for module in {module for modules in history.times.values() for module in modules}:
            seconds = sum(history.seconds(group, module) for group in history.times)
            longest[module] = max(seconds, longest.get(module, 0))
    return dict(sorted(longest.items()))  # a sum in another order could round another way
