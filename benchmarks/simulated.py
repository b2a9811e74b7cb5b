"""simulated runs with faults, and simulated run times against their lower bound"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests/support"))

from scenarios import (
    GPU_HOST,
    array_library,
    chain,
    check,
    even_workload,
    lopsided_workload,
    lower_bound,
    random_run,
)
from simulator import Machine, Simulation


def measure(bench):
    rounds, workers = bench.rounds or 10_000, 0
    for seed in range(rounds):
        run = random_run(seed)
        check(run)
        workers += len(run.starts)
    print(f"  {rounds:,} runs with {workers:,} workers: every test ended once, within every limit")
    for cpus, seeds in ((2, 10), (16, 4), (128, 1)):
        for workload in (even_workload, lopsided_workload):
            first, timed = [], []
            for split in ("module", "test"):
                for seed in range(seeds):
                    suite = workload(seed, cpus, split)
                    bound = lower_bound(suite, cpus)
                    first.append(Simulation([suite], Machine(cpus)).time / bound)
                    timed.append(Simulation([suite.with_timings()], Machine(cpus)).time / bound)
            print(
                f"  {cpus:>3} CPUs, {workload.__name__:<18} at worst {max(timed):.2f} of the bound"
                f" with timings, {max(first):.2f} without",
                flush=True,
            )
    for name, suite in (
        ("an array library", array_library()),
        ("with an empty kernel cache", array_library(compiles=True)),
        ("with 14 failures", array_library(14)),
        ('the same, after-failure = "continue"', array_library(14, "continue")),
        ("starts of 10 s", chain("passed")),
        ("with 14 failures in a whole module", chain("failed")),
        ("with 14 crashes", chain("crashed")),
        ('with isolate = "test"', chain("passed", isolate="test")),
    ):
        first = Simulation([suite], GPU_HOST)
        suite.history = first.history()
        timed = Simulation([suite], GPU_HOST)
        print(f"  {name:<40}{first.time:4.0f} s at first, {timed.time:4.0f} s with timings")
