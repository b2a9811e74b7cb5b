"""Build a tree in the environment that an earlier build of it left, where that is just as good.

That saves making and byte-compiling one. CMake also compiles far less, since the paths of the
requirements' headers stay the same.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from orchestrator.environments.builds import packing, wheels
from orchestrator.environments.builds.installer import Installer
from orchestrator.environments.builds.trees import COMPILED_SOURCE
from orchestrator.environments.builds.wheels import Build, Survey, builds_folder
from orchestrator.environments.spec import layout
from orchestrator.environments.spec.fingerprints import EnvironmentSpec
from orchestrator.environments.spec.recipe import Local

_PREFIX = "environment-"
_HAS_BUILT = "orchestrator-has-built"


def new_environment(root: Path) -> Path:
    return builds_folder(root) / f"{_PREFIX}{os.urandom(4).hex()}"


def usable_environment(earlier: Iterable[Build], spec: EnvironmentSpec, root: Path) -> Path | None:
    """That of a build since which nothing has changed that could ask for other requirements."""
    survey = Survey(root)
    for build in earlier:
        folder = builds_folder(root) / build.environment
        if build.environment and folder.is_dir() and not wheels.changed_settings(build, spec):
            tree = survey.tree(build.tree, spec.recipe.build_ignore)
            if all(
                COMPILED_SOURCE.fullmatch(name)
                or tree.is_importable(name)
                or tree.is_incidental(name)
                for name in survey.changed_files(build, spec)
            ):
                return folder
    return None


def build_in(environment: Path, local: Local, name: str, installer: Installer) -> None:
    """Build the tree, and install it where `installer` does."""
    # The package itself stays out of the environment, or its next build could import it.
    prefix, python = installer.folder / "orchestrator-prefix", layout.python_in(environment)
    shutil.rmtree(prefix, ignore_errors=True)
    try:
        args = [f"--prefix={prefix}", "--no-build-isolation", f"--reinstall-package={name}"]
        installer.install([*args, "--no-deps", *local.arguments()], python=python)
        [built] = layout.distributions(prefix).values()
        wheel = packing.pack(built, prefix, prefix, python)
        installer.install_wheel(built.name, wheel, packing.installer_files(built))
        (environment / _HAS_BUILT).touch()
    finally:
        shutil.rmtree(prefix, ignore_errors=True)


def is_sound(environment: Path) -> bool:
    """Whether a build that fails in it would fail in a new one too."""
    if not (environment / _HAS_BUILT).exists():
        return False
    packages = layout.distributions(environment).values()
    try:
        return all((one.info.parent / name).exists() for one in packages for name in one.paths)
    except OSError:
        return False


def drop_unused(root: Path) -> None:
    folder = builds_folder(root)
    used = {build.environment for build in map(Build.read, folder.glob("*-*")) if build}
    for environment in folder.glob(f"{_PREFIX}*"):
        if environment.name not in used:
            shutil.rmtree(environment, ignore_errors=True)
