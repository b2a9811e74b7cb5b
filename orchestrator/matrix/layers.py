"""A matrix is a stack of layers: its bases, itself, then the overrides that match a cell."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from orchestrator.errors import UsageError, suggest
from orchestrator.files import relative
from orchestrator.matrix.files import read_toml
from orchestrator.matrix.keys import MATRIX_FILE, SELECTORS
from orchestrator.matrix.kinds import Place, Table

# Lists that a later layer adds to, by their dotted keys. All other lists are replaced.
APPENDED = frozenset(
    {"deps", "requirements", "dependency-groups", "constraints", "pytest-args", "xfail", "setup"}
    | {"ci.download", "ci.before", "ci.cache"}
)


class Layer(NamedTuple):
    """A table of a matrix file, and where it stands."""

    place: Place
    table: Table


def read_layers(path: Path, root: Path, problems: list[str]) -> list[Layer] | None:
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


def merged(tables: Iterable[Table]) -> Table:
    result: Table = {}
    for table in tables:
        result = _merged_by_key(result, table, "")
    return result


def _merged_by_key(base: Table, own: Table, prefix: str) -> Table:
    result = dict(base)
    for key, value in own.items():
        if prefix + key in APPENDED:
            result[key] = [*base.get(key, []), *value]
        elif prefix + key == "groups":
            result[key] = _merged_groups(base.get(key, {}), value)
        elif isinstance(value, dict) and isinstance(base.get(key), dict):
            result[key] = _merged_by_key(base[key], value, f"{prefix}{key}.")
        else:
            result[key] = value
    return result


def _merged_groups(base: Table, own: Table) -> Table:
    # Tuning an inherited group must not change which tests it gets, so it keeps its place.
    first = [name for name, group in own.items() if name not in base or group.keys() & SELECTORS]
    groups = _merged_by_key(base, own, "groups.")
    return {name: groups[name] for name in (*first, *groups)}
