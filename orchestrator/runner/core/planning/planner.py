"""Turn what a cell's workers find into planned tests and queued work.

A group's `env` can change which modules and tests there are. So the groups with the same `env`
form a view, each view imports the modules that may hold its tests, and speaks only for its groups.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from orchestrator.protocol.ids import module_of
from orchestrator.protocol.messages import Collected, CollectionError, Order, Ready
from orchestrator.protocol.outcomes import FAILING
from orchestrator.runner.core.planning import routing, sequences
from orchestrator.runner.core.scheduling.queue import GroupQueue, Unit

if TYPE_CHECKING:
    from orchestrator.runner.core.cell import CellRun


class Planner:
    """Takes `ready` and `collected` events, and fills the queues of its cell."""

    def __init__(self, run: CellRun, sorts_by_time: bool) -> None:
        self._run = run
        self._cell = run.cell
        self._inventory = run.inventory
        self._selection = run.selection
        self._sorts_by_time = sorts_by_time
        self._queues = {name: one for name, one in run.queues.items() if not one.group.command}
        self._views = {name: self._inventory.views[name] for name in self._queues}
        self._seen: set[str] = set()  # views whose worker has started
        self._queued: set[tuple[str, str]] = set()  # module and view
        self._orders: dict[str, Order] = {}  # by view

    def discovered(self, finder: GroupQueue, event: Ready) -> None:
        view, order = self._views[finder.group.name], event.get("order")
        self._inventory.add_modules(event["modules"])
        is_first, is_new = not self._seen, view not in self._seen
        self._seen.add(view)
        if is_first:
            bonded = sequences.representatives(sequences.bonds(order).values() if order else ())
            if shard := self._selection.split(event["modules"], bonded):
                self._run.note({"e": "set", "shards": [shard]})
        for queue in self._queues.values():
            if is_first or self._views[queue.group.name] == view:
                queue.stop_expecting()
        modules = list(filter(self._selection.is_in_this_shard, event["modules"]))
        # Where a worker imports everything, each view's own must tell of its modules and order.
        views = {view} if event.get("has_all_tests") else set(self._views.values())
        if order and is_new and not any(one == view for _, one in self._queued):
            self._plan_in_order(view, finder.group.name, order, set(modules))
        else:
            self._queue_modules(modules, views if is_first else {view})
        if is_first:
            self._expect_other_views(view, views)
        self._report_errors(finder, event["errors"])

    def _expect_other_views(self, scouts: str, served: set[str]) -> None:
        """A group's own `env` can make a conftest show modules that the scout did not see."""
        for name, queue in self._queues.items():
            group, on_disk = queue.group, self._run.plan.paths_on_disk
            has_files = (
                not group.paths or group.markers or any(one in on_disk for one in group.paths)
            )
            is_idle = not (queue.has_modules or self._run.is_narrowed)
            view = self._views[name]
            if view != scouts and has_files and (is_idle or view not in served):
                queue.expect_work()

    def _queue_modules(self, modules: list[str], views: set[str]) -> None:
        by_group: dict[str, list[str]] = {}
        for module in filter(self._selection.reaches_into, modules):
            candidates = routing.candidates(self._cell, module)
            selected = [name for name in candidates if name in self._run.job.groups]
            by_view: dict[str, list[str]] = {}
            for name in filter(self._queues.__contains__, selected):
                by_view.setdefault(self._views[name], []).append(name)
            if selected and not by_view:  # it stays as a reminder that there is no GPU
                by_group.setdefault(selected[-1], []).append(module)
            for view, able in reversed(by_view.items()):
                if view not in views or (module, view) in self._queued:
                    continue
                self._queued.add((module, view))
                importer = routing.importer(module, able, self._run.plan.history)
                if module not in self._inventory.tests:
                    by_group.setdefault(importer, []).append(module)
                if not self._queues[importer].is_closed:
                    self._inventory.await_collection(module, view, able)
                    self._queues[importer].add(Unit(module))
        for name, owned in by_group.items():
            self._run.note({"e": "modules", "group": name, "modules": owned})
        if by_group:
            self._order_queues()

    def _order_queues(self) -> None:
        failed_before = set(map(module_of, self._run.plan.history.failed))
        for name, queue in self._queues.items():
            order = self._orders.get(self._views[name])
            if order and order["is_strict"]:
                continue
            if self._sorts_by_time:
                queue.put_longest_first()
            if self._run.pytest_options.get("failedfirst"):
                queue.sort(lambda module: module not in failed_before)

    def _plan(self, module: str, tests: Mapping[str, str], collector: str) -> dict[str, str]:
        """Returns the tests that are new and selected."""
        is_first = module not in self._inventory.tests
        new = self._inventory.add_tests(module, tests, collector)
        for absent, count in self._selection.find_lookalikes(module, new).items():
            self._run.notice(f"there is no {absent} now, so {count} with other parameters ran")
        selected = self._selection.among(new)
        if is_first or selected:
            self._run.note({"e": "planned", "module": module, "tests": selected})
        return selected

    def _plan_in_order(self, view: str, finder: str, order: Order, modules: set[str]) -> None:
        by_module: dict[str, dict[str, str]] = {}
        for stretch in order["stretches"]:
            if stretch["module"] in modules and self._selection.reaches_into(stretch["module"]):
                by_module.setdefault(stretch["module"], {}).update(stretch["tests"])
        selected: dict[str, str] = {}
        for module, tests in by_module.items():
            self._queued.add((module, view))
            selected.update(self._plan(module, tests, finder))
        self._orders[view] = order
        self._queue_all(selected)
        for name, tests_of_it in sequences.bonds(order).items():
            groups = [self._cell.group(selected[one]) for one in tests_of_it if one in selected]
            if len({group.name for group in groups}) > 1:
                self._run.notice(f"{name} are in different groups, which share no process")
            elif groups and (groups[0].isolate != "none" or groups[0].max_tests):
                self._run.notice(f"`isolate` or `max-tests` may part {name}")

    def _queue_all(self, tests: Mapping[str, str]) -> None:
        """In the order of their view where it has one, and otherwise module by module."""
        rest = dict(tests)
        for name, queue in self._queues.items():
            if (order := self._orders.get(self._views[name])) and self._run.takes_tests(name):
                for unit in sequences.units_of(order, name, tests, self._run.has_one_worker):
                    queue.add(unit)
                    for module, ids, _ in unit.steps:
                        self._run.count_planned(name, module, len(ids or ()))
                        for test_id in ids or ():
                            del rest[test_id]
        by_module: dict[str, dict[str, str]] = {}
        for test_id, group in rest.items():
            by_module.setdefault(module_of(test_id), {})[test_id] = group
        for module, own in by_module.items():
            self._run.queue_tests(module, own)
        self._order_queues()

    def queue_again(self) -> None:
        everything = (self._selection.among(tests) for tests in self._inventory.tests.values())
        self._queue_all({test: group for tests in everything for test, group in tests.items()})

    def collected(self, collector: GroupQueue, event: Collected) -> list[str]:
        """Plan a module's tests. Returns the new ones that belong to the collector's own group."""
        module, own = event["module"], collector.group.name
        self._inventory.stop_awaiting(module, self._views[own])
        self._report_errors(collector, event["errors"])
        return self._run.queue_tests(module, self._plan(module, event["tests"], own), keep=own)

    def _report_errors(self, queue: GroupQueue, errors: Iterable[CollectionError]) -> None:
        run, view = self._run, self._views[queue.group.name]
        for error in errors:
            path = module_of(error["id"])
            candidates = routing.candidates(self._cell, path)
            below = routing.groups_below(self._cell, path)
            concerned = {*candidates, *below}.intersection(run.job.groups)
            if not any(self._views.get(name, view) == view for name in concerned):
                continue
            if not self._inventory.add_error(error["id"], error["outcome"] in FAILING):
                continue
            # What belongs to a group that has no GPU here may need one even to be imported.
            is_excused = (
                candidates[-1] in run.plan.without_gpu
                and run.queues.keys().isdisjoint(below)
                and error["outcome"] == "error"
                and "SyntaxError" not in error["message"]
            )
            group = queue.group.name
            if is_excused:
                group, error = candidates[-1], {**error, "outcome": "not-run", "excused": True}
            elif error["outcome"] in FAILING:
                run.tally.count_failure()
            run.record(group, error["id"], error)
