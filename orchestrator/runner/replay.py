"""From a recorded cell back to a job: the same settings, packages, seeds and order."""

from __future__ import annotations

import itertools
import os
import re
from collections import deque
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from orchestrator.environments.spec.recipe import as_local
from orchestrator.errors import CannotRun, UsageError
from orchestrator.matrix import axes
from orchestrator.matrix.keys import CELL_SETTINGS, NAME
from orchestrator.matrix.kinds import Invalid, Place
from orchestrator.matrix.model import bind, make_cell
from orchestrator.protocol.ids import module_of
from orchestrator.record import types
from orchestrator.runner.job import Job, Script
from orchestrator.runner.run import RECORDED_VARIABLES

_RESOLVED_ALREADY = (
    "requirements",
    "dependency-groups",
    "constraints",
    "extras",
    "refresh",
    "lock",
)


def job_of(recorded: types.Cell, root: Path) -> Job:
    """Make a job of a recorded cell, with no tests chosen yet. No matrix file is read."""
    if "settings" not in recorded:
        raise UsageError(f"{recorded['id']} never started, so the record cannot repeat it")
    if "search" in recorded:
        raise UsageError(f"{recorded['id']} is from `races`; each finding has a command of its own")
    place = Place("the record", recorded["id"], [])
    settings = CELL_SETTINGS.read(recorded["settings"], place)
    if recorded["packages"]:
        settings = {key: value for key, value in settings.items() if key not in _RESOLVED_ALREADY}
        settings.update(deps=_exact_packages(recorded, root), bindings=False, package="none")
    try:
        if not re.fullmatch(NAME, recorded["id"]) or not (
            "python" in recorded["axes"] or "environment" in settings
        ):
            raise Invalid("is not a cell")
        values = {axis: axes.checked_value(axis, text) for axis, text in recorded["axes"].items()}
        cell = make_cell(
            recorded["id"], recorded.get("matrix", ""), values, settings, (), _python_of(recorded)
        )
        if not set(cell.group_names).issuperset(test["group"] for test in recorded["tests"]):
            raise Invalid("has tests of a group that its settings lack")
    except Invalid as error:
        place.complain(str(error))
    if place.problems:
        raise UsageError(f"{place.problems[0]}; the record is damaged, so download it again")
    ran = set(recorded.get("groups", [])) - set(recorded.get("groups_without_gpu", []))
    inherited = {name: text for name, text in os.environ.items() if name not in RECORDED_VARIABLES}
    variables = recorded.get("environment", {})
    return Job(
        cell=bind(cell, root, os.environ),
        groups=tuple(name for name in cell.group_names if name in ran),
        pytest_args=tuple(map(_with_secrets, recorded.get("pytest_args", []))),
        hash_seed=recorded.get("hash_seed"),
        shuffle_seed=recorded.get("shuffle_seed"),
        recorded_ids=[test["id"] for test in recorded["tests"]],
        run_options=tuple(recorded.get("run_options", ())),
        had_lead=types.had_lead(recorded),
        exact=bool(recorded["packages"]),
        environment=inherited | {k: v for k, v in variables.items() if k in RECORDED_VARIABLES},
    )


def _python_of(recorded: types.Cell) -> str:
    """The measured Python as a value of the python axis, or nothing."""
    found = re.match(r"3\.[0-9]+", str(recorded["facts"].get("python")))
    return found[0] + "t" * bool(recorded["facts"].get("free_threaded")) if found else ""


def _with_secrets(argument: str) -> str:
    return re.sub(r"\{env:(\w+)\}", lambda found: os.environ.get(found[1], found[0]), argument)


def _exact_packages(recorded: types.Cell, root: Path) -> list[str]:
    sources = recorded.get("sources", {})
    for name, source in sources.items():
        if "{" not in source and (local := as_local(source, root)) and not local.path.exists():
            raise CannotRun(
                f"{recorded['id']} installed {name} from {source}, which is not here; "
                "download or build it first"
            )
    # What an `environment` has is taken as it is here.
    pins = {
        name: recorded["packages"].get(name) for name in recorded.get("layer", recorded["packages"])
    }
    return [sources.get(name, f"{name}=={pin}") for name, pin in pins.items() if pin]


def with_group(job: Job, name: str, **changes: Any) -> Job:
    """The job with some of a group's settings changed, in what it records too."""
    cell = job.cell
    groups = tuple(
        group._replace(**changes) if group.name == name else group for group in cell.groups
    )
    tables = cell.settings.get("groups", {})
    keys = {field.replace("_", "-"): value for field, value in changes.items()}
    settings = {**cell.settings, "groups": {**tables, name: {**tables.get(name, {}), **keys}}}
    return job._replace(cell=cell._replace(groups=groups, settings=settings))


def script_of(group: str, entries: Iterable[str]) -> Script:
    """Make a script from test ids, and from module names, which are only imported."""
    steps = [
        (module, [entry for entry in same if entry != module])
        for module, same in itertools.groupby(entries, module_of)
    ]
    return Script(group, steps)


def history_of(worker: types.Worker) -> list[str]:
    """What a worker did, in order: each module as it was imported, and each test."""
    modules, after = deque(worker["modules"]), deque(worker.get("imported_after", ()))
    entries: dict[str, None] = {}
    for ran, test_id in enumerate(worker["tests"]):
        while after and after[0] <= ran:
            after.popleft()
            entries[modules.popleft()] = None
        while modules and not after and module_of(test_id) not in entries:  # an older record
            entries[modules.popleft()] = None
        entries[test_id] = None
    return [*entries, *modules]


def before(recorded: types.Cell, test: types.Test) -> list[str]:
    """What the test's worker had done before it, when it first failed."""
    failures = [tried for tried in test.get("attempts", []) if tried["outcome"] in types.FAILING]
    name = (failures[0] if failures else test).get("worker")
    for worker in recorded.get("workers", []):
        if worker["id"] == name:
            return list(itertools.takewhile(test["id"].__ne__, history_of(worker)))
    return []


def scripted(job: Job, test: types.Test, earlier: Sequence[str]) -> Job:
    """Narrow a job to one fresh worker that goes through `earlier` and then the test."""
    job = job._replace(groups=(test["group"],))
    if job.cell.group(test["group"]).command:
        return job
    if "::" in test["id"] and test["threads"] == 0 and test["outcome"] != "not-run":
        return job._replace(only=frozenset([test["id"]]))  # a class that could not be collected
    return job._replace(
        only=frozenset(), scripts=[script_of(test["group"], [*earlier, test["id"]])]
    )


def whole(job: Job, recorded: types.Cell) -> Job:
    """Let a job repeat each worker's tests in order, and then run those that none reached."""
    seen: set[str] = set()
    scripts = []
    for worker in sorted(recorded.get("workers", []), key=lambda worker: worker["started"]):
        # A test that ran again was a retry or a repeat, and will be so again.
        if not seen.issuperset(worker["tests"]) and worker["group"] in job.groups:
            entries = [entry for entry in history_of(worker) if entry not in seen]
            scripts.append(script_of(worker["group"], entries))
            seen.update(worker["tests"])
    if not recorded["tests"]:
        return job
    rest = (types.runnable_id(test) for test in recorded["tests"] if not test.get("excused"))
    return job._replace(only=frozenset(rest) - seen, scripts=scripts)
