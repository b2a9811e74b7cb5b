"""Give results of earlier releases the fields that those releases only put into words.

This is the one place that knows their wording. A merge can hold results of several releases, so
each result is judged by the fields that it lacks.
"""

from __future__ import annotations

import re

from orchestrator.record.types import Record, Result, results_of

_NOTE_ON_COPIES = re.compile(r" \((?:\d+ of \d+ copies failed|[^()]* failed in copy \d+ of \d+)\)$")
_BLAMED_FIXTURE = re.compile(r"fixture '([^']+)' (?:failed in copy|cannot exist twice)")
_SHARING = re.compile(r"copies failed\. They share (?:.* each copy has its own (.*)\.)?")
_NO_GPU = re.compile(r"groups .+? did not run: (.+)", re.DOTALL)


def migrate(record: Record) -> None:
    for cell in record["cells"]:
        for notice in cell.get("notices", []):
            if found := _NO_GPU.match(notice):
                cell.setdefault("why_no_gpu", found[1])
        for result in results_of(cell):
            _migrate_result(result)


def _migrate_result(result: Result) -> None:
    message = result.get("message", "")
    if found := _NOTE_ON_COPIES.search(message):
        result.setdefault("error", message[: found.start()])
    if found := _BLAMED_FIXTURE.search(message):
        result.setdefault("blamed_fixture", found[1])
    if found := _SHARING.search(result.get("details", "")):
        result.setdefault("separable_fixtures", found[1].split(", ") if found[1] else [])
    if result.get("single_thread_reason") == "ended before its body ran":
        result["ended_early"] = True
