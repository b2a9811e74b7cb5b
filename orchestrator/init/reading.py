"""Read other tools' files, and the requirements in them."""

from __future__ import annotations

import ast
import configparser
import os
import re
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from orchestrator.environments.spec.requirement_files import check_depth, included_file, lines_of
from orchestrator.errors import UsageError
from orchestrator.matrix.files import read_text, read_toml
from orchestrator.matrix.kinds import Table


class Section(NamedTuple):
    """A table of a TOML or INI file. What is missing reads as empty."""

    file: str
    values: Table
    keys: tuple[str, ...] = ()

    def error(self, key: str, problem: str) -> UsageError:
        return UsageError(f"{self.file}: {'.'.join((*self.keys, key))}: {problem}")

    def at(self, *keys: str) -> Section:
        if not keys:
            return self
        value = self.values.get(keys[0], {})
        if not isinstance(value, dict):
            raise self.error(keys[0], "expected a table")
        return Section(self.file, value, (*self.keys, keys[0])).at(*keys[1:])

    def text(self, key: str) -> str:
        value = self.values.get(key, "")
        if not isinstance(value, str):
            raise self.error(key, "expected text in quotes")
        return value

    def items(self, key: str) -> list[object]:
        """A list, or the lines of a text."""
        value = self.values.get(key, [])
        if isinstance(value, str):
            return list(lines_of(value))
        if not isinstance(value, list | tuple):
            raise self.error(key, "expected a list")
        return list(value)

    def texts(self, key: str) -> list[str]:
        items = self.items(key)
        if not all(isinstance(item, str) for item in items):
            raise self.error(key, "expected a list of texts in quotes")
        return list(map(str, items))


def toml_file(root: Path, name: str) -> Section:
    return Section(name, read_toml(root / name, name) if (root / name).is_file() else {})


def ini_file(root: Path, name: str) -> Section:
    parser = configparser.ConfigParser(interpolation=None, strict=False)
    if (root / name).is_file():
        try:
            parser.read_string(read_text(root / name, name), name)
        except configparser.Error as error:
            raise UsageError(f"{name}: not valid INI: {' '.join(str(error).split())}") from None
    return Section(name, {title: dict(parser[title]) for title in parser.sections()})


def python_file(path: Path) -> ast.Module | None:
    """None where this Python cannot parse it, though a cell's newer one may."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # such as invalid escapes, which are not ours to report
            return ast.parse(path.read_bytes()) if path.is_file() else None
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def dotted_name(node: ast.AST) -> str:
    """`a.b.c` for such an expression; of anything else, the attributes that end it."""
    parts = []
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    return ".".join(reversed([*parts, node.id] if isinstance(node, ast.Name) else parts))


def requirement_lines(
    root: Path, name: str, seen: set[str] | None = None, depth: int = 0
) -> list[str]:
    """The requirements of a file and of those that it includes, without pip's options."""
    seen = set() if seen is None else seen
    name = Path(os.path.normpath(name)).as_posix()
    if name in seen:
        return []
    check_depth(name, depth)
    seen.add(name)
    found = []
    for line in lines_of(read_text(root / name, name)):
        if include := included_file(line):
            kind, written = include
            nested = os.path.join(os.path.dirname(name), written)
            if not os.path.isfile(root / nested):
                raise UsageError(f"{name}: it includes {written}, which does not exist")
            found += requirement_lines(root, nested, seen, depth + 1) if kind == "r" else []
        elif not line.startswith("-") or line.startswith("-e "):
            found.append(re.sub(r"\s+--hash[=\s].*", "", line))
    return found


def parsed(text: str) -> Requirement | None:
    try:
        return Requirement(text)
    except InvalidRequirement:
        return None


def name_of(text: str) -> str:
    """Empty for a path or a bare URL."""
    return canonicalize_name(found.name) if (found := parsed(text)) else ""


def names_of(texts: Iterable[str]) -> set[str]:
    return set(map(name_of, texts))


def can_meet(text: str, wanted: SpecifierSet) -> bool:
    """Whether some version would satisfy both the requirement and `wanted`."""
    if not (found := parsed(text)):
        return True
    both = found.specifier & wanted
    # Ranges that overlap do so at one of their ends, or just above it.
    ends = [one.version.removesuffix(".*") for one in both if one.operator != "==="]
    above = [Version(end).base_version + ".0.0.1" for end in ends]
    return any(both.contains(version, prereleases=True) for version in ends + above)


def poetry_specifier(constraint: str) -> str:
    if "|" in constraint:  # alternatives have no standard form, so the resolver chooses
        return ""
    clauses = []
    for operator, version in re.findall(r"([\^~<>=!]*)\s*(\d[^\s,]*)", constraint):
        if operator in ("^", "~"):
            clauses.append(f">={version},<{_next_break(operator, version)}")
        else:
            clauses.append(("==" if operator in ("", "=") else operator) + version)
    return ",".join(clauses)


def _next_break(operator: str, version: str) -> str:
    numbers = [int(part) for part in re.split(r"[^\d.]", version)[0].split(".") if part]
    last = len(numbers) - 1
    first_not_zero = next((index for index, number in enumerate(numbers) if number), last)
    place = first_not_zero if operator == "^" else min(1, last)
    return ".".join(map(str, [*numbers[:place], numbers[place] + 1]))


def poetry_requirements(table: Section, *, optional: bool = False) -> list[str]:
    found = []
    for name, value in table.values.items():
        for variant in value if isinstance(value, list) else [value]:
            details = variant if isinstance(variant, dict) else {"version": variant}
            if name != "python" and bool(details.get("optional")) == optional:
                entry = Section(table.file, details, (*table.keys, name))
                found.append(_poetry_requirement(name, entry))
    return found


def _poetry_requirement(name: str, entry: Section) -> str:
    extras = f"[{','.join(entry.texts('extras'))}]" if entry.texts("extras") else ""
    if path := entry.text("path"):
        return f"./{path.removeprefix('./')}{extras}"
    which = poetry_specifier(entry.text("version"))
    if git := entry.text("git"):
        revision = entry.text("rev") or entry.text("tag") or entry.text("branch")
        which = f" @ git+{git}@{revision}" if revision else f" @ git+{git}"
    elif url := entry.text("url"):
        which = f" @ {url}"
    markers = [f"({entry.text('markers')})"] if entry.text("markers") else []
    markers += [f"sys_platform == '{entry.text('platform')}'"] if entry.text("platform") else []
    for operator, version in re.findall(
        r"([<>=!~]+)([^,]+)", poetry_specifier(entry.text("python"))
    ):
        variable = "python_full_version" if version.count(".") > 1 else "python_version"
        markers.append(f"{variable} {operator} '{version}'")
    requirement = f"{name}{extras}{which}"
    return f"{requirement} ; {' and '.join(markers)}" if markers else requirement
