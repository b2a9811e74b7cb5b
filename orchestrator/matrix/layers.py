"""A matrix is a stack of layers: its bases, itself, then the overrides that match a cell."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from orchestrator.matrix.keys import SELECTORS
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


def merged(tables: Iterable[Table]) -> Table:
    """Merge tables by key. A later value replaces an earlier one, but for the `APPENDED` lists."""
    result: Table = {}
    for table in tables:
        result = _merged_by_key(result, table, "")
    return result


def _merged_by_key(base: Table, later: Table, prefix: str) -> Table:
    result = dict(base)
    for key, value in later.items():
        if prefix + key in APPENDED:
            result[key] = [*base.get(key, []), *value]
        elif prefix + key == "groups":
            result[key] = _merged_groups(base.get(key, {}), value)
        elif isinstance(value, dict) and isinstance(base.get(key), dict):
            result[key] = _merged_by_key(base[key], value, f"{prefix}{key}.")
        else:
            result[key] = value
    return result


def _merged_groups(base: Table, later: Table) -> Table:
    # Tuning an inherited group must not change which tests it gets, so it keeps its place.
    first = [name for name, group in later.items() if name not in base or group.keys() & SELECTORS]
    groups = _merged_by_key(base, later, "groups.")
    return {name: groups[name] for name in (*first, *groups)}
