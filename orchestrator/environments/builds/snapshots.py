"""Take the digests of a tree's files, where they lie or in a private copy."""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from collections.abc import Collection
from pathlib import Path

from orchestrator import files
from orchestrator.environments.builds import git
from orchestrator.environments.builds.trees import Tree
from orchestrator.environments.spec import sources

Stamps = dict[str, str]  # by name: a file's digest and mode, or a link's target

_CLOCK_TICK_NS = 2 * 10**9  # of the coarsest file systems: within it, a second write may not show
_TOO_LARGE_TO_READ = 64 << 20
_TWENTY_YEARS = 20 * 365 * 86400
_OLDEST_FOR_A_ZIP = 11 * 365 * 86400


def builds_folder(root: Path) -> Path:
    return root / files.STATE_FOLDER / "builds"


def file_about(tree: Path, root: Path, kind: str) -> Path:
    return builds_folder(root) / f"{sources.digest(str(tree))}.{kind}"


def _times(status: os.stat_result) -> list[int]:
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]


def _stamp(path: Path, original: os.stat_result) -> str:
    is_large = original.st_size >= _TOO_LARGE_TO_READ
    contents = sources.digest(_times(original)) if is_large else sources.file_digest(path)[:16]
    return f"{contents} {original.st_mode & 0o777:o}"


def _without_files(tree: Tree) -> Stamps:
    links = {name: f"{sources.digest(target)} link" for name, target in tree.links.items()}
    return links | dict.fromkeys(tree.empty_folders, "folder")


def in_place(tree: Tree, root: Path) -> Stamps:
    """Return the stamps of the tree. A file is read again only once it has been written."""
    cache = file_about(tree.path, root, "stamps")
    known, settled = files.read_json_table(cache), {}
    stamps, settled_before = _without_files(tree), time.time_ns() - _CLOCK_TICK_NS
    for name in tree.files:
        path = os.path.normpath(f"{tree.path}/{name}")
        with contextlib.suppress(FileNotFoundError):
            status = os.stat(path)
            times, stamp = known.get(name, (None, ""))
            stamps[name] = stamp if times == _times(status) else _stamp(Path(path), status)
            if max(status.st_mtime_ns, status.st_ctime_ns) < settled_before:
                settled[name] = [_times(status), stamps[name]]
    if settled != known:
        with contextlib.suppress(OSError):  # the project may be read-only on this host
            files.write_json(cache, settled)
    return stamps


def copy(tree: Tree, folder: Path, generated: Collection[str] = ()) -> tuple[Path, Stamps]:
    """Copy the files into a fresh `folder`. Return the tree's place there, and its stamps.

    `generated` files and those that git ignores get older, so that a build makes them again.
    They keep their order, since one may be made from another.
    """
    if folder.exists():
        files.remove_tree(folder)
    names = (*tree.files, *tree.links, *tree.empty_folders, *tree.repositories, ".")
    depth = max(name.split("/").count("..") for name in names)
    place = folder.joinpath(*tree.path.parts[1:][-depth - 1 :])
    place.mkdir(parents=True)
    stamps = _without_files(tree)
    for name in tree.files:
        source, target = tree.absolute(name), Path(os.path.normpath(place / name))
        target.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileNotFoundError):
            status = source.stat()
            shutil.copy2(source, target)
            stamps[name] = _stamp(target, status)
            if name in generated or tree.is_ignored_by_git(name):
                date = max(status.st_mtime - _TWENTY_YEARS, _OLDEST_FOR_A_ZIP)
                os.utime(target, (date, date))
    for name in tree.empty_folders:
        os.makedirs(os.path.normpath(place / name), exist_ok=True)
    for name, written in tree.links.items():
        target = Path(os.path.normpath(place / name))
        target.parent.mkdir(parents=True, exist_ok=True)
        if not os.path.lexists(target):
            target.symlink_to(written, tree.absolute(name).is_dir())
    for name, repository in tree.repositories.items():
        top, target = tree.absolute(name), Path(os.path.normpath(place / name))
        absent = (path for path in repository.tracked if _kind(top / path) != _kind(target / path))
        git.copy(top, target, absent)
    return place, stamps


def _kind(path: Path) -> bool | str:
    return os.readlink(path) if os.path.islink(path) else os.path.exists(path)


def differences(then: Stamps, now: Stamps) -> list[str]:
    return sorted({name for name, _ in then.items() ^ now.items()})
