"""The Windows calls that the standard library does not offer: Job Objects and named events."""

from __future__ import annotations

import ctypes
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes.wintypes import BOOL, DWORD, HANDLE, INT, LPCWSTR, LPVOID, UINT
from typing import Any

assert sys.platform == "win32"

CREATE_SUSPENDED = 4
# SEM_FAILCRITICALERRORS, SEM_NOGPFAULTERRORBOX and SEM_NOOPENFILEERRORBOX
NO_ERROR_DIALOGS = 0x1 | 0x2 | 0x8000

_CTRL_BREAK_EVENT = 1
_WAIT_TIMEOUT = 0x102
_SYNCHRONIZE = 0x100000
_TO_ASSIGN_AND_RESUME = 0x1 | 0x100 | 0x800  # PROCESS_TERMINATE, _SET_QUOTA and _SUSPEND_RESUME
_PROCESS_ID_LIST, _EXTENDED_LIMITS = 3, 9  # of JOBOBJECTINFOCLASS
_DIE_ON_UNHANDLED_EXCEPTION, _KILL_ON_JOB_CLOSE = 0x400, 0x2000
_MOST_LISTED = 4096

_kernel = ctypes.WinDLL("kernel32", use_last_error=True)


def _function(name: str, returns: Any, *takes: Any) -> Any:
    function = _kernel[name]
    function.restype, function.argtypes = returns, takes
    return function


_assign_to_job = _function("AssignProcessToJobObject", BOOL, HANDLE, HANDLE)
_close = _function("CloseHandle", BOOL, HANDLE)
_console_event = _function("GenerateConsoleCtrlEvent", BOOL, DWORD, DWORD)
_create_event = _function("CreateEventW", HANDLE, LPVOID, BOOL, BOOL, LPCWSTR)
_create_job = _function("CreateJobObjectW", HANDLE, LPVOID, LPCWSTR)
_open_process = _function("OpenProcess", HANDLE, DWORD, BOOL, DWORD)
_query_job = _function("QueryInformationJobObject", BOOL, HANDLE, INT, LPVOID, DWORD, LPVOID)
_set_event = _function("SetEvent", BOOL, HANDLE)
_set_job = _function("SetInformationJobObject", BOOL, HANDLE, INT, LPVOID, DWORD)
_terminate_job = _function("TerminateJobObject", BOOL, HANDLE, UINT)
_wait = _function("WaitForSingleObject", DWORD, HANDLE, DWORD)
get_error_mode = _function("GetErrorMode", UINT)
set_error_mode = _function("SetErrorMode", UINT, UINT)
# `subprocess` closes the first thread's handle, so `ResumeThread` is out of reach.
_resume = ctypes.WinDLL("ntdll").NtResumeProcess
_resume.argtypes = [HANDLE]


class _BasicLimits(ctypes.Structure):
    _fields_ = (
        ("time_limits", ctypes.c_int64 * 2),
        ("flags", DWORD),
        ("working_set_sizes", ctypes.c_size_t * 2),
        ("active_process_limit", DWORD),
        ("affinity", ctypes.c_size_t),
        ("classes", DWORD * 2),
    )


class _ExtendedLimits(ctypes.Structure):
    _fields_ = (
        ("basic", _BasicLimits),
        ("io_counters", ctypes.c_uint64 * 6),
        ("memory_sizes", ctypes.c_size_t * 4),
    )


class _ProcessIds(ctypes.Structure):
    _fields_ = (("assigned", DWORD), ("listed", DWORD), ("ids", ctypes.c_size_t * _MOST_LISTED))


def _checked(result: int | None) -> int:
    if not result:
        raise ctypes.WinError(ctypes.get_last_error())
    return result


@contextmanager
def _opened(pid: int, access: int) -> Iterator[int | None]:
    handle = _open_process(access, False, pid)
    try:
        yield handle
    finally:
        if handle:
            _close(handle)


def _has_exited(pid: int, wait_seconds: float = 0) -> bool:
    with _opened(pid, _SYNCHRONIZE) as process:
        return not process or _wait(process, int(wait_seconds * 1000)) != _WAIT_TIMEOUT


def send_ctrl_break(group: int) -> None:
    """Send Ctrl-Break to a process group. Without a console this does nothing."""
    _console_event(_CTRL_BREAK_EVENT, group)


class Job:
    """Holds a process and all that it starts. The system ends them if this process dies."""

    def __init__(self) -> None:
        self._handle = _checked(_create_job(None, None))
        limits = _ExtendedLimits()
        limits.basic.flags = _KILL_ON_JOB_CLOSE | _DIE_ON_UNHANDLED_EXCEPTION
        size = ctypes.sizeof(limits)
        _checked(_set_job(self._handle, _EXTENDED_LIMITS, ctypes.byref(limits), size))

    def adopt(self, pid: int) -> None:
        """Take in a process that was created suspended, and so has no children yet, and run it."""
        with _opened(pid, _TO_ASSIGN_AND_RESUME) as process:
            _checked(_assign_to_job(self._handle, _checked(process)))
            if status := _resume(process):
                raise OSError(f"the process could not be resumed: status {status & 0xFFFFFFFF:#x}")

    def living(self) -> list[int]:
        found = _ProcessIds()
        _query_job(self._handle, _PROCESS_ID_LIST, ctypes.byref(found), ctypes.sizeof(found), None)
        return [pid for pid in found.ids[: found.listed] if not _has_exited(pid)]

    def kill(self, exit_code: int, wait_seconds: float = 0) -> None:
        """End all the processes, and wait: each keeps its files open until it has exited."""
        pids, deadline = self.living(), time.monotonic() + wait_seconds
        _terminate_job(self._handle, exit_code)
        for pid in pids:
            _has_exited(pid, max(0, deadline - time.monotonic()))

    def close(self) -> None:
        _close(self._handle)


class Event:
    """A flag that another process finds by its name. It stays set until that process resets it."""

    def __init__(self, name: str) -> None:
        self._handle = _checked(_create_event(None, True, False, name))

    def set(self) -> None:
        _set_event(self._handle)

    def is_set(self) -> bool:
        return not _wait(self._handle, 0)

    def close(self) -> None:
        _close(self._handle)
