"""What a cell installs."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, NamedTuple

from orchestrator import files
from orchestrator.environments.spec.requirement_files import (
    expanded,
    lines_of,
    read_nested,
    required_lines,
)
from orchestrator.environments.spec.requirement_files import normal_name as normal_name
from orchestrator.environments.spec.urls import is_url
from orchestrator.errors import CannotRun, UsageError, suggest
from orchestrator.matrix.files import read_pyproject
from orchestrator.matrix.model import Cell, written_in

if TYPE_CHECKING:
    from orchestrator.environments.spec.existing import Existing
    from orchestrator.environments.spec.project_lock import ProjectLock

# The worker leans on how these two behave inside, so their versions are bounded.
RUN_PARALLEL_SERIES = "0.10"
RUN_PARALLEL = f"pytest-run-parallel>={RUN_PARALLEL_SERIES},<0.11"
IMPLIED = ("pytest>=8.4,<10", RUN_PARALLEL)
_INDEX = re.compile(r"(?:-f|--find-links)[\s=]*(.+)|(?:-i|--(?:extra-)?index-url)[\s=]*(.+)")
_ARCHIVES = (".whl", ".tar.gz", ".zip")


class Local(NamedTuple):
    """A folder, a wheel or an sdist on this machine."""

    path: Path
    extras: str = ""  # with its brackets
    editable: bool = False

    @property
    def source(self) -> Local:
        """The same package without its extras, which do not change what is built."""
        return self._replace(extras="")


class Recipe(NamedTuple):
    """All that goes into an environment, with paths checked and wheel globs chosen from."""

    python: str
    specifiers: tuple[str, ...] = ()
    local: tuple[Local, ...] = ()
    requirement_files: tuple[str, ...] = ()
    dependency_groups: tuple[tuple[str, str], ...] = ()  # (file, name)
    constraints: tuple[str, ...] = ()  # lines of a constraints file
    indexes: tuple[str, ...] = ()
    file_texts: tuple[tuple[str, str], ...] = ()  # every requirement file, nested ones too
    required_lines: tuple[str, ...] = ()  # the requirements in those files, without constraints
    local_in_files: tuple[Local, ...] = ()
    indexes_in_files: tuple[str, ...] = ()
    exact: bool = False  # install just what is named, and none of its dependencies
    lock: Path | None = None  # one of ours, for --locked
    project_lock: ProjectLock | None = None
    wheel_folder: Path | None = None  # in place of every index
    cuda_minor: str | None = None  # such as "12.6", where the cell names one
    interpreter: str | None = None
    build_env: Mapping[str, str] = MappingProxyType({})
    config_settings: Mapping[str, list[str]] = MappingProxyType({})
    build_ignore: tuple[str, ...] = ()
    resolution: str | None = None
    prerelease: str | None = None
    refresh: tuple[str, ...] = ()
    refresh_all: bool = False  # --refresh
    no_build: bool = False  # --no-build
    below: Existing | None = None  # the user's environment, above which this one is a layer
    setup_of: str = ""  # the root, the cell and its `[[setup]]`, which may change the environment

    @property
    def lines_in_files(self) -> list[str]:
        return [line for _, text in self.file_texts for line in lines_of(text)]

    @property
    def all_local(self) -> tuple[Local, ...]:
        return (*self.local, *self.local_in_files)

    @property
    def refreshed(self) -> set[str]:
        return set(map(normal_name, self.refresh))

    def build_environ(self, environ: Mapping[str, str]) -> dict[str, str]:
        """Return `environ` as a build sees it: with `below` activated, and `build-env` on top."""
        return {**(self.below.activate(environ) if self.below else environ), **self.build_env}


def as_local(text: str, root: Path) -> Local | None:
    """Return the folder or archive that a requirement names by its path, if it does."""
    path, editable = re.subn(r"^(?:-e|--editable)[\s=]+", "", text)
    extras = found[0] if (found := re.search(r"\[[\w\s,.-]*\]$", path)) else ""
    path = path.removesuffix(extras)
    if "://" in path or path.startswith("-") or re.match(r"[\w.-]+\s*(\[.*\])?\s*[@;<>=!~]", path):
        return None
    has_folder = "/" in path or os.sep in path
    if not (editable or path.startswith(".") or has_folder or path.endswith(_ARCHIVES)):
        return None
    return Local(Path(os.path.normpath(root / path)), extras, bool(editable))


def _expanded(local: Local, cell: Cell, root: Path) -> list[Local]:
    """Check that a path exists, or replace a glob with the wheels that best fit the cell."""
    if local.path.exists():
        return [local]
    written = files.relative(local.path, root)
    if not any(character in written for character in "*?["):
        raise UsageError(f"{written_in(cell, 'deps')}: {written} does not exist; correct the path")
    import glob

    from orchestrator.environments.spec.wheel_tags import best_wheels

    found = [Path(name).as_posix() for name in glob.glob(written, root_dir=root, recursive=True)]
    python = cell.install.python
    if python and (chosen := best_wheels(found, {**cell.axes, "python": python})):
        return [local._replace(path=Path(os.path.normpath(root / name))) for name in chosen]
    instead = f"only {', '.join(sorted(found)[:5])}" if found else "no file"
    raise CannotRun(
        f"{written_in(cell, 'deps')}: no wheel for Python {python}: "
        f"{written} matches {instead}; build one first"
    )


def _dependency_group(written: str, cell: Cell, root: Path) -> tuple[str, str]:
    file, _, name = written.rpartition(":")
    file = file or "pyproject.toml"
    known = read_pyproject(root / file).get("dependency-groups", {})
    if not _is_among(name, known):
        where = written_in(cell, "dependency-groups")
        raise UsageError(f"{where}: {file} has no group {name!r}; {suggest(name, known)}")
    return file, name


def _is_among(name: str, known: Iterable[str]) -> bool:
    return name in known or normal_name(name) in map(normal_name, known)


def _the_project(cell: Cell, root: Path, below: Existing | None) -> list[Local]:
    """Return the project itself as the key `package` installs it, or nothing."""
    install = cell.install
    pyproject = read_pyproject(root / "pyproject.toml")
    project = pyproject.get("project")
    is_there = project and below and normal_name(str(project.get("name"))) in below.packages
    is_wanted = project and (install.lock or not is_there)
    package = install.package or ("editable" if is_wanted else "none")
    if package == "none":
        if install.extras and not install.package:
            raise UsageError(
                f"{written_in(cell, 'extras')}: no package to take them from; "
                'add package = "editable" or "wheel"'
            )
        return []
    if not pyproject and not (root / "setup.py").exists():
        where = written_in(cell, "package")
        raise UsageError(f'{where}: the root has no pyproject.toml or setup.py; use "none"')
    if project and "optional-dependencies" not in project.get("dynamic", []):
        known = project.get("optional-dependencies", {})
        for extra in install.extras:
            if not _is_among(extra, known):
                where = written_in(cell, "extras")
                raise UsageError(f"{where}: the project has no {extra!r}; {suggest(extra, known)}")
    extras = f"[{','.join(install.extras)}]" if install.extras else ""
    return [Local(root, extras, package == "editable")]


def recipe_for(cell: Cell, root: Path, below: Existing | None = None) -> Recipe:
    """Return the recipe of a bound cell. No program runs, but uv to check a changed uv.lock."""
    install = cell.install
    specifiers, local = list(IMPLIED), _the_project(cell, root, below)
    has_copies = any(group.threads > 1 or group.iterations > 1 for group in cell.groups)
    if install.environment and not has_copies:
        specifiers.remove(RUN_PARALLEL)
    for dependency in install.deps:
        if found := as_local(dependency, root):
            local += _expanded(found, cell, root)
        else:
            specifiers.append(dependency)
    if isinstance(install.bindings, str):
        is_bare = install.bindings[0] in "<>=!~"
        specifiers.append(f"cuda-bindings{install.bindings}" if is_bare else install.bindings)
    elif install.bindings and install.cuda and not install.environment:
        specifiers.append(f"cuda-bindings=={cell.cuda_major}.*")

    texts: dict[str, str] = {}
    for name in install.requirements:
        where = written_in(cell, "requirements")
        if is_url(name):
            raise UsageError(
                f"{where}: a URL cannot be fingerprinted; save the file in the project"
            )
        read_nested(root / name, root, where, texts)
    for index in install.indexes:
        if not (is_url(index) or "{env:" in index or (root / index).is_dir()):
            where = written_in(cell, "indexes")
            raise UsageError(f"{where}: {index} is neither a URL nor a folder; correct it")
    lines = [line for text in texts.values() for line in lines_of(text)]
    mentioned = (as_local(line.partition(";")[0].strip(), root) for line in lines)
    constraints, cuda_minor = [], None
    if install.cuda and "." in install.cuda and not install.environment:
        cuda_minor = ".".join(install.cuda.split(".")[:2])
        constraints.append(f"cuda-toolkit=={cuda_minor}.*")
    for name in install.refresh:
        if not re.fullmatch(r"[A-Za-z0-9][\w.-]*", name):
            where = written_in(cell, "refresh")
            raise UsageError(f"{where}: {name!r} is not a package's name; versions go in `deps`")
    for constraint in install.constraints:
        is_file = not re.search(r"[<>=@]|://", constraint)
        if is_file:
            read_nested(root / constraint, root, written_in(cell, "constraints"), texts)
        constraints.append(f"-c {constraint}" if is_file or is_url(constraint) else constraint)
    recipe = Recipe(
        python=install.python,
        specifiers=tuple(dict.fromkeys(specifiers)),
        local=tuple(local),
        requirement_files=install.requirements,
        dependency_groups=tuple(
            _dependency_group(written, cell, root) for written in install.dependency_groups
        ),
        constraints=tuple(constraints),
        indexes=install.indexes,
        file_texts=tuple(texts.items()),
        required_lines=tuple(required_lines(install.requirements, root, texts)),
        local_in_files=tuple(found for found in mentioned if found and found.path.exists()),
        indexes_in_files=tuple(_indexes_in(texts, root)),
        cuda_minor=cuda_minor,
        interpreter=install.interpreter,
        build_env=_build_env(cell),
        config_settings=install.config_settings,
        build_ignore=(*install.build_ignore, *_own_tests(cell, root)),
        resolution=install.resolution,
        prerelease=install.prerelease,
        refresh=install.refresh,
        below=below,
        setup_of=f"{root} {cell.id} {cell.settings['setup']}" if cell.setup else "",
    )
    if not install.lock:
        return recipe
    from orchestrator.environments.spec.project_lock import lock_of

    return recipe._replace(project_lock=lock_of(recipe, cell, root, install.lock))


def _build_env(cell: Cell) -> Mapping[str, str]:
    if all(group.sanitizer == "none" for group in cell.groups):
        return cell.install.build_env
    from orchestrator.machine.sanitizers import build_variables

    return {**cell.install.build_env, **build_variables(cell, os.environ)}


def _own_tests(cell: Cell, root: Path) -> Iterator[str]:
    """Yield globs for the cell's test modules, where builds do not leave them out anyway."""
    for entry in () if "--pyargs" in cell.pytest_args else cell.tests:
        folder = entry.removeprefix("./").rstrip("/")
        is_usual = folder.partition("/")[0] in ("test", "tests", "src", ".", "")
        packages = (root / above / "__init__.py" for above in (Path(folder), *Path(folder).parents))
        if not is_usual and (root / folder).is_dir() and not any(map(os.path.exists, packages)):
            yield from (f"{folder}/{name}" for name in ("test_*.py", "*_test.py", "conftest.py"))


def _indexes_in(texts: dict[str, str], root: Path) -> Iterator[str]:
    """Yield the indexes and the folders of wheels that requirement files name."""
    for name, text in texts.items():
        for found in filter(None, map(_INDEX.fullmatch, lines_of(text))):
            folder, index = found.groups("")
            path = expanded(folder)  # an index stays as written, since the record gets it
            beside = Path(name).parent / path
            if index or not is_url(path):
                yield index or (beside.as_posix() if (root / beside).is_dir() else path)


def locate(interpreter: str, root: Path) -> str | None:
    """Find the program that the key `interpreter` names: a path from the root, or a command."""
    import shutil

    is_path = bool(os.path.dirname(interpreter))
    return shutil.which(str(root / os.path.expanduser(interpreter)) if is_path else interpreter)


def index_arguments(recipe: Recipe) -> list[str]:
    if recipe.wheel_folder:
        return ["--no-index", "--offline", "--find-links", recipe.wheel_folder.as_uri()]
    return [f"--{'index' if is_url(url) else 'find-links'}={url}" for url in recipe.indexes]
