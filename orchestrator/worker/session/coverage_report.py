"""Under pytest-cov each worker only measures, and a last pytest reports on the data of them all."""

from __future__ import annotations

import os
import shutil
from collections.abc import Generator

import pytest

from ..compat import pytest_internals
from ..compat.cov import data_file_of, findings_of, plugin_of
from ..link import Link
from . import known_plugins
from .needs import COLLECTION_HOOKS, SESSION_HOOKS

_ALL_BUT_CONFIGURING = (*SESSION_HOOKS, *COLLECTION_HOOKS)


class CoverageReport:
    """Takes the place of collection and tests in the pytest that combines the workers' data."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self.failed_reports = 0
        self.finished = False

    @pytest.hookimpl(tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> None:
        """Take off the other plugins, which have had their session and would report no test."""
        for plugin in config.pluginmanager.get_plugins():
            package = known_plugins.package_of(plugin)
            if package in ("_pytest", "pytest_cov", known_plugins.OWN_PACKAGE):
                continue
            if self._link.config["hooks_set_coverage"] and package not in known_plugins.KNOWN:
                pytest_internals.silence(config, plugin, _ALL_BUT_CONFIGURING)
            elif config.pluginmanager.is_registered(plugin):
                config.pluginmanager.unregister(plugin)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self) -> bool:
        return True

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        plugin = plugin_of(session.config)
        data_file = data_file_of(plugin)
        folder = self._link.config["coverage_folder"]
        os.makedirs(os.path.dirname(os.path.abspath(data_file)), exist_ok=True)
        for name in os.listdir(folder):
            # pytest-cov combines every file that is named after its own.
            shutil.copy(os.path.join(folder, name), data_file + name)
        result = yield
        text, total, least = findings_of(plugin)
        self._link.emit({"e": "coverage", "text": text})
        if session.testsfailed:
            self._link.problem(f"total coverage of {total:.2f}% is below {least}%")
            self.failed_reports += 1
        self.finished = True
        return result
