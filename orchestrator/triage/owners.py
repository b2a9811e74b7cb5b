"""Say whose race each failure with copies is, by pausing one copy while another runs."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence

from orchestrator.protocol.ids import TestId, function_of
from orchestrator.races.findings import in_the_project
from orchestrator.races.judging import Verdict
from orchestrator.record.causes import frames, grouped
from orchestrator.record.types import Record, Test
from orchestrator.triage.findings import Finding
from orchestrator.triage.trials import TrialRunner

_LEAST_SECONDS, _SECONDS_A_FUNCTION = 30, 2


def with_owners(
    findings: Sequence[Finding], record: Record, runner: TrialRunner, seconds: float
) -> Iterator[Finding]:
    """The same findings. A race that no trial has explained within `seconds` stays `unknown`."""
    cells = {cell["id"]: cell for cell in record["cells"]}
    tests = {(name, test["id"]): test for name, cell in cells.items() for test in cell["tests"]}
    first: dict[str, Finding] = {}  # of each function
    for finding in findings:
        if finding.cause == "threads" and TestId.parse(finding.test).name:
            first.setdefault(function_of(finding.test), finding)
    seconds = min(seconds, _LEAST_SECONDS + _SECONDS_A_FUNCTION * len(first))
    deadline, left = time.monotonic() + seconds, len(first)
    verdicts: dict[str, Verdict] = {}
    files: dict[str, list[str]] = {}
    for (name, group), own in grouped(((f.cell, f.group), f.test) for f in first.values()).items():
        share, left = (deadline - time.monotonic()) * len(own) / left, left - len(own)
        if hunt := share > 0 and runner.pause_copies(cells[name], group, own, share):
            files.update((function_of(test), names) for test, names in hunt.files.items())
            for found in hunt.found:
                if found.verdict.owner != "unknown":
                    verdicts.update(dict.fromkeys(found.functions, found.verdict))
    for finding in findings:
        if finding.cause == "threads":
            verdict = verdicts.get(function_of(finding.test))
            finding = _owned(finding, verdict, tests.get((finding.cell, finding.test)))
            if finding.owner == "unknown" and (names := files.get(function_of(finding.test))):
                finding = finding._replace(owner="process", state=(names[-1],))
            if finding.file:
                finding = finding._replace(file=in_the_project(finding.file, runner.root))
        yield finding


def _owned(finding: Finding, verdict: Verdict | None, test: Test | None) -> Finding:
    if test and test["outcome"] == "crashed":
        finding = finding._replace(crashes=True)
    if verdict and (verdict.owner == "library" or not finding.passes_with_own_fixtures):
        finding = finding._replace(passes_with_own_fixtures=False)
        file, line, _ = verdict.place
        return finding._replace(owner=verdict.owner, file=file, line=line, state=(*verdict.state,))
    if finding.crashes:  # fixtures of their own would only keep the copies from meeting
        file, line, _ = [("", 0, ""), *(frames(test) if test else ())][-1]
        finding = finding._replace(file=file or None, line=line or None)
        return finding._replace(owner="library", passes_with_own_fixtures=False)
    if finding.passes_with_own_fixtures:
        return finding._replace(owner="test", state=finding.shared_fixtures)
    return finding._replace(owner="unknown")
