"""What the released commits stored opens whole in today's code."""

import json
import shutil
import subprocess
import sys

import pytest
from harness import CELL, FREE_THREADED, REPOSITORY, wait_for
from packages import wheel

from orchestrator.environments.uv.tools import uv_path
from orchestrator.record.causes import causes
from orchestrator.record.store import read_one

RELEASES = {"first": "133ee2f", "second": "29f4cd7"}
SUITE = """
    import os, pathlib, time, pytest, demo_library
    def test_passes(): pass
    def test_fails(): assert demo_library.VERSION == "2"
    def test_crashes(): os._exit(1)
    def test_subtests(subtests):
        with subtests.test(part=1): pass
    @pytest.mark.slow
    def test_waits():
        if "WAIT" in os.environ:
            pathlib.Path("waiting").touch()
            time.sleep(99)
"""


def git(*args):
    return subprocess.run(["git", *args], cwd=REPOSITORY, capture_output=True, text=True)


def entries(result):
    """A merge gives workers new names."""
    return [{**test, "worker": None} for test in result.cell["tests"]]


@pytest.fixture(scope="module", params=RELEASES.values(), ids=RELEASES)
def released(request, tmp_path_factory):
    """The command of that commit, installed in an environment of its own."""
    if git("rev-parse", "--is-shallow-repository").stdout.strip() != "false":
        pytest.skip("needs a clone with its history")
    folder = tmp_path_factory.mktemp("released")
    archive, home = folder / "released.zip", folder / "released"
    git("archive", "--prefix=source/", "-o", archive, request.param).check_returncode()
    subprocess.run([uv_path(), "venv", "-q", "--python", sys.executable, home], check=True)
    subprocess.run([uv_path(), "pip", "install", "-q", "--python", home, archive], check=True)
    return shutil.which(
        "orchestrator", path=home / ("Scripts" if sys.platform == "win32" else "bin")
    )


def test_its_matrix_lock_record_journal_and_history_open(own_project, released, tmp_path):
    project, index = own_project, tmp_path / "index"
    wheel(index, "demo_library", "1")
    project.matrix(
        f'deps = "demo_library"\nindexes = {json.dumps(str(index))}\ngroups.slow.markers = "slow"'
    )
    project.write("test_a.py", SUITE)
    project.call(released, "lock").expect(0)
    old = project.call(released, "run", "--locked", "--out", "old", out=project.root / "old")
    assert set(old.expect(1).outcomes.values()) == {"passed", "failed", "crashed"}

    killed = subprocess.Popen(
        [released, "run", "--locked", "-j1", "--out", "killed"],
        cwd=project.root,
        env={**project.env, "WAIT": "1"},
        stderr=subprocess.DEVNULL,
    )
    wait_for((project.root / "waiting").exists)
    killed.kill()
    killed.wait()
    as_it_read = project.call(released, "merge", "killed", "--out", "x", out=project.root / "x")
    wheel(index, "demo_library", "2")

    assert entries(project.reporting("merge", "old").expect(1)) == entries(old)
    journal = project.reporting("merge", "killed").expect(1)
    assert journal.outcomes["test_waits"] == "not-run"
    assert entries(journal) == entries(as_it_read.expect(1))

    # The history says what failed, and the lock keeps the version that makes it fail.
    again = project.run("--locked", "--failed").expect(1)
    assert again.outcomes == {"test_fails": "failed", "test_crashes": "crashed"}
    assert project.reporting("repro", "old", CELL).expect(1).outcomes == old.outcomes
    assert "test_fails" in project.cli("triage", "old", "--budget", "10").expect(1).stdout
    project.cli("diff", "old", "old").expect(0)
    project.call(released, "run", "--locked", "--failed", "--out", "back").expect(1)
    assert (
        len(json.loads((project.root / "back/report.json").read_text())["cells"][0]["tests"]) == 2
    )
    project.cli("clean", "--all").expect(0)


def test_its_failures_of_copies_are_grouped_by_their_error(own_project, released):
    project = own_project
    project.matrix(python=FREE_THREADED)
    project.write(
        "test_a.py",
        """
        def test_one_copy(thread_index):
            if thread_index == 0: raise RuntimeError("the pool is closed")
        def test_all_copies(): raise RuntimeError("the pool is closed")
        """,
    )
    project.call(released, "run", "--out", "old").expect(1)
    for stored in ("report.json", "journal.jsonl"):
        [cause] = causes(read_one(project.root / "old" / stored))
        assert (cause.title, len(cause.failures)) == ("RuntimeError: the pool is closed", 2)


def test_the_matrices_that_it_shipped_name_the_same_cells(own_project, released, request):
    commit = request.node.callspec.params["released"]
    for name in git("ls-tree", "--name-only", commit, "matrices/").stdout.split():
        own_project.write(name, git("show", f"{commit}:{name}").stdout)
    old, new = own_project.call(released, "list", "--json"), own_project.cli("list", "--json")
    then, now = ([cell["id"] for cell in json.loads(run.expect(0).stdout)] for run in (old, new))
    assert then and then == now
