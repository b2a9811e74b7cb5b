"""What waits in one group of one cell."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from orchestrator.matrix.model import Group
from orchestrator.protocol.ids import module_of
from orchestrator.runner.core.history import History
from orchestrator.runner.core.scheduling.restarts import RestartPolicy, Turnover
from orchestrator.runner.core.scheduling.shares import Shares
from orchestrator.runner.core.scheduling.timing import Timing

_LONG_SHARE = 0.05  # of one worker's time, from which a test counts as long
_TAKERS_OF_A_FILE = 4  # a guess, for `split = "test"`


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

    def __init__(self, group: Group, history: History, *, is_threaded: bool = False) -> None:
        self.group = group
        self.is_threaded = is_threaded  # its copies need CPUs of their own
        self.timing = Timing(history.times.get(group.name, {}), group.isolate)
        self.shares = Shares(self.timing)
        self.restarts = RestartPolicy()
        failed = history.failed.items() if group.restarts_after_failure else ()
        self.turnover = Turnover(module_of(test) for test, name in failed if name == group.name)
        self.waits_since: float | None = None  # since when its work has waited beside idle CPUs
        self.once: dict[str, str] = {}  # tests that were seen to need one thread, and why
        self.blocking: set[str] = set()  # steps of a set-up that cannot exist twice
        self.in_teardown: dict[object, str] = {}  # by leaving worker, the module that it gave back
        self.may_warm_up = True  # until a module has failed in an import that only served for that
        self.is_held_to_one_worker = False  # by a plugin
        self.is_closed = False  # it takes no more work
        self.awaits_discovery = False  # it wants a worker, though no module is known yet
        self.failed_starts = 0  # workers in a row that died with no test to blame
        self._units: deque[Unit] = deque()
        self._longest: dict[str, float] = {}  # by module, the seconds of its longest long test
        self._scripts: deque[Sequence[Unit]] = deque()  # retries and replays: a fresh process each
        self._expected_files = 0

    @property
    def worker_limit(self) -> float:
        is_one = self.group.exclusive or self.is_held_to_one_worker
        return 1 if is_one else self.group.workers or math.inf

    @property
    def has_modules(self) -> bool:
        return bool(self._units or self.shares)

    @property
    def scripts_waiting(self) -> int:
        return len(self._scripts)

    @property
    def has_work(self) -> bool:
        return bool(self._units or self.shares or self._scripts or self.awaits_discovery)

    def expect_work(self, files: int = 0) -> None:
        """Ask for a worker though no module is known yet, since any worker finds them.

        `files` is the number of modules that the group likely has.
        """
        self.awaits_discovery, self._expected_files = not self.is_closed, files

    def _count(self, unit: Unit, sign: int) -> Unit:
        """Tell the estimates that a unit enters (+1) or leaves (-1) the queue, and return it."""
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

    def put_back(self, unit: Unit, taker: object) -> None:
        """Put work at the front. With `split = "test"`, any worker may then help with it."""
        if self.is_closed or (unit.tests is not None and not unit.tests):
            return
        if self.group.split == "module" or unit.tests is None or unit.then is not None:
            self._units.appendleft(self._count(unit, +1))
        else:
            self.shares.add(unit.module, unit.tests, taker)

    def sort(self, key: Callable[[str], float]) -> None:
        self._units = deque(sorted(self._units, key=lambda unit: key(unit.module)))

    def put_longest_first(self, long: Mapping[str, float], places: int) -> None:
        """Sort by the last run's times. A new module goes first, since it may be the longest."""
        past = self.timing.past
        if self.worker_limit == 1:
            return
        self.shares.may_reorder = True
        self.sort(lambda module: -past[module].seconds if module in past else -math.inf)
        if self.group.split == "test":
            least = _LONG_SHARE * self.timing.past_seconds / min(places, self.worker_limit)
            self.shares.long = {test: seconds for test, seconds in long.items() if seconds > least}
            for test, seconds in self.shares.long.items():
                self._longest[module_of(test)] = max(seconds, self._longest.get(module_of(test), 0))
            self.sort(lambda module: -self._longest.get(module, 0))

    def put_off_failures(self) -> None:
        """Leave the modules that use up workers to the end, when none needs to be replaced."""
        if self.shares.may_reorder:
            self.shares.put_off = self.turnover.modules

    @property
    def longest_in_next_unit(self) -> float:
        return self._longest.get(self._units[0].module, 0) if self._units else 0

    def take_script(self) -> list[Unit]:
        return [self._count(step, -1) for step in self._scripts.popleft()]

    def take_unit(self) -> Unit | None:
        """The first unit whose module's fixtures are not still alive in a worker that leaves."""
        return self._take_first(lambda unit: unit.module not in self.in_teardown.values())

    def take_import(self) -> Unit | None:
        """The first module that is still to collect."""
        return self._take_first(lambda unit: unit.tests is None)

    def _take_first(self, is_wanted: Callable[[Unit], bool]) -> Unit | None:
        for place, unit in enumerate(self._units):
            if is_wanted(unit):
                del self._units[place]
                return self._count(unit, -1)
        return None

    def close(self) -> list[str]:
        """Drop all that waits, and take nothing more. Returns the modules that were dropped."""
        self.is_closed, self.awaits_discovery = True, False
        dropped = self.shares.drop_all()
        while self._scripts:
            dropped += [step.module for step in self.take_script()]
        while unit := self._take_first(lambda _: True):
            dropped.append(unit.module)
        return dropped

    def seconds_left(self) -> float | None:
        if not self.awaits_discovery:
            return self.timing.seconds_left()
        return self.timing.past_seconds * self._share_of_the_past if self.timing.past else None

    @property
    def _share_of_the_past(self) -> float:
        return min(1, self._expected_files / max(1, len(self.timing.past)))

    @property
    def modules_waiting(self) -> int:
        return self._expected_files if self.awaits_discovery else len(self._units)

    def takers(self) -> int:
        """How many more workers could find something to do."""
        if self.group.split == "module":
            return self.modules_waiting
        if not self.awaits_discovery:
            return self.timing.tests_left() if self.has_modules else 0  # a script has one taker
        timed = round(self.timing.past_tests * self._share_of_the_past)
        return timed or _TAKERS_OF_A_FILE * self._expected_files
