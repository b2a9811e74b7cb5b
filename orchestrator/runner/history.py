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


def _module_time(seconds: float, tests: int, parents: int) -> ModuleTime:
    if not (0 <= seconds < 1e9 and 1 <= tests < 1e9 and 0 <= parents <= tests):
        raise ValueError
    return ModuleTime(seconds, int(tests), int(parents))


def read_history(root: Path, cell_id: str) -> History:
    """Read a cell's history. A file that is missing or damaged counts as none."""
    return from_stored(files.read_json_table(_path(root, cell_id)))


def from_stored(stored: Any) -> History:
    try:
        parents = stored.get("parents", {})
        times = {
            group: {
                module: _module_time(seconds, tests, parents.get(group, {}).get(module, 0))
                for module, (seconds, tests) in modules.items()
            }
            for group, modules in stored.get("times", {}).items()
        }
        failed = {test: str(group) for test, group in stored.get("failed", {}).items()}
    except (AttributeError, TypeError, ValueError):
        return History()
    return History(times, failed)


def update_history(root: Path, cell_id: str, change: Callable[[History], History]) -> None:
    """Change the file as it is now, since another run may have ended while this one went on."""
    with contextlib.suppress(OSError):  # a run does not fail for want of its hints
        folder = files.state_folder(root, "history")
        with in_turn(str(folder / ".lock"), _LOCK_SECONDS):
            files.write_json(_path(root, cell_id), as_stored(change(read_history(root, cell_id))))


def as_stored(history: History) -> dict[str, object]:
    """Convert to JSON. A time stays a pair, which is all that earlier releases can read."""
    groups = history.times.items()
    return {
        "times": {name: {path: time[:2] for path, time in own.items()} for name, own in groups},
        "parents": {
            name: {path: time.parents for path, time in own.items() if time.parents}
            for name, own in groups
        },
        "failed": history.failed,
    }
