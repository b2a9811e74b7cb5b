"""Read pytest's settings, find the test modules, and see from their syntax what they use."""

from __future__ import annotations

import ast
import glob
import os
import re
import shlex
from collections.abc import Iterator
from fnmatch import fnmatch, fnmatchcase
from itertools import pairwise
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from orchestrator import files
from orchestrator.init.project import Project, Section, dotted_name, python_file

# Each plugin's options, its settings, and its names for -p.
_PLUGINS = {
    "hypothesis": "--hypothesis-*",
    "pytest-asyncio": "--asyncio-* asyncio_* pytest_asyncio*",
    "pytest-benchmark": "--benchmark-* pytest_benchmark*",
    "pytest-cov": "--cov --cov-* --no-cov* pytest_cov*",
    "pytest-django": "--ds --reuse-db --create-db --nomigrations --no-migrations django_*",
    "pytest-doctestplus": "--doctest-plus --doctest-rst doctest_plus*",
    "pytest-env": "env",
    "pytest-forked": "--forked",
    "pytest-html": "--html --self-contained-html",
    "pytest-instafail": "--instafail",
    "pytest-mock": "mock_use_standalone_module mock_traceback_monkeypatch pytest_mock",
    "pytest-mypy": "--mypy",
    "pytest-random-order": "--random-order*",
    "pytest-randomly": "--randomly-* randomly pytest_randomly",
    "pytest-repeat": "--count --repeat-scope",
    "pytest-rerunfailures": "--reruns* --only-rerun reruns*",
    "pytest-socket": "--disable-socket --allow-hosts --allow-unix-socket",
    "pytest-timeout": "--timeout --timeout[-_]method timeout timeout_method pytest_timeout",
    "pytest-xdist": "-n --numprocesses --dist --maxprocesses --max-worker-restart xdist*",
}
_NOT_ENTERED = ["*.egg", ".*", "_darcs", "build", "CVS", "dist", "node_modules", "venv", "{arch}"]
_PROCESSES = re.compile(
    r"(torch\.)?(multiprocessing|multiprocess|billiard|loky)(\.|$)"
    r"|os\.fork(pty)?$|(.*\.)?ProcessPoolExecutor$"
)
_NO_PROCESSES = re.compile(r"\w+\.(dummy(\..*)?|cpu_count|pool\.ThreadPool)$")
_MARK = re.compile(r"(?:^|\.)mark\.(\w+)")


class PytestSettings(NamedTuple):
    """The project's pytest configuration, and where it was found."""

    section: Section
    folder: str = ""  # where the file is, if not in the root

    def words(self, key: str) -> list[str]:
        value = self.section.values.get(key)
        if not isinstance(value, str):
            return self.section.texts(key)
        try:
            return shlex.split(value)
        except ValueError as error:
            self.section.pass_over(key, f"{str(error).lower()}; check its quotes")
            return []

    @property
    def markers(self) -> set[str]:
        lines = self.section.texts("markers")
        return {line.partition(":")[0].partition("(")[0].strip() for line in lines}

    def values_of(self, option: str) -> list[str]:
        """List the values that addopts gives an option, after a space or an equals sign."""
        words = self.words("addopts")
        spaced = [after for word, after in pairwise(words) if word == option]
        return spaced + [word.partition("=")[2] for word in words if word.startswith(option + "=")]

    def ignoring_noxfile(self, arguments: list[str]) -> list[str]:
        """Add --ignore where pytest would import noxfile.py for doctests, which no cell can."""
        has_doctests = "--doctest-modules" in (*arguments, *self.words("addopts"))
        is_reached = has_doctests and self.words("testpaths") in ([], ["."])
        return [*arguments, "--ignore=noxfile.py"] if is_reached else arguments

    @property
    def timeout(self) -> float:
        written = [str(self.section.values.get("timeout", "")), *self.values_of("--timeout")][-1]
        return float(written) if written.replace(".", "", 1).isdecimal() else 0

    @property
    def plugins(self) -> list[str]:
        options = [word for word in self.words("addopts") if word.startswith("-")]
        used = [word.partition("=")[0] if word.startswith("--") else word[:2] for word in options]
        used += [*self.values_of("-p"), *map(str.lower, self.section.values)]
        implied = [
            plugin
            for plugin, signs in _PLUGINS.items()
            if any(fnmatchcase(word, sign) for word in used for sign in signs.split())
        ]
        return [*self.words("required_plugins"), *implied]


def read_pytest_settings(project: Project) -> PytestSettings:
    """Read the settings in the root, or else in the tests' folder, as `pytest tests` would."""
    for folder in ("", "tests", "test"):
        if section := _settings_in(project, f"{folder}/" if folder else ""):
            return PytestSettings(section, folder)
    return PytestSettings(Section("", {}, project.notes))


def _settings_in(project: Project, prefix: str) -> Section | None:
    """Read the first file in pytest's own order. Its dedicated files count even when empty."""
    for name in ("pytest.toml", ".pytest.toml", "pytest.ini", ".pytest.ini"):
        if (project.root / prefix / name).is_file():
            return project.table(prefix + name).at("pytest")
    table = project.table(f"{prefix}pyproject.toml").at("tool", "pytest")
    if table.values:
        return table.at("ini_options") if "ini_options" in table.values else table
    for name, title in (("tox.ini", "pytest"), ("setup.cfg", "tool:pytest")):
        if title in (file := project.table(prefix + name)).values:
            return file.at(title)
    return None


class Suite(NamedTuple):
    """The test modules, as paths from the root, and what they use."""

    modules: list[str]
    with_processes: list[str]
    markers: set[str]  # registered or used
    unparsed: list[str]
    hooks: dict[str, str]  # the name of each hook in a conftest.py, and that file


def read_suite(root: Path, settings: PytestSettings) -> Suite:
    modules = sorted(set(_test_modules(root, settings)))
    suite = Suite(modules, [], settings.markers, [], dict(_conftest_hooks(root, modules)))
    for name in suite.modules:
        if not (module := python_file(root / name)):
            suite.unparsed.append(name)
            continue
        nodes = list(ast.walk(module))
        imported = [dotted for node in nodes for dotted in _imports(node)]
        used = {dotted_name(node) for node in nodes if isinstance(node, ast.Attribute)}
        suite.markers.update(mark for text in used for mark in _MARK.findall(text))
        # A name such as `multiprocessing.x` counts by its import, for it may be a local variable.
        calls = [text for text in used if text.startswith("os.") or text.endswith("Executor")]
        if any(_PROCESSES.match(use) and not _NO_PROCESSES.match(use) for use in imported + calls):
            suite.with_processes.append(name)
    return suite


def _conftest_hooks(root: Path, modules: list[str]) -> Iterator[tuple[str, str]]:
    for folder in sorted({folder for name in modules for folder in _folders(name)}):
        name = PurePosixPath(folder, "conftest.py").as_posix()
        if module := python_file(root / name):
            functions = (node for node in ast.walk(module) if isinstance(node, ast.FunctionDef))
            yield from ((node.name, name) for node in functions if node.name.startswith("pytest_"))


def _imports(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom) and not node.level:
        return [f"{node.module}.{alias.name}" for alias in node.names]
    return []


def _test_modules(root: Path, settings: PytestSettings) -> Iterator[str]:
    patterns = settings.words("python_files") or ["test_*.py", "*_test.py"]
    not_entered = settings.words("norecursedirs") or _NOT_ENTERED
    ignored = {root / path for path in settings.values_of("--ignore")}
    testpaths = [] if settings.folder else settings.words("testpaths")
    starts = [path for text in testpaths for path in glob.glob(text, root_dir=root, recursive=True)]
    for start in [Path(os.path.normpath(root / text)) for text in starts or [settings.folder]]:
        found = [start] if start.suffix == ".py" else []
        for folder, folders, names in os.walk(start):
            folders[:] = [
                name
                for name in folders
                if (path := Path(folder, name)) not in ignored
                and not (_matches(path, not_entered) or _is_environment(path))
            ]
            paths = (Path(folder, name) for name in names if name.endswith(".py"))
            found += [path for path in paths if _matches(path, patterns) and path not in ignored]
        yield from (files.relative(path, root) for path in found)


def modules_outside(root: Path, settings: PytestSettings) -> list[str]:
    """Return the modules that a bare `pytest` finds beside the folder that holds the settings."""
    found = _test_modules(root, PytestSettings(settings.section._replace(values={})))
    return sorted(name for name in found if settings.folder not in _folders(name))


def _matches(path: Path, patterns: list[str]) -> bool:
    return any(
        fnmatch(path.as_posix(), f"*/{pattern}") if "/" in pattern else fnmatch(path.name, pattern)
        for pattern in patterns
    )


def _is_environment(folder: Path) -> bool:
    return any(os.path.exists(folder / mark) for mark in ("pyvenv.cfg", "conda-meta"))


def shortest_paths(chosen: list[str], modules: list[str]) -> list[str]:
    """Shorten a list of modules: a folder stands for several if all its modules are chosen."""
    mixed = {folder for name in set(modules) - set(chosen) for folder in _folders(name)}
    paths = []
    for name in chosen:
        parent = str(PurePosixPath(name).parent)
        is_whole = parent != "." and parent not in mixed
        has_more = sum(other.startswith(f"{parent}/") for other in chosen) > 1
        paths.append(parent if is_whole and has_more else name)
    return [path for path in dict.fromkeys(paths) if not set(_folders(path)) & set(paths)]


def _folders(name: str) -> list[str]:
    return [str(folder) for folder in PurePosixPath(name).parents]
