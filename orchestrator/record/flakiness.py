"""Find the tests that both passed and failed on the same code in the same cell."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from orchestrator.record.causes import error_line
from orchestrator.record.diff import commit_of
from orchestrator.record.types import (
    EVER_FAILED,
    FAILING,
    PASSING,
    Cell,
    Record,
    Result,
    with_commands,
)


class Flake(NamedTuple):
    """A flaky test in one cell. Its counts leave out the commits on which it never passed."""

    test: str
    cell: str
    failed: int
    runs: int
    commits: list[str]  # those on which it both passed and failed
    message: str  # its most frequent error
    packages: list[str]  # which never had the same version in a pass and in a failure

    @property
    def rate(self) -> float:
        return self.failed / self.runs


class _Code(NamedTuple):
    """Identifies the source that a run tested."""

    commit: str | None
    started: float | None  # with uncommitted changes, no other run is known to have had the same


class _Run(NamedTuple):
    code: _Code
    cell: Cell
    attempt: Result


def flakes(records: Sequence[Record]) -> list[Flake]:
    """List flaky tests, the highest rate first. Retries and `--repeat` rounds count as runs."""
    ever_failed = {
        (test["id"], cell["id"])
        for record in records
        for cell in record["cells"]
        for test in cell["tests"]
        if test["outcome"] in EVER_FAILED
    }
    runs: dict[tuple[str, str], dict[Hashable, _Run]] = {key: {} for key in ever_failed}
    # Read a job's own record before a merge of it, which may have another job's packages.
    for record in sorted(
        records, key=lambda record: sum(len(cell["tests"]) for cell in record["cells"])
    ):
        for key, run in _runs(record, ever_failed):
            # A job's record and the merged one hold the same attempt, with the same start.
            runs[key].setdefault(run.attempt.get("at", id(run.attempt)), run)
    found = (_flake(*key, list(by_run.values())) for key, by_run in runs.items())
    return sorted(
        filter(None, found), key=lambda flake: (-flake.rate, -flake.runs, flake.test, flake.cell)
    )


def _runs(record: Record, wanted: set[tuple[str, str]]) -> Iterator[tuple[tuple[str, str], _Run]]:
    is_dirty = "source" in record and record["source"]["dirty"]
    code = _Code(commit_of(record), record.get("started") if is_dirty else None)
    for cell in record["cells"]:
        for test in with_commands(cell["tests"]):
            if (key := (test["id"], cell["id"])) in wanted:
                for attempt in test.get("attempts", [test]):
                    if attempt["outcome"] in FAILING or attempt["outcome"] in PASSING:
                        yield key, _Run(code, cell, attempt)


def _flake(test_id: str, cell_id: str, runs: list[_Run]) -> Flake | None:
    passes = [run for run in runs if run.attempt["outcome"] in PASSING]
    can_pass = {run.code for run in passes}
    failures = [run for run in runs if run.attempt["outcome"] in FAILING and run.code in can_pass]
    if not failures:
        return None
    [(message, _)] = Counter(error_line(run.attempt) for run in failures).most_common(1)
    mixed = {run.code for run in failures}
    return Flake(
        test=test_id,
        cell=cell_id,
        failed=len(failures),
        runs=len(failures) + len(passes),
        commits=sorted({code.commit for code in mixed if code.commit}),
        message=message,
        packages=_packages_that_part([run for run in passes if run.code in mixed], failures),
    )


def _packages_that_part(passes: list[_Run], failures: list[_Run]) -> list[str]:
    def versions(runs: list[_Run], name: str) -> set[str | None]:
        return {run.cell["packages"].get(name) for run in runs}

    names = sorted({name for run in (*passes, *failures) for name in run.cell["packages"]})
    return [name for name in names if versions(passes, name).isdisjoint(versions(failures, name))]
