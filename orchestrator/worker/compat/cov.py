"""Every private name of pytest-cov that is used. tests/command/test_private_names.py tries each."""

from __future__ import annotations

import argparse
import importlib
import os
from typing import Any

import pytest

from ...protocol.messages import WorkerConfig

VARIABLES = ("COVERAGE_FILE", "COV_CORE_")  # how those that it sets for one process begin
_NO_THRESHOLD = -0.0  # not spelt 0, so that it shows when a conftest turns the threshold off


def plugin_of(config: pytest.Config) -> Any:
    """The object that measures, or None without `--cov`."""
    return config.pluginmanager.get_plugin("_cov")


def data_file_of(plugin: Any) -> str:
    return str(plugin.cov_controller.cov.config.data_file)


def findings_of(plugin: Any) -> tuple[str, float, float]:
    """After the tests: the report, the total, and the least that the total may be."""
    return plugin.cov_report.getvalue(), plugin.cov_total, plugin.options.cov_fail_under


def settings_of(config: pytest.Config) -> str:
    """The options of pytest-cov and of coverage, as text to compare. Empty without `--cov`."""
    plugin = plugin_of(config)
    if not getattr(plugin, "cov_controller", None):
        return ""
    options = (*vars(plugin.options).items(), *vars(config.option).items())
    of_cov = [(name, value) for name, value in options if "cov" in name.split("_")]
    return repr((of_cov, vars(plugin.cov_controller.cov.config)))


def is_measured(early: argparse.Namespace) -> bool:
    return bool(getattr(early, "cov_source", None)) and not early.no_cov


def measure_threads() -> None:
    """Have coverage follow the copies' threads, whatever the project's `concurrency` says."""
    kind = importlib.import_module("coverage").Coverage
    start = kind.start

    def start_with_threads(coverage: Any) -> None:
        concurrency = coverage.get_option("run:concurrency")
        if concurrency and "thread" not in concurrency:
            coverage.set_option("run:concurrency", [*concurrency, "thread"])
        start(coverage)

    kind.start = start_with_threads


def divert(early: argparse.Namespace, worker: WorkerConfig) -> None:
    """Change pytest-cov's options before it reads them, as this process's part requires."""
    if not (worker["role"] == "coverage" and worker["apply_coverage_threshold"]):
        early.cov_fail_under = _NO_THRESHOLD
    if worker["role"] != "coverage":
        early.cov_report = {"": None}
        folder = worker["coverage_folder"]
        os.makedirs(folder, exist_ok=True)
        name = os.path.basename(worker["files"])
        os.environ["COVERAGE_FILE"] = os.path.join(folder, f".coverage.{name}.data")
