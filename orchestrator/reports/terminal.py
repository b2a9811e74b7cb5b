"""The summary that ends a run or a merge. It is read from the bottom, so the gist comes last."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TextIO

from orchestrator.protocol.outcomes import without_colours
from orchestrator.record.causes import Cause, causes
from orchestrator.record.types import Record
from orchestrator.reports import common, summary
from orchestrator.reports.common import counted, first_few

_COLOURS = {"passed": 32, "partial": 33, "failed": 31, "error": 31, "interrupted": 31}
_LISTED = 20
_CAUSES_IN_FULL = 20  # the others get a line each
_LINES_FOR_TRACEBACKS = 60  # shared among the causes
_LEAST_LINES_EACH = 24
# In pytest's long style, the source around the line that it marks with ">".
_SOURCE_CONTEXT = re.compile(r"^(?:    .*\n|\n){2,}", re.MULTILINE)
_OTHER_THREADS = re.compile(r"^Thread 0x.*\n(?:  .*\n)*\n?", re.MULTILINE)


class Style(NamedTuple):
    """What the command line asked of the summary."""

    under_nox: bool = False
    durations: int | None = None
    durations_min: float | None = None
    verbose: bool = False


def _wants_colour(stream: TextIO) -> bool:
    if os.environ.get("NO_COLOR"):
        return False
    return bool(os.environ.get("FORCE_COLOR")) or (stream.isatty() and os.name != "nt")


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _heading(text: str, fill: str = "=") -> str:
    return f"\n{f'{fill * 3} {text} {fill * 3}':{fill}^80}"


def _listing(title: str, lines: Sequence[str], limit: int | None = _LISTED) -> Iterator[str]:
    if lines:
        yield _heading(title)
        yield from lines[:limit]
        if limit and len(lines) > limit:
            yield f"... and {len(lines) - limit} more in the reports"


def _shortened(text: str, limit: int) -> str:
    """Cut a traceback to `limit` lines: source and idle threads first, then its middle."""
    text = without_colours(text).strip("\n")
    if text.count("\n") >= limit and "\n>" in text:
        text = _SOURCE_CONTEXT.sub("", text)
    if text.count("\n") >= limit and "Current thread 0x" in text:
        text = _OTHER_THREADS.sub("", text)
    lines = text.split("\n")
    if len(lines) <= limit:
        return text
    start, end = lines[: (limit - 1) // 2], lines[-(limit // 2) :]
    cut = len(lines) - len(start) - len(end)
    return "\n".join([*start, f"[... {cut} lines cut; -v prints them ...]", *end])


def _short_evidence(cause: Cause, limit: int) -> str:
    if cause.problem:
        return _shortened(summary.evidence_of(cause), limit)
    test = cause.failures[0].test
    output = _shortened(test.get("output", ""), limit // 3)
    details = _shortened(test.get("details", ""), limit - len(output.splitlines()))
    return common.failure_text({**test, "details": details, "output": output})


def _name(number: int, cause: Cause) -> str:
    return f"[{number}] {summary.outcome_of(cause).upper()} {cause.title}"


def _tracebacks(found: list[Cause], style: Style) -> Iterator[str]:
    """One traceback for each cause. A run with a single failure gets it whole."""
    is_whole = style.verbose or (len(found) == 1 and len(found[0].failures) <= 1)
    shown = found if style.verbose else found[:_CAUSES_IN_FULL]
    limit = max(_LEAST_LINES_EACH, _LINES_FOR_TRACEBACKS // (len(shown) or 1))
    if any(map(summary.evidence_of, shown)):
        yield _heading("FAILURES")
    for number, cause in enumerate(shown, 1):
        if text := summary.evidence_of(cause) if is_whole else _short_evidence(cause, limit):
            subject = cause.failures[0].test["id"] if cause.failures else cause.title
            where = f" in {cause.cells[0]['id']}" if cause.cells else ""
            yield _heading(f"[{number}] {subject}{where}", "_")
            yield text


def _repeats(found: list[Cause], style: Style) -> Iterator[str]:
    """For -v: the tracebacks of each cause's other failures."""
    for number, cause in enumerate(found, 1):
        for cell, test in cause.failures[1:]:
            yield _heading(f"[{number}] {test['id']} in {cell['id']}", "_")
            yield common.failure_text(test)
            yield f"\nagain: {common.rerun_command(cell, test, style.under_nox)}"


def _smaller_causes(found: list[Cause], record: Record) -> Iterator[str]:
    lines = []
    for number, cause in enumerate(found[_CAUSES_IN_FULL:], _CAUSES_IN_FULL + 1):
        extent, ids = summary.extent(cause, record), cause.test_ids
        if len(ids) > 1:
            extent += f", such as {ids[0]}"
        lines.append(f"{summary.clipped(_name(number, cause), 100)}  ({extent})")
    yield from _listing(counted(len(lines), "smaller cause"), lines, None)


def _what_is_red(found: list[Cause], record: Record, style: Style) -> Iterator[str]:
    if not found:
        return
    failures = sum(len(cause.failures) for cause in found)
    yield _heading(f"what is red: {counted(len(found), 'cause')}")
    shown = found if style.verbose else found[:_CAUSES_IN_FULL]
    names_all_tests = sum(len(cause.test_ids) for cause in found) <= _LISTED
    for number, cause in enumerate(shown, 1):
        yield summary.clipped(_name(number, cause), 300) if cause.failures else _name(number, cause)
        yield f"  {summary.extent(cause, record)}"
        if names_all_tests and len(cause.test_ids) > 1:
            yield from (f"    {test_id}" for test_id in cause.test_ids)
        if command := summary.command_of(cause, style.under_nox):
            yield f"  {command}"
    if len(shown) < len(found):
        yield f"... and {counted(len(found) - len(shown), 'smaller cause')}, named above"
    if not style.verbose and failures > sum(bool(cause.failures) for cause in shown):
        yield f"-v prints all {failures:,} failures"


def _warnings(record: Record) -> list[str]:
    counts: Counter[str] = Counter()
    examples: dict[str, str] = {}
    for cell in record["cells"]:
        for warning in cell.get("warnings", []):
            counts[warning["text"]] += warning["count"]
            examples.setdefault(warning["text"], "".join(warning["tests"][:1]) or cell["id"])
    lines = []
    for text, count in counts.items():
        where = f"{examples[text]} and {count - 1} more" if count > 1 else examples[text]
        lines.append("\n  ".join([where, *text.split("\n")]))
    return lines


def _notices(record: Record) -> list[str]:
    notices: dict[str, list[str]] = {notice: [] for notice in record.get("notices", [])}
    for cell in record["cells"]:
        for notice in cell.get("notices", []):
            notices.setdefault(notice, []).append(cell["id"])
    return [f"{first_few(cells, 1)}: {text}" if cells else text for text, cells in notices.items()]


def _observations(record: Record, style: Style) -> Iterator[str]:
    tests = [(cell["id"], test) for cell in record["cells"] for test in cell["tests"]]
    yield from _listing("set-up commands", summary.setup_commands(record["cells"]))
    yield from _listing("warnings summary", _warnings(record))
    for text, cells in summary.from_pytest(record).items():
        yield _heading(f"from pytest in {first_few(cells, 1)}")
        yield text
    if "coverage" in record:
        yield _heading("coverage")
        yield record["coverage"].rstrip()
    if style.durations is not None:
        least = 0.005 if style.durations_min is None else style.durations_min
        slow = [(cell, test) for cell, test in tests if test["seconds"] >= least]
        slow.sort(key=lambda pair: -pair[1]["seconds"])
        lines = [f"{test['seconds']:.2f}s {test['id']} in {cell}" for cell, test in slow]
        yield from _listing("slowest durations", lines[: style.durations or None], None)
    for outcome, title in (("flaky", "flaky: passed on retry"), ("xpassed", "xpassed")):
        lines = [f"{test['id']} in {cell}" for cell, test in tests if test["outcome"] == outcome]
        yield from _listing(title, lines)
    leaks = [f"{t['id']} in {cell} kept {common.leak_text(t)}" for cell, t in tests if "leaks" in t]
    yield from _listing("leaks", leaks)
    hits: dict[str, list[str]] = {}
    for cell, test in tests:
        if "xfail_rule" in test:
            hits.setdefault(test["xfail_rule"], []).append(f"{test['id']} in {cell}")
    for reason, lines in hits.items():
        yield from _listing(f"known failure: {reason} ({len(lines)})", lines)
    others = [
        "{}\n  at {file}:{line} in {cell}\n  {command}".format(test["message"], **test["race"])
        for _, test in tests
        if "race" in test and test["race"]["owner"] != "library"
    ]
    yield from _listing("races that are not shown to be the library's", others)
    yield from _listing("never ran in any cell", record.get("never_ran", []))
    yield from _listing("warnings of the run", _notices(record), 100)
    yield from _listing("failure rates", summary.failure_rates(record), None)


def _lines(record: Record, style: Style) -> Iterator[str]:
    found = causes(record)
    yield from _tracebacks(found, style)
    yield from _repeats(found, style) if style.verbose else _smaller_causes(found, record)
    yield from _observations(record, style)
    ran_on = [[cell["id"], text] for cell in record["cells"] if (text := common.ran_on(cell))]
    for block in (table(ran_on), table(common.grid(record)), summary.threading(record)):
        yield from ("", *block)
    yield from _what_is_red(found, record, style)
    yield from ("", *summary.advice(record), "")


def print_summary(record: Record, where: str, style: Style, stream: TextIO) -> None:
    lines = list(_lines(record, style))
    if where:
        lines.append(f"reports: {where}")
    headline = summary.headline(record)
    verdict = headline.verdict.upper()
    if _wants_colour(stream):
        verdict = f"\x1b[1;{_COLOURS[headline.verdict]}m{verdict}\x1b[0m"
    text = re.sub("\n{3,}", "\n\n", common.printable("\n".join(lines) + "\n"))
    print(f"{text}{verdict}: {common.printable(headline.words)}", file=stream, flush=True)
