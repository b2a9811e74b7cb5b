"""The calls that a worker makes to the CUDA driver, as cuda.h declares them for 12 and 13."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Generator, Iterator
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

_NOT_FOUND = 500
_PINNED = 1
_POOL_RESERVED, _POOL_USED = 5, 7
ON_DEVICE, ON_HOST, ON_NUMA_NODE = 1, 2, 3


class _Location(ctypes.Structure):
    _fields_ = (("type", c_int), ("id", c_int))


class _PoolProperties(ctypes.Structure):
    _fields_ = (
        ("allocation_type", c_int),
        ("handle_types", c_int),
        ("location", _Location),
        ("security_attributes", c_void_p),
        ("max_size", c_size_t),
        ("reserved", ctypes.c_ubyte * 56),
    )


class _AllocationNode(ctypes.Structure):
    _fields_ = (
        ("pool", _PoolProperties),
        ("access", c_void_p),
        ("access_count", c_size_t),
        ("size", c_size_t),
        ("address", c_uint64),
    )


def _device_pool(device: int, max_size: int = 0) -> _PoolProperties:
    return _PoolProperties(_PINNED, 0, _Location(ON_DEVICE, device), None, max_size)


class DriverError(Exception):
    """A call failed. The text is the driver's name for the error."""

    def __init__(self, code: int, name: str) -> None:
        super().__init__(name)
        self.code = code


class Driver:
    """A loaded libcuda. Methods raise `DriverError`, and give back whatever they take."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        self._kept: set[int] = set()  # devices whose primary context we hold

    def _status(self, name: str, *arguments: object) -> int:
        function = getattr(self._library, name, None)  # an older driver may lack it
        return int(function(*arguments)) if function else _NOT_FOUND

    def call(self, name: str, *arguments: object) -> None:
        if code := self._status(name, *arguments):
            text = c_char_p()
            self._status("cuGetErrorName", code, byref(text))
            raise DriverError(code, text.value.decode() if text.value else f"CUDA error {code}")

    def _get(self, kind: Any, name: str, *arguments: object) -> int:
        """Make a call whose first parameter receives the result, and return that."""
        result = kind()
        self.call(name, byref(result), *arguments)
        return int(result.value or 0)

    def is_initialised(self) -> bool:
        return not self._status("cuDeviceGetCount", byref(c_int()))

    def version(self) -> str:
        number = self._get(c_int, "cuDriverGetVersion")
        return f"{number // 1000}.{number % 1000 // 10}"

    def device_name(self, device: int) -> str:
        name = ctypes.create_string_buffer(256)
        self.call("cuDeviceGetName", name, len(name), device)
        return name.value.decode(errors="replace")

    def device_uuid(self, device: int) -> bytes:
        uuid = ctypes.create_string_buffer(16)
        self.call("cuDeviceGetUuid_v2", uuid, device)
        return uuid.raw

    def total_memory(self, device: int) -> int:
        return self._get(c_size_t, "cuDeviceTotalMem_v2", device)

    def devices(self) -> list[int]:
        return list(range(self._get(c_int, "cuDeviceGetCount")))

    def active_devices(self) -> list[int]:
        """Devices whose primary context exists already."""
        active, flags, devices = c_int(), c_uint(), []
        for device in self.devices():
            self.call("cuDevicePrimaryCtxGetState", device, byref(flags), byref(active))
            if active.value:
                devices.append(device)
        return devices

    def current_context(self) -> int:
        context = c_void_p()
        self._status("cuCtxGetCurrent", byref(context))
        return context.value or 0

    def current_device(self) -> int:
        return self._get(c_int, "cuCtxGetDevice")

    def set_context(self, context: int) -> None:
        self.call("cuCtxSetCurrent", c_void_p(context))

    def keep_if_primary(self, context: int) -> None:
        """Hold the current context until the process ends, if it is its device's primary one."""
        device = self.current_device()
        if device in self.active_devices():
            primary = self._get(c_void_p, "cuDevicePrimaryCtxRetain", device)
            if primary != context or device in self._kept:
                self.call("cuDevicePrimaryCtxRelease_v2", device)
            else:
                self._kept.add(device)

    def each_context(self) -> Generator[int]:
        """Make each context of the tests current in turn: this thread's, then the primary ones."""
        current = self.current_context()
        if current:
            yield current
        for device in self.active_devices():
            primary = self._get(c_void_p, "cuDevicePrimaryCtxRetain", device)
            try:
                if primary != current:
                    self.call("cuCtxPushCurrent_v2", c_void_p(primary))
                    try:
                        yield primary
                    finally:
                        self._status("cuCtxPopCurrent_v2", byref(c_void_p()))
            finally:
                self._status("cuDevicePrimaryCtxRelease_v2", device)

    @contextlib.contextmanager
    def some_context(self) -> Iterator[int | None]:
        """Make one of the tests' contexts current, and give its device. None if they have none."""
        with contextlib.closing(self.each_context()) as each:
            yield self.current_device() if next(each, 0) else None

    def free_and_total_memory(self) -> tuple[int, int]:
        free, total = c_size_t(), c_size_t()
        self.call("cuMemGetInfo_v2", byref(free), byref(total))
        return free.value, total.value

    def try_allocation(self, size: int) -> None:
        address = self._get(c_uint64, "cuMemAlloc_v2", c_size_t(size))
        self.call("cuMemFree_v2", c_uint64(address))

    def try_reservation(self, size: int) -> None:
        anywhere = c_size_t(0), c_uint64(0), c_uint64(0)
        address = self._get(c_uint64, "cuMemAddressReserve", c_size_t(size), *anywhere)
        self.call("cuMemAddressFree", c_uint64(address), c_size_t(size))

    def try_pool(self, device: int, max_size: int) -> None:
        pool = self._get(c_void_p, "cuMemPoolCreate", byref(_device_pool(device, max_size)))
        self.call("cuMemPoolDestroy", c_void_p(pool))

    # The first call of each of the following reserves address space until the process ends.

    def default_pool(self, device: int) -> int:
        return self._get(c_void_p, "cuDeviceGetDefaultMemPool", device)

    def used_and_reserved_in_default_pool(self, device: int) -> tuple[int, int]:
        pool, used, reserved = c_void_p(self.default_pool(device)), c_uint64(), c_uint64()
        self.call("cuMemPoolGetAttribute", pool, _POOL_USED, byref(used))
        self.call("cuMemPoolGetAttribute", pool, _POOL_RESERVED, byref(reserved))
        return used.value, reserved.value

    def default_host_pool(self, where: int) -> int:
        return self._get(c_void_p, "cuMemGetDefaultMemPool", byref(_Location(where, 0)), _PINNED)

    def use_graph_pool(self, device: int) -> None:
        graph = c_void_p(self._get(c_void_p, "cuGraphCreate", 0))
        node = _AllocationNode(_device_pool(device), None, 0, 1)
        try:
            self._get(c_void_p, "cuGraphAddMemAllocNode", graph, None, c_size_t(0), byref(node))
        finally:
            self._status("cuGraphDestroy", graph)
