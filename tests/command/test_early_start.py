"""A repeated command starts its first worker early, and no test can tell."""

import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from harness import NOXFILE, PASSING, posix_only

from orchestrator.runner.early_start import STARTS, EarlyStart
from orchestrator.runner.system import Launch

pytestmark = posix_only

TELLS = """
    import json, os, stat, sys

    def test_tells(capfd):
        with capfd.disabled():
            print("past the capture", file=sys.stderr)
            are_files = [stat.S_ISREG(os.fstat(stream).st_mode) for stream in (1, 2)]
        env = {k: v for k, v in os.environ.items() if k != "ORCHESTRATOR_LINEAGE" and "UID" not in k}
        seen = {"env": env, "are_files": are_files, "leads": os.getpgrp() == os.getpid()}
        with open("seen.json", "w") as file:
            json.dump({**seen, "hash": hash("text")}, file)
"""
NOTES_ITS_START = """
    import os
    with open(os.environ["STARTS"], "a") as file:
        print(os.getpid(), file=file)
"""


def seen(project):
    return json.loads((project.root / "seen.json").read_text())


def was_early(result):
    return "was started early" in (result.out / "workers/schedule.log").read_text()


def test_an_early_worker_is_like_any_other(project):
    project.matrix('threads = 1\nenv.COLOUR = "red"\ncwd = "."')
    project.write("test_a.py", TELLS)
    seed = {"PYTHONHASHSEED": "7", "PYTHON_GIL": "1"}
    assert not was_early(project.run(env=seed).expect(0))
    first = seen(project)
    again = project.run(env=seed).expect(0)
    assert was_early(again)
    assert seen(project) == first
    assert first["are_files"] == [True, True]
    assert "past the capture" in (again.out / again.cell["workers"][0]["log"]).read_text()

    unseeded = project.run(env={"PYTHON_GIL": "1"}).expect(0)
    assert was_early(unseeded)
    assert seen(project)["env"]["PYTHONHASHSEED"] == unseeded.cell["hash_seed"] != "7"


def test_a_nox_session_starts_early_too(project):
    project.matrix("threads = 1")
    project.write("noxfile.py", NOXFILE)
    project.write("test_a.py", PASSING)
    outs = [project.new_out() for _ in range(2)]
    runs = [project.nox("-s", "m", "--", "--out", out, out=out).expect(0) for out in outs]
    assert [was_early(run) for run in runs] == [False, True]


@pytest.mark.parametrize(
    ("change", "code"),
    [
        ('env.COLOUR = "blue"', 0),
        ('setup = [{ run = ["true"] }]', 0),
        ('wrapper = ["env"]', 0),
        ("no-such-key = 1", 2),
    ],
)
def test_a_wrong_guess_runs_nothing_and_is_ended(project, tmp_path, change, code):
    variables = f'threads = 1\nenv.PYTHONPATH = "site"\nenv.STARTS = "{tmp_path}/starts"\n'
    project.write("site/sitecustomize.py", NOTES_ITS_START)
    project.write("test_a.py", TELLS)
    project.matrix(variables)
    project.run().expect(0)
    project.matrix(variables + change)
    result = project.run().expect(code)
    if not code:
        assert not was_early(result)
        assert not result.record.get("notices")
        assert seen(project)["env"].get("COLOUR") == ("blue" if "blue" in change else None)
    assert not any(psutil.pid_exists(int(pid)) for pid in (tmp_path / "starts").read_text().split())


def test_what_an_early_worker_printed_before_it_died_is_reported(project):
    project.matrix('threads = 1\nenv.PYTHONPATH = "site"')
    project.write("test_a.py", PASSING)
    project.run().expect(0)
    project.write("site/pytest.py", "raise ImportError('pytest is broken here')")
    assert "pytest is broken here" in project.run().expect(1).stderr


def test_no_secret_is_kept_for_the_next_start(project):
    project.matrix('threads = 1\nenv.TOKEN = "Bearer {env:SOURCE}"')
    project.write("test_a.py", PASSING)
    project.run("--", "-k", "not hunter2", env={"SOURCE": "hunter2"}).expect(0)
    assert not (project.root / STARTS).exists()


@pytest.mark.parametrize(
    "text", ["", "[1]", '{"run": 3}', '{"run": {"cell": 1}}', "[" * 100_000], ids=range(5)
)
def test_a_damaged_note_costs_only_the_early_start(project, text):
    project.matrix("threads = 1")
    project.write("test_a.py", PASSING)
    project.write(STARTS, text)
    assert [was_early(project.run().expect(0)) for _ in range(2)] == [False, True]


@pytest.mark.parametrize("is_rebuilt", [False, True])
def test_a_worker_from_before_another_runs_build_is_not_taken(tmp_path, monkeypatch, is_rebuilt):
    monkeypatch.setenv("PYTHONHASHSEED", "7")
    manifest = tmp_path / Path(STARTS).with_name("manifest")
    manifest.parent.mkdir()
    manifest.touch()
    launch = Launch("1", [sys.executable, "-c", "input()"], tmp_path, dict(os.environ), True)
    job = SimpleNamespace(hash_seed="7", cell=SimpleNamespace(id="m"))
    assert EarlyStart(tmp_path, ["run"]).take(launch, job, manifest, {}) is None
    early = EarlyStart(tmp_path, ["run"])
    if is_rebuilt:
        manifest.with_name("new").touch()
        manifest.with_name("new").replace(manifest)
    process = early.take(launch, job, manifest, {})
    assert (process is None) == is_rebuilt
    if process:
        process.communicate(b"\n")
