"""Make the value of `strategy.matrix` for a GitHub workflow.

All jobs of a workflow share one list of steps, and GitHub must find each action's name written in
the file. So the file has a slot for every step of `ci.download` and `ci.before` that any job has,
and a job's entry in the matrix fills those that it needs.
"""

from __future__ import annotations

import itertools
import re
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.errors import UsageError, suggest
from orchestrator.matrix.kinds import Table
from orchestrator.matrix.model import Ci, written_in
from orchestrator.matrix.selection import Selected
from orchestrator.pipelines.commands import folder_in_repository, in_turn
from orchestrator.pipelines.jobs import Job, batches_of, jobs_of
from orchestrator.pipelines.settings import (
    GITLAB_CONTAINER_KEYS,
    ci_settings,
    is_absolute,
    other_shell,
)

MAX_JOBS = 256
SLOTS = "ORCHESTRATOR_SLOTS"  # set by a generated workflow, to the digest of its slots
_DEFAULT_MINUTES = 360  # GitHub's own
_GITHUB_KEYS = ("image", "credentials", "env", "ports", "volumes", "options")
_GIVES_GPUS = re.compile(r"--gpus\b|--runtime[ =]+nvidia|--device[ =]+\S*nvidia")
_HOSTED = {
    ("linux", "x86_64"): "ubuntu-latest",
    ("linux", "aarch64"): "ubuntu-24.04-arm",
    ("macos", "x86_64"): "macos-15-intel",
    ("macos", "aarch64"): "macos-latest",
    ("windows", "x86_64"): "windows-latest",
    ("windows", "aarch64"): "windows-11-arm",
}


class Slot(NamedTuple):
    """What the workflow must know of a step beforehand. With no action, it runs shell lines."""

    action: str = ""
    inputs: tuple[str, ...] = ()
    variables: tuple[str, ...] = ()
    shell: str = ""  # for lines that bash does not run
    may_fail: bool = False


class Slots(NamedTuple):
    """All the slots of one workflow."""

    downloads: int
    before: tuple[Slot, ...]
    has_cache: bool

    @property
    def digest(self) -> str:
        """A checksum of the slots, by which a workflow's plan job tells that it is outdated."""
        # What is not used stays out, so that the workflows of earlier releases keep their digest.
        before = ((*slot[:3], *filter(None, slot[3:])) for slot in self.before)
        slots = (self.downloads, *before, *["cache"] * self.has_cache)
        return f"slots-{zlib.crc32(ascii(slots).encode()):08x}"

    def filled_by(self, ci: Ci) -> dict[str, Table]:
        filled, position = {}, 0
        for step in _steps(ci):
            position = self.before.index(_slot_of(step), position) + 1
            filled[key_of(position)] = step
        return filled


def slots_of(selection: Sequence[Selected]) -> Slots:
    return slots_for(ci_settings(batch[0].cell) for batch in batches_of(selection))


def matrix(selection: Sequence[Selected], root: Path) -> Table:
    count = sum(batch[0].cell.ci.shards for batch in batches_of(selection))
    if count > MAX_JOBS:
        raise UsageError(
            f"{count} jobs is past GitHub's limit of {MAX_JOBS} for a matrix; let cells share a "
            'job (batch = ["python"] under [ci]), lower ci.shards, or split the selection over '
            "several workflows with --where"
        )
    slots = slots_of(selection)
    return {"include": [_entry(job, slots, root) for job in jobs_of(selection, _HOSTED)]}


def _entry(job: Job, slots: Slots, root: Path) -> Table:
    entry = {
        "name": job.name,
        "cells": job.sessions,
        "runs-on": job.ci.runs_on,
        "shard": job.shard,
        "artifact": job.artifact,
        "axes": job.axes,
        "timeout-minutes": job.ci.timeout_minutes or _DEFAULT_MINUTES,
        "allow-failure": job.ci.allow_failure,
    }
    if job.vars:
        entry["vars"] = job.vars
    if job.ci.container:
        entry["container"] = _container(job)
    if job.ci.download:
        entry["download"] = [
            {"pattern": download["pattern"], "path": download["path"]}
            for download in job.ci.download
        ]
    if job.ci.before:
        entry["before"] = slots.filled_by(job.ci)
    if job.ci.cache:
        folder = folder_in_repository(root)
        paths = (path if is_absolute(path) else folder + path for path in job.ci.cache)
        entry["cache"] = "\n".join(paths)
    return entry


def _container(job: Job) -> Any:
    container = job.ci.container
    where = written_in(job.first, "ci", "container")
    if (system := job.axes.get("os", "linux")) != "linux":
        raise UsageError(
            f"{where}: GitHub runs containers on Linux only; "
            f'set ci.container = "" in an override for os = "{system}"'
        )
    table = dict(container) if isinstance(container, dict) else {"image": container}
    for key in sorted(table.keys() - _GITHUB_KEYS):
        if key not in GITLAB_CONTAINER_KEYS:
            advice = suggest(key, (*_GITHUB_KEYS, *GITLAB_CONTAINER_KEYS))
            raise UsageError(f"{where}: unknown key {key!r}; {advice}")
        del table[key]
    options = table.get("options", "")
    if not isinstance(options, str):
        raise UsageError(f'{where}: write `options` as one string, such as "--shm-size 16g"')
    chooses_its_gpus = "NVIDIA_VISIBLE_DEVICES" in str(table.get("env", "")) + options
    if job.gpus and not chooses_its_gpus and not _GIVES_GPUS.search(options):
        return {**table, "options": f"{options} --gpus all".strip()}
    return table if isinstance(container, dict) else container


def key_of(position: int) -> str:
    return f"step{position}"


def slots_for(settings: Iterable[Ci]) -> Slots:
    """Make slots in which each job finds its own steps in its own order."""
    downloads, has_cache = 0, False
    before: list[Slot] = []
    for ci in settings:
        downloads = max(downloads, len(ci.download))
        has_cache |= bool(ci.cache)
        position = 0
        for slot in map(_slot_of, _steps(ci)):
            if slot not in before[position:]:
                before.insert(position, slot)
            position = before.index(slot, position) + 1
    return Slots(downloads, tuple(before), has_cache)


def _steps(ci: Ci) -> list[Table]:
    """Return the steps of `ci.before`, with neighbouring plain lines joined into one."""
    steps: list[Table] = []
    for are_lines, same in itertools.groupby(ci.before, lambda step: _slot_of(step) == Slot()):
        if are_lines:
            steps.append({"run": in_turn(step["run"] for step in same)})
        else:
            steps += same
    return steps


def _slot_of(step: Table) -> Slot:
    inputs, variables = (tuple(sorted(step.get(key, {}))) for key in ("with", "env"))
    may_fail = step.get("continue-on-error", False)
    return Slot(step.get("uses", ""), inputs, variables, other_shell(step), may_fail)
