"""Which tests a `paths` entry takes."""

from __future__ import annotations

import functools
import posixpath
import re
from fnmatch import fnmatchcase, translate

from .ids import TestId, module_of


@functools.cache
def _path_pattern(glob: str) -> re.Pattern[str]:
    """`*` stays within a folder, `**` crosses folders, and a folder takes all below it."""
    pattern = ""
    for part in posixpath.normpath(glob).split("/"):
        if part == "**":
            pattern += "(?:[^/]+/)*"
        elif part != ".":
            pieces = re.split(r"(\*+|\?|\[[^\]]+\])", part)
            either = "".join(map(_piece, pieces))
            pattern += f"(?:{re.escape(part)}|{either})/"
    if re.fullmatch(r"\w+(\.\w+)+", glob) and not glob.endswith(".py"):  # as for --pyargs
        pattern += rf"|(?:[^/]+/)*{glob.replace('.', '/')}(?:\.py)?/"
    return re.compile(pattern)


def _piece(piece: str) -> str:
    if piece.startswith("*"):
        return "[^/]*"
    if piece == "?":
        return "[^/]"
    if piece.startswith("[") and piece.endswith("]"):
        return re.sub(r"\\[Zz]$", "", translate(piece))
    return re.escape(piece)


def reaches(entry: str, module: str) -> bool:
    """Whether the entry's path covers this file, whatever it says after `::`."""
    return _path_pattern(module_of(entry)).match(module + "/") is not None


def takes_whole(entry: str, module: str) -> bool:
    return not TestId.parse(entry).name and reaches(entry, module)


def takes(entry: str, test_id: str) -> bool:
    test = TestId.parse(test_id)
    if not reaches(entry, test.module):
        return False
    glob = TestId.parse(entry).name
    if not glob or glob == test.name:
        return True
    scopes = test.scopes
    outer = ("::".join(scopes[:depth]) for depth in range(1, len(scopes) + 1))
    # Brackets in a test's name are parameters, not a set of characters.
    glob = glob.replace("[", "[[]")
    return any(fnmatchcase(candidate, glob) for candidate in (test.name, *outer, *scopes[-1:]))
