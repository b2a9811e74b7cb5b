"""A process that waits for the supervisor, and cleans up after it if it was killed."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import orchestrator
from orchestrator.runner.shell.logs import Logs
from orchestrator.runner.system.descendants import end_marked

# It costs one bare interpreter while it waits, and imports only if the supervisor was killed.
_SCRIPT = """
import sys
task = sys.stdin.buffer.read()
if not task.endswith(b"."):
    sys.path[:] = sys.argv[1:]
    from orchestrator.runner.system.janitor import clean_up
    clean_up(task)
"""


class Janitor:
    """Starts the waiting process. The run's mark, logs and secrets reach it through a pipe."""

    def __init__(self, mark: str, logs: Logs) -> None:
        package_parent = os.path.dirname(os.path.dirname(orchestrator.__file__))
        apart: dict[str, Any] = {"start_new_session": True}
        if sys.platform == "win32":  # a hidden console of its own, which Ctrl-C does not reach
            apart = {"creationflags": subprocess.CREATE_NO_WINDOW}
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _SCRIPT, package_parent, *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            **apart,
        )
        self.pid = self._process.pid
        assert self._process.stdin
        task = [mark, os.getpid(), str(logs.folder), str(logs.raw), dict(logs.secrets)]
        self._process.stdin.write(json.dumps(task).encode())
        self._process.stdin.flush()

    def dismiss(self) -> None:
        self._process.communicate(b".")


def clean_up(task: bytes) -> None:
    mark, supervisor, folder, raw, secrets = json.loads(task)
    end_marked(mark, supervisor)
    Logs(Path(folder), secrets, Path(raw)).close()
