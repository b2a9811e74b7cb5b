"""Find out why a record's tests failed, by experiments. The exit code stays the record's own.

A record can install and run any code: trust it as you would a noxfile.
"""

from __future__ import annotations

import argparse
import json
import time
from collections import Counter
from pathlib import Path

from orchestrator.cli import shared
from orchestrator.cli.finish import install_options
from orchestrator.errors import UsageError
from orchestrator.matrix.project import load_project
from orchestrator.record.causes import failures
from orchestrator.record.store import read_one
from orchestrator.record.types import Record
from orchestrator.record.verdicts import exit_code
from orchestrator.reports.common import printable
from orchestrator.triage import remedies
from orchestrator.triage.checking import Checker
from orchestrator.triage.findings import Finding, paragraphs
from orchestrator.triage.investigation import findings_of, investigate, with_owners
from orchestrator.triage.matrix_text import Edit
from orchestrator.triage.survey import one_of_each, survey
from orchestrator.triage.trials import Bumps, TrialRunner, key_of

EXAMPLE = "orchestrator triage artifact.zip --apply"
_SHARE_FOR_CAUSES = 0.5  # of the budget; with --apply, the rest is for checking the change
_SHARE_FOR_OWNERS = 0.6  # of the time for causes that the bulk runs have left


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("report", type=Path, metavar="REPORT", help="a report.json, its folder, or a zip of that")
    add("--since", type=Path, metavar="GREEN", help="an earlier record; find the package to blame")
    add("--json", action="store_true", help="print a JSON list")
    add("--apply", action="store_true", help="write the proposed change, and check it")
    add("--budget", type=shared.positive, default=900, metavar="SECONDS", help="default: 900")
    add("-j", "--jobs", type=shared.positive, metavar="N", help="workers at once")
    shared.add_offline_options(parser)


def _say(text: str) -> None:
    shared.say(printable(text))


def _find(record: Record, runner: TrialRunner, args: argparse.Namespace) -> list[Finding]:
    in_all_cells = {key_of(same[0]): same for same in one_of_each(failures(record))}
    surveyed = survey([same[0] for same in in_all_cells.values()], runner)
    has_suspects = any(member.is_suspect for member in surveyed)
    kept_back = max(0, runner.seconds_left) * _SHARE_FOR_OWNERS * has_suspects
    runner.deadline -= kept_back
    inquiries = investigate(surveyed, record, runner, args.budget, _say)
    runner.deadline += kept_back
    findings = list(findings_of(inquiries, in_all_cells, record, str(args.report), runner.bumps))
    return list(with_owners(findings, record, runner, runner.seconds_left))


def _change(
    findings: list[Finding], record: Record, runner: TrialRunner, args: argparse.Namespace
) -> tuple[list[Edit], list[Finding], list[str]]:
    """The edits, the failures that checking them found, and what to say about it."""
    try:
        project = load_project(shared.root_here())
        if args.apply:
            return Checker(project, record, runner, str(args.report)).apply(findings)
        edits = list(remedies.edits(findings, project, record))
    except UsageError as error:
        return [], [], [f"no change can be proposed: {error}"]
    return edits, [], ["--apply writes this change, and checks it"] if edits else []


def execute(args: argparse.Namespace) -> int:
    root, record = shared.root_here(), read_one(args.report)
    bumps = Bumps(read_one(args.since), record) if args.since else None
    options = install_options(args)._replace(workers=args.jobs)
    runner = TrialRunner(root, record, options, _say, bumps)
    started = time.monotonic()
    runner.deadline = started + args.budget * (_SHARE_FOR_CAUSES if args.apply else 1)
    findings = _find(record, runner, args)
    if not args.json:
        for block in paragraphs(findings):
            print(printable(block), flush=True)
    runner.deadline = started + args.budget
    edits, more, remarks = _change(findings, record, runner, args) if findings else ([], [], [])
    if args.json:
        latest = {(finding.cell, finding.test): finding for finding in (*findings, *more)}
        print(json.dumps([finding._asdict() for finding in latest.values()]))
    for edit in edits:
        if args.json:
            _say(edit.diff())
        else:
            print(printable(edit.diff()), flush=True)
    for remark in remarks:
        _say(remark)
    causes = Counter(finding.cause for finding in findings)
    summary = ", ".join(f"{count} {cause}" for cause, count in causes.items()) or "no test failed"
    work = f"{runner.trials_run} trials and {runner.bulk_runs} in bulk"
    _say(f"{summary}; {work}, in {time.monotonic() - started:.0f} s")
    return exit_code({**record, "interrupted": False})
