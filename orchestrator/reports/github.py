"""Inside GitHub Actions: a Markdown step summary, and annotations on the failing lines."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from orchestrator.protocol.ids import COMMANDS
from orchestrator.protocol.messages import bounded
from orchestrator.record.causes import Cause, causes
from orchestrator.record.types import Record, module_of
from orchestrator.reports import common, summary
from orchestrator.reports.common import counted, first_few

# GitHub refuses a summary above 1 MiB, and keeps a step's first 10 error annotations.
_CAUSES_IN_FULL = 20
_CAUSES_NAMED = 100
_ANNOTATIONS = 10


def _inline(text: str, limit: int = 500) -> str:
    """Escape text as entities, since Markdown's escapes do not hold in HTML or tables."""
    flat = summary.clipped(common.legible(text).replace("\n", " "), limit)
    return re.sub(r"[^\w ,./=-]|_", lambda found: f"&#{ord(found[0])};", flat)


def _block(text: str) -> str:
    text = bounded(common.legible(text), 4000)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"


def _folded(title: str, *blocks: str) -> str:
    body = "\n\n".join(_block(text) for text in blocks if text)
    return f"\n<details><summary>{title}</summary>\n\n{body}\n\n</details>"


def _causes(found: list[Cause], record: Record) -> Iterator[str]:
    if found:
        yield f"\n#### {counted(len(found), 'cause')}"
    for position, cause in enumerate(found[:_CAUSES_NAMED]):
        name = _inline(f"{summary.outcome_of(cause)}: {cause.title}", 200)
        title = f"<b>{name}</b><br>{_inline(summary.extent(cause, record), 200)}"
        if position < _CAUSES_IN_FULL:
            yield _folded(title, summary.evidence_of(cause), summary.command_of(cause))
        else:
            yield f"\n- {title}"
    if len(found) > _CAUSES_NAMED:
        yield f"\nreport.html has {counted(len(found) - _CAUSES_NAMED, 'more cause')}."


def markdown(record: Record, found: list[Cause]) -> Iterator[str]:
    headline = summary.headline(record)
    yield f"### {headline.verdict.capitalize()}: {_inline(headline.words)}"
    yield from _causes(found, record)
    for sentence in summary.advice(record):
        yield f"\n> {_inline(sentence)}"
    yield ""
    heading, *rows = common.grid(record)
    for row in (heading, ["---"] * len(heading), *rows):
        yield f"| {' | '.join(map(_inline, row))} |"
    if threading := summary.threading(record):
        yield "\n" + _block("\n".join(threading))
    lists = {
        "failure rates": summary.failure_rates(record),
        "set-up commands": summary.setup_commands(record["cells"]),
        "never ran in any cell": record.get("never_ran", []),
    }
    for title, lines in lists.items():
        if lines:
            yield _folded(f"{title} ({len(lines)})", "\n".join(lines))
    said = summary.from_pytest(record).items()
    if texts := [f"in {first_few(cells, 3)}:\n{text}" for text, cells in said]:
        yield _folded("from pytest", "\n\n".join(texts))


def _escaped(text: str, also: str = "") -> str:
    return re.sub(f"[%\r\n{also}]", lambda found: f"%{ord(found[0]):02X}", common.legible(text))


def _annotation(cause: Cause, record: Record, prefix: Path) -> str:
    """The workflow command that marks a cause. `prefix` is the project's path in its repository."""
    fields = {}
    if cause.failures and module_of((test := cause.failures[0].test)["id"]) != COMMANDS:
        fields["file"] = (prefix / module_of(test["id"])).as_posix()
        fields["line"] = str(test.get("line", 1))
        if race := test.get("race"):
            fields.update(file=(prefix / race["file"]).as_posix(), line=str(race["line"]))
    fields["title"] = summary.extent(cause, record).removeprefix("in ")
    written = ",".join(f"{name}={_escaped(value, ':,')}" for name, value in fields.items())
    message = "\n".join(filter(None, (cause.title, summary.command_of(cause))))
    return f"::error {written}::{_escaped(message)}"


def publish(record: Record, root: Path, stream: TextIO) -> None:
    found = causes(record)
    if path := os.environ.get("GITHUB_STEP_SUMMARY"):
        with open(path, "a", encoding="utf-8") as file:
            file.write("\n".join(markdown(record, found)) + "\n")
    if os.environ.get("GITHUB_ACTIONS") == "true":
        workspace = Path(os.environ.get("GITHUB_WORKSPACE") or root).resolve()
        prefix = root.relative_to(workspace) if root.is_relative_to(workspace) else Path()
        for cause in found[:_ANNOTATIONS]:
            print(_annotation(cause, record, prefix), file=stream)
        if (rest := len(found) - _ANNOTATIONS) > 0:
            print(f"::notice::The summary has {counted(rest, 'more cause')}.", file=stream)
