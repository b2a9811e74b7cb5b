"""10,000 small tests in 100 modules, one thread, JUnit written"""

from benchmarks.bench import ORCHESTRATOR, show_all


def measure(bench):
    bench.small_tests("tests", 100)
    bench.matrix("threads = 1")
    plain, xdist = bench.install("plain", "pytest"), bench.install("xdist", "pytest-xdist")
    contestants = {
        "plain pytest": [plain / "pytest", "-q", "--junitxml=plain.xml"],
        "orchestrator run": [ORCHESTRATOR, "run", "m", "--out", "out"],
        "xdist -n auto": [xdist / "pytest", "-q", "-n", "auto", "--junitxml=xdist.xml"],
    }
    show_all(bench.race(contestants, rounds=5), "plain pytest")
    print("  processor time:")
    show_all(bench.processor_seconds, "plain pytest")
    bench.expect_passes(10_000)
