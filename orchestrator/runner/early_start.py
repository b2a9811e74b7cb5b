"""Start the first worker of a repeated command before the supervisor has imported itself.

The worker imports pytest meanwhile, and waits for its config. It is a guess from the last run, so
the run takes it only if it is exactly the process that the run would have started.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence

from orchestrator.runner import spawning

TYPE_CHECKING = False  # importing `typing` would hold the worker up
if TYPE_CHECKING:
    from pathlib import Path
    from typing import Any

    from orchestrator.runner.job import Job
    from orchestrator.runner.system import Launch

STARTS = ".orchestrator/first-workers.json"
_COMMANDS_KEPT = 16


def hash_seed() -> str:
    inherited = os.environ.get("PYTHONHASHSEED", "")
    return inherited if inherited.isdigit() else str(int.from_bytes(os.urandom(4), "big") or 1)


def _version(manifest: str) -> tuple[int, int]:
    """Each build of an environment writes its manifest anew."""
    status = os.stat(manifest)
    return status.st_ino, status.st_ctime_ns


class EarlyStart:
    """Takes a command's folder and its words, of which those before any option count.

    It must be closed.
    """

    def __init__(self, folder: str | Path, words: Sequence[str]) -> None:
        self.mark = spawning.new_mark()
        self._folder = os.fspath(folder)
        self._key = " ".join(itertools.takewhile(lambda word: not word.startswith("-"), words))
        self._hash_seed = hash_seed()
        self._starts: dict[str, Any] = {}
        self._process: subprocess.Popen[bytes] | None = None
        self._cell = ""
        self._has_been_asked = False
        if sys.platform != "win32":
            with contextlib.suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
                with open(os.path.join(folder, STARTS), "rb") as file:
                    self._starts = {**json.load(file)}
                self._spawn(**self._starts[self._key])

    def _spawn(
        self,
        *,
        cell: str,
        name: str,
        command: list[str],
        cwd: str,
        changes: Mapping[str, str | None],
        manifest: str,
    ) -> None:
        changed = {**os.environ, "PYTHONHASHSEED": self._hash_seed, **changes}
        env = {variable: value for variable, value in changed.items() if value is not None}
        self._cell, self._guess = cell, (name, command, cwd, env, _version(manifest))
        env = spawning.marked(env, spawning.mark_of(self.mark, name))
        self._process = spawning.spawn_worker(command, cwd, env, subprocess.STDOUT)

    def hash_seed_of(self, cell: str) -> str | None:
        return self._hash_seed if cell == self._cell else None

    def take(
        self, launch: Launch, job: Job, manifest: Path, secrets: Mapping[str, str]
    ) -> subprocess.Popen[bytes] | None:
        """The early worker, if it is `launch`. The first call is noted for the next run."""
        if self._has_been_asked or sys.platform == "win32":
            return None
        self._has_been_asked = True
        with contextlib.suppress(OSError):
            wanted = (launch.name, launch.command, str(launch.cwd), launch.env)
            is_alive = self._process and self._process.poll() is None
            if is_alive and self._guess == (*wanted, _version(str(manifest))):
                process, self._process = self._process, None
                return process
            self._remember(launch, job, manifest, secrets)
        self.close()
        return None

    def _remember(
        self, launch: Launch, job: Job, manifest: Path, secrets: Mapping[str, str]
    ) -> None:
        from pathlib import Path

        from orchestrator import files

        caller = {**os.environ, "PYTHONHASHSEED": job.hash_seed}
        changes = {
            name: launch.env.get(name)
            for name in {*caller, *launch.env}
            if launch.env.get(name) != caller.get(name)
        }
        if any(secret in (value or "") for value in changes.values() for secret in secrets):
            return
        self._starts.pop(self._key, None)
        self._starts[self._key] = {
            "cell": job.cell.id,
            "name": launch.name,
            "command": launch.command,
            "cwd": str(launch.cwd),
            "changes": changes,
            "manifest": str(manifest),
        }
        # From a subfolder there is no state folder to write into, and none is made.
        files.write_json(
            Path(self._folder, STARTS), dict([*self._starts.items()][-_COMMANDS_KEPT:])
        )

    def close(self) -> None:
        """End the early worker, unless the run has taken it."""
        process, self._process = self._process, None
        if process and sys.platform != "win32":
            with process, contextlib.suppress(OSError):
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
