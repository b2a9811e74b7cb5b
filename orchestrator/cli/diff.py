"""Say what changed between two runs. Either may be a JUnit file, such as plain pytest writes.

The exit code is 1 if a test newly fails or a cell has a new problem.
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from orchestrator.errors import UsageError, suggest
from orchestrator.record.diff import compare
from orchestrator.record.junit_reader import read_junit
from orchestrator.record.store import read_one
from orchestrator.record.types import Record
from orchestrator.reports.common import first_few, printable
from orchestrator.reports.comparisons import diff_json, diff_lines
from orchestrator.reports.junit import ids_by_names

EXAMPLE = "orchestrator diff yesterday.zip today.zip"


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("old", type=Path, metavar="OLD", help="a report.json, its folder, a zip, or a JUnit .xml")
    add("new", type=Path, metavar="NEW", help="the same, of the later run")
    add("--cell", metavar="CELL", help="compare only this cell")
    add("-v", "--verbose", action="store_true", help="list every test, however many")
    add("--json", action="store_true", help="print JSON")


def _narrowed(record: Record, cell_id: str | None, path: Path) -> Record:
    """The record with only this cell. Another tool's JUnit file is one cell, whichever is meant."""
    ids = [cell["id"] for cell in record["cells"]]
    if cell_id is None or ids == [path.name]:
        return record
    if cell_id not in ids:
        raise UsageError(f"--cell: {path} has no cell {cell_id!r}; {suggest(cell_id, ids)}")
    return {**record, "cells": [record["cells"][ids.index(cell_id)]]}


def _read(paths: list[Path], cell_id: str | None) -> list[Record]:
    """Read both sides, records first, since they give a JUnit file's tests their ids."""
    records = {
        path: _narrowed(read_one(path), cell_id, path)
        for path in paths
        if path.suffix.lower() != ".xml"
    }
    ids = {
        names: test_id
        for record in records.values()
        for names, test_id in ids_by_names(record).items()
    }
    return [records.get(path) or _narrowed(read_junit(path, ids), cell_id, path) for path in paths]


def execute(args: argparse.Namespace) -> int:
    old, new = _read([args.old, args.new], args.cell)
    diff = compare(old, new)
    if not diff.pairs and old["cells"] and new["cells"]:
        raise UsageError(
            f"{args.old} has {first_few(diff.cells_gone, 3)} and {args.new} has "
            f"{first_few(diff.cells_added, 3)}; name two runs with a cell in common, "
            "or one run of a single cell"
        )
    if args.json:
        print(json.dumps(diff_json(diff), indent=2))
    else:
        print(printable("\n".join(diff_lines(diff, args.verbose))))
    return int(diff.is_worse)
