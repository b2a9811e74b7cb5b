"""Write report.json, and read records back from files, folders and zips."""

from __future__ import annotations

import contextlib
import errno
import functools
import json
import os
import types
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.errors import UsageError
from orchestrator.files import writing
from orchestrator.matrix.model import MAX_SHARDS
from orchestrator.record.journal import JOURNAL, replay
from orchestrator.record.migration import migrate
from orchestrator.record.types import FORMAT, Problem, Record

REPORT = "report.json"
_NOT_THE_ZIPS_FAULT = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES)


class Stored(NamedTuple):
    """A record as it was read from disk."""

    folder: Path  # where its logs are
    record: Record


def write_record(record: Record, folder: Path) -> None:
    """Write report.json, one test a line, so that a large record is never in memory twice."""

    def opened(table: Any, key: str) -> str:
        rest = json.dumps({name: value for name, value in table.items() if name != key})
        return f'{rest[:-1]}, "{key}": ['

    with writing(folder / REPORT) as file:
        file.write(opened(record, "cells"))
        for position, cell in enumerate(record["cells"]):
            file.write(("," if position else "") + "\n " + opened(cell, "tests"))
            file.writelines(
                (",\n  " if index else "\n  ") + json.dumps(test)
                for index, test in enumerate(cell["tests"])
            )
            file.write("]}")
        file.write("]}\n")


@contextlib.contextmanager
def open_records(
    paths: list[Path], skip: Path | None = None, may_be_empty: bool = False
) -> Iterator[list[Stored]]:
    """Read every record in or below the paths, except an earlier merge's own in `skip`.

    Zips stay unpacked until the block ends.
    """
    with contextlib.ExitStack() as unpacked:
        stored = []
        for path in paths:
            if not path.exists():
                if may_be_empty:
                    continue
                raise UsageError(f"{path}: no such file or folder; name a run's --out folder")
            found = list(_find(path, skip and skip.resolve(), unpacked))
            if skip and not found and path.resolve() == skip.resolve() and (path / REPORT).exists():
                raise UsageError(f"--out {skip}: holds a record to merge; name another folder")
            if not found and not may_be_empty:
                raise UsageError(f"{path}: holds no {REPORT} or {JOURNAL}; name a run's folder")
            stored += _without_older([Stored(file.parent, _read(file, at)) for file, at in found])
        yield stored


def _without_older(stored: list[Stored]) -> list[Stored]:
    """Drop each run that lies in the folder of a later one, which did not clear it away."""
    started = {folder: record.get("started", 0) for folder, record in stored}
    return [job for job in stored if started[job.folder] >= started.get(job.folder.parent, 0)]


def read_one(path: Path, out: Path | None = None) -> Record:
    """The record at a path. A download of several jobs' artifacts counts as their merge."""
    with open_records([path]) as stored:
        if out and any(job.folder.resolve() == out.resolve() for job in stored):
            raise UsageError(f"--out {out}: holds the record itself; name another folder")
        records = [job.record for job in stored]
    if len(records) == 1:
        return records[0]
    from orchestrator.record.merge import merge

    return merge(records)


def _find(
    path: Path, skip: Path | None, unpacked: contextlib.ExitStack, zips_left: int = 3
) -> Iterator[tuple[Path, str]]:
    """Yield each report or journal, with the name that messages give it."""
    if path.is_file() and path.suffix.lower() == ".zip":
        if zips_left == 0:
            raise UsageError(f"{path.name}: is a zip too deep inside others; unpack them first")
        folder = _unpack(path, unpacked)
        for file, label in _find(folder, skip, unpacked, zips_left - 1):
            yield file, label.replace(str(folder), str(path))
    elif path.is_file():
        yield path, str(path)
    elif (path / JOURNAL).is_file():
        source = path / REPORT if (path / REPORT).is_file() else path / JOURNAL
        yield source, str(source)
        # nox gives each of several sessions a folder within --out, where an older run may lie.
        for journal in sorted(path.glob(f"*/{JOURNAL}")) if skip else ():
            yield from _find(journal.parent, skip, unpacked, zips_left)
    elif (path / REPORT).is_file() and path.resolve() != skip:
        yield path / REPORT, str(path / REPORT)
    else:
        for child in sorted(path.iterdir()):
            is_folder = child.is_dir() and not child.is_symlink()
            if is_folder or child.suffix.lower() == ".zip":
                yield from _find(child, skip, unpacked, zips_left)


def _unpack(path: Path, unpacked: contextlib.ExitStack) -> Path:
    import tempfile
    import zipfile

    folder = Path(unpacked.enter_context(tempfile.TemporaryDirectory(prefix="orchestrator-")))
    try:
        with zipfile.ZipFile(path) as archive:
            archive.extractall(folder)
    except Exception as error:  # zipfile passes on whatever its decompressors and parsers raise
        if isinstance(error, OSError) and error.errno in _NOT_THE_ZIPS_FAULT:
            raise
        raise UsageError(f"{path}: the zip is damaged ({error}); download it again") from None
    return folder


_FROM_BAD_DATA = (
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    ArithmeticError,
    RecursionError,
    StopIteration,
)


def _read(file: Path, label: str) -> Record:
    try:
        record: Any = replay(file.parent) if file.name == JOURNAL else json.loads(file.read_bytes())
    except _FROM_BAD_DATA as error:
        raise _damaged(label, str(error)) from None
    version = record.get("format") if isinstance(record, dict) else None
    if isinstance(version, int) and version > FORMAT:
        raise UsageError(
            f"{label}: format {version} is newer than this release reads ({FORMAT}); "
            "upgrade nox-orchestrator"
        )
    if flaw := _flaw(record, Record) or _impossible(record):
        raise _damaged(label, flaw.lstrip(". "))
    migrate(record)
    if not record["cells"] and not record.get("problems"):
        message = f"{label} holds no cell: its run ended before it began one"
        record["problems"] = [Problem(kind="missing", message=message)]
    return typing.cast(Record, record)


def _damaged(label: str, flaw: str) -> UsageError:
    return UsageError(
        f"{label}: is damaged or not a record ({flaw}); download it again, "
        f"or give `orchestrator merge` the run's {JOURNAL}"
    )


_hints = functools.cache(typing.get_type_hints)


def _flaw(value: Any, hint: Any) -> str | None:
    """Where a value departs from its type in the record. Keys that we do not know are kept."""
    if (hint is float and type(value) is float) or (hint in (int, float) and type(value) is int):
        return None if -1e18 < value < 1e18 else " is out of range"
    if hint is Any or type(value) is hint:
        return None
    if typing.get_origin(hint) is typing.Literal:
        return None if value in typing.get_args(hint) else f" is the unknown {value!r:.40}"
    if typing.get_origin(hint) in (typing.Union, types.UnionType):
        flaws = [_flaw(value, option) for option in typing.get_args(hint)]
        return flaws[0] if all(flaws) else None
    container = dict if typing.is_typeddict(hint) else typing.get_origin(hint)
    if container is None or not isinstance(value, container):
        return f" is not a {(container or hint).__name__}"
    if typing.is_typeddict(hint):
        if missing := hint.__required_keys__ - value.keys():
            return f" lacks {min(missing)!r}"
        hints = _hints(hint)
        parts = [(key, item, hints.get(key, Any)) for key, item in value.items()]
    else:
        pairs = value.items() if container is dict else enumerate(value)
        item_hint = typing.get_args(hint)[-1]
        parts = [(key, item, item_hint) for key, item in pairs]
    for key, item, item_hint in parts:
        if flaw := _flaw(item, item_hint):
            return f".{key}{flaw}"
    return None


def _impossible(record: Record) -> str | None:
    """Name a value that has the right type but that no run writes."""
    for cell in record["cells"]:
        if not 0 <= cell.get("started", 0) < 1e11:
            return "a cell's time is out of range"
        for shard in cell.get("shards", []):
            if not 1 <= shard["index"] <= shard["count"] <= MAX_SHARDS:
                return f"there is no shard {shard['index']}/{shard['count']}"
        if any(len(pair) < 2 for pair in cell.get("properties", [])):
            return "a property of a cell lacks its name or its value"
        for test in cell["tests"]:
            for attempt in (test, *test.get("attempts", [])):
                if any(len(pair) < 2 for pair in attempt.get("properties", [])):
                    return f"a property of {test['id']} lacks its name or its value"
    return None


def log_of(stored: Stored, relative: str) -> Path | None:
    """A worker's log, if the record's folder really holds it."""
    try:
        path = Path(os.path.realpath(stored.folder / relative))
    except ValueError:  # no file can have this name
        return None
    return path if path.is_relative_to(stored.folder.resolve()) and os.path.isfile(path) else None
