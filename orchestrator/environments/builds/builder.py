"""Get a wheel of a source tree for a cell: one that is not stale, or else a new one."""

from __future__ import annotations

import contextlib
import os
import re
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

from filelock import FileLock

from orchestrator import files
from orchestrator.environments.builds import trees, wheels
from orchestrator.environments.builds.backend import Backend, compiler_cache
from orchestrator.environments.builds.trees import FOR_A_COMPILER, Stamps, Tree, differences
from orchestrator.environments.builds.wheels import Attempts, Build, InTree, Output, Survey
from orchestrator.environments.spec import layout, sources, variables
from orchestrator.environments.spec.recipe import Local
from orchestrator.environments.spec.requirement_files import requirement_name
from orchestrator.environments.uv.installer import Installer
from orchestrator.errors import CannotRun

_WHEELS_KEPT = 4  # for each build environment: enough to switch between branches
_LARGE_COPY = 200 << 20
_OUTSIDE = (
    "The build ran in a copy of the files that count. If it needs one that is missing there, "
    'name it with a `!`, as in build-ignore = ["!../include"].'
)
_BINARY = re.compile(r".*\.(so(\.\d+)*|pyd|dll|dylib|o|obj|a|lib|cubin|fatbin)")
_GENERATED_SOURCE = re.compile(r".*\.(c|cc|cpp|cxx|cu|h|hpp)")
_FOR_ONE_PYTHON = re.compile(r"(cpython-|cp)3\d+")


class Builder:
    """Builds source trees for the environment of `installer`."""

    def __init__(self, installer: Installer, interpreter: str, attempts: Attempts) -> None:
        self.installer, self.interpreter, self._attempts = installer, interpreter, attempts
        self._spec, self._root = installer.spec, installer.tools.root
        program = os.path.realpath(interpreter)
        self._interpreter_id = sources.digest([program, sources.written_at(program)])

    def needs_the_cell(self, name: str) -> bool:
        """Tell whether the package is built against the cell's own packages."""
        extra = self._spec.uv.extra_build_requirements(name)
        return not self._spec.uv.isolates(name) or any(matches for _, matches in extra)

    def build(self, local: Local, name: str, cell: Mapping[str, str], anew: bool = False) -> Build:
        """Return a build of the tree as it is now. With `anew`, only one of this run will do.

        `cell` holds the versions of the packages that it may be built against.
        """
        with self._backend(local, name, cell) as backend:
            survey, earlier = Survey(self._root), wheels.builds_in(backend.folder)
            usable = (old for old in earlier if not anew or old.folder in self._attempts.made)
            fresh = (b for b in usable if not survey.why_stale(local.path, b.folder, self._spec))
            if not (build := next(fresh, None)):
                if failure := self._attempts.failed.get(backend.folder):
                    raise CannotRun(*failure.messages)
                needed_all = bool(earlier) and earlier[0].whole
                try:
                    build = self._build(backend, whole=needed_all and not anew)
                except CannotRun as error:
                    self._attempts.failed[backend.folder] = error
                    raise
                build.write()
                self._attempts.made.add(build.folder)
                self._suggest_a_compiler_cache(build)
            self._note_use(build, earlier)
            return build

    def metadata(self, local: Local, name: str) -> str:
        """Ask the backend, in a copy, for the tree's METADATA."""
        with (
            self._backend(local._replace(editable=False), name) as backend,
            tempfile.TemporaryDirectory(prefix="orchestrator-") as output,
        ):
            place, _ = self._listing(local.path, whole=True).copy(backend.folder / "copy")
            return _with_real_paths(backend.metadata(place, Path(output)), place, local.path)

    def requirements(self, local: Local, name: str) -> list[str]:
        """Return what an isolated build needs, with what its backend asks for as it runs."""
        if not self._spec.uv.isolates(name):
            return []
        with self._backend(local, name) as backend:
            place, _ = self._listing(local.path, whole=True).copy(backend.folder / "copy")
            return backend.requirements(place)

    @contextlib.contextmanager
    def _backend(
        self, local: Local, name: str, cell: Mapping[str, str] | None = None
    ) -> Iterator[Backend]:
        """Lock the tree and yield its backend. Cells that build it alike share one folder."""
        spec, against = self._spec, self._against(name, cell)
        alike = [local.editable, self._interpreter_id, spec.build_settings, spec.build_tools]
        alike += [spec.recipe.build_ignore, against]
        key = f"{sources.digest(str(local.path))}-{sources.digest(alike)}"
        files.state_folder(self._root, "builds")
        with FileLock(trees.file_about(local.path, self._root, "lock")):
            folder = files.state_folder(self._root, "builds", key)
            (folder / ".gitignore").touch()  # hatchling reads the nearest, and ours ignores all
            # It also drops all of a project's patterns if one matches the path of the copy, as
            # `.orchestrator/` does. It reads this file after them.
            (folder / ".hgignore").write_text(f"syntax: glob\n!**/{key}/copy/**/*\n")
            (folder / "pyvenv.cfg").touch()  # keeps pytest and linters out of the copy
            yield Backend(local, name, folder, self.installer, self.interpreter, against)

    def _against(self, name: str, cell: Mapping[str, str] | None) -> list[str]:
        """Return the `against` of a `Backend`. With no `cell`, nothing is pinned."""
        extra = self._spec.uv.extra_build_requirements(name)
        if cell is None:
            return [requirement for requirement, _ in extra]
        if not self._spec.uv.isolates(name):
            return [f"{other}=={cell[other]}" for other in sorted(cell) if other != name]
        against = []
        for requirement, matches_runtime in extra:
            needed = requirement_name(requirement)
            if matches_runtime and needed not in cell:
                raise CannotRun(
                    f"match-runtime: {name} is built against {needed}, which the cell does not "
                    "install; add it to `deps`"
                )
            against.append(f"{needed}=={cell[needed]}" if matches_runtime else requirement)
        return against

    def _build(self, backend: Backend, whole: bool) -> Build:
        """Build a wheel. With `whole`, tests and documents count for it too."""
        local, folder = backend.local, backend.folder
        tree, place = self._listing(local.path, whole), local.path
        stamps: Stamps = {}
        if not local.editable:
            self._mention_a_large_copy(tree)
            generated = InTree.read(local.path, self._root).outputs
            place, stamps = tree.copy(folder / "copy", generated)
        named = variables.named_by_a_build(place, stamps or tree.files)
        values = variables.of_a_build(self._spec.uv.environ, named)
        build = Build(
            folder=folder / f"wheel-{os.urandom(4).hex()}",
            tree=str(local.path),
            place=str(place),
            whole=whole,
            stamps=stamps,
            history=sources.digest(tree.history()),
            named_variables=named,
            variables=values,
            flags=sources.digest([self._spec.build_settings, backend.against, values]),
        )
        if local.editable:
            return self._build_in_tree(build, backend, tree)
        try:
            backend.build(place, build.folder, build.flags)
        except CannotRun as error:
            if whole or not self._may_lack_files(tree, stamps, folder):
                is_missing = re.search("No such file|not exist|not found", str(error))
                raise CannotRun(*error.messages, *[_OUTSIDE] * bool(is_missing)) from None
            build = self._build(backend, whole=True)
            self.installer.tools.say(
                "the build needs files that were left out, so all tests and documents now "
                "count for it; name those files with `!` in `build-ignore` to build less often"
            )
        return build

    def _build_in_tree(self, build: Build, backend: Backend, tree: Tree) -> Build:
        """Make an editable build in the user's tree, and record that tree's state afterwards.

        Raises CannotRun if the cell would use compiled files that another builds differently.
        """
        root, settings = self._root, self._spec.build_settings
        mine = Output(0, str(build.folder), build.flags, settings, self._interpreter_id)
        state, stamps = InTree.read(tree.path, root), tree.stamps()
        for name, output in _foreign(state, _dates(tree), mine):
            if wheels.is_in_use(Path(output.build), but_for=self.installer.folder):
                raise CannotRun(
                    f"{tree.path.name} is editable, and a running cell that builds it differently "
                    f"keeps {name} in the same source tree; "
                    'set package = "wheel" for one of them, or run them one after the other'
                )
        still_fresh = [] if state.changes(stamps, root) else state.builds  # other cells' builds
        # A file that changes meanwhile is the backend's output, or the user's edit. Unless it is
        # plainly output, only a call during which it stays the same is known to have seen it.
        for _ in range(2):
            state._replace(builds=[]).write(root)
            dates_before, stamps_before = _dates(tree), stamps
            try:
                if build.folder.exists():
                    files.remove_tree(build.folder)
                backend.build(tree.path, build.folder, build.flags)
            finally:
                tree = self._listing(tree.path, build.whole)
                dates, stamps = _dates(tree), tree.stamps()
                written = {name for name in dates if dates[name] != dates_before.get(name)}
                plain = {n for n in written if _BINARY.fullmatch(n) or tree.is_ignored_by_git(n)}
                new_or_known = (written - dates_before.keys()) | (written & state.outputs.keys())
                for name in plain | new_or_known:
                    if (old := state.outputs.get(name)) and old.flags != mine.flags:
                        is_changed = name not in stamps or stamps[name] != stamps_before.get(name)
                        still_fresh = [] if is_changed else still_fresh
                    state.outputs[name] = mine._replace(date=dates[name])
                state._replace(builds=[]).write(root)
            if not (unsettled := set(differences(stamps_before, stamps)) - plain):
                break
            still_fresh = []
        if kept := sorted(name for name, _ in _foreign(state, dates, mine)):
            raise CannotRun(
                f"{tree.path.name} is editable, and its backend kept {sources.some(kept)} from a "
                'build with other flags; set package = "wheel", or delete what that build made'
            )
        # A file that never settles gets a stamp that cannot match, so the next run builds again.
        left = {name: stamp for name, stamp in stamps.items() if name not in unsettled}
        left |= dict.fromkeys(unsettled, "unsettled")
        state._replace(stamps=left, builds=[*still_fresh, str(build.folder)]).write(root)
        inputs = {name: stamp for name, stamp in stamps.items() if name not in state.outputs}
        return build._replace(stamps=inputs)

    def _may_lack_files(self, tree: Tree, stamps: Stamps, folder: Path) -> bool:
        """Tell whether a build that failed deserves a second try, with what was left out."""
        for last in wheels.builds_in(folder)[:1]:  # or each error in C would be compiled twice
            changed = differences(last.stamps, stamps)
            if changed and all(FOR_A_COMPILER.fullmatch(Path(name).name) for name in changed):
                return False
        return tree.files < self._listing(tree.path, whole=True).files

    def _listing(self, tree: Path, whole: bool) -> Tree:
        return Tree(tree, self._root, self._spec.recipe.build_ignore, whole)

    def _mention_a_large_copy(self, tree: Tree) -> None:
        sizes: Counter[str] = Counter()
        for name in tree.files:
            with contextlib.suppress(OSError):
                top = re.sub(r"(?<!\.\.)/.*", "", name)
                sizes[top] += os.path.getsize(tree.absolute(name))
        for name, size in sizes.most_common(1):
            if size >= _LARGE_COPY:
                self.installer.tools.say(
                    f"each build copies {size >> 20} MiB of "
                    f"{files.relative(tree.absolute(name), self._root)}; "
                    "if it can do without, name that in `build-ignore`"
                )

    def _suggest_a_compiler_cache(self, build: Build) -> None:
        is_compiled = not build.wheel.name.endswith("-any.whl")
        mark = trees.builds_folder(self._root) / "suggested.ccache"
        if is_compiled and not (mark.exists() or compiler_cache(self._spec.uv.environ)):
            mark.touch()
            self.installer.tools.say("with ccache on PATH, a build compiles only what changed")

    def _note_use(self, build: Build, earlier: list[Build]) -> None:
        """Record that this environment has the build, and drop the oldest that none has."""
        mark = wheels.USER + self.installer.folder.name
        for old in earlier:
            (old.folder / mark).unlink(missing_ok=True)
        (build.folder / mark).write_bytes(os.fsencode(self.installer.folder))
        os.utime(build.folder / wheels.DESCRIPTION)
        for old in [old for old in earlier if old.folder != build.folder][_WHEELS_KEPT - 1 :]:
            if not any(old.folder.glob(f"{wheels.USER}*")):
                files.remove_tree(old.folder)


def metadata_of(build: Build) -> str:
    text = layout.metadata_of_wheel(build.wheel)
    return _with_real_paths(text, Path(build.place), Path(build.tree))


def _with_real_paths(metadata: str, place: Path, tree: Path) -> str:
    """Point a requirement on a folder, which a backend resolved in the copy, at the real one."""
    while place.name == tree.name and place.parent.name == tree.parent.name != "":
        place, tree = place.parent, tree.parent
    return metadata.replace(place.parent.as_uri(), tree.parent.as_uri().removesuffix("/"))


def _dates(tree: Tree) -> dict[str, int]:
    """Return the date of each file that counts, and of each in `build`, which backends keep."""
    kept = (
        Path(folder, name) for folder, _, names in os.walk(tree.path / "build") for name in names
    )
    dates = {}
    for name in (*tree.files, *(files.relative(path, tree.path) for path in kept)):
        with contextlib.suppress(OSError):
            dates[name] = os.stat(f"{tree.path}/{name}").st_mtime_ns
    return dates


def _foreign(state: InTree, dates: dict[str, int], mine: Output) -> Iterator[tuple[str, Output]]:
    """Yield the compiled files in the tree that this cell would use, and builds differently."""
    for name, output in state.outputs.items():
        is_shared = output.interpreter == mine.interpreter or not _FOR_ONE_PYTHON.search(name)
        is_other_binary = _BINARY.fullmatch(name) and output.flags != mine.flags
        is_other_source = _GENERATED_SOURCE.fullmatch(name) and output.settings != mine.settings
        if is_shared and (is_other_binary or is_other_source) and dates.get(name) == output.date:
            yield name, output
