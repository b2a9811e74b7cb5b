"""Files that pytest takes for one process's own, and that a cell's workers must share or part."""

from __future__ import annotations

import atexit
import os
import shutil
from collections.abc import Callable
from pathlib import Path

import pytest

from ...protocol import locks
from ...protocol.messages import BASETEMP_NOTE
from ..compat import pytest_internals
from ..link import Link
from . import known_plugins


class SharedFiles:
    """Sets the options for temporary folders, log files and plugins' reports."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._worker = link.config
        self._session = link.config["session"]

    @pytest.hookimpl(tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> None:
        option = config.option
        if hasattr(option, "log_file"):
            option.log_file = known_plugins.setting(config, "log_file") or None
        if self._session["is_one_of_several"]:
            self._name_outputs_after_the_cell(config)
        if getattr(option, "log_file", None):
            self._share_log_file(config)

    def _name_outputs_after_the_cell(self, config: pytest.Config) -> None:
        option, installed = config.option, known_plugins.installed(config)
        active = [known for _, known in installed if known_plugins.is_active(known, config)]
        for name in ("log_file", *(name for known in active for name in known.outputs)):
            path = known_plugins.setting(config, name)
            if isinstance(path, (str, Path)) and str(path) not in ("", "none", os.devnull):
                setattr(option, name, known_plugins.for_cell(path, self._session["cell"]))
                self._link.notice(f"each cell has its own {path}: {getattr(option, name)}")

    def _share_log_file(self, config: pytest.Config) -> None:
        option = config.option
        if (option.log_file_mode or config.getini("log_file_mode")) == "w":
            option.log_file_mode = "a"
            self._once("log-file", lambda: _emptied(option.log_file))

    @pytest.hookimpl(trylast=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        if config.pluginmanager.has_plugin("tmpdir"):
            self._share_basetemp(config)

    def _share_basetemp(self, config: pytest.Config) -> None:
        """Put each worker's temporary folder into a new one of the cell's, as xdist does."""
        given = config.option.basetemp and os.path.abspath(config.option.basetemp)

        def choose(make_as_pytest_does: Callable[[], Path]) -> Path:
            if given:
                shared = self._once("given", lambda: _fresh(Path(given, self._session["cell"])))
            else:
                shared = self._once(BASETEMP_NOTE, lambda: _kept(make_as_pytest_does))
            number = os.path.basename(self._worker["files"]).partition("-")[0]
            return Path(shared, f"worker-{number}")

        pytest_internals.choose_basetemp(config, choose)

    def _once(self, name: str, make: Callable[[], str]) -> str:
        """The result of `make`, which only the first of the cell's processes calls."""
        note = Path(self._session["folder"], name)
        note.parent.mkdir(parents=True, exist_ok=True)
        with locks.in_turn(f"{note}.lock"):
            if not note.exists():
                note.write_bytes(os.fsencode(make()))
            return os.fsdecode(note.read_bytes())


def _emptied(path: str) -> str:
    if os.path.isfile(path):
        os.truncate(path, 0)
    return path


def _fresh(folder: Path) -> str:
    shutil.rmtree(folder, ignore_errors=True)  # as pytest empties a --basetemp
    folder.mkdir(parents=True, exist_ok=True)
    return str(folder)


def _kept(make: Callable[[], Path]) -> str:
    """Make the folder, and keep its lock until the run ends, or pytest would delete it as old."""
    locks_to_renew: list[Path] = []

    def renew() -> None:
        for lock in locks_to_renew:
            if lock.parent.exists():
                lock.touch()

    atexit.register(renew)  # first, so that it runs after pytest has removed its own
    folder = make()
    locks_to_renew.append(folder / ".lock")
    return str(folder)
