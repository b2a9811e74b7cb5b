"""Fill a folder with the cells' wheels. `run --wheels DIR` then needs no network."""

from __future__ import annotations

import argparse
import os
from pathlib import Path

from orchestrator.cli import shared
from orchestrator.environments.locks import pylock
from orchestrator.environments.locks.download import download
from orchestrator.environments.spec.recipe import recipe_for
from orchestrator.environments.uv.tools import Tools
from orchestrator.matrix.model import bind

EXAMPLE = "orchestrator download wheels gpu-ft"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR")
    shared.add_selection(parser)
    parser.add_argument("--locked", action="store_true", help="fail if a cell has no fresh lock")


def execute(args: argparse.Namespace) -> int:
    project, selection = shared.selection_of(args)
    root, tools = project.root, Tools(project.root, shared.say)
    for cell in pylock.cells_by_lock(selection, tools).values():
        recipe = recipe_for(bind(cell, root, os.environ, only_install=True), root)
        if args.locked or not pylock.why_stale(cell, recipe, root):
            recipe = pylock.locked(cell, recipe, root)
        download(cell, recipe, args.folder.absolute(), tools)
    shared.say(f"{args.folder} holds {len(list(args.folder.glob('*.whl')))} wheels")
    return 0
