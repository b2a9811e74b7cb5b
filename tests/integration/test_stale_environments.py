"""An environment holds what its cell names, and nothing of another's or of an earlier run."""

import json
import os
import shutil

import pytest
from harness import BUILDING, CELL, PASSING, posix_only
from packages import pyproject, serving, wheel

from orchestrator.environments.uv.tools import uv_path

FIRST = "import dep\ndef test_a(): assert dep.VERSION == '1'"


def test_checkouts_that_share_environments_each_test_their_own_local_package(project):
    project.matrix('deps = ["demo_lib @ ./lib"]')
    project.write("lib/pyproject.toml", pyproject("demo_lib"))
    project.write("lib/demo_lib.py", "RIGHT = True")
    project.write("test_a.py", "import demo_lib\ndef test_a(): assert demo_lib.RIGHT")
    project.commit()
    other = project.clone("other")
    other.write("lib/demo_lib.py", "RIGHT = False")
    project.run().expect(0)
    other.run().expect(1)
    assert BUILDING not in project.run().expect(0).stderr


def test_a_package_that_was_replaced_at_the_same_version_does_not_stay(own_project):
    project = own_project
    wheel(project.root / "wheels", "dep", "1", "PATCHED = False")
    patched = wheel(project.root / "patched", "dep", "1", "PATCHED = True")
    project.matrix('deps = ["dep"]\nindexes = ["wheels"]')
    project.write("test_a.py", "import dep\ndef test_a(): assert not dep.PATCHED")
    project.cli("exec", CELL, "--", uv_path(), "pip", "install", patched).expect(0)
    assert "replaced" in project.run().expect(0).stderr


def test_what_a_removed_setup_command_wrote_does_not_stay(own_project):
    project, step = own_project, "[[setup]]\nrun = {}\n"
    write = "import sysconfig; open(sysconfig.get_path('purelib') + '/made.py', 'w')"
    kept, removed = (step.format(json.dumps(["python", "-c", code])) for code in ("pass", write))
    project.write("test_a.py", "def test_a(): import made")
    project.matrix(kept + removed)
    project.run().expect(0)
    project.commit()
    other = project.clone("other")
    other.env["ORCHESTRATOR_ENVS"] = str(project.root / ".orchestrator/envs")
    assert BUILDING in other.run("--install-only").expect(0).stderr
    project.matrix(kept)
    project.run().expect(1)


def test_a_variable_in_a_requirement_file_picks_the_environment_and_dates_the_lock(project):
    for version in "12":
        wheel(project.root / "wheels", "dep", version)
    project.matrix('requirements = "outer.txt"')
    project.write("outer.txt", "-r ${NEEDS}/inner.txt")
    url = f"{project.root.as_uri()}/wheels/dep-${{DEP}}-py3-none-any.whl"
    project.write("needs/inner.txt", f"dep @ {url}")
    project.write("test_a.py", FIRST)
    project.env.update(NEEDS="needs", DEP="1")
    project.cli("lock").expect(0)
    project.run().expect(0)
    project.run(env={"DEP": "2"}).expect(1)
    assert "a variable gives" in project.run("--locked", env={"DEP": "2"}).expect(2).stderr


def test_a_token_in_a_requirement_file_is_neither_recorded_nor_a_reason_to_build(project, tmp_path):
    project.matrix('requirements = "r.txt"')
    project.write("test_a.py", PASSING)
    (tmp_path / "index").mkdir()
    with serving(tmp_path / "index") as url:
        index = url.replace("://", "://ci:${TOKEN}@") + "/${KEY}"
        project.write("r.txt", f"--extra-index-url {index}")
        project.env["KEY"] = "key-for-tests"
        first = project.run(env={"TOKEN": "token-for-tests"}).expect(0)
    for secret in ("key-for-tests", "token-for-tests"):
        assert secret not in (first.out / "journal.jsonl").read_text()
    assert BUILDING not in project.run(env={"TOKEN": "second"}).expect(0).stderr


@pytest.mark.exhaustive
def test_setup_that_installs_a_package_again_causes_no_build(own_project):
    project = own_project
    again = wheel(project.root / "wheels", "dep", "1")
    step = json.dumps([uv_path(), "pip", "install", "--reinstall", str(again)])
    project.matrix(f'deps = ["dep"]\nindexes = ["wheels"]\n[[setup]]\nrun = {step}')
    project.write("test_a.py", FIRST)
    project.run().expect(0)
    assert BUILDING not in project.run().expect(0).stderr


@pytest.mark.exhaustive
def test_a_lock_is_stale_once_a_variable_names_another_url(project):
    for version in "12":
        wheel(project.root / "wheels", "dep", version)
    url = f"{project.root.as_uri()}/wheels/dep-{{env:DEP}}-py3-none-any.whl"
    project.matrix(f'deps = ["dep @ {url}"]')
    project.write("test_a.py", FIRST)
    project.cli("lock", env={"DEP": "1"}).expect(0)
    project.run("--locked", env={"DEP": "1"}).expect(0)
    assert "a variable gives" in project.run("--locked", env={"DEP": "2"}).expect(2).stderr


@pytest.mark.exhaustive
def test_a_lock_must_meet_the_dependencies_that_a_script_computes(project):
    for version in "12":
        wheel(project.root / "wheels", "dep", version)
    needs = "install_requires=runpy.run_path('needs.py')['NEEDS'], py_modules=[]"
    project.write("setup.py", f"import runpy, setuptools\nsetuptools.setup(name='demo', {needs})")
    project.write("needs.py", "NEEDS = ['dep<2', 'absent; python_version < \"3\"']")
    project.matrix('package = "wheel"\nindexes = ["wheels"]')
    project.write("test_a.py", FIRST)
    project.cli("lock").expect(0)
    project.run("--locked").expect(0)
    project.write("needs.py", "NEEDS = ['dep>=2']")
    assert "demo requires dep>=2, and it has 1" in project.run("--locked").expect(3).problems


def test_a_lock_obeys_the_marker_of_a_local_package(project):
    for name in ("demo_old", "demo_new"):
        project.write(f"{name}/pyproject.toml", pyproject(name))
        project.write(f"{name}/{name}.py")
    project.write("r.txt", './demo_old ; python_version < "3"\n./demo_new ; python_version > "3"')
    project.matrix('requirements = "r.txt"')
    project.write("test_a.py", PASSING)
    project.cli("lock").expect(0)
    packages = project.run("--locked").expect(0).cell["packages"]
    assert [name for name in packages if name.startswith("demo")] == ["demo-new"]


@pytest.mark.exhaustive
def test_an_edit_to_a_local_build_requirement_reaches_an_editable_build(project):
    project.write("tools/pyproject.toml", pyproject("demo_tool"))
    project.write("tools/demo_tool.py", "VALUE = 1")
    source = '[tool.uv.sources]\ndemo_tool = { path = "tools" }'
    text = pyproject("demo", "setuptools", source)
    project.write("pyproject.toml", text.replace('"setuptools"]', '"setuptools", "demo_tool"]'))
    generate = "open('src/demo/made.py', 'w').write(f'VALUE = {demo_tool.VALUE}')"
    project.write("setup.py", f"import demo_tool, setuptools\n{generate}\nsetuptools.setup()")
    project.write("src/demo/__init__.py")
    project.write("test_a.py", "from demo import made\ndef test_a(): assert made.VALUE == 1")
    project.matrix('package = "editable"')
    project.run().expect(0)
    project.write("tools/demo_tool.py", "VALUE = 22")
    project.run().expect(1)


@pytest.mark.exhaustive
def test_a_module_may_move_between_two_local_packages(project):
    more = 'dependencies = ["demo_core"]\n[tool.uv.sources]\ndemo_core = { path = "core" }'
    project.write("pyproject.toml", pyproject("demo", "setuptools", more))
    project.write("core/pyproject.toml", pyproject("demo_core", "setuptools"))
    for name in ("src/acme/app.py", "src/acme/util.py", "core/src/acme/core.py"):
        project.write(name)
    project.matrix('package = "wheel"')
    project.write("tests/test_a.py", "def test_a(): import acme.util")
    project.run().expect(0)
    shutil.move(project.root / "src/acme/util.py", project.root / "core/src/acme")
    project.run().expect(0)


@posix_only
def test_no_command_takes_pip_or_a_script_from_the_callers_environment(project, tmp_path):
    project.write(tmp_path / "theirs/pyvenv.cfg")
    for name in ("pip", "app"):
        script = project.write(tmp_path / "theirs/bin" / name, "#!/usr/bin/env python3\n")
        script.chmod(0o755)
    project.env["PATH"] = f"{script.parent}{os.pathsep}{project.env['PATH']}"
    project.write("test_a.py", PASSING)
    project.matrix('setup = [{ run = ["app"] }, { run = ["pip", "install", "six"] }]')
    failed = project.run().expect(1)
    assert [step["outcome"] for step in failed.cell["setup"]] == ["passed", "failed"]
    assert "pip is not the cell's" in failed.problems
    project.matrix(f'groups.bare.command = ["app"]\ngroups.path.command = ["{script}"]')
    result = project.run().expect(3)
    assert result.outcomes == {"test_ok": "passed", "path": "passed", "bare": "not-run"}
    assert "app is not the cell's" in result.problems
