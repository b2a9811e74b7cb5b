"""The supervisor's view of a cell's lead: the pytest that does its whole session's work."""

from __future__ import annotations

import enum
from collections import deque

from orchestrator.matrix.model import Group
from orchestrator.protocol.messages import Join, LeadCommand, LeadTiming, NodeDown, WorkerEvent
from orchestrator.runner.core.actions import Explain, Outbox, Send, Signal
from orchestrator.runner.core.blame import blame, left_behind
from orchestrator.runner.core.cell import CellRun
from orchestrator.runner.core.events import WorkerExited
from orchestrator.runner.core.worker import Worker

_LEAST_SECONDS = 60
_STACK_SECONDS = 0.5


class _Phase(enum.Enum):
    UNSTARTED = enum.auto()
    BUSY = enum.auto()
    WAITING = enum.auto()
    DONE = enum.auto()  # pytest has returned, and the process is yet to end
    TIMED_OUT = enum.auto()
    ENDED = enum.auto()


class Lead:
    """Queues what the lead must hear of the workers, and hands it over as the lead asks."""

    def __init__(self, run: CellRun, finder: Group, outbox: Outbox) -> None:
        self.run = run
        self.name = ""
        self.timing: LeadTiming | None = None  # None while it is not known to be needed
        # With the variables, and the preloaded sanitizer, under which the conftest was imported.
        is_preloaded = finder.sanitizer in ("thread", "address", "undefined")
        self.group = finder._replace(name="lead", wrapper=(), gpus=0, threads=1, exclusive=False)
        if not is_preloaded:
            self.group = self.group._replace(sanitizer="none")
        self._outbox = outbox
        self._phase = _Phase.UNSTARTED
        self._since = outbox.now
        self._commands: deque[LeadCommand] = deque()
        self._feeding: set[str] = set()
        self._joining: dict[str, Worker] = {}
        self._preparing: str | None = None
        self._lost_a_worker = self._is_finishing = False

    @property
    def is_due(self) -> bool:
        return self.timing is not None and self._phase is _Phase.UNSTARTED

    def started(self, name: str) -> None:
        self.name, self._phase, self._since = name, _Phase.BUSY, self._outbox.now

    def expect_reports(self, worker: Worker) -> None:
        self._feeding.add(worker.name)

    def join(self, worker: Worker, event: Join) -> None:
        if self._phase is _Phase.ENDED or not worker.is_joining:
            worker.answer_join(False)
            return
        self.timing = "first"
        self.expect_reports(worker)
        self._joining[worker.name] = worker
        given, conftests = event["input"], event["conftests"]
        self._tell({"do": "node-up", "worker": worker.name, "input": given, "conftests": conftests})

    def worker_ended(self, worker: Worker) -> None:
        self._joining.pop(worker.name, None)
        if worker.name in self._feeding:
            command = NodeDown(do="node-down", worker=worker.name, retried=worker.retried)
            if worker.death:
                command["death"], self._lost_a_worker = worker.death, True
            self._tell(command)

    def wrap_up(self, may_start: bool) -> bool:
        """After the cell's last worker. Returns whether the lead is through."""
        if self._phase is _Phase.UNSTARTED and not self._is_finishing:
            # A worker that had the cell to itself has seen all results, as plain pytest does.
            is_needed = len(self._feeding) > 1 or self._lost_a_worker
            if is_needed and self.run.tally.done and self.run.pytest_options:
                self.timing = self.timing or "last"
        if self._phase is _Phase.UNSTARTED and not (self.timing and may_start):
            self._phase = _Phase.ENDED
        if not self._is_finishing:
            self._is_finishing = True
            self._tell(
                {"do": "finish", "whole": self.run.ran_everything and not self._lost_a_worker}
            )
        return self._phase is _Phase.ENDED

    def _tell(self, command: LeadCommand) -> None:
        self._commands.append(command)
        self._send_next()

    def _send_next(self) -> None:
        if self._phase is _Phase.WAITING and self._commands:
            command = self._commands.popleft()
            self._preparing = command["worker"] if command["do"] == "node-up" else None
            self._phase, self._since = _Phase.BUSY, self._outbox.now
            self._outbox.add(Send(self.name, command))

    def hear(self, event: WorkerEvent) -> None:
        if event["e"] == "ask":
            if worker := self._joining.pop(self._preparing or "", None):
                worker.answer_join(True)
            self._phase = _Phase.WAITING
            self._send_next()
        elif event["e"] == "abort":
            self.run.problem(event["message"], event["kind"])
            self.run.stop()
        elif event["e"] == "done":
            self._phase = _Phase.DONE

    def _time_limit(self) -> float:
        return max(self.group.timeout, _LEAST_SECONDS)

    def enforce_time_limit(self) -> None:
        age = self._outbox.now - self._since
        if self._phase is _Phase.TIMED_OUT and age > self._time_limit() + _STACK_SECONDS:
            self._outbox.add(Signal(self.name, "kill"))
        elif self._phase in (_Phase.BUSY, _Phase.DONE) and age > self._time_limit():
            self._phase = _Phase.TIMED_OUT
            self._outbox.add(Signal(self.name, "stacks"))

    def exited(self, end: WorkerExited) -> None:
        is_orderly = self._phase is _Phase.DONE and end.status.kind == "success"
        timeout = None
        if self._phase is _Phase.TIMED_OUT:
            timeout = f"timed out after {self._time_limit():g} s"
        text = "finished" if is_orderly else timeout or end.status.text
        self._outbox.add(Explain(self.name, f"ended: {text}"))
        self.run.note({"e": "worker", "worker": self.name, "ended": self._outbox.now, "exit": text})
        if end.strays:
            self.run.notice(left_behind("the lead", end.strays))
        if is_orderly:
            self._end()
        else:
            result = blame(
                "shutdown" if self._is_finishing else "start-up", end, timeout, ""
            ).result
            self.fail(result["message"].replace("a worker", "the lead", 1), result["details"])

    def fail(self, message: str, details: str = "") -> None:
        self.run.note({"e": "problem", "kind": "failed", "message": message, "details": details})
        self.run.stop()
        self._end()

    def _end(self) -> None:
        self._phase = _Phase.ENDED
        while self._joining:
            self._joining.popitem()[1].answer_join(False)
