"""Cells in an environment that exists, and a run with no matrix at all."""

import json
import os
import shlex
import subprocess
import sys

import pytest
from harness import FREE_THREADED, PASSING, PYTHON, WINDOWS, posix_only
from packages import pyproject

from orchestrator.environments.uv.tools import uv_path

BIN = "Scripts" if WINDOWS else "bin"
OFFLINE = {"UV_OFFLINE": "1", "UV_CACHE_DIR": os.devnull}
SAYS_WHERE = """
    import sys, six
    def test_where(record_property):
        record_property("prefix", sys.prefix)
        record_property("six", six.__version__)
"""


def venv(folder, *packages):
    subprocess.run([uv_path(), "venv", "-q", "--python", sys.executable, folder], check=True)
    install(folder, *packages)
    return folder


def install(folder, *packages):
    subprocess.run([uv_path(), "pip", "install", "-q", "--python", folder, *packages], check=True)


def state_of(folder):
    kept = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {path: path.stat().st_mtime_ns for path in kept}


def said(result):
    return dict(result.tests["test_where"]["properties"])


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    """An environment of the user's, which no test may change."""
    folder = venv(tmp_path_factory.mktemp("theirs") / "a venv", "pytest", "six==1.16.0")
    before = state_of(folder)
    yield folder
    assert state_of(folder) == before


def use(project, environment, more=""):
    value = json.dumps(environment if isinstance(environment, list) else str(environment))
    project.write("matrices/m.toml", f"environment = {value}\n{more}")


def test_with_nothing_to_add_it_runs_as_it_is_with_no_network_and_no_cache(project, theirs):
    use(project, theirs, 'deps = ["six>=1.10"]')
    project.write("test_a.py", SAYS_WHERE)
    result = project.run(env=OFFLINE).expect(0)
    assert said(result) == {"prefix": str(theirs), "six": "1.16.0"}
    assert (result.cell["id"], result.cell["layer"]) == ("m-env", [])
    assert result.cell["packages"]["six"] == "1.16.0"
    for command in (["check"], ["list"], ["show", "m"], ["doctor"], ["lock"], ["clean"]):
        project.cli(*command).expect(0)
    assert json.loads(project.cli("ci", "github").expect(0).stdout)["include"]


def test_what_the_cell_adds_goes_into_a_layer_and_the_rest_stays_below(project, theirs):
    use(project, theirs, 'deps = ["six==1.17.0", "pytest-timeout"]\nthreads = 2')
    project.write("test_a.py", SAYS_WHERE)
    result = project.run().expect(0)
    assert result.cell["layer"] == ["pytest-run-parallel", "pytest-timeout", "six"]
    assert (said(result)["six"], result.tests["test_where"]["threads"]) == ("1.17.0", 2)
    if not WINDOWS:
        project.cli("exec", "m", "--", "pytest", "--timeout=60").expect(0)
    again = project.reporting("repro", result.out, "m-env").expect(0)
    assert again.cell["packages"] == result.cell["packages"]
    assert "differs: nothing" in again.stderr


@pytest.mark.exhaustive
@pytest.mark.older_tools
def test_an_old_pytest_is_replaced_above_and_a_change_below_is_noticed(project, tmp_path):
    old = venv(tmp_path / "old", "pytest==7.4.4", "six==1.15.0")
    use(project, old / BIN / ("python.exe" if WINDOWS else "python"))
    project.write("test_a.py", SAYS_WHERE + "        assert six.__version__ == '1.16.0'")
    red = project.run().expect(1)
    assert "pytest" in red.cell["layer"] and "pluggy" not in red.cell["layer"]
    install(old, "six==1.16.0")
    again = project.reporting("repro", red.out).expect(0)
    assert "differs: six was 1.15.0; here it is 1.16.0" in again.stderr
    green = project.run().expect(0)
    assert "1.15.0" in project.cli("diff", red.out, green.out).stdout
    found = project.cli("triage", "--json", red.out)
    assert json.loads(found.stdout)[0]["test"] == "test_a.py::test_where"


def test_the_package_is_built_against_what_is_there(project, theirs):
    use(project, theirs, 'package = "wheel"')
    project.write(
        "pyproject.toml", '[project]\nname = "demo"\nversion = "1"\ndependencies = ["six"]'
    )
    project.write("src/demo/__init__.py")
    project.write(
        "setup.py",
        "import setuptools, six\nopen('src/demo/built.py', 'w').write(f'SIX = {six.__version__!r}')\nsetuptools.setup()",
    )
    project.write(
        "tests/test_a.py", "from demo.built import SIX\ndef test_a(): assert SIX == '1.16.0'"
    )
    assert project.run().expect(0).cell["layer"] == ["demo"]


def test_the_environments_own_copy_of_the_package_never_passes_for_the_cells(project, tmp_path):
    project.write(
        "pyproject.toml",
        '[project]\nname = "demo"\nversion = "1"\n[tool.setuptools]\npackages = ["demo"]',
    )
    project.write("demo/__init__.py", "AGE = 'old'")
    stale = venv(tmp_path / "stale", "pytest", project.root)
    project.write("demo/__init__.py", "AGE = 'new'")
    project.write("tests/test_a.py", "import demo\ndef test_a(): assert demo.AGE == 'old'")
    use(project, stale)
    assert project.run().expect(0).cell["layer"] == []
    use(project, stale, 'package = "editable"')
    assert "the environment has its own demo" in project.run().expect(3).problems
    use(project, stale, 'package = "wheel"')
    assert project.run().expect(1).outcomes == {"test_a": "failed"}


def test_the_source_folder_of_a_replaced_editable_install_is_out_of_sight(project, tmp_path):
    project.write("pyproject.toml", pyproject("demo"))
    project.write("src/demo.py")
    project.write("src/not_in_the_wheel.py")
    project.write("tests/test_a.py", "def test_a(): import demo, not_in_the_wheel")
    use(
        project,
        venv(tmp_path / "below", "pytest", f"--editable={project.root}"),
        "package = 'wheel'",
    )
    assert "not_in_the_wheel" in project.run().expect(1).tests["test_a"]["message"]


@pytest.mark.exhaustive
def test_a_newer_release_in_a_layer_may_lack_a_module_of_the_old(project, tmp_path):
    use(project, venv(tmp_path / "below", "pytest", "setuptools<80"), 'deps = ["setuptools>=82"]')
    project.write("test_a.py", PASSING)
    assert "setuptools" in project.run().expect(0).cell["layer"]


@pytest.mark.exhaustive
def test_tests_that_are_installed_below_keep_their_ids_in_a_layer(project, tmp_path):
    below = venv(tmp_path / "below", "pytest")
    [site] = below.glob("**/site-packages")
    project.write(site / "shipped/__init__.py")
    project.write(site / "shipped/test_a.py", PASSING)
    use(project, below, 'deps = ["six"]\npytest-args = ["--pyargs", "shipped"]')
    assert project.run().expect(0).cell["tests"][0]["id"] == "shipped/test_a.py::test_ok"


def test_a_copy_from_the_index_does_not_stand_in_for_a_workspace_member(project, theirs):
    use(project, theirs, 'package = "none"\ndeps = ["six"]')
    workspace = '[tool.uv.workspace]\nmembers = ["libs/*"]'
    project.write("pyproject.toml", f'[project]\nname = "demo"\nversion = "1"\n{workspace}')
    project.write("libs/six/pyproject.toml", '[project]\nname = "six"\nversion = "1.16.0"')
    project.write("libs/six/src/six.py", "OURS = True")
    project.write("test_a.py", "import six\ndef test_a(): assert six.OURS")
    project.run().expect(0)


def test_setup_installs_into_the_layer(project, theirs):
    use(project, theirs, f"[[setup]]\nrun = {json.dumps([uv_path(), 'pip', 'install', 'mdurl'])}")
    project.write("test_a.py", "def test_a(): import mdurl, six")
    project.run(env={"UV_PYTHON": str(theirs), "UV_SYSTEM_PYTHON": "1"}).expect(0)


@posix_only
def test_a_command_is_run_once_for_its_python_and_its_variables(project, theirs):
    script = f'''echo "$1" >> calls; echo noise; export SIDE=$1 PATH={shlex.quote(str(theirs))}/bin:$PATH
unset UNWANTED; shift; exec "$@"'''
    project.write("enter.sh", script)
    use(project, ["sh", "enter.sh", "{side}"], '[axes]\nside = ["a", "b"]\nmore = ["x", "y"]')
    test = "def test_a(): assert 'UNWANTED' not in os.environ and os.environ['SIDE'] == 'a'"
    project.write("test_a.py", f"import os\n{test}")
    cells = project.run(env={"UNWANTED": "1"}).expect(1).record["cells"]
    assert [cell["verdict"] for cell in cells] == ["passed", "passed", "failed", "failed"]
    assert (project.root / "calls").read_text().split() == ["a", "b"]


@posix_only
@pytest.mark.parametrize(
    ("environment", "words"),
    [
        (["sh", "-c", "echo no such env >&2; exit 4"], "exit code 4"),
        (["sh", "-c", "sleep 600 & echo $! > pid; wait"], "did not end in 10 s"),
        (["no-such-program"], "could not start"),
        (["true"], "ran no Python"),
        ("absent/venv", "there is no Python in or at absent/venv"),
    ],
)
def test_an_environment_that_cannot_be_had_is_one_error(project, environment, words):
    import psutil

    use(project, environment, "timeout = 1")
    project.write("test_a.py", PASSING)
    [problem] = project.run().expect(3).cell["problems"]
    assert problem["message"].startswith("matrices/m.toml: environment: ")
    assert words in problem["message"]
    if (pid := project.root / "pid").exists():
        left = [
            found for found in psutil.process_iter(["status"]) if found.pid == int(pid.read_text())
        ]
        assert [found.info["status"] for found in left] in ([], ["zombie"])


@pytest.mark.parametrize(
    ("axes", "words"),
    [(f'python = "{FREE_THREADED}"', f"not {FREE_THREADED}"), ('cuda = "13"', "in a CUDA 13 cell")],
)
def test_the_cell_is_still_what_its_name_says(project, theirs, axes, words):
    if PYTHON == FREE_THREADED and "python" in axes:
        pytest.skip("the environment is that Python")
    use(project, theirs, f"threads = 1\n[axes]\n{axes}")
    project.write("test_a.py", PASSING)
    assert words in project.run().expect(1).problems


def test_with_no_matrix_the_active_environment_runs_and_the_commands_work(project, theirs):
    project.env["VIRTUAL_ENV"] = str(theirs)
    project.write("pyproject.toml", '[project]\nname = "never-built"')
    project.write("test_a.py", SAYS_WHERE + "    def test_crash(): __import__('os')._exit(7)")
    project.write(
        "test_b.py",
        "import threading\ndef test_alone(): assert threading.current_thread() is threading.main_thread()",
    )
    result = project.run("--", "-n", "8", env=OFFLINE).expect(1)
    assert result.outcomes == {
        "test_where": "passed",
        "test_crash": "crashed",
        "test_alone": "passed",
    }
    assert said(result)["prefix"] == str(theirs)
    assert len(list(result.junit.iter("testcase"))) == 3
    threaded = project.run("--threads", "4", "--", "-k", "alone").expect(1)
    [printed] = (
        line for line in threaded.stderr.splitlines() if "orchestrator run current" in line
    )
    words = shlex.split(printed[printed.index("orchestrator run") :])
    assert project.run(*words[2:]).expect(1).tests["test_alone"]["threads"] == 4
    project.cli("exec", "current-env", "--", "pytest", "test_b.py").expect(0)
    project.cli("clean").expect(0)
    assert "go after --" in project.run("test_b.py").expect(2).stderr


def test_xdists_number_of_workers_is_ours(project, theirs):
    use(project, theirs)
    project.write(
        "test_a.py",
        "import os\ndef test_a(): assert os.environ['PYTEST_XDIST_WORKER_COUNT'] == '77'",
    )
    for words in (["-n", "77"], ["-n77"], ["--numprocesses=77"]):
        project.run("--", *words).expect(0)
