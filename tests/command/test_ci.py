"""The `ci` command, and the example in the guide to migrating."""

import json
import re
import shlex
import sys

import pytest
import yaml
from harness import CELL, REPOSITORY, posix_only

ODD = "a'b\"c $HOME ${{ github.token }}\n#`x`"


@pytest.fixture
def project(project):
    project.matrix()
    return project


def generated(project, *args):
    return yaml.safe_load(project.cli("ci", *args).expect(0).stdout)


def test_the_matrix_is_one_line_and_is_appended_on_request(project):
    output = project.write("output", "earlier=1\n")
    env = {"GITHUB_OUTPUT": str(output)}
    line = project.cli("ci", "github", env=env).expect(0).stdout
    assert line.count("\n") == 1
    assert json.loads(line)["include"][0]["cells"] == [CELL]
    project.cli("ci", "github", "--github-output", env=env).expect(0)
    assert output.read_text() == f"earlier=1\nmatrix={line}"


def test_the_matrix_needs_no_heavy_import_and_no_test(project):
    project.write("conftest.py", "raise SystemExit(9)")
    command = [sys.executable, "-X", "importtime", "-m", "orchestrator", "ci", "github"]
    imported = set(re.findall(r"\| +([\w.]+)$", project.call(*command).expect(0).stderr, re.M))
    assert "orchestrator.pipelines.jobs" in imported
    assert not imported & {"pytest", "nox", "rich", "psutil", "subprocess", "orchestrator.runner"}


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("github --where python=3.9", "the selection is empty; `orchestrator list`"),
        ("github --github-output", "GITHUB_OUTPUT is not set"),
        ("github --check x", "--check is for `ci workflow`"),
        ("gitlab --on push", "--on is for `ci workflow`"),
        ("workflow --cron daily", "expected five fields"),
        ("workflow --secret a.b", "expected a secret's name"),
        ("workflow --install ''", "expected a value"),
        ("jenkins", "invalid choice"),
    ],
)
def test_bad_usage(project, args, message):
    result = project.cli("ci", *shlex.split(args)).expect(2)
    assert message in result.stderr
    assert not result.stdout


def test_check_refuses_a_ci_table_that_no_pipeline_could_use(project):
    project.write("tests/test_a.py", "def test_a(): pass")
    project.matrix('ci.runs-on = "gpu"')
    project.cli("check").expect(0)
    project.matrix('ci.runs-on = "{env:RUNNER}"')
    stderr = project.cli("check").expect(2).stderr
    assert "ci.runs-on: {env:RUNNER} has no value before a job starts" in stderr


def test_each_service_has_its_own_limit(project):
    project.matrix("ci.shards = 257")
    assert "limit of 256" in project.cli("ci", "workflow").expect(2).stderr
    assert f"{CELL} 257/257" in project.cli("ci", "gitlab").expect(0).stdout
    project.matrix("ci.shards = 10000")
    assert "ci.shards: write at most 9999" in project.cli("ci", "gitlab").expect(2).stderr


@pytest.mark.parametrize("kind", ["workflow", "gitlab"])
def test_check_finds_drift_and_names_the_cure(project, kind):
    args = ["ci", kind, "m*", "--locked", "--install", "dist/a b.whl", "--check", "ci/out.yml"]
    cure = project.cli(*args).expect(1).stderr.splitlines()[-1]
    project.cli(*shlex.split(cure)[1:]).expect(0)
    file = project.root / "ci/out.yml"
    assert "--missing-gpu fail --locked" in file.read_text()
    file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
    assert project.cli(*args).expect(0).stdout == ""

    file.write_text(file.read_text().replace("--missing-gpu fail", "--missing-gpu skip"))
    drifted = project.cli(*args).expect(1)
    assert re.search(r"^-.*--missing-gpu skip.*\n\+.*--missing-gpu fail", drifted.stdout, re.M)
    assert drifted.stderr.splitlines()[-1] == cure


def test_a_workflow_may_only_read_and_keeps_text_out_of_scripts(project):
    workflow = generated(project, "workflow", "--install", ODD, "--secret", "TOKEN")
    assert workflow["permissions"] == {"contents": "read"}
    steps = [step for job in workflow["jobs"].values() for step in job["steps"]]
    assert not re.search(r"\$\{\{|HOME", "".join(step.get("run", "") for step in steps))
    variables = [item for step in steps for item in step.get("env", {}).items()]
    assert ("ORCHESTRATOR_INSTALL", ODD.replace("${{", "${{ '${{' }}")) in variables
    assert variables.count(("TOKEN", "${{ secrets.TOKEN }}")) == 1


def test_with_no_source_jobs_read_a_variable_and_never_ask_pypi(project):
    result = project.cli("ci", "workflow").expect(0)
    assert "CI variable ORCHESTRATOR_INSTALL" in result.stderr
    assert "ORCHESTRATOR_INSTALL: ${{ vars.ORCHESTRATOR_INSTALL }}" in result.stdout


@pytest.mark.parametrize(
    ("args", "on"),
    [
        ("", {"push": {}, "pull_request": {}, "workflow_dispatch": {}}),
        ("--on merge_group --branch main", {"merge_group": {}, "push": {"branches": ["main"]}}),
        ("--cron '7 3 * * *'", {"workflow_dispatch": {}, "schedule": [{"cron": "7 3 * * *"}]}),
    ],
)
def test_triggers(project, args, on):
    assert generated(project, "workflow", *shlex.split(args))["on"] == on


def test_gitlab_gets_each_setting_in_its_own_words(project):
    settings = """
        [[overrides]]
        when.os = "linux"
        ci.runs-on = { group = "fleet", labels = "gpu" }
        ci.container = { image = "cuda:13", options = "--gpus all", entrypoint = [""] }
        ci.timeout-minutes = 20
        ci.allow-failure = true
    """
    project.matrix(settings, axes='os = ["linux", "windows"]')
    pipeline = generated(project, "gitlab", "--install", ODD, "--runs-on", "small")
    linux, windows = pipeline[f"{CELL}-linux"], pipeline[f"{CELL}-windows"]
    assert linux["tags"] == ["gpu"]
    assert linux["image"] == {"name": "cuda:13", "entrypoint": [""]}
    assert (linux["timeout"], linux["allow_failure"]) == ("20 minutes", True)
    assert windows["tags"] == ["saas-windows-medium-amd64"]
    assert not windows.keys() & {"image", "allow_failure"}
    assert "$env:ORCHESTRATOR_CELLS" in windows["script"][0]
    assert pipeline["merge"]["tags"] == ["small"]
    assert pipeline["variables"]["ORCHESTRATOR_REQUIREMENT"] == {"value": ODD, "expand": False}
    assert "$ORCHESTRATOR_INSTALL" not in str(pipeline), (
        "a project's variable would outrank --install"
    )


def test_the_migration_guide_keeps_every_row(project):
    guide = (REPOSITORY / "docs/migrating.md").read_text(encoding="utf-8")
    assert (REPOSITORY / "examples/monorepo/matrices/pr.toml").read_text() in guide
    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", guide.partition("## A hand-kept")[2], re.S))
    project.write("matrices/pr.toml", blocks["toml"])
    rows = yaml.safe_load(blocks["yaml"])["include"]
    jobs = json.loads(project.cli("ci", "github", "pr").expect(0).stdout)["include"]
    for row, job in zip(rows, jobs, strict=True):
        assert (job["axes"]["python"], job["axes"]["cuda"]) == (row["py"], row["ctk"])
        assert job["runs-on"] == row["runner"]
        assert job["allow-failure"] == row.get("experimental", False)
        shown = project.cli("show", *job["cells"]).expect(0).stdout
        assert dict(re.findall(r'^env\.(\w+) = "(.*?)"', shown, re.M)) == row.get("env", {})
        assert ("deps = " in shown) == ("numpy" in row)
        assert "numpy" not in row or f'"numpy=={row["numpy"]}"' in shown
        assert f"{job['name']}  " in blocks["console"]


@posix_only
def test_a_step_that_fails_before_an_and_ends_the_job(project):
    project.matrix('ci.before = ["false && true", "echo went on"]')
    [job] = json.loads(project.cli("ci", "github").expect(0).stdout)["include"]
    [on_gitlab] = (
        job
        for job in generated(project, "gitlab").values()
        if "script" in job and "ORCHESTRATOR_BEFORE" in job.get("variables", {})
    )
    for text in (job["before"]["step1"]["run"], on_gitlab["variables"]["ORCHESTRATOR_BEFORE"]):
        text = text["value"] if isinstance(text, dict) else text
        assert project.call("sh", "-ec", text.replace("$$", "$")).expect(1).stdout == ""


def test_check_objects_to_a_group_or_an_override_that_no_cell_has(project):
    project.write("tests/test_a.py")
    groups = 'groups.unit.paths = "tests"\ngroups.lint.command = ["true"]'
    project.matrix(
        f'tests = false\n{groups}\noverrides = [{{ when.python = "3.99", threads = 1 }}]'
    )
    said = project.cli("check").expect(2).stderr
    assert "groups.unit: can get no test, since `tests = false`" in said
    assert "applies to no cell" in said
