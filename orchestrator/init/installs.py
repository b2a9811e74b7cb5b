"""Choose what the cells install."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from packaging.requirements import Requirement

from orchestrator.environments.spec.recipe import IMPLIED, as_local
from orchestrator.init import cuda
from orchestrator.init.layout import Layout, read_layout
from orchestrator.init.metadata import Metadata
from orchestrator.init.pytest_settings import PytestSettings
from orchestrator.init.requirements import can_meet, name_of, names_of, parsed
from orchestrator.init.sources import (
    Source,
    all_sources,
    for_some_tests,
    sources_for_tests,
    with_requirements,
)

_NEEDED = {name_of(text): Requirement(text).specifier for text in IMPLIED}
_PINNED_WITH_PYTEST = ("pluggy", "iniconfig")


class Installs(NamedTuple):
    """What the proposed cells install, with notes on what was left out."""

    layout: Layout
    sources: list[Source]
    cuda: cuda.Cuda
    names: set[str]  # of every requirement
    notes: list[str]


def choose_installs(metadata: Metadata, settings: PytestSettings) -> Installs:
    layout, known = read_layout(metadata), all_sources(metadata)
    chosen = sources_for_tests(known, metadata)
    notes = [] if chosen else ["found no list of test dependencies; add any to `deps`"]
    taken = {one.origin for one in chosen}
    if others := [one.origin for one in for_some_tests(known) if one.origin not in taken]:
        notes.append(f"some tests may also need {', '.join(others)}")
    if layout.package == "none":
        chosen[:0] = [one for one in _run_time_sources(known, metadata) if one not in chosen]

    def requirements() -> list[str]:
        return [*metadata.dependencies, *(text for one in chosen for text in one.requirements)]

    if not cuda.choose_cuda([], known).sources:
        chosen += [one for one in cuda.optional_cuda(known) if one not in chosen]
    gpu = cuda.choose_cuda(requirements(), known)
    names = names_of(requirements())
    missing = {name_of(text) or text: text for text in reversed(settings.plugins)}
    if plugins := sorted(text for name, text in missing.items() if name not in names):
        chosen.append(Source("", f"pytest's settings in {settings.section.file}", plugins))

    def usable(sources: list[Source]) -> list[Source]:
        read = (with_requirements(one, metadata) for one in sources)
        return [_usable(one, metadata, layout, notes) for one in read]

    gpu = gpu._replace(sources={major: usable(own) for major, own in gpu.sources.items()})
    return Installs(layout, usable(chosen), gpu, names_of(requirements()), notes)


def _run_time_sources(known: list[Source], metadata: Metadata) -> list[Source]:
    if metadata.dependencies:
        return [Source("", "the project's dependencies", metadata.dependencies)]
    return [with_requirements(one, metadata) for one in known if one.value == "requirements.txt"]


def _usable(source: Source, metadata: Metadata, layout: Layout, notes: list[str]) -> Source:
    """The source itself where a matrix can refer to it, else a copy of what can be installed."""
    requirements = source.requirements
    if layout.package == "none":
        requirements = _without_itself(requirements, metadata)
    pins = [text for text in requirements if _shuts_out_the_worker(text)]
    needs_package = source.key == "extras" or requirements != source.requirements
    if source.key != "deps" and not pins and not (needs_package and layout.package == "none"):
        return source
    kept = []
    for text in requirements:
        if text in pins:
            needed = name_of(text) + str(_NEEDED[name_of(text)])
            notes.append(f"left out {text} of {source.origin}: cells need {needed}")
        elif not _is_installable(text, metadata):
            notes.append(f"left out {text!r} of {source.origin}: not a plain requirement or path")
        elif text not in _NEEDED and not (pins and name_of(text) in _PINNED_WITH_PYTEST):
            kept.append(text)
    return source._replace(key="deps", value="", requirements=kept)


def _without_itself(requirements: list[str], metadata: Metadata) -> list[str]:
    """For a project that is not installed: by name it would come from an index."""
    own = name_of(metadata.pyproject.at("project").text("name"))
    found, kept = list(requirements), []
    for text in found:  # grows as it goes
        local = as_local(text, metadata.root)
        if local and local.path == metadata.root:
            extras = re.findall(r"[\w.-]+", local.extras)
        elif own and name_of(text) == own:
            extras = sorted(Requirement(text).extras)
        else:
            kept.append(text)
            continue
        more = [one for extra in extras for one in metadata.extras.get(extra, [])]
        found += [one for one in more if one not in found]
    return kept


def _shuts_out_the_worker(text: str) -> bool:
    requirement = parsed(text)
    # With a marker it is most often a pin for an old Python, which no cell has.
    if not requirement or requirement.marker or name_of(text) not in _NEEDED:
        return False
    return not can_meet(text, _NEEDED[name_of(text)])


def _is_installable(text: str, metadata: Metadata) -> bool:
    if local := as_local(text, metadata.root):
        return os.path.exists(local.path)
    return bool(parsed(text)) or (text.startswith(("git+", "https://")) and "{" not in text)
