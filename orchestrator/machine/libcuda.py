"""Ask the CUDA driver what NVML cannot tell, in a child, so that this process stays free of it."""

from __future__ import annotations

import functools
import json
import os
import subprocess
import sys
from collections.abc import Mapping
from typing import NamedTuple

_SECONDS = 60
_SCRIPT = """
import ctypes, json, sys, uuid
cuda = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
version, count, name = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
cuda.cuDriverGetVersion(ctypes.byref(version))
error = cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count))
uuids = []
for index in range(count.value):
    cuda.cuDeviceGetUuid(name, index)
    uuids.append(f"GPU-{uuid.UUID(bytes=name.raw)}")
print(json.dumps([version.value // 1000, error, uuids]))
"""
# The others of a cell's variables are for its own interpreter, and could break this one.
_RELEVANT = ("LD_LIBRARY_PATH", "LD_PRELOAD", "CUDA_DEVICE_ORDER")


class Library(NamedTuple):
    """The libcuda that a process would load. All is empty if there is none."""

    major: int = 0  # the newest CUDA that it runs
    error: int = 0  # of cuInit
    uuids: tuple[str, ...] = ()  # of all boards, in CUDA's order


def ask(env: Mapping[str, str]) -> Library:
    return _ask(tuple((name, env[name]) for name in _RELEVANT if name in env))


@functools.cache
def _ask(variables: tuple[tuple[str, str], ...]) -> Library:
    env = {**os.environ, **dict(variables)}
    env.pop("CUDA_VISIBLE_DEVICES", None)
    command = [sys.executable, "-I", "-c", _SCRIPT]
    try:
        done = subprocess.run(command, env=env, capture_output=True, timeout=_SECONDS)
        major, error, uuids = json.loads(done.stdout)
    except (ValueError, subprocess.TimeoutExpired):
        return Library()
    return Library(major, error, tuple(uuids))
