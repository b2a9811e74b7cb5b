"""One group at one moment, as the scheduler sees it."""

from __future__ import annotations

from typing import NamedTuple

from orchestrator.runner.core.scheduling.queue import GroupQueue


class Outlook(NamedTuple):
    """A group's waiting work, and the workers that it has for it. The queue is only to be read."""

    cell: str
    queue: GroupQueue
    seconds: float | None  # of work that waits
    workers: int
    staying: int  # workers that are not leaving
    idle: int  # those of them that are starting, or have nothing to do
    fresh: int  # those of them that have had no work yet
    spares: int  # idle workers that it should have, to take over from those that it will lose
    is_full: bool
    is_overdue: bool  # its work has waited beside idle CPUs for longer than a start takes

    @property
    def seconds_each(self) -> float:
        return (self.seconds or 0) / max(1, self.staying)
