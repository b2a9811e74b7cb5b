"""Write, name and delete the product's own files, and mark the folders that are in use."""

from __future__ import annotations

import contextlib
import json
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

# The host never imports the worker, which runs on a cell's interpreter.
WORKER_FOLDER = Path(__file__).with_name("worker")
STATE_FOLDER = ".orchestrator"
_BUSY_FILE_SECONDS = 2
_MARK = ".in-use-"
_OTHER_HOSTS_SECONDS = 2 * 24 * 3600  # their processes cannot be seen, so a mark counts this long


def state_folder(root: Path, *parts: str) -> Path:
    """Make and return a folder below the project's state folder, which git ignores."""
    folder = root.joinpath(STATE_FOLDER, *parts)
    folder.mkdir(parents=True, exist_ok=True)
    ignore = root / STATE_FOLDER / ".gitignore"
    if not ignore.exists():
        ignore.write_text("*\n")
    return folder


def relative(path: str | os.PathLike[str], start: str | os.PathLike[str] = os.curdir) -> str:
    """Return a relative path with forward slashes, or an absolute one if it is on another drive."""
    try:
        return Path(os.path.relpath(path, start)).as_posix()
    except ValueError:
        return Path(os.path.abspath(path)).as_posix()


def shell_words(words: Iterable[str]) -> str:
    """Quote a command so that people can paste it into this system's shell."""
    if os.name == "nt":
        return " ".join(map(windows_word, words))
    import shlex

    return shlex.join(words)


def powershell_text(text: str) -> str:
    """Quote a text so that PowerShell expands nothing in it."""
    return "'" + re.sub("['\u2018-\u201b]", r"\g<0>\g<0>", text) + "'"


def windows_word(word: str) -> str:
    """Quote a word for both cmd and PowerShell, or for PowerShell if no spelling suits both."""
    # PowerShell splits `-p.x` and `-p:x`, but not `--p=a.x`.
    if re.fullmatch(r"[\w./:\\=+-]+", word) and not re.match(r"-[^-].*[.:]", word):
        return word
    if re.search('[$`"\u201c-\u201e\r\n]|%.+%', word):
        return powershell_text(word)
    backslashes = word[len(word.rstrip("\\")) :]  # or the last would escape the quote
    return f'"{word}{backslashes}"'


def _once_free(change: Callable[[], object]) -> None:
    """Retry a change to a file that Windows refuses while, say, a virus scanner has it open."""
    deadline = time.monotonic() + _BUSY_FILE_SECONDS
    while True:
        try:
            change()
            return
        except PermissionError:
            if os.name != "nt" or time.monotonic() > deadline:
                raise
            time.sleep(0.02)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[TextIO]:
    """Write a file that appears whole or not at all."""
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with partial.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
            yield file
        try:
            _once_free(lambda: os.replace(partial, path))
        except PermissionError:
            if os.name != "nt":
                raise
            # A viewer keeps it open. Most allow writing, which is better than losing the results.
            path.write_bytes(partial.read_bytes())
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    with writing(path) as file:
        file.write(json.dumps(value))


def read_json_table(path: Path) -> dict[str, Any]:
    """Read state that can be worked out again. A missing or damaged file counts as empty."""
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return value if isinstance(value, dict) else {}


def remove_tree(folder: Path) -> None:
    """Delete a folder, read-only files and folders included."""
    import shutil

    try:
        shutil.rmtree(folder)
    except PermissionError:
        for below, folders, names in os.walk(folder):
            # Only Windows protects a read-only file, and a hard link shares its mode with others.
            for name in [*folders, *names] if os.name == "nt" else folders:
                if not os.path.islink(path := os.path.join(below, name)):
                    os.chmod(path, 0o700)
        _once_free(lambda: shutil.rmtree(folder))


def _host_name() -> str:
    name = os.uname().nodename if hasattr(os, "uname") else os.environ.get("COMPUTERNAME", "")
    return "".join(character if character.isalnum() else "_" for character in name)


def _own_mark(folder: Path) -> Path:
    return folder / f"{_MARK}{_host_name()}-{os.getpid()}"


def mark_in_use(folder: Path) -> None:
    """Keep `clean` and other runs from changing a folder while this process lives."""
    _own_mark(folder).touch()


def release(folder: Path) -> None:
    _own_mark(folder).unlink(missing_ok=True)


def is_in_use(folder: Path) -> bool:
    """Tell whether a process that still lives has marked the folder."""
    for mark in folder.glob(f"{_MARK}*"):
        import psutil

        host, _, pid = mark.name.removeprefix(_MARK).rpartition("-")
        with contextlib.suppress(psutil.Error, OSError, ValueError):
            made = mark.stat().st_mtime
            if host not in ("", _host_name()):
                is_alive = time.time() - made < _OTHER_HOSTS_SECONDS
            else:
                process = psutil.Process(int(pid))
                # A process that is younger than the mark only has the same number.
                is_same = process.create_time() <= made + 2
                is_alive = is_same and process.status() != psutil.STATUS_ZOMBIE
            if is_alive:
                return True
    return False
