import pytest

from orchestrator.races.judging import error_of
from orchestrator.races.planning import Planner

FATAL = "Fatal Python error: "


@pytest.mark.parametrize("threads", [1, 2])
def test_threads_that_crash_together_give_one_error(threads):
    stacks = f"malloc(): bad size\n{FATAL * threads}{'Bus error' * threads}\n\nStack:\n"
    assert error_of({"stacks": stacks}) == "Bus error"


def test_lines_that_change_nothing_wait_until_every_test_has_been_surveyed():
    planner = Planner([f"t.py::test_{n}" for n in range(1000)], False, has_run_states=True)
    [first] = planner.take(0.001)
    survey = {
        "lines": {"lib.py": [1, 2]},
        "zones": {"lib.py": "library"},
        "changes": [],
        "touches": [("lib.py", 1, 1, "writes", "lib.cache")],
        "steps_inside": [],
        "seconds": 0.01,
        "has_native_code": False,
    }
    planner.hear_survey(first.test, survey)

    def lines_held(seconds):
        return {trial.hold.line for trial in planner.take(seconds) if trial.method == "pause"}

    assert lines_held(10) == {1}
    assert lines_held(1000) | lines_held(1000) == {2}
