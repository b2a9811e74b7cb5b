"""a CUDA suite on a real GPU, one thread a test"""

import os
import shutil
from pathlib import Path

from benchmarks.bench import ORCHESTRATOR, fastest, show_ratio
from orchestrator.machine.host import available_cpus

SUITE = Path(__file__).parent.parent / "tests/gpu"
PACKAGES = ["cuda-python==13.*", "cuda-core"]
WITH_ONE_QUEUE = ["env", "CUDA_DEVICE_MAX_CONNECTIONS=1"]
PRELUDE = """
    import pytest
    from cuda.core import Buffer
    from gpu_helpers import child_stream, download, run_kernel
"""
LAUNCHES = """
    @pytest.mark.parametrize("value", range(1, {tests} + 1))
    def test_launches(device, stream, kernels, value):
        total = device.allocate(4, stream=stream)
        total.fill(0, stream=stream)
        for _ in range({launches}):
            run_kernel(stream, kernels["count"], total, 32, value)
        assert download(total, stream)[0] == {launches} * 32 * value
        total.close(stream)
"""
IPC = """
    def fill(pool, descriptor, value):
        stream = child_stream()
        buffer = Buffer.from_ipc_descriptor(pool, descriptor, stream=stream)
        buffer.fill(value, stream=stream)
        stream.sync()
        buffer.close(stream)

    @pytest.mark.parametrize("value", range({tests}))
    def test_child_writes(shared_pool, stream, in_child, value):
        buffer = shared_pool.allocate(64, stream=stream)
        stream.sync()
        in_child(fill, shared_pool, buffer.ipc_descriptor, value)
        assert (download(buffer, stream, "u1") == value).all()
        buffer.close(stream)
"""
MATRIX = f"""
    deps = {PACKAGES}
    gpus = 1
    threads = 1
    workers = "auto"
    split = "test"
    groups.ipc.paths = "tests/ipc"
    groups.slow.paths = "tests/test_long.py"
"""


def _write_suite(bench):
    """Shaped like cuda.core's own: IPC is 60% of the time, and two modules a quarter each."""
    for name in ("conftest.py", "gpu_helpers.py"):
        bench.write(f"tests/{name}", (SUITE / name).read_text())
    for module in range(30):
        bench.write(
            f"tests/test_short_{module}.py", PRELUDE + LAUNCHES.format(tests=100, launches=300)
        )
    bench.write("tests/test_long.py", PRELUDE + LAUNCHES.format(tests=60, launches=29_000))
    bench.write("tests/ipc/test_ipc_long.py", PRELUDE + IPC.format(tests=18))
    for module in range(6):
        bench.write(f"tests/ipc/test_ipc_{module}.py", PRELUDE + IPC.format(tests=4))
    return 3000 + 60 + 18 + 24


def _describe(bench):
    [cell] = bench.record()["cells"]
    facts = cell["facts"]
    print(f"  {facts['gpu']}, driver {facts['driver']}; {len(cell['workers'])} workers")


def measure(bench):
    tests = _write_suite(bench)
    bench.matrix(MATRIX, axes="cuda = 13")
    bench.call([ORCHESTRATOR, "run", "m", "--install-only"])
    scripts = bench.install("xdist", "pytest-xdist", *PACKAGES)
    pytest = [scripts / "pytest", "-q", "--junitxml=x.xml"]
    bench.call([*pytest, "--collect-only"])  # writes the rewritten modules' bytecode
    rounds, bench.rounds = bench.rounds or 3, None
    best = _best_mode(bench, pytest)

    def forget(name):
        if name == "first run":
            shutil.rmtree(bench.root / ".orchestrator/history", ignore_errors=True)

    ours = dict.fromkeys(("first run", "with timings"), (ORCHESTRATOR, "run", "m", "--out", "out"))
    tuned = {f"xdist {best}": [*pytest, *best.split()]}
    usual = {"xdist -n auto": [*pytest, "-n", "auto"]}
    for title, prefix, peers, count in (
        (f"with {WITH_ONE_QUEUE[1]} for all", WITH_ONE_QUEUE, tuned, rounds),
        ("without it", [], {**tuned, **usual}, max(1, rounds // 3)),  # these take the longest
    ):
        print(f"  {title}:")
        contestants = {name: [*prefix, *command] for name, command in {**ours, **peers}.items()}
        seconds = bench.race(contestants, count, before=forget, warm_up=False)
        for name in ours:
            for peer in peers:
                show_ratio(name, seconds[name], peer, seconds[peer])
    bench.expect_passes(tests)
    _describe(bench)


def _best_mode(bench, pytest):
    """BEST_XDIST, such as "-n 8 --dist worksteal", saves GPU time. Commas part several to try."""
    every = ",".join(
        f"-n {available_cpus() * quarters // 4} --dist {mode}"
        for mode in ("load", "loadfile", "worksteal")
        for quarters in (2, 3, 4)
    )
    modes = os.environ.get("BEST_XDIST", every).split(",")
    if len(modes) == 1:
        return modes[0]
    commands = {mode: [*WITH_ONE_QUEUE, *pytest, *mode.split()] for mode in modes}
    return fastest(bench.race(commands, rounds=1, warm_up=False), modes)
