"""Find the lists of requirements that a project has, and choose those for its tests."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from packaging.dependency_groups import resolve_dependency_groups
from packaging.requirements import InvalidRequirement
from packaging.utils import canonicalize_name

from orchestrator import files
from orchestrator.environments.spec.requirement_files import included_file
from orchestrator.init.project import Project, Section, names_of, poetry_requirements
from orchestrator.matrix.kinds import Table

_FOR_TESTS = re.compile(r"(unit-?|py)?test(s|ing)?")
_FOR_SOME_TESTS = re.compile(r"test(?:s|ing)?-(?!cu(?:da)?-?\d)(.+)|(?!cu(?:da)?-?\d)(.+)-tests?")
_USUAL_KINDS = ("unit", "core", "base", "basic", "common", "required", "min", "minimal")
_FOR_DEVELOPERS = re.compile(r"dev(el(op(ment)?)?)?|ci")
_TOX_NAMED_LISTS = {"dependency_groups": "dependency-groups", "extras": "extras"}
_FILES = ("*requirements*.txt", "requirements/*.txt", "test*/requirements*.txt")


class Source(NamedTuple):
    """A list of requirements. `key` and `value` are how a matrix refers to it, if it can."""

    purpose: str  # its name, such as "test" or "docs"
    origin: str
    requirements: list[str]
    key: str = "deps"
    value: str = ""


def all_sources(project: Project) -> list[Source]:
    """List all sources. Those that a matrix can refer to, and need not copy, come first."""
    groups = project.pyproject.at("dependency-groups")
    found = [
        Source(name, f"the group {name}", _group(groups, name), "dependency-groups", name)
        for name in groups.values
    ]
    found += [
        Source(name, f"the extra {name}", requirements, "extras", name)
        for name, requirements in project.extras.items()
    ]
    for path in (path for pattern in _FILES for path in sorted(project.root.glob(pattern))):
        name = path.relative_to(project.root).as_posix()
        words = re.findall(r"[^\W_]+", name.removesuffix(".txt").replace("requirements", ""))
        if path.is_file():
            found.append(Source("-".join(dict.fromkeys(words)), name, [], "requirements", name))
    found += _tool_tables(project)
    return [source._replace(purpose=canonicalize_name(source.purpose)) for source in found]


def with_requirements(source: Source, project: Project) -> Source:
    """Fill in a requirement file's lines. If any cannot be read, the rest become `deps`."""
    if source.key != "requirements":
        return source
    notes_before = len(project.notes)
    source = source._replace(requirements=project.requirements(source.value))
    return source._replace(key="deps") if len(project.notes) > notes_before else source


def sources_for_tests(sources: list[Source], project: Project) -> list[Source]:
    named = [source for source in sources if _FOR_TESTS.fullmatch(source.purpose)]
    # A group and an extra of one name add to each other. Other lists tend to be copies.
    chosen = [source for source in named if source.key in ("dependency-groups", "extras")]
    if chosen := chosen or named[:1] or _tox(sources, project) or _usual_kind(sources):
        return [with_requirements(source, project) for source in chosen]
    wider = for_some_tests(sources)
    wider += [source for source in sources if _FOR_DEVELOPERS.fullmatch(source.purpose)]
    for source in (with_requirements(source, project) for source in wider):
        if any(name.startswith("pytest") for name in names_of(source.requirements)):
            return [source]
    return []


def for_some_tests(sources: list[Source]) -> list[Source]:
    """Pick lists such as `test-unit` and `integration-tests`, but not those of a CUDA major."""
    return [source for source in sources if _FOR_SOME_TESTS.fullmatch(source.purpose)]


def _usual_kind(sources: list[Source]) -> list[Source]:
    return [
        source
        for source in for_some_tests(sources)
        if any(word in _USUAL_KINDS for word in source.purpose.split("-"))
    ][:1]


def _group(groups: Section, name: str) -> list[str]:
    try:
        return list(resolve_dependency_groups(groups.values, name))
    except Exception as group:  # an ExceptionGroup, which Python 3.10 has no name for
        error = getattr(group, "exceptions", [group])[0]
        if not isinstance(error, InvalidRequirement):  # such as `-e ./sub`, which PDM and uv take
            groups.pass_over(name, str(error))
        return [item for item in groups.items(name) if isinstance(item, str)]


def _tool_tables(project: Project) -> Iterator[Source]:
    tool = project.pyproject.at("tool")
    for name in (groups := tool.at("poetry", "group")).values:
        requirements = poetry_requirements(groups.at(name, "dependencies"))
        yield Source(name, f"Poetry's group {name}", requirements)
    older = poetry_requirements(tool.at("poetry", "dev-dependencies"))
    yield Source("dev", "Poetry's dev-dependencies", older)
    yield Source("dev", "uv's dev-dependencies", tool.at("uv").texts("dev-dependencies"))
    for name in (groups := tool.at("pdm", "dev-dependencies")).values:
        yield Source(name, f"PDM's group {name}", groups.texts(name))
    for name in (envs := tool.at("hatch", "envs")).values:
        keys = ("dependencies", "extra-dependencies")
        requirements = [text for key in keys for text in envs.at(name).texts(key)]
        purpose = {"default": "dev", "hatch-test": "test"}.get(name, name)
        if requirements:
            yield Source(purpose, f"Hatch's environment {name}", requirements)
    for section in (project.setup_cfg.at("options"), project.setup_py):
        # `tests_require = ["tox"]` only points elsewhere.
        if names_of(requirements := section.texts("tests_require")) - {"tox"}:
            yield Source("test", f"tests_require in {section.file}", requirements)


def _tox(sources: list[Source], project: Project) -> list[Source]:
    """List what tox installs in every environment, without the lines for some factors."""
    tables = (
        project.table("tox.ini").at("testenv"),
        project.setup_cfg.at("testenv"),
        project.table("tox.toml").at("env_run_base"),
        project.pyproject.at("tool", "tox", "env_run_base"),
    )
    env = next((table for table in tables if table.values), tables[0])

    def lines(key: str) -> list[str]:
        texts = (item for item in env.items(key) if isinstance(item, str))
        plain = (re.sub(r"\{(toxinidir|tox_root)\}", ".", text) for text in texts)
        return [text for text in plain if not re.match(r"[\w{},.!\s-]+:(?!//)", text)]

    names = {key: re.split(r"[,\s]+", " ".join(lines(key))) for key in _TOX_NAMED_LISTS}
    return sources_of_tox(env.file, sources, lines("deps"), names, project)


def sources_of_tox(
    origin: str, sources: list[Source], deps: list[str], names: Table, project: Project
) -> list[Source]:
    """Turn a tox environment's `deps`, and its `names` of extras and groups, into sources."""
    found, plain = [], []
    for tox_key, key in _TOX_NAMED_LISTS.items():
        known = {source.purpose: source for source in sources if source.key == key}
        for name in filter(None, map(canonicalize_name, names.get(tox_key, []))):
            if name in known:
                found.append(known[name])
            elif key == "extras" and project.has_dynamic_extras:  # perhaps one that is computed
                found.append(Source(name, f"the extra {name}", [], key, name))
            else:
                project.notes.append(f"left out {name} of {origin}: it is not in {key}")
    for line in deps:
        kind, written = included_file(line) or ("", "")
        if kind == "r":
            file = files.relative(project.root / written, project.root)
            found.append(Source("test", file, [], "requirements", file))
        else:
            plain.append(line)
    return [*found, Source("test", origin, plain)] if plain else found
