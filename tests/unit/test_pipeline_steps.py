"""What each service gets of a monorepo's matrix: downloads, steps, containers and names."""

import json
import os
import shutil
import subprocess
import textwrap

import pytest
import yaml
from harness import posix_only
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.cli.main import main
from orchestrator.matrix.model import Ci
from orchestrator.pipelines.commands import PROVIDE_GIT
from orchestrator.pipelines.github import key_of, slots_for

ONE_CELL = 'axes.python = "3.14"\n'


@pytest.fixture
def ci(tmp_path, monkeypatch, capsys):
    """Write a matrix, and run `ci` in this process. Gives the output, or with `code` the errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("ORCHESTRATOR_SLOTS", raising=False)
    (tmp_path / "matrices").mkdir()

    def ci(text, *args, name="m", code=0):
        (tmp_path / f"matrices/{name}.toml").write_text(textwrap.dedent(text), encoding="utf-8")
        found, (output, errors) = main(["ci", *args]), capsys.readouterr()
        assert found == code, errors
        return errors if code else output

    return ci


@pytest.fixture
def jobs(ci):
    return lambda text: json.loads(ci(text, "github"))["include"]


def test_64_rows_of_four_suites_are_64_jobs(jobs):
    rows = [f'{{ python = "3.14", gpu = "g{number}" }}' for number in range(62)]
    rows += [f'{{ python = "3.14", id = "{name}", vars.mode = "{name}" }}' for name in "ab"]
    found = jobs(f"""
        rows = [{", ".join(rows)}]
        axes.suite = ["w", "x", "y", "z"]
        ci.batch = "suite"
        overrides = [{{ when.suite = "x", gpus = 1, setup.run = "make" }}]""")
    assert [len(job["cells"]) for job in found] == [4] * 64
    assert [job["name"] for job in found[-3:]] == ["m-py3.14-g61", "m-a", "m-b"]
    assert found[-1]["vars"] == {"mode": "b"}


def test_a_job_has_the_vars_that_its_cells_share(jobs):
    [job] = jobs("""
        axes = { python = "3.14", cuda = "13", suite = ["a", "b"] }
        ci.batch = "suite"
        [vars]
        tag = "cu{cuda_major} {{x}} $HOME"
        token = "{env:TOKEN}"
        folder = "tests/{suite}"
        minor = "{cuda_minor}"
    """)
    assert job["vars"] == {"tag": "cu13 {x} $HOME", "token": "{env:TOKEN}"}


@pytest.mark.parametrize(
    ("gpus", "container", "expected"),
    [
        (0, '"cuda"', "cuda"),
        (1, '"cuda"', {"options": "--gpus all"}),
        (1, '{ image = "cuda", options = "-u root" }', {"options": "-u root --gpus all"}),
        (1, '{ image = "cuda", options = "--gpus=2" }', {"options": "--gpus=2"}),
        (
            1,
            '{ image = "cuda", env.NVIDIA_VISIBLE_DEVICES = "{env:NVIDIA_VISIBLE_DEVICES}" }',
            {"options": "--env NVIDIA_VISIBLE_DEVICES"},
        ),
        (0, '{ image = "cuda", entrypoint = [""], pull_policy = "always" }', {}),
        (
            1,
            '{ image = "cuda", env.NVIDIA_VISIBLE_DEVICES = "0" }',
            {"env": {"NVIDIA_VISIBLE_DEVICES": "0"}},
        ),
    ],
)
def test_a_container_on_github_gets_gpus_and_no_key_of_gitlab(jobs, gpus, container, expected):
    [job] = jobs(
        f'{ONE_CELL}groups.a = {{ paths = "a", gpus = {gpus} }}\nci.container = {container}'
    )
    assert job["container"] == (expected if expected == "cuda" else {"image": "cuda", **expected})


@posix_only
@pytest.mark.parametrize("apt_works", [True, False])
def test_an_image_without_git_gets_it_or_a_message(tmp_path, apt_works):
    apt = tmp_path / "apt-get"
    apt.write_text(f'#!/bin/sh\necho "apt-get $*"\nexit {0 if apt_works else 100}\n')
    apt.chmod(0o755)
    command = ["/bin/sh", "-ec", PROVIDE_GIT]
    options = {"cwd": tmp_path, "text": True, "stderr": subprocess.DEVNULL}
    output = subprocess.check_output(command, env={"PATH": str(tmp_path)}, **options)
    assert ("recommends git" in output, "add git" in output) == (apt_works, not apt_works)
    with_git = f"{tmp_path}{os.pathsep}{os.path.dirname(shutil.which('git'))}"
    assert subprocess.check_output(command, env={"PATH": with_git}, **options) == ""


def test_git_comes_before_the_checkout_and_only_hosted_runners_upload_a_cache(ci):
    text = ONE_CELL + 'ci.container = "cuda"'
    git, checkout, uv, *_ = yaml.safe_load(ci(text, "workflow"))["jobs"]["test"]["steps"]
    assert (git["run"], checkout["uses"].partition("@")[0]) == (PROVIDE_GIT, "actions/checkout")
    assert uv["with"]["enable-cache"] == "auto"
    assert yaml.safe_load(ci(text, "gitlab"))["m-py3.14"]["before_script"][0] == PROVIDE_GIT


@posix_only
def test_an_exported_path_outlasts_the_one_that_github_builds_for_a_container(ci, tmp_path):
    steps = yaml.safe_load(ci(ONE_CELL + 'ci.before = "true"', "workflow"))["jobs"]["test"]["steps"]
    [script] = [step["run"] for step in steps if step.get("name") == "Prepare the machine"]
    added, image = tmp_path / "added", ["/usr/bin", "/bin"]
    added.write_text("/tool\n")
    env = {"PATH": ":".join(["/tool", *image]), "GITHUB_PATH": added, "GITHUB_ENV": os.devnull}
    env["ORCHESTRATOR_BEFORE"] = 'export PATH="/a b:$PATH:/z"'
    subprocess.run(["bash", "-eo", "pipefail", "-c", script], env=env, check=True)
    # As the runner does: the last line first, each folder once, and then the image's own.
    path = dict.fromkeys([*reversed(added.read_text().splitlines()), *image])
    assert list(path) == ["/a b", "/tool", *image, "/z"]


def test_the_commit_is_filled_in_when_a_pipeline_runs_and_other_text_stays(ci, jobs, monkeypatch):
    text = f"""{ONE_CELL}
        vars.wheel = "wheel-{{commit}}"
        [ci]
        download = {{ pattern = "{{wheel}}", job = "build" }}
        container = "${{{{REGISTRY}}}}/image:{{commit}}"
        before = "echo {{commit}} {{{{commit}}}} ${{commit}} '${{{{{{{{ a.b }}}}'"
    """
    monkeypatch.setenv("GITHUB_SHA", "abc123")
    [job] = jobs(text)
    assert job["download"][0]["pattern"] == job["vars"]["wheel"] == "wheel-abc123"
    assert job["container"] == "${REGISTRY}/image:abc123"
    assert job["before"]["step1"]["run"] == "echo abc123 {commit} ${commit} '${{ a.b }}'"
    assert not any("abc123" in ci(text, kind) for kind in ("workflow", "gitlab", "slurm"))
    image = yaml.safe_load(ci(text, "gitlab"))["m-py3.14"]["image"]
    assert image == "${REGISTRY}/image:${CI_COMMIT_SHA}"
    assert jobs(f'vars.commit = "own"\n{text}')[0]["vars"]["wheel"] == "wheel-own"
    monkeypatch.delenv("GITHUB_SHA")
    assert "in a git checkout" in ci(text, "github", code=2)


STEPS = st.sampled_from(
    [
        *({"run": "a"}, {"run": "b"}, {"run": "a", "shell": "pwsh"}),
        *({"uses": "x"}, {"uses": "y"}, {"uses": "y", "with": {"k": "v"}}),
        *({"run": "a", "continue-on-error": True}, {"uses": "x", "continue-on-error": True}),
    ]
)


@given(st.lists(st.lists(STEPS, max_size=5), max_size=4))
def test_each_job_gets_its_own_steps_in_its_own_order(lists):
    settings = [Ci(before=tuple(steps)) for steps in lists]
    slots = slots_for(settings)
    for one in settings:
        filled, played = slots.filled_by(one), []
        for position, slot in enumerate(slots.before, 1):
            if step := filled.get(key_of(position)):
                assert (slot.action, slot.inputs) == (
                    step.get("uses", ""),
                    (*step.get("with", ()),),
                )
                assert slot.shell == step.get("shell", "")
                assert slot.may_fail == ("continue-on-error" in step)
                lines = step.get("run", "").splitlines()
                played += [{**step, "run": line} for line in lines] or [step]
        assert played == list(one.before)


def test_a_workflow_holds_no_text_of_a_step_and_knows_when_it_lacks_one(ci, tmp_path, monkeypatch):
    def matrix(text):
        steps = f'["echo {text}", {{ uses = "a/b@v1", with.k = "{text}" }}]'
        return f'{ONE_CELL}ci = {{ before = {steps}, download.pattern = "{text}" }}'

    workflow = ci(matrix("one"), "workflow")
    assert workflow == ci(matrix("two"), "workflow")
    for name, value in yaml.safe_load(workflow)["jobs"]["plan"]["steps"][-1]["env"].items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("GITHUB_OUTPUT", str(tmp_path / "output"))
    ci(matrix("two"), "github", "--github-output")
    assert os.environ["ORCHESTRATOR_SLOTS"] == "slots-8d0e3a28", "released workflows have this one"
    for old, new in (
        ("@v1", "@v2"),
        ("uses", "continue-on-error = true, uses"),
        ("before", 'cache = "a", before'),
    ):
        changed = matrix("two").replace(old, new)
        assert "write it again" in ci(changed, "github", "--github-output", code=2)


def test_each_workflow_has_a_check_of_its_own_and_keeps_it(ci, tmp_path):
    def written(file, *args):
        ci(ONE_CELL, "workflow", *args, "--out", file)
        ci(ONE_CELL, "workflow", *args, "--check", file)
        return yaml.safe_load((tmp_path / file).read_text())["jobs"]["merge"]["name"]

    assert written("a.yml", "m") == "merge (m)"
    assert written("b.yml", "m", "--cron", "0 0 * * *") == "merge (m) 2"
    assert written("c.yml", "--where", "python=3.14") == "merge (python=3.14)"
    assert written("c.yml", "--name", "all") == written("c.yml") == "all"
    assert written("a.yml", "m*") == "merge (m)"

    (tmp_path / "old.yml").write_text("# Generated\n#   orchestrator ci workflow m\n\njobs: {}\n")
    assert "--name merge --out old.yml" in ci(
        ONE_CELL, "workflow", "m", "--check", "old.yml", code=1
    )
    assert written("old.yml", "m") == "merge"


def test_a_called_workflow_declares_its_secrets_and_cannot_cancel_its_caller(ci):
    args = ["workflow", "--on", "workflow_call", "--secret", "KEY", "--secret", "GITHUB_TOKEN"]
    called = yaml.safe_load(ci(ONE_CELL, *args))
    assert called["on"] == {"workflow_call": {"secrets": {"KEY": {"required": False}}}}
    assert "concurrency" not in called
    plain, both = (yaml.safe_load(ci(ONE_CELL, *one, "--on", "push")) for one in (args[:1], args))
    assert plain["concurrency"]["group"] != both["concurrency"]["group"]


@pytest.mark.parametrize(
    "name", ["merge", "timings", "default", "image", "variables", "stages", "pages"]
)
def test_no_job_takes_a_name_that_gitlab_reserves(ci, name):
    text = 'axes.python = ["3.12", "3.14"]\nci.batch = "python"'
    pipeline = yaml.safe_load(ci(text, "gitlab", name=name))
    stages = {key: job["stage"] for key, job in pipeline.items() if "script" in job}
    assert stages == {f"{name}-2": "test", "timings": "timings", "merge": "merge"}


def test_gitlab_fetches_from_the_parents_jobs(ci):
    downloads = '[{ pattern = "a" }, { pattern = "b-*", job = "b" }, { pattern = "c", job = "b" }]'
    job = yaml.safe_load(ci(f"{ONE_CELL}ci.download = {downloads}", "gitlab"))["m-py3.14"]
    parents = [{"pipeline": "$PARENT_PIPELINE_ID", "job": name} for name in "ab"]
    assert job["needs"] == [{"job": "timings"}, *parents]


def test_a_slurm_job_asks_for_what_its_selected_groups_need(ci):
    text = f"""{ONE_CELL}
        groups.pair = {{ paths = "pair", gpus = 2 }}
        ci = {{ runs-on = ["a100", "h100"], timeout-minutes = 90, shards = 2 }}"""
    lines = [line for line in ci(text, "slurm").splitlines() if line.startswith("submit ")]
    options = "--partition=a100,h100 --gres=gpu:2 --time=90"
    assert [options in line for line in lines] == [True, True]
    assert "--gres=gpu" not in ci(text, "slurm", "m-py3.14-parallel")


@pytest.mark.parametrize(
    ("kind", "text", "message"),
    [
        ("gitlab", 'ci.download.pattern = "wheels-*"', 'add job = "NAME"'),
        (
            "gitlab",
            "".join(f"[[ci.download]]\npattern = {n}\n" for n in range(6)),
            "5 jobs at most",
        ),
        ("github", 'ci.download = { pattern = "a", path = "/opt" }', "from the project's root"),
        ("github", 'ci.container = { image = "a", option = "x" }', "did you mean 'options'"),
        ("github", 'ci.before = { uses = "./a", with.k = "{env:K}" }', "has no value before"),
        ("github", 'ci.download.pattern = "a-${{ github.sha }}"', "here; write {commit}"),
        ("gitlab", 'ci.before = "echo ${{secrets.A}}"', "ci.before.run: ${{secrets.A}} is not"),
        ("slurm", 'vars.a = "${{ matrix.b }}"\nci.runs-on = "{a}"', "write an axis or a var"),
        ("github", 'env.A = "{commit}"', "only under [ci]"),
        ("github", 'ci.before.uses = "./a/{commit}"', "remove {commit}"),
        ("gitlab", 'ci.download.pattern = "a-{commit}"', 'add job = "NAME"'),
        ("github", 'ci.container = { image = "a", env.A = "{env:B}" }', "under its own name"),
        ("github", 'ci.before = { uses = "./a", shell = "sh" }', "`shell` is for `run`"),
        ("github", 'ci.before = { run = "a", shell = "zsh" }', '"bash -el {0}"'),
        ("github", 'vars.a = "b c"\nci.before = { run = "{a}", shell = "pwsh" }', "export it"),
        ("gitlab", 'axes.os = "windows"\nci.before = { run = "a", shell = "sh" }', "PowerShell"),
        ("gitlab", 'ci.cache = "~/.cupy"', "outside the checkout"),
        ("github", 'ci.cache = "$HOME/*"', "name a folder, without"),
        ("github", 'ci.cache = "{root}/.orchestrator/"', "an earlier run's results"),
        ("github", 'ci = { cache = "a", download = { pattern = "b", path = "a/c" } }', "fetches"),
        ("gitlab", 'ci.before = { run = "a", shell = "{root}/sh {0}" }', "has no value before"),
        ("github", 'ci.runs-on = "{out}"', "has no value before"),
        ("slurm", 'axes.os = ["linux", "windows"]', "add --where os=linux"),
        ("slurm", 'ci.runs-on.group = "fleet"', "names no partition"),
    ],
)
def test_what_a_service_cannot_do_is_refused(ci, kind, text, message):
    assert message in ci(ONE_CELL + text, kind, code=2)


def test_a_shell_lines_own_variables_may_have_the_names_of_placeholders(jobs):
    [job] = jobs(ONE_CELL + 'ci.before = "echo ${out} ${cell} ${commit} {{out}}"')
    assert job["before"]["step1"]["run"] == "echo ${out} ${cell} ${commit} {out}"


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_cache_may_hold_no_source(ci, tmp_path):
    for name in ("kernels/add.cu", "built/.gitkeep"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).touch()
    subprocess.run("git init -q && git add .", shell=True, check=True)
    ci(ONE_CELL + 'ci.cache = ["built", "~/.cupy", "/opt/cache"]', "github")
    assert "old copy over kernels/add.cu" in ci(ONE_CELL + 'ci.cache = "kernels"', "github", code=2)
    assert main(["check"]) == 2
