"""Choose among wheels by a cell's tags, with no need for its interpreter."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from packaging import tags
from packaging.utils import InvalidWheelFilename, parse_wheel_filename

from orchestrator.machine import host
from orchestrator.matrix.axes import PythonVersion


def _platforms(axes: Mapping[str, str]) -> list[str]:
    if not host.foreign(axes):
        return list(tags.platform_tags())
    system, arch = (axes.get(axis, here) for axis, here in host.platform().items())
    if system == "windows":
        return ["win_arm64" if arch == "aarch64" else "win_amd64"]
    if system == "macos":
        return list(tags.mac_platforms((15, 0), "arm64" if arch == "aarch64" else arch))
    glibcs = [f"manylinux_2_{minor}" for minor in range(39, 4, -1)]
    return [f"{name}_{arch}" for name in (*glibcs, "manylinux2014", "manylinux1", "linux")]


def fitting_tags(axes: Mapping[str, str]) -> list[tags.Tag]:
    """Return the tags that the cell can install, the best first."""
    python, platforms = PythonVersion.parse(axes["python"]), _platforms(axes)
    series = python.series.release
    return [
        *tags.cpython_tags(series, [python.abi_tag], platforms),
        *tags.compatible_tags(series, python.python_tag, platforms),
    ]


def best_wheels(names: Iterable[str], axes: Mapping[str, str]) -> list[str]:
    """Choose each project's newest and most specific wheel that fits the cell."""
    fitting = fitting_tags(axes)
    merit = {tag: -position for position, tag in reversed(list(enumerate(fitting)))}
    ranked = []
    for name in names:
        try:
            project, version, build, wheel_tags = parse_wheel_filename(name.rpartition("/")[2])
        except InvalidWheelFilename:
            continue
        if merits := [merit[tag] for tag in wheel_tags if tag in merit]:
            ranked.append((project, version, max(merits), build, name))
    return list({project: name for project, *_, name in sorted(ranked)}.values())
