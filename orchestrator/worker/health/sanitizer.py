"""Check a worker's sanitizer for new reports between tests. `machine/sanitizers.py` turns it on."""

from __future__ import annotations

import contextlib
import os
import re
import sys

from ...protocol.choices import Sanitizer
from ...protocol.sanitizer_logs import DEVICE_TOOLS, LOG_NAME, Logs, Report, is_instrumented, parse
from ...protocol.unpatched import Real
from ..cuda import driver
from ..gauges import mapped_files

_PAUSE = 0.05
_MOST_PAUSES = 100


def _has_compute_sanitizer() -> bool:
    """Tell whether compute-sanitizer is in this process. It comes when CUDA is initialised."""
    if sys.platform == "win32":
        import ctypes

        return bool(ctypes.windll.kernel32.GetModuleHandleW("sanitizer-collection.dll"))
    else:
        return any(path.endswith("/libsanitizer-collection.so") for path in mapped_files())


def _redirect_second_runtime(log: str) -> None:
    """Point UBSan at our log. Beside another of GCC's sanitizers, it ignores `log_path`."""
    if any(re.search(r"/lib[at]san\.so", path) for path in mapped_files()):
        import ctypes

        with contextlib.suppress(OSError, AttributeError):
            ctypes.CDLL("libubsan.so.1")["__sanitizer_set_report_path"](os.fsencode(log))


class SanitizerWatch:
    """Reads new reports from the logs, and records that the sanitizer had code to check."""

    def __init__(self, sanitizer: Sanitizer, files: str) -> None:
        self._sanitizer = sanitizer
        self._logs = Logs(files)
        self._examined: set[str] = set()
        _redirect_second_runtime(os.path.join(self._logs.folder, f"{LOG_NAME}-undefined"))

    def new_report(self) -> Report | None:
        """Return what has been reported since the last call. Synchronize the GPU first."""
        if not self._logs.was_loaded and self._is_loaded():
            self._logs.was_loaded = True
            self._logs.save()
        self._wait_for_whole_reports()
        return parse(self._sanitizer, self._logs.take_text())

    def _is_loaded(self) -> bool:
        if self._sanitizer in DEVICE_TOOLS:
            return driver.initialised() is not None and _has_compute_sanitizer()
        new = mapped_files() - self._examined
        self._examined |= new
        return any(is_instrumented(path, self._sanitizer) for path in new)

    def _wait_for_whole_reports(self) -> None:
        """Wait until the logs stop growing: a thread or a child may be halfway through a report."""
        before: dict[str, int] = {}
        for _ in range(_MOST_PAUSES):
            if (sizes := self._logs.unread_sizes()) == before:
                return
            before = sizes
            Real.sleep(_PAUSE)
