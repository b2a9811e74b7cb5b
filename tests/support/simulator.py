"""A simulated shell for the state machine: workers, GPUs and a clock, with no process."""

import heapq
import itertools
import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from orchestrator.matrix.model import make_cell
from orchestrator.record.builder import Builder
from orchestrator.runner.core import actions, events
from orchestrator.runner.core.history import History, ModuleTime
from orchestrator.runner.core.planning.plan import CellPlan, Survey, candidates
from orchestrator.runner.core.state import RunState, drive
from orchestrator.runner.job import Job, Options

SUCCESS = events.ExitStatus("success", "exit code 0")
ERROR = events.ExitStatus("error", "exit code 1")
CRASH = events.ExitStatus("crash", "SIGSEGV")
KILLED = events.ExitStatus("killed", "SIGKILL")
ASK, JOIN = {"e": "ask"}, {"e": "join", "input": {}, "conftests": []}
QUESTIONS = ("ask", "join", "peek")


def begin(activity, subject=""):
    return {"e": "begin", "activity": activity, "subject": subject, "log": 0}


@dataclass
class Case:
    """A test. `fates` has one for each attempt, and the last repeats."""

    id: str
    seconds: float = 0.01
    group: str = "parallel"
    fates: tuple = ("passed",)  # or failed, crashed, timeout, or poison: fail and spoil the worker
    timeout_marker: float = 0
    contexts: int = 0  # that its child processes make
    needs_one_thread: bool = False  # which shows only as it runs, and spoils the worker


@dataclass
class Suite:
    """A cell, and what its workers would find."""

    cases: list
    settings: dict = field(default_factory=dict)
    name: str = "cell"
    python: str = "3.14"
    history: History = field(default_factory=History)
    pytest_options: dict = field(default_factory=dict)
    start_seconds: float = 0.3
    library_seconds: float = 0.0  # that a worker's first import takes on top
    import_seconds: float = 0.0
    teardown_seconds: float = 0.0  # of a worker's last fixtures
    exit_seconds: float = 0.0
    needs_lead: bool = False
    build_seconds: float = 0.0
    fatal_imports: tuple = ()
    second_imports: dict = field(default_factory=dict)  # by module: error or crashed

    def __post_init__(self):
        self.cell = make_cell(self.name, "m", {"python": self.python}, self.settings)
        self.by_id = {case.id: case for case in self.cases}
        self.modules = defaultdict(list)
        for case in self.cases:
            if not self.cell.group(case.group).command:
                self.modules[case.id.partition("::")[0]].append(case)

    def with_timings(self):
        """As after an earlier run."""
        times = defaultdict(dict)
        for module, cases in self.modules.items():
            for case in cases:
                seconds, tests = times[case.group].get(module, ModuleTime(0, 0))
                times[case.group][module] = ModuleTime(seconds + case.seconds, tests + 1)
        long = {case.id: case.seconds for case in self.cases if case.seconds >= 0.5}
        self.history = self.history._replace(times=dict(times), long=long)
        return self

    def plan(self):
        job = Job(self.cell, tuple(self.cell.group_names))
        paths = [entry for group in self.cell.groups for entry in group.paths]
        files = Counter(candidates(self.cell, module)[-1] for module in self.modules)
        survey = Survey() if self.history.times else Survey(files, self.needs_lead)
        turn = self.name if self.cell.setup else None
        return CellPlan(job, self.history, (), paths, survey, turn)


@dataclass
class Machine:
    cpus: int = 2
    gpu_seats: int = 4  # workers that the device has memory for
    gpu_busy_until: float = 0  # with another run
    context_seconds: float = 0  # the driver makes one at a time
    crowding: float = 0  # how much longer a test takes with a worker on every CPU
    ask_seconds: float = 0  # from a worker's question to its next step
    tick: float = 0.025
    interrupt_at: float = math.inf
    kills_at: tuple = ()  # from outside, each of the oldest worker


class Simulation:
    """Runs to the end as it is made, and asserts each limit as it goes."""

    def __init__(self, suites, machine=None, options=None):
        self.suites = {suite.name: suite for suite in suites}
        self.machine, self.options = machine or Machine(), options or Options()
        self.time = 0.0
        self.starts, self.explanations = [], []
        self.begun = []  # the time, the cell and the id of each attempt
        self.attempts, self.settled = Counter(), Counter()
        self.imports = Counter()
        self.most_at_once = 0
        self._living, self._programs, self._deaf, self._asking = {}, {}, set(), set()
        self._agenda, self._order = [], itertools.count()
        self._driver_free_at = 0.0
        self._setup_turn = None
        self._builder = Builder()
        for suite in suites:
            self._builder.apply({"e": "set", "matrix": "m", "settings": suite.settings}, suite.name)
            self._at(suite.build_seconds, [events.EnvironmentReady(suite.name, has_xdist=True)])
        for moment in self.machine.kills_at:
            self._at(moment, self._kill_the_oldest())
        if self.machine.interrupt_at < math.inf:
            self._at(self.machine.interrupt_at, [events.StopRequested("the run was interrupted")])
        self._state = RunState([suite.plan() for suite in suites], self.options, self.machine.cpus)
        drive(self._state, self)
        assert not self._living
        assert self._setup_turn is None
        self.record = self._builder.build()

    def outcomes(self, cell="cell"):
        [found] = (one for one in self.record["cells"] if one["id"] == cell)
        return {test["id"]: test["outcome"] for test in found["tests"]}

    def advice(self):
        return self._state.summary(self.record).advice.get("cell", [])

    def history(self):
        [cell] = self.record["cells"]
        return self.suites[cell["id"]].history.after(cell, True, lambda *_: False)

    def now(self):
        return self.time

    def watch(self):
        next_tick = self.machine.tick
        while True:
            assert self.time < 1000, "the run does not end"
            if self._agenda and self._agenda[0][0] <= next_tick:
                self.time, _, happenings = heapq.heappop(self._agenda)
                yield from happenings
            else:
                self.time, next_tick = next_tick, next_tick + self.machine.tick
                yield events.Tick()

    def _at(self, moment, happenings):
        heapq.heappush(self._agenda, (moment, next(self._order), happenings))

    def perform(self, action):
        match action:
            case actions.StartWorker():
                return self._start(action)
            case actions.Send():
                assert action.worker in self._living
                self._asking.remove(action.worker)
                resumed = self._resume(action.worker, action.command)
                self._at(self.time + self.machine.ask_seconds, resumed)
            case actions.Signal(kind="stacks"):
                self._deaf.add(action.worker)
            case actions.Signal():
                self._at(self.time, self._end(action.worker, KILLED))
            case actions.Note():
                self._builder.apply(action.event, action.cell)
            case actions.ShowResult():
                self.settled[action.cell, action.test_id] += 1
            case actions.Explain():
                self.explanations.append(action)
            case actions.RunSetup():
                assert self._setup_turn is None
                assert not any(one.group.exclusive for one in self._living.values())
                self._setup_turn = action.cell
                self._at(self.time + 0.2, [events.SetupPassed(action.cell)])
            case actions.EndSetupTurn():
                self._setup_turn = None
        return None

    def _testing(self):
        return [start for start in self._living.values() if start.role != "lead"]

    def _start(self, start):
        others, suite = self._testing(), self.suites[start.cell]
        if start.group.gpus:
            is_full = sum(one.group.gpus for one in others) >= self.machine.gpu_seats
            if is_full or self.time < self.machine.gpu_busy_until:
                return events.DevicesBusy(start.worker)
        self._living[start.worker] = start
        if start.role != "lead":
            self._check_limits(start, others)
            self.most_at_once = max(self.most_at_once, len(others) + 1)
            self.starts.append((self.time, start))
        entry = {"e": "worker", "worker": start.worker, "group": start.group.name}
        entry["gpus"] = ["GPU-0"] * start.group.gpus
        self._builder.apply({**entry, "started": self.time}, start.cell)
        program = {"command": self._command, "lead": self._lead}.get(start.role, self._pytest)
        self._programs[start.worker] = program(suite, start)
        self._at(self.time, self._resume(start.worker, None))
        return events.WorkerStarted(start.worker)

    def _check_limits(self, start, others):
        everyone = [*others, start]
        assert start.worker not in self._programs
        assert start.slot not in {one.slot for one in others}
        assert sum(map(self._cpus_of, everyone)) <= (self.options.workers or self.machine.cpus)
        peers = [one for one in everyone if (one.cell, one.group) == (start.cell, start.group)]
        assert len(peers) <= (start.group.workers or math.inf)
        assert len(everyone) == 1 or not any(one.group.exclusive for one in everyone)
        assert self._setup_turn == start.cell or not self.suites[start.cell].cell.setup

    def _cpus_of(self, start):
        has_copies = start.group.threads > 1 and self.suites[start.cell].cell.free_threaded
        if self.options.workers or not has_copies:
            return 1
        return min(self.machine.cpus, max(2, start.group.threads // 2))

    def _resume(self, name, command):
        """A program yields an event to say, seconds to spend, or how it ends."""
        while name in self._living and name not in self._deaf:
            step, command = self._programs[name].send(command), None
            if isinstance(step, events.ExitStatus):
                yield from self._end(name, step)
            elif isinstance(step, dict):
                self._builder.apply(step, self._living[name].cell, name)
                if step["e"] in QUESTIONS:
                    self._asking.add(name)
                yield events.WorkerSaid(name, step)
                if step["e"] in QUESTIONS:
                    return
            else:
                self._at(self.time + step, self._resume(name, None))
                return

    def _end(self, name, status):
        if self._living.pop(name, None):
            yield events.WorkerExited(name, status)

    def _kill_the_oldest(self):
        for name in list(self._living)[:1]:
            yield from self._end(name, KILLED)

    def _attempt(self, suite, case, start):
        self.begun.append((self.time, suite.name, case.id))
        self.attempts[suite.name, case.id, start.round] += 1
        return case.fates[min(self.attempts[suite.name, case.id, start.round], len(case.fates)) - 1]

    def _command(self, suite, start):
        case = suite.by_id[f"command::{start.group.name}"]
        fate = self._attempt(suite, case, start)
        yield math.inf if fate == "timeout" else case.seconds
        yield {"passed": SUCCESS, "crashed": CRASH}.get(fate, ERROR)

    def _lead(self, suite, start):
        yield begin("start-up")
        yield suite.start_seconds
        if (yield JOIN)["yes"]:
            assert suite.needs_lead
            while (yield ASK)["do"] != "finish":
                yield 0.005
        else:
            yield {"e": "retire", "reason": "no worker needs a lead"}
        yield {"e": "done"}
        yield SUCCESS

    def _pytest(self, suite, start):
        yield begin("start-up")
        yield suite.start_seconds
        if suite.needs_lead and not (yield JOIN)["yes"]:
            yield {"e": "retire", "reason": "its cell has stopped"}
        else:
            yield from self._loop(suite, start)
            yield suite.teardown_seconds
        yield begin("shutdown")
        yield suite.exit_seconds
        yield {"e": "done"}
        yield SUCCESS

    def _loop(self, suite, start):
        options = {"narrowed": False, **suite.pytest_options}
        yield {"e": "ready", "modules": list(suite.modules), "errors": [], "options": options}
        contexts, is_poisoned = (1 if start.group.gpus else 0), False
        library_seconds = suite.library_seconds
        while (command := (yield ASK))["do"] != "exit":
            if command["do"] == "collect":
                module = command["module"]
                yield begin("import", module)
                yield suite.import_seconds + library_seconds
                library_seconds = 0
                is_broken = module in start.broken
                self.imports[module] += 1
                fate = suite.second_imports.get(module) if self.imports[module] > 1 else None
                if (module in suite.fatal_imports or fate == "crashed") and not is_broken:
                    yield CRASH
                tests = {case.id: case.group for case in suite.modules[module] if not is_broken}
                error = {
                    "id": module,
                    "outcome": "error",
                    "message": "",
                    "seconds": 0,
                    "threads": 0,
                }
                tests, errors = ({}, [error]) if fate == "error" else (tests, [])
                yield {"e": "collected", "module": module, "tests": tests, "errors": errors}
                continue
            batch_began, failures = self.time, 0
            for index, case in enumerate(map(suite.by_id.get, command["tests"])):
                if case.needs_one_thread and case.id not in command.get("once", ()):
                    is_poisoned = True
                    yield begin("test", case.id)
                    yield {"e": "once", "id": case.id, "reason": "it patches"}
                    break
                began, fate = self.time, self._attempt(suite, case, start)
                yield {**begin("test", case.id), "timeout": case.timeout_marker}
                for _ in range(contexts + case.contexts):
                    self._driver_free_at = max(self._driver_free_at, self.time)
                    self._driver_free_at += self.machine.context_seconds
                    yield self._driver_free_at - self.time
                contexts = 0
                crowding = self.machine.crowding * (len(self._testing()) / self.machine.cpus) ** 2
                yield math.inf if fate == "timeout" else case.seconds * (1 + crowding)
                if fate == "crashed":
                    yield CRASH
                is_poisoned |= fate == "poison"
                failed = is_poisoned or fate == "failed"
                failures += failed
                is_through = index + 1 == len(command["tests"])
                is_the_end = is_through and command.get("last")
                if is_through and not is_the_end and self.time - batch_began > 0.05:
                    is_the_end = not (yield {"e": "peek"})["yes"]
                yield {
                    "e": "result",
                    "id": case.id,
                    "last": True,
                    "at": began,
                    "message": "",
                    "outcome": "failed" if failed else "passed",
                    "seconds": self.time - began,
                    "threads": start.group.threads,
                    "round": start.round,
                    "ran_child": case.contexts > 0,
                }
                if is_the_end:
                    yield {"e": "retire", "reason": "finished"}
                    return
                is_late = self.time - batch_began > command.get("budget", math.inf)
                limits = command.get("restart_after"), command.get("failures_left")
                if is_late or failures in limits:
                    break
