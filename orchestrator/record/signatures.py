"""What two failures must have in common to count as one cause.

A record holds failures as the text that pytest printed, so this reads that text. Where it is in
doubt it keeps failures apart: a cause that is shown twice costs less than one that is hidden.
"""

from __future__ import annotations

import re
from collections.abc import Hashable
from typing import NamedTuple

from orchestrator.protocol.ids import TestId
from orchestrator.record.types import Problem, Result, Test

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_COPIES = re.compile(r" \((?:\d+ of \d+ copies failed|[^()]* failed in copy \d+ of \d+)\)$")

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


def without_colour(text: str) -> str:
    return _COLOUR.sub("", text)


def error_line(result: Result) -> str:
    """A failure's message, without the count of copies that differs from one run to the next."""
    return _COPIES.sub("", without_colour(result.get("message", ""))) or result["outcome"]


def frames(result: Result) -> list[Frame]:
    """The frames outside the standard library, outermost first."""
    details = without_colour(result.get("details", ""))
    if result["outcome"] in ("crashed", "timeout"):
        # faulthandler lists each thread from the inside out. In a hang no thread is to blame.
        if result["outcome"] == "crashed":
            details = details.rpartition("Current thread 0x")[2]
        found = _PYTHON_FRAME.findall(details)[::-1]
    else:
        found = _PYTEST_FRAME.findall(details) or _PYTHON_FRAME.findall(details)
    own = []
    for path, line, function in found:
        file = path.replace("\\", "/").rpartition("/site-packages/")[2]
        if not _NEVER_TO_BLAME.search(file):
            own.append(Frame("/".join(file.split("/")[-2:]), int(line), function))
    return own


def _portable(text: str) -> str:
    """Without what differs between two processes or machines."""
    return _FOLDERS.sub("", _ADDRESS.sub("0x", text))


def _shape(text: str) -> str:
    """Without the values, which differ between the parameters of one test."""
    return _NUMBER.sub("0", _LITERAL.sub("_", _portable(text)))


def _speaks_for_itself(message: str) -> bool:
    exception = _EXCEPTION.fullmatch(message)
    if not exception or _ASSERTION.match(message) or _COMMONPLACE.match(message):
        return False
    return len(exception[2].split()) >= 3 or "_" in exception[2]


def signatures(test: Test) -> list[Hashable]:
    """Two failures have one cause if they have any of these in common."""
    message, stack = error_line(test), frames(test)
    function = TestId.parse(test["id"]).function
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
