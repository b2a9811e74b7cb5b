"""Find, describe and end processes through psutil, whose errors never end a run."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import psutil

LINEAGE = "ORCHESTRATOR_LINEAGE"  # marks the processes of a run, and their descendants, as ours
# multiprocessing's helpers and Windows' consoles leave by themselves a moment after their parent.
_HELPER = re.compile(
    r"from \w+\.(resource_tracker|semaphore_tracker|forkserver) import|^conhost\.exe\b"
)


def marked(environ: Mapping[str, str], mark: str) -> dict[str, str]:
    """Add a mark to the others, so that a run inside a test belongs to both runs."""
    return {**environ, LINEAGE: f"{environ.get(LINEAGE, '')} {mark}".strip()}


def lineage(process: psutil.Process) -> str:
    import psutil

    try:
        return process.environ().get(LINEAGE, "")
    except (psutil.Error, OSError):
        return ""


def _command_line(pid: int) -> str:
    import psutil

    with contextlib.suppress(psutil.Error, OSError):
        process = psutil.Process(pid)
        program, *arguments = process.cmdline() or [process.name()]
        return " ".join([os.path.basename(program), *arguments])
    return f"process {pid}"


def described(pids: Iterable[int]) -> list[str]:
    """The command lines that are worth reporting."""
    lines = [line for line in map(_command_line, pids) if not _HELPER.search(line)]
    # On Windows a venv's python starts the real one, with the same arguments.
    return list(dict.fromkeys(lines)) if sys.platform == "win32" else lines


def end(processes: Collection[psutil.Process]) -> list[str]:
    """Kill these and their children. Returns the command lines that are worth reporting."""
    import psutil

    ended: set[psutil.Process] = set()
    lines = []
    for process in processes:
        family = [process]
        with contextlib.suppress(psutil.Error, OSError):
            family += process.children(recursive=True)
        for member in family:
            with contextlib.suppress(psutil.Error, OSError):
                if member not in ended and member.status() != psutil.STATUS_ZOMBIE:
                    ended.add(member)
                    lines += described([member.pid])
                    member.kill()
    with contextlib.suppress(psutil.Error, OSError):
        psutil.wait_procs(list(ended), timeout=2)
    return lines


def _with_mark(mark: str, supervisor: int) -> list[psutil.Process]:
    import psutil

    found = []
    with contextlib.suppress(psutil.Error, OSError):
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                # On Windows, reading variables is reading memory, so strangers are left alone.
                # An orphan keeps its parent's number there.
                may_be_ours = sys.platform != "win32" or process.ppid() == supervisor
                if may_be_ours and mark in lineage(process):
                    found.append(process)
    return found


def end_each(find: Callable[[], Collection[psutil.Process]]) -> list[str]:
    """End what is found, and look again: one may fork while the others are being ended."""
    lines = []
    for _ in range(5):
        if not (found := find()):
            break
        lines += end(found)
    return lines


def end_marked(mark: str, supervisor: int) -> None:
    end_each(lambda: _with_mark(mark, supervisor))
