"""Call a project's build backend through pypa/build, in an environment that we keep."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Literal, TypeVar

from build import BuildBackendException, BuildException, ProjectBuilder

from orchestrator import files
from orchestrator.environments.builds import git
from orchestrator.environments.spec import layout, sources
from orchestrator.environments.spec.recipe import Local
from orchestrator.environments.uv.installer import Installer
from orchestrator.errors import CannotRun
from orchestrator.matrix.files import read_pyproject

_T = TypeVar("_T")
_COMPILER = re.compile(r"(\w+-){0,4}(g?cc|[cg]\+\+|clang(\+\+)?)(-\d+)?")
_READY = "orchestrator-requirements.json"
# These backends ask for a program only on a host that lacks it.
_ASKED_IF_MISSING = {
    "mesonpy": ("ninja", "patchelf; sys_platform == 'linux'"),
    "scikit_build_core.build": ("cmake", "ninja"),
}


def _backend_of(tree: Path) -> str:
    system = read_pyproject(tree / "pyproject.toml").get("build-system", {})
    return str(system.get("build-backend", ""))


def compiler_cache(environ: Mapping[str, str]) -> str | None:
    path = os.pathsep.join(os.get_exec_path(environ))
    return shutil.which("ccache", path=path) or shutil.which("sccache", path=path)


class Backend:
    """The backend of one tree, as one cell would call it. `folder` is kept from build to build.

    `against` holds more build requirements. For a build that is not isolated, and so runs on the
    Python of `installer`, it holds all that is installed there.
    """

    def __init__(
        self,
        local: Local,
        name: str,
        folder: Path,
        installer: Installer,
        interpreter: str,
        against: Sequence[str],
    ) -> None:
        self.local, self._name, self.folder, self.against = local, name, folder, against
        self._spec, self._tools = installer.spec, installer.tools
        self._interpreter = interpreter
        self._is_isolated = self._spec.uv.isolates(name)
        isolated = installer._replace(folder=folder / "env")
        self._installer = isolated if self._is_isolated else installer
        self._kind: Literal["editable", "wheel"] = "editable" if local.editable else "wheel"

    def build(self, place: Path, output: Path, flags: str) -> None:
        """Build the tree that lies at `place`. `flags` tells builds with other variables apart."""
        settings = self._settings(place, flags)
        self._call(place, flags, lambda hooks: hooks.build(self._kind, output, settings))

    def metadata(self, place: Path, output: Path) -> str:
        """Return the text of the wheel's METADATA, without compiling where the backend can."""
        settings = self._settings(place, "")
        info = self._call(place, "", lambda hooks: hooks.prepare("wheel", output, settings))
        if info:
            return Path(info, "METADATA").read_text(encoding="utf-8")
        self.build(place, output, "")
        return layout.metadata_of_wheel(next(output.glob("*.whl")))

    def requirements(self, place: Path) -> list[str]:
        """Return the build requirements for a host that has only a compiler."""
        try:
            self._call(place, "", lambda _: None)
        except CannotRun as error:  # it may need what only that host has, such as CUDA
            self._tools.say(f"{error.messages[0]} here, so its backend may ask for more later")
        ready = files.read_json_table(self._installer.folder / _READY)
        asked = ready.get("installed") or ready.get("declared", [])
        return sorted({*asked, *_ASKED_IF_MISSING.get(_backend_of(place), ())})

    def _settings(self, place: Path, flags: str) -> dict[str, str | list[str]]:
        from_matrix = {
            key: values[0] if len(values) == 1 else values
            for key, values in self._spec.recipe.config_settings.items()
        }
        uv = self._spec.uv
        for_package = uv.for_package("config-settings-package", self._name) or {}
        settings = {**(uv.get("config-settings") or {}), **from_matrix, **for_package}
        is_meson = self.local.editable and _backend_of(place) == "mesonpy"
        if is_meson and settings.keys().isdisjoint(("build-dir", "builddir")):
            # Its own choice is one folder in the tree for all cells of a Python.
            settings["build-dir"] = str(self.folder / f"meson-{flags}")
        return settings

    def _call(self, place: Path, flags: str, hook: Callable[[ProjectBuilder], _T]) -> _T:
        """Install the build's requirements if it is isolated, and then call a hook."""
        purpose = f"build {self._name or self.local.path.name}"
        environ = self._variables(flags)

        def run(
            cmd: Sequence[str],
            cwd: str | None = None,
            extra_environ: Mapping[str, str] | None = None,
        ) -> None:
            tools = self._tools._replace(root=place, environ=environ)
            tools.run(cmd, purpose, env=extra_environ, merged=True)

        try:
            hooks = ProjectBuilder(place, str(self._installer.python), run)
            if self._is_isolated:
                self._provide(sorted({*hooks.build_system_requires, *self.against}), place)
                asked = hooks.get_requires_for_build(self._kind, self._settings(place, flags))
                self._add(sorted(asked), place)
            return hook(hooks)
        except BuildException as error:
            raise CannotRun(f"could not {purpose}", str(error)) from None
        except BuildBackendException as error:
            cause = error.exception
            said = cause.messages[1:] if isinstance(cause, CannotRun) else [f"{error} {cause}"]
            here = (self._with_the_users_paths(text, place) for text in said)
            raise CannotRun(f"could not {purpose}", *here) from None

    def _with_the_users_paths(self, output: str, place: Path) -> str:
        """Name the user's file wherever the output names its copy."""

        def original(found: re.Match[str]) -> str:
            path = f"{self.local.path}{found[1]}"
            return path if os.path.exists(path) else found[0]

        return re.sub(rf"{re.escape(str(place))}([\w./\\-]*)", original, output)

    def _provide(self, requirements: list[str], place: Path) -> None:
        """Keep the environment while it has just these requirements. Otherwise make it anew."""
        folder = self._installer.folder
        ready = files.read_json_table(folder / _READY)
        is_whole = ready.get("contents") == layout.contents_digest(folder)
        # A requirement from a folder or a URL may be another by now.
        is_pinned = not any(package.origin for package in layout.distributions(folder).values())
        is_wanted = ready.get("declared") == requirements and not self._spec.recipe.refresh_all
        if not (is_whole and is_pinned and is_wanted):
            if folder.exists():
                files.remove_tree(folder)
            self._installer.create(self._interpreter)
            files.write_json(folder / _READY, {"declared": requirements})
            self._add(requirements, place)

    def _add(self, requirements: list[str], place: Path) -> None:
        """Install requirements into the build's environment, unless it has them already."""
        folder = self._installer.folder
        ready = files.read_json_table(folder / _READY)
        if "contents" not in ready or not set(requirements) <= set(ready["installed"]):
            wanted = sorted({*requirements, *ready.get("installed", [])})
            if wanted:
                self._installer.install_for_a_build(wanted, place)
            ready.update(installed=wanted, contents=layout.contents_digest(folder))
            files.write_json(folder / _READY, ready)

    def _variables(self, flags: str) -> dict[str, str]:
        # The run kills what has its mark. A backend in the user's tree may have files to restore.
        inherited = os.environ if self.local.editable else self._tools.environ
        environ = self._spec.recipe.build_environ(inherited)
        environ |= self._spec.uv.for_package("extra-build-variables", self._name) or {}
        if not self.local.editable:
            environ = {name: environ[name] for name in environ if name not in git.OWN_VARIABLES}
            environ["GIT_CEILING_DIRECTORIES"] = str(self.folder)
        if program := compiler_cache(environ):
            environ = self._with_compiler_cache(program, environ, flags)
        return layout.activated(self._installer.folder, environ, bool(self._spec.recipe.below))

    def _with_compiler_cache(
        self, program: str, environ: Mapping[str, str], flags: str
    ) -> dict[str, str]:
        """Send compilers through ccache or sccache, unless the user's variables say otherwise."""
        # A compiler may be a script that takes flags from variables, which the caches do not see.
        (self.folder / "flags").write_text(flags)
        added = {"CCACHE_EXTRAFILES": str(self.folder / "flags")}
        added["SCCACHE_C_CUSTOM_CACHE_BUSTER"] = flags
        added |= {f"CMAKE_{name}_COMPILER_LAUNCHER": program for name in ("C", "CXX", "CUDA")}
        if self._spec.recipe.refresh_all:
            added |= {"CCACHE_RECACHE": "1", "SCCACHE_RECACHE": "1"}
        environ = {**added, **environ}
        if os.name == "posix" and os.path.basename(program) == "ccache":
            # ccache takes the place of a compiler when it is called by that name.
            path = os.get_exec_path(environ)
            programs = {found.name for folder in path for found in Path(folder).glob("*[c+]*")}
            names = sorted(filter(_COMPILER.fullmatch, programs))
            links = self.folder / f"ccache-{sources.digest([program, names])}"
            links.mkdir(exist_ok=True)
            for name in set(names) - set(os.listdir(links)):
                (links / name).symlink_to(program)
            environ["PATH"] = os.pathsep.join([str(links), *path])
        return environ
