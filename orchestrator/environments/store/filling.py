"""Fill an environment in three steps: install dependencies, build source trees, install those."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from orchestrator import files
from orchestrator.environments.builds.builder import Builder, metadata_of
from orchestrator.environments.builds.wheels import Attempts, Build
from orchestrator.environments.locks import pylock
from orchestrator.environments.spec import layout, sources
from orchestrator.environments.spec.fingerprints import local_indexes
from orchestrator.environments.spec.layout import Distribution
from orchestrator.environments.spec.recipe import Local, Recipe, normal_name
from orchestrator.environments.spec.urls import url_of_origin, without_credentials
from orchestrator.environments.spec.wheel_tags import best_wheels
from orchestrator.environments.store.checking import check_lock, check_requirements
from orchestrator.environments.store.manifest import Manifest
from orchestrator.environments.uv import bytecode, interpreters, layer, toolkit
from orchestrator.environments.uv.installer import Installer
from orchestrator.environments.uv.interpreters import Interpreter
from orchestrator.environments.uv.outlines import Outlines, write_toml
from orchestrator.errors import CannotRun
from orchestrator.matrix.files import read_pyproject
from orchestrator.matrix.kinds import Table

_NAME_AT_URL = re.compile(r"([\w.-]+)\s*(?:\[.*?\])?\s*@\s*(?!file:)[\w+]+://")


class Filler:
    """Creates one environment, or brings its local packages up to date."""

    def __init__(self, installer: Installer, attempts: Attempts) -> None:
        self._installer, self._attempts = installer, attempts
        self._spec, self._folder, self._tools = installer
        self._recipe, self._root = self._spec.recipe, self._tools.root
        self._refreshed = set() if self._recipe.lock else self._recipe.refreshed
        self._builds: dict[str, Build] = {}  # those that are installed, by name
        self._built: dict[Path, Build] = {}  # by tree
        # Taken first, so that a wheel that is replaced meanwhile is stale.
        archives = (local.path for local in self._recipe.local)
        self._archive_stamps = {path: sources.stamp(path) for path in archives}

    def create(self) -> None:
        """Build the environment from nothing, in place of any that is there."""
        recipe, folder = self._recipe, self._folder
        if below := recipe.below:
            interpreter = Interpreter(below.executable, below.version, below.free_threaded)
        else:
            interpreter = interpreters.obtain(recipe.python, self._tools, recipe.interpreter)
        if folder.exists():
            (folder / layout.MANIFEST).unlink(missing_ok=True)
            files.remove_tree(folder)
        folder.mkdir()
        (folder / layout.OWNER).write_bytes(os.fsencode(self._root))
        files.mark_in_use(folder)
        self._installer.create(interpreter.executable)
        at_urls = map(_NAME_AT_URL.match, (*recipe.specifiers, *recipe.lines_in_files))
        fetched = {normal_name(found[1]) for found in at_urls if found}
        builder = Builder(self._installer, interpreter.executable, self._attempts)
        fetched |= self._wheels_in_folders().difference(below.packages if below else ())
        self._fill(builder, fetched | self._refreshed, is_new=True)
        bytecode.provide(folder, interpreter, self._tools, not self._spec.uv.refuses_bytecode)
        self._finish(interpreter.executable)

    def update(self, old: Manifest, stale: Collection[str]) -> None:
        """Replace the stale local packages, and those of `refresh`. The rest stays if it can."""
        builder = Builder(self._installer, old.base, self._attempts)
        fetched = self._refreshed | (old.archives.keys() & stale)
        trees = {dist.name: dist.local for dist in self._installed() if dist.local and dist.is_tree}
        has_outlines = any(tree.path.is_relative_to(self._folder) for tree in trees.values())
        if fetched or has_outlines:  # which an update that failed may have left
            self._fill(builder, fetched, is_new=False)
        else:
            for name, (_, folder) in old.trees.items():
                if name not in stale and (build := Build.read(Path(folder))):
                    self._builds[name] = build
            self._install_trees(builder, {name: trees[name] for name in old.trees})
        if self._needs() == old.needs:
            self._finish(old.base)
        else:
            self.create()

    def _fill(self, builder: Builder, fetched: set[str], is_new: bool) -> None:
        """Take the three steps, and again if a tree's requirements were known only once built."""
        folder = self._folder / "orchestrator-outlines"
        describe = functools.partial(self._metadata, builder)
        for is_last in (False, True):
            outlines = Outlines(folder, self._spec, builder.interpreter, describe)
            self._builds = {}
            _install_dependencies(self._installer, outlines, fetched)
            # uv may have taken from its cache what it only heard of through another package.
            direct = {dist.name for dist in self._installed() if dist.origin and not dist.local}
            if is_new and direct - fetched and not self._recipe.lock:
                fetched = fetched | direct
                _install_dependencies(self._installer, outlines, fetched)
            trees = self._trees_needed(outlines)
            self._install_trees(builder, trees)
            if is_last or outlines.guessed.isdisjoint(tree.path for tree in trees.values()):
                return

    def _metadata(self, builder: Builder, local: Local, name: str) -> str | None:
        """Return what a tree's backend says it requires, if that can be asked by now."""
        if local.path in self._built:
            return metadata_of(self._built[local.path])
        if builder.needs_the_cell(name):
            return None
        if local in (named.source for named in self._recipe.local):
            return metadata_of(self._build(builder, local, name))
        try:  # the cell may turn out not to need this tree
            return builder.metadata(local, name)
        except CannotRun:
            return None

    def _trees_needed(self, outlines: Outlines) -> dict[str, Local]:
        """Return the trees that were installed as outlines or by uv, the required ones first."""
        installed = self._installed()
        paths = {dist.local.path: (dist.name, dist.local) for dist in installed if dist.local}
        trees = {name: local for name, local in paths.values() if local.path.is_dir()}
        for outline, local in reversed(outlines.trees.items()):
            if outline in paths:
                name, _ = paths[outline]
                del trees[name]  # so that it moves to the end
                trees[name] = local
        return trees

    def _build(self, builder: Builder, local: Local, name: str) -> Build:
        cell = self._recipe.below.versions if self._recipe.below else {}
        cell |= {dist.name: dist.version for dist in self._installed() if not dist.is_tree}
        if not self._spec.uv.isolates(name):
            unversioned = self._wheels_in_folders()  # whose files may change under one version
            for dist in self._installed():
                if dist.name in cell and (dist.origin or dist.name in unversioned):
                    cell[dist.name] = dist.digest()
            cell |= {other: build.digest for other, build in self._builds.items()}
        anew = self._recipe.refresh_all or name in self._refreshed
        self._built[local.path] = builder.build(local, name, cell, anew)
        return self._built[local.path]

    def _install_trees(self, builder: Builder, trees: dict[str, Local]) -> None:
        """Build each tree and install its wheel. Those that need the others go last."""
        known, self._builds = self._builds, {}
        by_real_name = {}
        for name in sorted(trees, key=builder.needs_the_cell):
            build = None if builder.needs_the_cell(name) else known.get(name)
            build = build or self._build(builder, trees[name], name)
            real_name = normal_name(build.wheel.name.partition("-")[0])
            if real_name not in known or known[real_name].folder != build.folder:
                self._installer.install_wheel(build.wheel, real_name, trees[name])
            self._builds[real_name], by_real_name[real_name] = build, trees[name]
        # A file that has moved between two of them is removed with the old wheel that had it.
        for dist in self._installed() if len(trees) > 1 else ():
            build = self._builds.get(dist.name)
            if build and not all((dist.info.parent / path).exists() for path in dist.paths):
                self._installer.install_wheel(build.wheel, dist.name, by_real_name[dist.name])

    def _installed(self) -> Collection[Distribution]:
        return layout.distributions(self._folder).values()

    def _wheels_in_folders(self) -> set[str]:
        folders = local_indexes(self._recipe, self._spec.uv)
        wheels = (path for folder in folders for path in folder.glob("*.whl"))
        return {normal_name(wheel.name.partition("-")[0]) for wheel in wheels}

    def _needs(self) -> str:
        """Return the digest for `Manifest.needs`."""
        needs: dict[str, object] = {}
        for installed in self._installed():
            needs[installed.name] = [installed.needs]
            if local := installed.local:
                tool = read_pyproject(local.path / "pyproject.toml").get("tool", {})
                needs[installed.name] = [installed.needs, installed.version, tool.get("uv")]
        return sources.digest(needs)

    def _finish(self, base: str) -> None:
        """Check what was installed, and write the manifest that makes the folder count."""
        if self._recipe.below:
            layer.finish(self._folder, self._recipe.below, self._tools)
        installed, from_folders = self._installed(), self._wheels_in_folders()
        packages = {dist.name: dist.version for dist in installed}
        archives = {dist.name: local.path for dist in installed if (local := dist.local)}
        digests = {
            dist.name: build.digest if (build := self._builds.get(dist.name)) else dist.digest()
            for dist in installed
            if dist.origin or dist.name in from_folders
        }
        if not self._recipe.exact:  # a replay says what differs
            below = self._recipe.below.versions if self._recipe.below else {}
            check_requirements(self._recipe, self._root, self._folder, below | packages)
        if self._recipe.lock and not self._spec.uv.overrules_requirements:
            check_lock(self._recipe, self._folder, installed)
        notices = toolkit.differences(self._recipe, self._tools, packages)
        for name in sorted(self._refreshed - packages.keys()):
            notices.append(f"`refresh` names {name}, which this cell does not install")
        Manifest(
            base=base,
            interpreter=layout.interpreter_stamp(self._folder, base),
            info_folders=layout.info_folders(self._folder),
            needs=self._needs(),
            trees={name: [build.tree, str(build.folder)] for name, build in self._builds.items()},
            archives={
                name: [str(path), self._archive_stamps.get(path) or sources.stamp(path) or ""]
                for name, path in archives.items()
                if name not in self._builds
            },
            packages=packages,
            sources=dict(_direct_sources(installed, self._root)),
            builds=digests,
            notices=notices,
            installs="" if self._recipe.setup_of else layout.installs_digest(self._folder),
        ).write(self._folder)


def _direct_sources(installed: Collection[Distribution], root: Path) -> Iterator[tuple[str, str]]:
    """Yield each package that came from no index, with a `deps` entry that installs it."""
    for dist in installed:
        if local := dist.local:
            path = files.relative(local.path, root)
            path = path if os.path.isabs(path) else f"./{path}"
            yield dist.name, f"-e {path}" if local.editable else path
        elif url := url_of_origin(dist.origin):
            yield dist.name, f"{dist.name} @ {without_credentials(url)}"


def _install_dependencies(
    installer: Installer, outlines: Outlines, fetched: Collection[str]
) -> None:
    """Install the recipe or its lock. The `fetched` packages are not taken from uv's cache."""
    spec, recipe = installer.spec, installer.spec.recipe
    more = [f"--reinstall-package={name}" for name in sorted(fetched)]
    if not spec.is_offline:
        more += [f"--upgrade-package={name}" for name in recipe.refresh if not recipe.lock]
        more += ["--refresh"] if recipe.refresh_all else []
    try:
        if recipe.lock:
            _install_lock(installer, outlines, recipe.lock, more)
            if lines := outlines.under_test():
                args = ["--no-deps", *more, "--requirement=-"]
                installer.install(args, "\n".join(lines), is_resolved=True)
        else:
            resolve = functools.partial(_resolve, installer, outlines, more)
            toolkit.holding(recipe, installer.tools, resolve)
    except CannotRun as error:
        messages = list(map(outlines.in_real_terms, error.messages))
        if (lock := recipe.project_lock) and "No solution found" in str(error):
            messages.append(f"{lock.where} fixes versions; lock others, or set lock = false.")
        raise CannotRun(*messages) from None


def _resolve(installer: Installer, outlines: Outlines, more: Sequence[str], recipe: Recipe) -> None:
    """Resolve and install a recipe that has no lock. `more` holds more of uv's options."""
    listings, args, constraints = outlines.resolving_input(recipe)
    args += ["--no-deps"] if recipe.exact else []
    wanted = [*args, *(f"--requirement={listing}" for listing in listings)]
    if recipe.wheel_folder or not installer.spec.uv.not_isolated:
        installer.install(["--exact", *more, *wanted], constraints)
        return
    if recipe.below:  # which has what sdists are built against
        installer.install(["--exact", *more, *wanted], constraints, recipe.below.versions)
        return
    # Some sdists are built against the other packages. A lock says which, before any is built.
    lock, purpose = outlines.folder / "pylock.resolved.toml", "resolve the cell's packages"
    args += [option for option in more if not option.startswith("--reinstall")]
    try:
        installer.compile(lock, [*args, *listings], constraints, purpose)
    except CannotRun:  # an sdist may need those packages even to say what it requires
        _install_what_is_there(installer, outlines, recipe, wanted, constraints)
        installer.compile(lock, [*args, *listings], constraints, purpose)
    _install_lock(installer, outlines, lock, more, exact=True)


def _install_what_is_there(
    installer: Installer, outlines: Outlines, recipe: Recipe, wanted: list[str], constraints: str
) -> None:
    """Install as much as can be had without a build that is not isolated."""
    names = installer.spec.uv.not_isolated
    with contextlib.suppress(CannotRun):
        if "*" not in names:
            (outlines.folder / "later.txt").write_text("\n".join(names), encoding="utf-8")
            installer.install([*wanted, "--excludes", outlines.folder / "later.txt"], constraints)
            return
    for requirement in (*recipe.specifiers, *recipe.lines_in_files, *outlines.required):
        if not requirement.startswith("-"):
            args = ["--only-binary=:all:", "--constraint=-", requirement]
            with contextlib.suppress(CannotRun):
                installer.install(args, constraints)


def _install_lock(
    installer: Installer, outlines: Outlines, path: Path, more: Sequence[str], exact: bool = False
) -> None:
    """Install a pylock.toml. An sdist that is built against the other packages goes after them."""
    spec = installer.spec
    lock = outlines.lock(pylock.read_lock(path), path.parent)
    install = functools.partial(installer.install, is_resolved=True)
    if spec.recipe.wheel_folder:
        whole = write_toml(outlines.folder / "pylock.toml", lock)
        install([*more, "--no-deps", "--requirement=-"], pylock.as_requirements(whole))
        return
    packages = lock.get("packages", [])
    first = [p for p in packages if spec.uv.isolates(p["name"]) or _is_built(p, spec.recipe)]
    listing = write_toml(outlines.folder / "pylock.first.toml", {**lock, "packages": first})
    install([*more, *["--exact"] * exact, f"--requirement={listing}"])
    if first != packages:
        installed = layout.distributions(installer.folder).values()
        against = {package.name: package.version for package in installed if not package.local}
        later = [package for package in packages if package not in first]
        write_toml(listing, {**lock, "packages": later})
        install([*more, "--reinstall", f"--requirement={listing}"], against=against)


def _is_built(package: Table, recipe: Recipe) -> bool:
    """Tell whether a lock has a wheel of the package that fits, or an outline."""
    entries = filter(None, (*package.get("wheels", []), package.get("archive")))
    names = [pylock.file_name(entry.get("url") or entry["path"]) for entry in entries]
    return "directory" in package or bool(best_wheels(names, {"python": recipe.python}))
