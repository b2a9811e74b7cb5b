"""Tests that cannot have copies, for reasons that pytest-run-parallel does not know."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Iterator
from typing import Any

import pytest

from ..compat.pytest_for_copies import definitions_of, is_single_use, parameters_of


def is_coroutine(test: Any) -> bool:
    inner = getattr(getattr(test, "hypothesis", None), "inner_test", test)
    return inspect.iscoroutinefunction(inner) or inspect.isasyncgenfunction(inner)


def why_not_repeated(item: pytest.Item, written: Any, current: Any) -> str | None:
    """Why the test can have neither copies nor iterations."""
    if is_coroutine(written) or is_coroutine(current):
        return "is a coroutine"
    if hasattr(getattr(item, "cls", None), "asyncSetUp"):
        return "runs in an event loop"
    names = getattr(_code_of(written), "co_names", ())
    if "subtests" in getattr(item, "fixturenames", ()) or "subTest" in names:
        return "uses subtests, which report through shared state"
    return None


def why_not_copied(item: pytest.Item, written: Any, unsafe: Collection[str]) -> str | None:
    """Names a single-use fixture of the test. `unsafe` are those that the plugin knows."""
    declared = getattr(item, "fixturenames", ())
    asked_for = list(_asked_for_by_name(item, written)) if "request" in declared else []
    for name in (*declared, *asked_for):
        if is_single_use(item, name) or (name in unsafe and name not in declared):
            return f"uses the fixture {name}, which copies cannot share or each have"
    return None


def _asked_for_by_name(item: pytest.Item, written: Any) -> Iterator[str]:
    """The fixtures that the test's strings name, if it calls `getfixturevalue`, and theirs."""
    code = _code_of(written)
    if "getfixturevalue" not in getattr(code, "co_names", ()):
        return
    names = [
        value for value in (*code.co_consts, *parameters_of(item).values()) if type(value) is str
    ]
    for name in names:  # grows
        for definition in definitions_of(item, name):
            yield name
            names += [needed for needed in definition.argnames if needed not in names]


def _code_of(test: Any) -> Any:
    return getattr(inspect.unwrap(test), "__code__", None)
