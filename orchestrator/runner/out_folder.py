"""The folder that a run writes to."""

from __future__ import annotations

import json
import os
import time
from pathlib import Path

from orchestrator import files
from orchestrator.errors import UsageError
from orchestrator.record.journal import JOURNAL, WORKERS

REPORT_FILES = ("report.json", "junit.xml", "report.html")


def claim_folder(root: Path, out: Path | None) -> Path:
    """Make a new folder for a run's files, or clear `out` of what an earlier run wrote."""
    if out is None:
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
        folder = files.state_folder(root, "runs", name)
    else:
        folder = out.absolute()
        if folder.exists() and not folder.is_dir():
            raise UsageError(f"--out {out}: is a file; name a folder")
        folder.mkdir(parents=True, exist_ok=True)
        _clear_earlier_run(folder)
    files.mark_in_use(folder)
    return folder


def is_our_journal(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            first = json.loads(file.readline(1000))
    except (OSError, ValueError):
        return False
    return isinstance(first, dict) and first.keys() == {"e", "version", "started"}


def _clear_earlier_run(folder: Path) -> None:
    if files.is_in_use(folder):
        raise UsageError(f"--out {folder}: another run is writing there; name another folder")
    workers, journal = folder / WORKERS, folder / JOURNAL
    if not is_our_journal(journal):
        if workers.is_file() or any(workers.glob("*")):
            raise UsageError(f"--out {folder}: holds a {WORKERS}/ that no run made; name another")
        if journal.exists() and journal.stat().st_size:
            raise UsageError(f"--out {folder}: holds a {JOURNAL} that no run made; name another")
    elif workers.is_dir():
        files.remove_tree(workers)
    for name in REPORT_FILES:  # a killed run must not leave the last one's green behind
        (folder / name).unlink(missing_ok=True)
