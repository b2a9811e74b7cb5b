"""What one attempt at a test comes to, as a worker reports it and the record keeps it.

Each type comes as its required keys and then its optional ones, which are left out when empty.
"""

from typing import Any, Literal, TypedDict, get_args

# From best to worst. `not-run` stands apart: it is what a test has until it has an attempt.
Outcome = Literal[
    "skipped",
    "xfailed",
    "passed",
    "xpassed",
    "flaky",
    "not-run",
    "error",
    "failed",
    "timeout",
    "crashed",
]
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)
FAILING: frozenset[Outcome] = frozenset(("error", "failed", "timeout", "crashed"))

# What a problem makes of the verdict. `usage` is an `error` with exit code 2, and `missing` is a
# `failed` that a merge found.
ProblemKind = Literal["failed", "error", "usage", "missing"]


class Subtest(TypedDict):
    name: str
    outcome: Outcome
    message: str


class Leak(TypedDict):
    gauge: str
    amount: float
    text: str


class Diagnosis(TypedDict):
    """Why CUDA ran out of memory."""

    verdict: str
    text: str  # the verdict, the figures and the advice, ready to print
    state: dict[str, Any]


class _Result(TypedDict):
    outcome: Outcome
    threads: int  # copies that really ran at once
    seconds: float


class Result(_Result, total=False):
    """What a test and each of its attempts have in common."""

    message: str  # one line: the error, or the reason for a skip
    details: str  # the failure as pytest prints it, or the stack of a crash
    output: str  # captured output; kept for failures only
    nodeid: str  # pytest's own id, where that is not ours
    line: int  # of the failure in the test's file, from 1
    single_thread_reason: str
    failed_copies: int
    shared_fixtures: list[str]  # what the copies of a failed test had in common
    uses: list[str]  # the fixtures of a test that was given copies
    subtests: list[Subtest]
    properties: list[list[str]]  # [name, value] from record_property
    leaks: list[Leak]
    diagnosis: Diagnosis
    xfail_rule: str  # the reason of the [[xfail]] rule that matched
    final: bool  # a shared fixture's teardown failed, which no retry of this test excuses
    excused: bool  # not run, as `missing-gpu = "skip"` allows
    ran_child: bool  # on a GPU, it waited for a process, which may have needed a context
    worker: str
    at: float  # when it started, in seconds since the epoch
    round: int  # of --repeat, from 0


def size_text(size: float) -> str:
    for unit, name in ((1 << 40, "TiB"), (1 << 30, "GiB")):
        if abs(size) >= unit:
            return f"{size / unit:.1f} {name}"
    return f"{size / (1 << 20):.0f} MiB"
