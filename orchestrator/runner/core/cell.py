"""One cell's part of a run: its phase, and how it starts, hears and answers its workers."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping
from typing import get_args

from orchestrator.protocol.messages import (
    Collected,
    CollectModule,
    PytestOptions,
    SuiteNeeds,
    WorkerEvent,
    WorkerLimit,
    unreachable,
)
from orchestrator.protocol.outcomes import Result
from orchestrator.record.types import Cell
from orchestrator.runner.core.actions import Outbox, Role, StartWorker
from orchestrator.runner.core.events import WorkerExited
from orchestrator.runner.core.history import History
from orchestrator.runner.core.lead import Lead
from orchestrator.runner.core.planning.plan import CellPlan, candidates
from orchestrator.runner.core.results import Results
from orchestrator.runner.core.scheduling.assignment import Assignment, Batch, Dismissal, Import
from orchestrator.runner.core.scheduling.crew import Crew, Outlook
from orchestrator.runner.core.scheduling.queue import GroupQueue
from orchestrator.runner.core.work import CellWork
from orchestrator.runner.core.worker import Worker
from orchestrator.runner.job import Options, Progress


class Admission:
    """Holds a cell to the number of workers that its suite allows.

    The first worker to meet a limit reports it, and others may have started by then.
    """

    def __init__(self) -> None:
        self.limit: WorkerLimit = "none"
        self._started_within: set[str] = set()  # workers that started once the limit was known
        self._kept: dict[str, str] = {}  # of those that started before: one for each scope

    def note_start(self, worker: str) -> None:
        if self.limit != "none":
            self._started_within.add(worker)

    def admit(self, worker: str, group: str, limit: WorkerLimit) -> bool:
        """Adopt the limit that a worker reports if stricter. True if that worker may stay."""
        limits = get_args(WorkerLimit)
        if limits.index(limit) > limits.index(self.limit):
            self.limit, self._started_within, self._kept = limit, set(), {}
        scope = group if self.limit == "one-per-group" else ""
        return worker in self._started_within or self._kept.setdefault(scope, worker) == worker


class CellPhase(enum.Enum):
    """A cell goes through these in order, and may skip any but the last."""

    BUILDING = "building"
    AWAITING_SETUP = "waiting"
    SETTING_UP = "setting up"
    RUNNING = "running"
    STOPPING = "stopping"
    CLOSED = "done"


class CellRun:
    """Acts on what a cell's workers report. It alone changes the tally, planner and queues."""

    def __init__(self, plan: CellPlan, options: Options, places: int, outbox: Outbox) -> None:
        self.plan = plan
        self.cell = plan.job.cell
        self.phase = CellPhase.BUILDING
        self.has_xdist = False
        self.lead = Lead()
        self._options = options
        self._outbox = outbox
        self._work = CellWork(plan, options, places, outbox)
        self._results = Results(self._work, outbox)
        self._assignments: dict[Worker, Assignment] = {}  # of each living worker but the lead
        self._expects_lead = False
        self._admission = Admission()
        self._plain_hook = ""  # the session hook that makes each group run as one plain pytest

    @property
    def pytest_options(self) -> PytestOptions:
        return self._work.pytest_options

    @property
    def queues(self) -> Mapping[str, GroupQueue]:
        """Each group's queue, only to be read."""
        return self._work.queues

    @property
    def failures(self) -> int:
        return self._work.tally.failed

    @property
    def has_workers(self) -> bool:
        return bool(self._assignments)

    @property
    def owes_coverage(self) -> bool:
        return bool(self.pytest_options.get("coverage") and self._work.tally.done)

    @property
    def _runs_in_turn(self) -> bool:
        return self._admission.limit == "one-per-cell"

    def history_change(self, recorded: Cell) -> Callable[[History], History] | None:
        """How this run changes the cell's history, if at all."""
        work = self._work
        if not work.has_news_for_history:
            return None
        return lambda history: history.after(recorded, work.saw_everything, work.is_gone)

    def progress(self) -> Progress:
        groups = ", ".join(dict.fromkeys(worker.group.name for worker in self._assignments))
        idle = "waiting" if self.phase is CellPhase.RUNNING else self.phase.value
        tally = self._work.tally
        return Progress(self.cell.id, groups or idle, tally.done, tally.planned, tally.failed)

    def _crew(self, queue: GroupQueue) -> Crew:
        members = [member for member in self._assignments.values() if member.queue is queue]
        return Crew(queue, members, self._outbox.now)

    def outlooks(self) -> list[Outlook]:
        """Describe each group that has workers, or work for which one may start."""
        manned = dict.fromkeys(member.queue for member in self._assignments.values())
        is_taken = self._runs_in_turn and any(queue in manned for queue in self._work.pytest_queues)
        return [
            self._crew(queue).outlook(self.cell.id, is_taken and not queue.group.command)
            for queue in dict.fromkeys((*self.queues.values(), *manned))
            if queue in manned or (queue.has_work and self.phase is CellPhase.RUNNING)
        ]

    def may_yield(self, worker: Worker) -> bool:
        # A worker that has run no test stays, or starting and yielding could go on for ever.
        return worker.tests_run > 0 and not self._assignments[worker].holds_work

    def _may_get_more(self, assignment: Assignment) -> bool:
        queue = assignment.queue
        return assignment.may_get_more(
            self._work.may_get_work(queue) or self._crew(queue).has_use_for(assignment)
        )

    def enter(self, phase: CellPhase) -> None:
        """Move to a phase. A cell that has been stopped stays so, whatever ends after that."""
        if self.phase not in (CellPhase.STOPPING, CellPhase.CLOSED):
            self.phase = phase
            if phase is CellPhase.RUNNING and not self._options.install_only:
                self._expects_lead = self.plan.expects_lead(self.has_xdist)
                self._work.expect_work(self.plan.likely_modules(self.has_xdist))

    def stop(self, reason: str | None = None) -> None:
        """Start no more tests. A `reason` makes the cell red, unless its tests have all run."""
        if self.phase is CellPhase.CLOSED:
            return
        work = self._work
        has_begun = self.phase is CellPhase.RUNNING and not self._options.install_only
        is_finished = has_begun and not work.has_work and work.tally.done >= work.tally.planned
        if reason and not is_finished:
            work.problem(reason)
        self.phase = CellPhase.STOPPING
        work.cut_short()

    def close_if_finished(self, may_start_lead: bool) -> bool:
        """Close the cell if nothing is left to do, after its last round and its lead."""
        work, lead = self._work, self.lead
        has_begun = self.phase in (CellPhase.RUNNING, CellPhase.STOPPING)
        if not has_begun or self._assignments or work.has_work or work.begin_next_round():
            return False
        lead.release_if_unneeded()
        if lead.is_needed and not lead.has_ended and (lead.process or may_start_lead):
            lead.finish(work.ran_everything)
            return False
        self.phase = CellPhase.CLOSED
        if self._plain_hook and work.sessions > 1:
            work.notice(f"{self._plain_hook} ran in several workers, each with its own tests")
        work.conclude()
        return True

    def note_time(self, context_wait: float, has_idle_cpus: bool) -> None:
        """Bring the estimates up to date with the tests that are running now."""
        for queue in self.queues.values():
            crew = self._crew(queue)
            if crew.members:
                queue.timing.context_wait = context_wait if queue.group.gpus else 0.0
                queue.timing.note_running(crew.oldest_tests())
            if queue.group.command or not (has_idle_cpus and crew.keeps_work_waiting):
                queue.waits_since = None
            elif queue.waits_since is None:
                queue.waits_since = self._outbox.now

    def start(self, name: str, slot: int, role: Role, queue: GroupQueue, reason: str) -> Worker:
        """Start a process for a queue. The lead and the coverage report come with empty ones."""
        start = StartWorker(
            name,
            self.cell.id,
            queue.group,
            role,
            slot,
            self._work.round,
            tuple(self._work.inventory.broken),
            reason,
            has_lead=self.lead.is_needed,
            limit=self._admission.limit,
            hooks_set_coverage=self.pytest_options.get("hooks_set_coverage", False),
        )
        self._outbox.add(start)
        worker = Worker(start, self._outbox)
        if role == "lead":
            self.lead.process = worker
        else:
            self._admission.note_start(name)
            self._assignments[worker] = Assignment(worker, queue)
        if self._expects_lead and role == "tests":
            self._expects_lead = False
            self.lead.ask_for(queue.group)
        return worker

    def withdraw(self, worker: Worker, error: str | None) -> None:
        """Forget a worker that never started. With no `error`, it may be tried again."""
        if worker.role == "lead":
            self._end_lead(worker, f"the lead could not start: {error}")
            return
        assignment = self._assignments.pop(worker)
        assignment.give_back()
        if error is not None:
            advice = "; see `wrapper`" if worker.group.wrapper else ""
            message = f"a worker of group {worker.group.name} could not start: {error}{advice}"
            self._work.problem(message, "error")
            self._work.abandon(assignment.queue)

    def hear(self, worker: Worker, event: WorkerEvent) -> None:
        if worker.role == "lead":
            self._hear_lead(worker, event)
            return
        assignment = self._assignments[worker]
        match event["e"]:
            case "needs":
                self._hear_needs(worker, event)
            case "peek":
                worker.answer(self._may_get_more(assignment))
            case "excused":
                worker.answer(not self.failures)
            case "ready":
                assignment.queue.timing.until_ready = worker.age
                self._work.discovered(worker.group.name, event)
                self.lead.release_if_unneeded()
            case "ask":
                assignment.take_back_batch()
            case "begin" if event["activity"] == "shutdown":
                assignment.end_teardown()
            case "collected" if assignment.is_warming_up and event["errors"]:
                assignment.queue.may_warm_up = False
            case "collected":
                self._hear_collected(assignment, event)
            case "result" if event["last"]:
                self._results.take_attempt(assignment, event)
            case "once":
                assignment.queue.once[event["id"]] = event["reason"]
                worker.is_spoilt = not assignment.needs_its_process
            case "late":
                self._work.tally.count_failure()
            case "abort" if not worker.is_interrupted:
                if worker.is_in_a_test:
                    result = Result(outcome="error", message=event["message"], threads=1, seconds=0)
                    self._results.blame_test(assignment, result)
                worker.note_problem(event["message"], event["details"], event["kind"])
                self.stop()
        worker.hear(event)
        if event["e"] in ("retire", "abort"):
            assignment.give_back()
        elif event["e"] == "join" and worker.is_joining:
            if self.lead.has_ended:
                worker.answer(False)
            else:
                self.lead.join(worker, event)

    def _hear_needs(self, worker: Worker, event: SuiteNeeds) -> None:
        may_stay = self._admission.admit(worker.name, worker.group.name, event["limit"])
        worker.is_surplus = not may_stay
        worker.answer(may_stay)
        self._work.hold_to_one_worker()
        if event["hook"] and not self._plain_hook:
            self._plain_hook = event["hook"]
            self._work.notice(
                f"{event['hook']} is for a whole session, so each group runs as one plain pytest, "
                'in turn; if it is right under pytest-xdist, set session-hooks = "xdist"'
            )

    def _hear_collected(self, assignment: Assignment, event: Collected) -> None:
        worker = assignment.worker
        module, tests, group = event["module"], event["tests"], worker.group.name
        planned = self._work.collected(group, event, worker.has_all_tests)
        has_own_tests = worker.has_all_tests or group in tests.values()
        is_foreign = not has_own_tests and candidates(self.cell, module)[-1] != group
        assignment.imported(module, set(tests), planned, is_foreign)

    def dismiss(self, worker: Worker, reason: str, exit: str = "finished") -> None:
        self._assignments[worker].give_back()
        worker.dismiss(reason, exit)

    def answer(self, worker: Worker, failures_left: int | None, wanted_by: str | None) -> None:
        """Give a waiting worker work, dismiss it, or let it wait for what others' imports bring.

        `wanted_by` names a group that waits for a place.
        """
        assignment = self._assignments[worker]
        queue = assignment.queue
        if queue.is_closed:
            self.dismiss(worker, "its cell or group has stopped")
        elif worker.is_surplus:
            self.dismiss(worker, "its suite allows no further worker")
        elif worker.is_spoilt:
            self.dismiss(worker, "a test must run once, in a clean worker", "copies were stopped")
        elif assignment.failures_until_restart == 0:
            self._restart(assignment)
        self._offer_work(assignment, failures_left)
        if not worker.is_waiting:
            return
        crew = self._crew(queue)
        if any(peer.is_about_to_share for peer in crew.staying):
            return
        stands_by = crew.has_use_for(assignment)
        if self._runs_in_turn or not (stands_by or self._work.may_get_work(queue)):
            self.dismiss(worker, "its group has no work left")
        elif wanted_by:
            self.dismiss(worker, f"it is idle, and group {wanted_by} needs its place")
        elif stands_by and not assignment.has_imported and (module := crew.module_to_warm_up()):
            assignment.is_warming_up = True
            self._order_import(worker, module)

    def _order_import(self, worker: Worker, module: str) -> None:
        command = CollectModule(do="collect", module=module)
        if known := self._work.planner.known_ids(module, worker.group.name):
            command["known"] = known
        worker.send(command)

    def _restart(self, assignment: Assignment) -> None:
        worker, queue, next_test = assignment.worker, assignment.queue, assignment.next_test
        assignment.give_back()
        reason = "a test failed, so the rest go on in a fresh worker"
        worker.dismiss(reason, "a test failed" if queue.has_work else "finished")
        if worker.red_results > 1 and queue.restarts.failures_per_restart > 1:
            self._work.notice(
                f"group {queue.group.name} had too many failures to replace its worker after each, "
                "so some may follow from earlier ones"
            )
        if queue.has_work:
            queue.restarts.note_restart(next_test)

    def _offer_work(self, assignment: Assignment, failures_left: int | None) -> None:
        worker = assignment.worker
        while worker.is_waiting and (step := assignment.next_step()) is not None:
            match step:
                case Dismissal():
                    self.dismiss(worker, step.reason)
                case Import():
                    self._order_import(worker, step.module)
                case Batch():
                    self._results.take_absent(worker.group, step.absent)
                    if step.tests:
                        is_last = not self._may_get_more(assignment)
                        worker.send(assignment.command(is_last, failures_left))
                case _:
                    unreachable(step)

    def exited(self, worker: Worker, end: WorkerExited) -> None:
        blame = worker.exited(end)
        if worker.role == "lead":
            failure = (blame.result["message"], blame.result["details"]) if blame else ()
            self._end_lead(worker, *failure)
            return
        assignment = self._assignments.pop(worker)
        self._results.take_exit(assignment, end, blame)
        assignment.give_back()
        assignment.end_teardown()
        self.lead.worker_ended(worker, assignment.is_warming_up)

    def _hear_lead(self, process: Worker, event: WorkerEvent) -> None:
        prepared = self.lead.hear(process, event)
        for worker in self._assignments:
            if worker.name == prepared and worker.is_joining:
                worker.answer(True)
        # An unneeded lead has run none of the suite's code, so the workers meet its error too.
        if event["e"] == "abort" and self.lead.is_needed and process is self.lead.process:
            self._work.problem(event["message"], event["kind"])
            self.stop()

    def _end_lead(self, process: Worker, failure: str = "", details: str = "") -> None:
        if not self.lead.process_ended(process):
            self._work.note({"e": "unused", "worker": process.name})
            return
        if failure:
            self._work.note(
                {"e": "problem", "kind": "failed", "message": failure, "details": details}
            )
            self.stop()
        for worker in self._assignments:
            if worker.is_joining:
                worker.answer(False)
