"""Turn the order of all tests into units of work, for suites in which the order matters."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from orchestrator.protocol.ids import module_of
from orchestrator.protocol.messages import Order, Stretch
from orchestrator.runner.core.scheduling.queue import Unit


def units_of(order: Order, group: str, selected: Mapping[str, str], one_worker: bool) -> list[Unit]:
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


def order_of_ties(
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


def bonds(order: Order) -> dict[str, list[str]]:
    """The tests that belong in one process, under a name for users."""
    found = {"tests that depend on each other": order["related"]} if order["related"] else {}
    for stretch in order["stretches"]:
        if stretch["tie"]:
            name = f"the tests of xdist_group {stretch['tie']}"
            found.setdefault(name, []).extend(stretch["tests"])
    return found


def representatives(bonded: Iterable[Iterable[str]]) -> dict[str, str]:
    """For each module of these sets of tests, the first of the modules that it must stay with."""
    clusters: list[set[str]] = []
    for tests in bonded:
        modules = set(map(module_of, tests))
        touched = [cluster for cluster in clusters if cluster & modules]
        clusters = [cluster for cluster in clusters if cluster not in touched]
        clusters.append(modules.union(*touched))
    return {module: min(cluster) for cluster in clusters for module in cluster}
