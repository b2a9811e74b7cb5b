"""The state of a whole run: its cells, and the places that they share."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

from orchestrator.matrix.model import Group
from orchestrator.protocol.messages import PytestOptions, WorkerEvent, unreachable
from orchestrator.record.types import Record
from orchestrator.runner.core import events
from orchestrator.runner.core.actions import (
    Action,
    EndSetupTurn,
    Note,
    Outbox,
    Role,
    RunSetup,
    Signal,
    WindDown,
)
from orchestrator.runner.core.cell import CellPhase, CellRun
from orchestrator.runner.core.history import History
from orchestrator.runner.core.planning.plan import CellPlan
from orchestrator.runner.core.scheduling.advice import advice
from orchestrator.runner.core.scheduling.crew import Outlook
from orchestrator.runner.core.scheduling.queue import GroupQueue
from orchestrator.runner.core.scheduling.scheduler import Scheduler, StartRequest, workers_on_gpus
from orchestrator.runner.core.worker import Worker
from orchestrator.runner.job import Options, Progress

_GRACE_SECONDS = 3  # for fixtures to clean up after an interrupt
_CONTEXT_WAIT_SECONDS = 0.5  # the most that a first test waits for each other GPU worker
_PREPARING = (CellPhase.BUILDING, CellPhase.SETTING_UP)


class Summary(NamedTuple):
    """What the shell needs of a run that is over, beside its record."""

    pytest_options: Mapping[str, PytestOptions]  # by cell, of those in which pytest started
    advice: Mapping[str, list[str]]  # by cell
    history_changes: Mapping[str, Callable[[History], History]]  # by cell


class RunState:
    """Takes each event with its time, and returns the actions that follow from it."""

    def __init__(self, plans: Sequence[CellPlan], options: Options, cpus: int) -> None:
        self._outbox = Outbox()
        self._options = options
        self._scheduler = Scheduler(options.workers, cpus)
        self._cells = {
            plan.job.cell.id: CellRun(plan, options, self._scheduler.capacity, self._outbox)
            for plan in plans
        }
        self._open = dict(self._cells)
        self._workers: dict[str, Worker] = {}  # with the leads
        self._launched = 0
        self._blocked: StartRequest | None = None  # the most pressing one that cannot start
        self._without_devices: set[tuple[str, str]] = set()  # cell and group, until the next tick
        self._setup_turn: list[CellRun] = []  # the cells that rely on the last set-up
        # By `cwd`, where pytest-cov finds its settings, and by what the cell asks of the report.
        self._coverage_due: dict[tuple[str, str | None], CellRun] = {}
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
            case events.WorkerSaid():
                self._hear(self._workers[event.worker], event.event)
                return self._outbox.take()  # by far the most frequent event: starts wait for a tick
            case events.Tick():
                self._tick(now)
            case events.EnvironmentReady():
                run = self._cells[event.cell]
                run.has_xdist = event.has_xdist
                needs_setup = run.plan.setup_turn and not self._options.install_only
                run.enter(CellPhase.AWAITING_SETUP if needs_setup else CellPhase.RUNNING)
            case events.SetupPassed():
                self._cells[event.cell].enter(CellPhase.RUNNING)
            case events.CellUnusable():
                self._cells[event.cell].stop()
            case events.WorkerStarted():
                pass
            case events.DevicesBusy():
                worker = self._workers.pop(event.worker)
                self._cells[worker.cell].withdraw(worker, None)
                self._without_devices.add((worker.cell, worker.group.name))
                self._launched -= 1
            case events.StartFailed():
                worker = self._workers.pop(event.worker)
                self._cells[worker.cell].withdraw(worker, event.error)
            case events.WorkerExited():
                worker = self._workers.pop(event.worker)
                self._cells[worker.cell].exited(worker, event)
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
            for worker in self._workers.values():
                self._answer(worker)
        return self._outbox.take()

    def _hear(self, worker: Worker, event: WorkerEvent) -> None:
        run = self._cells[worker.cell]
        run.hear(worker, event)
        if event["e"] == "ready" and (limit := run.pytest_options.get("maxfail")):
            self._maxfail = min(limit, self._maxfail or limit)
        self._stop_at_maxfail()
        self._answer(worker)

    def _tick(self, now: float) -> None:
        self._without_devices.clear()
        for worker in self._workers.values():
            # A lead can clean up only once the workers have ended.
            grace = self._grace_of_leads if worker.role == "lead" else 0
            if self._kill_at is not None and now >= self._kill_at + grace:
                self._outbox.add(Signal(worker.name, "kill"))
            else:
                worker.enforce_time_limit()

    def _failures_left(self) -> int | None:
        if self._maxfail is None:
            return None
        return self._maxfail - sum(run.failures for run in self._cells.values())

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
                if worker.role != "lead":
                    worker.interrupt()
        self._kill_at = kill_at if self._kill_at is None else min(kill_at, self._kill_at)

    def _outlooks(self) -> list[Outlook]:
        runs = (
            run for run in self._cells.values() if run.phase is CellPhase.RUNNING or run.has_workers
        )
        return [outlook for run in runs for outlook in run.outlooks()]

    def _answer(self, worker: Worker) -> None:
        if not worker.is_waiting or worker.role == "lead":
            return
        run, blocked = self._cells[worker.cell], self._blocked
        wanted_by = blocked.queue.group.name if blocked else None
        if blocked and run.may_yield(worker) and self._should_yield(worker, blocked):
            run.dismiss(worker, f"group {wanted_by} has more to do and no worker")
        else:
            run.answer(worker, self._failures_left(), wanted_by)

    def _should_yield(self, worker: Worker, blocked: StartRequest) -> bool:
        runs = (run for run in self._cells.values() if run.has_workers)
        groups = [outlook for run in runs for outlook in run.outlooks()]
        place = worker.cell, worker.group
        holder = next(group for group in groups if (group.cell, group.queue.group) == place)
        return self._scheduler.should_yield(holder, groups, blocked)

    def _close_finished_cells(self) -> None:
        for run in list(self._open.values()):
            if not run.close_if_finished(may_start_lead=self._kill_at is None):
                continue
            del self._open[run.cell.id]
            if run.owes_coverage:
                self._coverage_due[run.cell.cwd, run.pytest_options.get("coverage_report")] = run
                if self._options.shard:
                    message = "a shard is not held to the coverage threshold; see workers/coverage/"
                    self._outbox.add(Note(None, {"e": "notice", "message": message}))
        if self._kill_at is not None:
            self._coverage_due.clear()

    def _pass_setup_turn(self) -> None:
        """Give the turn at `[[setup]]` on. A cell keeps it until its last test has run."""
        if self._setup_turn and all(run.phase is CellPhase.CLOSED for run in self._setup_turn):
            self._setup_turn.clear()
            self._outbox.add(EndSetupTurn())
        for run in self._open.values():
            if run.phase is not CellPhase.AWAITING_SETUP:
                continue
            if self._setup_turn:
                first = self._setup_turn[0]
                is_same_setup = first.plan.setup_turn == run.plan.setup_turn
                if is_same_setup and first.phase is CellPhase.RUNNING:
                    self._setup_turn.append(run)
                    run.enter(CellPhase.RUNNING)
            elif not any(worker.group.exclusive for worker in self._workers.values()):
                self._setup_turn.append(run)
                run.enter(CellPhase.SETTING_UP)
                self._outbox.add(RunSetup(run.cell.id))

    def _start_next(self) -> bool:
        """Start at most one process: the shell's answer decides what may start after it."""
        self._blocked = None
        for run in self._open.values():
            lead = run.lead
            if lead.group and not lead.process:  # it runs no test, so it takes no worker's place
                has = "has" if lead.is_needed else "may have"
                reason = f"the suite {has} work that belongs to its whole session"
                self._start(run, GroupQueue(lead.group, History()), "lead", reason)
                return True
        if self._coverage_due and not (self._open or self._workers):
            run = self._coverage_due.popitem()[1]
            last = run.cell.groups[-1]
            group = Group("coverage", threads=1, workers=1, env=last.env, timeout=last.timeout)
            self._start(run, GroupQueue(group, History()), "coverage", "to report coverage")
            return True
        groups = self._outlooks()
        has_idle_cpus = self._scheduler.load(groups) < self._scheduler.capacity
        context_wait = _CONTEXT_WAIT_SECONDS * workers_on_gpus(groups)
        for run in self._open.values():
            if run.has_workers:
                run.note_time(context_wait, has_idle_cpus)
        for request in self._scheduler.requests(groups):
            group = request.queue.group
            must_wait = (request.cell, group.name) in self._without_devices or (
                group.exclusive and any(run.phase in _PREPARING for run in self._open.values())
            )
            if not must_wait and self._scheduler.has_room(request, groups):
                role: Role = "command" if group.command else "tests"
                self._start(self._cells[request.cell], request.queue, role, request.reason)
                return True
            self._blocked = self._blocked or request
        if self._blocked or not has_idle_cpus:
            return False
        for offer in self._scheduler.offers(groups, len(self._open)):
            run = self._cells[offer.cell]
            has_devices = (offer.cell, offer.queue.group.name) not in self._without_devices
            shows_output = run.pytest_options.get("uncaptured")  # while only one worker runs
            if has_devices and not shows_output and self._scheduler.has_room(offer, groups):
                self._start(run, offer.queue, "tests", offer.reason)
                return True
        return False

    def _start(self, run: CellRun, queue: GroupQueue, role: Role, reason: str) -> None:
        taken = {worker.slot for worker in self._workers.values() if worker.role != "lead"}
        slot = next(number for number in itertools.count() if number not in taken)
        self._launched += 1
        # It names files, and Windows allows 260 characters for a whole path.
        name = f"{self._launched}-{run.cell.id[:50]}-{queue.group.name[:20]}"
        self._workers[name] = run.start(name, slot, role, queue, reason)

    def progress(self) -> list[Progress]:
        return [run.progress() for run in self._cells.values()]

    def summary(self, record: Record) -> Summary:
        runs, cells = list(self._cells.values()), record["cells"]
        options = {run.cell.id: run.pytest_options for run in runs if run.pytest_options}
        if self._options.is_experiment:
            return Summary(options, {}, {})
        changes = {
            cell["id"]: change
            for run, cell in zip(runs, cells, strict=True)
            if (change := run.history_change(cell))
        }
        return Summary(
            options, advice([run.queues for run in runs], cells, self._scheduler), changes
        )


class Shell(Protocol):
    """All that a run needs of the world."""

    def now(self) -> float:
        """Seconds since the epoch, never going back."""

    def watch(self) -> Iterator[events.Event]:
        """What happens, without end. It waits when nothing does, and ticks often."""

    def perform(self, action: Action) -> events.Event | None:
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
