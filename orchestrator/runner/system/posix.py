"""Processes on Linux and macOS.

A descendant is known by a variable that it inherits, or by its process group. One that sheds both
is still found on Linux, where the supervisor adopts its run's orphans.
"""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Collection, Mapping
from typing import IO, TYPE_CHECKING, Any

from orchestrator.protocol.messages import STACKS_SIGNAL
from orchestrator.runner.core.actions import SignalKind
from orchestrator.runner.core.events import ExitStatus
from orchestrator.runner.shell.logs import Logs
from orchestrator.runner.system import Launch, System, descendants

if TYPE_CHECKING:
    import psutil

assert sys.platform != "win32"

_PR_SET_CHILD_SUBREAPER = 36
_ABORT_SECONDS = 1
_SIGNALS: Mapping[SignalKind, int] = {
    "stacks": getattr(signal, STACKS_SIGNAL),
    "interrupt": signal.SIGINT,
    "kill": signal.SIGKILL,
}


class Posix(System):
    """The `System` of Linux and macOS."""

    def __init__(self) -> None:
        super().__init__()
        self._is_adopting = False
        self._children_before: set[int] = set()

    def start(self, launch: Launch, log: IO[bytes]) -> subprocess.Popen[bytes]:
        # Out of our process group, so that Ctrl-C goes to the supervisor, which decides.
        apart: dict[str, Any] = {"start_new_session": True}
        env = descendants.marked(launch.env, self._mark_of(launch.name))
        if launch.is_worker:  # it leads no session, because a test's `os.setpgrp()` would then fail
            has_group_option = sys.version_info >= (3, 11)
            apart = {"process_group": 0} if has_group_option else {"preexec_fn": os.setpgrp}
        else:
            env.setdefault("PYTHONFAULTHANDLER", "1")  # for its stacks, if it crashes or hangs
        return subprocess.Popen(
            launch.command,
            cwd=launch.cwd,
            env=env,
            bufsize=0,
            stdin=subprocess.PIPE if launch.is_worker else subprocess.DEVNULL,
            stdout=subprocess.PIPE if launch.is_worker else log,
            stderr=log,
            **apart,
        )

    def signal(self, process: subprocess.Popen[bytes], kind: SignalKind) -> None:
        if process.returncode is None and kind == "stacks" and process.stdin is None:
            _abort_pythons(process.pid)  # a command, which does not know our signal
        elif process.returncode is None:
            try:
                os.killpg(process.pid, _SIGNALS[kind])
            except OSError:  # it has joined another process group
                with contextlib.suppress(OSError):
                    os.kill(process.pid, _SIGNALS[kind])

    def status(self, code: int, log: str = "") -> ExitStatus:
        if code >= 0:
            return ExitStatus("error" if code else "success", f"exit code {code}")
        try:
            name = signal.Signals(-code).name
        except ValueError:
            name = f"signal {-code}"
        return ExitStatus("killed" if name == "SIGKILL" else "crash", name)

    def guard(self, logs: Logs) -> None:
        super().guard(logs)
        self._is_adopting = _adopt_orphans(True)
        self._children_before = {
            child.pid
            for child in self._candidates()
            if self._mark not in descendants.lineage(child)
        }

    def _candidates(self) -> list[psutil.Process]:
        """The processes that may be leftovers: our children if we adopt orphans, else all."""
        import psutil

        try:
            if sys.platform == "linux" and self._is_adopting:
                # This fails if there is no child at all, and that saves a look at every process.
                os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            return psutil.Process().children() if self._is_adopting else [*psutil.process_iter()]
        except (psutil.Error, OSError):
            return []

    def end_leftovers(self, name: str, process: subprocess.Popen[bytes]) -> list[str]:
        mark = self._mark_of(name)

        def is_leftover(child: psutil.Process) -> bool:
            return _group_of(child.pid) == process.pid or mark in descendants.lineage(child)

        return descendants.end_each(lambda: list(filter(is_leftover, self._candidates())))

    def _is_anothers(self, pid: int) -> bool:
        """Whether a child belongs to the program that hosts the run, such as nox."""
        return pid in self._children_before or _group_of(pid) == os.getpgrp()

    def tidy(self, living: Collection[int]) -> None:
        """Reap adopted orphans that have exited, since a test may wait for one to go."""
        if sys.platform != "linux" or not self._is_adopting:
            return
        with contextlib.suppress(OSError):
            while exited := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                if exited.si_pid in living or self._is_anothers(exited.si_pid):
                    return  # somebody else waits for this child
                os.waitpid(exited.si_pid, 0)

    def close(self) -> list[str]:
        ended = super().close()
        if self._is_adopting:
            of_a_build = self._mark_of("build")  # such as a compiler's cache server
            orphans = [
                child
                for child in self._candidates()
                if not self._is_anothers(child.pid) and of_a_build not in descendants.lineage(child)
            ]
            ended = descendants.end(orphans)
            _adopt_orphans(False)
        return ended


def _abort_pythons(pid: int) -> None:
    """Have each Python among a process and its descendants write its stacks and end.

    All are stopped meanwhile, or a launcher would kill the other ranks at the first one's death,
    and their stacks would be mixed up.
    """
    import psutil

    family: list[psutil.Process] = []
    with contextlib.suppress(psutil.Error, OSError):
        family = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    for member in family:
        with contextlib.suppress(psutil.Error, OSError):
            member.suspend()
    deadline = time.monotonic() + _ABORT_SECONDS
    for member in reversed(family):
        with contextlib.suppress(psutil.Error, OSError):
            if os.path.basename(member.exe()).lower().startswith("python"):
                if sys.platform == "linux":
                    member.rlimit(psutil.RLIMIT_CORE, (0, 0))
                member.send_signal(signal.SIGABRT)
                member.resume()
                while member.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                    time.sleep(0.002)
    for member in family:
        with contextlib.suppress(psutil.Error, OSError):
            member.resume()


def _group_of(pid: int) -> int | None:
    try:
        return os.getpgid(pid)
    except OSError:
        return None


def _adopt_orphans(adopt: bool) -> bool:
    if sys.platform != "linux":
        return False
    import ctypes

    return not ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, int(adopt), 0, 0, 0)
