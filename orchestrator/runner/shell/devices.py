"""The variables that keep a worker to its devices, and to its share of them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from orchestrator.machine.gpus import Gpu
from orchestrator.matrix.model import Group


def variables(group: Group, devices: Sequence[Gpu], env: Mapping[str, str]) -> dict[str, str]:
    """`env` for a worker that has leased `devices`. One that has none sees what the caller sees."""
    env = dict(env)
    if devices:
        env["CUDA_VISIBLE_DEVICES"] = ",".join(gpu.entry for gpu in devices)
    is_alone = bool(devices) and (group.exclusive or all(gpu.takes_one_process for gpu in devices))
    if not is_alone:
        # JAX would take three quarters of the device at its first call.
        env.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    return env
