"""Whether a `[[setup]]` command with `inputs` may be skipped.

It may if its inputs and the environment are as they were, and what it wrote then is untouched.
The last catches a clean-up, and another cell's build of the same files.
"""

from __future__ import annotations

import contextlib
import glob
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypedDict

from orchestrator import files
from orchestrator.environments.spec.sources import digest, file_digest
from orchestrator.environments.store.folders import Environment
from orchestrator.matrix.model import Cell

_NO_OUTPUTS = frozenset(
    (".git", ".nox", ".tox", ".pytest_cache", "__pycache__", files.STATE_FOLDER)
)


class _Stamp(TypedDict):
    inputs: dict[str, str]
    outputs: dict[str, list[int] | None]


def _status(path: Path) -> list[int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns]


def _files_below(folder: Path) -> Iterator[Path]:
    for below, folders, names in os.walk(folder):
        is_environment = "pyvenv.cfg" in names
        folders[:] = [] if is_environment else [one for one in folders if one not in _NO_OUTPUTS]
        yield from (Path(below, name) for name in names)


class Stamps:
    """Reads and writes what is known of the last runs of one cell's commands."""

    def __init__(self, root: Path, cell: Cell, environment: Environment) -> None:
        self._root = root
        self._steps = cell.setup
        key = [str(environment.folder), cell.setup, cell.env]
        self._path = files.state_folder(root, "setup") / f"{digest(key)}.json"
        self._environment = digest([environment.packages, environment.builds])
        stored = files.read_json_table(self._path)
        is_current = stored.get("environment") == self._environment
        self._stamps: dict[str, _Stamp] = stored.get("steps", {}) if is_current else {}

    def _inputs(self, index: int) -> dict[str, str] | None:
        """None if a glob matches nothing: a misspelt one must not skip the command for good."""
        found: dict[str, str] = {}
        for pattern in self._steps[index].inputs:
            matches = [
                self._root / one for one in glob.glob(pattern, root_dir=self._root, recursive=True)
            ]
            if not matches:
                return None
            for match in matches:
                for path in _files_below(match) if match.is_dir() else [match]:
                    if _NO_OUTPUTS.isdisjoint(files.relative(path, self._root).split("/")):
                        found[str(path)] = file_digest(path)
        return found or None

    def is_fresh(self, index: int) -> bool:
        stamp, inputs = self._stamps.get(str(index)), self._inputs(index)
        if stamp is None or inputs is None:
            return False
        outputs = stamp["outputs"]
        changed = {path for path, _ in inputs.items() ^ stamp["inputs"].items()}
        is_untouched = all(_status(Path(path)) == was for path, was in outputs.items())
        return is_untouched and changed <= outputs.keys()

    @contextlib.contextmanager
    def running(self, index: int) -> Iterator[Callable[[], None]]:
        """Around a command. Call what it yields once the command has passed."""
        earlier = self._stamps.pop(str(index), None)
        inputs = self._inputs(index)
        before = {path: _status(path) for path in _files_below(self._root)} if inputs else {}
        self.save()  # a run that is killed now must leave no stamp

        def passed() -> None:
            if inputs:
                written = [
                    str(one) for one in _files_below(self._root) if _status(one) != before.get(one)
                ]
                # A tool such as make leaves alone what it wrote the last time.
                kept = [
                    one for one in (earlier["outputs"] if earlier else ()) if os.path.exists(one)
                ]
                outputs = {one: _status(Path(one)) for one in (*kept, *written)}
                self._stamps[str(index)] = {"inputs": inputs, "outputs": outputs}

        yield passed

    def save(self) -> None:
        files.write_json(self._path, {"environment": self._environment, "steps": self._stamps})
