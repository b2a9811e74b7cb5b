"""The supervisor's view of one pytest process or command: what it is doing, and how it ends."""

from __future__ import annotations

import enum
from collections.abc import Mapping

from orchestrator.protocol.messages import Begin, Command, WorkerEvent, unreachable
from orchestrator.protocol.outcomes import ProblemKind, Result
from orchestrator.record.events import SupervisorEvent
from orchestrator.runner.core.actions import Explain, Note, Outbox, Send, Signal, StartWorker
from orchestrator.runner.core.blame import Blame, Doing, blame, judge_command, left_behind
from orchestrator.runner.core.events import WorkerExited

# A `timeout` of a second or two suits a test, but not starting Python and importing a suite.
_LEAST_SECONDS: Mapping[Doing, float] = {
    "launch": 60,
    "start-up": 10,
    "import": 10,
    "shutdown": 10,
    "idle": 60,
}
_LEAST_SECONDS_OF_A_LEAD = 60
_STACK_SECONDS = 0.5
_STACK_SECONDS_OF_A_COMMAND = 2  # its launcher has to pass them on
_NOTHING = Begin(e="begin", activity="start-up", subject="", log=0)


class _Phase(enum.Enum):
    BUSY = enum.auto()
    WAITING = enum.auto()  # for a command
    JOINING = enum.auto()  # a worker waits for its cell's lead, or the lead for its first worker
    LEAVING = enum.auto()
    DONE = enum.auto()  # pytest has returned, and the process is yet to end
    TIMED_OUT = enum.auto()
    INTERRUPTED = enum.auto()  # whatever it was doing is not to blame


class Worker:
    """Follows one process, talks to it and times it. It changes nothing but itself."""

    def __init__(self, start: StartWorker, outbox: Outbox) -> None:
        self.name = start.worker
        self.cell = start.cell
        self.group = start.group
        self.role = start.role
        self.slot = start.slot
        self.is_surplus = False  # its suite allows fewer workers than had started
        self.tests_run = self.red_results = 0
        self.retried: list[str] = []  # pytest's ids of its failures that get another attempt
        self.has_all_tests = False
        self.is_spoilt = False  # by copies that were stopped halfway
        self.death: str | None = None  # how it ended, unless that was in good order
        self._outbox = outbox
        self._phase = _Phase.BUSY
        self._launched = self._since = outbox.now
        self._doing: Doing = "test" if start.role == "command" else "launch"
        self._begun = _NOTHING
        self._failures_of_test = ""
        self._is_final = False
        self._timed_out_at = self._limit_passed = 0.0
        self._exit = "finished"  # for the record

    @property
    def is_waiting(self) -> bool:
        return self._phase is _Phase.WAITING

    @property
    def is_joining(self) -> bool:
        return self._phase is _Phase.JOINING

    @property
    def is_leaving(self) -> bool:
        return self._phase not in (_Phase.BUSY, _Phase.WAITING, _Phase.JOINING)

    @property
    def is_interrupted(self) -> bool:
        return self._phase is _Phase.INTERRUPTED

    @property
    def is_in_a_test(self) -> bool:
        return self._doing == "test"

    @property
    def age(self) -> float:
        """Seconds since the worker's launch, less any wait for the lead."""
        return self._outbox.now - self._launched

    @property
    def seconds_on_this(self) -> float:
        """Seconds since the worker began what it is doing."""
        return self._outbox.now - self._since

    @property
    def subject(self) -> str:
        """The module or the test that the worker has last begun."""
        return self._begun["subject"]

    def _now_doing(self, doing: Doing) -> None:
        self._doing, self._since = doing, self._outbox.now

    def _advance(self, phase: _Phase) -> None:
        if not self.is_interrupted:
            self._phase = phase

    def _note(self, event: SupervisorEvent) -> None:
        self._outbox.add(Note(self.cell, event))

    def note_problem(self, message: str, details: str, kind: ProblemKind = "failed") -> None:
        self._note(
            {
                "e": "problem",
                "kind": kind,
                "message": message,
                "details": details,
                "worker": self.name,
            }
        )

    def hear(self, event: WorkerEvent) -> None:
        match event["e"]:
            case "begin":
                self._begun, self._failures_of_test, self._is_final = event, "", False
                self._now_doing(event["activity"])
            case "join" if self.is_interrupted:
                self.answer(False)
            case "join":
                self._phase, self._since = _Phase.JOINING, self._outbox.now
            case "ready":
                self.has_all_tests = event.get("has_all_tests", False)
                self._note({"e": "worker", "worker": self.name, "ready": self._outbox.now})
                self._now_doing("idle")
            case "ask":
                self._now_doing("idle")
                if self.is_interrupted:
                    self._outbox.add(Send(self.name, {"do": "exit"}))
                self._advance(_Phase.WAITING)
            case "collected" | "once":
                self._now_doing("idle")
            case "failing":
                self._failures_of_test += event["details"] + "\n\n"
            case "final":
                self._is_final = event["is_on"]
            case "expired":
                if self._phase in (_Phase.BUSY, _Phase.LEAVING):
                    self._time_out(event["seconds"])
            case "result":
                if event["last"]:
                    self._now_doing("idle")
            case "late":
                self.red_results += 1
            case "retire":
                self._leave(event["reason"], exit=event["reason"])
            case "abort":
                self._leave(event["message"], exit=event["message"])
                self._now_doing("idle")
            case "done":
                self._advance(_Phase.DONE)
                self._doing = "shutdown"
            case "needs" | "peek" | "excused":
                pass  # its cell answers these
            case "facts" | "warning" | "problem" | "notice" | "coverage" | "summary" | "property":
                pass  # these are for the record alone
            case _:
                unreachable(event)

    def answer(self, yes: bool) -> None:
        """Answer a question other than `ask`."""
        if self.is_joining:
            self._launched += self.seconds_on_this  # the next worker will not wait as long
            self._phase, self._since = _Phase.BUSY, self._outbox.now
        self._outbox.add(Send(self.name, {"do": "answer", "yes": yes}))

    def send(self, command: Command) -> None:
        """Answer an `ask` with work."""
        self._phase, self._since = _Phase.BUSY, self._outbox.now
        self._outbox.add(Send(self.name, command))

    def dismiss(self, reason: str, exit: str = "finished") -> None:
        """Answer an `ask` with the order to end. `exit` is the record's word for that end."""
        self.send({"do": "exit"})
        self._leave(reason, exit)

    def _leave(self, reason: str, exit: str) -> None:
        self._exit = exit
        self._advance(_Phase.LEAVING)
        self._outbox.add(Explain(self.name, f"leaves: {reason}"))

    def interrupt(self) -> None:
        if self.is_waiting:
            self.dismiss("the run is stopping")
        elif self.is_joining:
            self.answer(False)
        elif self._phase is _Phase.TIMED_OUT:
            return  # its test hung before the run was stopped
        else:
            self._outbox.add(Signal(self.name, "interrupt"))
        self._phase = _Phase.INTERRUPTED

    def _time_limit(self) -> float:
        if self.role == "lead":
            return max(self.group.timeout, _LEAST_SECONDS_OF_A_LEAD)
        from_marker = self._begun.get("timeout", 0) if self.is_in_a_test else 0
        return max(self.group.timeout, from_marker, _LEAST_SECONDS.get(self._doing, 0))

    def enforce_time_limit(self) -> None:
        now = self._outbox.now
        if self._phase is _Phase.TIMED_OUT:
            grace = _STACK_SECONDS_OF_A_COMMAND if self.role == "command" else _STACK_SECONDS
            if now > self._timed_out_at + grace:
                self._outbox.add(Signal(self.name, "kill"))
        elif self.is_waiting or self.is_joining or self.is_interrupted:
            return
        elif self.seconds_on_this > self._time_limit():
            self._time_out(self._time_limit())

    def _time_out(self, limit: float) -> None:
        self._phase, self._limit_passed = _Phase.TIMED_OUT, limit
        self._timed_out_at = self._outbox.now
        self._outbox.add(Signal(self.name, "stacks"))

    def of_the_running_test(self, result: Result) -> Result:
        """Fill in a result that the worker could not report, from the test's `begin`."""
        result = {**result, "seconds": round(self.seconds_on_this, 3), "worker": self.name}
        result["threads"] = self._begun.get("threads", 1)
        if self._is_final:
            result["final"] = True
        if "nodeid" in self._begun:
            result["nodeid"] = self._begun["nodeid"]
        if self._begun.get("shared_fixtures"):
            result["shared_fixtures"] = self._begun["shared_fixtures"]
        return result

    def exited(self, end: WorkerExited) -> Blame | None:
        """Note the exit in the record, and say what is to blame for it."""
        is_orderly = self._phase is _Phase.DONE and end.status.kind == "success"
        timeout = None
        if self._phase is _Phase.TIMED_OUT:
            timeout = f"timed out after {self._limit_passed:g} s"
        if not is_orderly:
            self.death = "interrupted" if self.is_interrupted else timeout or end.status.text
        exit = self.death or self._exit
        self._outbox.add(Explain(self.name, f"ended: {exit}"))
        if end.strays:
            self._note({"e": "worker", "worker": self.name, "strays": list(end.strays)})
        self._note({"e": "worker", "worker": self.name, "ended": self._outbox.now, "exit": exit})
        if end.report and (self.is_interrupted or not self.is_in_a_test):
            self.note_problem(end.report.outside_any_test, end.report.text)
        if self.is_interrupted:
            return None
        if end.strays:
            self._note({"e": "notice", "message": left_behind(f"worker {self.name}", end.strays)})
        if is_orderly:
            return None
        if self.role == "command":
            return Blame("test", judge_command(end, timeout), tries=1)
        who = "the lead" if self.role == "lead" else "a worker"
        return blame(self._doing, end, timeout, self._failures_of_test, who)
