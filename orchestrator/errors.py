"""Expected errors. Anything else that is raised is a bug and keeps its traceback."""

from __future__ import annotations

from collections.abc import Iterable

EXIT_INTERRUPTED = 130


class OrchestratorError(Exception):
    """One or more messages for the user, and the exit code that goes with them."""

    exit_code = 2

    def __init__(self, *messages: str) -> None:
        super().__init__("\n".join(messages))
        self.messages = messages


class UsageError(OrchestratorError):
    """The command line, a matrix or a record is wrong."""


class CannotRun(OrchestratorError):
    """This machine lacks something: an interpreter, a package, a GPU, disk space."""

    exit_code = 3


def suggest(word: str, known: Iterable[str]) -> str:
    """Return the end of an error message: the nearest spelling, or else the choices."""
    import difflib

    names = sorted(known)
    nearest = difflib.get_close_matches(word.lower(), [name.lower() for name in names], n=1)
    if nearest:
        return f"did you mean {next(name for name in names if name.lower() == nearest[0])!r}?"
    if not names:
        return "there is none to choose from"
    return "choose from " + ", ".join(names[:30]) + (", ..." if len(names) > 30 else "")
