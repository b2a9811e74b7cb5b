"""Which packages a cell gets, and when they are fetched again."""

import os
import sys
import tarfile

import pytest
from harness import PASSING, PYTHON, posix_only
from packages import compiled, pyproject, serving, wheel

from orchestrator.environments.uv.tools import uv_path


def test_resolution_and_prerelease(project):
    for version in ("1", "2", "3", "4a1"):
        wheel(project.root / "wheels", "demo_lib", version)
    project.write("pyproject.toml", pyproject("demo", more='dependencies = ["demo_lib>=2"]'))
    project.write("demo.py")
    project.write("test_a.py", PASSING)
    project.matrix(
        """
        indexes = "wheels"
        overrides = [
          { when.kind = "lowest", resolution = "lowest-direct" },
          { when.kind = "nightly", prerelease = "allow", refresh = ["demo_lib", "absent"] },
        ]
    """,
        axes='kind = ["lowest", "nightly"]',
    )
    lowest, nightly = project.run().expect(0).record["cells"]
    assert (lowest["packages"]["demo-lib"], nightly["packages"]["demo-lib"]) == ("2", "4a1")
    assert nightly["notices"] == ["`refresh` names absent, which this cell does not install"]


@pytest.fixture
def served(tmp_path):
    with serving(tmp_path / "served") as url:
        yield tmp_path / "served", url


@posix_only
def test_a_branchs_tarball_is_fetched_for_each_new_environment(own_project, served, tmp_path):
    project, (folder, url) = own_project, served
    project.env["TINY_LOG"] = str(tmp_path / "log")
    project.matrix(f'deps = "demo @ {url}/main.tar.gz"')
    compiled(tmp_path / "main", "demo")
    folder.mkdir()
    for number in (0, 1):
        (tmp_path / "main/native/own.inl").write_text(str(number))
        with tarfile.open(folder / "main.tar.gz", "w:gz") as archive:
            archive.add(tmp_path / "main", "main")
        os.utime(folder / "main.tar.gz", (1e9 + number * 100,) * 2)
        project.cli("clean", "--all").expect(0)
        project.cli("exec", "m", "--", "python", "-c", "import demo; exit(demo.value())").expect(
            number
        )


def test_repro_tells_a_local_wheel_from_the_recorded_one(project):
    project.matrix('deps = "dist/*.whl"')
    project.write("test_a.py", "import demo_lib\ndef test_a(): assert demo_lib.RIGHT")
    wheel(project.root / "dist", "demo_lib", "1", "RIGHT = 0")
    failed = project.run().expect(1)
    assert "differs: nothing" in project.reporting("repro", failed.out).expect(1).stderr
    wheel(project.root / "dist", "demo_lib", "1", "RIGHT = 1")
    said = project.reporting("repro", failed.out).expect(0).stderr
    assert "differs: demo-lib is another build" in said
    assert "differs: nothing" not in said
    assert project.run().expect(0).cell["builds"] != failed.cell["builds"]


def test_an_edit_to_the_file_that_uv_constraint_names(project):
    for version in "12":
        wheel(project.root / "wheels", "demo_lib", version)
    project.matrix('deps = "demo_lib"\nindexes = "wheels"')
    code = "import demo_lib; exit(int(demo_lib.VERSION))"
    project.env["UV_CONSTRAINT"] = "limits.txt"
    for version in (2, 1):
        project.write("limits.txt", f"demo_lib=={version}")
        project.cli("exec", "m", "--", "python", "-c", code).expect(version)


def test_no_password_reaches_the_record_or_a_lock(project, served):
    folder, url = served
    name = wheel(folder / "demo-lib", "demo_lib", "1").name
    with_login = url.replace("://", "://me@corp.example:{}@")
    project.matrix(f"""
        deps = "demo-lib"
        indexes = "{with_login.format("first-password")}"
        constraints = "demo-lib @ {with_login.format("second-password")}/demo-lib/{name}"
        build-env.UV_INDEX = "{with_login.format("third-password")}"
    """)
    project.write("test_a.py", PASSING)
    result = project.run().expect(0)
    lock = project.root / project.cli("lock").expect(0).stdout.strip()
    assert f"{url}/demo-lib/{name}" in lock.read_text()
    for path in (lock, *result.out.rglob("*")):
        assert path.is_dir() or b"-password" not in path.read_bytes(), path


def test_repro_replays_the_keys_that_shape_a_run(project):
    project.matrix("""
        collect = "all"
        resolution = "highest"
        refresh = "iniconfig"
        [groups.own]
        uses = "box"
        fixtures = "per-thread"
        after-failure = "restart"
    """)
    project.write(
        "test_a.py",
        """
        import pytest
        @pytest.fixture
        def box(): return []
        def test_fails(box): assert False
        def test_own_box(box):
            box.append(1)
            assert box == [1]
        """,
    )
    failed = project.run("--group=own", "--threads=2", "-j1").expect(1)
    project.matrix()
    replay = project.reporting("repro", failed.out).expect(1)
    assert replay.outcomes == {"test_fails": "failed", "test_own_box": "passed"}
    assert [test["threads"] for test in replay.cell["tests"]] == [2, 2]
    assert replay.tests["test_fails"]["worker"] != replay.tests["test_own_box"]["worker"]
    for key in ("groups", "collect", "resolution"):
        assert replay.cell["settings"][key] == failed.cell["settings"][key]


def test_repro_runs_setup_steps_and_commands(project):
    project.matrix("""
        setup = [{ run = ["python", "-c", "open('made', 'w').close()"] }]
        groups.lint.command = ["python", "-c", "import os; os.remove('made'); exit(1)"]
    """)
    project.write("test_a.py", PASSING)
    failed = project.run().expect(1)
    project.matrix()
    [command] = [test["id"] for test in failed.cell["tests"] if test["outcome"] == "failed"]
    replay = project.reporting("repro", failed.out).expect(1)
    assert replay.outcomes == failed.outcomes
    assert "sets up with: python -c" in replay.stderr
    assert "group lint runs: python -c" in replay.stderr
    alone = project.reporting("repro", failed.out, f"--test={command}").expect(1)
    assert [test["id"] for test in alone.cell["tests"]] == [command]
    assert (
        "in your checkout" in project.cli("repro", "report.json", cwd=failed.out).expect(2).stderr
    )


@posix_only
def test_a_uv_on_path_serves_a_project_that_requires_another(project):
    project.write("pyproject.toml", '[tool.uv]\nrequired-version = "0.1.2"')
    project.matrix('constraints = "unused<1"')
    project.write("test_a.py", PASSING)
    assert "required-version asks for 0.1.2" in project.run().expect(3).problems
    script = (
        f'#!/bin/sh\n[ "$1" = --version ] && echo uv 0.1.2 || exec "{uv_path()}" --no-config "$@"'
    )
    project.write("bin/uv", script).chmod(0o755)
    project.run(env={"PATH": f"{project.root}/bin:{project.env['PATH']}"}).expect(0)


@posix_only
def test_a_named_interpreter_is_used_and_must_be_what_python_says(project):
    project.write(
        "bin/special", f'#!/bin/sh\ntouch "$0.asked"\nexec "{sys.executable}" "$@"'
    ).chmod(0o755)
    project.write("test_a.py", PASSING)
    project.matrix('interpreter = "bin/special"', python=[PYTHON, "3.99"])
    result = project.run().expect(3)
    assert [cell["verdict"] for cell in result.record["cells"]] == ["passed", "error"]
    assert (project.root / "bin/special.asked").exists()
    assert "in a cell for 3.99" in result.stderr


def test_a_cuda_minor_holds_for_each_library_or_the_cell_says_which_differs(project):
    wheels, names = project.root / "wheels", ["nvjitlink", "cuda_nvrtc", "cufft"]
    link, nvrtc, fft = (f"nvidia_{name}_cu12" for name in names)
    for toolkit, own in (("12.99.0", "11.98.1"), ("12.99.1", "11.99.1")):
        needs = [f"{link}>=12.99.1", f"{nvrtc}==12.99.1.*", f"{fft}=={own}.*"]
        wheel(wheels, "cuda_toolkit", toolkit, requires=[f"{one}; extra == 'all'" for one in needs])
    for name, major in ((link, 12), (nvrtc, 12), (fft, 11)):
        for version in (f"{major}.99.1", f"{major}.100.0"):
            wheel(wheels, name, version)
    wheel(wheels, "demo_lib", "1", requires=[link, f"{nvrtc}>=12.100", fft])
    project.matrix('bindings = false\ndeps = "demo_lib"\nindexes = "wheels"', axes='cuda = "12.99"')
    project.write("test_a.py", PASSING)
    cell = project.run().expect(0).cell
    versions = [cell["packages"][name.replace("_", "-")] for name in (link, nvrtc, fft)]
    assert versions == ["12.99.1", "12.100.0", "11.99.1"]
    [notice] = cell["notices"]
    assert notice.startswith("nvidia-cuda-nvrtc-cu12 is 12.100.0, which is not from CUDA 12.99")
