"""A suite gives the same tests and outcomes as under plain pytest."""

import json
import xml.etree.ElementTree as ElementTree

import pytest
from harness import CELL, PASSING
from their_plugins import common_plugins

SUITE = {
    "pkg/__init__.py": '"""\n>>> 1 + 1\n2\n"""\ndef bad():\n    """\n    >>> 1\n    2\n    """',
    "tests/conftest.py": '"""\n>>> 3\n3\n"""\nimport pytest\n@pytest.fixture\ndef top(): return 1',
    "tests/deep/__init__.py": "",
    "tests/deep/conftest.py": "import pytest\n@pytest.fixture\ndef top(top): return top + 1",
    "tests/deep/test_deep.py": "def test_fixture(top): assert top == 2",
    "tests/test_skipped.py": "import pytest\npytest.importorskip('absent')",
    "tests/test_kinds.py": """
        import unittest, pytest
        from hypothesis import given, settings, strategies as st

        def test_fixture(top): assert top == 1
        def test_no_fixture(absent): pass
        @pytest.mark.xfail
        def test_xfail(): assert False
        @pytest.mark.xfail
        def test_xpass(): pass
        @pytest.mark.xfail(strict=True)
        def test_strict(): pass
        @pytest.mark.slow
        @pytest.mark.parametrize("text", ["a b", "x::y", "[z]", "\\x00\\x1b<&\\"", "é☃"])
        def test_ids(text): pass
        @pytest.mark.parametrize("word", list({"a", "b", "c", "d"}))
        def test_from_a_set(word): pass
        @settings(database=None, max_examples=5, deadline=None)
        @given(st.integers())
        def test_hypothesis(n): assert n == n
        @pytest.mark.asyncio
        async def test_async(): pass
        @pytest.mark.repeat(2)
        def test_repeated(): pass
        @pytest.mark.timeout(30)
        def test_with_a_limit(): pass

        class TestOld(unittest.TestCase):
            @classmethod
            def setUpClass(cls): cls.ready = True
            def test_ready(self): self.assertTrue(self.ready)
            @unittest.expectedFailure
            def test_expected(self): self.fail()
    """,
}


def cases(junit):
    kinds = ("failure", "error", "skipped")
    return sorted(
        (
            case.get("classname"),
            case.get("name"),
            [kind for kind in kinds if case.find(kind) is not None],
        )
        for case in junit.iter("testcase")
    )


@pytest.fixture
def with_plugins(project):
    def prepare(settings="", version="9"):
        project.matrix(common_plugins(version) + settings)
        return project

    return prepare


@pytest.mark.parametrize(
    ("version", "mode", "args"),
    [
        ("8.4", "prepend", []),
        ("9", "importlib", []),
        ("9", "append", ["-k", "ids or fixture", "-m", "not slow"]),
        (
            "8.4",
            "importlib",
            ["tests/test_kinds.py::TestOld", "tests/test_kinds.py::test_ids[x::y]", "pkg"],
        ),
    ],
)
def test_the_same_as_plain_pytest(with_plugins, version, mode, args):
    project = with_plugins('tests = ["tests", "pkg"]\ngroups.slow.markers = "slow"', version)
    for name, text in SUITE.items():
        project.write(name, text)
    options = f"-n auto --strict-markers --doctest-modules --junitxml=own.xml --import-mode={mode}"
    project.write("pytest.ini", f"[pytest]\nmarkers = slow\naddopts = {options}")
    project.cli("exec", CELL, "--", "pytest", "-n0", *args).expect(1)
    plain = cases(ElementTree.parse(project.root / "own.xml"))
    result = project.run("--", *args).expect(1)
    assert cases(result.junit) == plain
    assert len(plain) >= 4
    assert (project.root / "own.xml").read_bytes() == (result.out / "junit.xml").read_bytes()


def test_subtests_reruns_properties_and_warnings(with_plugins):
    project = with_plugins('groups.other.paths = "test_b.py"')
    warns = "import warnings\ndef warn(): warnings.warn('mind this')\n"
    project.write("shared.py", warns)
    project.write("test_b.py", "import shared\ndef test_b(): shared.warn()")
    project.write(
        "test_a.py",
        """
        import shared, unittest, pytest
        def test_subtests(subtests):
            for n in range(3):
                with subtests.test(n=n):
                    assert n != 0
        class TestOld(unittest.TestCase):
            def test_subtests(self):
                for n in range(2):
                    with self.subTest(n=n):
                        self.assertTrue(n)
        TRIES = []
        @pytest.mark.flaky(reruns=2)
        def test_rerun():
            TRIES.append(1)
            assert len(TRIES) > 1
        def test_property(record_property):
            record_property("a<b", "c&d")
            shared.warn()
        """,
    )
    result = project.run().expect(1)
    assert result.outcomes == {
        **dict.fromkeys(("test_subtests", "TestOld::test_subtests"), "failed"),
        **dict.fromkeys(("test_property", "test_b"), "passed"),
        "test_rerun": "flaky",
    }
    subtests = result.tests["test_subtests"]["subtests"]
    assert [one["outcome"] for one in subtests] == ["failed", "passed", "passed"]
    assert result.junit.find(".//property[@name='a<b']").get("value") == "c&d"
    assert result.stderr.count("UserWarning: mind this") == 1
    assert result.cell["warnings"][0]["count"] == 2


def test_coverage_is_combined_and_its_threshold_applies_to_the_total(with_plugins):
    project = with_plugins('groups.other.paths = "test_b.py"')
    project.write("lib.py", "".join(f"def {name}():\n    return 1\n" for name in "abc"))
    for name in "ab":
        project.write(f"test_{name}.py", f"import lib\ndef test_{name}(): lib.{name}()")
    options = "--cov=lib --cov-report=term --cov-report=json --cov-fail-under=80 -n auto"
    project.write("pytest.ini", f"[pytest]\naddopts = {options}")
    result = project.run().expect(0)
    totals = json.loads((project.root / "coverage.json").read_text())["totals"]
    assert (totals["covered_lines"], result.stderr.count("TOTAL")) == (5, 1)
    result = project.run("--", "--cov-fail-under=90").expect(1)
    assert "83.33% is below 90" in result.stderr
    assert result.junit.find(".//error") is not None


@pytest.mark.exhaustive
def test_the_coverage_report_repeats_a_configure_only_if_that_sets_coverage(with_plugins):
    project = with_plugins('pytest-args = ["--cov=lib", "--cov-fail-under=99", "-pno:xdist"]')
    project.write("lib.py", "def unused():\n    return 1")
    project.write("test_a.py", "import lib\ndef test_a(): pass")
    notes = "def pytest_configure(config):\n    print(end='x', file=open('calls', 'a'))\n"
    project.write("conftest.py", notes)
    assert "50.00% is below 99" in project.run().expect(1).stderr
    assert (project.root / "calls").read_text() == "x"
    turns_off = "    config.pluginmanager.get_plugin('_cov').options.cov_fail_under = 0"
    project.write("conftest.py", notes + turns_off)
    assert "TOTAL" in project.run().expect(0).stderr


def test_a_hook_that_gets_a_lead_only_for_an_installed_xdist_is_named(with_plugins):
    project = with_plugins("")
    project.write("conftest.py", "def pytest_sessionfinish(): pass")
    project.write("test_a.py", "def test_a(): pass")
    [notice] = project.run().expect(0).cell["notices"]
    assert "pytest_sessionfinish of conftest.py" in notice and "-p no:xdist" in notice


def test_maxfail_counts_across_the_run_and_lf_remembers_each_cell(project):
    project.matrix('groups.other.paths = "test_b.py"')
    for name in "ab":
        failing = "".join(f"def test_{name}{n}(): assert False\n" for n in range(2))
        project.write(f"test_{name}.py", f"{failing}def test_{name}_ok(): pass")
    for args, failed in ((["-x"], 1), (["--maxfail=3"], 3)):
        result = project.run("-j1", "--", *args).expect(1)
        assert list(result.outcomes.values()).count("failed") == failed
        assert "not-run" in result.outcomes.values()
    project.run().expect(1)
    assert list(project.run("--", "--lf").expect(1).outcomes.values()) == ["failed"] * 4


def test_collect_only_durations_and_options_that_need_a_terminal(project):
    project.matrix()
    project.write("test_a.py", "import time\ndef test_a():\n    print('said'); time.sleep(0.05)")
    listed = project.cli("run", "--", "--collect-only").expect(0)
    assert listed.stdout == f"test_a.py::test_a\t{CELL}\tparallel\n"
    result = project.run("-j2", "--", "--durations=1", "-s").expect(0)
    assert "s test_a.py::test_a" in result.stderr.partition("slowest durations")[2]
    assert "exec CELL -- pytest -s" in result.stderr
    assert "said" in (result.out / result.cell["workers"][0]["log"]).read_text()
    assert f"exec {CELL} -- pytest --pdb" in project.run("--", "--pdb").expect(2).stderr
    for args in (["--no-such-option"], ["test_a.py::absent"], ["-k", "a and"]):
        assert "pytest refused its arguments" in project.run("--", *args).expect(2).problems


def test_cwd_in_a_monorepo_keeps_ids_from_the_root_and_pytests_names_in_junit(project):
    project.matrix('cwd = "sub"\ntests = "sub/tests"\ngroups.a.paths = "sub/tests/test_a.py"')
    project.write("sub/pytest.ini", "[pytest]")
    project.write("sub/tests/test_a.py", "import os\ndef test_a(): assert os.path.isdir('tests')")
    project.write("sub/tests/test_b.py", PASSING)
    assert len(project.run().expect(0).tests) == 2
    result = project.run("--", "sub/tests/test_a.py::test_a").expect(0)
    assert [(test["id"], test["group"]) for test in result.cell["tests"]] == [
        ("sub/tests/test_a.py::test_a", "a")
    ]
    assert cases(result.junit) == [("tests.test_a", "test_a", [])]


def test_random_ids_are_run_once_by_another_worker(project):
    project.matrix('groups.slow.markers = "slow"')
    project.write(
        "test_a.py",
        """
        import uuid, pytest
        @pytest.mark.slow
        @pytest.mark.parametrize("name", [uuid.uuid4().hex for _ in range(3)])
        def test_a(name): pass
        """,
    )
    assert list(project.run().expect(0).outcomes.values()) == ["passed"] * 3


def test_hostile_and_huge_output_leaves_valid_bounded_reports(project):
    project.matrix()
    project.write(
        "test_a.py",
        r"""
        import os
        def test_a():
            os.write(1, b"start \x00\x07\x1b[2J\xff ]]> </testcase>" + b"x" * 5_000_000 + b" end")
            raise ValueError("\x00 \udc80 \ufffe <b>")
        """,
    )
    result = project.run().expect(1)
    text = result.junit.find(".//failure").text
    assert all(
        part in text for part in (r"start \x00\x07", "</testcase>", "characters cut", " end")
    )
    assert (result.out / "report.json").stat().st_size < 200_000
    assert "\x1b" not in result.stderr


def test_a_path_in_pytest_args_adds_to_tests(project):
    project.matrix('tests = "tests"\npytest-args = ["--doctest-modules", "src"]')
    project.write("src/lib.py", '"""\n>>> 1\n1\n"""')
    project.write("tests/test_a.py", PASSING)
    assert project.run().expect(0).outcomes == {"lib": "passed", "test_ok": "passed"}


def test_a_late_import_sees_what_it_would_under_plain_pytest(project):
    project.matrix()
    project.write(
        "conftest.py",
        """
        import os, pytest
        @pytest.fixture(scope="session", autouse=True)
        def moved(tmp_path_factory):
            os.environ["FROM_FIXTURE"] = "1"
            os.chdir(tmp_path_factory.mktemp("elsewhere"))
        """,
    )
    project.write("test_a.py", f"import warnings\nwarnings.simplefilter('error')\n{PASSING}")
    project.write(
        "test_b.py",
        """
        import os, warnings
        assert "FROM_FIXTURE" not in os.environ and os.path.exists("conftest.py")
        os.environ["FROM_IMPORT"] = "1"
        class TestNeverCollected:
            def __init__(self): pass
        def test_b():
            warnings.warn("no error")
            assert os.environ["FROM_FIXTURE"] and os.environ["FROM_IMPORT"]
            assert "elsewhere" in os.getcwd()
        """,
    )
    assert "cannot collect test class" in project.run("-j1").expect(0).stderr


def test_failed_forgets_a_test_that_is_gone_and_test_refuses_one(project):
    project.matrix()
    project.write("test_a.py", "def test_old(): assert False")
    project.run().expect(1)
    project.write("test_a.py", PASSING)
    assert "no test ran" in project.run("--failed").expect(1).problems
    assert project.run("--failed").expect(0).outcomes == {"test_ok": "passed"}
    result = project.run("--test", "test_a.py::test_ok", "--test", "test_a.py::test_old")
    assert "there is no test test_a.py::test_old" in result.expect(2).problems
