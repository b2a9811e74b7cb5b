"""`environment` with real conda prefixes: by their path, through micromamba, and through pixi."""

import json
import os

import pytest
from engines import SEARCH_PATH, require

PIXI = """
    [workspace]
    channels = ["conda-forge"]
    platforms = ["linux-64"]
    [dependencies]
    pytest = "*"
    [feature.old.dependencies]
    python = "3.11.*"
    [feature.new.dependencies]
    python = "3.12.*"
    [feature.new.activation.env]
    ACTIVATED = "yes"
    [environments]
    old = ["old"]
    new = ["new"]
"""
TEST = """
    import os, sys
    def test_where(record_property):
        record_property("prefix", os.environ["CONDA_PREFIX"])
        record_property("activated", os.environ.get("ACTIVATED"))
"""


@pytest.fixture
def conda_project(project):
    require("pixi", "micromamba")
    project.env["PATH"] = SEARCH_PATH
    project.write("test_a.py", TEST)
    return project


def said(cell):
    return dict(cell["tests"][0]["properties"])


def test_two_environments_of_a_pixi_project_are_an_axis(conda_project):
    project = conda_project
    project.write("pixi.toml", PIXI)
    axes = '[axes]\nage = ["old", "new"]'
    project.write("matrices/m.toml", f'environment = ["pixi", "run", "-e", "{{age}}"]\n{axes}')
    old, new = project.run().expect(0).record["cells"]
    assert [cell["facts"]["python"][:4] for cell in (old, new)] == ["3.11", "3.12"]
    assert [said(cell)["activated"] for cell in (old, new)] == ["None", "yes"]
    assert new["conda_packages"]["python"].startswith("3.12.")
    assert old["layer"] == new["layer"] == []


def test_a_prefix_gets_a_layer_by_its_path_or_through_micromamba(conda_project, tmp_path):
    project, prefix = conda_project, tmp_path / "prefix"
    create = ["micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", "python=3.12"]
    # It would list the prefix in the developer's own ~/.conda/environments.txt.
    project.call(*create, env={"HOME": str(tmp_path)}).expect(0)
    installed = set(os.listdir(prefix / "lib/python3.12/site-packages"))
    for named in (str(prefix), ["micromamba", "run", "-p", str(prefix)]):
        project.write("matrices/m.toml", f"environment = {json.dumps(named)}")
        cell = project.run().expect(0).cell
        assert (said(cell)["prefix"], "pytest" in cell["layer"]) == (str(prefix), True)
    assert set(os.listdir(prefix / "lib/python3.12/site-packages")) - {"__pycache__"} <= installed
