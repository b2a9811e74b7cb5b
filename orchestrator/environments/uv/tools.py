"""Run uv and the other programs that build an environment."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from orchestrator.environments.spec.urls import without_credentials
from orchestrator.environments.spec.uv_settings import UvSettings
from orchestrator.environments.spec.uv_settings import uv_path as uv_path
from orchestrator.errors import CannotRun

_FLAT_LAYOUT = (
    "setuptools takes matrices/ for a package. In pyproject.toml, add "
    '[tool.setuptools.packages.find] with include = ["your_package*"].'
)


class Tools(NamedTuple):
    """How to run programs for one project. They start in its root, where uv finds its settings."""

    root: Path
    say: Callable[[str], None]
    may_download_python: bool = True
    environ: Mapping[str, str] = os.environ  # a run adds the mark by which it ends its builds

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
                env={**self.environ, **(env or {})},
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
        program = UvSettings.read(self.root, {**os.environ, **(env or {})}).program
        return self.run([program, "--color", "never", *args], purpose, stdin=stdin, env=env)
