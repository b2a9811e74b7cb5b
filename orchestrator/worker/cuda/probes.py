"""Capture the state behind an out-of-memory error. Each probe gives back what it takes."""

from __future__ import annotations

import contextlib
import os
import uuid
from collections.abc import Callable
from typing import TYPE_CHECKING

from ..compat import allocators
from ..gauges import GIB, address_limit, this_process
from . import driver, nvml
from .classifier import State

if TYPE_CHECKING:
    from .api import Driver

_SMALL = 2 << 20


def capture() -> State:
    state = State(
        pid=os.getpid(),
        address_space=this_process.address_space(),
        address_limit=address_limit(),
        has_context=False,
        probes={},
    )
    if cuda := driver.initialised():
        with contextlib.suppress(Exception), driver.some_context(cuda) as device:
            with contextlib.suppress(Exception):
                name = uuid.UUID(bytes=cuda.device_uuid(device or 0))
                state.update(nvml.usage(str(name)))  # type: ignore[typeddict-item]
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
