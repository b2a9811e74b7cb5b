"""The GPUs that the caller may use, read from NVML. This process never initialises CUDA."""

from __future__ import annotations

import functools
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

_DRIVER_MODELS: dict[int | None, str] = {0: "WDDM", 1: "TCC", 2: "MCDM"}
_OLDEST_DRIVER = {11: 450, 12: 525, 13: 580}
_PROHIBITED, _EXCLUSIVE_PROCESS = 2, 3  # NVML's compute modes
_OLDEST_DRIVER_FOR_SEVERAL_INSTANCES = 570
_LIBCUDA_SECONDS = 60
_LIBCUDA_SCRIPT = """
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
# The script gets only these of a cell's variables. The rest could break the host's interpreter.
_LIBCUDA_VARIABLES = ("LD_LIBRARY_PATH", "LD_PRELOAD", "CUDA_DEVICE_ORDER")


class Gpu(NamedTuple):
    """A whole board, or one MIG instance."""

    uuid: str
    name: str | None
    free: int | None
    driver_model: str | None
    entry: str  # how CUDA_VISIBLE_DEVICES names it
    takes_one_process: bool = False
    has_host_memory: bool = False  # unified memory, so `free` is the host's
    mig_slot: str | None = None  # of the instances with the same slot, a process sees only one
    why_unusable: str = ""


def usable_together(devices: Iterable[Gpu]) -> list[list[Gpu]]:
    """Return the largest sets of devices that one process can see, each in the order given.

    A process that sees a MIG instance sees no whole board.
    """
    sets: dict[bool, dict[str, Gpu]] = {}
    for gpu in devices:
        sets.setdefault(gpu.mig_slot is None, {}).setdefault(gpu.mig_slot or gpu.uuid, gpu)
    return [list(by_slot.values()) for by_slot in sets.values()]


class Gpus(NamedTuple):
    """The usable devices of this machine, and its driver."""

    devices: tuple[Gpu, ...] = ()
    driver: str | None = None
    cuda: int | None = None  # the newest CUDA major that the driver runs
    why_none: str = ""

    def why_not(
        self, wanted: int, cuda_major: int | None, env: Mapping[str, str] | None = None
    ) -> str | None:
        """Say why a worker cannot have its devices here and what to do. None means it can."""
        if not self.devices:
            return self.why_none
        if cuda_major and (reason := self._why_too_old(cuda_major, env or {})):
            return reason
        if wanted > len(self.devices):
            return f"{wanted} GPUs are needed and {len(self.devices)} visible; use a larger machine"
        if wanted > (most := max(map(len, usable_together(self.devices)))):
            return (
                f"{wanted} GPUs are needed, and one process can use only {most} of the "
                f"{len(self.devices)} here because of MIG; use whole GPUs, or separate GPU "
                f"instances with driver {_OLDEST_DRIVER_FOR_SEVERAL_INSTANCES} or newer"
            )
        return None

    def _why_too_old(self, cuda_major: int, env: Mapping[str, str]) -> str | None:
        if not self.cuda or cuda_major <= self.cuda:
            return None
        # A forward-compatibility package brings a newer libcuda, which NVML may know nothing of.
        library = _ask_libcuda(env)
        if library.major >= cuda_major and not library.error:
            return None
        oldest = _OLDEST_DRIVER.get(cuda_major)
        needed = f"driver {oldest} or newer" if oldest else "a newer driver"
        reason = f"driver {self.driver} runs CUDA {self.cuda} at most"
        if library.major >= cuda_major:
            reason += f", and the forward-compatibility libraries fail with error {library.error}"
        return f"{reason}; install {needed} for CUDA {cuda_major}"


def detect(environ: Mapping[str, str]) -> Gpus:
    """Find the devices that a process with these variables may use."""
    visible = environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and not visible.strip():
        return Gpus(why_none="CUDA_VISIBLE_DEVICES is empty; unset it or name a device")
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        return Gpus(why_none=f"no NVIDIA driver was found ({error}); use a machine with a GPU")
    try:
        return _read(pynvml, visible, environ)
    finally:
        pynvml.nvmlShutdown()


def _read(nvml: Any, visible: str | None, environ: Mapping[str, str]) -> Gpus:
    reader = _Reader(nvml, environ)
    boards = reader.boards()
    if visible is None:
        named = [gpu for board, instances in boards.items() for gpu in instances or [board]]
        why_none = "the NVIDIA driver sees no device; check nvidia-smi"
    else:
        named = _named([entry.strip() for entry in visible.split(",")], boards, environ)
        why_none = f"CUDA_VISIBLE_DEVICES={visible} names no device here; see nvidia-smi -L"
    why_none = next((gpu.why_unusable for gpu in named if gpu.why_unusable), why_none)
    devices = tuple(gpu for gpu in named if not gpu.why_unusable)
    version = reader.attempt(nvml.nvmlSystemGetCudaDriverVersion)
    return Gpus(devices, reader.driver, version and version // 1000, why_none)


class _Reader:
    """Describes devices. Most of NVML's queries are unsupported somewhere."""

    def __init__(self, nvml: Any, environ: Mapping[str, str]) -> None:
        self._nvml = nvml
        self.driver: str | None = self.attempt(nvml.nvmlSystemGetDriverVersion)
        # An MPS server is the one process of its devices, and takes many clients.
        pipes = environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps")
        self._has_mps = os.path.exists(os.path.join(pipes, "control"))

    def attempt(self, query: Callable[..., T], *args: object) -> T | None:
        try:
            return query(*args)
        except self._nvml.NVMLError:
            return None

    def boards(self) -> dict[Gpu, list[Gpu]]:
        """Return each board with its MIG instances."""
        nvml, boards = self._nvml, {}
        for index in range(self.attempt(nvml.nvmlDeviceGetCount) or 0):
            handle = self.attempt(nvml.nvmlDeviceGetHandleByIndex, index)
            if board := self._describe(handle):
                is_split = (self.attempt(nvml.nvmlDeviceGetMigMode, handle) or [0])[0]
                instances = list(self._instances(handle, board)) if is_split else []
                if is_split and not instances:
                    why = "is in MIG mode and has no instance; create one, or turn MIG off"
                    board = board._replace(why_unusable=f"{board.name or board.uuid} {why}")
                boards[board] = instances
        return boards

    def _instances(self, board_handle: object, board: Gpu) -> Iterator[Gpu]:
        nvml, major = self._nvml, (self.driver or "").partition(".")[0]
        allows_several = major.isdigit() and int(major) >= _OLDEST_DRIVER_FOR_SEVERAL_INSTANCES
        for index in range(self.attempt(nvml.nvmlDeviceGetMaxMigDeviceCount, board_handle) or 0):
            handle = self.attempt(nvml.nvmlDeviceGetMigDeviceHandleByIndex, board_handle, index)
            if instance := self._describe(handle):
                # Newer drivers give a process one compute instance of each GPU instance.
                parent = self.attempt(nvml.nvmlDeviceGetGpuInstanceId, handle)
                slot = f"{board.uuid}/{parent}" if allows_several else "the only one"
                yield instance._replace(mig_slot=slot)

    def _describe(self, handle: object) -> Gpu | None:
        nvml = self._nvml
        if not handle or not (uuid := self.attempt(nvml.nvmlDeviceGetUUID, handle)):
            return None
        name = self.attempt(nvml.nvmlDeviceGetName, handle)
        model = _DRIVER_MODELS.get(self.attempt(nvml.nvmlDeviceGetCurrentDriverModel, handle))
        mode = self.attempt(nvml.nvmlDeviceGetComputeMode, handle)
        gpu = Gpu(uuid, name, None, model, uuid, mode == _EXCLUSIVE_PROCESS and not self._has_mps)
        if mode == _PROHIBITED:
            why = "has the compute mode PROHIBITED; change that with nvidia-smi -c"
            gpu = gpu._replace(why_unusable=f"{name or uuid} {why}")
        try:
            return gpu._replace(free=nvml.nvmlDeviceGetMemoryInfo(handle).free)
        except nvml.NVMLError_NotSupported:  # it has no memory of its own
            import psutil

            return gpu._replace(free=psutil.virtual_memory().available, has_host_memory=True)
        except nvml.NVMLError:
            return gpu


def _named(
    entries: list[str], boards: dict[Gpu, list[Gpu]], environ: Mapping[str, str]
) -> list[Gpu]:
    """Return the devices that the entries of CUDA_VISIBLE_DEVICES name, as CUDA reads them."""
    by_index = _in_cuda_order(list(boards), environ) if any(map(str.isdigit, entries)) else []
    everything = [*boards, *(gpu for instances in boards.values() for gpu in instances)]
    devices: dict[str, Gpu] = {}
    for entry in entries:
        if entry.isdigit():
            found = by_index[int(entry) : int(entry) + 1]
        else:
            found = [gpu for gpu in everything if entry and gpu.uuid.startswith(entry)]
        if len(found) != 1:
            break  # as CUDA does: nothing after an invalid entry is visible
        gpu = (boards.get(found[0]) or found)[0]
        devices.setdefault(gpu.uuid, gpu._replace(entry=entry))
    return list(devices.values())


def _in_cuda_order(boards: list[Gpu], environ: Mapping[str, str]) -> list[Gpu]:
    """Order boards as CUDA does, the fastest first. NVML orders them by PCI address."""
    if len({gpu.name for gpu in boards}) < 2 or environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID":
        return boards
    order = _ask_libcuda(environ).uuids
    return [gpu for uuid in order for gpu in boards if gpu.uuid == uuid] or boards


class _Libcuda(NamedTuple):
    """The libcuda that a process would load. All is empty if there is none."""

    major: int = 0  # the newest CUDA that it runs
    error: int = 0  # of cuInit
    uuids: tuple[str, ...] = ()  # of all boards, in CUDA's order


def _ask_libcuda(env: Mapping[str, str]) -> _Libcuda:
    """Ask the CUDA driver what NVML cannot tell, in a child, to keep this process free of it."""
    return _ask_in_a_child(tuple((name, env[name]) for name in _LIBCUDA_VARIABLES if name in env))


@functools.cache
def _ask_in_a_child(variables: tuple[tuple[str, str], ...]) -> _Libcuda:
    env = {**os.environ, **dict(variables)}
    env.pop("CUDA_VISIBLE_DEVICES", None)
    command = [sys.executable, "-I", "-c", _LIBCUDA_SCRIPT]
    try:
        done = subprocess.run(command, env=env, capture_output=True, timeout=_LIBCUDA_SECONDS)
        major, error, uuids = json.loads(done.stdout)
    except (ValueError, subprocess.TimeoutExpired):
        return _Libcuda()
    return _Libcuda(major, error, tuple(uuids))
