"""What a cell has to do, and what it has done."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import cast

from orchestrator.matrix.model import Group
from orchestrator.protocol.ids import COMMANDS, module_of
from orchestrator.protocol.messages import (
    Collected,
    CollectionError,
    PytestOptions,
    Ready,
)
from orchestrator.protocol.outcomes import FAILING, ProblemKind, Result
from orchestrator.record.events import CellFields, SupervisorEvent
from orchestrator.runner.core.actions import Note, Outbox
from orchestrator.runner.core.history import History
from orchestrator.runner.core.planning.plan import CellPlan
from orchestrator.runner.core.planning.planner import Planner, Work
from orchestrator.runner.core.scheduling.queue import GroupQueue, Unit
from orchestrator.runner.job import Options

_RESTARTS_WORTH_A_NOTICE = 10
_RECORDED = ("shuffle_seed", "report_chars", "junit_family", "junit_prefix", "junit_suite_name")


class Tally:
    """Counts planned, settled and failed tests."""

    def __init__(self) -> None:
        self.planned = self.done = self.failed = 0
        self._failures: Counter[str] = Counter()
        self._most_threads: dict[str, int] = {}  # by group, among the tests whose body ran
        self._sanitizer_missing: dict[str, str | None] = {}  # by group

    def count_failure(self) -> None:
        """Count a failure outside the planned tests, such as that of an import."""
        self.failed += 1

    def settles(self, group: Group, test_id: str, result: Result, may_retry: bool) -> bool:
        """Count an attempt. False if the test is to be tried again."""
        if result["outcome"] in ("passed", "failed"):
            most = self._most_threads.get(group.name, 1)
            self._most_threads[group.name] = max(most, result["threads"])
        if result["outcome"] in FAILING:
            self._failures[test_id] += 1
            if may_retry and self._failures[test_id] <= group.retries and not result.get("final"):
                return False
            self.failed += 1
        self.done += 1
        return True

    def begin_round(self) -> None:
        self._failures.clear()

    def note_sanitizer(self, group: Group, missing: str | None) -> None:
        """Note whether a worker had its sanitizer. One that did is enough for the group."""
        if missing is None or group.name not in self._sanitizer_missing:
            self._sanitizer_missing[group.name] = missing

    def missing_sanitizers(self) -> list[str]:
        return list(filter(None, self._sanitizer_missing.values()))

    def threaded_nothing(self, group: Group) -> bool:
        return group.threads > 1 and self._most_threads.get(group.name) == 1


class CellWork:
    """The tally, planner and queues of a cell. They are private to its `CellRun`."""

    def __init__(self, plan: CellPlan, options: Options, places: int, outbox: Outbox) -> None:
        self.plan = plan
        self.cell = plan.job.cell
        self.pytest_options: PytestOptions = {}
        self.options = options
        self._job = plan.job
        self._places = places
        self._outbox = outbox
        self.tally = Tally()
        self.planner = Planner(plan, options, self.note)
        self.inventory = self.planner.inventory
        history = History() if options.is_experiment else plan.history
        self.queues = {
            group.name: GroupQueue(
                group,
                history,
                is_threaded=group.threads > 1 and self.cell.free_threaded and not group.command,
            )
            for group in map(self.cell.group, plan.running)
        }
        self.pytest_queues = [queue for queue in self.queues.values() if not queue.group.command]
        self.round = 0  # of `--repeat`
        self.sessions = 0  # workers that have listed their modules
        self._import_deaths: Counter[str] = Counter()
        self._was_cut_short = False
        self._is_narrowed = plan.job.only is not None

    def note(self, event: SupervisorEvent) -> None:
        self._outbox.add(Note(self.cell.id, event))

    def notice(self, message: str) -> None:
        self.note({"e": "notice", "message": message})

    def problem(self, message: str, kind: ProblemKind = "failed") -> None:
        self.note({"e": "problem", "kind": kind, "message": message})

    @property
    def has_work(self) -> bool:
        return any(queue.has_work for queue in self.queues.values())

    def may_get_work(self, queue: GroupQueue) -> bool:
        """Whether modules wait in a queue, or imports that are still to come may bring it tests."""
        return queue.has_modules or (
            not queue.is_closed and self.planner.may_bring_tests_for(queue.group.name)
        )

    @property
    def ran_everything(self) -> bool:
        """Whether every test that pytest selected has been run."""
        inventory, tally = self.inventory, self.tally
        has_all_groups = inventory.views.keys() <= self.queues.keys()
        is_part = self.planner.selection.is_by_name or self.options.shard or not has_all_groups
        has_gaps = inventory.has_errors or tally.done < max(1, tally.planned)
        return not (is_part or has_gaps or any(queue.is_closed for queue in self.pytest_queues))

    @property
    def has_news_for_history(self) -> bool:
        has_begun = self.sessions or self.tally.done
        return bool(has_begun and not self.pytest_options.get("collectonly"))

    @property
    def saw_everything(self) -> bool:
        """Whether the history may drop the tests that this run did not meet."""
        # A plugin's own option can leave tests out too, and their failures must not be forgotten.
        is_chosen = self._is_narrowed or self._job.pytest_args or self.options.shard
        return not (is_chosen or self._was_cut_short or self.plan.without_gpu)

    def is_gone(self, test_id: str, group: str) -> bool:
        """Whether a test that failed in an earlier run no longer exists."""
        if module_of(test_id) == COMMANDS:
            return group not in self.cell.group_names
        is_anothers = group in self.cell.group_names and group not in self._job.groups
        can_tell = self.sessions > 0 and not (self._job.pytest_args or self._was_cut_short)
        return can_tell and not is_anothers and self.inventory.lacks(test_id)

    def expect_work(self, likely_modules: Mapping[str, int]) -> None:
        """Let the groups that likely have tests start workers before the modules are known."""
        job = self._job
        if not self.pytest_queues:
            self._queue_scripts()
        if not (self.pytest_queues and job.pytest_args):
            self._queue(self.planner.commands())
        shard_count = self.options.shard[1] if self.options.shard else 1
        views = {self.inventory.views[queue.group.name] for queue in self.pytest_queues}
        # The first list of modules is the one that is split, so in all shards it is the scout's.
        for queue in self.pytest_queues if shard_count == 1 or len(views) == 1 else ():
            timed = 0 if self._is_narrowed or job.pytest_args else len(queue.timing.past)
            files = (timed or likely_modules.get(queue.group.name, 0)) // shard_count
            # Arguments may leave out a group's tests because its tools are not on this machine.
            may_lack_tools = job.pytest_args and self._has_own_tools(queue.group)
            if files and not (queue.group.exclusive or may_lack_tools):
                queue.expect_work(files)
        self._ensure_scout()

    def _has_own_tools(self, group: Group) -> bool:
        usual = self.pytest_queues[-1].group
        return (group.wrapper, group.sanitizer) != (usual.wrapper, usual.sanitizer)

    def _ensure_scout(self) -> None:
        """Have some group start a worker to list the modules, if none has or is about to."""
        queues = [queue for queue in self.pytest_queues if not queue.is_closed]
        if queues and not (self.sessions or any(queue.awaits_discovery for queue in queues)):
            scout = self.plan.scout_among([queue.group.name for queue in queues])
            self.queues[scout].expect_work()

    def begin_next_round(self) -> bool:
        """Queue all tests again for `--repeat`, whose rounds each have fresh workers."""
        if self._was_cut_short or self.round + 1 >= self.options.repeat:
            return False
        self.round += 1
        self.tally.begin_round()
        for queue in self.pytest_queues:
            queue.blocking.clear()  # or a failure rate would count the first round alone
        self._queue(self.planner.again())
        self._sort_queues()
        self._queue_scripts()
        return self.has_work

    def _queue(self, work: Work, keep: str = "") -> list[str]:
        """Hand each unit to its group, but return the tests of the group `keep` instead."""
        kept: list[str] = []
        for group, unit in work:
            queue = self.queues.get(group)
            if queue is None or queue.is_closed:
                if unit.tests is None:
                    self.inventory.stop_awaiting_group(unit.module, group)
            elif unit.tests is None:
                queue.add(unit)
            elif not self.pytest_options.get("collectonly"):
                for module, tests, _ in unit.steps:
                    queue.timing.note_collected(module, len(tests or ()))
                    self.tally.planned += len(tests or ())
                if queue.group.command:
                    queue.add_script([unit])
                elif group == keep and unit.then is None:
                    kept += unit.tests
                else:
                    queue.add(unit)
        self._release_ties()
        return kept

    def _release_ties(self) -> None:
        if ties := self.planner.release_ties():
            self._queue(ties)

    def _sort_queues(self) -> None:
        history = self.plan.history
        failed_before = set(map(module_of, history.failed))
        for queue in self.pytest_queues:
            if self.planner.keeps_order(queue.group.name):
                continue
            is_failed_first = self.pytest_options.get("failedfirst")
            if self.options.workers != 1:
                queue.put_longest_first({} if is_failed_first else history.long, self._places)
            if is_failed_first:
                queue.sort(lambda module: module not in failed_before)
            elif not self.pytest_options.get("maxfail"):
                queue.put_off_failures()

    def _queue_scripts(self) -> None:
        for group, steps in self._job.scripts:
            for module, ids in steps:
                self.note({"e": "planned", "module": module, "tests": dict.fromkeys(ids, group)})
                self.tally.planned += len(ids)
            if group in self.queues and steps:
                self.queues[group].add_script(Unit(*step) for step in steps)

    def abandon(self, queue: GroupQueue) -> None:
        """Give up on a group whose workers cannot start. What waits for them stays `not-run`."""
        for module in queue.close():
            self.inventory.stop_awaiting_group(module, queue.group.name)
        self._release_ties()
        self._ensure_scout()

    def record(self, group: str, test_id: str, result: Result, *, ran: bool = False) -> None:
        """Note an attempt that no worker has reported itself."""
        result = {"at": self._outbox.now - result["seconds"], **result}
        if self.round:
            result["round"] = self.round
        self.note({"e": "result", "id": test_id, "group": group, "last": ran, **result})

    def discovered(self, finder: str, event: Ready) -> None:
        """Queue the modules that a worker of the group `finder` has listed as it started."""
        planner, is_first = self.planner, not self.sessions
        self.sessions += 1
        self.inventory.add_modules(event["modules"])
        if is_first:
            self._take_pytest_options(event["options"])
            self._queue_scripts()
            commands = [name for name, queue in self.queues.items() if queue.group.command]
            if commands and event["options"].get("picks_tests"):
                self.notice(f"paths, -k and -m leave out the command of {', '.join(commands)}")
            elif self._job.pytest_args:
                self._queue(planner.commands())
        views = self.inventory.views
        for queue in self.pytest_queues:
            if is_first or views[queue.group.name] == views[finder]:
                queue.awaits_discovery = False
        if work := planner.discovered(finder, event):
            self._queue(work)
            self._sort_queues()
        for group in planner.other_views(finder) if is_first else ():
            if event.get("has_all_tests") or self._must_look_itself(self.queues[group]):
                self.queues[group].expect_work()
        self._record_errors(finder, event["errors"])

    def _must_look_itself(self, queue: GroupQueue) -> bool:
        """Whether a group needs a worker only to list the modules that its own `env` may show."""
        if queue.has_modules or self.planner.selection.lies_within(self.inventory.modules):
            return False
        if self._is_narrowed and self._has_own_tools(queue.group):  # which may not be here
            self.notice(f"modules that only the `env` of {queue.group.name} shows were not sought")
            return False
        return True

    def _take_pytest_options(self, options: PytestOptions) -> None:
        self.pytest_options = {} if self.options.is_experiment else options
        failed, selection = self.plan.history.failed, self.planner.selection
        failed_here = any(module_of(test) in self.inventory.modules for test in failed)
        if self.pytest_options.get("lf") and failed_here and not selection.is_by_name:
            selection.narrow_to(failed)
        if options["narrowed"] or selection.is_by_name:
            self._is_narrowed = True
            self.note({"e": "set", "narrowed": True})
        if recorded := {name: value for name, value in options.items() if name in _RECORDED}:
            self.note(cast(CellFields, {"e": "set", **recorded}))

    def _record_errors(self, finder: str, errors: Iterable[CollectionError]) -> None:
        for group, error in self.planner.new_errors(finder, errors):
            if error["outcome"] in FAILING:
                self.tally.count_failure()
            self.record(group, error["id"], error)

    def collected(self, collector: str, event: Collected, has_all_tests: bool) -> list[str]:
        """Plan a module's tests. Returns the new ones that belong to the collector's own group."""
        self._record_errors(collector, event["errors"])
        return self._queue(self.planner.collected(collector, event, has_all_tests), keep=collector)

    def import_died(self, module: str, tries: int) -> bool:
        """Count a death in an import. Returns whether another worker should try the module."""
        self._import_deaths[module] += 1
        deaths = self._import_deaths[module]
        if deaths == 1:
            self.tally.count_failure()
        if deaths >= tries:
            self.inventory.give_up_on(module)
            self._release_ties()
        return deaths < tries

    def hold_to_one_worker(self) -> None:
        self.planner.ignores_ties = True
        for queue in self.pytest_queues:
            queue.is_held_to_one_worker = True

    def cut_short(self) -> None:
        self._was_cut_short = True
        for queue in self.queues.values():
            queue.close()

    def conclude(self) -> None:
        """Add the notices and problems that are known only once the cell has ended."""
        for queue in self.pytest_queues:
            if self.tally.threaded_nothing(queue.group):
                self.notice(f"group {queue.group.name} is threaded but threaded no test")
            if len(queue.once) >= _RESTARTS_WORTH_A_NOTICE:
                self.notice(
                    f"{len(queue.once)} tests of group {queue.group.name} each cost a fresh "
                    "worker, to run once in; the marker thread_unsafe saves that"
                )
        if self.sessions and not (self._was_cut_short or self.options.is_experiment):
            self.planner.report_names_without_tests(self._is_narrowed)
            if self.tally.done and not self.inventory.modules:
                self.notice(
                    "pytest found no test; if the cell has only commands, set tests = false"
                )
            for message in self.tally.missing_sanitizers():
                self.problem(message)
        self.note({"e": "set", "ended": self._outbox.now})
