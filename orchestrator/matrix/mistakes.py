"""Find mistakes that read as valid: a misplaced setting, a group that is misspelt or idle."""

from __future__ import annotations

import glob
import posixpath
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from orchestrator.errors import suggest
from orchestrator.matrix import markers, placeholders
from orchestrator.matrix.axes import Condition
from orchestrator.matrix.keys import (
    ALSO_AXIS_NAMES,
    AT_THE_TOP,
    GROUP_DEFAULTS,
    NOT_AXES,
    SELECTORS,
    SETTINGS,
)
from orchestrator.matrix.kinds import Place, Table
from orchestrator.matrix.layers import Layer
from orchestrator.matrix.model import CATCH_ALL, Cell, Group
from orchestrator.protocol.ids import TestId
from orchestrator.protocol.selectors import takes

ONLY_FOR_TESTS = ("threads", "iterations", "workers", "split", "isolate", "max-tests", "fixtures")
_MAY_HOLD_OUT = ("command", "junit", "env")
_IN_A_ROW = "is a setting, and a row holds axes; use [[overrides]]"
_ANY_TEXT = "\0" * 40  # only a `*` matches it
_ADVICE = (
    "a test is in one group only. To run the same tests with other settings, add an axis such as "
    'mode = ["a", "b"], and set them in [[overrides]]; else put this group first or remove it'
)


def find_misplaced(
    files: list[Layer],
    bases: list[Layer],
    overrides: list[tuple[Condition, Layer]],
    rows: list[Layer],
) -> list[str]:
    """Complain of settings under the wrong table, and of overrides that tune an unknown group.

    An axis with a name that earlier releases allowed is no error. It gets a warning, returned here.
    """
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
            doubts.append(
                f"{place.at(name)}: is not read as the setting of that name; that {AT_THE_TOP}"
            )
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
                    yield place.at(section), name, AT_THE_TOP
    product = set()
    for place, table in files:
        for name in table.get("axes", {}):
            product.add(name)
            if name.replace("_", "-") in SETTINGS.keys() & ALSO_AXIS_NAMES and is_unused(name):
                yield place.at("axes"), name, AT_THE_TOP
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


def find_stray_outs(key: str, value: Any, place: Place) -> None:
    """Complain of `{out}` in a setting that is not a command's own."""
    if key == "ci":  # it has checks of its own, and `${out}` in a shell line is the shell's
        return
    if key == "groups":
        value = {
            name: {setting: item for setting, item in group.items() if setting not in _MAY_HOLD_OUT}
            if "command" in group
            else group
            for name, group in value.items()
        }
    for dotted, text in placeholders.strings_in(value, key):
        if "{out}" in text and "out" in placeholders.names_in(text):
            place.at(dotted).complain(
                "{out} is a command's folder; use it in its group's `command`, `junit` or `env`"
            )


def idle_groups(cells: Sequence[Cell], root: Path) -> Iterator[tuple[str, bool]]:
    """Yield a message for each group that gets no test in any of these bound cells.

    With it comes whether that is surely a mistake. It may be meant if the earlier groups stand in
    another file or an override, and it may pass if it holds only for the files that are there now.
    """
    idle: dict[str, bool] = {}
    busy = set()
    is_kept: dict[str, bool] = {}
    for cell in {_selectors_of(cell): cell for cell in cells}.values():
        groups = [group for group in cell.groups if not group.command]
        for index, group in enumerate(groups):
            if not (place := _place_of(group, cell)):
                continue
            where, earlier = str(place.at("groups").at(group.name)), groups[:index]
            if _is_covered(group, earlier, cell, None):
                beside = [other for other in earlier if _place_of(other, cell) == place]
                idle[where] = idle.get(where, True) and _is_covered(group, beside, cell, None)
            elif not group.is_catch_all and _is_covered(group, earlier, cell, root):
                idle[where] = False
            else:
                busy.add(where)
        for place, table in cell.layers:
            for name, written in table.get("groups", {}).items():
                if written.keys() & SELECTORS:
                    where = str(place.at("groups").at(name))
                    is_kept[where] = is_kept.get(where) or name in cell.group_names
    for where, is_mistake in idle.items():
        if where not in busy:
            yield f"{where}: can get no test, since earlier groups take them; {_ADVICE}", is_mistake
    for where in is_kept:
        if not is_kept[where]:
            yield f"{where}: can get no test, since `tests = false`; remove one of the two", True


def _selectors_of(cell: Cell) -> object:
    choosers = ((group.name, group.paths, group.markers, group.uses) for group in cell.groups)
    return (cell.matrix, cell.tests, *choosers)


def _place_of(group: Group, cell: Cell) -> Place | None:
    """Return the table that gave the group its selectors. The implied catch-all has none."""
    for place, table in reversed(cell.layers):
        written = table.get("groups", {}).get(group.name)
        if written is not None and (group.is_catch_all or written.keys() & SELECTORS):
            return place
    return None


def _is_covered(group: Group, earlier: Sequence[Group], cell: Cell, root: Path | None) -> bool:
    """Tell whether `earlier` take all of a group's tests: any at all, or those now in `root`."""
    taken = [entry for other in earlier for entry in other.paths]
    expressions = [other.markers for other in earlier if other.markers]

    def are_taken(tests: list[str]) -> bool:
        return bool(tests) and all(any(takes(entry, test) for entry in taken) for test in tests)

    def is_taken(entry: str) -> bool:
        if entry in taken or are_taken(_examples_of(entry)):
            return True
        return root is not None and bool(taken) and are_taken(_on_disk(entry, root))

    everything = (cell.tests if "--pyargs" not in cell.pytest_args else ()) or ("*",)
    if markers.is_covered(None, expressions) or all(map(is_taken, everything)):
        return True
    return (
        not group.is_catch_all
        and all(map(is_taken, group.paths))
        and all(any(fixture in other.uses for other in earlier) for fixture in group.uses)
        and (not group.markers or markers.is_covered(group.markers, expressions))
    )


def _examples_of(entry: str) -> list[str]:
    """Make up test ids that only a `paths` entry at least as wide as `entry` would take."""
    path, name = TestId.parse(entry)
    name, examples = re.sub(r"[*?]", _ANY_TEXT, name), []
    for folders in (".", "/".join("*" * 9)):
        deep = "/".join(folders if part == "**" else part for part in path.split("/"))
        module = posixpath.normpath(re.sub(r"[*?]|\[.+?\]", _ANY_TEXT, deep))
        examples.append(str(TestId(module, name)))
    return examples


def _on_disk(entry: str, root: Path) -> list[str]:
    """Return an example id for each module that an entry selects now."""
    path, name = TestId.parse(entry)
    patterns = (f"{path}/**/*.py", path) if path not in ("*", ".") else ()  # not the whole project
    files = (file for part in patterns for file in glob.iglob(part, root_dir=root, recursive=True))
    return [
        str(TestId(file.as_posix(), re.sub(r"[*?]", _ANY_TEXT, name)))
        for file in map(Path, files)
        if (root / file).is_file() and file.name not in ("conftest.py", "__init__.py")
    ]
