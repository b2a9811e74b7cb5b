"""Tear down shared fixtures as pytest does, though the next test may not be known yet."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import pluggy
import pytest

from .compat import pytest_internals

# What a hook raises when it misses the state that it cleared in the test's first teardown.
_MISSING_STATE = (LookupError, AttributeError, TypeError)


class _Undecided(pytest.Item):
    """Stands in for the next test while that is unknown, to keep its parents' fixtures alive.

    The alternative, to ask for more work before running the last test, takes work that an idle
    worker could have had.
    """

    module = cls = function = instance = None
    fixturenames = ()

    def runtest(self) -> None:
        raise NotImplementedError


def undecided(item: pytest.Item, more_of_the_module: bool) -> pytest.Item:
    """A `nextitem` for the last test of a batch."""
    file = next((node for node in item.listchain() if isinstance(node, pytest.File)), None)
    parent: Any = item.parent if more_of_the_module or file is None else file.parent
    return _Undecided.from_parent(parent, name="undecided")


def deciding_late(
    stand_in: pytest.Item, is_last: Callable[[], bool]
) -> AbstractContextManager[None]:
    """Make `nextitem` None if the test turns out to be the last just as its teardown begins."""

    def before(hook_name: str, _: object, arguments: Mapping[str, Any]) -> None:
        is_due = hook_name == "pytest_runtest_teardown" and arguments["nextitem"] is stand_in
        if is_due and isinstance(arguments, dict) and is_last():
            arguments["nextitem"] = None

    return pytest_internals.before_each_hook(stand_in.config, before)


def finish_teardown(
    item: pytest.Item, following: pytest.Item | None
) -> tuple[pytest.CallInfo[None], pytest.TestReport] | None:
    """Tear down the fixtures that were kept for an unknown next test, as part of `item`."""
    session = item.session
    if following is not None and not pytest_internals.has_teardown_before(session, following):
        pytest_internals.tear_down(session, following)
        return None

    def tear_down() -> None:
        with pytest_internals.noting_teardown_errors(session) as errors:
            try:
                item.ihook.pytest_runtest_teardown(item=item, nextitem=following)
            except _MISSING_STATE:
                if errors:
                    raise errors[0] from errors[0].__cause__
        pytest_internals.tear_down(session, following)

    with (
        pytest_internals.recording_warnings(item.config, "runtest", item),
        pytest_internals.reopened(item),
    ):
        call = pytest.CallInfo.from_call(
            tear_down, "teardown", reraise=(KeyboardInterrupt, pytest.exit.Exception)
        )
        try:
            report = item.ihook.pytest_runtest_makereport(item=item, call=call)
        except (*_MISSING_STATE, pluggy.PluggyTeardownRaisedWarning):  # the latter as an error
            report = pytest.TestReport.from_item_and_call(item, call)
    return call, report
