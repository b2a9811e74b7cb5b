"""The scenarios of tests/faults: on the fake driver, or with `nox -s faults` on a real GPU."""

import json
import os
import shutil
import signal

import pytest
import real_gpu
from harness import FREE_THREADED, REPOSITORY, most_at_once, wait_for

HOLDING = """
    import os, pathlib, time
    import pytest

    @pytest.mark.parametrize("turn", range(int(os.environ.get("TURNS", 1))))
    def test_holds(context, turn):
        pathlib.Path(os.environ.get("NAME", "some") + ".started").touch()
        while os.environ.get("NAME") and not os.path.exists(os.environ["NAME"] + ".go"):
            time.sleep(0.02)
        time.sleep(float(os.environ.get("SECONDS", 0)))
"""


@pytest.fixture(params=["12", "13"])
def scenario(request, gpu_project):
    is_about_bindings = "scheduling" not in request.node.keywords
    if request.param == "12" and not (is_about_bindings or request.config.getoption("--real-gpu")):
        pytest.skip("on the fake driver, one CUDA major shows all of this")
    shutil.copytree(REPOSITORY / "tests/faults", gpu_project.root / "tests")

    def prepare(name, settings="threads = 1"):
        text = f'tests = "tests/test_{name}.py"\ngpus = 1\n{settings}'
        gpu_project.matrix(text, FREE_THREADED, axes=f"cuda = {request.param}")
        return gpu_project

    with real_gpu.turn(request):
        yield prepare


def shown(result):
    print(result.stderr)
    return result


def verdicts(result):
    tests = result.tests.items()
    return {name: test["diagnosis"]["verdict"] for name, test in tests if "diagnosis" in test}


def with_outcome(result, outcome):
    return [name for name, own in result.outcomes.items() if own == outcome]


def test_exhausted_address_space_explains_itself_and_costs_one_test(scenario):
    result = shown(scenario("address_space").run()).expect(1)
    assert with_outcome(result, "failed") == ["test_makes_pools_without_end"]
    assert result.outcomes["test_needs_one_pool"] == "passed"
    assert verdicts(result) == {"test_makes_pools_without_end": "address-space"}
    diagnosis = result.tests["test_makes_pools_without_end"]["diagnosis"]
    takers = [test.partition("::")[2] for test, _ in diagnosis["state"]["kept_address_space"]]
    assert takers == ["test_keeps_40_pools", "test_keeps_5_pools"]
    assert diagnosis["text"] in result.stderr
    assert diagnosis["text"] in result.junit.find(".//failure").text


def test_a_full_device_is_blamed_on_whoever_filled_it(scenario):
    result = shown(scenario("device_memory").run()).expect(1)
    assert verdicts(result) == {
        "test_fills_the_device": "device-full-self",
        "test_beside_a_hog": "device-full-others",
        "test_asks_for_more_than_there_is": "inconclusive",
    }
    assert with_outcome(result, "passed") == ["test_keeps_2_gib", "test_needs_2_gib"]
    assert "test_keeps_2_gib kept 2.0 GiB of device memory" in result.stderr


def test_only_leaked_pools_are_leaks(scenario):
    result = shown(scenario("pool_leaks").run()).expect(0)
    leaky = [name for name, test in result.tests.items() if "leaks" in test]
    assert leaky == ["test_leaks_a_pool", "test_leaks_another_pool"]
    assert len(result.cell["workers"]) == 1


def test_the_default_pool_is_no_leak_though_its_context_is_gone(scenario):
    result = shown(scenario("released_context", 'threads = 1\nleaks = "fail"').run()).expect(0)
    assert len(with_outcome(result, "passed")) == 2


@pytest.mark.scheduling
def test_a_context_outlives_the_copies_that_made_it(scenario, request):
    deps = ["cuda-core"] if request.config.getoption("--real-gpu") else []
    project = scenario("kept_context", f'deps = {deps}\nfixtures = "per-thread"')
    tests = shown(project.run()).expect(0).tests
    assert [(test["outcome"], test["threads"]) for test in tests.values()] == [("passed", 4)] * 4


def test_a_worker_is_replaced_before_its_address_space_runs_out(scenario):
    result = shown(scenario("slow_leak").run()).expect(0)
    assert len(with_outcome(result, "passed")) == 8
    exits = [worker["exit"] for worker in result.cell["workers"]]
    assert exits.count("tests leaked half of its address space") == 2


def test_a_poisoned_context_costs_the_test_that_did_it(scenario):
    result = shown(scenario("illegal_address").run()).expect(1)
    guilty = ["test_waits_for_its_error", "test_catches_its_error", "test_never_waits"]
    assert with_outcome(result, "failed") == guilty
    assert len(with_outcome(result, "passed")) == 3
    assert all("ILLEGAL_ADDRESS" in result.tests[name]["message"] for name in guilty)


@pytest.mark.scheduling
@pytest.mark.exhaustive
def test_copies_get_the_context_and_triage_names_the_coredump_race(scenario):
    project = scenario("in_threads", "")
    result = project.run().expect(1)
    own = result.tests["test_has_the_fixtures_context"]
    assert (own["outcome"], own["threads"]) == ("passed", 4)
    assert verdicts(result) == {"test_one_copy_runs_out_of_memory": "inconclusive"}

    result = project.run("--", "-k", "coredump").expect(1)
    triage = project.cli("triage", result.out, "--json", "--budget=20").expect(1)
    print(triage.stdout, triage.stderr)
    [finding] = json.loads(triage.stdout)
    assert (finding["cause"], finding["shared_fixtures"]) == ("threads", ["context"])


@pytest.mark.scheduling
@pytest.mark.exhaustive
def test_free_memory_bounds_the_workers_on_a_device(scenario):
    project = scenario("holding", 'threads = 1\nsplit = "test"\ngpu-memory = "1000GiB"')
    project.write("tests/test_holding.py", HOLDING)
    env = {"TURNS": "8", "SECONDS": "0.5"}
    assert most_at_once(project.run("-j4", env=env).expect(0).cell["workers"]) == 1
    scenario("holding", 'threads = 1\nsplit = "test"')
    assert most_at_once(project.run("-j4", env=env).expect(0).cell["workers"]) > 1


@pytest.mark.scheduling
def test_exclusive_holds_across_runs_and_a_killed_run_frees_its_lease(scenario):
    project = scenario("holding", "threads = 1\nexclusive = true")
    project.write("tests/test_holding.py", HOLDING)
    first, _ = project.start(env={"NAME": "first"})
    wait_for((project.root / "first.started").exists)
    project.write("second.go")
    second, out = project.start(env={"NAME": "second"})
    assert "waiting for a GPU that another run holds" in second.stderr.readline()
    assert not (project.root / "second.started").exists()
    os.kill(first.pid, signal.SIGKILL)
    first.communicate()
    project.finish(second, out).expect(0)


def test_the_record_says_what_the_cell_really_ran_on(scenario, request):
    project = scenario("nvrtc")
    if request.config.getoption("--real-gpu"):
        load = "from cuda.bindings import nvrtc; major = nvrtc.nvrtcVersion()[1]"
    else:
        shutil.copy(
            f"{project.env['LD_LIBRARY_PATH']}/libnvidia-ml.so.1", project.root / "libnvrtc.so.13"
        )
        load = "import ctypes; ctypes.CDLL('./libnvrtc.so.13'); major = 13"
    project.write(
        "tests/test_nvrtc.py",
        f"""
        def test_loads_nvrtc(context, record_property):
            {load}
            record_property("major", major)
        """,
    )
    result = shown(project.run()).expect(0)
    facts, major = result.cell["facts"], result.tests["test_loads_nvrtc"]["properties"][0][1]
    assert facts["gpu"] and facts["driver"] and facts["driver_cuda"]
    assert any(name.startswith(f"libnvrtc.so.{major}") for name in facts["libraries"])
    is_foreign = major != result.cell["axes"]["cuda"]
    assert (f"which is CUDA {major}" in result.stderr) == is_foreign
    doctor = project.cli("doctor").expect(0)
    print(doctor.stdout)
    assert f"{result.cell['id']}: can run" in doctor.stdout
    assert facts["gpu"] in doctor.stdout
