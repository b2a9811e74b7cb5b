"""A cell's lead: the pytest that runs the suite's session hooks, as xdist's controller would."""

from __future__ import annotations

from collections import deque

from orchestrator.matrix.model import Group
from orchestrator.protocol.messages import Join, LeadCommand, NodeDown, NodeUp, WorkerEvent
from orchestrator.runner.core.worker import Worker


class Lead:
    """Knows whether a cell has a lead, and queues the commands that the lead's process asks for.

    A process may be started on a guess. It then waits ahead of the suite's own code, until a
    worker joins it or it is released.
    """

    def __init__(self) -> None:
        self.group: Group | None = None  # that its process runs with; None while none is wanted
        self.process: Worker | None = None
        self.is_needed = False  # a worker has joined
        self.has_ended = False
        self._commands: deque[LeadCommand] = deque()
        self._joined: set[str] = set()
        self._preparing: str | None = None
        self._lost_a_worker = self._is_finishing = False

    def ask_for(self, finder: Group) -> None:
        """Want a process with the variables and preloaded sanitizer of the group `finder`."""
        if self.group is None:
            is_preloaded = finder.sanitizer in ("thread", "address", "undefined")
            group = finder._replace(name="lead", wrapper=(), gpus=0, threads=1, exclusive=False)
            self.group = group if is_preloaded else group._replace(sanitizer="none")

    def release_if_unneeded(self) -> None:
        """Send away a process that was started on a guess, if no worker has joined it."""
        if not self.is_needed:
            _answer_join(self.process, False)
            self.group = self.process = None

    def join(self, worker: Worker, event: Join) -> None:
        self.ask_for(worker.group)
        assert self.group
        self.is_needed = True
        _answer_join(self.process, True)
        self._joined.add(worker.name)
        command = NodeUp(
            do="node-up",
            worker=worker.name,
            input=event["input"],
            conftests=event["conftests"],
            has_other_env=worker.group.env != self.group.env,
        )
        self._tell(command)

    def worker_ended(self, worker: Worker, failed_to_warm_up: bool) -> None:
        if worker.name in self._joined:
            command = NodeDown(do="node-down", worker=worker.name, retried=worker.retried)
            if failed_to_warm_up:
                command["failed_to_warm_up"] = True
            elif worker.death:
                command["death"], self._lost_a_worker = worker.death, True
            self._tell(command)

    def finish(self, ran_everything: bool) -> None:
        """Let the lead end its session, after the cell's last worker."""
        if not self._is_finishing:
            self._is_finishing = True
            self._tell({"do": "finish", "whole": ran_everything and not self._lost_a_worker})

    def hear(self, process: Worker, event: WorkerEvent) -> str | None:
        """Answer a lead's process. Returns the worker that it has just prepared, if any."""
        process.hear(event)
        if process is not self.process:  # it has been released
            _answer_join(process, False)
        elif self.is_needed and event["e"] == "join":
            _answer_join(process, True)
        elif event["e"] == "ask":
            prepared, self._preparing = self._preparing, None
            self._send_next()
            return prepared
        return None

    def process_ended(self, process: Worker) -> bool:
        """Note the end of a lead's process. Returns whether workers relied on it."""
        if process is not self.process:
            return False
        if self.is_needed:
            self.has_ended = True
        else:
            self.group = self.process = None
        return self.is_needed

    def _tell(self, command: LeadCommand) -> None:
        self._commands.append(command)
        self._send_next()

    def _send_next(self) -> None:
        if self.process and self.process.is_waiting and self._commands and not self.has_ended:
            command = self._commands.popleft()
            self._preparing = command["worker"] if command["do"] == "node-up" else None
            self.process.send(command)


def _answer_join(process: Worker | None, yes: bool) -> None:
    if process and process.is_joining:
        process.answer(yes)
