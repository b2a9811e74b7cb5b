"""After `run --threads N`: the entries of a one-thread group whose tests no longer race."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from orchestrator.matrix.model import Cell, Group
from orchestrator.protocol import selectors
from orchestrator.protocol.ids import function_of
from orchestrator.races.findings import title
from orchestrator.races.hunt import Hunt
from orchestrator.record import types
from orchestrator.record.types import EVER_FAILED, Test, module_of
from orchestrator.reports.common import counted
from orchestrator.triage.trials import TrialRunner

_PAUSING_SECONDS = 30  # for each group
_NOT_NEEDED = "no longer needed"


def review(cells: Iterable[Cell], runner: TrialRunner) -> Iterator[str]:
    """Say which entries are still needed in any cell. `cells` are as the matrix has them."""
    recorded = {cell["id"]: cell for cell in runner.record["cells"]}
    taken: dict[str, dict[str, list[Test]]] = {}  # by group and then by entry
    homes: dict[str, list[types.Cell]] = {}  # by group: the recorded cells that ran it
    is_partial = False
    for cell in cells:
        if (ran := recorded.get(cell.id)) is None:
            continue
        is_partial |= bool(ran.get("narrowed") or ran.get("shards"))
        for group in cell.groups:
            if group.threads == 1 and group.name in ran.get("groups", ()):
                homes.setdefault(group.name, []).append(ran)
                for entry, tests in _by_entry(group, ran["tests"]):
                    taken.setdefault(group.name, {}).setdefault(entry, []).extend(tests)
    for name, entries in taken.items():
        if not any(test["threads"] > 1 for tests in entries.values() for test in tests):
            continue
        verdicts = {entry: _verdict(tests, is_partial) for entry, tests in entries.items()}
        for home in homes[name]:
            passed = {test["id"] for test in home["tests"] if _passed_with_copies(test)}
            ids = {
                entry: [test["id"] for test in tests if test["id"] in passed]
                for entry, tests in entries.items()
                if verdicts[entry][0] == _NOT_NEEDED
            }
            if tried := list(dict.fromkeys(test for some in ids.values() for test in some)):
                yield f"pausing the copies of {counted(len(tried), 'test')} of group {name}"
                hunt = runner.pause_copies(home, name, tried, _PAUSING_SECONDS / len(homes[name]))
                for entry in ids:
                    verdicts[entry] = _after_pausing(ids[entry], hunt) or verdicts[entry]
        yield f"entries of group {name}:"
        for entry, (verdict, evidence) in verdicts.items():
            yield f"  {verdict:<16}  {entry} ({evidence})"


def _passed_with_copies(test: Test) -> bool:
    return test["outcome"] == "passed" and test["threads"] > 1


def _after_pausing(tests: Sequence[str], hunt: Hunt | None) -> tuple[str, str] | None:
    functions = set(map(function_of, tests))
    for found in hunt.found if hunt else ():
        if not functions.isdisjoint(found.functions):
            return "still needed", f"pausing shows it: {title(found.verdict)}"
    if functions - {function_of(test) for test in tests if hunt and hunt.has_tried_all_of(test)}:
        return "not known", "it passed with copies, but pausing could not try all of it"
    return None


def _by_entry(group: Group, tests: Sequence[Test]) -> Iterator[tuple[str, list[Test]]]:
    """Yield each entry of a group's `paths` and `uses`, with the tests that it took."""
    # A module that did not import is filed under whichever group tried it.
    taken = [
        test for test in tests if test["group"] == group.name or module_of(test["id"]) == test["id"]
    ]
    for path in group.paths:
        yield f"paths: {path}", [test for test in taken if selectors.takes(path, test["id"])]
    # A test that took its worker down has not said which fixtures it uses.
    unexplained = [
        test
        for test in taken
        if test["outcome"] in ("crashed", "timeout")
        and "uses" not in test
        and not any(selectors.takes(path, test["id"]) for path in group.paths)
    ]
    for name in group.uses:
        users = [test for test in taken if name in test.get("uses", ())]
        yield f"uses: {name}", [*users, *unexplained]


def _verdict(tests: Sequence[Test], is_partial: bool) -> tuple[str, str]:
    """The run's verdict on an entry, and the evidence. Pausing may overturn `_NOT_NEEDED`."""
    if failed := sum(test["outcome"] in EVER_FAILED for test in tests):
        return "still needed", f"{failed:,} of {counted(len(tests), 'test')} failed"
    passed = sum(map(_passed_with_copies, tests))
    if not passed:
        return "not known", "none of its tests passed with copies"
    evidence = f"{counted(passed, 'test')} passed with copies"
    if is_partial or any(test["outcome"] == "not-run" for test in tests):
        return "not known", f"{evidence}, but the run left tests out"
    return _NOT_NEEDED, evidence
