"""Processes on Windows.

Each worker or command runs in a Job Object of its own, which no descendant can leave. Events stand
in for signals: see `protocol/signals.py`.
"""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
import sys
import time
from collections.abc import Collection
from typing import IO

from orchestrator.protocol.messages import unreachable
from orchestrator.protocol.signals import EVENTS_VARIABLE, REQUESTS
from orchestrator.runner.core.actions import SignalKind
from orchestrator.runner.core.events import ExitStatus
from orchestrator.runner.system import Launch, System, descendants, win32, windows_exits

assert sys.platform == "win32"

_GIL_SECONDS = 0.2  # after that long, a worker that was asked for its stacks is taken to be stuck
_EXIT_SECONDS = 2


class _Family:
    """One process that the run started, with its descendants and its events."""

    def __init__(self, events_prefix: str | None) -> None:
        self.job = win32.Job()
        self.events = {}
        if events_prefix:
            self.events = {request: win32.Event(events_prefix + request) for request in REQUESTS}
        self.abort_at: float | None = None
        self.was_killed = False

    def close(self) -> None:
        self.job.kill(windows_exits.KILLED, _EXIT_SECONDS)
        self.job.close()
        for event in self.events.values():
            event.close()


class Windows(System):
    """The `System` of Windows."""

    def __init__(self) -> None:
        super().__init__()
        self._families: dict[subprocess.Popen[bytes], _Family] = {}
        # Children inherit this. A dialog would hold a crashed process until its time was up.
        self._error_mode = win32.set_error_mode(win32.get_error_mode() | win32.NO_ERROR_DIALOGS)

    def start(self, launch: Launch, log: IO[bytes]) -> subprocess.Popen[bytes]:
        env = {name.upper(): value for name, value in launch.env.items()}  # `Path` replaces `PATH`
        prefix = None
        if launch.is_worker:
            prefix = env[EVENTS_VARIABLE] = f"orchestrator-{os.urandom(8).hex()}-"
        with contextlib.ExitStack() as on_failure:
            family = _Family(prefix)
            on_failure.callback(family.close)
            try:
                process = subprocess.Popen(
                    _command_line(launch),
                    cwd=launch.cwd,
                    env=env,
                    bufsize=0,
                    stdin=subprocess.PIPE if launch.is_worker else subprocess.DEVNULL,
                    stdout=subprocess.PIPE if launch.is_worker else log,
                    stderr=log,
                    # In a group of its own, so that Ctrl-C goes to the supervisor, which decides.
                    creationflags=subprocess.CREATE_NEW_PROCESS_GROUP | win32.CREATE_SUSPENDED,
                )
            except OSError as error:  # Windows does not say what it missed
                missed = launch.command[0] if launch.cwd.is_dir() else str(launch.cwd)
                raise OSError(error.errno, error.strerror, missed) from None
            on_failure.callback(process.kill)
            family.job.adopt(process.pid)
            on_failure.pop_all()
        self._families[process] = family
        return process

    def signal(self, process: subprocess.Popen[bytes], kind: SignalKind) -> None:
        family = self._families.get(process)
        if family is None or process.returncode is not None:
            return
        match kind:
            case "kill":
                family.was_killed = True
                family.job.kill(windows_exits.KILLED)
            case "interrupt" if family.events:
                family.events["interrupt"].set()
            case "interrupt":
                win32.send_ctrl_break(process.pid)
            case "stacks":
                if family.events:
                    family.events["stacks"].set()
                    family.abort_at = time.monotonic() + _GIL_SECONDS
            case _:
                unreachable(kind)

    def tidy(self, living: Collection[int]) -> None:
        for family in list(self._families.values()):
            if family.abort_at is not None and time.monotonic() > family.abort_at:
                family.abort_at = None
                if family.events["stacks"].is_set():
                    family.events["abort"].set()

    def status(self, code: int, log: str = "") -> ExitStatus:
        return windows_exits.status(code, log)

    def end_leftovers(self, name: str, process: subprocess.Popen[bytes]) -> list[str]:
        family = self._families.pop(process, None)
        if family is None:
            return []
        strays = [] if family.was_killed else descendants.described(family.job.living())
        family.close()
        return strays

    def end_all(self) -> None:
        while self._families:
            self._families.popitem()[1].close()
        super().end_all()

    def close(self) -> list[str]:
        win32.set_error_mode(self._error_mode)
        return super().close()


def _command_line(launch: Launch) -> str:
    program, *arguments = launch.command
    if os.path.dirname(program):  # Windows would look from our folder, not from the child's
        program = os.path.normpath(launch.cwd / program)
    if not program.lower().endswith((".bat", ".cmd")):
        return subprocess.list2cmdline([program, *arguments])
    # cmd runs these, and would take `a&b` for two commands.
    line = " ".join(map(_for_batch_file, [program, *arguments]))
    return f'"{os.environ.get("COMSPEC", "cmd.exe")}" /d /v:off /s /c "{line}"'


def _for_batch_file(word: str) -> str:
    if re.search(r"[\r\n]|%.*%", word):
        raise OSError(22, f"cmd would change the argument {word!r} of the batch file")
    return word if re.fullmatch(r"[\w./:\\+-]+", word) else '"' + word.replace('"', '""') + '"'
