"""Every private name of pytest that the worker relies on. Copies have `pytest_for_copies`.

tests/command/test_private_names.py calls each function here, on the oldest and newest pytest.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, TextIO

import pluggy
import pytest
from _pytest.junitxml import LogXML, xml_key
from _pytest.logging import caplog_records_key
from _pytest.mark.expression import Expression
from _pytest.nodes import Node
from _pytest.runner import SetupState
from _pytest.warnings import catch_warnings_for_item

# pytest's own sections of the summary. The record holds what they say.
_OWN_SECTIONS = (
    "summary_errors",
    "summary_failures",
    "summary_xfailures",
    "summary_warnings",
    "short_test_summary",
    "summary_stats",
)


def marker_test(expression: str) -> Callable[[pytest.Item], bool]:
    """Whether `-m expression` would select an item."""
    compiled = Expression.compile(expression)

    def selects(item: pytest.Item) -> bool:
        def has_marker(name: str, /, **wanted: object) -> bool:
            return any(wanted.items() <= mark.kwargs.items() for mark in item.iter_markers(name))

        return compiled.evaluate(has_marker)

    return selects


def parse_arguments(config: pytest.Config, arguments: Sequence[str]) -> argparse.Namespace:
    """What these arguments alone come to, with no `addopts`."""
    return config._parser.parse_known_args(arguments)


def paths_among(config: pytest.Config, arguments: Sequence[str]) -> list[str]:
    """The arguments that are no option's value. pytest 8.4 takes some paths for unknown ones."""
    known, unknown = config._parser.parse_known_and_unknown_args(arguments)
    return [*known.file_or_dir, *unknown]


def recording_warnings(
    config: pytest.Config, when: Literal["collect", "runtest"], item: pytest.Item | None
) -> contextlib.AbstractContextManager[None]:
    """What pytest has around collection and around a test."""
    if not config.pluginmanager.has_plugin("warnings"):
        return contextlib.nullcontext()
    return catch_warnings_for_item(config, config.hook, when, item)


def tear_down(session: pytest.Session, following: pytest.Item | None) -> None:
    """Tear down all that the following test does not share, with no hook around it."""
    session._setupstate.teardown_exact(following)


@contextlib.contextmanager
def noting_teardown_errors(session: pytest.Session) -> Iterator[list[BaseException]]:
    """Collect what the fixtures' finalizers raise, before any hook's wrapper can replace it."""
    state, errors = session._setupstate, []

    def teardown_exact(nextitem: pytest.Item | None) -> None:
        __tracebackhide__ = True
        try:
            SetupState.teardown_exact(state, nextitem)
        except BaseException as error:
            errors.append(error)
            raise

    vars(state)["teardown_exact"] = teardown_exact
    try:
        yield errors
    finally:
        del vars(state)["teardown_exact"]


def surround_teardowns(
    config: pytest.Config, context: Callable[[Any], contextlib.AbstractContextManager[None]]
) -> None:
    """Tear each fixture of a wider scope than a test down within `context(definition)`."""
    finish = pytest.FixtureDef.finish

    def surrounded(definition: pytest.FixtureDef[object], request: Any) -> None:
        __tracebackhide__ = True
        is_shared = definition.cached_result is not None and definition.scope != "function"
        if not (is_shared and request.config is config):
            return finish(definition, request)
        with context(definition):
            return finish(definition, request)

    patch = pytest.MonkeyPatch()
    patch.setattr(pytest.FixtureDef, "finish", surrounded)
    config.add_cleanup(patch.undo)


def has_teardown_before(session: pytest.Session, following: pytest.Item) -> bool:
    """Whether `tear_down` would run any of the suite's code."""
    kept = following.listchain()
    return any(
        len(finalizers) > 1 or type(node).teardown is not Node.teardown
        for node, (finalizers, _) in session._setupstate.stack.items()
        if node not in kept
    )


@contextlib.contextmanager
def reopened(item: Any) -> Iterator[None]:
    """Give a finished test back what its teardown hooks expect to find."""
    item.stash[caplog_records_key] = {}
    funcargs = vars(item).get("funcargs")
    item.funcargs = funcargs or {}
    try:
        yield
    finally:
        item.funcargs = funcargs


def tests_in(session: pytest.Session, file: pytest.File) -> list[pytest.Item]:
    """Collect a file anew. pytest 8.4 would remember the empty report that deferred it."""
    session._collection_cache.pop(file, None)
    return list(session.genitems(file))


def excuse_arguments(session: pytest.Session, is_excused: Callable[[str], bool]) -> None:
    """Go on although some arguments matched no test. pytest would then run no test at all."""
    session._notfound = [entry for entry in session._notfound if not is_excused(entry[0])]


def has_wide_parameters(session: pytest.Session) -> bool:
    """Whether a fixture that modules share has parameters, which pytest sorts the tests by."""
    manager: Any = session._fixturemanager
    if hasattr(manager, "_get_all_fixture_defs"):
        fixtures = manager._get_all_fixture_defs()
    else:  # before pytest 9.2
        fixtures = itertools.chain(*manager._arg2fixturedefs.values())
    return any(fixture.params for fixture in fixtures if fixture.scope in ("session", "package"))


def is_given_wide_parameters(item: pytest.Item) -> bool:
    """Whether `parametrize` gives the test a value that lasts beyond its module."""
    scopes = getattr(getattr(item, "callspec", None), "_arg2scope", {})
    return any(scope.value in ("session", "package") for scope in scopes.values())


def limits_warnings(config: pytest.Config) -> bool:
    """Whether `--max-warnings` or its ini key is set. pytest has them from 9.1."""
    if not hasattr(config.option, "max_warnings"):
        return False
    return config.option.max_warnings is not None or config.getini("max_warnings") not in (None, "")


def conftests_of(config: pytest.Config) -> list[str]:
    return [str(module.__file__) for module in config.pluginmanager._conftest_plugins]


def load_conftest(config: pytest.Config, path: Path) -> None:
    config.pluginmanager._loadconftestmodules(
        path,
        config.getoption("importmode"),
        config.rootpath,
        consider_namespace_packages=config.getini("consider_namespace_packages"),
    )


def capture_into_files(config: pytest.Config, prefix: str) -> None:
    """pytest captures into nameless files, which a crash takes with it. Name them."""
    manager: Any = config.pluginmanager.get_plugin("capturemanager")
    capturing = manager._global_capturing if manager else None
    for stream in ("out", "err"):
        capture: Any = getattr(capturing, stream, None)
        if hasattr(capture, "targetfd"):
            with open(f"{prefix}.{stream}", "w+b") as named:
                os.dup2(named.fileno(), capture.tmpfile.fileno(), inheritable=False)
                os.dup2(named.fileno(), capture.targetfd)


def stop_caching_failures(config: pytest.Config) -> None:
    """Workers would overwrite each other's lists in pytest's cache."""
    for name in ("lfplugin", "nfplugin"):
        if config.pluginmanager.has_plugin(name):
            config.pluginmanager.unregister(name=name)


def catch_junit_calls(
    config: pytest.Config, on_property: Callable[[str, str], None]
) -> Callable[[], dict[str, str]]:
    """Give `record_testsuite_property` and `record_xml_attribute` a JUnit log that writes nothing.

    Returns a function that takes the attributes recorded since its last call.
    """

    class Log(LogXML):
        def __dir__(self) -> list[str]:
            return []  # so it has no hooks. It is a plugin only because pytest unregisters it

        def add_global_property(self, name: str, value: object) -> None:
            super().add_global_property(name, value)
            on_property(*self.global_properties.pop())

    # With any other family `record_property` would warn, which it does not without --junitxml.
    log = config.stash[xml_key] = Log(os.devnull, None, family="xunit1")
    config.pluginmanager.register(log)

    def take_attributes() -> dict[str, str]:
        found = {k: v for reporter in log.node_reporters_ordered for k, v in reporter.attrs.items()}
        log.node_reporters.clear()
        log.node_reporters_ordered.clear()
        return found

    return take_attributes


def hide_progress(reporter: pytest.TerminalReporter) -> None:
    """Print no file names, and no percentage, which would be that of one worker's module."""
    reporter.showfspath = reporter._show_progress_info = False


def drop_own_sections(reporter: pytest.TerminalReporter) -> None:
    """The time that pytest takes to list failures grows with the square of their number."""
    for name in _OWN_SECTIONS:
        getattr(reporter, name)
        setattr(reporter, name, lambda: None)


@contextlib.contextmanager
def terminal_into(config: pytest.Config, stream: TextIO) -> Iterator[None]:
    writer = config.get_terminal_writer()
    before, writer._file = writer._file, stream
    try:
        yield
    finally:
        writer._file = before


@contextlib.contextmanager
def before_each_hook(config: pytest.Config, notify: Callable[..., None]) -> Iterator[None]:
    """Call `notify` with each hook's name, implementations and arguments, which it may change."""
    undo = config.pluginmanager.add_hookcall_monitoring(notify, lambda *_: None)
    try:
        yield
    finally:
        undo()


def surround_hook(
    hook: pluggy.HookImpl, context: Callable[[], contextlib.AbstractContextManager[None]]
) -> None:
    """Have one plugin's hook run within a context. A wrapper leaves it while it yields."""
    function: Any = hook.function

    def plain(*arguments: object) -> object:
        with context():
            return function(*arguments)

    def wrapper(*arguments: object) -> Generator[None, object, object]:
        steps = function(*arguments)
        resume = functools.partial(steps.send, None)
        while True:
            with context():
                try:
                    resume()
                except StopIteration as end:
                    return end.value
            try:
                resume = functools.partial(steps.send, (yield))
            except BaseException as error:
                resume = functools.partial(steps.throw, error)

    surrounded: Any = wrapper if hook.wrapper or hook.hookwrapper else plain
    replace_hook(hook, functools.wraps(function)(surrounded))


def replace_hook(hook: pluggy.HookImpl, function: Callable[..., object]) -> None:
    hook.function = function  # type: ignore[misc]


def silence(config: pytest.Config, plugin: object, hooks: Sequence[str]) -> None:
    """Take some of a plugin's hooks off, and leave it the others."""
    for caller in config.pluginmanager.get_hookcallers(plugin) or ():
        if caller.name in hooks:
            caller._remove_plugin(plugin)


def choose_basetemp(config: Any, choose: Callable[[Callable[[], Path]], Path]) -> None:
    """At the first use of `tmp_path`, hand `choose` pytest's own way to make the base folder."""
    factory = config._tmp_path_factory

    def getbasetemp() -> Path:
        del factory.getbasetemp
        factory._given_basetemp = choose(factory.getbasetemp)
        factory._basetemp = None
        path: Path = factory.getbasetemp()
        return path

    factory.getbasetemp = getbasetemp


def basetemp_of(config: pytest.Config) -> Path | None:
    factory = getattr(config, "_tmp_path_factory", None)  # `-p no:tmpdir` leaves none
    return factory.getbasetemp() if factory else None
