"""Choosing devices and known failures, against the fake driver."""

import shutil

import pytest
from harness import FREE_THREADED, PASSING, REPOSITORY

SEEING = """
    import os, time
    def test_sees(record_property):
        record_property("devices", os.environ["CUDA_VISIBLE_DEVICES"])
        time.sleep(0.3)
"""


def uuid(index, kind="GPU"):
    return f"{kind}-{index:02x}000000-0000-0000-0000-000000000000"


@pytest.mark.parametrize(
    ("env", "gpus", "given", "used"),
    [
        ({"FAKE_GPUS": "AA"}, 1, [uuid(0), uuid(1)], [0, 1]),
        ({"FAKE_GPUS": "AAAA", "CUDA_VISIBLE_DEVICES": "3, 1"}, 1, ["1", "3"], [1, 3]),
        ({"FAKE_GPUS": "AAAA", "CUDA_VISIBLE_DEVICES": "2,9,1"}, 1, ["2", "2"], [2]),
        ({"FAKE_GPUS": "AAA", "CUDA_VISIBLE_DEVICES": "GPU-02,0"}, 2, ["GPU-02,0"] * 2, [0, 2]),
        ({"FAKE_GPUS": "AB", "CUDA_VISIBLE_DEVICES": "0"}, 1, ["0", "0"], [1]),
        ({"FAKE_MIG": "", "FAKE_GPUS": "AA"}, 1, [uuid(1), uuid(1)], [1]),
        ({"FAKE_MIG": "01"}, 1, [uuid(0, "MIG"), uuid(1, "MIG")], [0, 1]),
    ],
)
def test_workers_are_spread_over_the_callers_devices(fake_gpu_project, env, gpus, given, used):
    project = fake_gpu_project
    project.matrix(
        f'gpus = {gpus}\nthreads = 1\ngroups.a.paths = "test_a.py"\ngroups.b.paths = "test_b.py"'
    )
    for name in "ab":
        project.write(f"test_{name}.py", SEEING)
    cell = project.run("-j2", env=env).expect(0).cell
    assert sorted(test["properties"][0][1] for test in cell["tests"]) == given
    assert sorted({int(gpu[4:6]) for worker in cell["workers"] for gpu in worker["gpus"]}) == used


@pytest.mark.parametrize(
    ("env", "gpus", "message"),
    [
        ({"FAKE_CUDA": "12080"}, 1, "install driver 580 or newer for CUDA 13"),
        ({}, 2, "2 GPUs are needed and 1 visible"),
        ({"CUDA_VISIBLE_DEVICES": "-1"}, 1, "names no device"),
        ({"FAKE_MIG": ""}, 1, "is in MIG mode and has no instance"),
        ({"FAKE_MIG": "00", "FAKE_GPUS": "AA"}, 2, "one process can use only 1 of the 3 here"),
    ],
)
def test_an_unfit_machine_is_found_out_before_anything_is_installed(
    fake_gpu_project, env, gpus, message
):
    project = fake_gpu_project
    project.matrix(f'gpus = {gpus}\ndeps = "pytest<1"', axes="cuda = 13")
    project.write("test_a.py", PASSING)
    result = project.run(env=env).expect(3)
    assert message in result.problems
    assert "building" not in result.stderr
    assert message in project.cli("doctor", env=env).expect(3).stdout


@pytest.mark.exhaustive
def test_a_known_failure_needs_the_error_the_path_the_cell_and_the_machine(fake_gpu_project):
    project = fake_gpu_project
    rule = """
        gpus = 1
        [[xfail]]
        error = "OUT_OF_MEMORY"
        reason = "no pools under MCDM"
        paths = "test_a.py::*pool*"
        when.cuda = 13
        machine = { os = "linux", driver-model = "mcdm" }
    """
    project.matrix(rule, FREE_THREADED, axes="cuda = [12, 13]")
    for name in ("conftest.py", "provoking.py"):
        shutil.copy(REPOSITORY / "tests/faults" / name, project.root)
    project.write(
        "test_a.py",
        """
        import pytest
        from provoking import Pool
        @pytest.fixture
        def pool(context): return Pool()
        def test_pool_in_setup(pool): pass
        def test_pool_in_call(context): Pool()
        def test_pool_with_another_error(context):
            1 / 0  # OUT_OF_MEMORY
        def test_pool_with_both(context, thread_index):
            Pool() if thread_index else 1 / 0
        def test_elsewhere(pool): pass
        """,
    )

    def excused(result):
        tests = [
            (cell["axes"]["cuda"], t) for cell in result.record["cells"] for t in cell["tests"]
        ]
        return [
            (cuda, t["id"].partition("::")[2]) for cuda, t in tests if t["outcome"] == "xfailed"
        ]

    result = project.run(env={"FAKE_NO_POOLS": "1", "FAKE_DRIVER_MODEL": "2"}).expect(1)
    assert excused(result) == [("13", "test_pool_in_setup"), ("13", "test_pool_in_call")]
    assert "known failure: no pools under MCDM (2)" in result.stderr
    assert "memory pools do not work on this device" in result.stderr
    for model in ({"FAKE_DRIVER_MODEL": "1"}, {}):
        env = {"FAKE_NO_POOLS": "1", **model}
        assert (
            excused(project.run("--where", "cuda=13", "--", "-k", "in_setup", env=env).expect(1))
            == []
        )


def test_a_probe_that_fails_hides_nothing_and_none_initialises_cuda(fake_gpu_project):
    project = fake_gpu_project
    project.matrix("threads = 1", FREE_THREADED, axes="cuda = 13")
    project.write(
        "test_a.py",
        """
        from cuda.bindings import driver
        def test_imports_only(): pass
        def test_driver_is_not_loaded(): assert "libcuda.so" not in open("/proc/self/maps").read()
        def test_says_so(): raise MemoryError("CUDA_ERROR_OUT_OF_MEMORY")
        def test_breaks_the_bindings():
            driver.cuInit(0)
            driver.cuCtxSetCurrent(driver.cuDevicePrimaryCtxRetain(0)[1])
            driver.cuMemGetInfo = driver.cuCtxSynchronize = None
            raise MemoryError("CUDA_ERROR_OUT_OF_MEMORY")
        """,
    )
    result = project.run().expect(1)
    assert list(result.outcomes.values()) == ["passed", "passed", "failed", "failed"]
    assert result.tests["test_says_so"]["diagnosis"]["verdict"] == "no-context"
    assert result.tests["test_breaks_the_bindings"]["message"].startswith("MemoryError")
