# PYTHON_ARGCOMPLETE_OK
"""Run a command, and turn expected errors into messages and exit codes."""

from __future__ import annotations

import errno
import gc
import sys
from collections.abc import Callable, Sequence

from orchestrator.cli import streams
from orchestrator.cli.commands import dispatch
from orchestrator.errors import EXIT_INTERRUPTED, CannotRun, OrchestratorError, UsageError


def guarded(action: Callable[[], int]) -> int:
    """Call `action`, and turn an expected error into its messages and its exit code."""
    try:
        return action()
    except OrchestratorError as caught:
        error = caught
    except OSError as caught:
        where = f"{caught.filename}: " if caught.filename else ""
        if caught.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            advice = "free some space, or point --out at another disk"
            error = CannotRun(f"{where}the disk is full ({caught.strerror}); {advice}")
        else:
            error = UsageError(f"{where}{caught.strerror or caught}; check the path and its rights")
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return EXIT_INTERRUPTED
    from orchestrator.reports.common import printable

    # A `CannotRun` is one error of several lines. Each message of another is a mistake of its own.
    for message in [str(error)] if isinstance(error, CannotRun) else error.messages[:100]:
        print(printable(f"error: {message}"), file=sys.stderr)
    return error.exit_code


def main(argv: Sequence[str] | None = None) -> int:
    return guarded(lambda: dispatch(list(sys.argv[1:] if argv is None else argv)))


def console() -> None:
    streams.prepare()
    # A run makes many objects and next to no garbage, and the last collection delays the exit.
    gc.set_threshold(100_000)
    code = main()
    gc.freeze()
    sys.exit(code)
