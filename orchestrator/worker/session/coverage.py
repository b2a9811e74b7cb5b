"""pytest-cov: each worker only measures, and a last pytest reports on the data of them all.

Its private names are used here alone. tests/command/test_private_names.py checks them.
"""

from __future__ import annotations

import argparse
import os
import re
import shutil
from collections.abc import Generator
from typing import Any

import pytest

from ...protocol.messages import WorkerConfig
from ..compat import pytest_internals
from ..link import Link
from . import known_plugins, needs
from .hook_source import words_reached

VARIABLES = ("COVERAGE_FILE", "COV_CORE_")  # how those that it sets for one process begin
_COVERAGE_WORD = re.compile(r"(_|--)?cov(erage)?(\b|_)", re.IGNORECASE)


def plugin_of(config: pytest.Config) -> Any:
    """The object that measures, or None without `--cov`."""
    return config.pluginmanager.get_plugin("_cov")


def data_file_of(plugin: Any) -> str:
    return str(plugin.cov_controller.cov.config.data_file)


def findings_of(plugin: Any) -> tuple[str, float, float]:
    """After the tests: the report, the total, and the least that the total may be."""
    return plugin.cov_report.getvalue(), plugin.cov_total, plugin.options.cov_fail_under


def is_measured(early: argparse.Namespace) -> bool:
    return bool(getattr(early, "cov_source", None)) and not early.no_cov


def divert(early: argparse.Namespace, worker: WorkerConfig) -> None:
    """Change pytest-cov's options before it reads them, as this process's part requires."""
    if not (worker["combine_coverage"] and worker["apply_coverage_threshold"]):
        early.cov_fail_under = 0
    if not worker["combine_coverage"]:
        early.cov_report = {"": None}
        folder = worker["coverage_folder"]
        os.makedirs(folder, exist_ok=True)
        name = os.path.basename(worker["files"])
        os.environ["COVERAGE_FILE"] = os.path.join(folder, f".coverage.{name}.data")


class CoverageReport:
    """Takes the place of collection and tests in the pytest that combines the workers' data."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self.unreported_sources = {"pytest_cov.plugin"}  # the record has a place of its own for it
        self.failed_reports = 0
        self.finished = False

    @pytest.hookimpl(tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> None:
        """Other plugins have had their session. Here they would report that no test ran."""
        for plugin in config.pluginmanager.get_plugins():
            if known_plugins.package_of(plugin) in (
                "_pytest",
                "pytest_cov",
                known_plugins.OWN_PACKAGE,
            ):
                continue
            configure = getattr(plugin, "pytest_configure", None)
            if configure and any(map(_COVERAGE_WORD.match, words_reached(configure))):
                pytest_internals.silence(config, plugin, needs.START_AND_FINISH)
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
