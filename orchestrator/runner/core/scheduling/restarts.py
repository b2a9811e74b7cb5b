"""When a failure earns a fresh worker, under `after-failure = "restart"`."""

from __future__ import annotations

_FREE_RESTARTS = 24.0
_SHARE_OF_PASSING_TIME = 0.15
_COST_OF_A_USELESS_RESTART = 3  # on top of the restart itself
_GROWTH = 4


class RestartPolicy:
    """Restarts after every failure while it has credit, and then ever more rarely.

    Passing tests earn credit, so restarts cost a bounded share of the run. A restart after which
    the very next test fails too has not helped, and costs more.
    """

    def __init__(self) -> None:
        self.failures_per_restart = 1
        self._credit = _FREE_RESTARTS
        self._untested_restarts = 0

    def note_result(self, failed: bool, starts_worth: float, is_first_of_worker: bool) -> None:
        """`starts_worth`: the test's time, as a multiple of a worker's start."""
        if is_first_of_worker and self._untested_restarts:
            self._untested_restarts -= 1
            if failed:
                self._credit -= _COST_OF_A_USELESS_RESTART
        if not failed:
            self._credit += _SHARE_OF_PASSING_TIME * starts_worth
            if self._credit >= 1:
                self.failures_per_restart = 1

    def note_restart(self) -> None:
        self._untested_restarts += 1
        self._credit -= 1
        if self._credit < 1:
            self.failures_per_restart *= _GROWTH
