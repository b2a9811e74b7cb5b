"""What records say about a failure before any trial, and the count of what trials add."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from orchestrator.errors import UsageError
from orchestrator.matrix.model import Group
from orchestrator.protocol.ids import TestId
from orchestrator.record.causes import Failure, axis_followed, failures
from orchestrator.record.types import FAILING, PASSING, Cell, Record, Test, module_of

_OVERLAP_SECONDS = 0.1

Key = tuple[str, str]  # a cell's id and a test's


def key_of(failure: Failure) -> Key:
    return failure.cell["id"], failure.test["id"]


class Counts:
    """How often a test failed in each experiment, by the experiment's description."""

    def __init__(self) -> None:
        self.by_label: dict[str, dict[str, int]] = {}  # as `--json` prints it

    def add(self, label: str, failed: int, tried: int = 1) -> None:
        failed, tried = self.failed(label) + failed, self.tried(label) + tried
        self.by_label[label] = {"failed": failed, "trials": tried}

    def failed(self, *labels: str) -> int:
        return sum(self.by_label.get(label, {}).get("failed", 0) for label in labels)

    def tried(self, *labels: str) -> int:
        return sum(self.by_label.get(label, {}).get("trials", 0) for label in labels)

    def always_failed(self, *labels: str) -> bool:
        return 0 < self.failed(*labels) == self.tried(*labels)

    def never_failed(self, *labels: str) -> bool:
        return self.tried(*labels) > 0 == self.failed(*labels)


def is_a_test(test: Test) -> bool:
    """Whether the entry is a test that ran, and not a module or class that was not collected."""
    return bool(TestId.parse(test["id"]).name) and test["threads"] > 0


def copies_given(test: Test, group: Group) -> int:
    """How many copies the test was to have. An error in their set-up leaves fewer on record."""
    was_to_have_copies = test.get("ended_early") or "single_thread_reason" not in test
    if test["outcome"] == "error" and group.fixtures == "per-thread" and was_to_have_copies:
        return max(test["threads"], group.threads)
    return max(1, test["threads"])


def axes_followed(record: Record, test_ids: Iterable[str]) -> dict[str, str | None]:
    """For each test, the axes that part the cells where it failed from those where it passed."""
    cells: dict[str, tuple[list[Cell], list[Cell]]] = {test_id: ([], []) for test_id in test_ids}
    for cell in record["cells"]:
        for test in cell["tests"]:
            if test["id"] in cells and test["outcome"] in FAILING | PASSING:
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
    return [
        (cell, sorted(tests, key=lambda other: other["at"])) for cell, tests in by_worker.values()
    ]


def _pin(cell: Cell, name: str) -> str | None:
    """The source or version that installs a package again as the cell had it."""
    return cell.get("sources", {}).get(name) or cell["packages"].get(name)


class Bumps:
    """Compares each cell of a record with its namesake in an earlier one."""

    def __init__(self, green: Record, red: Record) -> None:
        self._green = {cell["id"]: cell for cell in green["cells"] if cell["packages"]}
        self._passed: dict[str, set[str]] = {}
        for name, cell in self._green.items():
            ids = {test["id"] for test in cell["tests"] if test["outcome"] == "passed"}
            self._passed[name] = ids | set(map(module_of, ids))
        failing = list(dict.fromkeys(cell["id"] for cell, _ in failures(red)))
        if failing and self._green.keys().isdisjoint(failing):
            raise UsageError(
                f"--since: that record did not run {failing[0]}, or any other cell that failed; "
                "name a record of the same matrix"
            )

    def suspects(self, failure: Failure) -> tuple[str, ...]:
        """The packages that differ, if the test passed in the green run."""
        cell, test = failure
        if test["id"] not in self._passed.get(cell["id"], ()):
            return ()
        green = self._green[cell["id"]]
        names = sorted({*green["packages"], *cell["packages"]})
        return tuple(name for name in names if _pin(green, name) != _pin(cell, name))

    def between(self, cell: Cell, bumped: Collection[str]) -> Cell:
        """The cell with the green run's packages, but for those that are named."""
        green = self._green[cell["id"]]
        packages, sources = {}, {}
        for name in sorted({*green["packages"], *cell["packages"]}):
            side = cell if name in bumped else green
            if name in side["packages"]:
                packages[name] = side["packages"][name]
            if name in side.get("sources", {}):
                sources[name] = side["sources"][name]
        between: Cell = {**cell, "packages": packages, "sources": sources}
        if "layer" in cell:  # an older version goes above the one that the environment has
            moved = (name for name in packages if packages[name] != cell["packages"].get(name))
            between["layer"] = [*cell["layer"], *moved]
        return between

    def change(self, cell: Cell, name: str) -> dict[str, str | None]:
        """A package's version then and now. None where it was not installed."""
        old = self._green[cell["id"]]["packages"].get(name)
        return {"old": old, "new": cell["packages"].get(name)}
