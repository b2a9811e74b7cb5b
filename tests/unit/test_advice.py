"""A run that lost time to a setting names the line to add."""

import re

import pytest
from scenarios import recorded_gpu_run
from simulator import Case, Machine, Simulation, Suite

SHORT = [Case(f"test_{module}.py::test_it", 1) for module in range(16)]
LONG = [Case(f"test_long.py::test_{test}", 1) for test in range(36)]
SERIAL = [Case(f"ipc/test_{module}.py::test_it", 1, "ipc") for module in range(36)]


def lost(sentence):
    return int(re.match(r"about (\d+) s", sentence)[1])


@pytest.mark.parametrize(
    ("cases", "group", "key", "value", "kept"),
    [(LONG, "parallel", "split", "test", "module"), (SERIAL, "ipc", "workers", "auto", 1)],
)
def test_the_line_saves_what_it_promises_and_a_chosen_value_is_left_alone(
    cases, group, key, value, kept
):
    def run(cpus=8, **own):
        groups = {"ipc": {"paths": ["ipc"]}, "parallel": {}}
        groups[group].update(own)
        return Simulation([Suite(cases + SHORT, {"groups": groups})], Machine(cpus))

    before, after = run(), run(**{key: value})
    [sentence] = before.advice()
    assert sentence.endswith(f'[groups.{group}] of matrix m: {key} = "{value}"')
    assert lost(sentence) == pytest.approx(before.time - after.time, rel=0.15)
    assert after.advice() == run(**{key: kept}).advice() == run(cpus=1).advice() == []


def test_queueing_contexts_are_named_until_the_variable_is_set():
    suite, machine = recorded_gpu_run(one_queue=False)
    before = Simulation([suite], machine)
    [sentence] = before.advice()
    assert sentence.endswith('env.CUDA_DEVICE_MAX_CONNECTIONS = "1"')
    before.record["cells"][0]["environment"] = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}  # the caller's
    assert before.advice() == []
    suite, machine = recorded_gpu_run(one_queue=True)
    after = Simulation([suite], machine)
    assert lost(sentence) == pytest.approx(before.time - after.time, rel=0.3)
    assert after.advice() == []
