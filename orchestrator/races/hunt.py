"""Spend a group's time on rounds of trials, and check each that goes wrong."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any

from orchestrator.protocol.ids import function_of
from orchestrator.protocol.trials import Outcome, Trial
from orchestrator.races import judging
from orchestrator.races.judging import Suspect, Verdict
from orchestrator.races.planning import Planner
from orchestrator.races.rounds import Rounds
from orchestrator.record.types import Search

_FIRST_ROUND, _LONGEST_ROUND = 2, 12  # seconds, unless workers take long to start
_FRESH_TRIALS = 3  # in a round, for each place that a worker has
_MOST_CHECKED_AT_ONCE = 12
_MOST_DOUBTS = 3  # at one place, of failures that do not repeat


class Found:
    """One race, and the functions of all tests that show it."""

    def __init__(self, verdict: Verdict, keys: set[Hashable]) -> None:
        self.verdict, self.keys = verdict, keys
        self.functions = {function_of(verdict.suspect.trial.test): None}


class Hunt:
    """With `each_test`, a race is found anew for each test whose copies show it."""

    def __init__(
        self, root: Path, rounds: Rounds, tests: Sequence[str], each_test: bool = False
    ) -> None:
        self._root, self._rounds, self._each_test = root, rounds, each_test
        self._tests = tests
        self._suspects: list[Suspect] = []
        self._held: set[tuple[str, int]] = set()
        self._shared: set[str] = set()
        self._paused: set[str] = set()
        self.voided: dict[str, str] = {}  # tests of which a pause said nothing, with the reason
        self.files: dict[str, list[str]] = {}  # that a test which was left out would change
        self.planner = Planner(tests, each_test, has_run_states=sys.platform == "linux")
        self.found: list[Found] = []

    @property
    def was_interrupted(self) -> bool:
        return self._rounds.was_interrupted

    def go_on(self, deadline: float, after_round: Callable[[], None] = lambda: None) -> None:
        """Try until the deadline, or until all is tried. What went wrong is checked in any case."""
        rounds, length = self._rounds, float(_FIRST_ROUND)
        while not rounds.was_interrupted:
            seconds = min(
                max(length, 6 * rounds.overhead), deadline - time.monotonic() - rounds.overhead
            )
            length = min(2 * length, _LONGEST_ROUND)
            if seconds > 0 or not self.planner.trials:
                trials = self.planner.take(max(seconds, 0.1) * rounds.workers)
                if not trials:
                    return
                # With no fork, each trial pays for a start, and none is passed over for time.
                count = len(trials) if rounds.may_fork else _FRESH_TRIALS * rounds.workers
                self.planner.put_back([*self.run(trials[:count], seconds), *trials[count:]])
            self.check_suspects()
            after_round()
            if seconds <= 0:
                return

    def run(self, trials: Sequence[Trial], seconds: float) -> list[Trial]:
        """Run trials and take in their outcomes. Returns those for which there was no time."""
        outcomes = self._rounds.run(trials, seconds)
        for number, outcome in outcomes.items():
            if outcome.get("ended") or not self.was_interrupted:
                self._hear(trials[number], outcome)
        return [trial for number, trial in enumerate(trials) if number not in outcomes]

    def _hear(self, trial: Trial, outcome: Outcome) -> None:
        planner, kind = self.planner, judging.symptom(trial, outcome)
        planner.hear(trial, outcome)
        if trial.method == "survey":
            if kind or "void" in outcome or not outcome.get("ended"):
                why = f"it fails when it is merely run twice: {judging.error_of(outcome)}"
                planner.left_out[trial.test] = outcome.get("void", why)
                self.files[trial.test] = outcome.get("files", [])
            else:
                planner.hear_survey(trial.test, outcome)
            return
        if "held" in outcome and "void" in outcome:
            self.voided[trial.test] = outcome["void"]
        elif "held" in outcome:
            self._held.add((trial.hold.file, trial.hold.line))
            self._paused.add(trial.test)
        elif "running" in outcome:
            self._shared.add(trial.test)
        else:  # it never came to a second thread
            return
        if kind:
            state = planner.state_at(trial.hold, trial.test)
            survey = planner.surveys[trial.test]
            self._suspects.append(Suspect(trial, outcome, kind, survey, state, str(self._root)))

    def _keys(self, suspect: Suspect) -> set[Hashable]:
        """Two trials that have a key in common show the same race."""
        function, place = function_of(suspect.trial.test), suspect.place
        if self._each_test:
            return {function}
        if suspect.trial.method == "share":
            return {(suspect.kind, place.file * ("raised_at" in suspect.outcome), place.function)}
        raised_at: tuple[Any, ...] = tuple(suspect.outcome.get("raised_at", ()))
        keys: set[Hashable] = {(function, raised_at), *suspect.state}
        if not suspect.state:
            keys.add(place[::2])
        if raised_at and suspect.survey["zones"].get(raised_at[0]) == "library":
            keys.add((place[::2], raised_at))
        return keys

    def _known_as(self, suspect: Suspect) -> Found | None:
        keys = self._keys(suspect)
        # A line that touches no state of its own may lie within the race of any of its callers.
        callers = [] if suspect.state or suspect.trial.method == "share" else suspect.frames
        within = {place[::2] for place in callers if not self._each_test}
        alike = [
            found
            for found in self.found
            if found.keys & keys
            or (found.verdict.owner == "library" and found.verdict.suspect.place[::2] in within)
        ]
        sure = [found for found in alike if found.verdict.owner != "unknown"]
        return next(iter(sure or alike[_MOST_DOUBTS - 1 :]), None)

    def _is_open(self, suspect: Suspect) -> bool:
        trial, planner = suspect.trial, self.planner
        if found := self._known_as(suspect):
            found.functions[function_of(trial.test)] = None
            if trial.method == "pause" and suspect.place[::2] == found.verdict.suspect.place[::2]:
                planner.retired.add(suspect.place[:2])
            return False
        if trial.method == "share":
            return function_of(trial.test) not in planner.unsharable
        return planner.retired.isdisjoint([function_of(trial.test), (trial.test, trial.other)])

    def check_suspects(self) -> None:
        while not self.was_interrupted and (chosen := self._next_suspects()):
            checks = [judging.checks(suspect) for suspect in chosen]
            trials = [trial for named in checks for trial in named.values()]
            outcomes: dict[int, Outcome] = {}
            while left := [number for number in range(len(trials)) if number not in outcomes]:
                ran = self._rounds.run([trials[number] for number in left], 3600)
                if self.was_interrupted:
                    return
                outcomes.update((left[place], outcome) for place, outcome in ran.items())
            in_order = (outcomes[number] for number in range(len(trials)))
            for suspect, named in zip(chosen, checks, strict=True):
                self._suspects.remove(suspect)
                self._settle(
                    suspect, judging.judge(suspect, {name: next(in_order) for name in named})
                )

    def _next_suspects(self) -> list[Suspect]:
        """Some that cannot be the same race. Those whose state has a name go first."""
        self._suspects = sorted(
            filter(self._is_open, self._suspects), key=lambda suspect: not suspect.state
        )
        chosen, taken = [], set[Hashable]()
        for suspect in self._suspects:
            keys = {*self._keys(suspect), function_of(suspect.trial.test)}
            if taken.isdisjoint(keys):
                chosen.append(suspect)
            taken |= keys
        return chosen[:_MOST_CHECKED_AT_ONCE]

    def _settle(self, suspect: Suspect, verdict: Verdict | None) -> None:
        trial, planner = suspect.trial, self.planner
        function, keys = function_of(trial.test), self._keys(suspect)
        if not verdict:
            if trial.method == "share":
                planner.unsharable.add(function)
            else:
                planner.retired.add(
                    function if trial.other == trial.test else (trial.test, trial.other)
                )
            return
        if verdict.owner in ("test", "process"):
            # Its place says nothing about the library, where another test may yet show a race.
            planner.retired.add(function)
            keys = {
                function,
                *((verdict.owner, state) for state in verdict.state if not self._each_test),
            }
        elif verdict.owner == "library":
            keys |= self._keys(verdict.suspect)
            planner.retired.add(function if self._each_test else suspect.place[:2])
        if verdict.owner != "unknown":
            self.found = [
                old for old in self.found if old.verdict.owner != "unknown" or not old.keys & keys
            ]
            if same := next((found for found in self.found if found.keys & keys), None):
                same.functions[function] = None
                return
        self.found.append(Found(verdict, keys))

    @property
    def has_met(self) -> bool:
        """Whether any trial has come as far as a second thread."""
        return bool(self._held or self._shared)

    def has_tried_all_of(self, test: str) -> bool:
        waiting = self.planner.waiting["pause"]
        is_waiting = any(function_of(trial.test) == function_of(test) for trial in waiting)
        is_whole = test in self._paused and test not in self.voided and not is_waiting
        return is_whole and self.planner.has_planned_all_for(test)

    def search(self) -> Search:
        """How much has been tried."""
        surveys = self.planner.surveys.values()
        lines = {
            (file, line)
            for survey in surveys
            for file, numbers in survey["lines"].items()
            if survey["zones"][file] == "library"
            for line in numbers
        }
        return Search(
            tests=len(self._tests),
            tried=len(surveys),
            left_out=len(self.planner.left_out),
            lines=len(lines),
            held=len(lines & self._held),
            pauses=self.planner.trials["pause"],
            shared=len(self._shared),
        )
