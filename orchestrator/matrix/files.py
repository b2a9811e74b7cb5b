"""Read text and TOML as people and their editors save them."""

from __future__ import annotations

import functools
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from orchestrator.errors import UsageError
from orchestrator.matrix.kinds import Bare, Table

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MAX_BYTES = 1 << 20
MAX_DEPTH = 50  # tables and lists within each other
MAX_KEY_LENGTH = 1000
_QUOTED = r'"(?:[^"\\\n]|\\.)*"?|\'[^\'\n]*\'?'
_KEY_PART = rf"[\w-]+|{_QUOTED}"
# Comments and long texts are matched so that nothing in them is taken for a key.
_TOKEN = (
    r'#.*|"""(?:[^\\]|\\[\s\S])*?(?:"{3,5}|\\?\Z)|'
    r"'''[\s\S]*?(?:'{3,5}|\Z)|"
    rf"(?P<header>^\[\[?[ \t]*)?(?P<key>(?:{_KEY_PART})(?:[ \t]*\.[ \t]*(?:{_KEY_PART}))*)"
    r"(?P<equals>[ \t]*=)?"
)
# The types that this package relies on. A list holds the type of its items, a tuple the choices,
# and "*" stands for any key.
_SOURCE = {"path": str}
_PYPROJECT = {
    "project": {
        "name": str,
        "dynamic": [str],
        "dependencies": [str],
        "optional-dependencies": {"*": [str]},
    },
    "build-system": {"requires": [str], "build-backend": str},
    "dependency-groups": {"*": [object]},
    "tool": {
        "uv": {
            "sources": {"*": (_SOURCE, [_SOURCE])},
            "workspace": {"members": [str]},
            "required-version": str,
        }
    },
}
# Python's own reading of a byte-order mark, or of the NULs that UTF-16 has without one.
encoding_of = json.detect_encoding


def read_text(path: Path, name: str, *, any_size: bool = True) -> str:
    """Read a file's text with plain line ends. `name` is what messages call it."""
    try:
        with path.open("rb") as file:
            data = file.read(-1 if any_size else MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"{name}: cannot be read: {error.strerror}") from None
    if len(data) > MAX_BYTES and not any_size:
        raise UsageError(f"{name}: is larger than 1 MiB; split it, or use axes in place of rows")
    try:
        text = data.decode(encoding_of(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{name}: line {line} is not UTF-8; save the file as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_toml(path: Path, name: str, *, any_size: bool = True) -> Table:
    return _parse(read_text(path, name, any_size=any_size), name)


def _parse(text: str, name: str) -> Table:
    _check_keys(text, name)
    try:
        table = tomllib.loads(text, parse_float=Bare)
        if _depth(table) <= MAX_DEPTH + 1:  # the file itself is no level
            return table
    except RecursionError:
        pass
    except ValueError as error:
        raise UsageError(f"{name}: not valid TOML: {error}{_advice(text, str(error))}") from None
    raise UsageError(f"{name}: is nested too deeply, over {MAX_DEPTH} levels; flatten it")


def _depth(value: object) -> int:
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(_depth, value.values() if isinstance(value, dict) else value), default=0)


def _check_keys(text: str, name: str) -> None:
    """Refuse a very long key. Parsing takes time and memory by the square of a key's parts."""
    if all(len(line) <= MAX_KEY_LENGTH for line in text.split("\n")):
        return
    for token in re.finditer(_TOKEN, text, re.MULTILINE):
        key = token["key"] or ""
        if len(key) <= MAX_KEY_LENGTH:
            continue
        if token["header"] or token["equals"] or not re.fullmatch(_KEY_PART, key):
            line = text.count("\n", 0, token.start()) + 1
            raise UsageError(
                f"{name}: line {line}: the key {key[:30]}... is too long; "
                f"a key has at most {MAX_KEY_LENGTH} characters and {MAX_DEPTH} parts"
            )


def _advice(text: str, error: str) -> str:
    _, found, position = error.rpartition("at line ")
    if not found:
        return ""
    line = text.split("\n")[int(position.split(",")[0]) - 1].strip()
    if line.startswith("```"):
        fix = "remove the lines with ```, which belong to Markdown"
    elif "\\" in line:
        fix = "write paths with forward slashes, or put text with backslashes in 'single quotes'"
    elif any(quote in line for quote in "\u201c\u201d\u2018\u2019"):
        fix = 'replace the curly quotes with "straight" ones'
    elif "\xa0" in line:
        fix = "replace the no-break spaces with plain ones"
    elif "overwrite" in error or "twice" in error or "Duplicate" in error:
        fix = "give each key and table once"
    else:
        fix = 'write key = value, with text and versions such as "3.14t" in quotes'
    return f"\n  {line[:120]}\n  {fix}"


def _wrong_types(value: object, shape: object, key: str) -> Iterator[str]:
    if isinstance(shape, tuple):
        shape = next((choice for choice in shape if type(choice) is type(value)), shape[0])
    if isinstance(shape, dict):
        if not isinstance(value, dict):
            yield f"{key}: expected a table; write it as [{key}]"
            return
        for inner, item in value.items():
            inner_shape = shape.get(inner, shape.get("*"))
            yield from _wrong_types(item, inner_shape, f"{key}.{inner}".lstrip("."))
    elif isinstance(shape, list):
        if not isinstance(value, list):
            yield f"{key}: expected a list; write it in [brackets]"
            return
        for item in value:
            yield from _wrong_types(item, shape[0], key)
    elif shape is str and type(value) is not str:
        yield f'{key}: expected text; write it in "quotes"'


def read_pyproject(path: Path) -> Table:
    """Read a pyproject.toml, which is empty if it is missing. Do not change the shared result."""
    return _parse_pyproject(read_text(path, str(path)), str(path)) if path.is_file() else {}


@functools.lru_cache(maxsize=64)  # each cell reads it several times
def _parse_pyproject(text: str, name: str) -> Table:
    table = _parse(text, name)
    if problem := next(_wrong_types(table, _PYPROJECT, ""), None):
        raise UsageError(f"{name}: {problem}")
    return table
