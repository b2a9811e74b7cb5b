"""Compile an environment's bytecode, without which every pytest start takes three times as long.

Compiling is most of a build. But uv links files from its cache, so environments hold many of the
very same files, and their bytecode can be linked too.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator
from pathlib import Path

from orchestrator import files
from orchestrator.environments.spec import layout
from orchestrator.environments.uv.interpreters import Interpreter
from orchestrator.environments.uv.tools import Tools
from orchestrator.errors import CannotRun

_DONORS = 4
_WORTH_A_POOL = 100  # files
_one_at_a_time = threading.Lock()  # compiling takes every CPU, and the next can use its results


def provide(folder: Path, interpreter: Interpreter, tools: Tools, may_compile: bool) -> None:
    """Link the bytecode that exists, and compile the rest."""
    tag = f"cpython-{interpreter.python.major}{interpreter.python.minor}"
    for site in layout.site_packages(folder):
        with _one_at_a_time:
            left = list(_link_from_siblings(folder, site, tag))
            what = ["-j0", str(site)] if len(left) > _WORTH_A_POOL else ["-i", "-"]
            python = [str(layout.python_in(folder)), "-I", "-Xutf8"]
            command = [*python, "-m", "compileall", "-qq", *what]
            # Some packages ship files that are not valid Python, which is no reason to fail.
            with contextlib.suppress(CannotRun):
                if left and may_compile:
                    tools.run(command, "compile bytecode", stdin="\n".join(left))


def forget(installed: layout.Distribution) -> None:
    """Delete a package's old bytecode, which Python trusts after an edit within the same second."""
    site = installed.info.parent
    for name in installed.paths:
        if name.endswith(".py"):
            for old in (site / name).parent.glob(f"__pycache__/{Path(name).stem}.*.pyc"):
                old.unlink()


def _link_from_siblings(folder: Path, site: Path, tag: str) -> Iterator[str]:
    """Link the bytecode that other environments have, and yield the sources that lack any."""
    marks = folder.parent.glob(f"{folder.name.rpartition('-')[0]}-*/{layout.OWNER}")
    siblings = [mark.parent for mark in marks if mark.parent != folder]
    donors = [str(sibling / site.relative_to(folder)) for sibling in siblings]
    for below, _, names in os.walk(site):
        relative = files.relative(below, site)
        sources = [name for name in names if name.endswith(".py")]
        compiled = (os.path.join(donor, relative) for donor in donors)
        near = [donor for donor in compiled if os.path.isdir(f"{donor}/__pycache__")][:_DONORS]
        for name in sources:
            if not any(_link(donor, below, name, tag) for donor in near):
                yield os.path.join(below, name)


def _link(donor: str, target: str, name: str, tag: str) -> bool:
    bytecode = f"__pycache__/{name.removesuffix('.py')}.{tag}.pyc"
    try:
        if not os.path.samefile(f"{donor}/{name}", f"{target}/{name}"):
            return False
        os.makedirs(f"{target}/__pycache__", exist_ok=True)
        os.link(f"{donor}/{bytecode}", f"{target}/{bytecode}")
    except OSError:
        return False
    return True
