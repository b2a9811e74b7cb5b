"""What the order of all tests, and their markers, ask of the way in which they are handed out."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence

import pytest

from ...protocol.ids import module_of
from ...protocol.messages import Order, Stretch
from ..compat import pytest_internals, xdist
from ..session.needs import ORDERING_HOOKS, Needs, unknown_hooks


def hold_to_the_order_of_hooks(session: pytest.Session, needs: Needs) -> None:
    """Keep each group in one worker if an unknown hook is seen to move tests across modules."""

    @contextlib.contextmanager
    def comparing(hook_name: str) -> Iterator[None]:
        before = list(session.items)
        yield
        if crosses_modules(before, session.items):
            needs.need_one_worker(f"{hook_name} orders the tests across modules")

    for hook in unknown_hooks(session.config, ORDERING_HOOKS):
        pytest_internals.surround_hook(hook, functools.partial(comparing, needs.name_of(hook)))


def crosses_modules(before: Sequence[pytest.Item], after: Sequence[pytest.Item]) -> bool:
    """Whether tests have been moved past those of another module."""
    kept = set(before).intersection(after)

    def modules(items: Sequence[pytest.Item]) -> list[object]:
        return [path for path, _ in itertools.groupby(item.path for item in items if item in kept)]

    return modules(before) != modules(after)


def order_of(
    tests: Mapping[str, pytest.Item], groups: Mapping[str, str], needs: Needs, was_sorted: bool
) -> Order | None:
    """None if modules can be handed out whole, in any order. Adds to `needs`."""
    related = {
        test_id: needs.markers[mark.name]
        for test_id, item in (tests.items() if needs.markers else ())
        for mark in item.iter_markers()
        if mark.name in needs.markers
    }
    if related:
        needs.need_one_worker(f"{next(iter(related.values()))} relates tests to each other")
    stretches = _stretches(tests, groups)
    is_strict = was_sorted or needs.keeps_order or needs.limit != "none"
    if is_strict or any(stretch["tie"] for stretch in stretches):
        return {"stretches": stretches, "is_strict": is_strict, "related": list(related)}
    return None


def _stretches(tests: Mapping[str, pytest.Item], groups: Mapping[str, str]) -> list[Stretch]:
    """Cut the tests, in pytest's order, wherever the module or the `xdist_group` changes."""

    def key(test_id: str) -> tuple[str, str]:
        return module_of(test_id), xdist.group_of(tests[test_id])

    return [
        {"module": module, "tie": tie, "tests": {test_id: groups[test_id] for test_id in ids}}
        for (module, tie), ids in itertools.groupby(tests, key)
    ]
