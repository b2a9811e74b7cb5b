"""One cell's part of a run: its phase, and what passes between its workers and its work."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping
from typing import get_args

from orchestrator.protocol.ids import module_of
from orchestrator.protocol.messages import (
    Abort,
    Attempt,
    Collected,
    CollectModule,
    PytestOptions,
    SuiteNeeds,
    WorkerEvent,
    WorkerLimit,
    unreachable,
)
from orchestrator.protocol.outcomes import FAILING, Result
from orchestrator.record.types import Cell
from orchestrator.runner.core.actions import Outbox, Role, ShowResult, StartWorker
from orchestrator.runner.core.blame import Blame
from orchestrator.runner.core.events import WorkerExited
from orchestrator.runner.core.history import History
from orchestrator.runner.core.lead import Lead
from orchestrator.runner.core.planning.plan import CellPlan, candidates
from orchestrator.runner.core.scheduling.assignment import Assignment, Batch, Dismissal, Import
from orchestrator.runner.core.scheduling.crew import Crew, Outlook
from orchestrator.runner.core.scheduling.queue import GroupQueue, Unit
from orchestrator.runner.core.work import CellWork
from orchestrator.runner.core.worker import Worker
from orchestrator.runner.job import Options, Progress


class Admission:
    """Learns of a limit from the first worker to meet it, when others may have started already."""

    def __init__(self) -> None:
        self.limit: WorkerLimit = "none"
        self._started_within: set[str] = set()  # workers that started once the limit was known
        self._kept: dict[str, str] = {}  # of those that started before: one for each scope

    def note_start(self, worker: str) -> None:
        if self.limit != "none":
            self._started_within.add(worker)

    def admit(self, worker: str, group: str, limit: WorkerLimit) -> bool:
        """Take a worker's word for a limit, and say whether that worker may stay."""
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
    """The only one to change a cell's tally, planner and queues, on what its workers report."""

    def __init__(self, plan: CellPlan, options: Options, places: int, outbox: Outbox) -> None:
        self.plan = plan
        self.cell = plan.job.cell
        self.phase = CellPhase.BUILDING
        self.has_xdist = False
        self._options = options
        self._outbox = outbox
        self._work = CellWork(plan, options, places, outbox)
        self._assignments: dict[Worker, Assignment] = {}  # of each living worker but the lead
        self._lead: Lead | None = None
        self._expects_lead = False
        self._admission = Admission()
        self._plain_hook = ""  # for which each group runs as a plain pytest

    @property
    def pytest_options(self) -> PytestOptions:
        return self._work.pytest_options

    def history_change(self, recorded: Cell) -> Callable[[History], History] | None:
        """How this run changes the cell's history, if at all."""
        work = self._work
        if not work.has_news_for_history:
            return None
        return lambda history: history.after(recorded, work.saw_everything, work.is_gone)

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
    def lead_to_start(self) -> Lead | None:
        return self._lead if self._lead and self._lead.is_due else None

    @property
    def _runs_in_turn(self) -> bool:
        return self._admission.limit == "one-per-cell"

    def progress(self) -> Progress:
        groups = ", ".join(dict.fromkeys(worker.group.name for worker in self._assignments))
        idle = "waiting" if self.phase is CellPhase.RUNNING else self.phase.value
        tally = self._work.tally
        return Progress(self.cell.id, groups or idle, tally.done, tally.planned, tally.failed)

    def _crew(self, queue: GroupQueue) -> Crew:
        workers = {worker: own for worker, own in self._assignments.items() if own.queue is queue}
        return Crew(queue, workers, self._outbox.now)

    def outlooks(self, *, with_idle: bool = False) -> list[Outlook]:
        """Describe each group that has workers, or work for which one may start."""
        manned = dict.fromkeys(own.queue for own in self._assignments.values())
        is_taken = self._runs_in_turn and any(queue in manned for queue in self._work.pytest_queues)
        is_running = self.phase is CellPhase.RUNNING
        return [
            self._crew(queue).outlook(self.cell.id, is_taken and not queue.group.command)
            for queue in dict.fromkeys((*self._work.queues.values(), *manned))
            if queue in manned or with_idle or (queue.has_work and is_running)
        ]

    def may_yield(self, worker: Worker) -> bool:
        # One that has done nothing yet stays, or starting and yielding could go on for ever.
        return worker.tests_run > 0 and not self._assignments[worker].holds_work

    def _may_get_more(self, worker: Worker) -> bool:
        assignment = self._assignments[worker]
        queue = assignment.queue
        return assignment.may_get_more(
            queue.has_modules
            or self._work.may_get_work(queue)
            or self._crew(queue).has_use_for(worker)
        )

    def enter(self, phase: CellPhase) -> None:
        """Move to a phase. A cell that has been stopped stays so, whatever ends after that."""
        if self.phase not in (CellPhase.STOPPING, CellPhase.CLOSED):
            self.phase = phase
            if phase is CellPhase.RUNNING and not self._options.install_only:
                self._expects_lead = self.plan.expects_lead(self.has_xdist)
                self._work.expect_work(self.plan.likely_modules(self.has_xdist))

    def stop(self, reason: str | None = None) -> None:
        if self.phase is CellPhase.CLOSED:
            return
        has_begun = self.phase is CellPhase.RUNNING and not self._options.install_only
        is_finished = (
            has_begun
            and not self._work.has_work
            and self._work.tally.done >= self._work.tally.planned
        )
        if reason and not is_finished:
            self._work.problem(reason)
        self.phase = CellPhase.STOPPING
        self._work.cut_short()

    def close_if_finished(self, may_start_lead: bool) -> bool:
        """Close the cell if nothing is left to do, after its last round and its lead."""
        has_begun = self.phase in (CellPhase.RUNNING, CellPhase.STOPPING)
        if (
            not has_begun
            or self._assignments
            or self._work.has_work
            or self._work.begin_next_round()
        ):
            return False
        self._release_unneeded_lead()
        if self._lead and not self._lead.has_ended and (self._lead.process or may_start_lead):
            self._lead.finish(self._work.ran_everything)
            return False
        self.phase = CellPhase.CLOSED
        if self._plain_hook and self._work.sessions > 1:
            self._work.notice(f"{self._plain_hook} ran in several workers, each with its own tests")
        self._work.conclude()
        return True

    def note_time(self, context_wait: float, has_idle_cpus: bool) -> None:
        """Bring the estimates up to date with the tests that are running now."""
        running: dict[GroupQueue, list[tuple[float, str]]] = {}
        for worker, assignment in self._assignments.items():
            ages = running.setdefault(assignment.queue, [])
            if worker.group.gpus:
                assignment.queue.timing.note_context_wait(context_wait)
            if worker.is_in_a_test and assignment.module is not None:
                ages.append((self._own_seconds(worker, worker.seconds_on_this), assignment.module))
        for queue, ages in running.items():
            queue.timing.note_running({module: age for age, module in sorted(ages)})
        for queue in self._work.pytest_queues:
            if not (has_idle_cpus and queue in running and self._crew(queue).keeps_work_waiting):
                queue.waits_since = None
            elif queue.waits_since is None:
                queue.waits_since = self._outbox.now

    def _own_seconds(self, worker: Worker, seconds: float) -> float:
        """Take off what a worker's first test pays for all of them, such as a CUDA context."""
        timing = self._assignments[worker].queue.timing
        shared = 0 if worker.tests_run else timing.start_seconds + timing.context_wait
        return max(0.0, seconds - shared)

    def start(self, name: str, slot: int, role: Role, queue: GroupQueue, reason: str) -> Worker:
        """Start a process for a queue. The lead's and the coverage report's have no work."""
        start = StartWorker(
            name,
            self.cell.id,
            queue.group,
            role,
            slot,
            self._work.round,
            tuple(self._work.planner.inventory.broken),
            reason,
            has_lead=bool(self._lead and self._lead.is_needed),
            limit=self._admission.limit,
            hooks_set_coverage=self.pytest_options.get("hooks_set_coverage", False),
        )
        self._outbox.add(start)
        worker = Worker(start, self._outbox)
        if self._lead and role == "lead":
            self._lead.process = worker
        else:
            self._admission.note_start(name)
            self._assignments[worker] = Assignment(queue, is_command=role == "command")
        if self._expects_lead and role == "tests":
            self._lead, self._expects_lead = self._lead or Lead(queue.group), False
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
                worker.answer(self._may_get_more(worker))
            case "ready":
                assignment.queue.timing.note_start(worker.age)
                self._work.discovered(worker.group.name, event)
                self._release_unneeded_lead()
            case "ask":
                assignment.take_back_batch()
            case "begin" if event["activity"] == "shutdown":
                assignment.end_teardown()
            case "collected" if assignment.is_warming_up and event["errors"]:
                assignment.queue.may_warm_up = False
            case "collected":
                self._hear_collected(worker, event)
            case "result" if event["last"]:
                self._hear_result(worker, event)
            case "once":
                assignment.queue.once[event["id"]] = event["reason"]
                worker.is_spoilt = not assignment.needs_its_process
            case "late":
                self._work.tally.count_failure()
            case "abort" if not worker.is_interrupted:
                self._hear_abort(worker, event)
        worker.hear(event)
        if event["e"] in ("retire", "abort"):
            assignment.give_back()
        elif event["e"] == "join" and worker.is_joining:
            self._lead = self._lead or Lead(worker.group)
            if self._lead.has_ended:
                worker.answer(False)
            else:
                self._lead.join(worker, event)

    def _hear_needs(self, worker: Worker, event: SuiteNeeds) -> None:
        worker.is_surplus = not self._admission.admit(
            worker.name, worker.group.name, event["limit"]
        )
        worker.answer(not worker.is_surplus)
        self._work.hold_to_one_worker()
        if event["hook"] and not self._plain_hook:
            self._plain_hook = event["hook"]
            self._work.notice(
                f"{event['hook']} is for a whole session, so each group runs as one plain pytest, "
                'in turn; if it is right under pytest-xdist, set session-hooks = "xdist"'
            )

    def _hear_collected(self, worker: Worker, event: Collected) -> None:
        module, tests, own = event["module"], event["tests"], worker.group.name
        planned = self._work.collected(own, event, worker.has_all_tests)
        is_foreign = (
            not (worker.has_all_tests or own in tests.values())
            and candidates(self.cell, module)[-1] != own
        )
        assignment = self._assignments[worker]
        if not assignment.has_imported:
            assignment.queue.timing.note_first_import(worker.seconds_on_this)
        assignment.imported(module, set(tests), planned, is_foreign)

    def _hear_result(self, worker: Worker, result: Attempt) -> None:
        assignment = self._assignments[worker]
        queue, seconds = assignment.queue, self._own_seconds(worker, result["seconds"])
        if seconds or worker.tests_run:
            queue.timing.note_result(assignment.module or "", seconds)
        starts_worth = result["seconds"] / max(queue.timing.start_seconds, 0.05)
        first = None if worker.tests_run else result["id"]
        queue.restarts.note_result(result["outcome"] in FAILING, starts_worth, first)
        if "blocked_on" in result and not self._options.is_experiment:
            queue.blocking.add(result["blocked_on"])
        self._settle(worker, assignment.finish_test(), result)

    def _settle(self, worker: Worker, test_id: str, result: Result) -> None:
        """Count an attempt, and show its result or queue its retry."""
        queue = self._assignments[worker].queue
        queue.forget_failed_starts()
        worker.tests_run += 1
        if self._work.tally.settles(queue.group, test_id, result, may_retry=not queue.is_closed):
            worker.red_results += result["outcome"] in FAILING
            verbose = self.pytest_options.get("verbose", 0) > 0
            self._outbox.add(ShowResult(self.cell.id, test_id, result, verbose))
        else:
            worker.retried.append(result.get("nodeid", test_id))
            queue.add_script([Unit(module_of(test_id), [test_id])])

    def _blame_test(self, worker: Worker, result: Result) -> None:
        test_id, result = (
            self._assignments[worker].finish_test(),
            worker.of_the_running_test(result),
        )
        self._work.record(worker.group.name, test_id, result, ran=True)
        self._settle(worker, test_id, result)

    def _hear_abort(self, worker: Worker, event: Abort) -> None:
        message = event["message"]
        if worker.is_in_a_test:
            self._blame_test(worker, Result(outcome="error", message=message, threads=1, seconds=0))
        worker.note_problem(message, event["details"], event["kind"])
        self.stop()

    def dismiss(self, worker: Worker, reason: str, exit: str = "finished") -> None:
        self._assignments[worker].give_back()
        worker.dismiss(reason, exit)

    def answer(self, worker: Worker, failures_left: int | None, wanted_by: str | None) -> None:
        """Give a waiting worker work, dismiss it, or let it wait for what others' imports bring.

        `wanted_by` names a group that waits for a place.
        """
        queue = self._assignments[worker].queue
        if queue.is_closed:
            self.dismiss(worker, "its cell or group has stopped")
        elif worker.is_surplus:
            self.dismiss(worker, "its suite allows no further worker")
        elif worker.is_spoilt:
            self.dismiss(worker, "a test must run once, in a clean worker", "copies were stopped")
        elif self._assignments[worker].failures_until_restart(worker.red_results) == 0:
            self._restart(worker)
        self._offer_work(worker, failures_left)
        if not worker.is_waiting:
            return
        crew = self._crew(queue)
        if any(peer.is_about_to_share for peer in crew.staying):
            return
        stands_by = crew.has_use_for(worker)
        may_get_work = queue.has_modules or self._work.may_get_work(queue)
        if self._runs_in_turn or not (stands_by or may_get_work):
            self.dismiss(worker, "its group has no work left")
        elif wanted_by:
            self.dismiss(worker, f"it is idle, and group {wanted_by} needs its place")
        elif stands_by and (module := crew.module_to_warm_up(worker)):
            self._assignments[worker].is_warming_up = True
            self._order_import(worker, module)

    def _order_import(self, worker: Worker, module: str) -> None:
        command = CollectModule(do="collect", module=module)
        if known := self._work.planner.known_ids(module, worker.group.name):
            command["known"] = known
        worker.send(command)

    def _restart(self, worker: Worker) -> None:
        assignment = self._assignments[worker]
        queue, next_test = assignment.queue, assignment.next_test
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

    def _offer_work(self, worker: Worker, failures_left: int | None) -> None:
        assignment, group = self._assignments[worker], worker.group
        while worker.is_waiting and (step := assignment.next_step()) is not None:
            match step:
                case Dismissal():
                    self.dismiss(worker, step.reason)
                case Import():
                    self._order_import(worker, step.module)
                case Batch():
                    message = "it was planned, but the worker that was to run it did not collect it"
                    for test_id in step.absent:
                        result = Result(outcome="not-run", message=message, threads=0, seconds=0)
                        self._work.record(group.name, test_id, result)
                        self._work.tally.settles(group, test_id, result, may_retry=False)
                    if step.tests:
                        is_last = not self._may_get_more(worker)
                        worker.send(assignment.command(is_last, failures_left, worker.red_results))
                case _:
                    unreachable(step)

    def exited(self, worker: Worker, end: WorkerExited) -> None:
        death, blame, subject = worker.exited(end)
        if worker.role == "lead":
            failure = (blame.result["message"], blame.result["details"]) if blame else ()
            self._end_lead(worker, *failure)
            return
        if end.reported:
            self._take_reported(worker, end.reported.tests, blame)
        elif blame:
            self._account_for(worker, blame, subject)
        if worker.tests_run or not end.sanitizer_missing:
            self._work.tally.note_sanitizer(worker.group, end.sanitizer_missing)
        assignment = self._assignments.pop(worker)
        assignment.give_back()
        assignment.end_teardown()
        if self._lead:
            self._lead.worker_ended(worker, death, assignment.is_warming_up)

    def _take_reported(
        self, worker: Worker, tests: Mapping[str, Result], blame: Blame | None
    ) -> None:
        """Record a command's tests and its own end. A failure of either counts against it."""
        group, began = worker.group.name, self._outbox.now - worker.age
        for test_id, result in tests.items():
            self._work.record(group, test_id, {**result, "worker": worker.name, "at": began})
        if blame:
            own = self._assignments[worker].finish_test(), worker.of_the_running_test(blame.result)
            self._work.record(group, *own, ran=True)
            red = (result for result in (own[1], *tests.values()) if result["outcome"] in FAILING)
            self._settle(worker, own[0], next(red, own[1]))

    def _account_for(self, worker: Worker, blame: Blame, subject: str) -> None:
        assignment = self._assignments[worker]
        result: Result = {**blame.result, "worker": worker.name}
        match blame.target:
            case "test":
                self._blame_test(worker, result)
            case "teardown":
                self._work.tally.count_failure()
                self._work.note({"e": "late", "id": subject, **result})
            case "import" if assignment.is_warming_up:
                assignment.queue.may_warm_up = False
            case "import":
                result["seconds"] = round(worker.seconds_on_this, 3)
                self._work.record(worker.group.name, subject, result)
                if not self._work.import_died(subject, blame.tries):
                    assignment.drop(subject)
            case "start" | "shutdown":
                worker.note_problem(result["message"], result["details"])
                if blame.target == "start" and assignment.queue.count_failed_start() >= blame.tries:
                    assignment.give_back()
                    self._work.abandon(assignment.queue)
            case _:
                unreachable(blame.target)

    def _release_unneeded_lead(self) -> None:
        """Send away a lead that was started in case a worker needed one."""
        if self._lead and not self._lead.is_needed:
            process, self._lead = self._lead.process, None
            if process and process.is_joining:
                process.answer(False)

    def _hear_lead(self, process: Worker, event: WorkerEvent) -> None:
        process.hear(event)
        if not self._lead or self._lead.process is not process:
            if process.is_joining:
                process.answer(False)
        elif not self._lead.is_needed:
            return  # the workers meet whatever it meets before the suite's own code
        elif event["e"] == "join":
            self._lead.wake()
        elif event["e"] == "abort":
            self._work.problem(event["message"], event["kind"])
            self.stop()
        elif event["e"] == "ask" and (prepared := self._lead.asked()):
            for worker in self._assignments:
                if worker.name == prepared and worker.is_joining:
                    worker.answer(True)

    def _end_lead(self, process: Worker, failure: str = "", details: str = "") -> None:
        if self._lead and self._lead.process is process and not self._lead.is_needed:
            self._lead = None
        if not self._lead or self._lead.process is not process:
            self._work.note({"e": "unused", "worker": process.name})
            return
        self._lead.has_ended = True
        if failure:
            self._work.note(
                {"e": "problem", "kind": "failed", "message": failure, "details": details}
            )
            self.stop()
        for worker in self._assignments:
            if worker.is_joining:
                worker.answer(False)
