"""Every private name of pytest that copies need. test_threads_fixtures.py tries each."""

from __future__ import annotations

import copy
import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pytest

__tracebackhide__ = True

Definition = pytest.FixtureDef[Any]
Maker = Callable[[Definition, Callable[[], object]], object]

# What a copy's item never takes over from the item that pytest knows.
_ITS_OWN = frozenset(
    ("funcargs", "_request", "_instance", "_obj", "_excinfo", "callspec", "stash", "_store")
) | {"addfinalizer", "setup", "runtest"}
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


def route_fixtures_through(config: pytest.Config, maker: Maker) -> None:
    """Let `maker` decide where and when each fixture is made. It is given the call that does it."""
    execute = pytest.FixtureDef.execute

    def routed(definition: Definition, request: Any) -> object:
        return maker(definition, functools.partial(execute, definition, request))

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
    """Where a request looks fixtures up. It also answers for those that are asked for by name."""

    def __init__(self, item: pytest.Item, own: Callable[[Definition], Definition]) -> None:
        self._item = item
        self._own = own

    def get(self, name: str, default: Any = None) -> Any:
        if name not in self and (found := definitions_of(self._item, name)):
            self[name] = [self._own(definition) for definition in found]
        return super().get(name, default)


def swap_definitions(item: pytest.Function, own: Callable[[Definition], Definition]) -> None:
    """From now on, the item makes `own(definition)` in place of each fixture."""
    vars(item._request)["_arg2fixturedefs"] = _Definitions(item, own)


def twin_of_item(item: pytest.Function, parameters: Mapping[str, object]) -> pytest.Function:
    """A second item for a test that is being set up. It has the fixtures that are made so far."""
    twin = copy.copy(item)
    twin.stash = pytest.Stash()
    twin.stash._storage.update(item.stash._storage)
    vars(twin)["_store"] = twin.stash
    vars(twin).pop("_instance", None)  # pytest makes another on first use
    vars(twin).pop("_excinfo", None)
    if parameters:
        twin.callspec = copy.copy(item.callspec)
        vars(twin.callspec)["params"] = parameters
    twin._initrequest()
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


def is_unittest(item: pytest.Item) -> bool:
    """Whether the item is a `TestCase` method, whose `runtest` calls `setUp` and `tearDown`."""
    return hasattr(item, "_addexcinfo")


def take_unittest_errors(item: pytest.Item) -> list[BaseException]:
    return [info.value for info in vars(item).pop("_excinfo", None) or ()]


def give_unittest_errors(item: pytest.Item, errors: Sequence[BaseException]) -> None:
    """Set the errors that pytest reports: the first for the test, the second for its teardown."""
    vars(item)["_excinfo"] = [pytest.ExceptionInfo.from_exception(error) for error in errors]
