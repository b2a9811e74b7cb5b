"""Read the state behind an out-of-memory error, and turn it into a verdict with advice.

Each probe gives back what it takes. This module needs ctypes, so import it only after an error.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
import uuid
from collections.abc import Callable
from typing import Literal, TypedDict

from ...protocol.outcomes import size_text
from ..compat import allocators
from ..gauges import GIB, address_limit, this_process
from . import driver
from .api import Driver

_SMALL = 2 << 20
_MAX_PROCESSES = 512
_NOT_AVAILABLE = (1 << 64) - 1
_OUT_OF_MEMORY = "CUDA_ERROR_OUT_OF_MEMORY"
_FULL_BELOW = 0.25  # of the device's memory free, where the size of the request is not known

Verdict = Literal[
    "address-space",
    "device-full-self",
    "device-full-others",
    "too-large",
    "allocator-limit",
    "pools-unsupported",
    "no-context",
    "inconclusive",
]


class State(TypedDict, total=False):
    """What was read when the error was raised. Sizes are in bytes."""

    pid: int
    has_context: bool
    free: int
    total: int
    requested: int  # where the error says so
    allocators: list[list[int]]  # [used, reserved, limit or 0] for each library
    processes: list[list[int]]  # [pid, bytes] on the device
    address_space: int
    address_limit: int
    probes: dict[str, str]  # "ok" or the driver's error
    kept_address_space: list[tuple[str, int]]  # earlier tests, most first
    kept_device_memory: list[tuple[str, int]]
    taken_since_start: int  # the drop in free device memory over this worker's life


_VERDICTS: dict[Verdict, tuple[str, str]] = {
    "address-space": (
        "host address space is exhausted; the device is not full",
        "An uncapped memory pool reserves twice the device's memory in host address space. "
        "Close pools when a test ends, or give them a max_size.",
    ),
    "device-full-self": (
        "device memory is full, mostly with this worker's allocations",
        "Free what tests allocate, trim pools, or bound the worker with `max-tests`.",
    ),
    "device-full-others": (
        "device memory is full, mostly with other processes' allocations",
        "Stop them, or give this group `exclusive = true` or a larger `gpu-memory`.",
    ),
    "too-large": (
        "the request is larger than the whole device",
        "Ask for less, or skip this test on devices of this size.",
    ),
    "allocator-limit": (
        "the library's allocator has reached its own limit",
        "Free what tests allocate, or raise the limit: XLA_PYTHON_CLIENT_MEM_FRACTION for JAX, "
        "CUPY_GPU_MEMORY_LIMIT for CuPy.",
    ),
    "pools-unsupported": (
        "memory pools do not work on this device and driver",
        "Use plain allocations here, or add an [[xfail]] rule for this machine.",
    ),
    "no-context": (
        "this worker has no CUDA context",
        "Creating one may be what failed: check the device with nvidia-smi, and `ulimit -v`.",
    ),
    "inconclusive": (
        "inconclusive: memory and address space are available now",
        "The request may have been larger than the device or than its pool's max_size, "
        "or the memory was freed before this reading.",
    ),
}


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


def classify(state: State) -> Verdict:
    probes = state.get("probes", {})
    requested = state.get("requested", 0)
    if probes.get("small reservation") == _OUT_OF_MEMORY:
        return "address-space"
    if requested > state.get("total", requested):
        return "too-large"
    if any(0 < limit < used + requested for used, _, limit in state.get("allocators", [])):
        return "allocator-limit"
    if _is_full(state):
        used = state["total"] - state["free"]
        return "device-full-self" if 2 * _own_memory(state) >= used else "device-full-others"
    if not state.get("has_context"):
        return "no-context"
    if probes.get("pool-sized reservation") == _OUT_OF_MEMORY:
        return "address-space"
    if probes.get("allocation") == "ok" and probes.get("capped pool", "ok") != "ok":
        return "pools-unsupported"
    return "inconclusive"


def _is_full(state: State) -> bool:
    if "free" not in state:
        return False
    if "requested" in state:  # an allocator asks the driver for somewhat more than it was asked
        return state["free"] < max(state["requested"], state["total"] * 0.1)
    return state["free"] < state["total"] * _FULL_BELOW


def _own_memory(state: State) -> int:
    # In a container NVML gives the host's pids, so the worker may not find itself.
    used_here = [used for pid, used in state.get("processes", []) if pid == state.get("pid")]
    reserved = sum(reserved for _, reserved, _ in state.get("allocators", []))
    return sum(used_here) if used_here else max(reserved, state.get("taken_since_start", 0))


def explain(state: State, verdict: Verdict) -> str:
    headline, advice = _VERDICTS[verdict]
    rows = []
    if "requested" in state:
        rows.append(("requested", size_text(state["requested"])))
    if "free" in state:
        rows.append(("device", f"{size_text(state['free'])} free of {size_text(state['total'])}"))
    for pid, used in sorted(state.get("processes", []), key=lambda row: -row[1])[:5]:
        who = "this worker" if pid == state.get("pid") else f"process {pid}"
        rows.append((who, f"{size_text(used)} on the device"))
    for used, reserved, most in state.get("allocators", []):
        text = f"{size_text(used)} in use, {size_text(reserved - used)} cached"
        if most:
            text += f", limited to {size_text(most)}"
        if reserved or most:
            rows.append(("its allocator", text))
    if state.get("address_space"):
        used_text, limit = size_text(state["address_space"]), size_text(state["address_limit"])
        rows.append(("address space", f"{used_text} used of {limit}"))
    rows += state.get("probes", {}).items()
    kept = {"address space": state.get("kept_address_space", [])}
    if verdict in ("device-full-self", "allocator-limit"):  # else it may be other workers' memory
        kept["device memory"] = state.get("kept_device_memory", [])
    for what, tests in kept.items():
        rows += [("earlier test", f"{test} kept {size_text(n)} of {what}") for test, n in tests]
    lines = [f"  {name + ':':<24}{value}" for name, value in rows]
    return "\n".join([f"CUDA out of memory: {headline}", *lines, advice])
