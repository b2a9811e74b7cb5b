"""What the libraries' own allocators hold of the device, so that a cache is not taken for a leak.

Each library is asked only once it uses CUDA, since the question would otherwise start it up.
Their private names are used here alone; `nox -s faults` fails when a release moves one.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple


class Holding(NamedTuple):
    """Bytes of device memory."""

    used: int = 0  # by live arrays
    reserved: int = 0  # taken from the driver: those, and the cache
    limit: int = 0  # the most that the allocator will take, where it has such a setting


def _torch(torch: Any, device: int) -> Iterator[Holding]:
    if torch.cuda.is_initialized() and torch.cuda.get_allocator_backend() == "native":
        stats = torch.cuda.memory_stats_as_nested_dict(device)
        used, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
        yield Holding(used["current"], reserved["current"])


def _cupy(cupy: Any, device: int) -> Iterator[Holding]:
    pool = cupy.get_default_memory_pool()  # it answers for the current device
    yield Holding(pool.used_bytes(), pool.total_bytes(), pool.get_limit())


def _jax(bridge: Any, device: int) -> Iterator[Holding]:
    if backend := bridge._backends.get("cuda"):
        for jax_device in backend.local_devices():
            if jax_device.local_hardware_id == device and (stats := jax_device.memory_stats()):
                used = stats["bytes_in_use"]
                yield Holding(used, stats.get("pool_bytes", used), stats.get("bytes_limit", 0))


def _numba(module: Any, device: int) -> Iterator[Holding]:
    if (numba_device := module.driver.devices.get(device)) and numba_device.primary_context:
        manager = numba_device.primary_context.memory_manager
        used = sum(memory.size for memory in list(manager.allocations.values()))
        yield Holding(used, used + manager.deallocations._size)  # it frees in batches


_READERS: dict[str, Callable[[Any, int], Iterator[Holding]]] = {
    "torch": _torch,
    "cupy": _cupy,
    "jax._src.xla_bridge": _jax,
    "numba.cuda.cudadrv.driver": _numba,
}


def holdings(device: int) -> list[Holding]:
    """What each library holds of the device, whose context must be current."""
    found: list[Holding] = []
    for name, read in _READERS.items():
        if module := sys.modules.get(name):
            with contextlib.suppress(Exception):  # it may be half imported, mocked or too new
                found += [Holding(*map(int, holding)) for holding in read(module, device)]
    return found
