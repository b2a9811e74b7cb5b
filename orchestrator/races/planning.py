"""Choose the next trials from what the surveys have shown."""

from __future__ import annotations

import heapq
import itertools
import math
import random
from collections import Counter, deque
from collections.abc import Iterator, Sequence

from orchestrator.protocol.ids import function_of
from orchestrator.protocol.trials import Outcome, Stop, Trial
from orchestrator.record.causes import grouped

# A line gets time in inverse proportion to its weight.
_WRITES, _READS_WRITTEN, _READS, _OTHER = 1, 2, 16, 24
_SUITES_LINE = 32  # more, since what shows there is not the library's
# Who runs while the test is held, and how far.
_VARIANTS = (
    *(("copy", "after"), ("parameters", "end"), ("other", "end"), ("copy", "line")),
    *(("copy", "end"), ("parameters", "line"), ("other", "after")),
)
_SEEDS, _SEEDS_WITH_NATIVE_CODE = 2, 12
_MOST_STEPS = 8  # inside a function that a writing line calls outside the library
_LEAST_PATIENCE = 0.005


class Point:
    """A place to hold a thread at, and the tests that reach it."""

    def __init__(self, is_suites: bool, is_inside: bool) -> None:
        self.is_suites, self.is_inside = is_suites, is_inside
        self.tests: dict[str, int] = {}  # each with the visit at which to hold it
        self.state: dict[str, None] = {}
        self.is_by_a_write = False
        self.tried: dict[str, set[tuple[str, str]]] = {}  # the variants of each test
        self.by_function = Counter[str]()
        self.seconds = 0.0  # that it has had
        self.quickest = math.inf  # of its tests' seconds


class Planner:
    """Gives surveys, pausing and sharing equal time, as far as each has trials that are due.

    With `each_test`, it asks of every test whether its copies race, and shares nothing.
    """

    def __init__(self, tests: Sequence[str], each_test: bool, has_run_states: bool) -> None:
        self._each_test = each_test
        self._least_patience = _LEAST_PATIENCE * (1 if has_run_states else 20)
        self._siblings = grouped((function_of(test), test) for test in tests)
        self._choose = random.Random(0)
        # One test of each function first, and modules in turn, in case time runs out.
        functions = list(self._siblings.values())
        self._choose.shuffle(functions)
        rounds = itertools.zip_longest(*functions)
        self._unsurveyed = deque(test for some in rounds for test in some if test)
        self._points: dict[tuple[Stop, str], Point] = {}
        self._traits: dict[str, tuple[str, bool, float, int]] = {}  # by which tests are chosen
        self._writers: dict[str, list[str]] = {}  # by state
        self._unshared: deque[tuple[str, int]] = deque()
        self._spent_by: dict[str, float] = dict.fromkeys(("survey", "pause", "share"), 0.0)
        self.waiting: dict[str, deque[Trial]] = {method: deque() for method in self._spent_by}
        self.surveys: dict[str, Outcome] = {}  # of the tests that can be tried
        self.left_out: dict[str, str] = {}  # the others, each with the reason
        self.retired: set[object] = set()  # functions, pairs of them, and (file, line)
        self.unsharable: set[str] = set()
        self.trials = Counter[str]()  # by method

    def seconds_of(self, trial: Trial) -> float:
        """About how long a trial will take."""
        if trial.method == "survey":
            return (self._spent_by["survey"] + 0.1) / (len(self.surveys) + len(self.left_out) + 1)
        known = [self.surveys[test] for test in (trial.test, trial.other) if test in self.surveys]
        seconds = max((survey["seconds"] for survey in known), default=0.1) * 0.8
        return seconds + trial.seconds * (trial.method == "share")

    def state_at(self, stop: Stop, test: str) -> list[str]:
        """The shared state that is touched at a place, as far as some test has changed it."""
        point = self._points.get((stop._replace(nth=1), function_of(test) * self._each_test))
        return [state for state in point.state if state in self._writers] if point else []

    def has_planned_all_for(self, test: str) -> bool:
        """Whether each variant with a copy has been planned, at each line that changes state."""
        function = function_of(test)
        points = (point for (_, name), point in self._points.items() if name == function)
        return test in self.surveys and all(
            point.by_function.total() >= 3 - point.is_suites
            for point in points
            if self._weight(point) < _READS
        )

    def hear_survey(self, test: str, survey: Outcome) -> None:
        self.surveys[test] = survey
        function, size = function_of(test), sum(map(len, survey["lines"].values()))
        self._traits[test] = function, bool(survey["changes"]), max(survey["seconds"], 0.3), size
        touched, inside = set(), {tuple(visit[:3]): visit[3] for visit in survey["steps_inside"]}
        for file, line, nth, deed, state in sorted(
            survey["touches"], key=lambda t: t[3] == "reads"
        ):
            stops = [Stop("write" if deed == "writes" else "line", file, line)]
            steps = inside.get((file, line, nth), 0) if deed == "writes" else 0
            stops += [
                Stop("inside", file, line, step=n) for n in range(2, min(steps, _MOST_STEPS) + 1)
            ]
            for stop in stops:
                point = self._point(stop, test)
                point.tests.setdefault(test, nth)
                point.state[state] = None
                point.is_by_a_write |= deed != "reads"
            touched.add((file, line))
            if deed == "writes":
                self._writers.setdefault(state, []).append(test)
        for file, lines in survey["lines"].items():
            for line in lines:
                if (file, line) not in touched:
                    self._point(Stop("line", file, line), test).tests[test] = 1
        if not self._each_test:
            self._unshared.appendleft((test, 0))

    def _point(self, stop: Stop, test: str) -> Point:
        key = stop, self._traits[test][0] * self._each_test
        if key not in self._points:
            self._points[key] = Point(
                self.surveys[test]["zones"][stop.file] == "suite", bool(stop.step)
            )
        point = self._points[key]
        point.quickest = min(point.quickest, self._traits[test][2])
        return point

    def hear(self, trial: Trial, outcome: Outcome) -> None:
        self._spent_by[trial.method] += outcome.get("seconds", 0)
        self.trials[trial.method] += 1
        if trial.method == "share" and not trial.seed and not outcome.get("statements"):
            self.unsharable.add(function_of(trial.test))

    def put_back(self, trials: Sequence[Trial]) -> None:
        """Keep trials that their round had no time for."""
        for trial in reversed(trials):
            self.waiting[trial.method].appendleft(trial)

    def take(self, seconds: float) -> list[Trial]:
        """Trials for about this much time."""
        streams = {"survey": self._surveys(), "pause": self._pauses(), "share": self._sharings()}
        spent, taken = dict(self._spent_by), []
        while streams and seconds > 0:
            method = min(streams, key=spent.__getitem__)
            waiting = self.waiting[method]
            if trial := waiting.popleft() if waiting else next(streams[method], None):
                taken.append(trial)
                spent[method] += self.seconds_of(trial)
                seconds -= self.seconds_of(trial)
            else:
                del streams[method]
        return taken

    def _surveys(self) -> Iterator[Trial]:
        while self._unsurveyed:
            yield Trial("survey", self._unsurveyed.popleft())

    def _patience(self, *tests: str) -> float:
        waits = (self.surveys.get(test, {}).get("longest_wait", 0) for test in tests)
        return round(self._least_patience + 2 * max(waits), 3)

    def _sharings(self) -> Iterator[Trial]:
        while self._unshared:
            test, seed = self._unshared.popleft()
            if function_of(test) not in self.unsharable:
                is_native = self.surveys[test]["has_native_code"]
                if seed + 1 < (_SEEDS_WITH_NATIVE_CODE if is_native else _SEEDS):
                    self._unshared.append((test, seed + 1))
                yield Trial("share", test, self._patience(test), seed=seed)

    def _weight(self, point: Point) -> float:
        if point.is_by_a_write:
            weight = _READS_WRITTEN if point.is_inside else _WRITES
        elif point.state:
            weight = _READS if self._writers.keys().isdisjoint(point.state) else _READS_WRITTEN
        else:
            weight = _OTHER
        if point.is_suites:
            return min(weight, _READS_WRITTEN) if self._each_test else weight + _SUITES_LINE
        return weight

    def _pauses(self) -> Iterator[Trial]:
        points = [(stop, point, self._weight(point)) for (stop, _), point in self._points.items()]
        due = [
            ((point.seconds + point.quickest) * weight, self._choose.random(), number)
            for number, (stop, point, weight) in enumerate(points)
            if (stop.file, stop.line) not in self.retired
        ]
        heapq.heapify(due)
        # An unseen test promises more than a line that changes nothing, or has had its turn.
        is_early = bool(self._unsurveyed) and not self._each_test
        while due:
            _, tie, number = heapq.heappop(due)
            stop, point, weight = points[number]
            if is_early and (weight >= _READS or point.by_function.total() >= len(_VARIANTS)):
                continue
            if trial := self._pause_at(stop, point):
                point.seconds += self.seconds_of(trial)
                heapq.heappush(due, ((point.seconds + point.quickest) * weight, tie, number))
                yield trial

    def _pause_at(self, stop: Stop, point: Point) -> Trial | None:
        """Each try at a place takes another test and another variant. Small tests go first."""

        def order(test: str) -> tuple[object, ...]:
            function, changes_process, seconds, size = self._traits[test]
            return changes_process, (point.by_function[function] + 1) * seconds, size

        turn = point.by_function.total() % len(_VARIANTS)
        for test in sorted(point.tests, key=order):
            tried, function = point.tried.setdefault(test, set()), function_of(test)
            for variant in () if function in self.retired else _VARIANTS[turn:] + _VARIANTS[:turn]:
                company, until = variant
                other = None if variant in tried else self._other(test, company, point)
                if other and not (point.is_suites and until == "after"):
                    tried.add(variant)
                    point.by_function[function] += 1
                    hold = stop._replace(nth=point.tests[test])
                    stops = {"end": Stop("end"), "after": Stop("after", stop.file, stop.line)}
                    patience = self._patience(test, other)
                    seconds = round(2 + 10 * self.surveys[test]["seconds"])
                    trial = Trial("pause", test, patience, other, hold, stops.get(until, hold))
                    return trial._replace(seconds=seconds)
        return None

    def _other(self, test: str, company: str, point: Point) -> str | None:
        if company == "copy" or self._each_test:
            return test if company == "copy" else None
        function = function_of(test)
        if company == "parameters":
            found = [other for other in self._siblings[function] if other not in self.left_out]
        else:
            writers = [other for state in point.state for other in self._writers.get(state, ())]
            found = list(writers or point.tests)
        for other in self._choose.sample(found, min(len(found), 8)):
            is_retired = not self.retired.isdisjoint([function_of(other), (test, other)])
            is_sibling = function_of(other) == function
            if other != test and not is_retired and is_sibling == (company == "parameters"):
                return other
        return None
