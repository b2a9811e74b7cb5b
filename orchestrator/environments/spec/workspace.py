"""Read a project's uv workspace: its members, and the lock that they share."""

from __future__ import annotations

import contextlib
import glob
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.environments.spec.requirement_files import normal_name, requirement_name
from orchestrator.errors import UsageError
from orchestrator.matrix.files import read_pyproject
from orchestrator.matrix.kinds import Table

if TYPE_CHECKING:
    from orchestrator.environments.spec.recipe import Recipe


def uv_table(folder: Path) -> Table:
    table: Table = read_pyproject(folder / "pyproject.toml").get("tool", {}).get("uv", {})
    return table


def name_of(tree: Path) -> str:
    """Return the package's name, or nothing where only its backend can tell."""
    return normal_name(read_pyproject(tree / "pyproject.toml").get("project", {}).get("name", ""))


def workspace_of(tree: Path) -> list[Path]:
    """Return the root of the tree's workspace and then its members, or else just the tree."""
    for folder in (tree, *tree.parents):
        with contextlib.suppress(UsageError, OSError):  # a file above is not this project's to mend
            if (workspace := uv_table(folder).get("workspace")) is not None:
                members, excluded = (
                    {
                        Path(os.path.normpath(folder / name))
                        for pattern in workspace.get(key, [])
                        for name in glob.glob(pattern, root_dir=folder, recursive=True)
                    }
                    for key in ("members", "exclude")
                )
                found = [folder, *sorted(filter(Path.is_dir, members - excluded - {folder}))]
                return found if tree in found else [tree]
    return [tree]


def members_of(tree: Path) -> dict[str, Path]:
    """Return the packages of the tree's workspace by name. A project on its own has none."""
    folders = workspace_of(tree)
    named = ((name_of(folder), folder) for folder in folders if len(folders) > 1)
    return {name: folder for name, folder in named if name}


def lock_beside(root: Path) -> Path | None:
    """Find the project's own lock."""
    candidates = (workspace_of(root)[0] / "uv.lock", root / "pylock.toml")
    return next(filter(Path.is_file, candidates), None)


def placed_by_hand(recipe: Recipe) -> set[str]:
    """Return the packages for which the matrix itself gives a path or a URL."""
    paths = [local.path for local in recipe.all_local]
    texts = [text for text in (*recipe.specifiers, *recipe.lines_in_files) if "@" in text]
    texts += [re.split(r"-\d", path.name)[0] for path in paths if path.is_file()]
    return {*map(requirement_name, texts), *map(name_of, filter(Path.is_dir, paths))}


def uv_sources(root: Path) -> Table:
    """Return the entries of `[tool.uv.sources]` by package: the project's over its workspace's."""
    tables = (uv_table(folder).get("sources", {}) for folder in (workspace_of(root)[0], root))
    return {normal_name(name): entry for table in tables for name, entry in table.items()}


def own_names(root: Path) -> set[str]:
    """Return the packages that the project takes from a member or a source, and not the index."""
    return {*uv_sources(root), *members_of(root)}
