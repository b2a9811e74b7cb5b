"""Find the cells and groups that names, globs and `--where` mean."""

from __future__ import annotations

from collections.abc import Sequence
from fnmatch import fnmatchcase
from glob import has_magic
from typing import NamedTuple

from orchestrator.errors import UsageError, suggest
from orchestrator.matrix import axes
from orchestrator.matrix.kinds import Invalid
from orchestrator.matrix.model import Cell, Project


class Selected(NamedTuple):
    """A cell, and those of its groups that were asked for."""

    cell: Cell
    groups: tuple[str, ...]
    named_exactly: bool = False

    @property
    def is_whole(self) -> bool:
        return len(self.groups) == len(self.cell.groups)

    @property
    def names(self) -> list[str]:
        """Session names that select just this."""
        if self.is_whole:
            return [self.cell.id]
        return [f"{self.cell.id}-{group}" for group in self.groups]


def select(
    project: Project,
    names: Sequence[str] = (),
    where: Sequence[str] = (),
    groups: Sequence[str] = (),
) -> list[Selected]:
    """Select what any of `names` means, or everything, each once and in the project's order."""
    cells = project.cells
    chosen = {} if names else {cell.id: set(cell.group_names) for cell in cells}
    exact = set()
    for name in names:
        found = _find(cells, name)
        if not found:
            known = [*(matrix.name for matrix in project.matrices), *(cell.id for cell in cells)]
            raise UsageError(f"no matrix, cell or group is named {name!r}; {suggest(name, known)}")
        for cell, members in found:
            chosen.setdefault(cell.id, set()).update(members)
            if name != cell.matrix and not has_magic(name):
                exact.add(cell.id)

    cells = [cell for cell in cells if cell.id in chosen]
    known_groups = {name for cell in cells for name in cell.group_names}
    for name in groups:
        if name not in known_groups:
            raise UsageError(f"--group: no group {name!r}; {suggest(name, known_groups)}")
    condition = _condition(where, cells)
    selection = []
    for cell in cells:
        wanted = chosen[cell.id].intersection(groups) if groups else chosen[cell.id]
        if wanted and axes.matches(cell.axes, condition):
            ordered = tuple(name for name in cell.group_names if name in wanted)
            selection.append(Selected(cell, ordered, cell.id in exact))
    if not selection:
        raise UsageError("the selection is empty; `orchestrator list` shows the cells and axes")
    return selection


def select_one(project: Project, name: str) -> Selected:
    selection = select(project, [name])
    if len(selection) > 1:
        ids = ", ".join(selected.cell.id for selected in selection[:8])
        raise UsageError(f"{name!r} is {len(selection)} cells; name one: {ids}")
    return selection[0]


def _find(cells: list[Cell], name: str) -> list[tuple[Cell, list[str]]]:
    matches = fnmatchcase if has_magic(name) else str.__eq__
    found = []
    for cell in cells:
        if matches(cell.matrix, name) or matches(cell.id, name):
            found.append((cell, cell.group_names))
    # `*3.14t*` means cells; a glob reaches groups only where it matches no cell.
    for cell in () if found else cells:
        if members := [group for group in cell.group_names if matches(f"{cell.id}-{group}", name)]:
            found.append((cell, members))
    return found


def _condition(where: Sequence[str], cells: list[Cell]) -> axes.Condition:
    known = {axis for cell in cells for axis in cell.axes} if where else set()
    condition: dict[str, list[str]] = {}
    for text in where:
        written, _, values = text.partition("=")
        if not values:
            raise UsageError(f"--where {text}: write AXIS=VALUE, such as cuda=13")
        try:
            axis = axes.axis_named(written.strip(), known)
        except Invalid as error:
            raise UsageError(f"--where {text}: {error}") from None
        patterns = (axes.spelled(axis, value) for value in values.split(","))
        condition.setdefault(axis, []).extend(patterns)
    return condition
