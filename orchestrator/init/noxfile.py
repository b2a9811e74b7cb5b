"""See what a noxfile still needs, and which names its sessions leave free for a matrix."""

from __future__ import annotations

import ast
import itertools
import os
import re
from pathlib import Path
from typing import NamedTuple

from orchestrator.init.project import python_file
from orchestrator.matrix.files import read_text

NAME = "noxfile.py"
LINES = "import orchestrator\n\norchestrator.register()\n"


class Noxfile(NamedTuple):
    """What the project's noxfile already holds."""

    exists: bool = False
    registers: bool = False
    has_own_environment: bool = False  # a `# /// script` block that lacks nox-orchestrator
    taken: frozenset[str] = frozenset()  # the names of its sessions

    def free_name(self, wanted: str, second_choice: str) -> str:
        numbered = (f"{second_choice}{number}" for number in itertools.count(2))
        names = itertools.chain((wanted, second_choice), numbered)
        return next(name for name in names if not self._clashes(name))

    def _clashes(self, name: str) -> bool:
        return any(other == name or other.startswith(f"{name}-py3") for other in self.taken)


def read_noxfile(root: Path) -> Noxfile:
    path = root / NAME
    if not os.path.lexists(path):
        return Noxfile()
    text = read_text(path, NAME)
    module = python_file(path)
    is_script = re.search(r"(?ms)^# /// script$.*?^# ///$", text)
    return Noxfile(
        exists=True,
        registers=bool(re.search(r"(?m)^[^#\n]*\borchestrator\.register\(", text)),
        has_own_environment=is_script is not None and "orchestrator" not in is_script[0],
        taken=frozenset(_session_names(module) if module else re.findall(r"[\w.-]+", text)),
    )


def _session_names(module: ast.Module) -> set[str]:
    """Collect every name that may be a session's. Too many do no harm."""
    nodes = list(ast.walk(module))
    names = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    names |= {node.asname or node.name for node in nodes if isinstance(node, ast.alias)}
    given = [node.value for node in nodes if isinstance(node, ast.keyword) and node.arg == "name"]
    is_computed = not all(isinstance(value, ast.Constant) for value in given)
    texts = (node for node in (nodes if is_computed else given) if isinstance(node, ast.Constant))
    return names | {node.value for node in texts if isinstance(node.value, str)}
