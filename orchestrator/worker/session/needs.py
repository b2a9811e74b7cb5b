"""Decide how a suite may be spread over processes, from the hooks that it has.

No hook is read or judged. A known plugin has its row in `known_plugins`, and any other hook gets
the model that is safe for its kind, unless the matrix says more.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FrameType

import pluggy
import pytest

from ...protocol.messages import WorkerConfig, WorkerLimit
from ..compat import pytest_internals, xdist
from . import known_plugins

SESSION_HOOKS = (
    *("pytest_cmdline_main", "pytest_sessionstart", "pytest_runtestloop"),
    *("pytest_sessionfinish", "pytest_terminal_summary", "pytest_unconfigure"),
)
ORDERING_HOOKS = ("pytest_collection_modifyitems", "pytest_collection_finish")
COLLECTION_HOOKS = (*ORDERING_HOOKS, "pytest_collection", "pytest_itemcollected")
_DECLARING = frozenset(
    method.__code__
    for method in (pytest.Config.addinivalue_line, pytest.Config.getini, pytest.Config.getoption)
)


def unknown_hooks(config: pytest.Config, names: Iterable[str]) -> Iterator[pluggy.HookImpl]:
    """The hooks of these names that come from a conftest, or from a plugin that is not known."""
    for name in names:
        if caller := getattr(config.hook, name, None):
            yield from filter(known_plugins.is_unknown, caller.get_hookimpls())


class Needs:
    """The conclusions so far. Each reason names a plugin, and is empty if there is no need."""

    def __init__(self, worker: WorkerConfig) -> None:
        self._worker = worker
        self._may_choose = worker["collect"] != "lazy"
        self._follows_xdist = worker["session_hooks"] == "xdist"
        self.lead = self.keeps_order = self._only_hooks_want_all = False
        self.why_all_tests = self.why_one_worker = ""
        self.plain_hook = ""  # an unknown hook for the whole session, that gets a plain pytest
        self.led_hook = ""  # one that gets a lead only because xdist is installed
        self.markers: dict[str, str] = {}  # that relate tests, each with its plugin
        self.rewriters: set[str] = set()  # packages that rewrite files to suit the tests they saw

    @property
    def limit(self) -> WorkerLimit:
        if self.plain_hook:
            return "one-per-cell"
        return "one-per-group" if self.why_one_worker else "none"

    def name_of(self, hook: pluggy.HookImpl) -> str:
        """The hook's function, and its conftest file or its package."""
        module = known_plugins.module_of(hook)
        path = str(getattr(hook.plugin, "__file__", None) or module)
        file = path.removeprefix(self._worker["root"] + os.sep).replace(os.sep, "/")
        function = getattr(hook.function, "__name__", "a hook")
        return f"{function} of {known_plugins.package_of_module(module) or file}"

    def review(self, config: pytest.Config) -> None:
        """Add what the plugins that are loaded by now need."""
        self._follows_xdist |= xdist.is_installed(config)
        for name, known in known_plugins.installed(config):
            if known_plugins.is_active(known, config):
                self._take_known(name.replace("_", "-"), known)
            if known.rewrites and known.rewrites(config.option):
                self.rewriters.add(name)
                reason = f"{name.replace('_', '-')} rewrites files to suit the tests that it sees"
                self.why_all_tests = self.why_all_tests or reason
                self.need_one_worker(reason)
        has_node_hooks = any(unknown_hooks(config, xdist.NODE_HOOKS))
        self.lead |= has_node_hooks
        self.lead |= pytest_internals.limits_warnings(config)
        for hook in unknown_hooks(config, SESSION_HOOKS):
            self.take_session_hook(config, hook)
            if self._follows_xdist and not has_node_hooks:
                self.led_hook = self.led_hook or self.name_of(hook)
        for hook in unknown_hooks(config, COLLECTION_HOOKS):
            self._only_hooks_want_all |= not self.why_all_tests
            self.need_all_tests(f"{self.name_of(hook)} may need the list of all tests")

    def _take_known(self, name: str, known: known_plugins.Known) -> None:
        self.lead |= known.lead
        if self._may_choose or known.if_partial:  # or it would delete what it has not seen in use
            if known.all_tests:
                self.why_all_tests = self.why_all_tests or f"{name} needs the list of all tests"
            if known.one_worker:
                self.need_one_worker(f"{name} needs all tests in one process")
            self.keeps_order |= known.keeps_order
            self.markers.update(dict.fromkeys(known.markers, name))

    def expects_workers(self, config: pytest.Config, hook: pluggy.HookImpl) -> bool:
        """Whether an unknown hook is taken to be right with xdist's controller and workers."""
        node_hooks = unknown_hooks(config, xdist.NODE_HOOKS)
        return self._follows_xdist or any(hook.plugin is other.plugin for other in node_hooks)

    def take_session_hook(self, config: pytest.Config, hook: pluggy.HookImpl) -> None:
        if self.expects_workers(config, hook):
            self.lead = True
        elif not self.plain_hook:
            self.plain_hook = self.name_of(hook)

    def need_all_tests(self, reason: str) -> None:
        if self._may_choose:
            self.why_all_tests = self.why_all_tests or reason

    def need_one_worker(self, reason: str) -> None:
        self.why_one_worker = self.why_one_worker or reason

    @property
    def wants_all_tests(self) -> bool:
        # With several groups, each must still be spared the imports of the others.
        is_plain = (
            bool(self.plain_hook) and self._may_choose and len(self._worker["selectors"]) == 1
        )
        return self._worker["collect"] == "all" or bool(self.why_all_tests) or is_plain

    def notice(self) -> str | None:
        """Say what was decided where the matrix did not ask for it, and what would be quicker."""
        if self.why_one_worker:
            return f"{self.why_one_worker}, so each group runs in one worker"
        if self.why_all_tests and self._worker["collect"] == "auto":
            advice = '; if it takes each test by itself, set collect = "lazy"'
            notice = f"{self.why_all_tests}, so each worker imports every module"
            return notice + (advice if self._only_hooks_want_all else "")
        return None


def watched_configure(
    hook: Callable[..., object], before_more: Callable[[], None]
) -> Callable[..., object]:
    """Make a `pytest_configure` call `before_more` just before it does more than declare markers.

    Most only declare markers, which any number of workers may do.
    """

    @functools.wraps(hook)
    def call(*arguments: object) -> object:
        def see(frame: FrameType, event: str, builtin: object) -> None:
            if event == "call":
                source, is_harmless = frame.f_back, frame.f_code in _DECLARING
            elif event == "c_call":
                source, is_harmless = frame, type(getattr(builtin, "__self__", None)) in (str, dict)
            else:
                return
            is_from_the_hook = source and source.f_back and source.f_back.f_code is call_code
            if is_from_the_hook and not is_harmless:
                sys.setprofile(None)
                before_more()

        if sys.getprofile() is not None or not hasattr(hook, "__code__"):  # it cannot be watched
            before_more()
            return hook(*arguments)
        call_code = sys._getframe().f_code
        sys.setprofile(see)
        try:
            return hook(*arguments)
        finally:
            if sys.getprofile() is see:
                sys.setprofile(None)

    return call
