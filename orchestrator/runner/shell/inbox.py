"""How other threads and signal handlers reach the supervisor's thread."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from queue import Empty, SimpleQueue

from orchestrator.runner.core import events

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
        """Waits that long at most."""
        tasks = []
        with contextlib.suppress(Empty):
            tasks.append(self._tasks.get(timeout=seconds))
            while True:
                tasks.append(self._tasks.get_nowait())
        return list(filter(None, tasks))
