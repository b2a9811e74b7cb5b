"""Run all failures in bulk, and sort them into clusters that one inquiry can speak for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from orchestrator.matrix.model import Group
from orchestrator.protocol.ids import function_of
from orchestrator.record.causes import Failure, group_alike, grouped
from orchestrator.record.types import Test, module_of
from orchestrator.triage.inquiry import Counts
from orchestrator.triage.trials import TrialRunner, is_a_test

ONE_THREAD = "in bulk, on one thread"
OWN_FIXTURES = "in bulk, with copies and per-thread fixtures"
AS_RECORDED = "in bulk, with copies"
_CHANCES = 3  # for a race to show again. Each run has only the tests that have not failed yet
_WORTH_A_RUN = 100  # tests with copies, which cost about as much as starting a worker


class Surveyed(NamedTuple):
    """A failure, and how it did in bulk."""

    failure: Failure
    copies: int
    can_separate: bool  # its copies share something that `fixtures = "per-thread"` would part
    counts: Counts

    @property
    def function(self) -> str:
        return function_of(self.failure.test["id"])

    @property
    def passed_on_one_thread(self) -> bool | None:
        return self.counts.never_failed(ONE_THREAD) if self.counts.tried(ONE_THREAD) else None

    @property
    def is_suspect(self) -> bool:
        """Whether its copies may be to blame."""
        return self.copies > 1 and bool(self.passed_on_one_thread)

    @property
    def raced_again(self) -> bool:
        return self.is_suspect and self.counts.failed(OWN_FIXTURES, AS_RECORDED) > 0

    @property
    def seems_a_race(self) -> bool:
        """Whether it raced again, or passed on one thread and was not tried with copies."""
        is_untried = not self.counts.tried(OWN_FIXTURES, AS_RECORDED)
        return self.raced_again or (self.is_suspect and is_untried)

    @property
    def passes_with_own_fixtures(self) -> bool:
        return self.counts.never_failed(OWN_FIXTURES)


def _copies_given(test: Test, group: Group) -> int:
    """How many copies the test was to have. An error in their set-up leaves fewer on record."""
    was_to_have_copies = test.get("ended_early") or "single_thread_reason" not in test
    if test["outcome"] == "error" and group.fixtures == "per-thread" and was_to_have_copies:
        return max(test["threads"], group.threads)
    return max(1, test["threads"])


def unsurveyed(failure: Failure, runner: TrialRunner) -> Surveyed:
    group, test = runner.group(failure), failure.test
    shares = bool(test.get("shared_fixtures") or test.get("uses"))
    return Surveyed(
        failure, _copies_given(test, group), shares and group.fixtures == "shared", Counts()
    )


def survey(failures: Sequence[Failure], runner: TrialRunner) -> list[Surveyed]:
    """Run the failures on one thread, and those that pass there with copies again."""
    found = [unsurveyed(failure, runner) for failure in failures]
    tests = [
        member
        for member in found
        if is_a_test(member.failure.test) and not runner.group(member.failure).command
    ]
    try_in_bulk(tests, runner, ONE_THREAD, threads=1)
    suspects = [member for member in tests if member.is_suspect]
    try_own_fixtures(suspects, runner)
    # A failure with its own fixtures has shown the race already.
    _until_they_fail(_not_shown(suspects, OWN_FIXTURES), runner, AS_RECORDED)
    return found


def try_own_fixtures(suspects: Sequence[Surveyed], runner: TrialRunner, **changes: Any) -> None:
    separable = [member for member in suspects if member.can_separate]
    _until_they_fail(separable, runner, OWN_FIXTURES, fixtures="per-thread", **changes)


def _until_they_fail(
    tests: Sequence[Surveyed], runner: TrialRunner, label: str, **changes: Any
) -> None:
    """Give each function a few runs to fail in. With many parameters, first try only one."""
    one_of_each = list({_function(member): member for member in tests}.values())
    if len(tests) - len(one_of_each) > _WORTH_A_RUN:
        try_in_bulk(one_of_each, runner, label, **changes)
    for _ in range(_CHANCES):
        try_in_bulk(_not_shown(tests, label), runner, label, **changes)


def _function(member: Surveyed) -> tuple[str, str]:
    return member.failure.cell["id"], member.function


def _not_shown(tests: Sequence[Surveyed], label: str) -> list[Surveyed]:
    """The tests whose function has not failed yet. One failure speaks for all parameters."""
    shown = {_function(member) for member in tests if member.counts.failed(label)}
    return [member for member in tests if _function(member) not in shown]


def try_in_bulk(tests: Sequence[Surveyed], runner: TrialRunner, label: str, **changes: Any) -> None:
    answers = runner.run_together([member.failure for member in tests], **changes)
    for member, failed in zip(tests, answers, strict=True):
        if failed is not None:
            member.counts.add(label, failed)


Cluster = list[Surveyed]  # the first member gets the trials


def repeats_across_cells(failures: Iterable[Failure]) -> list[list[Failure]]:
    """Group the repeats of each failure across cells, so that only the first need be tried."""
    repeats: list[list[Failure]] = []
    for alike in group_alike(failures):
        repeats += grouped(
            ((red.test["id"], red.test["threads"] > 1), red) for red in alike
        ).values()
    return repeats


def by_error(surveyed: Sequence[Surveyed]) -> list[Cluster]:
    """Group failures that have one error at one place, and did the same on one thread."""
    by_key = {member.failure.key: member for member in surveyed}
    found: list[Cluster] = []
    for alike in group_alike(member.failure for member in surveyed):
        members = (by_key[failure.key] for failure in alike)
        found += grouped(
            ((member.copies > 1, member.passed_on_one_thread), member) for member in members
        ).values()
    return found


def clusters(surveyed: Sequence[Surveyed]) -> list[Cluster]:
    """Sort failures into clusters, the largest first.

    One race fails in a hundred different ways. So the errors of tests that passed on one thread
    and failed again with copies are joined by the fixture that they have in common, or else by
    their module. A test that did not fail again joins them only through a fixture or its function.
    """
    raced = [member for member in surveyed if member.seems_a_race]
    functions = {(name, member.function) for member in raced for name in _fixtures(member)}
    users = Counter(name for name, _ in functions)

    def fixture_of(member: Surveyed) -> str | None:
        common = [name for name in _fixtures(member) if users[name] > 2]
        return max(common, key=users.__getitem__, default=None)

    def place(member: Surveyed) -> Hashable:
        where = fixture_of(member) or module_of(member.function)
        return where, member.passes_with_own_fixtures

    joined: dict[Hashable, Cluster] = {}
    homes: dict[Hashable, Cluster] = {}
    rest = []
    for alike in by_error(surveyed):
        if not (shown := [member for member in alike if member.seems_a_race]):
            rest.append(alike)
            continue
        home = joined.setdefault(place(min(shown, key=_rank)), [])
        home += alike
        for member in shown:
            homes.setdefault(member.function, home)
            if fixture := fixture_of(member):
                homes.setdefault(("fixture", fixture), home)
    found = list(joined.values())
    for alike in rest:
        first = alike[0]
        kin = homes.get(first.function) or homes.get(("fixture", fixture_of(first)))
        if kin and first.is_suspect:
            kin += alike
        else:
            found.append(alike)
    return sorted((sorted(cluster, key=_rank) for cluster in found), key=len, reverse=True)


def _fixtures(member: Surveyed) -> list[str]:
    """List a test's fixtures with the autouse ones last, since they are rarely the cause."""
    test = member.failure.test
    names = [*test.get("shared_fixtures", ()), *reversed(test.get("uses", []))]
    return [name for name in dict.fromkeys(names) if name != "self"]


def _rank(member: Surveyed) -> tuple[bool, bool, bool, int]:
    """A sort key that puts first the test which fails most readily, and without a wait."""
    test = member.failure.test
    failed_copies = test.get("failed_copies", 0) if member.raced_again else 0
    is_hang = test["outcome"] == "timeout"
    return not member.raced_again, member.passes_with_own_fixtures, is_hang, -failed_copies
