"""Keep a trial from doing to the user's files what its tests would not do by themselves."""

from __future__ import annotations

import os
import sys
import tempfile
from pathlib import Path
from typing import Any, Literal

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# Audit events, each with the places of its arguments that are changed paths.
_FILE_EVENTS = {
    **dict.fromkeys(("open", "os.mkdir", "os.remove", "os.rmdir", "os.truncate"), (0,)),
    **dict.fromkeys(("os.chmod", "os.chown", "os.utime", "shutil.rmtree", "sqlite3.connect"), (0,)),
    **dict.fromkeys(("os.link", "os.symlink"), (1,)),
    "os.rename": (0, 1),
}
_PROCESS_EVENTS: tuple[str, ...] = (
    *("subprocess.", "_posixsubprocess.", "_winapi.CreateProcess", "os.system", "os.exec"),
    *("os.fork", "os.posix_spawn", "os.spawn", "os.startfile", "os.kill"),
)
_NOT_REPEATED = ("socket.", "_thread.start", "os.chdir", "os.putenv", "os.unsetenv")


class Refused(BaseException):
    """Unwinds a thread that was about to do what the guard forbids."""


class Guard:
    """Refuses more as its `level` rises.

    `watching` rises to `temporary` when a test changes the working folder or a variable, since the
    other test's paths may then lead elsewhere. `temporary` allows no process, and changes only in
    temporary folders. `nothing` also forbids those, the network, and new threads.
    """

    def __init__(self, root: str, basetemp: Path) -> None:
        self.level: Literal["off", "watching", "temporary", "nothing"] = "off"
        self.refused = ""
        self.written: list[str] = []  # outside the temporary folders, while it is off
        self._root, self._basetemp = Path(root), basetemp
        self._temporary = Path(tempfile.gettempdir()).resolve()
        sys.addaudithook(self._audit)

    def _is_temporary(self, path: Any) -> bool:
        if isinstance(path, int) or path in (os.devnull, ":memory:"):
            return True
        real = Path(os.path.realpath(os.fsdecode(path)))
        if real.is_relative_to(self._basetemp) or "__pycache__" in real.parts:
            return True
        return real.is_relative_to(self._temporary) and not real.is_relative_to(self._root)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and not arguments[2] & _WRITING:
            return
        paths = [arguments[place] for place in _FILE_EVENTS.get(event, ())]
        # `shutil.rmtree` has been checked, and then names each file from a folder's descriptor.
        is_within = event in ("os.remove", "os.rmdir") and arguments[1] != -1
        lasting = [] if is_within else [path for path in paths if not self._is_temporary(path)]
        if self.level == "off":
            self.written += [f"the file {os.fsdecode(path)}" for path in lasting]
            return
        if self.level == "watching":
            is_variable = event in ("os.putenv", "os.unsetenv")
            if event == "os.chdir" or (is_variable and "PYTEST_CURRENT" not in str(arguments[0])):
                self.level = "temporary"
            return
        forbidden = _PROCESS_EVENTS
        if self.level == "nothing":
            forbidden += (*_NOT_REPEATED, *_FILE_EVENTS)
        if not (lasting or event.startswith(forbidden)):
            return
        self.refused = event
        raise Refused(event)
