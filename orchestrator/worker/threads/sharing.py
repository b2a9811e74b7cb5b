"""What the copies of a test have in common, and how to give each its own parameters."""

from __future__ import annotations

import copy
import enum
import numbers
import os
import pathlib
from collections.abc import Mapping
from typing import Any

import pytest

from ..compat import pytest_for_copies as internals
from ..compat import run_parallel
from ..compat.pytest_for_copies import Definition

# Copies never get in each other's way through these.
_HARMLESS = frozenset(
    ("request", "pytestconfig", "tmp_path", "tmp_path_factory", "tmpdir", "tmpdir_factory")
) | {"thread_index", "iteration_index", "num_parallel_threads", "num_iterations"}
_CONSTANTS = (type(None), str, bytes, range, numbers.Number, enum.Enum, pathlib.PurePath)


def can_be_per_thread(item: pytest.Item, definition: Definition) -> bool:
    """Whether each copy can have this fixture for itself."""
    if internals.package_of(definition) == run_parallel.PACKAGE:  # such as `thread_comp`
        return definition.argname == "thread_index"
    return internals.lasts_one_test(item, definition)


def make_shared_fixtures(item: pytest.Function) -> None:
    """Set up, on the calling thread, the fixtures that no copy can have for itself."""
    for name in item.fixturenames:
        definitions = internals.definitions_of(item, name)
        if definitions and not can_be_per_thread(item, definitions[-1]):
            internals.make_fixture(item, name)


def definition_for_copy(item: pytest.Item, index: int, definition: Definition) -> Definition:
    """Return a twin of a fixture that each copy can have for itself, or else the shared one."""
    if not can_be_per_thread(item, definition):
        return definition
    is_index = internals.package_of(definition) == run_parallel.PACKAGE
    return internals.twin_of_definition(definition, (lambda: index) if is_index else None)


def fixtures_used(item: pytest.Item) -> list[str]:
    """The fixtures by which a group's `uses` could take this test, without pytest's own."""
    return [
        name
        for name in getattr(item, "fixturenames", ())
        if name not in _HARMLESS
        and not internals.wraps_setup_methods(name)
        and not any(map(internals.is_parameter, internals.definitions_of(item, name)[-1:]))
    ]


def shared_by_copies(item: pytest.Item, is_per_thread: bool) -> list[str]:
    """The arguments of the test that are one object in all copies, `self` among them."""
    separable = [] if is_per_thread else separable_in(item)
    objects = [
        name
        for name, value in internals.parameters_of(item).items()
        if name in internals.arguments_of(item) and _holds_shared_object(value)
    ]
    return list(dict.fromkeys([*separable, *_fixture_arguments(item, per_thread=False), *objects]))


def _holds_shared_object(value: Any, depth: int = 4) -> bool:
    """Whether a parameter has something in it that can change, and that is not copied."""
    if any(type(value) is kind for kind in (list, tuple, set, frozenset, dict)):
        members = value.values() if type(value) is dict else value
        return depth > 0 and any(_holds_shared_object(member, depth - 1) for member in members)
    is_constant = issubclass(type(value), _CONSTANTS) or callable(value)
    return not (is_constant or internals.is_expectation(value))


def separable_in(item: pytest.Item) -> list[str]:
    """The shared arguments that each copy would have for itself with `fixtures = "per-thread"`."""
    names = ["self"] if getattr(item, "instance", None) is not None else []
    names += _fixture_arguments(item, per_thread=True)
    parameters = internals.parameters_of(item)
    copied = own_parameters(parameters)
    names += [name for name, value in parameters.items() if copied[name] is not value]
    return list(dict.fromkeys(names))


def _fixture_arguments(item: pytest.Item, per_thread: bool) -> list[str]:
    return [
        name
        for name in internals.arguments_of(item)
        for definition in internals.definitions_of(item, name)[-1:]
        if name not in _HARMLESS
        and not internals.is_parameter(definition)
        and can_be_per_thread(item, definition) == per_thread
    ]


def for_iteration(kwargs: dict[str, Any], iteration: int, folder: str) -> dict[str, Any]:
    """A test's arguments for one iteration, with `folder` as a new temporary folder."""
    arguments = dict(kwargs)
    if "iteration_index" in arguments:
        arguments["iteration_index"] = iteration
    for name in arguments.keys() & {"tmp_path", "tmpdir"}:
        arguments[name] = arguments[name] / folder
        os.makedirs(arguments[name], exist_ok=True)
    return arguments


def own_parameters(parameters: Mapping[str, object]) -> dict[str, object]:
    """Copy the lists, dicts, sets and `pytest.raises` or `warns` in parameters, at any depth.

    Parameters that were one object still are, since a test may compare them with `is`.
    """
    copies: dict[int, object] = {}
    try:
        return {name: _copied(value, copies) for name, value in parameters.items()}
    except RecursionError:
        return dict(parameters)


def _copied(value: Any, copies: dict[int, Any]) -> Any:
    if id(value) in copies:
        return copies[id(value)]
    if type(value) is list:
        copies[id(value)] = []
        copies[id(value)].extend([_copied(member, copies) for member in value])
    elif type(value) is dict:
        copies[id(value)] = {}
        copies[id(value)].update({key: _copied(member, copies) for key, member in value.items()})
    elif type(value) is set:
        copies[id(value)] = set(value)
    elif internals.is_expectation(value):
        copies[id(value)] = copy.copy(value)
        vars(copies[id(value)]).update(_copied(vars(value), copies))
    elif type(value) is tuple:
        members = tuple(_copied(member, copies) for member in value)
        if any(new is not old for new, old in zip(members, value, strict=True)):
            copies.setdefault(id(value), members)
    return copies.get(id(value), value)
