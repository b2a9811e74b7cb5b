"""Digests of the local files that go into an environment."""

from __future__ import annotations

import hashlib
import json
import os
import re
import stat
from collections.abc import Sequence
from pathlib import Path

from orchestrator.matrix.files import read_pyproject

_LARGE = 4 << 20  # bytes; a larger file is slow to read, so its size and date stand for it


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]


def some(names: Sequence[str]) -> str:
    """Name the first two for a message, and count the rest."""
    more = f" and {len(names) - 2} more" if len(names) > 2 else ""
    return ", ".join(names[:2]) + more


def file_digest(path: Path) -> str:
    hashed = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            hashed.update(block)
    return hashed.hexdigest()


def written_at(path: Path | str) -> tuple[int, ...] | None:
    """Return a file's size and times, which any write changes. None if it is no file."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    if not stat.S_ISREG(status.st_mode):
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def stamp(path: Path) -> str | None:
    """Return a digest of a file, or of a large one's size and date. None if it cannot be read."""
    if not (written := written_at(path)):
        return None
    try:
        return file_digest(path)[:16] if written[0] < _LARGE else digest(written[:2])
    except OSError:
        return None


def dependency_files(tree: Path) -> list[Path]:
    """Return the files that may list a project's dependencies, besides its `[project]` table."""
    project = read_pyproject(tree / "pyproject.toml").get("project", {})
    if project and not any("dependencies" in str(key) for key in project.get("dynamic", [])):
        return []
    scripts = [tree / name for name in ("pyproject.toml", "setup.py", "setup.cfg")]
    scripts = [path for path in scripts if path.is_file()]
    text = "".join(path.read_text(encoding="utf-8", errors="replace") for path in scripts)
    named = {tree / name for name in re.findall(r"[\w./-]+\.(?:txt|in)\b", text)}
    usual = {*tree.glob("*requirements*.txt"), *tree.glob("requirements/*")}
    return scripts + sorted(
        path for path in named | usual if path.is_file() and path.is_relative_to(tree)
    )


def listing_digest(folder: Path) -> str:
    files = sorted(folder.iterdir()) if folder.is_dir() else []
    return digest([(file.name, written_at(file)) for file in files])
