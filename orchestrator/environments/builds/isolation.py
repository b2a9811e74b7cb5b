"""Copy the isolated environment that uv has made for a build, before uv deletes it."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path

import psutil

from orchestrator.environments.spec import layout

_POLL_SECONDS = 0.05
_MOST_BYTES_COPIED = 256 << 20  # where they cannot be linked
_LAST_HOOK = re.compile(r"\.build_(wheel|editable)\(")  # by then all requirements are there


@contextlib.contextmanager
def copying(targets: Mapping[Path, Path]) -> Iterator[None]:
    """Around a command that builds these trees. Each target appears whole, or not at all."""
    ended = threading.Event()
    waiting = {os.path.realpath(tree): target for tree, target in targets.items()}
    thread = threading.Thread(target=_watch, args=[waiting, ended], daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def _watch(waiting: dict[str, Path], ended: threading.Event) -> None:
    # On Windows a script is a program that holds its Python's path.
    while waiting and os.name == "posix" and not ended.wait(_POLL_SECONDS):
        with contextlib.suppress(psutil.Error, OSError):
            for process in psutil.Process().children(recursive=True):
                if _LAST_HOOK.search(" ".join(process.cmdline())) and process.cwd() in waiting:
                    _copy_from(process, waiting.pop(process.cwd()))


def _copy_from(build: psutil.Process, target: Path) -> None:
    source, partial = Path(build.environ().get("VIRTUAL_ENV", "")), Path(f"{target}-partial")
    # A build requirement from a folder or a URL may be another by the next build.
    is_temporary = source.name.startswith(".tmp")
    if not is_temporary or any(one.origin for one in layout.distributions(source).values()):
        return
    try:
        shutil.copytree(source, partial, symlinks=True, copy_function=_Copier(source, target).copy)
        if build.is_running():  # or uv may have deleted some of it
            partial.rename(target)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


class _Copier:
    def __init__(self, source: Path, target: Path) -> None:
        self._source, self._target = source, target
        self._copied = 0

    def copy(self, old: str, new: str) -> None:
        if Path(old).parent == self._source / "bin" and _is_script(old):  # it names its Python
            text = Path(old).read_bytes().replace(bytes(self._source), bytes(self._target))
            Path(new).write_bytes(text)
            shutil.copymode(old, new)
            return
        try:
            os.link(old, new)
        except FileNotFoundError:  # bytecode that is being written
            return
        except OSError:
            self._copied += os.path.getsize(old)
            if self._copied > _MOST_BYTES_COPIED:
                raise
            shutil.copy2(old, new)


def _is_script(path: str) -> bool:
    with open(path, "rb") as file:
        return file.read(2) == b"#!"
