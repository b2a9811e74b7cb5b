"""The CUDA driver that the tests have loaded and initialised, through whatever library.

It is called through ctypes, so it needs no bindings and does not mind tests that patch them.
Nothing here loads the driver, initialises it, or makes a context.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from ...protocol.unpatched import read_file
from ..gauges import this_process

if TYPE_CHECKING:
    from .api import Driver

# After one of these, every later call in the process fails.
_STICKY = frozenset((214, 220, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911))
_CAPTURING = frozenset((900, 901))


class Fault(NamedTuple):
    """An error that later tests would meet too."""

    deed: str  # what caused it, such as "left a stream capture open"
    why_unfit: str  # why the worker is replaced
    is_open_capture: bool = False


class _Finder:
    """Looks for the driver among the loaded libraries."""

    def __init__(self) -> None:
        self._driver: Driver | None = None
        self._mapped_at_last_look = -1
        self._no_load = getattr(os, "RTLD_NOLOAD", 0) | getattr(os, "RTLD_LAZY", 0)

    def find(self) -> Driver | None:
        if self._driver is None and self._may_have_been_loaded():
            with contextlib.suppress(Exception):  # most often, it is not loaded
                self._driver = self._attach()
        return self._driver

    def _may_have_been_loaded(self) -> bool:
        """Whether the address space has changed since the last look, which searches the disk."""
        before, self._mapped_at_last_look = self._mapped_at_last_look, this_process.address_space()
        return self._mapped_at_last_look != before or sys.platform == "win32"

    def _attach(self) -> Driver | None:
        # Importing ctypes would cost each worker of a suite with no CUDA a few milliseconds.
        can_avoid_it = sys.platform == "linux" and "ctypes" not in sys.modules
        if can_avoid_it and (maps := read_file("/proc/self/maps")) and b"/libcuda.so" not in maps:
            return None
        import ctypes

        if sys.platform == "win32":
            if not ctypes.windll.kernel32.GetModuleHandleW("nvcuda.dll"):
                return None
            library = ctypes.CDLL("nvcuda.dll")
        else:
            library = ctypes.CDLL("libcuda.so.1", self._no_load)
        from .api import Driver

        return Driver(library)


loaded = _Finder().find


def initialised() -> Driver | None:
    """The driver, or None until the tests have called cuInit."""
    cuda = loaded()
    return cuda if cuda and cuda.is_initialised() else None


def synchronize() -> Fault | None:
    """Wait for all work on the tests' contexts."""
    cuda = initialised()
    if cuda is None:
        return None
    from .api import DriverError

    try:
        with contextlib.closing(cuda.each_context()) as each:
            for _ in each:
                cuda.call("cuCtxSynchronize")
    except DriverError as error:
        if error.code in _STICKY:
            return Fault(f"poisoned the CUDA context: {error}", "its CUDA context was poisoned")
        if error.code in _CAPTURING:
            deed = f"left a stream capture open: {error}"
            return Fault(deed, "a stream capture was left open", is_open_capture=True)
    return None


def keep_context() -> None:
    """Keep the calling thread's context alive past the thread's end, as a main thread's stays."""
    cuda = initialised()
    if cuda and (context := cuda.current_context()):
        cuda.keep_if_primary(context)


def context_for_threads() -> Callable[[], None] | None:
    """A function that gives another thread this one's context, if it has one.

    The CUDA runtime takes its current device from the context, so this also carries over the
    device that a fixture chose with PyTorch, CuPy or Numba.
    """
    cuda = initialised()
    if cuda is None or not (context := cuda.current_context()):
        return None
    core = sys.modules.get("cuda.core.experimental") or sys.modules.get("cuda.core")
    device_type = getattr(core, "Device", None)

    def make_current() -> None:
        cuda.set_context(context)
        if device_type:
            # cuda.core keeps a Device for each thread, which refuses work until it is set.
            with contextlib.suppress(Exception):
                device_type().set_current()
            cuda.set_context(context)

    return make_current
