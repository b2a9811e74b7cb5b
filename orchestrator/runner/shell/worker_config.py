"""What a worker is started with: its command line, its variables and its config."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from orchestrator import files
from orchestrator.environments.store.folders import Environment
from orchestrator.errors import CannotRun
from orchestrator.machine import host
from orchestrator.machine.gpus import Gpu, Gpus
from orchestrator.matrix import axes
from orchestrator.matrix.model import Cell, XfailRule
from orchestrator.protocol.ids import TestId
from orchestrator.protocol.messages import BASETEMP_NOTE, Selector, Session, WorkerConfig
from orchestrator.runner.core.actions import StartWorker
from orchestrator.runner.job import Job
from orchestrator.runner.shell.context import Context
from orchestrator.runner.shell.logs import Logs

STOP_FILE = "stop"
_SESSIONS = ".sessions"
_NOT_PATHS = ("-k", "-m", "-p")
_PATH_OPTIONS = ("--ignore", "--deselect", "--rootdir", "--confcutdir")


def located(command: Sequence[str], env: Mapping[str, str]) -> list[str]:
    """Look a bare program up in the cell, since Windows would search the supervisor's PATH."""
    import shutil

    found = None if os.path.dirname(command[0]) else shutil.which(command[0], path=env["PATH"])
    return [found or command[0], *command[1:]]


def in_the_cell(
    command: Sequence[str], env: Mapping[str, str], environment: Environment, *, is_a_test: bool
) -> list[str]:
    """Locate a bare program, and refuse one that would work on another Python environment.

    Any pip installs into its own. A command that `is_a_test` would pass with another's packages.
    """
    found = located(command, env)
    program = Path(found[0])
    if found[0] != command[0] and not environment.has_program(program):
        is_pip = re.fullmatch(r"pip[\d.]*", command[0])
        if is_pip or (is_a_test and _is_script_of_an_environment(program)):
            raise CannotRun(
                f"{command[0]} is not the cell's but {program}; "
                "add its package to `deps`, or write that path"
            )
    return found


def _is_script_of_an_environment(program: Path) -> bool:
    if not any(program.parent.with_name(mark).exists() for mark in ("pyvenv.cfg", "conda-meta")):
        return False
    with program.open("rb") as file:
        start = file.read(1000)
    return start.startswith(b"#!") and b"python" in start


def command_line(
    start: StartWorker, wrapper: Sequence[str], environment: Environment, env: Mapping[str, str]
) -> list[str]:
    if start.role == "command":
        command = in_the_cell(start.group.command, env, environment, is_a_test=True)
    else:
        command = [str(environment.python), str(files.WORKER_FOLDER / "boot.py")]
    return [*located(wrapper, env), *command] if wrapper else command


def job_variables(job: Job, env: Mapping[str, str], environment: Environment) -> dict[str, str]:
    caller = {**(job.environment or os.environ), "PYTHONHASHSEED": job.hash_seed or "0"}
    return variables(job.cell, env, environment, caller)


def variables(
    cell: Cell, from_matrix: Mapping[str, str], environment: Environment, caller: Mapping[str, str]
) -> dict[str, str]:
    """The caller's variables, the cell's environment activated, and the matrix's on top."""
    env = environment.activate(caller)
    # PYTHON_GIL=0 aborts a GIL build, and hides what would turn the GIL on in a free-threaded one.
    if not cell.free_threaded or cell.gil != "allow":
        env.pop("PYTHON_GIL", None)
    if cell.free_threaded and cell.gil == "force-off":
        env["PYTHON_GIL"] = "0"
    added = [folder for folder in os.get_exec_path(env) if folder not in os.get_exec_path(caller)]
    env.update(from_matrix)
    if "PATH" in from_matrix:  # which must not hide the cell's programs
        import shutil

        python, path = environment.python, os.pathsep.join([*added, from_matrix["PATH"]])
        is_first = shutil.which(python.name, path=path) == str(python)
        env["PATH"] = path if is_first else f"{python.parent}{os.pathsep}{path}"
    if not cell.free_threaded and env.get("PYTHON_GIL") == "0":
        del env["PYTHON_GIL"]
    return env


def from_cwd(
    arguments: Sequence[str], root: Path, cwd: Path, *, are_paths: bool, pyargs: bool = False
) -> list[str]:
    """Rewrite paths and ids from the project's root to pytest's `cwd`. Packages' names stay."""
    if cwd == root:
        return list(arguments)
    converted = []
    for previous, argument in zip(("", *arguments), arguments, strict=False):
        option, equals, value = argument.partition("=")
        if not (option.startswith("--") and equals):
            option, equals, value = "", "", argument
        path, name = TestId.parse(value)
        is_from_root = bool(path) and os.path.exists(root / path) and not os.path.isabs(path)
        if pyargs and not option and not re.search(r"[/\\]|\.py$|^\.", path):
            is_from_root &= previous in _PATH_OPTIONS  # else a package
        if is_from_root and not are_paths:
            is_from_root = previous not in _NOT_PATHS and not os.path.exists(cwd / path)
            # A bare word, as in --cov=pkg, may be a name that a folder happens to share.
            is_from_root &= (
                not option or bool(re.search(r"[/\\.]", path)) or option in _PATH_OPTIONS
            )
        if is_from_root:
            if option == "--deselect":  # which goes by pytest's rootdir, and that may be either
                converted.append(argument)
            value = str(TestId(files.relative(root / path, cwd), name))
        converted.append(option + equals + value)
    return converted


def machine_matches(rule: XfailRule, gpus: Gpus, devices: Sequence[Gpu]) -> bool:
    """Whether every device that the worker may use matches. An unknown fact never does."""
    condition = {
        fact: [axes.spelled(fact, pattern).lower() for pattern in patterns]
        for fact, patterns in (rule.machine or {}).items()
    }
    machines = [
        {"gpu": gpu.name, "driver-model": gpu.driver_model} for gpu in devices or gpus.devices
    ]
    for machine in machines or [{}]:
        facts = {**host.platform(), "driver": gpus.driver, **machine}
        if not axes.matches({k: v.lower() for k, v in facts.items() if v}, condition):
            return False
    return True


def config_for(start: StartWorker, context: Context, devices: Sequence[Gpu]) -> WorkerConfig:
    job = context.jobs[start.cell]
    cell, group, root, logs = job.cell, start.group, context.root, context.logs
    cwd, args = root / cell.cwd, [*cell.pytest_args, *job.pytest_args]
    pyargs = "--pyargs" in args
    return WorkerConfig(
        root=str(root),
        identity={
            "index": start.slot,
            "count": context.capacity,
            "folder": str(host.common_folder()),
        },
        session=_session(start, context),
        role="tests" if start.role == "command" else start.role,
        events_file=str(logs.events(start.worker)),
        files=str(logs.prefix(start.worker)),
        stop_file=str(logs.folder / STOP_FILE),
        tests=from_cwd(cell.tests, root, cwd, are_paths=True, pyargs=pyargs),
        args=from_cwd(args, root, cwd, are_paths=False, pyargs=pyargs),
        typed=from_cwd(job.pytest_args, root, cwd, are_paths=False, pyargs=pyargs),
        inherited=(job.environment or os.environ).get("PYTEST_ADDOPTS", ""),
        selectors=[
            Selector(name=peer.name, paths=[*peer.paths], markers=peer.markers, uses=[*peer.uses])
            for peer in cell.groups
        ],
        threads=1 if job.plan else group.threads,  # a trial has threads of its own
        iterations=1 if job.plan else group.iterations,
        fixtures=group.fixtures,
        sanitizer=group.sanitizer,
        gpus=group.gpus,
        collect=cell.collect,
        session_hooks=cell.session_hooks,
        broken=list(start.broken),
        python=list(cell.python.release),
        free_threaded=cell.free_threaded,
        has_bindings=cell.install.bindings is not False,
        cuda_major=cell.cuda_major,
        gil_must_stay_off=cell.free_threaded and cell.gil != "allow",
        leaks=group.leaks,
        max_tests=group.max_tests,
        max_memory=group.max_memory,
        xfail=[
            {"error": rule.error, "reason": rule.reason, "paths": list(rule.paths)}
            for rule in cell.xfail
            if machine_matches(rule, context.gpus, devices)
        ],
        secrets=dict(logs.secrets),
        shuffle_seed=job.shuffle_seed or 0,
        coverage_folder=str(
            logs.folder / ("coverage" + re.sub(r"\W", "-", f"/{cell.cwd}").rstrip("-"))
        ),
        hooks_set_coverage=start.hooks_set_coverage,
        apply_coverage_threshold=not context.options.shard,
        plan=job.plan,
        round=start.round,
    )


def _session(start: StartWorker, context: Context) -> Session:
    uid = hashlib.sha256(ascii((context.uid, start.cell)).encode()).hexdigest()[:32]
    has_others = len(context.jobs) > 1 or context.options.has_siblings
    return Session(
        cell=start.cell,
        uid=uid,
        folder=str(context.logs.raw / _SESSIONS / uid[:8]),
        is_one_of_several=has_others and not context.options.is_experiment,
        has_lead=start.has_lead,
        limit=start.limit,
    )


def clear_sessions(logs: Logs) -> None:
    """Delete the sessions' folders, and unlock their temporary ones for pytest to clean up."""
    folder = logs.raw / _SESSIONS
    if folder.exists():
        import shutil

        for note in folder.glob(f"*/{BASETEMP_NOTE}"):
            with contextlib.suppress(OSError):
                Path(os.fsdecode(note.read_bytes()), ".lock").unlink()
        shutil.rmtree(folder, ignore_errors=True)
