"""Share GPUs among the workers of a run, and among the runs on one machine.

Each worker locks a seat file of its device. An exclusive one locks the device's gate, which
everybody must pass to sit down, and waits for the seats to empty. The system frees the locks of
a killed run.
"""

from __future__ import annotations

import contextlib
import itertools
from pathlib import Path
from typing import NamedTuple

from filelock import BaseFileLock, FileLock, Timeout

from orchestrator.machine.gpus import Gpu, usable_together
from orchestrator.machine.host import common_folder
from orchestrator.matrix.model import Group


class Lease(NamedTuple):
    """One worker's place on its devices."""

    devices: tuple[Gpu, ...]
    memory: int
    locks: tuple[BaseFileLock, ...]


def _shared_folder() -> Path:
    folder = common_folder()
    with contextlib.suppress(FileExistsError):
        folder.mkdir(parents=True)
        folder.chmod(0o777)  # runs of different users share the devices too
    return folder


def _try_lock(path: Path) -> BaseFileLock | None:
    lock = FileLock(path, mode=0o666, blocking=False)
    try:
        lock.acquire()
    except Timeout:
        return None
    return lock


class GpuPool:
    """Hands out the devices that a run may use."""

    def __init__(self, devices: tuple[Gpu, ...]) -> None:
        self._folder = _shared_folder()
        self._booked: dict[Gpu, list[int]] = {gpu: [] for gpu in devices}  # each worker's memory
        self._gates: dict[Gpu, BaseFileLock] = {}
        self.is_waiting_for_another_run = False

    def acquire(self, group: Group) -> Lease | None:
        """Lease devices for one worker, or return None if it must wait."""
        roomy = [gpu for gpu in self._booked if self._has_room(gpu, group.gpu_memory)]
        roomy.sort(key=lambda gpu: (len(self._booked[gpu]), -(gpu.free or 0)))
        choices = [roomy] if group.gpus == 1 else usable_together(roomy)
        candidates = next((devices for devices in choices if len(devices) >= group.gpus), None)
        if candidates is None:
            return None
        taken = (self._take_alone if group.exclusive else self._take_seats)(candidates, group.gpus)
        self.is_waiting_for_another_run = not taken
        for gpu in taken:
            self._booked[gpu].append(group.gpu_memory)
        return Lease(tuple(taken), group.gpu_memory, tuple(taken.values())) if taken else None

    def _has_room(self, gpu: Gpu, memory: int) -> bool:
        if not self._booked[gpu]:
            return True  # waiting would free nothing
        if gpu.takes_one_process:
            return False
        return gpu.free is None or sum(self._booked[gpu]) + memory <= gpu.free

    def release(self, lease: Lease) -> None:
        for gpu, lock in zip(lease.devices, lease.locks, strict=True):
            self._booked[gpu].remove(lease.memory)
            lock.release()

    def stop_waiting(self) -> None:
        """Open the gates that were shut for an exclusive worker which is still waiting."""
        while self._gates:
            self._gates.popitem()[1].release()

    def _take_seats(self, candidates: list[Gpu], count: int) -> dict[Gpu, BaseFileLock]:
        self.stop_waiting()
        seats: dict[Gpu, BaseFileLock] = {}
        for gpu in candidates:
            if len(seats) < count and (gate := _try_lock(self._folder / f"{gpu.uuid}.gate")):
                numbers = [0] if gpu.takes_one_process else itertools.count()
                tries = (_try_lock(self._folder / f"{gpu.uuid}.{n}.seat") for n in numbers)
                if seat := next(filter(None, tries), None):
                    seats[gpu] = seat
                gate.release()
        if len(seats) < count:
            while seats:
                seats.popitem()[1].release()
        return seats

    def _take_alone(self, candidates: list[Gpu], count: int) -> dict[Gpu, BaseFileLock]:
        # Gates stay shut while we wait, or a busy run would starve us.
        for gpu in sorted(candidates, key=lambda gpu: not self._is_empty(gpu)):
            is_needed = len(self._gates) < count and gpu not in self._gates
            if is_needed and (gate := _try_lock(self._folder / f"{gpu.uuid}.gate")):
                self._gates[gpu] = gate
        if len(self._gates) != count:
            self.stop_waiting()  # all or none, so that two waiting runs cannot block each other
        elif all(map(self._is_empty, self._gates)):
            gates, self._gates = self._gates, {}
            return gates
        return {}

    def _is_empty(self, gpu: Gpu) -> bool:
        for path in self._folder.glob(f"{gpu.uuid}.*.seat"):
            if not (seat := _try_lock(path)):
                return False
            seat.release()
        return True
