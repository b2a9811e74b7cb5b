"""Split a cell's modules over machines.

A module is the unit because its name is known without an import, and is the same whatever the
hash seed or a shuffling plugin does to the tests inside it.
"""

from __future__ import annotations

import hashlib
import heapq
import json
from collections.abc import Iterable, Mapping

from orchestrator.record.types import Record, module_of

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


def timings_of(record: Record) -> dict[str, dict[str, float]]:
    """Seconds by cell and module. Under "" are the longest of any cell, for cells that are new."""
    timings: dict[str, dict[str, float]] = {"": {}}
    for cell in record["cells"]:
        own: dict[str, float] = {}
        for test in cell["tests"]:
            if test["outcome"] != "not-run":
                module = module_of(test["id"])
                own[module] = own.get(module, 0) + test["seconds"]
        timings[cell["id"]] = own
        for module, seconds in own.items():
            timings[""][module] = max(seconds, timings[""].get(module, 0))
    return timings
