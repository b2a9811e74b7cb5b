"""How far a cell has come, and which failures are tried again."""

from __future__ import annotations

from collections import Counter

from orchestrator.matrix.model import Group
from orchestrator.protocol.outcomes import FAILING, Result


class Tally:
    """Counts planned, settled and failed tests."""

    def __init__(self) -> None:
        self.planned = self.done = self.failed = 0
        self._failures: Counter[str] = Counter()
        self._most_threads: dict[str, int] = {}  # by group, among the tests whose body ran
        self._sanitizer_missing: dict[str, str | None] = {}  # by group

    def plan(self, tests: int) -> None:
        self.planned += tests

    def count_failure(self) -> None:
        """Count a failure outside the planned tests, such as that of an import."""
        self.failed += 1

    def settles(self, group: Group, test_id: str, result: Result, may_retry: bool) -> bool:
        """Count an attempt. False if the test is to be tried again."""
        if result["outcome"] in ("passed", "failed"):
            most = self._most_threads.get(group.name, 1)
            self._most_threads[group.name] = max(most, result["threads"])
        if result["outcome"] in FAILING:
            self._failures[test_id] += 1
            if may_retry and self._failures[test_id] <= group.retries and not result.get("final"):
                return False
            self.failed += 1
        self.done += 1
        return True

    def begin_round(self) -> None:
        self._failures.clear()

    def note_sanitizer(self, group: Group, missing: str | None) -> None:
        """Note whether a worker had its sanitizer. One that did is enough for the group."""
        if missing is None or group.name not in self._sanitizer_missing:
            self._sanitizer_missing[group.name] = missing

    def missing_sanitizers(self) -> list[str]:
        return list(filter(None, self._sanitizer_missing.values()))

    def threaded_nothing(self, group: Group) -> bool:
        return group.threads > 1 and self._most_threads.get(group.name) == 1
