"""Every private name of pytest that copies need. test_threads_fixtures.py tries each."""

from __future__ import annotations

import contextlib
import copy
import functools
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

import pytest
from _pytest.logging import caplog_handler_key, caplog_records_key
from _pytest.runner import runtestprotocol

__tracebackhide__ = True

Definition = pytest.FixtureDef[Any]
Maker = Callable[[Definition, Callable[[], object], str | None], object]

# What a copy's item never takes over from the item that pytest knows.
_ITS_OWN = frozenset(
    ("funcargs", "_request", "_instance", "_obj", "_excinfo", "callspec", "stash", "_store")
) | {"addfinalizer", "setup", "runtest"}
_STASH_OF_LOGGING = (caplog_handler_key, caplog_records_key)
_MODULES_OF_EXPECTATIONS = ("_pytest.raises", "_pytest.recwarn", "_pytest.python_api")
# Fixtures that serve one caller or change the whole process, by the package that defines them.
# A suite's own fixture of the same name is another thing.
_SINGLE_USE = {
    "_pytest": ("caplog", "pytester", "recwarn", "testdir"),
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


def route_fixtures_through(config: pytest.Config, maker: Maker) -> None:
    """Let `maker` decide where and when each fixture is made.

    It is given the call that makes it, and the name of the fixture that asks, if one does.
    """
    execute = pytest.FixtureDef.execute

    def routed(definition: Definition, request: Any) -> object:
        asker = request._parent_request.fixturename
        return maker(definition, functools.partial(execute, definition, request), asker)

    patch = pytest.MonkeyPatch()
    patch.setattr(pytest.FixtureDef, "execute", routed)
    config.add_cleanup(patch.undo)


def lock_temporary_folders(config: pytest.Config) -> None:
    """Put a lock around `tmp_path_factory`, which makes and numbers folders without one."""
    lock = threading.RLock()

    def locked(method: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(method)
        def call(*args: object, **kwargs: object) -> object:
            with lock:
                return method(*args, **kwargs)

        return call

    if factory := getattr(config, "_tmp_path_factory", None):
        factory.mktemp, factory.getbasetemp = locked(factory.mktemp), locked(factory.getbasetemp)


def arguments_of(item: pytest.Item) -> Sequence[str]:
    """The fixtures and parameters in the test's own signature."""
    return getattr(getattr(item, "_fixtureinfo", None), "argnames", ())


def parameters_of(item: pytest.Item) -> Mapping[str, object]:
    return getattr(getattr(item, "callspec", None), "params", {})


def definitions_of(item: pytest.Item, name: str) -> Sequence[Definition]:
    """The fixtures of this name that the test can see. Each overrides those before it."""
    known = getattr(getattr(item, "_fixtureinfo", None), "name2fixturedefs", {})
    return known.get(name) or item.session._fixturemanager.getfixturedefs(name, item) or ()


def package_of(definition: Definition) -> str:
    return (getattr(definition.func, "__module__", None) or "").partition(".")[0]


def is_single_use(item: pytest.Item, name: str) -> bool:
    return name in _SINGLE_USE_NAMES and any(
        name in _SINGLE_USE.get(package_of(definition), ())
        for definition in definitions_of(item, name)
    )


def is_parameter(definition: Definition) -> bool:
    """Whether this is the fixture that pytest makes to pass a plain parameter."""
    return getattr(definition.func, "__name__", "") == "get_direct_param_fixture_func"


def wraps_setup_methods(fixture: str) -> bool:
    """Whether pytest made this fixture to call `setup_method`, `setUpClass` and the like."""
    return fixture.startswith(("_xunit_", "_unittest_"))


def lasts_one_test(item: pytest.Item, definition: Definition) -> bool:
    """Whether a fixture has function scope, which `parametrize(scope=...)` can widen."""
    widened = getattr(getattr(item, "callspec", None), "_arg2scope", {}).get(definition.argname)
    return definition.scope == "function" and (widened is None or widened.value == "function")


def make_fixture(item: pytest.Function, name: str) -> None:
    if name not in item.funcargs:
        item.funcargs[name] = item._request.getfixturevalue(name)


def twin_of_definition(definition: Definition, function: Callable[[], object] | None) -> Definition:
    """The same fixture, not yet made, and made by `function` if one is given."""
    twin = copy.copy(definition)
    vars(twin).update(cached_result=None, _finalizers=[], func=function or definition.func)
    return twin


class _Definitions(dict[str, Sequence[Definition]]):
    """A request's table of fixtures, which also swaps those that are later asked for by name."""

    def __init__(self, item: pytest.Function, swap: Callable[[Definition], Definition]) -> None:
        self._item = item
        self._swap = swap
        for name in item._request._arg2fixturedefs:  # plugins read these directly
            self.get(name)

    def get(self, name: str, default: Any = None) -> Any:
        if name not in self and (found := definitions_of(self._item, name)):
            self[name] = [self._swap(definition) for definition in found]
        return super().get(name, default)


def swap_definitions(item: pytest.Function, swap: Callable[[Definition], Definition]) -> None:
    """From now on, the item makes `swap(definition)` in place of each fixture."""
    vars(item._request)["_arg2fixturedefs"] = _Definitions(item, swap)


def renew_request(item: pytest.Function, parameters: Mapping[str, object]) -> None:
    """Make an item ready to be set up with these values for its parameters."""
    if parameters:
        item.callspec = copy.copy(item.callspec)
        vars(item.callspec)["params"] = parameters
    item._initrequest()


def forget_instance(item: pytest.Function) -> object:
    """Have pytest make another `self` on first use. Returns the old one."""
    return vars(item).pop("_instance", None)


def run_unreported(item: pytest.Item, following: pytest.Item) -> list[pytest.TestReport]:
    """Set a test up, call it and tear it down, and log none of its reports."""
    return runtestprotocol(item, log=False, nextitem=following)


def prepare_teardown(item: pytest.Function) -> None:
    """Set what a `TestCase` item's teardown expects, though its own `setup` may never be called."""
    if is_unittest(item) and item.instance is not None:
        vars(item)["_explicit_tearDown"] = None


def _copy_of(item: pytest.Function, parameters: Mapping[str, object]) -> pytest.Function:
    twin = copy.copy(item)
    twin.stash = pytest.Stash()
    twin.stash._storage.update(item.stash._storage)
    vars(twin)["_store"] = twin.stash
    forget_instance(twin)
    vars(twin).pop("_excinfo", None)
    renew_request(twin, parameters)
    return twin


def another_item(item: pytest.Function, parameters: Mapping[str, object]) -> pytest.Function:
    """A second item for a test that has not been set up."""
    twin = _copy_of(item, parameters)
    if item.instance is not None:
        vars(twin)["_obj"] = None  # so that it is bound to the twin's own instance
    return twin


@contextlib.contextmanager
def set_aside(item: pytest.Item, other: pytest.Item) -> Iterator[None]:
    """Hide from pytest what is set up for one test alone, so that it will set up another."""
    stack, common = item.session._setupstate.stack, other.listchain()
    hidden = {node: stack.pop(node) for node in list(stack) if node not in common}
    try:
        yield
    finally:
        stack.update(hidden)


def twin_of_item(item: pytest.Function, parameters: Mapping[str, object]) -> pytest.Function:
    """A second item for a test that is being set up. It has the fixtures that are made so far."""
    twin = _copy_of(item, parameters)
    twin.funcargs.update(item.funcargs)
    twin._request._fixture_defs.update(item._request._fixture_defs)
    item.session._setupstate.stack[twin] = ([], None)  # pytest's teardown takes it off again
    return twin


def release_twin(twin: pytest.Function) -> None:
    """Drop the test's values from a twin, which fixtures of wider scope keep alive."""
    for name in ("funcargs", "_request", "_instance", "_excinfo"):
        vars(twin)[name] = None


def notes_on(item: pytest.Item) -> tuple[dict[Any, object], dict[Any, object]]:
    """The two places where hooks leave notes for fixtures: attributes, and the stash."""
    return vars(item), item.stash._storage


def is_inherited(note: object) -> bool:
    return note not in _ITS_OWN


@functools.cache
def _noting_reads(kind: type) -> type:
    def note(item: object, name: str) -> object:
        object.__getattribute__(item, "_names_read").add(name)
        return object.__getattribute__(item, name)

    members = {"__getattribute__": note, "__module__": kind.__module__, "_unnoted": kind}
    return type(kind)(kind.__name__, (kind,), members)


def note_reads(item: pytest.Item) -> set[str]:
    """Gather the names of the attributes that are read from an item, in the set returned."""
    names: set[str] = set()
    stop_noting_reads(item)
    vars(item)["_names_read"] = names
    item.__class__ = _noting_reads(type(item))
    return names


def stop_noting_reads(item: pytest.Item) -> None:
    if kind := vars(type(item)).get("_unnoted"):
        item.__class__ = kind
        del vars(item)["_names_read"]


def differs(twin: pytest.Item, item: pytest.Item, read: Collection[str]) -> bool:
    """Whether a twin has a note of its own in its stash, or under one of the names `read`."""
    (notes, own_stash), (first, first_stash) = notes_on(twin), notes_on(item)
    names = {*(notes if "__dict__" in read else read)} - {"stash", "_store", "_excinfo", "_obj"}
    return any(notes.get(name) is not first.get(name) for name in names) or any(
        value is not first_stash.get(key)
        for key, value in own_stash.items()
        if key not in _STASH_OF_LOGGING
    )


def is_strict_xpass(report: pytest.TestReport) -> bool:
    return isinstance(report.longrepr, str) and report.longrepr.startswith("[XPASS(strict)]")


def is_expectation(value: object) -> bool:
    """Whether this is what `pytest.raises` or `pytest.warns` returns, which serves one `with`."""
    return type(value).__module__ in _MODULES_OF_EXPECTATIONS and hasattr(type(value), "__enter__")


def acts_on_its_own(frame: FrameType) -> bool:
    """Whether pytest changes the process in this frame for itself, and not at a test's request."""
    return frame.f_code is pytest.importorskip.__code__


def is_unittest(item: pytest.Item) -> bool:
    """Whether the item is a `TestCase` method, whose `runtest` calls `setUp` and `tearDown`."""
    return hasattr(item, "_addexcinfo")


def unittest_errors(item: pytest.Item) -> list[BaseException]:
    return [info.value for info in vars(item).get("_excinfo") or ()]


def give_unittest_errors(item: pytest.Item, errors: Sequence[BaseException]) -> None:
    """Set the errors that pytest reports: the first for the test, the second for its teardown."""
    vars(item)["_excinfo"] = [pytest.ExceptionInfo.from_exception(error) for error in errors]
