"""`init --from tox`, with the real tox."""

import os
import shutil
import textwrap

import pytest
from harness import PASSING, PYTHON, posix_only

from orchestrator.matrix.model import bind
from orchestrator.matrix.project import load_project

pytestmark = pytest.mark.skipif(PYTHON.endswith("t"), reason="the cells' names assume the GIL")

PY = "py" + PYTHON.replace(".", "")
PROJECT = """
[build-system]
requires = ["flit-core"]
build-backend = "flit_core.buildapi"
[project]
name = "demo"
version = "1"
description = ""
optional-dependencies = { a = ["six"], b = ["idna"] }
"""


def files_of(project):
    paths = (path for path in project.root.rglob("*") if path.is_file())
    return {path.relative_to(project.root).as_posix() for path in paths}


def convert(project, text, name="tox.ini", env=None):
    """Returns the cells by their ids, and what init said."""
    project.write("pyproject.toml", PROJECT)
    project.write("src/demo.py")
    project.write(name, textwrap.dedent(text).replace("PY-", f"{PY}-"))
    before = files_of(project)
    said = project.cli("init", "--from", "tox", env=env).expect(0).stderr
    written = {"noxfile.py", "matrices/tests.toml", "matrices/checks.toml"}
    assert files_of(project) - written == before
    project.cli("check").expect(0)
    cells = load_project(project.root).cells
    return {cell.id: bind(cell, project.root, os.environ) for cell in cells}, said


def test_the_cells_do_what_tox_does(project):
    project.write("tests/unit/test_never.py", "def test_not_named(): assert False")
    project.write("tests/helper.py")
    project.write(
        "tests/named/test_a.py",
        """
        import importlib.util, os, pathlib
        import demo, helper

        def test_as_under_tox():
            assert "site-packages" in demo.__file__
            assert pathlib.Path("made").read_text() == "it's {x}"
            assert os.environ["DATA"] == str(pathlib.Path.cwd().parent) + "/data"
            assert bool(importlib.util.find_spec("six")) == (os.environ["WITH"] == "six")

        def test_left_out():
            assert False
        """,
    )
    text = r"""
        [tox]
        env_list = PY-{bare,six}, lint
        [testenv]
        deps =
            pytest
            six: six
        changedir = tests
        setenv =
            DATA = {toxinidir}/data
            bare: WITH = nothing
            six: WITH = six
        commands_pre = {envpython} -c "open('made', 'w').write(\"it's \{x\}\")"
        commands = python -m pytest --basetemp {envtmpdir} -k "not left" {posargs:named}
        [testenv:lint]
        skip_install = true
        commands = python -c "raise SystemExit(1)"
        """
    _, said = convert(project, text)
    assert "left out" not in said
    cells = project.run("*").expect(1).record["cells"]
    assert {cell["id"]: [test["outcome"] for test in cell["tests"]] for cell in cells} == {
        f"tests-py{PYTHON}-bare": ["passed"],
        f"tests-py{PYTHON}-six": ["passed"],
        f"checks-py{PYTHON}-lint": ["failed"],
    }


def test_each_cell_gets_the_settings_of_its_own_factors(project):
    project.write("pins.txt", "a<9")
    project.write("more.txt", "b")
    text = """
        [tox]
        env_list = py{310,313t}-django{42,52}-{pg,lite}, py312-django52-pg
        [testenv]
        use_develop = true
        extras =
            a
            pg: b
        deps =
            -c {toxinidir}/pins.txt
            django42: django==4.2.*
            django52: django==5.2.*
            py310-pg,django42-lite: odd
            !py310: -r more.txt
        commands =
            pytest -q
            lite: python -m doctest README
        """
    cells, _ = convert(project, text)
    assert len(cells) == 9
    for cell in cells.values():
        python, django, database = (cell.axes[axis] for axis in ("python", "django", "variant2"))
        is_odd = (python, database) == ("3.10", "pg") or (django, database) == ("django42", "lite")
        pin = {"django42": "django==4.2.*", "django52": "django==5.2.*"}[django]
        assert sorted(cell.install.deps) == [pin, *["odd"] * is_odd]
        assert cell.install.extras == (("a", "b") if database == "pg" else ("a",))
        assert cell.install.requirements == (() if python == "3.10" else ("more.txt",))
        assert (cell.install.package, cell.install.constraints) == ("editable", ("pins.txt",))
        assert ("doctest" in cell.group_names) == (database == "lite")
        assert (cell.pytest_args, cell.group("parallel").threads) == (("-q",), 1)


@pytest.mark.exhaustive
def test_scattered_environments_become_rows(project):
    text = """
        [tox]
        env_list = py310-oldest, py311, py312-newest-fast
        [testenv]
        deps = !oldest: six
        commands = pytest
        """
    cells, _ = convert(project, text)
    assert {name: cell.install.deps for name, cell in cells.items()} == {
        "tests-py3.10-oldest": (),
        "tests-py3.11-default": ("six",),
        "tests-py3.12-newest-fast": ("six",),
    }


def test_what_is_left_out_is_listed_and_no_variable_of_the_caller_is_written(project):
    text = """
        [tox]
        env_list = py, py38, pypy3, report, pytest7, elsewhere
        [testenv]
        ignore_outcome = true
        install_command = python -m pip install --no-deps {packages}
        deps = pytest7: pytest<8
        platform = elsewhere: plan9
        setenv =
            FROM_CALLER = {env:CALLERS}
            LEVEL = {env:CALLERS_LEVEL:low}
            API_KEY = written
        commands =
            - python ignored.py
            coverage run -m pytest --junitxml {envlogdir}/junit.xml
            pytest {env_site_packages_dir}/second
            coverage report --fail-under 100
        [testenv:report]
        commands = coverage html
        """
    cells, said = convert(project, text, env={"CALLERS": "private", "CALLERS_LEVEL": "private"})
    [cell] = cells.values()
    matrix = (project.root / "matrices/tests.toml").read_text()
    assert (cell.env["LEVEL"], cell.pytest_args, cell.setup) == ("low", (), ())
    assert "private" not in matrix
    assert not any(group.command for group in cell.groups)
    assert "/second`" in said
    for lost in (
        *("all of py38, pypy3", "all of report", "all of pytest7", "all of elsewhere"),
        *("`set_env FROM_CALLER`", "`set_env API_KEY`", "`ignore_outcome", "`- python ignored.py`"),
        *("`coverage run ...`", "`coverage report", "`--junitxml {env_dir}", "`install_command`"),
    ):
        assert lost in said
        assert lost in matrix.partition("package =")[0].replace("\n#", "")


def test_a_suite_that_is_not_pytest_becomes_a_command(project):
    text = """
        env_list = ["py"]
        env_run_base.commands = [["python", "-m", "unittest"]]
        """
    [cell] = convert(project, text, "tox.toml")[0].values()
    assert (cell.matrix, cell.group_names) == ("tests", ["unittest"])


def test_a_runner_of_tox_uv_that_is_not_in_requires(project):
    text = "[testenv]\nrunner = uv-venv-runner\nuv_resolution = lowest\ncommands = pytest"
    cells, said = convert(project, text)
    assert [cell.install.resolution for cell in cells.values()] == ["lowest"]
    assert "left out" not in said


@pytest.mark.exhaustive
def test_a_value_that_needs_an_interpreter_that_tox_cannot_find(project):
    command = "{envpython} -m pytest --parallel-threads 8 -x --iterations=2"
    cells, _ = convert(project, f"[tox]\nenv_list = py314t\n[testenv]\ncommands = {command}")
    cell = cells["tests-py3.14t"]
    assert (cell.pytest_args, cell.groups[0].threads, cell.groups[0].iterations) == (("-x",), 8, 2)


@posix_only
def test_a_tox_that_is_too_old_gives_way_to_a_fetched_one(project, tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/tox").symlink_to(shutil.which("false"))
    path = {"PATH": f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}"}
    cells, _ = convert(project, "[testenv]\ncommands = pytest", env=path)
    assert list(cells) == [f"tests-py{PYTHON}"]


def test_doctests_are_not_looked_for_in_the_new_noxfile(project):
    [cell] = convert(project, "[testenv]\ncommands = pytest --doctest-modules")[0].values()
    assert cell.pytest_args == ("--doctest-modules", "--ignore=noxfile.py")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("test_a.py", PASSING, "tox has no environment that can be a cell"),
        ("tox.ini", "[tox", "`tox config` failed"),
    ],
)
def test_nothing_to_convert_is_one_error(project, name, text, message):
    project.write(name, text)
    assert message in project.cli("init", "--from", "tox").expect(2).stderr
    assert files_of(project) == {name}


@pytest.mark.exhaustive
def test_a_python_by_its_path_is_asked_and_a_variable_named_after_tox_is_kept(project):
    project.matrix(python="3.14t")
    where = project.cli("exec", "m", "--", "python", "-c", "import sys; print(sys.executable)")
    python = where.expect(0).stdout.strip()
    (project.root / "matrices/m.toml").unlink()
    settings = f"base_python = {python}\nsetenv = TOX_MODE = strict\ncommands = pytest"
    convert(project, f"[tox]\nenv_list = own\n[testenv]\nskip_install = true\n{settings}")
    matrix = (project.root / "matrices/tests.toml").read_text()
    assert '"3.14t"' in matrix and 'env.TOX_MODE = "strict"' in matrix


def test_a_variable_that_the_build_reads_reaches_the_build(project):
    project.write("setup.py", "import os\nos.getenv('PURE')")
    text = "[tox]\nenv_list = PY-a\n[testenv]\ncommands = pytest\nsetenv =\n  PURE = 1\n  OTHER = 2"
    [cell] = convert(project, text)[0].values()
    assert (cell.install.build_env, cell.env) == ({"PURE": "1"}, {"PURE": "1", "OTHER": "2"})
