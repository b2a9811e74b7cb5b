"""What axis values mean: their clean spelling, how they match, how they name a cell."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from orchestrator.errors import suggest
from orchestrator.matrix.kinds import Invalid

Condition = Mapping[str, Sequence[str]]

BUILT_IN = ("python", "cuda", "os", "arch")
_ALIASES = {
    "os": {"darwin": "macos", "osx": "macos", "win": "windows", "win32": "windows"},
    "arch": {"amd64": "x86_64", "x64": "x86_64", "x86-64": "x86_64", "arm64": "aarch64"},
}
_CHOICES = {"os": ("linux", "macos", "windows"), "arch": ("x86_64", "aarch64", "ppc64le")}
_VERSIONS = {
    "python": (r"3\.[1-9][0-9](\.[0-9]{1,9})?t?", 'a CPython from 3.10, such as "3.14" or "3.14t"'),
    "cuda": (r"[1-9][0-9](\.[0-9]+){0,2}", 'a CUDA version such as "12", "13.0" or "13.0.2"'),
}


class PythonVersion(NamedTuple):
    """A parsed value of the `python` axis, such as `3.14t` or `3.12.4`."""

    major: int
    minor: int
    patch: int | None = None  # None: any
    free_threaded: bool = False

    @classmethod
    def parse(cls, text: str) -> PythonVersion:
        major, minor, *patch = map(int, text.removesuffix("t").split("."))
        return cls(major, minor, patch[0] if patch else None, text.endswith("t"))

    def __str__(self) -> str:
        return self.number + self.suffix

    @property
    def release(self) -> tuple[int, ...]:
        series = (self.major, self.minor)
        return series if self.patch is None else (*series, self.patch)

    @property
    def number(self) -> str:
        """The version without the `t`."""
        return ".".join(map(str, self.release))

    @property
    def suffix(self) -> str:
        return "t" if self.free_threaded else ""

    @property
    def series(self) -> PythonVersion:
        """The same build with any patch."""
        return self._replace(patch=None)

    @property
    def has_two_builds(self) -> bool:
        """Whether this version exists both with the GIL and free-threaded."""
        return (self.major, self.minor) >= (3, 13)

    @property
    def python_tag(self) -> str:
        return f"cp{self.major}{self.minor}"

    @property
    def abi_tag(self) -> str:
        return self.python_tag + self.suffix


def spelled(axis: str, value: str) -> str:
    """Return a value or a glob in the spelling that cells use."""
    if axis not in BUILT_IN:
        return value
    value = value.strip().lower()
    return _ALIASES.get(axis, {}).get(value, value)


def checked_value(axis: str, written: str) -> str:
    value = spelled(axis, written)
    if not value:
        raise Invalid("a value is empty; name it or remove it")
    if axis in _CHOICES and value not in _CHOICES[axis]:
        raise Invalid(f"{written!r} is not known; {suggest(value, _CHOICES[axis])}")
    if axis in _VERSIONS and not re.fullmatch(_VERSIONS[axis][0], value):
        raise Invalid(f"{written!r} is not {_VERSIONS[axis][1]}")
    if axis == "python":
        version = PythonVersion.parse(value)
        if version.free_threaded and not version.has_two_builds:
            raise Invalid(f"there is no {written!r}: free-threaded builds start with 3.13t")
    return value


def axis_named(written: str, known: Collection[str]) -> str:
    """Return the axis that a condition means, taking - and _ as the same."""
    for axis in known:
        if axis.replace("-", "_") == written.replace("-", "_"):
            return axis
    raise Invalid(f"unknown axis {written!r}; {suggest(written, known)}")


def value_matches(axis: str, value: str, pattern: str) -> bool:
    if value == pattern or fnmatchcase(value, pattern):
        return True
    if axis in ("cuda", "driver"):
        return value.startswith(pattern + ".")
    if axis == "python":
        return str(PythonVersion.parse(value).series) == pattern
    return False


def matches(values: Mapping[str, str], condition: Condition) -> bool:
    """Tell whether a cell's values meet a condition. An axis that the cell lacks never matches."""
    return all(
        axis in values and any(value_matches(axis, values[axis], pattern) for pattern in patterns)
        for axis, patterns in condition.items()
    )


def id_part(axis: str, value: str) -> str:
    prefix = {"python": "py", "cuda": "cu"}.get(axis) or (axis if value[0].isdigit() else "")
    return re.sub(r"[^\w.+-]", "_", prefix + value)
