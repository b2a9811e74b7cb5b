"""Seeded runs for the simulator, and what must hold at their end."""

import math
import random

from simulator import KILLED, Case, Machine, Simulation, Suite

from orchestrator.runner.core.history import History
from orchestrator.runner.job import Options

FAILING = ("failed", "crashed", "timeout")


def _group(chance):
    return {
        "threads": chance.choice((1, 1, 4, 8)),
        "workers": chance.choice((1, 2, "auto")),
        "split": chance.choice(("module", "test")),
        "isolate": chance.choice(("none", "none", "none", "module", "test")),
        "exclusive": chance.random() < 0.15,
        "gpus": chance.choice((0, 0, 1)),
        "retries": chance.choice((0, 0, 1, 2)),
        "after-failure": chance.choice(("restart", "continue")),
        "timeout": 2,
    }


def _suite(chance, name):
    groups = {
        "folder": {"paths": ["folder"], **_group(chance)},
        "marked": {"markers": "marked", **_group(chance)},
        "parallel": _group(chance),
    }
    trouble = chance.choice((0, 0.05, 0.3))

    def fates():
        return tuple(
            chance.choice(FAILING) if chance.random() < trouble else "passed" for _ in "abc"
        )

    cases, fatal_imports = [], []
    for number in range(chance.randint(1, 6)):
        is_in_folder = chance.random() < 0.3
        module = f"{'folder' if is_in_folder else 'tests'}/test_{number}.py"
        if chance.random() < trouble / 3:
            fatal_imports.append(module)
        for test in range(chance.randint(1, 8)):
            group = "folder" if is_in_folder else chance.choice(("marked", "parallel", "parallel"))
            cases.append(
                Case(
                    f"{module}::test_{test}",
                    chance.choice((0.001, 0.001, 0.3, 0.6)),
                    group,
                    fates(),
                )
            )
    if chance.random() < 0.2:
        groups["smoke"] = {"command": ["smoke"], **_group(chance), "threads": 1, "workers": 1}
        cases.append(Case("command::smoke", 0.5, "smoke", fates()))
    suite = Suite(
        cases,
        {"groups": groups, "setup": [{"run": ["make"]}] if chance.random() < 0.2 else []},
        name=name,
        python=chance.choice(("3.14", "3.14t")),
        pytest_options={"maxfail": 2} if chance.random() < 0.05 else {},
        import_seconds=chance.choice((0, 0.2)),
        needs_lead=chance.random() < 0.3,
        history=History(had_lead=chance.random() < 0.3),
        build_seconds=chance.choice((0, 0, 1.5)),
        fatal_imports=tuple(fatal_imports),
    )
    return suite.with_timings() if chance.random() < 0.5 else suite


def random_run(seed):
    """Crashes, hangs, retries, interrupts, kills, exclusive groups and contested GPUs."""
    chance = random.Random(seed)
    suites = [_suite(chance, f"cell{number}") for number in range(chance.randint(1, 3))]
    machine = Machine(
        cpus=chance.choice((1, 2, 4, 16)),
        gpu_seats=chance.choice((1, 3)),
        gpu_busy_until=chance.choice((0, 0, 2)),
        tick=0.1,
        interrupt_at=chance.uniform(0, 6) if chance.random() < 0.15 else math.inf,
        kills_at=tuple(chance.uniform(0, 6) for _ in range(chance.choice((0, 0, 0, 3)))),
    )
    options = Options(workers=chance.choice((None, None, 1, 3)), repeat=chance.choice((1, 1, 1, 2)))
    return Simulation(suites, machine, options)


def _expected(case, retries):
    fates = [case.fates[min(attempt, len(case.fates) - 1)] for attempt in range(retries + 1)]
    if "passed" not in fates:
        return fates[-1], len(fates)
    return "flaky" if fates.index("passed") else "passed", fates.index("passed") + 1


def check(run):
    """Each test ends exactly once, as its fates say, and green means that all of them passed."""
    rounds = run.options.repeat
    may_stop = run.machine.interrupt_at < math.inf or any(
        suite.pytest_options.get("maxfail") for suite in run.suites.values()
    )
    for cell in run.record["cells"]:
        suite, outcomes = run.suites[cell["id"]], run.outcomes(cell["id"])
        assert len(outcomes) == len(cell["tests"])
        lost_its_lead = any(
            worker["group"] == "lead" and worker["exit"] == KILLED.text
            for worker in cell.get("workers", [])
        )
        for case in suite.cases:
            module, key = case.id.partition("::")[0], (suite.name, case.id)
            retries = suite.cell.group(case.group).retries
            outcome, attempts = _expected(case, retries)
            made = [run.attempts[(*key, number)] for number in range(rounds)]
            assert run.settled[key] <= rounds
            assert max(made) <= retries + 1
            if cell["verdict"] == "passed":
                assert outcomes[case.id] in ("passed", "flaky")
                assert run.settled[key] == rounds
            if may_stop or lost_its_lead:
                continue
            if module in suite.fatal_imports:
                assert outcomes[module] == "crashed"
            elif not run.machine.kills_at:
                assert (outcomes[case.id], made) == (outcome, [attempts] * rounds)
                assert run.settled[key] == rounds
            elif outcomes.get(module) != "crashed" and not cell.get("problems"):
                assert run.settled[key] == rounds


def even_workload(seed, cpus, split):
    """Enough modules, none of them too long, that the lower bound can be approached."""
    chance = random.Random(seed)
    cases = []
    for module in range(cpus * 24):
        usual = chance.uniform(0.05, 0.4)
        cases += [
            Case(f"test_{module}.py::test_{test}", usual * chance.uniform(0.5, 1.5))
            for test in range(chance.randint(2, 10))
        ]
    return Suite(cases, {"split": split}, import_seconds=0.01)


def lopsided_workload(seed, cpus, split):
    """A serial group and one long module, each most of the run, beside many short modules."""
    suite = even_workload(seed, cpus, split)
    share = sum(case.seconds for case in suite.cases) / cpus
    serial = [Case(f"ipc/test_{n}.py::test_it", 0.7 * share / 20, "ipc") for n in range(20)]
    long = [Case(f"test_long.py::test_{n}", 0.5 * share / 40) for n in range(40)]
    middle = len(suite.cases) // 4
    cases = [*suite.cases[:middle], *long, *suite.cases[middle:], *serial]
    return Suite(
        cases, {"split": split, "groups": {"ipc": {"paths": ["ipc"]}}}, import_seconds=0.01
    )


def lower_bound(suite, cpus):
    """One start, and then all the work spread evenly."""
    work = sum(case.seconds for case in suite.cases) + suite.import_seconds * len(suite.modules)
    return suite.start_seconds + work / cpus


def recorded_gpu_run(one_queue):
    """A suite in which many tests spawn a CUDA process, with the times that an H200 recorded.

    `one_queue` is CUDA_DEVICE_MAX_CONNECTIONS=1.
    """
    cases = [
        Case(f"tests/ipc/test_{module}.py::test_{test}", 0.68, "ipc", contexts=1)
        for module, tests in enumerate((4, 4, 4, 4, 4, 4, 18))
        for test in range(tests)
    ]
    cases += [Case(f"tests/test_long.py::test_{test}", 0.24, "slow") for test in range(60)]
    cases += [
        Case(f"tests/test_short_{module}.py::test_{test}", 0.005)
        for module in range(30)
        for test in range(100)
    ]
    groups = {"ipc": {"paths": ["tests/ipc"]}, "slow": {"paths": ["tests/test_long.py"]}}
    settings = {"gpus": 1, "workers": "auto", "split": "test", "groups": groups}
    if one_queue:
        settings["env"] = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}
    context_seconds = 0.15 if one_queue else 0.27
    machine = Machine(
        16, gpu_seats=16, context_seconds=context_seconds, crowding=0.85, ask_seconds=0.003
    )
    return Suite(cases, settings, start_seconds=0.75, import_seconds=0.015), machine


GPU_HOST = Machine(16, gpu_seats=16, context_seconds=0.22, ask_seconds=0.001, tick=0.1)


def array_library(failures=0, after_failure="restart", compiles=False):
    """Shaped like CuPy's tests: 19 modules, a lead, starts of seconds, and five tests of 10 s.

    If it `compiles`, the kernel cache is empty. `failures` are added in a module of their own.
    """
    chance, cases = random.Random(0), []
    for module in range(19):
        cases += [
            Case(f"test_{module}.py::test_{test}", chance.expovariate(1 / 0.05))
            for test in range(chance.randint(20, 190))
        ]
    for case in chance.sample(cases[-400:], 5):
        case.seconds = 10
    for case in chance.sample(cases, 150) if compiles else ():
        case.seconds += chance.uniform(0.5, 4)
    for test in range(4 * failures):
        cases.append(Case(f"test_red.py::test_{test}", fates=("passed" if test % 4 else "failed",)))
    settings = {"gpus": 1, "split": "test", "after-failure": after_failure}
    return Suite(
        cases,
        settings,
        start_seconds=1.5,
        library_seconds=1.5,
        import_seconds=0.05,
        exit_seconds=0.5,
        needs_lead=True,
    )


def chain(fate, **settings):
    """A module in which 14 tests each use up a worker that takes 10 s to start."""
    cases = [Case(f"test_{module}.py::test_it") for module in range(3)]
    cases += [
        Case(f"test_red.py::test_{test}", 0.1, fates=("passed" if test % 2 else fate,))
        for test in range(28)
    ]
    return Suite(cases, {"gpus": 1, **settings}, start_seconds=5, library_seconds=5)
