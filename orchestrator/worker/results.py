"""Turn pytest's reports on one test into one result."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Generator, Iterator
from typing import Any

import pytest

from ..protocol import selectors
from ..protocol.messages import bounded
from ..protocol.outcomes import Outcome, Result, Subtest, without_colours
from .compat.pytest_internals import surround_teardowns
from .junit import JUNIT
from .link import Link
from .session.known_plugins import KNOWN

Report = pytest.TestReport | pytest.CollectReport
_MAX_SUBTESTS = 1000


def failure_text(report: Report) -> str:
    return without_colours(report.longreprtext)


def skip_reason(report: Report) -> str:
    reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
    return bounded(without_colours(reason).removeprefix("Skipped: "), 1000)


def summary_line(report: Report) -> str:
    crash = getattr(report.longrepr, "reprcrash", None)
    if summary := vars(report).get("doctest_summary"):
        lines = [without_colours(summary)]
    elif crash is not None:
        lines = without_colours(crash.message).splitlines()
    else:
        text = failure_text(report).strip().splitlines()
        lines = [line[1:].strip() for line in reversed(text) if line.startswith("E ")] or text
    return str(lines[0][:1000]) if lines else ""


def _doctest_summary(error: BaseException) -> str | None:
    """The first example that failed, with what it was to give and what it gave."""
    doctest = sys.modules["doctest"]
    failure: Any = getattr(error, "failures", [error])[0]
    if isinstance(failure, doctest.UnexpectedException):
        outcome = f"raised {_brief(_described(failure.exc_info[1]), 300)}"
    elif isinstance(failure, doctest.DocTestFailure):
        want, got = failure.example.want.splitlines(), failure.got.splitlines()
        if want and got and want[0] == got[0] and got[0].startswith("Traceback"):
            want, got = want[-1:], got[-1:]
        while len(want) > 1 and len(got) > 1 and want[0] == got[0]:
            del want[0], got[0]
        expected, given = (_brief(" ".join(lines), 120) or "nothing" for lines in (want, got))
        outcome = f"expected {expected}, got {given}"
    else:
        return None
    return f">>> {_brief(failure.example.source, 80)}: {outcome}"


def _brief(text: str, limit: int) -> str:
    text = text.strip().replace("\n", " ")
    return text if len(text) <= limit else f"{text[: limit - 3]}..."


def error_text(error: BaseException) -> str:
    """An exception and its causes, without the source lines that a traceback would bring in."""
    chain: list[BaseException] = []
    current: BaseException | None = error
    while current is not None and not any(current is seen for seen in chain):
        chain.append(current)
        context = None if current.__suppress_context__ else current.__context__
        current = current.__cause__ or context
    return "\n".join(map(_described, chain))


def _described(error: BaseException) -> str:
    try:
        text = f"{type(error).__name__}: {error}"
    except Exception:
        text = type(error).__name__
    members = getattr(error, "exceptions", None)
    if isinstance(members, tuple):
        return "\n".join([text, *map(_described, members)])
    return text


def make_failure(result: Result, message: str, details: str = "") -> None:
    """Fail a test for something that was found after it ran. Its own failure stays first."""
    if result["outcome"] not in ("failed", "error"):
        result["outcome"], result["message"] = "failed", message
    result["details"] = "\n\n".join(filter(None, (result.get("details"), message, details)))


# Every error that the test's copies raised; set only for a threaded test.
COPY_ERRORS = pytest.StashKey[list[BaseException]]()


def errors_of(item: pytest.Item, call: pytest.CallInfo[None]) -> list[BaseException]:
    copies = item.stash.get(COPY_ERRORS, []) if call.when == "call" else []
    return copies or ([call.excinfo.value] if call.excinfo else [])


class KnownFailures:
    """Turns the failures that `[[xfail]]` rules of this cell expect into xfails."""

    def __init__(self, link: Link) -> None:
        self._rules = link.config["xfail"]
        self.test_id = ""

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if report.failed and call.when != "teardown":
            reasons = [self._reason(error) for error in errors_of(item, call)]
            if reasons and None not in reasons:
                report.outcome = "skipped"
                vars(report).update(wasxfail=reasons[0], xfail_rule=reasons[0])
        return report

    def _reason(self, error: BaseException) -> str | None:
        for rule in self._rules:
            here = any(selectors.takes(entry, self.test_id) for entry in rule["paths"] or ["."])
            if here and re.search(rule["error"], error_text(error)):
                return rule["reason"]
        return None


class Results:
    """Gathers the reports on the running test, and sums them up when it is over."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._reports: list[pytest.TestReport] = []
        self._item: pytest.Item | None = None
        self._has_ended_anothers = False  # a fixture that the running test does not use
        self._has_shared_error = False  # from that, or from a fixture that outlasts modules
        self.failed_reports = 0  # of the tests that were summed up

    def pytest_configure(self, config: pytest.Config) -> None:
        surround_teardowns(config, self._tearing_down)

    def begin(self, item: pytest.Item) -> None:
        self._item = item
        self._has_ended_anothers = self._has_shared_error = False

    @contextlib.contextmanager
    def _tearing_down(self, fixture: pytest.FixtureDef[object]) -> Iterator[None]:
        """Watch a shared fixture end. A retry of a test that does not use it would not meet it."""
        is_anothers = fixture.argname not in getattr(self._item, "fixturenames", ())
        self._has_ended_anothers |= is_anothers
        if tells := is_anothers and not self._link.is_in_forked_child:
            self._link.emit({"e": "final", "is_on": True})
        try:
            yield
        except BaseException:
            self._has_shared_error |= is_anothers or fixture.scope in ("session", "package")
            raise
        finally:
            if tells:
                self._link.emit({"e": "final", "is_on": False})

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if call.excinfo and isinstance(item, pytest.DoctestItem):
            vars(report)["doctest_summary"] = _doctest_summary(call.excinfo.value)
        # Which test a worker ends with is our choice, so its xfail must not cover for others.
        if self._has_shared_error and call.when == "teardown" and hasattr(report, "wasxfail"):
            report.outcome = "failed"
            del vars(report)["wasxfail"]
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.sections:
            report.sections = [(title, bounded(text)) for title, text in report.sections]
        self._reports.append(report)
        if report.failed:  # so that a crash in teardown does not take this failure with it
            self._link.emit({"e": "failing", "details": bounded(failure_text(report))})

    def take(self, item: pytest.Item) -> list[Result]:
        """The attempts at the test that has just run: one, unless a plugin ran it again."""
        reports, self._reports = self._reports, []
        self.failed_reports += sum(report.failed for report in reports)
        attempts: list[list[pytest.TestReport]] = []
        for report in reports:
            if not attempts or (report.when == "setup" and any(map(_is_rerun, attempts[-1]))):
                attempts.append([])
            attempts[-1].append(report)
        results = [summarised(item, attempt) for attempt in attempts or [[]]]
        if junit := item.config.stash.get(JUNIT, None):
            junit.describe(item, results[-1], attempts[-1] if attempts else [])
        teardowns = (report for report in reports if report.when == "teardown")
        if self._has_ended_anothers and any(report.failed for report in teardowns):
            results[-1]["final"] = True
        return results


def _is_rerun(report: pytest.TestReport) -> bool:
    return str(report.outcome) == "rerun"


def _is_subtest(report: pytest.TestReport) -> bool:
    return type(report) is not pytest.TestReport and "context" in vars(report)


def _is_skipped_as_a_dependent(report: pytest.TestReport) -> bool:
    """Whether the skip was raised in the code of a plugin that skips dependents."""
    path = report.longrepr[0] if isinstance(report.longrepr, tuple) else ""
    return any(KNOWN[name].skips for name in re.split(r"[/\\.]", path)[-3:] if name in KNOWN)


def _outcome(report: pytest.TestReport) -> tuple[Outcome, str]:
    if report.failed or _is_rerun(report):
        return "failed" if report.when == "call" else "error", summary_line(report)
    if hasattr(report, "wasxfail"):
        return "xpassed" if report.passed else "xfailed", without_colours(str(report.wasxfail))
    return ("skipped", skip_reason(report)) if report.skipped else ("passed", "")


def summarised(item: pytest.Item, reports: list[pytest.TestReport]) -> Result:
    phases = [report for report in reports if not _is_subtest(report)]
    failures = [report for report in reports if report.failed or _is_rerun(report)]
    decisive = failures or [
        report for report in phases if report.when == "call" or not report.passed
    ]
    outcome, message = _outcome(decisive[0]) if decisive else ("not-run", "pytest did not call it")
    seconds = round(sum(report.duration for report in phases), 6)
    result: Result = {"outcome": outcome, "message": message, "seconds": seconds, "threads": 1}
    if failures:
        result["details"] = bounded("\n\n".join(map(_details, failures)))
        sections = dict.fromkeys(section for report in reports for section in report.sections)
        if sections:
            output = "\n".join(f"{f' {title} ':-^80}\n{text}" for title, text in sections)
            result["output"] = bounded(without_colours(output), 200_000)
        result["line"] = _line(item, failures[0])
    if len(phases) < len(reports):
        result["subtests"] = _subtests(reports)
    if reports and reports[-1].user_properties:
        listed = reports[-1].user_properties  # which may hold anything, without --junitxml
        pairs = (pair for pair in listed if isinstance(pair, (tuple, list)) and len(pair) == 2)
        result["properties"] = [
            [str(name), bounded(without_colours(str(value)))] for name, value in pairs
        ]
    if outcome == "skipped" and _is_skipped_as_a_dependent(decisive[0]):
        result["lacks_a_dependency"] = True
    if outcome == "xfailed" and "xfail_rule" in vars(decisive[0]):
        result["xfail_rule"] = message
    return result


def _details(report: pytest.TestReport) -> str:
    if _is_subtest(report):
        return f"In {report.head_line}:\n{failure_text(report)}"
    where = "" if report.when == "call" else f"At {report.when}:\n"
    return where + failure_text(report)


def _line(item: pytest.Item, report: pytest.TestReport) -> int:
    crash: Any = getattr(report.longrepr, "reprcrash", None)
    if crash is not None and crash.path == str(item.path):
        return int(crash.lineno)
    return (report.location[1] or 0) + 1


def _subtests(reports: list[pytest.TestReport]) -> list[Subtest]:
    subtests = [report for report in reports if _is_subtest(report)]
    if len(subtests) > _MAX_SUBTESTS:
        subtests = sorted(subtests, key=lambda report: report.passed)[:_MAX_SUBTESTS]
    named = ((report.head_line or "", *_outcome(report)) for report in subtests)
    return [{"name": name, "outcome": outcome, "message": text} for name, outcome, text in named]
