"""Which kind of copies a test gets."""

from __future__ import annotations

import pytest

from ..compat.pytest_for_copies import is_unittest
from .copies import Copies
from .per_thread import PerThreadCopies
from .unittest_copies import UnittestCopies


def copies_for(item: pytest.Item, threads: int, iterations: int, is_per_thread: bool) -> Copies:
    if not is_per_thread or not isinstance(item, pytest.Function):
        return Copies(item, threads, iterations)
    kind = UnittestCopies if is_unittest(item) else PerThreadCopies
    return kind(item, threads, iterations)
