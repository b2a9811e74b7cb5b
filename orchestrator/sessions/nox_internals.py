"""Every use of nox beyond its documented interface.

A release of nox may move any of these names, so each use has a fallback that still runs the tests.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn, TypeVar

import nox

_Value = TypeVar("_Value")


class Invocation(NamedTuple):
    """How nox was called. None stands for what this release of nox does not tell."""

    chosen: frozenset[str] | None  # every session that this process runs
    named: frozenset[str] | None  # by -s, unless -t or -k has made nox ignore that
    required: frozenset[str] | None  # by the `requires` of a chosen session
    changes_python: bool | None  # --force-python or --extra-python
    install_only: bool | None
    forbids_downloads: bool | None
    is_parallel: bool | None  # under -j, where each session has a process of its own


def _unless_moved(read: Callable[[], _Value]) -> _Value | None:
    try:
        return read()
    except (AttributeError, ImportError, TypeError, KeyError):
        return None


def invocation_of(session: nox.Session) -> Invocation:
    config: Any = _unless_moved(lambda: session._runner.global_config)
    manifest: Any = _unless_moved(lambda: session._runner.manifest)

    def runners() -> list[Any]:
        return [*manifest._consumed, *manifest._queue]

    def required() -> frozenset[str]:
        requiring = (runner for runner in runners() if runner.func.requires)
        return frozenset(dep.name for each in requiring for dep in each.get_direct_dependencies())

    def named() -> frozenset[str]:
        is_by_name = config.tags is None and not config.keywords
        return frozenset((config.sessions or ()) if is_by_name else ())

    return Invocation(
        chosen=_unless_moved(lambda: frozenset(runner.name for runner in runners())),
        named=_unless_moved(named),
        required=_unless_moved(required),
        changes_python=_unless_moved(lambda: bool(config.force_pythons or config.extra_pythons)),
        install_only=_unless_moved(lambda: bool(config.install_only)),
        forbids_downloads=_unless_moved(lambda: config.download_python == "never"),
        is_parallel=_unless_moved(lambda: session.parallel),
    )


def fail(session: nox.Session, reason: str) -> NoReturn:
    """End a session as "failed". The documented way is as red, but calls it "aborted"."""
    if failure := _unless_moved(lambda: importlib.import_module("nox.command").CommandFailed):
        raise failure(reason)
    session.error(reason)


def registered_sessions() -> Mapping[str, object]:
    return _unless_moved(lambda: dict(importlib.import_module("nox.registry").get())) or {}


def after_noxfile(inspect: Callable[[Mapping[str, object]], None]) -> None:
    """Call `inspect` with all sessions. nox asks its registry for them once the noxfile is read."""
    registry: Any = _unless_moved(lambda: importlib.import_module("nox.registry"))
    if not (original := getattr(registry, "get", None)):
        return

    def get(*args: object, **kwargs: object) -> object:
        sessions = original(*args, **kwargs)
        if isinstance(sessions, Mapping):
            inspect(sessions)
        return sessions

    registry.get = get
