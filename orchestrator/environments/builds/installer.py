"""Run `uv pip install` for one environment, with the matrix's settings for builds."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from orchestrator import files
from orchestrator.environments.builds import packing
from orchestrator.environments.builds.wheels import builds_folder
from orchestrator.environments.spec import layout, sources
from orchestrator.environments.spec.fingerprints import EnvironmentSpec
from orchestrator.environments.spec.recipe import Recipe, index_arguments
from orchestrator.environments.uv import bytecode
from orchestrator.environments.uv.tools import Tools


def own_cache(recipe: Recipe, root: Path) -> Path | None:
    """uv's cache ignores variables, so it would mix these builds up with plain ones."""
    variables = {name: one for name, one in recipe.build_env.items() if not name.startswith("UV_")}
    return builds_folder(root) / f"uv-{sources.digest(variables)}" if variables else None


def build_variables(recipe: Recipe, root: Path) -> dict[str, str]:
    cache = own_cache(recipe, root)
    return {**({"UV_CACHE_DIR": str(cache)} if cache else {}), **recipe.build_env}


def build_arguments(recipe: Recipe) -> list[str]:
    """uv's arguments for any command that may have to build something."""
    settings = recipe.config_settings.items()
    pairs = [f"--config-setting={key}={value}" for key, values in settings for value in values]
    return [*index_arguments(recipe), *pairs]


class Installer(NamedTuple):
    """Installs into `folder`, which is the spec's own or a copy beside it."""

    spec: EnvironmentSpec
    folder: Path
    tools: Tools

    @property
    def setuptools_settings(self) -> Path:
        return self.folder / "orchestrator-setuptools.cfg"

    @property
    def compiler_stand_ins(self) -> Path:
        return self.folder / "orchestrator-compilers"

    def install(
        self, args: Sequence[str | Path], stdin: str = "", python: Path | None = None
    ) -> None:
        recipe = self.spec.recipe
        env = build_variables(recipe, self.tools.root)
        if self.setuptools_settings.exists() and not os.environ.get("DIST_EXTRA_CONFIG"):
            env.setdefault("DIST_EXTRA_CONFIG", str(self.setuptools_settings))
        if self.compiler_stand_ins.exists():
            path = os.get_exec_path({**self.spec.uv.environ, **env})
            env["PATH"] = os.pathsep.join([str(self.compiler_stand_ins), *path])
        command = ["pip", "install", f"--python={python or layout.python_in(self.folder)}"]
        command += build_arguments(recipe)
        self.tools.uv([*command, *args], "install the cell's packages", stdin=stdin, env=env)

    def install_wheel(self, name: str, wheel: Path, installer_files: Mapping[str, str]) -> None:
        """A wheel of ours, so that it looks as if uv had built it from its source tree."""
        installed = layout.distributions(self.folder).get(name)
        if not (installed and packing.write_over(installed, self.folder, wheel)):
            self.install(["--no-deps", f"--reinstall-package={name}", wheel])
            installed = layout.distributions(self.folder)[name]
            bytecode.forget(installed, installed.paths)
        for file_name, text in installer_files.items():
            with files.writing(installed.info / file_name) as file:
                file.write(text)
