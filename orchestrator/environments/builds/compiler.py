"""Put local source trees into an environment, building only what no cell has built yet."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from orchestrator import files
from orchestrator.environments.builds import isolation, packing, quick_build, stand_ins, wheels
from orchestrator.environments.builds.attempts import Attempts
from orchestrator.environments.builds.inputs import Watch
from orchestrator.environments.builds.installer import Installer
from orchestrator.environments.builds.trees import FOR_A_COMPILER, LIBRARY, SCRATCH_PREFIX, Tree
from orchestrator.environments.builds.wheels import Build, Survey, builds_folder, builds_of
from orchestrator.environments.spec import layout, sources
from orchestrator.environments.spec.layout import Distribution
from orchestrator.environments.spec.recipe import Local
from orchestrator.environments.uv import bytecode
from orchestrator.errors import CannotRun

_BUILDS_KEPT = 4  # for each tree, interpreter and settings: enough to switch between branches
_STAMPS_KEPT = 32
_USER = "user-"  # a file in a build's folder, which holds the path of an environment that has it


def source_lock(root: Path) -> FileLock:
    """Builds write into their source tree, so they take turns."""
    return FileLock(files.state_folder(root) / "source.lock")


def _users(build: Build) -> list[Path]:
    return [Path(os.fsdecode(mark.read_bytes())) for mark in build.folder.glob(f"{_USER}*")]


def is_installed(build: Build) -> bool:
    return any((folder / layout.MANIFEST).exists() for folder in _users(build))


class Compiler:
    """Serves one environment, inside `turn`."""

    def __init__(self, installer: Installer, interpreter: str, attempts: Attempts) -> None:
        self._installer = installer
        self._spec, self._folder, self._root = (
            installer.spec,
            installer.folder,
            installer.tools.root,
        )
        program = os.path.realpath(interpreter)
        self._interpreter = sources.digest([program, sources.stamp(Path(program))])
        self._made, self._failed = attempts
        self._scratch = SCRATCH_PREFIX + os.urandom(4).hex()
        self._placed: dict[str, tuple[Build, object]] = {}  # with the time of the package's RECORD

    @contextlib.contextmanager
    def turn(self, trees: Collection[Local]) -> Iterator[None]:
        if not trees:
            yield
            return
        with source_lock(self._root):
            # setuptools packs whatever an earlier build left in build/, deleted modules included.
            settings = self._installer.setuptools_settings
            settings.write_text(f"[build]\nbuild_base = {self._scratch}\n")
            try:
                yield
            finally:
                settings.unlink()
                installed = (one.local for one in layout.distributions(self._folder).values())
                for local in filter(None, (*trees, *installed)):
                    shutil.rmtree(local.path / self._scratch, ignore_errors=True)

    def build_of(self, installed: Distribution) -> Build | None:
        """The build that this compiler put there, unless uv has replaced it since."""
        build, written = self._placed.get(installed.name, (None, None))
        return build if written == sources.written_at(installed.info / "RECORD") else None

    def was_just_made(self, build: Build) -> bool:
        return build.folder in self._made

    def put(self, local: Local, name: str, *, anew: bool) -> None:
        if build := self.find(local, anew=anew):
            self.place(build)
            return
        attempt = (local, self._interpreter, self._spec.build_settings, self._spec.build_tools)
        if attempt in self._failed:
            raise CannotRun(*self._failed[attempt].messages)
        try:
            if anew or not self._build_quickly(local, name):
                with self.watching([local]):
                    arguments = ["--no-deps", f"--reinstall-package={name}", *local.arguments()]
                    self._installer.install(arguments)
        except CannotRun as error:
            self._failed[attempt] = error
            raise

    def _build_quickly(self, local: Local, name: str) -> bool:
        """False if there is no environment for it, or the build may have failed because of it."""
        kept = quick_build.usable_environment(self._like_mine(local), self._spec, self._root)
        if not kept:
            return False
        try:
            with self.watching([local], kept):
                quick_build.build_in(kept, local, name, self._installer)
        except CannotRun:
            if quick_build.is_sound(kept):
                raise
            return False
        return True

    def _like_mine(self, local: Local) -> list[Build]:
        mine = (local.editable, self._interpreter)
        known = builds_of(local.path, self._root)
        return [build for build in known if (build.editable, build.interpreter) == mine]

    def find(self, local: Local, *, anew: bool) -> Build | None:
        """A build that is as good as a new one. With `anew`, only one of this run is."""
        survey, spec = Survey(self._root), self._spec
        patchable: tuple[Build, list[str]] | None = None
        for build in self._like_mine(local):
            if (anew and not self.was_just_made(build)) or any(
                wheels.changed_settings(build, spec)
            ):
                continue
            if not all(map(LIBRARY.fullmatch, survey.foreign_files(build, spec))):
                continue  # only libraries are put back: any other file may be someone's work
            changed = survey.changed_files(build, spec)
            if not changed:
                return build
            if all(one in build.inputs.copies and (local.path / one).is_file() for one in changed):
                patchable = patchable or (build, changed)
        return self._with_new_copies(*patchable) if patchable else None

    def _new_folder(self, tree: Path) -> Path:
        name = f"{sources.digest(str(tree))}-{os.urandom(4).hex()}"
        return files.state_folder(self._root, builds_folder(self._root).name, name)

    def _with_new_copies(self, old: Build, names: list[str]) -> Build:
        """Tests that ship in the wheel need no compiler."""
        stamps = {name: sources.stamp(old.tree / name) for name in names}
        contents = {old.inputs.copies[name]: (old.tree / name).read_bytes() for name in names}
        inputs = old.inputs._replace(stamps=old.inputs.stamps | stamps)
        build = old._replace(folder=self._new_folder(old.tree), inputs=inputs)
        packing.repack(next(old.folder.glob("*.whl")), contents, build.folder)
        _copy_libraries(old.in_tree, old.folder / "tree", build.folder / "tree")
        build.write()
        return build

    def place(self, build: Build) -> None:
        foreign = Survey(self._root).foreign_files(build, self._spec)
        for other in self._others_in_use(build.tree):
            if not other.is_built_like(build) and other.in_tree.keys() & foreign:
                raise _clash(other)
        self._sweep(Local(build.tree, editable=build.editable), keep=build.in_tree)
        _copy_libraries(foreign, build.folder / "tree", build.tree)
        wheel = next(build.folder.glob("*.whl"))
        self._installer.install_wheel(build.name, wheel, build.installer_files)
        self._note(build, layout.distributions(self._folder)[build.name])

    @contextlib.contextmanager
    def watching(self, trees: Collection[Local], kept: Path | None = None) -> Iterator[None]:
        """Around a command that builds these trees, isolated or in `kept`. Keeps their wheels."""
        for local in trees:
            for other in self._others_in_use(local.path) if local.editable else ():
                is_rival = other.interpreter == self._interpreter and other.libraries
                if is_rival and not wheels.has_settings(other, self._spec):
                    raise _clash(other)
        swept = [one for local in trees for one in self._sweep(local)]
        for local in trees:
            wheels.touch_restored_sources(self._tree(local), self._root)
        survey, tools = Survey(self._root), self._installer.tools
        watches = {one: Watch(self._tree(one), one.editable, survey, tools) for one in trees}
        environments = {one: kept or quick_build.new_environment(self._root) for one in trees}
        to_copy = {one.path: environments[one] for one in trees if watches[one].runs_code}
        try:
            with self._stand_ins(trees), isolation.copying({} if kept else to_copy):
                yield
        except CannotRun:
            for build, name in swept:  # so that `--no-build` still has the last build
                _copy_libraries({name} & build.in_tree.keys(), build.folder / "tree", build.tree)
            raise
        finally:
            after = {local: self._tree(local) for local in trees}
            outputs = {local: watches[local].outputs(after[local]) for local in trees}
            self._remember({after[local]: outputs[local] for local in trees})
        for installed in layout.distributions(self._folder).values():
            if (source := installed.local) in watches:
                tree, written = after[source], outputs[source]
                build = self._pack(installed, source, watches[source], tree, written)
                build = build._replace(environment=environments[source].name)
                self._keep(build, installed, tree, written)
        if trees:
            quick_build.drop_unused(self._root)

    def _stand_ins(self, trees: Collection[Local]) -> contextlib.AbstractContextManager[None]:
        environ = self._spec.uv.environ
        if not trees or not all(stand_ins.suit(local.path, environ) for local in trees):
            return contextlib.nullcontext()
        if self._spec.recipe.refresh_all:
            stand_ins.forget_objects(self._root)
        return stand_ins.placed(self._installer.compiler_stand_ins, self._root, environ)

    def _tree(self, local: Local) -> Tree:
        return Tree(local.path, self._root, self._spec.recipe.build_ignore)

    def _others_in_use(self, tree: Path) -> Iterator[Build]:
        for build in builds_of(tree, self._root):
            others = (one for one in _users(build) if one != self._folder)
            if build.in_tree and any(map(files.is_in_use, others)):
                yield build

    def _sweep(self, local: Local, keep: Collection[str] = ()) -> list[tuple[Build, str]]:
        """Delete the libraries of earlier builds, which a build or an import could pick up."""
        survey, tree = Survey(self._root), self._tree(local)
        needed = {one for other in self._others_in_use(local.path) for one in other.in_tree.items()}
        swept = []
        for build in self._like_mine(local):
            for name in build.libraries:
                is_free = name not in keep and (name, tree.stamp(name)) not in needed
                if is_free and (local.path / name).exists() and survey.is_output(tree, name):
                    (local.path / name).unlink()
                    swept.append((build, name))
        return swept

    def _remember(self, outputs: dict[Tree, set[str]]) -> None:
        if not any(outputs.values()):
            return
        known = Survey(self._root).outputs
        for tree, names in outputs.items():
            for name in names:
                path = os.path.normpath(tree.path / name)
                stamps = dict.fromkeys([tree.stamp(name), *known.get(path, [])])
                known[path] = list(stamps)[:_STAMPS_KEPT]
        builds_folder(self._root).mkdir(exist_ok=True)
        files.write_json(builds_folder(self._root) / wheels.OUTPUTS, known)

    def _pack(
        self, installed: Distribution, local: Local, watch: Watch, after: Tree, outputs: set[str]
    ) -> Build:
        folder, spec = self._new_folder(local.path), self._spec
        wheel = packing.pack(installed, self._folder, folder, layout.python_in(self._folder))
        needed = (n for n in outputs if not (after.is_incidental(n) or FOR_A_COMPILER.fullmatch(n)))
        return Build(
            folder=folder,
            tree=local.path,
            name=installed.name,
            editable=local.editable,
            interpreter=self._interpreter,
            settings=spec.build_settings,
            tools=spec.build_tools,
            inputs=watch.inputs(after, outputs, wheel, spec.uv.environ),
            libraries=sorted(filter(LIBRARY.fullmatch, outputs)),
            in_tree={name: after.stamp(name) for name in needed if local.editable},
            installer_files=packing.installer_files(installed),
        )

    def _keep(self, build: Build, installed: Distribution, after: Tree, outputs: set[str]) -> None:
        _copy_libraries(build.in_tree, build.tree, build.folder / "tree")
        build.write()
        self._made.add(build.folder)
        bytecode.forget(installed, installed.paths)
        for other in self._others_in_use(build.tree):
            lost = [n for n in outputs & other.in_tree.keys() if after.stamp(n) != other.in_tree[n]]
            if lost and not other.is_built_like(build):
                _copy_libraries(lost, other.folder / "tree", build.tree)
                if build.editable:
                    raise _clash(other)
        self._note(build, installed)

    def _note(self, build: Build, installed: Distribution) -> None:
        """Record that this environment has the build, and drop the oldest that none has."""
        self._placed[build.name] = build, sources.written_at(installed.info / "RECORD")
        mark = _USER + self._folder.name
        for other in builds_of(build.tree, self._root):
            (other.folder / mark).unlink(missing_ok=True)
        (build.folder / mark).write_bytes(os.fsencode(self._folder))
        os.utime(build.folder / wheels.DESCRIPTION)
        alike = self._like_mine(Local(build.tree, editable=build.editable))
        for old in [one for one in alike if one.settings == build.settings][_BUILDS_KEPT:]:
            if not is_installed(old):
                _discard(old.folder)


def _clash(other: Build) -> CannotRun:
    return CannotRun(
        f"{other.name} is editable, and a running cell that builds it differently keeps "
        f"{(other.libraries or [*other.in_tree])[0]} in the same source tree; "
        'set package = "wheel" for one of them, or run them one after the other'
    )


def _copy_libraries(names: Collection[str], source: Path, target: Path) -> None:
    for name in filter(LIBRARY.fullmatch, names):
        path = target / name
        path.parent.mkdir(parents=True, exist_ok=True)
        # Writing into a library that some process has loaded would crash that process.
        partial = path.with_name(SCRATCH_PREFIX + path.name)
        shutil.copy(source / name, partial)
        os.replace(partial, path)


def _discard(folder: Path) -> None:
    (folder / wheels.DESCRIPTION).unlink(missing_ok=True)
    files.remove_tree(folder)


def drop_unused(root: Path, caches_kept: Collection[Path | None]) -> None:
    """Delete the builds that no environment has, and the caches of a `build-env` that is gone."""
    with contextlib.suppress(Timeout), source_lock(root).acquire(blocking=False):
        for folder in builds_folder(root).glob("*-*"):
            build = Build.read(folder)
            if (
                folder.is_dir()
                and folder not in caches_kept
                and not (build and is_installed(build))
            ):
                _discard(folder)
        if not any(builds_folder(root).glob(f"*/{wheels.DESCRIPTION}")):
            stand_ins.forget_objects(root)
