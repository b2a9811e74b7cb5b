"""Tests that cannot have copies, for reasons that pytest-run-parallel does not know."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Iterator
from typing import Any

import pytest

from ..compat.pytest_for_copies import definitions_of, package_of, parameters_of

# Fixtures that serve one caller or change the whole process, by the package that defines them.
# A suite's own fixture of the same name is another thing.
_SINGLE_USE = {
    "_pytest": ("caplog", "pytester", "testdir"),
    "pyfakefs": ("fs",),
    "pytest_bdd": ("_pytest_bdd_example",),
    "pytest_benchmark": ("benchmark",),
    "pytest_codspeed": ("benchmark", "codspeed_benchmark"),
    "pytest_freezer": ("freezer",),
    "pytest_httpx": ("httpx_mock",),
    "pytest_insta": ("snapshot",),
    "pytest_mock": ("mocker",),
    "pytest_regressions": (
        *("data_regression", "dataframe_regression", "file_regression", "image_regression"),
        *("ndarrays_regression", "num_regression"),
    ),
    "pytest_regtest": ("regtest", "snapshot"),
    "pytest_snapshot": ("snapshot",),
    "requests_mock": ("requests_mock",),
    "respx": ("respx_mock",),
    "snapshottest": ("snapshot",),
    "syrupy": ("snapshot",),
    "time_machine": ("time_machine",),
}
_SINGLE_USE_NAMES = frozenset(name for names in _SINGLE_USE.values() for name in names)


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
        if _is_single_use(item, name) or (name in unsafe and name not in declared):
            return f"uses the fixture {name}, which copies cannot share or each have"
    return None


def _is_single_use(item: pytest.Item, name: str) -> bool:
    return name in _SINGLE_USE_NAMES and any(
        name in _SINGLE_USE.get(package_of(one), ()) for one in definitions_of(item, name)
    )


def _asked_for_by_name(item: pytest.Item, written: Any) -> Iterator[str]:
    """The fixtures that the test's strings name, if it calls `getfixturevalue`, and theirs."""
    code = _code_of(written)
    if "getfixturevalue" not in getattr(code, "co_names", ()):
        return
    names = [one for one in (*code.co_consts, *parameters_of(item).values()) if type(one) is str]
    for name in names:  # grows
        for definition in definitions_of(item, name):
            yield name
            names += [needed for needed in definition.argnames if needed not in names]


def _code_of(test: Any) -> Any:
    return getattr(inspect.unwrap(test), "__code__", None)
