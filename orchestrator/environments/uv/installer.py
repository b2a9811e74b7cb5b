"""Run uv's installer for one environment, with the matrix's settings."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from orchestrator import files
from orchestrator.environments.spec import layout, sources
from orchestrator.environments.spec.fingerprints import EnvironmentSpec
from orchestrator.environments.spec.recipe import Local, Recipe, index_arguments
from orchestrator.environments.uv import bytecode, layer, outlines
from orchestrator.environments.uv.tools import Tools

# uv applies these to what a cell installs, and not to the requirements of a build.
_NOT_FOR_BUILDS = ("constraint-dependencies", "override-dependencies", "exclude-dependencies")
_VARIABLES_NOT_FOR_BUILDS = ("UV_CONSTRAINT", "UV_OVERRIDE", "UV_EXCLUDE", "UV_REQUIRE_HASHES")
_NOT_IN_UV_TOML = (
    *("workspace", "sources", "managed", "package", "build-backend", "conflicts"),
    *("dev-dependencies", "default-groups", "dependency-groups"),
    *("environments", "required-environments"),
)


def own_cache(recipe: Recipe, root: Path, against: object = None) -> Path | None:
    """Return a separate cache for builds with `build-env` or `against` some packages.

    uv's usual cache would hand out a wheel that was built with other variables or packages.
    """
    variables = {name: value for name, value in recipe.build_env.items() if name[:3] != "UV_"}
    against = [against, recipe.below.fingerprint] if against and recipe.below else against
    name = f"uv-{sources.digest([variables, against] if against else variables)}"
    return root / files.STATE_FOLDER / "builds" / name if variables or against else None


def build_variables(recipe: Recipe, root: Path, against: object = None) -> dict[str, str]:
    """Return the variables to add for any uv command that may have to build something."""
    cache = own_cache(recipe, root, against)
    activating = recipe.below.activate({}) if recipe.below else {}
    return {**activating, **({"UV_CACHE_DIR": str(cache)} if cache else {}), **recipe.build_env}


def build_arguments(recipe: Recipe) -> list[str]:
    """Return uv's arguments for any command that may have to build something."""
    settings = recipe.config_settings.items()
    pairs = [f"--config-setting={key}={value}" for key, values in settings for value in values]
    return [*index_arguments(recipe), *pairs]


class Installer(NamedTuple):
    """Installs into `folder`: the spec's own, a copy beside it, or the environment of a build."""

    spec: EnvironmentSpec
    folder: Path
    tools: Tools

    @property
    def python(self) -> Path:
        return layout.python_in(self.folder)

    def create(self, interpreter: str) -> None:
        command = ["venv", "--no-project", "--allow-existing", "--python", interpreter]
        self.tools.uv([*command, self.folder], "create the environment")
        if below := self.spec.recipe.below:
            layer.connect(self.folder, below)

    def install(
        self,
        args: Sequence[str | Path],
        stdin: str = "",
        against: Mapping[str, str] | None = None,
        is_resolved: bool = False,
    ) -> None:
        """Run `uv pip install`. What it builds `against` some packages is cached for just those."""
        recipe = self.spec.recipe
        command = ["pip", "install", f"--python={self.python}", *build_arguments(recipe), *args]
        env = build_variables(recipe, self.tools.root, against)
        tools = self.tools
        if is_resolved:  # uv refuses overrides and constraints beside a lock
            tools = self._without_the_cells_variables()
            env = {name: env[name] for name in env.keys() - _VARIABLES_NOT_FOR_BUILDS}
        with layer.showing_what_is_below(self.folder, recipe):
            tools.uv(command, "install the cell's packages", stdin=stdin, env=env)

    def compile(self, lock: Path, args: Sequence[str | Path], stdin: str, purpose: str) -> None:
        """Run `uv pip compile`, which resolves into `lock` and installs nothing."""
        recipe = self.spec.recipe
        # Only an interpreter can tell uv that the build is free-threaded.
        command = ["pip", "compile", "-q", f"--python={self.python}", f"--output-file={lock}"]
        env = build_variables(recipe, self.tools.root)
        self.tools.uv([*command, *build_arguments(recipe), *args], purpose, stdin=stdin, env=env)

    def install_wheel(self, wheel: Path, name: str, source: Local) -> None:
        """Install a wheel of ours, so that it names its source tree as its origin."""
        # uv's cache would keep every edit's wheel, and its overrides could replace this one.
        command = ["pip", "install", f"--python={self.python}", "--no-config", "--no-cache"]
        command += ["--no-deps", "--no-index", "--reinstall", str(wheel)]
        self._without_the_cells_variables().uv(command, f"install {name}")
        installed = layout.distributions(self.folder)[name]
        bytecode.forget(installed)
        details = {"editable": True} if source.editable else {}
        origin = json.dumps({"url": source.path.as_uri(), "dir_info": details})
        (installed.info / "direct_url.json").write_text(origin, encoding="utf-8")

    def install_for_a_build(self, requirements: Sequence[str], tree: Path) -> None:
        """Install a tree's build requirements as uv would: from its sources, newest first."""
        recipe, uv = self.spec.recipe, self.spec.uv
        listing, local = outlines.of_requirements(requirements, tree, self.folder / "needs", recipe)
        command = ["pip", "install", f"--python={self.python}", *index_arguments(recipe)]
        command += ["--resolution=highest", f"--requirement={listing}", "--constraint=-"]
        # uv's cache would give an old wheel of a folder whose pyproject.toml is the same.
        anew = sorted(local - layout.distributions(self.folder).keys())
        command += [f"--reinstall-package={name}" for name in anew]
        command += ["--refresh"] if recipe.refresh_all and not self.spec.is_offline else []
        command += ["--compile-bytecode"] if uv.environ.get("PYTHONDONTWRITEBYTECODE") else []
        if any(map(uv.get, _NOT_FOR_BUILDS)):
            merged = {key: value for table in reversed(uv.tables) for key, value in table.items()}
            merged["index"] = [index for table in uv.tables for index in table.get("index", [])]
            dropped = (*_NOT_FOR_BUILDS, *_NOT_IN_UV_TOML)
            kept = {key: value for key, value in merged.items() if key not in dropped}
            command.append(f"--config-file={outlines.write_toml(self.folder / 'uv.toml', kept)}")
        constraints = [f"-c {name}" for name in uv.environ.get("UV_BUILD_CONSTRAINT", "").split()]
        pinned = uv.get("build-constraint-dependencies") or []
        constraints += [pin if isinstance(pin, str) else pin["requirement"] for pin in pinned]
        with layer.showing_what_is_below(self.folder, recipe):
            self._without_the_cells_variables().uv(
                command, "install a build's requirements", stdin="\n".join(constraints)
            )

    def _without_the_cells_variables(self) -> Tools:
        """Return tools that see `build-env`, and none of uv's constraints and overrides."""
        environ = {**self.tools.environ, **build_variables(self.spec.recipe, self.tools.root)}
        kept = environ.keys() - _VARIABLES_NOT_FOR_BUILDS
        return self.tools._replace(environ={name: environ[name] for name in kept})
