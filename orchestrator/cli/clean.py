"""Drop the environments that no cell uses, and old runs. What is in use stays."""

from __future__ import annotations

import argparse
import contextlib
import os
from pathlib import Path

import psutil

from orchestrator import files
from orchestrator.cli import shared
from orchestrator.environments.builds.wheels import drop_unused
from orchestrator.environments.locks.pylock import locked
from orchestrator.environments.spec import sources
from orchestrator.environments.spec.layout import OWNER
from orchestrator.environments.spec.recipe import recipe_for
from orchestrator.environments.store.folders import EnvironmentSpec, Store, original_of, remove
from orchestrator.environments.store.manifest import Manifest
from orchestrator.environments.uv.installer import own_cache
from orchestrator.errors import OrchestratorError
from orchestrator.matrix.model import Project, bind
from orchestrator.matrix.project import project_or_current
from orchestrator.record.journal import JOURNAL

EXAMPLE = "orchestrator clean --all"
_RUNS_KEPT = 10


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--all", action="store_true", help=f"every environment, and the last {_RUNS_KEPT} runs too"
    )


def _in_the_matrices(project: Project, store: Store) -> tuple[list[EnvironmentSpec], set[str]]:
    """Return the specs that cells would use now, locked or not, and the fingerprints to keep."""
    specs, last_built = [], []
    for cell in project.cells:
        if cell.install.environment:  # finding its spec could mean running its command
            last_built.append(store.last_inputs(cell.id))
            continue
        try:
            recipe = recipe_for(bind(cell, project.root, os.environ), project.root)
            specs.append(store.spec(recipe))
        except OrchestratorError:  # its spec is not known here, so keep what it last built
            last_built.append(store.last_inputs(cell.id))
            continue
        with contextlib.suppress(OrchestratorError):
            specs.append(store.spec(locked(cell, recipe, project.root)))
    return specs, set(map(sources.digest, (*last_built, *(spec.inputs for spec in specs))))


def execute(args: argparse.Namespace) -> int:
    project = project_or_current(Path.cwd())
    root, store = project.root, Store(project.root)
    specs, kept = ([], set()) if args.all else _in_the_matrices(project, store)
    has_own_folder = store.folder.is_relative_to(root / files.STATE_FOLDER)
    environments = 0
    for mark in sorted(store.folder.glob(f"*/{OWNER}")):
        # ORCHESTRATOR_ENVS may hold other projects' environments too.
        is_ours = has_own_folder or mark.read_bytes() == os.fsencode(root)
        is_copy = original_of(mark.parent) != mark.parent
        if is_ours and (is_copy or mark.parent.name.rpartition("-")[2] not in kept):
            environments += remove(mark.parent)
    manifests = filter(None, map(Manifest.read, store.folder.glob("*")))
    installed = [Path(build) for manifest in manifests for _, build in manifest.trees.values()]
    drop_unused(root, [*installed, *(own_cache(spec.recipe, root) for spec in specs)])
    journals = (project.root / files.STATE_FOLDER / "runs").glob(f"*/{JOURNAL}")
    runs = [journal.parent for journal in sorted(journals, key=os.path.getmtime)]
    old = [run for run in runs[: None if args.all else -_RUNS_KEPT] if not files.is_in_use(run)]
    for run in old:
        files.remove_tree(run)
    for claims in (project.root / files.STATE_FOLDER / "claims").glob("[0-9]*-*"):  # of `nox -j`
        if not psutil.pid_exists(int(claims.name.partition("-")[0])):
            files.remove_tree(claims)
    shared.say(f"environments removed: {environments}; runs removed: {len(old)}")
    return 0
