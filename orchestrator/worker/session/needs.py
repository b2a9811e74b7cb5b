"""Work out from a suite's plugins and conftest files how it can be spread over processes."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

import pytest

from ...protocol.messages import LeadTiming
from ..compat import pytest_internals, xdist
from ..link import Link
from . import hook_source, known_plugins
from .hook_source import Hook

_ENDING = ("pytest_sessionfinish", "pytest_terminal_summary", "pytest_unconfigure")
_OF_THE_SESSION = ("pytest_sessionstart", *_ENDING)
START_AND_FINISH = ("pytest_sessionstart", "pytest_sessionfinish", "pytest_terminal_summary")
_OF_COLLECTION = ("pytest_collection_modifyitems", "pytest_collection_finish")
_WATCHED = (
    *(*_OF_THE_SESSION, *_OF_COLLECTION, *xdist.NODE_HOOKS),
    *("pytest_configure", "pytest_generate_tests", "pytest_runtest_logreport"),
)
_RESULT_WORDS = frozenset(("stats", "getreports", "testsfailed", "testscollected"))
_STATUS_WORDS = frozenset(("exitstatus", "pytest", "ExitCode", "OK", "NO_TESTS_COLLECTED"))
_WRITING_WORDS = frozenset(("open", "write_text", "write_bytes", "dump", "save", "to_csv"))
_FILE_WORDS = _WRITING_WORDS | {"unlink", "remove", "rmdir", "rmtree"}
_SORTING_WORDS = frozenset(("sort", "sorted", "reverse", "reversed"))


class Plugin:
    """A conftest file, or a plugin that is not well known, with the hooks that matter here."""

    def __init__(self, plugin: object, name: str) -> None:
        self.plugin = plugin
        self.name = name
        self.hooks: dict[str, Hook] = {}

    def _words(self, names: Iterable[str]) -> set[str]:
        hooks = (self.hooks[name] for name in names if name in self.hooks)
        return {word for hook in hooks for word in hook_source.words_reached(hook)}

    def _mentions(self, pattern: re.Pattern[str], names: Iterable[str]) -> bool:
        hooks = [self.hooks[name] for name in names if name in self.hooks]
        return bool(hooks) and bool(
            pattern.search(hook_source.module_source(hooks[0]))
            or pattern.search(" ".join(self._words(names)))
        )

    @property
    def expects_a_lead(self) -> bool:
        """Whether it leaves some of its work to xdist's controller."""
        return (
            any(name in self.hooks for name in xdist.NODE_HOOKS)
            or self._mentions(xdist.ANY_SIGN, _OF_THE_SESSION)
            or self._mentions(xdist.VARIABLE, ["pytest_configure"])
        )

    @property
    def reads_results(self) -> bool:
        if "pytest_runtest_logreport" in self.hooks:
            return any(name in self.hooks for name in _ENDING)
        return not _RESULT_WORDS.isdisjoint(self._words(_ENDING))

    @property
    def finishing_hook(self) -> str | None:
        """One that does more at the end than to change the exit status, or to print."""
        hook = self.hooks.get("pytest_sessionfinish")
        if hook and hook_source.words_reached(hook) - _STATUS_WORDS - {hook.__doc__}:
            return "pytest_sessionfinish"
        if self.reads_results:  # the lead has the last word
            return None
        return next((name for name in _ENDING if self._words([name]) & _FILE_WORDS), None)

    @property
    def hooks_for_workers_only(self) -> list[str]:
        """In a lead, which has run no test, these would overwrite what the workers wrote."""
        hooks = list(START_AND_FINISH) if self.finishing_hook else []
        if self._words(["pytest_unconfigure"]) & _WRITING_WORDS:
            hooks.append("pytest_unconfigure")
        return hooks

    @property
    def gives_wide_parameters(self) -> bool:
        return {"parametrize", "session"} <= self._words(["pytest_generate_tests"])

    @property
    def needs_all_tests(self) -> bool:
        hooks = [self.hooks[name] for name in _OF_COLLECTION if name in self.hooks]
        if not all(map(hook_source.takes_items_singly, hooks)):
            return True
        return bool(hooks) and not _SORTING_WORDS.isdisjoint(self._words(_OF_COLLECTION))


def unknown_plugins(config: pytest.Config, root: str) -> list[Plugin]:
    found: dict[int, Plugin] = {}
    for name in _WATCHED:
        caller = getattr(config.hook, name, None)
        for hook in caller.get_hookimpls() if caller else ():
            module = getattr(hook.function, "__module__", None) or ""
            package = known_plugins.package_of_module(module)
            if package in known_plugins.KNOWN or package == known_plugins.OWN_PACKAGE:
                continue
            path = str(getattr(hook.plugin, "__file__", None) or module)
            label = package or path.removeprefix(root + os.sep).replace(os.sep, "/")
            plugin = found.setdefault(id(hook.plugin), Plugin(hook.plugin, label))
            plugin.hooks[name] = hook.function
    return list(found.values())


class Needs:
    """The conclusions so far. Each reason names a plugin, and is empty if there is no need."""

    def __init__(self, link: Link) -> None:
        self._worker = link.config
        self._may_choose = link.config["collect"] != "lazy"
        self._reviewed: set[object] = set()
        self.lead: LeadTiming | None = None
        self.why_all_tests = ""
        self.why_one_worker = ""
        self.keeps_order = False
        self.sorters: list[Plugin] = []  # plugins that may put the tests into an order of their own
        self.markers: dict[str, str] = {}  # that relate tests, each with its plugin
        self.unaware: list[str] = []  # hooks that finish the session and know of no workers
        self.rewriters: list[
            str
        ] = []  # packages that will rewrite files to suit the tests they saw

    def review(self, config: pytest.Config) -> None:
        """Call again once more plugins have been loaded."""
        plugins = config.pluginmanager.get_plugins()
        if plugins == self._reviewed:
            return
        self._reviewed = plugins
        self.sorters, self.unaware, self.rewriters = [], [], []
        for name, known in known_plugins.installed(config):
            if known_plugins.is_active(known, config):
                self._take(name.replace("_", "-"), known)
            if known.rewrites(config.option):
                self.rewriters.append(name)
                reason = f"{name.replace('_', '-')} rewrites files to suit the tests that it sees"
                self.why_all_tests = self.why_all_tests or reason
                self.need_one_worker(reason)
        for plugin in unknown_plugins(config, self._worker["root"]):
            if plugin.expects_a_lead:
                self.lead = "first"
            else:
                if plugin.reads_results:
                    self.lead = self.lead or "last"
                if hook := plugin.finishing_hook:
                    self.unaware.append(f"{hook} of {plugin.name}")
            if plugin.gives_wide_parameters:
                self.need_all_tests(f"{plugin.name} gives parameters to the whole session")
            if self._may_choose and plugin.needs_all_tests:
                self.sorters.append(plugin)
                self.need_all_tests(f"{plugin.name} works on the list of all tests")
        if pytest_internals.limits_warnings(config):
            self.lead = self.lead or "last"
        # A suite that has xdist is taken to be right under it.
        if self.unaware and self._may_choose and not xdist.is_installed(config):
            self.need_one_worker(f"{self.unaware[0]} is written for one process")

    def _take(self, name: str, known: known_plugins.Known) -> None:
        if known.lead:
            self.lead = "first"
        if self._may_choose or known.if_partial:  # or it would delete what it has not seen in use
            if known.all_tests:
                self.why_all_tests = self.why_all_tests or f"{name} needs the list of all tests"
            if known.one_worker:
                self.need_one_worker(f"{name} needs all tests in one process")
            self.keeps_order |= known.keeps_order
            self.markers.update(dict.fromkeys(known.markers, name))

    def need_all_tests(self, reason: str) -> None:
        if self._may_choose:
            self.why_all_tests = self.why_all_tests or reason

    def need_one_worker(self, reason: str) -> None:
        self.why_one_worker = self.why_one_worker or reason

    def notice(self) -> str | None:
        """What was decided, where the matrix did not ask for it."""
        if self.why_one_worker:
            return f"{self.why_one_worker}, so each group runs in one worker"
        if self.why_all_tests and self._worker["collect"] == "auto":
            return f"{self.why_all_tests}, so each worker imports every module"
        return None
