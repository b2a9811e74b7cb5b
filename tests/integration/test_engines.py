"""Generated pipelines on act, gitlab-ci-local and Slurm: green, red, lost and allowed to fail."""

import collections
import json
import os
import shutil
import subprocess
import sys

import pytest
import yaml
from engines import SEARCH_PATH, Act, GitLabLocal, merged_cells
from harness import CELL, PASSING, REPOSITORY, Project, exhaustive, wait_for
from slurm_cluster import CPUS, running_cluster

from orchestrator.environments.uv.tools import uv_path

ODD = 'it\'s "$HOME" ${X} `x` %j'  # no ${{ }}: act evaluates a matrix's values a second time
# The lines change folder, export a value that is full of shell syntax, and lose one job.
MATRIX = f"""
    rows = [{{ kind = "green" }}, {{ kind = "allowed" }}, {{ kind = "red" }}, {{ kind = "lost" }}]
    env.KIND = "{{kind}}"
    vars.odd = {json.dumps(ODD.replace("{", "{{"))}
    ci.before = ["cd /", 'export ODD="{{odd}}"']

    [[overrides]]
    when.kind = "allowed"
    ci.allow-failure = true

    [[overrides]]
    when.kind = "lost"
    ci.before = ["exit 9"]

    [[overrides]]
    when.kind = "green"
    ci.before = [{{ uses = "./note", with.text = "{{odd}}" }}, 'export NOTED="${{NOTE-nothing}}"']
"""
# Each step leaves a word in the file that STEPS names, unless it comes after a failure.
MATRIX += r"""
    [[overrides]]
    when.kind = "green"
    ci.before = [
      'export STEPS=$(mktemp) PATH="/first:$PATH"',
      { run = "export KEPT='{commit}'", continue-on-error = true },
      { run = 'false; echo never >> "$STEPS"', continue-on-error = true },
      { run = "exit 4", shell = "sh", continue-on-error = true },
      { run = "import os\nprint('{commit}', file=open(os.environ['STEPS'], 'a'))", shell = "python" },
      { run = 'echo "$KEPT" >> "$STEPS"', shell = "bash -eu {0}" },
    ]
"""
NOTING_ACTION = """
    inputs: { text: {} }
    runs:
      using: composite
      steps:
        - { shell: bash, env: { TEXT: "${{ inputs.text }}" }, run: 'echo "NOTE=$TEXT" >> "$GITHUB_ENV"' }
"""
TESTS = """
    import os, subprocess
    def test_kind(record_property):
        for name in ("ODD", "NOTED"):
            record_property(name, os.environ.get(name))
        assert os.environ["KIND"] == "green"
        commit = subprocess.check_output(["git", "rev-parse", "HEAD"], text=True)
        assert open(os.environ["STEPS"]).read() == commit * 2
        assert "/first" in os.environ["PATH"].split(":")[:2]
"""
KEEPING = """
    threads = 1
    env.KERNELS = "{root}/.orchestrator/kernels"
    ci = { shards = 2, cache = ["{root}/.orchestrator/kernels", "never made"] }
"""
KERNEL_TEST = """
    import os, pathlib, time
    def test_kernel(record_property):
        kernels = pathlib.Path(os.environ["KERNELS"])
        record_property("warm", kernels.exists())
        kernels.mkdir(exist_ok=True)
        (kernels / __name__).touch()
        time.sleep(1 if __name__ == "test_0" else 0)
"""
GREEN, RED = "kind=green,allowed", "kind=red,lost"
WITH_OURSELVES = os.pathsep.join([os.path.dirname(sys.executable), SEARCH_PATH])


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([uv_path(), "build", "-q", "--wheel", "-o", folder, REPOSITORY], check=True)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def cluster():
    with running_cluster() as cluster:
        yield cluster


@pytest.fixture
def inner(project, request):
    """A project in a folder of its repository, which is `project`."""
    is_on_gitlab = "gitlab" in request.node.name  # that engine loses artifacts with a space
    inner = Project(project.root / ("sub" if is_on_gitlab else "sub folder"), project.env)
    inner.matrix(MATRIX)
    inner.write("test_a.py", TESTS)
    project.write("note/action.yml", NOTING_ACTION)
    project.commit()
    return inner


@pytest.fixture
def example(project):
    ignored = shutil.ignore_patterns("dist", "build", "*.so", "*.c", ".orchestrator")
    shutil.copytree(
        REPOSITORY / "examples/monorepo", project.root, dirs_exist_ok=True, ignore=ignored
    )
    project.commit()
    return project


def verdicts(cells):
    return {name.removeprefix(f"{CELL}-"): cell["verdict"] for name, cell in cells.items()}


def assert_green_with_an_allowed_failure(cells, noted):
    assert verdicts(cells) == {"green": "passed", "allowed": "failed"}
    assert dict(cells[f"{CELL}-green"]["tests"][0]["properties"]) == {"ODD": ODD, "NOTED": noted}
    assert cells[f"{CELL}-allowed"]["tests"][0]["outcome"] == "failed"


def assert_red_with_a_lost_job(cells):
    assert verdicts(cells) == {"red": "failed", "lost": "failed"}
    assert cells[f"{CELL}-red"]["tests"][0]["outcome"] == "failed"
    assert cells[f"{CELL}-lost"]["problems"][0]["message"] == "no record of this cell"


def assert_the_example_passed(cells):
    suites = {"units": 2, "geometry": 2, "routes": 3}
    assert {name: [test["outcome"] for test in cell["tests"]] for name, cell in cells.items()} == {
        f"pr-py{python}-{suite}": ["passed"] * count
        for python in ("3.14", "3.14t")
        for suite, count in suites.items()
    }


@pytest.mark.exhaustive
def test_two_workflows_that_one_run_calls_keep_apart(project, inner, wheel):
    for name, where in (("green", GREEN), ("red", RED)):
        options = ["--where", where, "--name", f"all {name}", "--on", "workflow_call"]
        inner.cli("ci", "workflow", *options, "--out", f"../.github/workflows/{name}.yml").expect(0)
    jobs = {name: {"uses": f"./.github/workflows/{name}.yml"} for name in ("green", "red")}
    project.write(".github/workflows/ci.yml", json.dumps({"on": "push", "jobs": jobs}))
    run = Act(project, wheel)
    assert (run.results.get("all green"), run.results.get("all red")) == ("success", "failure"), (
        run.log
    )
    [green], [red] = (run.artifacts.glob(f"all-{name}-*-report-attempt1") for name in jobs)
    assert_green_with_an_allowed_failure(merged_cells(green), noted=ODD)
    assert_red_with_a_lost_job(merged_cells(red))


@pytest.mark.exhaustive
def test_gitlab_is_green_despite_an_allowed_failure(project, inner, wheel):
    child = inner.cli("ci", "gitlab", "--where", GREEN, "--install", wheel).expect(0).stdout
    run = GitLabLocal(project, child, install="a-variable-that-must-lose", folder=inner.root.name)
    assert run.code == 0, run.log
    assert_green_with_an_allowed_failure(run.cells, noted="nothing")


def test_gitlab_is_red_with_a_lost_job(project, inner, wheel):
    child = inner.cli("ci", "gitlab", "--where", RED).expect(0).stdout
    run = GitLabLocal(project, child, wheel, folder=inner.root.name)
    assert run.code == 1, run.log
    assert_red_with_a_lost_job(run.cells)


@pytest.mark.parametrize("service", ["act", exhaustive("gitlab")])
def test_the_next_pipeline_has_the_caches_and_its_shards_share_the_timings(
    project, inner, wheel, service
):
    def play():
        if service == "gitlab":
            child = inner.cli("ci", "gitlab").expect(0).stdout
            run = GitLabLocal(project, child, wheel, folder=inner.root.name)
        else:
            inner.cli("ci", "workflow", "--out", "../.github/workflows/m.yml").expect(0)
            run = Act(project, wheel)
        cell = run.cells[CELL]
        assert cell["verdict"] == "passed", run.log
        shard_of = {
            test: worker["id"].split("-")[0]
            for worker in cell["workers"]
            for test in worker["tests"]
        }
        sizes = sorted(collections.Counter(shard_of.values()).values())
        return sizes, {dict(test["properties"])["warm"] for test in cell["tests"]}

    (inner.root / "test_a.py").unlink()
    inner.matrix(KEEPING)
    for number in range(4):
        inner.write(f"test_{number}.py", KERNEL_TEST)
    project.commit()
    sizes, warm = play()
    assert (sizes, "False" in warm) == ([2, 2], True)
    assert play() == ([1, 3], {"True"})


def test_a_job_in_a_container_runs_on_the_images_own_python(project, wheel, tmp_path):
    """The engine has no containers, so a virtual environment on PATH stands in for the image."""
    image = tmp_path / "image"
    project.call(uv_path(), "venv", "--python", sys.executable, image).expect(0)
    project.call(uv_path(), "pip", "install", "--python", image, "pytest", "six").expect(0)
    enter = json.dumps([f"unset VIRTUAL_ENV; export PATH={image}/bin:$PATH"])
    settings = f'environment = "current"\nci.container = "an/image"\nci.before = {enter}'
    project.write("matrices/m.toml", settings)
    project.write("test_a.py", f"import six\ndef test_a(): assert {str(image)!r} in six.__file__")
    project.commit()
    run = GitLabLocal(project, project.cli("ci", "gitlab").expect(0).stdout, wheel)
    assert run.code == 0, run.log
    assert (run.cells["m-env"]["verdict"], run.cells["m-env"]["layer"]) == ("passed", [])


def submit(project, cluster, selection, *options, env=None):
    """Write the script and run it. Its folder has a name that Slurm would take for a pattern."""
    script, out = project.root / "submit.sh", project.new_out() / "100%j"
    project.cli("ci", "slurm", *selection, "--out", script).expect(0)
    env = {**cluster.env, "PATH": WITH_OURSELVES, **(env or {})}
    return project.call(script, "--out", out, *options, env=env, out=out / "merged")


def job_ids(result):
    pairs = map(str.split, result.stdout.splitlines())
    return {name.removeprefix(f"record-{CELL}-"): job_id for job_id, name in pairs}


@pytest.mark.exhaustive
def test_slurm_waits_and_exits_with_the_verdict(inner, cluster, wheel):
    green = submit(inner, cluster, ["--where", GREEN, "--install", wheel], "--wait").expect(0)
    assert_green_with_an_allowed_failure(merged_cells(green.out), noted="nothing")
    red = submit(inner, cluster, ["--where", RED], "--wait").expect(1)
    assert_red_with_a_lost_job(merged_cells(red.out))
    assert "FAILED" in red.stderr
    assert "merged here" not in green.stderr + red.stderr


def test_a_slurm_job_that_is_stopped_is_red_and_keeps_its_results(project, cluster):
    endings = {"cancelled": "CANCELLED", "late": "TIMEOUT", "preempted": "PREEMPTED"}
    project.matrix('env.KIND = "{kind}"\nci.timeout-minutes = 30', axes=f"kind = {list(endings)}")
    waiting = "def test_waits():\n    open(os.environ['KIND'], 'w').close()\n    time.sleep(290)"
    project.write("test_a.py", f"import os, time\n{PASSING}{waiting}")
    result = submit(project, cluster, []).expect(0)
    ids = job_ids(result)
    wait_for(lambda: all((project.root / kind).exists() for kind in endings), 250)

    assert cluster.job(ids["late"])["TimeLimit"] == "00:30:00"
    cluster.ask("scancel", ids["cancelled"])
    cluster.ask("scontrol", "update", f"JobId={ids['late']}", "EndTime=now+2")
    wait_for(lambda: cluster.ask("sh", "-c", f"sleep 1; squeue -h -j {ids['late']}") == "")
    cluster.ask("sbatch", "-p", "urgent", "-c", str(CPUS), "-o", os.devnull, "--wrap", "true")
    cluster.wait_until_idle()

    assert {kind: cluster.job(ids[kind])["JobState"] for kind in endings} == endings
    assert cluster.job(ids["merge"])["ExitCode"] == "1:0"
    cells = merged_cells(result.out)
    assert verdicts(cells) == dict.fromkeys(endings, "failed")
    assert [cell["tests"][0]["outcome"] for cell in cells.values()] == ["passed"] * 3


def test_a_slurm_job_gets_its_gpu_and_needs_no_network(fake_gpu_project, cluster):
    project = fake_gpu_project
    project.matrix('gpus = 1\nci.runs-on = "gpu"')
    test = "assert os.environ['SLURM_JOB_GPUS'] and not os.path.exists('wheels')"
    project.write("test_a.py", f"import os\ndef test_in_a_copy_with_a_gpu(): {test}")
    project.cli("download", "wheels").expect(0)
    offline = {"UV_OFFLINE": "1", "UV_CACHE_DIR": str(project.new_out())}
    offline["SBATCH_GRES"] = "gpu:1"
    options = ["--wait", "--", "--gres", "gpu:1", "--comment=kept", "-G1", "--cpus-per-gpu=2"]
    result = submit(
        project, cluster, ["--wheels", "wheels", "--copy"], *options, env=offline
    ).expect(0)
    merge = cluster.job((result.out.parent / "merge.id").read_text().strip())
    assert (
        merge["Comment"],
        "gpu" in str(merge.values()).replace(str(project.root.parent), ""),
    ) == ("kept", False)
    assert result.cell["workers"][0]["gpus"]
    assert cluster.job(*job_ids(result).values())["Partition"] == "gpu"


def test_slurm_never_waits_for_a_job_that_cannot_start(inner, cluster):
    inner.write("matrices/z.toml", 'axes.python = "3.14"\nci.runs-on = "nowhere"')
    refused = submit(inner, cluster, [f"{CELL}-green", "z"], "--", "--hold").expect(3)
    assert "Slurm refused record-z-py3.14" in refused.stderr
    assert cluster.job(job_ids(refused)["green"])["JobState"] == "CANCELLED"

    build = cluster.ask("sbatch", "--parsable", "-o", os.devnull, "--wrap", "false")
    after = f"--dependency=afterok:{build}"
    result = submit(inner, cluster, [f"{CELL}-green"], "--wait", "--", after).expect(1)
    assert result.problems == "no record of this cell"


@pytest.mark.parametrize(("ending", "code"), [("lost merge", 1), ("signal", 130)])
def test_a_wait_that_is_cut_short_cancels_the_jobs_and_is_not_green(inner, cluster, ending, code):
    inner.cli("ci", "slurm", f"{CELL}-green", "--out", "submit.sh").expect(0)
    env = {**inner.env, **cluster.env, "PATH": WITH_OURSELVES}
    command = ["./submit.sh", "--wait", "--", "--hold"]
    with subprocess.Popen(command, cwd=inner.root, env=env, stdout=subprocess.PIPE) as script:
        job = script.stdout.readline().split()[0].decode()
        merge = wait_for(lambda: cluster.ask("squeue", "-ho%i", f"--name=merge {CELL}-green"))
        if ending == "signal":
            script.terminate()
            script.wait()
        cluster.ask("scancel", merge)
    assert (script.returncode, cluster.job(job)["JobState"]) == (code, "CANCELLED")


def test_the_example_on_act(example, wheel):
    caller = (example.root / ".github/workflows/ci.yml").read_text()
    [command] = [line.split()[2:] for line in caller.splitlines() if "# orchestrator" in line]
    example.cli(*command).expect(0)
    run = Act(example, wheel)
    assert run.results.get("merge (pr)") == "success", run.log
    assert len(list(run.artifacts.glob("*record-*"))) == 2
    assert_the_example_passed(run.cells)


def test_the_example_on_gitlab(example, wheel):
    parent = yaml.safe_load((example.root / ".gitlab-ci.yml").read_text())
    env = {"PATH": SEARCH_PATH, "ORCHESTRATOR_INSTALL": str(wheel)}
    example.call("sh", "-ec", *parent["generate"]["script"], env=env).expect(0)
    child = (example.root / "child.yml").read_text()
    run = GitLabLocal(example, child, wheel, {"wheels": parent["wheels"]})
    assert run.code == 0, run.log
    assert_the_example_passed(run.cells)


def test_the_example_on_slurm(example, cluster):
    env = {**cluster.env, "PATH": WITH_OURSELVES}
    build = (
        example.call("sbatch", "--parsable", "build-wheels.sh", env=env).expect(0).stdout.strip()
    )
    result = submit(
        example, cluster, ["pr", "--copy"], "--wait", "--", f"--dependency=afterok:{build}"
    )
    assert_the_example_passed(merged_cells(result.expect(0).out))
    assert result.record["source"] == {"commit": example.git("rev-parse", "HEAD"), "dirty": False}
    assert not list(example.root.glob("packages/**/*.so"))
    assert not (result.out.parent / "copies").exists()
