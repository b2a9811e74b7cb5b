"""Capture the state behind an out-of-memory error. Each probe gives back what it takes."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
import uuid
from collections.abc import Callable

from ..compat import allocators
from ..gauges import GIB, address_limit, this_process
from . import driver
from .api import Driver
from .classifier import State

_SMALL = 2 << 20
_MAX_PROCESSES = 512
_NOT_AVAILABLE = (1 << 64) - 1


class _Process(ctypes.Structure):
    _fields_ = (
        ("pid", ctypes.c_uint),
        ("used", ctypes.c_ulonglong),
        ("gpu_instance", ctypes.c_uint),
        ("compute_instance", ctypes.c_uint),
    )


def capture() -> State:
    state = State(
        pid=os.getpid(),
        address_space=this_process.address_space(),
        address_limit=address_limit(),
        has_context=False,
        probes={},
    )
    if cuda := driver.initialised():
        with contextlib.suppress(Exception), cuda.some_context() as device:
            with contextlib.suppress(Exception):
                name = uuid.UUID(bytes=cuda.device_uuid(device or 0))
                state.update(_ask_nvml(str(name)))
            if device is not None:
                state["has_context"] = True
                _probe(cuda, device, state)
    return state


def _probe(cuda: Driver, device: int, state: State) -> None:
    state["free"], state["total"] = cuda.free_and_total_memory()
    state["allocators"] = [list(holding) for holding in allocators.holdings(device)]
    pool_size = -(-2 * state["total"] // GIB) * GIB
    probes: dict[str, Callable[[], None]] = {
        "allocation": lambda: cuda.try_allocation(_SMALL),
        "small reservation": lambda: cuda.try_reservation(_SMALL),
        "pool-sized reservation": lambda: cuda.try_reservation(pool_size),
        # Never the default pool: looking it up reserves its window for good.
        "capped pool": lambda: cuda.try_pool(device, _SMALL),
    }
    for name, probe in probes.items():
        try:
            probe()
            state["probes"][name] = "ok"
        except Exception as error:
            state["probes"][name] = str(error)


def _ask_nvml(device_uuid: str) -> State:
    """Read who holds a device's memory. The cell may lack NVML's bindings, so this uses ctypes."""
    nvml = ctypes.CDLL("nvml.dll" if sys.platform == "win32" else "libnvidia-ml.so.1")
    found = State()
    if nvml.nvmlInit_v2():
        return found
    try:
        device = ctypes.c_void_p()
        names = (f"{prefix}-{device_uuid}".encode() for prefix in ("GPU", "MIG"))
        if all(nvml.nvmlDeviceGetHandleByUUID(name, ctypes.byref(device)) for name in names):
            return found
        memory = (ctypes.c_ulonglong * 3)()
        if not nvml.nvmlDeviceGetMemoryInfo(device, memory):
            found["total"], found["free"] = memory[0], memory[1]
        count, rows = ctypes.c_uint(_MAX_PROCESSES), (_Process * _MAX_PROCESSES)()
        if not nvml.nvmlDeviceGetComputeRunningProcesses_v3(device, ctypes.byref(count), rows):
            known = (row for row in rows[: count.value] if row.used != _NOT_AVAILABLE)
            found["processes"] = [[row.pid, row.used] for row in known]
        return found
    finally:
        nvml.nvmlShutdown()
