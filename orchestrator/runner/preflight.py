"""What can be learnt of a cell before anything is built: from its wrappers, and from the disk."""

from __future__ import annotations

import glob
import itertools
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePath

from orchestrator import files
from orchestrator.errors import UsageError
from orchestrator.matrix.model import Cell, written_in
from orchestrator.protocol.ids import module_of
from orchestrator.protocol.unpatched import read_file
from orchestrator.runner.core.planning.plan import Survey, candidates
from orchestrator.runner.job import Job

_MOST_FOLDERS, _MOST_FILES = 200, 1000
_SUITE_FILE = re.compile(r"(test_.*|.*_test|conftest)\.py")
_SESSION_HOOK = re.compile(
    rb"pytest_((un)?configure|session(start|finish)|cmdline_main|runtestloop|terminal_summary)"
)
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


def _is_on_disk(entry: str, root: Path) -> bool:
    path = module_of(entry)
    return os.path.exists(root / path) or any(glob.iglob(path, root_dir=root, recursive=True))


def _files_below(folder: Path) -> Iterator[Path]:
    for parent, folders, names in itertools.islice(os.walk(folder), _MOST_FOLDERS):
        is_environment = "pyvenv.cfg" in names or "conda-meta" in folders
        folders[:] = [name for name in folders if name[0] not in "._" and not is_environment]
        folders.sort(key=lambda name: "test" not in name)
        yield from (Path(parent, name) for name in names if _SUITE_FILE.fullmatch(name))


def survey(job: Job, root: Path) -> Survey:
    """Guess at the suite from its files. The guess only decides how many workers start."""
    cell = job.cell
    if all(group.command for group in cell.groups):
        return Survey()
    typed = [word for word in job.pytest_args if word and os.path.exists(root / module_of(word))]
    entries = [root / entry for entry in typed or cell.tests or [cell.cwd] if "::" not in entry]
    found = {path for top in entries for path in (_files_below(top) if top.is_dir() else [top])}
    conftests = {path for path in found if path.name == "conftest.py"}
    modules = itertools.islice(found - conftests, _MOST_FILES)
    groups = Counter(candidates(cell, files.relative(path, root))[-1] for path in modules)
    above = {folder for top in entries for folder in top.parents if folder.is_relative_to(root)}
    conftests.update(folder / "conftest.py" for folder in above)
    return Survey(groups, any(_SESSION_HOOK.search(read_file(str(path))) for path in conftests))


def paths_on_disk(cell: Cell, root: Path) -> set[str]:
    return {entry for group in cell.groups for entry in group.paths if _is_on_disk(entry, root)}


def paths_not_on_disk(cell: Cell, root: Path) -> Iterator[tuple[str, str]]:
    """Yield the group's name and the entry for each `paths` entry that matches no file."""
    for group in cell.groups:
        yield from ((group.name, entry) for entry in group.paths if not _is_on_disk(entry, root))
