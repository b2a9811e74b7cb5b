"""Turn the project's own uv.lock or pylock.toml into constraints for a cell.

The matrix says which packages a cell has, and the lock says which versions. So what the lock lacks
is resolved around it.
"""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from orchestrator import files
from orchestrator.environments.spec import sources
from orchestrator.environments.spec.requirement_files import normal_name, requirement_name
from orchestrator.environments.spec.urls import without_credentials
from orchestrator.environments.spec.uv_settings import UvSettings
from orchestrator.environments.spec.workspace import (
    name_of,
    own_names,
    placed_by_hand,
    workspace_of,
)
from orchestrator.errors import CannotRun, UsageError
from orchestrator.matrix.files import read_pyproject, read_toml
from orchestrator.matrix.kinds import Table
from orchestrator.matrix.model import Cell, written_in

if TYPE_CHECKING:
    from orchestrator.environments.spec.recipe import Recipe

_FOLDER_KEYS = ("editable", "directory")
_STALE = "needs to be updated|No solution found|Failed to parse"
_SELECTING = r"""["']([\w.-]+)["']\s+(not\s+)?in\s+(extras|dependency_groups)"""


class ProjectLock(NamedTuple):
    """The file that the key `lock` names, and the cell's part of it."""

    path: Path
    where: str  # how a message about it starts
    extras: tuple[str, ...]
    groups: tuple[str, ...]

    @property
    def is_uv_lock(self) -> bool:
        return self.path.name == "uv.lock"

    def pins(self, root: Path, python: str | None = None) -> list[str]:
        """Return a constraint for each locked package. The list is cached until an input changes.

        Raises CannotRun where uv cannot tell whether the lock is fresh, as with no `python`.
        """
        name = sources.digest([self.path, self.extras, self.groups])
        kept = files.state_folder(root, "built") / f"lock-{name}.table"
        known, uv = files.read_json_table(kept), UvSettings.read(root, os.environ)
        if known.get("inputs") != self._inputs(known.get("trees", []), uv):
            lock = read_toml(self.path, self.where)
            if not python and os.path.exists(known.get("python") or ""):
                python = known["python"]
            try:
                origins = (package.get("source", {}) for package in lock.get("package", []))
                trees = [origin[key] for origin in origins for key in _FOLDER_KEYS if key in origin]
                known = {"inputs": self._inputs(trees, uv), "trees": trees, "python": python}
                packages = self._exported(lock, uv, python) if self.is_uv_lock else lock["packages"]
                known["pins"] = list(self._constraints(packages))
            except (KeyError, TypeError, AttributeError):
                raise UsageError(f"{self.where} is damaged; write it again") from None
            files.write_json(kept, known)
        return list(known["pins"])

    def _inputs(self, trees: Sequence[str], uv: UvSettings) -> str:
        folders = [*workspace_of(self.path.parent), *(self.path.parent / tree for tree in trees)]
        paths = [self.path, *(folder / "pyproject.toml" for folder in folders)]
        paths += [path for folder in folders for path in sources.dependency_files(folder)]
        return sources.digest([uv.deciding, {str(path): sources.stamp(path) for path in paths}])

    def _exported(self, lock: Table, uv: UvSettings, python: str | None) -> list[Table]:
        """Have uv check its lock, and return the packages as a pylock.toml lists them."""
        import tomlkit

        selection = ["--all-packages", "--all-extras", "--all-groups"]
        if lock.get("conflicts"):  # where the versions depend on what is chosen
            selection = ["--no-default-groups", *(f"--extra={name}" for name in self.extras)]
            selection += [f"--group={name}" for name in self.groups]
        project = uv.root if uv.root in workspace_of(self.path.parent) else self.path.parent
        command = [uv.program, "export", "--color=never", "--locked", "--format=pylock.toml"]
        command += ["--no-python-downloads", f"--python={python or lock['requires-python']}"]
        done = subprocess.run(
            [*command, *selection],
            cwd=project,
            env={name: value for name, value in uv.environ.items() if name != "UV_FROZEN"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
        if done.returncode:
            said = without_credentials(done.stderr.strip())
            if re.search(_STALE, said):
                raise UsageError(f"{self.where} is stale; run `uv lock`", said)
            if "incompatible with the declared conflicts" in said:
                raise UsageError(f"{self.where} rules out the cell's extras and groups", said)
            raise CannotRun(f"{self.where} could not be checked", said)
        packages: list[Table] = tomlkit.parse(done.stdout).unwrap().get("packages", [])
        names = Counter(package["name"] for package in (*packages, *lock["package"]))
        # A package that the selection leaves out is pinned too, if the lock has just one version.
        return packages + [
            {"name": package["name"], "version": package["version"]}
            for package in lock["package"]
            if "registry" in package["source"] and names[package["name"]] == 1
        ]

    def _constraints(self, packages: Sequence[Table]) -> Iterator[str]:
        def decided(found: re.Match[str]) -> str:
            """Replace a marker about extras or groups with one that is always true or false."""
            chosen = map(normal_name, self.extras if found[3] == "extras" else self.groups)
            holds = (normal_name(found[1]) in chosen) != bool(found[2])
            return f"python_version {'>' if holds else '<'} '0'"

        counts = Counter(package["name"] for package in packages)
        for package in packages:
            name, vcs = package["name"], package.get("vcs")
            origin = vcs or package.get("archive") or {}
            if url := origin.get("url"):
                url = f"{vcs['type']}+{url}@{vcs['commit-id']}" if vcs else url
                below = origin.get("subdirectory")
                pin = f"{name} @ {url}" + (f"#subdirectory={below}" if below else "")
            elif "directory" in package or origin:  # on this machine, and taken as it is
                pin = name
            else:
                pin = f"{name}=={package['version']}"
            if counts[name] > 1 and "marker" in package:
                pin += f" ; {re.sub(_SELECTING, decided, package['marker'])}"
            wheels, sdist = package.get("wheels", []), filter(None, [package.get("sdist")])
            hashes = [file.get("hashes", {}).get("sha256") for file in (*wheels, *sdist)]
            yield pin + "".join(f" --hash=sha256:{value}" for value in hashes if all(hashes))


def lock_of(recipe: Recipe, cell: Cell, root: Path, written: str) -> ProjectLock:
    """Return the lock that a cell names. Raise if it is stale, or the cell contradicts it."""
    path, where = Path(os.path.normpath(root / written)), f"{written_in(cell, 'lock')}: {written}"
    if not re.fullmatch(r"uv\.lock|pylock\.([^.]+\.)?toml", path.name):
        raise UsageError(f"{where} is neither a uv.lock nor a pylock.toml; correct the key")
    if not path.is_file():
        raise UsageError(f"{where} does not exist; run `uv lock`, or give its path from the root")
    if recipe.resolution not in (None, "highest"):
        raise UsageError(f"{where} leaves `resolution` no choice; set lock = false beside that")
    groups = tuple(name for file, name in recipe.dependency_groups if file == "pyproject.toml")
    lock = ProjectLock(path, where, cell.install.extras, groups)
    with contextlib.suppress(CannotRun):  # the build asks again, with the cell's Python
        _check_against(recipe, lock, root)
    return lock


def _check_against(recipe: Recipe, lock: ProjectLock, root: Path) -> None:
    """Raise if the lock cannot give the cell what its keys and its project ask for."""
    from packaging.requirements import Requirement

    pins = lock.pins(root)
    versions: dict[str, list[str]] = {}
    for pin in pins:
        version = re.findall(r"^[\w.-]+==(\S+)", pin)
        versions.setdefault(requirement_name(pin), []).extend(version)
    declared = []
    if not lock.is_uv_lock:  # uv itself has compared a uv.lock with the project
        for name in sorted(versions.keys() & pins):  # a bare name stands for a local path
            if name not in {name_of(root), *own_names(root), *placed_by_hand(recipe)}:
                raise UsageError(f"{lock.where} has {name} from a path; add that path to `deps`")
        if root in (local.path for local in recipe.local):
            project = read_pyproject(root / "pyproject.toml").get("project", {})
            declared = project.get("dependencies", [])
    for text in (*recipe.specifiers, *declared):
        name = requirement_name(text)
        if ";" in text or name in ("pytest-run-parallel", *recipe.refreshed):
            continue
        if text in declared and name not in versions:
            raise UsageError(f"{lock.where} is stale: it lacks {name}; write it again")
        with contextlib.suppress(ValueError):  # uv and `check` say what is no requirement
            locked = versions.get(name)
            if locked and not any(Requirement(text).specifier.filter(locked, prereleases=True)):
                raise UsageError(
                    f"{lock.where} has {name} {', '.join(locked)}, and the cell needs {text}; "
                    "lock a version that fits, or set lock = false"
                )
