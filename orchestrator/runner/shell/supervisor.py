"""The real shell around the state machine: processes, the clock and the disk."""

from __future__ import annotations

import contextlib
import errno
import os
import time
from collections.abc import Callable, Iterator

from orchestrator.errors import CannotRun
from orchestrator.protocol.messages import EXIT_CANNOT_WRITE, unreachable
from orchestrator.record.journal import Journal
from orchestrator.runner.core import actions, events
from orchestrator.runner.core.blame import left_behind
from orchestrator.runner.core.state import RunState, drive
from orchestrator.runner.job import Listener
from orchestrator.runner.shell import worker_config
from orchestrator.runner.shell.inbox import Inbox
from orchestrator.runner.shell.launcher import Launcher
from orchestrator.runner.shell.process import WorkerProcess, shown_strays
from orchestrator.runner.shell.provisioning import Provisioner
from orchestrator.runner.shell.setup import SetupRunner
from orchestrator.runner.shell.worker_config import STOP_FILE, RunFacts
from orchestrator.runner.system import System

SCHEDULE_LOG = "schedule.log"
_TICK_SECONDS = 0.025


class Supervisor:
    """Tells the state machine what happens, and carries out what it decides."""

    def __init__(
        self,
        state: RunState,
        facts: RunFacts,
        system: System,
        inbox: Inbox,
        journal: Journal,
        provisioner: Provisioner,
        listener: Listener,
    ) -> None:
        self._state = state
        self._jobs = facts.jobs
        self._logs = facts.logs
        self._deadline = facts.options.deadline
        self._is_experiment = facts.options.is_experiment
        self._system = system
        self._inbox = inbox
        self._journal = journal
        self._provisioner = provisioner
        self._listener = listener
        self._launcher = Launcher(facts, system, journal, inbox.post, listener.say)
        self._setup = SetupRunner(facts.root, system, facts.logs, journal, inbox.post, listener.say)
        self._processes: dict[str, tuple[actions.StartWorker, WorkerProcess]] = {}
        self._epoch = time.time() - time.monotonic()
        self._began = self.now()
        self._once_started: list[Callable[[], None]] = []

    def run(self, once_started: Callable[[], None]) -> None:
        """Drive the run to its end. `once_started` is called after the first workers start."""
        self._once_started = [once_started, lambda: self._system.guard(self._logs)]
        try:
            drive(self._state, self)
            self._do_deferred_work()
        finally:
            self._setup.end_turn()
            if self._provisioner.cancel() or self._processes:
                self._system.end_all()
            self._launcher.stop_waiting_for_devices()
            if strays := shown_strays(self._system.close(), self._logs):
                self._journal.add({"e": "notice", "message": left_behind("a worker", strays)})
            worker_config.clear_sessions(self._logs)
            self._logs.close()

    def _do_deferred_work(self) -> None:
        while self._once_started:
            self._once_started.pop()()

    def now(self) -> float:
        return self._epoch + time.monotonic()

    def watch(self) -> Iterator[events.Event]:
        next_tick = 0.0
        while True:
            for task in self._inbox.take(max(0, next_tick - self.now())):
                if (event := task()) is not None:
                    yield event
            for event in self._news_of_workers():
                if isinstance(event, events.WorkerSaid) and event.event["e"] == "ready":
                    next_tick = 0  # its modules may call for more workers
                yield event
            if self.now() >= next_tick:
                next_tick = self.now() + _TICK_SECONDS
                if reason := self._why_stop():
                    yield events.StopRequested(reason, at_once=self._inbox.interrupts > 1)
                yield events.Tick()
                self._do_deferred_work()
                living = [process.pid for _, process in self._processes.values()]
                self._system.tidy([*living, *self._setup.pids])
                self._listener.show(self._state.progress())

    def _news_of_workers(self) -> Iterator[events.Event]:
        for name, (start, process) in list(self._processes.items()):
            code = process.exit_code  # first, so that no last event is missed
            news = process.new_events()
            self._show_output(process)
            for event in news:
                self._journal.add_written(event, start.cell, name)
                yield events.WorkerSaid(name, event)
            if code is None:
                continue
            if code == EXIT_CANNOT_WRITE and self._is_disk_full():
                self._journal.write_error = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                yield events.StopRequested(self._why_stop() or "")
            del self._processes[name]
            yield self._launcher.conclude(start, process)

    def _show_output(self, process: WorkerProcess) -> None:
        """Pass on what a worker prints under `-s`, if no other runs tests beside it."""
        if (text := process.new_output()).strip() and not self._is_experiment:
            roles = [start.role for start, _ in self._processes.values()]
            if roles.count("tests") == 1:
                self._listener.say(text.removesuffix("\n"))

    def _is_disk_full(self) -> bool:
        """Try the disk, since a test can exit with the same code or close the worker's journal."""
        probe = self._logs.folder / "probe"
        try:
            probe.write_bytes(bytes(1 << 18))
        except OSError:
            return True
        finally:
            probe.unlink(missing_ok=True)
        return False

    def _why_stop(self) -> str | None:
        if self._inbox.interrupts:
            return "the run was interrupted"
        if self._journal.write_error:
            return "the run stopped because its results could not be written"
        if self._deadline is not None and time.monotonic() > self._deadline:
            return "the run's time was up"
        return None

    def perform(self, action: actions.Action) -> events.Event | None:
        match action:
            case actions.ShowResult():
                self._listener.result(*action)
            case actions.Send():
                self._processes[action.worker][1].send(action.command)
            case actions.Note():
                self._journal.add(action.event, action.cell)
            case actions.StartWorker():
                return self._start(action)
            case actions.Signal():
                self._processes[action.worker][1].signal(action.kind)
            case actions.Explain():
                self._explain(action.worker, action.reason)
            case actions.RunSetup():
                # The run that has the turn may need the GPU that we are holding others off.
                self._launcher.stop_waiting_for_devices()
                job = self._jobs[action.cell]
                self._setup.begin_turn(job, self._provisioner.environments[action.cell])
            case actions.EndSetupTurn():
                self._setup.end_turn()
            case actions.WindDown():
                self._provisioner.cancel()
                with contextlib.suppress(OSError):
                    (self._logs.folder / STOP_FILE).touch()
            case _:
                unreachable(action)
        return None

    def _start(self, start: actions.StartWorker) -> events.Event:
        if not self._launcher.lease_devices(start):
            return events.DevicesBusy(start.worker)
        job = self._jobs[start.cell]
        try:
            process = self._launcher.launch(start, job, self._provisioner.environments[start.cell])
        except (OSError, CannotRun) as error:
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                self._journal.write_error = error
            self._launcher.release_devices(start.worker)
            return events.StartFailed(start.worker, str(error))
        self._processes[start.worker] = start, process
        self._explain(start.worker, f"starts: {start.reason}")
        return events.WorkerStarted(start.worker)

    def _explain(self, worker: str, reason: str) -> None:
        line = f"{self.now() - self._began:9.3f} s  {worker} {reason}\n"
        path = self._logs.folder / SCHEDULE_LOG
        with contextlib.suppress(OSError), path.open("ab") as log:
            log.write(line.encode(errors="backslashreplace"))
