"""Check a filled environment against its matrix, which uv's overrides and excludes outweigh."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from importlib.metadata import PathDistribution
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement

from orchestrator.environments.spec.layout import Distribution
from orchestrator.environments.spec.recipe import IMPLIED, Recipe, normal_name
from orchestrator.environments.spec.requirement_files import requirement_name
from orchestrator.errors import CannotRun
from orchestrator.matrix.files import read_pyproject


def _in_group(pyproject: Path, group: str) -> list[str]:
    groups = read_pyproject(pyproject)["dependency-groups"]
    entries = {normal_name(name): items for name, items in groups.items()}[normal_name(group)]
    nested = (
        [entry] if isinstance(entry, str) else _in_group(pyproject, entry["include-group"])
        for entry in entries
    )
    return [text for texts in nested for text in texts]


def _unmet(
    texts: Iterable[str], folder: Path, packages: Mapping[str, str], extra: str = ""
) -> Iterator[tuple[str, str, str | None]]:
    """Yield each requirement that the cell does not meet, its short form, and the version there."""
    settings = (folder / "pyvenv.cfg").read_text(encoding="utf-8")
    python = re.findall(r"version_info = (\d+\.\d+)(\.\d+)?", settings)[0]
    markers = {"python_full_version": "".join(python), "python_version": python[0], "extra": extra}
    for text in texts:
        try:
            wanted = Requirement(text)
        except InvalidRequirement:  # an option, a path or a URL
            continue
        version = packages.get(normal_name(wanted.name))
        is_met = version and wanted.specifier.contains(version, True)
        if not is_met and (not wanted.marker or wanted.marker.evaluate(markers)):
            yield text, f"{wanted.name}{wanted.specifier}", version


def check_requirements(
    recipe: Recipe, root: Path, folder: Path, packages: Mapping[str, str]
) -> None:
    """Raise unless `packages` meet each requirement that the matrix names."""
    named = [text for text in recipe.specifiers if text not in IMPLIED]
    listed = list(recipe.required_lines)  # from which the project may exclude a package
    for file, group in recipe.dependency_groups:
        listed += _in_group(root / file, group)
    for text, wanted, version in _unmet((*named, *listed), folder, packages):
        if version or text in named:
            raise CannotRun(
                f"the cell asks for {wanted} and got {version or 'none'}",
                "Look for it in uv's override-dependencies, exclude-dependencies and sources, "
                "and in UV_OVERRIDE.",
            )


def check_lock(recipe: Recipe, folder: Path, installed: Collection[Distribution]) -> None:
    """Raise unless a lock meets what the built trees require, which a script may have computed."""
    packages = {dist.name: dist.version for dist in installed}
    from_sources = {dist.name for dist in installed if dist.origin}
    for dist in installed:
        if not (dist.is_tree and (tree := dist.local)):
            continue
        texts = PathDistribution(dist.info).requires or ()
        extras = "".join(local.extras for local in recipe.all_local if local.path == tree.path)
        for extra in ("", *re.findall(r"[\w.-]+", extras)):
            for text, wanted, version in _unmet(texts, folder, packages, extra):
                if requirement_name(text) in from_sources:  # which outweigh any version
                    continue
                raise CannotRun(
                    f"the lock is stale: {dist.name} requires {wanted}, and it has "
                    f"{version or 'none'}; run `orchestrator lock`"
                )
