"""The real shell around the state machine: processes, the clock and the disk."""

from __future__ import annotations

import contextlib
import errno
import os
import time
from collections.abc import Callable, Iterator

from orchestrator.errors import CannotRun
from orchestrator.protocol.messages import EXIT_CANNOT_WRITE, unreachable
from orchestrator.runner.core import actions, events
from orchestrator.runner.core.blame import left_behind
from orchestrator.runner.core.state import RunState, drive
from orchestrator.runner.shell import worker_config
from orchestrator.runner.shell.context import Context
from orchestrator.runner.shell.launcher import Launcher
from orchestrator.runner.shell.process import WorkerProcess
from orchestrator.runner.shell.provisioning import Provisioner
from orchestrator.runner.shell.setup import SetupRunner
from orchestrator.runner.shell.worker_config import STOP_FILE

SCHEDULE_LOG = "schedule.log"
_TICK_SECONDS = 0.025


class Supervisor:
    """Tells the state machine what happens, and carries out what it decides."""

    def __init__(self, state: RunState, context: Context, provisioner: Provisioner) -> None:
        self._state = state
        self._context = context
        self._provisioner = provisioner
        self._launcher = Launcher(context)
        self._setup = SetupRunner(context)
        self._processes: dict[str, WorkerProcess] = {}
        self._epoch = time.time() - time.monotonic()
        self._began = self.now()
        self._deferred: list[Callable[[], None]] = []  # so that the first workers start sooner

    def run(self, once_started: Callable[[], None]) -> None:
        """Drive the run to its end. `once_started` is called after the first workers start."""
        system, logs = self._context.system, self._context.logs
        self._deferred = [once_started, lambda: system.guard(logs)]
        try:
            drive(self._state, self)
            self._do_deferred_work()
        finally:
            self._setup.end_turn()
            if self._provisioner.cancel() or self._processes:
                system.end_all()
            self._launcher.stop_waiting_for_devices()
            if strays := logs.shortened(system.close()):
                self._context.notice(left_behind("a worker", strays))
            worker_config.clear_sessions(logs)
            logs.close()

    def _do_deferred_work(self) -> None:
        while self._deferred:
            self._deferred.pop()()

    def now(self) -> float:
        return self._epoch + time.monotonic()

    def watch(self) -> Iterator[events.Event]:
        context, next_tick = self._context, 0.0
        while True:
            for task in context.inbox.take(max(0, next_tick - self.now())):
                if (event := task()) is not None:
                    yield event
            for event in self._news_of_workers():
                if isinstance(event, events.WorkerSaid) and event.event["e"] == "ready":
                    next_tick = 0  # its modules may call for more workers
                yield event
            if self.now() >= next_tick:
                next_tick = self.now() + _TICK_SECONDS
                if reason := self._why_stop():
                    yield events.StopRequested(reason, at_once=context.inbox.interrupts > 1)
                yield events.Tick()
                self._do_deferred_work()
                living = [process.pid for process in self._processes.values()]
                context.system.tidy([*living, *self._setup.pids])
                context.listener.show(self._state.progress())

    def _news_of_workers(self) -> Iterator[events.Event]:
        journal = self._context.journal
        for name, process in list(self._processes.items()):
            code = process.exit_code  # first, so that no last event is missed
            news = process.new_events()
            self._show_output(process)
            for event in news:
                journal.add_written(event, process.start.cell, name)
                yield events.WorkerSaid(name, event)
            if code is None:
                continue
            if code == EXIT_CANNOT_WRITE and self._is_disk_full():
                journal.write_error = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                yield events.StopRequested(self._why_stop() or "")
            del self._processes[name]
            yield self._launcher.conclude(process)

    def _show_output(self, process: WorkerProcess) -> None:
        """Pass on what a worker prints under `-s`, if no other runs tests beside it."""
        if (text := process.new_output()).strip() and not self._context.options.is_experiment:
            roles = [other.start.role for other in self._processes.values()]
            if roles.count("tests") == 1:
                self._context.listener.say(text.removesuffix("\n"))

    def _is_disk_full(self) -> bool:
        """Try the disk, since a test can exit with the same code or close the worker's journal."""
        probe = self._context.logs.folder / "probe"
        try:
            probe.write_bytes(bytes(1 << 18))
        except OSError:
            return True
        finally:
            probe.unlink(missing_ok=True)
        return False

    def _why_stop(self) -> str | None:
        if self._context.inbox.interrupts:
            return "the run was interrupted"
        if self._context.journal.write_error:
            return "the run stopped because its results could not be written"
        deadline = self._context.options.deadline
        if deadline is not None and time.monotonic() > deadline:
            return "the run's time was up"
        return None

    def perform(self, action: actions.Action) -> events.Event | None:
        match action:
            case actions.ShowResult():
                self._context.listener.result(*action)
            case actions.Send():
                self._processes[action.worker].send(action.command)
            case actions.Note():
                self._context.journal.add(action.event, action.cell)
            case actions.StartWorker():
                return self._start(action)
            case actions.Signal():
                self._processes[action.worker].signal(action.kind)
            case actions.Explain():
                self._explain(action.worker, action.reason)
            case actions.RunSetup():
                # The run that has the turn may need the GPU that we are holding others off.
                self._launcher.stop_waiting_for_devices()
                job = self._context.jobs[action.cell]
                self._setup.begin_turn(job, self._provisioner.environments[action.cell])
            case actions.EndSetupTurn():
                self._setup.end_turn()
            case actions.WindDown():
                self._provisioner.cancel()
                with contextlib.suppress(OSError):
                    (self._context.logs.folder / STOP_FILE).touch()
            case _:
                unreachable(action)
        return None

    def _start(self, start: actions.StartWorker) -> events.Event:
        if not self._launcher.lease_devices(start):
            return events.DevicesBusy(start.worker)
        try:
            process = self._launcher.launch(start, self._provisioner.environments[start.cell])
        except (OSError, CannotRun) as error:
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                self._context.journal.write_error = error
            self._launcher.release_devices(start.worker)
            return events.StartFailed(start.worker, str(error))
        self._processes[start.worker] = process
        self._explain(start.worker, f"starts: {start.reason}")
        return events.WorkerStarted(start.worker)

    def _explain(self, worker: str, reason: str) -> None:
        line = f"{self.now() - self._began:9.3f} s  {worker} {reason}\n"
        path = self._context.logs.folder / SCHEDULE_LOG
        with contextlib.suppress(OSError), path.open("ab") as log:
            log.write(line.encode(errors="backslashreplace"))
