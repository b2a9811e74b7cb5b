"""Build an environment with uv, or bring its local packages up to date."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TypeGuard

from orchestrator import files
from orchestrator.environments.builds.attempts import Attempts
from orchestrator.environments.builds.compiler import Compiler
from orchestrator.environments.builds.installer import Installer
from orchestrator.environments.builds.wheels import Build
from orchestrator.environments.spec import layout, sources
from orchestrator.environments.spec.fingerprints import local_indexes
from orchestrator.environments.spec.layout import Distribution
from orchestrator.environments.spec.local_packages import as_named_tree, expected_trees
from orchestrator.environments.spec.recipe import Local, Recipe, normal_name, resolving_input
from orchestrator.environments.spec.urls import url_of_origin, without_credentials
from orchestrator.environments.store.manifest import Manifest
from orchestrator.environments.uv import bytecode, interpreters, toolkit
from orchestrator.matrix.files import read_pyproject

_NAME_AT_URL = re.compile(r"([\w.-]+)\s*(?:\[.*?\])?\s*@\s*(?!file:)[\w+]+://")


class Builder:
    """Fills one environment."""

    def __init__(self, installer: Installer, attempts: Attempts) -> None:
        self._installer = installer
        self._spec, self._folder, self._tools = installer
        self._recipe, self._root = self._spec.recipe, self._tools.root
        self._attempts = attempts
        self._refreshed = (
            set() if self._recipe.lock else set(map(normal_name, self._recipe.refresh))
        )
        self._builds: dict[str, Build] = {}
        # Taken first, so that a wheel that is replaced meanwhile is stale.
        self._archive_stamps = {one.path: sources.stamp(one.path) for one in self._recipe.local}

    def create(self) -> None:
        recipe, folder = self._recipe, self._folder
        interpreter = interpreters.obtain(recipe.python, self._tools, recipe.interpreter)
        compiler = Compiler(self._installer, interpreter.executable, self._attempts)
        fetched = self._wheels_in_folders() | self._refreshed
        requirements = (*recipe.specifiers, *recipe.lines_in_files)
        fetched |= {normal_name(one[1]) for one in map(_NAME_AT_URL.match, requirements) if one}
        trees, anew = expected_trees(recipe, self._root), recipe.refresh_all
        for _ in range(2):
            self._start_empty(interpreter.executable)
            self._install(compiler, trees, fetched, anew=anew)
            resolved_with = self._needs()
            # uv may have taken from its cache what it only heard of through another package.
            direct = {one.name for one in self._installed() if self._is_fetched_directly(one)}
            if direct - fetched:
                fetched |= direct
                self._install(compiler, trees, fetched, anew=anew)
            self._settle(compiler, anew=anew)
            if self._needs() == resolved_with:
                break
            trees |= {one.local: one.name for one in self._installed() if _is_tree(one.local)}
            anew = True
        bytecode.compile_packages(folder, interpreter, self._tools)
        self._describe(interpreter.executable).write(folder)

    def update(self, old: Manifest, stale: Collection[str]) -> None:
        """Replace the stale local packages, and those of `refresh`. The rest stays if it can."""
        compiler = Compiler(self._installer, old.base, self._attempts)
        fetched = self._refreshed | (old.archives.keys() & stale)
        if fetched:
            trees = {one.local: one.name for one in self._installed() if _is_tree(one.local)}
            self._install(compiler, trees, fetched, anew=False)
        else:
            fresh = {n: Build.read(Path(one[1])) for n, one in old.trees.items() if n not in stale}
            self._builds = {name: build for name, build in fresh.items() if build}
        self._settle(compiler, anew=False)
        if self._needs() == old.needs:
            self._describe(old.base).write(self._folder)
        else:
            self.create()

    def _start_empty(self, python: str) -> None:
        folder = self._folder
        if folder.exists():
            (folder / layout.MANIFEST).unlink(missing_ok=True)
            files.remove_tree(folder)
        folder.mkdir()
        (folder / layout.OWNER).write_bytes(os.fsencode(self._root))
        files.mark_in_use(folder)
        self._builds = {}
        create = ["venv", "--no-project", "--allow-existing", "--python", python]
        self._tools.uv([*create, folder], "create the environment")

    def _installed(self) -> Collection[Distribution]:
        return layout.distributions(self._folder).values()

    def _wheels_in_folders(self) -> set[str]:
        folders = local_indexes(self._recipe, self._spec.uv)
        names = (path.name.partition("-")[0] for one in folders for path in one.glob("*.whl"))
        return set(map(normal_name, names))

    def _is_fetched_directly(self, installed: Distribution) -> bool:
        """From a URL, whose contents may change. uv sees a local archive change by itself."""
        return bool(installed.origin) and not installed.local and not self._recipe.lock

    def _install(
        self, compiler: Compiler, trees: dict[Local, str], fetched: set[str], *, anew: bool
    ) -> None:
        """Resolve and install. A tree that has a build gets that first, and uv leaves it alone."""
        recipe, spec = self._recipe, self._spec
        args = [f"--reinstall-package={name}" for name in sorted(fetched)]
        if not spec.is_offline:
            args += [f"--upgrade-package={name}" for name in sorted(self._refreshed)]
            args += ["--refresh"] if recipe.refresh_all else []
        named = {
            one.source for one in (*recipe.local, *(recipe.local_in_files if recipe.lock else ()))
        }
        with compiler.turn(trees):
            to_build = []
            for local, name in trees.items():
                # uv keeps what a tree requires until pyproject.toml or setup.py is written.
                may_need_more = bool(sources.dependency_files(local.path))
                must_build = anew or name in self._refreshed or not spec.uv.isolates_builds
                build = compiler.find(local, anew=must_build or (may_need_more and spec.is_offline))
                if not build and (name or local in named):
                    to_build.append(local)
                    args += [f"--reinstall-package={name}"] if name else []
                elif build and (local in named or not recipe.lock):
                    compiler.place(build)
                    if may_need_more and not compiler.was_just_made(build):
                        args.append(f"--refresh-package={build.name}")
            with compiler.watching(to_build):
                toolkit.holding(recipe, self._tools, lambda one: self._run_uv(one, to_build, args))
        self._builds = {}

    def _run_uv(self, recipe: Recipe, to_build: list[Local], more: list[str]) -> None:
        # uv builds a folder that is on its command line anew, and looks at those in a file first.
        local = [*recipe.local, *(recipe.local_in_files if recipe.lock else ())]
        named = [one for one in local if one.source in to_build or one.path.is_file()]
        args = [argument for one in named for argument in one.arguments()]
        lines = [one.line() for one in local if one not in named]
        for specifier in () if recipe.lock else recipe.specifiers:
            if tree := as_named_tree(specifier, self._root):
                name, source, marker = tree
                url = f"{name}{source.extras} @ {source.path.as_uri()}"
                lines.append(f"{source.line() if source.editable else url} {marker}")
            else:
                args += ["--editable", specifier[3:]] if specifier[:3] == "-e " else [specifier]
        if lines:
            listing = self._folder / "orchestrator-local.txt"
            listing.write_text("\n".join(lines), encoding="utf-8")
            args.append(f"--requirement={listing}")
        if recipe.lock:
            self._install_lock(recipe.lock, more)
            if args:
                self._installer.install(["--no-deps", *more, *args])
            return
        resolving, constraints = resolving_input(recipe)
        resolving += [f"--requirement={name}" for name in recipe.requirement_files]
        resolving += ["--no-deps"] if recipe.exact else []
        # --exact removes a tree that was expected and turns out not to be needed.
        self._installer.install(["--exact", *more, *resolving, *args], constraints)

    def _install_lock(self, lock: Path, more: list[str]) -> None:
        if self._recipe.wheel_folder:
            from orchestrator.environments.locks.pylock import as_requirements

            self._installer.install([*more, "--no-deps", "--requirement=-"], as_requirements(lock))
        else:
            self._installer.install([*more, f"--requirement={lock}"])

    def _settle(self, compiler: Compiler, *, anew: bool) -> None:
        """Give each installed tree a build that is known, whatever uv has put there."""
        unknown = {}
        for installed in self._installed():
            if build := compiler.build_of(installed):
                self._builds[installed.name] = build
            elif _is_tree(local := installed.local) and installed.name not in self._builds:
                unknown[local] = installed.name
        if not unknown:
            return
        with compiler.turn(unknown):
            for local, name in unknown.items():
                compiler.put(local, name, anew=anew or name in self._refreshed)
        for installed in self._installed():
            if build := compiler.build_of(installed):
                self._builds[installed.name] = build

    def _needs(self) -> str:
        needs: dict[str, object] = {}
        for installed in self._installed():
            needs[installed.name] = [installed.needs]
            if local := installed.local:
                tool = read_pyproject(local.path / "pyproject.toml").get("tool", {})
                needs[installed.name] = [installed.needs, installed.version, tool.get("uv")]
        return sources.digest(needs)

    def _describe(self, base: str) -> Manifest:
        installed, from_folders = self._installed(), self._wheels_in_folders()
        packages = {one.name: one.version for one in installed}
        archives = {one.name: local.path for one in installed if (local := one.local)}
        digests = {
            one.name: self._builds[one.name].digest if one.name in self._builds else _digest(one)
            for one in installed
            if one.origin or one.name in from_folders
        }
        notices = toolkit.differences(self._recipe, self._tools, packages)
        for name in sorted(self._refreshed - packages.keys()):
            notices.append(f"`refresh` names {name}, which this cell does not install")
        return Manifest(
            base=base,
            interpreter=layout.interpreter_stamp(self._folder, base),
            info_folders=layout.info_folders(self._folder),
            needs=self._needs(),
            trees={name: [str(one.tree), str(one.folder)] for name, one in self._builds.items()},
            archives={
                name: [str(path), self._archive_stamps.get(path) or sources.stamp(path) or ""]
                for name, path in archives.items()
                if name not in self._builds
            },
            packages=packages,
            sources=dict(_direct_sources(installed, self._root)),
            builds=digests,
            notices=notices,
        )


def _is_tree(local: Local | None) -> TypeGuard[Local]:
    return local is not None and local.path.is_dir()


def _digest(installed: Distribution) -> str:
    """Of the files themselves, which are the same wherever one wheel is installed."""
    site = installed.info.parent
    names = (name for name in installed.paths if not name.startswith(("../", installed.info.name)))
    return sources.digest({n: sources.file_digest(site / n) for n in names if (site / n).is_file()})


def _direct_sources(installed: Collection[Distribution], root: Path) -> Iterator[tuple[str, str]]:
    """For each package that came from no index, a `deps` entry that installs it again."""
    for one in installed:
        if local := one.local:
            path = files.relative(local.path, root)
            path = path if os.path.isabs(path) else f"./{path}"
            yield one.name, f"-e {path}" if local.editable else path
        elif url := url_of_origin(one.origin):
            yield one.name, f"{one.name} @ {without_credentials(url)}"
