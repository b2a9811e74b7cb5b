"""Look for races with the suite's own tests. What follows -- goes to pytest.

The exit code is 1 if the library has a race that no [[xfail]] rule of the matrix expects.
"""

from __future__ import annotations

import argparse
import json
import time
from pathlib import Path

from orchestrator.cli import shared
from orchestrator.cli.run import (
    install_options,
    jobs_for,
    publish,
    run_with_progress,
    selection_for,
)
from orchestrator.errors import UsageError
from orchestrator.matrix.model import is_open
from orchestrator.matrix.project import find_root
from orchestrator.matrix.selection import Selected
from orchestrator.protocol.trials import Trial, trial_from
from orchestrator.races.search import Searcher
from orchestrator.record.verdicts import exit_code

EXAMPLE = "orchestrator races gpu-ft-py3.14t-cu13 --budget 600 -- tests/test_cache.py"


def configure(parser: argparse.ArgumentParser) -> None:
    shared.add_selection(parser)
    add = parser.add_argument
    add("--budget", type=shared.positive, default=300, metavar="SECONDS", help="default: 300")
    add("--group", action="append", default=[], metavar="NAME", help="only this group")
    add("--test", action="append", default=[], metavar="ID", help="only this test, by its exact id")
    add("--out", type=Path, metavar="DIR", help="the folder for the reports")
    add("--json", action="store_true", help="print a JSON list of the races")
    add("--replay", metavar="TRIAL", help="only this trial, as a finding's command gives it")
    add("-j", "--jobs", type=shared.positive, metavar="N", help="workers at once")
    shared.add_install_options(parser)
    shared.add_verbose(parser)


def _replayed(text: str) -> tuple[Trial, str]:
    try:
        fields = json.loads(text)
        hash_seed = str(int(fields.pop("hash_seed")))
        trial = trial_from(fields)
        if trial.method in ("pause", "share") and "::" in trial.test:
            return trial, hash_seed
    except (ValueError, TypeError, KeyError, AttributeError):
        pass
    raise UsageError(
        "--replay: this is not a trial; copy a finding's command whole, with its quotes"
    )


def _worth_trying(selected: Selected, args: argparse.Namespace, has_matrix: bool) -> Selected:
    """Leave out the groups that the matrix gives one thread, unless they were named."""
    cell = selected.cell

    def is_tried(name: str) -> bool:
        is_named = name in args.group or f"{cell.id}-{name}" in args.selection or args.test
        is_serial = cell.group(name).threads == 1 and not is_open(cell, "threads", name)
        is_serial &= has_matrix
        return bool(is_named or not is_serial) and not cell.group(name).command

    return selected._replace(groups=tuple(filter(is_tried, selected.groups)))


def execute(args: argparse.Namespace) -> int:
    trial, hash_seed = None, None
    if args.replay:
        trial, hash_seed = _replayed(args.replay)
        args.test = list(dict.fromkeys(filter(None, (trial.test, trial.other))))
    root, named = selection_for(args)
    has_matrix = bool(find_root(root))
    worth = [_worth_trying(selected, args, has_matrix) for selected in named]
    if not (selection := [selected for selected in worth if selected.groups]):
        raise UsageError(
            "each selected group has one thread or a command; to try one that has tests, "
            "name it with --group"
        )
    jobs = [job._replace(hash_seed=hash_seed) for job in jobs_for(root, selection, args)]
    options = install_options(args)._replace(workers=args.jobs)
    listing = [job._replace(pytest_args=(*job.pytest_args, "--collect-only")) for job in jobs]
    finished = run_with_progress(root, listing, options, args.out)
    record, began = finished.record, time.monotonic()
    Searcher(root, options, shared.say, trial).fill(record, jobs, began + args.budget)
    left_out = {
        name
        for before, now in zip(named, worth, strict=True)
        for name in {*before.groups} - {*now.groups}
    }
    if left_out:
        notice = f"not tried, as they have one thread or a command: {', '.join(sorted(left_out))}"
        record.setdefault("notices", []).append(notice)
    publish(record, finished.folder, root, {}, verbose=args.verbose > 0)
    if args.json:
        entries = (test for cell in record["cells"] for test in cell["tests"])
        print(json.dumps([test["race"] for test in entries if "race" in test]))
    return exit_code(record)
