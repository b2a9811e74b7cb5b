"""What the state machine asks the shell to do."""

from typing import Literal, NamedTuple

from orchestrator.matrix.model import Group
from orchestrator.protocol.messages import Command, WorkerLimit
from orchestrator.protocol.outcomes import Result
from orchestrator.record.events import SupervisorEvent

Role = Literal["tests", "command", "coverage", "lead"]
SignalKind = Literal["stacks", "interrupt", "kill"]


class StartWorker(NamedTuple):
    """Lease the group's GPUs and start a process. The shell must answer before anything else."""

    worker: str
    cell: str
    group: Group
    role: Role
    slot: int  # the lowest number that no living worker of the run has
    round: int
    broken: tuple[str, ...]  # modules that it must not import
    reason: str
    has_lead: bool = False  # its cell's, running or about to
    limit: WorkerLimit = "none"  # as far as its cell's earlier workers have found out
    hooks_set_coverage: bool = False


class Send(NamedTuple):
    """Answer a worker's `ask`, `needs`, `join` or `peek`."""

    worker: str
    command: Command


class Signal(NamedTuple):
    """Signal a worker. After `stacks` it has timed out, and what it says no longer counts."""

    worker: str
    kind: SignalKind


class Note(NamedTuple):
    """Add an event to the record: to a cell's part, or with no cell to the run's."""

    cell: str | None
    event: SupervisorEvent


class ShowResult(NamedTuple):
    """Tell the user that a test is settled."""

    cell: str
    test_id: str
    result: Result
    verbose: bool


class Explain(NamedTuple):
    """Log why a worker ends."""

    worker: str
    reason: str


class RunSetup(NamedTuple):
    """Take the project's turn at `[[setup]]`, and run a cell's commands."""

    cell: str


class EndSetupTurn(NamedTuple):
    """No test needs the output of the last set-up any more."""


class WindDown(NamedTuple):
    """Start no more builds, and have workers stop after their running test."""


Action = (
    StartWorker | Send | Signal | Note | ShowResult | Explain | RunSetup | EndSetupTurn | WindDown
)


class Outbox:
    """The time of the event that is being handled, and the actions that it has led to so far."""

    def __init__(self) -> None:
        self.now = 0.0
        self._actions: list[Action] = []

    def add(self, action: Action) -> None:
        self._actions.append(action)

    def take(self) -> list[Action]:
        actions, self._actions = self._actions, []
        return actions
