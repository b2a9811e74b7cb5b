"""Guess the source trees that a recipe installs, so that their first build can be watched.

A tree that is missed here is learned from what was installed, and costs one more build.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path

from orchestrator.environments.spec.recipe import Local, Recipe, normal_name
from orchestrator.environments.spec.urls import path_of_url
from orchestrator.matrix.files import read_pyproject
from orchestrator.matrix.kinds import Table

_NAME_AT_PATH = re.compile(
    r"(?P<editable>-e\s+)?(?P<name>[\w.-]+)\s*(?P<extras>\[.*?\])?\s*@\s*"
    r"(?P<path>(?:file:|\.|/|[A-Za-z]:[/\\])[^;#]*)(?P<marker>;.*)?"
)


def as_named_tree(requirement: str, root: Path) -> tuple[str, Local, str] | None:
    """For a requirement such as `sub @ ./sub`: its name, its folder, and its marker."""
    if not (found := _NAME_AT_PATH.fullmatch(requirement)):
        return None
    written = found["path"].strip().replace("${PROJECT_ROOT}", root.as_posix().lstrip("/"))
    path = Path(os.path.normpath(path_of_url(written) if "file:" in written else root / written))
    local = Local(path, found["extras"] or "", bool(found["editable"]))
    return (found["name"], local, found["marker"] or "") if os.path.isdir(path) else None


def _name_of(tree: Path) -> str:
    return normal_name(read_pyproject(tree / "pyproject.toml").get("project", {}).get("name", ""))


def _from_uv_sources(tree: Path, uv: Table, root: Path) -> Iterator[tuple[str, Local]]:
    for name, choices in uv.get("sources", {}).items():
        for source in choices if isinstance(choices, list) else [choices]:
            if "path" in source:
                path = Path(os.path.normpath(tree / source["path"]))
                yield name, Local(path, editable=bool(source.get("editable")))
            elif source.get("workspace"):
                is_editable = source.get("editable", True)
                for member in _workspace_members(root):
                    if _name_of(member) == normal_name(name):
                        yield name, Local(member, editable=is_editable)


def _workspace_members(root: Path) -> list[Path]:
    import glob

    for folder in (root, *root.parents):
        uv = read_pyproject(folder / "pyproject.toml").get("tool", {}).get("uv", {})
        if "workspace" in uv:
            patterns = uv["workspace"].get("members", [])
            matches = (one for pattern in patterns for one in glob.glob(pattern, root_dir=folder))
            return [folder, *(Path(os.path.normpath(folder / one)) for one in matches)]
    return []


def expected_trees(recipe: Recipe, root: Path) -> dict[Local, str]:
    """Each with its package's name, which is empty where only a build can tell."""
    own = (one.source for one in (*recipe.local, *recipe.local_in_files) if one.path.is_dir())
    found = {local: _name_of(local.path) for local in own}
    requirements = [*recipe.specifiers, *recipe.lines_in_files]
    folders = [*(local.path for local in found)]
    for file, _ in recipe.dependency_groups:
        groups = read_pyproject(root / file)["dependency-groups"].values()
        requirements += [one for group in groups for one in group if isinstance(one, str)]
        folders.append((root / file).parent)

    def add(name: str, local: Local) -> None:
        if local.path.is_dir() and all(local.path != known.path for known in found):
            found[local.source] = normal_name(name)
            folders.append(local.path)

    def add_named(texts: list[str]) -> None:
        for name, local, _ in filter(None, (as_named_tree(text, root) for text in texts)):
            add(name, local)

    add_named(requirements)
    for folder in folders:  # it grows as trees name others
        pyproject = read_pyproject(folder / "pyproject.toml")
        add_named(pyproject.get("project", {}).get("dependencies", []))
        for name, local in _from_uv_sources(folder, pyproject.get("tool", {}).get("uv", {}), root):
            add(name, local)
    return found
