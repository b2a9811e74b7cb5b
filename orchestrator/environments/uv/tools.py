"""Run uv and the other programs that build an environment."""

from __future__ import annotations

import contextlib
import functools
import os
import subprocess
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from orchestrator.environments.spec.urls import without_credentials
from orchestrator.environments.spec.uv_settings import UvSettings
from orchestrator.errors import CannotRun, UsageError

_FLAT_LAYOUT = (
    "setuptools takes matrices/ for a package. In pyproject.toml, add "
    '[tool.setuptools.packages.find] with include = ["your_package*"].'
)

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


class Tools(NamedTuple):
    """How to run programs for one project. They start in its root, where uv finds its settings."""

    root: Path
    say: Callable[[str], None]
    may_download_python: bool = True
    environ: Mapping[str, str] | None = None

    def run(
        self,
        command: Sequence[str | Path],
        purpose: str,
        *,
        stdin: str = "",
        env: Mapping[str, str] | None = None,
        merged: bool = False,
    ) -> str:
        """Run a program and return its output, which with `merged` includes its errors."""
        try:
            done = subprocess.run(
                command,
                cwd=self.root,
                env={**(self.environ or os.environ), **(env or {})},
                input=stdin,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT if merged else subprocess.PIPE,
                encoding="utf-8",
                errors="replace",
            )
        except OSError as error:
            raise CannotRun(f"could not {purpose}: {command[0]}: {error.strerror}") from None
        if done.returncode:
            output = without_credentials((done.stderr or "").strip() or done.stdout.strip())
            details = [output[-8000:]]
            if "top-level packages discovered" in output and "'matrices'" in output:
                details.append(_FLAT_LAYOUT)
            raise CannotRun(f"could not {purpose}", *details)
        return done.stdout

    def uv(
        self,
        args: Sequence[str | Path],
        purpose: str,
        *,
        stdin: str = "",
        env: Mapping[str, str] | None = None,
    ) -> str:
        required = UvSettings.read(self.root, {**os.environ, **(env or {})}).get("required-version")
        program = _uv_that_fits(str(required)) if required else uv_path()
        return self.run([program, "--color", "never", *args], purpose, stdin=stdin, env=env)
