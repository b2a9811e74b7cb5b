"""Say what changed between two runs. Either may be a JUnit file, such as plain pytest writes.

The exit code is 1 if a test newly fails or a cell has a new problem.
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from orchestrator.errors import UsageError
from orchestrator.record.diff import compare
from orchestrator.record.store import read_one
from orchestrator.record.types import Record
from orchestrator.reports.common import first_few, printable
from orchestrator.reports.comparisons import diff_json, diff_lines
from orchestrator.reports.junit_reader import ids_by_names, read_junit

EXAMPLE = "orchestrator diff yesterday.zip today.zip"


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("old", type=Path, metavar="OLD", help="a report.json, its folder, a zip, or a JUnit .xml")
    add("new", type=Path, metavar="NEW", help="the same, of the later run")
    add("-v", "--verbose", action="store_true", help="list every test, however many")
    add("--json", action="store_true", help="print JSON")


def _read(paths: list[Path]) -> list[Record]:
    """Read both sides, records first, since they give a JUnit file's tests their ids."""
    records = {path: read_one(path) for path in paths if path.suffix.lower() != ".xml"}
    ids = {
        names: test_id
        for record in records.values()
        for names, test_id in ids_by_names(record).items()
    }
    return [records.get(path) or read_junit(path, ids) for path in paths]


def execute(args: argparse.Namespace) -> int:
    old, new = _read([args.old, args.new])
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
