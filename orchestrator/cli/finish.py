"""Run jobs with progress on the terminal, and publish a record."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from orchestrator.cli.shared import shown
from orchestrator.errors import UsageError
from orchestrator.record.types import Record
from orchestrator.reports.progress import ProgressDisplay
from orchestrator.runner.job import Job, Options
from orchestrator.runner.run import Finished, interrupts_go_to, run


def install_options(args: argparse.Namespace) -> Options:
    if args.wheels and not args.wheels.is_dir():
        raise UsageError(f"--wheels {args.wheels}: no such folder; fill one with `download`")
    return Options(
        locked=getattr(args, "locked", False),
        wheel_folder=args.wheels and args.wheels.resolve(),
        may_download_python=args.download_python != "never",
    )


def _import_reports() -> None:
    for name in ("reports.html", "reports.junit", "reports.terminal", "record.store"):
        importlib.import_module(f"orchestrator.{name}")


def run_with_progress(root: Path, jobs: list[Job], options: Options, out: Path | None) -> Finished:
    with contextlib.closing(ProgressDisplay(sys.stderr)) as display:
        return run(root, jobs, options, out, display, meanwhile=_import_reports)


def publish(
    record: Record,
    folder: Path,
    root: Path,
    pytest_options: Mapping[str, Any],
    under_nox: bool = False,
    verbose: bool = False,
) -> None:
    """Write the reports, and print the summary even if they cannot be written.

    `verbose` is our own -v. pytest's will not do, since many suites have -v or -q in `addopts`.
    """
    from orchestrator.record.store import write_record
    from orchestrator.reports.html import write_html
    from orchestrator.reports.junit import write_junit
    from orchestrator.reports.terminal import Style, print_summary

    where = ""
    try:
        with interrupts_go_to(lambda *_: None):  # an impatient second Ctrl-C must not cost these
            write_record(record, folder)
            write_junit(record, folder / "junit.xml")
            write_html(record, folder / "report.html")
        where = shown(folder)
        if also := pytest_options.get("xmlpath"):
            Path(also).parent.mkdir(parents=True, exist_ok=True)
            write_junit(record, Path(also))
    finally:
        style = Style(
            under_nox,
            pytest_options.get("durations"),
            pytest_options.get("durations_min"),
            verbose,
        )
        print_summary(record, where, style, sys.stderr)
    if os.environ.keys() & {"GITHUB_ACTIONS", "GITHUB_STEP_SUMMARY"}:
        from orchestrator.reports import github

        github.publish(record, root, sys.stdout)
