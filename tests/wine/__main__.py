"""Run this project's tests on Windows CPython, under Wine: `nox -s windows -- --help`."""

import argparse
import os
import signal
import sys
from pathlib import Path

from bed import HOST_PYTHON, REPOSITORY, Bed

# What depends most on the system, within a few minutes on two cores.
SHORT = [
    "tests/command/test_crashes.py::test_timeouts_are_enforced_from_outside_with_the_stacks",
    "tests/command/test_crashes.py::test_a_crash_is_blamed_on_its_test_and_the_rest_go_on",
    "tests/command/test_crashes.py::test_descendants_end_with_their_worker_and_nothing_else_does",
    "tests/command/test_crashes.py::test_a_stopped_run_leaves_whole_reports_and_no_process",
    "tests/command/test_windows.py",
    "--deselect=tests/command/test_windows.py::test_the_bootstrap_script",
    "--deselect=tests/command/test_windows.py::test_a_moved_base_interpreter",
    "--deselect=tests/command/test_windows.py::test_a_missing_interpreter",
    "--deselect=tests/command/test_windows.py::test_dependencies_and_reports_on_another_drive",
]


def main():
    parser = argparse.ArgumentParser(
        "nox -s windows --", epilog="All other arguments go to pytest.", allow_abbrev=False
    )
    parser.add_argument("--short", action="store_true", help="only the tests that .ci/run runs")
    parser.add_argument(
        "--bed",
        type=Path,
        default=REPOSITORY / ".nox/wine",
        metavar="DIR",
        help="where to keep the bed (default: .nox/wine)",
    )
    parser.add_argument(
        "--run", nargs=argparse.REMAINDER, help="a Windows command to run in place of pytest"
    )
    args, for_pytest = parser.parse_known_args()
    command = [HOST_PYTHON, "-m", "pytest", "-p", "tests.wine.gaps", "--dist", "worksteal"]
    command += ["-o", "testpaths=tests/command", "-ra"]
    # Now and then Wine cannot start a process, and says so in these words.
    command += ["--reruns=1", "--only-rerun=Internal error"]
    command += ["-n", str(len(os.sched_getaffinity(0))), *(SHORT if args.short else ())]
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that Wine's processes end too
    with Bed(args.bed.absolute()).running() as bed:
        return bed.run(*(args.run or [*command, *for_pytest]))


sys.exit(main())
