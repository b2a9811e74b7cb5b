"""Explain a worker's first out-of-memory failure, before teardown changes the state."""

from __future__ import annotations

import re
from collections.abc import Generator

import pytest

from ...protocol.outcomes import Diagnosis, Result
from ..results import error_text, errors_of
from . import driver
from .memory import WORTH_NAMING, DeviceMemory, Gauge

_MOST_TESTS_NAMED = 3
# The driver and Numba; the runtime, CuPy and RMM; cuda.core; PyTorch; cuBLAS and its kin.
_NAMES_CUDA = (
    r"CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation|CUDAOutOfMemory"
    r"|CUDA (error: )?out of memory|\bCU[A-Z]+(_STATUS)?_ALLOC_FAILED"
)
# CuPy's pool; PyTorch with cudaMallocAsync; JAX, which says the same of the host's memory.
_NAMES_NO_DEVICE = (
    r"OutOfMemoryError: (Out of memory allocating|Allocation on device)"
    r"|RESOURCE_EXHAUSTED\b.*([Oo]ut of memory|Failed to allocate)"
)
_REQUEST = r"allocat(?:e|ing|e request for) (\d[\d,]*(?:\.\d+)?) ?(bytes|[KMGT]iB|B)\b"
_UNITS = {"KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30, "TiB": 1 << 40}


def is_out_of_memory(error: str, *, uses_cuda: bool) -> bool:
    return bool(re.search(_NAMES_CUDA, error) or (uses_cuda and re.search(_NAMES_NO_DEVICE, error)))


def requested_bytes(error: str) -> int | None:
    found = re.search(_REQUEST, error)
    return int(float(found[1].replace(",", "")) * _UNITS.get(found[2], 1)) if found else None


class OutOfMemory:
    """Remembers what each test kept, and makes a diagnosis when one runs out."""

    def __init__(self, gauge: Gauge) -> None:
        self._gauge = gauge
        self._diagnosis: Diagnosis | None = None
        self._was_captured = False
        self._free_at_start: int | None = None
        self._memory = DeviceMemory()
        self._unmeasured: list[str] = []  # the tests since the free memory was last asked for
        self._kept_address_space: list[tuple[str, int]] = []
        self._kept_device_memory: list[tuple[str, int]] = []

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if report.failed:
            for error in errors_of(item, call):
                self.notice(error)
        elif call.when == "setup" and self._memory.free is None:
            self.start_from(self._gauge.read())  # a fixture may have made the first context
        return report

    def notice(self, error: BaseException) -> None:
        self._capture(error_text(error))

    def explain_import_error(self, error: Result) -> bool:
        self._capture(error.get("message", ""))
        self.explain(error)
        return "diagnosis" in error

    def _capture(self, error: str) -> None:
        uses_cuda = driver.initialised() is not None
        if self._was_captured or not is_out_of_memory(error, uses_cuda=uses_cuda):
            return
        self._was_captured = True
        try:
            from . import diagnosis

            now = self._gauge.read()
            self.start_from(now)
            state = diagnosis.capture()
            state["kept_address_space"] = _largest(self._kept_address_space)
            state["kept_device_memory"] = _largest(self._kept_device_memory)
            if requested := requested_bytes(error):
                state["requested"] = requested
            if now.free is not None and self._free_at_start is not None:
                state["taken_since_start"] = self._free_at_start - now.free
            verdict = diagnosis.classify(state)
            text = diagnosis.explain(state, verdict)
            self._diagnosis = {"verdict": verdict, "text": text, "state": dict(state)}
        except Exception as failure:  # the test's own failure must stand
            text = f"CUDA out of memory: inconclusive: the probes failed with {failure!r}"
            self._diagnosis = {"verdict": "inconclusive", "text": text, "state": {}}

    def explain(self, result: Result) -> None:
        if self._diagnosis:
            result["diagnosis"], self._diagnosis = self._diagnosis, None

    def start_from(self, memory: DeviceMemory) -> None:
        """Take a reading as the baseline for the next test."""
        if self._unmeasured and not memory.is_free_old:
            self._blame(self._unmeasured, memory)
            self._unmeasured = []
        if memory.devices != self._memory.devices:
            self._free_at_start = memory.free
        self._memory = memory

    def note_usage(self, test_id: str, address_space: float, memory: DeviceMemory) -> None:
        """Note what a test kept. What only `free` shows may be that of unmeasured tests too."""
        if address_space:
            self._kept_address_space.append((test_id, int(address_space)))
        grown = max(memory.used - self._memory.used, memory.mapped - self._memory.mapped)
        is_this_test = memory.is_free_old or 2 * grown >= memory.taken_since(self._memory)
        self._blame([test_id] if is_this_test else [*self._unmeasured, test_id], memory)
        if memory.is_free_old:
            self._unmeasured.append(test_id)
        else:
            self._unmeasured = []
        self.start_from(memory)

    def _blame(self, tests: list[str], memory: DeviceMemory) -> None:
        if (taken := memory.taken_since(self._memory)) >= WORTH_NAMING:
            who = f"one of the {len(tests)} tests from {tests[0]} to {tests[-1]}"
            self._kept_device_memory.append((who if tests[1:] else tests[0], taken))


def _largest(kept: list[tuple[str, int]]) -> list[tuple[str, int]]:
    return sorted(kept, key=lambda pair: -pair[1])[:_MOST_TESTS_NAMED]
