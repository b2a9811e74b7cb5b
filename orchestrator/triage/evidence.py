"""What the record alone says about its failures, and the count of what experiments add."""

from __future__ import annotations

from collections.abc import Iterable

from orchestrator.matrix.model import Group
from orchestrator.protocol.ids import TestId
from orchestrator.record.causes import Failure, axis_followed
from orchestrator.record.types import FAILING, Cell, Record, Test

_PASSING = ("passed", "xpassed")
_OVERLAP_SECONDS = 0.1

Key = tuple[str, str]  # a cell's id and a test's


def key_of(failure: Failure) -> Key:
    return failure.cell["id"], failure.test["id"]


def function_of(failure: Failure) -> str:
    return str(TestId.parse(failure.test["id"]).function)


class Counts:
    """How often a test failed in each experiment, by the experiment's description."""

    def __init__(self) -> None:
        self.by_label: dict[str, tuple[int, int]] = {}

    def add(self, label: str, failed: int, tried: int = 1) -> None:
        self.by_label[label] = self.failed(label) + failed, self.tried(label) + tried

    def failed(self, *labels: str) -> int:
        return sum(self.by_label.get(label, (0, 0))[0] for label in labels)

    def tried(self, *labels: str) -> int:
        return sum(self.by_label.get(label, (0, 0))[1] for label in labels)

    def always_failed(self, *labels: str) -> bool:
        return 0 < self.failed(*labels) == self.tried(*labels)

    def never_failed(self, *labels: str) -> bool:
        return self.tried(*labels) > 0 == self.failed(*labels)


def is_a_test(test: Test) -> bool:
    """Whether the entry is a test that ran, and not a module or class that was not collected."""
    return bool(TestId.parse(test["id"]).name) and test["threads"] > 0


def copies_given(test: Test, group: Group) -> int:
    """How many copies the test was to have. An error in their set-up leaves fewer on record."""
    if test["outcome"] == "error" and group.fixtures == "per-thread":
        reason = test.get("single_thread_reason")
        if reason is None or reason == "ended before its body ran":
            return max(test["threads"], group.threads)
    return max(1, test["threads"])


def axes_followed(record: Record, test_ids: Iterable[str]) -> dict[str, str | None]:
    """For each test, the axes that part the cells where it failed from those where it passed."""
    cells: dict[str, tuple[list[Cell], list[Cell]]] = {test_id: ([], []) for test_id in test_ids}
    for cell in record["cells"]:
        for test in cell["tests"]:
            if test["id"] in cells and test["outcome"] in (*FAILING, *_PASSING):
                red, green = cells[test["id"]]
                (red if test["outcome"] in FAILING else green).append(cell)
    return {test_id: axis_followed(*sides) for test_id, sides in cells.items()}


def neighbours(record: Record, test: Test) -> list[tuple[Cell, list[Test]]]:
    """For each other worker of the same run, the tests that it ran while this one did."""
    start = test.get("at", 0) - _OVERLAP_SECONDS
    end = start + test["seconds"] + 2 * _OVERLAP_SECONDS
    by_worker: dict[str, tuple[Cell, list[Test]]] = {}
    for cell in record["cells"]:
        for other in cell["tests"]:
            began, worker = other.get("at", 0), other.get("worker")
            overlaps = began < end and began + other["seconds"] > start
            if overlaps and worker and worker != test.get("worker") and is_a_test(other):
                by_worker.setdefault(worker, (cell, []))[1].append(other)
    return [(cell, sorted(tests, key=lambda one: one["at"])) for cell, tests in by_worker.values()]
