"""Measure the device memory that the tests hold, and what the driver has taken for itself."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Generator, Iterator
from functools import partial
from typing import TYPE_CHECKING, Literal, NamedTuple

from ...protocol.unpatched import Real
from ..compat import allocators
from ..gauges import GIB, this_process
from . import driver

if TYPE_CHECKING:
    from .api import Driver

WORTH_NAMING = 64 << 20  # a diagnosis names the earlier tests that kept this much
_SLOW_SECONDS = 0.002
_SHARE_OF_TIME = 0.02  # that a worker may spend asking for the free memory
_LONGEST_QUIET_SECONDS = 3
# With driver 580, cuInit and a context took 13 GiB and 33 to 42 descriptors.
_CONTEXT_ADDRESS_SPACE = 16 * GIB
_CONTEXT_DESCRIPTORS = 48

_Kind = Literal["cuInit", "context", "default pool", "graph pool", "host pool"]
_Key = tuple[_Kind, int]  # with the device, or the place on the host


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
        """Whether the figures that are cheap to read, which `free` is not, are about the same."""
        ours, theirs = (
            (reading.devices, reading.reserved, reading.in_pools) for reading in (self, other)
        )
        return ours == theirs and abs(self.mapped - other.mapped) < WORTH_NAMING / 2

    def taken_since(self, earlier: DeviceMemory) -> int:
        """What has been allocated and not freed, leaving out what allocators merely cache."""
        taken = self.used - earlier.used
        if self.free is not None and earlier.free is not None and self.devices == earlier.devices:
            taken += max(0, earlier.free_or_reserved() - self.free_or_reserved())
        return taken

    def free_or_reserved(self) -> int:
        return (self.free or 0) + self.reserved + self.in_pools


class Gauge:
    """Takes readings, and asks for the free memory less often while the driver is slow to say.

    That call waits for any process that makes or destroys a context.
    """

    def __init__(self, reservations: OneTimeReservations) -> None:
        self._reservations = reservations
        self._asked = DeviceMemory()  # the last reading that asked for the free memory
        self._quiet_until = 0.0

    def read(self, *, may_be_old: bool = False) -> DeviceMemory:
        """Take a reading. With `may_be_old`, its `free` may be that of an earlier one."""
        cuda = driver.initialised()
        if cuda is None:
            return DeviceMemory()
        now = _holdings(cuda, self._reservations)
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


def _holdings(cuda: Driver, reservations: OneTimeReservations) -> DeviceMemory:
    devices = []
    holdings: list[allocators.Holding] = []
    pools: list[allocators.Holding] = []
    with contextlib.suppress(Exception), contextlib.closing(_each_device(cuda)) as each:
        for device in each:
            devices.append(device)
            holdings += allocators.holdings(device)
            if reservations.has_default_pool(device):  # else the question would reserve it
                pools.append(allocators.Holding(*cuda.used_and_reserved_in_default_pool(device)))
    return DeviceMemory(
        used=sum(holding.used for holding in (*holdings, *pools)),
        reserved=sum(holding.reserved for holding in holdings),
        in_pools=sum(pool.reserved for pool in pools),
        devices=tuple(sorted(devices)),
        mapped=this_process.address_space(),
    )


class OneTimeReservations:
    """Tells the driver's one-time reservations from leaks.

    A context, a default pool and the graph pool each take address space once and keep it. A default
    pool's window is the size of a leaked pool's, and looking the pool up would reserve it. So the
    lookup is made with the address-space limit lowered: it then succeeds only if the window is
    already there, and reserves nothing if it is not.
    """

    def __init__(self) -> None:
        self._seen: set[_Key] = set()
        self.claimed = 0

    def has_default_pool(self, device: int) -> bool:
        return ("default pool", device) in self._seen

    def claim(self, rise: float) -> tuple[int, int]:
        """Return the address space and descriptors that the driver has newly taken for good.

        `rise` is how much the address space has grown. Only pools that fit into it are looked for.
        """
        cuda = driver.initialised()
        if not cuda:
            return 0, 0
        address_space = descriptors = 0
        with contextlib.suppress(Exception):  # after an error, the rest counts as a leak
            in_use = set(cuda.active_devices())
            if cuda.current_context():
                in_use.add(cuda.current_device())
            new = [device for device in in_use if ("context", device) not in self._seen]
            if new or not self._seen:
                self._seen.add(("cuInit", 0))
                self._seen.update(("context", device) for device in new)
                address_space = _CONTEXT_ADDRESS_SPACE * max(1, len(new))
                descriptors = _CONTEXT_DESCRIPTORS * max(1, len(new))
            # A pool's window outlives a context that the test made and released.
            devices = sorted(in_use) or cuda.devices()
            for key, size, reserve in _windows(cuda, devices) if rise >= GIB else ():
                fits = key not in self._seen and rise - address_space > size * 0.75
                if fits and _needs_no_more_address_space(cuda, reserve):
                    self._seen.add(key)
                    address_space += size
        self.claimed += address_space
        return address_space, descriptors


def _needs_no_more_address_space(cuda: Driver, reserve: Callable[[], object]) -> bool:
    if sys.platform != "linux":
        return False
    import resource

    limits = resource.getrlimit(resource.RLIMIT_AS)
    with cuda.some_context():
        tight = this_process.address_space() + 2 * GIB
        if not 0 <= limits[0] <= tight:
            resource.setrlimit(resource.RLIMIT_AS, (tight, limits[1]))
        try:
            reserve()
        except Exception:
            return False
        finally:
            resource.setrlimit(resource.RLIMIT_AS, limits)
    return True


def _windows(cuda: Driver, devices: list[int]) -> Iterator[tuple[_Key, int, Callable[[], object]]]:
    """Each pool that keeps a window of address space, its size, and a call that reserves it."""
    from .api import ON_HOST, ON_NUMA_NODE

    for device in devices:
        size = 2 * cuda.total_memory(device)
        yield ("default pool", device), size, partial(cuda.default_pool, device)
        yield ("graph pool", device), size, partial(cuda.use_graph_pool, device)
    if sys.platform == "win32":  # it has no sysconf, and its address space is not read
        return
    size = 2 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for where in (ON_HOST, ON_NUMA_NODE):  # since CUDA 13
        yield ("host pool", where), size, partial(cuda.default_host_pool, where)
