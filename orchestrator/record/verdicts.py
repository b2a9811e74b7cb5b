"""Decide a test's outcome from its attempts, and the verdicts of cells and runs."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from orchestrator.errors import EXIT_INTERRUPTED
from orchestrator.record.types import (
    FAILING,
    OUTCOMES,
    VERDICTS,
    Cell,
    Outcome,
    Problem,
    Record,
    Result,
    Test,
    Verdict,
    module_of,
    own_problems,
)

NEVER_RAN: tuple[Outcome, ...] = ("skipped", "not-run")


def _worst(verdicts: Iterable[Verdict]) -> Verdict:
    return max(verdicts, key=VERDICTS.index, default="passed")


def severity(result: Result) -> int:
    """A sort key that puts the worst outcome last."""
    return OUTCOMES.index(result["outcome"])


def deciding(attempts: list[Result]) -> Result:
    """The attempt that decides: the last within a round, and the worst of all rounds."""
    rounds: dict[tuple[int, bool], list[Result]] = {}
    for attempt in attempts:  # where a command and a worker both run a test, neither is a retry
        rounds.setdefault((attempt.get("round", 0), "reported_in" in attempt), []).append(attempt)
    return max(map(_of_round, rounds.values()), key=severity)


def _of_round(attempts: list[Result]) -> Result:
    failures = [attempt for attempt in attempts if attempt["outcome"] in FAILING]
    last = next((attempt for attempt in failures if attempt.get("final")), attempts[-1])
    if not failures or last["outcome"] in FAILING:
        return last
    if last["outcome"] in NEVER_RAN:  # a retry that did not run excuses nothing
        return failures[-1]
    flaky = failures[0].copy()
    flaky["outcome"] = "flaky"
    return flaky


def missing_shards(cell: Cell) -> list[str]:
    shards = cell.get("shards", [])
    present = {(shard["index"], shard["count"]) for shard in shards}
    counts = sorted({count for _, count in present})
    missing = (f"{i}/{n}" for n in counts for i in range(1, n + 1) if (i, n) not in present)
    return list(itertools.islice(missing, 10_000))  # a damaged journal may claim any count


def group_settings(cell: Cell, group: str) -> dict[str, object]:
    """A group's settings over its cell's. A record's `settings` are not checked when it is read."""
    settings = cell.get("settings", {})
    groups = settings.get("groups")
    of_group = groups.get(group) if isinstance(groups, dict) else None
    return {**settings, **of_group} if isinstance(of_group, dict) else settings


def _thinly_threaded(cell: Cell) -> Iterator[str]:
    """Describe each threaded group in which fewer tests had copies than `min-threaded` asks."""
    for group in cell.get("groups", []):
        least = str(group_settings(cell, group).get("min-threaded"))
        if not re.fullmatch(r"\d+(\.\d+)?%", least):
            continue
        ran = [
            test
            for test in cell["tests"]
            if test["group"] == group and test["outcome"] not in NEVER_RAN
            if not test.get("ended_early")
        ]
        threaded = sum(test["threads"] > 1 for test in ran)
        reasons = Counter(filter(None, (test.get("single_thread_reason") for test in ran)))
        if threaded or reasons:  # only a threaded group gives reasons, but one shard may not be
            reasons["its job had one thread"] = sum(
                test["threads"] == 1 and test["outcome"] not in FAILING
                for test in ran
                if "single_thread_reason" not in test
            )
        total = threaded + reasons.total()
        if 100 * threaded < round(float(least[:-1]) * total, 6):
            [(reason, count)] = reasons.most_common(1)
            yield (
                f"group {group} threaded {threaded} of {total} tests, "
                f'less than min-threaded = "{least}"; the reason for {count}: {reason}'
            )


def _ran_only_commands(cell: Cell) -> bool:
    """Whether pytest skipped all that it found, or found nothing in the `tests` that are set."""
    groups = {name: group_settings(cell, name) for name in cell.get("groups", [])}
    commands = {name for name in groups if groups[name].get("command")}
    if not commands or commands == groups.keys():
        return False
    outcomes = {test["outcome"] for test in cell["tests"] if test["group"] not in commands}
    expects_tests = cell["settings"].get("tests") and not cell.get("narrowed")
    return outcomes.issubset(NEVER_RAN) and bool(outcomes or expects_tests)


def _settle_cell(cell: Cell) -> None:
    """Check the results against the plan, and give the verdict."""
    problems = own_problems(cell)
    tests = cell["tests"]
    outcomes = {test["outcome"] for test in tests}
    is_partial = bool(cell.get("groups_without_gpu"))
    gaps = [test for test in tests if test["outcome"] == "not-run" and not test.get("excused")]

    def add(message: str) -> None:
        problems.append(Problem(kind="failed", message=message, derived=True))

    if not problems and gaps:
        add(f"{len(gaps)} planned tests or modules did not run, the first {gaps[0]['id']}")
    elif not problems and not missing_shards(cell):
        if not is_partial and outcomes.issubset(NEVER_RAN):
            add("every test was skipped" if outcomes else "no test ran")
        elif not is_partial and _ran_only_commands(cell):
            add("no test of pytest's ran, only commands; if that is meant, set tests = false")
        elif not cell.get("narrowed"):
            for message in _thinly_threaded(cell):
                add(message)
    cell.pop("problems", None)
    if problems:
        cell["problems"] = problems
    verdicts: list[Verdict] = [*map(_verdict_of, problems), "partial" if is_partial else "passed"]
    cell["verdict"] = "failed" if outcomes & FAILING else _worst(verdicts)


def _verdict_of(problem: Problem) -> Verdict:
    return "error" if problem["kind"] in ("error", "usage") else "failed"


def settle(record: Record) -> None:
    """Give each cell and the record their verdicts, in place."""
    for cell in record["cells"]:
        _settle_cell(cell)
    verdicts: list[Verdict] = [cell["verdict"] for cell in record["cells"]] or ["error"]
    record["verdict"] = _worst([*verdicts, *map(_verdict_of, record.get("problems", []))])


def never_ran(cells: list[Cell]) -> list[str]:
    """Tests that were skipped or not run in every cell that has them."""
    ran = {
        test["id"] for cell in cells for test in cell["tests"] if test["outcome"] not in NEVER_RAN
    }
    # A module that one cell skipped whole may have run test by test in another.
    ran |= {module_of(test_id) for test_id in ran}
    return sorted({test["id"] for cell in cells for test in cell["tests"]} - ran)


def exit_code(record: Record, may_fail: Iterable[str] = ()) -> int:
    if record.get("interrupted"):
        return EXIT_INTERRUPTED
    excused = set(may_fail)
    cells = [cell for cell in record["cells"] if cell["id"] not in excused]
    run_problems = record.get("problems", [])
    problems = [*run_problems, *(problem for cell in cells for problem in cell.get("problems", []))]
    verdict = _worst([*(cell["verdict"] for cell in cells), *map(_verdict_of, run_problems)])
    if verdict == "error":
        return 2 if any(problem["kind"] == "usage" for problem in problems) else 3
    return 1 if verdict == "failed" else 0


class Rate(NamedTuple):
    """How many of its `--repeat` rounds a test failed."""

    failed: int
    rounds: int

    def __str__(self) -> str:
        return f"{self.failed} of {self.rounds} rounds"


def rate_of(test: Test) -> Rate | None:
    """A test's failure rate, if it ran in several rounds. Retries belong to their round."""
    rounds: dict[int, list[Result]] = {}
    for attempt in test.get("attempts", []):
        if attempt["outcome"] != "not-run":
            rounds.setdefault(attempt.get("round", 0), []).append(attempt)
    if len(rounds) < 2:
        return None
    failed = sum(deciding(attempts)["outcome"] in FAILING for attempts in rounds.values())
    return Rate(failed, len(rounds))
