"""Decide what to blame for a worker's death or hang, and put it into words."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from orchestrator.protocol.messages import Activity, unreachable
from orchestrator.protocol.outcomes import FAILING, Outcome, Result
from orchestrator.runner.core.events import Reported, WorkerExited

# What a worker has said that it begins, or "launch" before its first event and "idle" in between.
Doing = Activity | Literal["launch", "idle"]

# Frames of pytest and the worker, in Python and C, make up most of a stack and explain nothing.
_OWN_FRAMES = re.compile(
    r'^  (File ".*[/\\](_pytest|pluggy|pytest_run_parallel|orchestrator[/\\]worker)[/\\]'
    r'|Binary file ".*[/\\](lib)?python[^/\\]*",).*\n',
    re.MULTILINE,
)
_ABORTED = "Fatal Python error: Aborted\n"  # heads the stacks that we take from a command


def without_own_frames(stacks: str) -> str:
    return _OWN_FRAMES.sub("", stacks).strip()


class Blame(NamedTuple):
    """What an abnormal end is put down to."""

    target: Literal["test", "teardown", "import", "start", "shutdown"]
    result: Result
    tries: int  # for an import or a start: how many deaths to accept before giving up


def blame(doing: Doing, end: WorkerExited, timeout: str | None, failures: str, who: str) -> Blame:
    """Blame a worker's abnormal end on what it was doing.

    `timeout` describes the limit that was passed; `failures` is what the test had reported.
    """
    why = timeout or end.status.text
    log = without_own_frames(end.log)
    if end.report and doing == "test":
        why, log = timeout or end.report.headline, f"{end.report.text}\n\n{log}"
    was_killed = not timeout and end.status.kind == "killed"
    if timeout and log:
        log = f"{why}; the stacks were:\n{log}"
    elif was_killed:
        log = f"Killed from outside, most often by the kernel for want of memory.\n{log}"
    result = Result(outcome="timeout" if timeout else "crashed", threads=1, seconds=0, message=why)
    if details := (failures + log).strip():
        result["details"] = details
    if end.output:
        result["output"] = end.output
    # A kill from outside says nothing about the work, so it earns more tries.
    tries = 1 if timeout else 8 if was_killed else 2
    match doing:
        case "test":
            return Blame("test", result, tries)
        case "teardown":
            result["message"] += " in the teardown of a shared fixture"
            return Blame("teardown", result, tries)
        case "import":
            result["message"] += " while importing"
            return Blame("import", result, tries)
        case "shutdown":
            return Blame("shutdown", _of_no_test(result, who, "at shutdown"), tries)
        case "idle":
            return Blame("start", _of_no_test(result, who, "between tests"), tries)
        case "launch" | "start-up":
            # pytest gave up by itself, as on a conftest that does not import, and would again.
            is_certain = not timeout and end.status.kind == "error"
            return Blame(
                "start", _of_no_test(result, who, "at start-up"), 1 if is_certain else tries
            )
        case _:
            unreachable(doing)


def _of_no_test(result: Result, who: str, when: str) -> Result:
    """Word a death or hang that no test is to blame for, with pytest's last error as its cause."""
    details = "\n".join(filter(None, (result.get("output"), result.get("details"))))
    cause = next((line for line in reversed(details.splitlines()) if line[:2] == "E "), "")
    verb = "hung" if result["outcome"] == "timeout" else "died"
    message = f"{who} {verb} {when}: {cause[1:].strip() or result['message']}"
    return {**result, "message": message, "details": details}


def judge_command(end: WorkerExited, timeout: str | None) -> Result:
    """The result of a `command` itself. A failing exit code is left to its tests, if one failed."""
    tests, flaws = end.reported or Reported({}, ())
    kind, why, log = end.status.kind, end.status.text, end.log.strip()
    outcomes = {test["outcome"] for test in tests.values()}
    outcome: Outcome = "failed"
    if end.report:
        why, log = timeout or end.report.headline, f"{end.report.text}\n\n{log}"
    elif timeout:
        outcome, why = "timeout", timeout
        log = _OWN_FRAMES.sub("", log).replace(_ABORTED, "\nOne of its processes was here:")
    elif kind in ("crash", "killed"):
        outcome = "crashed"
    elif flaws:
        why = f"{flaws[0]} ({why})"
    elif kind == "success" or (kind == "error" and outcomes & FAILING):
        outcome = "skipped" if outcomes == {"skipped"} else "passed"
        return Result(outcome=outcome, threads=1, seconds=0, message="")
    elif tests:
        why += ", though no test failed"
    result = Result(outcome=outcome, threads=1, seconds=0, message=why)
    if details := "\n".join([*flaws, log]).strip():
        result["details"] = details
    return result


def left_behind(who: str, strays: Sequence[str]) -> str:
    return f"{who} left processes behind, which were ended: {'; '.join(strays[:5])}"
