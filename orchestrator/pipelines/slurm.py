"""A script that submits each job to Slurm, and then their merge. submit.sh is its frame."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Sequence
from pathlib import Path

from orchestrator.errors import UsageError
from orchestrator.matrix.model import written_in
from orchestrator.matrix.placeholders import COMMIT
from orchestrator.matrix.selection import Selected
from orchestrator.pipelines import commands
from orchestrator.pipelines.commands import Pipeline, shell_line
from orchestrator.pipelines.jobs import Job, jobs_of
from orchestrator.pipelines.settings import labels_of

FIRST_LINE = "#!/usr/bin/env bash"
# Arguments reach a job even where a site lets no variable through.
_START = [
    FIRST_LINE,
    "set -eo pipefail",
    "orchestrator=$1 orchestrator_out=$2 orchestrator_root=$PWD",
]
_NOT_COPIED = (".git", ".orchestrator")
# tar exits with 1 when a folder changes while it reads, as the root may while other jobs start.
_COPY = """\
orchestrator_root=$(mktemp -d "$orchestrator_out/copies/XXXXXX")
{{
  tar -c --exclude-tag-all=pyvenv.cfg --exclude-tag-all=.slurm-run --warning=no-cachedir \\
    --anchored --no-wildcards {excludes} . || [ $? = 1 ]
}} | tar -x -C "$orchestrator_root"
[ ! -e .git ] || ln -s "$PWD/.git" "$orchestrator_root/.git"
cd "$orchestrator_root"\
"""


def script(
    pipeline: Pipeline, selection: Sequence[Selected], wheels: str | None, copy: bool
) -> str:
    """Write the script. Jobs install from `wheels`; with `copy`, each has its own project copy."""
    tests = [_test(pipeline, job, wheels, copy) for job in jobs_of(selection, hosted=None)]
    name = " ".join(["merge", *pipeline.selection])
    merge_options = [f"--job-name={name}", f"--time={commands.MINUTES_WITHOUT_TESTS}"]
    merge_options.append("--cpus-per-task=1")
    if pipeline.runs_on:
        merge_options.append(f"--partition={','.join(pipeline.runs_on)}")
    parts = {
        "UV_INSTALL": commands.UV_INSTALL,
        "COMMIT": COMMIT,
        "NEEDS_COMMIT": str(any(COMMIT in test for test in tests)).lower(),
        "ENSURE_TIMINGS": commands.ensure_timings(_timings(pipeline)),
        "TIMINGS": _timings(pipeline),
        "JOBS": "\n\n".join([*tests, _merge(pipeline)]),
        "MERGE_OPTIONS": shell_line(merge_options),
    }
    frame = Path(__file__).with_name("submit.sh").read_text(encoding="utf-8")
    body = re.sub(r"@([A-Z_]+)@", lambda found: parts[found[1]], frame)
    return f"requirement={shell_line([pipeline.install or ''])}\n{body}"


def _timings(pipeline: Pipeline) -> str:
    return f".orchestrator/slurm/{pipeline.timings_name}.json"


def _sbatch_options(job: Job) -> list[str]:
    if (system := job.axes.get("os", "linux")) != "linux":
        raise UsageError(
            f"{job.first.id}: Slurm has no {system} nodes; name the cells to run, "
            "or add --where os=linux, which also leaves out those with no `os`"
        )
    options = [f"--job-name={job.name}"]
    if job.ci.runs_on is not None:
        if not (partitions := labels_of(job.ci.runs_on)):
            where = written_in(job.first, "ci", "runs-on")
            raise UsageError(f"{where}: a `group` names no partition; add `labels`")
        options.append(f"--partition={','.join(partitions)}")
    if job.gpus:
        options.append(f"--gres=gpu:{job.gpus}")
    if job.ci.timeout_minutes:
        options.append(f"--time={job.ci.timeout_minutes}")
    return options


def _test(pipeline: Pipeline, job: Job, wheels: str | None, copy: bool) -> str:
    words = ["run", *job.sessions, *pipeline.run_options, "--shard", job.shard]
    run = f'"$orchestrator" {shell_line(words)} --out "$orchestrator_out/records/{job.artifact}"'
    run += ' --timings "$orchestrator_out/timings.json"'
    lines, not_copied = list(_START), list(_NOT_COPIED)
    for path in job.download_paths:
        lines.append(commands.require_path(path, "build it first, on the shared file system"))
    if wheels:
        lines.append(f"orchestrator_wheels=$(realpath -m -- {shell_line([wheels])})")
        run += ' --wheels "$orchestrator_wheels" --download-python never'
        not_copied.append(posixpath.normpath(wheels))
    if copy:
        excludes = shell_line([f"--exclude=./{name}" for name in not_copied])
        lines.append(_COPY.format(excludes=excludes))
    if job.shell_steps:
        steps = commands.posix_steps(job.shell_steps)
        lines.append(commands.in_turn([steps, 'cd "$orchestrator_root"']))
    # With exec, Slurm waits for the run to write its reports after a signal.
    lines.append(f"exec {run}")
    return _with_heredoc(shell_line(["submit", job.artifact, *_sbatch_options(job)]), lines)


def _merge(pipeline: Pipeline) -> str:
    words = ["--timings", _timings(pipeline), "--allow-failures"]
    words += ["--expect", *(pipeline.selection or ["*"])]
    for condition in pipeline.where:
        words += ["--where", condition]
    folders = '"$orchestrator_out/records" --out "$orchestrator_out/merged"'
    lines = [
        *_START,
        "code=0",
        f'"$orchestrator" merge {folders} {shell_line(words)} || code=$?',
        'rm -rf "$orchestrator_out/copies" || true',
        'echo "$code" >"$orchestrator_out/exit-code"',
        'exit "$code"',
    ]
    return _with_heredoc('cat >"$out/jobs/merge.sh"', lines)


def _with_heredoc(command: str, lines: Sequence[str]) -> str:
    """Give a command these lines as its standard input, which the shell leaves as they are."""
    text, end = "\n".join(lines), "END"
    while end in text.split("\n"):
        end += "_"
    return f"{command} <<'{end}'\n{text}\n{end}"
