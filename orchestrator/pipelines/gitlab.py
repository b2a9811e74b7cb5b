"""A GitLab child pipeline: a job that hands out the timings, the tests, and their merge."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from orchestrator.errors import UsageError
from orchestrator.files import powershell_text
from orchestrator.matrix.kinds import Table
from orchestrator.matrix.model import written_in
from orchestrator.matrix.placeholders import COMMIT, map_strings
from orchestrator.matrix.selection import Selected
from orchestrator.pipelines import commands
from orchestrator.pipelines.commands import INSTALL, NO_INSTALL, UV_INSTALL, Pipeline
from orchestrator.pipelines.jobs import Job, jobs_of
from orchestrator.pipelines.settings import (
    GITLAB_CONTAINER_KEYS,
    OWN_FOLDER,
    image_of,
    is_absolute,
    labels_of,
)

_IMAGE = "ghcr.io/astral-sh/uv:python3.13-trixie"
_HOSTED = {
    ("linux", "x86_64"): [],
    ("linux", "aarch64"): ["saas-linux-small-arm64"],
    ("macos", "aarch64"): ["saas-macos-medium-m1"],
    ("windows", "x86_64"): ["saas-windows-medium-amd64"],
}
# GitLab caches only what is inside the checkout.
_JOB_CACHE: Table = {
    "key": "$CI_JOB_NAME_SLUG",
    "paths": [f"{OWN_FOLDER}/uv-cache"],
    "when": "always",
}
_FOLDER = "ORCHESTRATOR_FOLDER"
_UV = "https://astral.sh/uv/install"
# A project's variables outrank the file's, so --install cannot go in the one that projects set.
_PINNED_INSTALL = "ORCHESTRATOR_REQUIREMENT"
_PARENT = "PARENT_PIPELINE_ID"
_MAX_DOWNLOADS = 5  # GitLab's limit on the jobs of other pipelines that one job may need
_NO_DOWNLOAD = "on GitLab, the parent's job must save its artifacts at this path"
# Beside our own two jobs, these are keywords at the top of a file, or names that GitLab reserves.
_RESERVED = (
    *("timings", "merge"),
    *("default", "include", "stages", "variables", "workflow", "spec", "image", "types"),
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
    our_variables = {_PINNED_INSTALL: pipeline.install, _FOLDER: pipeline.folder or "."}
    jobs = jobs_of(selection, _HOSTED, _RESERVED)
    return {
        # Without a rule, the child of a merge request's pipeline gets no jobs.
        "workflow": {"rules": [{"when": "always"}]},
        "stages": ["timings", "test", "merge"],
        "variables": {
            "UV_CACHE_DIR": f"$CI_PROJECT_DIR/{OWN_FOLDER}/uv-cache",
            "UV_TOOL_DIR": f"$CI_PROJECT_DIR/{OWN_FOLDER}/tool",
            "UV_TOOL_BIN_DIR": f"$CI_PROJECT_DIR/{OWN_FOLDER}/bin",
            **_variables({name: value for name, value in our_variables.items() if value}),
        },
        "default": {
            "interruptible": True,
            "cache": _JOB_CACHE,
            "before_script": _sh_setup(pipeline),
        },
        "timings": _timings(pipeline),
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
        pattern = download["pattern"].replace(COMMIT, "{commit}")
        if COMMIT in download.get("job", "") or (
            "job" not in download and re.search(r"[*?\[{]", pattern)
        ):
            raise UsageError(
                f"{where}: GitLab finds artifacts by their job's fixed name, not by {pattern!r}; "
                'add job = "NAME", the job of the parent pipeline that saves these files'
            )
    names = dict.fromkeys(download.get("job", download["pattern"]) for download in job.ci.download)
    if len(names) > _MAX_DOWNLOADS:
        raise UsageError(
            f"{where}: GitLab fetches from {_MAX_DOWNLOADS} jobs at most; "
            "let one job of the parent pipeline save them all, and name it with `job`"
        )
    return [{"job": "timings"}, *({"pipeline": f"${_PARENT}", "job": name} for name in names)]


def _cache(pipeline: Pipeline, job: Job) -> list[Table]:
    for folder in filter(is_absolute, job.ci.cache):
        raise UsageError(
            f"{written_in(job.first, 'ci', 'cache')}: GitLab keeps no folder outside the checkout, "
            f'such as {folder!r}; write ".orchestrator/kernels", and point the library\'s '
            'variable there, as in env.CUPY_CACHE_DIR = "{root}/.orchestrator/kernels/cupy"'
        )
    paths = [pipeline.folder + folder for folder in job.ci.cache]
    return [_JOB_CACHE, {"key": job.artifact, "paths": paths, "when": "always"}]


def _evaluating(word: str, text: str) -> str:
    """Return a line that runs `text`, which the shell word gives, with the commit filled in."""
    if COMMIT in text:
        word = f'''"$(printf %s {word} | sed "s/{COMMIT}/$CI_COMMIT_SHA/g")"'''
    return f"eval {word}"


def _sh_script(pipeline: Pipeline, job: Job, before: str) -> list[str]:
    checks = (commands.require_path(path, _NO_DOWNLOAD) for path in job.download_paths)
    lines = [_evaluating(shlex.quote(line), line) if COMMIT in line else line for line in checks]
    if before:
        lines += [_evaluating(f'"${commands.BEFORE}"', before), f'cd "$CI_PROJECT_DIR/${_FOLDER}"']
    # Unquoted, for a plain sh: no session's name holds a space or a glob character.
    return [*lines, pipeline.run(f"${commands.CELLS}")]


def _powershell_line(job: Job, step: Table) -> str:
    if step.get("shell", "pwsh") not in ("pwsh", "powershell"):
        raise UsageError(
            f"{written_in(job.first, 'ci', 'before')}: GitLab runs Windows jobs in PowerShell, "
            f"not in {step['shell']!r}; remove `shell`, and start that program in the line"
        )
    line: str = step["run"]
    if COMMIT in line:
        quoted = powershell_text(line)
        line = f"Invoke-Expression ({quoted}.Replace('{COMMIT}', $env:CI_COMMIT_SHA))"
    if step.get("continue-on-error"):
        line = f"try {{\n{line}\n}} catch {{ Write-Warning $_ }}; $global:LASTEXITCODE = 0"
    return line


def _powershell_script(pipeline: Pipeline, job: Job) -> list[str]:
    lines = [_powershell_line(job, step) for step in job.shell_steps]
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
    if job.ci.cache:
        table["cache"] = _cache(pipeline, job)
    table |= map_strings(table, lambda text: text.replace(COMMIT, "${CI_COMMIT_SHA}"))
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
        if before := commands.posix_steps(job.shell_steps):
            table["variables"].update(_variables({commands.BEFORE: before}))
        table["script"] = _sh_script(pipeline, job, before)
    out = f"{pipeline.folder}{commands.RECORDS}/{job.artifact}"
    reports = {"junit": f"{out}/junit.xml"}
    table["artifacts"] = {"when": "always", "paths": [out], "reports": reports}
    return table


def _without_tests(pipeline: Pipeline) -> Table:
    return {**({"tags": list(pipeline.runs_on)} if pipeline.runs_on else {}), "image": _IMAGE}


def _timings_cache(pipeline: Pipeline) -> Table:
    return {"key": pipeline.timings_name, "paths": [pipeline.folder + commands.TIMINGS_FOLDER]}


def _timings(pipeline: Pipeline) -> Table:
    cache = _timings_cache(pipeline)
    return {
        "stage": "timings",
        **_without_tests(pipeline),
        "variables": {"GIT_STRATEGY": "none"},
        "cache": {**cache, "policy": "pull"},
        "before_script": [f'mkdir -p "./${_FOLDER}"', f'cd "./${_FOLDER}"'],
        "script": [commands.ensure_timings()],
        "artifacts": {"paths": cache["paths"]},
    }


def _merge(pipeline: Pipeline) -> Table:
    # It names no `needs`, which are limited to 50: a stage gets the artifacts of those before it.
    return {
        "stage": "merge",
        "when": "always",
        **_without_tests(pipeline),
        "variables": _variables(pipeline.selection_variables),
        "cache": [_JOB_CACHE, {**_timings_cache(pipeline), "policy": "push", "when": "always"}],
        "script": [pipeline.merge],
        "artifacts": {"when": "always", "paths": [pipeline.folder + commands.MERGED]},
    }


def _image(container: Any) -> Any:
    if not isinstance(container, dict):
        return container
    known = {key: container[key] for key in GITLAB_CONTAINER_KEYS if key in container}
    return {"name": image_of(container), **known}
