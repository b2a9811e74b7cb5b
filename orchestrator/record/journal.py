"""The journal: the supervisor's events in one file, and each worker's in its own."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from orchestrator.protocol.masking import without_secrets
from orchestrator.protocol.messages import WorkerEvent
from orchestrator.record.builder import Builder
from orchestrator.record.events import SupervisorEvent
from orchestrator.record.types import Record

JOURNAL = "journal.jsonl"
WORKERS = "workers"


class Journal:
    """Writes a run's events to disk and folds them into its record, with secrets masked."""

    def __init__(self, folder: Path, secrets: Mapping[str, str]) -> None:
        self.folder = folder
        self.secrets = secrets
        self.write_error: OSError | None = None
        self._builder = Builder()
        (folder / WORKERS).mkdir(parents=True, exist_ok=True)
        self._file = (folder / JOURNAL).open("wb", buffering=0)

    def add(self, event: SupervisorEvent, cell: str | None = None) -> None:
        event = without_secrets(event, self.secrets)
        self._builder.apply(event, cell)
        data = (json.dumps(event if cell is None else {**event, "cell": cell}) + "\n").encode()
        try:
            while data and not self.write_error:
                data = data[self._file.write(data) :]
        except OSError as error:
            self.write_error = error  # the record in memory is still whole

    def add_written(self, event: WorkerEvent, cell: str, worker: str) -> None:
        """Add an event that a worker has already masked and written to its own file."""
        self._builder.apply(event, cell, worker)

    def close(self) -> Record:
        self._file.close()
        return self._builder.build()


def _events(path: Path) -> Iterator[Any]:
    with path.open("rb") as file:
        for line in file:
            if line.endswith(b"\n"):  # a kill or a full disk can cut the last one short
                yield json.loads(line)


def replay(folder: Path) -> Record:
    builder = Builder()
    unread: dict[str, str] = {}

    def read_worker(name: str) -> None:
        cell_id, path = unread.pop(name), folder / WORKERS / f"{Path(name).name}.jsonl"
        for event in _events(path) if path.is_file() else ():
            builder.apply(event, cell_id, name)

    for event in _events(folder / JOURNAL):
        builder.apply(event, event.get("cell"))
        if event["e"] == "worker" and "started" in event:
            unread[event["worker"]] = event["cell"]
        elif event["e"] == "worker" and "ended" in event:
            read_worker(event["worker"])
    for name in list(unread):
        read_worker(name)
    return builder.build()
