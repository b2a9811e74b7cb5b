"""The wheels that were built from local source trees, each with all that it was built from."""

from __future__ import annotations

import contextlib
import functools
import os
from pathlib import Path
from typing import NamedTuple

from orchestrator import files
from orchestrator.environments.builds.trees import COMPILED_SOURCE, Tree, folders_of
from orchestrator.environments.spec import sources, variables
from orchestrator.environments.spec.fingerprints import EnvironmentSpec

DESCRIPTION = "build.json"
OUTPUTS = "outputs.json"
CLOCK_TICK_NS = 2 * 10**9  # of the coarsest file systems: within it, a second write may not show


class Inputs(NamedTuple):
    """What a build read."""

    stamps: dict[str, str | None]  # by file; None for one that must stay absent
    runs_code: bool  # otherwise only metadata was read, and no other file can matter
    packed: list[str]  # folders that the wheel takes files from, so that a new one counts
    left_out: list[str]  # files in those folders that it did not take
    copies: dict[str, str]  # tests and documents that the wheel holds unchanged, with their names
    named_variables: list[str]
    variables: dict[str, str]
    times: dict[str, list[int]]  # while a file has its size and times, it need not be read again


class Build(NamedTuple):
    """One build of a source tree. Its folder holds the wheel, and copies of in-tree libraries."""

    folder: Path
    tree: Path
    name: str
    editable: bool
    interpreter: str
    settings: str  # a digest of what the matrix asks of the build
    tools: str  # a digest of where its build requirements came from
    inputs: Inputs
    libraries: list[str]  # those that it wrote into the tree
    in_tree: dict[str, str | None]  # what an editable build left in the tree for the tests to use
    installer_files: dict[str, str]  # what uv wrote into the .dist-info folder
    environment: str = ""  # the folder, beside this one, with a copy of the one that built it

    @classmethod
    def read(cls, folder: Path) -> Build | None:
        table = files.read_json_table(folder / DESCRIPTION)
        try:
            inputs, tree = Inputs(**table.pop("inputs")), Path(table.pop("tree"))
            return cls(folder, tree, inputs=inputs, **table)
        except (KeyError, TypeError):
            return None

    def write(self) -> None:
        table = {**self._asdict(), "tree": str(self.tree), "inputs": self.inputs._asdict()}
        del table["folder"]
        files.write_json(self.folder / DESCRIPTION, table)

    def is_built_like(self, other: Build) -> bool:
        return (self.settings, self.inputs.variables) == (other.settings, other.inputs.variables)

    @property
    def digest(self) -> str:
        """Of the sources and the variables, since compilers seldom make the same bytes twice."""
        return sources.digest([self.inputs.stamps, self.inputs.variables])


def builds_folder(root: Path) -> Path:
    return root / files.STATE_FOLDER / "builds"


def builds_of(tree: Path, root: Path) -> list[Build]:
    """The last used first."""
    folders = builds_folder(root).glob(f"{sources.digest(str(tree))}-*")
    return sorted(filter(None, map(Build.read, folders)), key=_last_used, reverse=True)


def _last_used(build: Build) -> int:
    return (sources.written_at(build.folder / DESCRIPTION) or (0, 0))[1]


def touch_restored_sources(tree: Tree, root: Path) -> None:
    """Ninja, make and Cython go by dates, and pass over a file that came back with its old one."""
    wheels = (wheel for build in builds_of(tree.path, root) for wheel in build.folder.glob("*.whl"))
    first_build = min((wheel.stat().st_mtime_ns for wheel in wheels), default=None)
    if first_build is None:
        return
    for name in filter(COMPILED_SOURCE.fullmatch, tree.names):
        _, dated, arrived = sources.written_at(tree.path / name) or (0, 0, 0)
        if arrived > max(first_build, dated + CLOCK_TICK_NS):
            with contextlib.suppress(OSError):
                os.utime(tree.path / name)


class Survey:
    """Compares builds with the source trees as they are at one moment."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self.tree = functools.cache(self._tree)

    def _tree(self, path: Path, ignore: tuple[str, ...]) -> Tree:
        return Tree(path, self._root, ignore)

    @functools.cached_property
    def outputs(self) -> dict[str, list[str | None]]:
        """For each file that a build has written into a tree, the stamps that builds gave it."""
        return files.read_json_table(builds_folder(self._root) / OUTPUTS)

    def is_output(self, tree: Tree, name: str) -> bool:
        """Whether a build left it so, or left it and it is gone."""
        stamps = self.outputs.get(os.path.normpath(tree.path / name))
        return stamps is not None and tree.stamp(name) in (None, *stamps)

    def changed_files(self, build: Build, spec: EnvironmentSpec) -> list[str]:
        tree, inputs = self.tree(build.tree, spec.recipe.build_ignore), build.inputs
        changed = [
            name
            for name, stamp in inputs.stamps.items()
            if not tree.has_times(name, inputs.times.get(name)) and tree.stamp(name) != stamp
        ]
        packed, left_out = set(inputs.packed), set(inputs.left_out)
        for name in (tree.names if inputs.runs_code else tree.forced) - inputs.stamps.keys():
            is_packed = name not in left_out and not packed.isdisjoint(folders_of(name))
            if (is_packed or tree.counts(name, build.editable)) and tree.stamp(name):
                changed.append(name)
        return sorted(
            name for name in changed if not (tree.is_ignored(name) or self.is_output(tree, name))
        )

    def why_stale(self, tree: Path, folder: Path, spec: EnvironmentSpec) -> str | None:
        """Why the build in `folder` is not what the tree would give now."""
        what = "the project" if tree == self._root else files.relative(tree, self._root)
        if not (build := Build.read(folder)):
            return f"the last build of {what} is gone"
        if changed := self.changed_files(build, spec):
            return f"the contents of {what} changed ({sources.some(changed)})"
        if changed := changed_settings(build, spec):
            return f"{sources.some(changed)} changed"
        if changed := self.foreign_files(build, spec):
            return f"{sources.some(changed)} in {what} is missing or from another build"
        return None

    def foreign_files(self, build: Build, spec: EnvironmentSpec) -> list[str]:
        """The files that an editable build needs in the tree, where another's or none are."""
        tree = self.tree(build.tree, spec.recipe.build_ignore)
        names = [name for name, stamp in build.in_tree.items() if tree.stamp(name) != stamp]
        # Each Python's build writes an abi3 library anew, and any of them will do.
        for other in builds_of(build.tree, self._root) if names else ():
            if other.is_built_like(build) and not self.changed_files(other, spec):
                names = [one for one in names if tree.stamp(one) != other.in_tree.get(one, "")]
        return names


def _changed_variables(build: Build, spec: EnvironmentSpec) -> list[str]:
    if not build.inputs.runs_code:
        return []
    then = build.inputs.variables
    now = variables.of_a_build(spec.uv.environ, build.inputs.named_variables)
    return sorted(name for name in {*then, *now} if then.get(name) != now.get(name))


def has_settings(build: Build, spec: EnvironmentSpec) -> bool:
    return build.settings == spec.build_settings and not _changed_variables(build, spec)


def changed_settings(build: Build, spec: EnvironmentSpec) -> list[str]:
    """What the spec, or the caller's variables, would do differently."""
    if (build.settings, build.tools) != (spec.build_settings, spec.build_tools):
        return ["the build's settings"]
    return _changed_variables(build, spec)
