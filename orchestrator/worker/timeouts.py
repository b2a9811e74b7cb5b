"""Stand in for pytest-timeout's thread method, whose `os._exit(1)` would look like a crash."""

from __future__ import annotations

import sys
import threading
from typing import Any

import pytest

from .link import Link


class Timeouts:
    """Has the supervisor end a test that is past the plugin's limit, as it does for its own."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._timer: threading.Timer | None = None

    @pytest.hookimpl(optionalhook=True)
    def pytest_timeout_set_timer(self, settings: Any) -> bool | None:
        if settings.method != "thread" and threading.current_thread() is threading.main_thread():
            return None
        self._timer = threading.Timer(settings.timeout, self._expire, [settings])
        self._timer.start()
        return True

    @pytest.hookimpl(optionalhook=True)
    def pytest_timeout_cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer.join()

    def _expire(self, settings: Any) -> None:
        detects = not getattr(settings, "disable_debugger_detection", False)
        if not (detects and sys.modules["pytest_timeout"].is_debugging()):
            self._link.emit({"e": "expired", "seconds": settings.timeout})
            self._link.ring()
            threading.Event().wait()  # so that a test that ends just now cannot pass
