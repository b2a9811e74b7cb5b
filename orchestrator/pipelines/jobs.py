"""Turn cells into jobs for any CI service: `batch` joins cells and `shards` splits them."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from orchestrator.errors import UsageError
from orchestrator.matrix import placeholders
from orchestrator.matrix.expand import name_of
from orchestrator.matrix.kinds import Invalid, Table
from orchestrator.matrix.model import Cell, Ci
from orchestrator.matrix.placeholders import COMMIT, OUT
from orchestrator.matrix.selection import Selected
from orchestrator.pipelines.settings import ci_settings

ARTIFACT_PREFIX = "record-"
_MAX_NAME = 120  # names become folders, and Windows allows a whole path 260 characters
_MACHINE_AXES = {"os", "arch"}

HostedRunners = Mapping[tuple[str, str], Any]


class Job(NamedTuple):
    """One shard of the cells that share a machine."""

    name: str
    artifact: str
    sessions: list[str]
    shard: str
    axes: dict[str, str]  # the values that all of its cells share
    vars: dict[str, str]  # likewise
    gpus: int  # the most that any of its groups needs
    ci: Ci
    first: Cell  # for messages about a setting

    @property
    def shell_steps(self) -> list[Table]:
        return [step for step in self.ci.before if "run" in step]

    @property
    def download_paths(self) -> list[str]:
        """The folders below the root that downloads must have made."""
        paths = dict.fromkeys(download["path"] for download in self.ci.download)
        return [path for path in paths if path != "."]


def batches_of(selection: Sequence[Selected]) -> list[list[Selected]]:
    """Group the cells that share a job, or a set of shards."""
    batches: dict[object, list[Selected]] = {}
    for selected in selection:
        cell, key = selected.cell, object()
        if batch := cell.ci.batch:
            may_differ = set(batch) - _MACHINE_AXES
            fixed = [(axis, value) for axis, value in cell.axes.items() if axis not in may_differ]
            key = (cell.matrix, cell.row, repr(cell.ci), *fixed)
        batches.setdefault(key, []).append(selected)
    return list(batches.values())


def jobs_of(
    selection: Sequence[Selected], hosted: HostedRunners | None, reserved: Collection[str] = ()
) -> Iterator[Job]:
    """Yield a job for each shard of each batch.

    `hosted` has the runner for each os and arch, for cells that name none. No job gets a
    `reserved` name.
    """
    names = set(reserved)
    artifacts: set[str] = set()
    for batch in batches_of(selection):
        first = batch[0].cell
        axes = _shared([selected.cell.axes for selected in batch])
        name = first.id if len(batch) == 1 else name_of(first.matrix, axes, first.row)
        name = _claim(name, names)
        stem = ARTIFACT_PREFIX + re.sub(r"[^\w.+-]|\.$", "_", name, flags=re.ASCII)
        ci = ci_settings(first)
        if ci.runs_on is None and hosted:
            ci = ci._replace(runs_on=_hosted_runner(first, hosted))
        sessions = [session for selected in batch for session in selected.names]
        variables = _shared([_vars_of(selected.cell) for selected in batch])
        gpus = max(cell.group(group).gpus for cell, groups, _ in batch for group in groups)
        for index in range(1, ci.shards + 1):
            shard = f"{index}/{ci.shards}"
            title = f"{name} {shard}" if ci.shards > 1 else name
            artifact = _claim(f"{stem}-{index}of{ci.shards}" if ci.shards > 1 else stem, artifacts)
            yield Job(title, artifact, sessions, shard, axes, variables, gpus, ci, first)


def _shared(tables: Sequence[Mapping[str, str]]) -> dict[str, str]:
    first, *others = tables
    return {
        key: value
        for key, value in first.items()
        if all(table.get(key) == value for table in others)
    }


def _vars_of(cell: Cell) -> dict[str, str]:
    """Return each var's value in this cell. `{root}` and `{env:NAME}` stay as they are."""
    written = cell.settings.get("vars", {})
    values = {"commit": COMMIT, **placeholders.cell_values(cell.id, cell.axes, written)}
    filled = {}
    for name in written:
        # A var may need an axis that this row lacks. That is no error while no setting uses it.
        with contextlib.suppress(Invalid):
            text = placeholders.fill(values[placeholders.key_of(name)], values)
            filled[name] = placeholders.finish(text, "{root}", None).replace(OUT, "{out}")
    return filled


def _claim(wanted: str, taken: set[str]) -> str:
    """Take a short name that differs from all in `taken`, even where case is ignored."""
    if len(wanted) > _MAX_NAME:
        wanted = f"{wanted[: _MAX_NAME // 2 - 1]}..{wanted[1 - _MAX_NAME // 2 :]}"
    name, number = wanted, 1
    while name.lower() in taken:
        number += 1
        name = f"{wanted}-{number}"
    taken.add(name.lower())
    return name


def _hosted_runner(cell: Cell, hosted: HostedRunners) -> Any:
    system = cell.axes.get("os", "linux")
    arch = cell.axes.get("arch", "aarch64" if system == "macos" else "x86_64")
    if (system, arch) not in hosted:
        raise UsageError(
            f"{cell.id}: there is no hosted runner for {system} on {arch}; set runs-on under [ci]"
        )
    return hosted[system, arch]
