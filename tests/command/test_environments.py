import contextlib
import os
import shutil
import subprocess

import psutil
import pytest
from harness import (
    BUILDING,
    CELL,
    FREE_THREADED,
    ORCHESTRATOR,
    PASSING,
    PYTHON,
    exhaustive,
    posix_only,
    wait_for,
)
from packages import pyproject, serving, wheel


def environments(project):
    return [path for path in (project.root / ".orchestrator/envs").iterdir() if path.is_dir()]


def test_every_install_key_in_a_root_with_spaces(own_project):
    project = own_project
    project.root = project.root.with_name("ein Prüf stand")
    for name in ("extra", "grouped", "subgrouped", "required", "nested", "capped", "pinned"):
        wheel(project.root / "the wheels", f"demo_{name}", "1")
        wheel(project.root / "the wheels", f"demo_{name}", "2")
    wheel(project.root / "dist", "demo_built", "1", requires=["demo_capped; extra == 'all'"])
    wheel(project.root / "dist", "demo_built", "2", tag="cp39-cp39-win32")
    more = (
        'optional-dependencies.fancy = ["demo_extra"]\n[dependency-groups]\ntest = ["demo_grouped"]'
    )
    project.write("pyproject.toml", pyproject("demo_own", more=more))
    project.write("src/demo_own.py")
    project.write(
        "sub dir/pyproject.toml",
        pyproject("demo_sub", more='[dependency-groups]\nt = ["demo_subgrouped"]'),
    )
    project.write("sub dir/demo_sub.py")
    project.write("needs/first one.txt", "demo_required\n-r second.txt")
    project.write("needs/second.txt", "demo_nested==1  # a comment")
    project.write("needs/the limits.txt", "demo_required<2")
    project.matrix("""
        deps = ["dist/*.whl", "./sub dir", "demo_pinned", "demo_capped"]
        extras = "fancy"
        requirements = "needs/first one.txt"
        dependency-groups = ["test", "sub dir/pyproject.toml:t"]
        constraints = ["needs/the limits.txt", "demo_pinned<2"]
        indexes = "the wheels"
    """)
    project.write("test_a.py", "import demo_own\ndef test_a(): assert 'src' in demo_own.__file__")
    cell = project.run().expect(0).cell
    versions = {name[5:]: version for name, version in cell["packages"].items() if "demo" in name}
    assert versions == {
        **dict.fromkeys(("own", "sub", "built", "required", "nested", "pinned"), "1"),
        **dict.fromkeys(("extra", "grouped", "subgrouped", "capped"), "2"),
    }
    assert cell["sources"]["demo-own"] == "-e ./."
    assert not list(environments(project)[0].rglob("pygments/lexers/__pycache__/ada.*.pyc"))
    assert BUILDING not in project.run().expect(0).stderr

    project.write("needs/second.txt", "demo_nested==2")
    wheel(project.root / "dist", "demo_built", "1", "CHANGED = True")
    said = project.run().expect(0).stderr
    assert "needs/second.txt and the contents of dist" in said

    project.cli("lock").expect(0)
    assert project.run("--locked").expect(0).cell["packages"] == {
        **cell["packages"],
        "demo-nested": "2",
    }


def test_a_wheel_of_the_project_is_never_stale(own_project):
    project = own_project
    project.matrix('package = "wheel"\ntests = "demo"\npytest-args = "--pyargs"')
    project.write("pyproject.toml", pyproject("demo", "setuptools"))
    project.write("src/demo/__init__.py")
    project.write("src/demo/test_a.py", "def test_a(): assert 'site-packages' in __file__")
    gone = project.write("src/demo/test_b.py", PASSING)
    ids = [test["id"] for test in project.run().expect(0).cell["tests"]]
    assert ids == ["demo/test_a.py::test_a", "demo/test_b.py::test_ok"]
    assert BUILDING not in project.run().expect(0).stderr
    gone.unlink()
    project.write("src/demo/test_a.py", "def test_a(): assert False")
    result = project.run().expect(1)
    assert result.outcomes == {"test_a": "failed"}
    assert "the contents of the project changed" in result.stderr
    assert len(environments(project)) == 1


@pytest.mark.exhaustive
def test_two_runs_at_once_build_once_and_a_broken_environment_is_rebuilt(own_project):
    project = own_project
    project.matrix()
    project.write("test_a.py", PASSING)
    runs = [project.start(), project.start()]
    said = [project.finish(*run).expect(0).stderr for run in runs]
    assert sum(BUILDING in text for text in said) == 1
    [environment] = environments(project)
    (environment / "orchestrator-environment.json").unlink()
    assert "the last build did not finish" in project.run().expect(0).stderr
    shutil.rmtree(next(environment.rglob("pluggy-*.dist-info")))
    assert "packages were added to it or removed" in project.run().expect(0).stderr


def test_a_cell_that_cannot_be_built_does_not_stop_the_others(project):
    project.matrix(
        'overrides = [{ when.kind = "bad", deps = "pluggy<0.1" }]', axes='kind = ["bad", "good"]'
    )
    project.write("test_a.py", PASSING)
    result = project.run().expect(3)
    assert [cell["verdict"] for cell in result.record["cells"]] == ["error", "passed"]
    assert "pluggy<0.1" in result.stderr
    project.matrix('requirements = "absent.txt"')
    assert "matrices/m.toml: requirements: absent.txt" in project.run().expect(2).stderr


@posix_only
@pytest.mark.parametrize(("asked", "other"), [("3.14", FREE_THREADED), (FREE_THREADED, PYTHON)])
def test_an_interpreter_is_asked_what_it_is(project, tmp_path, asked, other):
    if asked == PYTHON:
        pytest.skip("the interpreter that runs the tests would serve")
    project.matrix(python=other)
    code = "import sys; print(sys._base_executable)"
    impostor = project.cli("exec", "m", "--", "python", "-c", code).expect(0).stdout.strip()
    (tmp_path / "bin").mkdir()
    (tmp_path / f"bin/python{asked}").symlink_to(impostor)
    project.matrix(python=asked)
    project.write("test_a.py", PASSING)
    nowhere = (
        "HOME",
        "PYENV_ROOT",
        "ORCHESTRATOR_CACHE",
        "ORCHESTRATOR_ENVS",
        "UV_PYTHON_INSTALL_DIR",
    )
    env = {**dict.fromkeys(nowhere, str(tmp_path / "empty")), "PATH": str(tmp_path / "bin")}
    assert (
        f"Python {asked} is not installed and UV_OFFLINE"
        in project.run(env={**env, "UV_OFFLINE": "1"}).expect(3).problems
    )
    project.write("noxfile.py", "import orchestrator\norchestrator.register()")
    assert (
        "forbids a download"
        in project.nox("--download-python", "never", "-s", "m", env=env).expect(1).stderr
    )
    assert "cannot run" in project.cli("doctor", env={**env, "UV_OFFLINE": "1"}).expect(3).stdout


def test_the_bindings_are_installed_and_checked(project):
    project.write("test_a.py", PASSING)
    project.matrix(python=FREE_THREADED, axes="cuda = [12, 13]")
    cells = project.run().expect(0).record["cells"]
    assert [cell["facts"]["cuda_bindings"][:2] for cell in cells] == ["12", "13"]
    project.matrix(
        'bindings = false\ndeps = "cuda-bindings==12.*"', FREE_THREADED, axes="cuda = 13"
    )
    assert "in a CUDA 13 cell" in project.run().expect(1).problems


@pytest.mark.older_tools
def test_only_a_cell_with_copies_is_held_to_our_pytest_run_parallel(project):
    project.matrix('deps = "pytest-run-parallel==0.7.1"\nthreads = 1')
    project.write("test_a.py", PASSING)
    assert project.run().expect(0).cell["packages"]["pytest-run-parallel"] == "0.7.1"
    assert "lift that bound" in project.run("--threads=2").expect(3).problems


def test_exec_runs_in_the_cell_and_passes_the_exit_code_on(project):
    project.matrix('env.A = "cell"\ngroups.g = { paths = "x", env.A = "group" }')
    code = "import os, pytest, sys; print(os.environ['A'], sys.argv[1:]); sys.exit(7)"
    for name, value in ((CELL, "cell"), (f"{CELL}-g", "group")):
        result = project.cli("exec", name, "--", "python", "-c", code, "--", "a b").expect(7)
        assert result.stdout == f"{value} ['--', 'a b']\n"
    assert "no such command" in project.cli("exec", CELL, "--", "no-such-program").expect(2).stderr


def test_clean_drops_only_what_is_ours_and_unused(own_project):
    project = own_project
    project.write("test_a.py", PASSING)
    project.matrix('constraints = "unused<1"')
    waiting = "import sys; print(flush=True); sys.stdin.read()"
    command = [*ORCHESTRATOR, "exec", "m", "--", "python", "-c", waiting]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=project.root, env=project.env, **pipes) as user:
        user.stdout.readline()
        project.matrix()
        project.cli("run").expect(0)
        foreign = project.write(".orchestrator/envs/mine/file")
        assert "environments removed: 0" in project.cli("clean").expect(0).stderr
    assert "environments removed: 1; runs removed: 0" in project.cli("clean").expect(0).stderr
    assert BUILDING not in project.run().expect(0).stderr
    assert "environments removed: 1; runs removed: 1" in project.cli("clean", "--all").stderr
    assert environments(project) == [foreign.parent]


def test_clean_above_a_shared_folder_leaves_other_projects_environments(own_project, tmp_path):
    project, envs = own_project, tmp_path / "home/envs"
    project.env["ORCHESTRATOR_ENVS"] = str(envs)
    project.matrix()
    project.run("--install-only").expect(0)
    assert "environments removed: 0" in project.cli("clean", cwd=envs.parent).expect(0).stderr
    assert "environments removed: 1" in project.cli("clean", "--all").expect(0).stderr


def test_lock_and_download_carry_a_cell_to_a_host_with_no_network(own_project, tmp_path):
    project = own_project
    project.write("pyproject.toml", pyproject("demo", more='dependencies = ["idna"]'))
    project.write("demo.py")
    project.write("test_a.py", f"import demo, idna\n{PASSING}")
    project.write("limits.txt", "idna==3.7")
    other = f'[[include]]\npython = "{PYTHON}"\nos = "windows"\narch = "aarch64"'
    project.matrix('constraints = "limits.txt"', axes=other)
    assert "run `orchestrator lock`" in project.run(CELL, "--locked").expect(2).stderr
    locks = [project.root / name for name in project.cli("lock").expect(0).stdout.splitlines()]
    assert all("lock-version" in path.read_text() for path in locks)
    assert str(project.root) not in locks[0].read_text()
    assert 'name = "colorama"' in locks[1].read_text()
    project.cli("download", tmp_path / "wheels", "--locked").expect(0)
    assert list((tmp_path / "wheels").glob("colorama-*"))
    project.commit()

    node = project.clone("node")
    node.env.update(UV_OFFLINE="1", UV_CACHE_DIR=str(tmp_path / "empty-cache"))
    for options in (["--locked"], []):
        result = node.run(CELL, "--wheels", tmp_path / "wheels", *options).expect(0)
        assert result.cell["packages"]["idna"] == "3.7"
    node.write("limits.txt", "idna==3.8")
    assert "is stale" in node.run(CELL, "--locked").expect(2).stderr


@pytest.mark.parametrize("how", ["url", exhaustive("uv-source")])
def test_a_local_dependency_that_is_named_indirectly_is_never_stale(own_project, how):
    project = own_project
    project.write("lib/pyproject.toml", pyproject("demo_lib"))
    if how == "url":
        project.matrix(f'deps = "demo_lib @ {(project.root / "lib").as_uri()}"')
    else:
        more = 'dependencies = ["demo_lib"]\n[tool.uv.sources]\ndemo_lib = { path = "lib" }'
        project.write("pyproject.toml", pyproject("demo", more=more))
        project.write("demo.py")
        project.matrix()
    project.write("test_a.py", "import demo_lib\ndef test_a(): assert demo_lib.RIGHT")
    for right in (1, 0):
        project.write("lib/demo_lib.py", f"RIGHT = {right}")
        project.run().expect(1 - right)


@pytest.mark.exhaustive
def test_a_wheel_folder_of_a_requirement_file_is_watched_locked_and_reproduced(own_project):
    project = own_project
    wheel(project.root / "wheels", "demo_lib", "1", "RIGHT = False")
    project.write("needs.txt", "--find-links wheels\ndemo_lib")
    project.matrix('requirements = "needs.txt"\nconstraints = "demo_lib=={env:WANTED}"')
    project.write("test_a.py", "import demo_lib\ndef test_a(): assert demo_lib.RIGHT")
    project.env["WANTED"] = "1"
    failed = project.run().expect(1)
    assert project.reporting("repro", failed.out).expect(1).outcomes == {"test_a": "failed"}
    wheel(project.root / "wheels", "demo_lib", "1", "RIGHT = 'at last'")
    project.run().expect(0)
    lock = project.root / project.cli("lock").expect(0).stdout.strip()
    assert project.root.as_uri() not in lock.read_text()
    project.run("--locked").expect(0)
    assert "is stale" in project.run("--locked", env={"WANTED": "2"}).expect(2).stderr


@pytest.mark.exhaustive
def test_a_token_in_a_url_stays_out_of_the_record_and_the_lock(own_project, tmp_path):
    project = own_project
    name = wheel(tmp_path / "served/token-for-tests", "demo_lib", "1").name
    with serving(tmp_path / "served") as url:
        project.matrix(f'deps = "demo_lib @ {url}/{{env:TOKEN}}/{name}"')
        project.write("test_a.py", PASSING)
        project.env["TOKEN"] = "token-for-tests"
        result = project.run().expect(0)
        project.reporting("repro", result.out, CELL).expect(0)
        assert "would hold the value of {env:TOKEN}" in project.cli("lock").expect(2).stderr
    assert "token-for-tests" not in (result.out / "journal.jsonl").read_text()


def test_cells_share_the_bytecode_of_the_same_files_and_keep_their_own_paths(own_project):
    project = own_project
    del project.env["UV_COMPILE_BYTECODE"]
    project.matrix('constraints = "unused<{n}"', axes="n = [1, 2]")
    here = "pytest.main.__code__.co_filename.startswith(sys.prefix)"
    project.write("test_a.py", f"import sys, pytest\ndef test_a(): assert {here}")
    project.run().expect(0)
    sources, compiled = (
        [next(folder.rglob(pattern)) for folder in environments(project)]
        for pattern in ("pygments/lexers/ada.py", "pygments/lexers/__pycache__/ada.*.pyc")
    )
    assert os.path.samefile(*compiled) == os.path.samefile(*sources)


@posix_only
def test_a_backend_ends_with_a_run_that_is_stopped(own_project, tmp_path):
    project, note = own_project, tmp_path / "pid"
    system = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    project.write("pyproject.toml", system)
    project.write(
        "backend.py",
        f"""
        import os, pathlib, time
        def build_wheel(*args, **options):
            pathlib.Path({str(note)!r}).write_text(str(os.getpid()))
            time.sleep(600)
        """,
    )
    project.matrix('package = "wheel"')
    run, out = project.start()
    backend = psutil.Process(int(wait_for(lambda: note.exists() and note.read_text())))
    try:
        run.terminate()
        project.finish(run, out)
        assert not backend.is_running() or backend.status() == psutil.STATUS_ZOMBIE
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            backend.kill()


@posix_only
def test_a_backend_in_the_users_tree_may_restore_their_files_after_a_stop(own_project):
    project = own_project
    system = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    project.write("pyproject.toml", f'{system}[project]\nname = "mine"\nversion = "1"')
    version = project.write("version.txt", "as written")
    project.write(
        "backend.py",
        """
        import os, pathlib, time
        def build_editable(*args, **options):
            pathlib.Path("version.txt").write_text("filled in")
            while not os.path.exists("go"): time.sleep(0.05)
            pathlib.Path("version.txt").write_text("as written")
        """,
    )
    project.matrix('package = "editable"')
    run, out = project.start()
    try:
        wait_for(lambda: version.read_text() == "filled in")
        run.terminate()
        project.finish(run, out)
    finally:
        project.write("go")
    wait_for(lambda: version.read_text() == "as written", 20)
