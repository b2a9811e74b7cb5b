"""Make a worker one of several in its cell's session, in the way that the suite needs."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Generator, Sequence

import pluggy
import pytest

from ..compat import pytest_internals, xdist
from ..link import Link
from ..registering import HooksOf
from . import feed, known_plugins
from .identity import ShownToTests, WorkerIdentity
from .needs import COLLECTION_HOOKS, SESSION_HOOKS, Needs, unknown_hooks, watched_configure

# The hooks in which a plugin that is to see a plain pytest finds no sign of a worker.
_PLAIN_HOOKS = (
    *(*SESSION_HOOKS, *COLLECTION_HOOKS),
    *("pytest_runtest_makereport", "pytest_runtest_logreport", "pytest_runtest_teardown"),
)
_REPORTING_HOOKS = ("pytest_sessionstart", "pytest_sessionfinish", "pytest_terminal_summary")


class _TakenOver(BaseException):
    """Unwinds a run loop of the suite's that is about to run a test."""


class Membership:
    """Gives the worker its identity, tells the supervisor the suite's needs, and joins the lead."""

    def __init__(self, link: Link, needs: Needs) -> None:
        self._link = link
        self._session = link.config["session"]
        self._needs = needs
        self._identity = WorkerIdentity(link.config["identity"], self._session["uid"])
        self._config: pytest.Config | None = None
        self._start_up = contextlib.ExitStack()
        self._seen_hooks: set[pluggy.HookImpl] = set()
        self._told_limit = "none"
        self._changes_due: dict[str, tuple[str | None, str | None]] = {}  # the lead's variables
        self._has_joined = self._is_started = False
        self._is_plain = self._session["limit"] == "one-per-cell"
        self._identity.restrict(variables=not self._is_plain, attributes=True)
        self.feed: feed.Feed | None = None
        if self._session["has_lead"]:  # now, to import conftest files with its variables
            self._join()

    def pytest_addhooks(self) -> None:
        """Begin to watch the variable, before pytest imports any plugin of the suite's."""
        self._start_up.enter_context(self._identity.watching_variable())

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        self._config, needs = config, self._needs
        self._identity.attach(config)
        needs.review(config)
        # What a conftest has learnt from the variable may steer its hooks with no call to see.
        if self._identity.was_asked_for or self._is_plain:
            for hook in config.hook.pytest_configure.get_hookimpls():
                if known_plugins.is_unknown(hook):
                    needs.take_session_hook(config, hook)
        self.review(config)
        for _, known in known_plugins.installed(config):
            vars(config.option).update(dict.fromkeys(known.lead_only, False))
        # This also sees the hook of a conftest that is found later, before it is registered.
        self._start_up.enter_context(pytest_internals.before_each_hook(config, self._before_hooks))
        return (yield)

    def _before_hooks(self, name: str, hooks: Sequence[pluggy.HookImpl], _: object) -> None:
        assert self._config
        if name == "pytest_sessionstart":
            self.review(self._config)
        elif name in ("pytest_collection", "pytest_runtestloop"):
            for variable, (before, after) in self._changes_due.items():
                if after is not None and os.environ.get(variable) == before:
                    os.environ[variable] = after
        for hook in hooks if name == "pytest_configure" else ():
            if known_plugins.is_unknown(hook):
                before_more = functools.partial(self._take_session_hook, self._config, hook)
                pytest_internals.replace_hook(hook, watched_configure(hook.function, before_more))
            if self._may_see_plain_pytest(self._config, hook):
                pytest_internals.surround_hook(hook, lambda: self._identity.shown(False))

    def _take_session_hook(self, config: pytest.Config, hook: pluggy.HookImpl) -> None:
        self._needs.take_session_hook(config, hook)
        self._meet_needs(config)

    def _may_see_plain_pytest(self, config: pytest.Config, hook: pluggy.HookImpl) -> bool:
        known = known_plugins.row_of(hook)
        return known.plain if known else not self._needs.expects_workers(config, hook)

    @property
    def _lacks_a_controller(self) -> bool:
        """Whether a conftest may keep work from workers, which no process would then do."""
        is_met = self._has_joined or self._needs.lead or self._needs.plain_hook
        return self._identity.has_asking_conftest and not (is_met or self._is_started)

    def review(self, config: pytest.Config) -> None:
        """Meet the needs of the plugins and conftest files that are loaded by now."""
        self._needs.review(config)
        if self._lacks_a_controller and self._link.config["session_hooks"] == "xdist":
            self._join()
            self._link.give_way("it started before the lead")
        self._meet_needs(config, may_restart=True)
        for name in (*_PLAIN_HOOKS, "pytest_runtest_protocol"):
            for hook in getattr(config.hook, name).get_hookimpls():
                is_due = not known_plugins.is_unknown(hook) or (
                    self._needs.plain_hook and name in _PLAIN_HOOKS
                )
                is_new = hook not in self._seen_hooks
                if is_due and is_new and self._may_see_plain_pytest(config, hook):
                    self._seen_hooks.add(hook)
                    pytest_internals.surround_hook(hook, lambda: self._identity.shown(False))
                    if name not in _PLAIN_HOOKS:
                        config.pluginmanager.register(HooksOf(ShownToTests(self._identity)))

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        """Let the suite's own loops check what they like. Ours takes over at their first test."""

        def take_over(name: str, *_: object) -> None:
            if name.startswith("pytest_runtest_"):
                raise _TakenOver

        for hook in reversed(list(unknown_hooks(session.config, ["pytest_runtestloop"]))):
            if not (hook.wrapper or hook.hookwrapper):
                self._link.notice(
                    f"{self._needs.name_of(hook)} is followed only up to its first test"
                )
                watching = pytest_internals.before_each_hook(session.config, take_over)
                with watching, contextlib.suppress(_TakenOver):
                    hook.function(*[session][: len(hook.argnames)])
        return (yield)

    def finish_start_up(self) -> None:
        self._start_up.close()
        if self._lacks_a_controller:
            self._link.notice(
                f"a conftest.py reads {xdist.WORKER_VARIABLE} as it is imported, and only workers "
                'import it; if it leaves work to the controller, set session-hooks = "xdist"'
            )
        self._is_started = True
        self._may_stay()
        # In a plain pytest, only the known plugins of a lead need the attributes.
        self._identity.restrict(variables=True, attributes=self._has_joined or not self._is_plain)
        if not self._needs.plain_hook and (notice := self._needs.notice()):
            self._link.notice(notice)

    def _may_stay(self) -> bool:
        """Tell the supervisor of a new limit. It keeps one of the workers that started before."""
        needs = self._needs
        if needs.limit == self._told_limit:
            return True
        self._told_limit = needs.limit
        return self._link.confirm({"e": "needs", "limit": needs.limit, "hook": needs.plain_hook})

    def _meet_needs(self, config: pytest.Config, may_restart: bool = False) -> None:
        may_stay = self._may_stay()
        if self._is_started:  # so a worker that may not stay is dismissed in good order
            return
        if not may_stay:
            self._link.give_way("its suite allows no further worker")
        if self._needs.plain_hook and not self._is_plain:
            if may_restart and self._identity.was_asked_for:
                self._link.give_way("its plugins were imported as a worker's")
            self._is_plain = True
            self._identity.restrict(variables=False, attributes=True)
        if self._needs.lead and not self._has_joined:
            self._join()
        if self._has_joined and not self.feed:
            self.feed = feed.Feed(self._link, config, self._identity)
            config.pluginmanager.register(self.feed)

    def _join(self) -> None:
        self._has_joined, workerinput = True, self._identity.input
        conftests = pytest_internals.conftests_of(self._config) if self._config else []
        if not self._link.confirm({"e": "join", "input": workerinput, "conftests": conftests}):
            self._link.give_way("its cell has stopped")
        [(given, changes, has_other_env)] = feed.take(feed.path_of(self._link.config, "input"))
        workerinput.update(given)
        if has_other_env:  # from which the hooks may derive other values, so they go first
            self._changes_due = changes
            return
        for name, (before, after) in changes.items():
            if os.environ.get(name) != before:
                # Either the group sets it, or a conftest did and should have seen the lead's.
                if self._config and os.environ.get(name) != after:
                    self._link.give_way("it started before the lead")
            elif after is None:
                del os.environ[name]
            else:
                os.environ[name] = after

    def forbid_rewriting(self, session: pytest.Session, ran: list[pytest.Item]) -> None:
        """Silence the plugins that rewrite files, unless this process alone has run all tests."""
        if len(ran) == len(session.items) and not self._session["is_one_of_several"]:
            return
        config = session.config
        for package in sorted(self._needs.rewriters):
            for plugin in config.pluginmanager.get_plugins():
                if known_plugins.package_of(plugin) == package:
                    pytest_internals.silence(config, plugin, _REPORTING_HOOKS)
            if ran:
                name, cell = package.replace("_", "-"), self._session["cell"]
                self._link.problem(
                    f"{name} changed no file, since it needs one process that runs all tests; "
                    f"give its flags to `orchestrator exec {cell} -- pytest`",
                    kind="usage",
                )

    def disown(self, session: pytest.Session, ran: list[pytest.Item], unopened: list[str]) -> None:
        """To the hooks of a plain pytest, make this worker's share look like a user's selection."""
        if not self._needs.plain_hook or self._has_joined:
            return
        ran_here = set(ran)
        others, session.items = [item for item in session.items if item not in ran_here], ran
        if others:
            session.config.hook.pytest_deselected(items=others)
        if left_out := [*(item.nodeid for item in others), *unopened]:
            option = session.config.option
            option.deselect = [*(option.deselect or ()), *left_out]
