"""Decide whether a `[[setup]]` command with `inputs` may be skipped.

It may if its inputs, its variables and the environment are as they were from its start to its end,
and what it wrote is untouched. That catches a clean-up, and another cell's build of those files.
"""

from __future__ import annotations

import glob
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypedDict

from orchestrator import files
from orchestrator.environments.builds.wheels import InTree
from orchestrator.environments.spec import layout, sources, variables
from orchestrator.environments.store.folders import Environment
from orchestrator.matrix.model import Cell
from orchestrator.record.journal import JOURNAL, WORKERS
from orchestrator.runner.out_folder import REPORT_FILES, is_our_journal

_SKIPPED = frozenset((".git", ".nox", ".tox", ".pytest_cache", "__pycache__", files.STATE_FOLDER))
_Status = list[int] | None


class _Stamp(TypedDict):
    inputs: str
    outputs: dict[str, _Status]


def _status(path: str) -> _Status:
    try:
        status = os.stat(path)
    except OSError:
        return None
    # `cp -p` keeps the rest. A link that uv makes for another environment also changes this one.
    changed = status.st_ctime_ns if status.st_nlink == 1 else 0
    return [status.st_size, status.st_mtime_ns, changed, status.st_mode]


def _files_below(top: Path) -> Iterator[str]:
    """Yield a folder's files, also behind links, but not other environments or our reports."""
    seen = set(map(str, top.resolve().parents))
    for folder, folders, names in os.walk(top, followlinks=True):
        real = os.path.realpath(folder)
        if real in seen or ("pyvenv.cfg" in names and folder != str(top)):
            folders.clear()
            continue
        seen.add(real)
        if JOURNAL in names and is_our_journal(Path(folder, JOURNAL)):
            folders[:] = set(folders) - {WORKERS}
            names[:] = set(names) - {JOURNAL, *REPORT_FILES}
        folders[:] = sorted(set(folders) - _SKIPPED)
        yield from (os.path.join(folder, name) for name in names if not name.startswith(".in-use-"))


def _contents_of(environment: Environment, root: Path) -> str:
    """Return a digest of what is installed. It outlasts a build that gives the same files."""
    contents: list[object] = [sources.written_at(environment.folder / layout.OWNER)]
    for installed in layout.distributions(environment.folder).values():
        contents.append([installed.name, installed.version])
        if installed.name in environment.builds:
            contents.append(installed.digest())
        if (local := installed.local) and local.editable:
            left = InTree.read(local.path, root)
            contents.append({name: left.stamps.get(name) for name in left.outputs})
    return sources.digest(contents)


class Stamps:
    """Reads and writes what is known of the last runs of one cell's commands."""

    def __init__(self, root: Path, cell: Cell, environment: Environment) -> None:
        self._root, self._steps, self._folder = root, cell.setup, environment.folder
        key = [str(environment.folder), cell.setup, cell.env]
        self._path = files.state_folder(root, "setup") / f"{sources.digest(key)}.json"
        self._environment = _contents_of(environment, root)
        stored = files.read_json_table(self._path)
        is_current = stored.get("environment") == self._environment
        self._stamps: dict[str, _Stamp] = stored.get("steps", {}) if is_current else {}

    def _inputs(self, index: int) -> str | None:
        """Return a digest of a command's inputs, or None if a glob matches nothing."""
        found = {}
        for pattern in self._steps[index].inputs:
            if not (matches := glob.glob(pattern, root_dir=self._root, recursive=True)):
                return None
            for match in (self._root / name for name in matches):
                for path in _files_below(match) if match.is_dir() else [str(match)]:
                    name, status = files.relative(path, self._root), _status(path)
                    if status and os.path.isfile(path) and _SKIPPED.isdisjoint(name.split("/")):
                        found[name] = [sources.file_digest(Path(path)), status[-1]]
        read = variables.of_a_build(os.environ, variables.named_in(self._root, found))
        return sources.digest([found, read]) if found else None

    def _everything(self) -> dict[str, _Status]:
        folders = [self._root, self._folder]
        return {path: _status(path) for folder in folders for path in _files_below(folder)}

    def is_fresh(self, index: int) -> bool:
        stamp = self._stamps.get(str(index))
        if stamp is None or stamp["inputs"] != self._inputs(index):
            return False
        return all(_status(path) == status for path, status in stamp["outputs"].items())

    def watch(self, index: int) -> Callable[[], None]:
        """Note how things are before a command. Call the result once the command has passed."""
        earlier = self._stamps.pop(str(index), None)
        inputs = self._inputs(index)
        before = self._everything() if inputs else {}
        self.save()  # a run that is killed now must leave no stamp

        def passed() -> None:
            if not inputs:
                return
            after = self._everything()
            written = [path for path in {*before, *after} if before.get(path) != after.get(path)]
            # A tool such as make leaves alone what it wrote the last time.
            written += earlier["outputs"] if earlier else ()
            outputs = {path: after.get(path) for path in written}
            # If it wrote nothing, as make with nothing to do, its outputs are not known.
            is_proved = bool(outputs) and inputs == self._inputs(index)
            self._stamps[str(index)] = {"inputs": inputs if is_proved else "", "outputs": outputs}

        return passed

    def save(self) -> None:
        files.write_json(self._path, {"environment": self._environment, "steps": self._stamps})
