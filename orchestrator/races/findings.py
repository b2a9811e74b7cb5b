"""Put a race into words, and into an entry of the record."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from orchestrator.files import shell_words
from orchestrator.matrix.model import XfailRule
from orchestrator.protocol import selectors
from orchestrator.protocol.outcomes import Race
from orchestrator.protocol.trials import Held, Trial
from orchestrator.races.hunt import Found
from orchestrator.races.judging import Verdict, error_of
from orchestrator.record.types import Test
from orchestrator.reports.common import first_few
from orchestrator.runner.core.blame import without_own_frames
from orchestrator.runner.job import Job

_WHOSE = {
    "library": "",
    "test": "the test's own ",
    "process": "the process's ",
    "unknown": "unconfirmed ",
}
_WHY = {
    "test": "The test fails even where each of its calls into the library runs whole.",
    "process": "The test counts on something that all threads of a process share.",
    "unknown": "It did not show each time that the trial was repeated.",
}
_MOMENTS = {
    "line": "before this line",
    "write": "before the write on this line",
    "inside": "within the call on this line, which is Python code and so not atomic",
}
_MOST_STATEMENTS = 8


def title(verdict: Verdict) -> str:
    """One line without line numbers, so that an `[[xfail]]` rule outlasts an edit."""
    suspect, place = verdict.suspect, verdict.place
    is_of_module = suspect.trial.method == "share" and "raised_at" not in suspect.outcome
    where = place.function if is_of_module else f"{place.function} of {place.file}"
    kind = {"interleaving": "race", "sanitizer": "sanitizer's report"}.get(
        suspect.kind, suspect.kind
    )
    state = f", on {' and '.join(verdict.state[:3])}" if verdict.state else ""
    return f"{_WHOSE[verdict.owner]}{kind} in {where}{state}"


def in_the_project(file: str, root: Path) -> str:
    """The source that an installed file was built from, where the project has one."""
    return f"src/{file}" if not (root / file).exists() and (root / "src" / file).exists() else file


def _stack(held: Held) -> Iterator[str]:
    for file, line, function, source in held["stack"][:6]:
        yield f"  {file}:{line} in {function}: {source}"


def _story(found: Found) -> Iterator[str]:
    verdict = found.verdict
    trial, outcome = verdict.suspect.trial, verdict.suspect.outcome
    if trial.method == "pause":
        yield f"A thread of {trial.test} was held {_MOMENTS[trial.hold.at]}:"
        yield from _stack(outcome["held"])
        other = "a copy of that test" if trial.other == trial.test else trial.other
        if "other_held" in outcome:
            yield f"Meanwhile {other} ran up to here, and then the first went on:"
            yield from _stack(outcome["other_held"])
        else:
            yield f"Meanwhile {other} ran until it ended or was blocked."
        if verdict.state:
            yield f"They share {', '.join(verdict.state)}."
        elif verdict.owner == "process":
            yield "What they share is not a Python object: perhaps a setting of a C library."
    else:
        yield f"{trial.threads} threads repeated these statements of {trial.test} on its objects:"
        numbers = list(dict.fromkeys([*verdict.suspect.statements, *outcome["running"]]))
        for file, line, _, source in map(
            outcome["statements"].__getitem__, numbers[:_MOST_STATEMENTS]
        ):
            yield f"  {file}:{line}: " + source.replace("\n", "\n    ")
        if len(numbers) > _MOST_STATEMENTS:
            yield f"  and {len(numbers) - _MOST_STATEMENTS} more"
    yield f"Result: {error_of(outcome)}"
    yield _WHY.get(verdict.owner, "One thread alone does not show it.")
    if others := list(found.functions)[1:]:
        yield f"It also shows in {first_few(others, 3)}."
    evidence = outcome.get("report") or outcome.get("details") or outcome.get("stacks", "")
    yield f"\n{without_own_frames(evidence)}".rstrip()


def command_for(job: Job, group: str, trial: Trial) -> str:
    usual = Trial._field_defaults
    fields = {name: value for name, value in trial._asdict().items() if value != usual.get(name)}
    replay = json.dumps({**fields, "hash_seed": job.hash_seed}, separators=(",", ":"))
    words = ["orchestrator", "races", job.cell.id, f"--group={group}", f"--replay={replay}"]
    return shell_words([*words, *(["--", *job.pytest_args] if job.pytest_args else [])])


def entry_of(found: Found, job: Job, group: str, root: Path, rules: Sequence[XfailRule]) -> Test:
    """A race as an entry. Only one of the library's that no rule expects is a failure."""
    verdict, message = found.verdict, title(found.verdict)
    trial, (file, line, _) = verdict.suspect.trial, verdict.place
    file = in_the_project(file, root)
    entry = Test(
        id=f"races::{verdict.suspect.kind} at {file}:{line}",
        group=group,
        outcome="xfailed",
        threads=trial.threads if trial.method == "share" else 2,
        seconds=0,
        message=message,
        details="\n".join(_story(found)),
        race=Race(
            kind=verdict.suspect.kind,
            owner=verdict.owner,
            file=file,
            line=line,
            test=trial.test,
            cell=job.cell.id,
            command=command_for(job, group, trial),
        ),
    )
    if verdict.owner == "library":
        for rule in rules:
            is_here = any(selectors.takes(path, trial.test) for path in rule.paths or ["."])
            if is_here and re.search(rule.error, message):
                return {**entry, "xfail_rule": rule.reason}
        entry["outcome"] = "failed"
    return entry
