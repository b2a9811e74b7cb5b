import json
import subprocess
import sys

import pytest
from harness import CELL, NOXFILE, PYTHON, REPOSITORY, exhaustive

from orchestrator.environments.uv.tools import uv_path

NOTING = (
    "import os\ndef test_{0}(): print(os.environ['KIND'], '{0}', file=open('ran', 'a'), flush=True)"
)
EVERYTHING = ["a ipc", "a rest", "b ipc", "b rest"]


@pytest.fixture
def project(project):
    settings = 'description = "All of it"\nthreads = 1\nenv.KIND = "{kind}"\ngroups.ipc.paths = "test_ipc.py"'
    project.matrix(settings, axes='kind = ["a", "b"]')
    project.write(
        "noxfile.py", f"import nox\n{NOXFILE}@nox.session(python=False)\ndef own(session): pass"
    )
    for name in ("ipc", "rest"):
        project.write(f"test_{name}.py", NOTING.format(name))
    return project


def ran(project):
    path = project.root / "ran"
    lines = sorted(path.read_text().splitlines()) if path.exists() else []
    path.unlink(missing_ok=True)
    return lines


def test_sessions_are_listed_beside_the_users_own_and_none_is_a_default(project):
    assert [one["session"] for one in json.loads(project.nox("-l", "--json").stdout)] == ["own"]
    listed = json.loads(project.nox("-l", "--json", "-k", "m").expect(0).stdout)
    assert [one["session"] for one in listed[:4]] == [
        "m",
        f"{CELL}-a",
        f"{CELL}-a-ipc",
        f"{CELL}-a-parallel",
    ]
    assert (listed[0]["description"], listed[1]["tags"]) == ("All of it", [f"py{PYTHON}", "a"])


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        (["-s", "m"], EVERYTHING),
        (["-s", f"{CELL}-b-ipc"], ["b ipc"]),
        (["-t", "a"], ["a ipc", "a rest"]),
        (["-k", "m"], EVERYTHING),
        (["-s", f"{CELL}-a-ipc", f"{CELL}-a", "m", "m"], EVERYTHING),
        (["-j2", "-s", f"{CELL}-a-ipc", f"{CELL}-a", "m"], EVERYTHING),
        (["-s", "m", "--install-only"], []),
        (["-s", "m", "--", "-k", "rest", "--where", "kind=b", "-j", "1"], ["b rest"]),
        (["-s", "m", "--", "--group", "ipc", "--", "--ignore", "test_rest.py"], ["a ipc", "b ipc"]),
    ],
)
def test_selections_run_each_test_once(project, args, expected):
    project.nox(*args).expect(0)
    assert ran(project) == expected


def test_sessions_keep_their_reports_apart_and_fail_as_nox_does(project):
    project.write("test_bad.py", "import os\ndef test_bad(): assert os.environ['KIND'] == 'a'")
    result = project.nox("-t", f"py{PYTHON}", "--", "--out", "out").expect(1)
    assert f"nox -s {CELL}-b -- --test=test_bad.py::test_bad" in result.stderr
    reports = sorted((project.root / "out").glob("*/report.json"))
    assert [json.loads(path.read_text())["verdict"] for path in reports] == ["passed", "failed"]


def test_a_name_that_only_parses_alike_does_not_run(project):
    rows = [
        f'{{ python = "{PYTHON}", id = "{name}", env.KIND = "{name}" }}' for name in ("3.1", "3.10")
    ]
    project.write("matrices/m.toml", f"threads = 1\ninclude = [{', '.join(rows)}]")
    project.nox("-s", "m-3.1").expect(0)
    assert ran(project) == ["3.1 ipc", "3.1 rest"]


@pytest.mark.parametrize("before", [True, False])
def test_a_clash_with_the_users_session_is_an_error(project, before):
    own = "import nox\n@nox.session\ndef m(session): pass\n"
    project.write("noxfile.py", own + NOXFILE if before else NOXFILE + own)
    result = project.nox("-l").expect(2)
    assert "two sessions are named 'm'" in result.stderr
    assert "Traceback" not in result.stderr


def test_partial_is_never_called_a_success(project):
    project.matrix(
        'missing-gpu = "skip"\nenv.KIND = "a"\nthreads = 1\ngroups.ipc = { paths = "test_ipc.py", gpus = 1 }'
    )
    project.write("test_ipc.py", "raise SystemExit('this needs a driver to import')")
    no_gpu = {"CUDA_VISIBLE_DEVICES": ""}
    said = project.nox("-s", "m", env=no_gpu).expect(0).stderr
    assert ("PARTIAL" in said, "PASSED" in said, "success" in said) == (True, False, False)
    assert ran(project) == ["a rest"]
    result = project.run("--missing-gpu", "fail", env=no_gpu).expect(3)
    assert "CUDA_VISIBLE_DEVICES is empty" in result.problems
    assert ran(project) == []


@pytest.mark.parametrize("source", ["wheel", exhaustive("git")])
def test_installed_elsewhere_it_runs_a_matrix_of_three_lines(project, tmp_path, source):
    def uv(*args):
        subprocess.run([uv_path(), "--quiet", *args], check=True)

    if source == "wheel":
        uv("build", "--wheel", "--out-dir", tmp_path / "dist", REPOSITORY)
        [requirement] = (tmp_path / "dist").glob("*.whl")
    elif (REPOSITORY / ".git").exists():
        requirement = f"git+{REPOSITORY.as_uri()}"
    else:
        pytest.skip("not a git checkout")
    uv("venv", "--python", sys.executable, tmp_path / "host")
    uv("pip", "install", "--python", tmp_path / "host", requirement)
    project.write("noxfile.py", NOXFILE)
    project.write("matrices/m.toml", f'env.KIND = "a"\n[axes]\npython = ["{PYTHON}"]')
    project.call(next((tmp_path / "host").glob("*/nox*")), "-s", "m").expect(0)
    assert set(ran(project)) == {"a ipc", "a rest"}


def test_a_cell_for_another_machine_fails_only_if_it_is_named(project):
    project.matrix(
        'env.KIND = "a"\nthreads = 1', axes=f'[[include]]\npython = "{PYTHON}"\narch = "ppc64le"'
    )
    project.nox("-t", f"py{PYTHON}").expect(0)
    assert ran(project) == ["a ipc", "a rest"]
    assert "this cell is for ppc64le" in project.nox("-s", "m", f"{CELL}-ppc64le").expect(1).stderr
    project.nox("-t", "ppc64le").expect(1)
    project.nox("-s", "own", f"{CELL}-ppc64le-{PYTHON}").expect(1)


@pytest.mark.parametrize("order", [("publish", "m"), ("m", "publish")])
def test_a_session_that_requires_a_red_cell_does_not_run(project, order):
    needy = f"@nox.session(python=False, requires=['{CELL}-a'])\ndef publish(s): open('out', 'w')"
    project.write("noxfile.py", f"import nox\n{NOXFILE}{needy}")
    project.write("test_bad.py", "def test_bad(): assert 0")
    project.nox("-s", *order).expect(1)
    assert not (project.root / "out").exists()


def test_a_rows_id_is_a_tag(project):
    rows = f'[[rows]]\nid = "oldest"\nn = "1"\n[[include]]\nid = "extra"\npython = "{PYTHON}"'
    project.matrix(axes=rows)
    listed = json.loads(project.nox("-l", "--json", "-t", "oldest", "extra").expect(0).stdout)
    assert [entry["tags"][-1] for entry in listed] == ["oldest", "extra"]


MISTAKES = {"threds = 1": "threds: unknown key", 'tests = ["a': "not valid TOML"}


@pytest.fixture(params=MISTAKES)
def mistake(project, request):
    """Adds the matrix `bad` with a mistake, which hides its cells or does not."""
    project.matrix(request.param, python=[PYTHON, "3.99"], name="bad", axes='suite = ["graphs"]')
    own = "@nox.session(python=False, tags=['style', 'graphs'])\ndef lint(session): print('linted')"
    project.write("noxfile.py", f"import nox\n{NOXFILE}{own}")
    return MISTAKES[request.param]


def test_a_mistake_in_a_matrix_stops_no_other_session(project, mistake):
    for args in ("-s lint", "-t style", "-k lint", ""):
        assert project.nox(*args.split()).expect(0).stdout == "linted\n"
    project.nox("-s", f"{CELL}-b-ipc").expect(0)
    assert ran(project) == ["b ipc"]
    listed = project.nox("-l", "--json", "-t", "graphs").expect(0)
    assert {"bad", "lint"} <= {entry["name"] for entry in json.loads(listed.stdout)}
    assert mistake in listed.stderr


@pytest.mark.parametrize(
    "args",
    [
        ["-s", "bad"],
        ["-s", "bad-py3.99-graphs-parallel"],
        ["-t", "graphs"],
        ["-j2", "-t", "style", "py3.99"],
        ["-k", "graphs and not style or lint"],
        ["-k", "bad", "-p", "3.99"],
    ],
)
def test_a_selection_that_may_reach_a_matrix_with_a_mistake_fails(project, mistake, args):
    result = project.nox(*args)
    assert result.code in (1, 3)
    assert mistake in result.stderr
    assert "Traceback" not in result.stderr + result.stdout
