# PYTHON_ARGCOMPLETE_OK
"""Find a command and parse its words, and turn expected errors into messages and exit codes."""

from __future__ import annotations

import argparse
import errno
import gc
import importlib
import os
import sys
from collections.abc import Callable, Sequence

from orchestrator import __version__
from orchestrator.cli import streams
from orchestrator.errors import EXIT_INTERRUPTED, CannotRun, OrchestratorError, UsageError, suggest

# Each has a module of its name, which is imported only when it is used.
COMMANDS = {
    "init": "write a first matrix and noxfile for an existing project",
    "list": "list the cells",
    "show": "show a cell's settings and the file that each came from",
    "check": "validate every matrix",
    "run": "run cells and write their reports",
    "exec": "run any command in a cell's environment",
    "doctor": "say what this machine can run, and why not",
    "clean": "drop unused environments and old runs",
    "ci": "write a pipeline for GitHub, GitLab or Slurm",
    "merge": "join the records of jobs and shards",
    "repro": "run a recorded cell again, as it ran",
    "triage": "find out why the tests of a record failed",
    "races": "look for races in the library, with the tests that it has",
    "diff": "say what changed between two runs, or a run and a JUnit file",
    "flaky": "give failure rates over many records",
    "lock": "pin each cell's packages",
    "download": "fill a wheel folder for a host with no network",
    "completion": "print the script that completes session names in a shell",
}
# The commands that pass on what follows `--`, each with its advice for an unknown option.
_PASSING_ON = {
    "run": "pytest's options go after --",
    "races": "pytest's options go after --",
    "exec": "the command goes after --",
}


def _formatter(prog: str) -> argparse.HelpFormatter:
    return argparse.RawDescriptionHelpFormatter(prog, max_help_position=28, width=100)


def command_parser(
    name: str, parser: argparse.ArgumentParser | None = None
) -> argparse.ArgumentParser:
    module = importlib.import_module(f"orchestrator.cli.{name}")
    parser = parser or argparse.ArgumentParser(
        f"orchestrator {name}", allow_abbrev=False, formatter_class=_formatter
    )
    parser.description = module.__doc__
    parser.epilog = f"example:\n  {module.EXAMPLE}"
    parser.set_defaults(execute=module.execute)
    module.configure(parser)
    return parser


def _top_parser(with_options: bool) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "orchestrator",
        description="Test Python code across builds and CUDA versions, from matrices/*.toml.",
        epilog="example:\n  orchestrator run gpu-ft --where cuda=13",
        allow_abbrev=False,
        formatter_class=_formatter,
    )
    parser.add_argument("--version", action="version", version=f"nox-orchestrator {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary)
        if with_options:
            command_parser(name, command)
    return parser


def split_at_dashes(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return the words before the first `--`, and those after it."""
    end = words.index("--") if "--" in words else len(words)
    return list(words[:end]), list(words[end + 1 :])


def dispatch(argv: list[str]) -> int:
    if "_ARGCOMPLETE" in os.environ:
        import argcomplete

        argcomplete.autocomplete(_top_parser(with_options=True))
    if not argv or argv[0].startswith("-"):
        _top_parser(with_options=False).parse_args(argv[:1] or ["--help"])
    name, *words = argv
    if name not in COMMANDS:
        raise UsageError(f"there is no command {name!r}; {suggest(name, COMMANDS)}")
    words, rest = split_at_dashes(words) if name in _PASSING_ON else (words, [])
    args, unknown = command_parser(name).parse_known_intermixed_args(words)
    if unknown:
        raise UsageError(
            f"{name} does not take {unknown[0]}; {_PASSING_ON.get(name, 'see --help')}"
        )
    args.rest = rest
    code: int = args.execute(args)
    return code


def guarded(action: Callable[[], int]) -> int:
    """Call `action`, and turn an expected error into its messages and its exit code."""
    try:
        return action()
    except OrchestratorError as caught:
        error = caught
    except OSError as caught:
        where = f"{caught.filename}: " if caught.filename else ""
        if caught.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            advice = "free some space, or point --out at another disk"
            error = CannotRun(f"{where}the disk is full ({caught.strerror}); {advice}")
        else:
            error = UsageError(f"{where}{caught.strerror or caught}; check the path and its rights")
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return EXIT_INTERRUPTED
    from orchestrator.reports.common import printable

    # A `CannotRun` is one error of several lines. Each message of another is a mistake of its own.
    for message in [str(error)] if isinstance(error, CannotRun) else error.messages[:100]:
        print(printable(f"error: {message}"), file=sys.stderr)
    return error.exit_code


def main(argv: Sequence[str] | None = None) -> int:
    return guarded(lambda: dispatch(list(sys.argv[1:] if argv is None else argv)))


def console() -> None:
    streams.prepare()
    # A run makes many objects and next to no garbage, and the last collection delays the exit.
    gc.set_threshold(100_000)
    code = main()
    gc.freeze()
    sys.exit(code)
