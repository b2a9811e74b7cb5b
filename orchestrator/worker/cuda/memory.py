"""Readings of the device memory that the tests hold."""

from __future__ import annotations

import contextlib
from collections.abc import Container, Generator
from typing import TYPE_CHECKING, NamedTuple

from ...protocol.unpatched import Real
from ..compat import allocators
from ..gauges import this_process
from . import driver

if TYPE_CHECKING:
    from .api import Driver

WORTH_NAMING = 64 << 20
_SLOW_SECONDS = 0.002
_SHARE_OF_TIME = 0.02  # that a worker may spend waiting for the figure
_LONGEST_QUIET_SECONDS = 3


class DeviceMemory(NamedTuple):
    """Bytes on all devices where the tests have a context."""

    free: int | None = None  # other processes change this too
    used: int = 0  # by live arrays, of the libraries' allocators and the driver's default pools
    reserved: int = 0  # by those allocators: their arrays, and their caches
    in_pools: int = 0  # the same for the default pools, whose address space is there already
    devices: tuple[int, ...] = ()
    mapped: int = 0  # the process's address space, which most allocations on a device take too
    is_free_old: bool = False  # `free` is that of an earlier reading

    def looks_like(self, other: DeviceMemory) -> bool:
        """Whether nothing but `free` could show that memory was taken in between."""
        ours, theirs = (
            (reading.devices, reading.reserved, reading.in_pools) for reading in (self, other)
        )
        return ours == theirs and abs(self.mapped - other.mapped) < WORTH_NAMING / 2

    def taken_since(self, earlier: DeviceMemory) -> int:
        """What has been allocated and not freed, leaving out what allocators merely cache."""
        taken = self.used - earlier.used
        if self.free is not None and earlier.free is not None and self.devices == earlier.devices:
            taken += max(0, earlier.free_or_accounted_for() - self.free_or_accounted_for())
        return taken

    def free_or_accounted_for(self) -> int:
        return (self.free or 0) + self.reserved + self.in_pools


class Gauge:
    """Takes readings, and asks for the free memory less often while the driver is slow to say.

    That call waits for any process that makes or destroys a context.
    """

    def __init__(self) -> None:
        self._asked = DeviceMemory()
        self._quiet_until = 0.0

    def read(self, default_pools: Container[int], *, may_be_old: bool) -> DeviceMemory:
        """Take a reading. `default_pools` are the devices whose default pool is free to look up."""
        cuda = driver.initialised()
        if cuda is None:
            return DeviceMemory()
        now = _holdings(cuda, default_pools)
        if may_be_old and Real.clock() < self._quiet_until and now.looks_like(self._asked):
            return now._replace(free=self._asked.free, is_free_old=True)
        began, free = Real.clock(), []
        with contextlib.suppress(Exception), contextlib.closing(_each_device(cuda)) as each:
            free += [cuda.free_and_total_memory()[0] for _ in each]
        if (seconds := Real.clock() - began) > _SLOW_SECONDS:
            self._quiet_until = began + min(seconds / _SHARE_OF_TIME, _LONGEST_QUIET_SECONDS)
        self._asked = now._replace(free=sum(free) if free else None)
        return self._asked


def _each_device(cuda: Driver) -> Generator[int]:
    """Go through the devices in use, each with one of its contexts current."""
    seen = set()
    with contextlib.closing(cuda.each_context()) as each:
        for _ in each:
            if (device := cuda.current_device()) not in seen:
                seen.add(device)
                yield device


def _holdings(cuda: Driver, default_pools: Container[int]) -> DeviceMemory:
    devices = []
    holdings: list[allocators.Holding] = []
    pools: list[allocators.Holding] = []
    with contextlib.suppress(Exception), contextlib.closing(_each_device(cuda)) as each:
        for device in each:
            devices.append(device)
            holdings += allocators.holdings(device)
            if device in default_pools:
                pools.append(allocators.Holding(*cuda.used_and_reserved_in_default_pool(device)))
    return DeviceMemory(
        used=sum(holding.used for holding in (*holdings, *pools)),
        reserved=sum(holding.reserved for holding in holdings),
        in_pools=sum(pool.reserved for pool in pools),
        devices=tuple(sorted(devices)),
        mapped=this_process.address_space(),
    )
