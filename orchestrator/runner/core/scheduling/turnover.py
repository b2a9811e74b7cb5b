"""How many more workers a group's tests will use up, as by a failure, a crash or `isolate`."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable

_GROWTH = 4  # so that a chain of n restarts waits for about log n starts


class Turnover:
    """Counts, by module, the workers that left while some of its tests were still to run."""

    def __init__(self, failed_before: Iterable[str]) -> None:
        """`failed_before` has a module once for each of its tests that used up a worker then."""
        self._before = Counter(failed_before)
        self.losses: Counter[str] = Counter()  # in this run
        self.modules = set(self._before)

    def note(self, module: str) -> None:
        self.losses[module] += 1
        self.modules.add(module)

    def expected(self, module: str, tests_run: int, tests_left: int, *, is_sure: bool) -> int:
        """The losses still to come. If it must be `is_sure`, an earlier run alone is not enough."""
        lost = self.losses[module]
        as_before = self._before[module] - lost if lost or not is_sure else 0
        at_this_rate = min(math.ceil(tests_left * lost / max(1, tests_run)), _GROWTH * (lost - 1))
        return min(tests_left, max(0, as_before, at_this_rate))
