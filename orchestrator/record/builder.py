"""Fold events into a record. A live run and a journal left by a killed one take the same path."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, cast

from orchestrator.protocol.messages import (
    Attempt,
    Facts,
    LateFailure,
    Summary,
    WorkerEvent,
    unreachable,
)
from orchestrator.record.events import SupervisorEvent, WorkerFields
from orchestrator.record.types import (
    FAILING,
    FORMAT,
    Cell,
    Problem,
    PytestWarning,
    Record,
    Result,
    Test,
    Worker,
    empty_cell,
    module_of,
    without_commands,
)
from orchestrator.record.verdicts import deciding, settle, severity

_NOT_OF_A_RESULT = frozenset(("e", "cell", "id", "group", "last", "nodeid", "attempts"))
_WARNING_EXAMPLES = 5
_SUMMARIES_OF_A_SOURCE = 16


def _fields(event: Mapping[str, object], *without: str) -> Any:
    left_out = {"e", "cell", *without}
    return {key: value for key, value in event.items() if key not in left_out}


def _result(source: Mapping[str, object], worker: str | None = None) -> Result:
    result: Result = _fields(source, *_NOT_OF_A_RESULT)
    if worker:
        result["worker"] = worker
    return result


class _Remarks:
    """The problems and notices of a cell or of the run, each message once."""

    def __init__(self) -> None:
        self.problems: dict[str, Problem] = {}
        self.notices: dict[str, None] = {}

    def add_to(self, owner: Cell | Record) -> None:
        if self.problems:
            owner["problems"] = [*self.problems.values()]
        if self.notices:
            owner["notices"] = [*self.notices]


class _CellBuilder:
    def __init__(self, cell_id: str) -> None:
        self.fields = empty_cell(cell_id)
        self.remarks = _Remarks()
        self.workers: dict[str, Worker] = {}
        self.properties: dict[tuple[str, str], None] = {}  # each worker repeats them
        self._tests: dict[str, Test] = {}
        self._uncollected: dict[str, Test] = {}
        self._warnings: dict[str, PytestWarning] = {}
        self._summaries: dict[str, dict[str, None]] = {}  # the different texts of each source

    def _blank(self, test_id: str, group: str) -> Test:
        test = Test(id=test_id, group=group, outcome="not-run", threads=0, seconds=0, message="")
        if group in self.fields.get("groups_without_gpu", ()):
            test.update({"excused": True, "message": "no usable GPU"})
        return test

    def add_modules(self, group: str, modules: Iterable[str]) -> None:
        for module in modules:
            self._uncollected.setdefault(module, self._blank(module, group))

    def plan(self, module: str, tests: Mapping[str, str]) -> None:
        self._uncollected.pop(module, None)
        for test_id, group in tests.items():
            self._tests.setdefault(test_id, self._blank(test_id, group))

    def update_worker(self, event: WorkerFields) -> None:
        name = event["worker"]
        if name not in self.workers:
            group, started = event["group"], event["started"]
            self.workers[name] = Worker(id=name, group=group, started=started, modules=[], tests=[])
        self.workers[name].update(_fields(event, "worker"))

    def add_import(self, module: str, sender: str) -> None:
        worker = self.workers[sender]
        worker["modules"].append(module)
        worker.setdefault("imported_after", []).append(len(worker["tests"]))

    def add_attempt(self, event: Attempt, sender: str | None) -> None:
        test_id, attempt = event["id"], _result(event, sender)
        worker = self.workers.get(attempt.get("worker", ""))
        if test_id not in self._tests:
            group = event.get("group") or self.workers[attempt["worker"]]["group"]
            self._tests[test_id] = self._blank(test_id, str(group))
        entry = self._tests[test_id]
        if event.get("last") and worker:
            worker["tests"].append(entry["id"])
        if event.get("nodeid", test_id) != test_id:
            entry["nodeid"] = event["nodeid"]
        if "at" in entry:
            _decide(entry, sorted([*attempts_of(entry), attempt], key=lambda result: result["at"]))
        else:
            cast(Result, entry).update(attempt)

    def add_late_failure(self, event: LateFailure, sender: str | None) -> None:
        """Add a failure to an attempt that its worker has reported already."""
        entry, late = self._tests[event["id"]], _result(event, sender)
        attempts = attempts_of(entry)
        attempt = next(
            earlier for earlier in reversed(attempts) if earlier.get("worker") == late["worker"]
        )
        late["details"] = "\n\n".join(filter(None, (attempt.get("details"), late.get("details"))))
        if attempt["outcome"] in FAILING and severity(attempt) >= severity(late):
            late["outcome"], late["message"] = attempt["outcome"], attempt["message"]
        else:
            attempt.pop("error", None)
        late["final"] = True
        attempt.update(_fields(late, "seconds", "threads", "at"))
        _decide(entry, attempts)

    def add_warning(self, text: str, test_id: str) -> None:
        warning = self._warnings.setdefault(text, {"text": text, "count": 0, "tests": []})
        if test_id or not warning["count"]:  # every worker repeats those of start-up and import
            warning["count"] += 1
        if test_id and len(warning["tests"]) < _WARNING_EXAMPLES:
            warning["tests"].append(test_id)

    def add_summary(self, event: Summary) -> None:
        """Keep a plugin's summary. The lead's comes last, and replaces those of the workers."""
        texts = self._summaries.setdefault(event["source"], {})
        if event["whole"]:
            texts.clear()
        is_full = len(texts) >= _SUMMARIES_OF_A_SOURCE and event["text"] not in texts
        text = f"{event['source']} says more in the workers' logs" if is_full else event["text"]
        texts[text] = None

    def add_facts(self, facts: Facts) -> None:
        known = self.fields["facts"]
        was_on, libraries = known.get("gil_enabled"), known.get("libraries", {})
        known.update(facts)
        if was_on:
            known["gil_enabled"] = True
        if "libraries" in facts:
            known["libraries"] = {**libraries, **facts["libraries"]}

    def build(self) -> Cell:
        cell = self.fields.copy()
        unknown = (
            entry for module, entry in self._uncollected.items() if module not in self._tests
        )
        # Modules finish in any order; within one, the order is pytest's.
        tests = without_commands([*self._tests.values(), *unknown])
        cell["tests"] = sorted(tests, key=lambda test: module_of(test["id"]))
        if self.workers:
            cell["workers"] = [*self.workers.values()]
        if self.properties:
            cell["properties"] = [*map(list, self.properties)]
        if self._warnings:
            cell["warnings"] = [*self._warnings.values()]
        if self._summaries:
            cell["summaries"] = [text for texts in self._summaries.values() for text in texts]
        if "ended" not in cell:
            killed = Problem(kind="failed", message="the run was killed")
            self.remarks.problems.setdefault(killed["message"], killed)
        self.remarks.add_to(cell)
        return cell


def attempts_of(entry: Test) -> list[Result]:
    return entry.get("attempts") or [_result(entry)]


def _decide(entry: Test, attempts: list[Result]) -> None:
    """Replace an entry's own fields by those of the attempt that decides."""
    decided = deciding(attempts).copy()
    for key in entry.keys() - _NOT_OF_A_RESULT:
        del cast("dict[str, object]", entry)[key]
    cast(Result, entry).update(decided)
    if len(attempts) > 1:
        entry["attempts"] = attempts


class Builder:
    """Takes the events of the supervisor and of workers, and gives the record."""

    def __init__(self) -> None:
        self._fields = Record(format=FORMAT, verdict="error", cells=[])
        self._remarks = _Remarks()
        self._cells: dict[str | None, _CellBuilder] = {}

    def apply(
        self, event: SupervisorEvent | WorkerEvent, cell_id: str | None, sender: str | None = None
    ) -> None:
        """Fold one event into the record. `sender` is the worker that wrote it."""
        cells = self._cells
        if cell_id is not None and cell_id not in cells:
            cells[cell_id] = _CellBuilder(cell_id)
        remarks = self._remarks if cell_id is None else cells[cell_id].remarks
        match event["e"]:
            case (
                "begin"
                | "ask"
                | "failing"
                | "expired"
                | "once"
                | "retire"
                | "abort"
                | "done"
                | "needs"
                | "join"
                | "peek"
                | "excused"
                | "final"
            ):
                pass  # these steer the run, and the supervisor notes what follows from them
            case "ready":
                if event.get("has_all_tests") is False:
                    cells[cell_id].fields["lazy_modules"] = event["modules"]
            case "result":
                cells[cell_id].add_attempt(event, sender)
            case "late":
                cells[cell_id].add_late_failure(event, sender)
            case "set":
                owner = self._fields if cell_id is None else cells[cell_id].fields
                owner.update(_fields(event))
            case "problem":
                problem = Problem(kind=event["kind"], message=event["message"])
                if details := event.get("details"):
                    problem["details"] = details
                if worker := sender or event.get("worker"):
                    problem["worker"] = worker
                remarks.problems.setdefault(event["message"], problem)
            case "notice":
                remarks.notices[event["message"]] = None
            case "coverage":
                self._fields["coverage"] = self._fields.get("coverage", "") + event["text"]
            case "modules":
                cells[cell_id].add_modules(event["group"], event["modules"])
            case "planned":
                cells[cell_id].plan(event["module"], event["tests"])
            case "worker":
                cells[cell_id].update_worker(event)
            case "unused":
                cells[cell_id].workers.pop(event["worker"], None)
            case "collected":
                cells[cell_id].add_import(event["module"], sender or "")
            case "facts":
                cells[cell_id].add_facts(event["facts"])
            case "property":
                cells[cell_id].properties[event["name"], event["value"]] = None
            case "summary":
                cells[cell_id].add_summary(event)
            case "warning":
                cells[cell_id].add_warning(event["text"], event["id"])
            case _:
                unreachable(event)

    def build(self) -> Record:
        record = self._fields.copy()
        record["cells"] = [cell.build() for cell in self._cells.values()]
        self._remarks.add_to(record)
        settle(record)
        return record
