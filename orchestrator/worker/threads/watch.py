"""See a copy change the whole process just before it does, and tell whose code asked for it."""

from __future__ import annotations

import functools
import inspect
import os
import sys
import unittest.mock  # noqa: F401  (a test may import it only as it runs)
from collections.abc import Callable, Iterable
from types import FrameType, ModuleType
from typing import Any

import pytest

from ..compat import pytest_for_copies as internals
from .copies import Change, Copies

__tracebackhide__ = True

_SIGNALS = "sets a signal handler"
_PATCHES = "patches an object"
_MOVES = "changes the working folder"
_WARNINGS = "swaps the warning filters"
_AUDIT_EVENTS = {
    "os.chdir": _MOVES,
    "os.putenv": "changes os.environ",
    "os.unsetenv": "changes os.environ",
    "resource.setrlimit": "changes a resource limit",
}
# Where Python has no audit event: the one function that every spelling of a change ends in.
_FUNCTIONS = {
    ("_signal", "signal"): _SIGNALS,
    ("contextlib", "_RedirectStream.__enter__"): "redirects a standard stream",
    ("warnings", "catch_warnings.__enter__"): _WARNINGS,
    ("unittest", "TestCase.subTest"): "uses subtests",
    ("freezegun.api", "_freeze_time.start"): _PATCHES,
    **{
        (module, function): _PATCHES
        for module in ("unittest.mock", "mock.mock")
        for function in ("_patch.__enter__", "_patch_dict._patch_dict")
    },
    **{
        ("pytest", f"MonkeyPatch.{method}"): "uses monkeypatch"
        for method in ("setattr", "delattr", "setitem", "delitem", "syspath_prepend")
    },
}
# Code that only does what its caller asks.
_MIDDLEMEN = sys.stdlib_module_names | {"_orchestrator", "_pytest", "pluggy", "mock", "freezegun"}


class Watch:
    """Tells the running test's copies whenever one of them is about to change the process."""

    def __init__(self, config: pytest.Config, copies_here: Callable[[], Copies | None]) -> None:
        self._copies_here = copies_here
        self._patch = pytest.MonkeyPatch()
        self._unwatched = dict(_FUNCTIONS)
        if getattr(sys.flags, "context_aware_warnings", False):
            del self._unwatched["warnings", "catch_warnings.__enter__"]
        config.add_cleanup(self._patch.undo)

        def audit(event: str, arguments: tuple[Any, ...]) -> None:
            if event in _AUDIT_EVENTS:
                assignment = tuple(map(os.fsdecode, arguments)) if event == "os.putenv" else ()
                self._report(_AUDIT_EVENTS[event], assignment)

        sys.addaudithook(audit)

    def cover_new_modules(self) -> None:
        """Wrap the functions to watch in the modules that were imported since the last call."""
        for module, path in [key for key in self._unwatched if key[0] in sys.modules]:
            action = self._unwatched.pop((module, path))
            kind, _, name = path.rpartition(".")
            owner = getattr(sys.modules[module], kind, None) if kind else sys.modules[module]
            if function := getattr(owner, name, None):
                self._patch.setattr(owner, name, self._watched(function, action))

    def _watched(self, function: Callable[..., object], action: str) -> Callable[..., object]:
        @functools.wraps(function)
        def watched(*args: Any, **kwargs: Any) -> object:
            self._report(action)
            return function(*args, **kwargs)

        return watched

    def _report(self, action: str, assignment: tuple[str, ...] = ()) -> None:
        """Tell the copies of a change. The stack shows whether the suite or a library makes it."""
        if not (copies := self._copies_here()):
            return
        suite, installed_plugins = _files_of_suite_and_plugins(copies.item)
        callers = []
        frame: FrameType | None = sys._getframe()
        while frame:
            file = str(frame.f_globals.get("__file__"))  # hypothesis forges the code's own
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            if package not in _MIDDLEMEN or internals.acts_on_its_own(frame) or file in suite:
                callers.append((file, frame.f_lineno))
            frame = frame.f_back
        is_asked_by_suite = any(file in suite for file, _ in callers)
        if action == _PATCHES and not is_asked_by_suite:
            text = f"has a decorator or a plugin that {action}"
            copies.before_change(Change(text, is_before_body=True))
        elif callers:
            file, line = callers[0]
            text = f"{action} at {os.path.basename(file)}:{line}"
            # A library may be its own plugin, so a plugin counts only where pytest has called it.
            is_the_tests = file in suite or (file in installed_plugins and not is_asked_by_suite)
            needs_main_thread, is_chdir = action == _SIGNALS, action == _MOVES
            change = Change(text, is_the_tests, needs_main_thread, is_chdir=is_chdir)
            copies.before_change(change._replace(assignment=assignment))


@functools.lru_cache(maxsize=1)
def _files_of_suite_and_plugins(item: Any) -> tuple[set[object], set[object]]:
    """The files that pytest knows as the suite's own, and those of the installed plugins."""
    manager = item.config.pluginmanager

    def files(plugins: Iterable[object]) -> set[object]:
        modules = (vars(plugin) for plugin in plugins if isinstance(plugin, ModuleType))
        return {module.get("__file__") for module in modules if module["__package__"] != "_pytest"}

    installed = files(plugin for plugin, _ in manager.list_plugin_distinfo())
    suite = files(manager.get_plugins()) - installed | {str(item.path)}
    if getattr(item.obj, "__name__", "") == getattr(item, "originalname", None):  # not a wrapper
        suite |= files([inspect.getmodule(item.obj)])  # of an inherited test, it is another file
    return suite, installed
