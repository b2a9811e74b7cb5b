"""The typed, frozen form of a matrix.

These are named tuples because importing dataclasses would slow every start.
"""

from collections.abc import Mapping
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from orchestrator.errors import UsageError
from orchestrator.matrix import placeholders
from orchestrator.matrix.axes import Condition, PythonVersion
from orchestrator.matrix.keys import GROUP_DEFAULTS, SELECTORS
from orchestrator.matrix.kinds import Invalid, Table
from orchestrator.matrix.layers import Layer
from orchestrator.protocol import choices

if TYPE_CHECKING:  # the state machine imports this module, and must not reach the disk
    from pathlib import Path

CATCH_ALL = "parallel"
FREE_THREADED_COPIES = 4
MAX_SHARDS = 9999  # the most that `run --shard` takes


class Group(NamedTuple):
    """A set of a cell's tests, or one command, and how its workers run."""

    name: str
    threads: int
    workers: int | None  # None is "auto"
    env: Mapping[str, str]
    paths: tuple[str, ...] = ()
    markers: str = ""
    uses: tuple[str, ...] = ()
    command: tuple[str, ...] = ()
    junit: tuple[str, ...] = ()
    iterations: int = 1
    split: choices.Split = "module"
    exclusive: bool = False
    isolate: choices.Isolate = "none"
    timeout: float = 300
    retries: int = 0
    gpus: int = 0
    gpu_memory: int = 1 << 30
    max_tests: int | None = None
    max_memory: int | None = None
    leaks: choices.LeakPolicy = "report"
    wrapper: tuple[str, ...] = ()
    fixtures: choices.Fixtures = "shared"
    after_failure: choices.AfterFailure | None = None  # None: by its threads and GPUs
    sanitizer: choices.Sanitizer = "none"
    min_threaded: str | None = None  # such as "80%"

    @property
    def is_catch_all(self) -> bool:
        return not (self.paths or self.markers or self.uses or self.command)

    @property
    def restarts_after_failure(self) -> bool:
        if self.after_failure is None:
            return self.threads > 1 or self.gpus > 0
        return self.after_failure == "restart"


class Install(NamedTuple):
    """All that a matrix says about a cell's environment."""

    python: str  # empty until it is measured, where `environment` stands in for the axis
    cuda: str | None
    deps: tuple[str, ...] = ()
    requirements: tuple[str, ...] = ()
    dependency_groups: tuple[str, ...] = ()
    constraints: tuple[str, ...] = ()
    indexes: tuple[str, ...] = ()
    bindings: str | bool = True
    package: choices.Package | None = None  # None: decided by the project's pyproject.toml
    extras: tuple[str, ...] = ()
    build_env: Mapping[str, str] = MappingProxyType({})
    config_settings: Mapping[str, list[str]] = MappingProxyType({})
    build_ignore: tuple[str, ...] = ()
    resolution: choices.Resolution | None = None
    prerelease: choices.Prerelease | None = None
    refresh: tuple[str, ...] = ()
    interpreter: str | None = None
    environment: str | tuple[str, ...] | None = None
    lock: str | Literal[False] | None = None


class SetupStep(NamedTuple):
    """A command that runs in the cell before its tests."""

    run: tuple[str, ...] = ()
    cwd: str = "."
    inputs: tuple[str, ...] = ()


class XfailRule(NamedTuple):
    """A known failure: an error that is expected in some tests, on some machines."""

    error: str
    reason: str
    paths: tuple[str, ...] = ()
    machine: Condition | None = None


class Ci(NamedTuple):
    """How a cell becomes CI jobs."""

    runs_on: Any = None
    container: Any = None
    shards: int = 1
    batch: tuple[str, ...] = ()
    timeout_minutes: int | None = None
    allow_failure: bool = False
    download: tuple[Table, ...] = ()  # each with `pattern`, and perhaps `path` and `job`
    before: tuple[Table, ...] = ()  # each with `run`, or with `uses` and perhaps `with` and `env`
    cache: tuple[str, ...] = ()


class NamedRow(NamedTuple):
    """An entry of `rows` whose `id` stands for its own axes in the names of its cells."""

    id: str
    axes: frozenset[str]


class Cell(NamedTuple):
    """One value of each axis, with all the settings that apply to it."""

    id: str
    matrix: str
    axes: Mapping[str, str]
    settings: Table  # as the record keeps them: {root} and {env:NAME} are still unfilled
    layers: tuple[Layer, ...]  # where the settings came from
    install: Install
    groups: tuple[Group, ...]  # in the order in which they choose tests
    xfail: tuple[XfailRule, ...]
    ci: Ci
    env: Mapping[str, str]
    tests: tuple[str, ...] = ()
    cwd: str = "."
    pytest_args: tuple[str, ...] = ()
    setup: tuple[SetupStep, ...] = ()
    collect: choices.Collect = "auto"
    session_hooks: choices.SessionHooks = "auto"
    gil: choices.Gil = "require-off"
    missing_gpu: choices.MissingGpu = "fail"
    row: NamedRow | None = None

    @property
    def python(self) -> PythonVersion:
        return PythonVersion.parse(self.install.python)

    @property
    def free_threaded(self) -> bool:
        return self.install.python.endswith("t")

    @property
    def cuda_major(self) -> int | None:
        return int(self.axes["cuda"].split(".")[0]) if "cuda" in self.axes else None

    @property
    def group_names(self) -> list[str]:
        return [group.name for group in self.groups]

    def group(self, name: str) -> Group:
        return self.groups[self.group_names.index(name)]


class Matrix(NamedTuple):
    """The cells of one file, and what only `check` objects to."""

    name: str
    description: str
    cells: tuple[Cell, ...]
    excludes: Mapping[str, bool] = MappingProxyType({})  # where each is: whether it drops a cell
    overrides: Mapping[str, bool] = MappingProxyType({})  # likewise: whether it applies to a cell
    doubts: tuple[str, ...] = ()  # valid, but probably not what was meant


class Project(NamedTuple):
    """A root folder and its matrices."""

    root: "Path"
    matrices: tuple[Matrix, ...]

    @property
    def cells(self) -> list[Cell]:
        return [cell for matrix in self.matrices for cell in matrix.cells]


def _fields(table: Table, names: tuple[str, ...]) -> Table:
    """Pick the settings that are fields of a named tuple, with their lists frozen."""
    fields = {}
    for key, value in table.items():
        if (name := key.replace("-", "_")) in names:
            fields[name] = tuple(value) if isinstance(value, list) and name != "runs_on" else value
    return fields


def _group_names(settings: Table) -> list[str]:
    """Return the names of a cell's groups, in the order in which they choose tests."""
    tables = settings.get("groups", {})
    if settings.get("tests") is False:
        if commands := [name for name, table in tables.items() if table.get("command")]:
            return commands
        raise Invalid("`tests = false` leaves nothing to run; add a group with a `command`")
    rest = [name for name, table in tables.items() if not any(map(table.get, SELECTORS))]
    if len(rest) > 1:
        names = " and ".join(map(repr, rest))
        raise Invalid(f"{names} each take all the rest; give all but one `paths` or `markers`")
    if not rest and CATCH_ALL in tables:
        raise Invalid(f"no group takes the rest and {CATCH_ALL!r} is taken; add [groups.rest]")
    last = rest[0] if rest else CATCH_ALL
    return [*(name for name in tables if name != last), last]


def _groups(settings: Table, free_threaded: bool) -> tuple[Group, ...]:
    names = _group_names(settings)
    defaults = {key: settings[key] for key in settings.keys() & GROUP_DEFAULTS}
    groups = []
    for name in names:
        written = settings.get("groups", {}).get(name, {})
        table = {
            "threads": FREE_THREADED_COPIES if free_threaded else 1,
            "workers": "auto" if name == names[-1] else 1,
            **defaults,
            **written,
            "env": {**defaults.get("env", {}), **written.get("env", {})},
        }
        if written.get("command"):
            if others := sorted(written.keys() & SELECTORS.keys() - {"command"}):
                raise Invalid(
                    f"{name!r} has a `command`, so `{others[0]}` can give it no tests; "
                    "make them two groups"
                )
            table.update(threads=1, iterations=1, workers=1)
            # Beside it, another cell or group could write the files that it is judged by.
            if not all(
                glob.startswith(("{out}", placeholders.OUT)) for glob in written.get("junit", ())
            ):
                table["exclusive"] = True
        elif "junit" in written:
            raise Invalid(f"{name!r} has `junit` but no `command`; add one, or remove the key")
        if table["workers"] == "auto":
            table["workers"] = None
        groups.append(Group(name=name, **_fields(table, Group._fields)))
    return tuple(groups)


def make_cell(
    id: str,
    matrix: str,
    axes: Mapping[str, str],
    settings: Table,
    layers: tuple[Layer, ...] = (),
    python: str = "",
) -> Cell:
    """Make a cell from validated settings. Raises `Invalid` if its groups conflict."""
    python = axes.get("python", python)
    plain = ("cwd", "pytest_args", "collect", "session_hooks", "gil", "missing_gpu")
    rules = settings.get("xfail", [])
    return Cell(
        id=id,
        matrix=matrix,
        axes=axes,
        settings=settings,
        layers=layers,
        install=Install(python, axes.get("cuda"), **_fields(settings, Install._fields)),
        groups=_groups(settings, python.endswith("t")),
        xfail=tuple(XfailRule(**_fields(rule, XfailRule._fields)) for rule in rules),
        setup=tuple(
            SetupStep(**_fields(step, SetupStep._fields)) for step in settings.get("setup", [])
        ),
        ci=Ci(**_fields(settings.get("ci", {}), Ci._fields)),
        env=settings.get("env", {}),
        tests=tuple(settings.get("tests") or ()),
        **_fields(settings, plain),
    )


def bind(
    cell: Cell, root: "Path", environ: Mapping[str, str] | None, *, only_install: bool = False
) -> Cell:
    """Return the cell as it runs here, with `{root}`, `{env:NAME}` and escapes filled in.

    With no `environ`, `{env:NAME}` stays as it is. `settings` is never filled.
    """
    filled, folder = {}, root.as_posix()
    for key, value in cell.settings.items():
        is_needed = (
            key.replace("-", "_") in Install._fields if only_install else key not in ("ci", "vars")
        )
        finish = partial(placeholders.finish, root=folder, environ=environ if is_needed else None)
        try:
            filled[key] = placeholders.map_strings(value, finish)
        except Invalid as error:
            raise UsageError(f"{written_in(cell, key)}: {error}") from None
    return make_cell(
        cell.id, cell.matrix, cell.axes, filled, cell.layers, cell.install.python
    )._replace(settings=cell.settings, row=cell.row)


def written_in(cell: Cell, *keys: str) -> str:
    """Return the start of a message about a setting: the files that set it, and its key."""
    files: dict[str, None] = {}
    for place, table in cell.layers:
        for key in keys[:-1]:
            table = table.get(key, {})
        if keys[-1] in table:
            files[place.file] = None
    return f"{', '.join(files) or cell.id}: {'.'.join(keys)}"


def secrets_of(cell: Cell, environ: Mapping[str, str]) -> dict[str, str]:
    """Map each value that `{env:NAME}` brings in to the placeholder that stands for it."""
    settings = {**cell.settings, "ci": {}}  # what a container is handed never reaches a run
    names = (name for name in placeholders.names_in(settings) if name.startswith("env:"))
    return {environ[name[4:]]: f"{{{name}}}" for name in sorted(names) if name[4:] in environ}


def is_open(cell: Cell, key: str, group: str = "") -> bool:
    """Whether the matrix leaves a key to its default."""
    tables = [layer.table for layer in cell.layers]
    tables += [table.get("groups", {}).get(group, {}) for table in tables]
    return all(key not in table for table in tables)
