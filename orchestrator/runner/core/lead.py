"""What a cell's lead must hear of the workers. It is the pytest that does the session's work."""

from __future__ import annotations

from collections import deque

from orchestrator.matrix.model import Group
from orchestrator.protocol.messages import Join, LeadCommand, NodeDown, NodeUp
from orchestrator.runner.core.worker import Worker


class Lead:
    """Queues commands for the lead's process, and hands them over as that asks."""

    def __init__(self, finder: Group) -> None:
        # With the variables, and the preloaded sanitizer, under which the conftest was imported.
        self.group = finder._replace(name="lead", wrapper=(), gpus=0, threads=1, exclusive=False)
        if finder.sanitizer not in ("thread", "address", "undefined"):
            self.group = self.group._replace(sanitizer="none")
        self.process: Worker | None = None
        self.is_needed = False  # until a worker joins, it waits ahead of the suite's own code
        self.has_ended = False
        self._commands: deque[LeadCommand] = deque()
        self._joined: set[str] = set()
        self._preparing: str | None = None
        self._lost_a_worker = self._is_finishing = False

    @property
    def is_due(self) -> bool:
        return self.process is None and not self.has_ended

    def join(self, worker: Worker, event: Join) -> None:
        self.is_needed = True
        self.wake()
        self._joined.add(worker.name)
        command = NodeUp(
            do="node-up",
            worker=worker.name,
            input=event["input"],
            conftests=event["conftests"],
            has_other_env=worker.group.env != self.group.env,
        )
        self._tell(command)

    def wake(self) -> None:
        if self.process and self.process.is_joining:
            self.process.answer(True)

    def worker_ended(self, worker: Worker, death: str | None, failed_to_warm_up: bool) -> None:
        if worker.name in self._joined:
            command = NodeDown(do="node-down", worker=worker.name, retried=worker.retried)
            if failed_to_warm_up:
                command["failed_to_warm_up"] = True
            elif death:
                command["death"], self._lost_a_worker = death, True
            self._tell(command)

    def finish(self, ran_everything: bool) -> None:
        """Let the lead end its session, after the cell's last worker."""
        if not self._is_finishing:
            self._is_finishing = True
            self._tell({"do": "finish", "whole": ran_everything and not self._lost_a_worker})

    def asked(self) -> str | None:
        """Answer the process's `ask`. Returns the worker that it has just prepared, if any."""
        prepared, self._preparing = self._preparing, None
        self._send_next()
        return prepared

    def _tell(self, command: LeadCommand) -> None:
        self._commands.append(command)
        self._send_next()

    def _send_next(self) -> None:
        if self.process and self.process.is_waiting and self._commands and not self.has_ended:
            command = self._commands.popleft()
            self._preparing = command["worker"] if command["do"] == "node-up" else None
            self.process.send(command)
