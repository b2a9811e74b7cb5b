"""What an exit code means on Windows. This is pure, so every system can test it."""

from __future__ import annotations

import re

from orchestrator.runner.core.events import ExitStatus

KILLED = 0x40010004  # DBG_TERMINATE_PROCESS: what Windows ends processes with at log-off, as we do
_CTRL_C = 0xC000013A
_RAISED_SIGNAL = 3  # the C runtime's exit code after `abort()` or `raise()`
_EXCEPTIONS = {
    0x40000015: "abort",
    0x80000002: "misaligned data",
    0x80000003: "breakpoint",
    0xC0000005: "access violation",
    0xC0000006: "page error",
    0xC0000008: "invalid handle",
    0xC0000017: "out of memory",
    0xC000001D: "illegal instruction",
    0xC000007B: "invalid DLL or program",
    0xC000008E: "floating-point division by zero",
    0xC0000090: "invalid floating-point operation",
    0xC0000094: "integer division by zero",
    0xC0000095: "integer overflow",
    0xC0000096: "privileged instruction",
    0xC00000FD: "stack overflow",
    0xC000012D: "out of memory",
    0xC0000135: "DLL not found",
    0xC0000139: "function not found in a DLL",
    0xC0000142: "DLL failed to initialise",
    0xC0000374: "heap corruption",
    0xC0000409: "abort or failed security check",
    0xC0000417: "invalid argument to the C runtime",
    0xC0000602: "fail-fast exception",
    0xE06D7363: "uncaught C++ exception",
}
_SIGNALS = {
    "Segmentation fault": "SIGSEGV",
    "Illegal instruction": "SIGILL",
    "Floating point exception": "SIGFPE",
    "Floating-point exception": "SIGFPE",
}
_FATAL_ERROR = re.compile(r"Fatal Python error: ([^\r\n]*)")


def status(code: int, log: str) -> ExitStatus:
    """Explain an exit code. Only `log` tells an abort from `exit(3)`."""
    if code == _RAISED_SIGNAL and (errors := _FATAL_ERROR.findall(log)):
        return ExitStatus("crash", _SIGNALS.get(errors[-1], "SIGABRT"))
    if code in (KILLED, _CTRL_C):
        return ExitStatus("killed", "killed" if code == KILLED else "Ctrl-C")
    if code in _EXCEPTIONS or code >> 28 == 0xC:  # the system's own errors
        return ExitStatus("crash", f"{_EXCEPTIONS.get(code, 'exception')} (0x{code:08X})")
    signed = code - (1 << 32) if code >> 31 else code
    return ExitStatus("error" if code else "success", f"exit code {signed}")
