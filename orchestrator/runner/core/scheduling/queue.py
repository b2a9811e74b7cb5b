"""What waits in one group of one cell."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from orchestrator.matrix.model import Group
from orchestrator.runner.core.history import ModuleTime
from orchestrator.runner.core.scheduling.restarts import RestartPolicy
from orchestrator.runner.core.scheduling.timing import Timing

BATCH_SECONDS = 0.2
_BATCHES_TO_LEAVE = 16


class Unit(NamedTuple):
    """Tests of one module, in order. `tests` is None until some worker has collected it."""

    module: str
    tests: Sequence[str] | None = None
    then: tuple[Unit, ...] | None = None  # if it is tied: what the same worker runs after it

    @staticmethod
    def tied(steps: Sequence[Unit]) -> Unit:
        return steps[0]._replace(then=tuple(steps[1:]))

    @property
    def steps(self) -> list[Unit]:
        return [Unit(self.module, self.tests), *(self.then or ())]


class GroupQueue:
    """Takes units of work, and hands them out whole, in batches, or as a script."""

    def __init__(
        self,
        group: Group,
        past: Mapping[str, ModuleTime],
        *,
        files: int = 0,
        is_threaded: bool = False,
        has_fewer_queues: bool = False,
    ) -> None:
        self.group = group
        self.files = files  # that look like tests, under its `paths`
        self.is_threaded = is_threaded  # its copies need CPUs of their own
        self.has_fewer_queues = has_fewer_queues  # which makes CUDA contexts cheaper
        self.timing = Timing(past, group.isolate)
        self.restarts = RestartPolicy()
        self.once: dict[str, str] = {}  # tests that were seen to need one thread, and why
        self.blocking: set[str] = set()  # steps of a set-up that cannot exist twice
        self.is_held_to_one_worker = False  # by a plugin
        self.is_closed = False  # it takes no more work
        self._units: deque[Unit] = deque()
        self._shared: dict[str, deque[str]] = {}  # modules under way that any worker may help with
        self._scripts: deque[Sequence[Unit]] = deque()  # retries and replays: a fresh process each
        self.awaits_discovery = False
        self._expected_seconds: float | None = None
        self._failed_starts = 0

    @property
    def worker_limit(self) -> float:
        is_one = self.group.exclusive or self.is_held_to_one_worker
        return 1 if is_one else self.group.workers or math.inf

    @property
    def has_modules(self) -> bool:
        return bool(self._units or self._shared)

    @property
    def scripts_waiting(self) -> int:
        return len(self._scripts)

    @property
    def has_work(self) -> bool:
        return bool(self._units or self._shared or self._scripts or self.awaits_discovery)

    def is_shared(self, module: str | None) -> bool:
        return module in self._shared

    @property
    def expects_untimed_work(self) -> bool:
        is_likely = self.awaits_discovery and self._expected_seconds is not None
        return is_likely and not self.timing.past

    def expect_work(self, seconds: float | None = None) -> None:
        """Ask for a worker though no module is known yet, since any worker finds them.

        `seconds` is given where the group likely has tests.
        """
        self.awaits_discovery, self._expected_seconds = not self.is_closed, seconds

    def stop_expecting(self) -> None:
        self.awaits_discovery = False

    def _count(self, unit: Unit, sign: int) -> Unit:
        imports = sign if unit.tests is None else 0
        tests = sign * len(unit.tests or ())
        self.timing.note_waiting(unit.module, units=sign, tests=tests, imports=imports)
        for step in unit.then or ():
            self._count(step, sign)
        return unit

    def add(self, unit: Unit) -> None:
        if not self.is_closed:
            self._units.append(self._count(unit, +1))

    def add_script(self, steps: Iterable[Unit], *, first: bool = False) -> None:
        if not self.is_closed:
            script = [self._count(step, +1) for step in steps]
            self._scripts.insert(0 if first else len(self._scripts), script)

    def put_back(self, unit: Unit) -> None:
        """Put work at the front. With `split = "test"`, any worker may then help with it."""
        if self.is_closed or (unit.tests is not None and not unit.tests):
            return
        if self.group.split == "module" or unit.tests is None or unit.then is not None:
            self._units.appendleft(self._count(unit, +1))
        else:
            units = 0 if unit.module in self._shared else 1
            self.timing.note_waiting(unit.module, units=units, tests=len(unit.tests))
            self._shared.setdefault(unit.module, deque()).extendleft(reversed(unit.tests))

    def sort(self, key: Callable[[str], float]) -> None:
        self._units = deque(sorted(self._units, key=lambda unit: key(unit.module)))

    def put_longest_first(self) -> None:
        """Sort by the last run's times. A new module goes first, since it may be the longest."""
        past = self.timing.past
        if past and self.worker_limit > 1:
            self.sort(lambda module: -past[module].seconds if module in past else -math.inf)

    def take_script(self) -> list[Unit]:
        return [self._count(step, -1) for step in self._scripts.popleft()]

    def take_unit(self) -> Unit | None:
        return self._count(self._units.popleft(), -1) if self._units else None

    def take_import(self) -> Unit | None:
        """The first module that is still to collect."""
        for place, unit in enumerate(self._units):
            if unit.tests is None:
                del self._units[place]
                return self._count(unit, -1)
        return None

    def longest_shared(self) -> str | None:
        def seconds(module: str) -> float:
            return len(self._shared[module]) * (self.timing.test_seconds(module) or 0)

        return max(self._shared, key=seconds, default=None)

    def take_batch(self, module: str) -> list[str]:
        """Take few enough tests to leave others their share, and enough to make asking cheap."""
        tests = self._shared[module]
        affordable = BATCH_SECONDS / (self.timing.test_seconds(module) or BATCH_SECONDS)
        trusted = 4 * self.timing.tests_timed(module)
        fair = max(len(tests) / 4, self.timing.tests_left() / _BATCHES_TO_LEAVE)
        size = int(max(1, min(affordable, trusted, fair, len(tests))))
        batch = [tests.popleft() for _ in range(1 if self.group.isolate == "test" else size)]
        self.timing.note_waiting(module, units=0 if tests else -1, tests=-len(batch))
        if not tests:
            del self._shared[module]
        return batch

    def drop_shared(self, module: str) -> None:
        if module in self._shared:
            self._count(Unit(module, self._shared.pop(module)), -1)

    def _drain(self) -> Iterator[Unit]:
        while self._shared:
            yield self._count(Unit(*self._shared.popitem()), -1)
        while self._scripts:
            yield from self.take_script()
        while unit := self.take_unit():
            yield unit

    def close(self) -> list[str]:
        """Drop all that waits, and take nothing more. Returns the modules that were dropped."""
        self.is_closed, self.awaits_discovery = True, False
        return [unit.module for unit in self._drain()]

    def count_failed_start(self) -> int:
        """How many workers in a row have died with no test to blame."""
        self._failed_starts += 1
        return self._failed_starts

    def forget_failed_starts(self) -> None:
        self._failed_starts = 0

    def seconds_left(self) -> float | None:
        if self.awaits_discovery:
            return (self._expected_seconds or 0) if self.timing.past else None
        return self.timing.seconds_left()

    def takers(self) -> int:
        """How many more workers could find something to do."""
        if self.group.split == "test":
            return self.timing.tests_left() or self.timing.past_tests or 1
        return (len(self.timing.past) or 1) if self.awaits_discovery else len(self._units)
