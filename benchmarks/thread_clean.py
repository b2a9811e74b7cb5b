"""real suites that are red at 4 threads, after two rounds of `triage --apply` and `run`"""

import json
import os
import subprocess
import time
from collections import Counter
from typing import NamedTuple

import tomlkit

from benchmarks.bench import ORCHESTRATOR
from benchmarks.sdists import unpack
from orchestrator.record.types import FAILING

# Each suite comes from its sdist, and is tested against its wheel.
SUITES = {
    "click": "8.5.1",
    "cachetools": "8.0.5",
    "jinja2": "3.1.6",
    "marshmallow": "4.4.0",
    "tinydb": "4.9.0",
    "pluggy": "1.7.0",
    "boltons": "26.2.0",
    "wrapt": "2.3.0",
    "python-dateutil": "4.0.0",
}
ALSO_NEEDS = {
    "jinja2": ["trio"],
    "python-dateutil": ["hypothesis", "freezegun", "pytest-cov", "tzdata"],
    "marshmallow": ["simplejson", "tzdata"],
    "tinydb": ["pytest-cov", "pyyaml"],
}
TESTS = {"pluggy": "testing", "wrapt": "tests/core"}
BUDGET = 60
ROUNDS = 2
SAMPLES = 3
FURTHER_RUNS = 2
LEAST_KEPT = 0.8
HEAD = (
    "| suite | tests | red, run by run | triage, seconds | whose race | written "
    "| still with copies | further runs green |\n|" + " --- |" * 8
)


class Outcome(NamedTuple):
    name: str
    tests: int
    red: list[int]  # in the first run, and after each round
    seconds: list[float]
    owners: Counter
    written: str
    kept: int
    could_have_copies: int
    further_green: int

    @property
    def is_met(self):
        return self.red[0] > 0 == self.red[-1] and self.kept >= LEAST_KEPT * self.could_have_copies

    def __str__(self):
        share = self.kept / self.could_have_copies
        cells = (
            f"{self.name} {SUITES[self.name]}",
            f"{self.tests:,}",
            ", ".join(map(str, self.red)),
            ", ".join(f"{seconds:.0f}" for seconds in self.seconds),
            ", ".join(f"{count} {owner}" for owner, count in self.owners.most_common()),
            self.written,
            f"{self.kept:,} of {self.could_have_copies:,} ({share:.0%})",
            f"{self.further_green} of {FURTHER_RUNS}",
        )
        return f"| {' | '.join(cells)} |"


class Suite:
    """One project, with a matrix that says nothing about threads or fixtures."""

    def __init__(self, name, folder):
        requirement = f"{name}=={SUITES[name]}"
        self.root = unpack(requirement, folder / name)
        self.matrix = self.root / "matrices/m.toml"
        self.matrix.parent.mkdir()
        settings = {
            "package": "none",
            "deps": [requirement, *ALSO_NEEDS.get(name, ())],
            "tests": TESTS.get(name, "tests"),
            "axes": {"python": "3.14t"},
        }
        self.matrix.write_text(tomlkit.dumps(settings))
        self.owners = Counter()
        self._runs = 0

    def _call(self, *words):
        done = subprocess.run([ORCHESTRATOR, *words], cwd=self.root, capture_output=True, text=True)
        (self.root / f"{words[0]}-{self._runs}.log").write_text(done.stdout + done.stderr)
        assert done.returncode in (0, 1), done.stdout[-3000:] + done.stderr[-3000:]
        return done

    def run(self, *words):
        """The tests, and how many results and problems make the run red."""
        self._runs += 1
        code = self._call("run", "--out", f"out-{self._runs}", *words).returncode
        [cell] = json.loads((self.root / f"out-{self._runs}/report.json").read_text())["cells"]
        red = sum(test["outcome"] in FAILING for test in cell["tests"])
        return cell["tests"], max(red, code)

    def triage(self, budget):
        start = time.perf_counter()
        done = self._call("triage", f"out-{self._runs}", "--apply", "--json", f"--budget={budget}")
        self.owners.update(filter(None, (finding["owner"] for finding in json.loads(done.stdout))))
        return time.perf_counter() - start

    def written(self):
        document = tomlkit.parse(self.matrix.read_text()).unwrap()
        groups = document.get("groups", {}).values()
        parts = ["`per-thread`"] if "per-thread" in self.matrix.read_text() else []
        if "collect" in document:
            parts.append("`collect`")
        for key in ("uses", "paths"):
            if count := sum(len(group.get(key, ())) for group in groups):
                parts.append(f"{count} in `{key}`")
        return ", ".join(parts) or "nothing"


def passed_with_copies(tests):
    return {test["id"] for test in tests if test["outcome"] == "passed" and test["threads"] > 1}


def needlessly_serial(suite):
    """Tests that lost their copies, and pass with them each time, given their own fixtures."""
    document = tomlkit.parse(suite.matrix.read_text())
    if "serial" not in document.get("groups", {}):
        return set()
    document["groups"]["serial"]["fixtures"] = "per-thread"
    suite.matrix.write_text(tomlkit.dumps(document))
    tests, _ = suite.run("--group=serial", "--threads=4", f"--repeat={SAMPLES}", "--", "--tb=no")
    return passed_with_copies(tests)


def clean_up(name, folder, budget):
    suite = Suite(name, folder)
    tests, count = suite.run()
    assert passed_with_copies(tests), f"no test of {name} passed with copies"
    red, seconds = [count], []
    while red[-1] and len(seconds) < ROUNDS:
        seconds.append(suite.triage(budget))
        tests, count = suite.run()
        red.append(count)
    written, kept = suite.written(), len(passed_with_copies(tests))
    further = sum(not suite.run()[1] for _ in range(FURTHER_RUNS))
    could = kept + len(needlessly_serial(suite))
    return Outcome(name, len(tests), red, seconds, suite.owners, written, kept, could, further)


def measure(bench):
    """SUITES=click,jinja2 picks suites, and BUDGET=SECONDS makes up for a slow machine."""
    names = os.environ["SUITES"].split(",") if "SUITES" in os.environ else list(SUITES)
    budget = int(os.environ.get("BUDGET", BUDGET))
    print(HEAD)
    outcomes = []
    for name in names:
        outcomes.append(clean_up(name, bench.folder, budget))
        print(outcomes[-1], flush=True)
    met = sum(outcome.is_met for outcome in outcomes)
    print(
        f"  {met} of {len(names)} went from red to green and kept {LEAST_KEPT:.0%} of their copies"
    )
    if hasattr(os, "getloadavg"):
        print(
            f"  budget {budget} s; the load over the last 15 minutes was {os.getloadavg()[2]:.1f}"
        )
