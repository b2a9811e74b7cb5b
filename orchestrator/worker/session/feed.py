"""What a worker and its cell's lead hand each other, in files of their session's folder.

Both run on one interpreter, so the format is `marshal`, which keeps the tuples and bytes that
plugins are used to passing through xdist. The files are deleted once they have been read.
"""

from __future__ import annotations

import contextlib
import io
import marshal
import os
import warnings
from collections.abc import Generator, Mapping
from typing import Any, Literal

import pytest

from ...protocol.masking import masked
from ...protocol.messages import WorkerConfig
from ..compat import bdd, pytest_internals
from ..link import Link
from .identity import WorkerIdentity

Kind = Literal["node", "collected", "collectreport", "start", "report", "finish", "warning", "end"]
_PRIMITIVES: tuple[type[Any], ...] = (bool, int, float, bytes)


def _plain(value: Any, secrets: Mapping[str, str]) -> Any:
    """Convert a value to built-in types, with the secrets masked."""
    if isinstance(value, str):
        return masked("".join(value), secrets)
    if isinstance(value, dict):
        return {_plain(key, {}): _plain(item, secrets) for key, item in value.items()}
    for kind in (list, tuple, set):
        if isinstance(value, kind):
            return kind(_plain(item, secrets) for item in value)
    for primitive in _PRIMITIVES:
        if isinstance(value, primitive):
            return primitive(value)
    return None if value is None else masked(repr(value), secrets)


def encode(value: Any, secrets: Mapping[str, str]) -> bytes:
    if not secrets:
        with contextlib.suppress(ValueError):
            return marshal.dumps(value)
    return marshal.dumps(_plain(value, secrets))


def path_of(config: WorkerConfig, kind: Literal["input", "feed"], worker: str = "") -> str:
    name = worker or os.path.basename(config["files"])
    return os.path.join(config["session"]["folder"], f"{name}.{kind}")


def create(path: str) -> io.FileIO:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    return io.FileIO(path, "w", opener=lambda name, flags: os.open(name, flags, 0o600))


def take(path: str) -> list[Any]:
    """Each whole entry of a file, which a crash may have cut short or never made."""
    entries = []
    with contextlib.suppress(FileNotFoundError):
        with open(path, "rb") as file, contextlib.suppress(EOFError, ValueError):
            while True:
                entries.append(marshal.load(file))
        os.unlink(path)
    return entries


class Feed:
    """Writes down a worker's reports and warnings, for the lead to replay when it has ended."""

    def __init__(self, link: Link, config: pytest.Config, identity: WorkerIdentity) -> None:
        self._link = link
        self._config = config
        self._identity = identity
        self._file = create(path_of(link.config, "feed"))

    def _add(self, kind: Kind, *values: object) -> None:
        if not (self._link.is_in_forked_child or self._file.closed):
            secrets = {} if kind in ("node", "end") else self._link.config["secrets"]
            self._file.write(encode((kind, *values), secrets))

    def _serialized(self, report: pytest.TestReport | pytest.CollectReport) -> object:
        return self._config.hook.pytest_report_to_serializable(config=self._config, report=report)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        self._add("node", self._identity.input, pytest_internals.conftests_of(self._config))
        self.pytest_collection_finish(session)  # which may have come before this was registered
        return (yield)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._add("collected", [item.nodeid for item in session.items])

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._add("collectreport", self._serialized(report))

    def pytest_runtest_logstart(self, nodeid: str, location: object) -> None:
        self._add("start", nodeid, location)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._add("report", self._serialized(report), bdd.scenario_of(report))

    def pytest_runtest_logfinish(self, nodeid: str, location: object) -> None:
        self._add("finish", nodeid, location)

    def add_failure(self, item: pytest.Item, text: str) -> None:
        """Report a failure that was found after the test's last report, such as a leak."""
        report = pytest.TestReport(item.nodeid, item.location, {}, "failed", text, "teardown")
        self.pytest_runtest_logreport(report)

    def pytest_warning_recorded(
        self, warning_message: warnings.WarningMessage, when: str, nodeid: str, location: object
    ) -> None:
        if when != "config":  # the lead has those itself
            found, category = warning_message, warning_message.category
            source = (str(found.message), found.filename, found.lineno)
            about = {"when": when, "nodeid": nodeid, "location": location}
            self._add("warning", source, category.__module__, category.__name__, about)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None]:
        output = self._identity.output
        output.update(exitstatus=int(session.exitstatus), shouldfail=False, shouldstop=False)
        try:
            return (yield)
        finally:
            self._add("end", output)
            self._file.close()
