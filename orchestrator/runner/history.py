"""Keep the cells' history between runs.

On one machine each cell has a file, which several runs may update at once. In CI one file of
timings goes from a pipeline's merge to the next pipeline's jobs.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from orchestrator import files
from orchestrator.protocol.locks import in_turn
from orchestrator.record.types import Record
from orchestrator.runner.core.history import History, ModuleTime

_LOCK_SECONDS = 10
_TIMINGS_START = b'{"timings":'  # generated jobs look for it too


def _path(root: Path, cell_id: str) -> Path:
    return root / files.STATE_FOLDER / "history" / f"{cell_id}.json"


def _seconds(seconds: float) -> float:
    if not 0 <= seconds < 1e9:
        raise ValueError
    return seconds


def _module_time(seconds: float, tests: int) -> ModuleTime:
    if not 1 <= tests < 1e9:
        raise ValueError
    return ModuleTime(_seconds(seconds), int(tests))


def read_history(root: Path, cell_id: str) -> History:
    """Read a cell's history. A file that is missing or damaged counts as none."""
    return _from_stored(files.read_json_table(_path(root, cell_id)))


def _from_stored(stored: Any) -> History:
    try:
        times = {
            group: {module: _module_time(*pair) for module, pair in modules.items()}
            for group, modules in stored.get("times", {}).items()
        }
        failed = {test: str(group) for test, group in stored.get("failed", {}).items()}
        long = {test: _seconds(seconds) for test, seconds in stored.get("long", {}).items()}
    except (AttributeError, TypeError, ValueError):
        return History()
    return History(times, failed, long, bool(stored.get("had_lead")))


def update_history(root: Path, cell_id: str, change: Callable[[History], History]) -> None:
    """Change the file as it is now, since another run may have ended while this one went on."""
    with contextlib.suppress(OSError):  # a run does not fail for want of its hints
        folder = files.state_folder(root, "history")
        with in_turn(str(folder / ".lock"), _LOCK_SECONDS):
            files.write_json(_path(root, cell_id), change(read_history(root, cell_id))._asdict())


def is_timings_file(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_TIMINGS_START)) == _TIMINGS_START


def read_timings(path: Path) -> dict[str, History]:
    """Read each cell's timings from a file of `write_timings`, or from a record."""
    from orchestrator.record.store import read_one  # not before every run's first worker

    return _stored_timings(path) if is_timings_file(path) else _after({}, read_one(path))


def write_timings(path: Path, record: Record) -> None:
    """Bring a file up to date with a record. A cell that left no results keeps its old times."""
    timings = _after(_stored_timings(path), record)
    path.parent.mkdir(parents=True, exist_ok=True)
    files.write_json(path, {"timings": {cell: times._asdict() for cell, times in timings.items()}})


def _stored_timings(path: Path) -> dict[str, History]:
    cells = files.read_json_table(path).get("timings")
    return {cell: _from_stored(cells[cell]) for cell in cells} if isinstance(cells, dict) else {}


def _after(timings: Mapping[str, History], record: Record) -> dict[str, History]:
    updated = {}
    for cell in record["cells"]:
        is_whole = not (cell.get("problems") or cell.get("narrowed"))
        history = timings.get(cell["id"], History()).after(cell, is_whole, lambda *_: False)
        updated[cell["id"]] = history._replace(failed={})
    return updated
