"""Fill a folder with every wheel that a cell needs, for a host with no network."""

from __future__ import annotations

import netrc
import os
import shutil
import tempfile
import urllib.request
from pathlib import Path
from typing import cast
from urllib.parse import unquote, urlparse

from packaging.markers import Environment, default_environment
from packaging.pylock import (
    Package,
    PackageArchive,
    PackageDirectory,
    PackageSdist,
    PackageVcs,
    PackageWheel,
    PylockSelectError,
)

from orchestrator.environments.locks import pylock
from orchestrator.environments.spec import sources
from orchestrator.environments.spec.recipe import Local, Recipe
from orchestrator.environments.spec.urls import without_credentials
from orchestrator.environments.spec.wheel_tags import best_wheels, fitting_tags
from orchestrator.environments.spec.workspace import name_of
from orchestrator.environments.uv import interpreters
from orchestrator.environments.uv.installer import build_arguments, build_variables
from orchestrator.environments.uv.tools import Tools
from orchestrator.errors import CannotRun
from orchestrator.machine import host
from orchestrator.matrix.model import Cell

_SYSTEMS = {
    "linux": {"sys_platform": "linux", "platform_system": "Linux", "os_name": "posix"},
    "macos": {"sys_platform": "darwin", "platform_system": "Darwin", "os_name": "posix"},
    "windows": {"sys_platform": "win32", "platform_system": "Windows", "os_name": "nt"},
}
_MACHINES = {
    ("windows", "x86_64"): "AMD64",
    ("windows", "aarch64"): "ARM64",
    ("macos", "aarch64"): "arm64",
}
_BUILD_ONE = "build a wheel on such a machine and name it in `deps`"
_File = PackageWheel | PackageSdist | PackageArchive


def download(cell: Cell, recipe: Recipe, folder: Path, tools: Tools) -> None:
    """Download a cell's wheels: those of its lock, or else what it resolves to now."""
    folder.mkdir(parents=True, exist_ok=True)
    trees = {local.source for local in recipe.all_local if local.path.is_dir()}
    trees |= _download(cell, recipe, folder, tools)
    # The offline host builds the local projects, so it needs what their backends ask for.
    with pylock.scratch_builder(recipe, tools) as builder:
        needs = {tuple(builder.requirements(tree, name_of(tree.path))) for tree in trees}
    for requires in sorted(filter(None, needs)):
        _download(cell, Recipe(recipe.python, requires, indexes=recipe.indexes), folder, tools)


def _download(cell: Cell, recipe: Recipe, folder: Path, tools: Tools) -> set[Local]:
    """Download one recipe's wheels, and return the source trees that it needs."""
    trees = set()
    with tempfile.TemporaryDirectory(prefix="orchestrator-") as scratch:
        lock = recipe.lock or Path(scratch, "pylock.toml")
        if not recipe.lock:
            pylock.write_lock(cell, recipe, lock, tools)
        for package, source in _selected(lock, cell):
            if isinstance(source, PackageDirectory):
                path = (lock.parent / source.path).resolve()
                trees.add(Local(path, editable=bool(source.editable)))
            elif isinstance(source, PackageVcs):
                raise _no_wheel(cell, package)
            elif best_wheels([pylock.file_name(_url(source, lock))], cell.axes):
                _save(source, lock, folder, recipe, tools)
            elif host.foreign(cell.axes):
                raise _no_wheel(cell, package)
            else:
                sdist = _save(source, lock, Path(scratch), recipe, tools)
                _build_wheel(package, sdist, folder, recipe, tools)
    return trees


def _selected(
    lock: Path, cell: Cell
) -> list[tuple[Package, _File | PackageDirectory | PackageVcs]]:
    """Return the lock's packages for the cell's Python and platform, each with what to install."""
    system, arch = (cell.axes.get(axis, here) for axis, here in host.platform().items())
    python = cell.python
    patch = 99 if python.patch is None else python.patch
    environment = {
        **default_environment(),
        **_SYSTEMS.get(system, {}),
        "platform_machine": _MACHINES.get((system, arch), arch),
        "python_version": python.series.number,
        "python_full_version": python._replace(patch=patch).number,
    }
    chosen = pylock.parse_lock(lock).select(
        environment=cast(Environment, environment), tags=fitting_tags(cell.axes)
    )
    try:
        return list(chosen)
    except PylockSelectError as error:
        raise CannotRun(f"{cell.id}: {error}; {_BUILD_ONE}") from None


def _no_wheel(cell: Cell, package: Package) -> CannotRun:
    return CannotRun(f"{cell.id}: {package.name} has no wheel for this cell; {_BUILD_ONE}")


def _url(file: _File, lock: Path) -> str:
    return file.url or (lock.parent / (file.path or "")).resolve().as_uri()


def _build_wheel(package: Package, sdist: Path, folder: Path, recipe: Recipe, tools: Tools) -> None:
    python = interpreters.obtain(recipe.python, tools, recipe.interpreter).executable
    with tempfile.TemporaryDirectory(prefix="orchestrator-") as out:
        command = ["build", "--wheel", f"--python={python}", f"--out-dir={out}", str(sdist)]
        env = build_variables(recipe, tools.root)
        tools.uv([*command, *build_arguments(recipe)], f"build a wheel of {package.name}", env=env)
        for wheel in Path(out).glob("*.whl"):
            shutil.copy(wheel, folder)


def _save(file: _File, lock: Path, folder: Path, recipe: Recipe, tools: Tools) -> Path:
    url, expected = _url(file, lock), file.hashes.get("sha256")
    target = folder / pylock.file_name(url)
    if target.exists() and sources.file_digest(target) == expected:
        return target
    tools.say(f"downloading {target.name}")
    partial = target.with_name(f".{target.name}.{os.urandom(4).hex()}")
    try:
        with _opener(url, recipe).open(url, timeout=120) as response, partial.open("wb") as out:
            shutil.copyfileobj(response, out)
        if expected and sources.file_digest(partial) != expected:
            raise CannotRun(f"{target.name} does not match its hash; run `orchestrator lock`")
        return partial.replace(target)
    except OSError as error:
        raise CannotRun(f"could not download {without_credentials(url)}: {error}") from None
    finally:
        partial.unlink(missing_ok=True)


def _opener(url: str, recipe: Recipe) -> urllib.request.OpenerDirector:
    """Return an opener that logs in as ~/.netrc says, or as a URL of the recipe does."""
    passwords = urllib.request.HTTPPasswordMgrWithDefaultRealm()
    try:
        login = netrc.netrc().authenticators(urlparse(url).hostname or "")
    except (OSError, netrc.NetrcParseError):
        login = None
    if login:
        passwords.add_password(None, url, login[0], login[2] or "")
    for written in (*recipe.indexes, *recipe.specifiers):
        known = urlparse(written.partition(" @ ")[2] or written)
        if known.username and known.hostname == urlparse(url).hostname:
            user, password = unquote(known.username), unquote(known.password or "")
            passwords.add_password(None, url, user, password)
    return urllib.request.build_opener(urllib.request.HTTPBasicAuthHandler(passwords))
