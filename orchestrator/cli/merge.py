"""Join the records of jobs and shards, or build the reports of a run that was killed."""

from __future__ import annotations

import argparse
import shutil
from pathlib import Path

from orchestrator.cli import shared
from orchestrator.cli.run import publish
from orchestrator.errors import UsageError
from orchestrator.matrix.project import load_project
from orchestrator.matrix.selection import select
from orchestrator.record.journal import JOURNAL
from orchestrator.record.merge import Expected, common_commit, merge
from orchestrator.record.store import Stored, log_of, open_records
from orchestrator.record.types import results_of
from orchestrator.record.verdicts import exit_code
from orchestrator.runner.history import is_timings_file, write_timings
from orchestrator.runner.out_folder import REPORT_FILES
from orchestrator.runner.run import source_of

EXAMPLE = "orchestrator merge artifacts --out merged --expect gpu-ft"


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("records", nargs="+", type=Path, metavar="DIR", help="folders, reports or zips to search")
    add("--out", type=Path, required=True, metavar="DIR", help="the folder for the reports")
    shared.add_session_argument(
        parser, "--expect", nargs="+", action="extend", metavar="SELECTION", help="red if missing"
    )
    shared.add_where(parser)
    shared.add_verbose(parser)
    add("--timings", type=Path, metavar="FILE", help="write or update it, for `run --timings`")
    add("--allow-failures", action="store_true", help="exit 0 despite `ci.allow-failure` cells")


def _bring_logs(stored: Stored, out: Path) -> None:
    """Copy a job's logs to `out`. Each run numbers its workers from 1, so they get a prefix."""
    if stored.folder.resolve() == out.resolve():
        return
    for cell in stored.record["cells"]:
        prefix = f"{round(cell.get('started', 0) * 1e6):x}-"
        for owner in (*results_of(cell), *cell.get("problems", [])):
            if "worker" in owner:
                owner["worker"] = prefix + owner["worker"]
        for worker in cell.get("workers", []):
            worker["id"] = prefix + worker["id"]
            if log := log_of(stored, worker.pop("log", "")):
                worker["log"] = f"logs/{prefix}{log.name}"
                (out / "logs").mkdir(parents=True, exist_ok=True)
                shutil.copyfile(log, out / worker["log"])


def execute(args: argparse.Namespace) -> int:
    if (args.where or args.allow_failures) and not args.expect:
        raise UsageError("--where and --allow-failures apply to --expect; add it")
    if args.out.exists() and not args.out.is_dir():
        raise UsageError(f"--out {args.out}: is a file; name a folder")
    if timings := args.timings:
        is_a_report = (
            timings.name in REPORT_FILES and timings.parent.resolve() == args.out.resolve()
        )
        if is_a_report or (timings.exists() and not is_timings_file(timings)):
            raise UsageError(f"--timings {timings}: holds something else; name a new file")
    selection = select(load_project(Path.cwd()), args.expect, args.where) if args.expect else []
    expected = {
        selected.cell.id: Expected(selected.cell.axes, selected.groups) for selected in selection
    }
    # When every job died before its upload there is nothing to read, and that must be red too.
    with open_records(args.records, skip=args.out, may_be_empty=bool(expected)) as stored:
        is_input = any(job.folder.resolve() == args.out.resolve() for job in stored)
        if (args.out / JOURNAL).exists() and (len(stored) > 1 or not is_input):
            raise UsageError(f"--out {args.out}: holds a run's own record; name another folder")
        # Mixed commits are refused before anything is written.
        common_commit([job.record for job in stored])
        for job in stored:
            _bring_logs(job, args.out)
    record = merge([job.record for job in stored], expected)
    there, here = record.get("source"), source_of(shared.root_here()) if expected else None
    if there and here and there["commit"] != here["commit"]:
        notice = f"the records are of commit {there['commit'][:12]}, not of this checkout's"
        record["notices"] = [*record.get("notices", []), notice]
    args.out.mkdir(parents=True, exist_ok=True)
    publish(record, args.out, shared.root_here(), {}, verbose=args.verbose > 0)
    if args.timings:
        write_timings(args.timings, record)
    allowed = [selected.cell.id for selected in selection if selected.cell.ci.allow_failure]
    return exit_code(record, allowed if args.allow_failures else ())
