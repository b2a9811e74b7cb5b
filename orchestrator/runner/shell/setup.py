"""Run a cell's `[[setup]]` commands.

They write into the project, where another cell's would overwrite what they made. So a lock on the
project is held from a cell's first command to its last test, against other runs too.
"""

from __future__ import annotations

import contextlib
import subprocess
import threading
import time
from typing import TYPE_CHECKING

from orchestrator import files
from orchestrator.environments.spec import layout
from orchestrator.environments.spec.recipe import recipe_for
from orchestrator.environments.store.folders import Environment
from orchestrator.errors import CannotRun
from orchestrator.matrix.model import SetupStep
from orchestrator.record.types import SetupResult
from orchestrator.runner.core import events
from orchestrator.runner.job import Job
from orchestrator.runner.shell import worker_config
from orchestrator.runner.shell.context import Context
from orchestrator.runner.shell.logs import read_bounded
from orchestrator.runner.system import Launch

if TYPE_CHECKING:
    from filelock import BaseFileLock

_POLL_SECONDS = 0.1


class SetupRunner:
    """Runs one cell's commands at a time in a thread, and posts the outcome as an event."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._thread: threading.Thread | None = None
        self._lock: BaseFileLock | None = None
        self._is_over = threading.Event()
        self._started: dict[str, subprocess.Popen[bytes]] = {}  # in this turn
        self._turns = 0

    @property
    def pids(self) -> list[int]:
        return [child.pid for child in list(self._started.values()) if child.returncode is None]

    def begin_turn(self, job: Job, environment: Environment) -> None:
        self._turns += 1
        self._is_over.clear()
        self._thread = threading.Thread(target=self._run, args=[job, environment], daemon=True)
        self._thread.start()

    def end_turn(self) -> None:
        """Let the next cell in, and end what the commands left running, such as a server."""
        self._is_over.set()
        if self._thread:
            self._thread.join()
        while self._started:
            self._context.system.end_leftovers(*self._started.popitem())
        if self._lock:
            self._lock.release()
        self._thread = self._lock = None

    def _run(self, job: Job, environment: Environment) -> None:
        results: list[SetupResult] = []
        failure = None
        try:
            if self._take_lock(job.cell.id):
                failure = self._run_steps(job, environment, results)
                failure = failure or self._check_packages(job, environment)
        except Exception as error:  # the supervisor would wait for ever
            failure = f"setup could not run: {error}"
        if not self._is_over.is_set():
            self._context.inbox.post(lambda: self._report(job.cell.id, results, failure))

    def _check_packages(self, job: Job, environment: Environment) -> str | None:
        """Record the versions that the commands have changed, and object if the matrix would."""
        from orchestrator.environments.store.checking import check_requirements

        below = environment.below.versions if environment.below else {}
        installed = layout.distributions(environment.folder).values()
        now = below | {package.name: package.version for package in installed}
        built = below | environment.packages
        packages = {name: now[name] for name in built if name in now}
        if packages == built:
            return None
        root, journal, inbox = self._context.root, self._context.journal, self._context.inbox
        inbox.post(lambda: journal.add({"e": "set", "packages": packages}, job.cell.id))
        if job.cell.install.lock:
            changed = min(name for name, _ in built.items() - packages.items())
            return f"setup changed {changed}, which `lock` holds to {built[changed]}"
        try:
            recipe = recipe_for(job.cell, root, environment.below)
            check_requirements(recipe, root, environment.folder, now)
        except CannotRun as error:
            return f"after setup, {error.messages[0]}"
        return None

    def _take_lock(self, cell_id: str) -> bool:
        from filelock import FileLock, Timeout

        path = files.state_folder(self._context.root) / "setup.lock"
        self._lock = FileLock(path, thread_local=False)
        has_said_so = False
        while not self._is_over.is_set():
            try:
                self._lock.acquire(timeout=_POLL_SECONDS)
                return True
            except Timeout:
                if not has_said_so:
                    has_said_so = True
                    self._context.say(f"{cell_id}: waiting for another run's setup")
        return False

    def _run_steps(
        self, job: Job, environment: Environment, results: list[SetupResult]
    ) -> str | None:
        """Run the commands that are not done already, and say which failed, if one did."""
        from orchestrator.runner.shell.setup_stamps import Stamps

        env = worker_config.job_variables(job, job.cell.env, environment)
        stamps = Stamps(self._context.root, job.cell, environment)
        try:
            for index, step in enumerate(job.cell.setup):
                result = SetupResult(run=list(step.run), outcome="skipped", seconds=0, output="")
                results.append(result)
                if stamps.is_fresh(index):
                    continue
                began, result["outcome"] = time.monotonic(), "failed"
                stamp = stamps.watch(index)
                name = f"setup-{self._turns}-{index + 1}"
                why = self._run_step(name, step, env, environment, result)
                result["seconds"] = round(time.monotonic() - began, 3)
                if why:
                    return f"setup failed: {files.shell_words(step.run)}: {why}"
                result["outcome"] = "passed"
                stamp()
        finally:
            stamps.save()
        return None

    def _run_step(
        self,
        name: str,
        step: SetupStep,
        env: dict[str, str],
        environment: Environment,
        result: SetupResult,
    ) -> str | None:
        """Run one command, put its output into `result`, and say why it failed, if it did."""
        root, system, logs = self._context.root, self._context.system, self._context.logs
        log = logs.log(name)
        try:
            command = worker_config.in_the_cell(step.run, env, environment, is_a_test=False)
            launch = Launch(name, command, root / step.cwd, env, is_worker=False)
            with log.open("ab") as file:
                process = self._started[name] = system.start(launch, file)
        except CannotRun as error:
            return str(error)
        except OSError as error:
            return f"{error.strerror}: {error.filename}"
        while process.returncode is None:
            if self._is_over.is_set():
                system.signal(process, "kill")
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_POLL_SECONDS)
        result["output"] = read_bounded(log)
        logs.publish(name)
        return system.status(process.returncode).text if process.returncode else None

    def _report(self, cell: str, results: list[SetupResult], failure: str | None) -> events.Event:
        self._context.journal.add({"e": "set", "setup": results}, cell)
        if failure is None:
            return events.SetupPassed(cell)
        details = results[-1]["output"] if results else ""
        self._context.journal.add(
            {"e": "problem", "kind": "failed", "message": failure, "details": details}, cell
        )
        return events.CellUnusable(cell)
