"""Hunt in each group of a record that only lists tests, and put what is found into that record."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import cast

from orchestrator.errors import CannotRun
from orchestrator.protocol.ids import TestId
from orchestrator.protocol.masking import masked, without_secrets
from orchestrator.protocol.trials import Trial
from orchestrator.races import findings
from orchestrator.races.hunt import Found, Hunt
from orchestrator.races.rounds import Rounds
from orchestrator.record.causes import grouped
from orchestrator.record.types import FAILING, Cell, Problem, Record, Search, Test, own_problems
from orchestrator.record.verdicts import settle
from orchestrator.reports.common import first_few
from orchestrator.reports.summary import searched
from orchestrator.runner.job import Job, Options
from orchestrator.runner.run import interrupts_go_to
from orchestrator.runner.shell.provisioning import gpus_for
from orchestrator.runner.shell.worker_config import machine_matches

_SECONDS_BETWEEN_LINES = 10
_REPLAYS_OF_SHARING = 5  # which is chance, unlike a pause


class Searcher:
    """Shares the time among the groups by their tests. What one does not use goes to the next."""

    def __init__(
        self, root: Path, options: Options, say: Callable[[str], None], replay: Trial | None
    ) -> None:
        self._root, self._options, self._say, self._replay = root, options, say, replay
        self._met: set[str] = set()  # cells in which a trial came as far as a second thread
        self._announced: set[Found] = set()
        self._said_at = time.monotonic()

    def fill(self, record: Record, jobs: Sequence[Job], deadline: float) -> None:
        work = []
        for job, cell in zip(jobs, record["cells"], strict=True):
            listed = [test for test in cell["tests"] if not test.get("excused")]
            waiting = [test for test in listed if test["outcome"] == "not-run"]
            cell["tests"] = [
                _left_out(test["id"], test["group"], f"it was not collected: {test.get('message')}")
                for test in listed
                if test["outcome"] != "not-run"
            ]
            for test in listed:
                if test["outcome"] in FAILING:
                    _add_problem(
                        cell, f"{test['id']} could not be collected: {test.get('message')}"
                    )
            cell["narrowed"], cell["pytest_args"] = True, cell["pytest_args"][:-1]
            cell["search"] = _sum([])
            job = job._replace(hash_seed=cell["hash_seed"], shuffle_seed=cell.get("shuffle_seed"))
            ids = grouped(
                (test["group"], test["id"]) for test in waiting if TestId.parse(test["id"]).name
            )
            work += [(job, cell, group, tests) for group, tests in ids.items()]
        shares = [len(tests) ** 0.5 for *_, tests in work]
        for number, (job, cell, group, tests) in enumerate(work):
            seconds = (deadline - time.monotonic()) * shares[number] / sum(shares[number:])
            if not record.get("interrupted") and not self._hunt(job, cell, group, tests, seconds):
                record["interrupted"] = True
        for cell in record["cells"]:
            if cell["id"] not in self._met and not cell.get("groups_without_gpu"):
                reasons = Counter(filter(None, (test.get("message") for test in cell["tests"])))
                why = max(reasons, key=reasons.__getitem__, default="no pause was carried through")
                _add_problem(cell, f"no test could be tried: {why}")
            elif not (cell["search"]["lines"] or cell["search"]["shared"]):
                cell.setdefault("notices", []).append("the tests that were tried call no library")
            cell["ended"] = record["ended"] = time.time()
        settle(record)

    def _hunt(self, job: Job, cell: Cell, group: str, tests: list[str], seconds: float) -> bool:
        """Add a group's findings to its cell. Returns False if it was interrupted."""
        rounds = Rounds(self._root, job, group, self._options, self._say)
        hunt = Hunt(self._root, rounds, tests)
        try:
            with interrupts_go_to(rounds.interrupt):
                if self._replay:
                    self._again(hunt, self._replay, tests)
                else:
                    hunt.go_on(time.monotonic() + seconds, lambda: self._tell(hunt, job, group))
        except CannotRun as error:
            _add_problem(cell, str(error))
        if hunt.has_met:
            self._met.add(cell["id"])
        for why, voided in grouped((why, test) for test, why in hunt.voided.items()).items():
            notice = f"pauses of {first_few(voided, 1)} say nothing: {why}"
            cell.setdefault("notices", []).append(masked(notice, rounds.secrets))
        gpus = gpus_for([job])
        rules = [rule for rule in job.cell.xfail if machine_matches(rule, gpus, ())]
        entries = [findings.entry_of(found, job, group, self._root, rules) for found in hunt.found]
        entries += [_left_out(test, group, why) for test, why in hunt.planner.left_out.items()]
        entries += [
            Test(id=test, group=group, outcome="passed", threads=2, seconds=survey["seconds"])
            for test, survey in hunt.planner.surveys.items()
        ]
        entries = without_secrets(entries, rounds.secrets)
        # Of two for one place, a failure is kept.
        entries = sorted([*cell["tests"], *entries], key=lambda test: test["outcome"] == "failed")
        cell["tests"] = list({test["id"]: test for test in entries}.values())
        cell["search"] = _sum([cell["search"], hunt.search()])
        return not rounds.was_interrupted

    def _again(self, hunt: Hunt, trial: Trial, tests: list[str]) -> None:
        surveys = [Trial("survey", test) for test in tests]
        while surveys and not hunt.was_interrupted:
            surveys = hunt.run(surveys, 3600)
        if trial.test not in hunt.planner.surveys or hunt.planner.left_out:
            raise CannotRun(
                ": ".join(["a test of this trial cannot be tried", *hunt.planner.left_out.values()])
            )
        for _ in range(_REPLAYS_OF_SHARING if trial.method == "share" else 1):
            if not hunt.found:
                hunt.run([trial], 3600)
                hunt.check_suspects()
        if not hunt.has_met:
            raise CannotRun(
                "the test no longer comes to the place of this trial; "
                f"to try it anew, give --test={trial.test} in place of --replay"
            )

    def _tell(self, hunt: Hunt, job: Job, group: str) -> None:
        for found in hunt.found:
            if found not in self._announced and found.verdict.owner == "library":
                self._announced.add(found)
                self._say(f"{job.cell.id}: FOUND {findings.title(found.verdict)}")
        if time.monotonic() > self._said_at + _SECONDS_BETWEEN_LINES:
            self._said_at = time.monotonic()
            self._say(f"{job.cell.id}-{group}: {searched(hunt.search())}")


def _left_out(test: str, group: str, why: str) -> Test:
    return Test(id=test, group=group, outcome="skipped", threads=1, seconds=0, message=why)


def _add_problem(cell: Cell, message: str) -> None:
    cell["problems"] = own_problems(cell) or [Problem(kind="error", message=message)]


def _sum(searches: Sequence[Search]) -> Search:
    counts = cast("Sequence[dict[str, int]]", searches)
    return cast(Search, {key: sum(row[key] for row in counts) for key in Search.__annotations__})
