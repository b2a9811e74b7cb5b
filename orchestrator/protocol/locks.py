"""File locks between processes. The system frees the locks of a process that dies."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Iterator


def try_lock(path: str) -> int | None:
    """The descriptor that holds the lock, or None if another process has it."""
    try:
        descriptor = os.open(path, os.O_RDONLY)  # another user's file cannot be opened to create
    except FileNotFoundError:
        descriptor = os.open(path, os.O_RDONLY | os.O_CREAT, 0o666)
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        os.close(descriptor)
        if isinstance(error, (BlockingIOError, PermissionError)):
            return None
        raise
    return descriptor


@contextlib.contextmanager
def in_turn(path: str, seconds: float = float("inf")) -> Iterator[None]:
    """Wait for the lock, where the file system has locks. After `seconds`, go on without."""
    descriptor, deadline = None, time.monotonic() + seconds
    with contextlib.suppress(OSError):
        while (descriptor := try_lock(path)) is None and time.monotonic() < deadline:
            time.sleep(0.01)
    try:
        yield
    finally:
        if descriptor is not None:
            os.close(descriptor)
