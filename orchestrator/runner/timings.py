"""The file that takes the cells' timings from one pipeline's merge to the next one's jobs."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from orchestrator import files
from orchestrator.record.store import read_one
from orchestrator.record.types import Record
from orchestrator.runner.core.history import History
from orchestrator.runner.history import from_stored

_START = b'{"timings":'  # generated jobs look for it too


def is_timings_file(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_START)) == _START


def read_timings(path: Path) -> dict[str, History]:
    """Read each cell's timings from a file of `write_timings`, or from a record."""
    return _stored(path) if is_timings_file(path) else _after({}, read_one(path))


def write_timings(path: Path, record: Record) -> None:
    """Bring a file up to date with a record. A cell that left no results keeps its old times."""
    timings = _after(_stored(path), record)
    path.parent.mkdir(parents=True, exist_ok=True)
    files.write_json(path, {"timings": {cell: own._asdict() for cell, own in timings.items()}})


def _stored(path: Path) -> dict[str, History]:
    cells = files.read_json_table(path).get("timings")
    return {cell: from_stored(cells[cell]) for cell in cells} if isinstance(cells, dict) else {}


def _after(timings: Mapping[str, History], record: Record) -> dict[str, History]:
    updated = {}
    for cell in record["cells"]:
        is_whole = not (cell.get("problems") or cell.get("narrowed"))
        history = timings.get(cell["id"], History()).after(cell, is_whole, lambda *_: False)
        updated[cell["id"]] = history._replace(failed={})
    return updated
