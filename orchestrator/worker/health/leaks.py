"""Find what a test left behind, and collect garbage only when a gauge says there is some."""

from __future__ import annotations

import gc
import sys
import traceback
import warnings
from collections.abc import Callable, Generator
from typing import Any

import pytest

from ...protocol.outcomes import Leak, size_text
from ..compat.pytest_internals import recording_warnings
from ..cuda import driver
from ..cuda.memory import DeviceMemory, Gauge, OneTimeReservations
from ..gauges import GIB, address_limit, this_process
from ..link import Link

ADDRESS_SPACE = "address space"
DEVICE_MEMORY = "device memory"
DESCRIPTORS = "open descriptors"
# Less than this is a library's one-time set-up, such as an event loop or a resource tracker.
_STEPS = {ADDRESS_SPACE: 4 * GIB, DEVICE_MEMORY: 4 * GIB, DESCRIPTORS: 8}

Readings = dict[str, float]


class Leaks:
    """Reads the gauges after each test, and says which of them the test has raised for good."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._is_judging = link.config["leaks"] != "ignore"
        # A sanitizer reserves address space for itself, hundreds of GiB at a time.
        self._reads_address_space = link.config["sanitizer"] == "none"
        self._reservations = OneTimeReservations()
        self.device_gauge = Gauge(self._reservations)
        self._config: pytest.Config | None = None
        self._baseline: Readings = {}
        self._is_in_wide_fixture = False
        self._mapped_at_start = this_process.address_space()
        self._address_limit = address_limit()
        self._reserved_at_baseline = 0
        self.device_memory = DeviceMemory()  # at the last reading
        self.kept_address_space = 0.0  # by the last test

    def pytest_configure(self, config: pytest.Config) -> None:
        self._config = config

    def _address_space(self) -> int:
        return this_process.large_mappings() if self._reads_address_space else 0

    def _read(self) -> Readings:
        self.device_memory = self.device_gauge.read(may_be_old=True)
        readings: Readings = {
            ADDRESS_SPACE: self._address_space(),
            DEVICE_MEMORY: self.device_memory.used,
            DESCRIPTORS: this_process.descriptors(),
        }
        assert self._config
        hook = self._config.hook.pytest_orchestrator_gauges
        if self._is_judging and hook.get_hookimpls():
            try:
                for gauges in hook(config=self._config):
                    readings.update((str(name), float(value)) for name, value in gauges.items())
            except Exception as error:
                self._link.notice(f"pytest_orchestrator_gauges failed: {error!r}")
        return readings

    def _start_from(self, readings: Readings) -> None:
        self._baseline, self._reserved_at_baseline = readings, self.device_memory.reserved

    def reset(self) -> None:
        """Take the present readings as the baseline, so that no test is blamed for them."""
        self._reservations.claim(self._address_space() - self._reservations.claimed)
        self._start_from(self._read())

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, object, object]:
        """Keep what a fixture of a wider scope takes from counting against its first test."""
        if fixturedef.scope == "function" or self._is_in_wide_fixture:
            return (yield)
        before = self._read()
        self._is_in_wide_fixture = True
        try:
            return (yield)
        finally:
            self._is_in_wide_fixture = False
            for_good = self._reservations.claim(self._address_space() - before[ADDRESS_SPACE])
            after = self._read()
            taken = {name: after[name] - before[name] for name in after.keys() & before.keys()}
            for name in taken.keys() & self._baseline.keys():
                self._baseline[name] += taken[name]
            self._reserved_at_baseline = self.device_memory.reserved
            taken[ADDRESS_SPACE] -= for_good[0]
            taken[DESCRIPTORS] -= for_good[1]
            fixturedef.addfinalizer(lambda: self._expect_back(taken))

    def _expect_back(self, taken: Readings) -> None:
        """Allow for what a wider fixture's teardown frees, which would hide a test's leak."""
        for name in self._rises(self._read()):
            self._baseline[name] -= max(0, taken.get(name, 0))

    def _rises(self, readings: Readings) -> Readings:
        rises = {name: value - self._baseline.get(name, value) for name, value in readings.items()}
        return {name: rise for name, rise in rises.items() if rise >= _STEPS.get(name, 1e-9)}

    def after_test(self, collect: Callable[[], None]) -> list[Leak]:
        """Return the test's leaks. `collect` collects garbage, and is called only after a rise."""
        readings = self._read()
        rises = self._rises(readings)
        if rises and self._is_judging:
            collect()
            driver.synchronize()  # frees are ordered on streams
            readings = self._read()
            rises = self._rises(readings)
        if rises:
            address_space, descriptors = self._reservations.claim(rises.get(ADDRESS_SPACE, 0))
            self._baseline[ADDRESS_SPACE] += address_space
            self._baseline[DESCRIPTORS] += descriptors
            if self.device_memory.reserved > self._reserved_at_baseline:
                # Device memory takes address space too, also while it is only cached.
                self._baseline[ADDRESS_SPACE] = readings[ADDRESS_SPACE]
            self.device_memory = self.device_gauge.read()  # a default pool may be known by now
            readings[DEVICE_MEMORY] = self.device_memory.used
            rises = self._rises(readings)
        self._start_from(readings)
        self.kept_address_space = rises.get(ADDRESS_SPACE, 0)
        return [_leak(name, rise) for name, rise in rises.items()] if self._is_judging else []

    def is_short_of_address_space(self) -> bool:
        """Whether tests have used half of the room that the worker started with."""
        if not self.kept_address_space:
            return False
        used = this_process.address_space() - self._mapped_at_start
        return used > (self._address_limit - self._mapped_at_start) / 2


def collect_garbage(item: pytest.Item) -> str | None:
    """Collect garbage, and return what finalisers raised if warning filters make that an error.

    Left to pytest, that would be an error in the set-up of the next test.
    """
    # pytest keeps the instance of a test's class, and the last traceback for post-mortems.
    vars(item).update(_obj=None, _instance=None)
    for name in ("last_type", "last_value", "last_traceback", "last_exc"):
        vars(sys).pop(name, None)
    if not item.config.pluginmanager.has_plugin("unraisableexception"):
        gc.collect()
        return None
    # Not the test's own filters: plain pytest would come to this garbage after the test.
    with recording_warnings(item.config, "runtest", None):
        try:
            for text in _raised_by_a_collection():
                warnings.warn(pytest.PytestUnraisableExceptionWarning(text), stacklevel=1)
        except pytest.PytestUnraisableExceptionWarning as error:
            return str(error)
    return None


def _raised_by_a_collection() -> list[str]:
    texts: list[str] = []

    def describe(raised: sys.UnraisableHookArgs) -> None:
        lines = traceback.format_exception(raised.exc_type, raised.exc_value, raised.exc_traceback)
        headline = f"{raised.err_msg or 'Exception ignored in'}: {raised.object!r}"
        texts.append(f"{headline}\n\n{''.join(lines)}")

    hook, sys.unraisablehook = sys.unraisablehook, describe
    try:
        gc.collect()
    finally:
        sys.unraisablehook = hook
    return texts


def _leak(gauge: str, amount: float) -> Leak:
    is_size = gauge in (ADDRESS_SPACE, DEVICE_MEMORY)
    text = f"{size_text(amount)} of {gauge}" if is_size else f"{amount:g} {gauge}"
    return {"gauge": gauge, "amount": amount, "text": text}
