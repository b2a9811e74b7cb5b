"""Compare two records: what each run was made of, and how each test ended."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple, get_args

from orchestrator.protocol.ids import TestId
from orchestrator.record.types import FAILING, Cell, Outcome, Record, Test, module_of, with_commands
from orchestrator.record.verdicts import NEVER_RAN, missing_shards

DifferenceKind = Literal["commit", "measured", "package", "build", "setting", "variable"]


class Difference(NamedTuple):
    """One thing that two runs did not have in common. None stands for its absence."""

    kind: DifferenceKind
    name: str
    old: str | None
    new: str | None


def commit_of(record: Record) -> str | None:
    if "source" not in record:
        return None
    commit = record["source"]["commit"][:12]
    return f"{commit} with changes" if record["source"]["dirty"] else commit


def package_changes(old: Cell, new: Cell) -> list[Difference]:
    """List the packages that differ, or nothing if either cell was never installed."""
    if not old["packages"] or not new["packages"]:
        return []
    return _differences("package", _packages(old), _packages(new))


def _packages(cell: Cell) -> dict[str, str]:
    conda = {f"{name} (conda)": build for name, build in cell.get("conda_packages", {}).items()}
    return {**cell["packages"], **conda}


def _cell_changes(old: Cell, new: Cell) -> list[Difference]:
    """List what differs between two cells, among the things that both have recorded."""
    found = _differences("measured", old["facts"], new["facts"])
    found += _differences("build", old.get("builds", {}), new.get("builds", {}))
    # What only one side has measured or built says nothing of the other.
    found = [change for change in found if None not in (change.old, change.new)]
    found += package_changes(old, new)
    if "settings" in old and "settings" in new:
        found += _differences("setting", _settings(old), _settings(new))
        found += _differences("variable", old.get("environment", {}), new.get("environment", {}))
    return found


def _settings(cell: Cell) -> dict[str, Any]:
    return {**cell["settings"], "arguments for pytest": cell.get("pytest_args") or None}


def _differences(
    kind: DifferenceKind, old: Mapping[str, Any], new: Mapping[str, Any]
) -> list[Difference]:
    before, after = dict(_flattened(old)), dict(_flattened(new))
    return [
        Difference(kind, name, before.get(name), after.get(name))
        for name in sorted(before.keys() | after.keys())
        if before.get(name) != after.get(name)
    ]


def _flattened(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in table.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        elif value is not None:
            yield prefix + name, value if isinstance(value, str) else json.dumps(value)


Kind = Literal[
    "newly_failing",
    "mended",
    "gone",
    "newly_skipped",
    "no_longer_threaded",
    "slower",
    "no_longer_skipped",
    "added",
    "still_failing",
]
KINDS: tuple[Kind, ...] = get_args(Kind)

_PASSING = ("passed", "xpassed", "flaky")
_SET_ASIDE = ("skipped", "xfailed", "not-run")
# Both must hold, since short tests double their time by chance.
_SLOWER_TIMES = 2
_SLOWER_SECONDS = 0.5


class Change(NamedTuple):
    """One test in one cell. A side that lacks the test has None."""

    kind: Kind
    cell: Cell  # of the new run
    id: str
    old: Test | None
    new: Test | None


class Diff(NamedTuple):
    """All that `compare` finds. A problem or difference has its cell's id, or "" for the run."""

    pairs: list[tuple[Cell, Cell]]  # the cells that were compared, old and new
    changes: list[Change]
    new_problems: list[tuple[str, str]]
    mended_problems: list[tuple[str, str]]
    cells_gone: list[str]
    cells_added: list[str]
    differences: list[tuple[str, Difference]]
    notes: list[str]

    def of_kind(self, kind: Kind) -> list[Change]:
        return [change for change in self.changes if change.kind == kind]

    @property
    def is_worse(self) -> bool:
        return bool(self.new_problems or self.of_kind("newly_failing"))


def compare(old: Record, new: Record) -> Diff:
    pairs = _pairs(old["cells"], new["cells"])
    compared = {id(cell) for pair in pairs for cell in pair}
    gone = [cell for cell in old["cells"] if id(cell) not in compared]
    added = [cell for cell in new["cells"] if id(cell) not in compared]
    changes = [change for before, after in pairs for change in _changes(before, after)]
    # All that is red in a new cell is news.
    for cell in added:
        red = (test for test in cell["tests"] if test["outcome"] in FAILING)
        changes += [Change("newly_failing", cell, test["id"], None, test) for test in red]

    old_problems = _problems(old, [(after["id"], before) for before, after in pairs])
    new_problems = _problems(new, [(cell["id"], cell) for cell in new["cells"]])
    differences = []
    then, now = commit_of(old), commit_of(new)
    # Uncommitted changes may differ though their names are the same.
    if then and now and (then != now or new["source"]["dirty"]):
        differences.append(("", Difference("commit", "commit", then, now)))
    for before, after in pairs:
        differences += [(after["id"], difference) for difference in _cell_changes(before, after)]
    return Diff(
        pairs=pairs,
        changes=changes,
        new_problems=[problem for problem in new_problems if problem not in old_problems],
        mended_problems=[problem for problem in old_problems if problem not in new_problems],
        cells_gone=[cell["id"] for cell in gone],
        cells_added=[cell["id"] for cell in added],
        differences=differences,
        notes=[*_notes("old", old), *_notes("new", new), *_note_on_parameters(changes)],
    )


def _pairs(old: list[Cell], new: list[Cell]) -> list[tuple[Cell, Cell]]:
    """Pair cells by id. If no id matches, pair a side's only cell with each of the other's."""
    by_id = {cell["id"]: cell for cell in old}
    pairs = [(by_id[cell["id"]], cell) for cell in new if cell["id"] in by_id]
    if not pairs and 1 in (len(old), len(new)):
        return [(before, after) for before in old for after in new]
    return pairs


def _problems(record: Record, cells: list[tuple[str, Cell]]) -> list[tuple[str, str]]:
    """The problems of a run and of these cells, each with the id that its cell is given."""
    owners: list[tuple[str, Record | Cell]] = [("", record), *cells]
    return [
        (name, problem["message"])
        for name, owner in owners
        for problem in owner.get("problems", [])
    ]


def _notes(side: str, record: Record) -> Iterator[str]:
    if record.get("interrupted"):
        yield f"the {side} run was interrupted"
    if any(cell.get("narrowed") or missing_shards(cell) for cell in record["cells"]):
        yield f"the {side} run had only some of its tests"


def _note_on_parameters(changes: list[Change]) -> Iterator[str]:
    """Warn of ids that hold a time or a random value, which look like lost tests."""

    def function(change: Change) -> tuple[str, TestId]:
        return change.cell["id"], TestId.parse(change.id).function

    arrived = Counter(function(change) for change in changes if change.old is None)
    left = Counter(function(change) for change in changes if change.new is None)
    if replaced := [key for key, count in left.items() if arrived[key] == count]:
        yield (
            f"{replaced[0][1]} has as many new parameters as it lost; "
            "ids that hold a time or a random value differ in every run"
        )


class _Side:
    """The entries of one cell. A module that was not imported stands in for its tests."""

    def __init__(self, cell: Cell) -> None:
        self.entries = {test["id"]: test for test in cell["tests"]}
        self._known = {test["id"]: test for test in with_commands(cell["tests"])}
        self._best_of_module: dict[str, Test] = {}
        for test in cell["tests"]:
            module = module_of(test["id"])
            if test["outcome"] in _PASSING or module not in self._best_of_module:
                self._best_of_module[module] = test

    def get(self, test_id: str) -> Test | None:
        """A test's entry. For a module or a command that has none, one made up from its tests."""
        if test_id in self._known or test_id not in self._best_of_module:
            return self._known.get(test_id)
        best = self._best_of_module[test_id]
        outcome: Outcome = "skipped" if best["outcome"] in NEVER_RAN else "passed"
        return Test(id=test_id, group=best["group"], outcome=outcome, threads=0, seconds=0)

    def is_hidden_by_module(self, test_id: str) -> bool:
        return test_id not in self.entries and module_of(test_id) in self.entries


def _changes(old_cell: Cell, new_cell: Cell) -> Iterator[Change]:
    before, after = _Side(old_cell), _Side(new_cell)
    for test_id in {**before.entries, **after.entries}:
        old, new = before.get(test_id), after.get(test_id)
        for kind in _kinds(old, new):
            # The module's own change speaks for these.
            is_told = (kind == "gone" and after.is_hidden_by_module(test_id)) or (
                kind == "added" and before.is_hidden_by_module(test_id)
            )
            if not is_told:
                yield Change(kind, new_cell, test_id, old, new)


def _kinds(old: Test | None, new: Test | None) -> Iterator[Kind]:
    if new is None:
        yield "gone"
    elif new["outcome"] in FAILING:
        yield "still_failing" if old and old["outcome"] in FAILING else "newly_failing"
    elif old is None:
        yield "added"
    elif new["outcome"] in _SET_ASIDE:
        # An xfailed test still ran, which a skipped one does not.
        stopped_running = old["outcome"] == "xfailed" != new["outcome"]
        if old["outcome"] not in _SET_ASIDE or stopped_running:
            yield "newly_skipped"
    elif old["outcome"] in _SET_ASIDE:
        yield "no_longer_skipped"
    else:
        if old["outcome"] in FAILING:
            yield "mended"
        if old["threads"] > 1 and new["threads"] == 1:
            yield "no_longer_threaded"
        if old["outcome"] in _PASSING and _is_much_slower(old, new):
            yield "slower"


def _is_much_slower(old: Test, new: Test) -> bool:
    if max(new["threads"], 1) > max(old["threads"], 1):  # more copies are more work
        return False
    before, after = old["seconds"], new["seconds"]
    return after >= before * _SLOWER_TIMES and after >= before + _SLOWER_SECONDS
