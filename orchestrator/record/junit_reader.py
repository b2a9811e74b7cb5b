"""Read JUnit files: those that a command writes, and any that `diff` is to compare."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import cast
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from orchestrator.errors import UsageError
from orchestrator.protocol.messages import bounded
from orchestrator.protocol.outcomes import FAILING, Result
from orchestrator.record.causes import grouped
from orchestrator.record.migration import migrate
from orchestrator.record.types import FORMAT, OUTCOMES, Outcome, Problem, Record, Test, empty_cell
from orchestrator.record.verdicts import severity

Names = tuple[str, str]  # a case's `classname` and `name`

_OUR_PROBLEMS = "orchestrator"  # the class of the cases that stand for problems
_STREAMS = ("system-out", "system-err")
_THREADS = re.compile(r"\[\[PROPERTY\|threads=(\d{1,9})\]\]")


class NotJunit(Exception):
    """A file is not a whole JUnit report."""


def read_junit(path: Path, ids: dict[Names, str]) -> Record:
    """Read a JUnit file. Each of our suites is a cell; all others are one, named as the file."""
    record = Record(format=FORMAT, verdict="passed", cells=[])
    cases: dict[str, list[Element]] = {}
    try:
        suites = _suites(path)
    except NotJunit as flaw:
        advice = "write one with `pytest --junitxml`"
        raise UsageError(f"{path}: is not a JUnit file ({flaw}); {advice}") from None
    for suite in suites:
        name = suite.get("id") or suite.get("name", "")  # of the cell, in a file of ours
        is_ours = suite.find("properties/property[@name='verdict']") is not None
        if name == _OUR_PROBLEMS and not is_ours:
            record["problems"] = _problems(suite.findall("testcase"))
        else:
            cases.setdefault(name if is_ours else path.name, []).extend(suite.findall("testcase"))
    for name, alike in cases.items():
        cell = empty_cell(name, "passed")
        cell["tests"], cell["problems"] = _tests(alike, ids), _problems(alike)
        record["cells"].append(cell)
    migrate(record)  # JUnit has no place for the fields
    return record


def _suites(path: Path) -> list[Element]:
    try:
        elements = ElementTree.parse(path).iter()
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise NotJunit(str(error)) from None
    # Node's test runner puts the cases that have no suite straight into <testsuites>.
    suites = [
        node for node in elements if node.tag == "testsuite" or node.find("testcase") is not None
    ]
    if not suites:
        raise NotJunit("it has no <testsuite>")
    return suites


def finished_cases(path: Path) -> Iterator[Element]:
    """Yield a file's finished test cases. Then raise `NotJunit` if it shows that it lacks any."""
    suites = _suites(path)
    placed = [(suite.get("name"), case) for suite in suites for case in suite.findall("testcase")]
    for alike in grouped((names_of(case), (suite, case)) for suite, case in placed).values():
        if len({suite for suite, _ in alike}) > 1:  # Node's names leave out the `describe`
            for suite, case in alike:
                case.set("classname", ".".join(filter(None, (case.get("classname"), suite))))
    cases = [case for _, case in placed]
    yield from (case for case in cases if case.get("name"))
    if not all(case.get("name") for case in cases):  # as pytest writes one that was interrupted
        raise NotJunit("a test in it did not finish")
    counts = (suite.get(name, "") for suite in suites for name in ("failures", "errors"))
    if any(count.strip("0") for count in counts) and not any(
        case.find(tag) is not None for case in cases for tag in ("failure", "error")
    ):
        raise NotJunit("it counts a failure that none of its tests has")


def _is_problem(case: Element) -> bool:
    return case.get("classname") == _OUR_PROBLEMS and case.find("error") is not None


def _problems(cases: list[Element]) -> list[Problem]:
    return [
        Problem(kind="failed", message=case.get("name", "")) for case in cases if _is_problem(case)
    ]


def _tests(cases: list[Element], ids: dict[Names, str]) -> list[Test]:
    """One entry for each test. If its teardown failed too, the worse of its two cases counts."""
    tests = (_test(case, ids) for case in cases if not _is_problem(case))
    return [
        max(same, key=severity) for same in grouped((test["id"], test) for test in tests).values()
    ]


def _test(case: Element, ids: dict[Names, str]) -> Test:
    names = names_of(case)
    return cast(Test, {"id": ids.get(names) or _guessed_id(*names), "group": "", **result_of(case)})


def names_of(case: Element) -> Names:
    # Under --pyargs, pytest names a test by its whole path from the root, and we by its package.
    return case.get("classname", "").rpartition("site-packages.")[2], case.get("name", "")


def result_of(case: Element) -> Result:
    result = Result(outcome="passed", threads=_threads(case), seconds=_seconds(case), message="")
    if case.get("status") in ("notrun", "disabled"):  # GoogleTest's and CTest's words
        result["outcome"] = "skipped"
    for tag in ("failure", "error", "skipped"):
        if (element := case.find(tag)) is not None:
            result["outcome"], result["message"] = _outcome(element), _message(element)[:1000]
            break
    output = {tag: bounded(text) for tag in _STREAMS if (text := case.findtext(tag, "")).strip()}
    if output:
        result["junit_output"] = output
    if result["outcome"] in FAILING:
        texts = (
            child.text or child.get("message", "")
            for child in case
            if child.tag in ("failure", "error")
        )
        result["details"] = bounded("\n\n".join(texts))
        if output:
            result["output"] = "\n".join(output.values())
    if listed := case.findall("properties/property"):
        result["properties"] = [[node.get("name", ""), node.get("value", "")] for node in listed]
    return result


def _guessed_id(classname: str, name: str) -> str:
    """Make up an id for a test that the other side lacks. Classes start with a capital."""
    parts = (classname or name).split(".")
    end = next((at for at, part in enumerate(parts) if at and part[:1].isupper()), len(parts))
    return "::".join(["/".join(parts[:end]) + ".py", *parts[end:], *([name] if classname else [])])


def _outcome(element: Element) -> Outcome:
    if element.tag == "skipped":
        return "xfailed" if element.get("type") in ("pytest.xfail", "XFAIL") else "skipped"
    return "failed" if element.tag == "failure" else "error"


def _message(element: Element) -> str:
    """A case's message. For an error, take the exception, since pytest's message says little."""
    raised = re.findall(r"^E +(\S.*)", element.text or "", re.MULTILINE)
    if element.tag == "error" and raised:
        return str(raised[-1])
    kind, message = element.get("type", ""), element.get("message", "").partition("\n")[0]
    # unittest's reporters keep the exception's class apart from its text.
    is_apart = element.tag != "skipped" and kind not in OUTCOMES and not message.startswith(kind)
    return f"{kind}: {message}".removesuffix(": ") if is_apart else message


def _threads(case: Element) -> int:
    """A case's count of threads, or 0 where the file does not say."""
    listed = case.find("properties/property[@name='threads']")
    printed = _THREADS.search(case.findtext("system-out", ""))
    text = printed[1] if printed else "" if listed is None else listed.get("value", "")
    return int(text) if re.fullmatch("[0-9]{1,9}", text) else 0


def _seconds(case: Element) -> float:
    try:
        seconds = float(case.get("time", 0))
    except ValueError:
        return 0
    return seconds if 0 <= seconds < 1e9 else 0
