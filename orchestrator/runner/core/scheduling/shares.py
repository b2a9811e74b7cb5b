"""With `split = "test"`: the tests of imported modules, which any worker of the group may take."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Iterable, Mapping, Sequence

from orchestrator.runner.core.scheduling.timing import Timing

BATCH_SECONDS = 0.05
_MOST_PUT_OFF = 16  # with more such modules, the end of the run has no room for their failures


class Share:
    """Tests that follow each other in a module, or one long test."""

    def __init__(self, module: str, tests: Iterable[str], long_seconds: float = 0) -> None:
        self.module = module
        self.tests = deque(tests)
        self.long_seconds = long_seconds
        self.taker: object = None  # the worker that goes through it from the front


class Shares:
    """Hands out long tests first, and keeps neighbours together, since they use the same things."""

    def __init__(self, timing: Timing) -> None:
        self.may_reorder = False  # until then, a module has one share and all take from its front
        self.long: Mapping[str, float] = {}  # seconds by test
        self.put_off: Collection[str] = ()  # modules that go last
        self._timing = timing
        self._by_module: dict[str, list[Share]] = {}

    def __bool__(self) -> bool:
        return bool(self._by_module)

    def __contains__(self, module: str | None) -> bool:
        return module in self._by_module

    def add(self, module: str, tests: Sequence[str], taker: object) -> None:
        """Put tests in front of those of the module that `taker` was to run next."""
        self._timing.note_waiting(module, units=module not in self, tests=len(tests))
        shares = self._by_module.setdefault(module, [])
        shares += [Share(module, [test], self.long[test]) for test in tests if test in self.long]
        if short := [test for test in tests if test not in self.long]:
            open_shares = (s for s in shares if not s.long_seconds and self._is_open(s, taker))
            if share := next(open_shares, None):
                share.tests.extendleft(reversed(short))
            else:
                shares.append(Share(module, short))

    def _is_open(self, share: Share, taker: object) -> bool:
        """Whether a worker may take from the front of a share."""
        return share.taker is None or share.taker is taker or not self.may_reorder

    def _is_put_off(self, share: Share) -> bool:
        return share.module in self.put_off and len(self.put_off) <= _MOST_PUT_OFF

    def best(self, taker: object, module: str | None, *, anywhere: bool = True) -> Share | None:
        """The share that a worker which has been in `module` should take from next."""

        def rank(share: Share) -> tuple[float, ...]:
            is_open = self._is_open(share, taker)
            return (
                share.long_seconds * is_open,
                not self._is_put_off(share),
                share.taker is taker,
                is_open and self.may_reorder,
                share.module == module,
                len(share.tests) * (self._timing.test_seconds(share.module) or BATCH_SECONDS),
            )

        lists = self._by_module.values() if anywhere else [self._by_module.get(module or "", [])]
        return max((share for shares in lists for share in shares), key=rank, default=None)

    def goes_before(self, share: Share, taker: object, longest: float) -> bool:
        """Whether a share goes before an unopened module whose longest test is this long."""
        is_due = (share.long_seconds, not self._is_put_off(share)) >= (longest, True)
        return is_due and self._is_open(share, taker)

    def claim(self, share: Share, taker: object) -> Share:
        """Give a worker a share, or the second half of one that another worker has."""
        if not self._is_open(share, taker) and len(share.tests) > 1:
            half = [share.tests.pop() for _ in range(len(share.tests) // 2)]
            share = Share(share.module, reversed(half))
            self._by_module[share.module].append(share)
        share.taker = taker
        return share

    def take_batch(self, share: Share, most: float) -> list[str]:
        """Take so few tests that a slow one holds up little, but enough to make asking cheap."""
        module, timing = share.module, self._timing
        affordable = BATCH_SECONDS / (timing.test_seconds(module) or BATCH_SECONDS)
        size = int(max(1, min(affordable, 4 * timing.tests_timed(module), len(share.tests), most)))
        batch = [share.tests.popleft() for _ in range(size)]
        if not share.tests:
            self._by_module[module].remove(share)
            if not self._by_module[module]:
                del self._by_module[module]
        timing.note_waiting(module, units=-(module not in self), tests=-size)
        return batch

    def drop(self, module: str) -> None:
        if shares := self._by_module.pop(module, None):
            tests = sum(len(share.tests) for share in shares)
            self._timing.note_waiting(module, units=-1, tests=-tests)

    def drop_all(self) -> list[str]:
        """Drop every share, and return their modules."""
        modules = list(self._by_module)
        for module in modules:
            self.drop(module)
        return modules
