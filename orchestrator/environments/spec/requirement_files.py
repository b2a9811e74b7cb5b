"""Read pip's requirement files."""

from __future__ import annotations

import re
from pathlib import Path

from orchestrator import files
from orchestrator.errors import UsageError
from orchestrator.matrix.files import read_text

MAX_DEPTH = 50


def lines_of(text: str) -> list[str]:
    """Return a file's lines, with continued ones joined and without comments or blanks."""
    joined = text.replace("\\\n", "").split("\n")
    return [kept for line in joined if (kept := re.sub(r"(^|\s)#.*", "", line).strip())]


def included_file(line: str) -> tuple[str, str] | None:
    """Return "r" or "c", and the file, for a line such as `-r file` or `--constraint=file`."""
    found = re.fullmatch(r"(-[rc]|--requirements?|--constraints?)[\s=]*(.+)", line)
    if not found or "://" in line:
        return None
    return found[1].lstrip("-")[0], found[2].strip("\"'")


def check_depth(name: str, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise UsageError(
            f"{name}: is reached through more than {MAX_DEPTH} files that include each other; "
            "include it from one nearer the top"
        )


def read_nested(path: Path, root: Path, where: str, texts: dict[str, str], depth: int = 0) -> None:
    """Add the text of a file, and of those that it includes, under their paths from `root`."""
    name = files.relative(path, root)
    if name in texts:
        return
    check_depth(name, depth)
    if not path.is_file():
        raise UsageError(f"{where}: {name} does not exist; give its path from the project's root")
    texts[name] = read_text(path, name)
    for line in lines_of(texts[name]):
        if include := included_file(line):
            read_nested(path.parent / include[1], root, name, texts, depth + 1)
