"""Gives a group's copies to a pytest that `orchestrator exec` starts, where no worker does.

It has a folder to itself, because that folder is put on the cell's `PYTHONPATH`.
"""

from __future__ import annotations

import importlib
import json
import os
import sys
import types
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

_PACKAGE = "_orchestrator"
_COPIES = pytest.StashKey[Any]()


def _from_worker(module: str) -> Any:
    if _PACKAGE not in sys.modules:
        sys.modules[_PACKAGE] = types.ModuleType(_PACKAGE)
        sys.modules[_PACKAGE].__path__ = [str(Path(__file__).parents[3])]
    return importlib.import_module(f"{_PACKAGE}.worker.{module}")


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(_from_worker("hooks"))


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> None:
    settings = json.loads(os.environ["ORCHESTRATOR_COPIES"])
    if not hasattr(config.option, "parallel_threads"):
        if settings["threads"] > 1:
            raise pytest.UsageError("pytest-run-parallel is off; enable it or set threads = 1")
        return
    typed = {str(word).partition("=")[0] for word in config.invocation_params.args}
    if "--parallel-threads" not in typed:
        config.option.parallel_threads = settings["threads"]
    elif str(config.option.parallel_threads) == "auto":
        settings["threads"] = os.cpu_count() or 1
    else:
        settings["threads"] = int(config.option.parallel_threads)
    if "--iterations" in typed:
        settings["iterations"] = config.option.iterations
    config.option.iterations = settings["iterations"]
    config.stash[_COPIES] = _from_worker("threads").Threads(settings)
    config.pluginmanager.register(config.stash[_COPIES])


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(
    item: pytest.Item, nextitem: pytest.Item | None
) -> Generator[None, object, object]:
    try:
        done = yield
    finally:
        account = item.config.stash[_COPIES].end(item) if _COPIES in item.config.stash else None
    if account and account["is_void"]:  # there is no other worker, so it runs once in this one
        return item.ihook.pytest_runtest_protocol(item=item, nextitem=nextitem)
    return done
