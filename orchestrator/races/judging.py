"""Decide whether a trial that went wrong shows a race, and whose, by repeats and controls."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from orchestrator.protocol.outcomes import RaceKind, RaceOwner
from orchestrator.protocol.trials import Outcome, Stop, Trial, label

_SURE_PATIENCE = 0.25  # seconds more, so that a repeat never takes a slow thread for a blocked one
# Threads that crash at the same moment each write their words, into one line.
_FATAL = re.compile(r"^(?:Fatal Python error: |Windows fatal exception: )+(.+?)\1*$", re.MULTILINE)
_FRAME = re.compile(r'^ +File "(.+?)", line (\d+) in (\S+)', re.MULTILINE)


class Place(NamedTuple):
    file: str
    line: int
    function: str


class Suspect(NamedTuple):
    """A trial that went wrong, and what the surveys say about it."""

    trial: Trial
    outcome: Outcome
    kind: RaceKind
    survey: Outcome  # of its test
    state: Sequence[str]  # that is touched where the thread was held
    root: str

    @property
    def frames(self) -> list[Place]:
        """Where the thread was held, or where sharing went wrong, from the inside out."""
        if "held" in self.outcome:
            return [Place(*frame[:3]) for frame in self.outcome["held"]["stack"]]
        if "raised_at" in self.outcome:
            return [Place(*self.outcome["raised_at"])]
        stacks = self.outcome.get("stacks", "").rpartition("Current thread 0x")[2]
        found = (
            Place(label(path, self.root), int(n), name) for path, n, name in _FRAME.findall(stacks)
        )
        known = {*self.survey["zones"], *(file for file, *_ in self.outcome.get("statements", ()))}
        return [place for place in found if place.file in known]

    @property
    def statements(self) -> list[int]:
        """The statements that a thread was in as it went wrong, or else all that were running."""
        places = {place[:2] for place in self.frames}
        running = self.outcome.get("running", [])
        found = [n for n in running if tuple(self.outcome["statements"][n][:2]) in places]
        return found or running

    @property
    def place(self) -> Place:
        if self.trial.method == "pause" or "raised_at" in self.outcome:
            return self.frames[0]
        # Corrupt memory crashes anywhere, so the place is a whole file, or the objects' module.
        file, line, module, _ = self.outcome["statements"][self.statements[0]]
        file, line = self.frames[0][:2] if self.frames else (file, line)
        return Place(file, line, file if self.survey["zones"].get(file) == "library" else module)

    @property
    def is_in_library(self) -> bool:
        return self.trial.method == "share" or self.survey["zones"].get(self.place.file) != "suite"


class Verdict(NamedTuple):
    """Whose race it is, and the trial that shows it best."""

    owner: RaceOwner
    suspect: Suspect
    state: Sequence[str]

    @property
    def place(self) -> Place:
        """For a race that is the suite's doing, the library's line would only mislead."""
        suspect, is_suites = self.suspect, self.owner in ("test", "process")
        in_suite = (at for at in suspect.frames if suspect.survey["zones"].get(at.file) == "suite")
        return next(in_suite, suspect.place) if is_suites else suspect.place


def symptom(trial: Trial, outcome: Outcome) -> RaceKind | None:
    if "void" in outcome:
        return None
    if "report" in outcome:
        return "sanitizer"
    if "error" in outcome:
        return "crash" if trial.method == "share" else "interleaving"
    if outcome.get("ended"):
        return None
    stacks = outcome.get("stacks", "")
    if "Timeout (" in stacks:  # from faulthandler, which may itself crash as it reads the stacks
        return "deadlock"
    return "crash" if outcome.keys() & {"signal", "exit_code"} or _FATAL.search(stacks) else None


def error_of(outcome: Outcome) -> str:
    stacks, otherwise = outcome.get("stacks", ""), "no thread gets any further"
    if "exit_code" in outcome and "Timeout (" not in stacks:
        otherwise = f"the process exits with {outcome['exit_code']}"
    fatal = _FATAL.search(stacks)
    return outcome.get("error") or (fatal[1] if fatal else outcome.get("signal", otherwise))


def checks(suspect: Suspect) -> dict[str, Trial]:
    """The trials that `judge` needs, by name."""
    trial, outcome = suspect.trial, suspect.outcome
    if trial.method == "share":
        found = {}
        for only in (suspect.statements, outcome["running"], trial.only):
            longer = trial._replace(only=tuple(only), seconds=1)
            found[f"again {longer.only}"] = longer
            found[f"control {longer.only}"] = longer._replace(threads=1, seconds=1.5)
        return found
    trial = trial._replace(patience=max(_SURE_PATIENCE, trial.patience))
    found = {"again": trial, "once more": trial}
    found["in order"] = trial._replace(until=Stop("start"), wait=outcome.get("held_for", 0))
    found["in reverse"] = trial._replace(hold=Stop("start"), until=Stop("end"))
    if suspect.is_in_library:
        # The same meeting, but with each call into the library whole.
        call, until = outcome["held"]["call"], trial.until
        if "other_held" in outcome:
            until = Stop("return", nth=outcome["other_held"]["call"])
        elif until.at != "end":
            until = until._replace(at="after")
        found["before the call"] = trial._replace(hold=Stop("call", nth=call), until=until)
        found["after the call"] = trial._replace(hold=Stop("return", nth=call), until=until)
        found["beside the other's own code"] = trial._replace(until=Stop("call"))
    return found


def judge(suspect: Suspect, outcomes: Mapping[str, Outcome]) -> Verdict | None:
    """None if it is no race: one thread shows it too, or the order of whole tests does."""
    trials = checks(suspect)
    shown = {name: symptom(trials[name], outcome) for name, outcome in outcomes.items()}

    def is_clean(name: str) -> bool:
        # Statements that have become too slow to finish have still had their time.
        return not shown[name] and ("void" not in outcomes[name] or "running" in outcomes[name])

    if suspect.trial.method == "share":
        repeats = [name for name in trials if name.startswith("again")]
        for name in repeats:
            is_same = shown[name] == suspect.kind and "running" in outcomes[name]
            if is_same and is_clean(name.replace("again", "control")):
                return Verdict(
                    "library", suspect._replace(trial=trials[name], outcome=outcomes[name]), ()
                )
        if not all(is_clean(name.replace("again", "control")) for name in repeats):
            return None
        # A crash is certain however rare it is. Threads that only seemed stuck are not.
        longer = suspect._replace(trial=trials[repeats[-1]])
        return Verdict("unknown" if suspect.kind == "deadlock" else "library", longer, ())
    if not (is_clean("in order") and is_clean("in reverse")):
        return None
    suspect, survey = suspect._replace(trial=trials["again"]), suspect.survey
    # A mere exit may be one that a test meant to patch out.
    is_exit = suspect.kind == "crash" and "exit_code" in suspect.outcome
    is_certain = suspect.kind in ("crash", "sanitizer") and not is_exit
    if not shown["again"] == shown["once more"] == suspect.kind:
        return Verdict("library" if is_certain else "unknown", suspect, suspect.state)
    # A cache can hide from the controls that one copy's patch ends under the other's call.
    for file, function, state in survey["patched"]:
        if (file, function) == suspect.place[::2] and (is_exit or suspect.kind == "interleaving"):
            return Verdict("process", suspect, [state])
    changes = suspect.outcome["held"]["changes"]
    outside = ("before the call", "after the call", "beside the other's own code")
    is_outside = not suspect.is_in_library or any(map(shown.get, outside))
    # A change that the test's own callbacks run under is what the test has asked for.
    is_asked_for = not set(changes).isdisjoint(survey["changes"])
    if not (is_outside or is_asked_for) or is_certain:
        return Verdict("library", suspect, [*dict.fromkeys([*changes, *suspect.state])])
    written = [state for *_, deed, state in survey["touches"] if deed == "writes"]
    written = [*dict.fromkeys([*suspect.state, *written])]
    of_suite = [state for state in written if state in survey["suites_own"]]
    if of_suite and not is_asked_for:
        return Verdict("test", suspect, of_suite[:1])
    return Verdict("process", suspect, survey["changes"] or survey["files"][:1] or written[:1])
