"""The scenarios of tests/faults/any_library.

On the fake driver they go through ctypes. With `nox -s faults` they also go through cuda.core, and
through each library that the host has installed.
"""

import re
import shutil

import pytest
import real_gpu
from harness import PYTHON, REPOSITORY, most_at_once

OF_THE_HOST = ["torch", "cupy", "jax", "numba"]
each_library = pytest.mark.parametrize("library", ["ctypes", "core", *OF_THE_HOST])


@pytest.fixture
def scenario(request, gpu_project):
    shutil.copytree(REPOSITORY / "tests/faults/any_library", gpu_project.root / "tests")
    is_real = request.config.getoption("--real-gpu")

    def run(library, name, settings="", cuda=None, threads=1, **env):
        if not is_real and (library != "ctypes" or "sanitizer" in settings):
            pytest.skip("needs a real GPU: nox -s faults")
        python, site, installs = PYTHON, "", "bindings = false"
        if library == "core":
            cuda, installs = 13, 'deps = "cuda-core"'
        elif library in OF_THE_HOST:
            if not real_gpu.installation(library):
                pytest.skip(f"set FAULTS_PYTHON to a Python that has {library}")
            python, site = real_gpu.installation(library)
        tests = f"tests/{name}" if name.endswith("/") else f"tests/test_{name}.py"
        text = f'tests = "{tests}"\ngpus = 1\nthreads = {threads}\n{installs}\n{settings}'
        gpu_project.matrix(text, python, axes=f"cuda = {cuda}" if cuda else "")
        result = gpu_project.run("-j4", env={"LIBRARY": library, "LIBRARY_SITE": site, **env})
        print(result.stderr)
        return result

    with real_gpu.turn(request):
        yield run


def red(result):
    return {name: test for name, test in result.tests.items() if test["outcome"] != "passed"}


@each_library
def test_a_fault_costs_the_test_that_left_it_and_a_cache_is_no_leak(scenario, library):
    result = scenario(library, "faults", 'after-failure = "continue"').expect(1)
    messages = {name: test["message"] for name, test in red(result).items()}
    error = "ASSERT" if library == "torch" else "ILLEGAL_ADDRESS"
    assert messages == {
        "test_goes_out_of_bounds": f"this test poisoned the CUDA context: CUDA_ERROR_{error}",
        "test_leaves_a_capture_open": "this test left a stream capture open: CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED",
    }
    leaks = {name: test["leaks"] for name, test in result.tests.items() if "leaks" in test}
    assert list(leaks) == ["test_keeps_5_gib"]
    [leak] = leaks["test_keeps_5_gib"]
    assert leak["gauge"] == ("address space" if library == "ctypes" else "device memory")
    assert result.cell["facts"]["driver_cuda"]
    assert not result.problems


@each_library
def test_a_full_device_costs_one_test_and_names_the_one_that_filled_it(scenario, library):
    # JAX never takes more than three quarters.
    percent, verdict = ("60", "allocator-limit") if library == "jax" else ("80", "device-full-self")
    settings = 'exclusive = true\nafter-failure = "continue"'
    result = scenario(library, "full_device", settings, PERCENT=percent).expect(1)
    assert list(red(result)) == ["test_needs_30_percent[0]"]
    assert "leaks" not in result.tests["test_only_fills_the_cache"]
    diagnosis = result.tests["test_needs_30_percent[0]"]["diagnosis"]
    assert diagnosis["verdict"] == verdict
    [(culprit, size)] = diagnosis["state"]["kept_device_memory"]
    assert culprit.endswith("test_keeps_most_of_the_device")
    assert size == pytest.approx(diagnosis["state"]["total"] * int(percent) / 100, rel=0.05)


@each_library
@pytest.mark.parametrize("fixtures", ["shared", "per-thread"])
def test_copies_get_the_context_and_another_major_is_named(scenario, library, fixtures):
    is_foreign = library in ("torch", "cupy", "jax")  # the others bring bindings, which must match
    settings, cuda = f'fixtures = "{fixtures}"', 12 if is_foreign else 13
    result = scenario(library, "copies", settings, threads=4, cuda=cuda).expect(0)
    assert result.tests["test_has_the_fixtures_context"]["threads"] == 4
    assert ("which is CUDA 13" in result.stderr) == is_foreign


THREE_AT_ONCE = """
    import pathlib, time
    def test_computes(library):
        library.compute()
        pathlib.Path(__file__).with_suffix(".ready").touch()
        while len(list(pathlib.Path(__file__).parent.glob("*.ready"))) < 3:
            time.sleep(0.02)
        library.compute()
"""


@each_library
def test_three_groups_share_the_device(scenario, gpu_project, library):
    for name in "abc":
        gpu_project.write(f"tests/three/test_{name}.py", THREE_AT_ONCE)
    groups = [f'groups.{name}.paths = "**/test_{name}.py"' for name in "abc"]
    result = scenario(library, "three/", "\n".join(["timeout = 60", *groups])).expect(0)
    assert most_at_once(result.cell["workers"]) >= 3


@each_library
def test_memcheck_fails_the_test_that_read_badly(scenario, library):
    result = scenario(library, "bad_read", 'sanitizer = "memcheck"').expect(1)
    [(name, test)] = red(result).items()
    assert name == "test_reads_past_the_end_and_never_waits"
    assert test["message"].startswith("memcheck: Invalid __global__ read")
    # compute-sanitizer 2025.3 gives no host stack in the Python 3.14t of the other two.
    frame = f"{name} in test_bad_read.py" if library in OF_THE_HOST else "at read_tenth"
    for text in (test["details"], result.junit.find(".//failure").text, result.stderr):
        assert "is out of bounds" in text
        assert frame in text
    assert not result.problems


@pytest.mark.parametrize("tool", ["racecheck", "initcheck", "synccheck"])
def test_the_other_device_tools_fail_the_right_tests(scenario, tool):
    result = scenario("cupy", "device_tools", f'sanitizer = "{tool}"', TOOL=tool)
    failures = red(result.expect(1))
    assert list(failures) == ["test_kernel[guilty-1]", "test_kernel[guilty-2]"]
    assert all(test["message"].startswith(f"{tool}: ") for test in failures.values())
    assert all(len(test["details"].splitlines()) < 50 for test in failures.values())
    assert not any("leaks" in test for test in result.tests.values())
    assert not result.problems


def test_compute_sanitizer_is_green_only_where_it_had_work(scenario, gpu_project):
    scenario("ctypes", "copies", 'sanitizer = "memcheck"').expect(0)
    gpu_project.write("tests/test_idle.py", "def test_nothing(): pass")
    result = scenario("ctypes", "idle", 'sanitizer = "memcheck"').expect(1)
    assert "none of its workers used CUDA under compute-sanitizer" in result.problems


def test_a_command_under_compute_sanitizer_must_use_cuda_and_use_it_well(scenario):
    calls = {"good": "compute()", "bad": "read_just_past_the_end()", "idle": "KERNELS"}
    code = "import sys; sys.path.append('tests'); import through_ctypes; through_ctypes."
    lines = [f'groups.{name}.command = ["python", "-c", "{code}{calls[name]}"]' for name in calls]
    settings = "\n".join(['sanitizer = "memcheck"', *lines, "groups.rest = {}"])
    tests = scenario("ctypes", "copies", settings).expect(1).cell["tests"]
    failures = {test["group"]: test["message"] for test in tests if test["outcome"] != "passed"}
    assert failures.keys() == {"bad", "idle"}
    assert failures["bad"].startswith("memcheck: Invalid __global__ read")
    assert failures["idle"] == "memcheck: the command ended before it used CUDA"


CACHING = """
    # The part of CuPy's pool that a worker reads, since CuPy itself needs a real GPU.
    import sys, types
    import through_ctypes
    BLOCKS, USED = [], []
    pool = types.SimpleNamespace(
        used_bytes=lambda: sum(USED), total_bytes=lambda: len(BLOCKS) << 35, get_limit=lambda: 0
    )
    sys.modules["cupy"] = types.SimpleNamespace(get_default_memory_pool=lambda: pool)

    def test_only_fills_the_cache(): BLOCKS.append(through_ctypes.allocate(1 << 35))
    def test_keeps_some_of_the_cache(): USED.append(6 << 30)
    def test_runs_out():
        class OutOfMemoryError(Exception): pass
        raise OutOfMemoryError(f"Out of memory allocating {through_ctypes.total_memory() - (9 << 30):,} bytes")
"""


def test_on_a_full_device_only_what_an_allocator_has_in_use_is_blamed(scenario, gpu_project):
    gpu_project.write("tests/test_caching.py", CACHING)
    tests = scenario("ctypes", "caching").expect(1).tests
    leaks = {name: test["leaks"][0]["text"] for name, test in tests.items() if "leaks" in test}
    assert leaks == {"test_keeps_some_of_the_cache": "6.0 GiB of device memory"}
    text = tests["test_runs_out"]["diagnosis"]["text"]
    assert "6.0 GiB in use, 26.0 GiB cached" in text
    assert "test_keeps_some_of_the_cache kept 6.0 GiB of device memory" in text
    assert "test_only_fills_the_cache" not in text


def test_what_no_test_did_is_blamed_on_none_and_garbage_is_no_open_capture(scenario, gpu_project):
    gpu_project.write(
        "tests/shared/test_a.py",
        """
        import ctypes, pytest, through_ctypes
        def test_makes_no_context(): through_ctypes.total_memory()
        def test_has_no_context():
            active = ctypes.c_int()
            through_ctypes._call("cuDevicePrimaryCtxGetState", 0, ctypes.byref(ctypes.c_int()), ctypes.byref(active))
            assert not active.value
        def test_drops_its_capture():
            cycle = [through_ctypes.begin_capture()]
            cycle.append(cycle)
        """,
    )
    gpu_project.write(
        "tests/shared/test_b.py",
        "import through_ctypes\nthrough_ctypes.go_out_of_bounds()\ndef test_after_a_bad_import(): pass",
    )
    result = scenario("ctypes", "shared/", "workers = 1").expect(1)
    assert list(red(result)) == ["test_after_a_bad_import"]
    assert red(result)["test_after_a_bad_import"]["message"].startswith("something before this")
    assert "an import or the teardown of a shared fixture poisoned" in result.problems


def test_a_terminated_mps_client_is_poisoned_too(fake_gpu_project):
    project = fake_gpu_project
    shutil.copy(REPOSITORY / "tests/faults/any_library/through_ctypes.py", project.root)
    project.matrix("threads = 1")
    project.write(
        "test_a.py",
        """
        import through_ctypes
        def test_guilty(): through_ctypes.go_out_of_bounds()
        def test_innocent(): through_ctypes.compute()
        """,
    )
    result = project.run(env={"FAKE_FAULT": "810"}).expect(1)
    assert result.outcomes == {"test_guilty": "failed", "test_innocent": "passed"}


def test_the_driver_is_found_in_a_process_that_never_imported_ctypes(fake_gpu_project):
    project = fake_gpu_project
    project.matrix("threads = 1")
    project.write(
        "test_a.py",
        """
        import _ctypes, sys
        def call(name, *arguments):
            _ctypes.call_function(_ctypes.dlsym(_ctypes.dlopen("libcuda.so.1"), name), arguments)
        def test_first(): pass
        def test_guilty():
            assert "ctypes" not in sys.modules
            call("cuInit", 0), call("cuCtxSetCurrent", 1), call("cuLaunchKernel")
        """,
    )
    assert "poisoned the CUDA context" in project.run().expect(1).tests["test_guilty"]["message"]


def test_the_drivers_default_pool_has_a_cache_and_leaks_too(scenario, gpu_project):
    gpu_project.write(
        "tests/test_pool.py",
        """
        import ctypes
        from through_ctypes import _call, _get, start
        def allocate(gib): return _get("cuMemAllocAsync", ctypes.c_size_t(gib << 30), None)
        def test_is_first_and_keeps(): start(); allocate(4)
        def test_only_fills_the_cache(): _call("cuMemFreeAsync", allocate(5), None)
        def test_keeps_the_cache(): allocate(5)
        """,
    )
    tests = scenario("ctypes", "pool").expect(0).tests
    assert {
        name: [leak["text"] for leak in test.get("leaks", [])] for name, test in tests.items()
    } == {
        "test_is_first_and_keeps": ["4.0 GiB of device memory"],
        "test_only_fills_the_cache": [],
        "test_keeps_the_cache": ["5.0 GiB of device memory"],
    }


BESIDE_A_BUSY_DRIVER = """
    import ctypes, pytest, through_ctypes
    cuda, KEPT = ctypes.CDLL("libcuda.so.1"), []

    def test_first(library):
        global MOST
        MOST = through_ctypes.total_memory() * 8 // 10
        library.allocate(64)

    def test_keeps_a_little(library): KEPT.append(library.allocate(1 << 30))

    @pytest.mark.parametrize("turn", range(20))
    def test_quick(library, turn): assert cuda.fakeMemoryQueries() < 10

    def test_keeps(library): KEPT.append({taking})
    def test_later(): pass
    def test_runs_out(library): library.allocate(MOST)
"""


@pytest.mark.parametrize(
    ("taking", "named"),
    [
        ("library.allocate(MOST)", r"tests/test_busy.py::test_keeps"),
        (
            "cuda.cuMemCreate(ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(MOST))",
            r"one of the \d+ tests from \S+test_quick\S+ to \S+test_later",
        ),
    ],
    ids=["mapped", "unmapped"],
)
def test_a_busy_driver_is_seldom_asked_for_free_memory_and_none_goes_unnoticed(
    fake_gpu_project, taking, named
):
    project = fake_gpu_project
    shutil.copytree(REPOSITORY / "tests/faults/any_library", project.root / "tests")
    project.write("tests/test_busy.py", BESIDE_A_BUSY_DRIVER.format(taking=taking))
    project.matrix('tests = "tests/test_busy.py"\ngpus = 1\nthreads = 1\nbindings = false')
    result = project.run(env={"LIBRARY": "ctypes", "LIBRARY_SITE": "", "FAKE_BUSY": "1"}).expect(1)
    assert list(red(result)) == ["test_runs_out"]
    state = result.tests["test_runs_out"]["diagnosis"]["state"]
    (culprit, size), little = state["kept_device_memory"]
    assert little == ["tests/test_busy.py::test_keeps_a_little", 1 << 30]
    assert re.fullmatch(named, culprit)
    assert size == pytest.approx(state["total"] * 0.8)
