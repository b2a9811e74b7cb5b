"""Copies make their fixtures one at a time. Notice one that waits for another copy's to end."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import NamedTuple

import pytest

from ...protocol.unpatched import Real

__tracebackhide__ = True

# A later copy's set-up may take this long, and this many times as long as the first copy's.
_PATIENCE_SECONDS = 5
_PATIENCE_FACTOR = 10


class GivenUp(BaseException):
    """Unwinds a copy that wakes after its test has been failed."""


def fixture_step(name: str) -> str:
    return f"fixture {name!r}"


def setup_of(test_case: object) -> str:
    return f"{getattr(test_case, '__name__', '')}.setUp"


class Step(NamedTuple):
    """One piece of a copy's set-up."""

    fixture: str | None  # None for unittest's `setUp`
    code: object  # tells apart fixtures that override each other
    copy: int

    def __str__(self) -> str:
        return fixture_step(self.fixture) if self.fixture else setup_of(self.code)

    def advice(self) -> str:
        selector = f'uses = ["{self.fixture}"]' if self.fixture else "the class in `paths`"
        return f"To run its tests once, add a group with {selector} and threads = 1."


class Turns:
    """Times each step of the copies' set-up, and lets one copy at a time take them."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._under_way: list[tuple[Step, float]] = []
        self._first_took: dict[object, float] = {}
        self.failed: Step | None = None  # the first step that raised
        self.blocked: Step | None = None  # the step that was waited for in vain
        self.is_given_up = False

    def take(self, step: Step, action: Callable[[], object]) -> object:
        """Run a step in a copy's thread, once no other copy is in one."""
        with self._lock:
            self._unwind_if_given_up()
            self.begin(step)
            try:
                value = action()
            except BaseException:
                self.failed = self.failed or step
                raise
            finally:
                self.end()
            self._unwind_if_given_up()
            return value

    def begin(self, step: Step) -> None:
        self._under_way.append((step, Real.clock()))

    def end(self) -> None:
        step, began = self._under_way.pop()
        self._first_took.setdefault(step.code, Real.clock() - began)

    def _unwind_if_given_up(self) -> None:
        if self.is_given_up:
            raise GivenUp

    def fail_if_blocked(self) -> None:
        """Fail the test if a step takes far longer than it did in the first copy."""
        for step, began in self._under_way[-1:]:
            first, waited = self._first_took.get(step.code), Real.clock() - began
            if first is not None and waited > _PATIENCE_SECONDS + _PATIENCE_FACTOR * first:
                self.blocked = step
                pytest.fail(
                    f"{step} cannot exist twice: a second one is still not ready after "
                    f"{waited:.0f} s, while the first took {first:.2f} s. {step.advice()}",
                    pytrace=False,
                )
