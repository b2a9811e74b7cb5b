"""Triage's choices, with a model of a test in place of workers."""

import random

import pytest

from orchestrator.matrix.model import Group
from orchestrator.record.causes import Failure
from orchestrator.triage import remedies, survey
from orchestrator.triage.inquiry import Case, Counts, Inquiry
from orchestrator.triage.matrix_text import Entry
from orchestrator.triage.survey import clusters

SUSPECT = Case(threads=4, group_threads=4, iterations=1, passed_on_one_thread=True)


def inquire(case, fails, steps=1000):
    """Returns the inquiry, its conclusion or else its likeliest one, and the trials it ran."""
    inquiry, tried = Inquiry(case), []
    asking = inquiry.conclude()
    try:
        trials = next(asking)
        for _ in range(steps):
            tried += trials
            trials = asking.send([fails(trial) for trial in trials])
    except StopIteration as finished:
        return inquiry, finished.value, tried
    return inquiry, inquiry.likeliest, tried


def test_a_race_of_one_in_400_is_found_by_threaded_trials():
    causes, serial = [], []
    for seed in range(50):
        chance = random.Random(seed)
        _, conclusion, tried = inquire(
            SUSPECT,
            lambda t, chance=chance: (
                t.threads > 1 and chance.random() > (399 / 400) ** t.iterations
            ),
        )
        causes.append(conclusion.cause)
        serial.append(sum(trial.threads == 1 for trial in tried))
    assert set(causes) == {"threads"}
    assert max(serial) <= 7


def test_a_test_that_fails_at_random_is_not_taken_for_a_race():
    causes = []
    for seed in range(100):
        chance = random.Random(seed)
        _, conclusion, _ = inquire(
            SUSPECT, lambda t, chance=chance: chance.random() > 0.7 ** (t.threads * t.iterations)
        )
        causes.append(conclusion.cause)
    assert causes.count("flaky") >= 95


@pytest.mark.parametrize("steps", range(12))
def test_nothing_that_failed_again_is_unreproduced_whenever_time_ends(steps):
    case = SUSPECT._replace(earlier=("a", "b", "c"), has_neighbours=True)
    for seed in range(200):
        chance = random.Random(seed)
        rate, passed = chance.random() ** 3, chance.choice([True, False, None])
        inquiry, conclusion, _ = inquire(
            case._replace(passed_on_one_thread=passed),
            lambda _, chance=chance, rate=rate: chance.random() < rate,
            steps,
        )
        if passed is False or inquiry.counts.failed(*inquiry.counts.by_label):
            assert conclusion.cause != "unreproduced", inquiry.counts.by_label


def test_a_race_that_showed_again_only_in_bulk_is_still_a_race():
    _, conclusion, _ = inquire(SUSPECT._replace(raced_again=True), lambda _: False)
    assert conclusion.cause == "threads"


def test_a_test_that_cannot_run_twice_is_no_race_and_shows_no_failures():
    inquiry, conclusion, _ = inquire(SUSPECT, lambda trial: trial.iterations > 1)
    assert (conclusion.cause, inquiry.counts.failed(*inquiry.counts.by_label)) == (
        "unreproduced",
        0,
    )


@pytest.mark.parametrize("company", ["neighbours", "everything"])
def test_a_failure_that_needs_other_workers_is_load(company):
    case = Case(1, 1, 1, has_neighbours=True, passed_on_one_thread=True)
    _, conclusion, _ = inquire(case, lambda trial: trial.company == company)
    assert (conclusion.cause, conclusion.shown_by.company) == ("load", company)


def test_an_earlier_test_whose_copies_do_the_harm_is_blamed():
    case = SUSPECT._replace(threads=1, earlier=tuple("abcdef"))
    _, conclusion, _ = inquire(case, lambda trial: "c" in trial.after and trial.threads > 1)
    assert (conclusion.cause, conclusion.culprits, conclusion.culprits_race) == (
        "order",
        ("c",),
        True,
    )


def test_an_earlier_test_that_does_harm_on_one_thread_too_is_no_race():
    case = SUSPECT._replace(threads=1, earlier=tuple("abcdef"))
    _, conclusion, _ = inquire(case, lambda trial: "c" in trial.after)
    assert (conclusion.culprits, conclusion.culprits_race) == (("c",), False)


@pytest.mark.parametrize(
    ("needed", "cause"), [("d", "dependency"), ("bf", "dependency"), ("", "always")]
)
def test_the_bumps_that_break_a_test_are_found(needed, cause):
    case = Case(1, 1, 1, passed_on_one_thread=False, bumps=tuple("abcdefg"))
    _, conclusion, _ = inquire(case, lambda t: t.bumps is None or set(needed) <= set(t.bumps))
    assert (conclusion.cause, conclusion.culprits) == (cause, tuple(needed))


def surveyed(test_id, message, uses=(), alone=False, again=True):
    test = {"id": test_id, "outcome": "failed", "threads": 4, "message": message, "uses": uses}
    counts = Counts()
    counts.add(survey.ONE_THREAD, alone)
    counts.add(survey.AS_RECORDED, again)
    return survey.Surveyed(Failure({"id": "cell"}, test), 4, False, counts)


def test_races_are_joined_by_fixture_and_module_and_other_failures_stay_apart():
    found = clusters(
        [
            surveyed("d.py::test_bug", "assert 0", ["runner"], alone=True),
            surveyed("d.py::test_victim", "assert 1", again=False),
            *(surveyed(f"d.py::test_{n}", f"assert {n}") for n in range(2)),
            *(surveyed(f"m{n}.py::test", f"assert {n}", ["runner"], again=n > 0) for n in range(5)),
        ]
    )
    assert [[one.failure.test["id"] for one in cluster] for cluster in found] == [
        [f"m{n}.py::test" for n in (1, 2, 3, 4, 0)],
        ["d.py::test_0", "d.py::test_1"],
        ["d.py::test_bug"],
        ["d.py::test_victim"],
    ]


def test_failures_that_time_left_untried_are_still_joined_by_module():
    untried = [surveyed(f"a.py::test_{n}", f"assert {n}") for n in range(3)]
    for one in untried:
        del one.counts.by_label[survey.AS_RECORDED]
    assert clusters(untried) == [untried]


class ModelRunner:
    """All pass on one thread. With copies only `test_0` does, given its own fixtures."""

    def __init__(self):
        self.runs_with_copies = 0

    def group(self, failure):
        return Group("parallel", threads=4, workers=None, env={})

    def run_together(self, failures, threads=4, fixtures="shared"):
        self.runs_with_copies += len(failures) if threads > 1 else 0
        is_mended = ["test_0[" in one.test["id"] and fixtures == "per-thread" for one in failures]
        return [threads > 1 and not one for one in is_mended]


def test_one_parameter_that_races_speaks_for_its_function():
    ids = [f"a.py::test_{n}[{k}]" for n in range(20) for k in range(20)]
    failures = [surveyed(test_id, "", ["runner"]).failure for test_id in ids]
    runner = ModelRunner()
    found = survey.survey(failures, runner)
    assert [one.passes_with_own_fixtures for one in found] == [True] * 20 + [False] * 380
    assert all(one.seems_a_race for one in found)
    assert runner.runs_with_copies == 20 + 3 * 20 + 20


def suite(**uses_by_module):
    """Ten functions in each module."""
    return [
        {"id": f"{module}.py::test_{n}", "uses": uses(n)}
        for module, uses in uses_by_module.items()
        for n in range(10)
    ]


def chosen(racing, tests, barred=()):
    return [choice.entry for choice in remedies.choose(racing, tests, barred)]


def test_one_fixture_stands_for_its_racing_users_and_an_autouse_one_does_not():
    tests = suite(**dict.fromkeys("abcd", lambda n: ["auto", "runner"] if n < 5 else ["auto"]))
    racing = [test["id"] for test in tests if test["id"][-1] in "0123"]
    assert chosen(racing, tests) == [Entry("uses", "runner")]
    assert Entry("uses", "runner") not in chosen(racing, tests, [Entry("paths", "other.py")])


def test_a_fixture_that_is_the_cause_leaves_room_for_a_module():
    tests = suite(
        **dict.fromkeys("abcd", lambda n: ["runner"]), **dict.fromkeys("efg", lambda n: [])
    )
    racing = [f"{module}.py::test_{n}" for module in "abcde" for n in range(8)]
    assert chosen(racing, tests) == [Entry("uses", "runner"), Entry("paths", "e.py")]


def test_a_module_is_taken_only_where_much_of_it_races_and_little_is_lost():
    tests = suite(**dict.fromkeys("abcde", lambda n: []))
    racing = [*(f"a.py::test_{n}" for n in range(7)), "b.py::test_1[x]", "b.py::test_2"]
    functions = [Entry("paths", "b.py::test_1"), Entry("paths", "b.py::test_2")]
    assert chosen(racing, tests) == [Entry("paths", "a.py"), *functions]
    assert len(chosen(racing[:7], tests[:10])) == 7


def test_a_fixture_that_cannot_exist_twice_is_taken_by_name():
    tests = suite(a=lambda n: ["port"] if n == 0 else [])
    tests[0]["blamed_fixture"] = "port"
    assert chosen([tests[0]["id"]], tests) == [Entry("uses", "port")]
