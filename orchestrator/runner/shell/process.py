"""The supervisor's end of one worker process: its pipes and its files."""

from __future__ import annotations

import contextlib
import json
import threading

from orchestrator.protocol.masking import masked
from orchestrator.protocol.messages import BELL, Command, WorkerConfig, WorkerEvent
from orchestrator.protocol.unpatched import read_file
from orchestrator.runner.core.actions import SignalKind, StartWorker
from orchestrator.runner.core.events import WorkerExited
from orchestrator.runner.shell.context import Context
from orchestrator.runner.shell.logs import read_bounded
from orchestrator.runner.system import Launch

_PIPE_NEVER_BLOCKS = 4096


class WorkerProcess:
    """Starts a worker, sends it commands and reads its events. Its threads wake the supervisor."""

    def __init__(self, start: StartWorker, launch: Launch, context: Context) -> None:
        self.start = start
        self._system, self._logs, self._inbox = context.system, context.logs, context.inbox
        self._log = self._logs.log(start.worker)
        self._log_offset = 0  # the log's size when the worker last began something
        self._events = self._logs.events(start.worker).open("w+b", buffering=0)
        self._shown_up_to: int | None = None  # in the log, from its `ready` on, under -s
        self._shown_until: int | None = None  # what follows is pytest's summary of one worker
        self._unparsed = b""
        self._heard_up_to: int | None = None  # set once it has timed out
        self.exit_code: int | None = None
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self._events.close)
            # Windows has no appending across processes, so we and the worker share one position.
            self._open_log = on_failure.enter_context(self._log.open("ab", buffering=0))
            self._process = self._system.start(launch, self._open_log)
            on_failure.pop_all()
        self.pid = self._process.pid
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()
        threading.Thread(target=self._wait, daemon=True).start()

    def _listen(self) -> None:
        if not self._process.stdout:
            return
        with self._process.stdout as pipe:
            while data := pipe.read(1 << 16):
                if text := data.replace(BELL, b""):  # a wrapper's own output
                    with contextlib.suppress(OSError, ValueError):
                        self._open_log.write(text)
                self._inbox.post()

    def _wait(self) -> None:
        # Not the end of the pipe: a grandchild may hold that open.
        self.exit_code = self._process.wait()
        self._inbox.post()

    def send(self, message: WorkerConfig | Command) -> None:
        data = (json.dumps(message) + "\n").encode()
        if len(data) <= _PIPE_NEVER_BLOCKS:
            self._write(data)
        else:
            threading.Thread(target=self._write, args=[data], daemon=True).start()

    def _write(self, data: bytes) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError, ValueError):  # its death is noticed by `_wait`
            while data:
                data = data[self._process.stdin.write(data) :]

    def new_events(self) -> list[WorkerEvent]:
        data = self._events.read()
        if not data:
            return []
        if self._heard_up_to is not None:  # the signal for its stacks has ended the hang
            self.signal("kill")
            return []
        whole, _, self._unparsed = (self._unparsed + data).rpartition(b"\n")
        events: list[WorkerEvent] = json.loads(b"[" + whole.replace(b"\n", b",") + b"]")
        begun = (event["log"] for event in reversed(events) if event["e"] == "begin")
        self._log_offset = next(begun, self._log_offset)
        for event in events:
            if event["e"] == "ready" and event["options"].get("uncaptured"):
                self._shown_up_to = self._log.stat().st_size
            elif event["e"] == "begin" and event["activity"] == "shutdown":
                self._shown_until = event["log"]
        return events

    def new_output(self) -> str:
        """Under `-s`, the whole lines printed since the last call, or all once it has ended."""
        if self._shown_up_to is None:
            return ""
        data = read_file(str(self._log), self._shown_up_to)
        if self._shown_until is not None:
            data = data[: max(0, self._shown_until - self._shown_up_to)]
        elif self.exit_code is None:
            data = data[: data.rfind(b"\n") + 1]
        self._shown_up_to += len(data)
        return masked(data.decode(errors="replace"), self._logs.secrets)

    def signal(self, kind: SignalKind) -> None:
        if kind == "stacks":
            self._heard_up_to = self._events.tell() - len(self._unparsed)
        self._system.signal(self._process, kind)

    def conclude(self) -> WorkerExited:
        """Clean up after the exit and describe it. Call this after reading the last events."""
        strays = self._system.end_leftovers(self.start.worker, self._process)
        self._listener.join(0.5)
        self._open_log.close()
        if self._process.stdin:
            self._process.stdin.close()
        with self._events, contextlib.suppress(OSError):
            if self._heard_up_to is not None:  # so that a replay of the journal agrees
                self._events.truncate(self._heard_up_to)
        log = read_bounded(self._log, self._log_offset)
        return WorkerExited(
            self.start.worker,
            self._system.status(self.exit_code or 0, log),
            log,
            self._logs.captured_output(self.start.worker),
            self._logs.shortened(strays),
        )
