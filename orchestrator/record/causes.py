"""Group all that is red in a record by cause. Every report and `triage` start from here.

Failures are compared by the text that pytest printed. In doubt they are kept apart: a cause that is
shown twice costs less than one that is hidden.
"""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Collection, Hashable, Iterable
from typing import NamedTuple, TypeVar

from orchestrator.protocol.ids import TestId, module_of
from orchestrator.protocol.outcomes import without_colours
from orchestrator.record.types import FAILING, PASSING, Cell, Problem, Record, Result, Test

K = TypeVar("K")
V = TypeVar("V")

_PYTEST_FRAME = re.compile(r"^(?!E  )(\S.*?):(\d+):(?: ?| in (\S+)| [\w.]+)$", re.MULTILINE)
_PYTHON_FRAME = re.compile(r'^ +File "(.+?)", line (\d+),? in (\S+)', re.MULTILINE)
# The standard library, and where pytest raises on a test's behalf (shown with --tb=native).
_NEVER_TO_BLAME = re.compile(r"^<frozen |/lib/python3[^/]*/|/Lib/|^_pytest/(outcomes|raises)\.py")

_EXCEPTION = re.compile(r"([A-Za-z_][\w.]*): (.+)")
_ASSERTION = re.compile(r"assert |AssertionError\b|Failed: ")
_MISSING = re.compile(r"(ModuleNotFound|Import)Error: |fixture '.+' not found")
# Unrelated bugs raise these with the very same words.
_COMMONPLACE = re.compile(r"(Index|Key|ZeroDivision|Recursion)Error: |.*\bNoneType\b")

_ADDRESS = re.compile(r"\b0x[0-9a-fA-F]+")
_FOLDERS = re.compile(r"(?<![\w.])(?:[A-Za-z]:)?(?:[/\\]+[^\s/\\'\"]+)+[/\\]")
_NUMBER = re.compile(r"(?<!\w)-?\d+(?:\.\d+)*")
_LITERAL = re.compile(r"(?<!\w)b?(?:'[^']*'|\"[^\"]*\")|\[.*\]|\{.*\}")


class Frame(NamedTuple):
    """One step of a traceback."""

    file: str  # the path's last two parts: the rest depends on the machine and the working folder
    line: int
    function: str  # empty in pytest's long style


def grouped(pairs: Iterable[tuple[K, V]]) -> dict[K, list[V]]:
    """Collect the values under their keys, both in the order in which they came."""
    groups: dict[K, list[V]] = {}
    for key, value in pairs:
        groups.setdefault(key, []).append(value)
    return groups


def error_line(result: Result) -> str:
    """A failure's message, without the count of copies that differs from one run to the next."""
    return without_colours(result.get("error", result.get("message", ""))) or result["outcome"]


def frames(result: Result) -> list[Frame]:
    """The frames outside the standard library, outermost first."""
    details = without_colours(result.get("details", ""))
    if result["outcome"] in ("crashed", "timeout"):
        # faulthandler lists each thread from the inside out. In a hang no thread is to blame.
        if result["outcome"] == "crashed":
            details = details.rpartition("Current thread 0x")[2]
        found = _PYTHON_FRAME.findall(details)[::-1]
    else:
        found = _PYTEST_FRAME.findall(details) or _PYTHON_FRAME.findall(details)
    frames = []
    for path, line, function in found:
        file = path.replace("\\", "/").rpartition("/site-packages/")[2]
        if not _NEVER_TO_BLAME.search(file):
            frames.append(Frame("/".join(file.split("/")[-2:]), int(line), function))
    return frames


def _portable(text: str) -> str:
    """Remove the addresses and folders, which differ between processes and machines."""
    return _FOLDERS.sub("", _ADDRESS.sub("0x", text))


def _shape(text: str) -> str:
    """Blank the values, which differ between the parameters of one test."""
    return _NUMBER.sub("0", _LITERAL.sub("_", _portable(text)))


def _speaks_for_itself(message: str) -> bool:
    """Whether an error's text is so specific that it means one bug wherever it is raised."""
    exception = _EXCEPTION.fullmatch(message)
    if not exception or _ASSERTION.match(message) or _COMMONPLACE.match(message):
        return False
    return len(exception[2].split()) >= 3 or "_" in exception[2]


def signatures(test: Test) -> list[Hashable]:
    """Keys to group a failure by. Two failures that share any key have one cause."""
    message, stack = error_line(test), frames(test)
    function = TestId.parse(test["id"]).function
    if "race" in test:
        return [message]
    if "blocked_on" in test:
        return [test["blocked_on"]]
    if _MISSING.match(message):
        return [_portable(message)]
    if test["outcome"] in ("crashed", "timeout"):
        # A hang is caught at any line of its loop.
        where = (stack[-1].file, stack[-1].function) if stack else function
        return [(_shape(message), where)]
    if _ASSERTION.match(message) and len({frame.file for frame in stack}) <= 1:
        # A helper's assertion says little about the bug, so the way to it counts too.
        return [tuple(stack) or function]
    verdict = test["diagnosis"]["verdict"] if "diagnosis" in test else ""
    shape = _shape(message), verdict
    found: list[Hashable] = [(shape, stack[-1] if stack else function)]
    # Between versions of a package the line moves, and the test stays.
    found.append((shape, test["id"]))
    if _speaks_for_itself(message):
        found.append((_portable(message), verdict))
    return found


def problem_signature(problem: Problem) -> Hashable:
    return problem["message"], _NUMBER.sub("0", _portable(problem.get("details", "")))


class Failure(NamedTuple):
    """A test that is red in one cell."""

    cell: Cell
    test: Test

    @property
    def key(self) -> tuple[str, str]:
        return self.cell["id"], self.test["id"]


class Cause(NamedTuple):
    """Failures that look alike, or one problem and the cells that have it."""

    title: str  # the error's one line
    cells: list[Cell]  # none for a problem of the whole run
    follows: str | None  # such as "only with python = 3.14t"
    failures: list[Failure]  # the first is the example to show; none for a problem
    problem: Problem | None = None

    @property
    def test_ids(self) -> list[str]:
        return list(dict.fromkeys(test["id"] for _, test in self.failures))


def failures(record: Record) -> list[Failure]:
    return [
        Failure(cell, test)
        for cell in record["cells"]
        for test in cell["tests"]
        if test["outcome"] in FAILING
    ]


def causes(record: Record) -> list[Cause]:
    """List the problems, and then the failures' causes from the largest down."""
    found = _problem_causes(record)
    groups = _with_races_joined(group_alike(failures(record)), record)
    passes = [(cell, _what_passed(cell)) for cell in record["cells"]] if groups else []
    for title, alike in groups:
        red = {cell["id"]: cell for cell, _ in alike}
        ids = {test["id"] for _, test in alike}
        green = [cell for cell, passed in passes if cell["id"] not in red and ids & passed]
        follows = axis_followed(red.values(), green)
        found.append(Cause(title, list(red.values()), follows, alike))
    return found


def _with_races_joined(
    groups: list[list[Failure]], record: Record
) -> list[tuple[str, list[Failure]]]:
    """Give each group its title, and join those that only copies have, by fixture or by module.

    One shared global trips another assertion in each test, so their texts have nothing in common.
    """
    tests = [test for cell in record["cells"] for test in cell["tests"]] if groups else []
    alone = {test["id"] for test in tests if test["outcome"] in PASSING and test["threads"] == 1}

    def is_race(group: list[Failure]) -> bool:
        return all("failed_copies" in test for _, test in group) and any(
            test["failed_copies"] < test["threads"] or test["id"] in alone for _, test in group
        )

    users = Counter(name for test in tests for name in test.get("uses", ()))
    racing = (test for group in groups if is_race(group) for _, test in group)
    failing = Counter(name for test in racing for name in test.get("uses", ()))

    def place(test: Test) -> str:
        suspects = [
            name
            for name in test.get("uses", ())
            if failing[name] > 1
            and (name in test.get("shared_fixtures", ()) or 2 * failing[name] > users[name])
        ]
        fixture = max(suspects, key=failing.__getitem__, default=None)
        return f"use the fixture {fixture}" if fixture else f"are in {module_of(test['id'])}"

    joined: dict[str | int, list[list[Failure]]] = {}
    for number, group in enumerate(groups):
        places = {place(test) for _, test in group} if is_race(group) else set()
        joined.setdefault(places.pop() if len(places) == 1 else number, []).append(group)
    titled = []
    for where, parts in joined.items():
        title = error_line(parts[0][0].test)
        if len(parts) > 1:
            title = f"only with copies, tests that {where}, such as: {title}"
        titled.append((title, [failure for part in parts for failure in part]))
    return sorted(titled, key=lambda pair: len(pair[1]), reverse=True)


def group_alike(all_failures: Iterable[Failure]) -> list[list[Failure]]:
    """Group failures by cause, the largest group first. Failures keep their order."""
    listed = list(all_failures)
    leaders = list(range(len(listed)))  # a union-find forest over positions in `listed`

    def leader(position: int) -> int:
        while leaders[position] != position:
            leaders[position] = leaders[leaders[position]]
            position = leaders[position]
        return position

    first_with: dict[Hashable, int] = {}
    for position, failure in enumerate(listed):
        for signature in signatures(failure.test):
            leaders[leader(position)] = leader(first_with.setdefault(signature, position))
    groups = grouped((leader(position), failure) for position, failure in enumerate(listed))
    return sorted(groups.values(), key=len, reverse=True)


def axis_followed(red: Collection[Cell], green: Collection[Cell]) -> str | None:
    """The one or two axes that part the red cells from the green ones, in words."""
    if not red or not green:
        return None
    failed, passed = [cell["axes"] for cell in red], [cell["axes"] for cell in green]
    names = [name for name in failed[0] if all(name in axes for axes in failed)]
    for size in (1, 2):
        found = []
        for chosen in itertools.combinations(names, size):
            values = {name: list(dict.fromkeys(axes[name] for axes in failed)) for name in chosen}
            if not any(all(axes.get(name) in values[name] for name in chosen) for axes in passed):
                found.append(" and ".join(f"{k} = {', '.join(v)}" for k, v in values.items()))
        if found:
            return "only with " + ", or with ".join(found)
    return None


def _what_passed(cell: Cell) -> set[str]:
    """The ids of the tests that passed, and of their modules, which can be entries too."""
    ids = {test["id"] for test in cell["tests"] if test["outcome"] in PASSING}
    return ids | set(map(module_of, ids))


def _problem_causes(record: Record) -> list[Cause]:
    alike: dict[Hashable, tuple[Problem, dict[str, Cell]]] = {}
    for cell in record["cells"]:
        for problem in cell.get("problems", []):
            alike.setdefault(problem_signature(problem), (problem, {}))[1][cell["id"]] = cell
    found = []
    green = [cell for cell in record["cells"] if not cell.get("problems")]
    for problem, red in alike.values():
        # A lost job says nothing about its axes.
        follows = None if problem["kind"] == "missing" else axis_followed(red.values(), green)
        found.append(Cause(problem["message"], list(red.values()), follows, [], problem))
    return found + [
        Cause(problem["message"], [], None, [], problem) for problem in record.get("problems", [])
    ]
