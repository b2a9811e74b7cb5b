"""What one attempt at a test comes to, as a worker reports it and the record keeps it.

Each type comes as its required keys and then its optional ones, which are left out when empty.
"""

import re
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

# Colours, and the other codes for a terminal that tools print along with them.
_COLOURS = re.compile(r"\x1b\[[0-9;:]*[mK]")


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


RaceKind = Literal["interleaving", "crash", "deadlock", "sanitizer"]
RaceOwner = Literal["library", "test", "process", "unknown"]


class Race(TypedDict):
    """A finding of `races`, as `--json` prints it."""

    kind: RaceKind
    owner: RaceOwner
    file: str
    line: int
    test: str
    cell: str
    command: str


class _Result(TypedDict):
    outcome: Outcome
    threads: int  # copies that really ran at once
    seconds: float


class Result(_Result, total=False):
    """What a test and each of its attempts have in common."""

    message: str  # one line: the error, or the reason for a skip
    error: str  # the message without the note on copies that ends it, where it has one
    details: str  # the failure as pytest prints it, or the stack of a crash
    output: str  # captured output; kept for failures only
    nodeid: str  # pytest's own id, where that is not ours
    line: int  # of the failure in the test's file, from 1
    single_thread_reason: str
    ended_early: bool  # it was to have copies, and ended before they began
    failed_copies: int
    shared_fixtures: list[str]  # what the copies of a failed test had in common
    separable_fixtures: list[str]  # those that "per-thread" would part; unknown after a crash
    blamed_fixture: str  # in whose set-up a copy failed or was blocked
    blocked_on: str  # the step of the set-up that cannot exist twice, in words
    uses: list[str]  # the fixtures of a test that was given copies
    subtests: list[Subtest]
    properties: list[list[str]]  # [name, value] from record_property
    junit: dict[str, str]  # attributes of its test case, where they are not the usual ones
    junit_output: dict[str, str]  # "system-out" and "system-err", as `junit_logging` asks
    reported_in: list[str]  # for a test of a command: the JUnit files that gave it this outcome
    leaks: list[Leak]
    diagnosis: Diagnosis
    race: Race  # the entry is a finding, and no test
    xfail_rule: str  # the reason of the [[xfail]] rule that matched
    final: bool  # no retry of this test excuses the failure, as of another's fixture
    lacks_a_dependency: bool  # a plugin skipped it, since a test that it needs had not passed
    excused: bool  # not run, as `missing-gpu = "skip"` allows
    ran_child: bool  # on a GPU, it waited for a process, which may have needed a context
    worker: str
    at: float  # when it started, in seconds since the epoch
    round: int  # of --repeat, from 0


def without_colours(text: str) -> str:
    return _COLOURS.sub("", text) if "\x1b" in text else text


def size_text(size: float) -> str:
    for unit, name in ((1 << 40, "TiB"), (1 << 30, "GiB")):
        if abs(size) >= unit:
            return f"{size / unit:.1f} {name}"
    return f"{size / (1 << 20):.0f} MiB"
