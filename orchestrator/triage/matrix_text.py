"""Change a matrix file's text, and keep its comments, layout and encoding."""

from __future__ import annotations

import difflib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import tomlkit
from tomlkit.items import Array, InlineTable

from orchestrator.matrix import placeholders
from orchestrator.matrix.files import encoding_of
from orchestrator.matrix.keys import SELECTORS
from orchestrator.matrix.model import Cell
from orchestrator.record.causes import grouped


class Entry(NamedTuple):
    """One element of a group's `paths` or `uses`."""

    key: Literal["paths", "uses"]
    value: str


class Edit(NamedTuple):
    """A matrix file's text before and after a change."""

    path: Path
    name: str
    before: str
    after: str

    def diff(self) -> str:
        old, new = (f"{text.rstrip()}\n".splitlines(True) for text in (self.before, self.after))
        return "".join(difflib.unified_diff(old, new, self.name, self.name, n=1))

    def write(self) -> None:
        """Write the new text in the file's own encoding and line ends."""
        data = self.path.read_bytes()
        encoding = encoding_of(data)
        line_end = "\r\n" if "\r\n" in data.decode(encoding) else "\n"
        self.path.write_bytes(self.after.replace("\n", line_end).encode(encoding))


class Move(NamedTuple):
    """Takes tests from the group `origin` into a group of this name and these settings."""

    cell: Cell  # one of those that it is for
    origin: str
    name: str
    settings: dict[str, Any]
    when: dict[str, str]  # the axes of its only cell, or nothing if it is for all


def chooses_last(text: str, move: Move) -> bool:
    """Whether the move's group will stand just before the catch-all, and take only its tests."""
    written = tomlkit.parse(text).get("groups", {})
    is_inline, choosers = isinstance(written, InlineTable), move.cell.group_names[:-1]
    # A new group follows the file's own, and so comes before those that it inherits.
    is_new_and_last = move.name not in choosers and all(name in written for name in choosers[-1:])
    is_in_place = is_new_and_last or choosers[-1:] == [move.name]
    is_from_catch_all = move.cell.group(move.origin).is_catch_all
    return is_from_catch_all and is_in_place and not (move.when or is_inline)


def with_entries(text: str, move: Move, entries: Sequence[tuple[Entry, str]]) -> str:
    """Add entries to the move's group, each with its reason as a comment."""
    document: Any = tomlkit.parse(text)
    overrides = document.get("overrides", [])
    holders = [
        override
        for override in overrides
        if isinstance(override, dict) and override.get("when") == move.when
    ]
    holders = holders if move.when else [document, *holders]
    lists = grouped((key, (placeholders.escaped(value), why)) for (key, value), why in entries)
    name, order = move.name, move.cell.group_names
    while True:
        tables = [holder["groups"][name] for holder in holders if name in holder.get("groups", {})]
        if not tables and name not in order:
            return _with_new_group(text, move._replace(name=name), lists)
        precedes = name not in order or order.index(name) < order.index(move.origin)
        if tables and precedes and _can_take(tables[-1], move.settings):
            for key, lines in lists.items():
                array = tables[-1].get(key, tomlkit.array())
                for value, reason in lines:
                    array.add_line(value, comment=reason)
                array.multiline(True)
                tables[-1].setdefault(key, array)
            return tomlkit.dumps(document)
        name += "-2"


def _can_take(table: Any, settings: dict[str, Any]) -> bool:
    """Whether a group's table has just these settings, and lists to add entries to."""
    written = {key: value for key, value in table.unwrap().items() if key not in SELECTORS}
    has_lists = all(isinstance(table.get(key, []), list) for key in ("paths", "uses"))
    return written == settings and has_lists and ("paths" in table or "uses" in table)


def _inline(value: Any) -> str:
    """Write a value as TOML on one line."""
    if not isinstance(value, dict):
        return str(tomlkit.item(value).as_string())
    pairs = (f"{tomlkit.key(key).as_string()} = {_inline(item)}" for key, item in value.items())
    return f"{{ {', '.join(pairs)} }}" if value else "{}"


def _with_new_group(text: str, move: Move, lists: Mapping[Any, list[tuple[str, str]]]) -> str:
    """Add a group at the file's end, or as an override if another would take its tests."""
    cell, written = move.cell, tomlkit.parse(text).get("groups", {})
    in_overrides = (layer.table.get("groups", {}) for layer in cell.layers if layer.place.key)
    is_ahead = any(move.origin in groups for groups in (written, *in_overrides))
    goes_first = cell.group(move.origin).is_catch_all or not is_ahead
    lines = []
    for key, values in lists.items():
        lines += [f"{key} = [", *(f"    {_inline(value)}, # {why}" for value, why in values), "]"]
    lines += [f"{key} = {_inline(value)}" for key, value in move.settings.items()]
    if goes_first and not move.when and not isinstance(written, InlineTable):
        return _appended(text, [f"[{_header(move.name)}]", *lines])
    reason = next(iter(lists.values()))[0][1]
    return _with_override(text, move.when, move.name, lines, reason)


def _with_override(
    text: str, when: dict[str, str], group: str, lines: list[str], reason: str
) -> str:
    document: Any = tomlkit.parse(text)
    if not isinstance(document.get("overrides"), Array):
        head = ["[[overrides]]", f"when = {_inline(when)}", "", f"[overrides.{_header(group)}]"]
        return _appended(text, [*head, *lines])
    override = {"when": when, "groups": {group: tomlkit.parse("\n".join(lines)).unwrap()}}
    document["overrides"].add_line(tomlkit.value(_inline(override)), comment=reason)
    document["overrides"].multiline(True)
    return tomlkit.dumps(document)


def _header(group: str) -> str:
    return f"groups.{tomlkit.key(group).as_string()}"


def _appended(text: str, lines: list[str]) -> str:
    return f"{text.rstrip()}\n\n" + "\n".join(lines) + "\n"


def with_all_imported(text: str) -> str:
    document = tomlkit.parse(text)
    setting = tomlkit.item("all")
    document["collect"] = setting.comment("some tests need what other test modules import")
    return tomlkit.dumps(document)


def with_own_fixtures(text: str, group: str, cells: Sequence[Cell], for_all_groups: bool) -> str:
    """Set `fixtures = "per-thread"` in the plainest place that reaches the group in each cell."""
    document: Any = tomlkit.parse(text)
    layers = [layer for cell in cells for layer in cell.layers]
    setting_it = [
        layer for layer in layers if "fixtures" in layer.table.get("groups", {}).get(group, {})
    ]
    is_overridden = any(layer.place.key for layer in setting_it)
    has_default = any(layer.place.key and "fixtures" in layer.table for layer in layers)
    if for_all_groups and not setting_it and not has_default:
        document["fixtures"] = "per-thread"
    elif group in document.get("groups", {}) and not is_overridden:
        document["groups"][group]["fixtures"] = "per-thread"
    else:
        line, reason = 'fixtures = "per-thread"', "its copies fail when they share fixtures"
        is_everywhere = all(group in cell.group_names for cell in cells)
        for when in [{}] if is_everywhere else [c.axes for c in cells if group in c.group_names]:
            text = _with_override(text, dict(when), group, [line], reason)
        return text
    return tomlkit.dumps(document)
