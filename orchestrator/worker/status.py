"""Tell the supervisor of whatever fails a pytest process other than its tests."""

from __future__ import annotations

import traceback
from collections.abc import Generator

import pytest

from ..protocol.messages import bounded
from ..protocol.outcomes import ProblemKind, without_colours
from .link import Link
from .results import error_text


class Status:
    """Makes a problem of any failing exit status that the reported results do not explain."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._session: pytest.Session | None = None
        self._why_exited = ""
        self._collection_errors = self._excused = 0
        self.is_explained = False

    def _abort(self, kind: ProblemKind, message: str) -> None:
        if not self.is_explained:
            self.is_explained = True
            self._link.emit({"e": "abort", "kind": kind, "message": message, "details": ""})

    @pytest.hookimpl(wrapper=True)
    def pytest_cmdline_main(self) -> Generator[None, object, object]:
        try:
            return (yield)
        except pytest.UsageError as error:
            lines = [line for line in "\n".join(map(str, error.args)).splitlines() if line.strip()]
            cause = next((line for line in lines if "error:" in line), " ".join(lines))
            self._abort("usage", f"pytest refused its arguments: {cause.split('error: ')[-1]}")
            raise

    pytest_cmdline_parse = pytest_cmdline_main

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self._abort("failed", f"pytest was told to stop: {excinfo.exconly()}")

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._collection_errors += 1

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None]:
        self._session = session
        try:
            return (yield)
        except pytest.exit.Exception as error:
            self._why_exited = error.msg
            raise

    def leave_out_excused(self, session: pytest.Session, failed_reports: int) -> None:
        """Take back failures that a retry or another `env` excuses: they would hide a hook's."""
        reported = min(session.testsfailed, failed_reports + self._collection_errors)
        if reported and self._link.confirm({"e": "excused"}):
            self._excused = failed_reports + self._collection_errors
            session.testsfailed -= reported

    def report_escaped(self, error: Exception) -> None:
        """Report an error from one of the last hooks, or from a warning in the last garbage."""
        self.is_explained = True
        cause = without_colours(error_text(error)).strip().splitlines()[0]
        details = bounded(without_colours("".join(traceback.format_exception(error))))
        self._link.problem(f"pytest failed as it finished: {cause[:300]}", details)

    def judge(self, status: int, failed_reports: int, printed: str) -> None:
        """Report an exit status that results do not explain. `printed` may hold the reason."""
        session, reported = self._session, failed_reports + self._collection_errors - self._excused
        if self.is_explained or session is None or status == pytest.ExitCode.OK:
            return
        if reported:
            usual = pytest.ExitCode.TESTS_FAILED
        elif session.testscollected:
            usual = pytest.ExitCode.OK
        else:
            usual = pytest.ExitCode.NO_TESTS_COLLECTED
        if self._why_exited:
            message = f"a plugin failed the session as it finished: {self._why_exited}"
        elif session.testsfailed > reported:
            message = "a plugin or a fixture counted a failure of its own"
        elif status == getattr(pytest.ExitCode, "MAX_WARNINGS_ERROR", None):
            message = "there were more warnings than --max-warnings allows"
        elif status != usual:
            message = f"a plugin set pytest's exit status to {int(status)}"
        else:
            return
        self._link.problem(message, printed)
