"""Find a project's matrices and read them all."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path

from orchestrator.errors import UsageError, suggest
from orchestrator.files import relative
from orchestrator.matrix.expand import expand
from orchestrator.matrix.files import read_toml
from orchestrator.matrix.keys import MATRIX_FILE, NAME, NAME_RULE
from orchestrator.matrix.kinds import Place
from orchestrator.matrix.layers import Layer
from orchestrator.matrix.model import Matrix, Project

FOLDER = "matrices"


def find_root(start: Path) -> Path | None:
    """Return the nearest folder, from `start` upwards, that holds matrix files."""
    start = start.resolve()
    return next((folder for folder in (start, *start.parents) if matrix_files(folder)), None)


def matrix_files(root: Path) -> list[Path]:
    # Editors leave hidden lock and backup files beside the real ones.
    return sorted(path for path in (root / FOLDER).glob("*.toml") if path.name[0] != ".")


def load_project(start: Path) -> Project:
    """Read every matrix of the project. Raises a `UsageError` with all that is wrong."""
    project, problems = read_project(start)
    if problems:
        raise UsageError(*dict.fromkeys(text for texts in problems.values() for text in texts))
    return project


def project_or_current(start: Path) -> Project:
    """Read the project. With no matrix, it is one cell on the active environment."""
    if find_root(start):
        return load_project(start)
    # As near to plain pytest as can be: copies only when they are asked for, and nothing added.
    settings = {"environment": "current", "package": "none", "threads": 1, "gil": "allow"}
    layer = Layer(Place("no matrix", "", []), {**settings, "lock": False})
    return Project(start.resolve(), (expand("current", [layer]),))


def read_project(start: Path) -> tuple[Project, dict[str, list[str]]]:
    """Read every matrix, and return the problems by the stem of the file that has them.

    A matrix with problems has the cells that could be made out, which must not be run.
    """
    root = find_root(start)
    if root is None:
        raise UsageError(
            f"no {FOLDER}/NAME.toml in {start} or above it; `orchestrator init` writes a first one"
        )
    problems: dict[str, list[str]] = {}
    matrices = []
    for path in matrix_files(root):
        name = path.stem
        layers = _read_layers(path, root, problems.setdefault(name, []))
        if not re.fullmatch(NAME, name):
            problems[name].append(f"{FOLDER}/{path.name}: rename the file: {NAME_RULE}")
        if not name.startswith("_"):
            matrices.append(expand(name, layers) if layers else Matrix(name, "", ()))
    for name, clash in _name_clashes([matrix for matrix in matrices if not problems[matrix.name]]):
        problems[name].append(clash)
    if not matrices and not any(problems.values()):
        raise UsageError(f"{FOLDER}/ holds only bases; add a file whose name does not start with _")
    broken = {name: found for name, found in problems.items() if found}
    return Project(root, tuple(matrices)), broken


def _read_layers(path: Path, root: Path, problems: list[str]) -> list[Layer] | None:
    """Read a file's bases and then the file, each once. Returns None if any is unreadable."""
    layers: dict[Path, Layer] = {}

    def visit(file: Path, chain: tuple[Path, ...]) -> None:
        place = Place(relative(file, root), "", problems)
        table = MATRIX_FILE.read(read_toml(file, place.file, any_size=False), place)
        for written in table.get("extends", []):
            base = Path(os.path.normpath(file.parent / written))
            where = f"{place.file}: extends"
            if base in (*chain, file) or len(chain) > 50:
                cycle = " -> ".join(step.name for step in (*chain, file, base))
                raise UsageError(f"{where}: a cycle, {cycle}; remove one of these `extends`")
            if not os.path.isfile(base):
                others = (other.name for other in file.parent.glob("*.toml") if other != file)
                raise UsageError(f"{where}: no file {written!r}; {suggest(written, others)}")
            if base not in layers:
                visit(base, (*chain, file))
        layers[file] = Layer(place, table)

    try:
        visit(path, ())
    except UsageError as error:
        problems.extend(error.messages)
        return None
    return list(layers.values())


def _name_clashes(matrices: list[Matrix]) -> Iterator[tuple[str, str]]:
    # Names become folders, and some file systems ignore case.
    owners = {matrix.name.lower(): matrix.name for matrix in matrices}
    for matrix in matrices:
        for cell in matrix.cells:
            names = [cell.id, *(f"{cell.id}-{group.name}" for group in cell.groups)]
            if clash := next((name for name in names if name.lower() in owners), None):
                other = owners[clash.lower()]
                also = "" if other == matrix.name else f" (the other is in {FOLDER}/{other}.toml)"
                message = (
                    f"{FOLDER}/{matrix.name}.toml: two sessions are named {clash!r}{also}; "
                    "remove the duplicate, or give the row an `id`"
                )
                yield matrix.name, message
            owners.update((name.lower(), matrix.name) for name in names)
