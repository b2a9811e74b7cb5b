"""Propose a matrix: only what differs from the defaults, each with its reason."""

from __future__ import annotations

import json
import math
import re
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from orchestrator.errors import UsageError
from orchestrator.init.axes import Pythons, choose_pythons, newest_minor
from orchestrator.init.installs import Installs, choose_installs, choose_lock, packages_below
from orchestrator.init.project import Project
from orchestrator.init.sources import Source
from orchestrator.init.suite import (
    PytestSettings,
    Suite,
    modules_outside,
    read_pytest_settings,
    read_suite,
    shortest_paths,
)
from orchestrator.matrix.model import FREE_THREADED_COPIES, Group
from orchestrator.matrix.placeholders import escaped

_PROJECT_FILES = ("pyproject.toml", "setup.py", "setup.cfg")
_WIDTH = 100
_DEFAULT_TIMEOUT = Group._field_defaults["timeout"]
_SLOW = re.compile(r"(\w+_)?slow(_?tests?|_\w+)?|long_running", re.ASCII)
_NOT_SLOW = ("not_", "no_", "non_", "skip_")
_THREAD_MARKERS = {"thread_unsafe", "parallel_threads", "parallel_threads_limit"}
_COLLECTION_HOOKS = ("collection_modifyitems", "collection_finish")
_SESSION_HOOKS = ("sessionstart", "sessionfinish", "terminal_summary", "unconfigure")
_ORDER_PLUGINS = {"pytest-order", "pytest-ordering", "pytest-dependency"}


class Proposal(NamedTuple):
    """The text of each matrix by its kind, "tests" or "checks", and what to tell the user."""

    matrices: dict[str, str]
    notes: list[str]
    warning: str


def propose(root: Path) -> Proposal:
    project = Project(root)
    project.notes[:0] = _package_notes(root)
    settings = read_pytest_settings(project)
    suite = read_suite(root, settings)
    is_project = settings.section.file or any((root / name).is_file() for name in _PROJECT_FILES)
    if not is_project and not suite.modules:
        raise UsageError(
            f"{root} has no pyproject.toml, setup.py or test module; run init in a project's root",
            *project.notes,
        )
    pythons, installs = choose_pythons(project), choose_installs(project, settings)
    text = joined(
        comment("A first matrix. After an edit, `orchestrator check` validates it."),
        [*_package(root, installs), *_install_lines(installs.sources), *_lock(root)],
        _test_paths(root, installs.layout.package, settings, suite),
        [*pytest_lines(installs.names, settings, suite), *_threads(pythons, installs, suite)],
        _gpus(installs),
        _axes(pythons, installs),
        *_groups(suite, settings, _spreads_tests(installs)),
        *_per_major(installs),
    )
    notes = [*project.notes, *_suite_notes(suite)]
    return Proposal({"tests": text}, notes, installs.layout.warning)


def first_few(names: list[str], count: int) -> str:
    return ", ".join([*names[:count], "..."] if len(names) > count else names)


def _package_notes(root: Path) -> list[str]:
    if not (folders := packages_below(root)):
        return []
    return [
        f"this repository holds more packages: {first_few(folders, 8)}. To install one from here, "
        f'add deps = ["./{folders[0]}"]; to test it on its own, run init in its folder'
    ]


def _suite_notes(suite: Suite) -> list[str]:
    if not suite.modules:
        return ["found no test module; if pytest needs paths to find yours, set `tests`"]
    if suite.unparsed:
        names = first_few(suite.unparsed, 3)
        return [f"this Python cannot parse {names}; any that start processes belong in `ipc`"]
    return []


def joined(*blocks: Iterable[str]) -> str:
    """Join blocks of lines into a file's text, with an empty line between them."""
    return "\n\n".join(filter(None, map("\n".join, blocks))) + "\n"


def toml(value: object) -> str:
    """Write a value or an inline table as TOML. Placeholders in it stay placeholders."""
    if isinstance(value, dict):
        return f"{{ {', '.join(f'{key} = {toml(item)}' for key, item in value.items())} }}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(toml, value))}]"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def setting(key: str, value: object) -> list[str]:
    """Write the lines of `key = value`. A long list is wrapped, or gets a line for each item."""
    if len(line := f"{key} = {toml(value)}") <= _WIDTH or not isinstance(value, list | tuple):
        return [line]
    is_command = any(str(item).startswith("-") for item in value)
    lines: list[str] = []
    for item in map(toml, value):
        fits = is_command and lines and len(lines[-1]) + len(item) + 2 <= _WIDTH
        lines.append(f"{lines.pop() if fits else ' '} {item},")
    return [f"{key} = [", *lines, "]"]


def _list(key: str, texts: list[str]) -> list[str]:
    """Write a list of distinct texts, in which nothing is taken for a placeholder."""
    return setting(key, [escaped(text) for text in dict.fromkeys(texts)])


def comment(text: str) -> list[str]:
    plain = "".join(character if character.isprintable() else "?" for character in text)
    return textwrap.wrap(plain, _WIDTH, initial_indent="# ", subsequent_indent="# ")


def _package(root: Path, installs: Installs) -> Iterator[str]:
    yield from comment(installs.layout.reason)
    yield f'package = "{installs.layout.package}"'
    if installs.layout.package == "none":
        is_below = (root / "src").is_dir() and not (root / "src/__init__.py").exists()
        folder = "{root}/src" if is_below else "{root}"
        yield f'env = {{ PYTHONPATH = "{folder}" }}'


def _lock(root: Path) -> Iterator[str]:
    value, reason = choose_lock(root)
    if value is not None:
        yield from comment(reason)
        yield from setting("lock", value)


def _install_lines(sources: list[Source]) -> Iterator[str]:
    for key in ("extras", "dependency-groups", "requirements"):
        if values := [source.value for source in sources if source.key == key]:
            yield from _list(key, values)
    if copied := [source for source in sources if source.key == "deps" and source.requirements]:
        yield from comment(f"From {' and '.join(source.origin for source in copied)}.")
        yield from _list("deps", [text for source in copied for text in source.requirements])


def _test_paths(root: Path, package: str, settings: PytestSettings, suite: Suite) -> Iterator[str]:
    """Yield the lines that make pytest find the tests, and import a wheel ahead of the tree."""
    flat = {path.parent.name for path in root.glob("*/__init__.py")} - {"tests", "test", "testing"}
    paths = [PurePosixPath(name) for name in suite.modules]
    inside = [path for path in paths if path.parts[0] in flat]
    if package == "wheel" and len(inside) > len(paths) / 2:
        names = sorted({path.parts[0] for path in inside})
        arguments = ["--pyargs", "--import-mode=append"]
        yield from comment("The tree has no compiled modules, so the wheel's own tests are run.")
        if outside := [str(path) for path in paths if path not in inside]:
            yield from comment(f"That leaves out {first_few(outside, 3)}.")
        if any((root / name / "conftest.py").exists() for name in names):
            yield from comment("--confcutdir keeps pytest from loading the tree's conftest.py too.")
            arguments.append(f"--confcutdir={max(inside, key=lambda path: len(path.parts)).parent}")
        yield from [*_list("tests", names), *_list("pytest-args", arguments)]
        return
    arguments = settings.ignoring_noxfile([])
    if package == "wheel" and flat:
        yield from comment("The tree has no compiled modules, so the wheel must be found first.")
        arguments.append("--import-mode=append")
    if arguments:
        yield from _list("pytest-args", arguments)
    if settings.folder:
        yield from comment(f"With this path pytest finds {settings.section.file}.")
        if outside := modules_outside(root, settings):
            yield from comment(f"That leaves out {first_few(outside, 3)}.")
        yield from _list("tests", [settings.folder])


def pytest_lines(installed: set[str], settings: PytestSettings, suite: Suite) -> Iterator[str]:
    """Yield the settings that pytest's own settings, plugins and hooks call for."""
    if _DEFAULT_TIMEOUT < settings.timeout < math.inf:
        yield from comment(f"Seconds a test, as in {settings.section.file}.")
        yield f"timeout = {math.ceil(settings.timeout)}"
    if ordering := sorted(installed & _ORDER_PLUGINS):
        yield from comment(f"{ordering[0]} needs to see every test in one process.")
        yield 'collect = "all"'
        yield "workers = 1"
        return
    # These stay comments: if either line is wrong for a hook, a failure could go unseen.
    if found := _first_hook(suite, _COLLECTION_HOOKS):
        quicker = "If the hook judges each test alone, this is quicker:"
        yield from comment(f"{found}, so each worker imports every module. {quicker}")
        yield '# collect = "lazy"'
    if (found := _first_hook(suite, _SESSION_HOOKS)) and "pytest-xdist" not in installed:
        quicker = "If the suite is right under `pytest -n`, this is quicker:"
        yield from comment(f"{found}, so each group runs in one process. {quicker}")
        yield '# session-hooks = "xdist"'


def _first_hook(suite: Suite, names: Iterable[str]) -> str:
    """Say which conftest.py has one of these hooks, or nothing."""
    hooks = (f"pytest_{name}" for name in names)
    return next((f"{suite.hooks[hook]} has {hook}" for hook in hooks if hook in suite.hooks), "")


def _threads(pythons: Pythons, installs: Installs, suite: Suite) -> Iterator[str]:
    # A library may be thread-safe while its tests are not, so copies wait for a sign that they are.
    is_ready = "pytest-run-parallel" in installs.names or suite.markers & _THREAD_MARKERS
    if pythons.has_free_threaded and not is_ready:
        copies = f"{FREE_THREADED_COPIES} copies of each test at once"
        yield from comment(f"Remove this line, and free-threaded cells run {copies}.")
        yield "threads = 1"
    yield from comment("Where copies of a test run at once, each gets fixtures of its own.")
    yield 'fixtures = "per-thread"'


def _gpus(installs: Installs) -> Iterator[str]:
    if installs.cuda:
        yield from comment("Devices for each worker. A group that needs none can say gpus = 0.")
        yield "gpus = 1"
        yield '# missing-gpu = "skip"  # with no GPU, run those groups and call the cell partial'
    if _spreads_tests(installs):
        yield from comment("GPU tests mostly wait, so a long module is spread over the workers.")
        yield 'split = "test"'
        yield 'workers = "auto"'


def _spreads_tests(installs: Installs) -> bool:
    return bool(installs.cuda) and not installs.names & _ORDER_PLUGINS


def _axes(pythons: Pythons, installs: Installs) -> Iterator[str]:
    yield "[axes]"
    reason = pythons.reason
    if not pythons.has_free_threaded:
        reason += f' Add "3.{newest_minor()}t" to try free threading.'
    yield from comment(reason)
    yield from _list("python", pythons.values)
    if installs.cuda:
        yield from comment("The majors that the project's CUDA dependencies allow.")
        yield from _list("cuda", list(installs.cuda))


def _groups(suite: Suite, settings: PytestSettings, is_spread: bool) -> Iterator[list[str]]:
    if suite.with_processes:
        paths = shortest_paths(suite.with_processes, suite.modules)
        # These cannot be written in a matrix's path, but a glob matches them.
        paths = [re.sub(r"[\x00-\x1f\\\ud800-\udfff]|:(?=:)", "?", path) for path in paths]
        yield [
            *comment("These start processes, so in each cell they run one at a time."),
            "[groups.ipc]",
            *_list("paths", paths),
            "threads = 1",
            *(["workers = 1"] if is_spread else []),
        ]
    slow = (name for name in suite.markers if _SLOW.fullmatch(name))
    if markers := sorted(name for name in slow if not name.startswith(_NOT_SLOW)):
        yield [
            *comment("Slow tests get a group of their own, and more time."),
            "[groups.slow]",
            f"markers = {toml(' or '.join(markers))}",
            "threads = 1",
            *(["timeout = 900"] if settings.timeout < 900 else []),
        ]
    yield [
        *comment("All the rest, side by side. If they share files or ports: workers = 1."),
        "[groups.parallel]",
    ]


def _per_major(installs: Installs) -> Iterator[list[str]]:
    for major, added in installs.cuda.items():
        # In an override `extras` replaces, where the other lists append.
        common = [source for source in installs.sources if source.key == "extras"]
        sources = [*common, *added] if any(source.key == "extras" for source in added) else added
        if sources:
            yield ["[[overrides]]", f'when = {{ cuda = "{major}" }}', *_install_lines(sources)]
