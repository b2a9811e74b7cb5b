"""Find a uv that the project's settings accept."""

from __future__ import annotations

import contextlib
import functools
import os
import subprocess
import threading

from orchestrator.environments.spec.uv_settings import UvSettings
from orchestrator.errors import CannotRun, UsageError

_finding_uv = threading.Lock()  # before Python 3.12 two threads cannot start sysconfig at once


@functools.cache
def uv_path() -> str:
    """Find the uv that was installed with this package, or else the one on PATH."""
    import shutil

    try:
        with _finding_uv:
            from uv import find_uv_bin

            return find_uv_bin()
    except (ImportError, FileNotFoundError):
        if found := shutil.which("uv"):
            return found
    raise CannotRun("uv was not found; install it with `pip install uv`, or put it on PATH")


@functools.cache
def _uv_that_fits(required: str) -> str:
    import shutil

    from packaging.specifiers import InvalidSpecifier, SpecifierSet

    try:
        wanted = SpecifierSet(f"=={required}" if required[0].isdigit() else required)
    except InvalidSpecifier:
        raise UsageError(
            f'uv\'s setting required-version: {required!r} is not a range such as ">=0.8"'
        ) from None
    on_path = (shutil.which("uv", path=folder) for folder in os.get_exec_path())
    versions = []
    for program in dict.fromkeys(filter(None, (uv_path(), *on_path))):
        with contextlib.suppress(OSError, IndexError):
            done = subprocess.run([program, "--version"], capture_output=True, text=True)
            versions.append(done.stdout.split()[1])
            if wanted.contains(versions[-1], prereleases=True):
                return program
    raise CannotRun(
        f"uv's setting required-version asks for {required}, and only {', '.join(versions)} "
        f"is here; put one that fits on PATH, as with `uv tool install 'uv{wanted}'`"
    )


def uv_for(settings: UvSettings) -> str:
    required = settings.get("required-version")
    return _uv_that_fits(str(required)) if required else uv_path()
