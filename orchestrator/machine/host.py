"""The operating system, the architecture, and the CPUs that are really available."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from orchestrator.matrix.axes import spelled


def platform() -> dict[str, str]:
    """Return this machine's values for the `os` and `arch` axes."""
    if sys.platform == "win32":
        machine = os.environ.get("PROCESSOR_ARCHITECTURE", "")
    else:
        machine = os.uname().machine
    return {"os": spelled("os", sys.platform), "arch": spelled("arch", machine)}


def foreign(axes: Mapping[str, str]) -> str | None:
    """Return the os and arch that a cell is for, or None if it can run on this machine."""
    here = platform()
    if any(axes.get(axis, value) != value for axis, value in here.items()):
        return " ".join(axes[axis] for axis in here if axis in axes)
    return None


def available_cpus() -> int:
    """Count the CPUs that affinity and cgroup quotas leave. A container sees all its host's."""
    affinity = getattr(os, "sched_getaffinity", None)
    return min([len(affinity(0)) if affinity else os.cpu_count() or 1, *cgroup_quotas()])


def cgroup_quotas(
    mount: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> Iterator[int]:
    """Yield each CPU quota on this process, from cgroups v2 and v1, rounded up to whole CPUs."""
    cgroup = next((line[4:] for line in _words(membership) if line.startswith("0::/")), "")
    folder = Path(cgroup)
    limits = [_words(mount / group / "cpu.max") for group in (folder, *folder.parents)]
    limits.append(_words(mount / "cpu/cpu.cfs_quota_us") + _words(mount / "cpu/cpu.cfs_period_us"))
    for limit in limits:
        if len(limit) == 2 and limit[0].isdigit():
            yield max(1, math.ceil(int(limit[0]) / int(limit[1])))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def common_folder() -> Path:
    """Return the folder where all runs on this machine lease GPUs and take workers' numbers."""
    if chosen := os.environ.get("ORCHESTRATOR_LEASES"):
        return Path(chosen)
    common = "/tmp"  # not TMPDIR, which CI runners and schedulers make private to a job
    if os.name != "posix":
        import tempfile

        common = os.environ.get("PROGRAMDATA", tempfile.gettempdir())
    return Path(common, "nox-orchestrator-leases")
