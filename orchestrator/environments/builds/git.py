"""Read a git repository, and give a copy of its files a private one."""

from __future__ import annotations

import os
import shutil
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

_NOT_COPIED = ("objects", "lfs", "modules", "worktrees", "logs", "hooks", "commondir", "gitdir")
# git sets these for its hooks. They would point a build at the user's own repository.
OWN_VARIABLES = ("GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE", "GIT_COMMON_DIR")


class Repository(NamedTuple):
    """What git says about a checkout. Paths start at its top."""

    tracked: list[str]
    untracked: list[str]  # without those that git ignores
    refs: str


def _git(folder: Path, *args: str, stdin: str = "") -> str | None:
    """Return git's output, or None if it fails or is not installed."""
    env = {name: value for name, value in os.environ.items() if name not in OWN_VARIABLES}
    try:
        command = ["git", "-C", str(folder), *args]
        done = subprocess.run(command, input=os.fsencode(stdin), capture_output=True, env=env)
    except OSError:
        return None
    return None if done.returncode else os.fsdecode(done.stdout)


def top_of(folder: Path) -> Path | None:
    """Return the top of the repository that tracks files of this folder."""
    top = next((path for path in (folder, *folder.parents) if (path / ".git").exists()), None)
    return top if top and (top == folder or _git(folder, "ls-files")) else None


def read(top: Path) -> Repository | None:
    listing = _git(top, "ls-files", "-z", "-t", "--cached", "--others", "--exclude-standard")
    if listing is None:
        return None
    entries = [entry.rstrip("/") for entry in listing.split("\0") if entry]
    refs = [_git(top, "show-ref", "--head", "--tags"), _git(top, "symbolic-ref", "HEAD")]
    return Repository(
        tracked=[entry[2:] for entry in entries if entry[0] != "?"],
        untracked=[entry[2:] for entry in entries if entry[0] == "?"],
        refs="".join(filter(None, refs)),
    )


def copy(top: Path, target: Path, absent: Iterable[str]) -> None:
    """Make `target` a checkout with its own index and refs, which borrows the objects of `top`.

    git is told not to look for the `absent` files, so that leaving them out is not a change.
    """
    folders = (_git(top, "rev-parse", "--git-common-dir", "--git-dir") or "").splitlines()
    private = target / ".git"
    for folder in dict.fromkeys(top / name for name in folders):

        def skipped(below: str, names: list[str], folder: Path = folder) -> list[str]:
            left_out = _NOT_COPIED if Path(below) == folder else ()
            return [name for name in names if name in left_out or name.endswith((".lock", ".ipc"))]

        shutil.copytree(folder, private, ignore=skipped, dirs_exist_ok=True)
    (private / "objects/info").mkdir(parents=True)
    objects = (top / folders[0] / "objects").resolve().as_posix()
    (private / "objects/info/alternates").write_bytes(os.fsencode(objects))
    (private / "config.worktree").unlink(missing_ok=True)
    for key in ("core.worktree", "core.bare", "core.fsmonitor"):
        _git(top, "config", "--file", str(private / "config"), "--unset", key)
    _git(target, "update-index", "-z", "--assume-unchanged", "--stdin", stdin="\0".join(absent))
