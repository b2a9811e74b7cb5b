"""Hold a cell to the number of workers that its suite allows."""

from __future__ import annotations

from typing import get_args

from orchestrator.protocol.messages import WorkerLimit


class Admission:
    """Learns of a limit from the first worker to meet it, when others may have started already."""

    def __init__(self) -> None:
        self.limit: WorkerLimit = "none"
        self._started_within: set[str] = set()  # workers that started once the limit was known
        self._kept: dict[str, str] = {}  # of those that started before: one for each scope

    def note_start(self, worker: str) -> None:
        if self.limit != "none":
            self._started_within.add(worker)

    def admit(self, worker: str, group: str, limit: WorkerLimit) -> bool:
        """Take a worker's word for a limit, and say whether that worker may stay."""
        limits = get_args(WorkerLimit)
        if limits.index(limit) > limits.index(self.limit):
            self.limit, self._started_within, self._kept = limit, set(), {}
        scope = group if self.limit == "one-per-group" else ""
        return worker in self._started_within or self._kept.setdefault(scope, worker) == worker
