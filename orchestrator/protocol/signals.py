"""How a worker is asked for its stacks, or interrupted.

POSIX has signals for both. On Windows the supervisor sets named events, and the system's own thread
pool waits for them: so tests see no extra Python thread, and a thread that holds the GIL for ever
is no obstacle.
"""

from __future__ import annotations

import faulthandler
import os
import signal
import sys
from typing import Literal, get_args

from .messages import STACKS_SIGNAL

EVENTS_VARIABLE = "ORCHESTRATOR_EVENTS"  # what the names of a worker's events begin with
# "stacks" needs the GIL. "abort" does not, but ends the process and shows none if the GIL is off.
Request = Literal["interrupt", "stacks", "abort"]
REQUESTS: tuple[Request, ...] = get_args(Request)

if sys.platform != "win32":

    def listen(log: int) -> None:
        """From now on, write the stacks to the descriptor `log` when the supervisor asks."""
        faulthandler.register(getattr(signal, STACKS_SIGNAL), log)

else:
    _EVENT_ALL_ACCESS = 0x1F0003
    _INFINITE = 0xFFFFFFFF
    _WT_EXECUTEONLYONCE = 8
    _callbacks: list[object] = []  # the system holds only their addresses

    def listen(log: int) -> None:
        """From now on, answer the supervisor's events. Stacks go to the descriptor `log`."""
        import ctypes
        from ctypes.wintypes import BOOL, BOOLEAN, DWORD, HANDLE, LPCWSTR, LPVOID

        prefix = os.environ.pop(EVENTS_VARIABLE, None)
        if prefix is None:  # a wrapper has cleared the environment
            return
        kernel = ctypes.WinDLL("kernel32")
        kernel.OpenEventW.argtypes, kernel.OpenEventW.restype = [DWORD, BOOL, LPCWSTR], HANDLE
        kernel.ResetEvent.argtypes = [HANDLE]
        kernel.RegisterWaitForSingleObject.argtypes = [LPVOID, HANDLE, LPVOID, LPVOID, DWORD, DWORD]

        def call_once_set(request: Request, function: object, argument: int | None = None) -> None:
            if event := kernel.OpenEventW(_EVENT_ALL_ACCESS, False, prefix + request):
                _callbacks.append(function)
                wait, argument = ctypes.byref(HANDLE()), argument or event
                kernel.RegisterWaitForSingleObject(
                    wait, event, function, argument, _INFINITE, _WT_EXECUTEONLYONCE
                )

        def write_stacks(event: int, _: bool) -> None:
            # Unlike `dump_traceback`, this does not wait for all threads to pause.
            faulthandler.dump_traceback_later(0.02, file=log)
            kernel.ResetEvent(event)  # so the supervisor does not go on to "abort"

        is_debug_build = hasattr(sys, "gettotalrefcount")
        raise_signal = ctypes.CDLL("ucrtbased" if is_debug_build else "ucrtbase")["raise"]
        call_once_set("interrupt", raise_signal, int(signal.SIGINT))
        call_once_set("stacks", ctypes.WINFUNCTYPE(None, HANDLE, BOOLEAN)(write_stacks))
        call_once_set("abort", raise_signal, int(signal.SIGABRT))
