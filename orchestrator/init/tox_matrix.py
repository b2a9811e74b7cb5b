"""Lay tox's environments out as a matrix: factors as axes or rows, differences as overrides."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from orchestrator.errors import UsageError
from orchestrator.init import tox
from orchestrator.init.installs import read_layout
from orchestrator.init.project import Project
from orchestrator.init.proposal import Proposal, comment, first_few, joined, pytest_lines, setting
from orchestrator.init.suite import read_pytest_settings, read_suite
from orchestrator.matrix.axes import BUILT_IN
from orchestrator.matrix.keys import MATRIX_FILE, SELECTORS
from orchestrator.matrix.kinds import Table

Row = dict[str, str]  # a cell's value for each axis
_Item = TypeVar("_Item")

_APPENDED = ("deps", "requirements", "dependency-groups", "constraints")
_TAKEN = {*MATRIX_FILE.schema["properties"], *SELECTORS, *BUILT_IN, "id", "root", "variant"}


def propose_from_tox(root: Path, say: Callable[[str], None]) -> Proposal:
    """Propose one matrix for the environments that run pytest, and one for the others."""
    project = Project(root)
    settings = read_pytest_settings(project)
    configs, work_folder = tox.resolve(root, say)
    everything = [tox.Environment(*entry, project, work_folder) for entry in configs.items()]
    losses = [*_losses(everything), *dict.fromkeys(project.notes)]
    tests = [env for env in everything if env.settings and env.runs_pytest]
    checks = [env for env in everything if env.settings and not env.runs_pytest]
    if not tests and not checks:
        raise UsageError("tox has no environment that can be a cell; run plain init", *losses)
    head = comment("From tox's settings. After an edit, `orchestrator check` validates it.")
    installed = {name for env in tests for name in env.installed}
    advice = list(pytest_lines(installed, settings, read_suite(root, settings))) if tests else []
    listed = [line for loss in losses for line in comment(f"- {loss}")]
    matrices = {"tests": joined(head, listed, *_blocks(tests or checks, advice))}
    if tests and checks:
        matrices["checks"] = joined(head, *_blocks(checks, []))
    return Proposal(matrices, losses, read_layout(project).warning)


def _losses(environments: list[tox.Environment]) -> Iterator[str]:
    """Yield one note for all that the same environments lost for the same reason."""
    notes: dict[tuple[str, str], list[str]] = {}
    for what, reason in dict.fromkeys(loss for env in environments for loss in env.losses):
        names = [env.name for env in environments if (what, reason) in env.losses]
        shown = first_few(names, 4) + (f" ({len(names)} in all)" if names[4:] else "")
        notes.setdefault((shown, reason), []).append(what)
    for (shown, reason), lost in notes.items():
        yield f"left out {', '.join(lost)} of {shown}: {reason}"


def _blocks(environments: list[tox.Environment], advice: list[str]) -> Iterator[list[str]]:
    """Yield the matrix: each setting stands once, under the condition of the cells that have it."""
    rows = _rows(environments)
    lists = [env.settings for env in environments]
    tables: dict[str, Table] = {"{}": {}}
    for key, value in _distinct(itertools.chain(*lists)):
        holders = [row for row, found in zip(rows, lists, strict=True) if (key, value) in found]
        for when in _conditions(holders, rows):
            table = tables.setdefault(repr(when), {"when": when})
            table[key] = [*table.get(key, []), value] if key in _APPENDED else value
    common, *overrides = ([*_lines(table)] for table in tables.values())
    yield from (common, advice, *_axes(rows))
    yield from (["[[overrides]]", *lines] for lines in overrides)


def _distinct(items: Iterable[_Item]) -> list[_Item]:
    return list({repr(item): item for item in items}.values())


def _lines(table: Table) -> Iterator[str]:
    return (line for key, value in table.items() for line in setting(key, value))


def _rows(environments: list[tox.Environment]) -> list[Row]:
    """Make an axis of each position in tox's names, or a single axis if their lengths differ."""
    factors = [env.factors for env in environments]
    pythons = [env.python for env in environments]
    if len(_distinct(zip(pythons, factors, strict=True))) < len(factors):  # such as py and py312
        factors = [[env.name] for env in environments]
    if len(set(map(len, factors))) > 1:
        factors = [["-".join(words) or "default"] for words in factors]
    columns = {"python": tuple(pythons)}
    for place, values in enumerate(zip(*factors, strict=True)):
        stems = {re.split(r"[^A-Za-z]", value)[0].lower() for value in values}
        stem = stems.pop() if len(stems) == 1 and len(set(values)) > 1 else ""
        is_free = stem and stem not in _TAKEN and stem not in columns
        columns[stem if is_free else f"variant{place + 1 if place else ''}"] = values
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _values(rows: list[Row]) -> dict[str, list[str]]:
    return {axis: _distinct(row[axis] for row in rows) for axis in rows[0]}


def _conditions(chosen: list[Row], rows: list[Row]) -> Iterator[Table]:
    """Yield short `when` tables that, between them, match each chosen row once and no other."""

    def is_exact(when: dict[str, list[str]]) -> bool:
        return sum(all(row[axis] in when[axis] for axis in when) for row in rows) == len(chosen)

    when = _values(chosen)
    if not is_exact(when):
        axis = next(axis for axis in reversed(when) if len(when[axis]) > 1)
        for value in when[axis]:
            yield from _conditions([row for row in chosen if row[axis] == value], rows)
        return
    for needless in list(when):
        if is_exact(shorter := {axis: when[axis] for axis in when if axis != needless}):
            when = shorter
    yield {axis: values if values[1:] else values[0] for axis, values in when.items()}


def _axes(rows: list[Row]) -> list[list[str]]:
    """Write the cells as [axes] with a few `exclude`s, or else as `rows`."""
    axes = _values(rows)
    if math.prod(map(len, axes.values())) <= 4 * len(rows):
        product = [dict(zip(axes, row, strict=True)) for row in itertools.product(*axes.values())]
        missing = [row for row in product if row not in rows]
        excludes = list(_conditions(missing, product)) if missing else []
        if len(excludes) < len(rows) / 2:
            return [setting("exclude", excludes) if excludes else [], ["[axes]", *_lines(axes)]]
    return [setting("rows", rows)]
