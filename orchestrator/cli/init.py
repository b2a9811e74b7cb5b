"""Write a first matrix and noxfile for the project in this folder.

It overwrites nothing. Without --from it only reads the project's files, and runs none of its code.
"""

from __future__ import annotations

import argparse
import os
import textwrap
from pathlib import Path

from orchestrator.cli import shared
from orchestrator.errors import UsageError
from orchestrator.init import noxfile
from orchestrator.init.proposal import propose
from orchestrator.init.tox_matrix import propose_from_tox
from orchestrator.matrix.project import FOLDER, find_root, load_project

EXAMPLE = "orchestrator init && nox -s tests"
_SECOND_NAMES = {"tests": "matrix", "checks": "tasks"}  # where a session has the first


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--from", dest="source", choices=["tox"], help="convert what `tox config` resolves"
    )


def _refuse_to_overwrite(root: Path) -> None:
    if find_root(root) == root:
        raise UsageError(
            f"{FOLDER}/ already holds a matrix, and init overwrites nothing; "
            "`orchestrator list` shows its cells"
        )
    if os.path.lexists(root / FOLDER) and not (root / FOLDER).is_dir():
        raise UsageError(f"{FOLDER} is not a folder, and the matrix belongs in one; rename it")


def _create(path: Path, text: str) -> None:
    path.parent.mkdir(exist_ok=True)
    with path.open("x", encoding="utf-8", errors="replace", newline="\n") as file:
        file.write(text)


def _connect(root: Path, found: noxfile.Noxfile) -> None:
    if not found.exists:
        _create(root / noxfile.NAME, noxfile.LINES)
        shared.say(f"wrote {noxfile.NAME}")
    elif not found.registers:
        shared.say(f"{noxfile.NAME} is left as it is; add these lines to it:\n")
        print(noxfile.LINES, flush=True)
    if found.has_own_environment:
        shared.say("note: add nox-orchestrator to the dependencies in its `# /// script` block")


def execute(args: argparse.Namespace) -> int:
    root = Path.cwd().resolve()
    _refuse_to_overwrite(root)
    found = noxfile.read_noxfile(root)
    proposal = propose_from_tox(root, shared.say) if args.source else propose(root)
    names = [found.free_name(kind, _SECOND_NAMES[kind]) for kind in proposal.matrices]
    for name, text in zip(names, proposal.matrices.values(), strict=True):
        _create(root / FOLDER / f"{name}.toml", text)
    for matrix in load_project(root).matrices:
        summary = ", ".join(cell.id for cell in matrix.cells)
        groups = dict.fromkeys(name for cell in matrix.cells for name in cell.group_names)
        summary += f"; groups {', '.join(groups)}"
        shared.say(f"wrote {FOLDER}/{matrix.name}.toml:")
        shared.say(textwrap.indent(textwrap.fill(summary, 96, break_on_hyphens=False), "  "))
    _connect(root, found)
    for note in dict.fromkeys(proposal.notes):
        shared.say(f"note: {note}")
    if proposal.warning:
        shared.say(f"warning: {proposal.warning}")
    needs_an_edit = found.exists and not found.registers
    shared.say(f"{'then run' if needs_an_edit else 'run'}: nox -s {names[0]}")
    return 0
