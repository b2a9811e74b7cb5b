"""The state machine, driven by the simulator."""

import itertools

import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from scenarios import GPU_HOST, array_library, chain, check, even_workload, lower_bound, random_run
from simulator import Case, Machine, Simulation, Suite

from orchestrator.runner import replay
from orchestrator.runner.core.history import History
from orchestrator.runner.job import Options


def modules(count, tests=1, seconds=1.0, folder="tests", **more):
    return [
        Case(f"{folder}/test_{module}.py::test_{test}", seconds, **more)
        for module in range(count)
        for test in range(tests)
    ]


def order(run):
    return [test_id for _, _, test_id in run.begun]


def groups_started(run):
    return [start.group.name for _, start in run.starts]


@settings(max_examples=100, phases=[Phase.generate])  # a smaller seed is no simpler
@given(st.integers(0, 2**32))
@example(19995)  # a worker that had run nothing yielded, and its like started again, for ever
def test_each_test_ends_once_within_every_limit(seed):
    check(random_run(seed))


@pytest.mark.parametrize("split", ["module", "test"])
def test_an_even_workload_ends_near_its_lower_bound(split):
    suite = even_workload(0, 4, split)
    assert Simulation([suite], Machine(4)).time < 1.25 * lower_bound(suite, 4)
    assert Simulation([suite.with_timings()], Machine(4)).time < 1.1 * lower_bound(suite, 4)


def test_a_worker_yields_to_a_group_that_has_more_to_do_and_none():
    early = Suite(modules(20), name="early").with_timings()
    late = Suite(modules(1, 30), name="late", build_seconds=2).with_timings()
    run = Simulation([early, late])
    assert min(time for time, cell, _ in run.begun if cell == "late") < 4
    assert any("has more to do" in one.reason for one in run.explanations)


@pytest.mark.parametrize(
    ("python", "threads", "jobs", "at_once"),
    [("3.14t", 4, None, 4), ("3.14t", 8, None, 2), ("3.14", 4, None, 8), ("3.14t", 8, 6, 6)],
)
def test_copies_count_as_several_cpus_unless_jobs_are_given(python, threads, jobs, at_once):
    suite = Suite(modules(40), {"threads": threads}, python=python).with_timings()
    assert Simulation([suite], Machine(8), Options(workers=jobs)).most_at_once == at_once


def test_a_gpu_worker_must_save_more_than_its_context_costs():
    def workers(gpus):
        suite = Suite(modules(200, seconds=0.05), {"gpus": gpus}).with_timings()
        return len(Simulation([suite], Machine(32, gpu_seats=32, context_seconds=0.2)).starts)

    assert 2 < workers(gpus=1) < 10 < workers(gpus=0)


def test_a_first_run_starts_at_once_and_the_next_begins_with_its_long_tests():
    suite = array_library()
    first = Simulation([suite], GPU_HOST)
    workers = first.record["cells"][0]["workers"]
    assert [worker["started"] for worker in workers] == [0] * 17  # with the lead
    suite.history = first.history()
    for _ in range(2):  # being a worker's first test must not make one look short
        again = Simulation([suite], GPU_HOST)
        long = [at for at, _, test_id in again.begun if suite.by_id[test_id].seconds == 10]
        assert max(long) < again.begun[0][0] + 0.3
        assert again.time < 0.8 * first.time
        suite.history = again.history()


def test_a_lead_that_no_worker_needs_is_not_in_the_record():
    suite = Suite(modules(8), history=History(had_lead=True))
    run = Simulation([suite])
    assert any("no worker needs a lead" in line.reason for line in run.explanations)
    assert {worker["group"] for worker in run.record["cells"][0]["workers"]} == {"parallel"}
    assert not run.history().had_lead


def test_a_lead_may_die_while_it_waits_to_be_needed():
    suite = Suite(modules(2), history=History(had_lead=True))
    run = Simulation([suite], Machine(1, kills_at=(0.1, 0.35)))  # the first worker, then the lead
    assert set(run.outcomes().values()) == {"passed"}


def test_failures_in_one_module_cost_a_shared_suite_next_to_nothing():
    suite, going_on = (array_library(14, after_failure=after) for after in ("restart", "continue"))
    for _ in ("a first run", "with timings"):
        runs = [Simulation([each], GPU_HOST) for each in (suite, going_on)]
        assert runs[0].time < 1.05 * runs[1].time
        suite.history, going_on.history = (run.history() for run in runs)


@pytest.mark.parametrize(
    ("fate", "settings", "seconds"),
    [
        ("poison", {}, 50),
        ("poison", {"split": "test"}, 30),
        ("crashed", {}, 50),
        ("passed", {"isolate": "test"}, 170),
    ],
)
def test_workers_stand_by_where_tests_use_them_up(fate, settings, seconds):
    """One after another, 14 starts take 140 s, and the 28 of an isolated module 280 s."""
    suite = chain(fate, **settings)
    run = Simulation([suite], GPU_HOST)
    assert run.time < seconds
    passing = {case.id for case in suite.cases if case.fates == ("passed",)}
    assert {test for test, outcome in run.outcomes().items() if outcome == "passed"} == passing


@pytest.mark.parametrize("fate", ["error", "crashed"])
def test_a_module_that_fails_only_in_a_warm_up_stays_green(fate):
    suite = chain("failed")
    suite.second_imports = {f"test_{module}.py": fate for module in range(3)}
    run = Simulation([suite], GPU_HOST)
    assert max(run.imports[module] for module in suite.second_imports) > 1
    assert run.outcomes() == {case.id: case.fates[0] for case in suite.cases}


def test_a_whole_module_goes_on_only_when_its_last_worker_has_torn_it_down():
    suite = chain("failed")
    suite.teardown_seconds = 1
    run = Simulation([suite], GPU_HOST)
    assert run.outcomes() == {case.id: case.fates[0] for case in suite.cases}
    starts = [at for at, _, test_id in run.begun if test_id.startswith("test_red.py")]
    after_failures = list(itertools.pairwise(starts))[::2]
    assert min(following - failed for failed, following in after_failures) > 1


@pytest.mark.parametrize(
    ("args", "workers"), [("-xv", 4), ("-s", 1), ("-xvs", 1), ("--capture=no", 1)]
)
def test_output_that_is_to_be_shown_keeps_a_first_run_in_one_worker(args, workers):
    suite = Suite(modules(4, seconds=0.001), {"pytest-args": [args]})
    suite.pytest_options["uncaptured"] = workers == 1
    assert len(Simulation([suite], Machine(4)).starts) == workers


def test_a_replay_imports_a_module_that_was_put_off_where_the_run_did():
    cases = [Case("a.py::t"), Case("b.py::t"), Case("c.py::t")]
    history = History(failed={"b.py::t": "parallel", "c.py::t": "parallel"})
    suite = Suite(cases, {"split": "test", "after-failure": "restart"}, history=history)
    [worker] = Simulation([suite], Machine(1)).record["cells"][0]["workers"]
    assert replay.history_of(worker) == ["a.py", "a.py::t", "b.py", "c.py", "c.py::t", "b.py::t"]
    worker["tests"][1:] = ["b.py::t", "c.py::t"]
    assert replay.history_of(worker) == ["a.py", "a.py::t", "b.py", "c.py", "b.py::t", "c.py::t"]
    del worker["imported_after"]  # as in an older record
    assert replay.history_of(worker) == ["a.py", "a.py::t", "b.py", "b.py::t", "c.py", "c.py::t"]


def test_no_work_waits_beside_idle_cpus_for_timings_that_are_wrong():
    suite = Suite(modules(64, seconds=0.001), {"gpus": 1}, import_seconds=1).with_timings()
    assert Simulation([suite], GPU_HOST).time < 12  # imports are not timed, and take 64 s
    suite = Suite(modules(3, 4), start_seconds=10)  # too small to be worth a guess
    assert Simulation([suite], GPU_HOST).time < 16


def test_a_helper_takes_the_second_half_of_a_module():
    run = Simulation([Suite(modules(1, 40), {"split": "test"}).with_timings()])
    ran = [worker["tests"] for worker in run.record["cells"][0]["workers"]]
    numbers = [[int(test.rpartition("_")[2]) for test in tests] for tests in ran]
    assert all(own[:15] == list(range(own[0], own[0] + 15)) for own in numbers)


def test_a_small_gpu_suite_in_one_group_has_one_worker():
    suite = Suite(modules(2, 3, seconds=0.01), {"gpus": 1, "workers": "auto"})
    assert groups_started(Simulation([suite], Machine(16, gpu_seats=16))) == ["parallel"]


def test_workers_wait_for_a_module_that_one_of_them_is_importing():
    suite = Suite(modules(1, 40), {"split": "test"}, import_seconds=0.5).with_timings()
    run = Simulation([suite], Machine(4, ask_seconds=0.1))
    assert [bool(worker["tests"]) for worker in run.record["cells"][0]["workers"]] == [True] * 4


def test_the_group_with_the_most_to_do_starts_first():
    cases = [
        case
        for name, seconds in (("a", 1), ("b", 3), ("c", 2))
        for case in modules(1, seconds=seconds, folder=name, group=name)
    ]
    suite = Suite(cases, {"groups": {name: {"paths": [name]} for name in "abc"}}).with_timings()
    assert groups_started(Simulation([suite], Machine(1))) == ["b", "c", "a"]


def test_the_longest_module_goes_first_unless_there_is_one_worker():
    cases = [Case("a.py::t", 1), Case("b.py::t", 3), Case("c.py::t", 2)]
    suite = Suite(cases).with_timings()
    assert order(Simulation([suite])) == ["b.py::t", "c.py::t", "a.py::t"]
    assert order(Simulation([suite], options=Options(workers=1))) == [case.id for case in cases]


def test_ff_puts_the_modules_that_failed_first():
    cases, history = modules(3), History(failed={"tests/test_2.py::test_0": "parallel"})
    for first, asked in ((2, True), (0, False)):
        suite = Suite(cases, history=history, pytest_options={"failedfirst": asked})
        assert order(Simulation([suite], Machine(1)))[0] == cases[first].id


def test_a_timeout_marker_allows_its_own_test_more_time():
    cases = [Case("a.py::marked", 5, timeout_marker=6), Case("a.py::plain", 5)]
    run = Simulation([Suite(cases, {"timeout": 2})])
    assert run.outcomes() == {"a.py::marked": "passed", "a.py::plain": "timeout"}


@pytest.mark.parametrize(
    ("settings", "red"),
    [
        ({"threads": 4}, 3),
        ({"gpus": 1}, 3),
        ({"after-failure": "restart"}, 3),
        ({}, 27),
        ({"threads": 4, "after-failure": "continue"}, 27),
    ],
)
def test_a_failure_does_not_spread_where_workers_restart(settings, red):
    cases = modules(1, 30)
    for index in (3, 4, 20):
        cases[index].fates = ("poison",)
    outcomes = Simulation([Suite(cases, settings)], Machine(1)).outcomes()
    assert list(outcomes.values()).count("failed") == red


@pytest.mark.parametrize("every", [1, 2])
def test_restarts_back_off_where_they_do_not_help(every):
    cases = modules(10, 200 * every, seconds=0.01)
    for case in cases[::every]:
        case.fates = ("failed",)
    run = Simulation([Suite(cases, {"after-failure": "restart"})], Machine(1))
    assert len(run.starts) < 20 * every
    assert "too many failures" in run.record["cells"][0]["notices"][0]


def test_each_start_and_end_has_a_reason():
    run = random_run(3)
    assert all(start.reason for _, start in run.starts)
    ended = [one.worker for one in run.explanations if one.reason.startswith("ended: ")]
    assert sorted(ended) == sorted(start.worker for _, start in run.starts)


@pytest.mark.parametrize("settings", [{}, {"split": "test"}, {"isolate": "test"}, {"retries": 1}])
def test_a_test_whose_copies_were_stopped_runs_once_and_no_test_meets_their_worker(settings):
    cases = modules(3, 8)
    for case in cases[::2]:
        case.needs_one_thread = True
    run = Simulation([Suite(cases, {"threads": 4, **settings})])
    assert run.outcomes() == {case.id: "passed" for case in cases}
    assert set(run.attempts.values()) == set(run.settled.values()) == {1}
    assert "12 tests of group parallel each cost" in run.record["cells"][0]["notices"][0]
