"""Which values a run must keep out of its record and its logs."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from orchestrator.matrix import placeholders
from orchestrator.matrix.model import Cell, secrets_of

WITH_INDEX_URLS = ("indexes", "deps", "bindings", "constraints", "build-env")
_PASSWORD = re.compile(r"://[^/\s:]*:([^/\s]+)@")


def secrets_in(cells: Iterable[Cell], environ: Mapping[str, str]) -> dict[str, str]:
    """Map each likely spelling of each secret to the text that replaces it."""
    found: dict[str, str] = {}
    for cell in cells:
        urls = [cell.settings.get(key) for key in WITH_INDEX_URLS]
        for _, text in placeholders.strings_in(urls):
            found.update((word, "****") for word in _PASSWORD.findall(text) if "{env:" not in word)
        found.update(secrets_of(cell, environ))
    return {
        spelling: name
        for value, name in found.items()
        if not _is_paths(value)
        for spelling in _spellings(value)
    }


def _is_paths(value: str) -> bool:
    """Whether a value lists real folders. Masking `{env:CUDA_HOME}` would blank tracebacks."""
    paths = [Path(part) for part in value.split(os.pathsep) if part]
    is_absolute = all(path.is_absolute() for path in paths)
    return is_absolute and any(os.path.isdir(Path(*path.parts[:2])) for path in paths)


def _spellings(value: str) -> Iterator[str]:
    from urllib.parse import quote

    yield from (value, repr(value)[1:-1], json.dumps(value)[1:-1])
    yield quote(value, safe="", errors="surrogateescape")
    # pytest indents each line of an error, so a key of several lines never appears whole.
    yield from (line.strip() for line in value.splitlines() if len(line.strip()) >= 16)
