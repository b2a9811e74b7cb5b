"""The trials of `races`: what a worker is to try, and what it notes of each.

A trial may end in a crash, so its `Outcome` is a file to which it appends lines of JSON with the
keys that it knows so far. Its stacks go to a file beside that one.
"""

from pathlib import PurePath
from typing import Literal, NamedTuple, TypedDict

TRIALS = "trials.json"

Zone = Literal["suite", "library"]


class Stop(NamedTuple):
    """Where a thread lets the other one run.

    `line` is before a line, and `write` before that line's last store or call. `inside` is before
    a line of a function that it calls outside the library, such as a weak dict's `setdefault`.
    `after` is the end of the call into the library that reached the line's function. `call` and
    `return` are the two ends of the test's nth call into the library.
    """

    at: Literal["start", "line", "write", "inside", "after", "call", "return", "end"]
    file: str = ""
    line: int = 0
    nth: int = 1
    step: int = 0  # which line, for `inside`


class Trial(NamedTuple):
    """One experiment, in a process that has run no test."""

    method: Literal["survey", "pause", "share"]
    test: str
    patience: float = 0  # seconds that a thread may idle before it counts as blocked
    # For pausing.
    other: str = ""
    hold: Stop = Stop("end")
    until: Stop = Stop("end")  # how far the other runs meanwhile
    wait: float = 0  # seconds to stay at the hold, in a control
    # For sharing.
    seed: int = 0
    threads: int = 4
    seconds: float = 0.2  # of the processor's; for a pause, the time limit
    only: tuple[int, ...] = ()  # statements, by their place in `Outcome.statements`


def trial_from(fields: dict[str, object]) -> Trial:
    """Make a trial from its fields as JSON gives them back."""
    trial = Trial(**fields)  # type: ignore[arg-type]
    return trial._replace(hold=Stop(*trial.hold), until=Stop(*trial.until), only=tuple(trial.only))


class Plan(TypedDict):
    """A worker's part in a round. It takes each trial whose file no other worker has made."""

    folder: str  # has the list of trials in `TRIALS`, and the outcomes under their numbers
    only: int | None  # the one trial of a worker that must not fork
    seconds: float  # from the first trial; later ones are not begun


class Held(TypedDict):
    """A thread's place as it stopped."""

    stack: list[tuple[str, int, str, str]]  # file, line, function and source; innermost first
    call: int  # which of the test's calls into the library it was in, or had last made
    changes: list[str]  # to the process, since that call began


# The file, the line, which time it ran, what it did to shared state, and that state's name.
Touch = tuple[str, int, int, Literal["reads", "writes", "follows a write"], str]


class Outcome(TypedDict, total=False):
    """What a trial saw. One that is not `ended` took its process down."""

    seconds: float
    ended: bool
    forked: bool
    signal: str  # that ended its fork
    exit_code: int  # of its fork, if not 0
    void: str  # why it says nothing
    error: str  # one line
    details: str
    raised_at: tuple[str, int, str]  # file, line and function
    report: str  # of a sanitizer
    stacks: str  # the end of its standard error, which the host adds
    # Of a survey.
    lines: dict[str, list[int]]
    zones: dict[str, Zone]  # of the files in `lines`
    touches: list[Touch]
    steps_inside: list[tuple[str, int, int, int]]  # of a line that writes: its visit, and how many
    suites_own: list[str]  # state that the suite, and not the library, keeps
    changes: list[str]  # to the process, as far as the suite's own code ran under them
    # State that the test rebinds between its calls, after the file and function that read it.
    patched: list[tuple[str, str, str]]
    files: list[str]  # that it writes outside the temporary folders
    longest_wait: float
    has_native_code: bool
    has_turned_gil_on: bool  # in a cell where it must stay off
    # Of a pause.
    held: Held
    other_held: Held
    held_for: float
    # Of sharing.
    statements: list[tuple[str, int, str, str]]  # file, line, the library's module used, source
    running: list[int]


def label(path: str, root: str) -> str:
    """A source file's name on any machine: from site-packages, or else from the project's root."""
    file = PurePath(path)
    for folder in file.parents:
        if folder.name in ("site-packages", "dist-packages") or folder == PurePath(root):
            return file.relative_to(folder).as_posix()
    return file.as_posix()
