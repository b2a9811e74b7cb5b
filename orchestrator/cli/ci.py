"""Write CI configuration from the matrices.

github    one line of JSON for a workflow's strategy.matrix
workflow  a whole GitHub workflow
gitlab    a GitLab child pipeline
slurm     a script that submits the jobs and their merge with sbatch
"""

from __future__ import annotations

import argparse
import json
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from orchestrator.cli import shared
from orchestrator.errors import UsageError
from orchestrator.matrix.placeholders import COMMIT
from orchestrator.matrix.selection import Selected
from orchestrator.pipelines import commands, github
from orchestrator.pipelines.commands import INSTALL, Pipeline, shell_line
from orchestrator.pipelines.settings import refuse_cached_sources
from orchestrator.pipelines.workflow import CHECK_NAME, WorkflowOptions, check_name_for, workflow

EXAMPLE = "orchestrator ci workflow gpu-ft --install . --out .github/workflows/gpu.yml"
_DEFAULT_EVENTS = ("push", "pull_request", "workflow_dispatch")
_SHAPING = ("install", "locked", "runs-on")
_SHAPING_A_WORKFLOW = ("on", "branch", "cron", "secret", "name")
_SHAPING_A_SCRIPT = ("wheels", "copy")
_OPTIONS = {
    "github": ("github-output",),
    "workflow": ("out", "check", *_SHAPING, *_SHAPING_A_WORKFLOW),
    "gitlab": ("out", "check", *_SHAPING),
    "slurm": ("out", "check", *_SHAPING, *_SHAPING_A_SCRIPT),
}


def _matching(pattern: str, expected: str) -> Callable[[str], str]:
    """Make the type of an option. In `expected`, {!r} stands for the refused value."""

    def read(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise argparse.ArgumentTypeError(f"expected {expected.format(text)}")
        return text

    return read


_text = _matching(r"(?s)(?!-)\s*\S.*", "a value, got {!r}")
_cron = _matching(r"(?a)[\w*,/-]+( [\w*,/-]+){4}", "five fields, as in '17 3 * * *', got {!r}")
_secret = _matching(r"(?a)[A-Za-z_]\w*", "a secret's name: letters, digits and _")
_check_name = _matching(CHECK_NAME, "up to 100 letters, digits, spaces and ( ) . _ -")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kind", choices=tuple(_OPTIONS), metavar="KIND", help="one of those above")
    shared.add_selection(parser)

    add = parser.add_argument
    add("--github-output", action="store_true", help="github: also append it to $GITHUB_OUTPUT")
    add("--wheels", type=_text, metavar="DIR", help="slurm: jobs install from this folder, offline")
    add("--copy", action="store_true", help="slurm: each job works in its own copy of the project")

    group = parser.add_argument_group("workflow, gitlab and slurm")
    add = group.add_mutually_exclusive_group().add_argument
    add("--out", type=Path, metavar="FILE", help="write here, not to standard output")
    add("--check", type=Path, metavar="FILE", help="exit 1 with a diff if this file has drifted")
    add = group.add_argument
    add("--install", type=_text, metavar="REQUIREMENT", help="how jobs get nox-orchestrator")
    add("--locked", action="store_true", help="jobs install exactly what `lock` pinned")
    add("--runs-on", action="append", type=_text, metavar="LABEL", help="for jobs with no test")

    add = parser.add_argument_group("workflow").add_argument
    events = (*_DEFAULT_EVENTS, "merge_group", "workflow_call")
    default = f"a trigger (default: {', '.join(_DEFAULT_EVENTS)})"
    add("--on", action="append", choices=events, metavar="EVENT", help=default)
    add("--branch", action="append", type=_text, metavar="NAME", help="only pushes to this branch")
    add("--cron", action="append", type=_cron, metavar="SCHEDULE", help="run at these times, UTC")
    add("--secret", action="append", type=_secret, metavar="NAME", help="pass it to the tests")
    add("--name", type=_check_name, help="of the check to require (default: `merge (SELECTION)`)")


def execute(args: argparse.Namespace) -> int:
    for kind, options in _OPTIONS.items():
        for option in options:
            if getattr(args, option.replace("-", "_")) and option not in _OPTIONS[args.kind]:
                raise UsageError(f"--{option} is for `ci {kind}`, not `ci {args.kind}`; drop it")
    project, selection = shared.selection_of(args)
    refuse_cached_sources((selected.cell for selected in selection), project.root)
    if args.kind == "github":
        _print_matrix(project.root, selection, args.github_output)
        return 0
    text = _generated(project.root, selection, args)
    if args.check:
        return _check(args.check, text, _own_command(args, "--out", args.check.as_posix()))
    if args.out:
        args.out.parent.mkdir(parents=True, exist_ok=True)
        args.out.write_text(text, encoding="utf-8", newline="\n")
        if args.kind == "slurm" and args.out.is_file():
            mode = args.out.stat().st_mode
            args.out.chmod(mode | (mode & 0o444) >> 2)  # whoever may read it may run it
    else:
        print(text, end="")
    return 0


def _commit(root: Path) -> str:
    """Return the commit under test: the one that GitHub runs for, or else the checkout's."""
    if re.fullmatch(r"[0-9a-f]+", commit := os.environ.get("GITHUB_SHA", "")):
        return commit
    from orchestrator.runner.run import source_of

    if not (source := source_of(root)):
        raise UsageError("[ci] uses {commit}; run this in a git checkout, or set GITHUB_SHA")
    return source["commit"]


def _print_matrix(root: Path, selection: list[Selected], is_step_output: bool) -> None:
    workflow_slots = os.environ.get(github.SLOTS) if is_step_output else None
    if workflow_slots and workflow_slots != github.slots_of(selection).digest:
        raise UsageError(
            "ci.download, ci.before or ci.cache now needs other steps than this workflow has; "
            "write it again with the command in its second line"
        )
    line = json.dumps(github.matrix(selection, root))
    if COMMIT in line:
        line = line.replace(COMMIT, _commit(root))
    if is_step_output:
        if not (path := os.environ.get("GITHUB_OUTPUT")):
            raise UsageError("GITHUB_OUTPUT is not set; outside GitHub, drop --github-output")
        with open(path, "a", encoding="utf-8", newline="\n") as file:
            file.write(f"matrix={line}\n")
    print(line)


def _generated(root: Path, selection: list[Selected], args: argparse.Namespace) -> str:
    from orchestrator.pipelines import gitlab, slurm, yaml_text

    is_slurm = args.kind == "slurm"
    if not is_slurm:
        args.install = args.install or commands.own_origin()
    pipeline = Pipeline(
        selection=args.selection,
        where=args.where,
        install=args.install,
        locked=args.locked,
        runs_on=args.runs_on or (),
        folder="" if is_slurm else commands.folder_in_repository(root),
    )
    if is_slurm:
        body = slurm.script(pipeline, selection, args.wheels, args.copy)
    elif args.kind == "gitlab":
        body = yaml_text.dump(gitlab.child_pipeline(pipeline, selection))
    else:
        github.matrix(selection, root)  # what the plan job would refuse is refused now
        slots = github.slots_of(selection)
        body = yaml_text.dump(workflow(pipeline, _workflow_options(args), slots))
    if not args.check:
        for note in _notes(selection, args):
            shared.say(f"note: {note}")
    header = f"# Generated; do not edit. To write it again:\n#   {_own_command(args)}\n\n"
    return f"{slurm.FIRST_LINE}\n{header}{body}" if is_slurm else header + body


def _notes(selection: list[Selected], args: argparse.Namespace) -> Iterator[str]:
    settings = [selected.cell.ci for selected in selection]
    if args.kind != "slurm" and not args.install:
        yield (
            f"jobs install nox-orchestrator from the CI variable {INSTALL}; "
            "set that to a git URL or a wheel, or pass --install"
        )
    actions = sorted({step["uses"] for ci in settings for step in ci.before if "uses" in step})
    if actions and args.kind != "workflow":
        yield f"only GitHub runs the `uses` steps of ci.before: {', '.join(actions)}"
    if args.kind == "gitlab" and any(ci.download for ci in settings):
        yield "for ci.download, the trigger job must set PARENT_PIPELINE_ID: $CI_PIPELINE_ID"
    if args.kind == "slurm" and not args.copy and any(cell.setup for cell, _, _ in selection):
        yield "cells with [[setup]] take turns in one checkout; with --copy their jobs run at once"
    if args.kind == "slurm" and any(ci.container for ci in settings):
        yield "ci.container is not used on Slurm: jobs run on the node itself"


def _workflow_options(args: argparse.Namespace) -> WorkflowOptions:
    args.name = args.name or check_name_for([*args.selection, *args.where], args.out or args.check)
    events = args.on or (("workflow_dispatch",) if args.cron else _DEFAULT_EVENTS)
    return WorkflowOptions(args.name, events, args.branch or (), args.cron or (), args.secret or ())


def _own_command(args: argparse.Namespace, *more: str) -> str:
    """Return the command that writes this file, with its options in a fixed order."""
    words = ["orchestrator", "ci", args.kind, *args.selection]
    for option in ("where", *_SHAPING, *_SHAPING_A_SCRIPT, *_SHAPING_A_WORKFLOW):
        given = getattr(args, option.replace("-", "_"))
        if given is True:
            words.append(f"--{option}")
        elif given:
            for value in given if isinstance(given, list) else [given]:
                words += [f"--{option}", value]
    return shell_line([*words, *more])


def _check(path: Path, text: str, command: str) -> int:
    import difflib

    if not path.exists():
        shared.say(f"{path} is missing; write it with:\n  {command}")
        return 1
    # Text mode reads a checkout's CRLF as LF.
    found = path.read_text(encoding="utf-8-sig", errors="replace")
    if found == text:
        return 0
    sides = (found.split("\n"), text.split("\n"))
    print("\n".join(difflib.unified_diff(*sides, str(path), "generated", lineterm="")), flush=True)
    shared.say(f"{path} has drifted; write it again with:\n  {command}")
    return 1
