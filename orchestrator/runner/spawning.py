"""Start a process on Linux or macOS, with a variable that marks it and its descendants as ours.

An early start waits for this module's imports, so they are few.
"""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import IO, Any

LINEAGE = "ORCHESTRATOR_LINEAGE"


def new_mark() -> str:
    return os.urandom(8).hex()


def mark_of(run_mark: str, name: str) -> str:
    """That of one worker or command of a run, or of all its builds."""
    return f"{run_mark}/{name}/"


def marked(environ: Mapping[str, str], mark: str) -> dict[str, str]:
    """Marks add up, so that a run inside a test belongs to both runs."""
    return {**environ, LINEAGE: f"{environ.get(LINEAGE, '')} {mark}".strip()}


def spawn_worker(
    command: Sequence[str],
    cwd: str | os.PathLike[str],
    env: Mapping[str, str],
    log: IO[bytes] | int,
) -> subprocess.Popen[bytes]:
    # Out of our process group, so that Ctrl-C goes to the supervisor, which decides. It leads no
    # session, because a test's `os.setpgrp()` would then fail.
    apart: dict[str, Any] = {"process_group": 0}
    if sys.version_info < (3, 11) and sys.platform != "win32":
        apart = {"preexec_fn": os.setpgrp}
    pipe = subprocess.PIPE
    return subprocess.Popen(
        command, cwd=cwd, env=env, bufsize=0, stdin=pipe, stdout=pipe, stderr=log, **apart
    )
