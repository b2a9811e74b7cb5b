"""Arguments and output that several commands share."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
from pathlib import Path
from typing import Any

from orchestrator.errors import OrchestratorError
from orchestrator.matrix.model import Project
from orchestrator.matrix.project import find_root, load_project
from orchestrator.matrix.selection import Selected, select


def say(text: str) -> None:
    from orchestrator.reports.common import printable

    print(printable(text), file=sys.stderr, flush=True)


def shown(path: Path) -> str:
    """Return a path relative to the current folder, if it lies below that."""
    return os.path.relpath(path) if path.absolute().is_relative_to(Path.cwd()) else str(path)


def positive(text: str) -> int:
    if not (text.isascii() and text.isdigit()) or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1, got {text!r}")
    return int(text)


def root_here() -> Path:
    """Find the project's root without reading its matrices, or else take the current folder."""
    return find_root(Path.cwd()) or Path.cwd().resolve()


def _session_names(prefix: str, **_: object) -> list[str]:
    with contextlib.suppress(OrchestratorError):
        project = load_project(Path.cwd())
        groups = (f"{cell.id}-{name}" for cell in project.cells for name in cell.group_names)
        names = [matrix.name for matrix in project.matrices] + [cell.id for cell in project.cells]
        return [name for name in (*names, *groups) if name.startswith(prefix)]
    return []


def add_session_argument(parser: argparse.ArgumentParser, name: str, **details: Any) -> None:
    vars(parser.add_argument(name, **details))["completer"] = _session_names


def add_selection(parser: argparse.ArgumentParser) -> None:
    add_session_argument(
        parser, "selection", nargs="*", metavar="SELECTION", help="matrices, cells, groups or globs"
    )
    add_where(parser)


def add_where(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--where",
        action="append",
        default=[],
        metavar="AXIS=VALUE",
        help="only cells with this value; a glob, or several with commas",
    )


def selection_of(args: argparse.Namespace) -> tuple[Project, list[Selected]]:
    project = load_project(Path.cwd())
    return project, select(project, args.selection, args.where)


def add_verbose(parser: argparse.ArgumentParser) -> None:
    """Accept pytest's -v before the `--` too, since people type it there."""
    parser.add_argument("-v", dest="verbose", action="count", default=0, help="print every result")


def add_install_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--locked", action="store_true", help="install exactly what `lock` pinned")
    add_offline_options(parser)


def add_offline_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--wheels", type=Path, metavar="DIR", help="install from this folder, with no network"
    )
    parser.add_argument(
        "--download-python", choices=("auto", "never"), default="auto", help="if one is missing"
    )
