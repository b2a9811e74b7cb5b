"""Make a worker one of several in its cell's session, in the way that the suite needs."""

from __future__ import annotations

import functools
import os
from collections.abc import Generator
from typing import NoReturn

import pytest

from ...protocol.messages import SuiteNeeds
from ..compat import pytest_internals, xdist
from ..link import Link
from . import feed, identity, known_plugins
from .needs import START_AND_FINISH, Needs


class Membership:
    """Gives the worker its identity, tells the supervisor the suite's needs, and joins the lead."""

    def __init__(self, link: Link, needs: Needs) -> None:
        self._link = link
        self._worker = link.config
        self._session = link.config["session"]
        self._needs = needs
        self._given = identity.claim(link.config["identity"], self._session["uid"])
        self._config: pytest.Config | None = None
        self._told: SuiteNeeds = {"e": "needs", "lead": False, "one_worker": False, "unaware": []}
        self._has_joined = self._is_started = False
        self.feed: feed.Feed | None = None
        if self._session["has_lead"]:  # now, to import conftest files with its variables
            self._join()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        self._config = config
        if uid := getattr(config.option, "testrunuid", None):
            self._given["testrunuid"] = uid
            os.environ.update(xdist.variables(self._given))
        identity.attach(config, self._given, self._on_asking)
        self.review(config)
        for _, known in known_plugins.installed(config):
            vars(config.option).update(dict.fromkeys(known.lead_only, False))
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> Generator[None]:
        self.review(session.config)
        return (yield)

    @functools.cached_property
    def _is_alone(self) -> bool:
        """Another may have been started before this was known. One must leave before its hooks."""
        if self._session["has_one_worker"]:
            return True
        try:
            os.makedirs(self._session["folder"], exist_ok=True)
            group = os.path.basename(self._worker["files"]).partition("-")[2]
            # Not a lock: the first may have run everything and ended by the time another looks.
            os.mkdir(os.path.join(self._session["folder"], f"first-of-{group}"))
        except OSError as error:
            return not isinstance(error, FileExistsError)
        return True

    def review(self, config: pytest.Config) -> None:
        """Whenever more plugins or conftest files may have been loaded."""
        self._needs.review(config)
        self._meet_needs(config)
        if self._needs.why_one_worker and not self._is_alone:
            self._give_way("its group runs in one worker")

    def finish_start_up(self, config: pytest.Config) -> None:
        self._meet_needs(config)
        self._is_started = True
        if notice := self._needs.notice():
            self._link.notice(notice)

    def _on_asking(self) -> None:
        if not self._is_started and self._config:
            self._needs.lead = "first"
            self._meet_needs(self._config)

    def _meet_needs(self, config: pytest.Config) -> None:
        needs = self._needs
        found: SuiteNeeds = {
            "e": "needs",
            "lead": needs.lead is not None,
            "one_worker": bool(needs.why_one_worker),
            "unaware": needs.unaware,
        }
        if found != self._told:
            self._told = found
            self._link.emit(found)
        if needs.lead == "first" and not self._has_joined:
            self._join()
        if (needs.lead or self._has_joined) and not self.feed:
            self.feed = feed.Feed(self._link, config, self._given)
            config.pluginmanager.register(self.feed)

    def _join(self) -> None:
        self._has_joined = True
        conftests = pytest_internals.conftests_of(self._config) if self._config else []
        if not self._link.confirm({"e": "join", "input": self._given, "conftests": conftests}):
            self._give_way("its cell has stopped")
        [(given, changes)] = feed.take(feed.path_of(self._worker, "input"))
        self._given.update(given)
        for name, (before, after) in changes.items():
            if os.environ.get(name) != before:
                # Either the group sets it, or a conftest did and should have seen the lead's.
                if self._config and os.environ.get(name) != after:
                    self._give_way("it started before the lead")
            elif after is None:
                del os.environ[name]
            else:
                os.environ[name] = after

    def _give_way(self, reason: str) -> NoReturn:
        self._link.emit({"e": "retire", "reason": reason})
        self._link.emit({"e": "done"})
        os._exit(0)

    def forbid_rewriting(self, session: pytest.Session, ran: list[pytest.Item]) -> None:
        """Unless this process has run every test, and no other cell edits the same files."""
        if len(ran) == len(session.items) and not self._session["is_one_of_several"]:
            return
        config = session.config
        for package in self._needs.rewriters:
            for plugin in config.pluginmanager.get_plugins():
                if known_plugins.package_of(plugin) == package:
                    pytest_internals.silence(config, plugin, START_AND_FINISH)
            if ran:
                name, cell = package.replace("_", "-"), self._session["cell"]
                self._link.problem(
                    f"{name} changed no file, since it needs one process that runs all tests; "
                    f"give its flags to `orchestrator exec {cell} -- pytest`",
                    kind="usage",
                )

    def disown(self, session: pytest.Session, ran: list[pytest.Item], unopened: list[str]) -> None:
        """To hooks that expect one process, make this one's share look like a user's selection."""
        if not self._needs.unaware or self._has_joined:
            return
        own = set(ran)
        others, session.items = [item for item in session.items if item not in own], ran
        if others:
            session.config.hook.pytest_deselected(items=others)
        if left_out := [*(item.nodeid for item in others), *unopened]:
            option = session.config.option
            option.deselect = [*(option.deselect or ()), *left_out]
