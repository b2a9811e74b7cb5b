"""Pin each cell's packages in matrices/locks/, one pylock.toml for each environment."""

from __future__ import annotations

import argparse
import os

from orchestrator.cli import shared
from orchestrator.environments.locks import pylock
from orchestrator.environments.spec.recipe import recipe_for
from orchestrator.environments.uv.tools import Tools
from orchestrator.matrix.model import bind

EXAMPLE = "orchestrator lock gpu-ft && orchestrator run gpu-ft --locked"


def configure(parser: argparse.ArgumentParser) -> None:
    shared.add_selection(parser)
    parser.add_argument("--upgrade", action="store_true", help="take the newest versions")


def execute(args: argparse.Namespace) -> int:
    project, selection = shared.selection_of(args)
    root, tools = project.root, Tools(project.root, shared.say)
    cells = pylock.cells_by_lock(selection, tools)
    for path, cell in cells.items():
        recipe = recipe_for(bind(cell, root, os.environ, only_install=True), root)
        pylock.write_lock(cell, recipe, path, tools, args.upgrade)
        print(shared.shown(path))
    in_use = {
        pylock.lock_path(cell, root) for cell in project.cells if not cell.install.environment
    }
    for path in sorted((root / pylock.LOCKS).glob("pylock.*.toml")):
        if path not in in_use and pylock.is_ours(path):
            path.unlink()
            shared.say(f"removed {shared.shown(path)}, which no cell uses")
    return 0
