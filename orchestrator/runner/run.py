"""A run, from jobs to a record."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from orchestrator import __version__, files
from orchestrator.environments.spec.sources import digest
from orchestrator.environments.spec.urls import without_credentials
from orchestrator.environments.store.folders import EnvironmentSpec, Store
from orchestrator.errors import CannotRun
from orchestrator.machine.gpus import Gpus
from orchestrator.machine.host import available_cpus
from orchestrator.matrix import placeholders
from orchestrator.matrix.model import secrets_of
from orchestrator.protocol.masking import masked
from orchestrator.protocol.messages import PytestOptions
from orchestrator.record.events import CellFields
from orchestrator.record.journal import WORKERS, Journal
from orchestrator.record.types import Record, Source
from orchestrator.runner.core.planning.plan import CellPlan, Survey
from orchestrator.runner.core.scheduling.advice import FEWER_QUEUES
from orchestrator.runner.core.state import RunState
from orchestrator.runner.history import read_history, update_history
from orchestrator.runner.job import Job, Listener, Options
from orchestrator.runner.out_folder import claim_folder
from orchestrator.runner.preflight import check_wrappers, paths_on_disk, survey
from orchestrator.runner.secrets import WITH_INDEX_URLS, secrets_in
from orchestrator.runner.shell.context import Context, Inbox
from orchestrator.runner.shell.logs import Logs
from orchestrator.runner.shell.provisioning import (
    Provisioner,
    environment_specs,
    gpus_for,
    unmet_needs,
    with_its_python,
)
from orchestrator.runner.shell.supervisor import Supervisor
from orchestrator.runner.system import this_system

# The caller's variables that change how tests behave and never hold a secret.
RECORDED_VARIABLES = (
    *("CI", "LANG", "LC_ALL", "TZ", "OMP_NUM_THREADS", "PYTHONWARNINGS", "PYTHONDEVMODE"),
    *("PYTHONOPTIMIZE", "PYTHONUTF8", "CUDA_LAUNCH_BLOCKING", "CUDA_MODULE_LOADING"),
    FEWER_QUEUES,
)


class Finished(NamedTuple):
    """A run that has ended, with its reports still to write."""

    record: Record
    folder: Path
    pytest_options: Mapping[str, PytestOptions]  # by cell
    write_error: OSError | None


def run(
    root: Path,
    jobs: list[Job],
    options: Options,
    out: Path | None,
    listener: Listener,
    meanwhile: Callable[[], None] = lambda: None,
) -> Finished:
    """Run the jobs. `meanwhile` is called while the first workers start."""
    check_wrappers(jobs)
    store = Store(root)
    jobs = [_seeded(with_its_python(job, root)) for job in jobs]
    specs = environment_specs(jobs, options, store)
    gpus = gpus_for(jobs)
    plans = [_plan(job, spec, root, options, gpus) for job, spec in zip(jobs, specs, strict=True)]
    cpus = available_cpus()
    state = RunState(plans, options, cpus)
    folder = claim_folder(root, out)
    journal = Journal(folder, secrets_in((job.cell for job in jobs), os.environ))
    journal.add({"e": "set", "version": __version__, "started": time.time()})
    context = Context(
        root=root,
        jobs={job.cell.id: job for job in jobs},
        options=options,
        gpus=gpus,
        capacity=options.workers or cpus,
        uid=os.urandom(16).hex(),
        journal=journal,
        logs=Logs(folder / WORKERS, journal.secrets),
        system=this_system(),
        inbox=Inbox(),
        listener=listener,
    )

    def once_started() -> None:
        if source := source_of(root):
            journal.add({"e": "set", "source": source})
        meanwhile()

    provisioner = Provisioner(context, store)
    try:
        with interrupts_go_to(context.inbox.interrupt):
            for job, spec in zip(jobs, specs, strict=True):
                journal.add(_description(job, options, spec), job.cell.id)
                provisioner.provide(job, spec)
            provisioner.start()
            Supervisor(state, context, provisioner).run(once_started)
    finally:
        for used in (folder, *provisioner.in_use):
            files.release(used)
    if context.inbox.interrupts:
        journal.add({"e": "set", "interrupted": True})
    journal.add({"e": "set", "ended": time.time()})
    record = journal.close()
    summary = state.summary(record)
    for cell in record["cells"]:
        if cell["id"] in summary.advice:
            cell["advice"] = summary.advice[cell["id"]]
    for cell_id, change in summary.history_changes.items():
        update_history(root, cell_id, change)
    return Finished(record, folder, summary.pytest_options, journal.write_error)


def _plan(
    job: Job, spec: EnvironmentSpec | CannotRun, root: Path, options: Options, gpus: Gpus
) -> CellPlan:
    cell, turn = job.cell, None
    if cell.setup and isinstance(spec, EnvironmentSpec):
        # Triage runs copies of one cell side by side, and they need the same set-up.
        turn = digest([spec.folder, cell.setup, cell.env]) if options.is_experiment else cell.id
    history = read_history(root, cell.id)
    if (given := (options.timings or {}).get(cell.id)) and given.times:
        history = given._replace(failed=history.failed)
    is_known = (history.times and not job.pytest_args) or job.only is not None
    return CellPlan(
        job=job,
        history=history,
        without_gpu=tuple(unmet_needs(job, options, gpus)),
        paths_on_disk=paths_on_disk(cell, root),
        survey=Survey() if is_known or options.is_experiment else survey(job, root),
        setup_turn=turn,
    )


def _seeded(job: Job) -> Job:
    """Give the job seeds for all its workers, or ids built from sets would differ."""
    hash_seed, shuffle_seed = (int.from_bytes(os.urandom(4), "big") or 1 for _ in range(2))
    inherited = os.environ.get("PYTHONHASHSEED", "")
    return job._replace(
        hash_seed=job.hash_seed or (inherited if inherited.isdigit() else str(hash_seed)),
        shuffle_seed=shuffle_seed if job.shuffle_seed is None else job.shuffle_seed,
    )


def _description(job: Job, options: Options, spec: EnvironmentSpec | CannotRun) -> CellFields:
    cell, environ = job.cell, job.environment or os.environ
    secrets = secrets_of(cell, os.environ)
    settings = {key: value for key, value in cell.settings.items() if key not in ("vars", "ci")}
    if isinstance(spec, EnvironmentSpec) and (more := spec.recipe.indexes_in_files):
        # `repro` installs the recorded versions without reading the requirement files.
        settings["indexes"] = [*settings.get("indexes", []), *map(placeholders.escaped, more)]
    for key in settings.keys() & WITH_INDEX_URLS:
        settings[key] = placeholders.map_strings(settings[key], without_credentials)
    description: CellFields = {
        "e": "set",
        "matrix": cell.matrix,
        "axes": dict(cell.axes),
        "groups": list(job.groups),
        "settings": settings,
        "pytest_args": [masked(argument, secrets) for argument in job.pytest_args],
        "hash_seed": job.hash_seed or "",
        "environment": {name: environ[name] for name in RECORDED_VARIABLES if name in environ},
        "started": time.time(),
    }
    if job.run_options:
        description["run_options"] = list(job.run_options)
    if options.shard:
        index, count = options.shard
        description["shards"] = [{"index": index, "count": count, "split": ""}]
    if job.only is not None or options.install_only:  # so in a merge it stands for no other job
        description["narrowed"] = True
    return description


def source_of(root: Path) -> Source | None:
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "-uno"]
    try:
        done = subprocess.run(command, cwd=root, stdin=subprocess.DEVNULL, capture_output=True)
    except OSError:
        return None
    lines = done.stdout.decode(errors="replace").splitlines()
    commits = [line.split()[-1] for line in lines if line.startswith("# branch.oid ")]
    if done.returncode or commits in ([], ["(initial)"]):
        return None
    return Source(commit=commits[0], dirty=any(not line.startswith("#") for line in lines))


@contextlib.contextmanager
def interrupts_go_to(handler: Callable[..., None]) -> Iterator[None]:
    names = ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")
    numbers = [getattr(signal, name) for name in names if hasattr(signal, name)]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        numbers.remove(signal.SIGHUP)  # under nohup
    is_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handler) for number in numbers if is_main}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)
