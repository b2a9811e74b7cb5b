"""What can happen to a run. The shell reports these to `RunState.handle`."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from orchestrator.protocol.messages import WorkerEvent
from orchestrator.protocol.outcomes import Result


class Tick(NamedTuple):
    """Time has passed, and all that workers have said so far has been reported."""


class EnvironmentReady(NamedTuple):
    """A cell's environment has been built or found."""

    cell: str
    has_xdist: bool = False


class SetupPassed(NamedTuple):
    """A cell's `[[setup]]` commands have run."""

    cell: str


class CellUnusable(NamedTuple):
    """A cell's GPU, environment or set-up is missing. The record already says why."""

    cell: str


class WorkerStarted(NamedTuple):
    """An answer to `StartWorker`: the process runs."""

    worker: str


class DevicesBusy(NamedTuple):
    """An answer to `StartWorker`: its GPUs cannot be had for now."""

    worker: str


class StartFailed(NamedTuple):
    """An answer to `StartWorker`: the system refused to start the process."""

    worker: str
    error: str


class WorkerSaid(NamedTuple):
    """A worker wrote an event. The record already holds it."""

    worker: str
    event: WorkerEvent


class ExitStatus(NamedTuple):
    """How a process ended, in terms that are the same on every system."""

    kind: Literal["success", "error", "crash", "killed"]  # killed: from outside
    text: str  # such as "exit code 2" or "SIGSEGV"


class SanitizerReport(NamedTuple):
    """A sanitizer's report that its worker died before passing on."""

    headline: str
    text: str
    outside_any_test: str  # the headline where no test is to blame


class Reported(NamedTuple):
    """What a command's JUnit files hold."""

    tests: Mapping[str, Result]
    flaws: Sequence[str]  # one line for each file that is missing, stale or cut off


class WorkerExited(NamedTuple):
    """A worker's process has ended, and its last event has been reported."""

    worker: str
    status: ExitStatus
    log: str = ""  # from where the worker last began something
    output: str = ""  # what pytest had captured of the running test
    strays: Sequence[str] = ()  # what it left running, which has been ended
    report: SanitizerReport | None = None
    sanitizer_missing: str | None = None  # a message, if the group's sanitizer never loaded
    reported: Reported | None = None  # for a group with `junit`


class StopRequested(NamedTuple):
    """The run must end early."""

    reason: str
    at_once: bool = False  # with no time for fixtures to clean up


Event = (
    Tick
    | EnvironmentReady
    | SetupPassed
    | CellUnusable
    | WorkerStarted
    | DevicesBusy
    | StartFailed
    | WorkerSaid
    | WorkerExited
    | StopRequested
)
