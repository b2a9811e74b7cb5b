"""Tell the driver's one-time reservations from leaks.

A context, a default pool and the graph pool each take address space once and keep it. A default
pool's window is the size of a leaked pool's, and looking the pool up would reserve it. So the
lookup is made with the address-space limit lowered: it then succeeds only if the window is
already there, and reserves nothing if it is not.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Literal

from ..gauges import GIB, this_process
from . import driver

if TYPE_CHECKING:
    from .api import Driver

# With driver 580, cuInit and a context took 13 GiB and 33 to 42 descriptors.
_CONTEXT_ADDRESS_SPACE = 16 * GIB
_CONTEXT_DESCRIPTORS = 48

_Kind = Literal["cuInit", "context", "default pool", "graph pool", "host pool"]
_Key = tuple[_Kind, int]  # with the device, or the place on the host


class OneTimeReservations:
    """Remembers which of them this process has made."""

    def __init__(self) -> None:
        self._seen: set[_Key] = set()
        self.claimed = 0

    @property
    def default_pools(self) -> set[int]:
        """The devices whose default pool is known to exist."""
        return {device for kind, device in self._seen if kind == "default pool"}

    def claim(self, rise: float) -> tuple[int, int]:
        """Address space and descriptors that the driver has taken for good since the last call."""
        cuda = driver.initialised()
        if not cuda:
            return 0, 0
        address_space = descriptors = 0
        with contextlib.suppress(Exception):  # what cannot be told stays the test's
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
