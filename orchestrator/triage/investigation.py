"""Hold an inquiry into each cluster of failures, the largest first, while time lasts."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from orchestrator.errors import CannotRun
from orchestrator.record.types import Record, module_of
from orchestrator.runner import replay
from orchestrator.triage import evidence, survey
from orchestrator.triage.inquiry import Case, Inquiry, Trial
from orchestrator.triage.survey import Cluster, Surveyed
from orchestrator.triage.trials import Answer, TrialRunner

_SLOW_SHARE = 0.02  # of the budget, for one trial
_LONG_RUN_SHARE = 0.05
_AT_ONCE = 4  # inquiries; few, so that a short budget still brings the largest to an end
_MOST_CHECKED = 8
OUT_OF_TIME = "this is the likeliest cause; the time budget ran out, so raise --budget to be sure"


class OpenInquiry:
    """An inquiry into a cluster's first failure, and the trials that it waits for."""

    def __init__(
        self, cluster: Cluster, record: Record, runner: TrialRunner, budget: float
    ) -> None:
        self.cluster = cluster
        self.failure = cluster[0].failure
        self.inquiry = Inquiry(_case(cluster[0], record, runner, budget))
        self._steps = self.inquiry.conclude()
        self.trials: list[Trial] = next(self._steps)
        self.conclusion = self.inquiry.likeliest
        self.note: str | None = OUT_OF_TIME

    def hear(self, answers: Sequence[Answer]) -> None:
        self.trials = []
        if refusal := next((answer for answer in answers if isinstance(answer, CannotRun)), None):
            self.note = f"a trial could not be run here: {refusal}"
        elif None not in answers:
            try:
                self.trials = self._steps.send([bool(answer) for answer in answers])
                self.conclusion = self.inquiry.likeliest
            except StopIteration as finished:
                self.conclusion, self.note = finished.value, None


def _case(surveyed: Surveyed, record: Record, runner: TrialRunner, budget: float) -> Case:
    failure = surveyed.failure
    group, seconds = runner.group(failure), runner.seconds_of(failure)
    return Case(
        threads=surveyed.copies,
        group_threads=group.threads,
        iterations=group.iterations,
        earlier=() if group.command else tuple(replay.before(*failure)),
        has_neighbours=bool(evidence.neighbours(record, failure.test)),
        skips_imports=evidence.is_a_test(failure.test)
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


def investigate(
    surveyed: Sequence[Surveyed],
    record: Record,
    runner: TrialRunner,
    budget: float,
    say: Callable[[str], None],
) -> list[OpenInquiry]:
    inquiries = [
        OpenInquiry(cluster, record, runner, budget) for cluster in survey.clusters(surveyed)
    ]
    while runner.seconds_left > 0 and (waiting := [held for held in inquiries if held.trials]):
        waiting = waiting[:_AT_ONCE]
        answers = iter(runner.run([(held.failure, t) for held in waiting for t in held.trials]))
        for held in waiting:
            held.hear([next(answers) for _ in held.trials])
            if not held.trials and held.note is None:
                say(f"{held.failure.test['id']}: {held.conclusion.cause}")
                for rest in survey.clusters(_take_unlike(held, runner)):
                    inquiries.append(OpenInquiry(rest, record, runner, budget))
        inquiries.sort(key=lambda held: len(held.cluster), reverse=True)
    return inquiries


def _take_unlike(held: OpenInquiry, runner: TrialRunner) -> list[Surveyed]:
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


def _odd_functions(held: OpenInquiry, runner: TrialRunner) -> set[str]:
    """The functions of a cluster that, run alone, do not behave like its first.

    In bulk, one failure can cause the next.
    """
    functions: dict[str, Surveyed] = {}
    for member in held.cluster:
        functions.setdefault(member.function, member)
    others = list(functions)[1 : _MOST_CHECKED + 1]
    fails_alone = held.conclusion.shown_by == Trial() and held.conclusion.cause != "unreproduced"
    answers = runner.run([(functions[name].failure, Trial()) for name in others])
    odd = not fails_alone
    return {name for name, failed in zip(others, answers, strict=True) if failed is odd}
