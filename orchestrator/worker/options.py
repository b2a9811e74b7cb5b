"""Take over the pytest options that only make sense for the run as a whole."""

from __future__ import annotations

import argparse
import os
import shlex
import sys
from collections import Counter
from collections.abc import Generator, Sequence
from typing import Any, NoReturn, cast

import pytest

from ..protocol.messages import PytestOptions
from .compat import cov, pytest_internals, xdist
from .link import Link

# Each option's destination, and the value that turns it off in a worker.
_FOR_THE_SUPERVISOR: PytestOptions = {
    "maxfail": 0,
    "lf": False,
    "failedfirst": False,
    "collectonly": False,
    "xmlpath": None,
    "durations": None,
}
# The options of pytest, and of well-known plugins, that leave tests out.
_FILTERS = (
    *("keyword", "markexpr", "deselect", "ignore", "ignore_glob", "override_ini", "inifilename"),
    *("splits", "num_shards", "testmon", "picked", "benchmark_only"),
)
_UNSUPPORTED = {
    "usepdb": "--pdb",
    "trace": "--trace",
    "stepwise": "--stepwise",
    "stepwise_skip": "--stepwise-skip",
    "stepwise_reset": "--stepwise-reset",
    "forever": "--forever",
    "looponfail": "--looponfail",
}


def _sets_any(config: pytest.Config, arguments: Sequence[str], names: Sequence[str]) -> bool:
    """Whether these arguments alone, without what the project always gives, set such an option."""
    if not arguments:
        return False
    given, usual = (vars(pytest_internals.parse_arguments(config, a)) for a in (arguments, []))
    return any(given.get(name) != usual.get(name) for name in names)


class Options:
    """Turns off in this process what the supervisor does for all, and notes it in `taken`."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._worker = link.config
        self.taken: PytestOptions = {}
        self.asks_for_xdist = self.schedules_groups = False
        self.running: tuple[pytest.Item, str] | None = None  # the last test begun, and its group
        self._coverage_settings = ""

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None]:
        early = early_config.known_args_namespace
        xdist.turn_off(early)
        if cov.is_measured(early):
            self.taken["coverage_report"] = repr((early.cov_fail_under, early.cov_report))
            cov.divert(early, self._worker)
            if self._worker["threads"] > 1:
                cov.measure_threads()
            self.taken["coverage"] = self._worker["role"] == "tests"
        if self._worker["threads"] > 1:
            # In case PYTEST_DISABLE_PLUGIN_AUTOLOAD is set.
            early_config.pluginmanager.load_setuptools_entrypoints("pytest11", "run-parallel")
        pytest_internals.capture_into_files(early_config, self._worker["files"])
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        option = config.option
        self.asks_for_xdist = xdist.is_asked_for(option)
        self.schedules_groups = xdist.schedules_groups(option)
        xdist.turn_off(option)
        for name, off in _FOR_THE_SUPERVISOR.items():
            if hasattr(option, name):
                self.taken.update(cast(PytestOptions, {name: getattr(option, name)}))
                setattr(option, name, off)
        # pytest-run-parallel reads it even with `-p no:terminal`.
        self.taken["verbose"] = vars(option).setdefault("verbose", 0)
        self.taken["durations_min"] = getattr(option, "durations_min", None)
        has_paths, typed = self._let_arguments_replace_tests(config), self._worker["typed"]
        by_the_caller = [*shlex.split(self._worker["inherited"]), *typed]
        self.taken["picks_tests"] = has_paths or _sets_any(config, typed, ("keyword", "markexpr"))
        self.taken["narrowed"] = has_paths or _sets_any(config, by_the_caller, _FILTERS)
        for name, flag in _UNSUPPORTED.items():
            if getattr(option, name, False):
                setattr(option, name, False)
                self._link.notice(f"{flag} is ignored; use `orchestrator exec CELL -- pytest`")
        if getattr(option, "capture", None) == "no":
            self.taken["uncaptured"] = True
            cast(Any, sys.__stdout__).reconfigure(line_buffering=True)
            if self._worker["identity"]["count"] > 1:
                self._link.notice(
                    "-s shows output only while one worker runs; "
                    "for all of it, add -j1 or use `orchestrator exec CELL -- pytest -s`"
                )
        if getattr(option, "randomly_seed", None) == "default":
            option.randomly_seed = self._worker["shuffle_seed"]
        self._set_threads(option)
        self._coverage_settings = cov.settings_of(config)
        return (yield)

    def _let_arguments_replace_tests(self, config: pytest.Config) -> bool:
        """Let paths after `--` replace the matrix's. Only pytest's parser can tell them."""
        given = Counter(config.option.file_or_dir) - Counter(self._worker["tests"])
        typed = [argument for argument in self._worker["typed"] if given[argument]]
        if typed:  # an option's value may be the same word as a path in `addopts`
            paths = pytest_internals.paths_among(config, self._worker["typed"])
            typed = [argument for argument in typed if argument in paths]
        if typed:
            config.args = typed
        return bool(typed)

    def _set_threads(self, option: argparse.Namespace) -> None:
        threads, args = self._worker["threads"], self._worker["args"]
        if not hasattr(option, "parallel_threads"):
            if threads > 1:
                raise pytest.UsageError("pytest-run-parallel is off; enable it or set threads = 1")
            return
        option.ignore_gil_enabled = True  # the worker's own check cannot be silenced by -W
        for name, flag, value in (
            ("parallel_threads", "--parallel-threads", threads),
            ("iterations", "--iterations", self._worker["iterations"]),
        ):
            if threads == 1 or not any(arg.partition("=")[0] == flag for arg in args):
                setattr(option, name, value)

    @pytest.hookimpl(trylast=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        reporter: Any = config.pluginmanager.get_plugin("terminalreporter")
        if reporter:
            pytest_internals.hide_progress(reporter)  # or it would start the text of a crash
            if chars := "".join(char for char in reporter.reportchars if char in "sxXp"):
                self.taken["report_chars"] = chars
        if cov.settings_of(config) != self._coverage_settings:
            self.taken["hooks_set_coverage"] = True
            cov.divert(config.known_args_namespace, self._worker)
        # Another plugin's `pytest_configure` may have named the file.
        if path := self.taken.get("xmlpath") or getattr(config.option, "xmlpath", None):
            self.taken["xmlpath"] = os.path.abspath(os.path.expanduser(os.path.expandvars(path)))
        pytest_internals.stop_caching_failures(config)
        if debugger := sys.modules.get("pdb"):  # pytest has put its own there, and will restore it
            vars(debugger)["set_trace"] = self._refuse_to_debug
        if isinstance(seed := getattr(config.option, "randomly_seed", None), int):
            self.taken["shuffle_seed"] = seed

    def _refuse_to_debug(self, *_: object, **__: object) -> NoReturn:
        """Stands in for the debugger that `breakpoint()` starts, since a worker has no terminal."""
        __tracebackhide__ = True
        words = ["orchestrator", "exec", self._worker["session"]["cell"], "--", "pytest"]
        if self.running:
            item, group = self.running
            path = os.path.relpath(item.path, item.config.invocation_params.dir)
            words[2] += f"-{group}"
            words += ["--parallel-threads=1"] * (self._worker["threads"] > 1)
            words.append("::".join([path, *item.nodeid.split("::", 1)[1:]]))
        pytest.fail(f"breakpoint() needs a terminal: {shlex.join(words)}")
