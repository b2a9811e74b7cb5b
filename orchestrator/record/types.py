"""The record, exactly as report.json holds it.

Optional keys, in the classes with `total=False`, are left out when empty. Times are seconds since
the epoch. The fields of a result are in protocol/outcomes.py.
"""

from typing import Any, Literal, TypedDict, get_args

from orchestrator.protocol.ids import command_id
from orchestrator.protocol.ids import module_of as module_of
from orchestrator.protocol.outcomes import FAILING as FAILING
from orchestrator.protocol.outcomes import OUTCOMES as OUTCOMES
from orchestrator.protocol.outcomes import Outcome as Outcome
from orchestrator.protocol.outcomes import ProblemKind as ProblemKind
from orchestrator.protocol.outcomes import Result as Result

FORMAT = 1
PASSING = frozenset(("passed", "xpassed"))
EVER_FAILED = FAILING | {"flaky"}  # in any attempt

Verdict = Literal["passed", "partial", "error", "failed"]  # from best to worst
VERDICTS: tuple[Verdict, ...] = get_args(Verdict)


class _Test(TypedDict):
    id: str  # a module's path alone, where the module did not import or was never collected
    group: str


class Test(_Test, Result, total=False):
    """One entry. Its own fields are those of the attempt that decided the outcome."""

    attempts: list[Result]  # all of them, where there was more than one


class _Problem(TypedDict):
    kind: ProblemKind
    message: str


class Problem(_Problem, total=False):
    """Something red that is not one test's outcome."""

    details: str
    worker: str
    derived: bool  # follows from the rest of the cell, so a merge works it out anew


class PytestWarning(TypedDict):
    """A warning, counted over the tests that raised it."""

    text: str
    count: int
    tests: list[str]  # the first few


class WorkerDetails(TypedDict, total=False):
    """What a worker's entry gains as it runs."""

    ready: float  # when pytest had started
    imported_after: list[int]  # for each of its `modules`, how many tests it had run by then
    ended: float
    exit: str  # why it ended
    log: str  # relative to the record's folder
    gpus: list[str]
    strays: list[str]  # processes that it left behind, which were ended


class Worker(WorkerDetails):
    """One process, with what it did in order."""

    id: str
    group: str
    started: float
    modules: list[str]  # in the order of import
    tests: list[str]  # in the order in which they ran


class SetupResult(TypedDict):
    """One `[[setup]]` command. It is `skipped` where its `inputs` had not changed."""

    run: list[str]
    outcome: Literal["passed", "failed", "skipped"]
    seconds: float
    output: str


class Shard(TypedDict):
    """One of the parts that a cell was split into."""

    index: int  # from 1
    count: int
    split: str  # a digest of the whole assignment; shards that fit together share it


class Search(TypedDict):
    """How much `races` tried."""

    tests: int
    tried: int
    left_out: int
    lines: int  # of the library, which the tests that were tried reach
    held: int  # those at which a thread was held
    pauses: int
    shared: int  # tests whose objects were shared


class CellDetails(TypedDict, total=False):
    """The optional fields of a cell."""

    matrix: str
    groups: list[str]  # those that were selected
    groups_without_gpu: list[str]  # selected and left out, as `missing-gpu = "skip"` allows
    why_no_gpu: str
    lazy_modules: list[str]  # all test modules in pytest's order, if imported only when needed
    settings: dict[str, Any]  # as in a matrix file, with {root} and {env:NAME} unfilled
    conda_packages: dict[str, str]  # of an `environment`, each with its version and build
    layer: list[str]  # those of `packages` that the cell added above its `environment`
    run_options: list[str]  # such as --threads=4, which a command must repeat
    sources: dict[str, str]  # packages that came from a path or a URL, not an index
    builds: dict[str, str]  # a digest of each package that was built or came from a local wheel
    setup: list[SetupResult]
    pytest_args: list[str]  # from the command line
    narrowed: bool  # only some of the groups' tests were asked for
    hash_seed: str
    shuffle_seed: int
    environment: dict[str, str]  # the caller's variables that are on the allow-list
    shards: list[Shard]
    search: Search  # only in a record of `races`
    workers: list[Worker]
    problems: list[Problem]
    notices: list[str]  # worth knowing, and not red
    advice: list[str]  # on time that a setting would save
    warnings: list[PytestWarning]
    summaries: list[str]  # what plugins printed in pytest's terminal summary
    report_chars: str  # pytest's -r flags, where they ask for more than failures
    junit_family: str  # pytest's setting, where it is not xunit2
    junit_prefix: str
    junit_suite_name: str  # where it is not "pytest"
    properties: list[list[str]]  # [name, value] from record_testsuite_property
    started: float
    ended: float


class Cell(CellDetails):
    """One cell: what it was, and all that happened in it."""

    id: str
    axes: dict[str, str]
    verdict: Verdict
    facts: dict[str, Any]
    packages: dict[str, str]
    tests: list[Test]


class Source(TypedDict):
    """The commit under test, and whether tracked files had changed."""

    commit: str
    dirty: bool


class RecordDetails(TypedDict, total=False):
    """The optional fields of a record."""

    version: str  # of nox-orchestrator
    started: float
    ended: float
    interrupted: bool
    source: Source  # absent outside git
    problems: list[Problem]
    notices: list[str]
    coverage: str  # pytest-cov's combined report
    never_ran: list[str]  # tests that were skipped or not run in every cell


class Record(RecordDetails):
    """A run, or the merge of several."""

    format: int
    verdict: Verdict
    cells: list[Cell]


def empty_cell(cell_id: str, verdict: Verdict = "error") -> Cell:
    return Cell(id=cell_id, axes={}, verdict=verdict, facts={}, packages={}, tests=[])


def runnable_id(test: Test) -> str:
    """The id by which an entry is run: its own, or that of the command that reported it."""
    return command_id(test["group"]) if "reported_in" in test else test["id"]


def without_commands(tests: list[Test]) -> list[Test]:
    """Drop each command's own entry, unless it went wrong in a way that its tests do not show."""
    told = {runnable_id(test) for test in tests if "reported_in" in test}
    return [t for t in tests if t["id"] not in told or t["outcome"] not in ("passed", "skipped")]


def with_commands(tests: list[Test]) -> list[Test]:
    """Put back the entries that `without_commands` dropped, to compare them with another run's."""
    commands: dict[str, Test] = {}
    for test in tests:
        if "reported_in" in test:
            name, at = runnable_id(test), test.get("at", 0)
            new = Test(id=name, group=test["group"], outcome="skipped", threads=1, seconds=0, at=at)
            entry = commands.setdefault(name, new)
            if test["outcome"] != "skipped":
                entry["outcome"] = "passed"
    return [*(commands | {test["id"]: test for test in tests}).values()]


def results_of(cell: Cell) -> list[Result]:
    """Every entry of a cell, and each of its attempts."""
    return [result for test in cell["tests"] for result in (test, *test.get("attempts", []))]


def own_problems(cell: Cell) -> list[Problem]:
    """A cell's problems, without those that follow from its results."""
    return [problem for problem in cell.get("problems", []) if not problem.get("derived")]


def had_lead(cell: Cell) -> bool:
    return any(worker["group"] == "lead" for worker in cell.get("workers", []))
