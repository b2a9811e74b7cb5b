import pytest

from orchestrator.environments.spec.urls import without_credentials
from orchestrator.environments.spec.wheel_tags import best_wheels
from orchestrator.machine import host
from orchestrator.machine.gpus import Gpu, Gpus
from orchestrator.matrix.model import XfailRule
from orchestrator.protocol import selectors
from orchestrator.record.causes import axis_followed
from orchestrator.runner.shell.worker_config import machine_matches

OOM = "CUDA_ERROR_OUT_OF_MEMORY"


@pytest.mark.parametrize(
    ("entry", "is_taken"),
    [
        *((entry, True) for entry in (".", "./t/", "t/ipc", "t/*/test_*.py", "**/ipc", "t/i[pq]c")),
        *((f"t::{name}", True) for name in ("TestA", "TestA::test_b", "*_b", "TestA::test_b[1]")),
        *((entry, False) for entry in ("t/ip", "t/*.py", "ipc", "t::Test", "t::*test_b[2]")),
    ],
)
def test_paths_entries(entry, is_taken):
    assert selectors.takes(entry, "t/ipc/test_x.py::TestA::test_b[1]") == is_taken


@pytest.mark.parametrize(
    ("system", "models", "matches"),
    [
        ("windows", ["MCDM"], True),
        ("windows", ["TCC"], False),
        ("windows", ["MCDM", "TCC"], False),
        ("windows", [None], False),
        ("windows", [], False),
        ("linux", ["MCDM"], False),
    ],
)
def test_the_mcdm_rule_needs_every_fact(monkeypatch, system, models, matches):
    monkeypatch.setattr(host, "platform", lambda: {"os": system, "arch": "x86_64"})
    rule = XfailRule(OOM, "MCDM", machine={"os": ["windows"], "driver-model": ["MCDM"]})
    gpus = Gpus(tuple(Gpu("u", "L4", 1, model, "0") for model in models))
    assert machine_matches(rule, gpus, ()) == matches


@pytest.mark.parametrize(
    ("python", "system", "tags"),
    [
        ("3.14t", "linux", "cp314-cp314t-manylinux_2_28_x86_64"),
        ("3.14", "linux", "cp310-abi3-manylinux2014_x86_64"),
        ("3.14", "windows", "cp314-cp314-win_amd64"),
        ("3.14t", "windows", "py3-none-any"),
    ],
)
def test_wheels_are_chosen_by_the_cells_tags(python, system, tags):
    offered = ["cp314-cp314t-manylinux_2_28_x86_64", "cp310-abi3-manylinux2014_x86_64"]
    offered += ["cp314-cp314-win_amd64", "py3-none-any"]
    names = [f"dist/a-{version}-{own}.whl" for own in offered for version in ("1.9", "1.10")]
    axes = {"python": python, "os": system, "arch": "x86_64"}
    assert best_wheels(names, axes) == [f"dist/a-1.10-{tags}.whl"]


def test_cpu_quotas_of_every_enclosing_cgroup_count(tmp_path):
    (tmp_path / "a/b").mkdir(parents=True)
    (tmp_path / "a/b/cpu.max").write_text("max 100000")
    (tmp_path / "a/cpu.max").write_text("250000 100000")
    (tmp_path / "own").write_text("0::/a/b\n")
    assert list(host.cgroup_quotas(tmp_path, tmp_path / "own")) == [3]


def test_credentials_leave_urls_and_placeholders_stay():
    kept = "git+ssh://git@example.com/a https://me:{env:TOKEN}@example.com/"
    assert (
        without_credentials(f"https://me:pw@example.com/ {kept}") == f"https://example.com/ {kept}"
    )


@pytest.mark.parametrize(
    ("failing", "said"),
    [
        ({("3.14", "12"), ("3.14t", "12")}, "only with cuda = 12"),
        ({("3.14t", "13")}, "only with python = 3.14t and cuda = 13"),
        ({("3.14t", "13"), ("3.14", "12")}, None),
    ],
)
def test_the_axis_that_a_failure_follows(failing, said):
    red, green = [], []
    for python in ("3.14", "3.14t"):
        for cuda in ("12", "13"):
            side = red if (python, cuda) in failing else green
            side.append({"axes": {"python": python, "cuda": cuda}})
    assert axis_followed(red, green) == said
