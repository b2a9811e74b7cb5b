"""Run cells and write report.json, junit.xml and report.html. What follows -- goes to pytest."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import get_args

from orchestrator import files
from orchestrator.cli import shared
from orchestrator.errors import CannotRun, UsageError
from orchestrator.machine import host
from orchestrator.matrix.model import bind
from orchestrator.matrix.project import find_root, project_or_current
from orchestrator.matrix.selection import Selected, select
from orchestrator.protocol.choices import Fixtures
from orchestrator.protocol.ids import TestId, module_of
from orchestrator.protocol.messages import PytestOptions
from orchestrator.record.types import FAILING, Record, own_problems
from orchestrator.record.verdicts import exit_code
from orchestrator.reports.progress import ProgressDisplay
from orchestrator.runner.history import read_history, read_timings
from orchestrator.runner.job import Job, Options
from orchestrator.runner.run import Finished, interrupts_go_to, run

EXAMPLE = "orchestrator run gpu-ft --where cuda=13 -- -k memory"
_NEED_A_TERMINAL = ("--pdb", "--trace", "--sw", "--stepwise", "--forever", "--looponfail")
_RUN_NO_TEST = ("-h", "--help", "--version", "--fixtures", "--markers", "--setup-plan")


def _shard(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"([0-9]{1,6})/([0-9]{1,4})", text)
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise argparse.ArgumentTypeError(f"expected I/N with I from 1 to N, got {text!r}")
    return int(found[1]), int(found[2])


def configure(parser: argparse.ArgumentParser) -> None:
    shared.add_selection(parser)
    add_options(parser)
    shared.add_verbose(parser)


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(verbose=0)  # nox has its own -v
    add = parser.add_argument
    add("--group", action="append", default=[], metavar="NAME", help="only this group")
    add("--test", action="append", default=[], metavar="ID", help="only this test, by its exact id")
    add("--failed", action="store_true", help="only what failed last time; all, if nothing did")
    add("--repeat", type=shared.positive, default=1, metavar="N", help="run each test N times")
    add(
        "-j", "--jobs", type=shared.positive, metavar="N", help="workers at once (default: by CPUs)"
    )
    add("--out", type=Path, metavar="DIR", help="the folder for the reports")
    add("--missing-gpu", choices=("fail", "skip"), help="in place of the matrix's setting")
    add("--shard", type=_shard, metavar="I/N", help="run one part of N, from 1")
    add("--timings", type=Path, metavar="FILE", help="a record, or from `merge --timings`")
    add("--threads", type=shared.positive, metavar="N", help="copies, whatever the matrix says")
    add("--iterations", type=shared.positive, metavar="N", help="runs of each copy, likewise")
    add("--fixtures", choices=get_args(Fixtures), help="whether copies share them, likewise")
    add("--refresh", action="store_true", help="resolve and build anew")
    add("--no-build", action="store_true", help="use the last build though it is stale")
    add("--install-only", action="store_true", help="build the environments and stop")
    shared.add_install_options(parser)


def execute(args: argparse.Namespace) -> int:
    args.rest = [*args.rest, *["-v"] * args.verbose]
    return run_selection(*selection_for(args), args)[0]


def selection_for(args: argparse.Namespace) -> tuple[Path, list[Selected]]:
    """The project's root, and what the command line selects there."""
    project = project_or_current(Path.cwd())
    if not find_root(project.root):
        for name in args.selection:
            if not name.startswith(("current", "*")):
                raise UsageError(
                    f"{name}: no matrices/NAME.toml in {project.root} or above it; "
                    "pytest's arguments go after --, and `orchestrator init` writes a first matrix"
                )
    if not args.selection and not args.where and len(project.matrices) > 1:
        names = ", ".join(matrix.name for matrix in project.matrices)
        raise UsageError(f"name what to run: {names}, or '*' for all")
    return project.root, select(project, args.selection, args.where, args.group)


def run_selection(
    root: Path, selection: list[Selected], args: argparse.Namespace, under_nox: bool = False
) -> tuple[int, str]:
    """Run the selection, write its reports, and return the exit code and the verdict."""
    jobs = jobs_for(root, selection, args)
    given = {name: vars(args)[name] for name in ("threads", "iterations", "fixtures")}
    if changes := {name: value for name, value in given.items() if value}:
        jobs = [_with_changes(job, changes) for job in jobs]
    jobs = _only_failed(root, jobs) if args.failed else jobs
    options = _options(args)
    finished = run_with_progress(root, jobs, options, args.out)
    lists = {bool(taken.get("collectonly")) for taken in finished.pytest_options.values()}
    if options.install_only or lists == {True}:
        return _report_without_tests(finished, args.out is None, options.install_only), ""
    is_verbose = args.verbose > 0
    publish(finished.record, finished.folder, root, finished.pytest_options, under_nox, is_verbose)
    if args.threads and not finished.record.get("interrupted"):
        from orchestrator.triage.review import review
        from orchestrator.triage.trials import TrialRunner

        runner = TrialRunner(root, finished.record, options._replace(shard=None), shared.say)
        for job in jobs:
            runner.use(job)
        for line in review((selected.cell for selected in selection), runner):
            shared.say(line)
    if finished.write_error:
        raise finished.write_error
    return exit_code(finished.record), finished.record["verdict"]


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
    pytest_options: Mapping[str, PytestOptions],
    under_nox: bool = False,
    verbose: bool = False,
) -> None:
    """Write the reports, and print the summary even if they cannot be written.

    `pytest_options` are by cell. `verbose` is our own -v: many suites have pytest's in `addopts`.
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
        where = shared.shown(folder)
        paths = {cell: path for cell, t in pytest_options.items() if (path := t.get("xmlpath"))}
        for path in set(paths.values()):
            cells = [cell for cell in record["cells"] if paths.get(cell["id"], path) == path]
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            write_junit({**record, "cells": cells}, Path(path))
    finally:
        first = next(iter(pytest_options.values()), PytestOptions())
        style = Style(under_nox, first.get("durations"), first.get("durations_min"), verbose)
        print_summary(record, where, style, sys.stderr)
    if os.environ.keys() & {"GITHUB_ACTIONS", "GITHUB_STEP_SUMMARY"}:
        from orchestrator.reports import github

        github.publish(record, root, sys.stdout)


def _for_this_machine(selection: list[Selected]) -> list[Selected]:
    kept, others = [], []
    for selected in selection:
        if selected.named_exactly or not host.foreign(selected.cell.axes):
            kept.append(selected)
        else:
            others.append(selected.cell.id)
    if not kept:
        raise CannotRun(f"every selected cell is for another machine: {', '.join(others[:10])}")
    if others:
        shared.say(f"left out {len(others)} for another machine: {', '.join(others[:10])}")
    return kept


def _options(args: argparse.Namespace) -> Options:
    if args.refresh and args.no_build:
        raise UsageError("--refresh builds anew and --no-build builds nothing; give one of them")
    timings = read_timings(args.timings) if args.timings else None
    return install_options(args)._replace(
        workers=args.jobs,
        missing_gpu=args.missing_gpu,
        shard=None if args.shard == (1, 1) else args.shard,  # as CI jobs have with no shards
        timings=timings,
        repeat=args.repeat,
        install_only=args.install_only,
        refresh=args.refresh,
        no_build=args.no_build,
        has_siblings=getattr(args, "has_siblings", False),
    )


def _from_root(argument: str, root: Path) -> str:
    """Rewrite a path that was typed in a subfolder so that it starts at the root."""
    option, equals, value = argument.partition("=")
    if option.startswith("--") and equals:
        return f"{option}={_from_root(value, root)}"
    path, name = TestId.parse(argument)
    is_path = os.sep in path or path == "." or path.endswith(".py")
    if is_path and os.path.exists(path) and Path.cwd() != root:
        return str(TestId(files.relative(path, root), name))
    return argument


def jobs_for(root: Path, selection: list[Selected], args: argparse.Namespace) -> list[Job]:
    _take_xdists_workers(args)
    selection = _for_this_machine(selection)
    for argument in args.rest:
        if argument in (*_NEED_A_TERMINAL, *_RUN_NO_TEST):
            raise UsageError(
                f"{argument} needs pytest on your terminal; use "
                f"`orchestrator exec {selection[0].cell.id} -- pytest {argument}`"
            )
    pytest_args = tuple(_from_root(argument, root) for argument in args.rest)
    only = frozenset(args.test) or None
    return [
        Job(bind(cell, root, os.environ), groups, pytest_args, only, tuple(args.test))
        for cell, groups, _ in selection
    ]


def _with_changes(job: Job, changes: dict[str, object]) -> Job:
    from orchestrator.runner.replay import with_group

    for name in job.groups:
        job = with_group(job, name, **changes)
    return job._replace(run_options=tuple(f"--{name}={value}" for name, value in changes.items()))


def _take_xdists_workers(args: argparse.Namespace) -> None:
    """Read pytest's `-n 8` as `-j 8`. It goes no further, since xdist may not be installed."""
    words, args.rest = iter(args.rest), []
    for word in words:
        if found := re.fullmatch(r"(?:-n|--numprocesses)(?:=?([0-9]{1,6}|auto|logical))?", word):
            count = found[1] or next(words, "")
            if not re.fullmatch("[0-9]{1,6}|auto|logical", count):
                raise UsageError(f"{word} takes a number of workers, or auto; got {count!r}")
            args.jobs = args.jobs or (max(1, int(count)) if count.isdigit() else None)
        else:
            args.rest.append(word)


def _only_failed(root: Path, jobs: list[Job]) -> list[Job]:
    narrowed = []
    for job in jobs:
        failed = read_history(root, job.cell.id).failed
        ids = {
            test for test, group in failed.items() if group in job.groups or test == module_of(test)
        }
        if ids := ids & (job.only or ids):
            narrowed.append(job._replace(only=frozenset(ids)))
    if not narrowed:
        shared.say("nothing failed last time, so everything runs")
    return narrowed or jobs


def _report_without_tests(finished: Finished, is_own_folder: bool, is_install: bool) -> int:
    """Print the result of --install-only or --collect-only, and return the exit code."""
    record, code = finished.record, 0
    for cell in record["cells"]:
        tests = [test for test in cell["tests"] if test["outcome"] == "not-run"]
        for test in tests:
            print(f"{test['id']}\t{cell['id']}\t{test['group']}")
        for test in cell["tests"]:
            if test["outcome"] in FAILING:
                shared.say(f"error: {cell['id']}: {test['id']}\n{test.get('details', '')}")
                code = 1
        problems = own_problems(cell)
        for problem in problems:
            shared.say(f"error: {cell['id']}: {problem['message']}\n{problem.get('details', '')}")
            code = code or {"failed": 1, "usage": 2}.get(problem["kind"], 3)
        if not problems:
            shared.say(f"{cell['id']}: " + ("ready" if is_install else f"{len(tests)} collected"))
            code = code or int(not is_install and not tests and cell["verdict"] == "failed")
    if is_own_folder:
        files.remove_tree(finished.folder)
    return exit_code(record) if record.get("interrupted") else code
