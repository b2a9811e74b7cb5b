"""Kinds of value. Each knows how to read itself from TOML and how JSON Schema describes it."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, get_args

from orchestrator.errors import suggest
from orchestrator.protocol.ids import TestId

Table = dict[str, Any]


class Bare(str):
    """An unquoted decimal as it was typed, so that 3.10 does not become 3.1."""


class Invalid(Exception):
    """A value is wrong. The message says what it should be."""


class Place(NamedTuple):
    """A key in a file, and the list that collects what is wrong."""

    file: str
    key: str
    problems: list[str]

    def at(self, step: str | int) -> Place:
        if isinstance(step, int):
            return Place(self.file, f"{self.key}[{step + 1}]", self.problems)
        return Place(self.file, f"{self.key}.{step}" if self.key else step, self.problems)

    def __str__(self) -> str:
        return ": ".join(part for part in (self.file, self.key) if part)

    def complain(self, message: str) -> None:
        self.problems.append(f"{self}: {message}")


class Kind(NamedTuple):
    """A reader that turns a TOML value into a clean one, and the schema of what it takes."""

    read: Callable[[Any, Place], Any]
    schema: Table

    def described(self, description: str) -> Kind:
        return Kind(self.read, {"description": description, **self.schema})

    def read_or_complain(self, value: Any, place: Place) -> Any:
        """Return the clean value, or note the problem and return None, so that reading goes on."""
        try:
            return self.read(value, place)
        except Invalid as error:
            place.complain(str(error))
            return None


def expected(what: str, value: Any) -> Invalid:
    shown = {dict: "a table", list: "a list", bool: str(value).lower(), Bare: str(value)}
    return Invalid(f"expected {what}, got {shown.get(type(value), repr(value))}")


def read_text(value: Any, place: Place) -> str:
    if isinstance(value, bool) or not isinstance(value, (str, int)):
        raise expected("a string in quotes", value)
    if "\0" in str(value):
        raise Invalid("holds a NUL character; remove it")
    return str(value)


def _read_path(value: Any, place: Place) -> str:
    path, name = TestId.parse(read_text(value, place))
    if not path.strip():
        raise expected("a path", value)
    if any(character < " " for character in path):
        raise Invalid(f"{path!r} holds a backslash escape; write the path with forward slashes")
    return str(TestId(path.replace("\\", "/"), name))


TEXT = Kind(read_text, {"type": ["string", "number"]})
PATH = Kind(_read_path, {"type": "string"})


def _templated(read: Callable[[Any], Any], schema: Table) -> Kind:
    """Make a kind that also takes a placeholder, and is read again once that is filled."""

    def read_now_or_later(value: Any, place: Place) -> Any:
        if isinstance(value, str) and re.search(r"(?<!\{)\{(?!root\})[A-Za-z_][\w-]*\}", value):
            return value
        return read(value)

    return Kind(read_now_or_later, {"anyOf": [schema, {"type": "string", "pattern": r"\{.+\}"}]})


def _read_flag(value: Any) -> bool:
    if value is True or value is False or value in ("true", "false"):
        return value in (True, "true")
    raise expected("true or false", value)


FLAG = _templated(_read_flag, {"type": "boolean"})


def count(least: int, *, auto: bool = False) -> Kind:
    def read(value: Any) -> int | str:
        if auto and value == "auto":
            return "auto"
        if re.fullmatch(r"[0-9]{1,9}", str(value)) and int(value) >= least:
            return int(value)
        wanted = f"a whole number from {least}"
        if len(str(value)) > 9:
            wanted += " to 999999999"
        if auto:
            wanted += ' or "auto"'
        raise expected(wanted, value)

    number = {"type": "integer", "minimum": least}
    return _templated(read, {"anyOf": [number, {"const": "auto"}]} if auto else number)


def _read_seconds(value: Any) -> float:
    try:
        seconds = float(value)
    except (TypeError, ValueError, OverflowError):
        seconds = 0
    if isinstance(value, bool) or not 0 < seconds < 1e9:
        raise expected("a number of seconds above 0", value)
    return int(seconds) if seconds.is_integer() else seconds


SECONDS = _templated(_read_seconds, {"type": "number", "exclusiveMinimum": 0})

_SIZE = r"^\s*([0-9]+(?:\.[0-9]+)?)\s*([KkMmGgTt])([Ii]?)([Bb]?)\s*$"


def _read_size(value: Any) -> int:
    if isinstance(value, int) and value >= 1 << 20:
        return value
    if isinstance(value, str) and (found := re.match(_SIZE, value)):
        number, prefix, binary, byte = found.groups()
        base = 1000 if byte and not binary else 1024
        size = int(float(number) * base ** ("kmgt".index(prefix.lower()) + 1))
        if size >= 1 << 20:
            return size
    raise expected('a size of at least 1 MiB with its unit, such as "512MiB" or "4GiB"', value)


SIZE = _templated(_read_size, {"type": ["string", "integer"], "pattern": _SIZE, "minimum": 1 << 20})


def _read_share(value: Any) -> str:
    found = isinstance(value, str) and re.fullmatch(_SHARE, value.replace(" ", ""))
    if not found or float(found[1]) > 100:
        raise expected('a share of at most 100 with its sign, such as "80%"', value)
    return str(found[0])


_SHARE = r"([0-9]+(?:\.[0-9]+)?)%"
SHARE = _templated(_read_share, {"type": "string", "pattern": _SHARE})


def choice(literal: object) -> Kind:
    """Make the kind that takes one of the words of a `Literal` type."""
    words = get_args(literal)

    def read(value: Any) -> str:
        if not isinstance(value, str):
            raise expected("one of " + ", ".join(f'"{word}"' for word in words), value)
        word = value.lower().replace("_", "-")
        if word not in words:
            raise Invalid(f"{value!r} is not known; {suggest(word, words)}")
        return word

    return _templated(read, {"enum": list(words)})


def list_of(kind: Kind) -> Kind:
    def read(value: Any, place: Place) -> list[Any]:
        if not isinstance(value, list):
            return [kind.read(value, place)]
        items = (kind.read_or_complain(item, place.at(index)) for index, item in enumerate(value))
        return [item for item in items if item is not None]

    return Kind(read, {"anyOf": [{"type": "array", "items": kind.schema}, kind.schema]})


def open_table(
    read_entry: Callable[[str, Any, Place], Any], schema: Table, wanted: str = "a table"
) -> Kind:
    """Make the kind of a table whose keys are the user's own. A bad entry is noted and left out."""

    def read(value: Any, place: Place) -> Table:
        if not isinstance(value, dict):
            raise expected(wanted, value)
        table = {}
        for key, item in value.items():
            try:
                table[key] = read_entry(key, item, place.at(key))
            except Invalid as error:
                place.at(key).complain(str(error))
        return table

    return Kind(read, {"type": "object", **schema})


def mapping_of(kind: Kind, key_pattern: str, key_rule: str) -> Kind:
    def read_entry(key: str, value: Any, place: Place) -> Any:
        if not re.fullmatch(key_pattern, key):
            raise Invalid(f"rename it: {key_rule}")
        return kind.read(value, place)

    return open_table(read_entry, {"additionalProperties": kind.schema})


def table_of(
    keys: Mapping[str, Kind],
    *,
    required: tuple[str, ...] = (),
    misplaced: Mapping[str, str] | None = None,
) -> Kind:
    """Make the kind of a table with fixed keys. `misplaced` has advice for others' keys."""

    def read(value: Any, place: Place) -> Table:
        if not isinstance(value, dict):
            raise expected("a table", value)
        table = {}
        seen = set()
        for written, item in value.items():
            key = written.replace("_", "-")
            if key not in keys:
                advice = (misplaced or {}).get(key) or f"unknown key; {suggest(key, keys)}"
                place.at(written).complain(advice)
            elif key in seen:
                place.at(written).complain("is given twice, with - and with _; keep one")
            elif (clean := keys[key].read_or_complain(item, place.at(written))) is not None:
                table[key] = clean
            seen.add(key)
        for key in required:
            if key not in seen:
                place.complain(f"add the key {key!r}")
        return table

    schema: Table = {
        "type": "object",
        "properties": {key: kind.schema for key, kind in keys.items()},
        "additionalProperties": False,
    }
    return Kind(read, {**schema, "required": list(required)} if required else schema)
