"""Every key of a matrix file. The reader and the JSON Schema both come from these tables."""

from __future__ import annotations

import json
import re
from collections import Counter
from typing import Any

from orchestrator.matrix import axes
from orchestrator.matrix.kinds import (
    FLAG,
    PATH,
    SECONDS,
    SHARE,
    SIZE,
    TEXT,
    Invalid,
    Kind,
    Place,
    Table,
    choice,
    count,
    list_of,
    mapping_of,
    open_table,
    read_text,
    table_of,
)
from orchestrator.matrix.values import (
    BINDINGS,
    CI_STEP,
    COMMAND,
    DEPENDENCIES,
    ENV,
    ENVIRONMENT,
    ERROR_PATTERN,
    LOCK,
    MARKERS,
    PASSED_THROUGH,
    PATHS,
    TESTS,
    TEXTS,
    WORD,
    WORDS,
    not_empty,
)
from orchestrator.protocol import choices

FORMAT = 1
NAME = r"\w[\w.+-]*"
NAME_RULE = "use letters, digits and . _ + -"
_AXIS_NAME = r"[A-Za-z_][\w-]*"
_AXIS_RULE = "start with a letter and use letters, digits, _ and -"
AT_THE_TOP = (
    "belongs at the top of the file, above the first [table]; in TOML it slid under this one"
)


def _read_name(value: Any, place: Place) -> str:
    name = read_text(value, place)
    if not re.fullmatch(NAME, name):
        raise Invalid(f"{name!r} cannot be part of a session's name; {NAME_RULE}")
    return name


def _read_format(value: Any, place: Place) -> int:
    if str(value) != str(FORMAT):
        raise Invalid(f"this release reads format {FORMAT}, not {value}; upgrade nox-orchestrator")
    return FORMAT


_VARS = mapping_of(WORD, _AXIS_NAME, _AXIS_RULE)
_CONDITION = mapping_of(WORDS, _AXIS_NAME, _AXIS_RULE)
_WHEN = _CONDITION.described("Axis values that the cell must have.")
_OF_A_GROUP = "selects a group's tests; move it under [groups.NAME]"
_SELECTS_ALL = ", which would select every test; name one or remove the key"

GROUP_DEFAULTS = {
    "threads": count(1).described("Concurrent copies of each test. Default: 4, or 1 with the GIL."),
    "iterations": count(1).described("Runs of each copy. Default: 1."),
    "workers": count(1, auto=True).described("At most this many of the group's processes at once."),
    "split": choice(choices.Split).described("Whether a module may be spread over workers."),
    "exclusive": FLAG.described("Nothing else of the run, or on its GPUs, goes at the same time."),
    "isolate": choice(choices.Isolate).described("A fresh process for each."),
    "timeout": SECONDS.described("Seconds a test. Default: 300."),
    "retries": count(0).described("Retries of a failed test, each in a fresh process."),
    "gpus": count(0).described("Devices that each worker needs. Default: 0."),
    "gpu-memory": SIZE.described("Device memory to count for each worker. Default: 1GiB."),
    "max-tests": count(1).described("Replace a worker after this many tests."),
    "max-memory": SIZE.described("Replace a worker past this resident size."),
    "leaks": choice(choices.LeakPolicy).described("What a leak does to its test."),
    "env": ENV.described("Environment variables for the workers."),
    "wrapper": TEXTS.described("A command prefix, such as compute-sanitizer."),
    "fixtures": choice(choices.Fixtures).described("Whether copies of a test share its fixtures."),
    "min-threaded": SHARE.described("The least share of the tests that must have copies."),
    "after-failure": choice(choices.AfterFailure).described("Whether the rest get a new worker."),
    "sanitizer": choice(choices.Sanitizer).described("Its reports fail the tests behind them."),
}
SELECTORS = {
    "paths": not_empty(PATHS, _SELECTS_ALL).described(
        "Folders, files or globs, each with an optional ::name glob."
    ),
    "markers": MARKERS.described("A pytest -m expression."),
    "uses": not_empty(TEXTS, _SELECTS_ALL).described("Fixtures whose tests the group takes."),
    "command": COMMAND.described("In place of tests: a command, judged by its exit code."),
}
_SETUP_STEP = table_of(
    {
        "run": COMMAND.described("The command, as a list of words."),
        "cwd": PATH.described("The folder that it starts in."),
        "inputs": PATHS.described("Globs. It runs only when these or the environment changed."),
    },
    required=("run",),
    misplaced=dict.fromkeys(("deps", "tests", "pytest-args", "rows", *GROUP_DEFAULTS), AT_THE_TOP),
)
_CELL_KEYS = {
    "deps": DEPENDENCIES.described("Requirements, local paths and wheel globs to install."),
    "requirements": PATHS.described("Requirement files to install."),
    "dependency-groups": PATHS.described('Dependency groups: "test", "sub/pyproject.toml:test".'),
    "constraints": DEPENDENCIES.described("Constraint files or specifiers."),
    "indexes": DEPENDENCIES.described("Index URLs, or folders of wheels, beside the default."),
    "bindings": BINDINGS.described(
        "A specifier in place of the cuda axis's own, or false where deps bring the bindings."
    ),
    "package": choice(choices.Package).described("How the project is installed."),
    "extras": TEXTS.described("Extras of the project to install."),
    "tests": TESTS.described("pytest's path arguments, or false for only the `command` groups."),
    "cwd": PATH.described("The folder that pytest starts in."),
    "pytest-args": TEXTS.described("More arguments for pytest."),
    "collect": choice(choices.Collect).described("Whether each worker imports every module."),
    "session-hooks": choice(choices.SessionHooks).described(
        '"xdist" says that the suite\'s hooks are right with a controller and workers.'
    ),
    "gil": choice(choices.Gil).described("For free-threaded cells."),
    "missing-gpu": choice(choices.MissingGpu).described("What a cell does with no usable GPU."),
    "setup": list_of(_SETUP_STEP).described("Commands to run in the cell before its tests."),
    "build-env": ENV.described("Environment variables for what is built."),
    "config-settings": mapping_of(TEXTS, r"[^=\0]+", "a setting's name cannot hold =").described(
        "PEP 517 settings for what is built."
    ),
    "build-ignore": PATHS.described("Globs of files that do not make the project stale."),
    "resolution": choice(choices.Resolution).described("As uv's --resolution."),
    "prerelease": choice(choices.Prerelease).described("As uv's --prerelease."),
    "refresh": TEXTS.described("Packages to resolve and fetch anew on each run."),
    "interpreter": PATH.described("A path or command. It must be what `python` says."),
    "environment": ENVIRONMENT.described(
        'One that exists: "current", a prefix, a Python, or the words that run a command in it.'
    ),
    "lock": LOCK.described("The project's uv.lock or pylock.toml, or false if that is not wanted."),
}
# Matrices may have axes with these names, since they were free in the first release of format 1.
ALSO_AXIS_NAMES = {
    *("fixtures", "after-failure", "sanitizer", "uses", "command", "setup", "build-env"),
    *("config-settings", "build-ignore", "resolution", "prerelease", "refresh", "interpreter"),
    *("rows", "session-hooks", "environment", "lock", "min-threaded"),
}
_RESERVED = {
    *(_CELL_KEYS.keys() - ALSO_AXIS_NAMES),
    *("format", "extends", "description", "axes", "exclude", "include", "vars"),
    *("groups", "overrides", "xfail", "ci", "env", "wrapper", "id", "root"),
}
_AT_THE_TOP = dict.fromkeys(
    _RESERVED - {"id", "root"} | {"rows", *GROUP_DEFAULTS, *_CELL_KEYS}, AT_THE_TOP
)

_MACHINE = table_of(dict.fromkeys(("os", "arch", "gpu", "driver", "driver-model"), WORDS))
_XFAIL = table_of(
    {
        "error": ERROR_PATTERN.described("A regular expression."),
        "reason": TEXT.described("Why the failure is expected."),
        "paths": SELECTORS["paths"],
        "when": _WHEN,
        "machine": _MACHINE.described("Facts that the machine must have."),
    },
    required=("error", "reason"),
    misplaced=_AT_THE_TOP,
)
_DOWNLOAD = table_of(
    {
        "pattern": not_empty(TEXT, "; name an artifact").described("An artifact's name or a glob."),
        "path": PATH.described("The folder that its files go to. Default: the root."),
        "job": TEXT.described("On GitLab, the parent's job that made it. Default: `pattern`."),
    },
    required=("pattern",),
    misplaced=_AT_THE_TOP,
)
_CI = table_of(
    {
        "runs-on": PASSED_THROUGH.described("Runner labels, GitLab's tags or a partition."),
        "container": PASSED_THROUGH.described("GitHub's container; GitLab's image."),
        "shards": count(1).described("Jobs to split each cell over."),
        "batch": TEXTS.described("Axes whose cells share a job."),
        "timeout-minutes": count(1).described("The job's time limit."),
        "allow-failure": FLAG.described("The cell may be red without failing the pipeline."),
        "download": list_of(_DOWNLOAD).described("Artifacts to fetch before a job's tests."),
        "before": list_of(CI_STEP).described("Steps to run before a job's tests."),
        "cache": PATHS.described("Folders that jobs keep from run to run, such as kernel caches."),
    },
    misplaced=_AT_THE_TOP,
)
_JUNIT = not_empty(PATHS, '; name the files, such as "{out}/*.xml"').described(
    "Globs of the JUnit files that the group's command writes. Their tests become its entries."
)
GROUP_KEYS = {**SELECTORS, "junit": _JUNIT, **GROUP_DEFAULTS}
_GROUP = table_of(GROUP_KEYS, misplaced=_AT_THE_TOP)

SETTINGS = {
    **_CELL_KEYS,
    **GROUP_DEFAULTS,
    "vars": _VARS.described("Placeholder values that stay out of the cell's id."),
    "groups": mapping_of(_GROUP, NAME, NAME_RULE).described("Sets of tests and how they run."),
    "xfail": list_of(_XFAIL).described("Known failures."),
    "ci": _CI.described("How the cells become CI jobs."),
}


def _check_axis_name(name: str, advice: str) -> None:
    key = name.replace("_", "-")
    if key in SELECTORS.keys() - ALSO_AXIS_NAMES:
        raise Invalid(_OF_A_GROUP)
    if key in _RESERVED:
        raise Invalid("is reserved; rename the axis" if key in ("id", "root") else advice)
    if not re.fullmatch(_AXIS_NAME, name):
        raise Invalid(f"rename it: {_AXIS_RULE}")
    if name.lower() in axes.BUILT_IN and name not in axes.BUILT_IN:
        raise Invalid(f"write it in lower case: {name.lower()!r}")


def _axis_value(axis: str) -> Kind:
    return Kind(lambda value, place: axes.checked_value(axis, WORD.read(value, place)), {})


def _is_misplaced_setting(key: str, written: Any) -> bool:
    if key in ALSO_AXIS_NAMES:  # the values of an axis are never tables
        items = written if isinstance(written, list) else [written]
        return any(isinstance(item, dict) for item in items)
    # `threads = [1, 4]` is somebody's axis; a lone `threads = 4` is the setting, misplaced.
    return key in GROUP_DEFAULTS and not isinstance(written, list)


def _read_axis(axis: str, written: Any, place: Place) -> list[str]:
    if _is_misplaced_setting(axis.replace("_", "-"), written):
        raise Invalid(AT_THE_TOP)
    _check_axis_name(axis, AT_THE_TOP)
    values = list_of(_axis_value(axis)).read_or_complain(written, place) or []
    if written == []:
        place.complain("is empty, which leaves no cell; list a value or remove the axis")
    for item, times in Counter(values).items():
        if times > 1:
            place.complain(f"duplicate value {item!r}; list it once")
    return values


_ROW_KEYS = {"id": Kind(_read_name, {"type": "string"}), "vars": _VARS, "env": ENV}
NOT_AXES = tuple(_ROW_KEYS)


def _read_in_row(key: str, value: Any, place: Place) -> Any:
    if key in _ROW_KEYS:
        return _ROW_KEYS[key].read(value, place)
    advice = "a row holds only axis values, id, vars and env; set this in [[overrides]]"
    _check_axis_name(key, advice)
    return _axis_value(key).read(value, place)


_AXES = open_table(
    _read_axis,
    {
        "properties": {
            "python": WORDS.described('"3.14" has the GIL, "3.14t" is free-threaded.').schema,
            "cuda": WORDS.described('"12", "13", "13.0" or "13.0.2".').schema,
        },
        "propertyNames": {"not": {"enum": sorted(_RESERVED)}},
        "additionalProperties": WORDS.schema,
    },
)
_ROW = open_table(
    _read_in_row,
    {
        "properties": {key: kind.schema for key, kind in _ROW_KEYS.items()},
        "additionalProperties": WORD.schema,
    },
    wanted='a table such as { python = "3.14t", cuda = "13" }',
)
_OVERRIDE = table_of({"when": _WHEN, **SETTINGS}, required=("when",), misplaced=_AT_THE_TOP)

MATRIX_FILE = table_of(
    {
        "format": Kind(_read_format, {"const": FORMAT}).described("The format's version."),
        "extends": PATHS.described("The file, beside this one, that it builds on."),
        "description": TEXT.described("Shown by nox -l."),
        "axes": _AXES.described("There is one cell for each combination of values."),
        "exclude": list_of(_CONDITION).described("Combinations to drop."),
        "rows": not_empty(list_of(_ROW), "; list a row or remove the key").described(
            "Rows that are each multiplied with the axes."
        ),
        "include": list_of(_ROW).described("Rows to add as written."),
        "overrides": list_of(_OVERRIDE).described("Settings for the cells that match."),
        **SETTINGS,
    },
    misplaced={
        **dict.fromkeys(axes.BUILT_IN, "is an axis; move it under [axes]"),
        **dict.fromkeys(SELECTORS, _OF_A_GROUP),
        "junit": "belongs to a group with a `command`; move it under [groups.NAME]",
    },
)
CELL_SETTINGS = table_of(SETTINGS)


def json_schema() -> str:
    """Describe the matrix format for editors. schema.json holds this text."""
    definitions: Table = {}

    def with_references(value: object, key: str = "") -> object:
        """Move each described key to `definitions`, since most may stand in several places."""
        if isinstance(value, list):
            return [with_references(item) for item in value]
        if not isinstance(value, dict):
            return value
        table = {name: with_references(item, name) for name, item in value.items()}
        is_described = isinstance(table.get("description"), str)
        if is_described and definitions.setdefault(key, table) == table:
            return {"$ref": f"#/definitions/{key}"}
        return table

    head = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "nox-orchestrator matrix",
        **{key: with_references(value) for key, value in MATRIX_FILE.schema.items()},
    }
    lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in definitions.items())
    return f'{json.dumps(head)[:-1]}, "definitions": {{\n' + ",\n".join(lines) + "\n}}\n"
