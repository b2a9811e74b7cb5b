"""What an environment says about itself. A folder counts only once this file is there."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from orchestrator import files
from orchestrator.environments.spec import layout, sources


class Manifest(NamedTuple):
    """What an environment holds and was built from. A build writes this last."""

    base: str  # the interpreter that made the environment
    interpreter: list[object] | None
    info_folders: list[str]
    needs: str  # a digest of what the packages require: while it holds, the resolution does
    trees: dict[str, list[str]]  # by name: a source tree, and the folder of its build
    archives: dict[str, list[str]]  # by name: a local wheel or sdist, and its stamp
    packages: dict[str, str]
    sources: dict[str, str]
    builds: dict[str, str]
    notices: list[str]
    is_updating: bool = False
    installs: str = ""  # their digest; empty where `[[setup]]` may install a package again

    @classmethod
    def read(cls, folder: Path) -> Manifest | None:
        try:
            return cls(**files.read_json_table(folder / layout.MANIFEST))
        except TypeError:
            return None

    def write(self, folder: Path) -> None:
        files.write_json(folder / layout.MANIFEST, self._asdict())

    def changed_archives(self) -> dict[str, str]:
        """Return the path of each local wheel or sdist that is no longer the installed one."""
        archives = self.archives.items()
        return {name: path for name, (path, old) in archives if sources.stamp(Path(path)) != old}

    def damage(self, folder: Path) -> str | None:
        """Say why the environment is no longer what was built."""
        if self.interpreter != layout.interpreter_stamp(folder, self.base):
            return "its interpreter has changed or it was moved"
        if self.info_folders != layout.info_folders(folder):
            return "packages were added to it or removed"
        if not self.is_updating and self.installs not in ("", layout.installs_digest(folder)):
            return "a package in it was replaced"
        return None
