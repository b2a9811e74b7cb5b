"""From a record's failures to findings: survey them, inquire into each cluster, and find owners."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence

from orchestrator.errors import CannotRun
from orchestrator.protocol.ids import TestId, function_of
from orchestrator.races.findings import in_the_project
from orchestrator.races.judging import Verdict
from orchestrator.record.causes import Failure, axis_followed, failures, frames, grouped
from orchestrator.record.types import FAILING, PASSING, Cell, Record, Test, module_of
from orchestrator.runner import replay
from orchestrator.triage import inquiry, survey
from orchestrator.triage.findings import Finding, command_for
from orchestrator.triage.inquiry import Case, Inquiry, Trial
from orchestrator.triage.survey import Cluster, Surveyed
from orchestrator.triage.trials import Answer, Key, TrialRunner, is_a_test, neighbours

_SLOW_SHARE = 0.02  # of the budget, for one trial
_LONG_RUN_SHARE = 0.05
_AT_ONCE = 4  # inquiries; few, so that a short budget still brings the largest to an end
_MOST_CHECKED = 8  # functions of a cluster, to see that they are like its first
_SHARE_FOR_OWNERS = 0.6  # of the time that the survey has left
_LEAST_SECONDS, _SECONDS_A_FUNCTION = 30, 2  # for finding owners
_OUT_OF_TIME = "this is the likeliest cause; the time budget ran out, so raise --budget to be sure"


def investigate(runner: TrialRunner, report: str, budget: float) -> list[Finding]:
    """Find the cause of each failure. `report` is the record's path, for the findings' commands."""
    repeats = {same[0].key: same for same in survey.repeats_across_cells(failures(runner.record))}
    surveyed = survey.survey([same[0] for same in repeats.values()], runner)
    for_owners = _SHARE_FOR_OWNERS if any(member.is_suspect for member in surveyed) else 0
    with runner.keeping_back(max(0, runner.seconds_left) * for_owners):
        inquiries = _hold_inquiries(surveyed, runner, budget)
    findings = list(_findings(inquiries, repeats, runner, report))
    return list(with_owners(findings, runner, runner.seconds_left))


class _OpenInquiry:
    """An inquiry into a cluster's first failure, and the trials that it waits for."""

    def __init__(self, cluster: Cluster, runner: TrialRunner, budget: float) -> None:
        self.cluster = cluster
        self.failure = cluster[0].failure
        self.inquiry = Inquiry(_case(cluster[0], runner, budget))
        self._steps = self.inquiry.conclude()
        self.trials: list[Trial] = next(self._steps)
        self.conclusion = self.inquiry.likeliest
        self.note: str | None = _OUT_OF_TIME

    def hear(self, answers: Sequence[Answer]) -> None:
        """Take the answers to `trials`. Those are left empty if the inquiry cannot go on."""
        self.trials = []
        if refusal := next((answer for answer in answers if isinstance(answer, CannotRun)), None):
            self.note = f"a trial could not be run here: {refusal}"
        elif None not in answers:
            try:
                self.trials = self._steps.send([bool(answer) for answer in answers])
                self.conclusion = self.inquiry.likeliest
            except StopIteration as finished:
                self.conclusion, self.note = finished.value, None


def _case(surveyed: Surveyed, runner: TrialRunner, budget: float) -> Case:
    failure = surveyed.failure
    group, seconds = runner.group(failure), runner.seconds_of(failure)
    return Case(
        threads=surveyed.copies,
        group_threads=group.threads,
        iterations=group.iterations,
        earlier=() if group.command else tuple(replay.before(*failure)),
        has_neighbours=bool(neighbours(runner.record, failure.test)),
        skips_imports=is_a_test(failure.test)
        and not group.command
        and runner.job(failure.cell).cell.collect != "all"
        and len({module_of(test["id"]) for test in failure.cell["tests"]}) > 1,
        is_slow=failure.test["seconds"] > budget * _SLOW_SHARE,
        # Most of a quick test's time went on its threads and fixtures, which iterations share.
        most_iterations=max(2, int(budget * _LONG_RUN_SHARE / max(seconds - 0.02, 0.001))),
        passed_on_one_thread=surveyed.passed_on_one_thread,
        raced_again=surveyed.raced_again,
        may_be_sharing=surveyed.passes_with_own_fixtures,
        bumps=runner.bumps.suspects(failure) if runner.bumps else (),
    )


def _hold_inquiries(
    surveyed: Sequence[Surveyed], runner: TrialRunner, budget: float
) -> list[_OpenInquiry]:
    """Hold an inquiry into each cluster, the largest first, while time lasts."""
    inquiries = [_OpenInquiry(cluster, runner, budget) for cluster in survey.clusters(surveyed)]
    while runner.seconds_left > 0 and (waiting := [held for held in inquiries if held.trials]):
        waiting = waiting[:_AT_ONCE]
        answers = iter(runner.run([(held.failure, t) for held in waiting for t in held.trials]))
        for held in waiting:
            held.hear([next(answers) for _ in held.trials])
            if not held.trials and held.note is None:
                runner.say(f"{held.failure.test['id']}: {held.conclusion.cause}")
                for rest in survey.clusters(_take_unlike(held, runner)):
                    inquiries.append(_OpenInquiry(rest, runner, budget))
        inquiries.sort(key=lambda held: len(held.cluster), reverse=True)
    return inquiries


def _take_unlike(held: _OpenInquiry, runner: TrialRunner) -> list[Surveyed]:
    """Take out of a cluster the failures for which its conclusion does not hold."""
    first, conclusion = held.cluster[0], held.conclusion
    staying = held.cluster
    if first.seems_a_race and conclusion.cause != "threads":
        # Only the belief in a race had joined its different errors.
        staying = next(alike for alike in survey.by_error(held.cluster) if first in alike)
    elif first.passed_on_one_thread is False and conclusion.cause not in ("flaky", "load"):
        odd = _odd_functions(held, runner)
        staying = [member for member in held.cluster if member.function not in odd]
    kept = {id(member) for member in staying}
    leaving = [member for member in held.cluster if id(member) not in kept]
    held.cluster = [member for member in held.cluster if id(member) in kept]
    return leaving


def _odd_functions(held: _OpenInquiry, runner: TrialRunner) -> set[str]:
    """The functions of a cluster that, run alone, do not behave like its first.

    In bulk, one failure can cause the next.
    """
    functions = grouped((member.function, member.failure) for member in held.cluster)
    others = list(functions)[1 : _MOST_CHECKED + 1]
    answers = runner.run([(functions[name][0], Trial()) for name in others])
    passes_alone = held.conclusion.shown_by != Trial() or held.conclusion.cause == "unreproduced"
    return {name for name, failed in zip(others, answers, strict=True) if failed is passes_alone}


def _findings(
    inquiries: Sequence[_OpenInquiry],
    repeats: Mapping[Key, Sequence[Failure]],
    runner: TrialRunner,
    report: str,
) -> Iterator[Finding]:
    """Make a finding for each surveyed failure, and for its `repeats` in other cells."""
    follows = _axes_followed(runner.record, (test_id for _, test_id in repeats))
    for held in inquiries:
        conclusion, tried = held.conclusion, held.inquiry.counts
        culprits, is_race, versions = conclusion.culprits, conclusion.cause == "threads", None
        if conclusion.shown_by.company == "neighbours":
            beside = neighbours(runner.record, held.failure.test)
            longest = [max(tests, key=lambda test: test["seconds"])["id"] for _, tests in beside]
            culprits = tuple(dict.fromkeys(longest))
        if runner.bumps and conclusion.cause == "dependency":
            versions = {name: runner.bumps.change(held.failure.cell, name) for name in culprits}
        fewest_threads = conclusion.shown_by.threads if is_race and not held.note else None
        # A rare race passes a few times with any fixtures, so the first of its cluster must agree.
        is_separable = is_race and held.cluster[0].passes_with_own_fixtures
        is_separable &= not tried.failed(inquiry.OWN_FIXTURES)
        for surveyed in held.cluster:
            for cell, test in repeats[surveyed.failure.key]:
                yield Finding(
                    cell=cell["id"],
                    test=test["id"],
                    cause=conclusion.cause,
                    culprits=culprits,
                    counts=surveyed.counts.by_label | tried.by_label,
                    command=command_for(report, Failure(cell, test), conclusion),
                    group=test["group"],
                    follows=follows[test["id"]],
                    fewest_threads=fewest_threads,
                    shared_fixtures=tuple(test.get("shared_fixtures", ())) if is_race else (),
                    like=None if test is held.failure.test else held.failure.test["id"],
                    note=held.note,
                    passes_with_own_fixtures=is_separable and surveyed.passes_with_own_fixtures,
                    culprits_race=conclusion.culprits_race,
                    versions=versions,
                )


def _axes_followed(record: Record, test_ids: Iterable[str]) -> dict[str, str | None]:
    """For each test, the axes that part the cells where it failed from those where it passed."""
    cells: dict[str, tuple[list[Cell], list[Cell]]] = {test_id: ([], []) for test_id in test_ids}
    for cell in record["cells"]:
        for test in cell["tests"]:
            if test["id"] in cells and test["outcome"] in FAILING | PASSING:
                red, green = cells[test["id"]]
                (red if test["outcome"] in FAILING else green).append(cell)
    return {test_id: axis_followed(*sides) for test_id, sides in cells.items()}


def with_owners(
    findings: Sequence[Finding], runner: TrialRunner, seconds: float
) -> Iterator[Finding]:
    """Say whose race each `threads` finding is, by pausing one copy while another runs.

    A race that no trial has explained within `seconds` stays `unknown`.
    """
    cells = {cell["id"]: cell for cell in runner.record["cells"]}
    tests = {(name, test["id"]): test for name, cell in cells.items() for test in cell["tests"]}
    first: dict[str, Finding] = {}  # of each function
    for finding in findings:
        if finding.cause == "threads" and TestId.parse(finding.test).name:
            first.setdefault(function_of(finding.test), finding)
    seconds = min(seconds, _LEAST_SECONDS + _SECONDS_A_FUNCTION * len(first))
    deadline, left = time.monotonic() + seconds, len(first)
    verdicts: dict[str, Verdict] = {}
    files: dict[str, list[str]] = {}
    by_group = grouped(((f.cell, f.group), f.test) for f in first.values())
    for (name, group), failing in by_group.items():
        share = (deadline - time.monotonic()) * len(failing) / left
        left -= len(failing)
        if share > 0 and (hunt := runner.pause_copies(cells[name], group, failing, share)):
            files.update((function_of(test), names) for test, names in hunt.files.items())
            for found in hunt.found:
                if found.verdict.owner != "unknown":
                    verdicts.update(dict.fromkeys(found.functions, found.verdict))
    for finding in findings:
        if finding.cause == "threads":
            verdict = verdicts.get(function_of(finding.test))
            finding = _owned(finding, verdict, tests.get((finding.cell, finding.test)))
            if finding.owner == "unknown" and (names := files.get(function_of(finding.test))):
                finding = finding._replace(owner="process", state=(names[-1],))
            if finding.file:
                finding = finding._replace(file=in_the_project(finding.file, runner.root))
        yield finding


def _owned(finding: Finding, verdict: Verdict | None, test: Test | None) -> Finding:
    """Give a race its owner: by the verdict of pausing, or else by how the test failed."""
    if test and test["outcome"] == "crashed":
        finding = finding._replace(crashes=True)
    if verdict and (verdict.owner == "library" or not finding.passes_with_own_fixtures):
        finding = finding._replace(passes_with_own_fixtures=False)
        file, line, _ = verdict.place
        return finding._replace(owner=verdict.owner, file=file, line=line, state=(*verdict.state,))
    if finding.crashes:  # fixtures of their own would only keep the copies from meeting
        if stack := test and frames(test):
            finding = finding._replace(file=stack[-1].file, line=stack[-1].line or None)
        return finding._replace(owner="library", passes_with_own_fixtures=False)
    if finding.passes_with_own_fixtures:
        return finding._replace(owner="test", state=finding.shared_fixtures)
    return finding._replace(owner="unknown")
