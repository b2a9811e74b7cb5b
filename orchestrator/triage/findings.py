"""What triage found for each failure, as fields for `--json` and as text for the terminal."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from orchestrator.files import shell_words
from orchestrator.protocol.outcomes import RaceOwner
from orchestrator.record.causes import Failure, grouped
from orchestrator.reports.common import first_few
from orchestrator.triage import survey
from orchestrator.triage.inquiry import CauseName, Conclusion

_REPEATS_TO_SHOW = {"flaky": 20, "threads": 5, "load": 3}


class Finding(NamedTuple):
    """One failure's cause and the evidence for it, as `--json` prints them."""

    cell: str
    test: str
    cause: CauseName
    culprits: tuple[str, ...]  # earlier tests, tests beside it, or packages
    counts: dict[str, dict[str, int]]  # by experiment: `failed` of `trials`
    command: str
    group: str
    follows: str | None = None
    fewest_threads: int | None = None
    shared_fixtures: tuple[str, ...] = ()
    like: str | None = None  # the test of its cluster that was tried in its place
    note: str | None = None
    passes_with_own_fixtures: bool = False
    culprits_race: bool = False  # the earlier tests do their harm only when they have copies
    versions: dict[str, dict[str, str | None]] | None = None  # `old` and `new` of each package
    # For the cause `threads`.
    owner: RaceOwner | None = None
    file: str | None = None  # where a copy was held, or crashed
    line: int | None = None
    state: tuple[str, ...] = ()  # what the copies share
    crashes: bool = False

    @property
    def whose_race(self) -> str:
        """One line for the terminal, and for the comment beside an entry of the matrix."""
        state = " and ".join(self.state[:2])
        place = f" at {self.file}:{self.line}" if self.file else ""
        text = {
            "library": f"the library races{place}" + (f", on {state}" if state else ""),
            "test": f"the copies share {state or 'objects'}, of the test's own",
            "process": f"the copies share {state or 'a setting'}, of the whole process",
        }.get(self.owner or "", "the race may be a real bug")
        return f"CRASHES with copies: {text}" if self.crashes else text


def command_for(report: str, failure: Failure, conclusion: Conclusion) -> str:
    cause, trial = conclusion.cause, conclusion.shown_by
    words = ["orchestrator", "repro", report, failure.cell["id"]]
    if cause != "load":
        words.append(f"--test={failure.test['id']}")
    if 0 < len(trial.after) <= 10:
        words += [f"--after={culprit}" for culprit in trial.after]
    if cause in ("always", "imports", "flaky", "threads", "dependency") and not trial.after:
        words += ["--alone", f"--threads={trial.threads}"]
        if trial.iterations > 1:
            words.append(f"--iterations={trial.iterations}")
    if cause in _REPEATS_TO_SHOW:
        words.append(f"--repeat={_REPEATS_TO_SHOW[cause]}")
    return shell_words(words)


_MEANINGS: dict[CauseName, str] = {
    "always": "fails alone on one thread",
    "threads": "passes alone and fails with copies",
    "order": "passes alone and fails after earlier tests",
    "imports": "fails alone, and passes once the other test modules are imported",
    "load": "fails only beside other workers",
    "flaky": "fails at times, with no cause that the trials could find",
    "dependency": "passes with the packages of the green run",
    "unreproduced": "did not fail again",
}
_IN_BULK = (survey.ONE_THREAD, survey.OWN_FIXTURES, survey.AS_RECORDED)
_MOST_NAMED = 5


def paragraphs(findings: Sequence[Finding]) -> Iterator[str]:
    """One paragraph for each cluster."""
    clusters: list[list[Finding]] = []
    for finding in findings:
        if finding.like is None:
            clusters.append([])
        clusters[-1].append(finding)
    for cluster in clusters:
        yield "\n  ".join(_lines(cluster)) + "\n"


def _lines(cluster: list[Finding]) -> Iterator[str]:
    tried, *alike = cluster
    yield f"{tried.test} in {tried.cell}" + (f", and {len(alike)} like it" if alike else "")
    yield f"{tried.cause}: {_MEANINGS[tried.cause]}"
    yield from filter(None, (tried.note, tried.follows))
    if tried.versions:
        for name, version in tried.versions.items():
            old, new = (version[side] or "not installed" for side in ("old", "new"))
            yield f"broken by: {name} {old} -> {new}"
    elif tried.culprits:
        relation = "beside" if tried.cause == "load" else "after"
        yield f"{relation}: {', '.join(tried.culprits[:10])}"
    if tried.culprits_race:
        yield "they do that harm only when they have copies"
    if tried.fewest_threads:
        yield f"fewest threads: {tried.fewest_threads}"
    if tried.cause == "threads":
        owners = grouped((finding.whose_race, finding) for finding in cluster)
        for text, owned in sorted(owners.items(), key=lambda pair: pair[1][0].owner != "library"):
            yield f"{text} ({first_few([finding.test for finding in owned], 1)})" if alike else text
        yield f"fixtures that the copies share: {', '.join(tried.shared_fixtures) or 'none'}"
    if tried.passes_with_own_fixtures:
        yield 'it passes with fixtures = "per-thread"'
    distinct = {finding.test: finding for finding in cluster}.values()
    for label in _IN_BULK:
        if counts := [finding.counts[label] for finding in distinct if label in finding.counts]:
            total = sum(map(Counter, counts), Counter[str]())
            yield f"failed {total['failed']} of {total['trials']} {label}"
    for label, count in tried.counts.items():
        if label not in _IN_BULK:
            yield f"failed {count['failed']} of {count['trials']} {label}"
    for other in alike[:_MOST_NAMED]:
        yield f"like it: {other.test} in {other.cell}"
    if len(alike) > _MOST_NAMED:
        yield f"and {len(alike) - _MOST_NAMED} more, which --json lists"
    yield tried.command
