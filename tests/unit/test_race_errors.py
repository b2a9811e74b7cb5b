import pytest

from orchestrator.races.judging import error_of

FATAL = "Fatal Python error: "


@pytest.mark.parametrize("threads", [1, 2])
def test_threads_that_crash_together_give_one_error(threads):
    stacks = f"malloc(): bad size\n{FATAL * threads}{'Bus error' * threads}\n\nStack:\n"
    assert error_of({"stacks": stacks}) == "Bus error"
