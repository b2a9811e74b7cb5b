"""What is known of a cell before its first worker starts."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from orchestrator.protocol.ids import module_of
from orchestrator.runner.core.history import History
from orchestrator.runner.core.planning import routing
from orchestrator.runner.job import Job

_MOST_NAMES_LOOKED_AT = 50


class CellPlan(NamedTuple):
    """A job, with all that the shell has looked up for it."""

    job: Job
    history: History = History()
    without_gpu: tuple[str, ...] = ()  # selected groups that are left out
    paths_on_disk: Mapping[str, int] = {}  # of its groups' `paths`, with their test files
    setup_turn: str | None = None  # cells with the same turn share one run of `[[setup]]`
    inherited_variables: Collection[str] = ()  # the names of the caller's

    @property
    def running(self) -> list[str]:
        """The groups that get workers."""
        return [name for name in self.job.groups if name not in self.without_gpu]

    def scout_among(self, groups: list[str]) -> str:
        """The group whose worker goes first. Any finds the modules, so pick one with work."""
        job = self.job
        named = [module_of(word) for word in (*job.pytest_args, *(job.only or ()))]
        modules = (name for name in named[:_MOST_NAMES_LOOKED_AT] if name.endswith(".py"))
        likely = {routing.candidates(job.cell, module)[-1] for module in modules}
        likely.update(script.group for script in job.scripts)
        return max(
            reversed(groups), key=lambda name: (name in likely, not job.cell.group(name).exclusive)
        )
