"""After `run --threads N`: the entries of a one-thread group whose tests now pass with copies."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from orchestrator.matrix.model import Cell, Group
from orchestrator.protocol import selectors
from orchestrator.record.types import EVER_FAILED, Record, Test, module_of
from orchestrator.reports.common import counted, printable
from orchestrator.triage.entries import Entry


def review(record: Record, cells: Iterable[Cell]) -> Iterator[str]:
    """Say which entries are still needed in any cell. `cells` are as the matrix has them."""
    recorded = {cell["id"]: cell for cell in record["cells"]}
    taken: dict[str, dict[Entry, list[Test]]] = {}
    is_partial = False
    for cell in cells:
        if (ran := recorded.get(cell.id)) is None:
            continue
        is_partial |= bool(ran.get("narrowed") or ran.get("shards"))
        for group in cell.groups:
            if group.threads == 1 and group.name in ran.get("groups", ()):
                for entry, tests in _by_entry(group, ran["tests"]):
                    taken.setdefault(group.name, {}).setdefault(entry, []).extend(tests)
    for name, entries in taken.items():
        if any(test["threads"] > 1 for tests in entries.values() for test in tests):
            yield f"entries of group {name}:"
            for entry, tests in entries.items():
                verdict, evidence = _verdict(tests, is_partial)
                yield printable(f"  {verdict:<16}  {entry.key}: {entry.value} ({evidence})")


def _by_entry(group: Group, tests: Sequence[Test]) -> Iterator[tuple[Entry, list[Test]]]:
    # A module that did not import is filed under whichever group tried it.
    own = [
        test for test in tests if test["group"] == group.name or module_of(test["id"]) == test["id"]
    ]
    for path in group.paths:
        yield Entry("paths", path), [test for test in own if selectors.takes(path, test["id"])]
    # A test that took its worker down has not said which fixtures it uses.
    unexplained = [
        test
        for test in own
        if test["outcome"] in ("crashed", "timeout")
        and "uses" not in test
        and not any(selectors.takes(path, test["id"]) for path in group.paths)
    ]
    for name in group.uses:
        users = [test for test in own if name in test.get("uses", ())]
        yield Entry("uses", name), [*users, *unexplained]


def _verdict(tests: Sequence[Test], is_partial: bool) -> tuple[str, str]:
    if failed := sum(test["outcome"] in EVER_FAILED for test in tests):
        return "still needed", f"{failed:,} of {counted(len(tests), 'test')} failed"
    passed = sum(test["outcome"] == "passed" and test["threads"] > 1 for test in tests)
    if not passed:
        return "not known", "none of its tests passed with copies"
    evidence = f"{counted(passed, 'test')} passed with copies"
    if is_partial or any(test["outcome"] == "not-run" for test in tests):
        return "not known", f"{evidence}, but the run left tests out"
    return "no longer needed", evidence
