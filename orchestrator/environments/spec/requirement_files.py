"""Read requirements, and pip's files of them."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from orchestrator import files
from orchestrator.errors import UsageError
from orchestrator.matrix.files import read_text

_MAX_DEPTH = 50


def normal_name(name: str) -> str:
    from packaging.utils import canonicalize_name  # slow to import, and a warm run needs none

    return canonicalize_name(name)


def requirement_name(requirement: str) -> str:
    return normal_name(re.split(r"[^\w.-]", requirement.strip())[0])


def expanded(text: str) -> str:
    """Replace each `${NAME}` whose variable is set, as pip and uv do in a requirement file."""
    return re.sub(r"\$\{([A-Z\d_]+)\}", lambda found: os.environ.get(found[1], found[0]), text)


def lines_of(text: str) -> list[str]:
    """Return a file's lines, with continued ones joined and without comments or blanks."""
    joined = text.replace("\\\n", "").split("\n")
    return [kept for line in joined if (kept := re.sub(r"(^|\s)#.*", "", line).strip())]


def included_file(line: str) -> tuple[str, str] | None:
    """Return "r" or "c", and the file, for a line such as `-r file` or `--constraint=file`."""
    found = re.fullmatch(r"(-[rc]|--requirements?|--constraints?)[\s=]*(.+)", line)
    if not found or "://" in line:
        return None
    return found[1].lstrip("-")[0], expanded(found[2].strip("\"'"))


def read_nested(path: Path, root: Path, where: str, texts: dict[str, str], depth: int = 0) -> None:
    """Add the text of a file, and of those that it includes, under their paths from `root`."""
    name = files.relative(path, root)
    if name in texts:
        return
    if depth > _MAX_DEPTH:
        raise UsageError(
            f"{name}: is reached through more than {_MAX_DEPTH} files that include each other; "
            "include it from one nearer the top"
        )
    if not path.is_file():
        raise UsageError(f"{where}: {name} does not exist; give its path from the project's root")
    texts[name] = read_text(path, name)
    for line in lines_of(texts[name]):
        if include := included_file(line):
            read_nested(path.parent / include[1], root, name, texts, depth + 1)


def required_lines(names: Iterable[str], root: Path, texts: Mapping[str, str]) -> Iterator[str]:
    """Yield the requirements in files that were read, without options, hashes or constraints."""
    queue = [files.relative(root / name, root) for name in names]
    for name in queue:  # grows as it goes
        for line in lines_of(texts[name]):
            if (include := included_file(line)) and include[0] == "r":
                other = files.relative((root / name).parent / include[1], root)
                if other not in queue:
                    queue.append(other)
            elif not line.startswith("-"):
                yield re.split(r"\s--", line)[0]
