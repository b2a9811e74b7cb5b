"""Work out the cause of one failure, as a generator that yields trials and hears results."""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from typing import Literal, NamedTuple, TypeVar

T = TypeVar("T")

CauseName = Literal[
    "always", "threads", "order", "imports", "load", "flaky", "dependency", "unreproduced"
]

# Enough that a test which fails three times in four is rarely taken for one that always does.
_FIRST_LOOK = 6
_CONTROL = 12
_THREADED = 4
_CONFIRM = 2
_LONG_RUNS = (25, 1000)  # iterations, for a race that a single start rarely hits

_ALONE = "alone"
_IDLE = "alone on an idle machine"
_AFTER_ALL = "after its worker's earlier tests"
_AFTER_CULPRITS = "after the culprits alone"
_ALL_IMPORTED = "with every test module imported"
_OLD_PACKAGES = "with the packages of the green run"
OWN_FIXTURES = "with per-thread fixtures"


class Counts:
    """How often a test failed in each experiment, by the experiment's description."""

    def __init__(self) -> None:
        self.by_label: dict[str, dict[str, int]] = {}  # as `--json` prints it

    def add(self, label: str, failed: int, tried: int = 1) -> None:
        failed, tried = self.failed(label) + failed, self.tried(label) + tried
        self.by_label[label] = {"failed": failed, "trials": tried}

    def failed(self, *labels: str) -> int:
        return sum(self.by_label.get(label, {}).get("failed", 0) for label in labels)

    def tried(self, *labels: str) -> int:
        return sum(self.by_label.get(label, {}).get("trials", 0) for label in labels)

    def always_failed(self, *labels: str) -> bool:
        return 0 < self.failed(*labels) == self.tried(*labels)

    def never_failed(self, *labels: str) -> bool:
        return self.tried(*labels) > 0 == self.failed(*labels)


class Trial(NamedTuple):
    """One run of the failing test in a fresh worker."""

    threads: int = 1
    iterations: int = 1
    after: tuple[str, ...] = ()  # tests to run, and modules to import, before it
    # `any`: side by side with other trials. `none`: the machine to itself.
    # `neighbours`: beside the tests that ran beside it. `everything`: its whole run again.
    company: Literal["any", "none", "neighbours", "everything"] = "any"
    own_fixtures: bool = False
    imports_all: bool = False  # every test module first, as plain pytest does
    # Use the green run's packages, except these. Only the recorded error counts as a failure.
    bumps: tuple[str, ...] | None = None


class Case(NamedTuple):
    """What is known of a failure before its trials."""

    threads: int  # the copies that it was given
    group_threads: int  # the copies that the tests before it may have had
    iterations: int
    earlier: tuple[str, ...] = ()
    has_neighbours: bool = False
    skips_imports: bool = False  # its worker may not have imported all test modules
    is_slow: bool = False  # each trial costs a real part of the budget
    most_iterations: int = _LONG_RUNS[-1]  # that the budget allows in one trial
    passed_on_one_thread: bool | None = None  # in bulk; None if it was not tried
    raced_again: bool = False  # in bulk, after it had passed on one thread
    may_be_sharing: bool = False  # per-thread fixtures might be all that it needs
    bumps: tuple[str, ...] = ()  # packages that have changed since a run in which it passed


class Conclusion(NamedTuple):
    """A cause, the trial that shows it, and the tests or packages to blame."""

    cause: CauseName
    shown_by: Trial = Trial()
    culprits: tuple[str, ...] = ()
    culprits_race: bool = False  # the earlier tests do their harm only when they have copies


Asking = Generator[list[Trial], list[bool], T]  # it is sent, for each trial, whether it failed


def _described(trial: Trial) -> str:
    threads = f"with {trial.threads} threads" if trial.threads > 1 else "on one thread"
    return f"{threads} and {trial.iterations} iterations" if trial.iterations > 1 else threads


class Inquiry:
    """Picks each trial from the results so far. `likeliest` is the answer if time runs out."""

    def __init__(self, case: Case) -> None:
        self._case = case
        self._as_recorded = Trial(case.threads, case.iterations)
        self.counts = Counts()
        self.likeliest = Conclusion("unreproduced")
        if case.passed_on_one_thread is False:
            self.likeliest = Conclusion("always")
        elif case.passed_on_one_thread and case.threads > 1:
            self.likeliest = Conclusion("threads", self._as_recorded)

    def _try(self, label: str, trial: Trial, times: int) -> Asking[int]:
        """Run a trial several times, count them under `label`, and return how many failed."""
        if self._case.is_slow:
            times = min(times, 2)
        failures = sum((yield [trial] * times))
        self.counts.add(label, failures, times)
        return failures

    def conclude(self) -> Asking[Conclusion]:
        self.likeliest = conclusion = yield from self._cause()
        if conclusion.cause == "always" and self._case.skips_imports:
            failures = yield from self._try(_ALL_IMPORTED, Trial(imports_all=True), _CONFIRM)
            if not failures:
                return Conclusion("imports")
        if self._case.bumps and self._is_dependable(conclusion):
            return (yield from self._dependency(conclusion.shown_by)) or conclusion
        return conclusion

    def _cause(self) -> Asking[Conclusion]:
        """Test each suspicion, the likeliest first. One returns None if the trials clear it."""
        case = self._case
        suspicions: list[Callable[[], Asking[Conclusion | None]]]
        is_suspect = case.passed_on_one_thread and case.threads > 1
        if case.raced_again:
            suspicions = [self._threads, self._rare_race, self._alone, self._order, self._load]
        elif is_suspect:
            suspicions = [self._threads, self._alone, self._order, self._rare_race, self._load]
        else:
            suspicions = [self._alone, self._threads, self._order, self._rare_race, self._load]
        for suspicion in suspicions:
            if conclusion := (yield from suspicion()):
                self.likeliest = conclusion
                break
        # What fails at random can look like load, or like nothing, so it gets more chances alone.
        if not conclusion or (conclusion.cause == "load" and not self.counts.failed(_ALONE)):
            conclusion = (yield from self._alone(_CONTROL)) or conclusion
        if conclusion:
            return conclusion
        has_failed = case.passed_on_one_thread is False or self.counts.failed(*self.counts.by_label)
        if is_suspect and (has_failed or case.raced_again):  # twice with copies, and never without
            return Conclusion("threads", self._as_recorded)
        return Conclusion("flaky" if has_failed else "unreproduced")

    def _alone(self, times: int = _FIRST_LOOK) -> Asking[Conclusion | None]:
        if not (yield from self._try(_ALONE, Trial(), times)):
            if self.likeliest.cause == "always":
                self.likeliest = Conclusion("flaky")
            return None
        self.likeliest = self._always_or_flaky()
        # So far `alone` was side by side with other trials, which may be what it cannot stand.
        for idle_times in (_CONFIRM, _CONFIRM, 4, 8):
            if (yield from self._try(_IDLE, Trial(company="none"), idle_times)):
                return self._always_or_flaky()
            self.likeliest = Conclusion("flaky")
        if conclusion := (yield from self._load()):
            return conclusion
        # Sixteen passes when idle mean little against a rare failure.
        is_frequent = self.counts.failed(_ALONE) * 3 >= self.counts.tried(_ALONE)
        return Conclusion("load" if is_frequent else "flaky")

    def _always_or_flaky(self) -> Conclusion:
        return Conclusion("always" if self.counts.always_failed(_ALONE, _IDLE) else "flaky")

    def _threads(self) -> Asking[Conclusion | None]:
        trial = self._as_recorded
        if trial.threads < 2 or not (yield from self._try(_described(trial), trial, _THREADED)):
            return None
        self.likeliest = Conclusion("threads", trial)
        # Copies also multiply the chances of a test that fails at random. One long run on one
        # thread rules that out; if the test cannot run twice in a process, fresh workers must.
        is_ruled_out = yield from self._passes_on_one_thread(_LONG_RUNS[0])
        times = _CONFIRM if is_ruled_out else _CONTROL
        return (yield from self._alone(times)) or (yield from self._fewest_threads(trial))

    def _passes_on_one_thread(self, iterations: int) -> Asking[bool]:
        """Whether a long run on one thread passes.

        A failure is not counted, since many tests cannot run twice in one process.
        """
        trial = Trial(1, min(iterations, self._case.most_iterations))
        if trial.iterations < _LONG_RUNS[0] or (yield [trial]) == [True]:
            return False
        self.counts.add(_described(trial), 0)
        return True

    def _rare_race(self) -> Asking[Conclusion | None]:
        if self._case.threads < 2:
            return None
        for iterations in sorted({min(count, self._case.most_iterations) for count in _LONG_RUNS}):
            trial = Trial(self._case.threads, iterations)
            failures = sum((yield [trial] * _THREADED))
            if failures and not (yield from self._passes_on_one_thread(iterations * trial.threads)):
                break
            self.counts.add(_described(trial), failures, _THREADED)
            if failures:
                return (yield from self._fewest_threads(trial))
        else:
            return None
        trial = self._as_recorded  # only fresh workers can tell
        if not (yield from self._try(_described(trial), trial, _CONTROL)):
            return None
        self.likeliest = Conclusion("threads", trial)
        return (yield from self._alone(_CONTROL)) or (yield from self._fewest_threads(trial))

    def _fewest_threads(self, trial: Trial) -> Asking[Conclusion]:
        self.likeliest = Conclusion("threads", trial)
        if self._case.may_be_sharing:
            yield from self._try(OWN_FIXTURES, trial._replace(own_fixtures=True), _CONFIRM)
        for threads in (count for count in (2, 3, 4, 6, 8, 16, 32) if count < trial.threads):
            fewer = trial._replace(threads=threads)
            if (yield from self._try(_described(fewer), fewer, _THREADED)):
                return Conclusion("threads", fewer)
        return self.likeliest

    def _order(self) -> Asking[Conclusion | None]:
        earlier, before = self._case.earlier, self.likeliest
        trial = Trial(self._case.group_threads, self._case.iterations, earlier)
        if not earlier or not (yield from self._try(_AFTER_ALL, trial, 1)):
            return None
        self.likeliest = Conclusion("order", trial, earlier)
        culprits = yield from _bisect(earlier, lambda some: trial._replace(after=some))
        shortest = trial._replace(after=culprits)
        yield from self._try(_AFTER_CULPRITS, shortest, 3)
        if self.counts.always_failed(_AFTER_CULPRITS):
            self.likeliest = Conclusion("order", shortest, culprits)
            if trial.threads == 1:
                return self.likeliest
            label, unthreaded = "after the culprits, on one thread", shortest._replace(threads=1)
            failures = yield from self._try(label, unthreaded, _CONFIRM)
            return self.likeliest._replace(culprits_race=not failures)
        # The search was misled by chance. It is still the order if the whole of it always fails.
        yield from self._try(_AFTER_ALL, trial, 3)
        if self.counts.always_failed(_AFTER_ALL):
            return self.likeliest
        self.likeliest = before if before.cause == "threads" else Conclusion("flaky")
        return None

    def _load(self) -> Asking[Conclusion | None]:
        if not self._case.has_neighbours:
            return None
        trial = self._as_recorded._replace(company="neighbours")
        if (yield from self._try("beside the tests that ran beside it", trial, 3)):
            return Conclusion("load", trial)
        trial = trial._replace(company="everything")
        if (yield from self._try("in its whole run again", trial, 1)):
            return Conclusion("load", trial)
        return None

    def _is_dependable(self, conclusion: Conclusion) -> bool:
        """Whether one trial tells a good environment from a bad one."""
        if conclusion.cause == "threads":
            return self.counts.always_failed(_described(conclusion.shown_by))
        return conclusion.cause in ("always", "order")

    def _dependency(self, trial: Trial) -> Asking[Conclusion | None]:
        if (yield from self._try(_OLD_PACKAGES, trial._replace(bumps=()), _CONFIRM)):
            return None
        self.likeliest = Conclusion("dependency", trial, self._case.bumps)
        culprits = yield from _bisect(self._case.bumps, lambda some: trial._replace(bumps=some))
        label = "with only the culprits changed"
        yield from self._try(label, trial._replace(bumps=culprits), _CONFIRM)
        if not self.counts.always_failed(label):
            return self.likeliest
        return Conclusion("dependency", trial, culprits)


def _bisect(
    suspects: Sequence[str], trial_with: Callable[[tuple[str, ...]], Trial]
) -> Asking[tuple[str, ...]]:
    """Find the fewest suspects that still make the test fail, given that all of them do.

    Bisect for the shortest prefix that fails. Its last suspect is needed: keep that one, and
    search again among those before it.
    """
    needed: tuple[str, ...] = ()
    while suspects:
        passes, fails = 0, len(suspects)  # lengths of prefixes, each with `needed` after it
        while fails - passes > 1:
            middle = (passes + fails) // 2
            [failed] = yield [trial_with((*suspects[:middle], *needed))]
            passes, fails = (passes, middle) if failed else (middle, fails)
        needed, suspects = (suspects[fails - 1], *needed), suspects[: fails - 1]
        if suspects and (yield [trial_with(needed)]) == [True]:
            break
    return needed
