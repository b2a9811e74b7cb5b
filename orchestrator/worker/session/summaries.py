"""Keep what plugins print at the end of a session, which would otherwise reach only a log."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Generator, Iterator
from typing import Any, TextIO, cast

import pluggy
import pytest

from ...protocol.messages import bounded
from ...protocol.outcomes import without_colours
from ..compat import pytest_internals

_OUTSIDE = ""  # printed by a hook around the others, outside the summary
WRAPPERS = "pytest"  # printed by pytest, or by a hook around the others


class _Copy:
    """A stream that also appends what it is given to the text of the current source."""

    def __init__(self, stream: TextIO, summaries: Summaries) -> None:
        self._stream = stream
        self._summaries = summaries

    def write(self, text: str) -> int:
        self._summaries.add(text)
        return self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class Summaries:
    """Collects the text of the hooks that end a session, by the module that has each."""

    def __init__(self) -> None:
        self._pieces: list[tuple[str, str]] = []
        self._source = _OUTSIDE

    def add(self, text: str) -> None:
        self._pieces.append((self._source, text))

    def by_source(self) -> dict[str, str]:
        texts: dict[str, list[str]] = {}
        for source, text in self._pieces:
            if source != _OUTSIDE:
                texts.setdefault(source, []).append(text)
        return {source: text for source, parts in texts.items() if (text := _joined(parts))}

    def printed(self) -> str:
        """All that plugins printed as the session finished."""
        return _joined([text for _, text in self._pieces])

    @contextlib.contextmanager
    def _as(self, source: str) -> Iterator[None]:
        before, self._source = self._source, source
        try:
            yield
        finally:
            self._source = before

    @contextlib.contextmanager
    def _listening(self, config: pytest.Config, *callers: pluggy.HookCaller) -> Iterator[None]:
        for hook in (hook for caller in callers for hook in caller.get_hookimpls()):
            if not (hook.wrapper or hook.hookwrapper):
                source = functools.partial(self._as, hook.function.__module__)
                pytest_internals.surround_hook(hook, source)
        copy = cast(TextIO, _Copy(sys.stdout, self))
        with pytest_internals.terminal_into(config, copy), contextlib.redirect_stdout(copy):
            yield

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None]:
        config, hook = session.config, session.config.hook
        reporter = config.pluginmanager.get_plugin("terminalreporter")
        if not isinstance(reporter, pytest.TerminalReporter):
            return (yield)
        pytest_internals.drop_own_sections(reporter)
        with self._listening(config, hook.pytest_sessionfinish, hook.pytest_terminal_summary):
            return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_unconfigure(self, config: pytest.Config) -> Generator[None]:
        if not config.pluginmanager.has_plugin("terminalreporter"):
            return (yield)
        with self._listening(config, config.hook.pytest_unconfigure):
            return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self) -> Generator[None]:
        with self._as(WRAPPERS):
            return (yield)


def _joined(parts: list[str]) -> str:
    return bounded(without_colours("".join(parts)).strip("\n").rstrip())
