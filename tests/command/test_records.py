"""Shard, merge and reproduce."""

import json
import shutil

import pytest
from harness import CELL, PASSING
from packages import wheel


def ids(result):
    return [test["id"] for test in result.cell["tests"]]


def test_shards_in_separate_clones_are_disjoint_complete_and_merge(project):
    project.matrix('groups.slow.markers = "slow"')
    for n in range(4):
        project.write(
            f"test_{n}.py",
            f"""
            import time, pytest
            @pytest.mark.parametrize("word", list({{"a", "b", "c"}}))
            def test_set(word): time.sleep({0.1 * (n == 0)})
            @pytest.mark.slow
            @pytest.mark.skip
            def test_never(): pass
            """,
        )
    project.commit()
    whole = project.run().expect(0)
    machines = [project, project.clone("second")]
    shards = [
        machine.run("--shard", f"{n + 1}/2", "--timings", whole.out, env={"PYTHONHASHSEED": str(n)})
        for n, machine in enumerate(machines)
    ]
    assert [len(ids(shard.expect(0))) for shard in shards] == [4, 12]
    merged = project.reporting("merge", *(one.out for one in shards), "--expect", "m").expect(0)
    assert sorted(ids(merged)) == sorted(ids(whole))
    assert merged.record["never_ran"] == [f"test_{n}.py::test_never" for n in range(4)]
    assert all((merged.out / worker["log"]).exists() for worker in merged.cell["workers"])
    assert "no record of shard 2/2" in project.reporting("merge", shards[0].out).expect(1).problems

    # A shard that has other timings than its sibling leaves tests out, and the merge is red.
    timings = project.root / "kept/timings.json"
    project.reporting("merge", merged.out, "--timings", timings).expect(0)
    project.reporting("merge", "lost", "--expect", "m", "--timings", timings).expect(1)
    assert len(ids(project.run("--shard", "1/2", "--timings", timings).expect(0))) == 4
    gaps = project.reporting("merge", shards[0].out, project.run("--shard", "2/2").out).expect(1)
    assert "split the modules differently" in gaps.problems
    assert len(ids(gaps)) < len(ids(whole))
    project.reporting("merge", merged.out, "--timings", whole.out / "report.json").expect(2)
    project.cli("merge", merged.out, "--out", "new", "--timings", "new/report.json").expect(2)
    assert ids(project.run("--shard", "9/9").expect(0)) == []

    project.matrix(name="other")
    missing = project.reporting("merge", merged.out, "--expect", "*").expect(1)
    assert [cell["verdict"] for cell in missing.record["cells"]] == ["passed", "failed"]
    project.commit()
    later = project.run("m", "--shard", "2/2").out
    assert "different commits" in project.reporting("merge", shards[0].out, later).expect(2).stderr


@pytest.mark.exhaustive
def test_shards_agree_whichever_group_lists_its_modules_first(project):
    project.matrix('threads = 1\ngroups.extra = { paths = "extra", env.VIEW = "1" }')
    project.write(
        "conftest.py",
        """
        import os, time
        view = os.environ.get("VIEW", "2")
        collect_ignore = [] if view == "1" else ["extra/test_0.py"]
        time.sleep(0.7 if view == os.environ["LATE"] else 0)
        """,
    )
    for number in range(8):
        project.write(f"{'extra' if number < 4 else 'rest'}/test_{number}.py", PASSING)
    shards = [project.run("-j4", f"--shard={n}/2", env={"LATE": n}).expect(0).out for n in "12"]
    assert len(ids(project.reporting("merge", *shards).expect(0))) == 8


def test_timings_from_elsewhere_put_the_longest_modules_first(project):
    project.matrix("threads = 1")
    times = {f"test_{seconds}.py": [seconds, 1] for seconds in range(1, 7)}
    for module in times:
        project.write(module, PASSING)
    timings = project.write(
        "t.json", json.dumps({"timings": {CELL: {"times": {"parallel": times}}}})
    )
    tests = project.run("-j2", "--timings", timings).expect(0).cell["tests"]
    assert min(tests, key=lambda test: test["at"])["id"] > "test_4"


@pytest.mark.exhaustive
def test_a_failure_that_needs_a_version_a_seed_and_an_earlier_test_comes_back(project, tmp_path):
    for version in "12":
        wheel(tmp_path / "index", "demo_library", version)
    project.matrix(
        f'deps = "demo_library==1"\nindexes = {json.dumps(str(tmp_path / "index"))}\nthreads = 1'
    )
    seeded = project.cli(
        "exec", "m", "--", "python", "-c", "print(hash('a'))", env={"PYTHONHASHSEED": "77"}
    )
    project.write("test_a.py", "import demo_library\ndef test_spoils(): demo_library.SPOILT = 1")
    project.write("test_b.py", PASSING)
    project.write(
        "test_c.py",
        f"""
        import demo_library as library
        def test_victim():
            assert (library.VERSION, hash("a"), hasattr(library, "SPOILT")) != ("1", {seeded.stdout.strip()}, True)
        def test_later(): pass
        """,
    )
    project.commit()
    failed = project.run("-j1", env={"PYTHONHASHSEED": "77"}).expect(1)
    artifact = shutil.make_archive(tmp_path / "artifact", "zip", failed.out)

    desk = project.clone("desk")
    desk.env["ORCHESTRATOR_ENVS"] = ""
    desk.write("matrices/m.toml", "this matrix = has changed, and for the worse")
    desk.commit()
    for _ in range(10):
        result = desk.reporting("repro", artifact).expect(1)
        assert result.outcomes == failed.outcomes
    assert "differs: commit was" in result.stderr
    assert "demo-library==1" in result.stderr.partition("installs:")[2]
    victim = "--test=test_c.py::test_victim"
    assert (
        list(desk.reporting("repro", artifact, CELL, victim).expect(1).outcomes)[-1]
        == "test_victim"
    )
    assert desk.reporting("repro", artifact, victim, "--alone").expect(0).outcomes == {
        "test_victim": "passed"
    }
    assert desk.git("status", "--porcelain") == ""


@pytest.mark.parametrize("command", ["merge", "repro", "triage"])
def test_a_damaged_or_newer_record_gets_a_clear_error(project, command):
    cell = {"id": "c", "axes": {}, "verdict": "failed", "facts": {}, "packages": {}, "tests": [{}]}
    for name, text, message in (
        ("cut.json", '{"format": 1, "cel', "is damaged"),
        ("list.json", "[]", "is damaged"),
        ("hollow.json", json.dumps({"format": 1, "verdict": "failed", "cells": [cell]}), "lacks"),
        ("newer.json", '{"format": 2}', "upgrade nox-orchestrator"),
        ("cut.zip", "PK", "the zip is damaged"),
    ):
        out = ["--out", "out"] * (command == "merge")
        result = project.cli(command, project.write(name, text), *out).expect(2)
        assert f"{name}: " in result.stderr
        assert message in result.stderr


def test_inside_github_a_run_writes_a_summary_and_annotations(project, tmp_path):
    project.matrix()
    project.write("test_a.py", "def test_a():\n    raise OSError('100% </details> ``` a,b')")
    env = {"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": str(tmp_path / "summary")}
    result = project.run(env={**env, "GITHUB_WORKSPACE": str(tmp_path)}).expect(1)
    assert result.stdout.startswith(
        "::error file=project/test_a.py,line=2,title=test_a.py%3A%3Atest_a"
    )
    assert "::OSError: 100%25 </details>" in result.stdout
    summary = (tmp_path / "summary").read_text()
    assert f"| {CELL} | 1 failed | failed |" in summary
    assert "````text" in summary


def test_no_record_is_overwritten_skipped_or_outvoted_by_less(project, tmp_path):
    project.matrix()
    project.write("test_a.py", f"import os\n{PASSING}def test_bad(): assert 'GOOD' in os.environ")
    project.cli("run", "--out", "all/good", env={"GOOD": "1"}).expect(0)
    project.cli("merge", "all", "--out", "all").expect(0)
    shutil.make_archive(project.root / "all/bad", "zip", project.run().expect(1).out)
    project.cli("run", "--out", "all/less", env={"PYTEST_ADDOPTS": "-k ok"}).expect(0)
    project.cli("merge", "all", "--out", "all").expect(1)
    (project.root / "all/report.json").unlink()
    nested = shutil.make_archive(tmp_path / "nested", "zip", project.root / "all")
    project.reporting("merge", nested).expect(1)
    for command in ("merge", "repro"):
        assert "another folder" in project.cli(command, "all", "--out", "all/good").expect(2).stderr


def test_a_failure_that_is_skipped_here_is_not_taken_for_a_pass(project):
    project.matrix()
    skip = "@pytest.mark.skipif('HARDWARE' not in os.environ, reason='no hardware')"
    project.write("test_a.py", f"import os, pytest\n{PASSING}{skip}\ndef test_bad(): assert False")
    out = project.run(env={"HARDWARE": "1"}).expect(1).out
    assert "is skipped on this machine" in project.reporting("repro", out).expect(3).stderr
    assert "it is skipped: no hardware" in project.cli("triage", out).expect(1).stdout


def test_repro_is_not_green_without_the_module_that_failed(project):
    project.matrix()
    project.write("test_a.py", "def test_a(): pass")
    broken = project.write("test_b.py", "import absent")
    out = project.run().expect(1).out
    broken.unlink()
    assert "test_b.py failed in the record" in project.reporting("repro", out).expect(3).stderr
