"""Say for each cell whether this machine can run it and, if not, what to do. Installs nothing."""

from __future__ import annotations

import argparse
import functools
import os
from collections.abc import Callable, Iterator

from orchestrator.cli import shared
from orchestrator.environments.spec.existing import environment_of
from orchestrator.environments.spec.recipe import recipe_for
from orchestrator.environments.store.folders import Store
from orchestrator.environments.uv import interpreters
from orchestrator.environments.uv.tools import Tools
from orchestrator.errors import CannotRun, OrchestratorError
from orchestrator.machine import gpus as machine_gpus
from orchestrator.machine import host
from orchestrator.machine.gpus import Gpus
from orchestrator.matrix.model import bind
from orchestrator.matrix.selection import Selected
from orchestrator.protocol.outcomes import size_text
from orchestrator.runner.job import Job
from orchestrator.runner.shell.provisioning import groups_without_gpu

EXAMPLE = "orchestrator doctor gpu-ft"
_STATES = ("can run", "partial", "cannot run")
_Finding = tuple[str, str]  # a state, and why


def configure(parser: argparse.ArgumentParser) -> None:
    shared.add_selection(parser)


def _machine(gpus: Gpus, tools: Tools) -> Iterator[str]:
    yield f"machine: {' '.join(host.platform().values())}, {host.available_cpus()} CPUs"
    yield f"uv: {tools.uv(['--version'], 'run uv').split()[1]}"
    if gpus.driver:
        yield f"driver: {gpus.driver}, for CUDA {gpus.cuda} and older"
    for gpu in gpus.devices:
        free = "" if gpu.free is None else f"{size_text(gpu.free)} free"
        if gpu.has_host_memory:
            free += " (the host's memory)"
        mode = "one process at a time" if gpu.takes_one_process else ""
        yield "GPU: " + ", ".join(filter(None, (gpu.name, free, gpu.driver_model, mode)))
    if not gpus.devices:
        yield f"GPU: none: {gpus.why_none}"


def _python(request: str, tools: Tools) -> _Finding:
    if found := interpreters.find(request, tools):
        return "can run", f"Python {found.version} is at {found.executable}"
    if forbidden_by := interpreters.why_no_download(tools):
        advice = f"put python{request} on PATH"
        return (
            "cannot run",
            f"Python {request} is missing and {forbidden_by} forbids a download; {advice}",
        )
    return "can run", f"Python {request} is missing and will be fetched"


def _findings(
    selected: Selected, store: Store, gpus: Gpus, python: Callable[[str], _Finding]
) -> Iterator[_Finding]:
    try:
        cell = bind(selected.cell, store.root, os.environ)
        if isinstance(cell.install.environment, tuple):  # such a command may install things
            yield "can run", "its `environment` is asked for its Python when it runs"
        elif cell.install.environment:
            found = environment_of(cell, store.root)
            is_named = cell.axes.get("python", found.python) in (found.python, found.version)
            state = "can run" if is_named else "cannot run"
            yield state, f"its `environment` has Python {found.python} at {found.executable}"
        elif store.why_unusable(store.spec(recipe_for(cell, store.root))):
            yield python(cell.axes["python"])
            yield "can run", "its environment is not built yet"
    except OrchestratorError as error:
        yield "cannot run", str(error)
        return
    if reasons := groups_without_gpu(Job(cell, selected.groups), gpus):
        state = "partial" if cell.missing_gpu == "skip" else "cannot run"
        yield state, f"no GPU for {', '.join(reasons)}: {next(iter(reasons.values()))}"


def execute(args: argparse.Namespace) -> int:
    project, selection = shared.selection_of(args)
    tools, store = Tools(project.root, shared.say), Store(project.root)
    gpus = machine_gpus.detect(os.environ)
    python = functools.cache(lambda request: _python(request, tools))
    print("\n".join(_machine(gpus, tools)) + "\n")
    code = 0
    for selected in selection:
        if machine := host.foreign(selected.cell.axes):
            print(f"{selected.cell.id}: for another machine: {machine}")
            continue
        findings = list(_findings(selected, store, gpus, python))
        state = max((state for state, _ in findings), key=_STATES.index, default="can run")
        print("\n  ".join([f"{selected.cell.id}: {state}", *(why for _, why in findings)]))
        if state == "cannot run":
            code = CannotRun.exit_code
    return code
