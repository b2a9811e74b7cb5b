"""Out-of-memory errors, sanitizer logs and MIG's limits. The texts were recorded on an H200."""

import ctypes

import pytest

from orchestrator.machine import gpus, sanitizers
from orchestrator.machine.leases import GpuPool
from orchestrator.matrix.model import Group
from orchestrator.protocol.sanitizer_logs import parse
from orchestrator.worker import gauges
from orchestrator.worker.cuda import out_of_memory
from orchestrator.worker.cuda.diagnosis import classify, explain

GIB = 1 << 30


@pytest.mark.parametrize(
    ("error", "gib", "needs_cuda"),
    [
        ("OutOfMemoryError: CUDA out of memory. Tried to allocate 41.94 GiB. GPU 0", 41.94, False),
        ("OutOfMemoryError: Out of memory allocating 45,032,964,096 bytes (allocated", 41.94, True),
        ("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 41.94GiB with", 41.94, True),
        ("CudaAPIError: Call to cuMemAlloc results in CUDA_ERROR_OUT_OF_MEMORY", 0, False),
    ],
)
def test_each_librarys_wording(error, gib, needs_cuda):
    assert out_of_memory.is_out_of_memory(error, uses_cuda=True)
    assert out_of_memory.is_out_of_memory(error, uses_cuda=False) != needs_cuda
    assert round((out_of_memory.requested_bytes(error) or 0) / GIB, 2) == gib


def test_the_hosts_memory_is_not_the_devices():
    error = "MemoryError: Unable to allocate 745. GiB for an array"
    assert not out_of_memory.is_out_of_memory(error, uses_cuda=True)


@pytest.mark.parametrize(
    ("state", "verdict"),
    [
        ({"probes": {"pool-sized reservation": "CUDA_ERROR_OUT_OF_MEMORY"}}, "address-space"),
        ({"probes": {"pool-sized reservation": "CUDA_ERROR_NOT_SUPPORTED"}}, "inconclusive"),
        ({"free": 1, "processes": [[7, 90]]}, "device-full-self"),
        ({"free": 1, "processes": [[7, 9], [8, 90]]}, "device-full-others"),
        ({"free": 1, "processes": [[99, 90]], "taken_since_start": 90}, "device-full-self"),
        ({"free": 1, "has_context": False}, "device-full-others"),
        ({"free": 40, "requested": 50, "allocators": [[50, 60, 0]]}, "device-full-self"),
        ({"free": 40, "requested": 30}, "inconclusive"),
        ({"free": 1, "requested": 101}, "too-large"),
        ({"free": 40, "requested": 30, "allocators": [[60, 60, 75]]}, "allocator-limit"),
        ({"has_context": False}, "no-context"),
        ({"probes": {"allocation": "ok", "capped pool": "error"}}, "pools-unsupported"),
    ],
)
def test_out_of_memory_verdicts(state, verdict):
    assert classify({"pid": 7, "has_context": True, "free": 99, "total": 100, **state}) == verdict


def test_no_test_is_named_for_device_memory_that_was_not_the_trouble():
    state = {"kept_device_memory": [("test_early", GIB)]}
    assert "test_early kept 1.0 GiB" in explain(state, "device-full-self")
    assert "test_early" not in explain(state, "device-full-others")


BAD_READ = """\
========= Invalid __global__ read of size 4 bytes
=========     at copy+0xa0
=========     by thread (0,0,0) in block (0,0,0)
=========     Saved host backtrace up to driver entry point at kernel launch time
=========         Host Frame: _PyObject_MakeTpCall [0x14907d] in python
=========         Host Frame: read_just_past_the_end in through_cupy.py:26
=========         Host Frame: pytest_pyfunc_call in python.py:187
=========         Host Frame: _multicall in _execution.py:147
=========\x20
"""
REMARKS = """\
========= COMPUTE-SANITIZER
========= Error: process didn't terminate successfully
=========     The application may have hit an error when dereferencing Unified Memory from the host.
========= Target application terminated before first instrumented API call
========= RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)
========= ERROR SUMMARY: 0 errors
"""


def test_compute_sanitizers_remarks_are_no_report():
    assert parse("memcheck", REMARKS) is None
    report = parse("memcheck", REMARKS + BAD_READ + REMARKS)
    assert report.headline == "memcheck: Invalid __global__ read of size 4 bytes at copy+0xa0"
    assert report.text.endswith("Host Frame: read_just_past_the_end in through_cupy.py:26")


def test_an_error_is_told_once_for_all_threads_of_a_launch():
    other_thread, other_launch = BAD_READ.replace("(0,", "(1,"), BAD_READ.replace(":26", ":27")
    text = parse("memcheck", BAD_READ + other_thread + other_launch + other_thread).text
    first, count, second = text.split("\n\n")
    assert count == "(and 2 more with the same error and stacks)"
    assert (first[-6:], second[-6:]) == (".py:26", ".py:27")
    assert "_PyObject" not in text


def test_a_wrapper_gives_compute_sanitizer_its_place_and_more_options(tmp_path):
    wrapper = ("nice", "/opt/compute-sanitizer", "--report-api-errors=all")
    group = Group("g", 1, 1, {}, wrapper=wrapper, sanitizer="initcheck")
    words = sanitizers.prepare(None, group, None, tmp_path / "100%", {}).wrapper
    assert words[:4] == (*wrapper[:2], "--tool", "initcheck")
    assert words[5] == str(tmp_path / "100%%.sanitizer/log")
    assert [word for word in words if "api-errors" in word] == [wrapper[2]]


@pytest.fixture
def detect(fake_driver, tmp_path, monkeypatch):
    import pynvml

    def detect(**settings):
        for name, value in {"FAKE_STATE": str(tmp_path), **settings}.items():
            monkeypatch.setenv(name, value)
        return gpus.detect({"CUDA_MPS_PIPE_DIRECTORY": str(tmp_path)})

    monkeypatch.setenv("ORCHESTRATOR_LEASES", str(tmp_path))
    monkeypatch.setattr(pynvml, "nvmlLib", ctypes.CDLL(fake_driver / "libnvidia-ml.so.1"))
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    return detect


def test_two_mig_instances_need_a_new_driver_and_separate_gpu_instances(detect):
    assert "can use only 1 of the 2" in detect(FAKE_MIG="01", FAKE_CUDA="12040").why_not(2, 12)
    found = detect(FAKE_MIG="001", FAKE_CUDA="12080", FAKE_GPUS="AA")
    assert found.why_not(2, 12) is None
    assert "can use only 2 of the 4" in found.why_not(3, 12)
    lease = GpuPool(found.devices).acquire(Group("g", 1, 1, {}, gpus=2))
    assert [gpu.uuid[:6] for gpu in lease.devices] == ["MIG-00", "MIG-02"]


def test_compute_modes(detect, tmp_path):
    assert "PROHIBITED" in detect(FAKE_COMPUTE_MODE="2").why_not(1, 13)
    assert detect(FAKE_COMPUTE_MODE="3").devices[0].takes_one_process
    (tmp_path / "control").touch()  # as an MPS daemon does
    assert not detect(FAKE_COMPUTE_MODE="3").devices[0].takes_one_process


def test_the_resident_size_is_the_present_one_and_not_the_peak():
    block = b"x" * (100 << 20)
    with_block = gauges.this_process.resident()
    del block
    assert with_block - gauges.this_process.resident() > 50 << 20
