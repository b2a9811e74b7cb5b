"""The smallest change to a matrix that keeps its tests away from what breaks them."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import tomlkit
from tomlkit.exceptions import TOMLKitError

from orchestrator.errors import UsageError
from orchestrator.matrix.files import read_text
from orchestrator.matrix.keys import SELECTORS
from orchestrator.matrix.layers import merged
from orchestrator.matrix.model import Cell, Group, Matrix, Project, is_open
from orchestrator.matrix.project import FOLDER
from orchestrator.protocol import selectors
from orchestrator.protocol.ids import TestId, function_of
from orchestrator.record.causes import grouped
from orchestrator.record.types import Record, Test, module_of
from orchestrator.reports.common import LIBRARY_RACES, legible
from orchestrator.triage import matrix_text
from orchestrator.triage.findings import Finding
from orchestrator.triage.matrix_text import Edit, Entry, Move

# Of the tests that never failed with copies, broad entries may take this share.
_MOST_LOST = 0.12


class _Remedy(NamedTuple):
    """A group's name, and the setting that helps its tests."""

    name: str
    key: str
    value: object


_ONE_THREAD = _Remedy("serial", "threads", 1)
_LIBRARY = _Remedy(LIBRARY_RACES, "threads", 1)
_OWN_FIXTURES = _Remedy("", "fixtures", "per-thread")
_BY_CAUSE = {
    "threads": _ONE_THREAD,
    "order": _Remedy("isolated", "isolate", "test"),
    "load": _Remedy("alone", "exclusive", True),
}


class _Need(NamedTuple):
    """A test that needs a remedy in a cell, and the group that has it now."""

    test: str
    remedy: _Remedy
    reason: str
    cell: Cell
    origin: Group
    state: str  # what its copies share, if that is known
    crashes: bool


class Choice(NamedTuple):
    """An entry, the racing functions that it was chosen for, and how many tests it takes."""

    entry: Entry
    functions: list[str]
    racing: int
    taken: int


Recorded = Mapping[str, Mapping[str, Test]]  # by cell, then by id


def edits(
    findings: Sequence[Finding],
    project: Project,
    record: Record,
    texts: Mapping[str, str] | None = None,
) -> Iterator[Edit]:
    """Yield the edits that mend the findings. `texts` stand in for the matrix files, by name."""
    recorded = {
        cell["id"]: {test["id"]: test for test in cell["tests"]} for cell in record["cells"]
    }
    for matrix in project.matrices:
        name = f"{FOLDER}/{matrix.name}.toml"
        before = (texts or {}).get(name) or read_text(project.root / name, name)
        try:
            after = _mended(before, list(_needs(findings, matrix, recorded)), matrix, recorded)
            lazy = {cell.id for cell in matrix.cells if is_open(cell, "collect")}
            if any(finding.cause == "imports" and finding.cell in lazy for finding in findings):
                after = matrix_text.with_all_imported(after)
            tomlkit.parse(after)
        except TOMLKitError as error:
            raise UsageError(f"{name}: cannot be edited ({error}); do it by hand") from None
        if after != before:
            yield Edit(project.root / name, name, before, after)


def _needs(findings: Sequence[Finding], matrix: Matrix, recorded: Recorded) -> Iterator[_Need]:
    cells = {cell.id: cell for cell in matrix.cells}
    for finding in findings:
        if finding.cell not in cells or finding.cause not in _BY_CAUSE:
            continue
        cell = cells[finding.cell]
        remedy, tests = _BY_CAUSE[finding.cause], [finding.test]
        if finding.culprits_race:
            remedy, tests = _ONE_THREAD, [test for test in finding.culprits if "::" in test]
        elif finding.owner == "library":
            remedy = _LIBRARY
        elif finding.passes_with_own_fixtures:
            remedy = _OWN_FIXTURES
        for test in tests:
            origin = _group_now(cell, test, _uses(recorded, cell, test), finding.group)
            if (
                remedy is _OWN_FIXTURES
                and origin.fixtures == "shared"
                and not is_open(cell, "fixtures", origin.name)
            ):
                remedy = _ONE_THREAD  # what the user wrote is never changed
            is_mended = getattr(origin, remedy.key) == remedy.value
            is_mended |= remedy is _OWN_FIXTURES and origin.threads == 1
            if not (is_mended or origin.command):
                unnamed = "a setting" if finding.owner == "process" else ""
                state = finding.state[0] if finding.state else unnamed
                yield _Need(test, remedy, _reason(finding), cell, origin, state, finding.crashes)


def _uses(recorded: Recorded, cell: Cell, test_id: str) -> Sequence[str]:
    test = recorded.get(cell.id, {}).get(test_id)
    return test.get("uses", ()) if test else ()


def _group_now(cell: Cell, test: str, uses: Sequence[str], recorded_group: str) -> Group:
    """The group that has a test today. The matrix may have changed since the run."""
    for group in cell.groups:
        by_path = any(selectors.takes(entry, test) for entry in group.paths)
        if by_path or group.name == recorded_group or not set(group.uses).isdisjoint(uses):
            return group
    return cell.groups[-1]


def _reason(finding: Finding) -> str:
    if finding.culprits_race:
        reason = f"its copies break {finding.test}"
    elif finding.cause == "order":
        reason = f"fails after {' and '.join(finding.culprits[:3])}"
    elif finding.cause == "load":
        reason = "fails beside other workers"
    elif not TestId.parse(finding.test).name:
        reason = "its tests depend on each other, and some race"
    elif finding.owner in (None, "unknown"):
        threads = f"{finding.fewest_threads} threads" if finding.fewest_threads else "copies"
        reason = f"fails with {threads}; {finding.whose_race}"
    else:
        reason = finding.whose_race
    return " ".join(legible(reason).split())


def _mended(text: str, needs: list[_Need], matrix: Matrix, recorded: Recorded) -> str:
    """Move tests into groups with their remedies. Then give those that stay their own fixtures."""
    sharing = [need for need in needs if need.remedy is _OWN_FIXTURES]
    moving = [need for need in needs if need.remedy is not _OWN_FIXTURES]
    # The library's group comes first, so that no wide entry of another takes its tests.
    moving.sort(key=lambda need: need.remedy is not _LIBRARY)
    common = {
        name for name in {need.origin.name for need in moving} if _is_alike_in_all(matrix, name)
    }
    moves = grouped(
        ((need.remedy, need.origin.name, "" if need.origin.name in common else need.cell.id), need)
        for need in moving
    )
    gone: dict[str, set[str]] = defaultdict(set)  # by group: the functions that leave it
    for (remedy, origin, only_in), same in moves.items():
        cell = same[0].cell
        settings = _as_written(cell, origin) | {remedy.key: remedy.value}
        if remedy.key == "threads":
            settings.pop("fixtures", None)
        name = remedy.name if cell.group(origin).is_catch_all else f"{origin}-{remedy.name}"
        move = Move(cell, origin, name, settings, dict(cell.axes) if only_in else {})
        barred = () if matrix_text.chooses_last(text, move) else _of_other_groups(same, recorded)
        if remedy is _ONE_THREAD:
            choices = _choices(same, recorded, barred)
        else:
            choices = choose([need.test for need in same], [], barred)
        if remedy.key == "threads":
            gone[origin].update(*(choice.functions for choice in choices))
            gone[origin].update(_taken_by(choices, sharing, recorded))
        by_function = {function_of(need.test): need for need in reversed(same)}
        lines = [(choice.entry, _reason_for(choice, by_function)) for choice in choices]
        text = matrix_text.with_entries(text, move, lines)
    staying = (need for need in sharing if function_of(need.test) not in gone[need.origin.name])
    groups = dict.fromkeys(need.origin.name for need in staying)
    threaded = {group.name for cell in matrix.cells for group in cell.groups if group.threads > 1}
    for name in groups:
        text = matrix_text.with_own_fixtures(text, name, matrix.cells, threaded <= groups.keys())
    return text


def _as_written(cell: Cell, group: str) -> dict[str, Any]:
    table = merged(layer.table for layer in cell.layers).get("groups", {}).get(group, {})
    return {name: setting for name, setting in table.items() if name not in SELECTORS}


def _is_alike_in_all(matrix: Matrix, group: str) -> bool:
    """Whether a group has the same settings in every cell. A test that moves keeps them."""
    tables = {json.dumps(_as_written(cell, group), sort_keys=True) for cell in matrix.cells}
    return len(tables) == 1


def _of_other_groups(needs: list[_Need], recorded: Recorded) -> set[Entry]:
    """The entries that would take a test from a group that the move is not about."""
    cells = (recorded.get(cell, {}) for cell in {need.cell.id for need in needs})
    origin = needs[0].origin.name
    others = (id for tests in cells for id, test in tests.items() if test["group"] != origin)
    return {Entry("paths", path) for other in others for path in TestId.parse(other).holders()}


def _choices(needs: list[_Need], recorded: Recorded, barred: Collection[Entry]) -> list[Choice]:
    """Choose the entries for a move to one thread."""
    origin = needs[0].origin.name
    cells = dict.fromkeys(need.cell.id for need in needs)
    tests = {id: test for cell in cells for id, test in recorded.get(cell, {}).items()}
    racing = dict.fromkeys(need.test for need in needs)
    whole = {test for test in racing if not TestId.parse(test).name}
    racing = {test: None for test in racing if test in whole or module_of(test) not in whole}
    copied = [
        test
        for test in tests.values()
        if test["group"] == origin and (test["threads"] > 1 or test["id"] in racing)
    ]
    sharers = grouped((need.state, function_of(need.test)) for need in needs if need.state)
    return choose(racing, copied, barred, sharers)


def _taken_by(choices: list[Choice], needs: list[_Need], recorded: Recorded) -> Iterator[str]:
    """The functions among `needs` that these entries take anyway."""
    chosen = {choice.entry for choice in choices}
    for need in needs:
        uses = _uses(recorded, need.cell, need.test)
        holders = [Entry("paths", path) for path in TestId.parse(need.test).holders()]
        if not chosen.isdisjoint([*holders, *(Entry("uses", name) for name in uses)]):
            yield function_of(need.test)


def _reason_for(choice: Choice, needs: Mapping[str, _Need]) -> str:
    """The comment beside an entry. `needs` are by function."""
    if (function := function_of(choice.entry.value)) in needs and choice.entry.key == "paths":
        return needs[function].reason
    met = [needs[function] for function in choice.functions]
    explained = sorted((need for need in met if need.state), key=lambda need: not need.crashes)
    reasons = list(dict.fromkeys(need.reason for need in explained))[:2]
    if len(explained) < len(met):
        reasons.append(f"{'the rest' if reasons else 'that'} may be a real bug")
    return f"{choice.racing} of its {choice.taken} tests race; {'; '.join(reasons)}"


def _wider_entries(test: Test) -> list[Entry]:
    parsed = TestId.parse(test["id"])
    classes = ("::".join(parsed.scopes[:depth]) for depth in range(1, len(parsed.scopes)))
    paths = [parsed.module, *(str(TestId(parsed.module, name)) for name in classes)]
    return [
        *(Entry("paths", path) for path in paths),
        *(Entry("uses", name) for name in test.get("uses", ())),
    ]


def choose(
    racing: Collection[str],
    copied: Iterable[Test],
    barred: Collection[Entry] = (),
    sharers: Mapping[str, Collection[str]] | None = None,
) -> list[Choice]:
    """Choose few entries that take the `racing` tests, and few others of the `copied` ones.

    A function races with all of its parameters, so that is the usual entry. A fixture, module
    or class stands for several where enough of its tests race that the rest probably can too.
    `barred` are wider entries that would take tests from other groups; with any, so are `uses`.
    `sharers` are the functions that share each state. They get one entry if that wastes little.
    """
    sizes: dict[str, int] = defaultdict(int)
    takes: dict[Entry, set[str]] = defaultdict(set)
    blamed = set()
    for test in copied:
        function = function_of(test["id"])
        sizes[function] += 1
        for entry in _wider_entries(test):
            if not barred or (entry.key == "paths" and entry not in barred):
                takes[entry].add(function)
        if test["id"] in racing and "blamed_fixture" in test:
            blamed.add(Entry("uses", test["blamed_fixture"]))
    left = dict.fromkeys(map(function_of, racing))
    innocent = sizes.keys() - left.keys()
    allowance = _MOST_LOST * sum(sizes[function] for function in innocent)

    def count(functions: Iterable[str]) -> int:
        return sum(sizes[function] or 1 for function in functions)

    def split(entry: Entry) -> tuple[set[str], set[str], float]:
        """An entry's racing functions, its innocent ones, and the share of its tests that race."""
        bad, lost = takes[entry] & left.keys(), takes[entry] & innocent
        return bad, lost, count(bad) / max(1, count(bad) + count(lost))

    def is_the_cause(entry: Entry) -> bool:
        """Whether nearly all of a fixture's users race, and the other tests hardly do."""
        bad, lost, share = split(entry)
        others = count(left.keys() - bad)
        stands_out = share >= 0.9 or others < share / 2 * (others + count(innocent - lost))
        return entry.key == "uses" and len(bad) >= 5 and share >= 2 / 3 and stands_out

    def worth(entry: Entry) -> float:
        """Score an entry by the narrower ones that it saves, less the tests that it wastes."""
        bad, lost, share = split(entry)
        if entry in blamed and bad and not lost:
            return len(bad) + 1
        is_dense = (len(bad) >= 2 and share >= 0.5) or (len(bad) >= 5 and share >= 0.25)
        if not is_dense or (count(lost) > allowance and not is_the_cause(entry)):
            return 0
        return len(bad) * (1 + share) / 2

    chosen = []
    candidates = [entry for entry, functions in takes.items() if not functions.isdisjoint(left)]
    # Of two that take the same tests, the first wins: a module before a class before a fixture.
    candidates.sort(key=lambda entry: entry.key)

    def best_entries() -> Iterator[Entry]:
        for state, functions in (sharers or {}).items():
            wanted = left.keys() & functions
            covering = [entry for entry in candidates if wanted <= takes[entry] and wanted]
            if (fixture := Entry("uses", state.removeprefix("the fixture "))) in covering:
                yield fixture
            elif covering and len(wanted) > 1:
                narrowest = min(covering, key=lambda entry: count(takes[entry]))
                if count(takes[narrowest] & innocent) <= max(allowance, count(wanted)):
                    yield narrowest
        while candidates and worth(best := max(candidates, key=worth)):
            yield best

    for best in best_entries():
        bad = [function for function in left if function in takes[best]]
        lost = takes[best] & innocent
        chosen.append(Choice(best, bad, count(bad), count(bad) + count(lost)))
        # The other users of a fixture that is the cause have only been lucky, and are no loss.
        allowance = max(0, allowance - count(lost) * (_MOST_LOST if is_the_cause(best) else 1))
        innocent -= lost
        left = {function: None for function in left if function not in takes[best]}
    for function in left:
        if (entry := Entry("paths", function)) not in barred:
            chosen.append(Choice(entry, [function], count([function]), count([function])))
        else:  # some of its parameters are in another group
            ids = (test for test in racing if function_of(test) == function)
            chosen += [Choice(Entry("paths", test), [function], 1, 1) for test in ids]
    return chosen
