"""What a project says about itself, in pyproject.toml, setup.cfg or setup.py."""

from __future__ import annotations

import ast
import contextlib
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from orchestrator.init import reading
from orchestrator.init.reading import (
    Reader,
    Section,
    name_of,
    poetry_requirements,
    poetry_specifier,
)
from orchestrator.matrix.files import read_pyproject
from orchestrator.matrix.kinds import Table


class Metadata(NamedTuple):
    """A project's own description, gathered from whichever files it uses."""

    reader: Reader
    pyproject: Section
    setup_cfg: Section
    setup_py: Section  # the arguments of setup(); one that is not a literal is an empty list
    requires_python: SpecifierSet
    classifiers: list[str]
    dependencies: list[str]
    extras: dict[str, list[str]]

    @property
    def root(self) -> Path:
        return self.reader.root


def read_metadata(reader: Reader) -> Metadata:
    # A broken pyproject.toml is an error, since no cell could be installed or run beside it.
    pyproject = Section(
        "pyproject.toml", read_pyproject(reader.root / "pyproject.toml"), reader.notes
    )
    setup_cfg = reader.table("setup.cfg")
    setup_py = Section("setup.py", _setup_arguments(reader.root / "setup.py"), reader.notes)
    project, poetry = pyproject.at("project"), pyproject.at("tool", "poetry")
    options = setup_cfg.at("options")
    classifiers = (project, poetry, setup_cfg.at("metadata"), setup_py)
    return Metadata(
        reader=reader,
        pyproject=pyproject,
        setup_cfg=setup_cfg,
        setup_py=setup_py,
        requires_python=_requires_python(pyproject, options, setup_py),
        classifiers=[text for table in classifiers for text in table.texts("classifiers")],
        dependencies=(
            project.texts("dependencies")
            or _dynamic(reader, pyproject.at("tool", "setuptools", "dynamic", "dependencies"))
            or poetry_requirements(poetry.at("dependencies"))
            or options.texts("install_requires")
            or setup_py.texts("install_requires")
        ),
        extras=_extras(reader, pyproject, setup_cfg, setup_py),
    )


def _requires_python(pyproject: Section, options: Section, setup_py: Section) -> SpecifierSet:
    for section, key in (
        (pyproject.at("project"), "requires-python"),
        (pyproject.at("tool", "poetry", "dependencies"), "python"),
        (options, "python_requires"),
        (setup_py, "python_requires"),
    ):
        if section.values.get(key):
            text = section.text(key)
            try:
                return SpecifierSet(poetry_specifier(text) if key == "python" else text)
            except InvalidSpecifier:
                section.pass_over(key, f'{text!r} is not a range such as ">=3.10"')
    return SpecifierSet()


def _dynamic(reader: Reader, entry: Section) -> list[str]:
    return [line for name in entry.texts("file") for line in reader.requirements(name)]


def _extras(
    reader: Reader, pyproject: Section, setup_cfg: Section, setup_py: Section
) -> dict[str, list[str]]:
    project, poetry = pyproject.at("project"), pyproject.at("tool", "poetry")
    tables = [project.at("optional-dependencies")]
    found: dict[str, list[str]] = {}
    # Beside a [project] table, the build takes other extras only where it declares them dynamic.
    if not project.values or "optional-dependencies" in project.texts("dynamic"):
        tables += [setup_cfg.at("options.extras_require")]
        tables += [setup_py.at("extras_require")] if setup_py.values.get("extras_require") else []
        dynamic = pyproject.at("tool", "setuptools", "dynamic", "optional-dependencies")
        found = {name: _dynamic(reader, dynamic.at(name)) for name in dynamic.values}
        optional = poetry_requirements(poetry.at("dependencies"), optional=True)
        for name in poetry.at("extras").values:
            members = set(map(name_of, poetry.at("extras").texts(name)))
            found[name] = [text for text in optional if name_of(text) in members]
    return found | {name: table.texts(name) for table in tables for name in table.values}


def _setup_arguments(path: Path) -> Table:
    if not (module := reading.python_file(path)):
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
        if isinstance(node, ast.Call) and reading.dotted_name(node.func).split(".")[-1] == "setup":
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
