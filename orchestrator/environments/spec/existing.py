"""Find out what is in an environment that the key `environment` names. It is never changed."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from orchestrator import files
from orchestrator.environments.spec.layout import Distribution
from orchestrator.environments.spec.recipe import Recipe, locate, normal_name
from orchestrator.environments.spec.requirement_files import requirement_name
from orchestrator.environments.spec.sources import digest
from orchestrator.environments.spec.urls import without_credentials
from orchestrator.environments.spec.workspace import own_names
from orchestrator.errors import CannotRun
from orchestrator.matrix.model import Cell, written_in

_MARK = "orchestrator-probe: "
_LEAST_SECONDS = 10
_OLDEST_PYTHON = (3, 10)
_SET_BY_ANY_SHELL = ("_", "PWD", "OLDPWD", "SHLVL")


class Existing(NamedTuple):
    """An environment of the user's, as its Python describes it."""

    executable: str
    version: str
    free_threaded: bool
    path: list[str]  # its sys.path
    sites: list[str]  # those entries whose .pth files count
    scripts: str
    changes: dict[str, str | None]  # to the caller's variables; None takes one away
    packages: dict[str, Distribution]
    conda_packages: dict[str, str]

    @property
    def python(self) -> str:
        """The value for the python axis, such as "3.14t"."""
        return self.version.rpartition(".")[0] + "t" * self.free_threaded

    @property
    def versions(self) -> dict[str, str]:
        return {name: package.version for name, package in sorted(self.packages.items())}

    @property
    def fingerprint(self) -> str:
        """A digest that changes when anything is installed, even at the same version."""
        infos = (package.info for package in self.packages.values())
        dates = [info.stat().st_mtime_ns for info in infos if info.exists()]
        return digest([self[:6], self.versions, dates, self.conda_packages])

    def has_from(self, name: str, tree: Path) -> bool:
        """Tell whether the package `name` was installed here from the folder `tree`."""
        origin = self.packages[name].origin if name in self.packages else {}
        return str(origin.get("url")).rstrip("/") == tree.as_uri()

    def meets(self, recipe: Recipe, root: Path) -> bool:
        """Tell whether all that the recipe names is already installed, without asking uv."""
        others = (recipe.local, recipe.file_texts, recipe.dependency_groups, recipe.constraints)
        if any(others) or recipe.project_lock or recipe.refresh or recipe.setup_of:
            return False
        is_from_index = own_names(root).isdisjoint(map(requirement_name, recipe.specifiers))
        return is_from_index and all(map(self._has, recipe.specifiers))

    def _has(self, requirement: str) -> bool:
        """Tell whether a requirement is met. One with extras, a URL or a marker is left to uv."""
        from packaging.requirements import Requirement

        with contextlib.suppress(ValueError, KeyError):
            wanted = Requirement(requirement)
            if not (wanted.extras or wanted.url or wanted.marker):
                version = self.packages[normal_name(wanted.name)].version
                return wanted.specifier.contains(version, prereleases=True)
        return False

    def activate(self, environ: Mapping[str, str]) -> dict[str, str]:
        changed = {**environ, **self.changes}
        return {name: value for name, value in changed.items() if value is not None}


_found: dict[object, Existing | CannotRun] = {}


def environment_of(cell: Cell, root: Path) -> Existing:
    """Describe the environment of a bound cell. Its command runs once in this process."""
    named = cell.install.environment
    if (named, root) not in _found:
        seconds = max(_LEAST_SECONDS, cell.settings.get("timeout", 300))
        try:
            _found[named, root] = _describe(named or "current", root, seconds)
        except CannotRun as error:
            _found[named, root] = error
    if isinstance(found := _found[named, root], CannotRun):
        first, *details = found.messages
        raise CannotRun(f"{written_in(cell, 'environment')}: {first}", *details)
    return found


def _python_in(prefix: Path) -> str | None:
    names = (
        ("Scripts/python.exe", "python.exe") if os.name == "nt" else ("bin/python", "bin/python3")
    )
    return next((str(prefix / name) for name in names if (prefix / name).is_file()), None)


def _current_python() -> str | None:
    """Find the Python of the active environment, which need not be the one that runs us."""
    is_conda_active = os.environ.get("CONDA_DEFAULT_ENV") != "base"
    for name in ("VIRTUAL_ENV", *["CONDA_PREFIX"] * is_conda_active):
        if prefix := os.environ.get(name):
            return _python_in(Path(prefix))
    # uvx and `pipx run` put their own environment, which lies in a cache, first on PATH.
    ours = Path(sys.prefix)
    is_private = (ours / "uv-receipt.toml").exists() or any(
        (folder / "CACHEDIR.TAG").exists() for folder in ours.parents[:2]
    )
    folders = (
        path for path in os.get_exec_path() if not (is_private and Path(path).parent == ours)
    )
    found = (shutil.which(name, path=path) for path in folders for name in ("python", "python3"))
    return next(filter(None, found), None)


def _command(named: str | Sequence[str], root: Path) -> list[str]:
    """Return the words that start the environment's Python."""
    if not isinstance(named, str):
        return [locate(named[0], root) or named[0], *named[1:], "python"]
    if named == "current":
        if python := _current_python():
            return [python]
        raise CannotRun("the active environment has no Python, or none is active; activate one")
    path = root / os.path.expanduser(named)
    if python := _python_in(path) if path.is_dir() else locate(named, root):
        return [os.path.abspath(python)]
    raise CannotRun(
        f"there is no Python in or at {named}; create the environment, or correct the path "
        "(a command is a list of words)"
    )


def _run(command: list[str], root: Path, seconds: float) -> tuple[str, str]:
    """Run the probe. Return its output, and a phrase for how it failed, if it did."""
    probe = Path(__file__).with_name("probe.py")
    # A file, not a pipe: the command may leave a daemon that holds it open.
    with tempfile.TemporaryFile() as output:
        try:
            process = subprocess.Popen(
                [*command, "-B", probe, _MARK],
                cwd=root,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        except OSError as error:
            return "", f"could not start: {error.strerror}; install it, or put it on PATH"
        try:
            code = process.wait(seconds)
            failure = f"failed with exit code {code}; mend it at your shell first" if code else ""
        except subprocess.TimeoutExpired:
            failure = (
                f"did not end in {seconds:g} s; run it at your shell first, or raise `timeout`"
            )
        finally:
            _end_with_descendants(process)
        output.seek(0)
        return output.read().decode(errors="replace"), failure


def _end_with_descendants(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        import psutil

        with contextlib.suppress(psutil.Error):
            for child in psutil.Process(process.pid).children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    child.kill()
        process.kill()
        process.wait()


def _describe(named: str | Sequence[str], root: Path, seconds: float) -> Existing:
    command = _command(named, root)
    output, failure = _run(command, root, seconds)
    said, _, rest = output.partition(f"\n{_MARK}")
    if failure or not rest:
        failure = failure or "ran no Python; it must run the words that follow it"
        details = filter(None, [without_credentials(said.strip()[-8000:])])
        raise CannotRun(f"`{files.shell_words(command)}` {failure}", *details)
    facts = json.JSONDecoder().raw_decode(rest)[0]
    executable, version, prefix = facts["executable"], facts["version"], Path(facts["prefix"])
    if facts["implementation"] != "cpython" or tuple(map(int, version.split("."))) < _OLDEST_PYTHON:
        found = f"{facts['implementation']} {version}"
        raise CannotRun(f"{executable} is {found}; use one with CPython 3.10 or newer")
    if not os.path.exists(executable):
        raise CannotRun(f"{executable} is not on this machine; run orchestrator where it is")
    variables = facts["variables"]
    if isinstance(named, str):
        variables = _activated(variables, executable, prefix, facts["scripts"])
    changes = {
        name: variables.get(name)
        for name in sorted({*variables, *os.environ}.difference(_SET_BY_ANY_SHELL))
        if variables.get(name) != os.environ.get(name)
    }
    packages: dict[str, Distribution] = {}
    for name, number, info in facts["packages"]:  # the first is the one that is imported
        name = normal_name(name)
        packages.setdefault(name, Distribution(name, number, Path(info)))
    conda = (path.stem.rsplit("-", 2) for path in sorted(prefix.glob("conda-meta/*-*-*.json")))
    return Existing(
        *(executable, version, facts["free_threaded"]),
        *(facts["path"], facts["sites"], facts["scripts"]),
        changes=changes,
        packages=packages,
        conda_packages={name: f"{number} {build}" for name, number, build in conda},
    )


def _activated(
    variables: Mapping[str, str], executable: str, prefix: Path, scripts: str
) -> dict[str, str]:
    """Return `variables` with PATH, VIRTUAL_ENV and CONDA_PREFIX as activation sets them."""
    active, path = dict(variables), os.get_exec_path(variables)
    folders = dict.fromkeys([os.path.dirname(executable), scripts])
    if shutil.which(os.path.basename(executable), path=os.pathsep.join(path)) != executable:
        active["PATH"] = os.pathsep.join([*folders, *path])
    if (prefix / "pyvenv.cfg").exists():
        active["VIRTUAL_ENV"] = str(prefix)
    else:
        active.pop("VIRTUAL_ENV", None)
    if (prefix / "conda-meta").is_dir():
        active["CONDA_PREFIX"] = str(prefix)
    return active
