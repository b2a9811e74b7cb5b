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
# Five of these tests wait for the device thousands of times, and slow each other down.
APART = f'groups.unique.paths = "{FOLDERS[1]}/test_add_remove.py::TestUnique"'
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


def _modes():
    """BEST_XDIST, such as "-n 8 --dist worksteal", saves GPU time. Commas part several to try."""
    cpus = available_cpus()
    every = [f"-n {cpus * quarters // 4} --dist worksteal" for quarters in (1, 2, 3, 4)]
    every += [f"-n {cpus} --dist {mode}" for mode in ("load", "loadfile")]
    return os.environ["BEST_XDIST"].split(",") if "BEST_XDIST" in os.environ else every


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
    xdist = {f"xdist {mode}": [*pytest, *mode.split()] for mode in _modes()}
    history = bench.root / ".orchestrator/history"

    def race(contestants, peers, before=lambda name: None):
        seconds = bench.race(contestants, rounds=3, before=before, warm_up=False, expect=None)
        show_all(seconds, fastest(seconds, peers))

    def forget(name):
        shutil.rmtree(bench.folder / ("cache-xdist" if name in xdist else "cache-ours"), True)
        if name not in xdist:
            shutil.rmtree(history, ignore_errors=True)

    ours, apart = _ours(bench, "m"), _ours(bench, "apart", APART)
    race({"first run, empty cache": ours, **xdist}, xdist, forget)
    expected = _outcomes(bench, "xdist")
    assert _outcomes(bench, "m") == expected, (_outcomes(bench, "m"), expected)
    for command in (ours, apart):  # for timings that were taken with a warm cache
        bench.call(command, expect=None)
    race({"with timings, warm cache": ours, "with one class apart": apart, **xdist}, xdist)
    assert all(_outcomes(bench, name) == expected for name in ("m", "apart", "xdist"))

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
    race(red, ["continue"], remember)
    for name in red:
        assert _outcomes(bench, name) == expected + Counter(failure=FAILURES)
    facts = bench.record("out/m")["cells"][0]["facts"]
    print(f"  {facts['gpu']}, driver {facts['driver']}, Python {facts['python']}; {dict(expected)}")
