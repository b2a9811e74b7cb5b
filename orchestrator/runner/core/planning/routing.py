"""What paths alone say about which group has a test, before anything is imported."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence

from orchestrator.matrix.model import Cell
from orchestrator.protocol import selectors
from orchestrator.protocol.ids import TestId, module_of
from orchestrator.runner.core.history import History


def candidates(cell: Cell, module: str) -> list[str]:
    """The groups that may have tests in a module. The last takes all that the others leave."""
    names: list[str] = []
    for group in cell.groups:
        if group.is_catch_all or any(selectors.takes_whole(e, module) for e in group.paths):
            return [*names, group.name]
        if (
            group.markers
            or group.uses
            or any(selectors.reaches(entry, module) for entry in group.paths)
        ):
            names.append(group.name)
    return names


def groups_below(cell: Cell, folder: str) -> list[str]:
    return [
        group.name
        for group in cell.groups
        if any(selectors.reaches(folder, module_of(entry)) for entry in group.paths)
    ]


def views(cell: Cell) -> dict[str, str]:
    """For each group, the last of the groups that have the same `env`."""
    groups = [group for group in cell.groups if not group.command]
    return {own.name: [peer for peer in groups if peer.env == own.env][-1].name for own in groups}


def importer(module: str, able: Sequence[str], history: History) -> str:
    """The group that imports a module for all: the one with the most to do in it."""
    return max(reversed(able), key=lambda name: history.seconds(name, module))


def paths_without_tests(
    cell: Cell, modules: Collection[str], collected: Mapping[str, Collection[str]]
) -> Iterator[tuple[str, str]]:
    """Each group's `paths` entries that match none of the modules, or none of their tests."""
    for group in cell.groups:
        for entry in group.paths:
            reached = [module for module in modules if selectors.reaches(entry, module)]
            can_tell = TestId.parse(entry).name and all(module in collected for module in reached)
            ids = (test_id for module in reached for test_id in collected[module])
            if not reached or (can_tell and not any(selectors.takes(entry, test) for test in ids)):
                yield group.name, entry
