"""Turn what a cell's workers find into planned tests and units of work.

A group's `env` can change which modules and tests there are. So the groups with the same `env`
form a view, each view imports the modules that may hold its tests, and speaks only for its groups.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

from orchestrator.protocol.ids import COMMANDS, command_id, module_of
from orchestrator.protocol.messages import Collected, CollectionError, Order, Ready, Stretch
from orchestrator.protocol.outcomes import FAILING
from orchestrator.record.events import SupervisorEvent
from orchestrator.runner.core.planning.inventory import Inventory
from orchestrator.runner.core.planning.plan import (
    CellPlan,
    candidates,
    groups_below,
    importer,
    paths_without_tests,
    views,
)
from orchestrator.runner.core.planning.selection import Selection
from orchestrator.runner.core.scheduling.queue import Unit
from orchestrator.runner.job import Options

Work = list[tuple[str, Unit]]  # each unit after the name of its group


class Planner:
    """Knows which tests exist and are wanted, notes them in the record, and returns the work."""

    def __init__(
        self, plan: CellPlan, options: Options, note: Callable[[SupervisorEvent], None]
    ) -> None:
        self._plan = plan
        self._job, self._cell = plan.job, plan.job.cell
        self._note = note
        self.selection = Selection(plan.job, options, plan.history.failed)
        self.inventory = Inventory(views(self._cell), plan.running)
        self._views = {
            name: view for name, view in self.inventory.views.items() if name in plan.running
        }
        self.ignores_ties = False  # as each group has one worker anyway
        self._seen: set[str] = set()  # views whose worker has started
        self._queued: set[tuple[str, str]] = set()  # module and view
        self._orders: dict[str, Order] = {}  # by view
        self._ties: dict[str, str] = {}  # by test, for modules that were imported one at a time
        self._held_back: dict[str, str] = {}  # tied tests with their groups, until all are known
        self._recorded_ids: dict[str, list[str]] = {}  # by module
        for test_id in self._job.recorded_ids if self._job.scripts else ():
            self._recorded_ids.setdefault(module_of(test_id), []).append(test_id)

    def _notice(self, message: str) -> None:
        self._note({"e": "notice", "message": message})

    def keeps_order(self, group: str) -> bool:
        order = self._orders.get(self._views[group])
        return bool(order and order["is_strict"])

    def known_ids(self, module: str, group: str) -> list[str]:
        """The ids to which a worker is to match its own, in case some are random."""
        return self._recorded_ids.get(module) or self.inventory.ids_as_seen(module, group)

    def may_bring_tests_for(self, group: str) -> bool:
        return self.inventory.may_bring_tests_for(group) or group in self._held_back.values()

    def commands(self) -> Work:
        """Plan the `command` groups. Each is one test, which needs no worker to find it."""
        commands = {
            command_id(group.name): group.name
            for group in self._cell.groups
            if group.command and self.selection.falls_to_this_shard(group.name)
        }
        self.inventory.tests[COMMANDS] = commands
        if selected := self.selection.among(commands):
            self._note({"e": "planned", "module": COMMANDS, "tests": selected})
        return self._units_of(selected)

    def discovered(self, finder: str, event: Ready) -> Work:
        """Plan the modules that a worker of the group `finder` has listed as it started."""
        view, order = self._views[finder], event.get("order")
        is_first, is_new = not self._seen, view not in self._seen
        self._seen.add(view)
        if is_first:
            bonded = _representatives(_bonds(order).values() if order else ())
            if shard := self.selection.deal_out(event["modules"], bonded):
                self._note({"e": "set", "shards": [shard]})
        modules = list(filter(self.selection.is_in_this_shard, event["modules"]))
        if order and is_new and not any(queued == view for _, queued in self._queued):
            return self._plan_in_order(finder, order, set(modules))
        # Where a worker imports everything, each view's own must tell of its modules and order.
        speaks_for_all = is_first and not event.get("has_all_tests")
        return self._imports(modules, set(self._views.values()) if speaks_for_all else {view})

    def other_views(self, finder: str) -> list[str]:
        """The groups whose `env` may make a conftest show modules that `finder` did not see."""
        return [
            group.name
            for group in map(self._cell.group, self._views)
            if self._views[group.name] != self._views[finder]
            and (
                not group.paths
                or group.markers
                or any(entry in self._plan.paths_on_disk for entry in group.paths)
            )
        ]

    def _imports(self, modules: list[str], in_views: set[str]) -> Work:
        """Queue each module once for each of these views that may have tests in it."""
        work: Work = []
        by_group: dict[str, list[str]] = {}
        for module in filter(self.selection.reaches_into, modules):
            selected = [name for name in candidates(self._cell, module) if name in self._job.groups]
            by_view: dict[str, list[str]] = {}
            for name in filter(self._views.__contains__, selected):
                by_view.setdefault(self._views[name], []).append(name)
            if selected and not by_view:  # it stays as a reminder that there is no GPU
                by_group.setdefault(selected[-1], []).append(module)
            for view, able in reversed(by_view.items()):
                if view not in in_views or (module, view) in self._queued:
                    continue
                self._queued.add((module, view))
                group = importer(module, able, self._plan.history)
                if module not in self.inventory.tests:
                    by_group.setdefault(group, []).append(module)
                self.inventory.await_collection(module, view, able)
                work.append((group, Unit(module)))
        for name, owned in by_group.items():
            self._note({"e": "modules", "group": name, "modules": owned})
        return work

    def _select(self, module: str, tests: Mapping[str, str], collector: str) -> dict[str, str]:
        """Plan the tests that are new and selected, and return them."""
        is_first = module not in self.inventory.tests
        new = self.inventory.add_tests(module, tests, collector)
        for absent, count in self.selection.find_lookalikes(module, new).items():
            self._notice(f"there is no {absent} now, so {count} with other parameters ran")
        selected = self.selection.among(new)
        if is_first or selected:
            self._note({"e": "planned", "module": module, "tests": selected})
        return selected

    def _plan_in_order(self, finder: str, order: Order, modules: set[str]) -> Work:
        by_module: dict[str, dict[str, str]] = {}
        for stretch in order["stretches"]:
            if stretch["module"] in modules and self.selection.reaches_into(stretch["module"]):
                by_module.setdefault(stretch["module"], {}).update(stretch["tests"])
        selected: dict[str, str] = {}
        for module, tests in by_module.items():
            self._queued.add((module, self._views[finder]))
            selected.update(self._select(module, tests, finder))
        self._orders[self._views[finder]] = order
        self._warn_of_broken_bonds(order, selected)
        return self._units_of(selected)

    def _warn_of_broken_bonds(self, order: Order, selected: Mapping[str, str]) -> None:
        for name, tests in _bonds(order).items():
            groups = [self._cell.group(selected[test]) for test in tests if test in selected]
            if len({group.name for group in groups}) > 1:
                self._notice(f"{name} are in different groups, which share no process")
            elif any(g.isolate != "none" or g.max_tests or g.max_memory for g in groups[:1]):
                self._notice(f"`isolate`, `max-tests` or `max-memory` may part {name}")

    def _units_of(self, tests: Mapping[str, str]) -> Work:
        """Cut tests into units: in their view's order where it has one, else module by module."""
        work: Work = []
        rest = dict(tests)
        for name, view in self._views.items():
            if order := self._orders.get(view):
                for unit in _units_in_order(order, name, tests, self.ignores_ties):
                    work.append((name, unit))
                    for test_id in (test for step in unit.steps for test in step.tests or ()):
                        del rest[test_id]
        by_module: dict[tuple[str, str], list[str]] = {}
        for test_id, group in rest.items():
            if test_id in self._ties:
                self._held_back[test_id] = group
            else:
                by_module.setdefault((group, module_of(test_id)), []).append(test_id)
        return work + [(group, Unit(module, ids)) for (group, module), ids in by_module.items()]

    def collected(self, collector: str, event: Collected, has_all_tests: bool) -> Work:
        """Plan the tests of a module that a worker of the group `collector` has imported."""
        self.inventory.stop_awaiting_group(event["module"], collector)
        if not (has_all_tests or self.ignores_ties):
            self._ties.update(event.get("ties", {}))
        selected = self._select(event["module"], event["tests"], collector)
        return self._units_of(selected) if selected else []

    def release_ties(self) -> Work:
        """The tests of each `xdist_group` as one unit, once no import can bring more of them."""
        if not self._held_back or self.inventory.awaits_imports:
            return []
        tests, self._held_back = self._held_back, {}
        order = _order_of_ties(self.inventory.modules, tests, self._ties)
        self._warn_of_broken_bonds(order, tests)
        if self.selection.is_a_shard:
            self._notice('an xdist_group may span shards; collect = "all" keeps it in one')
        return [
            (group, unit)
            for group in dict.fromkeys(tests.values())
            for unit in _units_in_order(order, group, tests, one_worker=False)
        ]

    def again(self) -> Work:
        """All selected tests, for another round."""
        selected = map(self.selection.among, self.inventory.tests.values())
        return self._units_of({test: group for tests in selected for test, group in tests.items()})

    def new_errors(
        self, finder: str, errors: Iterable[CollectionError]
    ) -> list[tuple[str, CollectionError]]:
        """The errors that concern this run and are news, each after the group that it is put in."""
        found, view = [], self._views[finder]
        for error in errors:
            error = error.copy()
            path, is_syntax_error = module_of(error["id"]), error.pop("is_syntax_error", False)
            owners = candidates(self._cell, path)
            below = groups_below(self._cell, path)
            concerned = {*owners, *below}.intersection(self._job.groups)
            if not any(self._views.get(name, view) == view for name in concerned):
                continue
            if not self.inventory.add_error(error["id"], error["outcome"] in FAILING):
                continue
            # What belongs to a group that has no GPU here may need one even to be imported.
            is_excused = (
                owners[-1] in self._plan.without_gpu
                and set(below).isdisjoint(self._plan.running)
                and error["outcome"] == "error"
                and not is_syntax_error
            )
            if is_excused:
                error = {**error, "outcome": "not-run", "excused": True}
            found.append((owners[-1] if is_excused else finder, error))
        return found

    def report_names_without_tests(self, is_narrowed: bool) -> None:
        """Note each `paths` entry and each `--test` that has matched nothing."""
        is_explained = is_narrowed or self._job.pytest_args
        modules, tests = self.inventory.modules, self.inventory.tests
        for group, entry in paths_without_tests(self._cell, modules, tests):
            if not (is_explained and entry in self._plan.paths_on_disk):
                self._notice(f"groups.{group}.paths: {entry} matches no test")
        if self._job.named and not self.selection.is_a_shard:
            names = (name for name in self._job.named if name not in self.selection.replaced)
            for name in self.inventory.unknown_names(names):
                message = f"--test: there is no test {name}"
                self._note({"e": "problem", "kind": "usage", "message": message})


def _units_in_order(
    order: Order, group: str, selected: Mapping[str, str], one_worker: bool
) -> list[Unit]:
    """Cut a group's selected tests into units.

    The tests of an `xdist_group` are one unit, at its first test, unless all share a worker anyway.
    """
    entries: list[tuple[bool, list[tuple[str, list[str]]]]] = []
    places: dict[tuple[str, str], int] = {}
    for stretch in order["stretches"]:
        ids = [test_id for test_id in stretch["tests"] if selected.get(test_id) == group]
        if not ids:
            continue
        module, tie = stretch["module"], "" if one_worker else stretch["tie"]
        key = (tie, "" if tie else module)
        is_overtaken = order["is_strict"] and not tie and places.get(key) != len(entries) - 1
        if key not in places or is_overtaken:
            places[key] = len(entries)
            entries.append((bool(tie), []))
        steps = entries[places[key]][1]
        if steps and steps[-1][0] == module:
            steps[-1][1].extend(ids)
        else:
            steps.append((module, ids))
    return [
        Unit.tied([Unit(*step) for step in steps]) if is_tied else Unit(*steps[0])
        for is_tied, steps in entries
    ]


def _order_of_ties(
    modules: Iterable[str], tests: Mapping[str, str], ties: Mapping[str, str]
) -> Order:
    """Put tests that each have an `xdist_group` into the order of `modules`."""
    places = {module: place for place, module in enumerate(modules)}
    in_order = sorted(tests, key=lambda test: places.get(module_of(test), 0))
    stretches = [
        Stretch(module=module_of(test), tie=ties[test], tests={test: tests[test]})
        for test in in_order
    ]
    return Order(stretches=stretches, is_strict=False, related=[])


def _bonds(order: Order) -> dict[str, list[str]]:
    """The tests that belong in one process, under a name for users."""
    found = {"tests that depend on each other": order["related"]} if order["related"] else {}
    for stretch in order["stretches"]:
        if stretch["tie"]:
            name = f"the tests of xdist_group {stretch['tie']}"
            found.setdefault(name, []).extend(stretch["tests"])
    return found


def _representatives(bonded: Iterable[Iterable[str]]) -> dict[str, str]:
    """For each module of these sets of tests, the first of the modules that it must stay with."""
    clusters: list[set[str]] = []
    for tests in bonded:
        modules = set(map(module_of, tests))
        touched = [cluster for cluster in clusters if cluster & modules]
        clusters = [cluster for cluster in clusters if cluster not in touched]
        clusters.append(modules.union(*touched))
    return {module: min(cluster) for cluster in clusters for module in cluster}
