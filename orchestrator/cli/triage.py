"""Find out why a record's tests failed, by experiments. The exit code stays the record's own.

A record can install and run any code: trust it as you would a noxfile.
"""

from __future__ import annotations

import argparse
import json
import sys
import time
from collections import Counter
from pathlib import Path

from orchestrator.cli import shared
from orchestrator.cli.run import install_options
from orchestrator.errors import UsageError
from orchestrator.matrix.project import load_project
from orchestrator.record.store import read_one
from orchestrator.record.verdicts import exit_code
from orchestrator.reports.common import printable
from orchestrator.triage import remedies
from orchestrator.triage.checking import Checker
from orchestrator.triage.findings import Finding, paragraphs
from orchestrator.triage.investigation import investigate
from orchestrator.triage.matrix_text import Edit
from orchestrator.triage.trials import Bumps, TrialRunner

EXAMPLE = "orchestrator triage artifact.zip --apply"
_SHARE_FOR_CAUSES = 0.5  # of the budget; with --apply, the rest is for checking the change


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("report", type=Path, metavar="REPORT", help="a report.json, its folder, or a zip of that")
    add("--since", type=Path, metavar="GREEN", help="an earlier record; find the package to blame")
    add("--json", action="store_true", help="print a JSON list")
    add("--apply", action="store_true", help="write the proposed change, and check it")
    add("--budget", type=shared.positive, default=900, metavar="SECONDS", help="default: 900")
    add("-j", "--jobs", type=shared.positive, metavar="N", help="workers at once")
    shared.add_offline_options(parser)


def _change(
    findings: list[Finding], runner: TrialRunner, args: argparse.Namespace
) -> tuple[list[Edit], list[Finding], list[str]]:
    """Return the edits to the matrix, the races that checking them found, and remarks to print."""
    try:
        project = load_project(runner.root)
        if args.apply:
            return Checker(findings, project, runner, str(args.report)).apply()
        edits = list(remedies.edits(findings, project, runner.record))
    except UsageError as error:
        return [], [], [f"no change can be proposed: {error}"]
    return edits, [], ["--apply writes this change, and checks it"] if edits else []


def execute(args: argparse.Namespace) -> int:
    root, record = shared.root_here(), read_one(args.report)
    bumps = Bumps(read_one(args.since), record) if args.since else None
    options = install_options(args)._replace(workers=args.jobs)
    runner = TrialRunner(root, record, options, shared.say, bumps)
    started = time.monotonic()
    runner.deadline = started + args.budget * (_SHARE_FOR_CAUSES if args.apply else 1)
    findings = investigate(runner, str(args.report), args.budget)
    if not args.json:
        for block in paragraphs(findings):
            print(printable(block), flush=True)
    runner.deadline = started + args.budget
    edits, more, remarks = _change(findings, runner, args) if findings else ([], [], [])
    if args.json:
        latest = {(finding.cell, finding.test): finding for finding in (*findings, *more)}
        print(json.dumps([finding._asdict() for finding in latest.values()]))
    for edit in edits:
        print(printable(edit.diff()), file=sys.stderr if args.json else sys.stdout, flush=True)
    for remark in remarks:
        shared.say(remark)
    causes = Counter(finding.cause for finding in findings)
    summary = ", ".join(f"{count} {cause}" for cause, count in causes.items()) or "no test failed"
    work = f"{runner.trials_run} trials and {runner.bulk_runs} in bulk"
    shared.say(f"{summary}; {work}, in {time.monotonic() - started:.0f} s")
    return exit_code({**record, "interrupted": False})
