"""A virtual environment above one of the user's: it sees all that is below, and adds its own."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
from collections.abc import Iterator
from importlib.metadata import PathDistribution
from pathlib import Path

from orchestrator import files
from orchestrator.environments.spec import layout
from orchestrator.environments.spec.existing import Existing
from orchestrator.environments.spec.recipe import Recipe
from orchestrator.environments.uv.tools import Tools
from orchestrator.errors import CannotRun

_MODULE = "_orchestrator_below"
_CONNECTING = """\
import site, sys
sys.path += [entry for entry in {!a} if entry not in sys.path]
for folder, name in {!a}:
    site.addpackage(folder, name, None)
"""
_STAND_IN = "orchestrator-stand-in"
_FIND_MODULES = (
    "import importlib.util, json, sys; del sys.path[0]; print(json.dumps("
    "[getattr(importlib.util.find_spec(name), 'origin', None) for name in sys.argv[1:]]))"
)


def _files_of(info: Path) -> list[Path]:
    names = PathDistribution(info).files or ()
    return [Path(os.path.normpath(info.parent / name)) for name in names]


def _entries_of(pth: Path) -> list[str]:
    lines = pth.read_text("utf-8", "replace").splitlines()
    return [os.path.normpath(pth.parent / line.rstrip()) for line in lines if line.strip()]


def _modules_of(info: Path) -> set[str]:
    """Return the names at the top of a package's files."""
    inside = (path for path in _files_of(info) if path.is_relative_to(info.parent))
    tops = (path.relative_to(info.parent).parts[0].partition(".")[0] for path in inside)
    return set(filter(str.isidentifier, tops))


def connect(folder: Path, below: Existing) -> None:
    """Let the layer's Python find what is below, but for the packages that the layer replaces."""
    replaced = below.packages.keys() & layout.distributions(folder).keys()
    # An editable install's .pth file may put its own finder before everything.
    theirs = {path for name in replaced for path in _files_of(below.packages[name].info)}
    found = [path for site in below.sites for path in sorted(Path(site).glob("[!.]*.pth"))]
    kept = [(str(path.parent), path.name) for path in found if path not in theirs]
    # Or it names a source folder, which would fill in for what the layer's package lacks.
    dropped = {entry for path in theirs.intersection(found) for entry in _entries_of(path)}
    entries = [entry for entry in below.path if entry not in dropped]
    [site] = layout.site_packages(folder)
    (site / f"{_MODULE}.py").write_text(_CONNECTING.format(entries, kept), encoding="ascii")
    (site / f"zzz{_MODULE}.pth").write_text(f"import {_MODULE}\n")  # by its name, it is read last


@contextlib.contextmanager
def showing_what_is_below(folder: Path, recipe: Recipe) -> Iterator[None]:
    """Give uv, which sees one folder only, an empty stand-in for each package that is below."""
    if not (below := recipe.below):
        yield
        return
    [site] = layout.site_packages(folder)
    for name in below.packages.keys() - layout.distributions(folder).keys():
        _write_stand_in(site, below.packages[name], is_locked=bool(recipe.project_lock))
    try:
        yield
    finally:
        for mark in list(site.glob(f"*.dist-info/{_STAND_IN}")):
            files.remove_tree(mark.parent)
        connect(folder, below)


def _write_stand_in(site: Path, package: layout.Distribution, is_locked: bool) -> None:
    real = PathDistribution(package.info)
    lines = ["Metadata-Version: 2.1", f"Name: {package.name}", f"Version: {package.version}"]
    lines += [f"Provides-Extra: {extra}" for extra in real.metadata.get_all("Provides-Extra", [])]
    # What a package always needs is left to whoever installed it, unless a lock fixes versions.
    needs = (need for need in real.requires or () if is_locked or "extra" in need.partition(";")[2])
    lines += [f"Requires-Dist: {need}" for need in needs]
    info = site / f"{package.name.replace('-', '_')}-{package.version.replace('-', '_')}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("\n".join(lines) + "\n", encoding="utf-8")
    (info / _STAND_IN).touch()
    record = (f"{info.name}/{name},,\n" for name in ("METADATA", "RECORD", _STAND_IN))
    (info / "RECORD").write_text("".join(record), encoding="utf-8")


def finish(folder: Path, below: Existing, tools: Tools) -> None:
    """Connect a filled layer, and check that its own packages are the ones that are imported."""
    connect(folder, below)
    _forward_scripts(folder, below)
    installed = layout.distributions(folder)
    variables = layout.activated(folder, below.activate(os.environ), is_layer=True)
    for name in sorted(below.packages.keys() & installed.keys()):
        info = below.packages[name].info
        hidden, modules = set(map(str, _files_of(info))), _modules_of(info)
        if not installed[name].local:  # a release may have dropped a module; it is not under test
            modules &= _modules_of(installed[name].info)
        command = [str(layout.python_in(folder)), "-Bc", _FIND_MODULES, *modules]
        origins = json.loads(tools.run(command, f"find {name}", env=variables).splitlines()[-1])
        if found := hidden.intersection(origins):
            raise CannotRun(
                f"the environment has its own {name}, and {min(found)} would be imported in place "
                'of the cell\'s; set package = "wheel", or "none" to test that one'
            )


def _forward_scripts(folder: Path, below: Existing) -> None:
    """Run the commands of the packages below, such as `pytest`, on the layer's Python."""
    python = layout.python_in(folder)
    for package in below.packages.values() if os.name == "posix" else ():
        for entry in PathDistribution(package.info).entry_points.select(group="console_scripts"):
            theirs, ours = Path(below.scripts, entry.name), python.with_name(Path(entry.name).name)
            if theirs.is_file() and not ours.exists():
                ours.write_text(f'#!/bin/sh\nexec {shlex.join([str(python), str(theirs)])} "$@"\n')
                ours.chmod(0o755)
