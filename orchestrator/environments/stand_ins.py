"""Stand-ins for the C compilers, which carry work over from one setuptools build to the next.

Each build starts from an empty folder, so they keep its object files. They also keep a copy of its
isolated environment, which uv would make and Python byte-compile anew each time.
"""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from orchestrator import files
from orchestrator.environments.builds import builds_folder
from orchestrator.matrix.files import read_pyproject

A_COMPILER_FAILED = "failed"  # a file that appears beside the stand-ins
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


def _python(script: str, *args: str | Path) -> str:
    words = (sys.executable, "-I", "-S", Path(__file__).with_name(script), *args)
    return files.shell_words(map(str, words))


def _script(folder: Path, root: Path, name: str, keep: tuple[Path, Path] | None) -> str:
    lines = ["#!/bin/sh"]
    if keep:  # once, and not for an sdist that the same command of uv builds
        tree, once = (files.shell_words([str(one)]) for one in (keep[0], folder / "copied"))
        copy = _python("copy_environment.py", keep[1])
        lines.append(f"[ . -ef {tree} ] && mkdir {once} 2>/dev/null && {copy}")
    failed = files.shell_words([str(folder / A_COMPILER_FAILED)])
    lines.append(f'{_python("cached_cc.py", _objects(root), folder, name)} "$@" && exit')
    return "\n".join([*lines, f"code=$?; : > {failed}; exit $code\n"])


@contextlib.contextmanager
def placed(
    folder: Path, root: Path, environ: Mapping[str, str], keep: tuple[Path, Path] | None = None
) -> Iterator[None]:
    """Fill `folder`, which is to be first on PATH, with a stand-in for each compiler there.

    `keep` is a source tree, and where the environment that builds it is to be copied.
    """
    _objects(root).mkdir(parents=True, exist_ok=True)
    shutil.rmtree(folder, ignore_errors=True)  # of a run that was killed
    folder.mkdir()
    try:
        for name in _compilers(environ):
            (folder / name).write_bytes(os.fsencode(_script(folder, root, name, keep)))
            (folder / name).chmod(0o755)
        yield
    finally:
        shutil.rmtree(folder)
        _drop_the_oldest(_objects(root))


def _drop_the_oldest(objects: Path) -> None:
    total = 0
    for path in sorted(objects.glob("*.o"), key=os.path.getmtime, reverse=True):
        if (total := total + path.stat().st_size) > _MOST_BYTES:
            path.unlink()


def forget_objects(root: Path) -> None:
    if _objects(root).is_dir():
        files.remove_tree(_objects(root))
