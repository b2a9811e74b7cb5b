"""What the pytest processes of one cell share, and the folders in which they meet."""

from __future__ import annotations

import contextlib
import hashlib
import os
from pathlib import Path

from orchestrator.protocol.messages import BASETEMP_NOTE, Session
from orchestrator.runner.core.actions import StartWorker
from orchestrator.runner.shell.logs import Logs

_FOLDER = ".sessions"


def session_of(start: StartWorker, run_uid: str, logs: Logs, is_one_of_several: bool) -> Session:
    uid = hashlib.sha256(ascii((run_uid, start.cell)).encode()).hexdigest()[:32]
    return Session(
        cell=start.cell,
        uid=uid,
        folder=str(logs.raw / _FOLDER / uid[:8]),
        is_one_of_several=is_one_of_several,
        has_lead=start.lead == "first",
        has_one_worker=start.has_one_worker,
    )


def clear(logs: Logs) -> None:
    """When the run ends. From now on pytest may delete the cells' temporary folders as old."""
    folder = logs.raw / _FOLDER
    if folder.exists():
        import shutil

        for note in folder.glob(f"*/{BASETEMP_NOTE}"):
            with contextlib.suppress(OSError):
                Path(os.fsdecode(note.read_bytes()), ".lock").unlink()
        shutil.rmtree(folder, ignore_errors=True)
