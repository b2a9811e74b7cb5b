"""Tests that cannot have copies, for reasons that pytest-run-parallel does not know."""

from __future__ import annotations

import inspect
from collections.abc import Collection
from typing import Any

import pytest

from ..compat.pytest_for_copies import arguments_of, definitions_of, is_single_use


def is_coroutine(test: Any) -> bool:
    inner = getattr(getattr(test, "hypothesis", None), "inner_test", test)
    return inspect.iscoroutinefunction(inner) or inspect.isasyncgenfunction(inner)


def why_not_repeated(item: pytest.Item, written: Any, current: Any) -> str | None:
    """Why the test can have neither copies nor iterations."""
    if is_coroutine(written) or is_coroutine(current):
        return "is a coroutine"
    if hasattr(getattr(item, "cls", None), "asyncSetUp"):
        return "runs in an event loop"
    names = getattr(getattr(inspect.unwrap(written), "__code__", None), "co_names", ())
    if "subtests" in getattr(item, "fixturenames", ()) or "subTest" in names:
        return "uses subtests, which report through shared state"
    return None


def why_not_copied(item: pytest.Item, unsafe: Collection[str]) -> str | None:
    """Name a single-use fixture of the test. `unsafe` are those that the plugin knows."""
    names = getattr(item, "fixturenames", ())
    for name in names:
        if name in unsafe or is_single_use(item, name):
            askers = (
                other
                for other in names
                if other != name and name not in arguments_of(item)
                for definition in definitions_of(item, other)
                if name in definition.argnames
            )
            return uses_fixture(name, next(askers, None))
    return None


def uses_fixture(name: str, asker: str | None) -> str:
    through = f" through the fixture {asker}" if asker else ""
    return f"uses the fixture {name}{through}, which copies cannot share or each have"
