"""Check a change to the matrix by running its modules again, since one race hides another."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Sequence

from orchestrator.errors import UsageError
from orchestrator.matrix import model
from orchestrator.matrix.project import load_project
from orchestrator.record.causes import Failure
from orchestrator.record.types import FAILING, Cell, module_of
from orchestrator.reports.common import counted, first_few
from orchestrator.runner.job import Job
from orchestrator.triage import remedies, survey
from orchestrator.triage.findings import Finding, command_for
from orchestrator.triage.inquiry import Conclusion, Trial
from orchestrator.triage.investigation import with_owners
from orchestrator.triage.matrix_text import Edit
from orchestrator.triage.trials import NO_TRACEBACKS, Key, TrialRunner, is_a_test

_CLEAN_RUNS = 4  # in a row; every second one has iterations
_MOST_RUNS = 16
_MOST_ITERATIONS = 20
_SECONDS_TO_JUDGE = 5  # kept back from a run, for trying its failures on one thread
_QUICK_SUITE_SECONDS = 20
_QUICK_SUITE_SHARE = 0.2  # of the time for the check
_MENDABLE = ("threads", "order", "imports")
_NOTE = "it showed while the change was being checked"


class Checker:
    """Writes the change, runs it, and writes it again with the races that then show."""

    def __init__(
        self, findings: Sequence[Finding], project: model.Project, runner: TrialRunner, report: str
    ) -> None:
        self._findings = {(finding.cell, finding.test): finding for finding in findings}
        self._before = project
        self._runner = runner
        self._report = report
        self._original_texts: dict[str, str] = {}
        self._written: dict[str, bytes] = {}
        self._left_out: set[Key] = set()  # failures that no change to the matrix mends
        self._unrepeatable: set[Key] = set()  # tests that fail with iterations on one thread too
        self._groups: dict[Key, str] = {}  # of each test, when it last ran
        self._was_cut_short = self._had_copies = False  # of the last run
        self._quick_seconds = min(_QUICK_SUITE_SECONDS, _QUICK_SUITE_SHARE * runner.seconds_left)
        self._recorded_jobs = {cell["id"]: runner.job(cell) for cell in self._cells()}

    def apply(self) -> tuple[list[Edit], list[Finding], list[str]]:
        """Return the edits as written, the races that showed only here, and what to say."""
        try:
            return self._write_and_check()
        except UsageError as error:
            if not self._written:
                raise
            return [], [], [f"wrote {', '.join(self._written)}, but could not check it: {error}"]

    def _write_and_check(self) -> tuple[list[Edit], list[Finding], list[str]]:
        # What did not fail again stays in the runs, where it may yet show its race.
        known = {key for key, finding in self._findings.items() if finding.cause != "unreproduced"}
        self._left_out = {key for key in known if self._findings[key].cause not in _MENDABLE}
        unmendable = set(self._left_out)
        edits = self._write()
        clean_runs, seconds = 0, 0.0
        for number in range(_MOST_RUNS if edits else 0):
            iterations = self._iterations(seconds) if number % 2 and self._had_copies else 1
            began = time.monotonic()
            failed = self._run(iterations)
            if iterations == 1:
                seconds = time.monotonic() - began
            if failed is None:
                break
            if failed and self._learn(failed, iterations):
                clean_runs = 0
                edits = self._write()
            elif not self._was_cut_short:
                clean_runs += 1
            if self._was_cut_short or clean_runs >= (_CLEAN_RUNS if self._had_copies else 1):
                break
        shown = (finding for key, finding in self._findings.items() if key not in known)
        new = [finding for finding in shown if finding.cause == "threads" and "::" in finding.test]
        failing = sorted({test for _, test in self._left_out - unmendable})
        remarks = list(_remarks(edits, new, failing, clean_runs)) if edits else []
        return edits, new, remarks

    def _iterations(self, seconds: float) -> int:
        """As many iterations as leave time for the runs to come."""
        affordable = self._runner.seconds_left / (2 * max(seconds, 0.1))
        return max(1, int(min(_MOST_ITERATIONS, affordable)))

    def _write(self) -> list[Edit]:
        """Write the change from the original text, so that entries can grow into a module."""
        findings, record = list(self._findings.values()), self._runner.record
        edits = list(remedies.edits(findings, self._before, record, self._original_texts))
        for edit in edits:
            if self._written.get(edit.name) not in (None, edit.path.read_bytes()):
                raise UsageError(f"{edit.name} was edited during the check; run triage again")
            self._original_texts[edit.name] = edit.before
            edit.write()
            self._written[edit.name] = edit.path.read_bytes()
        project = load_project(self._before.root)
        for cell in project.cells:
            if job := self._recorded_jobs.get(cell.id):
                self._runner.use(_regrouped(job, model.bind(cell, project.root, os.environ)))
        return edits

    def _run(self, iterations: int) -> list[Failure] | None:
        """Run the changed matrix. Returns its failures, or None if nothing ran."""
        cells, runner = self._cells(), self._runner
        with runner.keeping_back(min(_SECONDS_TO_JUDGE, runner.seconds_left / 5)):
            finished = runner.run_jobs([self._job(cell, iterations) for cell in cells])
            self._was_cut_short = runner.seconds_left <= 0
        if not any(test["outcome"] != "not-run" for cell in finished for test in cell["tests"]):
            return None
        self._had_copies = any(test["threads"] > 1 for cell in finished for test in cell["tests"])
        failed = []
        for cell, now in zip(cells, finished, strict=True):
            for test in now["tests"]:
                self._groups[cell["id"], test["id"]] = test["group"]
                if test["outcome"] in FAILING and is_a_test(test):
                    failed.append(Failure(cell, test))
        return failed

    def _cells(self) -> list[Cell]:
        return [cell for cell in self._runner.record["cells"] if self._modules(cell)]

    def _modules(self, cell: Cell) -> set[str]:
        """The modules with a finding, and all threaded ones if quick or given own fixtures."""
        findings = [finding for finding in self._findings.values() if finding.cell == cell["id"]]
        modules = {module_of(finding.test) for finding in findings if finding.cause in _MENDABLE}
        threaded = [test for test in cell["tests"] if test["threads"] > 1]
        seconds = sum(test["seconds"] for test in threaded if test["outcome"] not in FAILING)
        is_quick = seconds < self._quick_seconds
        if any(
            finding.passes_with_own_fixtures or (is_quick and finding.cause == "threads")
            for finding in findings
        ):
            modules.update(module_of(test["id"]) for test in threaded)
        return modules

    def _job(self, cell: Cell, iterations: int) -> Job:
        job, modules, left_out = self._runner.job(cell), self._modules(cell), self._left_out
        threaded = tuple(name for name in job.groups if job.cell.group(name).threads > 1)
        if self._had_copies and threaded:  # the other groups would only do what they did
            job = job._replace(groups=threaded)
        if iterations > 1:
            groups = tuple(group._replace(iterations=iterations) for group in job.cell.groups)
            job = job._replace(cell=job.cell._replace(groups=groups))
            left_out = left_out | self._unrepeatable
        return job._replace(
            only=frozenset(
                test["id"]
                for test in cell["tests"]
                if module_of(test["id"]) in modules
                and is_a_test(test)
                and (cell["id"], test["id"]) not in left_out
            ),
            pytest_args=(*job.pytest_args, NO_TRACEBACKS),
        )

    def _learn(self, failures: list[Failure], iterations: int) -> bool:
        """Judge new failures in bulk. Returns whether the change must grow."""
        tests = [survey.unsurveyed(failure, self._runner) for failure in failures]
        same = {"iterations": iterations} if iterations > 1 else {}
        # One thread must run the test as often as all of its copies did.
        in_all = iterations * max(surveyed.copies for surveyed in tests)
        control = {"iterations": in_all} if same else {}
        survey.try_in_bulk(tests, self._runner, survey.ONE_THREAD, threads=1, **control)
        suspects = [surveyed for surveyed in tests if surveyed.is_suspect]
        survey.try_own_fixtures(suspects, self._runner, **same)
        before = dict(self._findings)
        for surveyed in tests:
            key = cell, test = surveyed.failure.key
            module = cell, module_of(test)
            is_untried = (
                surveyed.passed_on_one_thread is None and surveyed.copies > 1 and iterations == 1
            )
            if surveyed.is_suspect or is_untried:
                self._findings[key] = self._race(surveyed, test, iterations)
            elif iterations > 1:
                self._unrepeatable.add(key)
            elif self._is_split(module) and key not in before and module not in before:
                # It may need a test that is now in another group.
                self._findings[module] = self._race(surveyed, module[1], iterations)
            else:
                self._left_out.add(key)
        new = [finding for key, finding in self._findings.items() if finding != before.get(key)]
        for finding in with_owners(new, self._runner, self._runner.seconds_left / 4):
            key = finding.cell, finding.test
            old = before.get(key)
            if old and old.owner not in (None, "unknown") and not old.passes_with_own_fixtures:
                finding = old  # the change has its remedy already
            self._findings[key] = finding
        return self._findings != before

    def _is_split(self, module: Key) -> bool:
        """Whether the module's tests now run in several groups."""
        in_module = (key for key in self._groups if (key[0], module_of(key[1])) == module)
        return len({self._groups[key] for key in in_module}) > 1

    def _race(self, surveyed: survey.Surveyed, subject: str, iterations: int) -> Finding:
        cell, test = surveyed.failure
        recorded = next((entry for entry in cell["tests"] if entry["id"] == test["id"]), test)
        conclusion = Conclusion("threads", Trial(surveyed.copies, iterations))
        label = "in a check, with copies"
        surveyed.counts.add(f"{label} and {iterations} iterations" if iterations > 1 else label, 1)
        return Finding(
            cell=cell["id"],
            test=subject,
            cause="threads",
            culprits=(),
            counts=surveyed.counts.by_label,
            command=command_for(self._report, surveyed.failure, conclusion),
            group=recorded["group"],
            shared_fixtures=tuple(test.get("shared_fixtures", ())),
            note=_NOTE,
            passes_with_own_fixtures=surveyed.passes_with_own_fixtures,
            crashes=test["outcome"] == "crashed",
        )


def _regrouped(recorded: Job, cell: model.Cell) -> Job:
    """The recorded environment, with the groups that the matrix has now."""
    before = {group.name: group for group in recorded.cell.groups}
    groups = tuple(
        # The run may have had --threads.
        group._replace(threads=before.get(group.name, group).threads, retries=0)
        for group in cell.groups
    )
    selected = (
        group for group in groups if group.name in recorded.groups or group.name not in before
    )
    return recorded._replace(
        cell=recorded.cell._replace(groups=groups, collect=cell.collect),
        groups=tuple(group.name for group in selected if not group.command),
    )


def _remarks(
    edits: list[Edit], racing: list[Finding], still_failing: list[str], clean_runs: int
) -> Iterator[str]:
    for edit in edits:
        yield f"wrote {edit.name}"
    if racing:
        yield f"the check found {first_few([finding.test for finding in racing], 3)} racing too"
    if still_failing:
        yield f"the change does not mend {first_few(still_failing, 3)}"
    if clean_runs:
        yield f"the change as written showed no further race in {counted(clean_runs, 'run')}"
    else:
        yield "the change as written is not checked; raise --budget, or run and triage again"
