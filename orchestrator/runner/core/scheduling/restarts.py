"""Workers that tests use up: when a failure earns a fresh one, and how many more will go."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable

_FREE_RESTARTS = 24.0
_SHARE_OF_PASSING_TIME = 0.15
_COST_OF_A_USELESS_RESTART = 3  # on top of the restart itself
_GROWTH = 4
_SPARES_PER_LOSS = 4  # so that a chain of n restarts waits for about log n starts


class RestartPolicy:
    """Restarts after every failure while it has credit, and then ever more rarely.

    Passing tests earn credit, so restarts cost a bounded share of the run. A restart after which
    the very next test fails too has not helped, and costs more.
    """

    def __init__(self) -> None:
        self.failures_per_restart = 1
        self._credit = _FREE_RESTARTS
        self._after_restarts: set[str | None] = set()  # the test that was next at each

    def note_result(self, failed: bool, starts_worth: float, first_test: str | None) -> None:
        """Earn or lose credit by a test that took `starts_worth` times a worker's start.

        `first_test` is the test's id, if its worker had run no other.
        """
        if failed and first_test and first_test in self._after_restarts:
            self._credit -= _COST_OF_A_USELESS_RESTART
        if not failed:
            self._credit += _SHARE_OF_PASSING_TIME * starts_worth
            if self._credit >= 1:
                self.failures_per_restart = 1

    def note_restart(self, next_test: str | None) -> None:
        self._after_restarts.add(next_test)
        self._credit -= 1
        if self._credit < 1:
            self.failures_per_restart *= _GROWTH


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
        """Estimate the losses to come. With `is_sure`, an earlier run alone is no evidence."""
        lost = self.losses[module]
        as_before = self._before[module] - lost if lost or not is_sure else 0
        at_this_rate = min(
            math.ceil(tests_left * lost / max(1, tests_run)), _SPARES_PER_LOSS * (lost - 1)
        )
        return min(tests_left, max(0, as_before, at_this_rate))
