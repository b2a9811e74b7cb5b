"""Cells to jobs, and the text that pipelines are written in."""

import json
import re
import subprocess
import textwrap
from types import SimpleNamespace

import pytest
import yaml
from harness import posix_only
from hypothesis import example, given, settings
from hypothesis import strategies as st

from orchestrator.errors import UsageError
from orchestrator.matrix.project import load_project
from orchestrator.matrix.selection import select
from orchestrator.pipelines import commands, github, yaml_text
from orchestrator.pipelines.commands import shell_line

TWO_BY_TWO = '[axes]\npython = [3.10, "3.14t"]\ncuda = [12, 13.0]\n'


@pytest.fixture
def jobs(tmp_path):
    def jobs_for(text, *names):
        (tmp_path / "matrices").mkdir(exist_ok=True)
        (tmp_path / "matrices/m.toml").write_text(textwrap.dedent(text), encoding="utf-8")
        return github.matrix(select(load_project(tmp_path), names), tmp_path)["include"]

    return jobs_for


def test_a_cell_is_a_job_and_its_versions_are_strings(jobs):
    found = jobs(TWO_BY_TWO)
    assert len(found) == 4
    assert found[1] == {
        "name": "m-py3.10-cu13.0",
        "cells": ["m-py3.10-cu13.0"],
        "runs-on": "ubuntu-latest",
        "shard": "1/1",
        "artifact": "record-m-py3.10-cu13.0",
        "axes": {"python": "3.10", "cuda": "13.0"},
        "timeout-minutes": 360,
        "allow-failure": False,
    }


def test_a_selected_group_stays_a_group(jobs):
    [job] = jobs(TWO_BY_TWO + '[groups.ipc]\npaths = ["ipc"]', "m-py3.10-cu12-ipc")
    assert job["cells"] == ["m-py3.10-cu12-ipc"]


def test_the_default_runner_follows_the_machine(jobs):
    found = jobs("""
        include = [
          { python = "3.14", os = "windows" },
          { python = "3.14", os = "macos" },
          { python = "3.14", os = "macos", arch = "amd64" },
          { python = "3.14", arch = "arm64" },
        ]""")
    expected = ["windows-latest", "macos-latest", "macos-15-intel", "ubuntu-24.04-arm"]
    assert [job["runs-on"] for job in found] == expected


def test_settings_differ_by_cell(jobs):
    first, second, *_ = jobs(
        TWO_BY_TWO
        + """
        [vars]
        gpu = "l4"
        [ci]
        runs-on = { group = "gpus", labels = ["{gpu}", "{{gpu}}"] }
        container = { image = "cuda:{cuda_major}", ports = [80] }
        [[overrides]]
        when = { cuda = "13" }
        vars.gpu = "h100"
        ci = { timeout-minutes = 5, allow-failure = true, container = "" }
        """
    )
    assert first["runs-on"] == {"group": "gpus", "labels": ["l4", "{gpu}"]}
    assert first["container"] == {"image": "cuda:12", "ports": [80]}
    assert (first["timeout-minutes"], first["allow-failure"]) == (360, False)
    assert second["runs-on"]["labels"][0] == "h100"
    assert "container" not in second
    assert (second["timeout-minutes"], second["allow-failure"]) == (5, True)


def test_batches_join_cells_and_shards_multiply_them(jobs):
    found = jobs(TWO_BY_TWO + '[ci]\nbatch = ["python"]\nshards = 2')
    names = ["m-cu12 1/2", "m-cu12 2/2", "m-cu13.0 1/2", "m-cu13.0 2/2"]
    assert [job["name"] for job in found] == names
    assert [job["shard"] for job in found] == ["1/2", "2/2"] * 2
    assert found[1]["cells"] == ["m-py3.10-cu12", "m-py3.14t-cu12"]
    assert found[1]["axes"] == {"cuda": "12"}


@pytest.mark.parametrize(
    "setting",
    ['runs-on = "x"', 'container = "x"', "timeout-minutes = 1", "allow-failure = true"],
)
def test_a_batch_never_mixes_settings(jobs, setting):
    override = f'[[overrides]]\nwhen = {{ python = "3.10", cuda = "12" }}\nci.{setting}'
    found = jobs(f'{TWO_BY_TWO}[ci]\nbatch = ["python", "cuda"]\n{override}')
    assert [len(job["cells"]) for job in found] == [1, 3]


def test_a_batch_never_mixes_machines(jobs):
    machines = 'os = ["linux", "windows"]\n[ci]\nruns-on = "x"\nbatch = ["python", "cuda", "os"]'
    found = jobs(TWO_BY_TWO + machines)
    assert [job["axes"] for job in found] == [{"os": "linux"}, {"os": "windows"}]


def test_names_are_unique_short_and_legal(jobs):
    long = "x" * 150
    values = ["é", "è", 'a:"b*/', "dot.", f"{long}1{long}", f"{long}2{long}", "s", "s-1of2"]
    found = jobs(f"""
        axes = {{ python = "3.14", kind = {json.dumps(values)} }}
        overrides = [{{ when = {{ kind = "s" }}, ci.shards = 2 }}]""")
    for key in ("name", "artifact"):
        assert len({job[key].lower() for job in found}) == len(values) + 1
        assert max(len(job[key]) for job in found) < 130
    assert all(re.fullmatch(r"[\w.+-]*\w", job["artifact"], re.ASCII) for job in found)


def test_256_jobs_fit_and_257_do_not(jobs):
    matrix = 'axes.python = "3.14"\nci.shards = {}'
    assert len(jobs(matrix.format(256))) == 256
    for count in (257, 999_999):
        with pytest.raises(UsageError, match=f"{count} jobs .* 256 .*batch.*--where"):
            jobs(matrix.format(count))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('axes.arch = "ppc64le"', "no hosted runner for linux on ppc64le; set runs-on"),
        ("ci.runs-on = []", "m.toml: ci.runs-on: .* names no runner"),
        ('ci.runs-on = ["gpu", ""]', "names no runner"),
        ('ci.runs-on = { label = "x" }', "names no runner"),
        ('ci.runs-on = "{env:RUNNER}"', "{env:RUNNER} has no value before a job starts"),
        ('ci.container = { options = "--gpus all" }', "names no image"),
        ('ci.container = "x"\naxes.os = "macos"', "containers on Linux only"),
    ],
)
def test_settings_that_no_runner_could_take(jobs, text, message):
    with pytest.raises(UsageError, match=message):
        jobs(f'axes.python = "3.14"\n{text}')


TEXTS = st.text(max_size=20) | st.text("ab$:#-'\"\n {}", max_size=8)
VALUES = st.recursive(
    TEXTS | st.booleans() | st.integers(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=6,
)


@settings(deadline=None, database=None, max_examples=60)
@given(VALUES)
@example(["3.10", "on", "No", "~", "1:2", "a: b", "a #b", "a:", "\x85\u2028\x7f", "\U0001f600"])
@example(["a\n  b\n", " a\n", "a\n\n", "a \n", "#\n", {"<<": ["a\n"], "": {}}])
def test_yaml_reads_back_as_it_was_written(value):
    text = yaml_text.dump({"key": value})
    assert text.isascii()
    assert yaml.safe_load(text) == {"key": value}


@posix_only
def test_a_shown_command_can_be_pasted():
    words = ["a b", "it's", "$HOME", "*", "two\nlines", "é'\\n"]
    line = shell_line(["printf", "%s\\0", *words])
    assert line.isascii() and line.isprintable()
    assert subprocess.check_output(["bash", "-c", line]).decode().split("\0")[:-1] == words


@pytest.mark.parametrize(
    ("origin", "requirement"),
    [
        (None, None),
        ({"url": "file:///src", "dir_info": {}}, None),
        ({"url": "https://example.com/a.whl"}, "https://example.com/a.whl"),
        (
            {"url": "https://example.com/r", "vcs_info": {"vcs": "git", "commit_id": "abc"}},
            "git+https://example.com/r@abc",
        ),
    ],
)
def test_jobs_install_from_where_this_copy_came(monkeypatch, origin, requirement):
    installed = SimpleNamespace(read_text=lambda _: origin and json.dumps(origin))
    monkeypatch.setattr("importlib.metadata.distribution", lambda _: installed)
    assert commands.own_origin() == requirement


def test_a_folder_that_would_be_read_as_a_glob_is_refused(tmp_path):
    (tmp_path / ".git").mkdir()
    assert commands.folder_in_repository(tmp_path / "a b/c") == "a b/c/"
    with pytest.raises(UsageError, match="rename it"):
        commands.folder_in_repository(tmp_path / "[a]")
