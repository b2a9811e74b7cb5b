"""Read other tools' files, and the requirements in them.

What cannot be read counts as absent and leaves a note, so that `init` still writes a matrix.
"""

from __future__ import annotations

import ast
import configparser
import contextlib
import os
import re
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from orchestrator.environments.spec.requirement_files import included_file, lines_of
from orchestrator.errors import UsageError
from orchestrator.matrix.files import read_text, read_toml
from orchestrator.matrix.kinds import Table

_Value = TypeVar("_Value")


class Section(NamedTuple):
    """A table of a TOML or INI file. A value that is missing or of the wrong type is empty."""

    file: str
    values: Table
    notes: list[str]
    keys: tuple[str, ...] = ()

    def pass_over(self, key: str, problem: str) -> None:
        self.notes.append(f"passed over {self.file}: {'.'.join((*self.keys, key))}: {problem}")

    def _typed(self, key: str, kind: type[_Value], expected: str) -> _Value:
        if isinstance(value := self.values.get(key, kind()), kind):
            return value
        self.pass_over(key, f"expected {expected}")
        return kind()

    def at(self, *keys: str) -> Section:
        if not keys:
            return self
        table = self._typed(keys[0], dict, "a table")
        return self._replace(values=table, keys=(*self.keys, keys[0])).at(*keys[1:])

    def text(self, key: str) -> str:
        return self._typed(key, str, "text in quotes")

    def items(self, key: str) -> list[object]:
        """Return a list's items, or a text's lines."""
        value = self.values.get(key)
        return [*lines_of(value)] if isinstance(value, str) else self._typed(key, list, "a list")

    def texts(self, key: str) -> list[str]:
        items = self.items(key)
        texts = [item for item in items if isinstance(item, str)]
        if texts != items:
            self.pass_over(key, "expected a list of texts in quotes")
        return texts


class Reader(NamedTuple):
    """Reads the files of one project, and gathers the notes for its user."""

    root: Path
    notes: list[str]

    @contextlib.contextmanager
    def _noting_errors(self) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            self.notes.append(f"passed over {error}")
        except configparser.Error as error:
            self.notes.append(f"passed over what is not valid INI: {' '.join(str(error).split())}")

    def table(self, name: str) -> Section:
        """Read a TOML or INI file."""
        path, values = self.root / name, {}
        with self._noting_errors():
            if path.is_file() and path.suffix == ".toml":
                values = read_toml(path, name)
            elif path.is_file():
                parser = configparser.ConfigParser(interpolation=None, strict=False)
                parser.read_string(read_text(path, name), name)
                values = {title: dict(parser[title]) for title in parser.sections()}
        return Section(name, values, self.notes)

    def requirements(self, name: str) -> list[str]:
        """List the requirements of a file and of those that it includes, without pip's options."""
        found, names = [], [Path(os.path.normpath(name)).as_posix()]
        for file in names:  # grows as files include others
            with self._noting_errors():
                for line in lines_of(read_text(self.root / file, file)):
                    kind, written = included_file(line) or ("", "")
                    nested = Path(os.path.normpath(Path(file).parent / written)).as_posix()
                    if kind == "r" and nested not in names:
                        names.append(nested)
                    elif not line.startswith("-") or line.startswith("-e "):
                        found.append(re.sub(r"\s+--hash[=\s].*", "", line))
        return found


def python_file(path: Path) -> ast.Module | None:
    """Parse a module. None if this Python cannot, though a cell's newer one may."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # such as invalid escapes, which are not ours to report
            return ast.parse(path.read_bytes()) if path.is_file() else None
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def dotted_name(node: ast.AST) -> str:
    """Spell an expression such as `a.b.c`. Of `f().b.c`, that is `b.c`."""
    parts = []
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    return ".".join(reversed([*parts, node.id] if isinstance(node, ast.Name) else parts))


def parsed(text: str) -> Requirement | None:
    try:
        return Requirement(text)
    except InvalidRequirement:
        return None


def name_of(text: str) -> str:
    """Return a requirement's normalized name, or "" for a path or a bare URL."""
    return canonicalize_name(found.name) if (found := parsed(text)) else ""


def names_of(texts: Iterable[str]) -> set[str]:
    return set(map(name_of, texts))


def can_meet(text: str, wanted: SpecifierSet) -> bool:
    """Whether some version would satisfy both the requirement and `wanted`."""
    if not (found := parsed(text)):
        return True
    both = found.specifier & wanted
    # Ranges that overlap do so at one of their ends, or just above it.
    ends = [clause.version.removesuffix(".*") for clause in both if clause.operator != "==="]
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
                entry = table._replace(values=details, keys=(*table.keys, name))
                found.append(_poetry_requirement(name, entry))
    return found


def url_of(source: Section) -> str:
    """Return the URL of a source with `git` or `url`, as both Poetry and uv write them."""
    url = source.text("url")
    if git := source.text("git"):
        revision = source.text("rev") or source.text("tag") or source.text("branch")
        url = f"git+{git.removeprefix('git+')}" + (f"@{revision}" if revision else "")
    folder = source.text("subdirectory")
    return f"{url}#subdirectory={folder}" if url and folder else url


def _poetry_requirement(name: str, entry: Section) -> str:
    extras = f"[{','.join(entry.texts('extras'))}]" if entry.texts("extras") else ""
    if path := entry.text("path"):
        return f"./{path.removeprefix('./')}{extras}"
    which = f" @ {url}" if (url := url_of(entry)) else poetry_specifier(entry.text("version"))
    markers = [f"({entry.text('markers')})"] if entry.text("markers") else []
    markers += [f"sys_platform == '{entry.text('platform')}'"] if entry.text("platform") else []
    for operator, version in re.findall(
        r"([<>=!~]+)([^,]+)", poetry_specifier(entry.text("python"))
    ):
        variable = "python_full_version" if version.count(".") > 1 else "python_version"
        markers.append(f"{variable} {operator} '{version}'")
    requirement = f"{name}{extras}{which}"
    return f"{requirement} ; {' and '.join(markers)}" if markers else requirement
