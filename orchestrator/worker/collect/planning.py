"""Decide, as pytest collects, whether modules can be imported and handed out one at a time."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import pytest

from ...protocol.messages import Order
from ..compat import pytest_internals, xdist
from ..link import Link
from ..options import Options
from ..session.membership import Membership
from ..session.needs import Needs
from . import ordering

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
        self._was_sorted = ordering.crosses_modules(before, items)

    @contextlib.contextmanager
    def _blaming(self, plugin: str, items: list[pytest.Item]) -> Iterator[None]:
        before = list(items)
        yield
        # A suite that is run with -n is used to an order that holds only within each worker.
        if ordering.crosses_modules(before, items) and not self._options.asks_for_xdist:
            self._needs.need_one_worker(f"{plugin} orders the tests across modules")

    def order_of(self, tests: Mapping[str, pytest.Item], groups: Mapping[str, str]) -> Order | None:
        return ordering.order_of(tests, groups, self._needs, self._was_sorted)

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
