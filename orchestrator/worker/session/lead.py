"""A cell's lead: a pytest that runs no test, and does what belongs to the whole session.

To plugins it is xdist's controller. It is fed each worker's reports when that worker has ended.
"""

from __future__ import annotations

import contextlib
import os
import sys
import warnings
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from ...protocol.messages import NodeDown, NodeUp, unreachable
from ..compat import bdd, cov, pytest_internals, xdist
from ..compat.run_parallel import RunParallel
from ..link import Link
from . import feed, known_plugins
from .needs import SESSION_HOOKS, Needs, unknown_hooks

# Set for one process's own use, and not for the processes that it starts.
_OWN_VARIABLES = (*cov.VARIABLES, "PYTEST_VERSION", "PYTEST_CURRENT_TEST")
_ENDING = ("pytest_sessionfinish", "pytest_terminal_summary", "pytest_unconfigure")
_GATHERING = ("pytest_sessionstart", "pytest_runtestloop", "pytest_runtest_logreport")
_OF_REPORTS = ("pytest_html_", "pytest_json_")  # hooks that need what their plugin has gathered


class Lead:
    """Takes the place of collection and of the run loop, and follows the supervisor's commands."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._needs = Needs(link.config)
        for name in xdist.VARIABLES:
            os.environ.pop(name, None)
        self._variables_at_start = dict(os.environ)
        self._config: pytest.Config | None = None
        self._nodes: dict[str, xdist.Node] = {}
        self._heard_from = 0
        self._collected: set[str] = set()
        self._first_said_by: dict[object, xdist.Node] = {}
        self.failed_reports = 0
        self.finished = False

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self) -> Generator[None]:
        """Wait until a worker needs a lead, before any conftest file is imported."""
        if not self._link.confirm({"e": "join", "input": {}, "conftests": []}):
            self._link.give_way("no worker needs a lead")
        return (yield)

    @pytest.hookimpl(specname="pytest_cmdline_main")
    def pytest_after_xdist(self, config: pytest.Config) -> None:
        manager = config.pluginmanager
        for plugin in manager.get_plugins():
            known = known_plugins.KNOWN.get(known_plugins.package_of(plugin))
            if known and known.plain and plugin is not cov.plugin_of(config):
                manager.unregister(plugin)
        xdist.pose_as_controller(config, self._link.config["identity"]["count"])
        manager.register(object(), xdist.CONTROLLER)

    @pytest.hookimpl(trylast=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        RunParallel(config)  # takes its reporting off

    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_cmdline_main")
    def pytest_before_plugins(self, config: pytest.Config) -> Generator[None, object, object]:
        self._needs.review(config)
        self._config = config
        self.pytest_plugin_registered()
        return (yield)

    def pytest_plugin_registered(self) -> None:
        """Take off the hooks to which each worker is a plain pytest, since they work there."""
        if not (config := self._config):
            return
        for hook in list(unknown_hooks(config, SESSION_HOOKS)):
            if not self._needs.expects_workers(config, hook):
                callers = config.pluginmanager.get_hookcallers(hook.plugin) or ()
                adds_to_a_report = any(caller.name.startswith(_OF_REPORTS) for caller in callers)
                silenced = _ENDING if adds_to_a_report else (*_ENDING, *_GATHERING)
                pytest_internals.silence(config, hook.plugin, silenced)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self) -> bool:
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        while True:
            command = self._link.ask_as_lead()
            match command["do"]:
                case "node-up":
                    self._set_up(session.config, command)
                case "node-down":
                    self._replay(session, command)
                case "finish":
                    break
                case _:
                    unreachable(command)
        self._link.begin("shutdown")
        xdist.count_workers(session.config, self._heard_from + (not command["whole"]))
        if not command["whole"]:
            for _, known in known_plugins.installed(session.config):
                vars(session.config.option).update(known.if_partial)
        self.finished = True
        return True

    def _call(self, config: pytest.Config, name: str, **arguments: object) -> None:
        left_out = list(filter(None, [cov.plugin_of(config)]))
        config.pluginmanager.subset_hook_caller(name, left_out)(**arguments)

    def _load_conftests(self, config: pytest.Config, paths: list[str]) -> None:
        """Load the conftest files that a worker found by collecting, which the lead never does."""
        for path in sorted(set(paths).difference(pytest_internals.conftests_of(config))):
            # It may need another group's variables, and a worker reports what is wrong with it.
            with contextlib.suppress(Exception, pytest.skip.Exception):
                pytest_internals.load_conftest(config, Path(path))

    def _set_up(self, config: pytest.Config, command: NodeUp) -> None:
        self._load_conftests(config, command["conftests"])
        node = self._nodes[command["worker"]] = xdist.Node(config, command["input"])
        self._call(config, "pytest_configure_node", node=node)
        before = self._variables_at_start
        changes = {
            name: (before.get(name), os.environ.get(name))
            for name in before.keys() | os.environ.keys()
            if before.get(name) != os.environ.get(name) and not name.startswith(_OWN_VARIABLES)
        }
        with feed.create(feed.path_of(self._link.config, "input", command["worker"])) as file:
            file.write(feed.encode((node.workerinput, changes, command["has_other_env"]), {}))
        self._call(config, "pytest_testnodeready", node=node)

    def _replay(self, session: pytest.Session, command: NodeDown) -> None:
        config, retried = session.config, set(command["retried"])
        entries = feed.take(feed.path_of(self._link.config, "feed", command["worker"]))
        node = self._nodes.pop(command["worker"], None)
        for _, given, conftests in (entry for entry in entries if entry[0] == "node"):
            self._load_conftests(config, conftests)
            node = node or xdist.Node(config, given)
        if node is None:
            return
        lists = (entry[1] for entry in entries if entry[0] == "collected")
        ids = list(dict.fromkeys(nodeid for ids in lists for nodeid in ids))
        self._collected.update(ids)
        session.testscollected = len(self._collected)
        self._call(config, "pytest_xdist_node_collection_finished", node=node, ids=ids)
        for kind, *values in entries:
            if not (kind == "collectreport" and command.get("failed_to_warm_up")):
                self._replay_entry(node, kind, values, retried)
        marks = [entry for entry in entries if entry[0] in ("start", "finish")]
        if "death" in command and marks and marks[-1][0] == "start":
            _, nodeid, location = marks[-1]
            text = f"its worker ended: {command['death']}"
            failure = pytest.TestReport(nodeid, location, {}, "failed", text, "call")
            teardown = pytest.TestReport(nodeid, location, {}, "passed", None, "teardown")
            for report in (failure, teardown):
                self._log(node, report, retried)
            config.hook.pytest_runtest_logfinish(nodeid=nodeid, location=location)
        self._heard_from += 1
        # Plugins count on `workeroutput` unless there is an error.
        left_early = None if hasattr(node, "workeroutput") else "it gave way to another worker"
        self._call(config, "pytest_testnodedown", node=node, error=command.get("death", left_early))

    def _replay_entry(
        self, node: xdist.Node, kind: feed.Kind, values: list[Any], retried: set[str]
    ) -> None:
        """Call the hook that one entry of a worker's feed stands for."""
        config, hook = node.config, node.config.hook
        match kind:
            case "start":
                hook.pytest_runtest_logstart(nodeid=values[0], location=values[1])
            case "report":
                report = hook.pytest_report_from_serializable(config=config, data=values[0])
                if values[1]:
                    bdd.restore_scenario(report, values[1])
                self._log(node, report, retried)
            case "finish":
                hook.pytest_runtest_logfinish(nodeid=values[0], location=values[1])
            case "collectreport":
                if self._is_news(node, (values[0]["nodeid"], values[0]["outcome"])):
                    report = hook.pytest_report_from_serializable(config=config, data=values[0])
                    hook.pytest_collectreport(report=report)
            case "warning":
                source, module, name, about = values
                if about["when"] == "runtest" or self._is_news(node, source):
                    about["warning_message"] = _warning(module, name, *source)
                    hook.pytest_warning_recorded.call_historic(kwargs=about)
            case "end":
                node.workeroutput = values[0]
            case "node" | "collected":
                pass
            case _:
                unreachable(kind)

    def _is_news(self, node: xdist.Node, key: object) -> bool:
        """Whether no other worker has said this. Each one that imports a module repeats it."""
        return self._first_said_by.setdefault(key, node) is node

    def _log(self, node: xdist.Node, report: Any, retried: set[str]) -> None:
        if report.failed and report.nodeid in retried:
            report.outcome = "rerun"  # as pytest-rerunfailures has it, which reporters know
        self.failed_reports += report.failed
        node.sign(report)
        node.config.hook.pytest_runtest_logreport(report=report)


def _warning(module: str, name: str, text: str, file: str, line: int) -> warnings.WarningMessage:
    category = getattr(sys.modules.get(module), name, None)
    if not isinstance(category, type):
        category = type(name, (Warning,), {"__module__": module})
    return warnings.WarningMessage(text, category, file, line)
