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
        self._after_restarts: set[str | None] = set()  # the test that was next at each

    def note_result(self, failed: bool, starts_worth: float, first_test: str | None) -> None:
        """`starts_worth`: the test's time, as a multiple of a worker's start.

        `first_test` is its id, if its worker had run no other.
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
