"""JUnit XML, with pytest's names and one suite for each cell.

It is valid against the xunit2 schema that pytest uses, in which a test case has no `<properties>`.
A suite that sets `junit_family` to an older one gets them there.
"""

from __future__ import annotations

import re
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from orchestrator.files import writing
from orchestrator.protocol.ids import TestId
from orchestrator.record.types import FAILING, Cell, Problem, Record, Test
from orchestrator.reports.common import ENTITIES, failure_text, leak_text, legible

_ELEMENTS = {
    **dict.fromkeys(("skipped", "xfailed", "not-run"), "skipped"),
    **dict.fromkeys(("error", "crashed", "timeout"), "error"),
    "failed": "failure",
}
_IN_ATTRIBUTE = {**ENTITIES, **str.maketrans({'"': "&quot;", "\n": "&#10;", "\t": "&#9;"})}
_PLAIN = re.compile(r"[\w ./:\[\]-]*", re.ASCII)


def _quoted(value: object) -> str:
    text = str(value)
    return f'"{text if _PLAIN.fullmatch(text) else legible(text).translate(_IN_ATTRIBUTE)}"'


def _element(tag: str, text: str = "", **attributes: object) -> str:
    written = "".join(f" {name}={_quoted(value)}" for name, value in attributes.items())
    return f"<{tag}{written}>{legible(text).translate(ENTITIES)}</{tag}>"


def _properties(pairs: list[list[str]]) -> str:
    inner = "".join(f"<property name={_quoted(k)} value={_quoted(v)}/>" for k, v, *_ in pairs)
    return f"<properties>{inner}</properties>"


def junit_names(test: Test) -> tuple[str, str]:
    """The `classname` and the `name` that pytest would give."""
    test_id = TestId.parse(test.get("nodeid", test["id"]))
    # With --pyargs, pytest's own id holds the path of the environment, or no path at all.
    if not test_id.module or "site-packages/" in test_id.module:
        test_id = TestId(TestId.parse(test["id"]).module, test_id.name)
    names = [test_id.module.replace("/", ".").removesuffix(".py"), *test_id.scopes]
    return ".".join(names[:-1]), names[-1] + test_id.parameters


def _properties_of(test: Test) -> list[list[str]]:
    pairs = [["group", test["group"]], ["threads", str(test["threads"])]]
    pairs += test.get("properties", [])
    if "leaks" in test:
        pairs.append(["leaked", leak_text(test)])
    if "diagnosis" in test:
        pairs.append(["out-of-memory", test["diagnosis"]["verdict"]])
    return pairs


def _test_case(test: Test, is_xunit2: bool) -> str:
    pairs, outcome = _properties_of(test), test["outcome"]
    output = [f"[[PROPERTY|{name}={value}]]" for name, value in pairs if is_xunit2]
    inner = "" if is_xunit2 else _properties(pairs)
    if tag := _ELEMENTS.get(outcome):
        kind = {"skipped": "pytest.skip", "xfailed": "pytest.xfail"}.get(outcome, outcome)
        text = failure_text(test) if outcome in FAILING else ""
        inner += _element(tag, text, type=kind, message=test.get("message", outcome))
    elif outcome == "flaky":
        output.append(f"Passed on retry, after:\n{failure_text(test)}")
    if output:
        inner += _element("system-out", "\n".join(output))
    classname, name = junit_names(test)
    names = f"classname={_quoted(classname)} name={_quoted(name)} group={_quoted(test['group'])}"
    return f'<testcase {names} time="{test["seconds"]:.3f}">{inner}</testcase>\n'


def _suite(
    name: str, tests: list[Test], problems: list[Problem], cell: Cell | None
) -> Iterator[str]:
    counts = Counter(_ELEMENTS.get(test["outcome"]) for test in tests)
    yield (
        f'<testsuite name={_quoted(name)} tests="{len(tests) + len(problems)}" '
        f'failures="{counts["failure"]}" errors="{counts["error"] + len(problems)}" '
        f'skipped="{counts["skipped"]}" time="{sum(test["seconds"] for test in tests):.3f}"'
    )
    if cell and "started" in cell:
        yield time.strftime(' timestamp="%Y-%m-%dT%H:%M:%S"', time.gmtime(cell["started"]))
    yield ">\n"
    if cell:
        about = {"verdict": cell["verdict"], **cell["facts"], **cell["axes"]}
        recorded = dict.fromkeys(
            (key, value)
            for test in tests
            for key, value in test.get("properties", [])
            if key not in about
        )
        yield _properties([[key, str(value)] for key, value in [*about.items(), *recorded]]) + "\n"
    is_xunit2 = not (cell and "junit_family" in cell)
    yield from (_test_case(test, is_xunit2) for test in tests)
    # Whatever makes a cell red is a test case too, or a CI service would show it as green.
    for problem in problems:
        error = _element("error", problem.get("details", ""), message=problem["message"])
        yield f'<testcase classname="orchestrator" name={_quoted(problem["message"])} time="0">'
        yield f"{error}</testcase>\n"
    yield "</testsuite>\n"


def write_junit(record: Record, path: Path) -> None:
    with writing(path) as file:
        file.write('<?xml version="1.0" encoding="utf-8"?>\n<testsuites name="nox-orchestrator">\n')
        for cell in record["cells"]:
            file.writelines(_suite(cell["id"], cell["tests"], cell.get("problems", []), cell))
        if problems := record.get("problems"):
            file.writelines(_suite("orchestrator", [], problems, None))
        file.write("</testsuites>\n")
