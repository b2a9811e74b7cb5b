"""One group at one moment, as the scheduler sees it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from orchestrator.runner.core.cell import CellRun
from orchestrator.runner.core.scheduling.queue import GroupQueue
from orchestrator.runner.core.worker import Worker


class Outlook(NamedTuple):
    """A group's waiting work, and the workers that it has for it."""

    run: CellRun
    queue: GroupQueue
    seconds: float | None  # of work that waits
    staying: int  # workers that are not leaving
    starting: int  # those of them that have had no work yet
    is_full: bool
    is_about_to_grow: bool  # a worker holds a module that it will share once it has imported it

    @staticmethod
    def of(run: CellRun, queue: GroupQueue, workers: Sequence[Worker]) -> Outlook:
        staying = [worker for worker in workers if not worker.is_leaving]
        return Outlook(
            run,
            queue,
            queue.seconds_left(),
            staying=len(staying),
            starting=sum(worker.is_starting for worker in staying),
            is_full=len(workers) >= queue.worker_limit,
            is_about_to_grow=any(worker.is_about_to_share for worker in staying),
        )

    @property
    def seconds_each(self) -> float:
        return (self.seconds or 0) / max(1, self.staying)
