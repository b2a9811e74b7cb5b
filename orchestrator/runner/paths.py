"""Which of a cell's `paths` entries match something on disk."""

from __future__ import annotations

import glob
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from orchestrator.matrix.model import Cell
from orchestrator.protocol.ids import module_of

_MOST_FILES_COUNTED = 16


def _is_on_disk(entry: str, root: Path) -> bool:
    path = module_of(entry)
    return os.path.exists(root / path) or any(glob.iglob(path, root_dir=root, recursive=True))


def _test_files(entry: str, root: Path) -> int:
    """Count the files that look like tests, as a hint for the number of workers. At least 1."""
    path = module_of(entry)
    pattern = f"{glob.escape(path)}/**/*test*.py" if (root / path).is_dir() else path
    found = glob.iglob(pattern, root_dir=root, recursive=True)
    tests = (name for name in found if not name.endswith("conftest.py"))
    return max(1, len(list(itertools.islice(tests, _MOST_FILES_COUNTED))))


def paths_on_disk(cell: Cell, root: Path) -> dict[str, int]:
    """The entries that match something, each with its number of test files if it is on GPUs."""
    return {
        entry: _test_files(entry, root) if group.gpus else 1
        for group in cell.groups
        for entry in group.paths
        if _is_on_disk(entry, root)
    }


def paths_not_on_disk(cell: Cell, root: Path) -> Iterator[tuple[str, str]]:
    """Each entry that matches nothing, after its group's name."""
    for group in cell.groups:
        yield from ((group.name, entry) for entry in group.paths if not _is_on_disk(entry, root))
