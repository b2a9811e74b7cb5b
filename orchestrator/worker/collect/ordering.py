"""What the order of all tests, and their markers, ask of the way in which they are handed out."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

import pytest

from ...protocol.ids import module_of
from ...protocol.messages import Order, Stretch
from ..compat import xdist
from ..session.needs import Needs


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
