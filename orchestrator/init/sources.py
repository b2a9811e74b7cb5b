"""Every place where a project may list what its tests need."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from packaging.dependency_groups import CyclicDependencyGroup, resolve_dependency_groups
from packaging.requirements import InvalidRequirement
from packaging.utils import canonicalize_name

from orchestrator.environments.spec.requirement_files import included_file
from orchestrator.init import reading
from orchestrator.init.metadata import Metadata
from orchestrator.init.reading import Section, names_of, poetry_requirements

_FOR_TESTS = re.compile(r"(unit-?|py)?test(s|ing)?")
_FOR_SOME_TESTS = re.compile(r"test(?:s|ing)?-(?!cu(?:da)?-?\d)(.+)|(?!cu(?:da)?-?\d)(.+)-tests?")
_USUAL_KINDS = ("unit", "core", "base", "basic", "common", "required", "min", "minimal")
_FOR_DEVELOPERS = re.compile(r"dev(el(op(ment)?)?)?|ci")
_FILES = ("*requirements*.txt", "requirements/*.txt", "test*/requirements*.txt")


class Source(NamedTuple):
    """A list of requirements. `key` and `value` are how a matrix refers to it, if it can."""

    purpose: str  # its name, such as "test" or "docs"
    origin: str
    requirements: list[str]
    key: str = "deps"
    value: str = ""


def all_sources(metadata: Metadata) -> list[Source]:
    """Those that a matrix can refer to come first: they stay in step with the project."""
    groups = metadata.pyproject.at("dependency-groups")
    found = [
        Source(name, f"the group {name}", _group(groups, name), "dependency-groups", name)
        for name in groups.values
    ]
    found += [
        Source(name, f"the extra {name}", requirements, "extras", name)
        for name, requirements in metadata.extras.items()
    ]
    for path in (path for pattern in _FILES for path in sorted(metadata.root.glob(pattern))):
        name = path.relative_to(metadata.root).as_posix()
        words = re.findall(r"[^\W_]+", name.removesuffix(".txt").replace("requirements", ""))
        if path.is_file():
            found.append(Source("-".join(dict.fromkeys(words)), name, [], "requirements", name))
    found += _tool_tables(metadata)
    return [source._replace(purpose=canonicalize_name(source.purpose)) for source in found]


def with_requirements(source: Source, metadata: Metadata) -> Source:
    """A requirement file is read only once it matters: a broken one for the docs stops nothing."""
    if source.key != "requirements":
        return source
    return source._replace(requirements=reading.requirement_lines(metadata.root, source.value))


def sources_for_tests(sources: list[Source], metadata: Metadata) -> list[Source]:
    named = [source for source in sources if _FOR_TESTS.fullmatch(source.purpose)]
    # A group and an extra of one name add to each other. Other lists tend to be copies.
    chosen = [source for source in named if source.key in ("dependency-groups", "extras")]
    if chosen := chosen or named[:1] or list(_tox(sources, metadata)) or _usual_kind(sources):
        return [with_requirements(source, metadata) for source in chosen]
    wider = for_some_tests(sources)
    wider += [source for source in sources if _FOR_DEVELOPERS.fullmatch(source.purpose)]
    for source in (with_requirements(source, metadata) for source in wider):
        if any(name.startswith("pytest") for name in names_of(source.requirements)):
            return [source]
    return []


def for_some_tests(sources: list[Source]) -> list[Source]:
    """Lists such as `test-unit` and `integration-tests`. Those of a CUDA major are chosen apart."""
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
    except RecursionError:
        raise groups.error(name, "its groups include each other too deeply; flatten them") from None
    except Exception as group:  # an ExceptionGroup, which Python 3.10 has no name for
        error = getattr(group, "exceptions", [group])[0]
        if isinstance(error, InvalidRequirement):  # such as `-e ./sub`, which PDM and uv take
            return [item for item in groups.items(name) if isinstance(item, str)]
        fix = "break the cycle" if isinstance(error, CyclicDependencyGroup) else "correct it"
        raise groups.error(name, f"{error}; {fix}") from None


def _tool_tables(metadata: Metadata) -> Iterator[Source]:
    tool = metadata.pyproject.at("tool")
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
    for section in (metadata.setup_cfg.at("options"), metadata.setup_py):
        # `tests_require = ["tox"]` only points elsewhere.
        if names_of(requirements := section.texts("tests_require")) - {"tox"}:
            yield Source("test", f"tests_require in {section.file}", requirements)


def _tox(sources: list[Source], metadata: Metadata) -> Iterator[Source]:
    """What tox installs in every environment. Lines for some factors only are left out."""
    root = metadata.root
    env = reading.ini_file(root, "tox.ini").at("testenv")
    for other in (
        metadata.setup_cfg.at("testenv"),
        reading.toml_file(root, "tox.toml").at("env_run_base"),
        metadata.pyproject.at("tool", "tox", "env_run_base"),
    ):
        env = env if env.values else other

    def lines(key: str) -> list[str]:
        texts = (item for item in env.items(key) if isinstance(item, str))
        plain = (re.sub(r"\{(toxinidir|tox_root)\}", ".", text) for text in texts)
        return [text for text in plain if not re.match(r"[\w{},.!\s-]+:(?!//)", text)]

    for key in ("dependency-groups", "extras"):
        names = re.split(r"[,\s]+", " ".join(lines(key.replace("-", "_"))))
        wanted = set(map(canonicalize_name, names))
        yield from (one for one in sources if one.key == key and one.purpose in wanted)
    plain = []
    for line in lines("deps"):
        kind, written = included_file(line) or ("", "")
        if kind == "r" and os.path.isfile(root / written):
            name = os.path.normpath(written).replace(os.sep, "/")
            yield Source("test", name, [], "requirements", name)
        else:
            plain.append(line)
    if plain:
        yield Source("test", env.file, plain)
