import copy

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.errors import UsageError
from orchestrator.record.merge import Expected, merge
from orchestrator.record.types import FAILING, OUTCOMES
from orchestrator.record.verdicts import deciding
from orchestrator.runner.core.planning.selection import split

modules = st.dictionaries(st.text(min_size=1, max_size=4), st.floats(0, 100), max_size=30)
counts = st.integers(1, 6)


@given(modules, counts, st.randoms())
def test_shards_are_complete_whatever_the_order(seconds, count, random):
    shuffled = random.sample(list(seconds), len(seconds))
    shards = split(seconds, count, seconds)
    assert shards == split(shuffled, count, seconds)
    assert shards.keys() == seconds.keys()
    assert set(shards.values()) <= set(range(1, count + 1))


@given(modules, counts)
def test_shards_differ_by_at_most_one_module(seconds, count):
    for timings in (seconds, {}):
        weights = {name: timings.get(name, 1) + 0.01 for name in seconds}
        shards = split(seconds, count, timings)
        loads = [sum(weights[m] for m in shards if shards[m] == i + 1) for i in range(count)]
        assert max(loads) - min(loads) <= max(weights.values(), default=0) + 1e-6


def job(outcomes, shard=None, started=0, commit="a", cell="c", groups=("g",), split="s", **more):
    tests = [
        {"id": name, "group": "g", "outcome": outcome, "threads": 1, "seconds": 0}
        for name, outcome in outcomes.items()
    ]
    own = {"id": cell, "axes": {}, "verdict": "", "facts": {}, "packages": {}, "tests": tests}
    own.update(groups=list(groups), started=started, **more)
    if shard:
        own["shards"] = [{"index": shard[0], "count": shard[1], "split": split}]
    return {
        "format": 1,
        "verdict": "",
        "cells": [own],
        "source": {"commit": commit, "dirty": False},
    }


def essence(record):
    cells = [(c["id"], c["verdict"], sorted(map(str, c["tests"]))) for c in record["cells"]]
    return record["verdict"], cells


@st.composite
def sharded_runs(draw):
    outcomes = draw(st.lists(st.sampled_from(OUTCOMES), max_size=12))
    count = draw(counts)
    tests = [(f"m{n}::t", outcome) for n, outcome in enumerate(outcomes)]
    return outcomes, [job(dict(tests[i::count]), (i + 1, count), i) for i in range(count)]


@given(sharded_runs(), st.randoms())
def test_merging_loses_nothing_in_any_order_or_nesting(run, random):
    outcomes, records = run
    before = copy.deepcopy(records)
    merged = merge(records)
    assert sorted(test["outcome"] for test in merged["cells"][0]["tests"]) == sorted(outcomes)
    is_red = bool(set(outcomes) & {*FAILING, "not-run"}) or set(outcomes) <= {"skipped"}
    assert merged["verdict"] == ("failed" if is_red else "passed")
    shuffled = random.sample(records, len(records))
    assert essence(merge(shuffled * 2)) == essence(merged)
    assert essence(merge([merge(shuffled[:2]), *shuffled[2:]])) == essence(merged)
    assert records == before


@given(sharded_runs(), st.data())
def test_a_missing_shard_is_red(run, data):
    _, records = run
    del records[data.draw(st.integers(0, len(records) - 1))]
    assert merge(records, {"c": Expected({}, ["g"])})["verdict"] == "failed"


@pytest.mark.parametrize(("first", "second"), [("failed", "passed"), ("passed", "failed")])
def test_the_later_run_of_a_job_counts(first, second):
    assert merge([job({"t": second}, started=2), job({"t": first}, started=1)])["verdict"] == second


def test_a_narrowed_rerun_hides_no_other_failure():
    whole = job({"a": "failed", "b": "failed"})
    merged = merge([whole, job({"a": "passed"}, started=1, narrowed=True)])
    assert [test["outcome"] for test in merged["cells"][0]["tests"]] == ["flaky", "failed"]


@pytest.mark.parametrize("first", ["failed", "crashed", "flaky"])
@pytest.mark.parametrize("rerun", [{}, {"narrowed": True}, {"shard": (1, 2)}, {"groups": "h"}])
def test_a_failure_that_passes_in_a_later_job_is_flaky(first, rerun):
    earlier, later = job({"t": first}, ended=1), job({"t": "passed"}, started=2, ended=3, **rerun)
    merged = merge([later, earlier])
    for record in (merged, merge([merged, later]), merge([merged, earlier])):
        [test] = record["cells"][0]["tests"]
        assert (record["verdict"], test["outcome"]) == ("passed", "flaky")
        assert [attempt["outcome"] for attempt in test["attempts"]] == [first, "passed"]


@pytest.mark.parametrize(("final", "again"), [(False, "skipped"), (True, "passed")])
def test_a_narrowed_rerun_excuses_no_more_than_a_retry(final, again):
    whole = job({"a": "error", "b": "passed"})
    whole["cells"][0]["tests"][0]["final"] = final
    assert merge([whole, job({"a": again}, started=1, narrowed=True)])["verdict"] == "failed"


@pytest.mark.parametrize("shard_with_gil", [1, 2])
def test_a_gil_that_was_on_in_any_shard_stays_on_record(shard_with_gil):
    shards = [
        job({f"m{n}::t": "passed"}, (n, 2), n, facts={"gil_enabled": n == shard_with_gil})
        for n in (1, 2)
    ]
    assert merge(shards)["cells"][0]["facts"] == {"gil_enabled": True}


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([job({"t": "passed"}, groups=["h"])], "no record of group g"),
        ([job({"t": "passed"}, narrowed=True)], "only some of its tests"),
        ([job({"t": "passed"}, (i, 2), split=str(i)) for i in (1, 2)], "split the modules"),
    ],
)
def test_less_than_was_expected_is_red(records, message):
    [cell] = merge(records, {"c": Expected({}, ["g"])})["cells"]
    assert cell["verdict"] == "failed"
    assert message in cell["problems"][0]["message"]


def test_what_each_shard_set_up_built_and_said_outlasts_the_merge():
    def shard(index, outcome):
        setup = [{"run": ["make"], "outcome": outcome, "seconds": 0, "output": ""}]
        more = {"setup": setup, "advice": [outcome], "builds": {outcome: "digest"}}
        return job({f"m{index}::t": "passed"}, (index, 2), index, summaries=[outcome], **more)

    [cell] = merge([shard(1, "failed"), shard(2, "passed")])["cells"]
    both = ["failed", "passed"]
    assert [step["outcome"] for step in cell["setup"]] == both
    assert cell["advice"] == cell["summaries"] == list(cell["builds"]) == both


def test_mixed_commits_are_refused():
    with pytest.raises(UsageError, match="different commits"):
        merge([job({}, commit="a"), job({}, commit="b", cell="d")])


def test_tests_that_ran_nowhere_are_listed():
    one = job({"m::a": "skipped", "m::b": "skipped", "n": "skipped", "m::c": "passed"})
    other = job({"m::a": "skipped", "m::b": "passed", "n::x": "passed"}, cell="d")
    assert merge([one, other])["never_ran"] == ["m::a"]


@pytest.mark.parametrize(
    ("rounds", "outcome"),
    [
        ([["crashed", "passed"]], "flaky"),
        ([["failed", "skipped"]], "failed"),
        ([["failed"], ["passed"]], "failed"),
        ([["passed"], ["failed", "passed"]], "flaky"),
    ],
)
def test_attempts_decide_the_outcome(rounds, outcome):
    attempts = [{"outcome": one, "round": n} for n, own in enumerate(rounds) for one in own]
    assert deciding(attempts)["outcome"] == outcome


@pytest.mark.parametrize("started", [-1, 1])
@pytest.mark.parametrize("outcome", ["passed", "failed"])
def test_a_job_with_no_gpu_neither_hides_nor_spoils_one_that_had_it(started, outcome):
    without = job({"module": "not-run"}, started=started, groups_without_gpu=["g"])
    without["cells"][0]["tests"][0]["excused"] = True
    [cell] = merge([job({"module::t": outcome}), without])["cells"]
    assert (cell["verdict"], len(cell["tests"])) == (outcome, 1)
