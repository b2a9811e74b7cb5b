"""The committed pipelines are current, and the linters accept all that `ci` writes."""

import os
import shlex
import shutil
import sys

import pytest
from harness import REPOSITORY, Project

WORKFLOWS = sorted((REPOSITORY / ".github/workflows").glob("*.yml"))
GITLAB = REPOSITORY / "ci/gitlab.yml"
EVERY_SETTING = """
    [ci]
    batch = ["python"]
    shards = 2
    download = [{ pattern = "wheels-*", path = "dist", job = "wheels" }, { pattern = "data" }]
    before = ["echo {os}", { uses = "some/action@v1", with.a-b = "x", env.C = "y" }, "true"]
    cache = ["kernels/{os}", "more"]

    [[overrides]]
    when.os = "windows"
    ci.before = { run = "echo {commit}", shell = "powershell", continue-on-error = true }

    [[overrides]]
    when.os = "linux"
    ci.runs-on = { group = "fleet", labels = ["gpu"] }
    ci.container = { image = "cuda:13", options = "--gpus all", pull_policy = "always" }
    ci.timeout-minutes = 20
    ci.allow-failure = true
"""
ODD = 'it\'s "$X" ${{ 1 }}\n#: é'
EVERY_OPTION = ["m", "*x*", "--where", f"os=*,{ODD}", "--install", ODD, "--locked"]
EVERY_OPTION += ["--runs-on", "self-hosted"]
FOR_GITHUB = shlex.split("--on merge_group --branch 'v*' --cron '7 3 * * 1-5' --secret TOKEN")
FOR_GITHUB += ["--on", "workflow_call"]
EXAMPLE_PARENT = REPOSITORY / "examples/monorepo/.gitlab-ci.yml"


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    """Each kind with no option and with all, for a project in a folder of its repository."""
    top = tmp_path_factory.mktemp("samples")
    (top / ".git").mkdir()
    project = Project(top / "sub folder", {})
    project.matrix(EVERY_SETTING, ["3.10", "3.14t"], axes='os = ["linux", "macos", "windows"]')
    files = {"workflow": [*WORKFLOWS], "gitlab": [GITLAB, EXAMPLE_PARENT]}
    for kind, more in (("workflow", FOR_GITHUB), ("gitlab", [])):
        for name, options in (("plain", []), ("full", [*EVERY_OPTION, *more])):
            files[kind].append(top / f"{kind}-{name}.yml")
            project.cli("ci", kind, *options, "--out", files[kind][-1]).expect(0)
    return files


@pytest.mark.parametrize("name", [".github/workflows/matrices.yml", "ci/gitlab.yml"])
def test_a_committed_pipeline_has_not_drifted(project, name):
    header = (REPOSITORY / name).read_text(encoding="utf-8").splitlines()[1]
    _, *args = shlex.split(header.removeprefix("#"))
    project.cli(*args, "--check", name, cwd=REPOSITORY).expect(0)


@pytest.mark.parametrize(
    ("kind", "schema"), [("workflow", "github-workflows"), ("gitlab", "gitlab-ci")]
)
def test_the_services_schemas(project, samples, kind, schema):
    checker = [sys.executable, "-m", "check_jsonschema", "--builtin-schema", f"vendor.{schema}"]
    project.call(*checker, *samples[kind]).expect(0)


@pytest.mark.skipif(
    not shutil.which("actionlint") and not os.environ.get("CI"), reason="needs actionlint on PATH"
)
def test_actionlint(project, samples):
    project.call("actionlint", *samples["workflow"]).expect(0)
