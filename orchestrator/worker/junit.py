"""Note what pytest's own JUnit file would say, for the one that the supervisor writes."""

from __future__ import annotations

import pytest

from ..protocol.messages import PytestOptions, bounded
from ..protocol.outcomes import FAILING, Result
from .compat.pytest_internals import catch_junit_calls
from .link import Link

# By `junit_logging`: the element, the heading and the report's property of each captured text.
_LOG = "system-out", "Log", "caplog"
_OUT = "system-out", "Out", "capstdout"
_ERR = "system-err", "Err", "capstderr"
_LOGGED = {
    "log": [_LOG],
    "system-out": [_OUT],
    "system-err": [_ERR],
    "out-err": [_OUT, _ERR],
    "all": [_LOG, _OUT, _ERR],
}


class Junit:
    """Reads pytest's JUnit settings, and adds to each result what they ask for."""

    def __init__(self, link: Link, taken: PytestOptions) -> None:
        self._link = link
        self._taken = taken

    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        if not hasattr(config.option, "xmlpath"):  # -p no:junitxml
            return
        if (family := config.getini("junit_family")) != "xunit2":
            self._taken["junit_family"] = family
        if prefix := config.option.junitprefix:
            self._taken["junit_prefix"] = prefix
        if (name := config.getini("junit_suite_name")) != "pytest":
            self._taken["junit_suite_name"] = name
        self._logged = _LOGGED.get(config.getini("junit_logging"), [])
        self._logs_passing = config.getini("junit_log_passing_tests")
        self._times_only_calls = config.getini("junit_duration_report") == "call"
        self._take_attributes = catch_junit_calls(config, self._note_property)
        config.stash[JUNIT] = self

    def _note_property(self, name: str, value: str) -> None:
        if not self._link.is_in_forked_child:
            self._link.emit({"e": "property", "name": name, "value": bounded(value)})

    def describe(self, item: pytest.Item, result: Result, reports: list[pytest.TestReport]) -> None:
        attributes = self._take_attributes()
        if "junit_family" in self._taken:
            file, line, _ = item.location
            attributes = {
                "file": file,
                **({} if line is None else {"line": str(line)}),
                **attributes,
            }
        if self._times_only_calls:  # the test's own report follows those of its subtests
            calls = [0, *(report.duration for report in reports if report.when == "call")]
            attributes["time"] = f"{calls[-1]:.3f}"
        if attributes:
            result["junit"] = attributes
        if reports and (self._logs_passing or result["outcome"] in FAILING):
            for element, heading, source in self._logged:
                if text := bounded(getattr(reports[-1], source)):
                    output = result.setdefault("junit_output", {})
                    title = f" Captured {heading} ".center(80, "-")
                    output[element] = f"{output.get(element, '')}{title}\n{text}\n"


JUNIT = pytest.StashKey[Junit]()
