"""Find every module, import each only when it is handed out, and put its tests into groups."""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Generator, Mapping
from pathlib import Path
from typing import Any

import pytest

from ...protocol import selectors
from ...protocol.ids import TestId, module_of
from ...protocol.messages import CollectionError, Order, bounded
from ..compat.pytest_internals import (
    before_each_hook,
    excuse_arguments,
    has_wide_parameters,
    is_given_wide_parameters,
    marker_test,
    tests_in,
)
from ..link import Link
from ..options import Options
from ..results import failure_text, skip_reason, summary_line
from ..session import known_plugins
from ..session.membership import Membership
from ..session.needs import ORDERING_HOOKS, Needs, unknown_hooks
from . import order

_SITE_PACKAGES = tuple(  # more than one in a layer above the user's environment
    os.path.realpath(entry) + os.sep
    for entry in sys.path
    if os.path.basename(entry) in ("site-packages", "dist-packages")
)
_PATCHING = {name for known in known_plugins.KNOWN.values() for name in known.lasting_patches}


class Collection:
    """Finds the modules as pytest starts, and turns each into tests when it is asked for."""

    def __init__(self, link: Link, needs: Needs, membership: Membership, options: Options) -> None:
        self._link = link
        self._needs = needs
        self._membership = membership
        self._options = options
        self._worker = link.config
        self._deferring = self._is_discovered = self._is_loading = self._shows_all = False
        self._lock = threading.RLock()
        self._names: dict[Path, str] = {}
        self._deferred: dict[str, list[pytest.File]] = defaultdict(list)
        self._opened: dict[str, list[pytest.Item]] = {}  # imported, and not yet shown to hooks
        self._as_collected: list[pytest.Item] = []
        self._items: dict[str, list[pytest.Item]] = defaultdict(list)
        self._errors: list[CollectionError] = []
        self._markers: dict[str, Callable[[pytest.Item], bool]] = {}
        self.order: Order | None = None
        self.modules: dict[str, None] = {}  # in pytest's order

    def module_of(self, path: Path) -> str:
        """A file's name in ids: from the project's root, or from site-packages with --pyargs."""
        if path not in self._names:
            text = str(path)
            base = next((site for site in _SITE_PACKAGES if text.startswith(site)), None)
            self._names[path] = _relative(text, base or self._worker["root"])
        return self._names[path]

    def _id_of(self, node: pytest.Item | pytest.Collector) -> str:
        name = TestId.parse(node.nodeid).name
        if not name and isinstance(node, pytest.Item):
            name = node.name
        return str(TestId(self.module_of(node.path), name))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> Generator[None, object, object]:
        self._compile_markers()
        config = session.config
        config.args = [
            argument
            for argument in config.args
            if self.module_of(session.startpath / module_of(argument)) not in self._worker["broken"]
        ]
        with before_each_hook(config, self._before_hooks):
            result = yield
        self._deferring = False
        for item in session.items:
            self._items[self.module_of(item.path)].append(item)
        if self.has_all_tests:
            self.modules = dict.fromkeys(self._items)
            tests = self._by_id(session.items)
            groups = {test_id: self.group_of(test_id, item) for test_id, item in tests.items()}
            was_sorted = order.crosses_modules(self._as_collected, session.items)
            self.order = order.order_of(tests, groups, self._needs, was_sorted)
        else:
            self.modules.update(dict.fromkeys(self._items))
            if self._worker["collect"] == "auto":
                on_reading_items(session, functools.partial(self._show_all_tests, session))
        return result

    def _show_all_tests(self, session: pytest.Session, reader: str) -> None:
        """Import the other modules when a fixture or a test looks at `session.items`."""
        if known_plugins.package_of_module(reader) in known_plugins.KNOWN:
            return
        with self._lock:  # copies of a test may ask at once
            if not (self._is_loading or self._shows_all):
                self._shows_all = True
                for module in list(self.modules):
                    self.load(session, module)
                session.items = [item for module in self.modules for item in self._items[module]]

    @property
    def has_all_tests(self) -> bool:
        return self._needs.wants_all_tests

    @property
    def paths(self) -> list[Path]:
        """The files of all test modules."""
        return [path for path, module in self._names.items() if module in self.modules]

    @property
    def unopened(self) -> list[str]:
        """pytest's ids of the files that this worker never imported."""
        return [node.nodeid for nodes in self._deferred.values() for node in nodes]

    def _before_hooks(self, name: str, hooks: Any, arguments: Mapping[str, Any]) -> None:
        """Decide what to import before any hook sees tests, even a wrapper outside ours."""
        if name != "pytest_collection_modifyitems" or self._is_discovered:
            return
        session, items = arguments["session"], arguments["items"]
        self._is_discovered, self._deferring = True, False
        self._link.begin("start-up")  # a crash in a hook is not the last module's
        self._membership.review(session.config)  # every conftest has been loaded by now
        if self._options.schedules_groups:
            self._needs.need_all_tests("--dist loadgroup ties tests together")
        elif len(self._deferred) > 1 and has_wide_parameters(session):
            self._needs.need_all_tests("a fixture that modules share has parameters")
        if self.has_all_tests and self._deferred:
            self._import_the_rest(session, items)
            self._link.begin("start-up")
            self._membership.review(session.config)  # and the plugins that test modules name
            hooks[:] = session.config.hook.pytest_collection_modifyitems.get_hookimpls()
        self._as_collected = list(items)
        # A suite that is run with workers is used to an order that holds only within each.
        expects_workers = self._options.asks_for_xdist or self._worker["session_hooks"] == "xdist"
        if self._worker["collect"] != "lazy" and not expects_workers:
            order.hold_to_the_order_of_hooks(session, self._needs)
        if self._needs.led_hook and not expects_workers:
            self._link.notice(
                f"xdist is installed, so {self._needs.led_hook} runs in a lead and in each worker; "
                'if it is written for one process, add "-p no:xdist" to pytest-args'
            )

    def _import_the_rest(self, session: pytest.Session, items: list[pytest.Item]) -> None:
        """Add the tests of all modules that hooks have not seen, in pytest's order."""
        named = {item.nodeid for item in items}
        self._open(session, *self._deferred)
        for module in list(self._opened):
            items.extend(item for item in self._opened.pop(module) if item.nodeid not in named)
        places = {module: place for place, module in enumerate(self.modules)}
        items.sort(key=lambda item: places.get(self.module_of(item.path), len(places)))

    def _compile_markers(self) -> None:
        for selector in self._worker["selectors"]:
            if selector["markers"]:
                try:
                    self._markers[selector["name"]] = marker_test(selector["markers"])
                except Exception as error:
                    raise pytest.UsageError(f"groups.{selector['name']}.markers: {error}") from None

    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_make_collect_report")
    def pytest_watch_collector(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        # While the session resolves its arguments, it opens the files that were named with `::`.
        if isinstance(collector, pytest.Session):
            self._deferring = not self.has_all_tests
            excuse_arguments(collector, self._is_within_an_error)
        if not report.passed:
            self._errors.append(self._error(collector, report))
        return report

    def _is_within_an_error(self, argument: str) -> bool:
        """Whether a named test's folder, module or class failed or skipped as it was collected."""
        path, name = TestId.parse(argument)
        holders = TestId(self.module_of(Path(path)), name).holders()
        return any(error["id"] in holders for error in self._errors)

    @pytest.hookimpl(tryfirst=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Any:
        if not isinstance(collector, pytest.File):
            return None
        module = self.module_of(collector.path)
        if module in self._worker["broken"]:
            return pytest.CollectReport(collector.nodeid, "passed", None, [])
        self.modules[module] = None
        if self._deferring and collector.path.name != "conftest.py":
            self._deferred[module].append(collector)
            return pytest.CollectReport(collector.nodeid, "passed", None, [])
        if not self._shows_all:  # or the running test would no longer be blamed for a crash
            self._link.begin("import", module)
        return None

    def _error(self, collector: pytest.Collector, report: pytest.CollectReport) -> CollectionError:
        error = CollectionError(
            id=self._id_of(collector), nodeid=report.nodeid, outcome="error", threads=0, seconds=0
        )
        if report.skipped:
            return {**error, "outcome": "skipped", "message": skip_reason(report)}
        raised = getattr(getattr(report, "call", None), "excinfo", None)
        if raised and isinstance(raised.value.__cause__ or raised.value, SyntaxError):
            error["is_syntax_error"] = True
        details = bounded(failure_text(report))
        return {**error, "message": summary_line(report), "details": details}

    def take_errors(self) -> list[CollectionError]:
        """Modules, classes and folders that failed or were skipped since the last call."""
        errors, self._errors = self._errors, []
        return errors

    def load(self, session: pytest.Session, module: str) -> dict[str, pytest.Item]:
        """Import a module if that is still to do, and return its selected tests by id."""
        self._is_loading, plugins = True, session.config.pluginmanager.get_plugins()
        self._open(session, module)
        if plugins != session.config.pluginmanager.get_plugins():
            self._membership.review(session.config)
        if module in self._opened:
            self._show_to_hooks(session, module)
        items = self._items[module]
        if not self.has_all_tests and self._worker["collect"] == "auto":
            self._allow_for_wide_fixtures(session, items)
        self._is_loading = False
        return self._by_id(items)

    def _open(self, session: pytest.Session, *modules: str) -> None:
        for module in modules:
            if nodes := self._deferred.pop(module, None):
                self._opened[module] = [item for node in nodes for item in tests_in(session, node)]

    def _show_to_hooks(self, session: pytest.Session, module: str) -> None:
        """Let the hooks select among a module's tests. An unknown one is shown all tests."""
        config, is_auto = session.config, self._worker["collect"] == "auto"
        # One that was there from the start would have had every module imported by now.
        late = next(unknown_hooks(config, ORDERING_HOOKS), None) if is_auto else None
        if late:
            self._link.notice(
                f"{self._needs.name_of(late)} is loaded by a test module, too late to order tests "
                'or to apply to all of them; set collect = "all"'
            )
            items = [item for selected in self._items.values() for item in selected]
            earlier = set(items)
            self._import_the_rest(session, items)
            self._link.begin("import", module)
        else:
            named, earlier = {item.nodeid for item in self._items[module]}, set()
            items = [item for item in self._opened.pop(module) if item.nodeid not in named]
        session.items = items
        config.hook.pytest_collection_modifyitems(session=session, config=config, items=items)
        session.items = [item for item in session.items if item not in earlier]
        config.hook.pytest_collection_finish(session=session)
        session.testscollected += len(session.items)
        for item in session.items:
            home = self.module_of(item.path) if late else module
            self._items[home if home in self.modules else module].append(item)

    def _allow_for_wide_fixtures(self, session: pytest.Session, items: list[pytest.Item]) -> None:
        """Deal with what outlasts a module, and shows only once the module has been imported."""
        if any(not _PATCHING.isdisjoint(getattr(item, "fixturenames", ())) for item in items):
            self._open(session, *self._deferred)
        if len(self.modules) > 1 and any(map(is_given_wide_parameters, items)):
            self._link.notice(
                "tests give parameters to a fixture that modules share, so each module builds it "
                'again; collect = "all" builds it once for each parameter'
            )

    def _by_id(self, items: list[pytest.Item]) -> dict[str, pytest.Item]:
        tests: dict[str, pytest.Item] = {}
        for item in items:
            test_id, copy = (plain := self._id_of(item)), 1
            while test_id in tests:  # as with --keep-duplicates
                copy += 1
                test_id = f"{plain} #{copy}"
            tests[test_id] = item
        return tests

    def report_added(self, session: pytest.Session) -> None:
        """Object to tests that were put into `session.items` while another ran."""
        collected = {item for items in self._items.values() for item in items}
        if added := [item.nodeid for item in vars(session)["items"] if item not in collected]:
            self._link.problem(
                f"{added[0]} was added to session.items during the run, and did not run; "
                "add it while tests are collected"
            )

    def group_of(self, test_id: str, item: pytest.Item) -> str:
        *choosy, catch_all = self._worker["selectors"]
        for selector in choosy:
            name = selector["name"]
            if any(selectors.takes(entry, test_id) for entry in selector["paths"]):
                return name
            if any(fixture in getattr(item, "fixturenames", ()) for fixture in selector["uses"]):
                return name
            if name in self._markers and self._markers[name](item):
                return name
        return catch_all["name"]


def _relative(path: str, start: str) -> str:
    try:
        return Path(os.path.relpath(path, start)).as_posix()
    except ValueError:  # it is on another drive
        return Path(path).as_posix()


def on_reading_items(session: pytest.Session, notify: Callable[[str], None]) -> None:
    """Call `notify` with the name of each module that is about to read `session.items`."""

    def read(session: pytest.Session) -> object:
        notify(sys._getframe(1).f_globals.get("__name__", ""))
        return vars(session)["items"]

    items = property(read, lambda session, items: vars(session).update(items=items))
    session.__class__ = type("Session", (type(session),), {"items": items})
