"""How long the work that waits in a group will take."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from orchestrator.protocol.choices import Isolate
from orchestrator.runner.core.history import ModuleTime

_PYTEST_SECONDS = 0.0005  # what pytest itself spends on a test
_UNKNOWN_START_SECONDS = 0.3


class _Module:
    """What this run has seen of a module."""

    def __init__(self) -> None:
        self.tests = 0  # collected for this group
        self.timed = 0
        self.seconds = 0.0  # of the timed tests
        self.waiting_tests = 0
        self.waiting_imports = 0


class _Sums(NamedTuple):
    """One module's part of an estimate, or the sum over all of them."""

    known_seconds: float = 0  # of the collected tests that wait and have timings
    past_seconds: float = 0  # of the modules that wait for an import, in an earlier run
    spent_seconds: float = 0  # on the tests so far of modules that an earlier run has timed
    foreseen_seconds: float = 0  # for those same tests
    unknown_tests: float = 0  # waiting and collected, with no timings
    unknown_modules: float = 0  # waiting, and neither collected nor timed
    waiting_tests: float = 0  # those that are known to exist, now or from an earlier run
    sample_seconds: float = 0  # whole modules that have timings, to judge the others by
    sample_tests: float = 0
    sample_modules: float = 0

    def replacing(self, old: _Sums, new: _Sums) -> _Sums:
        return _Sums._make(map(operator.add, self, map(operator.sub, new, old)))


class Timing:
    """Estimates from earlier runs and from this one.

    The scheduler asks on every tick, so the sums are kept and only changed modules are redone.
    """

    def __init__(self, past: Mapping[str, ModuleTime], isolate: Isolate) -> None:
        self.past = past
        self.past_seconds = sum(module.seconds for module in past.values())
        self.past_tests = sum(module.tests for module in past.values())
        self.until_ready = _UNKNOWN_START_SECONDS  # from the last worker's launch to its `ready`
        self.first_import = 0.0  # that the last worker's first import took
        self.context_wait = 0.0  # that a worker's first test may spend behind other workers
        self._isolate = isolate
        self._modules: dict[str, _Module] = defaultdict(_Module)
        self._running: dict[str, float] = {}
        self._parts: dict[str, _Sums] = {}
        self._total = _Sums()
        self._changed: set[str] = set()
        self._waiting_units = 0

    def _changing(self, module: str) -> _Module:
        self._changed.add(module)
        return self._modules[module]

    @property
    def start_seconds(self) -> float:
        """What the last worker took before it could run a test."""
        return self.until_ready + self.first_import

    def note_collected(self, module: str, tests: int) -> None:
        self._changing(module).tests = tests

    def note_result(self, module: str, seconds: float) -> None:
        seen = self._changing(module)
        seen.seconds += seconds
        seen.timed += 1
        self._running.pop(module, None)

    def note_running(self, ages: Mapping[str, float]) -> None:
        """Take the age of each module's oldest test that is still running."""
        self._changed.update(self._running, ages)
        self._running = dict(ages)

    def note_waiting(
        self, module: str, *, units: int = 0, tests: int = 0, imports: int = 0
    ) -> None:
        """Work has entered the queue, or with negative counts has left it."""
        seen = self._changing(module)
        seen.waiting_tests += tests
        seen.waiting_imports += imports
        self._waiting_units += units

    def tests_timed(self, module: str) -> int:
        return self._modules[module].timed

    def modules_handed_out(self) -> list[str]:
        """The collected modules of which no test waits any more."""
        modules = self._modules.items()
        return [module for module, seen in modules if seen.tests and not seen.waiting_tests]

    def tests_waiting(self, module: str) -> int:
        return self._modules[module].waiting_tests

    def test_seconds(self, module: str) -> float | None:
        """The mean test of a module, or None while there is nothing to go by."""
        seen, past = self._modules[module], self.past.get(module)
        means = [past.seconds / past.tests] if past else []
        if seen.timed:
            means.append(seen.seconds / seen.timed)
        if module in self._running:  # a test that is still running is at least this long
            means.append((seen.seconds + self._running[module]) / (seen.timed + 1))
        return max(means) + _PYTEST_SECONDS if means else None

    def _part(self, module: str) -> _Sums:
        seen, past, each = self._modules[module], self.past.get(module), self.test_seconds(module)
        imports, size = seen.waiting_imports, max(1, seen.tests)
        is_sample = each is not None and bool(seen.tests or seen.timed)
        whole = past.seconds + past.tests * _PYTEST_SECONDS if past else 0
        return _Sums(
            known_seconds=seen.waiting_tests * (each or 0),
            past_seconds=imports * whole,
            spent_seconds=seen.seconds if past else 0,
            foreseen_seconds=whole * seen.timed / past.tests if past else 0,
            unknown_tests=seen.waiting_tests if each is None else 0,
            unknown_modules=0 if past else imports,
            waiting_tests=seen.waiting_tests + (imports * past.tests if past else 0),
            sample_seconds=(each or 0) * size if is_sample else 0,
            sample_tests=size if is_sample else 0,
            sample_modules=1 if is_sample else 0,
        )

    def _sums(self) -> _Sums:
        changed, self._changed = self._changed, set()  # popping from a once large set is slow
        for module in changed:
            old, self._parts[module] = self._parts.get(module, _Sums()), self._part(module)
            self._total = self._total.replacing(old, self._parts[module])
        return self._total

    def tests_left(self) -> int:
        """The least number of tests that wait: a module with no timings counts as one."""
        sums = self._sums()
        return round(sums.waiting_tests + sums.unknown_modules)

    def seconds_left(self) -> float | None:
        """Estimate the work that no worker holds. None if nothing has ever been timed."""
        sums = self._sums()
        seconds, tests, modules = sums.sample_seconds, sums.sample_tests, sums.sample_modules
        if not modules:
            seconds, tests, modules = self.past_seconds, self.past_tests, len(self.past)
        if not modules:
            return None
        unknown_tests = sums.unknown_tests + sums.unknown_modules * tests / modules
        # Timings may be off as a whole, as with a cold cache. The second that is added keeps one
        # slow test from passing for that.
        slowdown = max(1, (1 + sums.spent_seconds) / (1 + sums.foreseen_seconds))
        work = sums.known_seconds + sums.past_seconds * slowdown + unknown_tests * seconds / tests
        match self._isolate:
            case "none":
                starts = 0.0
            case "module":
                starts = self._waiting_units
            case "test":
                starts = sums.waiting_tests + sums.unknown_modules * tests / modules
        return max(0.0, work) + starts * self.start_seconds
