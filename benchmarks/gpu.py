"""three folders of CuPy's tests on a real GPU, in the Python that is first on PATH"""

import os
import shutil
import tarfile
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

from benchmarks import sdists
from benchmarks.bench import ORCHESTRATOR, fastest, show_all
from orchestrator.machine.host import available_cpus

FOLDERS = [f"tests/cupy_tests/{name}_tests" for name in ("logic", "manipulation", "indexing")]
MARKERS = ["-m", "not slow and not multi_gpu"]
MATRIX = f"""
environment = "current"
package = "none"
gpus = 1
split = "test"
tests = {FOLDERS}
pytest-args = {MARKERS}
"""
FAILURES = 14
FAILING = f"""

import pytest

@pytest.mark.parametrize("number", range({FAILURES}))
def test_added(number):
    assert int(cupy.arange(number).sum()) < 0
"""


def _unpack_tests(bench, version):
    """CUPY_SDIST names the sdist on a host that has no network."""
    sdist = Path(os.environ.get("CUPY_SDIST", bench.folder / "cupy.tar.gz"))
    if not sdist.exists():
        sdist.write_bytes(sdists.download(f"cupy=={version}"))
    with tarfile.open(sdist) as archive:
        archive.extractall(bench.folder, filter="data")
    for name in ("tests", "pyproject.toml"):
        shutil.move(bench.folder / f"cupy-{version}" / name, bench.root)


def _with_cache(bench, name, *command):
    cache = bench.folder / f"cache-{name}"
    return ["env", f"CUPY_CACHE_DIR={cache}", f"CUDA_CACHE_PATH={cache}/driver", *command]


def _outcomes(bench, name):
    cases = ElementTree.parse(bench.root / "out" / name / "junit.xml").iter("testcase")
    kinds = ("failure", "error", "skipped")
    return Counter(next((k for k in kinds if case.find(k) is not None), "passed") for case in cases)


def _ours(bench, name, settings=""):
    bench.write(f"matrices/{name}.toml", MATRIX + settings)
    return _with_cache(bench, "ours", ORCHESTRATOR, "run", name, "--out", f"out/{name}")


def measure(bench):
    python = shutil.which("python3")
    # It also reads the compiler from disk, which the first contestant would otherwise pay for.
    probe = "import cupy; cupy.arange(3).sum(); print(cupy.__version__)"
    _unpack_tests(
        bench, bench.call(_with_cache(bench, "probe", python, "-c", probe)).stdout.strip()
    )
    pytest = [python, "-m", "pytest", "-q", *FOLDERS, *MARKERS, "--junitxml=out/xdist/junit.xml"]
    pytest = _with_cache(bench, "xdist", *pytest)
    bench.call([*pytest, "--collect-only"])  # writes the rewritten modules' bytecode
    rounds, bench.rounds = bench.rounds or 3, None
    mode = _best_mode(bench, pytest)
    xdist, history = f"xdist {mode}", bench.root / ".orchestrator/history"

    def race(contestants, against, before=lambda name: None):
        show_all(
            bench.race(contestants, rounds, before=before, warm_up=False, expect=None), against
        )

    def forget(name):
        shutil.rmtree(bench.folder / ("cache-xdist" if name == xdist else "cache-ours"), True)
        if name != xdist:
            shutil.rmtree(history, ignore_errors=True)

    ours, theirs = _ours(bench, "m"), [*pytest, *mode.split()]
    race({"first run, empty cache": ours, xdist: theirs}, xdist, forget)
    expected = _outcomes(bench, "xdist")
    assert _outcomes(bench, "m") == expected, (_outcomes(bench, "m"), expected)
    bench.call(ours, expect=None)  # for timings that were taken with a warm cache
    race({"with timings, warm cache": ours, xdist: theirs}, xdist)
    assert _outcomes(bench, "m") == _outcomes(bench, "xdist") == expected

    with (bench.root / FOLDERS[0] / "test_comparison.py").open("a") as module:
        module.write(FAILING)
    bench.call([*pytest, "--collect-only"])
    red = {
        "new": _ours(bench, "new"),
        "continue": _ours(bench, "continue", 'after-failure = "continue"'),
        "standing": _ours(bench, "standing"),
    }

    def remember(name):
        """Only the standing failures are known from the last run."""
        last = "new" if name == "standing" else "m"
        shutil.copy(history / f"{last}-env.json", history / f"{name}-env.json")

    print(f"  with {FAILURES} failures added:")
    race(red, "continue", remember)
    for name in red:
        assert _outcomes(bench, name) == expected + Counter(failure=FAILURES)
    facts = bench.record("out/m")["cells"][0]["facts"]
    print(f"  {facts['gpu']}, driver {facts['driver']}, Python {facts['python']}; {dict(expected)}")


def _best_mode(bench, pytest):
    """BEST_XDIST, such as "-n 16 --dist worksteal", saves GPU time. Commas part several to try."""
    every = ",".join(
        f"-n {available_cpus() * quarters // 4} --dist {mode}"
        for mode in ("load", "loadfile", "worksteal")
        for quarters in (2, 3, 4)
    )
    modes = os.environ.get("BEST_XDIST", every).split(",")
    if len(modes) == 1:
        return modes[0]
    commands = {mode: [*pytest, *mode.split()] for mode in modes}
    bench.call(commands[modes[-1]], expect=None)  # fills the kernel cache
    return fastest(bench.race(commands, rounds=1, warm_up=False, expect=None), modes)
