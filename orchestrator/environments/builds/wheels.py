"""The wheels that were built from source trees, and whether each is still what its tree gives."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from orchestrator import files
from orchestrator.environments.builds.trees import (
    Stamps,
    Tree,
    builds_folder,
    differences,
    file_about,
)
from orchestrator.environments.spec import sources, variables
from orchestrator.environments.spec.fingerprints import EnvironmentSpec
from orchestrator.errors import CannotRun

DESCRIPTION = "build.json"
USER = "user-"  # starts the name of a file in a build's folder, which names an environment


class Build(NamedTuple):
    """One wheel, with all that it was built from."""

    folder: Path  # holds the wheel, and lies in the folder of its build environment
    tree: str
    place: str  # where it was built: a copy, or for an editable build the tree itself
    whole: bool  # whether tests and documents counted
    stamps: Stamps
    history: str  # a digest of what git said
    named_variables: list[str]
    variables: dict[str, str]
    flags: str  # a digest of its settings, its variables, and what it was built against

    @classmethod
    def read(cls, folder: Path) -> Build | None:
        try:
            return cls(folder, **files.read_json_table(folder / DESCRIPTION))
        except TypeError:
            return None

    def write(self) -> None:
        files.write_json(self.folder / DESCRIPTION, dict(list(self._asdict().items())[1:]))

    @property
    def wheel(self) -> Path:
        return next(self.folder.glob("*.whl"))

    @property
    def is_editable(self) -> bool:
        return self.place == self.tree

    @property
    def digest(self) -> str:
        """Identify the sources and the variables. Compilers seldom make the same bytes twice."""
        contents = {name: stamp.partition(" ")[0] for name, stamp in self.stamps.items()}
        return sources.digest([contents, self.variables])


class Attempts(NamedTuple):
    """What one run has built or failed to build, so that no other cell of it tries again."""

    made: set[Path]  # environments and builds
    failed: dict[Path, CannotRun]


class Output(NamedTuple):
    """A file that an editable build wrote into the user's tree."""

    date: int
    build: str  # the folder of that build
    flags: str
    settings: str
    interpreter: str


class InTree(NamedTuple):
    """A tree as its last editable build left it. All its editable installs share that state."""

    tree: str
    stamps: Stamps
    builds: list[str]  # the folders of the builds that are fresh for these stamps
    outputs: dict[str, Output]

    @classmethod
    def read(cls, tree: Path, root: Path) -> InTree:
        table = files.read_json_table(file_about(tree, root, "editable"))
        outputs = {name: Output(*fields) for name, fields in table.get("outputs", {}).items()}
        return cls(str(tree), table.get("stamps", {}), table.get("builds", []), outputs)

    def write(self, root: Path) -> None:
        files.write_json(file_about(Path(self.tree), root, "editable"), self._asdict())

    def changes(self, now: Stamps, root: Path) -> list[str]:
        """Return the files that differ, leaving out the output of other trees' editable builds."""
        changed, here = differences(self.stamps, now), Path(self.tree)
        for file in builds_folder(root).glob("*.editable") if changed else ():
            other = Path(files.read_json_table(file).get("tree", here))
            for name, output in InTree.read(other, root).outputs.items() if other != here else ():
                path = other / name
                is_theirs = other.is_relative_to(here) or not path.is_relative_to(here)
                is_as_left = (sources.written_at(path) or (0, 0))[1] == output.date
                if is_theirs and is_as_left and not name.startswith("../"):
                    changed = [kept for kept in changed if kept != files.relative(path, here)]
        return changed


def builds_in(folder: Path) -> list[Build]:
    """Return the builds of one build environment, the last used first."""
    marks = sorted(folder.glob(f"wheel-*/{DESCRIPTION}"), key=os.path.getmtime, reverse=True)
    return [build for mark in marks if (build := Build.read(mark.parent))]


def is_in_use(build: Path, but_for: Path | None = None) -> bool:
    """Tell whether a run is using an environment that has the build."""
    users = (Path(os.fsdecode(mark.read_bytes())) for mark in build.glob(f"{USER}*"))
    return any(files.is_in_use(user) for user in users if user != but_for)


class Survey:
    """Compares builds with their trees as they are at one moment. Each tree is read once."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._look = functools.cache(self._read)

    def _read(self, path: Path, ignore: tuple[str, ...], whole: bool) -> tuple[Stamps, str]:
        tree = Tree(path, self._root, ignore, whole)
        return tree.stamps(), sources.digest(tree.history())

    def why_stale(self, tree: Path, folder: Path, spec: EnvironmentSpec) -> str | None:
        """Say why the build in `folder` is not what the tree would give now."""
        build = Build.read(folder)
        what = "the project" if tree == self._root else files.relative(tree, self._root)
        if not build or not tree.is_dir():
            return f"the last build of {what} is gone"
        stamps, history = self._look(tree, spec.recipe.build_ignore, build.whole)
        state = InTree.read(tree, self._root) if build.is_editable else None
        holds = state is None or str(build.folder) in state.builds
        changed = differences(build.stamps, stamps)
        if state and holds:
            changed = state.changes(stamps, self._root)
        elif state:
            changed = [name for name in changed if name not in state.outputs]
        if changed:
            return f"the contents of {what} changed ({sources.some(changed)})"
        if not holds:
            return f"another build has written into {what}"
        if history != build.history:
            return f"git's commit, tags or tracked files changed for {what}"
        now = variables.of_a_build(spec.uv.environ, build.named_variables)
        if changed := differences(build.variables, now):
            return f"{sources.some(changed)} changed"
        return None


def drop_unused(root: Path, kept: Collection[Path | None]) -> None:
    """Delete all wheels, build environments and caches but the `kept` ones, and those they need."""
    from filelock import FileLock, Timeout

    for folder in builds_folder(root).glob("*-*"):
        if not folder.is_dir() or folder in kept:
            continue
        lock_of_tree = folder.with_name(f"{folder.name.partition('-')[0]}.lock")
        with contextlib.suppress(Timeout), FileLock(lock_of_tree, blocking=False):
            builds = list(folder.glob("wheel-*"))
            unused = [build for build in builds if not (build in kept or is_in_use(build))]
            for path in [folder] if unused == builds else unused:
                files.remove_tree(path)
