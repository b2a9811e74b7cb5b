"""Offer each matrix, cell and group as a nox session that does what `orchestrator run` does."""

from __future__ import annotations

import argparse
import os
import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import nox

from orchestrator import files
from orchestrator.cli import streams
from orchestrator.cli.main import guarded, split_at_dashes
from orchestrator.cli.shared import say
from orchestrator.errors import EXIT_INTERRUPTED, UsageError
from orchestrator.machine import host
from orchestrator.matrix.axes import id_part
from orchestrator.matrix.expand import name_of
from orchestrator.matrix.model import Cell, Matrix, Project
from orchestrator.matrix.project import matrix_files, read_project
from orchestrator.matrix.selection import Selected, select
from orchestrator.sessions import nox_internals


class _Session(NamedTuple):
    """The nox session of a matrix, a cell or a group."""

    name: str
    description: str
    within: tuple[str, ...]  # the sessions that include this one
    machine: str | None = None  # the os and arch that it needs, if they are not this machine's
    python: str | bool = False
    tags: Sequence[str] = ()
    problems: Sequence[str] = ()  # its matrix's mistakes, which make it fail


def _sessions_of(matrix: Matrix) -> Iterator[_Session]:
    count = len(matrix.cells)
    about = matrix.description or ("1 cell" if count == 1 else f"{count} cells")
    yield _Session(matrix.name, about, ())
    for cell in matrix.cells:
        # Only cells carry tags and a Python, so that -t and -p pick each test once.
        tags = [id_part(axis, value) for axis, value in cell.axes.items()]
        if cell.id != name_of(matrix.name, cell.axes, None):
            tags.append(cell.row.id if cell.row else cell.id.removeprefix(f"{matrix.name}-"))
        machine, within = host.foreign(cell.axes), (matrix.name, cell.id)
        yield _Session(cell.id, "", within[:1], machine, cell.axes.get("python", False), tags)
        yield from (_Session(f"{cell.id}-{name}", "", within, machine) for name in cell.group_names)


def _failing_sessions_of(matrix: Matrix, problems: Sequence[str], root: Path) -> list[_Session]:
    """Return the sessions of a matrix that has mistakes.

    A mistake may hide cells, whose absence would let `-t`, `-k` or `-p` pass. So the matrix's own
    session answers to each word of the selection that could be a cell's: one that holds a digit,
    or that stands among the values of a matrix file.
    """
    arguments = [re.sub(r"^-\w", "", word) for word in split_at_dashes(sys.argv[1:])[0]]
    arguments += [*(nox.options.tags or ()), *(nox.options.pythons or ())]
    wanted = re.sub(r"\bnot\s+\w+", "", f"{' '.join(arguments)} {nox.options.keywords or ''}")
    readable = (path for path in matrix_files(root) if path.is_file() and os.access(path, os.R_OK))
    text = "\n".join(path.read_text("utf-8", "replace") for path in readable)
    values = re.sub(r"(?m)^\s*(#.*|\[\[?[\w.-]+\]\]?$|[\w.-]+ *=)", "", text).lower()
    words = dict.fromkeys(re.findall(r"(?<![\w-])\w[\w.+-]*", wanted))
    tags = [word for word in words if re.search(r"\d", word) or word.lower() in values]
    python = next((word for word in tags if re.fullmatch(r"3\.[\d.]+t?", word)), None)
    whole, *parts = (session._replace(problems=problems) for session in _sessions_of(matrix))
    description = "fails until its file is corrected"
    return [whole._replace(description=description, python=python or False, tags=tags), *parts]


def register(root: str | os.PathLike[str] | None) -> None:
    def load() -> int:
        _Sessions(*read_project(Path(root or Path.cwd()))).register()
        return 0

    streams.prepare()
    if code := guarded(load):
        raise SystemExit(code)


def _refuse_clashes(names: Sequence[str]) -> int:
    if names:
        advice = "rename the noxfile's session or the matrix"
        raise UsageError(*(f"two sessions are named {name!r}; {advice}" for name in names))
    return 0


class _Sessions:
    """The sessions of one project, and the groups that they have run so far."""

    def __init__(self, project: Project, problems: Mapping[str, Sequence[str]]) -> None:
        sound = tuple(matrix for matrix in project.matrices if matrix.name not in problems)
        self._project = project._replace(matrices=sound)
        sessions = [session for matrix in sound for session in _sessions_of(matrix)]
        for matrix in project.matrices:
            if matrix.name in problems:
                sessions += _failing_sessions_of(matrix, problems[matrix.name], project.root)
        # nox itself refuses the name of a cell that a mistake hides, so say the reason now.
        for first in dict.fromkeys(texts[0] for texts in problems.values()):
            say(f"warning: {first}")
        self._sessions = {session.name: session for session in sessions}
        self._claimed: set[str] = set()
        self._red: set[str] = set()  # the cells of runs that failed

    def register(self) -> None:
        earlier = nox_internals.registered_sessions()
        _refuse_clashes([name for name in earlier if name in self._sessions])
        for session in self._sessions.values():
            self._register(session)
        registered = nox_internals.registered_sessions()
        ours = {name: registered[name] for name in registered if name in self._sessions}

        # nox lets a later session replace an earlier one.
        def check(found: Mapping[str, object]) -> None:
            replaced = [name for name in ours if found.get(name, ours[name]) is not ours[name]]
            if code := guarded(lambda: _refuse_clashes(replaced)):
                raise SystemExit(code)

        nox_internals.after_noxfile(check)

    def _register(self, ours: _Session) -> None:
        def body(session: nox.Session) -> None:
            code = guarded(lambda: self._run(ours, session))
            if code == EXIT_INTERRUPTED:
                raise KeyboardInterrupt
            if code:
                nox_internals.fail(session, f"exit code {code}")

        body.__doc__ = ours.description or None
        nox.session(
            name=ours.name,
            python=ours.python,
            venv_backend="none",
            tags=ours.tags,
            default=False,
            allow_parallel=True,
        )(body)

    def _run(self, ours: _Session, session: nox.Session) -> int:
        """Run those of a session's groups that nox's selection leaves to it, or skip it."""
        if ours.problems:
            raise UsageError(*dict.fromkeys(ours.problems))
        invocation = nox_internals.invocation_of(session)
        if None in invocation:
            session.warn("this nox is newer than nox-orchestrator, which may miss its options")
        if invocation.changes_python or session.python != ours.python:
            session.error("a cell's Python is set by its matrix; add the version to its [axes]")
        sound = (self._sessions.get(name) for name in invocation.chosen or ())
        chosen = {other.name for other in sound if other and not other.problems}
        # To skip a session that was asked for would be green, so in doubt it counts as named.
        is_parallel, is_required = (
            bool(invocation.is_parallel),
            ours.name in (invocation.required or ()),
        )
        names = {ours.name, ours.name if is_parallel else f"{ours.name}-{ours.python}"}
        if invocation.named is not None and names.isdisjoint(invocation.named):
            if _is_alias(ours.name, invocation.named):
                session.skip("nox took another name for this one; it was not asked for")
            if ours.machine and (is_parallel or self._has_work_here(invocation.chosen or ())):
                session.skip(f"it is for {ours.machine}")
        if not (ours.machine or is_required) and (wider := chosen.intersection(ours.within)):
            session.skip(f"it is part of {min(wider)}")
        from orchestrator.cli.run import run_selection

        args = _parse(session.posargs)
        args.install_only |= bool(invocation.install_only)
        if invocation.forbids_downloads:
            args.download_python = "never"
        args.has_siblings = len(chosen) != 1 or is_parallel
        if args.out and (len(chosen) > 1 or is_parallel or self._claimed):
            args.out /= ours.name
        # The filters apply to all that nox has chosen, and may leave this session nothing.
        filtered = select(self._project, [] if is_parallel else [*chosen], args.where, args.group)
        kept = {(cell.id, group) for cell, groups, _ in filtered for group in groups}
        whole = select(self._project, [ours.name])
        selection = _narrowed(whole, lambda cell, group: (cell.id, group) in kept)
        if not selection:
            session.skip("--where or --group leaves it out")
        if is_required and not self._red.isdisjoint(cell.id for cell, *_ in selection):
            session.error("it was part of a run that failed")  # a skip would let its dependents run
        if not (selection := self._unclaimed(selection, is_parallel)):
            session.skip("another session has its tests")
        code, verdict = run_selection(self._project.root, selection, args, under_nox=True)
        self._red.update(cell.id for cell, *_ in selection if code)
        if verdict == "partial" and not code:  # nox has no word for it, and "successful" is false
            session.skip("partial: the groups that need a GPU did not run")
        return code

    def _has_work_here(self, chosen: Collection[str]) -> bool:
        return any(
            name not in self._sessions or not self._sessions[name].machine for name in chosen
        )

    def _unclaimed(self, selection: list[Selected], is_parallel: bool) -> list[Selected]:
        """Take the groups that no other session has taken.

        Under `nox -j` no session knows the others, so the first to ask for a group gets it.
        """
        folder = None
        if is_parallel:
            import psutil

            parent = psutil.Process(os.getppid())
            if os.name == "nt" and parent.cmdline()[1:] == psutil.Process().cmdline()[1:]:
                parent = psutil.Process(parent.ppid())  # a venv's python only starts the real one
            name = f"{parent.pid}-{parent.create_time():.0f}"
            folder = files.state_folder(self._project.root, "claims", name)

        def claim(cell: Cell, group: str) -> bool:
            name = f"{cell.id}-{group}"
            if host.foreign(cell.axes):
                return True
            if name in self._claimed:
                return False
            self._claimed.add(name)
            try:
                if folder:
                    (folder / name).touch(exist_ok=False)
            except FileExistsError:
                say(f"{name} is left to another session")
                return False
            return True

        return _narrowed(selection, claim)


def _narrowed(selection: list[Selected], keeps: Callable[[Cell, str], bool]) -> list[Selected]:
    narrowed = (
        Selected(cell, tuple(group for group in groups if keeps(cell, group)), named_exactly)
        for cell, groups, named_exactly in selection
    )
    return [selected for selected in narrowed if selected.groups]


def _is_alias(name: str, asked: Collection[str]) -> bool:
    """Tell whether nox mistook a name: it compares `cell-3.1` and `cell-3.10` as expressions."""
    return any(name.rstrip("0") == other.rstrip("0") for other in asked)


def _parse(posargs: Sequence[str]) -> argparse.Namespace:
    """Read the options of `run`. The rest, and all after a second --, goes to pytest."""
    from orchestrator.cli import run, shared

    words, rest = split_at_dashes(posargs)
    parser = argparse.ArgumentParser(allow_abbrev=False, add_help=False, exit_on_error=False)
    shared.add_where(parser)
    run.add_options(parser)
    try:
        args, unknown = parser.parse_known_args(words)
    except argparse.ArgumentError as error:
        raise UsageError(str(error)) from None
    args.rest = [*unknown, *rest]
    return args
