"""Start the worker that the state machine asks for, on leased GPUs."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from orchestrator.environments.store.folders import Environment
from orchestrator.machine.gpus import Gpu, Gpus
from orchestrator.matrix.model import Group
from orchestrator.protocol.messages import Facts
from orchestrator.record.events import WorkerFields
from orchestrator.record.journal import WORKERS
from orchestrator.runner.core.actions import StartWorker
from orchestrator.runner.core.events import SanitizerReport, WorkerExited
from orchestrator.runner.shell import worker_config
from orchestrator.runner.shell.context import Context
from orchestrator.runner.shell.process import WorkerProcess
from orchestrator.runner.system import Launch

if TYPE_CHECKING:
    from orchestrator.machine.leases import GpuPool, Lease
    from orchestrator.runner.shell.command import Command


class Launcher:
    """Starts and configures worker processes, and holds their GPUs until they end."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._pool: GpuPool | None = None
        self._leases: dict[str, Lease] = {}
        self._commands: dict[str, Command] = {}
        self._has_said_waiting = False

    def lease_devices(self, start: StartWorker) -> bool:
        if not start.group.gpus:
            return True
        if self._pool is None:
            from orchestrator.machine.leases import GpuPool

            self._pool = GpuPool(self._context.gpus.devices)
        lease = self._pool.acquire(start.group)
        if self._pool.is_waiting_for_another_run and not self._has_said_waiting:
            self._has_said_waiting = True
            self._context.listener.say("waiting for a GPU that another run holds")
        if lease:
            self._leases[start.worker] = lease
        return lease is not None

    def release_devices(self, worker: str) -> None:
        if self._pool and worker in self._leases:
            self._pool.release(self._leases.pop(worker))

    def stop_waiting_for_devices(self) -> None:
        if self._pool:
            self._pool.stop_waiting()

    def launch(self, start: StartWorker, environment: Environment) -> WorkerProcess:
        context, job = self._context, self._context.jobs[start.cell]
        name, cell = start.worker, job.cell
        if start.role == "command":
            from orchestrator.runner.shell.command import Command

            self._commands[name] = Command(start, cell, context.root, context.logs)
            start = start._replace(group=self._commands[name].group)
        group = start.group
        devices = self._leases[name].devices if name in self._leases else ()
        env = worker_config.job_variables(job, group.env, environment)
        env, wrapper = _with_devices(group, devices, env), group.wrapper
        if devices:
            facts = _device_facts(devices[0], context.gpus)
            context.journal.add({"e": "facts", "facts": facts}, cell.id)
        if group.sanitizer != "none":
            from orchestrator.machine import sanitizers

            prefix = context.logs.prefix(name)
            wrapper, env = sanitizers.prepare(cell, group, environment.python, prefix, env)
        is_worker = start.role != "command"
        command = worker_config.command_line(start, wrapper, environment, env)
        launch = Launch(name, command, context.root / cell.cwd, env, is_worker)
        process = WorkerProcess(start, launch, context)
        if is_worker:
            process.send(worker_config.config_for(start, context, devices))
        entry = WorkerFields(e="worker", worker=name, group=group.name, started=time.time())
        entry["log"] = f"{WORKERS}/{name}.log"
        if devices:
            entry["gpus"] = [gpu.uuid for gpu in devices]
        context.journal.add(entry, cell.id)
        return process

    def conclude(self, process: WorkerProcess) -> WorkerExited:
        """Collect a worker's exit and free its GPUs. Call it after reading its last events."""
        start, end, logs = process.start, process.conclude(), self._context.logs
        if start.group.sanitizer != "none":
            from orchestrator.machine import sanitizers

            found, was_loaded = sanitizers.conclude(start.group, logs.prefix(start.worker))
            end = end._replace(
                report=found
                and SanitizerReport(found.headline, found.text, found.outside_any_test),
                sanitizer_missing=None if was_loaded else sanitizers.never_loaded(start.group),
            )
        if command := self._commands.pop(start.worker, None):
            end = end._replace(reported=command.conclude())
        logs.publish(start.worker)
        self.release_devices(start.worker)
        return end


def _device_facts(gpu: Gpu, gpus: Gpus) -> Facts:
    facts = Facts()
    if gpu.name:
        facts["gpu"] = gpu.name
    if gpus.driver:
        facts["driver"] = gpus.driver
    if gpu.driver_model:
        facts["driver_model"] = gpu.driver_model
    return facts


def _with_devices(group: Group, devices: Sequence[Gpu], env: Mapping[str, str]) -> dict[str, str]:
    """Keep a worker to its devices and its share of them. With none, it sees the caller's."""
    env = dict(env)
    if devices:
        env["CUDA_VISIBLE_DEVICES"] = ",".join(gpu.entry for gpu in devices)
    is_alone = bool(devices) and (group.exclusive or all(gpu.takes_one_process for gpu in devices))
    if not is_alone:
        # JAX would take three quarters of the device at its first call.
        env.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    return env
