"""Run a recorded cell again with its settings, packages, seeds and order.

A record can install and run any code: trust it as you would a noxfile.
"""

from __future__ import annotations

import argparse
import os
import re
from collections.abc import Iterator
from pathlib import Path

from orchestrator.cli import shared
from orchestrator.cli.run import install_options, publish, run_with_progress
from orchestrator.environments.spec.existing import environment_of
from orchestrator.environments.uv import interpreters
from orchestrator.environments.uv.tools import Tools
from orchestrator.errors import CannotRun, UsageError, suggest
from orchestrator.files import shell_words
from orchestrator.machine import gpus as machine_gpus
from orchestrator.matrix.project import find_root
from orchestrator.protocol.ids import TestId, module_of
from orchestrator.record.diff import package_changes
from orchestrator.record.store import read_one
from orchestrator.record.types import FAILING, Cell, Record, Test, with_commands
from orchestrator.record.verdicts import NEVER_RAN, exit_code
from orchestrator.reports.common import printable
from orchestrator.runner import replay
from orchestrator.runner.job import Job
from orchestrator.runner.run import source_of

EXAMPLE = "orchestrator repro artifact.zip gpu-ft-py3.14t-cu13 --test tests/test_a.py::test_b"
_NO_DIFFERENCE = "  differs: nothing"


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("report", type=Path, metavar="REPORT", help="a report.json, its folder, or a zip of that")
    add("cell", nargs="?", metavar="CELL", help="default: the cells that failed")
    add("--test", metavar="ID", help="replay only its worker, up to this test")
    add("--alone", action="store_true", help="with --test: leave out what ran before it")
    add("--after", action="append", default=[], metavar="ID", help="with --test: only these before")
    add("--threads", type=shared.positive, metavar="N", help="with --test: this many copies")
    add("--iterations", type=shared.positive, metavar="N", help="with --test: runs of each copy")
    add("--repeat", type=shared.positive, metavar="N", help="do it all N times")
    add("-j", "--jobs", type=shared.positive, metavar="N", help="workers at once")
    add("--out", type=Path, metavar="DIR", help="the folder for the reports")
    shared.add_offline_options(parser)


def _entry(cell: Cell, test_id: str) -> Test | None:
    return next((test for test in cell["tests"] if test["id"] == test_id), None)


def _cells(record: Record, name: str | None, test_id: str | None) -> list[Cell]:
    cells = [cell for cell in record["cells"] if name in (None, cell["id"])]
    ids = [cell["id"] for cell in record["cells"]]
    if name and not cells:
        raise UsageError(f"the record has no cell {name!r}; {suggest(name, ids)}")
    if test_id:
        entries = [(cell, test) for cell in cells if (test := _entry(cell, test_id))]
        if not entries:
            known = {test["id"] for cell in cells for test in cell["tests"][:5000]}
            raise UsageError(f"--test: the record has no {test_id!r}; {suggest(test_id, known)}")
        failed = [cell for cell, test in entries if test["outcome"] in FAILING]
        return failed or [cell for cell, _ in entries]
    if not name:
        cells = [
            cell for cell in cells if cell["verdict"] in ("failed", "error") and "settings" in cell
        ]
    if not cells:
        raise UsageError(f"no cell of the record ran and failed; name one of {', '.join(ids[:20])}")
    return cells


def _job(recorded: Cell, root: Path, args: argparse.Namespace) -> Job:
    job = replay.job_of(recorded, root)
    test = _entry(recorded, args.test) if args.test else None
    if test is None:
        return replay.whole(job, recorded)
    changes = {name: vars(args)[name] for name in ("threads", "iterations") if vars(args)[name]}
    job = replay.with_group(job, test["group"], retries=0, **changes)
    earlier = args.after if args.alone or args.after else replay.before(recorded, test)
    return replay.scripted(job, test, earlier)


def _with_nearest_python(job: Job, recorded: Cell, tools: Tools) -> tuple[Job, str]:
    """The recorded patch release if it is installed, or else any of the cell's version."""
    if job.cell.install.environment:
        return job, environment_of(job.cell, tools.root).version
    request, python = job.cell.axes["python"], job.cell.python
    if named := job.cell.install.interpreter:
        return job, interpreters.obtain(request, tools, named).version
    patch = str(recorded["facts"].get("python", "")) + python.suffix
    is_a_release = re.fullmatch(rf"{re.escape(python.number)}(\.\d+)?t?", patch)
    if is_a_release and (found := interpreters.find(patch, tools)):
        install = job.cell.install._replace(python=patch)
        return job._replace(cell=job.cell._replace(install=install)), found.version
    found = interpreters.find(request, tools)
    return job, found.version if found else f"the newest {request}, to be fetched"


def _differences(record: Record, recorded: Cell, python: str, root: Path) -> Iterator[str]:
    def commit(source: object) -> str:
        if not isinstance(source, dict):
            return "none"
        short = str(source["commit"][:12])
        return f"{short} with uncommitted changes" if source["dirty"] else short

    facts, there = recorded["facts"], record.get("source")
    pairs = {
        "commit": (commit(there), commit(source_of(root))),
        "Python": (facts.get("python"), python),
    }
    if "gpu" in facts:
        gpus = machine_gpus.detect(os.environ)
        names = [gpu.name or "" for gpu in gpus.devices] or ["none"]
        pairs["GPU"] = facts["gpu"], facts["gpu"] if facts["gpu"] in names else names[0]
        pairs["driver"] = facts.get("driver"), gpus.driver or "none"
    for what, (then, now) in pairs.items():
        if then and (then != now or "uncommitted" in then):
            yield f"  differs: {what} was {then}; here it is {now}"


def _other_packages(recorded: Cell, here: Cell) -> Iterator[str]:
    """Name the packages that differ: in an `environment`, or as builds of one version."""
    for _, name, then, now in package_changes(recorded, here) if "layer" in recorded else ():
        yield f"  differs: {name} was {then or 'absent'}; here it is {now or 'absent'}"
    for name, digest in recorded.get("builds", {}).items():
        if (now := here.get("builds", {}).get(name, digest)) != digest:
            yield f"  differs: {name} is another build; it was {digest}, and here it is {now}"


def _commands(job: Job) -> Iterator[str]:
    """The commands that the cell will run, as written, so that no secret is shown."""
    settings = job.cell.settings
    building = [f"{name}={value}" for name, value in settings.get("build-env", {}).items()]
    for name, values in settings.get("config-settings", {}).items():
        building += [f"-C{name}={value}" for value in values]
    if building:
        yield f"  builds with: {shell_words(building)}"
    if named := settings.get("environment"):
        yield f"  environment: {named if isinstance(named, str) else shell_words(named)}"
    if interpreter := settings.get("interpreter"):
        yield f"  interpreter: {interpreter}"
    for step in settings.get("setup", []):
        yield f"  sets up with: {shell_words(step['run'])}"
    for name in job.groups:
        if command := settings.get("groups", {}).get(name, {}).get("command"):
            yield f"  group {name} runs: {shell_words(command)}"


def _refuse_without_tests(cells: list[Cell], root: Path, args: argparse.Namespace) -> None:
    """Refuse to run where the tests are missing, as in a downloaded artifact's folder."""
    modules = {module_of(test["id"]) for cell in cells for test in cell["tests"]}
    is_installed = any(
        "--pyargs" in cell.get("settings", {}).get("pytest-args", []) for cell in cells
    )
    if find_root(root) or is_installed or not modules:
        return
    if not any(os.path.exists(root / module) for module in modules):
        words = ["orchestrator", "repro", str(args.report.absolute())]
        words += [args.cell] if args.cell else []
        words += [f"--test={args.test}"] if args.test else []
        raise UsageError(
            f"the record's tests are not here; in your checkout, run {shell_words(words)}"
        )


def _intent(job: Job) -> Iterator[str]:
    """Say what a job will install and run."""
    cell, otherwise = job.cell, "nothing" if job.exact else "what its settings name"
    yield f"  installs: {' '.join(cell.settings.get('deps', [])) or otherwise}"
    if indexes := cell.settings.get("indexes"):
        yield f"  from: {' '.join(indexes)}"
    yield from _commands(job)
    arguments = [*cell.tests, *cell.settings.get("pytest-args", []), *job.pytest_args]
    tests = sum(len(ids) for script in job.scripts for _, ids in script.steps)
    order = f", {tests} tests in their recorded order" if tests else ""
    yield f"  runs: {shell_words(['pytest', *arguments])} in {cell.cwd}{order}"
    for name in job.groups:
        written = {**cell.settings, **cell.settings.get("groups", {}).get(name, {})}
        variables = {**cell.settings.get("env", {}), **written.get("env", {})}
        prefix = [*(f"{k}={v}" for k, v in variables.items()), *written.get("wrapper", [])]
        if prefix:
            yield f"  group {name} under: {shell_words(prefix)}"
    yield f"  hash seed: {job.hash_seed}"


def _failures_not_tried(recorded: Cell, here: Cell, only: str | None) -> list[str]:
    """Return the recorded failures, of tests or of whole modules, of which nothing ran here."""
    ran = (test for test in with_commands(here["tests"]) if test["outcome"] not in NEVER_RAN)
    tried = {holder for test in ran for holder in TestId.parse(test["id"]).holders()}
    failed = (test["id"] for test in recorded["tests"] if test["outcome"] in FAILING)
    return [name for name in failed if only in (None, name) and name not in tried]


def execute(args: argparse.Namespace) -> int:
    if not args.test and (args.alone or args.after or args.threads or args.iterations):
        raise UsageError("--alone, --after, --threads and --iterations need --test ID")
    root, record = shared.root_here(), read_one(args.report, args.out)
    options = install_options(args)
    tools = Tools(root, shared.say, options.may_download_python)
    cells = _cells(record, args.cell, args.test)
    _refuse_without_tests(cells, root, args)
    jobs, rounds, alike_so_far = [], 1, set()
    for recorded in cells:
        job, python = _with_nearest_python(_job(recorded, root, args), recorded, tools)
        differences = list(_differences(record, recorded, python, root))
        if not differences and (recorded.get("builds") or "layer" in recorded):
            alike_so_far.add(recorded["id"])  # only the installed packages can tell
        elif not differences:
            differences = [_NO_DIFFERENCE]
        shared.say(printable("\n".join([recorded["id"], *differences, *_intent(job)])))
        jobs.append(job)
        failed = (test for test in recorded["tests"] if test["outcome"] in FAILING)
        rounds = max([rounds, *(test.get("round", 0) + 1 for test in failed)])
    options = options._replace(
        workers=args.jobs, repeat=args.repeat or rounds, missing_gpu="fail", is_experiment=True
    )
    finished = run_with_progress(root, jobs, options, args.out)
    for recorded, here in zip(cells, finished.record["cells"], strict=False):
        differences = list(_other_packages(recorded, here))
        if differences or (recorded["id"] in alike_so_far and here["packages"]):
            shared.say(printable("\n".join([recorded["id"], *(differences or [_NO_DIFFERENCE])])))
    publish(finished.record, finished.folder, root, {})
    if finished.write_error:
        raise finished.write_error
    code = exit_code(finished.record)
    for recorded, here in zip(cells, finished.record["cells"], strict=False):
        if not code and (names := _failures_not_tried(recorded, here, args.test)):
            raise CannotRun(
                f"{names[0]} failed in the record, but is skipped on this machine, or absent"
            )
    return code
