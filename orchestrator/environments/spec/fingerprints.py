"""The fingerprint that names an environment.

It covers all that goes in except the contents of local packages, which are replaced in place.
"""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import NamedTuple

from orchestrator import files
from orchestrator.environments.spec import sources
from orchestrator.environments.spec.recipe import Recipe, locate
from orchestrator.environments.spec.requirement_files import expanded, read_nested
from orchestrator.environments.spec.urls import is_url, path_of_url, without_credentials
from orchestrator.environments.spec.uv_settings import UvSettings
from orchestrator.environments.spec.workspace import members_of
from orchestrator.matrix.files import read_pyproject


class EnvironmentSpec(NamedTuple):
    """A recipe with its fingerprint, and the folder that is named after it."""

    recipe: Recipe
    inputs: dict[str, str]  # a digest of each part, under the name that explains a rebuild
    folder: Path
    uv: UvSettings  # with `build-env` among its variables
    build_settings: str  # a digest of the cell's keys that decide what a local wheel holds
    build_tools: str  # a digest of the platform, the indexes and uv's settings, which also do
    listings: frozenset[str]  # the names of the inputs that list a folder of wheels

    @property
    def is_offline(self) -> bool:
        return self.uv.is_offline or self.recipe.wheel_folder is not None


def folder_name(python: str, inputs: object) -> str:
    return f"py{python}-{sources.digest(inputs)}"


def local_indexes(recipe: Recipe, uv: UvSettings) -> list[Path]:
    """Return the local folders of wheels that uv searches, besides the indexes."""
    written = (*recipe.indexes, *recipe.indexes_in_files)
    urls = [path_of_url(index) for index in written if index.startswith("file:")]
    return [*(uv.root / index for index in written if not is_url(index)), *urls, *uv.wheel_folders]


def _as_read(text: str) -> str:
    """Return a requirement file with its variables filled in, but for tokens, which may rotate."""
    return without_credentials(expanded(text))


def spec_of(recipe: Recipe, uv: UvSettings, environments: Path) -> EnvironmentSpec:
    """Take the recipe's fingerprint, and name its folder in `environments`."""
    root = uv.root
    named_by_uv: dict[str, str] = {}
    for path in uv.requirement_files:
        read_nested(path, root, "uv's variables", named_by_uv)
    # A shared file system may serve machines of several kinds.
    machine = os.uname().machine if hasattr(os, "uname") else ""
    interpreter = recipe.interpreter and locate(recipe.interpreter, root)
    settings = {
        "the interpreter": interpreter and os.path.realpath(interpreter),
        "its `environment`": recipe.below and recipe.below.fingerprint,
        "build-env": dict(recipe.build_env),
        "config-settings": dict(recipe.config_settings),
    }
    tools: dict[str, object] = {
        "the platform": [sys.platform, machine],
        "the indexes": [[*recipe.indexes, *recipe.indexes_in_files], recipe.wheel_folder],
        "uv's settings": uv.deciding,
        **{name: _as_read(text) for name, text in named_by_uv.items()},
    }
    parts: dict[str, object] = {
        "the Python version": [recipe.python, bool(recipe.interpreter)],
        "the dependencies": [sorted(recipe.specifiers), recipe.requirement_files, recipe.exact],
        "the constraints": sorted(recipe.constraints),
        "the local packages": [sorted(recipe.local), recipe.local_in_files],
        "resolution": recipe.resolution,
        "prerelease": recipe.prerelease,
        "refresh": sorted(recipe.refresh),
        "build-ignore": sorted(recipe.build_ignore),
        **settings,
        **tools,
        **{name: _as_read(text) for name, text in recipe.file_texts},
    }
    for file, name in recipe.dependency_groups:
        pyproject = read_pyproject(root / file)
        tables = [pyproject["dependency-groups"], pyproject.get("tool", {}).get("uv")]
        parts[f"the dependency group {name} of {file}"] = tables
    listings = {
        f"the contents of {files.relative(folder, root)}": sources.listing_digest(folder)
        for folder in filter(None, (*local_indexes(recipe, uv), recipe.wheel_folder))
    }
    parts |= listings
    if recipe.lock:
        parts["the lock"] = sources.file_digest(recipe.lock)
    if recipe.project_lock:
        lock = recipe.project_lock.path
        parts[files.relative(lock, root)] = sources.file_digest(lock)
    if recipe.setup_of:
        parts["its `setup`"] = recipe.setup_of
    if members := members_of(root):
        parts["the workspace's members"] = members
    inputs = {name: sources.digest(value) for name, value in parts.items()}
    name = folder_name(recipe.python, inputs)
    digests = sources.digest(settings), sources.digest(tools)
    return EnvironmentSpec(recipe, inputs, environments / name, uv, *digests, frozenset(listings))
