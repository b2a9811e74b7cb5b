"""Resolve a cell's dependencies and install them, with an empty package for each source tree."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Sequence
from pathlib import Path

from orchestrator.environments.locks import pylock
from orchestrator.environments.spec import layout
from orchestrator.environments.spec.recipe import Recipe
from orchestrator.environments.spec.wheel_tags import best_wheels
from orchestrator.environments.uv import toolkit
from orchestrator.environments.uv.installer import Installer, build_arguments, build_variables
from orchestrator.environments.uv.outlines import Outlines, write_toml
from orchestrator.errors import CannotRun
from orchestrator.matrix.kinds import Table


def install(installer: Installer, outlines: Outlines, fetched: Collection[str]) -> None:
    """Install the recipe or its lock. The `fetched` packages are not taken from uv's cache."""
    spec, recipe = installer.spec, installer.spec.recipe
    more = [f"--reinstall-package={name}" for name in sorted(fetched)]
    if not spec.is_offline:
        more += [f"--upgrade-package={name}" for name in recipe.refresh if not recipe.lock]
        more += ["--refresh"] if recipe.refresh_all else []
    try:
        if recipe.lock:
            _install_lock(installer, outlines, recipe.lock, more)
            if own := outlines.under_test():
                installer.install(
                    ["--no-deps", *more, "--requirement=-"], "\n".join(own), is_resolved=True
                )
        else:
            toolkit.holding(
                recipe, installer.tools, lambda r: _resolve(installer, outlines, r, more)
            )
    except CannotRun as error:
        messages = list(map(outlines.in_real_terms, error.messages))
        if (lock := recipe.project_lock) and "No solution found" in str(error):
            messages.append(f"{lock.where} fixes versions; lock others, or set lock = false.")
        raise CannotRun(*messages) from None


def _resolve(installer: Installer, outlines: Outlines, recipe: Recipe, more: Sequence[str]) -> None:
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
    lock, tools = outlines.folder / "pylock.resolved.toml", installer.tools
    command = ["pip", "compile", "-q", f"--python={installer.python}", f"--output-file={lock}"]
    command += [*build_arguments(recipe), *args, *map(str, listings)]
    command += [option for option in more if not option.startswith("--reinstall")]
    env = build_variables(recipe, tools.root)
    try:
        tools.uv(command, "resolve the cell's packages", stdin=constraints, env=env)
    except CannotRun:  # an sdist may need those packages even to say what it requires
        _install_what_is_there(installer, outlines, recipe, wanted, constraints)
        tools.uv(command, "resolve the cell's packages", stdin=constraints, env=env)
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
        with contextlib.suppress(CannotRun):
            if not requirement.startswith("-"):
                installer.install(
                    ["--only-binary=:all:", "--constraint=-", requirement], constraints
                )


def _install_lock(
    installer: Installer, outlines: Outlines, path: Path, more: Sequence[str], exact: bool = False
) -> None:
    spec = installer.spec
    lock = outlines.lock(pylock.read_lock(path), path.parent)
    whole = write_toml(outlines.folder / "pylock.toml", lock)
    install = functools.partial(installer.install, is_resolved=True)
    if spec.recipe.wheel_folder:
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
    files = filter(None, (*package.get("wheels", []), package.get("archive")))
    names = [pylock.file_name(file.get("url") or file["path"]) for file in files]
    return "directory" in package or bool(best_wheels(names, {"python": recipe.python}))
