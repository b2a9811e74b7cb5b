"""Every private name of pytest-run-parallel that is used.

Copies need `>=0.10,<0.11`. A worker with one thread does with any version, or with none.
"""

from __future__ import annotations

import functools
import inspect
import sys
import types
import warnings
from collections.abc import Callable, Collection
from typing import Any

import pytest

from .pytest_internals import silence

Test = Callable[..., Any]

PACKAGE = "pytest_run_parallel"
_MARKERS = frozenset(
    ("parallel_threads", "parallel_threads_limit", "force_parallel_threads", "iterations")
)
# Early versions have these hooks in the module that holds their fixtures.
_EARLY_HOOKS = (
    *("pytest_itemcollected", "pytest_report_collectionfinish"),
    *("pytest_report_teststatus", "pytest_terminal_summary"),
)


class RunParallel:
    """Asks the plugin how many copies each test may have.

    Its hooks are taken off, since they would run the copies and replace other plugins' status
    lines. Its options, markers and fixtures belong to another object, and stay.
    """

    def __init__(self, config: pytest.Config) -> None:
        self._plugin: Any = config.pluginmanager.get_plugin("_run-parallel")
        if self._plugin:
            config.pluginmanager.unregister(self._plugin)
        elif module := sys.modules.get(f"{PACKAGE}.plugin"):
            silence(config, module, _EARLY_HOOKS)
        known = {line.partition("(")[0] for line in config.getini("markers")}
        self._count_markers = known & {"parallel_threads", "force_parallel_threads"}

    @property
    def unsafe_fixtures(self) -> Collection[str]:
        """The fixtures that the plugin and the suite's `thread_unsafe_fixtures` call unsafe."""
        return frozenset(self._plugin.unsafe_fixtures)

    def decide(self, written: dict[Any, Test | None]) -> None:
        """Have the plugin judge each item by the test as written, whatever wraps that by now."""
        stand_in = functools.cache(_stand_in)  # one for all parameters keeps the scan cached
        for item, test in written.items():
            if test is None:
                self._judge(item)
                continue
            current = item.obj
            item.obj = stand_in(test) if isinstance(test, types.FunctionType) else _stand_in(test)
            try:
                self._judge(item)
            finally:
                item.obj = current
        # The scan's cache would keep alive what tests store on `self`.
        sys.modules[
            f"{PACKAGE}.thread_unsafe_detection"
        ].cached_thread_unsafe_identify.cache_clear()

    def _judge(self, item: pytest.Item) -> None:
        # Its scan warns when it trips, as on a proxy like `flask.g`, and a filter may raise that.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self._plugin._handle_collected_item(item)

    def threads_of(self, item: pytest.Item) -> int:
        return int(self._plugin.run_in_parallel.get(item.nodeid, 1))

    def why_one_thread(self, item: pytest.Item) -> str:
        return str(self._plugin.thread_unsafe.get(item.nodeid, "was given one thread"))

    def iterations_of(self, item: pytest.Item) -> int:
        marker = item.get_closest_marker("iterations")
        return int(marker.args[0] if marker else item.config.option.iterations)

    def override_markers(self, item: pytest.Item, iterations: int) -> None:
        """Make the plugin's fixtures, such as `num_parallel_threads`, report one thread."""
        if self._count_markers and any(mark.name in _MARKERS for mark in item.iter_markers()):
            for name in self._count_markers:
                item.add_marker(getattr(pytest.mark, name)(1), append=False)
            item.add_marker(pytest.mark.iterations(iterations), append=False)


def _stand_in(test: Test) -> Test:
    """Make a function with the test's source and globals, which decorators hide from the scan."""
    namespace = getattr(inspect.unwrap(test), "__globals__", {})
    return functools.update_wrapper(types.FunctionType((lambda: None).__code__, namespace), test)
