"""One cell's part of a run: its phase, its queues and its results."""

from __future__ import annotations

import enum
from collections.abc import Collection, Mapping
from typing import NamedTuple

from orchestrator.protocol.ids import COMMANDS, TestId, module_of
from orchestrator.protocol.messages import PytestOptions, Ready, SuiteNeeds
from orchestrator.protocol.outcomes import ProblemKind, Result
from orchestrator.record.events import SupervisorEvent
from orchestrator.runner.core.actions import Note, Outbox, ShowResult
from orchestrator.runner.core.history import History
from orchestrator.runner.core.planning import routing
from orchestrator.runner.core.planning.inventory import Inventory
from orchestrator.runner.core.planning.planner import Planner
from orchestrator.runner.core.planning.selection import Selection
from orchestrator.runner.core.scheduling.queue import GroupQueue, Unit
from orchestrator.runner.core.tally import Tally
from orchestrator.runner.job import Job, Options


class CellPlan(NamedTuple):
    """A job, with all that the shell has looked up for it."""

    job: Job
    history: History = History()
    without_gpu: tuple[str, ...] = ()  # selected groups that are left out
    paths_on_disk: Mapping[str, int] = {}  # of its groups' `paths`, with their test files
    setup_turn: str | None = None  # cells with the same turn share one run of `[[setup]]`
    inherited_variables: Collection[str] = ()  # the names of the caller's


class CellPhase(enum.Enum):
    """A cell goes through these in order, and may skip any but the last."""

    BUILDING = "building"
    AWAITING_SETUP = "waiting"
    SETTING_UP = "setting up"
    RUNNING = "running"
    STOPPING = "stopping"
    CLOSED = "done"


class CellRun:
    """Owns a cell's inventory, selection, tally and group queues."""

    def __init__(self, plan: CellPlan, options: Options, outbox: Outbox) -> None:
        self.plan = plan
        self.job = plan.job
        self.cell = plan.job.cell
        self.free_threaded = self.cell.free_threaded
        self.phase = CellPhase.BUILDING
        self.tally = Tally()
        self.pytest_options: PytestOptions = {}
        self.round = 0
        self.is_discovered = self.was_cut_short = self.has_one_worker = False
        self.is_narrowed = plan.job.only is not None
        self._options = options
        self._outbox = outbox
        self.selection = Selection(plan.job, options, plan.history.failed)
        times = {} if options.is_experiment else plan.history.times
        self.queues = {
            name: GroupQueue(self.cell.group(name), times.get(name, {}))
            for name in self.job.groups
            if name not in plan.without_gpu
        }
        self._pytest_queues = [one for one in self.queues.values() if not one.group.command]
        self.inventory = Inventory(routing.views(self.cell), self.queues)
        self.planner = Planner(self, sorts_by_time=options.workers != 1)
        self._unaware_hooks: dict[str, None] = {}
        self._sessions = 0
        self._recorded_ids: dict[str, list[str]] = {}  # by module
        for test_id in self.job.recorded_ids if self.job.scripts else ():
            self._recorded_ids.setdefault(module_of(test_id), []).append(test_id)

    def note(self, event: SupervisorEvent) -> None:
        self._outbox.add(Note(self.cell.id, event))

    def notice(self, message: str) -> None:
        self.note({"e": "notice", "message": message})

    def problem(self, message: str, kind: ProblemKind = "failed") -> None:
        self.note({"e": "problem", "kind": kind, "message": message})

    @property
    def has_work(self) -> bool:
        return any(queue.has_work for queue in self.queues.values())

    def enter(self, phase: CellPhase) -> None:
        """A cell that has been stopped stays so, whatever ends after that."""
        if self.phase not in (CellPhase.STOPPING, CellPhase.CLOSED):
            self.phase = phase
            if phase is CellPhase.RUNNING and not self._options.install_only:
                self._guess_who_has_work()

    def _guess_who_has_work(self) -> None:
        """So that their workers can start before the modules are known."""
        if not self._pytest_queues:
            self._queue_scripts()
        if not (self._pytest_queues and self.job.pytest_args):
            self._queue_commands()
        shard_count = self._options.shard[1] if self._options.shard else 1
        runs_everything = not (self.is_narrowed or self.job.pytest_args) and shard_count == 1
        if runs_everything and not self._options.is_experiment:
            for queue in self._pytest_queues:
                is_likely = not self.plan.history.times and routing.likely_has_tests(
                    self.cell, queue.group, self.plan.paths_on_disk
                )
                if not queue.group.exclusive and (queue.timing.past_seconds or is_likely):
                    queue.expect_work(queue.timing.past_seconds)
        self._ensure_scout()

    def _ensure_scout(self) -> None:
        """Any worker finds the modules as it starts. The likeliest to have work goes first."""
        queues = [queue for queue in self._pytest_queues if not queue.is_closed]
        if self.is_discovered or not queues or any(one.awaits_discovery for one in queues):
            return
        named = [module_of(arg) for arg in (*self.job.pytest_args, *(self.job.only or ()))]
        likely = {
            routing.candidates(self.cell, name)[-1] for name in named[:50] if name.endswith(".py")
        }
        likely.update(script.group for script in self.job.scripts)
        scout = max(
            reversed(queues), key=lambda one: (one.group.name in likely, not one.group.exclusive)
        )
        scout.expect_work()

    def may_get_work(self, queue: GroupQueue) -> bool:
        """Whether an import that is still to come may bring tests for this group."""
        return not queue.is_closed and self.inventory.may_bring_tests_for(queue.group.name)

    @property
    def ran_everything(self) -> bool:
        """Whether every test that pytest selected has been run."""
        has_all_groups = self.inventory.views.keys() <= self.queues.keys()
        is_part = self.selection.is_by_name or self._options.shard or not has_all_groups
        has_gaps = self.inventory.has_errors or self.tally.done < max(1, self.tally.planned)
        return not (is_part or has_gaps or any(one.is_closed for one in self._pytest_queues))

    def known_ids(self, module: str, group: str) -> list[str]:
        """The ids to which a worker is to match its own, in case some are random."""
        return self._recorded_ids.get(module) or self.inventory.ids_as_seen(module, group)

    def take_needs(self, event: SuiteNeeds) -> None:
        self._unaware_hooks.update(dict.fromkeys(event["unaware"]))
        if event["one_worker"]:
            self.has_one_worker = True
            for queue in self._pytest_queues:
                queue.is_held_to_one_worker = True

    def discovered(self, finder: GroupQueue, event: Ready) -> None:
        self._sessions += 1
        if not self.is_discovered:
            self.inventory.add_modules(event["modules"])
            self._take_pytest_options(event["options"])
            self._queue_scripts()
            if self.job.pytest_args and not event["options"]["narrowed"]:
                self._queue_commands()
            self.is_discovered = True
        self.planner.discovered(finder, event)

    def _take_pytest_options(self, options: PytestOptions) -> None:
        self.pytest_options = {} if self._options.is_experiment else options
        failed = self.plan.history.failed
        failed_here = any(module_of(test) in self.inventory.modules for test in failed)
        if self.pytest_options.get("lf") and failed_here and not self.selection.is_by_name:
            self.selection.narrow_to(failed)
        if options["narrowed"] or self.selection.is_by_name:
            self.is_narrowed = True
            self.note({"e": "set", "narrowed": True})
        if "shuffle_seed" in options:
            self.note({"e": "set", "shuffle_seed": options["shuffle_seed"]})
        if "report_chars" in options:
            self.note({"e": "set", "report_chars": options["report_chars"]})
        if "junit_family" in options:
            self.note({"e": "set", "junit_family": options["junit_family"]})

    def _queue_scripts(self) -> None:
        for group, steps in self.job.scripts:
            for module, ids in steps:
                self.note({"e": "planned", "module": module, "tests": dict.fromkeys(ids, group)})
                self.tally.plan(len(ids))
            if group in self.queues and steps:
                self.queues[group].add_script(Unit(*step) for step in steps)

    def _queue_commands(self) -> None:
        """A `command` group is one test, which needs no worker to find it."""
        commands = {
            str(TestId(COMMANDS, group.name)): group.name
            for group in self.cell.groups
            if group.command and self.selection.falls_to_this_shard(group.name)
        }
        self.inventory.add_commands(COMMANDS, commands)
        if selected := self.selection.among(commands):
            self.note({"e": "planned", "module": COMMANDS, "tests": selected})
            self.queue_tests(COMMANDS, selected)

    def takes_tests(self, group: str) -> bool:
        is_open = group in self.queues and not self.queues[group].is_closed
        return is_open and not self.pytest_options.get("collectonly")

    def count_planned(self, group: str, module: str, tests: int) -> None:
        self.queues[group].timing.note_collected(module, tests)
        self.tally.plan(tests)

    def queue_tests(self, module: str, tests: Mapping[str, str], keep: str = "") -> list[str]:
        """Hand each test to its group, but return those of the group `keep`."""
        by_group: dict[str, list[str]] = {}
        for test_id, group in tests.items():
            by_group.setdefault(group, []).append(test_id)
        by_group = {name: ids for name, ids in by_group.items() if self.takes_tests(name)}
        for name, ids in by_group.items():
            self.count_planned(name, module, len(ids))
            if self.queues[name].group.command:
                self.queues[name].add_script([Unit(module, ids)])
            elif name != keep:
                self.queues[name].add(Unit(module, ids))
        return by_group.get(keep, [])

    def record(self, group: str, test_id: str, result: Result, *, ran: bool = False) -> None:
        """An attempt that no worker has reported itself."""
        result = {**result, "at": self._outbox.now - result["seconds"]}
        if self.round:
            result["round"] = self.round
        self.note({"e": "result", "id": test_id, "group": group, "last": ran, **result})

    def finished(self, queue: GroupQueue, test_id: str, result: Result) -> bool:
        """Count an attempt, or queue its retry. Returns whether the test is settled."""
        queue.forget_failed_starts()
        if not self.tally.settles(queue.group, test_id, result, may_retry=not queue.is_closed):
            queue.add_script([Unit(module_of(test_id), [test_id])])
            return False
        verbose = self.pytest_options.get("verbose", 0) > 0
        self._outbox.add(ShowResult(self.cell.id, test_id, result, verbose))
        return True

    def import_died(self, module: str, tries: int) -> bool:
        """Whether another worker should try this module."""
        deaths = self.inventory.count_import_death(module)
        if deaths == 1:
            self.tally.count_failure()
        if deaths >= tries:
            self.inventory.give_up_on(module)
        return deaths < tries

    def abandon(self, queue: GroupQueue) -> None:
        """The group's workers cannot start. What waits for them stays `not-run`."""
        for module in queue.close():
            self.inventory.stop_awaiting(module, self.inventory.views.get(queue.group.name, ""))
        self._ensure_scout()

    def stop(self, reason: str | None = None) -> None:
        if self.phase is CellPhase.CLOSED:
            return
        has_begun = self.phase is CellPhase.RUNNING and not self._options.install_only
        is_finished = has_begun and not self.has_work and self.tally.done >= self.tally.planned
        if reason and not is_finished:
            self.problem(reason)
        self.phase, self.was_cut_short = CellPhase.STOPPING, True
        for queue in self.queues.values():
            queue.close()

    def next_round(self) -> bool:
        """For `--repeat`. Each round has fresh workers, so none runs a test twice."""
        if self.was_cut_short or self.round + 1 >= self._options.repeat:
            return False
        self.round += 1
        self.tally.begin_round()
        self.planner.queue_again()
        self._queue_scripts()
        return self.has_work

    def close(self) -> None:
        self.phase = CellPhase.CLOSED
        for queue in self._pytest_queues:
            if self.tally.threaded_nothing(queue.group):
                self.notice(f"group {queue.group.name} is threaded but threaded no test")
        for hook in self._unaware_hooks if self._sessions > 1 else ():
            self.notice(
                f"{hook} ran in several workers, each with its own share of the tests; "
                'to run it once, let it return if hasattr(config, "workerinput")'
            )
        if self.is_discovered and not (self.was_cut_short or self._options.is_experiment):
            self._report_names_without_tests()
            for message in self.tally.missing_sanitizers():
                self.problem(message)
        self.note({"e": "set", "ended": self._outbox.now})

    def _report_names_without_tests(self) -> None:
        is_explained = self.is_narrowed or self.job.pytest_args
        modules, tests = self.inventory.modules, self.inventory.tests
        for group, entry in routing.paths_without_tests(self.cell, modules, tests):
            if not (is_explained and entry in self.plan.paths_on_disk):
                self.notice(f"groups.{group}.paths: {entry} matches no test")
        if self.job.named and not self._options.shard:
            names = (name for name in self.job.named if name not in self.selection.replaced)
            for name in self.inventory.unknown_names(names):
                self.problem(f"--test: there is no test {name}", "usage")

    def is_gone(self, test_id: str, group: str) -> bool:
        """Whether a test that failed in an earlier run no longer exists."""
        if module_of(test_id) == COMMANDS:
            return group not in self.cell.group_names
        is_anothers = group in self.cell.group_names and group not in self.job.groups
        can_tell = self.is_discovered and not (self.job.pytest_args or self.was_cut_short)
        return can_tell and not is_anothers and self.inventory.lacks(test_id)
