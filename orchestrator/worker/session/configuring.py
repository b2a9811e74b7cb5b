"""Watch a `pytest_configure` as it runs. Most only declare markers, which any worker may do."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import FrameType

import pytest

_DECLARING = frozenset(
    method.__code__
    for method in (pytest.Config.addinivalue_line, pytest.Config.getini, pytest.Config.getoption)
)


def watched(hook: Callable[..., object], before_more: Callable[[], None]) -> Callable[..., object]:
    """The hook, made to call `before_more` just before it does more than declare markers."""

    @functools.wraps(hook)
    def call(*arguments: object) -> object:
        def see(frame: FrameType, event: str, builtin: object) -> None:
            if event == "call":
                source, is_harmless = frame.f_back, frame.f_code in _DECLARING
            elif event == "c_call":
                source, is_harmless = frame, type(getattr(builtin, "__self__", None)) in (str, dict)
            else:
                return
            is_from_the_hook = source and source.f_back and source.f_back.f_code is call_code
            if is_from_the_hook and not is_harmless:
                sys.setprofile(None)
                before_more()

        if sys.getprofile() is not None or not hasattr(hook, "__code__"):  # it cannot be watched
            before_more()
            return hook(*arguments)
        call_code = sys._getframe().f_code
        sys.setprofile(see)
        try:
            return hook(*arguments)
        finally:
            if sys.getprofile() is see:
                sys.setprofile(None)

    return call
