"""Order, ties, a group's `env` and changing ids: each test is found, and runs where it should."""

import json
import re

import pytest
from harness import PASSING
from their_plugins import as_if_slow


def ran(result):
    lists = (worker["tests"] for worker in result.cell["workers"])
    return [[test.partition("::")[2] for test in tests] for tests in lists if tests]


@pytest.mark.parametrize("collect", ["auto", "all"])
def test_an_xdist_group_stays_in_one_worker(project, collect):
    project.matrix(f'split = "test"\ncollect = "{collect}"')
    project.write("pytest.ini", "[pytest]\naddopts = --strict-markers")
    for name in "abc":
        tied = f"@pytest.mark.xdist_group('printer')\ndef test_{name}(): time.sleep(0.2)\n"
        free = f"def test_free_{name}(): pass"
        project.write(f"test_{name}.py", f"import pytest, time\n{tied * (name != 'b')}{free}")
    as_if_slow(project, ["test_a.py", "test_b.py", "test_c.py"])
    result = project.run("-j2", "--repeat", "2").expect(0)
    assert len(result.tests) == 5
    assert sum("test_a test_c" in " ".join(tests) for tests in ran(result)) == 2
    shard = project.run("--shard", "1/2").expect(0)
    if collect == "all":
        assert set(shard.tests) == {"test_a", "test_free_a", "test_c", "test_free_c"}
    else:
        assert 'collect = "all" keeps it in one' in shard.cell["notices"][0]


@pytest.mark.parametrize(
    ("params", "given", "value"),
    [
        (", params=SIZES", None, "request.param"),
        ("", "'model', SIZES, indirect=True", "request.param"),
        ("", "'size', SIZES, scope='session'", "size"),
    ],
    ids=["own", "indirect", "direct"],
)
def test_a_wide_fixture_is_built_once_for_each_parameter(project, params, given, value):
    project.matrix()
    project.write(
        "tests/deep/conftest.py",
        f"""
        import pytest
        SIZES = ["small", "large"]
        @pytest.fixture(scope="session"{params})
        def model({value.partition(".")[0]}): print({value}, file=open("loads.txt", "a"))
        def pytest_generate_tests(metafunc): {f"metafunc.parametrize({given})" if given else "pass"}
        """,
    )
    for name in "abc":
        project.write(f"tests/deep/test_{name}.py", f"def test_{name}(model): pass")
    if given:  # which shows only once a module has been imported
        assert 'collect = "all"' in project.run("-j1").expect(0).cell["notices"][0]
        project.matrix('collect = "all"')
        (project.root / "loads.txt").unlink()
    assert len(project.run("-j1", "--repeat", "2").expect(0).tests) == 6
    assert (project.root / "loads.txt").read_text().split() == ["small", "large"] * 2


SORTERS = {
    "plain": "def pytest_collection_modifyitems(items): items.sort(key=name)",
    "wrapper": "@pytest.hookimpl(wrapper=True)\ndef pytest_collection_modifyitems(session):\n"
    "    yield\n    session.items[:] = sorted(session.items, key=name)",
    "finish": "def pytest_collection_finish(session): session.items.sort(key=name)",
}


@pytest.mark.parametrize("hook", SORTERS.values(), ids=SORTERS)
def test_a_hook_that_is_seen_to_order_modules_gets_its_order(project, hook):
    project.matrix()
    for name in "ab":
        project.write(f"test_{name}.py", f"def test_1{name}(): pass\ndef test_2{name}(): pass")
    project.write("conftest.py", f"import pytest\nname = lambda item: item.name\n{hook}")
    as_if_slow(project, ["test_a.py", "test_b.py"])
    result = project.run("-j2").expect(0)
    assert ran(result) == [["test_1a", "test_1b", "test_2a", "test_2b"]]
    [notice] = result.cell["notices"]
    assert notice.endswith("orders the tests across modules, so each group runs in one worker")


def test_a_collection_hook_sees_all_tests_unless_the_matrix_says_lazy(project):
    project.matrix()
    project.write(
        "conftest.py",
        """
        def pytest_collection_modifyitems(items):
            for item in items:
                if "test_load" not in {other.name for other in items}:
                    item.add_marker("skip")
        """,
    )
    project.write("test_a.py", "def test_load(): pass")
    project.write("test_b.py", "def test_report(): assert False")
    result = project.run().expect(1)
    assert result.outcomes == {"test_load": "passed", "test_report": "failed"}
    [notice] = result.cell["notices"]
    assert notice.startswith("pytest_collection_modifyitems of conftest.py")
    assert notice.endswith('set collect = "lazy"')
    project.matrix('collect = "lazy"')
    result = project.run().expect(0)
    assert (result.outcomes["test_report"], result.cell.get("notices")) == ("skipped", None)


@pytest.mark.parametrize("collect", ["lazy", "all"])
def test_a_groups_env_hides_no_test_and_no_error(project, collect):
    project.matrix(f'collect = "{collect}"\ngroups.slow = {{markers = "slow", env.SLOW = "cuda"}}')
    project.write("pytest.ini", "[pytest]\nmarkers = slow")
    start = "import os, pytest\nSLOW = os.environ.get('SLOW')\n"
    project.write(
        "test_broken.py",
        start + "if not SLOW: pytest.skip('', allow_module_level=True)\nimport absent",
    )
    project.write(
        "test_hidden.py",
        start + f"{PASSING}if SLOW:\n    @pytest.mark.slow\n    def test_hidden(): pass",
    )
    project.write(
        "test_renamed.py",
        start + "@pytest.mark.slow\n@pytest.mark.parametrize('on', [SLOW or 'cpu'])\n"
        "def test_on(on): assert on == 'cuda'",
    )
    assert project.run("-j2").expect(1).outcomes == {
        "test_broken.py": "error",
        **dict.fromkeys(("test_ok", "test_hidden", "test_on[cuda]"), "passed"),
    }


def test_a_marker_group_alone_does_not_run_after_other_groups_imports(project):
    project.matrix('groups.forks.markers = "forks"')
    project.write("pytest.ini", "[pytest]\nmarkers = forks")
    project.write("test_a.py", PASSING)
    project.write(
        "test_b.py",
        "import sys, pytest\n@pytest.mark.forks\ndef test_b(): assert 'test_a' not in sys.modules",
    )
    assert project.run("--group", "forks").expect(0).outcomes == {"test_b": "passed"}


def test_a_rerun_finds_random_ids_and_paths_under_the_same_configuration(project):
    project.matrix()
    project.write("pytest.ini", "[pytest]")
    project.write("inner/pytest.ini", "[pytest]\npython_functions = check_*")
    project.write(
        "inner/test_a.py",
        """
        import uuid, pytest
        @pytest.mark.parametrize(("token", "n"), [(uuid.uuid4().hex, n) for n in range(3)])
        def test_random(token, n): assert n != 1
        PATHS = [__file__, __file__ + "c"]
        @pytest.mark.parametrize("path", PATHS, ids=PATHS)  # or pytest shortens a long one
        def test_path(path): assert path.endswith("c")
        """,
    )

    def failures(result):
        return [re.sub(r"\[.*[-/\\]", "[", name) for name in result.expect(1).tests]

    first = project.run().expect(1)
    random, path = (test["id"] for test in first.cell["tests"] if test["outcome"] == "failed")
    expected = ["test_random[1]", "test_path[test_a.py]"]
    assert failures(project.run("--failed")) == expected
    elsewhere = path.replace(project.root.name, "another-checkout")
    assert failures(project.run(f"--test={random}", f"--test={elsewhere}")) == expected
    again = project.reporting("repro", first.out).expect(1)
    assert again.outcomes == first.outcomes
    mistyped = project.run("--test=inner/test_a.py::test_random[one]").expect(2)
    assert "there is no test" in mistyped.problems


def test_options_with_an_equals_sign_name_paths_from_the_root_too(project):
    project.matrix('cwd = "sub"')
    project.write("sub/pytest.ini", "[pytest]")
    project.write("sub/test_a.py", f"{PASSING}def test_bad(): assert False")
    project.write("sub/test_b.py", "assert False")
    args = ["--ignore=sub/test_b.py", "--deselect=sub/test_a.py::test_bad"]
    assert project.run("--", *args).expect(0).outcomes == {"test_ok": "passed"}


@pytest.mark.parametrize(
    ("wrapper", "advice"),
    [(["coverage", "run"], "pytest-cov"), (["/opt/mpiexec", "-n", "2"], 'command = ["mpiexec"')],
)
def test_a_wrapper_that_cannot_work_is_refused_with_what_to_use(project, wrapper, advice):
    project.matrix(f"wrapper = {json.dumps(wrapper)}")
    refusal = project.run().expect(2).stderr
    assert "matrices/m.toml: wrapper: " in refusal
    assert advice in refusal
    assert project.cli("check").expect(2).stderr == refusal


def test_an_item_that_a_hook_adds_for_the_whole_session_runs_once_and_last(project):
    project.matrix()
    project.write(
        "conftest.py",
        """
        import pytest
        class Audit(pytest.Item):
            def runtest(self): assert len(self.session.items) == 3
        def pytest_collection_modifyitems(session, items):
            items.append(Audit.from_parent(items[-1].parent, name="audit"))
        """,
    )
    for name in "ab":
        project.write(f"test_{name}.py", f"def test_{name}(): pass")
    result = project.run("-j1").expect(0)
    assert ran(result) == [["test_a", "test_b", "audit"]]
    [notice] = result.cell["notices"]
    assert "so each worker imports every module" in notice


def test_under_pyargs_paths_may_be_dotted_and_junit_names_hold_no_environment(own_project):
    own_project.matrix('threads = 1\ntests = "installed"\ngroups.own.paths = "installed.test_a"')
    own_project.cli("check").expect(2)
    own_project.write("pytest.ini", "[pytest]\naddopts = --pyargs")
    own_project.cli("check").expect(0)
    where = "import sysconfig; print(sysconfig.get_path('purelib'))"
    site = own_project.cli("exec", "m", "--", "python", "-c", where).expect(0).stdout.strip()
    own_project.write(f"{site}/installed/__init__.py")
    own_project.write(f"{site}/installed/test_a.py", PASSING)
    [case] = own_project.run().expect(0).junit.iter("testcase")
    assert (case.get("classname"), case.get("name")) == ("installed.test_a", "test_ok")
    assert case.get("group") == "own"


def test_a_wrapper_in_a_subfolder_that_goes_first_sees_all_tests(project):
    project.matrix()
    project.write("pytest.ini", "[pytest]\nmarkers = unit")
    project.write(
        "deep/unit/conftest.py",
        """
        import pytest
        @pytest.hookimpl(hookwrapper=True, tryfirst=True)
        def pytest_collection_modifyitems(items):
            for item in items: item.add_marker("unit")
            yield
        """,
    )
    project.write("deep/unit/test_a.py", "def test_a(): assert False")
    assert project.run("--", "-m", "unit").expect(1).outcomes == {"test_a": "failed"}


def test_a_fixture_that_looks_at_the_sessions_tests_sees_them_all(project):
    project.matrix()
    project.write(
        "conftest.py",
        """
        import pytest
        @pytest.fixture(scope="session", autouse=True)
        def names(request): return [item.name for item in request.session.items]
        """,
    )
    for name in "abc":
        project.write(f"test_{name}.py", f"def test_{name}(names): assert len(names) == 3")
    assert len(project.run("-j1").expect(0).tests) == 3


def test_a_named_test_runs_though_the_module_of_another_does_not_import(project):
    project.matrix()
    project.write("test_a.py", "import absent\ndef test_a(): pass")
    project.write("test_b.py", "def test_b(): pass")
    result = project.run("--", "test_a.py::test_a", "test_b.py::test_b").expect(1)
    assert result.outcomes == {"test_a.py": "error", "test_b": "passed"}
    for absent in ("test_b.py::test_c", "test_b.py::test_b::case"):
        mistyped = project.run("--", "test_a.py::test_a", absent).expect(2)
        assert absent in mistyped.problems
