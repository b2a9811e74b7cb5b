"""Recognise each library's out-of-memory error, and read the size that it asked for."""

from __future__ import annotations

import re

# The driver and Numba; the runtime, CuPy and RMM; cuda.core; PyTorch; cuBLAS and its kin.
_NAMES_CUDA = (
    r"CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation|CUDAOutOfMemory"
    r"|CUDA (error: )?out of memory|\bCU[A-Z]+(_STATUS)?_ALLOC_FAILED"
)
# CuPy's pool; PyTorch with cudaMallocAsync; JAX, which says the same of the host's memory.
_NAMES_NO_DEVICE = (
    r"OutOfMemoryError: (Out of memory allocating|Allocation on device)"
    r"|RESOURCE_EXHAUSTED\b.*([Oo]ut of memory|Failed to allocate)"
)
_REQUEST = r"allocat(?:e|ing|e request for) (\d[\d,]*(?:\.\d+)?) ?(bytes|[KMGT]iB|B)\b"
_UNITS = {"KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30, "TiB": 1 << 40}


def is_out_of_memory(error: str, *, uses_cuda: bool) -> bool:
    return bool(re.search(_NAMES_CUDA, error) or (uses_cuda and re.search(_NAMES_NO_DEVICE, error)))


def requested_bytes(error: str) -> int | None:
    found = re.search(_REQUEST, error)
    return int(float(found[1].replace(",", "")) * _UNITS.get(found[2], 1)) if found else None
