"""The one owner of a run's state."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Protocol

from orchestrator.matrix.model import Group
from orchestrator.protocol.messages import WorkerEvent, unreachable
from orchestrator.runner.core import events
from orchestrator.runner.core.actions import (
    Action,
    EndSetupTurn,
    Note,
    Outbox,
    Role,
    RunSetup,
    Signal,
    StartWorker,
    WindDown,
)
from orchestrator.runner.core.cell import CellPhase, CellPlan, CellRun
from orchestrator.runner.core.events import Event
from orchestrator.runner.core.lead import Lead
from orchestrator.runner.core.scheduling.queue import GroupQueue
from orchestrator.runner.core.scheduling.scheduler import Scheduler, StartRequest
from orchestrator.runner.core.worker import Worker, WorkerPhase
from orchestrator.runner.job import Options, Progress

_GRACE_SECONDS = 3  # for fixtures to clean up after an interrupt
_PREPARING = (CellPhase.BUILDING, CellPhase.SETTING_UP)


class RunState:
    """Takes each event with its time, and returns the actions that follow from it."""

    def __init__(self, plans: Sequence[CellPlan], options: Options, cpus: int) -> None:
        self._outbox = Outbox()
        self.cells = {plan.job.cell.id: CellRun(plan, options, self._outbox) for plan in plans}
        self._options = options
        self.scheduler = Scheduler(options.workers, cpus)
        self._open = dict(self.cells)
        self._workers: dict[str, Worker] = {}
        self._leads: dict[CellRun, Lead] = {}
        self._living_leads: dict[str, Lead] = {}
        self._launched = 0
        self._blocked: StartRequest | None = None  # the most pressing one that cannot start
        self._without_devices: set[GroupQueue] = set()  # until the next tick
        self._setup_turn: list[CellRun] = []  # the cells that rely on the last set-up
        self._coverage_due: dict[str, CellRun] = {}  # by `cwd`, where pytest-cov finds its settings
        self._maxfail: int | None = None
        self._is_winding_down = False
        self._kill_at: float | None = None
        self._grace_of_leads: float = _GRACE_SECONDS

    @property
    def is_over(self) -> bool:
        return not (self._open or self._workers or self._coverage_due)

    def handle(self, event: events.Event, now: float) -> list[Action]:
        self._outbox.now = now
        match event:
            case events.WorkerSaid() if event.worker in self._living_leads:
                self._living_leads[event.worker].hear(event.event)
            case events.StartFailed() if event.worker in self._living_leads:
                self._living_leads.pop(event.worker).fail(
                    f"the lead could not start: {event.error}"
                )
            case events.WorkerExited() if event.worker in self._living_leads:
                self._living_leads.pop(event.worker).exited(event)
            case events.WorkerSaid():
                self._hear(self._workers[event.worker], event.event)
                return self._outbox.take()  # the most frequent by far, so starts wait for a tick
            case events.Tick():
                self._tick(now)
            case events.EnvironmentReady():
                run = self.cells[event.cell]
                needs_setup = run.plan.setup_turn and not self._options.install_only
                run.enter(CellPhase.AWAITING_SETUP if needs_setup else CellPhase.RUNNING)
            case events.SetupPassed():
                self.cells[event.cell].enter(CellPhase.RUNNING)
            case events.CellUnusable():
                self.cells[event.cell].stop()
            case events.WorkerStarted():
                pass
            case events.DevicesBusy():
                self._without_devices.add(self._withdraw(event.worker).queue)
                self._launched -= 1
            case events.StartFailed():
                self._start_failed(self._withdraw(event.worker), event.error)
            case events.WorkerExited():
                worker = self._workers.pop(event.worker)
                worker.exited(event)
                if worker.run in self._leads:
                    self._leads[worker.run].worker_ended(worker)
                self._stop_at_maxfail()
            case events.StopRequested():
                self._stop(event.reason, now if event.at_once else now + _GRACE_SECONDS)
                if event.at_once:
                    self._grace_of_leads = 0
            case _:
                unreachable(event)
        self._close_finished_cells()
        self._pass_setup_turn()
        if not self._start_next():
            self._answer_waiting_workers()
        return self._outbox.take()

    def _hear(self, worker: Worker, event: WorkerEvent) -> None:
        worker.hear(event)
        if event["e"] == "join":
            self._lead_for(worker).join(worker, event)
        elif event["e"] == "needs" and event["lead"]:
            self._lead_for(worker).expect_reports(worker)
        elif event["e"] == "ready" and (limit := worker.run.pytest_options.get("maxfail")):
            self._maxfail = min(limit, self._maxfail or limit)
        self._stop_at_maxfail()
        if worker.phase is WorkerPhase.WAITING:
            self._answer(worker)

    def _lead_for(self, worker: Worker) -> Lead:
        if worker.run not in self._leads:
            self._leads[worker.run] = Lead(worker.run, worker.group, self._outbox)
        return self._leads[worker.run]

    def _tick(self, now: float) -> None:
        self._without_devices.clear()
        for worker in self._workers.values():
            if self._kill_at is not None and now >= self._kill_at:
                self._outbox.add(Signal(worker.name, "kill"))
            else:
                worker.enforce_time_limit()
        for lead in self._living_leads.values():
            # It can clean up only once the workers have ended.
            if self._kill_at is not None and now >= self._kill_at + self._grace_of_leads:
                self._outbox.add(Signal(lead.name, "kill"))
            else:
                lead.enforce_time_limit()

    def _withdraw(self, name: str) -> Worker:
        worker = self._workers.pop(name)
        worker.never_started()
        return worker

    def _start_failed(self, worker: Worker, error: str) -> None:
        advice = "; see `wrapper`" if worker.group.wrapper else ""
        message = f"a worker of group {worker.group.name} could not start: {error}{advice}"
        worker.run.problem(message, "error")
        worker.run.abandon(worker.queue)

    def _failures_left(self) -> int | None:
        if self._maxfail is None:
            return None
        return self._maxfail - sum(run.tally.failed for run in self.cells.values())

    def _stop_at_maxfail(self) -> None:
        failures_left = self._failures_left()
        if failures_left is not None and failures_left <= 0 and not self._is_winding_down:
            self._wind_down("the run stopped early, as -x or --maxfail asked")

    def _wind_down(self, reason: str) -> None:
        self._is_winding_down = True
        self._outbox.add(WindDown())
        for run in self._open.values():
            run.stop(reason)

    def _stop(self, reason: str, kill_at: float) -> None:
        if self._kill_at is None:
            self._wind_down(reason)
            for worker in self._workers.values():
                worker.interrupt()
        self._kill_at = kill_at if self._kill_at is None else min(kill_at, self._kill_at)

    def _answer_waiting_workers(self) -> None:
        for worker in self._workers.values():
            if worker.phase is WorkerPhase.WAITING:
                self._answer(worker)

    def _answer(self, worker: Worker) -> None:
        blocked, workers = self._blocked, self._workers.values()
        if worker.run.has_one_worker and any(
            one.queue is worker.queue and not (one is worker or one.is_starting or one.is_leaving)
            for one in workers
        ):
            worker.dismiss("a plugin needs its group to run in one worker")
        elif blocked and self.scheduler.should_yield(worker, workers, blocked):
            worker.dismiss(f"group {blocked.queue.group.name} has more to do and no worker")
        elif worker.offer_work(self._failures_left()) or self._is_about_to_share(worker.queue):
            return
        elif not worker.run.may_get_work(worker.queue):
            worker.dismiss("its group has no work left")
        elif blocked:
            # It may wait for tests that others' imports bring, while nobody needs its place.
            worker.dismiss(f"it is idle, and group {blocked.queue.group.name} needs its place")

    def _is_about_to_share(self, queue: GroupQueue) -> bool:
        return any(one.queue is queue and one.is_about_to_share for one in self._workers.values())

    def _close_finished_cells(self) -> None:
        busy = {worker.run for worker in self._workers.values()}
        for run in list(self._open.values()):
            has_begun = run.phase in (CellPhase.RUNNING, CellPhase.STOPPING)
            if not has_begun or run in busy or run.has_work or run.next_round():
                continue
            if run in self._leads and not self._leads[run].wrap_up(self._kill_at is None):
                continue
            run.close()
            del self._open[run.cell.id]
            if run.pytest_options.get("coverage") and run.tally.done:
                self._coverage_due[run.cell.cwd] = run
                if self._options.shard:
                    message = "a shard is not held to the coverage threshold; see workers/coverage/"
                    self._outbox.add(Note(None, {"e": "notice", "message": message}))
        if self._kill_at is not None:
            self._coverage_due.clear()

    def _pass_setup_turn(self) -> None:
        """Set-up writes into the project, so a cell keeps the turn until its last test has run."""
        if self._setup_turn and all(one.phase is CellPhase.CLOSED for one in self._setup_turn):
            self._setup_turn.clear()
            self._outbox.add(EndSetupTurn())
        for run in self._open.values():
            if run.phase is not CellPhase.AWAITING_SETUP:
                continue
            if self._setup_turn:
                first = self._setup_turn[0]
                if (
                    first.plan.setup_turn == run.plan.setup_turn
                    and first.phase is CellPhase.RUNNING
                ):
                    self._setup_turn.append(run)
                    run.enter(CellPhase.RUNNING)
            elif not any(worker.group.exclusive for worker in self._workers.values()):
                self._setup_turn.append(run)
                run.enter(CellPhase.SETTING_UP)
                self._outbox.add(RunSetup(run.cell.id))

    def _start_next(self) -> bool:
        """One at a time: the shell's answer decides what may start after it."""
        self._blocked, workers = None, self._workers.values()
        for lead in self._leads.values():
            if lead.is_due:  # it runs no test, so it takes no worker's place
                reason = "the suite has work that belongs to its whole session"
                lead.started(self._launch(lead.run, lead.group, "lead", 0, reason))
                self._living_leads[lead.name] = lead
                return True
        if self._coverage_due and not (self._open or workers):
            run = self._coverage_due.popitem()[1]
            last = run.cell.groups[-1]
            group = Group("coverage", threads=1, workers=1, env=last.env, timeout=last.timeout)
            queue = GroupQueue(group, {})
            self._start(run, queue, "coverage", "to report coverage")
            return True
        running = (run for run in self._open.values() if run.phase is CellPhase.RUNNING)
        for request in self.scheduler.requests(running, workers):
            group = request.queue.group
            must_wait = request.queue in self._without_devices or (
                group.exclusive and any(run.phase in _PREPARING for run in self._open.values())
            )
            if not must_wait and self.scheduler.has_room(request, workers):
                role: Role = "command" if group.command else "tests"
                self._start(request.run, request.queue, role, request.reason)
                return True
            self._blocked = self._blocked or request
        return False

    def _start(self, run: CellRun, queue: GroupQueue, role: Role, reason: str) -> None:
        taken = {worker.slot for worker in self._workers.values()}
        slot = next(number for number in itertools.count() if number not in taken)
        name = self._launch(run, queue.group, role, slot, reason)
        self._workers[name] = Worker(name, slot, role, run, queue, self._outbox)

    def _launch(self, run: CellRun, group: Group, role: Role, slot: int, reason: str) -> str:
        self._launched += 1
        # It names files, and Windows allows 260 characters for a whole path.
        name = f"{self._launched}-{run.cell.id[:50]}-{group.name[:20]}"
        broken, lead = tuple(run.inventory.broken), self._leads.get(run)
        start = StartWorker(name, run.cell.id, group, role, slot, run.round, broken, reason)
        self._outbox.add(
            start._replace(lead=lead.timing if lead else None, has_one_worker=run.has_one_worker)
        )
        return name

    def progress(self) -> list[Progress]:
        groups: dict[CellRun, dict[str, None]] = {}
        for worker in self._workers.values():
            groups.setdefault(worker.run, {})[worker.group.name] = None
        rows = []
        for run in self.cells.values():
            idle = "waiting" if run.phase is CellPhase.RUNNING else run.phase.value
            doing, tally = ", ".join(groups.get(run, ())) or idle, run.tally
            rows.append(Progress(run.cell.id, doing, tally.done, tally.planned, tally.failed))
        return rows


class Shell(Protocol):
    """All that a run needs of the world."""

    def now(self) -> float:
        """Seconds since the epoch, never going back."""

    def watch(self) -> Iterator[Event]:
        """What happens, without end. It waits when nothing does, and ticks often."""

    def perform(self, action: Action) -> Event | None:
        """Carry out an action. `StartWorker` has an answer."""


def drive(state: RunState, shell: Shell) -> None:
    for event in shell.watch():
        pending = deque([event])
        while pending:
            for action in state.handle(pending.popleft(), shell.now()):
                if (answer := shell.perform(action)) is not None:
                    pending.append(answer)
        if state.is_over:
            return
