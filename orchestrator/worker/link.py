"""The worker's end of the protocol."""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import json
import os
import stat
import sys
from json import loads
from typing import Any, NoReturn

from ..protocol import signals
from ..protocol.masking import without_secrets
from ..protocol.messages import (
    BELL,
    EXIT_CANNOT_WRITE,
    AboutTest,
    Activity,
    Answer,
    Excused,
    Join,
    LeadCommand,
    Peek,
    SuiteNeeds,
    WorkerCommand,
    WorkerConfig,
    WorkerEvent,
)
from ..protocol.outcomes import ProblemKind
from ..protocol.unpatched import Real

_encode = json.JSONEncoder(separators=(",", ":"), default=str).encode


def _leave_the_terminal() -> None:
    """A test that read /dev/tty would be stopped, since the worker is not in the foreground."""
    if sys.platform != "win32":
        with contextlib.suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
            import fcntl
            import termios

            if os.getsid(0) != os.getpid():  # or its whole session would be hung up
                fcntl.ioctl(terminal, termios.TIOCNOTTY)


class Link:
    """Takes the worker's config and commands from standard input, and writes its events."""

    def __init__(self) -> None:
        self._pid = Real.getpid()
        self._commands = os.fdopen(os.dup(0), "rb")
        self._bell = os.dup(1)
        self._log = os.dup(2)
        nothing = os.open(os.devnull, os.O_RDONLY)
        os.dup2(nothing, 0)
        os.close(nothing)
        os.dup2(2, 1)
        _leave_the_terminal()
        faulthandler.enable(self._log)
        signals.listen(self._log)
        self._noticed: set[str] = set()
        self._unanswered = 0
        self.config: WorkerConfig = self._receive()
        flags = os.O_WRONLY | os.O_APPEND | getattr(os, "O_BINARY", 0)
        self._journal = os.open(self.config["events_file"], flags)
        if not stat.S_ISREG(os.fstat(self._log).st_mode):  # a wrapper's pipe
            log = os.open(f"{self.config['files']}.log", flags)
            os.dup2(log, self._log, inheritable=False)
            os.close(log)

    def _receive(self) -> Any:
        line = self._commands.readline()
        if not line:
            Real.exit(1)  # the supervisor is gone
        return loads(line)

    @property
    def is_in_forked_child(self) -> bool:
        return Real.getpid() != self._pid

    def is_told_to_stop(self) -> bool:
        return Real.access(self.config["stop_file"], os.F_OK)

    def emit(self, event: WorkerEvent) -> None:
        if self.is_in_forked_child:
            Real.exit(1)  # a child that a test forked has run on into pytest
        if self.config["secrets"]:
            event = without_secrets(event, self.config["secrets"])
        data = (_encode(event) + "\n").encode()
        try:
            while data:
                data = data[Real.write(self._journal, data) :]
        except OSError:
            Real.exit(EXIT_CANNOT_WRITE)

    def ring(self) -> None:
        try:
            Real.write(self._bell, BELL)
        except OSError:
            Real.exit(1)

    def _request(self, event: WorkerEvent) -> Any:
        self.emit(event)
        self.ring()
        # A time limit's signal may have broken into the wait for an earlier answer.
        self._unanswered += 1
        while self._unanswered:
            reply = self._receive()
            self._unanswered -= 1
        return reply

    def ask(self) -> WorkerCommand:
        command: WorkerCommand = self._request({"e": "ask"})
        return command

    def ask_as_lead(self) -> LeadCommand:
        command: LeadCommand = self._request({"e": "ask"})
        return command

    def confirm(self, question: SuiteNeeds | Join | Peek | Excused) -> bool:
        answer: Answer = self._request(question)
        return answer["yes"]

    def begin(self, activity: Activity, subject: str = "", about: AboutTest | None = None) -> None:
        """Say what to blame if the process dies or hangs from here on."""
        offset = Real.lseek(self._log, 0, os.SEEK_END)
        about = about or {}
        self.emit({"e": "begin", "activity": activity, "subject": subject, "log": offset, **about})

    def give_way(self, reason: str) -> NoReturn:
        """End a process that is still starting, and is not wanted."""
        self.emit({"e": "retire", "reason": reason})
        self.emit({"e": "done"})
        atexit._run_exitfuncs()  # what conftest files have set up as they were imported
        os._exit(0)

    def problem(self, message: str, details: str = "", kind: ProblemKind = "failed") -> None:
        self.emit({"e": "problem", "kind": kind, "message": message, "details": details})

    def notice(self, message: str) -> None:
        if message not in self._noticed:
            self._noticed.add(message)
            self.emit({"e": "notice", "message": message})
