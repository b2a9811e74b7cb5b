"""List the tests that both passed and failed on one commit, with their failure rates."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from orchestrator.record.flakiness import flakes
from orchestrator.record.store import open_records
from orchestrator.reports.common import printable
from orchestrator.reports.comparisons import flaky_lines

EXAMPLE = "orchestrator flaky artifacts"


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "records", nargs="+", type=Path, metavar="RECORD", help="folders, reports or zips to search"
    )
    add("--json", action="store_true", help="print JSON")


def execute(args: argparse.Namespace) -> int:
    with open_records(args.records) as stored:
        records = [job.record for job in stored]
    found = flakes(records)
    if args.json:
        print(json.dumps([{**flake._asdict(), "rate": flake.rate} for flake in found], indent=2))
    else:
        print(printable("\n".join(flaky_lines(found, records))))
    return 0
