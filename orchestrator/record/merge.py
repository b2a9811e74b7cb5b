"""Join the records of jobs and shards."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar, cast

from orchestrator.errors import UsageError
from orchestrator.protocol.ids import TestId, function_of, module_of
from orchestrator.protocol.outcomes import FAILING
from orchestrator.record.builder import attempts_of
from orchestrator.record.causes import grouped
from orchestrator.record.types import (
    EVER_FAILED,
    FORMAT,
    Cell,
    Problem,
    Record,
    Test,
    empty_cell,
    with_commands,
    without_commands,
)
from orchestrator.record.verdicts import NEVER_RAN, missing_shards, never_ran, settle

T = TypeVar("T")
_STOPPED = "its job was stopped: cancelled, preempted or out of time"
_MOST_SHARDS_NAMED = 20
_CELL_LISTS = (
    *("groups", "groups_without_gpu", "shards", "setup", "workers"),
    *("problems", "notices", "advice", "warnings", "summaries", "properties"),
)


class Expected(NamedTuple):
    """A cell that the records must hold, with these of its groups."""

    axes: Mapping[str, str]
    groups: Sequence[str]


def common_commit(records: Sequence[Record]) -> str | None:
    commits = sorted({record["source"]["commit"] for record in records if "source" in record})
    if len(commits) > 1:
        raise UsageError(
            f"the records are of different commits ({', '.join(c[:12] for c in commits)}); "
            "merge those of one commit"
        )
    return commits[0] if commits else None


def merge(records: Sequence[Record], expected: Mapping[str, Expected] | None = None) -> Record:
    """Join records, in any order. A job that ran twice counts as its later run."""
    commit = common_commit(records)
    records = [_with_stop_in_cells(record) for record in records]
    parts = grouped((cell["id"], cell) for record in records for cell in record["cells"])
    standing = {cell_id: _not_superseded(cells) for cell_id, cells in sorted(parts.items())}
    kept = {id(cell) for cells in standing.values() for cell in cells}
    live = [record for record in records if any(id(cell) in kept for cell in record["cells"])]
    live.sort(key=lambda record: record.get("started", 0))

    expected = expected or {}
    cells = [_joined(cells, expected.get(cell_id)) for cell_id, cells in standing.items()]
    cells += [_absent(cell_id, want) for cell_id, want in expected.items() if cell_id not in parts]
    merged = Record(format=FORMAT, verdict="error", cells=cells)
    empty = [_without_cells(record, bool(expected)) for record in records if not record["cells"]]
    _join_fields(merged, [*live, *empty], ("problems", "notices"))
    for record in live:
        if "version" in record:
            merged["version"] = record["version"]
        if "coverage" in record and len(live) == 1:
            merged["coverage"] = record["coverage"]
    if commit:
        dirty = any(record["source"]["dirty"] for record in live if "source" in record)
        merged["source"] = {"commit": commit, "dirty": dirty}
    is_dirty = any(record["source"]["dirty"] for record in records if "source" in record)
    for cell in cells:
        cell_parts = parts.get(cell["id"], [])
        replaced = [part for part in cell_parts if id(part) not in kept]
        _recall_failures(cell, replaced, may_be_gone=is_dirty)
        counted = {part.get("started") for part in standing.get(cell["id"], [])}
        dropped = (part for part in cell_parts if part.get("started") not in counted)
        if any(part["verdict"] == "failed" and "settings" in part for part in dropped):
            notice = "a job that failed was run again, and its later run counts"
            cell["notices"] = _unique([*cell.get("notices", []), notice])
    settle(merged)
    merged["never_ran"] = never_ran(cells)
    return merged


def _recall_failures(cell: Cell, replaced: list[Cell], may_be_gone: bool) -> None:
    """Make a test `flaky` if it failed in a job that a whole later run has replaced.

    If that run lacks it, as one of another project with the same cell would, the failure stands.
    """
    earlier = (test for part in replaced for test in part["tests"])
    failed = {test["id"]: test for test in earlier if test["outcome"] in EVER_FAILED}
    tests = [
        _flaky(failed[test["id"]], test) if test["id"] in failed and _is_green(test) else test
        for test in with_commands(cell["tests"])
    ]
    if failed and not may_be_gone:
        met = {holder for test in tests for holder in TestId.parse(test["id"]).holders()}
        tests += [test for name, test in failed.items() if function_of(name) not in met]
    cell["tests"] = sorted(without_commands(tests), key=lambda test: module_of(test["id"]))


def _is_green(test: Test) -> bool:
    return test["outcome"] not in FAILING and test["outcome"] not in NEVER_RAN


def _flaky(failure: Test, rerun: Test) -> Test:
    """The entry of a test that failed in one job and passed in another, with each attempt once."""
    attempts = {
        (attempt.get("at", 0), attempt["outcome"]): attempt
        for attempt in (*attempts_of(failure), *attempts_of(rerun))
    }
    in_order = sorted(attempts.values(), key=lambda attempt: attempt.get("at", 0))
    return {**failure, "group": rerun["group"], "outcome": "flaky", "attempts": in_order}


def _after_rerun(earlier: Test, later: Test) -> Test:
    """The entry of a test that two jobs hold. The later one counts as a retry."""
    if earlier["outcome"] not in EVER_FAILED or later["outcome"] in FAILING:
        return earlier if later["outcome"] == "not-run" else later
    is_retry = not earlier.get("final") and ("reported_in" in earlier) == ("reported_in" in later)
    return _flaky(earlier, later) if is_retry and _is_green(later) else earlier


def _with_stop_in_cells(record: Record) -> Record:
    """Mark an interrupted job's cells as failed, since only cells outlast a merge."""
    if not record.get("interrupted"):
        return record
    stopped = record.copy()
    stopped["cells"] = [cell.copy() for cell in record["cells"]]
    for cell in stopped["cells"]:
        cell["problems"] = [*cell.get("problems", []), Problem(kind="failed", message=_STOPPED)]
    return stopped


def _without_cells(record: Record, is_accounted_for: bool) -> dict[str, Any]:
    """The problems or notices to keep of a job that began no cell.

    With `--expect` they are only notices: the cells that the job lost are then red themselves,
    unless it ran again.
    """
    problems = record.get("problems") or [Problem(kind="missing", message="a record holds no cell")]
    if is_accounted_for:
        return {"notices": [problem["message"] for problem in problems]}
    return {"problems": problems}


def _shards(cell: Cell) -> set[tuple[int, int]]:
    return {(shard["index"], shard["count"]) for shard in cell.get("shards", [])}


def _groups_run(cell: Cell) -> set[str]:
    return set(cell.get("groups", [])) - set(cell.get("groups_without_gpu", []))


def _covers(later: Cell, earlier: Cell) -> bool:
    """Whether a later job ran all that an earlier one was to run, and so replaces it."""
    selects_all = set(later.get("groups", [])) >= set(earlier.get("groups", []))
    has_groups = selects_all and _groups_run(later) >= _groups_run(earlier)
    has_shards = not missing_shards(later) or set() < _shards(earlier) <= _shards(later)
    return has_groups and has_shards and not later.get("narrowed")


def _not_superseded(cells: list[Cell]) -> list[Cell]:
    cells = sorted(cells, key=lambda cell: (cell.get("started", 0), cell.get("ended", 0)))
    return [
        cell
        for index, cell in enumerate(cells)
        if not any(_covers(later, cell) for later in cells[index + 1 :])
    ]


def _unique(items: list[T]) -> list[T]:
    return list({repr(item): item for item in items}.values())


def _join_fields(whole: Any, parts: Sequence[Any], lists: tuple[str, ...]) -> None:
    for key in lists:
        if items := _unique([item for part in parts for item in part.get(key, [])]):
            whole[key] = items
    for key, pick in (("started", min), ("ended", max)):
        if times := [part[key] for part in parts if key in part]:
            whole[key] = pick(times)


def _joined(parts: list[Cell], expected: Expected | None) -> Cell:
    """Join what several jobs recorded of one cell. `parts` are in the order of their starts."""
    # A failure is repeated with the cell's arguments and seeds, so a job that failed gives them.
    failed_last = sorted(parts, key=lambda part: part["verdict"] == "failed")
    cell = cast(Cell, {key: value for part in failed_last for key, value in part.items()})
    _join_fields(cell, parts, _CELL_LISTS)
    if builds := dict(build for part in parts for build in part.get("builds", {}).items()):
        cell["builds"] = builds
    cell["facts"] = {name: value for part in parts for name, value in part["facts"].items()}
    if any(part["facts"].get("gil_enabled") for part in parts):
        cell["facts"]["gil_enabled"] = True
    cell["packages"] = next((part["packages"] for part in parts[::-1] if part["packages"]), {})
    whole = [part for part in parts if not part.get("narrowed")]
    # A group that had no GPU in one job is whole if another job ran all of its part.
    lacking = [part for part in parts if part.get("groups_without_gpu")]
    without_gpu = cell.pop("groups_without_gpu", [])
    for part in whole:
        if all(not missing_shards(part) or _shards(other) == _shards(part) for other in lacking):
            without_gpu = [name for name in without_gpu if name not in _groups_run(part)]
    if without_gpu:
        cell["groups_without_gpu"] = without_gpu
    tests: dict[str, Test] = {}
    for part in parts:
        for test in with_commands(part["tests"]):
            ran_elsewhere = test.get("excused") and test["group"] not in without_gpu
            if not ran_elsewhere:
                earlier = tests.get(test["id"])
                tests[test["id"]] = _after_rerun(earlier, test) if earlier else test
    cell["tests"] = [*tests.values()]

    cell.pop("narrowed", None)
    if not whole:
        cell["narrowed"] = True
    if any(not part.get("shards") and part.get("groups") == cell.get("groups") for part in whole):
        cell.pop("shards", None)
    # What an earlier merge found missing may have come since.
    problems = [problem for problem in cell.get("problems", []) if problem["kind"] != "missing"]
    gaps = _gaps(cell, whole or parts, expected)
    cell["problems"] = problems + [Problem(kind="missing", message=gap) for gap in gaps]
    if len({repr(part["packages"]) for part in parts if part["packages"]}) > 1:
        notice = "its jobs installed different package versions; `--locked` prevents that"
        cell["notices"] = _unique([*cell.get("notices", []), notice])
    return cell


def _gaps(cell: Cell, parts: list[Cell], expected: Expected | None) -> list[str]:
    """Describe the shards, groups and tests of a cell that no job ran."""
    gaps = []
    ran = {group for part in parts for group in part.get("groups", [])}
    for group in sorted(ran) or [""]:
        with_group = [part for part in parts if group in part.get("groups", [""])]
        if any(not part.get("shards") for part in with_group):
            continue
        shards = [shard for part in with_group for shard in part["shards"]]
        if missing := missing_shards(cast(Cell, {"shards": shards})):
            named = ", ".join(missing[:_MOST_SHARDS_NAMED])
            if len(missing) > _MOST_SHARDS_NAMED:
                named += f" and {len(missing) - _MOST_SHARDS_NAMED} more"
            gaps.append(f"no record of shard {named}")
        splits = {(shard["count"], shard["split"]) for shard in shards if shard["split"]}
        if len(splits) > len({count for count, _ in splits}):
            gaps.append(
                "its shards split the modules differently; run all again with the same --timings"
            )
    if expected and cell.get("narrowed"):
        gaps.append("only some of its tests were asked for")
    if expected and (absent := [group for group in expected.groups if group not in ran]):
        gaps.append(f"no record of group {', '.join(absent)}")
    return _unique(gaps)


def _absent(cell_id: str, expected: Expected) -> Cell:
    problem = Problem(kind="missing", message="no record of this cell")
    cell = empty_cell(cell_id)
    cell.update({"axes": dict(expected.axes), "problems": [problem], "narrowed": True})
    return cell
