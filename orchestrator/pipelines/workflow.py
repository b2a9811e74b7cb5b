"""A whole GitHub workflow. It names no cell: its plan job reads the matrices."""

from __future__ import annotations

import re
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from orchestrator.matrix.kinds import Table
from orchestrator.matrix.project import FOLDER
from orchestrator.pipelines import commands, github
from orchestrator.pipelines.commands import Pipeline
from orchestrator.pipelines.github import Slot, Slots, key_of
from orchestrator.pipelines.jobs import ARTIFACT_PREFIX

_CHECKOUT = "actions/checkout@v7"
_SETUP_UV = "astral-sh/setup-uv@v9.0.0"  # it has no moving tags
_UPLOAD = "actions/upload-artifact@v7"
_DOWNLOAD = "actions/download-artifact@v8"
_RESTORE, _SAVE = "actions/cache/restore@v6", "actions/cache/save@v6"
_ALWAYS = "${{ always() }}"
_CALL = "workflow_call"
_CHARACTERS = r"A-Za-z0-9_ .,=()*?+/-"
CHECK_NAME = rf"[A-Za-z0-9_][{_CHARACTERS}]{{0,99}}"
_MAX_DETAIL = 80
_GENERATED = re.compile(
    r"#   orchestrator ci workflow\b.*?(?: --name '?([^'\n]+)'?)?$", re.MULTILINE
)
_FIRST_RELEASE_NAME = "merge"

# A self-hosted runner outlives its job, so the tool goes where the runner cleans up.
_INSTALL = f"""\
export UV_TOOL_DIR="$RUNNER_TEMP/orchestrator" UV_TOOL_BIN_DIR="$RUNNER_TEMP/orchestrator-bin"
{commands.UV_INSTALL} "${commands.INSTALL}"
echo "$UV_TOOL_BIN_DIR" >> "$GITHUB_PATH"
"""
# Each step has a shell of its own, so what the lines export is handed on, as it is elsewhere.
# The runner builds a container's PATH from $GITHUB_PATH alone, and puts its last line first.
_BEFORE = """\
for _name in $(compgen -e); do printf -v "_had_$_name" %s "=${!_name}"; done
eval "$ORCHESTRATOR_BEFORE"
for _name in $(compgen -e); do
  _had=_had_$_name _value=${!_name}
  if [[ ${!_had-} == "=$_value" || $_name =~ ^(_|PWD|OLDPWD|SHLVL)$ ]]; then continue; fi
  if [[ $_name == PATH && $RUNNER_OS == Windows ]]; then _value=$(cygpath -wp "$PATH"); fi
  printf '%s\\n' "$_name<<END_$$" "$_value" "END_$$" >> "$GITHUB_ENV"
  if [[ $_name != PATH || $RUNNER_OS == Windows ]]; then continue; fi
  IFS=: read -ra _folders <<< "$PATH"
  for ((_i = ${#_folders[@]} - 1; _i >= 0; _i--)); do echo "${_folders[_i]}"; done >> "$GITHUB_PATH"
done
"""
_GIT_IN_A_CONTAINER = {
    "name": "Provide git",
    "if": "${{ matrix.container }}",
    "working-directory": ".",  # the project's folder comes with the checkout
    "run": commands.PROVIDE_GIT,
}


class WorkflowOptions(NamedTuple):
    """What only a GitHub workflow is asked for."""

    check_name: str
    events: Sequence[str]
    branches: Sequence[str]
    schedules: Sequence[str]
    secrets: Sequence[str]

    @property
    def artifact_prefix(self) -> str:
        """What sets a called workflow's artifacts apart from the others of the same run."""
        if _CALL not in self.events:
            return ""
        words = re.findall(r"[A-Za-z0-9]+", self.check_name)
        return "-".join([*words[:4], f"{zlib.crc32(self.check_name.encode()):08x}", ""])


def workflow(pipeline: Pipeline, options: WorkflowOptions, slots: Slots) -> Table:
    shell = {"shell": "bash"}
    if pipeline.folder:
        shell["working-directory"] = pipeline.folder
    on = _on(options)
    document: Table = {
        "name": re.sub(r"[^\w .+*?-]", "_", " ".join(pipeline.selection)) or "matrices",
        "on": on,
        "permissions": {"contents": "read"},
    }
    # A new push to a pull request frees the GPUs that the last one holds. In a called workflow,
    # `github` describes the caller, and sharing a group with it would cancel it.
    if list(on) != [_CALL]:
        group = "${{ github.workflow_ref }}-${{ github.event.number || github.run_id }}"
        document["concurrency"] = {
            "group": options.artifact_prefix + group,
            "cancel-in-progress": True,
        }
    jobs = {
        "plan": _plan(pipeline, options, slots),
        "test": _test(pipeline, options, slots),
        "merge": _merge(pipeline, options),
    }
    return {**document, "defaults": {"run": shell}, "jobs": jobs}


def _on(options: WorkflowOptions) -> Table:
    on: Table = {event: {} for event in options.events}
    if options.branches:
        on["push"] = {"branches": list(options.branches)}
    if options.schedules:
        on["schedule"] = [{"cron": schedule} for schedule in options.schedules]
    if _CALL in on and options.secrets:
        # GitHub hands on its own secrets by itself, and refuses their names here.
        names = (name for name in options.secrets if not name.upper().startswith("GITHUB_"))
        on[_CALL] = {"secrets": {name: {"required": False} for name in names}}
    return on


def _expression(code: str) -> str:
    return f"${{{{ {code} }}}}"


def _text(value: str) -> str:
    """Escape `${{`, which GitHub would evaluate even inside quotes."""
    return value.replace("${{", "${{ '${{' }}")


def _env(variables: Mapping[str, str]) -> Table:
    return {name: _text(value) for name, value in variables.items()}


def _setup(pipeline: Pipeline, cache_name: str) -> list[Table]:
    if pipeline.install:
        source, script = _text(pipeline.install), _INSTALL
    else:
        source = _expression(f"vars.{commands.INSTALL}")
        script = f': "${{{commands.INSTALL}:?{commands.NO_INSTALL}}}"\n{_INSTALL}'
    inputs = (f"{FOLDER}/**/*.toml", "pyproject.toml")
    cache = {
        "enable-cache": "auto",  # only on hosted runners: others keep their cache on disk
        "cache-suffix": cache_name,
        "cache-dependency-glob": "".join(f"{pipeline.folder}{glob}\n" for glob in inputs),
    }
    return [
        {"uses": _CHECKOUT, "with": {"persist-credentials": False}},
        {"uses": _SETUP_UV, "with": cache},
        {"name": "Install nox-orchestrator", "env": {commands.INSTALL: source}, "run": script},
    ]


def _cache(name: str, path: str, condition: str = "") -> tuple[Table, Table]:
    """Return the steps that restore and save a cache. A red run saves it too."""
    # A cache cannot be replaced, so each run saves its own and the next takes the newest.
    # No name holds an @, so none is the start of another's key.
    inputs = {"path": path, "key": name + "@${{ github.run_id }}-${{ github.run_attempt }}"}
    restore = {"uses": _RESTORE, "with": {**inputs, "restore-keys": f"{name}@"}}
    if not condition:
        return restore, {"if": _ALWAYS, "uses": _SAVE, "with": inputs}
    save = {"if": _expression(f"always() && {condition}"), "uses": _SAVE, "with": inputs}
    return {"if": _expression(condition), **restore}, save


def _timings_cache(pipeline: Pipeline) -> tuple[list[Table], Table]:
    restore, save = _cache(pipeline.timings_name, pipeline.folder + commands.TIMINGS_FOLDER)
    return [
        restore,
        {"name": "Start with no timings if none came", "run": commands.ensure_timings()},
    ], save


def _fetch(pattern: str, path: str) -> Table:
    return {"uses": _DOWNLOAD, "with": {"pattern": pattern, "path": path, "merge-multiple": True}}


def _upload(name: str, path: str) -> Table:
    return {
        "if": _ALWAYS,
        "uses": _UPLOAD,
        "with": {
            # A name can be used once a run. Of a job's attempts, `merge` takes the last.
            "name": name + "-attempt${{ github.run_attempt }}",
            "path": path,
            "include-hidden-files": True,
        },
    }


def _without_tests(pipeline: Pipeline) -> Table:
    runs_on = list(map(_text, pipeline.runs_on)) or "ubuntu-latest"
    return {"runs-on": runs_on, "timeout-minutes": commands.MINUTES_WITHOUT_TESTS}


def _plan(pipeline: Pipeline, options: WorkflowOptions, slots: Slots) -> Table:
    env = {**_env(pipeline.selection_variables), github.SLOTS: slots.digest}
    restore, _ = _timings_cache(pipeline)
    upload = _upload(f"{options.artifact_prefix}timings", pipeline.folder + commands.TIMINGS_FOLDER)
    return {
        **_without_tests(pipeline),
        # A job that is run again alone gets the timings that its siblings had.
        "outputs": {
            "matrix": "${{ steps.plan.outputs.matrix }}",
            "timings": upload["with"]["name"],
        },
        "steps": [
            *_setup(pipeline, "orchestrator"),
            *restore,
            upload,
            {"name": "List the jobs", "id": "plan", "env": env, "run": pipeline.plan},
        ],
    }


def _download(pipeline: Pipeline, index: int) -> Table:
    entry = f"matrix.download[{index}]"
    pattern = _expression(f"{entry}.pattern")
    return {"if": pattern, **_fetch(pattern, pipeline.folder + _expression(f"{entry}.path"))}


def _before(slot: Slot, position: int, secrets: Table) -> Table:
    entry = f"matrix.before.{key_of(position)}"
    lines = _expression(f"{entry}.run")
    step: Table = {"name": "Prepare the machine", "if": lines}
    if slot.action:
        step = {"if": _expression(f"{entry}.uses"), "uses": slot.action}
    elif slot.shell:
        step |= {**({"env": secrets} if secrets else {}), "shell": slot.shell, "run": lines}
    else:
        step |= {"env": {**secrets, commands.BEFORE: lines}, "run": _BEFORE}
    if slot.may_fail:
        step["continue-on-error"] = True
    for key, names in (("with", slot.inputs), ("env", slot.variables)):
        if names:
            step[key] = {name: _expression(f"{entry}.{key}.{name}") for name in names}
    return step


def _test(pipeline: Pipeline, options: WorkflowOptions, slots: Slots) -> Table:
    secrets = {name: _expression(f"secrets.{name}") for name in options.secrets}
    env = {
        **secrets,
        commands.CELLS: "${{ join(matrix.cells, ' ') }}",  # no session's name holds a space
        commands.SHARD: "${{ matrix.shard }}",
        commands.ARTIFACT: "${{ matrix.artifact }}",
    }
    run = pipeline.run('"${cells[@]}"')
    script = f'read -ra cells <<< "${commands.CELLS}"\n{run}\n'
    restore, save = _cache("${{ matrix.artifact }}", "${{ matrix.cache }}", "matrix.cache")
    return {
        "name": "${{ matrix.name }}",
        "needs": "plan",
        "strategy": {"fail-fast": False, "matrix": "${{ fromJSON(needs.plan.outputs.matrix) }}"},
        "runs-on": "${{ matrix.runs-on }}",
        "container": "${{ matrix.container }}",
        "timeout-minutes": "${{ matrix.timeout-minutes }}",
        "continue-on-error": "${{ matrix.allow-failure }}",
        "steps": [
            _GIT_IN_A_CONTAINER,
            *_setup(pipeline, "${{ matrix.artifact }}"),
            *[restore] * slots.has_cache,
            *(_download(pipeline, index) for index in range(slots.downloads)),
            *(_before(slot, place, secrets) for place, slot in enumerate(slots.before, 1)),
            _fetch("${{ needs.plan.outputs.timings }}", pipeline.folder + commands.TIMINGS_FOLDER),
            {"name": "Run the cells", "env": env, "run": script},
            _upload(
                options.artifact_prefix + "${{ matrix.artifact }}",
                pipeline.folder + commands.RECORDS + "/${{ matrix.artifact }}",
            ),
            *[save] * slots.has_cache,
        ],
    }


def _merge(pipeline: Pipeline, options: WorkflowOptions) -> Table:
    # A lone artifact lands in the folder itself, and none leaves no folder; `merge` takes both.
    pattern = f"{options.artifact_prefix}{ARTIFACT_PREFIX}*"
    records = {"pattern": pattern, "path": pipeline.folder + commands.RECORDS}
    env = _env(pipeline.selection_variables)
    restore, save = _timings_cache(pipeline)
    return {
        "name": options.check_name,
        "needs": ["plan", "test"],
        "if": _ALWAYS,  # a required check that is skipped counts as passed
        **_without_tests(pipeline),
        "steps": [
            *_setup(pipeline, "orchestrator"),
            {"uses": _DOWNLOAD, "with": records},
            *restore,
            {"name": "Merge the records", "env": env, "run": pipeline.merge},
            _upload(f"{options.artifact_prefix}report", pipeline.folder + commands.MERGED),
            save,
        ],
    }


def check_name_for(selection: Sequence[str], file: Path | None) -> str:
    """Name the workflow's last job. An existing file keeps the name: branch rules require it."""
    if file and (kept := _name_in(file)):
        return kept
    detail = re.sub(rf"[^{_CHARACTERS}]", "_", " ".join(selection))[:_MAX_DETAIL] or "all"
    taken = set(map(_name_in, file.parent.glob("*.y*ml"))) if file else set()
    name, number = f"merge ({detail})", 1
    while name in taken:
        number += 1
        name = f"merge ({detail}) {number}"
    return name


def _name_in(file: Path) -> str | None:
    if not file.is_file():
        return None
    found = _GENERATED.search(file.read_text(encoding="utf-8-sig", errors="replace"))
    if not found:
        return None
    return found[1] if re.fullmatch(CHECK_NAME, found[1] or "") else _FIRST_RELEASE_NAME
