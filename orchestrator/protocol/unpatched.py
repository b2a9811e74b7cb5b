"""The system's own functions, out of reach of tests that patch `os` or a module's globals."""

import io
import os
import time


class Real:
    """A class, because pyfakefs and freezegun replace what they find among a module's globals."""

    File = io.FileIO
    access, listdir, stat = os.access, os.listdir, os.stat
    chdir, getcwd = os.chdir, os.getcwd
    exit, getpid, times = os._exit, os.getpid, os.times
    lseek, write, pread = os.lseek, os.write, getattr(os, "pread", None)
    clock, sleep, time = time.monotonic, time.sleep, time.time


def read_file(path: str, start: int = 0) -> bytes:
    """Read a file from `start`. One that cannot be read is empty."""
    try:
        with Real.File(path) as file:
            file.seek(start)
            return file.readall()
    except OSError:
        return b""
