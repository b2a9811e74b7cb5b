"""One group at one moment, as the scheduler sees it."""

from __future__ import annotations

from typing import NamedTuple

from orchestrator.runner.core.scheduling.queue import GroupQueue

FEWER_QUEUES = "CUDA_DEVICE_MAX_CONNECTIONS"


class Outlook(NamedTuple):
    """A group's waiting work, and the workers that it has for it. The queue is only to be read."""

    cell: str
    queue: GroupQueue
    seconds: float | None  # of work that waits
    workers: int
    staying: int  # workers that are not leaving
    starting: int  # those of them that have had no work yet
    is_full: bool
    is_about_to_grow: bool  # a worker holds a module that it will share once it has imported it

    @property
    def seconds_each(self) -> float:
        return (self.seconds or 0) / max(1, self.staying)
