"""Run experiments in the recorded environment: one test in a fresh worker, or many in a few."""

from __future__ import annotations

import contextlib
import tempfile
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from orchestrator import files
from orchestrator.errors import CannotRun, UsageError
from orchestrator.machine.host import available_cpus
from orchestrator.matrix.model import Group
from orchestrator.protocol.ids import TestId
from orchestrator.races.hunt import Hunt
from orchestrator.races.rounds import Rounds
from orchestrator.record.causes import Failure, failures, grouped, signatures
from orchestrator.record.types import FAILING, Cell, Record, Test, module_of, own_problems
from orchestrator.runner import replay
from orchestrator.runner.job import Job, Options, Silent
from orchestrator.runner.run import run
from orchestrator.triage.inquiry import Trial

_OVERLAP_SECONDS = 0.1
_MOST_NEIGHBOURS = 16
_LEAST_TIMEOUT = 10
_TIMEOUT_FACTOR = 20
# Formatting a traceback takes far longer than most tests do, and nobody reads a trial's.
NO_TRACEBACKS = "--tb=no"

Key = tuple[str, str]  # a cell's id and a test's
Answer = bool | CannotRun | None  # whether the test failed, why it cannot run, or out of time


def is_a_test(test: Test) -> bool:
    """Whether the entry is a test that ran, and not a module or class that was not collected."""
    return bool(TestId.parse(test["id"]).name) and test["threads"] > 0


def neighbours(record: Record, test: Test) -> list[tuple[Cell, list[Test]]]:
    """For each other worker of the same run, the tests that it ran while this one did."""
    start = test.get("at", 0) - _OVERLAP_SECONDS
    end = start + test["seconds"] + 2 * _OVERLAP_SECONDS
    by_worker: dict[str, tuple[Cell, list[Test]]] = {}
    for cell in record["cells"]:
        for other in cell["tests"]:
            began, worker = other.get("at", 0), other.get("worker")
            overlaps = began < end and began + other["seconds"] > start
            if overlaps and worker and worker != test.get("worker") and is_a_test(other):
                by_worker.setdefault(worker, (cell, []))[1].append(other)
    return [
        (cell, sorted(tests, key=lambda other: other["at"])) for cell, tests in by_worker.values()
    ]


def _pin(cell: Cell, name: str) -> str | None:
    """The source or version that installs a package again as the cell had it."""
    return cell.get("sources", {}).get(name) or cell["packages"].get(name)


class Bumps:
    """The packages that changed between a green run and a red one, in cells of the same name."""

    def __init__(self, green: Record, red: Record) -> None:
        self._green = {cell["id"]: cell for cell in green["cells"] if cell["packages"]}
        self._passed: dict[str, set[str]] = {}
        for name, cell in self._green.items():
            ids = {test["id"] for test in cell["tests"] if test["outcome"] == "passed"}
            self._passed[name] = ids | set(map(module_of, ids))
        failing = list(dict.fromkeys(cell["id"] for cell, _ in failures(red)))
        if failing and self._green.keys().isdisjoint(failing):
            raise UsageError(
                f"--since: that record did not run {failing[0]}, or any other cell that failed; "
                "name a record of the same matrix"
            )

    def suspects(self, failure: Failure) -> tuple[str, ...]:
        """The packages that differ, if the test passed in the green run."""
        cell, test = failure
        if test["id"] not in self._passed.get(cell["id"], ()):
            return ()
        green = self._green[cell["id"]]
        names = sorted({*green["packages"], *cell["packages"]})
        return tuple(name for name in names if _pin(green, name) != _pin(cell, name))

    def between(self, cell: Cell, bumped: Collection[str]) -> Cell:
        """The cell with the green run's packages, except for the `bumped` ones."""
        green = self._green[cell["id"]]
        packages, sources = {}, {}
        for name in sorted({*green["packages"], *cell["packages"]}):
            side = cell if name in bumped else green
            if name in side["packages"]:
                packages[name] = side["packages"][name]
            if name in side.get("sources", {}):
                sources[name] = side["sources"][name]
        between: Cell = {**cell, "packages": packages, "sources": sources}
        if "layer" in cell:  # an older version goes above the one that the environment has
            moved = (name for name in packages if packages[name] != cell["packages"].get(name))
            between["layer"] = [*cell["layer"], *moved]
        return between

    def change(self, cell: Cell, name: str) -> dict[str, str | None]:
        """A package's version then and now. None where it was not installed."""
        old = self._green[cell["id"]]["packages"].get(name)
        return {"old": old, "new": cell["packages"].get(name)}


class TrialRunner:
    """Turns experiments into jobs, runs them until `deadline`, and reads their answers."""

    def __init__(
        self,
        root: Path,
        record: Record,
        options: Options,
        say: Callable[[str], None],
        bumps: Bumps | None = None,
    ) -> None:
        self.root = root
        self.record = record
        self.say = say
        self._options = options._replace(is_experiment=True, missing_gpu="fail")
        self._jobs: dict[str, Job] = {}
        self._seconds_alone: dict[Key, float] = {}
        self.bumps = bumps
        self.deadline = float("inf")  # on the monotonic clock
        self.trials_run = self.bulk_runs = 0

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    @contextlib.contextmanager
    def keeping_back(self, seconds: float) -> Iterator[None]:
        """End the block's experiments this much before the deadline, to leave time for others."""
        deadline = self.deadline
        self.deadline -= seconds
        yield
        self.deadline = deadline

    def job(self, cell: Cell) -> Job:
        if cell["id"] not in self._jobs:
            self._jobs[cell["id"]] = replay.job_of(cell, self.root)
        return self._jobs[cell["id"]]

    def use(self, job: Job) -> None:
        """Let this job replace the recorded cell of its name in all later trials."""
        self._jobs[job.cell.id] = job

    def group(self, failure: Failure) -> Group:
        return self.job(failure.cell).cell.group(failure.test["group"])

    def run(self, trials: Sequence[tuple[Failure, Trial]]) -> list[Answer]:
        """Run each trial in a fresh worker, in the company that it asks for."""
        answers: dict[int, Answer] = {}
        # Most of a trial is its worker's start, which needs one CPU whatever the copies need.
        side_by_side = self._options.workers or available_cpus()
        for company, workers in (("any", side_by_side), ("none", 1)):
            jobs = {}
            for number, (failure, trial) in enumerate(trials):
                if trial.company == company:
                    try:
                        jobs[number] = self._trial_job(failure, trial)
                    except CannotRun as refusal:  # a package of the green run is not here
                        answers[number] = refusal
            for number, cell in zip(jobs, self._run(list(jobs.values()), workers), strict=False):
                answers[number] = self._answer(cell, *trials[number])
        for number, (failure, trial) in enumerate(trials):
            if trial.company in ("neighbours", "everything") and self.seconds_left > 0:
                answers[number] = self._answer(self._run_in_company(failure, trial), failure, trial)
        self.trials_run += sum(isinstance(answer, bool) for answer in answers.values())
        return [answers.get(number) for number in range(len(trials))]

    def run_together(self, failures: Sequence[Failure], **changes: Any) -> list[bool | None]:
        """Run the tests in bulk, with these changes to their groups.

        Returns whether each failed, or None if it did not run.
        """
        by_group = grouped(((red.cell["id"], red.test["group"]), red) for red in failures)
        jobs = [self._bulk_job(alike, changes) for alike in by_group.values()]
        failed = {}
        for (name, _), cell in zip(by_group, self.run_jobs(jobs), strict=False):
            for test in cell["tests"]:
                if test["outcome"] not in ("not-run", "skipped"):
                    failed[name, test["id"]] = test["outcome"] in FAILING
                if test["outcome"] == "passed" and changes.get("threads") == 1:
                    self._seconds_alone[name, test["id"]] = test["seconds"]
        return [failed.get(failure.key) for failure in failures]

    def run_jobs(self, jobs: list[Job]) -> list[Cell]:
        """Run jobs and return a cell for each, or none at all if the time is up."""
        cells = self._run(jobs, self._options.workers)
        self.bulk_runs += bool(cells)
        return cells

    def pause_copies(
        self, cell: Cell, group: str, tests: Sequence[str], seconds: float
    ) -> Hunt | None:
        """Look for a race between each test's copies. None if no trial can be run here."""
        rounds = Rounds(self.root, self.job(cell), group, self._options, self.say)
        hunt = Hunt(self.root, rounds, tests, each_test=True)
        try:
            hunt.go_on(time.monotonic() + seconds)
        except CannotRun:
            return None
        if rounds.was_interrupted:
            raise KeyboardInterrupt
        return hunt

    def seconds_of(self, failure: Failure) -> float:
        """How long the test takes when it does not hang."""
        if failure.test["outcome"] == "timeout":
            return self._seconds_alone.get(failure.key, failure.test["seconds"])
        return failure.test["seconds"]

    def _timeout(self, failures: Sequence[Failure], iterations: int) -> dict[str, float]:
        """The change to a group that shortens its timeout, if the tests are quick on one thread."""
        if not all(failure.key in self._seconds_alone for failure in failures):
            return {}
        seconds = max(max(self._seconds_alone[red.key], self.seconds_of(red)) for red in failures)
        enough = _LEAST_TIMEOUT + _TIMEOUT_FACTOR * seconds * iterations
        allowed = self.group(failures[0]).timeout
        return {"timeout": min(enough, allowed * iterations) if allowed else enough}

    def _bulk_job(self, failures: list[Failure], changes: dict[str, Any]) -> Job:
        group = self.group(failures[0])
        changes = {"retries": 0, **self._timeout(failures, 1), **changes}
        if len(failures) > 4 and not group.gpus:  # restarts would take most of the time
            changes["after_failure"] = "continue"
        job = replay.with_group(self.job(failures[0].cell), group.name, **changes)
        return job._replace(
            groups=(group.name,),
            only=frozenset(failure.test["id"] for failure in failures),
            pytest_args=(*job.pytest_args, NO_TRACEBACKS),
        )

    def _trial_job(self, failure: Failure, trial: Trial) -> Job:
        job, group = self.job(failure.cell), self.group(failure)
        if trial.bumps is not None and self.bumps:
            job = replay.job_of(self.bumps.between(failure.cell, trial.bumps), self.root)
        elif is_a_test(failure.test) and not group.command:
            job = job._replace(pytest_args=(*job.pytest_args, NO_TRACEBACKS))
        changes: dict[str, Any] = {"threads": trial.threads, "iterations": trial.iterations}
        if trial.own_fixtures:
            changes["fixtures"] = "per-thread"
        if trial.imports_all:
            job = job._replace(cell=job.cell._replace(collect="all"))
        if not trial.after and trial.company == "any":
            changes.update(self._timeout([failure], trial.iterations))
        job = replay.with_group(job, group.name, retries=0, **changes)
        if group.command:
            return job._replace(groups=(group.name,), pytest_args=())
        return replay.scripted(job, failure.test, trial.after)

    def _run_in_company(self, failure: Failure, trial: Trial) -> Cell | None:
        beside = neighbours(self.record, failure.test)[:_MOST_NEIGHBOURS]
        if trial.company == "everything":
            cells = {cell["id"]: cell for cell, _ in (*beside, failure)}
            jobs = [replay.whole(self.job(cell), cell) for cell in cells.values()]
            place = list(cells).index(failure.cell["id"])
        else:
            jobs = [
                replay.scripted(self.job(cell), tests[-1], [test["id"] for test in tests[:-1]])
                for cell, tests in beside
            ]
            jobs, place = [*jobs, self._trial_job(failure, trial)], len(jobs)
        finished = self._run(jobs, len(beside) + 1)
        return finished[place] if finished else None

    def _run(self, jobs: list[Job], workers: int | None) -> list[Cell]:
        if not jobs or self.seconds_left <= 0:
            return []
        named = [
            job._replace(cell=job.cell._replace(id=f"{job.cell.id}-trial-{number}"))
            for number, job in enumerate(jobs, 1)
        ]
        options = self._options._replace(workers=workers, deadline=self.deadline)
        with tempfile.TemporaryDirectory(dir=files.state_folder(self.root, "trials")) as out:
            finished = run(self.root, named, options, Path(out), Silent(self.say))
        if finished.write_error:
            raise finished.write_error
        if finished.record.get("interrupted"):
            raise KeyboardInterrupt
        return finished.record["cells"]

    def _answer(self, cell: Cell | None, failure: Failure, trial: Trial) -> Answer:
        """Read from a trial's cell whether the test failed."""
        if cell is None:
            return None
        wanted = failure.test["id"]
        entries = {test["id"]: test for test in cell["tests"]}
        test = entries.get(wanted)
        if self.seconds_left <= 0 and (test is None or test["outcome"] == "not-run"):
            return None
        if trial.bumps:  # a mixture of old and new may well fail in a way of its own
            return test is not None and _fails_alike(test, failure.test)
        for entry in (test, entries.get(module_of(wanted))):
            if entry and entry["outcome"] == "skipped":
                return CannotRun(f"it is skipped: {entry.get('message', '')}")
        problems = [problem["message"] for problem in own_problems(cell)]
        if test is None and not problems:
            # A module that imports has no entry of its own; one that does not stands for its tests.
            return module_of(wanted) in entries and entries[module_of(wanted)]["outcome"] in FAILING
        if test is None or test["outcome"] == "not-run":
            return CannotRun(problems[0] if problems else "this checkout does not have the test")
        return test["outcome"] in FAILING


def _fails_alike(test: Test, recorded: Test) -> bool:
    return test["outcome"] in FAILING and not set(signatures(test)).isdisjoint(signatures(recorded))
