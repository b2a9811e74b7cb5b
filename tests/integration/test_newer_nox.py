"""The sessions under a copy of nox in which one of the private names that we use has moved."""

import json
import re
import shutil
from pathlib import Path

import nox
import pytest
from harness import CELL, NOXFILE, PYTHON

# What to rename throughout a copy of nox. Its command line stays as it is.
MOVES = {
    "_runner": r"(?<=[.\"])_runner\b",
    "global_config": r"\bglobal_config\b",
    "manifest": r"(?<=self\.)manifest\b|(?<=runner\.)manifest\b",
    "_consumed": r"\b_consumed\b",
    "_queue": r"\b_queue\b",
    **{
        name: rf"(?<=config\.){name}\b|(?<=options\.){name}\b|(?<=^    ){name}(?=:.* attrs)"
        rf"|(?<=\"){name}(?=\")"
        for name in (
            "sessions",
            "tags",
            "keywords",
            "force_pythons",
            "extra_pythons",
            "install_only",
            "download_python",
            "parallel_worker",
        )
    },
    "registry": r"\bregistry\b",
    "registry.get": r"(?<=registry\.)get\b|(?<=^def )get(?=\(\) -> dict\[str, Func)",
    "CommandFailed": r"\bCommandFailed\b",
}


@pytest.mark.parametrize("name", MOVES)
def test_sessions_still_run_and_fail_when_nox_moves_a_name(project, tmp_path, name):
    copy = shutil.copytree(Path(nox.__file__).parent, tmp_path / "newer/nox")
    renamed = 0
    for path in list(copy.glob("*.py")):
        text, count = re.subn(MOVES[name], r"\g<0>_moved", path.read_text("utf-8"), flags=re.M)
        path.write_text(text, "utf-8")
        path.rename(path.with_stem(f"{name}_moved") if name == path.stem == "registry" else path)
        renamed += count
    assert renamed
    project.env["PYTHONPATH"] = str(copy.parent)
    project.write("noxfile.py", NOXFILE)
    project.write("test_a.py", "import os\ndef test_a(): assert os.environ['KIND'] == 'good'")
    foreign = f'[[include]]\npython = "{PYTHON}"\narch = "ppc64le"\nkind = "good"'
    project.matrix('threads = 1\nenv.KIND = "{kind}"', axes=f'kind = ["good", "bad"]\n{foreign}')
    sessions = [f"{CELL}-bad", f"{CELL}-good", f"{CELL}-good-ppc64le"]
    result = project.nox("--report", "nox.json", "-s", *sessions, "--", "--out", "out").expect(1)
    assert "Traceback" not in result.stderr
    _, told = json.loads((project.root / "nox.json").read_text()).values()
    assert [entry["result"].replace("aborted", "failed") for entry in told] == [
        "failed",
        "success",
        "failed",
    ]
    reports = (project.root / "out").glob("**/report.json")
    verdicts = [json.loads(path.read_text())["verdict"] for path in reports]
    assert {"failed", "passed"} <= set(verdicts)
    if name == "global_config":
        assert "a cell's Python is set" in project.nox("-s", "m", "-P", "3.12").expect(1).stderr
