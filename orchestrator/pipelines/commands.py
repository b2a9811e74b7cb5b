"""The shell commands and paths of jobs. A user's text enters only quoted, or in a variable."""

from __future__ import annotations

import json
import posixpath
import re
import shlex
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from orchestrator.environments.spec.urls import url_of_origin
from orchestrator.errors import UsageError
from orchestrator.matrix.kinds import Table
from orchestrator.pipelines.settings import OWN_FOLDER, other_shell

RECORDS = f"{OWN_FOLDER}/records"
MERGED = f"{OWN_FOLDER}/merged"
# Caches can be missing or differ from job to job, and shards must split their modules alike.
# So only the first and last job use the cache of timings, and the first hands them to all others.
TIMINGS_FOLDER = f"{OWN_FOLDER}/timings"
TIMINGS = f"{TIMINGS_FOLDER}/timings.json"
INSTALL = "ORCHESTRATOR_INSTALL"
CELLS = "ORCHESTRATOR_CELLS"
SHARD = "ORCHESTRATOR_SHARD"
ARTIFACT = "ORCHESTRATOR_ARTIFACT"
BEFORE = "ORCHESTRATOR_BEFORE"
_WHERE = "ORCHESTRATOR_WHERE"
MINUTES_WITHOUT_TESTS = 20
_END_IF_FAILED = '_status=$?; [ "$_status" = 0 ] || exit "$_status"'
# uv's cache does not notice that the source in a local folder has changed.
UV_INSTALL = "uv tool install --python '>=3.10' --reinstall-package nox-orchestrator"
NO_INSTALL = f"set the CI variable {INSTALL}, or generate this file with --install"
# Without git, a record names no commit and uv cannot install from a git URL. The checkout belongs
# to the runner's user, and git reads no repository of another user unless it is told to.
PROVIDE_GIT = """\
if ! command -v git >/dev/null; then
  { apt-get update -q && apt-get install -qy --no-install-recommends git ca-certificates; } ||
    dnf install -qy git-core || zypper -qn install git-core || apk add -q git ||
    echo "could not install git, so the record will name no commit; add git to the image"
fi
[ -O . ] || git config --global --add safe.directory "$PWD" || true
"""
_RUNS_TEXT = {
    "sh": "sh -ec",
    "python": "python -c",
    "pwsh": "pwsh -Command",
    "powershell": "powershell -Command",
    "cmd": "cmd /D /C",
}


class Pipeline(NamedTuple):
    """What a pipeline is asked for, on any service."""

    selection: Sequence[str]
    where: Sequence[str]
    install: str | None  # None: a variable of the service has it
    locked: bool
    runs_on: Sequence[str]  # for the jobs that run no test
    folder: str  # the project's root within the repository, with a final slash; or empty

    @property
    def selection_variables(self) -> dict[str, str]:
        names = _numbered("ORCHESTRATOR_SELECT", self.selection or ["*"])
        return {**names, **_numbered(_WHERE, self.where)}

    @property
    def _selecting(self) -> str:
        return " ".join(
            f'--where "${name}"' if name.startswith(_WHERE) else f'"${name}"'
            for name in self.selection_variables
        )

    @property
    def timings_name(self) -> str:
        """A name for the timings that sets them apart from those of other pipelines."""
        identity = ascii((self.folder, self.selection_variables))
        return f"orchestrator-timings-{zlib.crc32(identity.encode()):08x}"

    @property
    def plan(self) -> str:
        return f"orchestrator ci github --github-output {self._selecting}"

    @property
    def merge(self) -> str:
        options = f"--out {MERGED} --timings {TIMINGS} --allow-failures --expect {self._selecting}"
        return f"orchestrator merge {RECORDS} {options}"

    @property
    def run_options(self) -> list[str]:
        return ["--missing-gpu", "fail", *(["--locked"] if self.locked else [])]

    def run(self, cells: str, sigil: str = "$") -> str:
        """Return the command that runs a job. `cells` and `sigil` are in its shell's syntax."""
        options = f'--shard "{sigil}{SHARD}" --out "{RECORDS}/{sigil}{ARTIFACT}"'
        return (
            f"orchestrator run {cells} {' '.join(self.run_options)} --timings {TIMINGS} {options}"
        )


def folder_in_repository(root: Path) -> str:
    """Return the root's path within its repository, with a final slash; empty at the top."""
    top = next((folder for folder in (root, *root.parents) if (folder / ".git").exists()), root)
    folder = "".join(f"{part}/" for part in root.relative_to(top).parts)
    # Both services read an artifact's path as a glob with variables, and share no escape.
    if not re.fullmatch(r"[\w .+@/-]*", folder):
        raise UsageError(
            f"a pipeline cannot name the folder {folder!r}; "
            "rename it with letters, digits, spaces and . _ + @ -"
        )
    return folder


def own_origin() -> str | None:
    """Return the URL that this copy was installed from, if another machine can reach it.

    A bare name is no fallback: the project is not on PyPI, so anyone could take its name there.
    """
    from importlib import metadata  # slow to import, and `ci github` has no need of it

    try:
        text = metadata.distribution("nox-orchestrator").read_text("direct_url.json")
    except metadata.PackageNotFoundError:
        return None
    origin = json.loads(text or "{}")
    return None if origin.get("url", "file:").startswith("file:") else url_of_origin(origin)


def _numbered(prefix: str, values: Sequence[str]) -> dict[str, str]:
    """Give each value a variable of its own, so that no shell has to split them."""
    return {f"{prefix}_{number}": value for number, value in enumerate(values, 1)}


def require_path(path: str, advice: str) -> str:
    """Return a line for any POSIX shell that ends the job if a download is not there."""
    message = shlex.quote(f"error: ci.download: {path} is missing; {advice}")
    return f"test -e {shlex.quote(path)} || {{ printf '%s\\n' {message} >&2; exit 3; }}"


def ensure_timings(file: str = TIMINGS) -> str:
    """Return shell lines that put an empty table in place of missing or garbled timings."""
    return f"""\
mkdir -p {posixpath.dirname(file)}
grep -qs '^{{"timings":' {file} || echo '{{"timings": {{}}}}' > {file}
"""


def in_turn(lines: Iterable[str]) -> str:
    """Join shell lines so that a failure ends the job. `set -e` passes over a failed `a && b`."""
    *earlier, last = [*lines] or [""]
    checked = (f"{line}\n{_END_IF_FAILED}" if "&&" in line else line for line in earlier)
    return "\n".join([*checked, last])


def posix_steps(steps: Iterable[Table]) -> str:
    """Return `ci.before` as text for the one POSIX shell that runs a whole job."""
    return in_turn(map(_posix_line, steps))


def _posix_line(step: Table) -> str:
    line: str = step["run"]
    if (shell := other_shell(step)) in _RUNS_TEXT:
        line = f"{_RUNS_TEXT[shell]} {shlex.quote(line)}"
    elif shell:
        write = f"""_step=$(mktemp); trap 'rm "$_step"' EXIT; printf '%s\\n' {shlex.quote(line)}"""
        line = f"""({write} >"$_step"; {shell.format('"$_step"')}) || exit"""
    if not step.get("continue-on-error"):
        return line
    # In a subshell it can stop at its first error, or exit. What it exports is then taken over.
    return (
        f"set +e; _exports=$(set -e; eval {shlex.quote(line)} >&2; export -p)\n"
        "[ $? = 0 ] || echo 'a step of ci.before failed, and the job goes on' >&2\n"
        'eval "$_exports"; set -e'
    )


def shell_line(words: Sequence[str]) -> str:
    """Quote a command as one line of ASCII, which can also stand in a comment."""
    return " ".join(map(_quoted, words))


def _quoted(word: str) -> str:
    if word.isascii() and word.isprintable():
        return shlex.quote(word)
    data = word.encode(errors="surrogateescape")
    escaped = re.sub(rb"[^ -~]|['\\]", lambda found: b"\\x%02x" % found[0][0], data)
    return f"$'{escaped.decode()}'"
