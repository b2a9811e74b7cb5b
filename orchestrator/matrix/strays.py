"""Find mistakes that read as valid: a setting under the wrong table, a misspelt group."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from orchestrator.errors import suggest
from orchestrator.matrix import placeholders
from orchestrator.matrix.axes import Condition
from orchestrator.matrix.keys import (
    ALSO_AXIS_NAMES,
    GROUP_DEFAULTS,
    NOT_AXES,
    SELECTORS,
    SETTINGS,
    SLID,
)
from orchestrator.matrix.kinds import Place, Table
from orchestrator.matrix.layers import Layer
from orchestrator.matrix.model import CATCH_ALL

ONLY_FOR_TESTS = ("threads", "iterations", "workers", "split", "isolate", "max-tests", "fixtures")
_IN_A_ROW = "is a setting, and a row holds axes; use [[overrides]]"


def find_strays(
    files: list[Layer],
    bases: list[Layer],
    overrides: list[tuple[Condition, Layer]],
    rows: list[Layer],
) -> list[str]:
    """Note the mistakes as problems. Return those that an earlier release took, as warnings."""
    layers = [*bases, *(layer for _, layer in overrides)]
    used = {
        placeholders.key_of(name) for layer in layers for name in placeholders.names_in(layer.table)
    }
    tested = {axis for condition, _ in overrides for axis in condition}
    doubts = []
    for place, name, advice in _named_like_settings(files, layers, rows, used):
        if name.replace("_", "-") not in ALSO_AXIS_NAMES:
            place.at(name).complain(advice)
        elif name not in tested:
            doubts.append(f"{place.at(name)}: is not read as the setting of that name; that {SLID}")
    _find_unknown_groups(bases, [layer for _, layer in overrides])
    return doubts


def _named_like_settings(
    files: list[Layer], layers: list[Layer], rows: list[Layer], used: set[str]
) -> Iterator[tuple[Place, str, str]]:
    def is_unused(name: str) -> bool:
        return placeholders.key_of(name) not in used

    for place, table in layers:
        for section in ("env", "vars"):
            for name in table.get(section, {}):
                if name.replace("_", "-") in SETTINGS and (section == "env" or is_unused(name)):
                    yield place.at(section), name, SLID
    product = set()
    for place, table in files:
        for name in table.get("axes", {}):
            product.add(name)
            if name.replace("_", "-") in SETTINGS.keys() & ALSO_AXIS_NAMES and is_unused(name):
                yield place.at("axes"), name, SLID
    for place, table in rows:
        for name in table:
            is_own_axis = name not in product and name not in NOT_AXES
            if is_own_axis and name.replace("_", "-") in GROUP_DEFAULTS and is_unused(name):
                yield place, name, _IN_A_ROW


def _find_unknown_groups(bases: list[Layer], overrides: list[Layer]) -> None:
    groups = {CATCH_ALL, *(name for base in bases for name in base.table.get("groups", {}))}
    for place, table in overrides:
        for name, group in table.get("groups", {}).items():
            if name not in groups and not group.keys() & SELECTORS:
                advice = f"give it `paths` or `markers`, or {suggest(name, groups)}"
                place.at("groups").at(name).complain(f"is not a group yet; {advice}")
            groups.add(name)


def find_idle_keys(layers: Sequence[Layer], settings: Table) -> None:
    """Complain of keys that say how tests run, in a group that is a command."""
    commands = [name for name, group in settings.get("groups", {}).items() if "command" in group]
    for name in commands:
        for place, table in layers:
            group = table.get("groups", {}).get(name, {})
            for key in ONLY_FOR_TESTS:
                if group.get(key, 1) != 1:
                    here = place.at("groups").at(name).at(key)
                    here.complain("has no effect on a `command`, which runs once; remove it")
