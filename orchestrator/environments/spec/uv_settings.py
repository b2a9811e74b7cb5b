"""The user's own uv settings, and the uv program that they accept."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import subprocess
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.environments.spec.requirement_files import normal_name
from orchestrator.environments.spec.urls import is_url, path_of_url
from orchestrator.errors import CannotRun, UsageError
from orchestrator.matrix.files import read_pyproject, read_toml
from orchestrator.matrix.kinds import Table

# These say how uv works or whom it logs in as. Any other may change what it installs.
_HARMLESS = (
    r"(NO_)?CACHE(_DIR)?|OFFLINE|LINK_MODE|COMPILE_BYTECODE.*|CONCURRENT_.*|HTTP_.*|.*_TIMEOUT"
    r"|(NO_)?(MANAGED|SYSTEM)_PYTHON|PYTHON.*|TOOL_.*|PUBLISH_.*|PROJECT_ENVIRONMENT|INSTALL_DIR"
    r"|NO_PROGRESS|NO_WRAP|LOG_.*|RUN_.*|INTERNAL_.*|FROZEN|LOCKED|NO_SYNC|REQUIRED_VERSION"
    r"|INDEX_.*_(USERNAME|PASSWORD)|.*_TOKEN|KEYRING_PROVIDER|NATIVE_TLS|SYSTEM_CERTS|VENV_.*"
)
_NAMING_FILES = ("UV_CONSTRAINT", "UV_OVERRIDE", "UV_BUILD_CONSTRAINT", "UV_EXCLUDE")
_finding_uv = threading.Lock()  # before Python 3.12 two threads cannot start sysconfig at once


def _is_harmless(setting: str) -> bool:
    return re.fullmatch(_HARMLESS, setting.upper().replace("-", "_")) is not None


def deciding_in(table: Table) -> Table:
    """Return the settings of a table that can change what is installed."""
    return {key: value for key, value in table.items() if not _is_harmless(key)}


def _is_on(value: str | None) -> bool:
    return (value or "").lower() in ("1", "true", "yes", "on")


def _settings_in(folder: Path) -> list[Table]:
    uv_toml = folder / "uv.toml"
    tables = [read_toml(uv_toml, str(uv_toml))] if uv_toml.is_file() else []
    tool = read_pyproject(folder / "pyproject.toml").get("tool", {})
    tables += [tool["uv"]] if "uv" in tool else []
    return [with_whole_paths(table, folder) for table in tables]


def with_whole_paths(table: Table, folder: Path) -> Table:
    """Return uv's settings with each relative index or folder of wheels as a file URL."""

    def whole(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(whole, value))
        if isinstance(value, dict):
            return {key: whole(item) if key == "url" else item for key, item in value.items()}
        is_path = isinstance(value, str) and not is_url(value)
        return Path(os.path.normpath(folder / value)).as_uri() if is_path else value

    keys = ("index", "index-url", "extra-index-url", "find-links")
    return {key: whole(value) if key in keys else value for key, value in table.items()}


def _project_tables(root: Path) -> list[Table]:
    """Return the settings of the nearest folder that has any, and of the workspace's root."""
    found = _settings_in(root)
    for folder in root.parents:
        with contextlib.suppress(UsageError, OSError):  # not this project's to mend
            tables = _settings_in(folder)
            if not found or any("workspace" in table for table in tables):
                found += tables
    return found


class UvSettings(NamedTuple):
    """What uv reads when it starts in `root` with `environ`."""

    root: Path
    environ: Mapping[str, str]
    tables: list[Table]  # the strongest first

    @classmethod
    def read(cls, root: Path, environ: Mapping[str, str]) -> UvSettings:
        tables: list[Table]
        if named := environ.get("UV_CONFIG_FILE"):
            tables, paths = [], [root / named]
        elif _is_on(environ.get("UV_NO_CONFIG")):
            tables, paths = [], []
        else:
            user = environ.get("APPDATA" if os.name == "nt" else "XDG_CONFIG_HOME")
            system = environ.get("PROGRAMDATA" if os.name == "nt" else "XDG_CONFIG_DIRS")
            folders = [user or os.path.expanduser("~/.config")]
            folders += [*(system or "/etc/xdg").split(os.pathsep), "/etc"]
            tables, paths = _project_tables(root), [Path(base, "uv/uv.toml") for base in folders]
        tables += [read_toml(path, str(path)) for path in paths if os.path.isfile(path)]
        return cls(root, environ, tables)

    def _values(self, key: str) -> Iterator[Any]:
        for table in self.tables:
            for section in (table.get("pip"), table):
                if isinstance(section, dict) and key in section:
                    yield section[key]

    def get(self, key: str) -> Any:
        return next(self._values(key), None)

    @property
    def program(self) -> str:
        """The path of a uv that meets the setting `required-version`."""
        required = self.get("required-version")
        return _uv_that_fits(str(required)) if required else uv_path()

    @property
    def deciding(self) -> list[object]:
        """The variables and settings that can change what is installed."""
        variables = {
            name: value
            for name, value in self.environ.items()
            if name.startswith("UV_") and not _is_harmless(name[3:])
        }
        return [variables, *filter(None, map(deciding_in, self.tables))]

    @property
    def overrules_requirements(self) -> bool:
        keys = ("override-dependencies", "exclude-dependencies", "dependency-metadata")
        return any(map(self.get, keys)) or any(map(self.environ.get, ("UV_OVERRIDE", "UV_EXCLUDE")))

    @property
    def requirement_files(self) -> list[Path]:
        """The files of constraints and overrides that variables name."""
        words = (word for name in _NAMING_FILES for word in self.environ.get(name, "").split())
        return [self.root / word for word in words if os.path.isfile(self.root / word)]

    @property
    def wheel_folders(self) -> list[Path]:
        written = self.environ.get("UV_FIND_LINKS", "").split(",")
        for value in self._values("find-links"):
            written += map(str, value) if isinstance(value, list) else []
        found = []
        for link in filter(None, written):
            # A settings file's paths start at its own folder, which may lie above the root.
            paths = [path_of_url(link)] if link.startswith("file:") else []
            if not is_url(link):
                paths = [folder / link for folder in (self.root, *self.root.parents)]
            found += [path for path in paths if os.path.isdir(path)][:1]
        return found

    def for_package(self, key: str, name: str) -> Any:
        """Return one package's entry of a setting that is a table of packages."""
        tables = (table for table in self._values(key) if isinstance(table, dict))
        entries = (entry for table in tables for entry in table.items())
        return next((value for package, value in entries if normal_name(package) == name), None)

    def extra_build_requirements(self, name: str) -> list[tuple[str, bool]]:
        """Return a package's `extra-build-dependencies`, each with its `match-runtime`."""
        return [
            (entry, False)
            if isinstance(entry, str)
            else (entry["requirement"], entry.get("match-runtime", False))
            for entry in self.for_package("extra-build-dependencies", name) or ()
        ]

    @property
    def not_isolated(self) -> set[str]:
        """The packages that are built in the cell's own environment. "*" stands for all."""
        if _is_on(self.environ.get("UV_NO_BUILD_ISOLATION")) or self.get("no-build-isolation"):
            return {"*"}
        lists = self._values("no-build-isolation-package")
        return {normal_name(name) for names in lists for name in names}

    def isolates(self, name: str) -> bool:
        return self.not_isolated.isdisjoint(("*", name))

    @property
    def refuses_bytecode(self) -> bool:
        """Whether the user has turned compiling off. uv's own default of off does not count."""
        variable = self.environ.get("UV_COMPILE_BYTECODE")
        return not _is_on(variable) if variable else self.get("compile-bytecode") is False

    @property
    def is_offline(self) -> bool:
        return _is_on(self.environ.get("UV_OFFLINE")) or self.get("offline") is True


def what_forbids_downloads(root: Path) -> str | None:
    """Name the variable or setting that forbids fetching a Python, if one does."""
    for name in ("UV_OFFLINE", "CONDA_OFFLINE"):
        if _is_on(os.environ.get(name)):
            return name
    for name in ("UV_PYTHON_DOWNLOADS", "NOX_DOWNLOAD_PYTHON"):
        if os.environ.get(name, "").lower() in ("never", "manual", "false", "0"):
            return name
    settings = UvSettings.read(root, os.environ)
    for key, forbidding in (("offline", (True,)), ("python-downloads", ("never", "manual"))):
        if settings.get(key) in forbidding:
            return f"uv's setting `{key}`"
    return None


@functools.cache
def uv_path() -> str:
    """Find the uv that was installed with this package, or else the one on PATH."""
    import shutil

    try:
        with _finding_uv:
            from uv import find_uv_bin

            return find_uv_bin()
    except (ImportError, FileNotFoundError):
        if found := shutil.which("uv"):
            return found
    raise CannotRun("uv was not found; install it with `pip install uv`, or put it on PATH")


@functools.cache
def _uv_that_fits(required: str) -> str:
    import shutil

    from packaging.specifiers import InvalidSpecifier, SpecifierSet

    try:
        wanted = SpecifierSet(f"=={required}" if required[0].isdigit() else required)
    except InvalidSpecifier:
        raise UsageError(
            f'uv\'s setting required-version: {required!r} is not a range such as ">=0.8"'
        ) from None
    on_path = (shutil.which("uv", path=folder) for folder in os.get_exec_path())
    versions = []
    for program in dict.fromkeys(filter(None, (uv_path(), *on_path))):
        with contextlib.suppress(OSError, IndexError):
            done = subprocess.run([program, "--version"], capture_output=True, text=True)
            versions.append(done.stdout.split()[1])
            if wanted.contains(versions[-1], prereleases=True):
                return program
    raise CannotRun(
        f"uv's setting required-version asks for {required}, and only {', '.join(versions)} "
        f"is here; put one that fits on PATH, as with `uv tool install 'uv{wanted}'`"
    )
