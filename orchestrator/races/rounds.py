"""Run a round of trials in a group's workers, and read what each noted."""

from __future__ import annotations

import json
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from orchestrator import files
from orchestrator.errors import CannotRun
from orchestrator.machine.host import available_cpus
from orchestrator.protocol.ids import module_of
from orchestrator.protocol.masking import masked
from orchestrator.protocol.messages import bounded
from orchestrator.protocol.trials import TRIALS, Outcome, Plan, Trial
from orchestrator.record.types import Cell
from orchestrator.runner.job import Job, Options, Script, Silent
from orchestrator.runner.run import run
from orchestrator.runner.secrets import secrets_in


class Rounds:
    """Lets workers take trials in turn, or starts one for each where it cannot fork."""

    def __init__(
        self, root: Path, job: Job, group: str, options: Options, say: Callable[[str], None]
    ) -> None:
        self._root, self._job, self._group = root, job, job.cell.group(group)
        self._options = options._replace(is_experiment=True, missing_gpu="fail", repeat=1)
        self._listener = Silent(say)
        most = 1 if self._group.exclusive else self._group.workers
        self.workers = min(options.workers or available_cpus(), most or 1 << 30)
        self.may_fork = not self._group.gpus
        self.overhead = 0.5  # seconds that a worker takes before its first trial
        self.was_interrupted = False
        self.secrets = secrets_in([job.cell], os.environ)

    def interrupt(self, *_: object) -> None:
        """For a signal that comes between two rounds."""
        self.was_interrupted = True

    def run(self, trials: Sequence[Trial], seconds: float) -> dict[int, Outcome]:
        """The outcomes, by place in `trials`, of those that could be begun within `seconds`."""
        count = min(self.workers, len(trials)) if self.may_fork else len(trials)
        with tempfile.TemporaryDirectory(dir=files.state_folder(self._root, "trials")) as folder:
            began = time.time()
            jobs = []
            files.write_json(Path(folder, TRIALS), [trial._asdict() for trial in trials])
            for first in range(count):
                only = None if self.may_fork else first
                plan = Plan(folder=folder, only=only, seconds=seconds)
                cell = self._job.cell._replace(id=f"{self._job.cell.id}-trial-{first + 1}")
                script = Script(self._group.name, [(module_of(trials[first].test), [])])
                job = self._job._replace(
                    cell=cell, groups=(script.group,), only=frozenset(), named=()
                )
                jobs.append(job._replace(scripts=[script], plan=plan))
            options = self._options._replace(workers=self.workers)
            finished = run(self._root, jobs, options, Path(folder, "run"), self._listener)
            if finished.write_error:
                raise finished.write_error
            self.was_interrupted |= bool(finished.record.get("interrupted"))
            cells = finished.record["cells"]
            outcomes = {
                number: self._read(path, cells[number % count])
                for number in range(len(trials))
                if (path := Path(folder, str(number))).exists()
            }
        if not outcomes and not self.was_interrupted:
            problem = next(
                (problem for cell in cells for problem in cell.get("problems", [])), None
            )
            why = (
                f"{problem['message']}\n{problem.get('details', '')}"
                if problem
                else "no worker ran"
            )
            raise CannotRun(f"{self._job.cell.id}: no trial could be run: {why}".strip())
        for number, outcome in outcomes.items():
            if outcome.get("has_turned_gil_on"):
                raise CannotRun(
                    f"{trials[number].test} turns the GIL on; `run` names the extension"
                )
        busy = sum(outcome.get("seconds", 0) for outcome in outcomes.values())
        self.overhead = max(0.1, ((time.time() - began) * min(self.workers, count) - busy) / count)
        self.may_fork &= all(outcome.get("forked") for outcome in outcomes.values())
        return outcomes

    def _read(self, path: Path, cell: Cell) -> Outcome:
        outcome = Outcome(seconds=1)
        for line in path.read_text().split("\n")[:-1]:  # a kill may have cut the last one off
            outcome.update(json.loads(line))
        if not outcome.get("ended") and (stacks := path.with_suffix(".stacks")).exists():
            outcome["stacks"] = bounded(
                masked(stacks.read_text(errors="replace"), self.secrets), 16_000
            )
            problems = cell.get("problems", [])
            if self._group.sanitizer != "none" and not outcome["forked"] and problems:
                outcome["error"] = problems[0]["message"]
                outcome["report"] = problems[0].get("details", "")
        return outcome
