"""All that differs between operating systems in starting, signalling and ending processes."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import IO, NamedTuple, Protocol

from orchestrator.runner.core.actions import SignalKind
from orchestrator.runner.core.events import ExitStatus
from orchestrator.runner.shell.logs import Logs


class Launch(NamedTuple):
    """A process to start."""

    name: str
    command: Sequence[str]
    cwd: Path
    env: Mapping[str, str]
    is_worker: bool  # it talks over its standard input and output; else all goes to its log


class System(Protocol):
    """Starts a run's processes, and sees to it that none outlives the run."""

    def start(self, launch: Launch, log: IO[bytes]) -> subprocess.Popen[bytes]: ...

    def signal(self, process: subprocess.Popen[bytes], kind: SignalKind) -> None: ...

    def status(self, code: int, log: str = "") -> ExitStatus:
        """`log` is the end of what the process wrote, for systems whose codes say too little."""

    def end_leftovers(self, name: str, process: subprocess.Popen[bytes]) -> list[str]:
        """After a process has exited. Returns the command lines of what it had left running."""

    def for_builds(self, environ: Mapping[str, str]) -> dict[str, str]:
        """Variables under which a build's processes count as this run's."""

    def guard(self, logs: Logs) -> None:
        """From now on, clean up even if the supervisor is killed."""

    def tidy(self, living: Collection[int]) -> None:
        """Called often, with the processes that somebody waits for."""

    def end_all(self) -> None: ...

    def close(self) -> list[str]:
        """Returns the command lines of leftovers that no worker could be named for."""


def this_system() -> System:
    mark = os.urandom(8).hex()
    if sys.platform == "win32":
        from orchestrator.runner.system.windows import Windows

        return Windows(mark)
    else:
        from orchestrator.runner.system.posix import Posix

        return Posix(mark)
