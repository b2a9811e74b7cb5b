"""Read what a project says about itself: pyproject.toml, setup.cfg, setup.py and requirements.

What cannot be read counts as absent and leaves a note, so that `init` still writes a matrix.
"""

from __future__ import annotations

import ast
import configparser
import contextlib
import os
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from orchestrator.environments.spec.requirement_files import included_file, lines_of
from orchestrator.errors import UsageError
from orchestrator.matrix.files import read_pyproject, read_text, read_toml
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


class Project:
    """A project's description from whichever files it uses, and the notes for its user."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.notes: list[str] = []
        # A broken pyproject.toml is an error, since no cell could be installed or run beside it.
        pyproject = read_pyproject(root / "pyproject.toml")
        self.pyproject = Section("pyproject.toml", pyproject, self.notes)
        self.setup_cfg = self.table("setup.cfg")
        self.setup_py = Section("setup.py", _setup_arguments(root / "setup.py"), self.notes)
        self.pep621 = self.pyproject.at("project")
        poetry, options = self.pyproject.at("tool", "poetry"), self.setup_cfg.at("options")
        self.requires_python = self._requires_python(poetry, options)
        tables = (self.pep621, poetry, self.setup_cfg.at("metadata"), self.setup_py)
        self.classifiers = [text for table in tables for text in table.texts("classifiers")]
        self.dependencies = (
            self.pep621.texts("dependencies")
            or self._in_files(self.pyproject.at("tool", "setuptools", "dynamic", "dependencies"))
            or poetry_requirements(poetry.at("dependencies"))
            or options.texts("install_requires")
            or self.setup_py.texts("install_requires")
        )
        self.extras = self._extras(poetry)

    @property
    def has_dynamic_extras(self) -> bool:
        """Whether the build takes extras from elsewhere than a [project] table."""
        return not self.pep621.values or "optional-dependencies" in self.pep621.texts("dynamic")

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

    def _in_files(self, entry: Section) -> list[str]:
        """List the requirements of setuptools' `{ file = [...] }`."""
        return [line for name in entry.texts("file") for line in self.requirements(name)]

    def _requires_python(self, poetry: Section, options: Section) -> SpecifierSet:
        for section, key in (
            (self.pep621, "requires-python"),
            (poetry.at("dependencies"), "python"),
            (options, "python_requires"),
            (self.setup_py, "python_requires"),
        ):
            if section.values.get(key):
                text = section.text(key)
                try:
                    return SpecifierSet(poetry_specifier(text) if key == "python" else text)
                except InvalidSpecifier:
                    section.pass_over(key, f'{text!r} is not a range such as ">=3.10"')
        return SpecifierSet()

    def _extras(self, poetry: Section) -> dict[str, list[str]]:
        tables = [self.pep621.at("optional-dependencies")]
        found: dict[str, list[str]] = {}
        if self.has_dynamic_extras:
            tables.append(self.setup_cfg.at("options.extras_require"))
            if self.setup_py.values.get("extras_require"):
                tables.append(self.setup_py.at("extras_require"))
            dynamic = self.pyproject.at("tool", "setuptools", "dynamic", "optional-dependencies")
            found = {name: self._in_files(dynamic.at(name)) for name in dynamic.values}
            optional = poetry_requirements(poetry.at("dependencies"), optional=True)
            for name in poetry.at("extras").values:
                members = names_of(poetry.at("extras").texts(name))
                found[name] = [text for text in optional if name_of(text) in members]
        return found | {name: table.texts(name) for table in tables for name in table.values}


def _setup_arguments(path: Path) -> Table:
    """Read the arguments of the call to setup(), without running the file."""
    if not (module := python_file(path)):
        return {}
    nodes = list(ast.walk(module))
    stores = Counter(n.id for n in nodes if isinstance(n, ast.Name) and type(n.ctx) is ast.Store)
    constants = {
        target.id: node.value
        for node in nodes
        if isinstance(node, ast.Assign)
        for target in node.targets
        if isinstance(target, ast.Name) and stores[target.id] == 1
    }
    arguments: Table = {}
    for node in nodes:
        if isinstance(node, ast.Call) and dotted_name(node.func).split(".")[-1] == "setup":
            for keyword in node.keywords:
                with contextlib.suppress(RecursionError):
                    arguments[keyword.arg or "**"] = _literal(keyword.value, constants)
    return arguments


def _literal(node: ast.expr, constants: dict[str, ast.expr]) -> object:
    """Evaluate as much of a value as is written out. What is computed is an empty list."""
    if isinstance(node, ast.Name) and node.id in constants:
        rest = {name: value for name, value in constants.items() if name != node.id}
        return _literal(constants[node.id], rest)
    if isinstance(node, ast.List | ast.Tuple | ast.Set):
        values = [_literal(item, constants) for item in node.elts]  # setuptools flattens them
        return [item for value in values for item in (value if type(value) is list else [value])]
    if isinstance(node, ast.Dict):
        pairs = zip(node.keys, node.values, strict=True)
        return {
            key.value: _literal(value, constants)
            for key, value in pairs
            if isinstance(key, ast.Constant) and isinstance(key.value, str)
        }
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
        left, right = _literal(node.left, constants), _literal(node.right, constants)
        return left + right if isinstance(left, list) and isinstance(right, list) else []
    return node.value if isinstance(node, ast.Constant) and node.value is not None else []


def python_file(path: Path) -> ast.Module | None:
    """Parse a module. None if this Python cannot, though a cell's newer one may."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # such as invalid escapes, which are not ours to report
            return ast.parse(path.read_bytes()) if path.is_file() else None
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def dotted_name(node: ast.AST) -> str:
    """Return the name in an expression such as `a.b.c`. For `f().b.c`, that is `b.c`."""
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
    """Translate a Poetry constraint such as `^1.2` into a standard specifier."""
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


def _poetry_url(source: Section) -> str:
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
    which = f" @ {url}" if (url := _poetry_url(entry)) else poetry_specifier(entry.text("version"))
    markers = [f"({entry.text('markers')})"] if entry.text("markers") else []
    markers += [f"sys_platform == '{entry.text('platform')}'"] if entry.text("platform") else []
    pythons = poetry_specifier(entry.text("python"))
    for operator, version in re.findall(r"([<>=!~]+)([^,]+)", pythons):
        variable = "python_full_version" if version.count(".") > 1 else "python_version"
        markers.append(f"{variable} {operator} '{version}'")
    requirement = f"{name}{extras}{which}"
    return f"{requirement} ; {' and '.join(markers)}" if markers else requirement
