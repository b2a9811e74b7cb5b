"""Stand-ins for the C compilers, which keep object files from one setuptools build to the next."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from orchestrator import files
from orchestrator.environments.builds.wheels import builds_folder
from orchestrator.matrix.files import read_pyproject

_COMPILER = re.compile(r"([\w.]+-)*(cc|c\+\+|gcc|g\+\+|clang|clang\+\+)(-\d+)?")
_OTHER_BUILD_SYSTEM = re.compile(r"cmake|meson|skbuild|scikit.build", re.IGNORECASE)
_MOST_BYTES = 2 << 30


def _objects(root: Path) -> Path:
    return builds_folder(root) / "objects"


def suit(tree: Path, environ: Mapping[str, str]) -> bool:
    """CMake and Meson would remember a stand-in's path, and sccache take it for a new compiler."""
    system = read_pyproject(tree / "pyproject.toml").get("build-system", {})
    text = str(system.get("requires", "setuptools"))
    with contextlib.suppress(OSError):
        text += (tree / "setup.py").read_text(encoding="utf-8", errors="replace")
    backend = text if "backend-path" in system else system.get("build-backend", "setuptools")
    return (
        os.name == "posix"
        and "setuptools" in backend
        and not _OTHER_BUILD_SYSTEM.search(text)
        and not any("ccache" in environ.get(name, "") for name in ("CC", "CXX"))
    )


def _compilers(environ: Mapping[str, str]) -> set[str]:
    names = set()
    for folder in os.get_exec_path(environ):
        with contextlib.suppress(OSError):
            names |= set(filter(_COMPILER.fullmatch, os.listdir(folder)))
    return names


@contextlib.contextmanager
def placed(folder: Path, root: Path, environ: Mapping[str, str]) -> Iterator[None]:
    """Fill `folder`, which is to be first on PATH, with a stand-in for each compiler there."""
    objects, script = _objects(root), Path(__file__).with_name("cached_cc.py")
    objects.mkdir(parents=True, exist_ok=True)
    folder.mkdir(exist_ok=True)
    try:
        for name in _compilers(environ):
            words = map(str, (sys.executable, "-I", "-S", script, objects, folder, name))
            text = f'#!/bin/sh\nexec {files.shell_words(words)} "$@"\n'
            (folder / name).write_bytes(os.fsencode(text))
            (folder / name).chmod(0o755)
        yield
    finally:
        shutil.rmtree(folder)
        _drop_the_oldest(objects)


def _drop_the_oldest(objects: Path) -> None:
    total = 0
    for path in sorted(objects.glob("*.o"), key=os.path.getmtime, reverse=True):
        if (total := total + path.stat().st_size) > _MOST_BYTES:
            path.unlink()


def forget_objects(root: Path) -> None:
    if _objects(root).is_dir():
        files.remove_tree(_objects(root))
