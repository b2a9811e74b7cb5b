"""What a worker's attempts and its death come to: a result, a retry, or a problem of the cell."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from orchestrator.matrix.model import Group
from orchestrator.protocol.ids import module_of
from orchestrator.protocol.messages import Attempt, unreachable
from orchestrator.protocol.outcomes import FAILING, Result
from orchestrator.runner.core.actions import Outbox, ShowResult
from orchestrator.runner.core.blame import Blame
from orchestrator.runner.core.events import WorkerExited
from orchestrator.runner.core.scheduling.assignment import Assignment
from orchestrator.runner.core.scheduling.queue import Unit
from orchestrator.runner.core.work import CellWork


class Results:
    """The part of a `CellRun` that counts each attempt, and shows it or queues its retry."""

    def __init__(self, work: CellWork, outbox: Outbox) -> None:
        self._work = work
        self._outbox = outbox
        self._retried: dict[str, str] = {}  # by group: the last test that got a retry

    def take_attempt(self, assignment: Assignment, result: Attempt) -> None:
        """Take a result that the worker has reported itself."""
        worker, queue = assignment.worker, assignment.queue
        seconds = assignment.own_seconds(result["seconds"])
        if seconds or worker.tests_run:
            queue.timing.note_result(assignment.module or "", seconds)
        starts_worth = result["seconds"] / max(queue.timing.start_seconds, 0.05)
        first = None if worker.tests_run else result["id"]
        queue.restarts.note_result(result["outcome"] in FAILING, starts_worth, first)
        if "blocked_on" in result and not self._work.options.is_experiment:
            queue.blocking.add(result["blocked_on"])
        self._settle(assignment, result)

    def blame_test(self, assignment: Assignment, result: Result) -> None:
        """Give the running test a result that its worker could not report."""
        self._settle(assignment, self._record_running_test(assignment, result))

    def take_absent(self, group: Group, tests: Iterable[str]) -> None:
        """Settle planned tests that a worker's own import of their module did not find."""
        message = "it was planned, but the worker that was to run it did not collect it"
        for test_id in tests:
            result = Result(outcome="not-run", message=message, threads=0, seconds=0)
            self._work.record(group.name, test_id, result)
            self._work.tally.settles(group, test_id, result, may_retry=False)

    def take_exit(self, assignment: Assignment, end: WorkerExited, blame: Blame | None) -> None:
        worker = assignment.worker
        if end.reported:
            self._take_command(assignment, end.reported.tests, blame)
        elif blame:
            self._take_death(assignment, blame)
        if worker.tests_run or not end.sanitizer_missing:
            self._work.tally.note_sanitizer(worker.group, end.sanitizer_missing)

    def _take_command(
        self, assignment: Assignment, tests: Mapping[str, Result], blame: Blame | None
    ) -> None:
        """Record a command's tests and its own end. A failure of either counts against it."""
        worker = assignment.worker
        group, began = worker.group.name, self._outbox.now - worker.age
        for test_id, result in tests.items():
            self._work.record(group, test_id, {**result, "worker": worker.name, "at": began})
        if blame:
            ending = self._record_running_test(assignment, blame.result)
            red = (result for result in (ending, *tests.values()) if result["outcome"] in FAILING)
            self._settle(assignment, next(red, ending))

    def _take_death(self, assignment: Assignment, blame: Blame) -> None:
        worker, queue = assignment.worker, assignment.queue
        result: Result = {**blame.result, "worker": worker.name}
        match blame.target:
            case "test":
                self.blame_test(assignment, result)
            case "teardown":
                self._work.tally.count_failure()
                self._work.note({"e": "late", "id": worker.subject, **result})
            case "import" if assignment.is_warming_up:
                queue.may_warm_up = False
            case "import":
                result["seconds"] = round(worker.seconds_on_this, 3)
                self._work.record(worker.group.name, worker.subject, result)
                if not self._work.import_died(worker.subject, blame.tries):
                    assignment.drop(worker.subject)
            case "start":
                worker.note_problem(result["message"], result["details"])
                queue.failed_starts += 1
                if queue.failed_starts >= blame.tries:
                    assignment.give_back()
                    self._work.abandon(queue)
            case "shutdown":
                worker.note_problem(result["message"], result["details"])
            case _:
                unreachable(blame.target)

    def _record_running_test(self, assignment: Assignment, result: Result) -> Result:
        result = assignment.worker.of_the_running_test(result)
        self._work.record(assignment.queue.group.name, assignment.running_test, result, ran=True)
        return result

    def _settle(self, assignment: Assignment, result: Result) -> None:
        """Count an attempt of the running test, and show its result or queue its retry."""
        worker, queue, test_id = assignment.worker, assignment.queue, assignment.finish_test()
        queue.failed_starts = 0
        worker.tests_run += 1
        if self._work.tally.settles(queue.group, test_id, result, may_retry=not queue.is_closed):
            worker.red_results += result["outcome"] in FAILING
            verbose = self._work.pytest_options.get("verbose", 0) > 0
            self._outbox.add(ShowResult(worker.cell, test_id, result, verbose))
            if "lacks_a_dependency" in result and queue.group.name in self._retried:
                retried = self._retried.pop(queue.group.name)
                self._work.problem(f"{test_id} may have been skipped for the failure of {retried}")
        else:
            self._retried[queue.group.name] = test_id
            worker.retried.append(result.get("nodeid", test_id))
            queue.add_script([Unit(module_of(test_id), [test_id])])
