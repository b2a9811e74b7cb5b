"""Show a cell's settings, and the file that each came from."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

from orchestrator.cli import shared
from orchestrator.matrix.keys import GROUP_KEYS
from orchestrator.matrix.layers import APPENDED
from orchestrator.matrix.mistakes import ONLY_FOR_TESTS
from orchestrator.matrix.model import Cell
from orchestrator.matrix.placeholders import COMMIT
from orchestrator.matrix.project import load_project
from orchestrator.matrix.selection import select_one

EXAMPLE = "orchestrator show gpu-ft-py3.14t-cu13"
_Key = tuple[str, ...]


def configure(parser: argparse.ArgumentParser) -> None:
    shared.add_session_argument(parser, "cell", metavar="CELL")


def _flat(table: dict[str, Any], above: _Key = ()) -> dict[_Key, Any]:
    flat = {}
    for key, value in table.items():
        flat.update(
            _flat(value, (*above, key)) if isinstance(value, dict) else {(*above, key): value}
        )
    return flat


def _origins(cell: Cell) -> dict[_Key, str]:
    origins: dict[_Key, str] = {}
    for place, table in cell.layers:
        where = f"{place.file} {place.key}".strip()
        for key in _flat(table):
            is_appended = ".".join(key) in APPENDED and key in origins
            origins[key] = f"{origins[key]}, {where}" if is_appended else where
    return origins


def execute(args: argparse.Namespace) -> int:
    cell, groups, _ = select_one(load_project(Path.cwd()), args.cell)
    origins = _origins(cell)
    rows = [(cell.id, "")]
    rows += [(f"axes.{axis} = {json.dumps(value)}", "") for axis, value in cell.axes.items()]

    def add(key: _Key, value: Any, origin: str) -> None:
        text = json.dumps(value, ensure_ascii=False).replace(COMMIT, "{commit}")
        rows.append((f"{'.'.join(key)} = {text}", origin))

    for key, value in _flat(cell.settings).items():
        if key[0] != "groups":
            add(key, value, origins[key])
    for name in groups:
        group = cell.group(name)
        rows += [("", ""), (f"[groups.{name}]", "takes all the rest" if group.is_catch_all else "")]
        written = {key: getattr(group, key.replace("-", "_")) for key in GROUP_KEYS}
        written["workers"] = group.workers or "auto"
        if group.command:
            written = {key: value for key, value in written.items() if key not in ONLY_FOR_TESTS}
        for key, value in _flat(written).items():
            origin = origins.get(("groups", name, *key)) or origins.get(key)
            if origin or key[0] in ("threads", "workers", "timeout", "gpus"):
                add(key, value, origin or "default")
    width = min(60, max(len(text) for text, _ in rows))
    for text, origin in rows:
        print(f"{text:{width}}  # {origin}" if origin else text)
    return 0
