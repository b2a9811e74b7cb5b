"""What `merge` makes of jobs that were lost, stopped or damaged on the way."""

import copy
import json
import random
import zipfile

import pytest

from orchestrator.cli.main import main

TEST = {"id": "t.py::t", "group": "parallel", "outcome": "passed", "threads": 1, "seconds": 0}
CELL = {"id": "m-py3.14", "axes": {}, "verdict": "passed", "facts": {}, "packages": {}}
GOOD = {
    "format": 1,
    "verdict": "passed",
    "cells": [{**CELL, "groups": ["parallel"], "started": 5, "tests": [TEST]}],
}


@pytest.fixture
def merge(project, monkeypatch, capsys):
    """In this process, since there are many cases and no test runs."""
    project.matrix(python="3.14")
    monkeypatch.chdir(project.root)
    for name in ("GITHUB_ACTIONS", "GITHUB_STEP_SUMMARY"):
        monkeypatch.delenv(name, raising=False)
    return lambda *words: (main(["merge", *words, "--out", "out"]), capsys.readouterr().err)


def good(**changes):
    record = copy.deepcopy(GOOD)
    record["cells"][0].update(changes)
    return record


@pytest.mark.parametrize("journal", ["", '{"e": "set", "started": 1}\n', '{"e": "se'])
def test_a_job_that_began_no_cell_is_red(project, merge, journal):
    project.write("jobs/lost/journal.jsonl", journal)
    assert merge("jobs")[0] == 1
    assert "no record of this cell" in merge("jobs", "--expect", "m")[1]

    project.write("jobs/good/report.json", json.dumps(GOOD))
    code, output = merge("jobs")
    assert (code, "PASSED" in output, "journal.jsonl holds no cell" in output) == (1, False, True)

    # Here the good job is its second attempt: all that was expected has run.
    code, output = merge("jobs", "--expect", "m")
    assert (code, "holds no cell" in output) == (0, True)


def test_a_stopped_shard_is_red_until_it_runs_again(project, merge):
    def shard(index, **changes):
        return good(shards=[{"index": index, "count": 2, "split": ""}], **changes)

    project.write("jobs/1/report.json", json.dumps(shard(1)))
    project.write("jobs/2/report.json", json.dumps({**shard(2, tests=[]), "interrupted": True}))
    code, output = merge("jobs", "--expect", "m")
    assert (code, "its job was stopped" in output) == (1, True)
    project.write("jobs/again/report.json", json.dumps(shard(2, started=9)))
    assert merge("jobs", "--expect", "m")[0] == 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"shards": [{"index": 1, "count": 10**9, "split": ""}]}, "no shard 1/1000000000"),
        ({"shards": [{"index": 0, "count": 0, "split": ""}]}, "no shard 0/0"),
        ({"tests": [{**TEST, "properties": [[]]}]}, "a property of t.py::t"),
        ({"tests": [{**TEST, "attempts": [{**TEST, "properties": [["a"]]}]}]}, "a property"),
        ({"tests": [{**TEST, "threads": 10**400}]}, "threads is out of range"),
    ],
)
def test_values_that_no_run_writes_are_refused(project, merge, changes, message):
    project.write("report.json", json.dumps(good(**changes)))
    code, output = merge("report.json")
    assert (code, "report.json: is damaged" in output, message in output) == (2, True, True)


@pytest.mark.parametrize("log", ["\0", "x" * 5000, "../../etc/hostname"], ids=len)
def test_a_log_that_cannot_be_there_is_left_out(project, merge, log):
    worker = {"id": "1", "group": "parallel", "started": 5, "modules": [], "tests": [], "log": log}
    project.write("report.json", json.dumps(good(workers=[worker])))
    assert merge("report.json")[0] == 0
    assert not (project.root / "out/logs").exists()


def test_many_missing_shards_make_a_short_message(project, merge):
    record = good(shards=[{"index": 1, "count": 9999, "split": ""}])
    project.write("report.json", json.dumps(record))
    code, output = merge("report.json")
    assert (code, "9978 more" in output, len(output) < 2000) == (1, True, True)


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_a_zip_that_is_damaged_anywhere_gets_a_message(project, merge, method):
    path = project.root / "job.zip"
    with zipfile.ZipFile(path, "w", method) as archive:
        archive.writestr("é/report.json", json.dumps(GOOD))
    whole, refused = path.read_bytes(), 0
    for position in random.Random(0).sample(range(len(whole)), 60):
        path.write_bytes(whole[:position] + b"\xff" + whole[position + 1 :])
        code, output = merge("job.zip")
        assert code == 0 or (code == 2 and "error: job.zip" in output), output
        refused += "the zip is damaged" in output
    assert refused > 20


def test_a_job_that_ran_less_neither_hides_a_failure_nor_changes_its_command(project):
    project.matrix()
    project.write("test_a.py", "def test_bad(): assert 0")
    project.write("test_b.py", "def test_ok(): pass")
    red, installed = project.run().out, project.run("--install-only").out
    some, half = project.run("--", "-k", "test_ok").out, project.run("--shard=2/2").expect(0).out
    merged = project.reporting("merge", red, installed, some).expect(1)
    assert merged.outcomes == {"test_bad": "failed", "test_ok": "passed"}
    assert not merged.cell.get("pytest_args")
    assert "shard 1/2" in project.reporting("merge", installed, half).expect(1).problems
    project.reporting("merge", installed).expect(1)


def red(**changes):
    return good(tests=[{**TEST, "outcome": "failed", "message": "no"}], **changes)


def test_a_run_in_the_folder_of_another_counts_only_if_it_is_later(project, merge):
    for started, code in ((6, 1), (4, 0)):
        records = {"in": {**good(), "started": 5}, "in/n": {**red(id="n"), "started": started}}
        for folder, record in records.items():
            project.write(f"{folder}/journal.jsonl")
            project.write(f"{folder}/report.json", json.dumps(record))
        assert merge("in")[0] == code


def test_an_input_is_not_overwritten_unread(project, merge):
    before = project.write("out/report.json", json.dumps(red())).read_text()
    project.write("in/report.json", json.dumps(good()))
    assert merge("out", "in", "--expect", "m")[0] == 2
    assert (project.root / "out/report.json").read_text() == before


def test_a_failure_stands_if_the_later_job_has_no_such_test(project, merge):
    project.write("in/core/report.json", json.dumps(red()))
    other = good(started=6, tests=[{**TEST, "id": "t.py::other"}])
    project.write("in/cli/report.json", json.dumps(other))
    assert merge("in")[0] == 1
