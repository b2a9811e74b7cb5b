"""What lies where in an environment's folder."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator import files
from orchestrator.environments.spec.recipe import Local, normal_name
from orchestrator.environments.spec.sources import digest, file_digest, written_at
from orchestrator.environments.spec.urls import path_of_url
from orchestrator.errors import CannotRun
from orchestrator.protocol.messages import OWNER as OWNER

MANIFEST = "orchestrator-environment.json"


class Distribution(NamedTuple):
    """An installed package."""

    name: str
    version: str
    info: Path  # its .dist-info folder, or in an environment of the user's an .egg-info

    @property
    def origin(self) -> dict[str, Any]:
        """Its direct_url.json, which only packages that came from no index have."""
        return files.read_json_table(self.info / "direct_url.json")

    @property
    def is_tree(self) -> bool:
        return "dir_info" in self.origin

    @property
    def local(self) -> Local | None:
        """The folder or archive on this machine that it was installed from."""
        origin = self.origin
        if not origin.get("url", "").startswith("file:") or "vcs_info" in origin:
            return None
        path = path_of_url(origin["url"])
        if "dir_info" not in origin:
            return Local(path)
        is_editable = origin["dir_info"].get("editable", False)
        return Local(path / origin.get("subdirectory", ""), editable=is_editable)

    @property
    def needs(self) -> list[str]:
        """The lines of its metadata that say what must be installed with it."""
        text = (self.info / "METADATA").read_text(encoding="utf-8", errors="replace")
        headers = text.partition("\n\n")[0].splitlines()
        return sorted(line for line in headers if line.startswith("Requires-"))

    @property
    def paths(self) -> list[str]:
        """Its files without bytecode, each written from the folder that holds `info`."""
        import csv

        with (self.info / "RECORD").open(encoding="utf-8", newline="") as record:
            paths = [row[0].replace("\\", "/") for row in csv.reader(record) if row]
        return sorted(path for path in paths if "__pycache__/" not in path)

    def digest(self) -> str:
        """Return a digest of its files, which are the same wherever one wheel is installed."""
        names = (name for name in self.paths if not name.startswith(("../", self.info.name)))
        paths = {name: self.info.parent / name for name in names}
        return digest({name: file_digest(path) for name, path in paths.items() if path.is_file()})


def python_in(folder: Path) -> Path:
    return folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def activated(folder: Path, environ: Mapping[str, str], is_layer: bool = False) -> dict[str, str]:
    """Return the variables as the environment's `activate` script would leave them."""
    # nox, CI jobs and images set the two of uv, which would send `uv pip install` elsewhere.
    misleading = ("PYTHONHOME", "UV_PYTHON", "UV_SYSTEM_PYTHON")
    active = {name: value for name, value in environ.items() if name not in misleading}
    active["PATH"] = os.pathsep.join([str(python_in(folder).parent), *os.get_exec_path(environ)])
    active["VIRTUAL_ENV"] = str(folder)
    if is_layer and active.get("PYTHONPATH"):  # through which Nix, for one, gives its packages
        active["PYTHONPATH"] = os.pathsep.join(
            [*map(str, site_packages(folder)), active["PYTHONPATH"]]
        )
    return active


def metadata_of_wheel(path: Path) -> str:
    import zipfile

    try:
        with zipfile.ZipFile(path) as wheel:
            names = (name for name in wheel.namelist() if name.count("/") == 1)
            name = next(name for name in names if name.endswith(".dist-info/METADATA"))
            return wheel.read(name).decode(errors="replace")
    except (zipfile.BadZipFile, StopIteration):
        raise CannotRun(f"{path} is not a whole wheel; build it again") from None


def site_packages(folder: Path) -> list[Path]:
    pattern = "Lib/site-packages" if os.name == "nt" else "lib/python*/site-packages"
    return [site for site in folder.glob(pattern) if not site.parent.is_symlink()]


def info_folders(folder: Path) -> list[str]:
    """Return the name of each .dist-info folder, which holds a package's name and version."""
    entries = (entry for site in site_packages(folder) for entry in os.listdir(site))
    return sorted(entry for entry in entries if entry.endswith(".dist-info"))


def installs_digest(folder: Path) -> str:
    """Return a digest that changes when a package is installed again, even at its version."""
    names = info_folders(folder)
    records = (f"{site}/{name}/RECORD" for site in site_packages(folder) for name in names)
    written = filter(None, map(written_at, records))
    return digest([(size, date // 10**9) for size, date, _ in written])  # tar keeps only seconds


def contents_digest(folder: Path) -> str:
    """Return a digest that changes when a package or a module is added or removed."""
    entries = (entry for site in site_packages(folder) for entry in os.listdir(site))
    return digest(sorted(set(entries) - {"__pycache__"}))


def distributions(folder: Path) -> dict[str, Distribution]:
    found = {}
    for site in site_packages(folder):
        for info in sorted(site.glob("*.dist-info")):
            name, _, version = info.stem.rpartition("-")
            found[normal_name(name)] = Distribution(normal_name(name), version, info)
    return found


def interpreter_stamp(folder: Path, base: str) -> list[object] | None:
    """Return a value that changes if the folder moves, or its Python or `base` is replaced."""
    try:
        statuses = [python_in(folder).stat(), os.stat(base)]
    except OSError:
        return None
    # The folder's own path counts because scripts in it have that path written into them.
    return [str(folder), *([status.st_size, int(status.st_mtime)] for status in statuses)]
