"""nox sessions. Each calls what `orchestrator run` calls."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import nox
import nox.command

from orchestrator import files
from orchestrator.cli.commands import split_at_dashes
from orchestrator.cli.main import guarded
from orchestrator.errors import EXIT_INTERRUPTED, UsageError
from orchestrator.machine import host
from orchestrator.matrix.axes import id_part
from orchestrator.matrix.model import Project
from orchestrator.matrix.project import load_project
from orchestrator.matrix.selection import Selected, select
from orchestrator.sessions import nox_internals


class _Session(NamedTuple):
    name: str
    description: str
    within: tuple[str, ...]  # the sessions that include this one
    machine: str | None = None  # what it is for, if that is not this one
    python: str | bool = False
    tags: Sequence[str] = ()


def _sessions_of(project: Project) -> list[_Session]:
    sessions = []
    for matrix in project.matrices:
        count = len(matrix.cells)
        about = matrix.description or ("1 cell" if count == 1 else f"{count} cells")
        sessions.append(_Session(matrix.name, about, ()))
        for cell in matrix.cells:
            # Only cells carry tags and a Python, so that -t and -p pick each test once.
            tags = [id_part(axis, value) for axis, value in cell.axes.items()]
            machine, within = host.foreign(cell.axes), (matrix.name, cell.id)
            sessions.append(_Session(cell.id, "", within[:1], machine, cell.axes["python"], tags))
            sessions += [
                _Session(f"{cell.id}-{name}", "", within, machine) for name in cell.group_names
            ]
    return sessions


def register(root: str | os.PathLike[str] | None) -> None:
    def load() -> int:
        project = load_project(Path(root or Path.cwd()))
        _Sessions(project).register()
        return 0

    if code := guarded(load):
        raise SystemExit(code)


def _refuse_clashes(names: Sequence[str]) -> int:
    if names:
        advice = "rename the noxfile's session or the matrix"
        raise UsageError(*(f"two sessions are named {name!r}; {advice}" for name in names))
    return 0


class _Sessions:
    def __init__(self, project: Project) -> None:
        self._project = project
        self._sessions = {session.name: session for session in _sessions_of(project)}
        self._claimed: set[str] = set()

    def register(self) -> None:
        _refuse_clashes(
            [name for name in nox_internals.registered_sessions() if name in self._sessions]
        )
        ours = {name: self._register(session) for name, session in self._sessions.items()}

        # nox lets a later session replace an earlier one.
        def check(found: Mapping[str, object]) -> None:
            replaced = [name for name, one in ours.items() if found.get(name, one) is not one]
            if code := guarded(lambda: _refuse_clashes(replaced)):
                raise SystemExit(code)

        nox_internals.after_noxfile(check)

    def _register(self, own: _Session) -> object:
        def body(session: nox.Session) -> None:
            self._run(own, session)

        body.__doc__ = own.description or None
        return nox.session(
            name=own.name,
            python=own.python,
            venv_backend="none",
            tags=own.tags,
            default=False,
            allow_parallel=True,
        )(body)

    def _run(self, own: _Session, session: nox.Session) -> None:
        invocation = nox_internals.invocation_of(session)
        if invocation.changes_python:
            session.error("a cell's Python is set by its matrix; add the version to its [axes]")
        chosen = self._sessions.keys() & invocation.chosen
        is_named = own.name in invocation.named
        if not is_named and _is_alias(own.name, invocation.named):
            session.skip("nox took another name for this one; it was not asked for")
        if own.machine and not is_named:
            session.skip(f"it is for {own.machine}")
        if not own.machine and (wider := chosen.intersection(own.within)):
            session.skip(f"it is part of {min(wider)}")
        verdict = ""

        def run() -> int:
            nonlocal verdict
            from orchestrator.cli.run import run_selection

            args = _parse(session.posargs)
            args.install_only |= invocation.install_only
            if not invocation.may_download_python:
                args.download_python = "never"
            args.has_siblings = len(chosen) > 1 or invocation.is_parallel
            if args.out and args.has_siblings:
                args.out /= own.name
            # The filters apply to all that nox has chosen, and may leave this session nothing.
            among = [] if invocation.is_parallel else list(chosen)
            kept = {
                one.cell.id: one.groups
                for one in select(self._project, among, args.where, args.group)
            }
            selection = [
                one._replace(groups=tuple(g for g in one.groups if g in kept.get(one.cell.id, ())))
                for one in select(self._project, [own.name])
            ]
            if not any(one.groups for one in selection):
                session.skip("--where or --group leaves it out")
            if not (selection := self._unclaimed(selection, invocation.is_parallel)):
                session.skip("another session has its tests")
            code, verdict = run_selection(self._project.root, selection, args, under_nox=True)
            return code

        code = guarded(run)
        if code == EXIT_INTERRUPTED:
            raise KeyboardInterrupt
        if code:
            raise nox.command.CommandFailed(f"exit code {code}")
        if verdict == "partial":  # nox has no word for it, and "successful" would be false
            session.skip("partial: the groups that need a GPU did not run")

    def _unclaimed(self, selection: list[Selected], is_parallel: bool) -> list[Selected]:
        """Under `nox -j` no session knows the others, so the first to ask for a group gets it."""
        folder = None
        if is_parallel:
            import psutil

            parent = psutil.Process(os.getppid())
            if os.name == "nt" and parent.cmdline()[1:] == psutil.Process().cmdline()[1:]:
                parent = psutil.Process(parent.ppid())  # a venv's python only starts the real one
            name = f"{parent.pid}-{parent.create_time():.0f}"
            folder = files.state_folder(self._project.root, "claims", name)

        def claim(name: str) -> bool:
            if name in self._claimed:
                return False
            self._claimed.add(name)
            try:
                if folder:
                    (folder / name).touch(exist_ok=False)
            except FileExistsError:
                print(f"{name} is left to another session", file=sys.stderr)
                return False
            return True

        kept = (
            one
            if host.foreign(one.cell.axes)
            else one._replace(groups=tuple(g for g in one.groups if claim(f"{one.cell.id}-{g}")))
            for one in selection
        )
        return [one for one in kept if one.groups]


def _is_alias(name: str, asked: Sequence[str]) -> bool:
    """nox compares names as Python expressions, so `-s cell-3.1` also picks `cell-3.10`."""
    return any(name.rstrip("0") == other.rstrip("0") for other in asked)


def _parse(posargs: Sequence[str]) -> argparse.Namespace:
    """The options of `run` are taken; the rest, and all after a second --, goes to pytest."""
    from orchestrator.cli import run, shared

    own, rest = split_at_dashes(posargs)
    parser = argparse.ArgumentParser(allow_abbrev=False, add_help=False, exit_on_error=False)
    shared.add_where(parser)
    run.add_options(parser)
    try:
        args, unknown = parser.parse_known_args(own)
    except argparse.ArgumentError as error:
        raise UsageError(str(error)) from None
    args.rest = [*unknown, *rest]
    return args
