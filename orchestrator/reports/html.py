"""report.html: one file that needs no network, with the record as the JSON that record.js reads.

The texts of results stand once in a table, and a result is a row of numbers. Times are
milliseconds since the start of the run.
"""

from __future__ import annotations

import base64
import hashlib
import itertools
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from orchestrator.files import shell_words, writing
from orchestrator.protocol.outcomes import FAILING, OUTCOMES
from orchestrator.record.causes import Cause, causes, problem_signature
from orchestrator.record.diff import commit_of
from orchestrator.record.types import EVER_FAILED, Cell, Problem, Record, Result, Test, Worker
from orchestrator.record.verdicts import group_settings, never_ran, rate_of
from orchestrator.reports import common, summary

_PAGE = Path(__file__).with_name("page")
# They become one script, so each can use the names of the others.
_SCRIPTS = (
    *("dom", "view", "lists", "record", "filters"),
    *("tests", "causes", "overview", "timeline", "findings", "main"),
)
_BATCH = 500  # items encoded at once, so that a large record is never in memory twice
_COLUMNS = frozenset(
    ("id", "group", "outcome", "message", "worker", "threads", "at", "seconds", "nodeid", "line")
)
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def _json(value: Any) -> str:
    """Encode JSON without a `<`, so that no text can close the script element."""
    return _encode(value).replace("<", "\\u003c")


def _array(items: Iterable[Any]) -> Iterator[str]:
    remaining, separator = iter(items), ""
    yield "["
    while batch := list(itertools.islice(remaining, _BATCH)):
        yield separator + _json(batch)[1:-1]
        separator = ","
    yield "]"


def _milliseconds(seconds: float, digits: int | None = None) -> float:
    # Python reads NaN and Infinity from a record, but a browser would refuse the whole of it.
    return round(seconds * 1000, digits) if -1e12 < seconds < 1e12 else 0


def _safe_link(path: str) -> str:
    """The path, or nothing if it leaves the report's folder. A record may come from anywhere."""
    is_plain = path.isprintable() and ":" not in path and "\\" not in path
    return path if is_plain and not {"", ".."} & set(path.split("/")) else ""


def _problems(cause: Cause, problem: Problem) -> Iterator[dict[str, str]]:
    """Pack a problem as each of its cells has it, with that cell's own log and command."""
    wanted = problem_signature(problem)
    for cells in [[cell] for cell in cause.cells] or [[]]:
        candidates = (other for cell in cells for other in cell["problems"])
        found = next((other for other in candidates if problem_signature(other) == wanted), problem)
        yield {
            "details": found.get("details", ""),
            "worker": found.get("worker", ""),
            "rerun": summary.command_of(cause._replace(cells=cells)),
        }


def _causes(record: Record) -> list[dict[str, Any]]:
    """Pack the causes, with cells and results given by their positions in the record."""
    cells = record["cells"]
    cell_positions = {cell["id"]: position for position, cell in enumerate(cells)}
    positions = {
        id(test): (cell_position, position)
        for cell_position, cell in enumerate(cells)
        for position, test in enumerate(cell["tests"])
        if test["outcome"] in FAILING
    }

    def packed(cause: Cause) -> dict[str, Any]:
        fields: dict[str, Any] = {
            "title": cause.title,
            "where": summary.cells_of(cause, record),
            "follows": cause.follows,
            "cells": [cell_positions[cell["id"]] for cell in cause.cells],
            "results": [positions[id(test)] for _, test in cause.failures],
        }
        if cause.problem:
            fields["problems"] = list(_problems(cause, cause.problem))
        return fields

    return [packed(cause) for cause in causes(record)]


def _scope(cell: Cell) -> str:
    """Say if a cell ran only some shards or chosen tests, so that its verdict is only for those."""
    shards = [f"{shard['index']}/{shard['count']}" for shard in cell.get("shards", [])]
    parts = [f"shard {', '.join(dict.fromkeys(shards))}"] if shards else []
    if cell.get("narrowed") and cell["tests"]:
        parts.append("chosen tests only")
    return "; ".join(parts)


def _group_without_gpu(cell: Cell, group: str) -> dict[str, Any]:
    """Describe a group that had no GPU. Its modules may be filed under another group."""
    settings = group_settings(cell, group)
    selectors = {key: settings[key] for key in ("paths", "markers", "uses") if key in settings}
    note = f"Group {group} did not run: {summary.why_no_gpu(cell)}."
    if selectors:
        written = (f"{key} = {json.dumps(value)}" for key, value in selectors.items())
        note += f" It has the tests of {' and '.join(written)}."
    left_out = {test["group"] for test in cell["tests"] if test.get("excused")}
    is_among_others = bool(left_out) and group not in left_out and "paths" not in selectors
    if is_among_others:
        note += " They are somewhere in these modules, which were never imported."
    return {"note": note, "isAmongOthers": is_among_others}


def _tables(cell: Cell) -> dict[str, dict[str, str]]:
    facts = dict(cell["facts"])
    libraries = facts.pop("libraries") if isinstance(facts.get("libraries"), dict) else {}
    seeds = {name: cell.get(name) for name in ("hash_seed", "shuffle_seed")}
    call = {"pytest_args": shell_words(cell.get("pytest_args", [])) or None, **seeds}
    tables: dict[str, dict[str, Any]] = {
        "Axes": cell["axes"],
        "Measured in the workers": facts,
        "CUDA libraries loaded": libraries,
        "Call": {**call, **cell.get("environment", {})},
        "Packages": cell["packages"],
        "Builds": cell.get("builds", {}),
    }
    return {
        title: {name: str(value) for name, value in table.items() if value is not None}
        for title, table in tables.items()
    }


def _notes(result: Result) -> dict[str, str]:
    copies = result.get("failed_copies")
    subtests = (
        f"{subtest['outcome']} {subtest['name']} {subtest['message']}"
        for subtest in result.get("subtests", [])
    )
    return {
        "diagnosis": result["diagnosis"]["text"] if "diagnosis" in result else "",
        "details": result.get("details", ""),
        "output": result.get("output", ""),
        "subtests": "\n".join(subtests),
        "properties": "\n".join(" = ".join(pair) for pair in result.get("properties", [])),
        "copies": f"{copies} of {result['threads']}" if copies else "",
        "fixtures": ", ".join(result.get("shared_fixtures", [])),
        "serial": result.get("single_thread_reason", ""),
        "leak": common.leak_text(result),
        "known": result.get("xfail_rule", ""),
    }


def _notes_on_failure(cell: Cell, test: Test) -> dict[str, str]:
    return {
        "rate": str(rate_of(test) or ""),
        "rerun": common.rerun_command(cell, test),
        # What follows the report's path, which only the browser knows.
        "repro": shell_words([cell["id"], f"--test={test['id']}"]),
    }


class _Packer:
    """Turns cells and results into what record.js unpacks, and numbers their texts on the way."""

    def __init__(self, origin: float) -> None:
        self._origin = origin
        self.texts: defaultdict[str, int] = defaultdict(itertools.count(1).__next__, {"": 0})

    def time(self, moment: float | None) -> float | None:
        return None if moment is None else _milliseconds(moment - self._origin)

    def _result(self, result: Result) -> list[Any]:
        texts = self.texts
        return [
            texts[result["outcome"]],
            texts[result.get("message", "")],
            texts[result.get("worker", "")],
            result["threads"],
            self.time(result.get("at")),
            _milliseconds(result["seconds"], 3),  # the timeline adds up many very short tests
        ]

    def _notes(self, result: Result, **more: str) -> dict[str, int]:
        return {name: self.texts[text] for name, text in (_notes(result) | more).items() if text}

    def test(self, cell: Cell, test: Test) -> list[Any]:
        row = [self.texts[test["id"]], self.texts[test["group"]], *self._result(test)]
        is_red = test["outcome"] in EVER_FAILED
        if is_red or not _COLUMNS.issuperset(test):
            row.append(self._notes(test, **(_notes_on_failure(cell, test) if is_red else {})))
            if attempts := test.get("attempts"):
                row.append([[*self._result(tried), self._notes(tried)] for tried in attempts])
        return row

    def _worker(self, worker: Worker) -> dict[str, Any]:
        return {
            "id": worker["id"],
            "group": worker["group"],
            "started": self.time(worker["started"]),
            "ready": self.time(worker.get("ready")),
            "ended": self.time(worker.get("ended")),
            "exit": worker.get("exit", ""),
            "log": _safe_link(worker.get("log", "")),
        }

    def cell(self, cell: Cell) -> dict[str, Any]:
        groups = common.by_group(cell).items()
        return {
            "id": cell["id"],
            "verdict": cell["verdict"],
            "scope": _scope(cell),
            "ranOn": common.ran_on(cell),
            "groups": [[name, common.group_tally(cell, name, tests)] for name, tests in groups],
            "started": self.time(cell.get("started")),
            "ended": self.time(cell.get("ended")),
            "workers": [self._worker(worker) for worker in cell.get("workers", [])],
            "withoutGpu": [
                [name, _group_without_gpu(cell, name)]
                for name in cell.get("groups_without_gpu", [])
            ],
            "setup": [
                [
                    shell_words(step["run"]),
                    step["outcome"],
                    _milliseconds(step["seconds"]),
                    step["output"],
                ]
                for step in cell.get("setup", [])
            ],
            "fromPytest": "\n".join(summary.pytest_lines(cell)),
            "notices": cell.get("notices", []),
            "warnings": [[w["text"], w["count"], w["tests"]] for w in cell.get("warnings", [])],
            "tables": _tables(cell),
        }


def _pieces(record: Record) -> Iterator[str]:
    """One JSON object, piece by piece. It is ASCII, and safe inside a script element."""
    cells = record["cells"]
    origin = record.get("started", 0)
    packer = _Packer(origin)
    head = {
        "outcomes": OUTCOMES,
        "failing": sorted(FAILING),
        "version": record.get("version", ""),
        "epoch": _milliseconds(origin),
        "commit": commit_of(record) or "",
        "causes": _causes(record),
        "advice": summary.advice(record),
        "threading": summary.threading(record),
        "notices": record.get("notices", []),
        "coverage": record.get("coverage", ""),
    }
    yield _json(head)[:-1] + ',"cells":['
    for position, cell in enumerate(cells):
        yield ("," if position else "") + _json(packer.cell(cell))[:-1] + ',"rows":'
        yield from _array(packer.test(cell, test) for test in cell["tests"])
        yield "}"
    # After the rows, since the page lists tests in the order of their ids' numbers.
    yield '],"neverRan":' + _json([packer.texts[test_id] for test_id in never_ran(cells)])
    yield ',"texts":'
    yield from _array(packer.texts)
    yield "}"


def _read(name: str) -> str:
    return (_PAGE / name).read_text(encoding="utf-8")


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def _policy(style: str, script: str) -> str:
    """The content security policy: only this style and script apply, and nothing is fetched."""
    return (
        f"default-src 'none'; style-src {_hash(style)}; script-src {_hash(script)}; "
        "base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
    )


def write_html(record: Record, path: Path) -> None:
    style, script = _read("style.css"), "\n".join(_read(f"{name}.js") for name in _SCRIPTS)
    # The headline stands in the markup, for viewers that run no script.
    words = {
        name: common.legible(text).translate(common.ENTITIES)
        for name, text in summary.headline(record)._asdict().items()
    }
    before, after = _read("template.html").split("{data}")
    with writing(path) as file:
        file.write(before.format(policy=_policy(style, script), style=style, **words))
        file.writelines(_pieces(record))
        file.write(after.format(script=script))
