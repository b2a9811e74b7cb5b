"""What a run is asked to do, and to whom it reports."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

from orchestrator.matrix.model import Cell
from orchestrator.protocol.choices import MissingGpu
from orchestrator.protocol.outcomes import Result
from orchestrator.runner.core.history import History

if TYPE_CHECKING:
    from pathlib import Path

    from orchestrator.protocol.trials import Plan


class Script(NamedTuple):
    """What one fresh worker is to do: modules in order, each with its tests or only imported."""

    group: str
    steps: Sequence[tuple[str, Sequence[str]]]


class Job(NamedTuple):
    """One cell, and which of its tests to run."""

    cell: Cell  # bound
    groups: tuple[str, ...]
    pytest_args: tuple[str, ...] = ()
    only: frozenset[str] | None = None  # ids of tests, or of what holds them
    named: tuple[str, ...] = ()  # those of `only` that the user typed, which must exist
    scripts: Sequence[Script] = ()  # these run as well as `only`
    recorded_ids: Sequence[str] = ()  # of the run that this repeats, in case some are random
    hash_seed: str | None = None
    shuffle_seed: int | None = None
    run_options: tuple[str, ...] = ()  # those of `run` that change the cell, for its commands
    had_lead: bool = False  # in the run that this repeats
    exact: bool = False  # install `deps` and nothing else
    environment: Mapping[str, str] | None = None  # in place of the caller's variables
    plan: "Plan | None" = None  # trials for its worker to carry out as it starts


class Options(NamedTuple):
    """What holds for all the jobs of a run."""

    workers: int | None = None  # None: as many as the CPUs carry
    missing_gpu: MissingGpu | None = None
    shard: tuple[int, int] | None = None
    timings: Mapping[str, History] | None = None  # by cell, the same for all shards
    repeat: int = 1
    locked: bool = False
    wheel_folder: "Path | None" = None
    install_only: bool = False
    may_download_python: bool = True
    is_experiment: bool = False  # leaves no history and ignores -x, --lf and coverage
    deadline: float | None = None  # on the monotonic clock
    refresh: bool = False  # resolve and build anew
    has_siblings: bool = False  # other nox sessions run cells too, so report files need their names
    no_build: bool = False  # use the last build though it is stale


class Progress(NamedTuple):
    """How far a cell has come."""

    cell: str
    doing: str
    done: int
    planned: int
    failed: int


class Listener(Protocol):
    """Receives a run's messages, results and progress as it goes on."""

    def say(self, text: str) -> None: ...

    def result(self, cell: str, test_id: str, result: Result, verbose: bool) -> None: ...

    def show(self, progress: Sequence[Progress]) -> None: ...


class Silent(NamedTuple):
    """A listener that shows no results, since trials fail on purpose."""

    tell: Callable[[str], None]

    def say(self, text: str) -> None:
        self.tell(text)

    def result(self, cell: str, test_id: str, result: Result, verbose: bool) -> None:
        pass

    def show(self, progress: Sequence[Progress]) -> None:
        pass
