"""Keep the state of the standard streams from deciding what a command does."""

from __future__ import annotations

import errno
import io
import os
import sys
from typing import Any

# Windows reports a pipe without a reader as EINVAL.
_NO_READER = (errno.EPIPE, errno.ECONNRESET, errno.EINVAL, errno.EBADF)


def prepare() -> None:
    """Replace closed streams by the null device, and drop output that nobody reads any more."""
    # A new file gets the lowest free descriptor, so one of ours could become standard error.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    if sys.stdin is None:
        sys.stdin = open(os.devnull)  # noqa: SIM115
    # On Windows a pipe or a file would get the system's code page, which no CI service reads.
    encoding = "utf-8" if os.name == "nt" and not os.environ.get("PYTHONIOENCODING") else None
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
        if isinstance(stream := getattr(sys, name), io.TextIOWrapper):
            stream.reconfigure(encoding=encoding, errors="backslashreplace")
            _drop_failed_writes(getattr(stream.buffer, "raw", stream.buffer), name == "stdout")


def _drop_failed_writes(raw: Any, holds_data: bool) -> None:
    """Change the lowest layer in place, since nox's logger holds on to the stream above it.

    Data that a full disk refuses is still an error.
    """
    write = raw.write

    def write_or_drop(data: bytes) -> Any:
        try:
            return write(data)
        except OSError as error:
            if holds_data and error.errno not in _NO_READER:
                raise
            return len(data)

    raw.write = write_or_drop
