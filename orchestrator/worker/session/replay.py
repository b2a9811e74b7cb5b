"""Play a worker's reports and warnings to the plugins of the lead."""

from __future__ import annotations

import sys
import warnings
from typing import Any

import pytest

from ...protocol.messages import unreachable
from ..compat import bdd, xdist
from . import feed


class Replay:
    """Calls the hooks that one worker's entries stand for."""

    def __init__(
        self, config: pytest.Config, node: xdist.Node, retried: set[str], old_news: set[object]
    ) -> None:
        self._config = config
        self._hook = config.hook
        self._node = node
        self._retried = retried
        self._old_news = old_news
        self._running: tuple[str, Any] | None = None
        self.said: set[object] = set()
        self.failures = 0

    def _is_news(self, key: object) -> bool:
        self.said.add(key)
        return key not in self._old_news

    def _report(self, data: dict[str, Any]) -> Any:
        return self._hook.pytest_report_from_serializable(config=self._config, data=data)

    def add(self, kind: feed.Kind, values: list[Any]) -> None:
        match kind:
            case "start":
                self._running = values[0], values[1]
                self._hook.pytest_runtest_logstart(nodeid=values[0], location=values[1])
            case "report":
                report = self._report(values[0])
                if values[1]:
                    bdd.restore_scenario(report, values[1])
                self._log(report)
            case "finish":
                self._running = None
                self._hook.pytest_runtest_logfinish(nodeid=values[0], location=values[1])
            case "collectreport":
                if self._is_news((values[0]["nodeid"], values[0]["outcome"])):
                    self._hook.pytest_collectreport(report=self._report(values[0]))
            case "warning":
                self._warn(*values)
            case "end":
                self._node.workeroutput = values[0]
            case "node" | "collected":
                pass
            case _:
                unreachable(kind)

    def _log(self, report: Any) -> None:
        if report.failed and report.nodeid in self._retried:
            report.outcome = "rerun"  # as pytest-rerunfailures has it, which reporters know
        self.failures += report.failed
        self._node.sign(report)
        self._hook.pytest_runtest_logreport(report=report)

    def add_death(self, reason: str) -> None:
        if self._running:
            nodeid, location = self._running
            text = f"its worker ended: {reason}"
            self._log(pytest.TestReport(nodeid, location, {}, "failed", text, "call"))
            self._log(pytest.TestReport(nodeid, location, {}, "passed", None, "teardown"))
            self.add("finish", [nodeid, location])

    def _warn(self, text: str, module: str, name: str, file: str, line: int, *about: Any) -> None:
        when, nodeid, location = about
        if when == "runtest" or self._is_news((text, file, line)):
            category = getattr(sys.modules.get(module), name, None)
            if not isinstance(category, type):
                category = type(name, (Warning,), {"__module__": module})
            message = warnings.WarningMessage(text, category, file, line)
            self._hook.pytest_warning_recorded.call_historic(
                kwargs={
                    "warning_message": message,
                    "when": when,
                    "nodeid": nodeid,
                    "location": location,
                }
            )
