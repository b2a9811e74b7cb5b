"""Check what a test has done to its process, and whether the process is fit to go on."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pytest

from ...protocol.outcomes import Result, size_text
from ..cuda import driver
from ..cuda.out_of_memory import OutOfMemory
from ..gauges import this_process
from ..link import Link
from ..registering import HooksOf
from ..results import make_failure
from .leaks import Leaks, collect_garbage

if TYPE_CHECKING:
    from .sanitizer import SanitizerWatch

_ADVICE = "Later CUDA calls would fail, so the rest go on in a fresh worker."


class Health:
    """Adds CUDA faults, sanitizer reports, leaks and out-of-memory diagnoses to each result."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._worker = link.config
        self._leaks = Leaks(link)
        self.out_of_memory = OutOfMemory(self._leaks.device_gauge)
        self._sanitizer: SanitizerWatch | None = None
        if self._worker["sanitizer"] != "none":
            from .sanitizer import SanitizerWatch

            self._sanitizer = SanitizerWatch(self._worker["sanitizer"], self._worker["files"])
        self._fault: driver.Fault | None = None
        self._children_seconds = 0.0
        self._has_run_a_test = self._has_sanitizer_report = False

    @property
    def is_poisoned(self) -> bool:
        return self._fault is not None

    def register(self, manager: pytest.PytestPluginManager) -> None:
        """Register the hooks. Do it last, so that they see a failure after `[[xfail]]` rules."""
        manager.register(HooksOf(self._leaks))
        manager.register(HooksOf(self.out_of_memory))

    def before_tests(self) -> str | None:
        """Check the process after imports and shared teardowns. Returns why it must be replaced."""
        self._check_outside_tests()
        if self._fault and self._has_run_a_test:  # else a fresh worker would meet the same fault
            return self._fault.why_unfit
        self._has_waited_for_a_child()
        self._leaks.reset()
        self.out_of_memory.start_from(self._leaks.device_memory)
        return None

    def finish(self) -> None:
        """Check the process after the last teardown. The supervisor reads any later report."""
        if not self._fault:
            self._check_outside_tests()

    def _has_waited_for_a_child(self) -> bool:
        """Whether a child process has ended since the last call."""
        before, self._children_seconds = self._children_seconds, this_process.children_seconds()
        return self._children_seconds > before

    def _check_outside_tests(self) -> None:
        self._fault = driver.synchronize()
        if self._fault:
            culprit = "an import or the teardown of a shared fixture"
            self._link.problem(f"{culprit} {self._fault.deed}")
        if self._sanitizer and (report := self._sanitizer.new_report()):
            self._link.problem(report.outside_any_test, report.text)

    def after_test(self, test_id: str, item: pytest.Item, result: Result) -> None:
        """Add faults and leaks to a result.

        Call it after teardown, since a fixture may have a capture open or a kernel waiting.
        """

        def collect() -> None:
            if error := collect_garbage(item):
                make_failure(result, "a finaliser failed when its garbage was collected", error)

        self._has_run_a_test = True
        if self._worker["gpus"] and self._has_waited_for_a_child():
            result["ran_child"] = True
        inherited, self._fault = self._fault, driver.synchronize()
        if self._fault and self._fault.is_open_capture:
            collect()  # the object that captures may end it as it goes
            self._fault = driver.synchronize()
        leaks = [] if self._fault else self._leaks.after_test(collect)
        if self._sanitizer and (report := self._sanitizer.new_report()):
            self._has_sanitizer_report = True
            make_failure(result, report.headline, report.text)
        if self._fault:
            culprit = "something before this test" if inherited else "this test"
            make_failure(result, f"{culprit} {self._fault.deed}", _ADVICE)
            return
        if leaks:
            result["leaks"] = leaks
            if self._worker["leaks"] == "fail" and "diagnosis" not in result:
                make_failure(result, "leaked " + " and ".join(leak["text"] for leak in leaks))
        kept = self._leaks.kept_address_space
        self.out_of_memory.note_usage(test_id, kept, self._leaks.device_memory)

    def why_unfit(self, result: Result) -> str | None:
        """Why the next test needs a fresh process."""
        max_memory = self._worker["max_memory"]
        if self._fault:
            return self._fault.why_unfit
        if self._has_sanitizer_report:  # a process reports each fault only once
            return "its sanitizer reported an error"
        if "diagnosis" in result:
            return "ran out of memory"
        if self._leaks.is_short_of_address_space():
            return "tests leaked half of its address space"
        if max_memory and this_process.resident() > max_memory:
            return f"passed max-memory ({size_text(max_memory)})"
        return None
