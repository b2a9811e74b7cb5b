"""What `diff` and `flaky` found, as text and as JSON."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from orchestrator.record.causes import Failure, error_line, group_alike, grouped
from orchestrator.record.diff import KINDS, Change, Diff, Difference, Kind
from orchestrator.record.flakiness import Flake
from orchestrator.record.types import Record, Test
from orchestrator.reports.common import counted, first_few, rerun_command
from orchestrator.reports.summary import clipped, how_many
from orchestrator.reports.terminal import table

_LISTED = 10
_TESTS_OF_A_CAUSE = 3
_ONLY_COUNTED = ("added", "still_failing")


def _title(kind: Kind) -> str:
    return "much slower" if kind == "slower" else kind.replace("_", " ")


def _capped(lines: Sequence[str], limit: int | None, indent: str = "  ") -> Iterator[str]:
    yield from (indent + line for line in lines[:limit])
    if limit and len(lines) > limit:
        yield f"{indent}... and {len(lines) - limit:,} more; -v lists all"


def _with_cells(pairs: Iterable[tuple[str, str]], cell_count: int) -> list[str]:
    """List each text of the (cell, text) pairs once, with its cells if the run has several."""
    lines = []
    for text, cells in grouped((text, cell) for cell, text in dict.fromkeys(pairs)).items():
        if cell_count < 2 or "" in cells:
            lines.append(text)
        elif len(cells) == cell_count:
            lines.append(f"{text}  in all {cell_count} cells")
        else:
            lines.append(f"{text}  in {first_few(cells, 3)}")
    return lines


def _described(change: Change) -> str:
    old, new = change.old, change.new
    if not old or not new:
        return change.id
    if change.kind == "slower":
        return f"{change.id}  {old['seconds']:.2f} s -> {new['seconds']:.2f} s"
    if change.kind == "no_longer_threaded":
        reason = new.get("single_thread_reason") or f"it is in group {new['group']}"
        return f"{change.id}  ({clipped(reason, 100)})"
    if change.kind == "newly_skipped":
        reason = ": ".join(filter(None, (new["outcome"], new.get("message"))))
        return f"{change.id}  ({clipped(reason, 100)})"
    return change.id


def _newly_failing(changes: list[Change], cell_count: int, verbose: bool) -> Iterator[str]:
    for alike in group_alike(Failure(change.cell, change.new) for change in changes if change.new):
        cell, test = alike[0]
        yield f"  {test['outcome'].upper()} {clipped(error_line(test), 200)}"
        lines = _with_cells(((cell["id"], test["id"]) for cell, test in alike), cell_count)
        yield from _capped(lines, None if verbose else _TESTS_OF_A_CAUSE, "    ")
        if "settings" in cell:  # a JUnit file's cell is none that we could run
            yield f"    {rerun_command(cell, test)}"


def _difference(difference: Difference) -> str:
    kind, name, *sides = difference
    if kind not in ("commit", "measured", "package"):
        name = f"{kind} {name}"
    old, new = (clipped("none" if text is None else text, 60) for text in sides)
    return f"{name}: {old} -> {new}"


def _sections(diff: Diff, verbose: bool) -> Iterator[tuple[str, Iterable[str]]]:
    cell_count = len({new["id"] for _, new in diff.pairs}) + len(diff.cells_added)
    limit = None if verbose else _LISTED
    yield "new problems", _capped(_with_cells(diff.new_problems, cell_count), None)
    for kind in KINDS:
        changes = diff.of_kind(kind)
        title = f"{_title(kind)}: {how_many({change.id for change in changes})}"
        if kind == "newly_failing":
            yield title, _newly_failing(changes, cell_count, verbose)
        elif verbose or kind not in _ONLY_COUNTED:
            if kind == "slower":
                changes.sort(key=_seconds_lost, reverse=True)
            pairs = ((change.cell["id"], _described(change)) for change in changes)
            yield title, _capped(_with_cells(pairs, cell_count), limit)
    yield "mended problems", _capped(_with_cells(diff.mended_problems, cell_count), limit)
    yield "cells only in the old run", _capped(diff.cells_gone, limit)
    yield "cells only in the new run", _capped(diff.cells_added, limit)
    differences = ((cell, _difference(difference)) for cell, difference in diff.differences)
    yield "what differs", _capped(_with_cells(differences, cell_count), None)


def _seconds_lost(change: Change) -> float:
    return change.new["seconds"] - change.old["seconds"] if change.old and change.new else 0


def diff_lines(diff: Diff, verbose: bool) -> Iterator[str]:
    renamed = [(old["id"], new["id"]) for old, new in diff.pairs if old["id"] != new["id"]]
    if renamed:
        olds, news = (list(dict.fromkeys(side)) for side in zip(*renamed, strict=True))
        yield f"comparing {first_few(olds, 3)} with {first_few(news, 3)}\n"
    for title, lines in _sections(diff, verbose):
        if body := list(lines):
            yield from (title, *body, "")
    yield from (f"note: {note}" for note in diff.notes)
    counts = [
        f"{count:,} {_title(kind)}"
        for kind in KINDS
        if (count := len({change.id for change in diff.of_kind(kind)}))
    ]
    if all(change.kind == "still_failing" for change in diff.changes):
        counts.insert(0, "no test changed")
    if diff.new_problems:
        counts.insert(0, counted(len({text for _, text in diff.new_problems}), "new problem"))
    results = sum(len(new["tests"]) for _, new in diff.pairs)
    yield f"{', '.join(counts)} ({counted(results, 'result')} compared)"


def _side(test: Test | None) -> dict[str, Any] | None:
    if test is None:
        return None
    kept = ("outcome", "message", "threads", "seconds")
    return {key: value for key, value in test.items() if key in kept}


def diff_json(diff: Diff) -> dict[str, Any]:
    def problems(pairs: list[tuple[str, str]]) -> list[dict[str, Any]]:
        return [{"cell": cell or None, "message": message} for cell, message in pairs]

    def entry(change: Change) -> dict[str, Any]:
        return {
            "test": change.id,
            "cell": change.cell["id"],
            "old": _side(change.old),
            "new": _side(change.new),
        }

    return {
        **{kind: list(map(entry, diff.of_kind(kind))) for kind in KINDS},
        "new_problems": problems(diff.new_problems),
        "mended_problems": problems(diff.mended_problems),
        "cells_gone": diff.cells_gone,
        "cells_added": diff.cells_added,
        "differences": [
            {"cell": cell or None, **difference._asdict()} for cell, difference in diff.differences
        ],
        "notes": diff.notes,
    }


def flaky_lines(flakes: list[Flake], records: Sequence[Record]) -> Iterator[str]:
    rows = [
        [f"{flake.rate:.1%}", f"{flake.failed} of {flake.runs}", flake.cell] for flake in flakes
    ]
    if flakes:
        heading, *lines = table([["rate", "failed", "cell"], *rows])
        width = max(map(len, (heading, *lines))) + 2
        yield f"{heading:<{width}}test"
        for line, flake in zip(lines, flakes, strict=True):
            yield f"{line:<{width}}{flake.test}"
            yield f"{'':<{width}}  {clipped(flake.message, 120)}"
            if flake.packages:
                yield f"{'':<{width}}  never passed with the same {first_few(flake.packages, 3)}"
        yield ""
    sources = [record["source"] for record in records if "source" in record]
    if unknown := len(records) - len(sources):
        yield f"note: runs outside git count as one commit ({counted(unknown, 'record')})"
    if dirty := sum(source["dirty"] for source in sources):
        yield (
            "note: a run with uncommitted changes is compared only with itself "
            f"({counted(dirty, 'record')})"
        )
    found = counted(len({flake.test for flake in flakes}), "flaky test")
    commits = counted(len({source["commit"] for source in sources}) + bool(unknown), "commit")
    yield f"{found} in {counted(len(records), 'record')} of {commits}"
