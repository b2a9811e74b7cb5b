"""Keep trials away from the user's files. A trial may end anywhere, with nothing restored."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Any, Literal
from urllib.parse import unquote, urlsplit

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# Audit events, each with the places of its arguments that are changed paths.
_FILE_EVENTS = {
    **dict.fromkeys(("open", "os.mkdir", "os.remove", "os.rmdir", "os.truncate"), (0,)),
    **dict.fromkeys(("os.chmod", "os.chown", "os.utime", "shutil.rmtree", "sqlite3.connect"), (0,)),
    "os.symlink": (1,),
    **dict.fromkeys(("os.rename", "os.link"), (0, 1)),  # a write to a hard link changes its source
}
# The others end with a folder's descriptor for each path.
_WITHOUT_DESCRIPTORS = ("open", "os.truncate", "sqlite3.connect")
_ON_A_LINK_ITSELF = ("os.remove", "os.rename")
_PROCESS_EVENTS: tuple[str, ...] = (
    *("subprocess.", "_posixsubprocess.", "_winapi.CreateProcess", "os.system", "os.exec"),
    *("os.fork", "os.posix_spawn", "os.spawn", "os.startfile", "os.kill"),
)
_NOT_REPEATED = ("socket.", "_thread.start", "os.chdir", "os.putenv", "os.unsetenv")


class Refused(BaseException):
    """Unwinds a thread that was about to do what the guard forbids."""


class Guard:
    """Refuses any change to a file that the trial has not made, and more by its `level`.

    `watching` becomes `no process` when a test changes the working folder or a variable, since the
    other test's paths may then lead elsewhere. `nothing` also forbids all writing, the network and
    new threads.
    """

    def __init__(self, root: str, basetemp: Path | None) -> None:
        self.level: Literal["files", "watching", "no process", "nothing"] = "files"
        self.refused = ""  # the first deed
        self.files: list[str] = []  # that it was refused, or has made in the project
        self._root, self._own = Path(root), {basetemp}
        sys.addaudithook(self._audit)

    def _refuse(self, deed: str) -> None:
        if self.level != "nothing":  # there it is expected, and costs one statement
            self.refused = self.refused or deed
        raise Refused(deed)

    def _check(self, event: str, name: Any, descriptor: object) -> None:
        if isinstance(name, int):
            return
        name = os.fsdecode(name)
        if event == "sqlite3.connect" and name.startswith("file:"):
            uri = urlsplit(name)
            if not {"mode=ro", "mode=memory"}.isdisjoint(uri.query.split("&")):
                return
            name = unquote(uri.path).removeprefix("/" if os.name == "nt" else "")
        if event not in _WITHOUT_DESCRIPTORS and isinstance(descriptor, int) and descriptor >= 0:
            name = os.path.join(f"/proc/self/fd/{descriptor}", name)  # which only Linux has
        is_link = event in _ON_A_LINK_ITSELF and os.path.islink(name)
        folder, last = os.path.split(name)
        path = Path(os.path.realpath(folder), last) if is_link else Path(os.path.realpath(name))
        if not self._own.isdisjoint([path, *path.parents]) or "__pycache__" in path.parts:
            return
        is_in_project = path.is_relative_to(self._root)
        text = f"the file {path.relative_to(self._root) if is_in_project else path}"
        if not os.path.lexists(path):
            self._own.add(path)
            self.files += [text] * is_in_project
        elif (
            is_link
            or os.path.isfile(path)
            or (os.path.isdir(path) and event not in ("os.mkdir", "open"))
        ):
            self.files.append(text)
            self._refuse(f"it would change {text}")

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and not arguments[2] & _WRITING:
            return
        if self.level == "nothing" and event.startswith((*_NOT_REPEATED, *_FILE_EVENTS)):
            self._refuse(event)
        if self.level in ("no process", "nothing") and event.startswith(_PROCESS_EVENTS):
            self._refuse("it starts a process after a change to a variable or the working folder")
        if self.level == "watching" and event in ("os.chdir", "os.putenv", "os.unsetenv"):
            self.level = "watching" if "PYTEST_CURRENT_TEST" in str(arguments[0]) else "no process"
        if places := _FILE_EVENTS.get(event):
            for place, descriptor in zip(places, arguments[-len(places) :], strict=True):
                self._check(event, arguments[place], descriptor)
