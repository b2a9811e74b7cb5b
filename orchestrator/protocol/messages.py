"""Every message between the supervisor and a worker.

The supervisor writes JSON lines to the worker's standard input: first its `WorkerConfig`, then one
`Command` for each `ask`, `needs`, `join` or `peek`. The worker appends each `WorkerEvent` to a
file, which outlives a crash of either side, and writes `BELL` to its standard output when one
cannot wait. Those files are part of a run's journal, so add keys to events, and change none.
"""

# Every run imports this twice before its first test, and postponed annotations triple the time.

from typing import TYPE_CHECKING, Any, Literal, NoReturn, TypedDict

from .choices import Collect, Fixtures, LeakPolicy, Sanitizer, SessionHooks
from .outcomes import ProblemKind, Result

if TYPE_CHECKING:
    from typing_extensions import NotRequired

    from .trials import Plan

BELL = b"\0"
EXIT_CANNOT_WRITE = 74
STACKS_SIGNAL = "SIGURG"  # ignored by default, so a whole process group can be sent it
MAX_TEXT = 64_000
OWNER = "orchestrator-owner"  # written first: marks an environment as ours, and names the project
BASETEMP_NOTE = "basetemp"  # in a session's folder: names the temporary folder to unlock

# How many of a cell's workers its suite allows at once, from the most to the fewest.
WorkerLimit = Literal["none", "one-per-group", "one-per-cell"]


class Selector(TypedDict):
    """Which tests a group takes."""

    name: str
    paths: list[str]
    markers: str
    uses: list[str]


class Xfail(TypedDict):
    """An `[[xfail]]` rule that holds in this cell and on this machine."""

    error: str
    reason: str
    paths: list[str]


class Identity(TypedDict):
    """What tells a worker apart from the others that run at the same time."""

    index: int  # the lowest that was free in its run, across cells
    count: int  # the most workers that its run has at once
    folder: str  # where the workers of all runs on the machine lock their numbers


class Session(TypedDict):
    """What the pytest processes of one cell have in common."""

    cell: str
    uid: str
    folder: str  # for files that they hand each other; deleted when the run ends
    is_one_of_several: bool  # the run has other cells
    has_lead: bool  # one is running, or about to
    limit: WorkerLimit  # as far as earlier workers have found out


class WorkerConfig(TypedDict):
    """All that a worker knows of its run, its cell and its group."""

    root: str
    identity: Identity
    session: Session
    role: Literal["tests", "lead", "coverage"]  # "coverage" reports what the others measured
    events_file: str
    files: str  # the worker's other files are this plus a suffix
    stop_file: str  # appears when the run has had its `--maxfail` failures
    tests: list[str]
    args: list[str]
    typed: list[str]  # those of `args` that came from the command line
    inherited: str  # the caller's PYTEST_ADDOPTS
    selectors: list[Selector]
    threads: int
    iterations: int
    fixtures: Fixtures
    sanitizer: Sanitizer
    gpus: int
    collect: Collect
    session_hooks: SessionHooks
    broken: list[str]  # modules whose import has already killed a worker
    python: list[int]  # as much of the version as the cell names
    free_threaded: bool
    cuda_major: int | None
    has_bindings: bool  # whether the cell is meant to have cuda-bindings
    gil_must_stay_off: bool
    leaks: LeakPolicy
    max_tests: int | None
    max_memory: int | None
    xfail: list[Xfail]
    secrets: dict[str, str]  # each value, with what stands for it
    shuffle_seed: int
    coverage_folder: str
    hooks_set_coverage: bool
    apply_coverage_threshold: bool
    plan: "Plan | None"
    round: int


class CollectModule(TypedDict):
    """Import a module, and answer with `collected`."""

    do: Literal["collect"]
    module: str
    known: "NotRequired[list[str]]"  # the module's ids as the first worker to collect it saw them


class RunTests(TypedDict):
    """Run tests of one module in order. Those without a result at the next `ask` go back."""

    do: Literal["run"]
    tests: list[str]
    more: bool  # more of this module may follow, so its fixtures stay
    last: "NotRequired[bool]"  # nothing will follow, so the worker ends after these
    budget: "NotRequired[float]"  # seconds after which to hand the rest back
    failures_left: "NotRequired[int]"  # until `--maxfail`
    restart_after: "NotRequired[int]"  # failures after which to hand the rest back
    once: "NotRequired[dict[str, str]]"  # those that get no copies, each with the reason
    blocking: "NotRequired[list[str]]"  # each `blocked_on` that the group's results have had


class Exit(TypedDict):
    """Tear down what is left, and end."""

    do: Literal["exit"]


WorkerCommand = CollectModule | RunTests | Exit


class Answer(TypedDict):
    """To `needs` and `join`: whether the worker may go on. To `peek`: whether more may follow."""

    do: Literal["answer"]
    yes: bool


class NodeUp(TypedDict):
    """For the lead: a worker waits for its input."""

    do: Literal["node-up"]
    worker: str
    input: dict[str, Any]
    conftests: list[str]
    has_other_env: bool  # than the group under whose `env` the lead runs


class NodeDown(TypedDict):
    """For the lead: a worker has ended, and its reports can be read."""

    do: Literal["node-down"]
    worker: str
    retried: list[str]  # pytest's ids of the failures that get another attempt
    death: "NotRequired[str]"
    failed_to_warm_up: "NotRequired[bool]"  # so its import's errors do not count


class Finish(TypedDict):
    """For the lead: the cell's last worker has ended."""

    do: Literal["finish"]
    whole: bool  # whether every test that pytest selected has been run


LeadCommand = NodeUp | NodeDown | Finish
Command = WorkerCommand | LeadCommand | Answer


class PytestOptions(TypedDict, total=False):
    """The options of pytest that a worker leaves to the run as a whole, by pytest's names."""

    maxfail: int | None
    lf: bool
    failedfirst: bool
    collectonly: bool
    xmlpath: str | None
    durations: int | None
    durations_min: float | None
    verbose: int
    narrowed: bool
    picks_tests: bool  # paths, -k or -m were typed
    uncaptured: bool  # -s
    coverage: bool
    coverage_report: str  # its threshold and its kinds, as text to compare
    hooks_set_coverage: bool  # a `pytest_configure` changed pytest-cov's settings
    shuffle_seed: int
    report_chars: str
    junit_family: str
    junit_prefix: str
    junit_suite_name: str


class Facts(TypedDict, total=False):
    """What a cell really ran on."""

    python: str
    free_threaded: bool
    gil_enabled: bool
    cuda_bindings: str | None
    libraries: dict[str, str]
    gpu: str
    driver: str
    driver_cuda: str
    driver_model: str


class CollectionError(Result):
    """A module, class or folder that failed or was skipped as it was collected."""

    id: str
    is_syntax_error: "NotRequired[bool]"


Activity = Literal["start-up", "import", "test", "teardown", "shutdown"]


class AboutTest(TypedDict, total=False):
    """What the supervisor must know of a test in case the process dies in it."""

    nodeid: str
    threads: int
    shared_fixtures: list[str]
    timeout: float  # from the test's own marker


class Begin(AboutTest):
    """What to blame if the process dies or hangs from here on."""

    e: Literal["begin"]
    activity: Activity
    subject: str  # the module or the test
    log: int  # the log's length so far


class SuiteNeeds(TypedDict):
    """The suite limits its workers, and this one waits to hear whether it may stay."""

    e: Literal["needs"]
    limit: WorkerLimit
    hook: str  # the one behind `one-per-cell`


class Join(TypedDict):
    """A worker waits until the lead has prepared it, or the lead until a worker needs it."""

    e: Literal["join"]
    input: dict[str, Any]  # xdist's `workerinput`
    conftests: list[str]


class Peek(TypedDict):
    """The last test of a batch is about to be torn down, and waits to hear if more may follow."""

    e: Literal["peek"]


class Excused(TypedDict):
    """A worker that has seen failures is about to end, and waits to hear if none of them counts."""

    e: Literal["excused"]


class Stretch(TypedDict):
    """Tests of one module that follow each other."""

    module: str
    tests: dict[str, str]  # the group of each
    tie: str  # stretches with the same `xdist_group` go to one worker


class Order(TypedDict):
    """All tests in pytest's order, where that is more than one module after another."""

    stretches: list[Stretch]
    is_strict: bool  # no worker may take an earlier stretch after a later one
    related: list[str]  # tests that need the results of each other


class Ready(TypedDict):
    """pytest has started, and has found these modules."""

    e: Literal["ready"]
    modules: list[str]
    errors: list[CollectionError]
    options: PytestOptions
    has_all_tests: "NotRequired[bool]"  # it has imported every module
    order: "NotRequired[Order]"


class Ask(TypedDict):
    """The worker waits for a command."""

    e: Literal["ask"]


class Collected(TypedDict):
    """A module has been imported."""

    e: Literal["collected"]
    module: str
    tests: dict[str, str]  # the group of each
    errors: list[CollectionError]
    ties: "NotRequired[dict[str, str]]"  # the `xdist_group` of the tests that have one


class Failing(TypedDict):
    """The running test has failed. Said at once, since its teardown may yet crash."""

    e: Literal["failing"]
    details: str


class Final(TypedDict):
    """While this is on, no retry of the running test would excuse the worker's death."""

    e: Literal["final"]
    is_on: bool


class Expired(TypedDict):
    """The running test has passed pytest-timeout's limit, and the worker waits to be ended."""

    e: Literal["expired"]
    seconds: float


class SuiteProperty(TypedDict):
    """A call of `record_testsuite_property`."""

    e: Literal["property"]
    name: str
    value: str


class Attempt(Result):
    """One attempt at a test."""

    e: Literal["result"]
    id: str
    last: bool  # false where a plugin runs the test again in the same worker


class Once(TypedDict):
    """The running test's copies were stopped, and it is to run again without them."""

    e: Literal["once"]
    id: str
    reason: str


class LateFailure(Result):
    """A shared fixture's teardown failed after its last test had been reported."""

    e: Literal["late"]
    id: str


class Measured(TypedDict):
    """Facts to add to those of the cell."""

    e: Literal["facts"]
    facts: Facts


class Warned(TypedDict):
    """A warning that pytest recorded."""

    e: Literal["warning"]
    text: str
    id: str  # empty outside a test


class Problem(TypedDict):
    """Something red that is not one test's outcome."""

    e: Literal["problem"]
    kind: ProblemKind
    message: str
    details: "NotRequired[str]"
    worker: "NotRequired[str]"


class Notice(TypedDict):
    """Something worth knowing that is not red."""

    e: Literal["notice"]
    message: str


class Coverage(TypedDict):
    """pytest-cov's report."""

    e: Literal["coverage"]
    text: str


class Summary(TypedDict):
    """What a plugin printed in pytest's terminal summary."""

    e: Literal["summary"]
    source: str
    text: str
    whole: bool  # from the lead, which has seen all results


class Retire(TypedDict):
    """The worker takes no more work, and a fresh one should go on."""

    e: Literal["retire"]
    reason: str


class Abort(TypedDict):
    """The whole cell cannot go on."""

    e: Literal["abort"]
    kind: ProblemKind
    message: str
    details: str


class Done(TypedDict):
    """pytest has returned."""

    e: Literal["done"]


WorkerEvent = (
    Begin
    | SuiteNeeds
    | Join
    | Peek
    | Excused
    | Summary
    | Ready
    | Ask
    | Collected
    | Failing
    | Final
    | Expired
    | SuiteProperty
    | Attempt
    | Once
    | LateFailure
    | Measured
    | Warned
    | Problem
    | Notice
    | Coverage
    | Retire
    | Abort
    | Done
)


def unreachable(value: NoReturn) -> NoReturn:
    """Ends a `match`, so that mypy objects to a case that is missing."""
    raise ValueError(f"unexpected {value!r:.200}")


def bounded(text: str, limit: int = MAX_TEXT) -> str:
    """The start and the end of a long text, with the cut marked."""
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]}\n[... {len(text) - 2 * half:,} characters cut ...]\n{text[-half:]}"
