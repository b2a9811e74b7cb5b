"""What is known of a cell before its first worker starts, and what paths say about its groups."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from orchestrator.matrix.model import Cell
from orchestrator.protocol import selectors
from orchestrator.protocol.ids import TestId, module_of
from orchestrator.runner.core.history import History
from orchestrator.runner.job import Job

_MOST_NAMES_LOOKED_AT = 50
_SHOWS_OUTPUT = re.compile(r" (-[lqvx]*s|--capture[= ]no)")  # which needs a single worker


class Survey(NamedTuple):
    """A guess at a suite from its files, for a run that has no timings of it."""

    modules: Mapping[str, int] = {}  # by group
    may_have_session_hooks: bool = False


class CellPlan(NamedTuple):
    """A job, with all that the shell has looked up for it."""

    job: Job
    history: History = History()
    without_gpu: tuple[str, ...] = ()  # selected groups that are left out
    paths_on_disk: Collection[str] = ()  # of its groups' `paths`
    survey: Survey = Survey()
    setup_turn: str | None = None  # cells with the same turn share one run of `[[setup]]`

    @property
    def running(self) -> list[str]:
        """The groups that get workers."""
        return [name for name in self.job.groups if name not in self.without_gpu]

    def likely_modules(self, has_xdist: bool) -> Mapping[str, int]:
        """The modules for which workers may start before the first has seen the suite's hooks."""
        args = " ".join(("", *self.job.cell.pytest_args, *self.job.pytest_args))
        follows_xdist = self.job.cell.session_hooks == "xdist" or (
            has_xdist and "no:xdist" not in args
        )
        is_for_one_process = self.survey.may_have_session_hooks and not follows_xdist
        return {} if is_for_one_process or _SHOWS_OUTPUT.search(args) else self.survey.modules

    def expects_lead(self, has_xdist: bool) -> bool:
        """Whether to start a lead beside the first workers, before one has asked for it."""
        groups = [group for group in map(self.job.cell.group, self.running) if not group.command]
        if any((a.env, a.sanitizer) != (b.env, b.sanitizer) for a, b in itertools.pairwise(groups)):
            return False  # a lead needs the `env` and sanitizer of the group that asks for it
        is_likely = self.survey.may_have_session_hooks and self.likely_modules(has_xdist)
        return bool(is_likely) or self.history.had_lead or self.job.had_lead

    def scout_among(self, groups: list[str]) -> str:
        """Pick the group whose worker lists the modules. Any can, so prefer one with work."""
        job = self.job
        named = [module_of(word) for word in (*job.pytest_args, *(job.only or ()))]
        modules = (name for name in named[:_MOST_NAMES_LOOKED_AT] if name.endswith(".py"))
        likely = {candidates(job.cell, module)[-1] for module in modules}
        likely.update(script.group for script in job.scripts)
        return max(
            reversed(groups), key=lambda name: (name in likely, not job.cell.group(name).exclusive)
        )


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
    """The groups with a `paths` entry inside a folder."""
    return [
        group.name
        for group in cell.groups
        if any(selectors.reaches(folder, module_of(entry)) for entry in group.paths)
    ]


def views(cell: Cell) -> dict[str, str]:
    """Name each group's view, after the last of the groups that have the same `env`."""
    groups = [group for group in cell.groups if not group.command]
    return {
        group.name: [peer for peer in groups if peer.env == group.env][-1].name for group in groups
    }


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
