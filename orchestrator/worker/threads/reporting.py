"""Make one report for each phase of a test out of those of all its copies and iterations.

This surrounds pytest's hooks from outside, since a conftest's wrapper can precede any plugin's.
"""

from __future__ import annotations

from collections.abc import Generator, Mapping
from typing import TYPE_CHECKING, Any

import pytest

from ...protocol.unpatched import Real
from .. import teardown
from ..compat import pytest_for_copies as internals
from .sharing import own_parameters

if TYPE_CHECKING:
    from .copies import Account, Copies
    from .plugin import Threads

__tracebackhide__ = True

# The number of iterations, where there are several and each has its own fixtures.
FRESH_ITERATIONS = pytest.StashKey[int]()
_ACCOUNT = "orchestrator_copies"
_XFAILED, _FAILED = 2, 3


def _badness(report: pytest.TestReport) -> int:
    """Rank reports. One failure fulfils a strict xfail, whatever the other runs did."""
    if report.failed:
        return 1 if internals.is_strict_xpass(report) else _FAILED
    return _XFAILED if report.skipped and hasattr(report, "wasxfail") else 0


class Reporting:
    """Runs a test's earlier iterations unreported, and lets the worst report stand for all."""

    def __init__(self, threads: Threads) -> None:
        self._threads = threads
        self._pid = Real.getpid()
        self._is_nested = False  # an earlier iteration is running
        self._read: set[str] = set()  # the item's attributes that hooks read for the last report
        self._earlier: pytest.TestReport | None = None  # an earlier iteration's failure or xfail
        self.account: Account | None = None  # of an earlier iteration, or from a forked process

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        undo = item.config.pluginmanager.add_hookcall_monitoring(self._before, self._after)
        try:
            return (yield)
        finally:
            undo()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.account = vars(report).get(_ACCOUNT, self.account)

    def _before(self, hook: str, _: object, arguments: Any) -> None:
        copies = self._threads.copies
        if hook == "pytest_runtest_setup" and not self._is_nested:
            self._earlier = self.account = None
            if FRESH_ITERATIONS in arguments["item"].stash:
                self._run_earlier_iterations(arguments["item"])
        elif not copies or arguments.get("item") is not copies.item:
            return
        elif hook == "pytest_runtest_makereport" and copies.twins:
            self._read = internals.note_reads(copies.item)
        elif hook == "pytest_runtest_teardown" and self._is_void() and not self._is_forked():
            # A void run is not reported, so keep wider fixtures: their teardown errors must count.
            arguments["nextitem"] = teardown.undecided(copies.item, more_of_the_module=True)

    def _is_forked(self) -> bool:
        return Real.getpid() != self._pid

    def _is_void(self) -> bool:
        """Whether the copies were stopped, and nothing had failed by then."""
        copies, earlier = self._threads.copies, self._earlier
        has_failed = earlier is not None and _badness(earlier) == _FAILED
        return bool(copies and copies.is_void) and not has_failed and self.account is None

    def _run_earlier_iterations(self, item: Any) -> None:
        parameters, last = internals.parameters_of(item), item.stash[FRESH_ITERATIONS] - 1
        following = teardown.undecided(item, more_of_the_module=True)
        self._is_nested = True
        try:
            for index in range(last):
                self._threads.begin_iteration(item, index, own_parameters(parameters))
                reports = internals.run_unreported(item, following)
                copies, worst = self._threads.copies, max(reports, key=_badness)
                if _badness(worst) >= _XFAILED:
                    self._earlier = worst
                    self.account = copies.account() if copies and worst.failed else None
                if self._earlier or (copies and (copies.is_void or copies.is_stuck)):
                    break
        finally:
            self._is_nested = False
            self._threads.begin_iteration(item, last, parameters)

    def _worst_of_copies(
        self, copies: Copies, first: pytest.TestReport, call: pytest.CallInfo[None]
    ) -> pytest.TestReport:
        """Let hooks report on the other copies too, so that no copy's soft assertion is lost."""
        reports = [first]
        if _badness(first) < _FAILED:
            hook = copies.item.ihook.pytest_runtest_makereport
            reports += [hook(item=twin, call=call) for twin in copies.twins_that_differ(self._read)]
        counted = reports[1:]
        if copies.is_void:  # only the call counts, since fixtures may object to half a test
            counted = reports if call.when == "call" else []
        if failed := sum(_badness(report) == _FAILED for report in counted):
            copies.failed_softly = failed
            copies.note_what_is_shared()
        return max(reports, key=_badness)

    def _after(self, outcome: Any, hook: str, _: object, arguments: Mapping[str, Any]) -> None:
        if hook != "pytest_runtest_makereport":
            return
        item, copies = arguments["item"], self._threads.copies
        internals.stop_noting_reads(item)
        if outcome.exception or (copies and item is not copies.item):
            return
        report = outcome.get_result()
        if copies:
            report = self._worst_of_copies(copies, report, arguments["call"])
        if self._is_void():
            report.outcome = "passed" if report.when == "teardown" else "rerun"
            report.longrepr = None
            vars(report).pop("wasxfail", None)
        earlier = self._earlier
        if earlier and report.when in (earlier.when, "teardown"):
            self._earlier = None
            if report.when == earlier.when or earlier.failed:
                report = max(earlier, report, key=_badness)
        if copies and arguments["call"].when == "teardown" and self._is_forked():
            vars(report)[_ACCOUNT] = self.account or copies.account()  # under pytest-forked
        outcome.force_result(report)
