"""What the parts of the shell share, and how their threads reach the supervisor's."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import NamedTuple

from orchestrator.machine.gpus import Gpus
from orchestrator.record.journal import Journal
from orchestrator.runner.core import events
from orchestrator.runner.job import Job, Listener, Options
from orchestrator.runner.shell.logs import Logs
from orchestrator.runner.system import System

# Work that another thread hands to the supervisor's. It may end in an event.
Task = Callable[[], events.Event | None]


class Inbox:
    """Takes tasks and interrupts from anywhere, and wakes the supervisor."""

    def __init__(self) -> None:
        self._tasks: SimpleQueue[Task | None] = SimpleQueue()
        self.interrupts = 0

    def post(self, task: Task | None = None) -> None:
        self._tasks.put(task)

    def interrupt(self, *_: object) -> None:
        self.interrupts += 1
        self.post()

    def take(self, seconds: float) -> list[Task]:
        """Return the tasks that have been posted, after waiting at most `seconds` for one."""
        tasks = []
        with contextlib.suppress(Empty):
            tasks.append(self._tasks.get(timeout=seconds))
            while True:
                tasks.append(self._tasks.get_nowait())
        return list(filter(None, tasks))


class Context(NamedTuple):
    """What is the same throughout one run. Other threads leave `journal` and `listener` alone."""

    root: Path
    jobs: Mapping[str, Job]  # by cell
    options: Options
    gpus: Gpus
    capacity: int  # places for workers
    uid: str
    journal: Journal
    logs: Logs
    system: System
    inbox: Inbox
    listener: Listener

    def say(self, text: str) -> None:
        """Tell the user something, from any thread."""
        self.inbox.post(lambda: self.listener.say(text))

    def notice(self, message: str, cell: str | None = None) -> None:
        self.journal.add({"e": "notice", "message": message}, cell)
