"""What a worker's tests really ran on: the driver, the GPU and the toolkit's libraries."""

from __future__ import annotations

import contextlib
import re

from ...protocol.messages import Facts
from ..gauges import mapped_files
from . import driver

_LIBRARY = re.compile(r"/(lib(?:cu(?!rl|ps|rses)|nv(?!idia)|nccl)[\w-]*\.so(?:\.\d+)*)$")
# The other libraries number their releases apart from the toolkit's.
_TOOLKIT_MAJOR = re.compile(
    r"lib(?:cudart|nvrtc|nvJitLink|nvfatbin|cublas|cublasLt|cupti)(?:-\w+)?\.so\.(\d+)"
)


def device_facts() -> Facts:
    facts: Facts = {}
    if cuda := driver.initialised():
        with contextlib.suppress(Exception):
            facts["driver_cuda"] = cuda.version()
            for device in cuda.active_devices()[:1]:
                facts["gpu"] = cuda.device_name(device)
    return facts


def loaded() -> dict[str, str]:
    """CUDA libraries in this process, by file name. Linux only."""
    return {found[1]: path for path in sorted(mapped_files()) if (found := _LIBRARY.search(path))}


def toolkit_major(library: str) -> int | None:
    found = _TOOLKIT_MAJOR.match(library)
    return int(found[1]) if found else None
