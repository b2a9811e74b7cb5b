"""What the supervisor writes to the journal. A stored format: add keys, and change none."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, TypedDict

from orchestrator.protocol.messages import Attempt, LateFailure, Measured, Notice, Problem
from orchestrator.record.types import CellDetails, RecordDetails, WorkerDetails

if TYPE_CHECKING:
    from typing_extensions import NotRequired


class RunFields(RecordDetails):
    """Fields to set in the record itself."""

    e: Literal["set"]


class CellFields(CellDetails):
    """Fields to set in a cell."""

    e: Literal["set"]
    axes: NotRequired[dict[str, str]]
    packages: NotRequired[dict[str, str]]


class WorkerFields(WorkerDetails):
    """Fields to set in a worker's entry. The first for a worker has its group and its start."""

    e: Literal["worker"]
    worker: str
    group: NotRequired[str]
    started: NotRequired[float]


class Unused(TypedDict):
    """A process was started in case it was needed, and has run nothing of the suite's."""

    e: Literal["unused"]
    worker: str


class Modules(TypedDict):
    """Modules that a group is to import. Each stands as `not-run` until its tests are planned."""

    e: Literal["modules"]
    group: str
    modules: list[str]


class Planned(TypedDict):
    """A module's selected tests. Each stands as `not-run` until it has an attempt."""

    e: Literal["planned"]
    module: str
    tests: dict[str, str]  # the group of each


class SupervisorAttempt(Attempt):
    """An attempt that its worker did not report, such as a crash."""

    group: str


SupervisorEvent = (
    RunFields
    | CellFields
    | WorkerFields
    | Unused
    | Modules
    | Planned
    | SupervisorAttempt
    | LateFailure
    | Measured
    | Problem
    | Notice
)
