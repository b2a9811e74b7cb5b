"""The supervisor's view of one worker: what it is doing, and how it ends."""

from __future__ import annotations

import enum
from collections.abc import Mapping

from orchestrator.protocol.messages import (
    Abort,
    Attempt,
    Begin,
    Collected,
    CollectModule,
    Command,
    RunTests,
    WorkerEvent,
    unreachable,
)
from orchestrator.protocol.outcomes import FAILING, ProblemKind, Result
from orchestrator.runner.core.actions import Explain, Outbox, Role, Send, Signal
from orchestrator.runner.core.blame import Doing, blame, judge_command, left_behind
from orchestrator.runner.core.cell import CellRun
from orchestrator.runner.core.events import WorkerExited
from orchestrator.runner.core.planning import routing
from orchestrator.runner.core.scheduling.assignment import Assignment, Batch, Dismissal, Import
from orchestrator.runner.core.scheduling.queue import BATCH_SECONDS, GroupQueue

# A `timeout` of a second or two suits a test, but not starting Python and importing a suite.
_LEAST_SECONDS: Mapping[Doing, float] = {
    "launch": 60,
    "start-up": 10,
    "import": 10,
    "shutdown": 10,
    "idle": 60,
}
_STACK_SECONDS = 0.5
_NOTHING = Begin(e="begin", activity="start-up", subject="", log=0)


class WorkerPhase(enum.Enum):
    """Where a worker is in its life."""

    BUSY = enum.auto()
    WAITING = enum.auto()  # for a command
    JOINING = enum.auto()  # waiting for its cell's lead
    LEAVING = enum.auto()
    DONE = enum.auto()  # pytest has returned, and the process is yet to end
    TIMED_OUT = enum.auto()
    INTERRUPTED = enum.auto()  # whatever it was doing is not to blame


class Worker:
    """Takes one worker's events, answers its `ask`, and settles what it leaves when it ends."""

    def __init__(
        self, name: str, slot: int, role: Role, run: CellRun, queue: GroupQueue, outbox: Outbox
    ) -> None:
        self.name = name
        self.slot = slot
        self.run = run
        self.queue = queue
        self.group = queue.group
        self.phase = WorkerPhase.BUSY
        self.retried: list[str] = []  # pytest's ids of its failures that get another attempt
        self.death: str | None = None
        self._has_all_tests = False
        self._role = role
        self._outbox = outbox
        self._assignment = Assignment(queue)
        self._launched = self._since = outbox.now
        self._doing: Doing = "launch"
        self._begun = _NOTHING
        self._failures_of_test = ""
        self._tests_run = self._red_results = 0
        self._timed_out_at = 0.0
        self._exit = "finished"  # for the record
        if role == "command":
            self._assignment.take_command()
            self._doing = "test"

    @property
    def is_leaving(self) -> bool:
        return self.phase not in (WorkerPhase.BUSY, WorkerPhase.WAITING, WorkerPhase.JOINING)

    @property
    def is_joining(self) -> bool:
        return self.phase is WorkerPhase.JOINING

    @property
    def is_starting(self) -> bool:
        """It has had no work yet, and will take some."""
        return self._assignment.module is None and not self.is_leaving

    @property
    def holds_work(self) -> bool:
        return self._assignment.holds_work

    @property
    def is_about_to_share(self) -> bool:
        """It imports a module whose tests the other workers of its group may help with."""
        return self._assignment.shares_modules and self._assignment.holds_work

    @property
    def has_run_a_test(self) -> bool:
        return self._tests_run > 0

    def running_test(self) -> tuple[str, float] | None:
        """Its module, and its age."""
        if self._doing != "test" or self._assignment.module is None:
            return None
        return self._assignment.module, self._own_seconds(self._outbox.now - self._since)

    def _own_seconds(self, seconds: float) -> float:
        """A worker's first test also pays for what all of them use, such as a CUDA context."""
        if self._tests_run:
            return seconds
        shared = self.queue.timing.start_seconds + self.queue.timing.context_wait
        return max(0.0, seconds - shared)

    def _now_doing(self, doing: Doing) -> None:
        self._doing, self._since = doing, self._outbox.now

    def _advance(self, phase: WorkerPhase) -> None:
        if self.phase is not WorkerPhase.INTERRUPTED:
            self.phase = phase

    def hear(self, event: WorkerEvent) -> None:
        match event["e"]:
            case "begin":
                self._begun, self._failures_of_test = event, ""
                self._now_doing(event["activity"])
            case "needs":
                self.run.take_needs(event)
            case "join":
                self._since = self._outbox.now
                if self.phase is WorkerPhase.INTERRUPTED:
                    self._send({"do": "answer", "yes": False})
                else:
                    self.phase = WorkerPhase.JOINING
            case "peek":
                self._outbox.add(Send(self.name, {"do": "answer", "yes": self._may_get_more()}))
            case "ready":
                self._has_all_tests = event.get("has_all_tests", False)
                self.queue.timing.note_start(self._outbox.now - self._launched)
                self.run.note({"e": "worker", "worker": self.name, "ready": self._outbox.now})
                self.run.discovered(self.queue, event)
                self._now_doing("idle")
            case "ask":
                self._assignment.take_back_batch()
                self._now_doing("idle")
                if self.phase is WorkerPhase.INTERRUPTED:
                    self._send({"do": "exit"})
                else:
                    self.phase = WorkerPhase.WAITING
            case "collected":
                self._hear_collected(event)
                self._now_doing("idle")
            case "failing":
                self._failures_of_test += event["details"] + "\n\n"
            case "result":
                self._hear_result(event)
            case "late":
                self.run.tally.count_failure()
                self._red_results += 1
            case "retire":
                self._leave(event["reason"])
                self._exit = event["reason"]
            case "abort":
                self._abort(event)
            case "done":
                self._advance(WorkerPhase.DONE)
                self._doing = "shutdown"
            case "facts" | "warning" | "problem" | "notice" | "coverage" | "summary":
                pass  # these are for the record alone
            case _:
                unreachable(event)

    def answer_join(self, is_prepared: bool) -> None:
        if self.is_joining:
            self._launched += self._outbox.now - self._since  # the next will not wait as long
            self.phase = WorkerPhase.BUSY
            self._send({"do": "answer", "yes": is_prepared})

    def _hear_collected(self, event: Collected) -> None:
        module, tests, own = event["module"], event["tests"], self.group.name
        planned = self.run.planner.collected(self.queue, event)
        is_foreign = (
            not (self._has_all_tests or own in tests.values())
            and routing.candidates(self.run.cell, module)[-1] != own
        )
        self._assignment.imported(module, set(tests), planned, is_foreign)

    def _may_get_more(self) -> bool:
        return self._assignment.may_get_more(self.run.may_get_work(self.queue))

    def _hear_result(self, result: Attempt) -> None:
        if not result["last"]:
            return
        timing, seconds = self.queue.timing, self._own_seconds(result["seconds"])
        if seconds or self._tests_run:
            ran_child = result.get("ran_child", False)
            timing.note_result(self._assignment.module or "", seconds, ran_child)
        starts_worth = result["seconds"] / max(timing.start_seconds, 0.05)
        failed = result["outcome"] in FAILING
        self.queue.restarts.note_result(failed, starts_worth, not self._tests_run)
        self._settle(self._assignment.finish_test(), result)
        self._now_doing("idle")

    def _settle(self, test_id: str, result: Result) -> None:
        self._tests_run += 1
        if not self.run.finished(self.queue, test_id, result):
            self.retried.append(result.get("nodeid", test_id))
        elif result["outcome"] in FAILING:
            self._red_results += 1

    def _abort(self, event: Abort) -> None:
        if self.phase is not WorkerPhase.INTERRUPTED:
            if self._doing == "test":
                message = event["message"]
                self._blame_test(Result(outcome="error", message=message, threads=1, seconds=0))
            self._problem(event["message"], event["details"], event["kind"])
            self.run.stop()
        self._leave(event["message"])
        self._exit = event["message"]
        self._now_doing("idle")

    def _send(self, command: Command) -> None:
        self._since = self._outbox.now
        self._outbox.add(Send(self.name, command))

    def offer_work(self, failures_left: int | None) -> bool:
        """Answer a waiting worker with work or a dismissal. False if there is none for now."""
        if self.queue.is_closed:
            self.dismiss("its cell or group has stopped")
        elif self._failures_until_restart() == 0:
            self._restart()
        while self.phase is WorkerPhase.WAITING:
            match step := self._assignment.next_step():
                case None:
                    return False
                case Dismissal():
                    self.dismiss(step.reason)
                case Import():
                    self._send_import(step.module)
                case Batch():
                    self._send_batch(step, failures_left)
                case _:
                    unreachable(step)
        return True

    def _failures_until_restart(self) -> int | None:
        """A script is never broken up: its point is what one process does."""
        if not self.group.restarts_after_failure or self._assignment.is_scripted:
            return None
        return max(0, self.queue.restarts.failures_per_restart - self._red_results)

    def _restart(self) -> None:
        self.dismiss("a test failed, so the rest go on in a fresh worker")
        if self._red_results > 1 and self.queue.restarts.failures_per_restart > 1:
            self.run.notice(
                f"group {self.group.name} had too many failures to replace its worker after each, "
                "so some may follow from earlier ones"
            )
        if self.queue.has_work:
            self._exit = "a test failed"
            self.queue.restarts.note_restart()

    def _send_import(self, module: str) -> None:
        command = CollectModule(do="collect", module=module)
        if known := self.run.known_ids(module, self.group.name):
            command["known"] = known
        self.phase = WorkerPhase.BUSY
        self._send(command)

    def _send_batch(self, batch: Batch, failures_left: int | None) -> None:
        for test_id in batch.absent:
            message = "it was planned, but the worker that was to run it did not collect it"
            result = Result(outcome="not-run", message=message, threads=0, seconds=0)
            self.run.record(self.group.name, test_id, result)
            self.run.tally.settles(self.group, test_id, result, may_retry=False)
        if not batch.tests:
            return
        more = batch.is_shared and self.queue.is_shared(self._assignment.module)
        command = RunTests(do="run", tests=batch.tests, more=more)
        if not self._may_get_more():
            command["last"] = True
        if batch.is_shared:
            command["budget"] = 2 * BATCH_SECONDS
        if failures_left is not None:
            # A failure that may yet pass on retry does not count, so the worker cannot tell.
            command["failures_left"] = len(batch.tests) + 1 if self.group.retries else failures_left
        if restart_after := self._failures_until_restart():
            command["restart_after"] = restart_after
        self.phase = WorkerPhase.BUSY
        self._send(command)

    def _leave(self, reason: str) -> None:
        self._advance(WorkerPhase.LEAVING)
        self._assignment.give_back()
        self._outbox.add(Explain(self.name, f"leaves: {reason}"))

    def dismiss(self, reason: str) -> None:
        """For a worker that waits."""
        self._leave(reason)
        self._send({"do": "exit"})

    def interrupt(self) -> None:
        if self.phase is WorkerPhase.WAITING:
            self.dismiss("the run is stopping")
        elif self.is_joining:
            self.answer_join(False)
        elif self.phase is WorkerPhase.TIMED_OUT:
            return  # its test hung before the run was stopped
        else:
            self._outbox.add(Signal(self.name, "interrupt"))
        self.phase = WorkerPhase.INTERRUPTED

    def _time_limit(self) -> float:
        own = self._begun.get("timeout", 0) if self._doing == "test" else 0
        return max(self.group.timeout, own, _LEAST_SECONDS.get(self._doing, 0))

    def enforce_time_limit(self) -> None:
        now = self._outbox.now
        if self.phase is WorkerPhase.TIMED_OUT:
            if now > self._timed_out_at + _STACK_SECONDS:
                self._outbox.add(Signal(self.name, "kill"))
        elif self.phase in (WorkerPhase.WAITING, WorkerPhase.JOINING, WorkerPhase.INTERRUPTED):
            return
        elif now > self._since + self._time_limit():
            self.phase, self._timed_out_at = WorkerPhase.TIMED_OUT, now
            self._outbox.add(Signal(self.name, "stacks"))

    def never_started(self) -> None:
        self._assignment.give_back()

    def exited(self, end: WorkerExited) -> None:
        was_stopped = self.phase is WorkerPhase.INTERRUPTED
        is_orderly = self.phase is WorkerPhase.DONE and end.status.kind == "success"
        timeout = None
        if self.phase is WorkerPhase.TIMED_OUT:
            timeout = f"timed out after {self._time_limit():g} s"
        if not is_orderly:
            self._exit = self.death = "interrupted" if was_stopped else timeout or end.status.text
        self._outbox.add(Explain(self.name, f"ended: {self._exit}"))
        if end.strays:
            self.run.note({"e": "worker", "worker": self.name, "strays": list(end.strays)})
        self.run.note(
            {"e": "worker", "worker": self.name, "ended": self._outbox.now, "exit": self._exit}
        )
        if end.report and (was_stopped or self._doing != "test"):
            self._problem(end.report.outside_any_test, end.report.text)
        if not (is_orderly or was_stopped):
            self._account_for(end, timeout)
        if self._tests_run or not end.sanitizer_missing:
            self.run.tally.note_sanitizer(self.group, end.sanitizer_missing)
        self._assignment.give_back()
        if end.strays and not was_stopped:
            self.run.notice(left_behind(f"worker {self.name}", end.strays))

    def _account_for(self, end: WorkerExited, timeout: str | None) -> None:
        if self._role == "command":
            self._blame_test(judge_command(end, timeout))
            return
        target, result, tries = blame(self._doing, end, timeout, self._failures_of_test)
        subject, result["worker"] = self._begun["subject"], self.name
        match target:
            case "test":
                self._blame_test(result)
            case "teardown":
                self.run.tally.count_failure()
                self.run.note({"e": "late", "id": subject, **result})
            case "import":
                result["seconds"] = round(self._outbox.now - self._since, 3)
                self.run.record(self.group.name, subject, result)
                if not self.run.import_died(subject, tries):
                    self._assignment.drop(subject)
            case "start" | "shutdown":
                self._problem(result["message"], result["details"])
                if target == "start" and self.queue.count_failed_start() >= tries:
                    self._assignment.give_back()
                    self.run.abandon(self.queue)
            case _:
                unreachable(target)

    def _blame_test(self, result: Result) -> None:
        test_id, begun = self._assignment.finish_test(), self._begun
        result["seconds"] = round(self._outbox.now - self._since, 3)
        result["threads"], result["worker"] = begun.get("threads", 1), self.name
        if "nodeid" in begun:
            result["nodeid"] = begun["nodeid"]
        if begun.get("shared_fixtures"):
            result["shared_fixtures"] = begun["shared_fixtures"]
        self.run.record(self.group.name, test_id, result, ran=True)
        self._settle(test_id, result)

    def _problem(self, message: str, details: str, kind: ProblemKind = "failed") -> None:
        self.run.note(
            {
                "e": "problem",
                "kind": kind,
                "message": message,
                "details": details,
                "worker": self.name,
            }
        )
