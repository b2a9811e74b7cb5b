"""All that differs between operating systems in starting, signalling and ending processes."""

from __future__ import annotations

import abc
import os
import subprocess
import sys
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import IO, NamedTuple

from orchestrator.runner.core.actions import SignalKind
from orchestrator.runner.core.events import ExitStatus
from orchestrator.runner.shell.logs import Logs
from orchestrator.runner.system import descendants
from orchestrator.runner.system.janitor import Janitor


class Launch(NamedTuple):
    """A process to start."""

    name: str
    command: Sequence[str]
    cwd: Path
    env: Mapping[str, str]
    is_worker: bool  # it talks over its standard input and output; else all goes to its log


class System(abc.ABC):
    """Starts a run's processes, and sees to it that none outlives the run."""

    def __init__(self) -> None:
        self._mark = os.urandom(8).hex()
        self._janitor: Janitor | None = None

    @abc.abstractmethod
    def start(self, launch: Launch, log: IO[bytes]) -> subprocess.Popen[bytes]: ...

    @abc.abstractmethod
    def signal(self, process: subprocess.Popen[bytes], kind: SignalKind) -> None: ...

    @abc.abstractmethod
    def status(self, code: int, log: str = "") -> ExitStatus:
        """Explain an exit code. `log` is the process's last output, as a code may say little."""

    @abc.abstractmethod
    def end_leftovers(self, name: str, process: subprocess.Popen[bytes]) -> list[str]:
        """End what an exited process has left running, and return the command lines."""

    @abc.abstractmethod
    def tidy(self, living: Collection[int]) -> None:
        """Do the system's chores. Called often, with the processes that somebody waits for."""

    def _mark_of(self, name: str) -> str:
        """The mark of one worker or command of the run, or of all its builds."""
        return f"{self._mark}/{name}/"

    def for_builds(self, environ: Mapping[str, str]) -> dict[str, str]:
        """Variables under which a build's processes count as this run's."""
        return descendants.marked(environ, self._mark_of("build"))

    def guard(self, logs: Logs) -> None:
        """From now on, clean up even if the supervisor is killed."""
        self._janitor = Janitor(self._mark, logs)

    def end_all(self) -> None:
        descendants.end_marked(self._mark, os.getpid())

    def close(self) -> list[str]:
        """Stop guarding. Returns the command lines of leftovers that belong to no known worker."""
        if self._janitor:
            self._janitor.dismiss()
        return []


def this_system() -> System:
    if sys.platform == "win32":
        from orchestrator.runner.system.windows import Windows

        return Windows()
    else:
        from orchestrator.runner.system.posix import Posix

        return Posix()
