"""Decide, as pytest collects, whether modules can be imported and handed out one at a time."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import pytest

from ...protocol.ids import module_of
from ...protocol.messages import Order, Stretch
from ..compat import pytest_internals, xdist
from ..link import Link
from ..options import Options
from ..session.membership import Membership
from ..session.needs import Needs

# Words in a suite's files that rule out importing its modules one at a time, and why.
_SIGNS = {
    xdist.GROUP_MARKER: f"{xdist.GROUP_MARKER} ties tests together",
    **{
        fixture: f"{fixture} would be in force while later modules are imported"
        for fixture in ("fs_session", "session_mocker", "package_mocker")
    },
}


class Planning:
    """Adds to a suite's needs what only its files and its tests can show."""

    def __init__(self, link: Link, needs: Needs, membership: Membership, options: Options) -> None:
        self._link = link
        self._needs = needs
        self._membership = membership
        self._options = options
        self._was_sorted = False

    @property
    def wants_all_tests(self) -> bool:
        return self._link.config["collect"] == "all" or bool(self._needs.why_all_tests)

    def review(self, session: pytest.Session, unopened: Sequence[Path]) -> None:
        """Once every conftest has been loaded, and before any hook is given tests."""
        config = session.config
        self._membership.review(config)
        if self.wants_all_tests or self._link.config["collect"] == "lazy":
            return
        files = [*map(Path, pytest_internals.conftests_of(config)), *unopened]
        if self._options.schedules_groups:
            self._needs.need_all_tests(_SIGNS[xdist.GROUP_MARKER])
        elif sign := next(filter(None, map(_sign_in, files)), None):
            self._needs.need_all_tests(_SIGNS[sign])
        elif len(unopened) > 1 and pytest_internals.has_wide_parameters(session):
            self._needs.need_all_tests("a fixture that modules share has parameters")

    @contextlib.contextmanager
    def watching_order(self, config: pytest.Config, items: list[pytest.Item]) -> Iterator[None]:
        """Around `pytest_collection_modifyitems`, to see who moves tests among the modules."""
        sorters = {id(one.plugin): one.name for one in self._needs.sorters}
        with contextlib.ExitStack() as stack:
            for hook in config.hook.pytest_collection_modifyitems.get_hookimpls():
                if name := sorters.get(id(hook.plugin)):
                    watch = functools.partial(self._blaming, name, items)
                    if hook.wrapper or hook.hookwrapper:
                        stack.enter_context(watch())
                    else:
                        pytest_internals.surround_hook(hook, watch)
            before = list(items)
            yield
        self._was_sorted = crosses_modules(before, items)

    @contextlib.contextmanager
    def _blaming(self, plugin: str, items: list[pytest.Item]) -> Iterator[None]:
        before = list(items)
        yield
        # A suite that is run with -n is used to an order that holds only within each worker.
        if crosses_modules(before, items) and not self._options.asks_for_xdist:
            self._needs.need_one_worker(f"{plugin} orders the tests across modules")

    def order_of(self, tests: Mapping[str, pytest.Item], groups: Mapping[str, str]) -> Order | None:
        return order_of(tests, groups, self._needs, self._was_sorted)

    def check_module(self, items: Sequence[pytest.Item]) -> None:
        """For a module that was imported on its own."""
        if any(item.get_closest_marker(xdist.GROUP_MARKER) for item in items):
            self._link.notice(
                f"tests of one {xdist.GROUP_MARKER} may run in different workers; "
                'set collect = "all" to keep them together'
            )


def _sign_in(file: Path) -> str | None:
    try:
        text = file.read_bytes() if file.suffix == ".py" else b""
    except OSError:
        return None
    return next((sign for sign in _SIGNS if sign.encode() in text), None)


def order_of(
    tests: Mapping[str, pytest.Item], groups: Mapping[str, str], needs: Needs, was_sorted: bool
) -> Order | None:
    """None if modules can be handed out whole, in any order. Adds to `needs`."""
    related = _related(tests, needs.markers)
    if related:
        needs.need_one_worker(f"{next(iter(related.values()))} relates tests to each other")
    cut = _stretches(tests, groups)
    is_strict = was_sorted or needs.keeps_order or bool(needs.why_one_worker)
    if is_strict or any(stretch["tie"] for stretch in cut):
        return {"stretches": cut, "is_strict": is_strict, "related": list(related)}
    return None


def _stretches(tests: Mapping[str, pytest.Item], groups: Mapping[str, str]) -> list[Stretch]:
    """Cut the tests, in pytest's order, wherever the module or the `xdist_group` changes."""

    def key(test_id: str) -> tuple[str, str]:
        return module_of(test_id), xdist.group_of(tests[test_id])

    return [
        {"module": module, "tie": tie, "tests": {test_id: groups[test_id] for test_id in ids}}
        for (module, tie), ids in itertools.groupby(tests, key)
    ]


def crosses_modules(before: Sequence[pytest.Item], after: Sequence[pytest.Item]) -> bool:
    """Whether hooks have moved tests past those of another module."""
    kept = set(before).intersection(after)

    def modules(items: Sequence[pytest.Item]) -> list[object]:
        return [path for path, _ in itertools.groupby(one.path for one in items if one in kept)]

    return modules(before) != modules(after)


def _related(tests: Mapping[str, pytest.Item], markers: Mapping[str, str]) -> dict[str, str]:
    """The tests that have one of these markers, each with what the marker maps to."""
    if not markers:
        return {}
    return {
        test_id: markers[mark.name]
        for test_id, item in tests.items()
        for mark in item.iter_markers()
        if mark.name in markers
    }
