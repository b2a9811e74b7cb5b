"""Validate every matrix, and the files that they name. This imports no test."""

from __future__ import annotations

import argparse
import os
import posixpath
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement

from orchestrator.cli import shared
from orchestrator.environments.spec.recipe import recipe_for
from orchestrator.environments.spec.variables import misplaced
from orchestrator.errors import CannotRun, UsageError
from orchestrator.machine import sanitizers
from orchestrator.matrix.keys import json_schema
from orchestrator.matrix.mistakes import idle_groups
from orchestrator.matrix.model import Cell, Project, bind, written_in
from orchestrator.matrix.project import load_project
from orchestrator.matrix.selection import Selected
from orchestrator.pipelines.jobs import batches_of
from orchestrator.pipelines.settings import ci_settings, refuse_cached_sources
from orchestrator.protocol.ids import module_of
from orchestrator.runner.preflight import bad_wrappers, paths_not_on_disk

EXAMPLE = "orchestrator check"
_PYTEST_CONFIGS = (
    *("pytest.toml", ".pytest.toml", "pytest.ini", ".pytest.ini"),
    *("pyproject.toml", "tox.ini", "setup.cfg"),
)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--schema", action="store_true", help="print the JSON Schema instead")


def _has_pyargs(cell: Cell, root: Path) -> bool:
    """Whether the matrix, or a file that may hold pytest's `addopts`, has `--pyargs`."""
    files = (folder / name for folder in (root / cell.cwd, root) for name in _PYTEST_CONFIGS)
    return "--pyargs" in (*cell.pytest_args, *cell.tests) or any(
        b"--pyargs" in file.read_bytes() for file in files if os.path.isfile(file)
    )


def _missing_paths(cell: Cell, root: Path) -> Iterator[str]:
    advice = "give its path from the project's root"
    paths = [("cwd", cell.cwd)]
    if os.path.isfile(root / cell.cwd):
        yield f"{written_in(cell, 'cwd')}: {cell.cwd} is not a folder; correct it"
    if not _has_pyargs(cell, root):  # else the tests are in an installed package
        for group, entry in paths_not_on_disk(cell, root):
            if "{env:" not in entry:
                where = written_in(cell, "groups", group, "paths")
                yield f"{where}: {entry} matches nothing; {advice}"
        paths += [("tests", module_of(entry)) for entry in cell.tests]
    paths += [("setup", step.cwd) for step in cell.setup]
    for key, path in paths:
        if "{env:" not in path and not os.path.exists(root / path):
            yield f"{written_in(cell, key)}: {path} does not exist; {advice}"


def _idle(rules: Iterable[Mapping[str, bool]]) -> list[str]:
    """Return the place of each rule that does nothing in any matrix that has or inherits it."""
    uses = [use for of_matrix in rules for use in of_matrix.items()]
    return [where for where, _ in uses if (where, True) not in uses]


def _bad_installs(cell: Cell, root: Path) -> Iterator[str]:
    if "{env:" in repr(cell.install._replace(indexes=())):
        return
    try:
        specifiers = recipe_for(cell, root).specifiers
    except UsageError as error:
        yield from error.messages
        return
    except CannotRun:  # its wheels are not built yet
        return
    for specifier in specifiers:
        try:
            if "://" not in specifier:
                Requirement(specifier)
        except InvalidRequirement as error:
            where = written_in(cell, "deps" if specifier in cell.install.deps else "bindings")
            yield f"{where}: {specifier!r} is not a requirement: {str(error).splitlines()[0]}"


def _batches_split_by_steps(project: Project) -> Iterator[str]:
    """Report cells of one batch that cannot share a job, because their CI steps differ."""
    cells = {cell.id: cell for cell in project.cells if cell.ci.batch}
    without_steps = [
        Selected(cell._replace(ci=cell.ci._replace(download=(), before=())), ())
        for cell in cells.values()
    ]
    for first, *others in batches_of(without_steps):
        head = cells[first.cell.id]
        ids = (selected.cell.id for selected in others)
        if other := next((name for name in ids if cells[name].ci != head.ci), None):
            yield (
                f"{written_in(head, 'ci', 'batch')}: {head.id} and {other} get separate jobs, "
                "because they differ in ci.download or ci.before; give both all the steps"
            )
            return


def _is_about_a_download(message: str, cell: Cell, root: Path) -> bool:
    paths = (posixpath.normpath(download.get("path", ".")) for download in cell.ci.download)
    return any(f": {path}" in message and not os.path.exists(root / path) for path in paths)


def execute(args: argparse.Namespace) -> int:
    if args.schema:
        print(json_schema(), end="")
        return 0
    project = load_project(Path.cwd())
    cells = [bind(cell, project.root, None) for cell in project.cells]
    by_paths = {
        (cell.cwd, cell.tests, cell.pytest_args, cell.setup, *(g.paths for g in cell.groups)): cell
        for cell in cells
    }
    by_install = {repr(cell.install): cell for cell in cells}
    by_ci = {repr(cell.ci): cell for cell in project.cells}
    problems, doubts = [], [doubt for matrix in project.matrices for doubt in matrix.doubts]
    for cell in by_paths.values():
        for text in _missing_paths(cell, project.root):
            if cell.setup or cell.ci.download or cell.ci.before:
                doubts.append(f"{text}, unless an earlier step makes it")
            else:
                problems.append(text)
    for cell in by_install.values():
        for text in _bad_installs(cell, project.root):
            if _is_about_a_download(text, cell, project.root):
                doubts.append(f"{text}, unless ci.download brings it")
            else:
                problems.append(text)
    for cell in by_ci.values():
        try:
            ci_settings(cell)
            refuse_cached_sources([cell], project.root)
        except UsageError as error:
            problems += error.messages
    doubts += [f"matrices/{cell.matrix}.toml: {text}" for cell in cells for text in misplaced(cell)]
    for cell in cells:
        problems += bad_wrappers(cell, cell.group_names)
        for group in cell.groups:
            if clash := sanitizers.clash_with_wrapper(group):
                problems.append(f"matrices/{cell.matrix}.toml: {clash}")
    problems += [
        f"{where}: drops no cell; correct or remove it "
        "(it applies to [axes] and `rows`, not to `include`)"
        for where in _idle(matrix.excludes for matrix in project.matrices)
    ]
    doubts += [
        f"{where}: applies to no cell; correct its `when`, or remove it"
        for where in _idle(matrix.overrides for matrix in project.matrices)
    ]
    for text, is_mistake in idle_groups(cells, project.root):
        (problems if is_mistake else doubts).append(text)
    doubts += _batches_split_by_steps(project)
    for doubt in dict.fromkeys(doubts):
        shared.say(f"warning: {doubt}")
    if problems:
        raise UsageError(*dict.fromkeys(problems))
    shared.say(f"ok: {len(cells)} cells in {', '.join(matrix.name for matrix in project.matrices)}")
    return 0
