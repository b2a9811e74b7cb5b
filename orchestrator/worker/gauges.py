"""Cheap readings of what the process holds."""

from __future__ import annotations

import mmap
import os
import sys

from ..protocol.unpatched import Real, read_file

GIB = 1 << 30
_USER_ADDRESS_SPACE = 1 << 47


def _memory_map() -> list[str]:
    return read_file("/proc/self/maps").decode(errors="replace").split("\n")[:-1]


def mapped_files() -> set[str]:
    """The program and its libraries. Linux only."""
    rows = (line.split(maxsplit=5) for line in _memory_map() if " r-x" in line)
    return {row[5] for row in rows if len(row) == 6 and row[5].startswith("/")}


def _size_if_large(mapping: str) -> int:
    span, permissions, _, _, inode = mapping.split()[:5]
    start, end = (int(address, 16) for address in span.split("-"))
    # A free-threaded build's heap grows by arenas of 1 GiB, which merge into one mapping.
    may_be_heap = (permissions, inode) == ("rw-p", "0")
    return end - start if end - start >= (32 if may_be_heap else 2) * GIB else 0


def address_limit() -> int:
    if sys.platform != "linux":
        return _USER_ADDRESS_SPACE
    import resource

    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    return limit if 0 < limit < _USER_ADDRESS_SPACE else _USER_ADDRESS_SPACE


class Process:
    """Readings of this process. Address space is read on Linux only; elsewhere it is 0."""

    def __init__(self) -> None:
        self._statm = None
        if sys.platform == "linux" and os.path.exists("/proc/self/statm"):
            self._statm = os.open("/proc/self/statm", os.O_RDONLY)
        self._descriptor_folder = next(filter(os.path.isdir, ("/proc/self/fd", "/dev/fd")), None)
        # Linux 6.2 and newer give the count as the folder's size.
        self._size_is_count = False
        if self._descriptor_folder:
            listed = len(Real.listdir(self._descriptor_folder)) - 1
            self._size_is_count = Real.stat(self._descriptor_folder).st_size == listed
        self._mapped_at_last_scan = self._in_large_mappings = 0

    def _statm_bytes(self, field: int) -> int:
        if self._statm is None or Real.pread is None:
            return 0
        try:
            return int(Real.pread(self._statm, 128, 0).split()[field]) * mmap.PAGESIZE
        except (OSError, ValueError, IndexError):  # a test has closed the descriptor
            self._statm = None
            return 0

    def address_space(self) -> int:
        return self._statm_bytes(0)

    def large_mappings(self) -> int:
        """Address space less thread stacks and allocator arenas, which come in small pieces."""
        mapped = self.address_space()
        if abs(mapped - self._mapped_at_last_scan) >= GIB:
            self._mapped_at_last_scan = mapped
            self._in_large_mappings = sum(map(_size_if_large, _memory_map()))
        return self._in_large_mappings

    def descriptors(self) -> int:
        if sys.platform == "win32" or self._descriptor_folder is None:
            return 0
        if self._size_is_count:
            return Real.stat(self._descriptor_folder).st_size
        try:
            return len(Real.listdir(self._descriptor_folder))
        except OSError:  # none is left to list them with
            return os.sysconf("SC_OPEN_MAX")

    def children_seconds(self) -> float:
        """The CPU time of the child processes that have ended. Always 0 on Windows."""
        times = Real.times()
        return times.children_user + times.children_system

    def resident(self) -> int:
        if sys.platform == "win32":
            import ctypes

            counters = (ctypes.c_size_t * 9)()  # PROCESS_MEMORY_COUNTERS
            this_process = ctypes.c_void_p(-1)
            ctypes.windll.psapi.GetProcessMemoryInfo(this_process, counters, 72)
            return int(counters[2])
        elif sys.platform == "darwin":
            import ctypes

            # getrusage gives only the peak. This is proc_taskinfo, whose second field is the size.
            task_info, flavor = (ctypes.c_uint64 * 12)(), 4  # PROC_PIDTASKINFO
            system = ctypes.CDLL("/usr/lib/libSystem.B.dylib")
            system.proc_pidinfo(os.getpid(), flavor, ctypes.c_uint64(0), task_info, 96)
            return int(task_info[1])
        else:
            return self._statm_bytes(1)


this_process = Process()
