"""Refuse a `wrapper` that cannot start a worker, before anything is built."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePath

from orchestrator.errors import UsageError
from orchestrator.matrix.model import Cell, written_in
from orchestrator.runner.job import Job

_MPI_LAUNCHERS = ("mpiexec", "mpirun", "orterun", "oshrun")


def why_unusable(wrapper: Sequence[str]) -> str | None:
    names = [PurePath(word).name.partition(".")[0].partition("-3")[0] for word in wrapper]
    if ("coverage", "run") in zip(names, wrapper[1:], strict=False):
        return (
            "`coverage run` cannot wrap workers; add pytest-cov to `deps` and "
            '"--cov" to `pytest-args`, which gives one report for all of them'
        )
    if launcher := next((name for name in names if name in _MPI_LAUNCHERS), None):
        return (
            f"{launcher} cannot wrap a worker, which must be one process; make the group "
            f'command = ["{launcher}", "-n", "2", "python", "-m", "pytest", "tests/mpi", '
            '"--junitxml={out}/rank-$PMI_RANK.xml"] with junit = "{out}/rank-*.xml"'
        )
    return None


def bad_wrappers(cell: Cell, groups: Iterable[str]) -> Iterator[str]:
    for group in map(cell.group, groups):
        if not group.command and (reason := why_unusable(group.wrapper)):
            is_own = "wrapper" in cell.settings.get("groups", {}).get(group.name, {})
            keys = ("groups", group.name, "wrapper") if is_own else ("wrapper",)
            yield f"{written_in(cell, *keys)}: {reason}"


def check_wrappers(jobs: Iterable[Job]) -> None:
    if problems := [text for job in jobs for text in bad_wrappers(job.cell, job.groups)]:
        raise UsageError(*dict.fromkeys(problems))
