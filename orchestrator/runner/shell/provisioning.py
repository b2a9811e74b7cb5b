"""Get each cell what it needs: first a look at the GPUs, then its environment."""

from __future__ import annotations

import functools
import os
import re
import threading
from collections import deque
from collections.abc import Iterable
from pathlib import Path

from orchestrator import files
from orchestrator.environments.spec.recipe import (
    RUN_PARALLEL,
    RUN_PARALLEL_SERIES,
    Recipe,
    normal_name,
    recipe_for,
)
from orchestrator.environments.spec.variables import misplaced
from orchestrator.environments.spec.workspace import lock_beside
from orchestrator.environments.store.folders import Environment, EnvironmentSpec, Store
from orchestrator.environments.uv.tools import Tools
from orchestrator.errors import CannotRun, UsageError
from orchestrator.machine import gpus as machine_gpus
from orchestrator.machine import host
from orchestrator.machine.gpus import Gpus
from orchestrator.matrix.model import Cell, Group, bind, secrets_of, written_in
from orchestrator.matrix.placeholders import escaped
from orchestrator.protocol.masking import masked
from orchestrator.record.events import CellFields
from orchestrator.runner.core.events import CellUnusable, EnvironmentReady, Event
from orchestrator.runner.job import Job, Options
from orchestrator.runner.shell.context import Context


def gpus_for(jobs: list[Job]) -> Gpus:
    """Detect the GPUs if a job depends on them. NVML is slow to start."""
    for job in jobs:
        facts = {fact for rule in job.cell.xfail for fact in rule.machine or ()}
        if facts - {"os", "arch"} or any(job.cell.group(name).gpus for name in job.groups):
            return machine_gpus.detect(os.environ)
    return Gpus()


def groups_without_gpu(job: Job, gpus: Gpus) -> dict[str, str]:
    """Return the selected groups that cannot have their devices, each with the reason."""
    reasons = {
        group.name: gpus.why_not(group.gpus, job.cell.cuda_major, group.env)
        for group in map(job.cell.group, job.groups)
        if group.gpus
    }
    return {name: reason for name, reason in reasons.items() if reason}


def with_its_python(job: Job, root: Path) -> Job:
    """Give a cell that names no Python the one of its `environment`, if that can be had."""
    cell = job.cell
    if "python" in cell.axes or host.foreign(cell.axes):
        return job
    from orchestrator.environments.spec.existing import environment_of

    try:
        install = cell.install._replace(python=environment_of(cell, root).python)
    except CannotRun:  # it is raised again when the cell is installed
        return job
    return job._replace(cell=bind(cell._replace(install=install), root, os.environ))


def recipe_of(job: Job, options: Options, root: Path) -> Recipe:
    below = None
    if job.cell.install.environment:
        from orchestrator.environments.spec.existing import environment_of

        below = environment_of(job.cell, root)
    recipe = recipe_for(job.cell, root, below)._replace(
        exact=job.exact,
        wheel_folder=options.wheel_folder,
        refresh_all=options.refresh,
        no_build=options.no_build,
    )
    if options.locked and not below:
        from orchestrator.environments.locks.pylock import locked

        return locked(job.cell, recipe, root)
    return recipe


def environment_specs(
    jobs: list[Job], options: Options, store: Store
) -> list[EnvironmentSpec | CannotRun]:
    """Work out each job's environment. Bad keys are raised together, before anything starts."""
    wants: list[EnvironmentSpec | CannotRun] = []
    problems: list[str] = []
    for job in jobs:
        try:
            if machine := host.foreign(job.cell.axes):
                raise CannotRun(f"this cell is for {machine}; run it on such a machine")
            wants.append(store.spec(recipe_of(job, options, store.root)))
            if not (store.root / job.cell.cwd).is_dir():
                problems.append(
                    f"{written_in(job.cell, 'cwd')}: {job.cell.cwd} is not a folder; correct it"
                )
        except UsageError as error:
            problems += error.messages
        except CannotRun as error:
            wants.append(error)
    if problems:
        raise UsageError(*dict.fromkeys(problems))
    return wants


def _sources_to_record(cell: Cell, environment: Environment) -> dict[str, str]:
    """Return the packages' sources as `deps` entries, with placeholders for their secrets."""
    secrets = secrets_of(cell, os.environ)
    written = {
        normal_name(re.split(r"[\s\[@]", entry)[0]): entry
        for entry in cell.settings.get("deps", [])
        if "://" in entry and "{env:" in entry
    }
    return {
        name: written.get(name) or masked(escaped(source), secrets)
        for name, source in environment.sources.items()
    }


def why_no_copies(groups: Iterable[Group], environment: Environment) -> CannotRun | None:
    """Refuse copies on a version of pytest-run-parallel that the cell's packages chose."""
    version = environment.packages.get("pytest-run-parallel", "")
    has_copies = any(group.threads > 1 or group.iterations > 1 for group in groups)
    if not has_copies or not version or f"{version}.".startswith(f"{RUN_PARALLEL_SERIES}."):
        return None
    return CannotRun(
        f"threads and iterations need {RUN_PARALLEL}, and the cell's packages ask for {version}; "
        "lift that bound, or set both to 1"
    )


def unmet_needs(job: Job, options: Options, gpus: Gpus) -> dict[str, str]:
    """Say for each group why it cannot run here. Nothing needs a GPU to be installed."""
    return {} if options.install_only else groups_without_gpu(job, gpus)


class Provisioner:
    """Takes jobs, and posts for each that its environment is ready or that it is unusable.

    Builds run in threads while other cells' tests run.
    """

    def __init__(self, context: Context, store: Store) -> None:
        self._context = context
        self._store = store
        variables = context.system.for_builds(os.environ)
        self._tools = Tools(store.root, context.say, context.options.may_download_python, variables)
        self._waiting: dict[Path, list[Cell]] = {}  # by the environment that they wait for
        self._queue: deque[EnvironmentSpec] = deque()
        self._threads: list[threading.Thread] = []
        self._unmentioned_lock = lock_beside(store.root)
        self.environments: dict[str, Environment] = {}  # by cell
        self.in_use: set[Path] = set()

    def provide(self, job: Job, spec: EnvironmentSpec | CannotRun) -> None:
        """Deliver a job's environment if it is ready, or else queue its build for `start`."""
        context, cell = self._context, job.cell
        if isinstance(spec, CannotRun):
            self._deliver([cell], spec)
            return
        if reasons := unmet_needs(job, context.options, context.gpus):
            reason, has_others = next(iter(reasons.values())), len(reasons) < len(job.groups)
            if (context.options.missing_gpu or cell.missing_gpu) == "fail":
                advice = (
                    "`--missing-gpu skip` runs the groups that need none." if has_others else ""
                )
                self._deliver([cell], CannotRun(f"no usable GPU: {reason}", advice))
                return
            context.journal.add(
                {"e": "set", "groups_without_gpu": list(reasons), "why_no_gpu": reason}, cell.id
            )
            context.notice(f"groups {', '.join(reasons)} did not run: {reason}", cell.id)
            if not has_others:
                context.inbox.post(lambda: CellUnusable(cell.id))
                return
        for message in (*misplaced(cell), *self._unused_lock(cell, spec.recipe)):
            context.notice(message, cell.id)
        if spec.folder in self._waiting:
            self._waiting[spec.folder].append(cell)
        elif environment := self._store.ready(spec):
            self._store.note_use(spec, cell.id)
            self._deliver([cell], environment)
        else:
            self._waiting[spec.folder] = [cell]
            self._queue.append(spec)

    def _unused_lock(self, cell: Cell, recipe: Recipe) -> list[str]:
        """Mention the project's lock for the first cell whose versions nothing else decides."""
        is_decided = cell.install.lock is not None or recipe.lock or recipe.exact or recipe.below
        if is_decided or not self._unmentioned_lock:
            return []
        name = files.relative(self._unmentioned_lock, self._store.root)
        self._unmentioned_lock = None
        return [f'{name} is not used; set lock = "{name}" for its versions, or lock = false']

    def start(self) -> None:
        at_once = max(2, self._context.capacity // 2)
        for _ in range(min(at_once, len(self._queue))):
            self._threads.append(threading.Thread(target=self._build_queued, daemon=True))
            self._threads[-1].start()

    def _build_queued(self) -> None:
        while True:
            try:
                spec = self._queue.popleft()
            except IndexError:
                return
            cells = self._waiting[spec.folder]
            try:
                environment = self._store.provide(spec, cells[0].id, self._tools)
                for cell in cells:
                    self._store.note_use(spec, cell.id)
                self._deliver(cells, environment)
            except OSError as error:
                self._deliver(cells, CannotRun(f"could not build the environment: {error}"))
            except Exception as error:
                self._deliver(cells, error)

    def _deliver(self, cells: list[Cell], outcome: Environment | Exception) -> None:
        if isinstance(outcome, Environment):
            self.in_use.add(outcome.folder)
        for cell in cells:
            self._context.inbox.post(functools.partial(self._report, cell, outcome))

    def _report(self, cell: Cell, outcome: Environment | Exception) -> Event:
        """Record how a cell's environment turned out. This runs on the supervisor's thread."""
        if isinstance(outcome, Environment):
            outcome = why_no_copies(cell.groups, outcome) or outcome
        if isinstance(outcome, (CannotRun, UsageError)):
            message, details = outcome.messages[0], "\n".join(outcome.messages[1:])
            self._context.journal.add(
                {"e": "problem", "kind": "error", "message": message, "details": details}, cell.id
            )
            return CellUnusable(cell.id)
        if isinstance(outcome, Exception):
            raise outcome
        self.environments[cell.id] = outcome
        fields = CellFields(e="set", packages=outcome.packages)
        if below := outcome.below:
            fields["packages"] = {**below.versions, **outcome.packages}
            fields["layer"] = list(outcome.packages)
            if below.conda_packages:
                fields["conda_packages"] = below.conda_packages
        if outcome.sources:
            fields["sources"] = _sources_to_record(cell, outcome)
        if outcome.builds:
            fields["builds"] = outcome.builds
        self._context.journal.add(fields, cell.id)
        for message in outcome.notices:
            self._context.notice(message, cell.id)
        return EnvironmentReady(cell.id, "pytest-xdist" in fields["packages"])

    def cancel(self) -> bool:
        """Start no more builds. Returns whether one is still running."""
        self._queue.clear()
        return any(thread.is_alive() for thread in self._threads)
