"""A GitLab child pipeline: one job for each batch and shard, then the merge."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from orchestrator.errors import UsageError
from orchestrator.matrix.kinds import Table
from orchestrator.matrix.model import written_in
from orchestrator.matrix.selection import Selected
from orchestrator.pipelines import commands
from orchestrator.pipelines.commands import INSTALL, NO_INSTALL, UV_INSTALL, Pipeline
from orchestrator.pipelines.jobs import GITLAB_CONTAINER_KEYS, Job, image_of, jobs_of, labels_of

_IMAGE = "ghcr.io/astral-sh/uv:python3.13-trixie"
_HOSTED = {
    ("linux", "x86_64"): [],
    ("linux", "aarch64"): ["saas-linux-small-arm64"],
    ("macos", "aarch64"): ["saas-macos-medium-m1"],
    ("windows", "x86_64"): ["saas-windows-medium-amd64"],
}
_TOOLS = ".orchestrator/ci"  # GitLab caches only what is inside the checkout
_FOLDER = "ORCHESTRATOR_FOLDER"
_UV = "https://astral.sh/uv/install"
# A project's variables outrank the file's, so --install cannot go in the one that projects set.
_PINNED_INSTALL = "ORCHESTRATOR_REQUIREMENT"
_PARENT = "PARENT_PIPELINE_ID"
_MAX_DOWNLOADS = 5  # GitLab's limit on the jobs of other pipelines that one job may need
_NO_DOWNLOAD = "on GitLab, the parent's job must save its artifacts at this path"
# Beside our own last job, these are keywords at the top of a file, or names that GitLab reserves.
_RESERVED = (
    *("merge", "default", "include", "stages", "variables", "workflow", "spec", "image", "types"),
    *("services", "cache", "before_script", "after_script", "pages", "true", "false", "nil"),
)


def _sh_setup(pipeline: Pipeline) -> list[str]:
    lines = [
        'export PATH="$UV_TOOL_BIN_DIR:$PATH"',
        f'command -v uv || curl -LsSf {_UV}.sh | UV_UNMANAGED_INSTALL="$UV_TOOL_BIN_DIR" sh',
        f'cd "./${_FOLDER}"',
    ]
    if pipeline.install:
        return [*lines, f'{UV_INSTALL} "${_PINNED_INSTALL}"']
    return [f': "${{{INSTALL}:?{NO_INSTALL}}}"', *lines, f'{UV_INSTALL} "${INSTALL}"']


def _powershell_setup(pipeline: Pipeline) -> list[str]:
    lines = [
        "$env:PATH = $env:UV_TOOL_BIN_DIR + [IO.Path]::PathSeparator + $env:PATH",
        "if (-not (Get-Command uv -ErrorAction Ignore)) "
        f"{{ $env:UV_UNMANAGED_INSTALL = $env:UV_TOOL_BIN_DIR; irm {_UV}.ps1 | iex }}",
        f'Set-Location "./$env:{_FOLDER}"',
    ]
    if pipeline.install:
        return [*lines, f'{UV_INSTALL} "$env:{_PINNED_INSTALL}"']
    guard = f'if (-not $env:{INSTALL}) {{ throw "{NO_INSTALL}" }}'
    return [guard, *lines, f'{UV_INSTALL} "$env:{INSTALL}"']


def child_pipeline(pipeline: Pipeline, selection: Sequence[Selected]) -> Table:
    own = {_PINNED_INSTALL: pipeline.install, _FOLDER: pipeline.folder or "."}
    cache = {"key": "$CI_JOB_NAME_SLUG", "paths": [f"{_TOOLS}/uv-cache"], "when": "always"}
    jobs = jobs_of(selection, _HOSTED, _RESERVED)
    return {
        # Without a rule, the child of a merge request's pipeline gets no jobs.
        "workflow": {"rules": [{"when": "always"}]},
        "stages": ["test", "merge"],
        "variables": {
            "UV_CACHE_DIR": f"$CI_PROJECT_DIR/{_TOOLS}/uv-cache",
            "UV_TOOL_DIR": f"$CI_PROJECT_DIR/{_TOOLS}/tool",
            "UV_TOOL_BIN_DIR": f"$CI_PROJECT_DIR/{_TOOLS}/bin",
            **_variables({name: value for name, value in own.items() if value}),
        },
        "default": {"interruptible": True, "cache": cache, "before_script": _sh_setup(pipeline)},
        **{job.name: _test(pipeline, job) for job in jobs},
        "merge": _merge(pipeline),
    }


def _variables(values: Mapping[str, str]) -> Table:
    """Write variables so that GitLab expands neither `$NAME` nor `%NAME%` in their values."""
    return {
        name: {"value": value, "expand": False} if "$" in value or "%" in value else value
        for name, value in values.items()
    }


def _needs(job: Job) -> list[Table]:
    """Return the parent's jobs to download from, since GitLab knows artifacts only by job."""
    where = written_in(job.first, "ci", "download")
    for download in job.ci.download:
        if "job" not in download and re.search(r"[*?\[{]", download["pattern"]):
            raise UsageError(
                f"{where}: GitLab cannot match the glob {download['pattern']!r}; "
                'add job = "NAME", the job of the parent pipeline that saves these files'
            )
    names = dict.fromkeys(download.get("job", download["pattern"]) for download in job.ci.download)
    if len(names) > _MAX_DOWNLOADS:
        raise UsageError(
            f"{where}: GitLab fetches from {_MAX_DOWNLOADS} jobs at most; "
            "let one job of the parent pipeline save them all, and name it with `job`"
        )
    return [{"pipeline": f"${_PARENT}", "job": name} for name in names]


def _sh_script(pipeline: Pipeline, job: Job) -> list[str]:
    lines = [commands.require_path(path, _NO_DOWNLOAD) for path in job.download_paths]
    if job.shell_lines:
        lines += [f'eval "${commands.BEFORE}"', f'cd "$CI_PROJECT_DIR/${_FOLDER}"']
    # Unquoted, for a plain sh: no session's name holds a space or a glob character.
    return [*lines, pipeline.run(f"${commands.CELLS}")]


def _powershell_script(pipeline: Pipeline, job: Job) -> list[str]:
    lines = job.shell_lines
    if lines:
        lines.append(f'Set-Location "$env:CI_PROJECT_DIR/$env:{_FOLDER}"')
    return [*lines, pipeline.run(f"(-split $env:{commands.CELLS})", "$env:")]


def _test(pipeline: Pipeline, job: Job) -> Table:
    system = job.axes.get("os", "linux")
    table: Table = {"stage": "test"}
    if tags := labels_of(job.ci.runs_on):
        table["tags"] = tags
    if job.ci.container or system == "linux":
        table["image"] = _image(job.ci.container or _IMAGE)
    if job.ci.timeout_minutes:
        table["timeout"] = f"{job.ci.timeout_minutes} minutes"
    if job.ci.allow_failure:
        table["allow_failure"] = True
    if job.ci.download:
        table["needs"] = _needs(job)
    table["variables"] = {
        commands.CELLS: " ".join(job.sessions),
        commands.SHARD: job.shard,
        commands.ARTIFACT: job.artifact,
    }
    if system == "windows":
        table["before_script"] = _powershell_setup(pipeline)
        table["script"] = _powershell_script(pipeline, job)
    else:
        if job.ci.container:
            table["before_script"] = [commands.PROVIDE_GIT, *_sh_setup(pipeline)]
        if job.shell_lines:
            table["variables"].update(_variables({commands.BEFORE: "\n".join(job.shell_lines)}))
        table["script"] = _sh_script(pipeline, job)
    out = f"{pipeline.folder}{commands.RECORDS}/{job.artifact}"
    reports = {"junit": f"{out}/junit.xml"}
    table["artifacts"] = {"when": "always", "paths": [out], "reports": reports}
    return table


def _merge(pipeline: Pipeline) -> Table:
    # It names no `needs`, which are limited to 50: a stage gets the artifacts of those before it.
    return {
        "stage": "merge",
        "when": "always",
        **({"tags": list(pipeline.runs_on)} if pipeline.runs_on else {}),
        "image": _IMAGE,
        "variables": _variables(pipeline.selection_variables),
        "script": [pipeline.merge],
        "artifacts": {"when": "always", "paths": [pipeline.folder + commands.MERGED]},
    }


def _image(container: Any) -> Any:
    if not isinstance(container, dict):
        return container
    known = {key: container[key] for key in GITLAB_CONTAINER_KEYS if key in container}
    return {"name": image_of(container), **known}
