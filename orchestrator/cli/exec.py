"""Run any command in a cell's environment, on the terminal. With none, start a shell."""

from __future__ import annotations

import argparse
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from orchestrator import files
from orchestrator.cli import shared
from orchestrator.cli.run import install_options
from orchestrator.environments.store.folders import Store
from orchestrator.environments.uv.tools import Tools
from orchestrator.errors import CannotRun, UsageError
from orchestrator.machine import sanitizers
from orchestrator.matrix import placeholders
from orchestrator.matrix.model import Group, bind
from orchestrator.matrix.project import project_or_current
from orchestrator.matrix.selection import select_one
from orchestrator.runner.job import Job
from orchestrator.runner.shell.provisioning import environment_specs, why_no_copies, with_its_python
from orchestrator.runner.shell.worker_config import variables

EXAMPLE = "orchestrator exec gpu-ft-py3.14t-cu13 -- pytest --pdb tests/gpu/ipc"


def configure(parser: argparse.ArgumentParser) -> None:
    shared.add_session_argument(
        parser, "cell", metavar="CELL", help="a group adds its `env`, and gives pytest its threads"
    )
    shared.add_install_options(parser)


def _give_pytest_copies(group: Group, env: dict[str, str]) -> None:
    """Set the variables that give the group's threads to any pytest that the command starts."""
    folder = files.WORKER_FOLDER / "threads" / "outside"
    settings = {key: getattr(group, key) for key in ("threads", "iterations", "fixtures")}
    env["ORCHESTRATOR_COPIES"] = json.dumps(settings)
    for name, separator, value in (
        ("PYTHONPATH", os.pathsep, str(folder)),
        ("PYTEST_PLUGINS", ",", "orchestrator_copies"),
    ):
        env[name] = separator.join(filter(None, (env.get(name), value)))


def execute(args: argparse.Namespace) -> int:
    project = project_or_current(Path.cwd())
    root, selected = project.root, select_one(project, args.cell)
    cell, options, store = bind(selected.cell, root, os.environ), install_options(args), Store(root)
    job = with_its_python(Job(cell, selected.groups), root)
    cell, [spec] = job.cell, environment_specs([job], options, store)
    if isinstance(spec, CannotRun):
        raise spec
    environment = store.provide(spec, cell.id, Tools(root, shared.say, options.may_download_python))
    group = cell.group(selected.groups[0])
    # A cell with one group is selected whole by either name.
    names_group = not selected.is_whole or args.cell == f"{cell.id}-{group.name}"
    group_env = {name: text for name, text in group.env.items() if placeholders.OUT not in text}
    env = variables(cell, group_env if names_group else cell.env, environment, os.environ)
    if names_group or all(other.sanitizer == group.sanitizer for other in cell.groups):
        env.update(sanitizers.terminal_variables(cell, group, environment.python, env))
    if names_group:
        if refusal := why_no_copies([group], environment):
            raise refusal
        _give_pytest_copies(group, env)
    command = args.rest or [os.environ.get("SHELL") or os.environ.get("COMSPEC") or "sh"]
    os.chdir(root / cell.cwd)
    program = shutil.which(command[0], path=env["PATH"])
    if program is None:
        raise UsageError(f"{command[0]}: no such command in {cell.id}; add it to `deps`")
    is_outside = Path(program).parent != environment.python.parent and environment.is_needed
    if is_outside and re.fullmatch(r"(pip|python)[\d.]*t?", command[0]):
        raise UsageError(f"{command[0]} is not the cell's but {program}; use `python` or `uv pip`")
    if sys.platform == "win32":
        signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is the command's
        return subprocess.call([program, *command[1:]], env=env)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execve(program, [program, *command[1:]], env)
