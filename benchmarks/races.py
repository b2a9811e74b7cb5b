"""known races of real packages and their fixed releases, from the packages' own tests"""

import json
import os
import re
import signal
import subprocess
import textwrap
import time
from typing import NamedTuple

import tomlkit

from benchmarks.bench import ORCHESTRATOR
from benchmarks.sdists import unpack


class Bug(NamedTuple):
    package: str
    buggy: str
    fixed: str | None
    tests: str  # pytest's arguments for the modules of its area
    shown_by: str  # a pattern for the title of the right finding
    needs: str = ""
    python: str = "3.14t"


BUGS = {
    "multidict, C": Bug(
        *("multidict", "6.8.0", "6.9.0", "tests/test_mutable_multidict.py -m c_extension"),
        *(r"crash in multidict\._multidict\b", "pytest-cov"),
    ),
    "multidict, Python": Bug(
        *("multidict", "6.8.0", "6.9.0", "tests/test_mutable_multidict.py --no-c-extensions"),
        *(r"multidict/_multidict_py", "pytest-cov"),
    ),
    "pillow": Bug("pillow", "12.1.1", "12.2.0", "Tests/test_imagefont.py", "crash in PIL"),
    "wrapt": Bug(
        "wrapt",
        "2.3.0",
        "2.4.0",
        "tests/core/test_object_proxy.py tests/core/test_auto_object_proxy.py",
        r"crash in .*wrap",
    ),
    "numpy": Bug(
        *("numpy", "2.5.0", "2.5.1", "--pyargs numpy._core.tests.test_stringdtype"),
        *(r"deadlock in numpy", "hypothesis"),
    ),
    "scipy": Bug(
        *("scipy", "1.15.3", "1.16.0", "--pyargs scipy.stats.tests.test_stats"),
        *(r"_page_trend_test", "hypothesis<6.136 numpy<2.5", "3.13t"),
    ),
    "python-dateutil": Bug(
        *("python-dateutil", "4.0.0", None, "tests/test_tz.py"),
        *(r"tz/_factories", "hypothesis freezegun pytest-cov tzdata"),
    ),
}
# Releases with no known bug, on which nothing was tuned: pytest's arguments, and what they need.
OTHERS = {
    "babel==2.19.0": (
        "tests/test_core.py tests/test_dates.py tests/test_localedata.py",
        "pytz tzdata freezegun",
    ),
    "werkzeug==3.1.9": (
        "tests/test_routing.py tests/test_local.py",
        "ephemeral-port-reserve pytest-timeout",
    ),
    "lark==1.3.1": ("tests/test_trees.py tests/test_grammar.py tests/test_lexer.py", ""),
    "markdown==3.11.5": ("tests/test_apis.py tests/test_extensions.py", "pyyaml"),
    "more-itertools==11.2.1": ("tests/test_recipes.py", ""),
    "mpmath==1.4.1": ("--pyargs mpmath.tests.test_functions", "hypothesis"),
    "pygments==2.21.1": (
        "tests/test_regexlexer.py tests/test_html_formatter.py tests/test_using_api.py",
        "",
    ),
    "regex==2026.12.31": ("--pyargs regex.tests.test_regex", ""),
    "simplejson==4.3.0": ("--pyargs simplejson.tests", ""),
    "tinydb==4.9.0": ("tests", "pytest-cov pyyaml"),
}


def project_of(folder, requirement, tests, needs, python, builds=False):
    """The package's tests as its sdist or its wheel has them, and a matrix for them.

    With `builds`, an sdist is built as its maintainer would, which tells it from the tests' tools.
    """
    if tests.startswith("--pyargs"):
        (root := folder).mkdir()
        builds = False
    else:
        root = unpack(requirement, folder)
    settings = {
        "package": "wheel" if builds else "none",
        "deps": needs.split() if builds else [requirement, *needs.split()],
        "pytest-args": tests.split(),
        "gil": "force-off",
        "axes": {"python": python},
    }
    (root / "matrices").mkdir()
    (root / "matrices/m.toml").write_text(tomlkit.dumps(settings))
    return root


def hunt(root, budget, wanted=None):
    """The library's findings, the search, and when the wanted one came, which ends the run."""
    subprocess.run(
        [ORCHESTRATOR, "run", "--install-only"], cwd=root, check=True, capture_output=True
    )
    command = [ORCHESTRATOR, "races", f"--budget={budget}", "--out=out"]
    began, seconds, said = time.perf_counter(), None, []
    with subprocess.Popen(command, cwd=root, stderr=subprocess.PIPE, text=True) as run:
        for line in run.stderr:
            said.append(line)
            if wanted and not seconds and re.search(f"FOUND .*{wanted}", line):
                seconds = time.perf_counter() - began
                run.send_signal(signal.SIGINT)
    assert run.returncode in (0, 1, 130), "".join(said[-60:])
    [cell] = json.loads((root / "out/report.json").read_text())["cells"]
    found = [test for test in cell["tests"] if test["outcome"] == "failed"]
    return found, cell["search"], seconds


def _show(name, found, search):
    print(f"  {name}: {len(found)} found; {search}", flush=True)
    for finding in found:
        print(f"    {finding['message']} ({finding['race']['file']}:{finding['race']['line']})")
        print(textwrap.indent(finding["details"][:2500], " " * 6), flush=True)


def measure(bench):
    """SUITES=pillow,wrapt==2.3.0 picks releases, and SUITES=others those without a known bug."""
    names = os.environ.get("SUITES", ",".join(bug.package for bug in BUGS.values())).split(",")
    budget = int(os.environ.get("BUDGET", 300))
    for number, (name, bug) in enumerate(BUGS.items()):
        for version in filter(None, (bug.buggy, bug.fixed)):
            requirement, folder = f"{bug.package}=={version}", bench.folder / f"{number}-{version}"
            if not {bug.package, requirement}.intersection(names):
                continue
            root = project_of(folder, requirement, bug.tests, bug.needs, bug.python)
            found, search, seconds = hunt(root, budget, bug.shown_by * (version == bug.buggy))
            result = f"found after {seconds:.0f} s" if seconds else "missed"
            _show(f"{name} {version}, {result if version == bug.buggy else 'fixed'}", found, search)
    for requirement, (tests, needs) in OTHERS.items():
        if {"others", requirement.partition("==")[0]}.intersection(names):
            root = project_of(bench.folder / requirement, requirement, tests, needs, "3.14t", True)
            _show(requirement, *hunt(root, budget // 5)[:2])
