"""`init` on projects of every shape."""

import datetime
import re

import pytest
from harness import NOXFILE, PASSING, PYTHON, posix_only

from orchestrator.cli.main import main
from orchestrator.init.axes import newest_minor
from orchestrator.init.project import poetry_specifier
from orchestrator.matrix.model import bind
from orchestrator.matrix.project import load_project
from orchestrator.protocol.selectors import reaches

FLIT = '[build-system]\nrequires = ["flit-core"]\nbuild-backend = "flit_core.buildapi"\n'
PROJECT = f'{FLIT}[project]\nname = "demo"\nversion = "1"\n'
CLASSIFIER = "Programming Language :: Python :: "
FREE = f'requires-python = ">=3.14"\nclassifiers = ["{CLASSIFIER}Free Threading :: 2 - Beta"]\n'
FORKS = "import multiprocessing\n"
NEWEST = newest_minor()


@pytest.fixture
def init(project, monkeypatch, capsys):
    """Writes files, runs `init` and `check` in this process, and returns the cells."""
    monkeypatch.chdir(project.root)

    def run(files, code=0):
        for name, text in files.items():
            project.write(name, text)
        assert main(["init"]) == code, capsys.readouterr().err
        run.stdout, run.stderr = capsys.readouterr()
        if code:
            return []
        assert main(["check"]) == 0, capsys.readouterr().err
        return [bind(cell, project.root, {}) for cell in load_project(project.root).cells]

    return run


def test_a_newcomer_runs_their_suite_with_no_edit(project):
    project.write(
        "pytest.ini", "[pytest]\naddopts = --strict-markers --doctest-modules\nmarkers = slow\n"
    )
    project.write("demo.py", "ANSWER = 42\n")
    project.write("tests/test_pool.py", FORKS + PASSING.replace("ok", "pool"))
    project.write(
        "tests/test_demo.py",
        """
        import demo, pytest

        def test_quick():
            assert demo.ANSWER == 42

        @pytest.mark.slow
        def test_long():
            assert demo.ANSWER
        """,
    )
    assert project.cli("init").expect(0).stderr.endswith("run: nox -s tests\n")
    out = project.new_out()
    result = project.nox("-s", "tests", "--", "--out", out, out=out).expect(0)
    assert {name: (test["group"], test["outcome"]) for name, test in result.tests.items()} == {
        "test_pool": ("ipc", "passed"),
        "test_long": ("slow", "passed"),
        "test_quick": ("parallel", "passed"),
    }


@pytest.mark.parametrize(
    ("requires", "classifiers", "expected"),
    [
        (">=3.8", [], [f"3.{minor}" for minor in range(10, NEWEST + 1)]),
        (">=3.11.4,<3.13", [], ["3.11", "3.12"]),
        (">=3.11", ["3", "3.10", "3.11", "3.13", "3.40"], ["3.11", "3.13"]),
        (">=3.6", ["3.6", "3.7"], ["3.10"]),
        ("==3.12.3", [], ["3.12.3"]),
        (">=3.60", [], ["3.60"]),
        ("", [], [PYTHON.removesuffix("t")]),
        (">=3.12", ["3.12", "Free Threading :: 3 - Stable"], ["3.12", f"3.{NEWEST}t"]),
        ("==3.12.*", ["Free Threading"], ["3.12"]),
    ],
)
def test_pythons(init, requires, classifiers, expected):
    listed = [CLASSIFIER + text for text in classifiers]
    text = f'{PROJECT}requires-python = "{requires}"\nclassifiers = {listed}'
    assert [cell.axes["python"] for cell in init({"pyproject.toml": text})] == expected


@pytest.mark.parametrize(("plugin", "threads"), [("pytest", 1), ("pytest-run-parallel", 4)])
def test_copies_wait_for_a_sign_that_the_tests_are_thread_safe(init, plugin, threads):
    cells = init({"pyproject.toml": f'{PROJECT}{FREE}[dependency-groups]\ntest = ["{plugin}"]'})
    groups = [cell.group("parallel") for cell in cells]
    assert [groups[0].threads, groups[-1].threads] == [1, threads]
    assert groups[-1].fixtures == "per-thread"


def test_a_python_counts_as_released_once_its_october_is_over():
    days = [(2026, 11, 1), (2040, 10, 31), (2040, 11, 1)]
    first, before, after = (newest_minor(datetime.date(*day)) for day in days)
    assert (first >= 15, before, after) == (True, 28, 29)


def test_a_gpu_cell_spreads_its_tests_but_for_those_with_processes(init):
    files = {"pyproject.toml": f'{PROJECT}dependencies = ["cupy-cuda12x"]', "test_a.py": FORKS}
    ipc, rest = init(files)[0].groups
    assert (rest.split, rest.workers, ipc.workers) == ("test", None, 1)


def test_a_repository_of_several_packages_is_named_as_one(init):
    folders = ("core", "libs/extra", "tests/sample", ".tox/x")
    init({"test_a.py": PASSING, **{f"{folder}/pyproject.toml": PROJECT for folder in folders}})
    assert "holds more packages: core, libs/extra. " in init.stderr


SOURCES = {
    "group and extra": (
        {
            "pyproject.toml": f"""{PROJECT}optional-dependencies.testing = ["a"]
            [dependency-groups]
            dev = ["pytest"]
            Tests = ["b"]""",
            "requirements-test.txt": "c",
        },
        {"dependency_groups": ("Tests",), "extras": ("testing",)},
    ),
    "dev group with pytest": (
        {
            "pyproject.toml": f"""{PROJECT}[dependency-groups]
            dev = [{{ include-group = "unit_tools" }}]
            unit-tools = ["pytest"]"""
        },
        {"dependency_groups": ("dev",)},
    ),
    "groups for kinds of tests": (
        {"pyproject.toml": f'{PROJECT}[dependency-groups]\ntest-docs = ["a"]\ntest-unit = ["b"]'},
        {"dependency_groups": ("test-unit",)},
    ),
    "dev group without pytest": (
        {"pyproject.toml": f'{PROJECT}[dependency-groups]\ndev = ["ruff"]'},
        {},
    ),
    "requirement file": (
        {"setup.py": "", "requirements/test.txt": "a", "requirements/docs.txt": "-r gone.txt"},
        {"requirements": ("requirements/test.txt",)},
    ),
    "setup.cfg": (
        {"setup.py": "", "setup.cfg": "[options.extras_require]\ntest =\n  a\n  b>=1 # 100%"},
        {"extras": ("test",)},
    ),
    "setup.py": (
        {"setup.py": "N = ['a', f()]\nsetuptools.setup(packages=f(), tests_require=N + ['b>1'])"},
        {"deps": ("a", "b>1")},
    ),
    "tox.ini": (
        {
            "pyproject.toml": f'{PROJECT}optional-dependencies.fast = ["a"]',
            "needs.txt": "b",
            "tox.ini": "[testenv]\nextras = fast\ndeps =\n c>=1\n py38,old: d\n {[x]deps}\n"
            " -r{toxinidir}/needs.txt",
        },
        {"extras": ("fast",), "requirements": ("needs.txt",), "deps": ("c>=1",)},
    ),
    "poetry": (
        {
            "pyproject.toml": f"""{FLIT}[tool.poetry.group.test.dependencies]
            a = "^1.2"
            b = {{ version = "*", extras = ["x"], python = "<3.12" }}"""
        },
        {"deps": ("a>=1.2,<2", "b[x] ; python_version < '3.12'")},
    ),
    "hatch": (
        {"pyproject.toml": f'{PROJECT}[tool.hatch.envs.hatch-test]\nextra-dependencies = ["a"]'},
        {"deps": ("a",)},
    ),
    "not a package": (
        {"requirements.txt": "a", "dev-requirements.txt": "pytest", "test_a.py": PASSING},
        {"package": "none", "requirements": ("requirements.txt", "dev-requirements.txt")},
    ),
    "setup.py with a stray comma": (
        {"setup.py": "N = ['a'],\nsetup(packages=[], tests_require=N)"},
        {"deps": ("a",)},
    ),
    "optional gpu extra": (
        {"pyproject.toml": f'{PROJECT}optional-dependencies.gpu = ["cupy-cuda12x"]'},
        {},
    ),
    "extension in setup.py": (
        {"setup.py": "setup(packages=['a'], **dict(ext_modules=f()))"},
        {"package": "wheel"},
    ),
    "maturin": (
        {"pyproject.toml": '[build-system]\nrequires = ["maturin>=1"]', "src/a.rs": ""},
        {"package": "wheel"},
    ),
    "meson": (
        {"pyproject.toml": '[build-system]\nbuild-backend = "mesonpy"'},
        {"package": "wheel"},
    ),
}


@pytest.mark.parametrize(("files", "expected"), SOURCES.values(), ids=SOURCES)
def test_what_is_installed(init, files, expected):
    install = init(files)[0].install
    assert install == type(install)(install.python, None, **{"package": "editable", **expected})


@pytest.mark.parametrize(
    ("poetry", "standard"),
    [("^0.2.3", ">=0.2.3,<0.3"), ("~1.2.3", ">=1.2.3,<1.3"), ("1.2", "==1.2"), ("~=1.2", "~=1.2")],
)
def test_poetry_constraints(poetry, standard):
    assert poetry_specifier(poetry) == standard


def test_a_pytest_too_old_for_the_worker_is_left_out(init):
    files = {"setup.py": "", "test-requirements.txt": "pytest==7.4.0\npluggy==1.0\na==1 --hash=x"}
    [cell] = init(files)
    assert (cell.install.requirements, cell.install.deps) == ((), ("a==1",))
    assert "left out pytest==7.4.0" in init.stderr


def test_setuptools_would_take_the_matrices_for_a_package(init):
    text = """[project]
    name = "demo"
    dependencies = ["a"]
    optional-dependencies = { test = ["b"], fast = ["c"] }
    [dependency-groups]
    test = ["demo[fast]"]"""
    [cell] = init({"pyproject.toml": text, "demo/__init__.py": "", "tests/__init__.py": ""})
    assert (cell.install.package, cell.install.deps) == ("none", ("a", "c", "b"))
    assert 'include = ["demo", "demo.*"]' in init.stderr


@pytest.mark.parametrize(
    ("dependency", "majors"),
    [
        ("cuda-python", ["12", "13"]),
        ("cuda.core>=0.3", ["12", "13"]),
        ("cuda_bindings>12.9,<13", ["12"]),
        ("cuda-core[cu13]", ["13"]),
        ("cupy-cuda12x", ["12"]),
        ("numpy", [None]),
    ],
)
def test_cuda_dependencies_bring_an_axis_and_a_gpu(init, dependency, majors):
    cells = init({"pyproject.toml": f'{PROJECT}dependencies = ["{dependency}"]'})
    assert [cell.axes.get("cuda") for cell in cells] == majors
    assert {cell.group("parallel").gpus for cell in cells} == {int(majors != [None])}


def test_each_cuda_major_gets_its_own_extra_and_group(init):
    text = f"""{PROJECT}optional-dependencies = {{ test = [], cu11 = [], cu12 = [], cu13 = [] }}
    [dependency-groups]
    test-cu13 = ["a"]"""
    installs = [cell.install for cell in init({"pyproject.toml": text})]
    assert [(own.cuda, own.extras, own.dependency_groups) for own in installs] == [
        ("12", ("test", "cu12"), ()),
        ("13", ("test", "cu13"), ("test-cu13",)),
    ]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("pytest.toml", '[pytest]\naddopts = ["-n4"]'),
        (".pytest.toml", '[pytest]\naddopts = ["-n", "auto"]'),
        ("pytest.ini", "[pytest]\naddopts = -ra\n  --dist=load"),
        (".pytest.ini", "[pytest]\nrequired_plugins = pytest-xdist"),
        ("pyproject.toml", '[tool.pytest]\naddopts = ["-n4"]'),
        ("pyproject.toml", '[tool.pytest.ini_options]\naddopts = "-p no:randomly -n 4"'),
        ("tox.ini", "[pytest]\naddopts = -n 4"),
        ("setup.cfg", "[tool:pytest]\naddopts = -n 4"),
        ("tests/pytest.ini", "[pytest]\naddopts = -n 4"),
    ],
)
def test_plugins_that_the_settings_need_are_installed(init, name, text):
    [cell] = init({name: text})
    assert cell.install.deps == ("pytest-xdist",)
    assert cell.tests == (("tests",) if "/" in name else ())


def test_only_the_first_settings_file_counts(init):
    first = "[pytest]\naddopts = --cov\nrequired_plugins = pytest-cov>=5\ntimeout = 1200"
    [cell] = init({"pytest.ini": first, "tox.ini": "[pytest]\naddopts = -n 4"})
    assert cell.install.deps == ("pytest-cov>=5", "pytest-timeout")
    assert cell.group("parallel").timeout == 1200


def test_ipc_takes_the_modules_that_start_processes(init):
    [cell] = init(
        {
            "pytest.ini": "[pytest]\ntestpaths = t\npython_files = check_*.py",
            "t/check_pool.py": "from concurrent.futures import ProcessPoolExecutor",
            "t/check_fork.py": "import os\ndef test():\n    os.fork()",
            "t/check_words.py": "# import multiprocessing\nNAME = 'multiprocessing'",
            "t/check_threads.py": "from multiprocessing.pool import ThreadPool",
            "t/check_broken.py": "def (",
            "t/ipc/check_a.py": FORKS,
            "t/ipc/check_b.py": "import torch.multiprocessing as mp",
            "t/helper.py": FORKS,
            "t/env/pyvenv.cfg": "",
            "t/env/check_installed.py": FORKS,
            "elsewhere/check_c.py": FORKS,
        }
    )
    ipc = cell.group("ipc")
    assert ipc.paths == ("t/check_fork.py", "t/check_pool.py", "t/ipc")
    assert (ipc.threads, ipc.workers) == (1, 1)
    assert "cannot parse t/check_broken.py" in init.stderr


def test_slow_takes_registered_and_used_markers(init):
    settings = "[pytest]\nmarkers =\n  very_slow(why): minutes\n  not_slow: quick\n  db: slow too"
    [cell] = init({"pytest.ini": settings, "test_a.py": "pytestmark = pytest.mark.slow"})
    assert cell.group("slow").markers == "slow or very_slow"


@pytest.mark.parametrize("name", ["{root}", "{{x}}}", "a[1] # é😀", "a'b"])
def test_a_file_name_stays_text(init, name):
    module = f"test_{name}.py"
    [cell] = init({module: FORKS})
    assert cell.group("ipc").paths == (module,)


@posix_only
def test_a_file_name_cannot_add_a_setting(init):
    module = 'test_"]\ngpus = 9\n\\.py'
    [cell] = init({module: FORKS})
    [path] = cell.group("ipc").paths
    assert reaches(path, module)
    assert cell.group("ipc").gpus == 0


def test_none_of_the_code_is_run(init, project):
    code = "open('ran', 'w')\n"
    init(dict.fromkeys(["setup.py", "noxfile.py", "conftest.py", "test_a.py"], code))
    assert not (project.root / "ran").exists()


@pytest.mark.parametrize(
    ("sessions", "name"),
    [
        ("def lint(session): ...", "tests"),
        ("def tests(session): ...", "matrix"),
        ("def tests(session): ...\n@nox.session(name='matrix')\ndef b(session): ...", "matrix2"),
    ],
)
def test_an_existing_noxfile_is_kept_and_its_names_are_avoided(init, project, sessions, name):
    own = f"import nox\n@nox.session\n{sessions}\n"
    assert init({"noxfile.py": own, "test_a.py": PASSING})[0].matrix == name
    assert (project.root / "noxfile.py").read_text() == own
    assert init.stderr.endswith(f"then run: nox -s {name}\n")
    project.write("noxfile.py", own + init.stdout)
    assert f"{name}-py3" in project.nox("-l").expect(0).stdout


def test_a_noxfile_that_registers_needs_no_lines(init):
    init({"noxfile.py": NOXFILE, "test_a.py": PASSING})
    assert init.stdout == ""


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "run init in a project's root"),
        ({"matrices/tests.toml": "# mine", "setup.py": ""}, "init overwrites nothing"),
        ({"matrices": "", "setup.py": ""}, "matrices is not a folder"),
        ({"pyproject.toml": "project = 1"}, "pyproject.toml: project: expected a table"),
        ({"pyproject.toml": "[project"}, "pyproject.toml: not valid TOML"),
        ({"pyproject.toml": f"{PROJECT}dependencies = [1]"}, "project.dependencies: expected"),
        ({"pyproject.toml": f'{PROJECT}requires-python = "<3.10"'}, "cells need 3.10 or newer"),
    ],
)
def test_bad_input_gets_one_error_and_changes_nothing(init, project, files, message):
    init(files, code=2)
    assert init.stderr.count("error: ") == 1
    assert message in init.stderr
    on_disk = (path for path in project.root.rglob("*") if path.is_file())
    assert {p.relative_to(project.root).as_posix(): p.read_text() for p in on_disk} == files


@pytest.mark.parametrize(
    ("files", "note"),
    [
        ({"pyproject.toml": f'{PROJECT}requires-python = "new"'}, "'new' is not a range"),
        ({"pyproject.toml": '[dependency-groups]\na = [{include-group = "a"}]'}, "Cyclic"),
        ({"pyproject.toml": f"{PROJECT}[tool]\nhatch = 1"}, "tool.hatch: expected a table"),
        ({"setup.py": "setup(packages=[], extras_require=['a'])"}, "extras_require: expected"),
        ({"setup.py": "setup(packages=[], python_requires=3)"}, "python_requires: expected"),
        ({"setup.cfg": "no section"}, "not valid INI"),
        ({"tox.toml": "[env"}, "tox.toml: not valid TOML"),
        ({"pytest.ini": "[pytest]\naddopts = -k 'a"}, "pytest.addopts: no closing quotation"),
        ({"requirements-test.txt": "-r gone.txt"}, "gone.txt: cannot be read"),
    ],
)
def test_metadata_that_cannot_be_read_is_a_note(init, files, note):
    assert init({**files, "test_a.py": PASSING})
    assert any(
        line.startswith("note: passed over") and note in line for line in init.stderr.split("\n")
    )


def test_an_optional_gpu_extra_is_only_mentioned(init):
    [cell] = init({"setup.py": "setup(packages=[], extras_require={'gpu': ['cupy-cuda12x']})"})
    assert cell.group("parallel").gpus == 0
    assert "may also need the extra gpu" in init.stderr


def test_names_with_a_uv_source_stay_names(init):
    """A run finds their sources, which may change after init."""
    text = """[project]
    name = "root"
    dependencies = ["six>=1", "idna"]
    [tool.uv]
    package = false
    sources = { six = { path = "six" }, idna = { index = "private" } }"""
    [cell] = init({"pyproject.toml": text})
    assert cell.install.deps == ("six>=1", "idna")


@pytest.mark.parametrize(
    ("hook", "plugin", "lines"),
    [
        ("pytest_collection_modifyitems", "pytest-xdist", ['# collect = "lazy"']),
        ("pytest_sessionfinish", "a", ['# session-hooks = "xdist"']),
        ("pytest_sessionfinish", "pytest-xdist", []),
        ("pytest_configure", "a", []),
    ],
)
def test_a_quicker_way_with_hooks_is_proposed_as_a_comment(init, project, hook, plugin, lines):
    files = {"tests/conftest.py": f"def {hook}(): ...", "tests/unit/test_a.py": PASSING}
    init({**files, "requirements-test.txt": plugin})
    text = (project.root / "matrices/tests.toml").read_text()
    assert re.findall(r"(?m)^.*(?:collect|session-hooks) = .*", text) == lines
    assert (f"tests/conftest.py has {hook}" in text) == bool(lines)


def test_tests_outside_the_folder_of_pytests_settings_are_named(init, project):
    init({"tests/pytest.ini": "[pytest]", "tests/test_a.py": PASSING, "pkg/test_b.py": PASSING})
    assert "leaves out pkg/test_b.py" in (project.root / "matrices/tests.toml").read_text()
