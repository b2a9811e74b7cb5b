"""Read a JUnit file, pytest's or our own, as a record that `diff` can compare."""

from __future__ import annotations

import math
import re
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from orchestrator.errors import UsageError
from orchestrator.protocol.ids import module_of
from orchestrator.record.migration import migrate
from orchestrator.record.types import FORMAT, OUTCOMES, Outcome, Problem, Record, Test, empty_cell
from orchestrator.reports.junit import junit_names

Names = tuple[str, str]  # a case's `classname` and `name`

_OUR_PROBLEMS = "orchestrator"  # the class of the cases that stand for problems
_THREADS = re.compile(r"\[\[PROPERTY\|threads=(\d{1,9})\]\]")


def ids_by_names(record: Record) -> dict[Names, str]:
    """Map JUnit's names to a record's test ids. The names do not say where a path ends."""
    ids = {}
    for cell in record["cells"]:
        for test in cell["tests"]:
            module: Test = {**test, "id": module_of(test["id"])}
            module["nodeid"] = module_of(test.get("nodeid", test["id"]))
            ids[junit_names(module)] = module["id"]
            ids[junit_names(test)] = test["id"]
    return ids


def read_junit(path: Path, ids: dict[Names, str]) -> Record:
    """Read a JUnit file. Each of our suites is a cell; all others are one, named as the file."""
    record = Record(format=FORMAT, verdict="passed", cells=[])
    cases: dict[str, list[Element]] = {}
    for suite in _root(path).iter("testsuite"):
        name = suite.get("name", "")
        is_ours = suite.find("properties/property[@name='verdict']") is not None
        if name == _OUR_PROBLEMS and not is_ours:
            record["problems"] = _problems(suite.findall("testcase"))
        else:
            cases.setdefault(name if is_ours else path.name, []).extend(suite.findall("testcase"))
    for name, own in cases.items():
        cell = empty_cell(name, "passed")
        cell["tests"], cell["problems"] = _tests(own, ids), _problems(own)
        record["cells"].append(cell)
    migrate(record)  # JUnit has no place for the fields
    return record


def _root(path: Path) -> Element:
    try:
        root = ElementTree.parse(path).getroot()
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        flaw = str(error)
    else:
        if next(root.iter("testsuite"), None) is not None:
            return root
        flaw = "it has no <testsuite>"
    raise UsageError(f"{path}: is not a JUnit file ({flaw}); write one with `pytest --junitxml`")


def _is_problem(case: Element) -> bool:
    return case.get("classname") == _OUR_PROBLEMS and case.find("error") is not None


def _problems(cases: list[Element]) -> list[Problem]:
    return [
        Problem(kind="failed", message=case.get("name", "")) for case in cases if _is_problem(case)
    ]


def _tests(cases: list[Element], ids: dict[Names, str]) -> list[Test]:
    """One entry for each test. If its teardown failed too, the worse of its two cases counts."""
    tests: dict[str, Test] = {}
    for case in cases:
        if not _is_problem(case):
            test = _test(case, ids)
            both = tests.get(test["id"], test), test
            tests[test["id"]] = max(both, key=lambda entry: OUTCOMES.index(entry["outcome"]))
    return list(tests.values())


def _test(case: Element, ids: dict[Names, str]) -> Test:
    # Under --pyargs, pytest names a test by its whole path from the root, and we by its package.
    names = case.get("classname", "").rpartition("site-packages.")[2], case.get("name", "")
    test = Test(
        id=ids.get(names) or _guessed_id(*names),
        group="",
        outcome="passed",
        threads=_threads(case),
        seconds=_seconds(case),
    )
    for tag in ("failure", "error", "skipped"):
        if (element := case.find(tag)) is not None:
            test["outcome"] = _outcome(element)
            test["details"] = element.text or ""
            test["message"] = _message(element)
            break
    return test


def _guessed_id(classname: str, name: str) -> str:
    """Make up an id for a test that the other side lacks. Classes start with a capital."""
    parts = (classname or name).split(".")
    end = next((at for at, part in enumerate(parts) if at and part[:1].isupper()), len(parts))
    return "::".join(["/".join(parts[:end]) + ".py", *parts[end:], *([name] if classname else [])])


def _outcome(element: Element) -> Outcome:
    if element.tag == "skipped":
        return "xfailed" if element.get("type") == "pytest.xfail" else "skipped"
    return "failed" if element.tag == "failure" else "error"


def _message(element: Element) -> str:
    """A case's message. For an error it is the exception, of which pytest's says little."""
    raised = re.findall(r"^E +(\S.*)", element.text or "", re.MULTILINE)
    if element.tag == "error" and raised:
        return str(raised[-1])
    return element.get("message", "").partition("\n")[0]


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
    return seconds if math.isfinite(seconds) else 0
