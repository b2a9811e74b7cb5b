"""Wording and escaping that all reports share."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence

from orchestrator.files import shell_words
from orchestrator.protocol.ids import command_id
from orchestrator.protocol.outcomes import without_colours
from orchestrator.record.types import FAILING, OUTCOMES, Cell, Record, Result, Test, runnable_id
from orchestrator.record.verdicts import rate_of

LIBRARY_RACES = "library-races"  # in the name of the group where triage puts them

_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})
# GitHub's runner obeys `::name::` at the start of a line, and `##[name]` anywhere in one.
_RUNNER_COMMAND = re.compile(r"^([^\S\n]*):(?=:.*::)", re.MULTILINE)


def legible(text: str) -> str:
    """Make text safe for a file. Control characters would break XML, so they are spelled out."""
    text = without_colours(text).replace("\r\n", "\n")
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def printable(text: str) -> str:
    """Make text safe for a terminal or a job's log, which must not take it as a command."""
    text = legible(text)
    if os.environ.get("GITHUB_ACTIONS") == "true":
        text = _RUNNER_COMMAND.sub(r"\1\\x3a", text).replace("##[", "##\\x5b")
    return text


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def first_few(names: Sequence[str], limit: int) -> str:
    """Join the first names and count the rest, as in "a, b and 3 more"."""
    shown = ", ".join(names[:limit])
    return f"{shown} and {len(names) - limit:,} more" if len(names) > limit else shown


def is_command(test: Test) -> bool:
    """Whether the entry is a `command` group's own, or a test that the command reported."""
    return runnable_id(test) == command_id(test["group"])


def tally(tests: Iterable[Test]) -> str:
    counts = Counter(test["outcome"] for test in tests)
    order = sorted(
        counts, key=lambda name: (name not in FAILING, name != "passed", OUTCOMES.index(name))
    )
    return ", ".join(f"{counts[outcome]} {outcome}" for outcome in order)


def by_group(cell: Cell) -> dict[str, list[Test]]:
    groups: dict[str, list[Test]] = {name: [] for name in cell.get("groups", [])}
    for test in cell["tests"]:
        groups.setdefault(test["group"], []).append(test)
    return groups


def group_tally(cell: Cell, group: str, tests: list[Test]) -> str:
    if group in cell.get("groups_without_gpu", []) and all(test.get("excused") for test in tests):
        return "no GPU"
    return tally(tests) or "-"


def grid(record: Record) -> list[list[str]]:
    """The cells-by-groups table, with its heading."""
    groups = [by_group(cell) for cell in record["cells"]]
    names = list(dict.fromkeys(name for tests in groups for name in tests))
    rows = [["cell", *names, "verdict"]]
    for cell, tests in zip(record["cells"], groups, strict=True):
        tallies = (group_tally(cell, name, tests[name]) if name in tests else "" for name in names)
        rows.append([cell["id"], *tallies, cell["verdict"]])
    return rows


def ran_on(cell: Cell) -> str:
    facts = cell["facts"]
    if "python" not in facts:
        return ""
    build = ""
    if facts.get("free_threaded"):
        build = " free-threaded, GIL " + ("on" if facts.get("gil_enabled") else "off")
    parts = [f"Python {facts['python']}{build}"]
    for label, name in (("cuda-bindings ", "cuda_bindings"), ("", "gpu"), ("driver ", "driver")):
        if facts.get(name):
            parts.append(f"{label}{facts[name]}")
    return ", ".join(parts)


def rerun_command(cell: Cell, test: Test | None = None, under_nox: bool = False) -> str:
    """The command that runs just this cell, or just this test in it, with the run's arguments.

    It names a test with `--test`, since a path can change which configuration file pytest reads.
    """
    if test and "race" in test:
        return test["race"]["command"]
    words = list(cell.get("run_options", ()))
    if test and (rate := rate_of(test)):
        words.append(f"--repeat={rate.rounds}")
    if test and is_command(test):
        words.append(f"--group={test['group']}")
    else:
        words += [f"--test={test['id']}"] if test else []
        words += ["--", *cell["pytest_args"]] if cell.get("pytest_args") else []
    if not under_nox:
        return shell_words(["orchestrator", "run", cell["id"], *words])
    return shell_words(["nox", "-s", cell["id"], *(["--", *words] if words else [])])


def failure_text(test: Test) -> str:
    diagnosis = test["diagnosis"]["text"] if "diagnosis" in test else None
    parts = (test.get("details") or test.get("message"), test.get("output"), diagnosis)
    return "\n\n".join(part.rstrip() for part in parts if part)


def leak_text(result: Result) -> str:
    return " and ".join(leak["text"] for leak in result.get("leaks", []))
