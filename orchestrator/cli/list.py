"""List the cells. This needs no GPU or network, and imports no test."""

from __future__ import annotations

import argparse
import json

from orchestrator.cli import shared
from orchestrator.machine import host

EXAMPLE = "orchestrator list 'gpu-*' --where python=3.14t --json"


def configure(parser: argparse.ArgumentParser) -> None:
    shared.add_selection(parser)
    parser.add_argument("--json", action="store_true", help="print a JSON list")


def execute(args: argparse.Namespace) -> int:
    _, selection = shared.selection_of(args)
    if args.json:
        listed = [
            {"id": cell.id, "matrix": cell.matrix, "axes": cell.axes, "groups": groups}
            for cell, groups, _ in selection
        ]
        print(json.dumps(listed))
        return 0
    width = max(len(selected.cell.id) for selected in selection)
    lines = []
    for cell, groups, _ in selection:
        machine = host.foreign(cell.axes)
        note = f"  (for another machine: {machine})" if machine else ""
        lines.append(f"{cell.id:{width}}  {' '.join(groups)}{note}")
    print("\n".join(lines))
    return 0
