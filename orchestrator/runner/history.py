"""Each cell's history on this machine, in a file that several runs may update at once."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from orchestrator import files
from orchestrator.protocol.locks import in_turn
from orchestrator.runner.core.history import History, ModuleTime

_LOCK_SECONDS = 10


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
    return from_stored(files.read_json_table(_path(root, cell_id)))


def from_stored(stored: Any) -> History:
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
