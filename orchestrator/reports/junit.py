"""JUnit XML, with pytest's names and one suite for each cell.

It is valid against the xunit2 schema that pytest uses, in which a test case has no `<properties>`.
A suite that sets `junit_family` to an older one gets them there, and `file` and `line`.
"""

from __future__ import annotations

import re
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

from orchestrator.files import writing
from orchestrator.protocol.ids import TestId, module_of
from orchestrator.record.types import FAILING, Cell, Problem, Record, Test
from orchestrator.reports.common import ENTITIES, failure_text, leak_text, legible

_ELEMENTS = {
    **dict.fromkeys(("skipped", "xfailed", "not-run"), "skipped"),
    **dict.fromkeys(("error", "crashed", "timeout"), "error"),
    "failed": "failure",
}
_IN_ATTRIBUTE = {**ENTITIES, **str.maketrans({'"': "&quot;", "\n": "&#10;", "\t": "&#9;"})}
_PLAIN = re.compile(r"[\w ./:\[\]-]*", re.ASCII)
_XML_NAME = re.compile(r"(?!xml)[A-Za-z_][\w.-]*", re.ASCII)


def _quoted(value: object) -> str:
    text = str(value)
    return f'"{text if _PLAIN.fullmatch(text) else legible(text).translate(_IN_ATTRIBUTE)}"'


def _attributes(values: Mapping[str, object]) -> str:
    return "".join(f" {name}={_quoted(value)}" for name, value in values.items())


def _element(tag: str, text: str = "", **attributes: object) -> str:
    return f"<{tag}{_attributes(attributes)}>{legible(text).translate(ENTITIES)}</{tag}>"


def _properties(pairs: list[list[str]]) -> str:
    inner = "".join(f"<property name={_quoted(k)} value={_quoted(v)}/>" for k, v, *_ in pairs)
    return f"<properties>{inner}</properties>"


def _names(test: Test, prefix: str) -> tuple[str, str]:
    """The `classname` and the `name` that pytest would give, or that a command gave."""
    attributes = test.get("junit", {})
    test_id = TestId.parse(test.get("nodeid", test["id"]))
    # With --pyargs, pytest's own id holds the path of the environment, or no path at all.
    if not test_id.module or "site-packages/" in test_id.module:
        test_id = TestId(TestId.parse(test["id"]).module, test_id.name)
    *outer, name = [test_id.module.replace("/", ".").removesuffix(".py"), *test_id.scopes]
    classname = ".".join([prefix, *outer] if prefix else outer)
    return attributes.get("classname", classname), attributes.get("name", name + test_id.parameters)


def _mark(test: Test) -> str:
    """The `@group` that ends the id of a command's test, if another group has the same test."""
    mark = f"@{test['group']}"
    return mark if "reported_in" in test and test["id"].endswith(mark) else ""


def ids_by_names(record: Record) -> dict[tuple[str, str], str]:
    """Map JUnit's names to a record's test ids. The names do not say where a path ends."""
    ids: dict[tuple[str, str], str] = {}
    for cell in record["cells"]:
        for prefix in dict.fromkeys(("", cell.get("junit_prefix", ""))):
            for test in cell["tests"]:
                module: Test = {**test, "id": module_of(test["id"]), "junit": {}}
                module["nodeid"] = module_of(test.get("nodeid", test["id"]))
                ids.setdefault(_names(module, prefix), module["id"])
                classname, name = _names(test, prefix)
                ids.setdefault((classname, name), test["id"])
                ids[classname, name + _mark(test)] = test["id"]
    return ids


def _properties_of(test: Test) -> list[list[str]]:
    pairs = [["group", test["group"]], ["threads", str(test["threads"])]]
    pairs += test.get("properties", [])
    if "leaks" in test:
        pairs.append(["leaked", leak_text(test)])
    if "diagnosis" in test:
        pairs.append(["out-of-memory", test["diagnosis"]["verdict"]])
    return pairs


def _test_case(test: Test, cell: Cell) -> str:
    is_xunit2 = "junit_family" not in cell
    pairs, outcome = _properties_of(test), test["outcome"]
    output = [f"[[PROPERTY|{name}={value}]]" for name, value in pairs if is_xunit2]
    inner = "" if is_xunit2 else _properties(pairs)
    if tag := _ELEMENTS.get(outcome):
        kind = {"skipped": "pytest.skip", "xfailed": "pytest.xfail"}.get(outcome, outcome)
        text = failure_text(test) if outcome in FAILING else ""
        inner += _element(tag, text, type=kind, message=test.get("message", outcome))
    elif outcome == "flaky":
        output.append(f"Passed on retry, after:\n{failure_text(test)}")
    logged = test.get("junit_output", {})
    if output := [*output, *filter(None, [logged.get("system-out")])]:
        inner += _element("system-out", "\n".join(output))
    if "system-err" in logged:
        inner += _element("system-err", logged["system-err"])
    classname, name = _names(test, cell.get("junit_prefix", ""))
    given = test.get("junit", {})
    attributes = {"classname": classname, "name": name + _mark(test), "group": test["group"]}
    attributes["time"] = given.get("time") or f"{test['seconds']:.3f}"
    if not is_xunit2:
        rest = {"file": module_of(test.get("nodeid", test["id"])), **given}
        attributes |= {
            k: v for k, v in rest.items() if k not in attributes and _XML_NAME.fullmatch(k)
        }
    return f"<testcase{_attributes(attributes)}>{inner}</testcase>\n"


def _suite(
    names: Mapping[str, str], tests: list[Test], problems: list[Problem], cell: Cell | None
) -> Iterator[str]:
    counts = Counter(_ELEMENTS.get(test["outcome"]) for test in tests)
    yield (
        f'<testsuite{_attributes(names)} tests="{len(tests) + len(problems)}" '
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
            for owner in (cell, *tests)
            for key, value, *_ in owner.get("properties", [])
            if owner is cell or key not in about
        )
        yield _properties([[key, str(value)] for key, value in [*about.items(), *recorded]]) + "\n"
        yield from (_test_case(test, cell) for test in tests)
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
            names = {"name": cell["id"]}
            if name := cell.get("junit_suite_name"):
                is_alone = len(record["cells"]) == 1
                names = {"name": name if is_alone else f"{name}-{cell['id']}", "id": cell["id"]}
            file.writelines(_suite(names, cell["tests"], cell.get("problems", []), cell))
        if problems := record.get("problems"):
            file.writelines(_suite({"name": "orchestrator"}, [], problems, None))
        file.write("</testsuites>\n")
