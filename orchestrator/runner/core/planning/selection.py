"""Which of a cell's tests this run is to run: its groups, its named tests and its shard.

Shards are made of modules, because a module's name is known without an import, and is the same
whatever the hash seed or a shuffling plugin does to the tests inside it.
"""

from __future__ import annotations

import hashlib
import heapq
import json
import zlib
from collections.abc import Collection, Iterable, Mapping

from orchestrator.protocol import lookalikes
from orchestrator.protocol.ids import COMMANDS, TestId, module_of
from orchestrator.record.types import Shard
from orchestrator.runner.core.history import History
from orchestrator.runner.job import Job, Options

_IMPORT_SECONDS = 0.01


class Selection:
    """Applies the job's groups, its named tests and its shard."""

    def __init__(self, job: Job, options: Options, failed_before: Collection[str]) -> None:
        self.replaced: set[str] = set()  # names for which tests with other parameters run
        self._failed_before = failed_before
        self._shards: dict[str, int] = {}
        self._job = job
        self._options = options
        self._scripted = {test for script in job.scripts for _, ids in script.steps for test in ids}
        self._only: set[str] | None = None
        self._names: dict[str, list[str]] = {}  # by module
        if job.only is not None:
            self.narrow_to(job.only)

    @property
    def is_by_name(self) -> bool:
        return self._only is not None

    @property
    def is_a_shard(self) -> bool:
        return self._options.shard is not None

    def narrow_to(self, names: Collection[str]) -> None:
        self._only = set(names)
        for name in sorted(names):
            self._names.setdefault(module_of(name), []).append(name)

    def find_lookalikes(self, module: str, tests: Mapping[str, str]) -> dict[str, int]:
        """Select others for named tests whose ids have changed. Returns how many for each."""
        counts = {}
        for name in self._names.get(module, ()):
            if name not in tests and self._only is not None:
                has_existed = name not in self._job.named or name in self._failed_before
                if others := lookalikes.stand_ins(name, tests, has_existed):
                    self._only.update(others)
                    self.replaced.add(name)
                    counts[name] = len(others)
        return counts

    def _is_named(self, test_id: str) -> bool:
        if not self._only:
            return self._only is None
        return not self._only.isdisjoint(TestId.parse(test_id).holders())

    def lies_within(self, modules: Collection[str]) -> bool:
        """Whether tests are chosen by name, and all of them in these modules."""
        return self.is_by_name and all(name in modules or name == COMMANDS for name in self._names)

    def reaches_into(self, module: str) -> bool:
        """Whether a module may hold selected tests, as far as their names tell."""
        return module in self._names or self._is_named(module)

    def among(self, tests: Mapping[str, str]) -> dict[str, str]:
        """Keep the tests that are selected, less those that a script runs."""
        return {
            test_id: group
            for test_id, group in tests.items()
            if group in self._job.groups
            and test_id not in self._scripted
            and self._is_named(test_id)
        }

    def deal_out(self, modules: list[str], stays_with: Mapping[str, str]) -> Shard | None:
        """Give each module that every shard finds to one shard, with those it must stay with."""
        if not self._options.shard:
            return None
        index, count = self._options.shard
        seconds: dict[str, float] = {}
        for module, time in _seconds_of(self._options.timings or {}, self._job.cell.id).items():
            first = stays_with.get(module, module)
            seconds[first] = seconds.get(first, 0) + time
        dealt = split((stays_with.get(name, name) for name in modules), count, seconds)
        self._shards = {module: dealt[stays_with.get(module, module)] for module in modules}
        # By this digest a merge tells whether its shards fit together.
        digest = hashlib.sha256(json.dumps(self._shards, sort_keys=True).encode()).hexdigest()
        return Shard(index=index, count=count, split=digest[:16])

    def is_in_this_shard(self, module: str) -> bool:
        if not self._options.shard:
            return True
        if module in self._shards:
            return self._shards[module] == self._options.shard[0]
        return self.falls_to_this_shard(module)

    def falls_to_this_shard(self, name: str) -> bool:
        """Deal out work that stands outside the split, by its name alone."""
        index, count = self._options.shard or (1, 1)
        return zlib.crc32(ascii(name).encode()) % count == index - 1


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


def _seconds_of(timings: Mapping[str, History], cell_id: str) -> dict[str, float]:
    """Return each module's time in a cell. A cell that is new gets the longest of any other."""
    is_known = cell_id in timings and any(timings[cell_id].times.values())
    longest: dict[str, float] = {}
    for history in [timings[cell_id]] if is_known else timings.values():
        for module in {module for modules in history.times.values() for module in modules}:
            seconds = sum(history.seconds(group, module) for group in history.times)
            longest[module] = max(seconds, longest.get(module, 0))
    return dict(sorted(longest.items()))  # a sum in another order could round another way
