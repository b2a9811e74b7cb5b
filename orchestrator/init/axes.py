"""Choose the values of the python and cuda axes."""

from __future__ import annotations

import datetime
import re
import sys
from typing import NamedTuple

from packaging.specifiers import SpecifierSet

from orchestrator.errors import UsageError
from orchestrator.init.project import Project, can_meet, name_of, parsed
from orchestrator.init.sources import Source

OLDEST = 10
_FIRST_FREE_THREADED = 13
_CLASSIFIER = re.compile(r"Programming Language :: Python :: 3\.(\d{1,2})")
_MAJORS = ("12", "13")
_NUMBERED_AS_CUDA = ("cuda-python", "cuda-bindings", "cuda-toolkit")
_FOR_ANY_MAJOR = (*_NUMBERED_AS_CUDA, "cuda-core", "cuda-cccl", "numba-cuda")
_MAJOR_IN_NAME = re.compile(r"(?:^|-)cu(?:da)?-?(1\d)x?$")
_PER_MAJOR = re.compile(r"(?:test(?:s|ing)?-)?cu(?:da)?-?(1\d)x?(?:-tests?)?")


class Pythons(NamedTuple):
    """The proposed Pythons, and why."""

    values: list[str]
    reason: str

    @property
    def has_free_threaded(self) -> bool:
        return self.values[-1].endswith("t")


def newest_minor(today: datetime.date | None = None) -> int:
    """Work out the newest Python 3 from the date: one comes each October, 3.15 in 2026."""
    today = today or datetime.date.today()
    by_calendar = today.year - 2011 if today.month > 10 else today.year - 2012
    is_released = sys.version_info.releaselevel == "final"
    return max(by_calendar, sys.version_info.minor if is_released else OLDEST)


def choose_pythons(project: Project) -> Pythons:
    wanted = project.requires_python
    # A cell gets whichever patch release is at hand, most often a late one.
    allowed = [minor for minor in range(OLDEST, 100) if f"3.{minor}.99" in wanted]
    if not allowed:
        return Pythons([_exact_release(project)], "From requires-python.")
    found = (_CLASSIFIER.fullmatch(text.strip()) for text in project.classifiers)
    named = {int(match[1]) for match in found if match}
    if declared := [minor for minor in allowed if minor in named]:
        minors, reason = declared, "From the project's classifiers."
    elif named and max(named) < allowed[0]:
        minors, reason = allowed[:1], "The classifiers name only older Pythons; this is the next."
    elif wanted:
        minors, reason = allowed, "From requires-python."
    else:
        minors, reason = [sys.version_info[1]], "The project names no Python; this one ran `init`."
    # Projects name a Python before it is released, so newer ones are mentioned but not proposed.
    released = newest_minor()
    minors = [minor for minor in minors if minor <= released] or minors[:1]
    values = [f"3.{minor}" for minor in minors]
    if any(":: Free Threading" in text for text in project.classifiers):
        newest = max(minor for minor in allowed if minor <= max(released, minors[-1]))
        values += [f"3.{newest}t"] if newest >= _FIRST_FREE_THREADED else []
    if newer := [f"3.{minor}" for minor in declared if minor not in minors]:
        reason += f" They also name {', '.join(newer)}."
    return Pythons(values, reason)


def _exact_release(project: Project) -> str:
    releases = (f"3.{minor}.{patch}" for minor in range(OLDEST, 100) for patch in range(30))
    if release := next(iter(project.requires_python.filter(releases)), None):
        return release
    raise UsageError(
        f"the project requires Python {project.requires_python}, "
        f"and cells need 3.{OLDEST} or newer; widen its requires-python"
    )


def optional_cuda(sources: list[Source]) -> list[Source]:
    """Pick the extras and groups that bring CUDA without naming a major."""
    return [
        source
        for source in sources
        if source.purpose in ("cuda", "gpu") and _uses_cuda(source.requirements)
    ]


def choose_cuda(requirements: list[str], sources: list[Source]) -> dict[str, list[Source]]:
    """Map each CUDA major that `requirements` allow to the sources that only its cells install."""
    per_major: dict[str, list[Source]] = {}
    for source in sources:
        if (found := _PER_MAJOR.fullmatch(source.purpose)) and found[1] in _MAJORS:
            per_major.setdefault(found[1], []).append(source)
    if not per_major and not _uses_cuda(requirements):
        return {}
    offered = sorted(per_major) or _MAJORS
    majors = [major for major in offered if all(_allows(text, major) for text in requirements)]
    return {major: per_major.get(major, []) for major in majors}


def _uses_cuda(requirements: list[str]) -> bool:
    names = map(name_of, requirements)
    return any(name in _FOR_ANY_MAJOR or _MAJOR_IN_NAME.search(name) for name in names)


def _allows(text: str, major: str) -> bool:
    if not (requirement := parsed(text)):
        return True
    name = name_of(text)
    named = {
        found[1] for word in (name, *requirement.extras) if (found := _MAJOR_IN_NAME.search(word))
    }
    if named and major not in named:
        return False
    return name not in _NUMBERED_AS_CUDA or can_meet(text, SpecifierSet(f"=={major}.*"))
