"""Check a filled environment against its matrix, which uv's overrides and excludes outweigh."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement

from orchestrator.environments.spec.recipe import IMPLIED, Recipe, normal_name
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


def check_requirements(
    recipe: Recipe, root: Path, folder: Path, packages: Mapping[str, str]
) -> None:
    """Raise unless `packages` meet each requirement that the matrix names."""
    named = [text for text in recipe.specifiers if text not in IMPLIED]
    listed = list(recipe.required_lines)  # from which the project may exclude a package
    for file, group in recipe.dependency_groups:
        listed += _in_group(root / file, group)
    settings = (folder / "pyvenv.cfg").read_text(encoding="utf-8")
    python = re.findall(r"version_info = (\d+\.\d+)(\.\d+)?", settings)[0]
    markers = {"python_full_version": "".join(python), "python_version": python[0]}
    for text in (*named, *listed):
        try:
            wanted = Requirement(text)
        except InvalidRequirement:  # an option, a path or a URL
            continue
        version = packages.get(normal_name(wanted.name))
        is_met = wanted.specifier.contains(version, True) if version else text not in named
        if not is_met and (not wanted.marker or wanted.marker.evaluate(markers)):
            raise CannotRun(
                f"the cell asks for {wanted.name}{wanted.specifier} and got {version or 'none'}",
                "Look for it in uv's override-dependencies, exclude-dependencies and sources, "
                "and in UV_OVERRIDE.",
            )
