"""Whatever makes plain pytest red is red here, and our own machinery changes no outcome."""

from xml.etree import ElementTree

import pytest
from harness import PASSING, posix_only

COUNTS_A_FAILURE = """
    import pytest
    @pytest.fixture(scope="session", autouse=True)
    def audit(request):
        yield
        request.session.testsfailed += 1
"""
STOPS_THE_SESSION = COUNTS_A_FAILURE.replace("testsfailed += 1", "shouldfail = 'audit failed'")
SETS_THE_STATUS = """
    def pytest_sessionfinish(session):
        print("two files were left over")
        session.exitstatus = 7
"""


@pytest.mark.parametrize(
    ("conftest", "problem", "details"),
    [
        (COUNTS_A_FAILURE, "counted a failure of its own", ""),
        (STOPS_THE_SESSION, "audit failed", ""),
        (SETS_THE_STATUS, "exit status to 7", "two files were left over"),
    ],
    ids=["counted", "stopped", "set"],
)
def test_a_failing_exit_status_is_red_however_it_was_set(project, conftest, problem, details):
    project.matrix()
    project.write("conftest.py", conftest)
    project.write("test_a.py", PASSING)
    result = project.run().expect(1)
    assert problem in result.problems
    assert details in result.cell["problems"][0].get("details", "")


def test_shared_fixtures_are_torn_down_through_the_hooks(project):
    project.matrix()
    project.write(
        "conftest.py",
        """
        import logging, pytest
        @pytest.hookimpl(wrapper=True)
        def pytest_runtest_makereport(item):
            report = yield
            item.funcargs.get("page")
            if report.passed and "ERROR" in report.caplog:
                report.outcome, report.longrepr = "failed", "logged " + report.caplog.split()[-1]
            return report
        def pytest_runtest_teardown(item, nextitem):
            if nextitem is None:
                print(item.name, file=open("last.txt", "a"))
        @pytest.fixture(scope="session")
        def db():
            yield
            logging.error("db")
        """,
    )
    project.write(
        "pkg/__init__.py", "import logging\ndef teardown_module(): logging.error('package')"
    )
    project.write("pkg/test_a.py", "def test_a(db): pass")
    project.write("test_b.py", "def test_b(db): pass\ndef test_c(db): pass")
    project.write("test_empty.py")
    tests = project.run("-j1").expect(1).tests
    assert {name: test["message"] for name, test in tests.items()} == {
        "test_a": "logged package",
        "test_b": "",
        "test_c": "logged db",
    }
    assert (project.root / "last.txt").read_text() == "test_c\n"


@posix_only
def test_a_piped_standard_error_and_pytests_own_plugins_turned_off(project):
    project.matrix("""wrapper = ["sh", "-c", '{ "$@" 2>&1 >&3 | cat >&2; } 3>&1', "-"]""")
    project.write("test_a.py", "import warnings\nwarnings.simplefilter('error')\n" + PASSING)
    project.write(
        "test_b.py",
        "import warnings, pytest\ndef test_b():\n    with pytest.raises(UserWarning): warnings.warn('')",
    )
    off = ("capture", "warnings", "logging", "cacheprovider", "tmpdir", "terminal")
    result = project.run("-j1", "--", *(f"-pno:{name}" for name in off)).expect(0)
    assert result.outcomes == {"test_ok": "passed", "test_b": "passed"}


def test_narrowing_is_read_from_the_parsed_options(project):
    project.matrix()
    project.write("pytest.ini", "[pytest]\naddopts = -k 'not never'")
    project.write("test_a.py", f"{PASSING}def test_bad(): assert False")
    assert "narrowed" not in project.run("--", "-v").expect(1).cell
    assert project.run("--", "-vk", "ok").expect(0).cell["narrowed"]
    project.write(
        "conftest.py",
        """
        def pytest_addoption(parser): parser.addoption("--quick", action="store_true")
        def pytest_collection_modifyitems(config, items):
            items[:] = [item for item in items if "ok" in item.name or not config.option.quick]
        """,
    )
    project.run("--", "--quick").expect(0)
    assert project.run("--failed").expect(1).outcomes == {"test_bad": "failed"}


def test_a_doctest_says_what_differed_and_no_colour_enters_the_record(project):
    project.matrix('pytest-args = ["--doctest-modules", "--color=yes"]')
    project.write(
        "test_a.py",
        r'''
        import logging
        def wrong():
            """
            >>> print("a\\nb")
            a
            c
            """
        def raises():
            """
            >>> 1 / 0
            """
        def test_colours():
            logging.error("logged")
            assert {"a": 1} == {"a": 2}, "\x1b[31mred\x1b[0m"
        ''',
    )
    result = project.run(env={"FORCE_COLOR": "1"}).expect(1)
    assert {name: test["message"] for name, test in result.tests.items()} == {
        "test_a.wrong": r'>>> print("a\nb"): expected c, got b',
        "test_a.raises": ">>> 1 / 0: raised ZeroDivisionError: division by zero",
        "test_colours": "AssertionError: red",
    }
    assert "\\u001b" not in (result.out / "report.json").read_text()
    log = (result.out / result.cell["workers"][0]["log"]).read_text()
    assert "FAILURES" not in log


def test_the_garbage_collector_still_sees_what_a_conftest_made(project):
    project.matrix()
    project.write(
        "conftest.py",
        """
        import pytest
        POOL = [[open(__file__)]]
        POOL[0].append(POOL[0])
        @pytest.fixture
        def pool(): return POOL
        """,
    )
    project.write("test_a.py", "def test_a(pool): pool.clear()")
    result = project.run("--", "-Werror").expect(1)
    assert result.problems.startswith("pytest failed as it finished: ")
    assert "unclosed file" in result.cell["problems"][0]["details"]


LEAKS = """
    import os, pytest
    @pytest.fixture(scope="{scope}")
    def pool():
        yield
        {teardown}
    def test_user(pool): pass
"""


@pytest.mark.parametrize(
    ("teardown", "last", "outcome"),
    [
        ("assert 0", "@pytest.mark.xfail\n    def test_last(): assert 0", "error"),
        ("os._exit(3)", "def test_last(): pass", "crashed"),
    ],
)
def test_no_xfail_or_retry_of_the_last_test_excuses_anothers_fixture(
    project, teardown, last, outcome
):
    project.matrix("retries = 1")
    project.write("test_a.py", LEAKS.format(scope="session", teardown=teardown) + f"    {last}")
    assert project.run().expect(1).outcomes == {"test_user": "passed", "test_last": outcome}


def test_a_tests_own_crash_is_retried_though_anothers_fixture_ended_before(project):
    project.matrix("retries = 1")
    project.write(
        "test_a.py",
        """
        import os, pytest
        @pytest.fixture(scope="session")
        def mine():
            yield
            os.path.exists("seen") or os.mkdir("seen") or os._exit(3)
        @pytest.fixture(scope="module")
        def anothers(): pass
        def test_first(anothers): pass
        def test_last(mine): pass
        """,
    )
    assert project.run().expect(0).outcomes["test_last"] == "flaky"


def test_an_xfail_still_covers_the_tests_own_fixture(project):
    project.matrix()
    own = "@pytest.mark.xfail\n    def test_user(pool, tmp_path_factory): assert 0"
    text = LEAKS.format(scope="function", teardown="assert 0")
    project.write("test_a.py", text.replace("def test_user(pool): pass", own))
    assert project.run().expect(0).outcomes == {"test_user": "xfailed"}


def test_a_hook_that_misses_its_state_does_not_hide_a_late_teardowns_error(project):
    project.matrix()
    project.write(
        "conftest.py",
        """
        import pytest
        begun = set()
        def pytest_runtest_setup(item): begun.add(item)
        @pytest.hookimpl(hookwrapper=True)
        def pytest_runtest_teardown(item):
            yield
            begun.remove(item)
        """,
    )
    project.write("a/__init__.py", "def teardown_module(): raise OSError('leaked')")
    project.write("a/test_a.py", "def test_a(): pass")
    project.write("b/test_b.py", PASSING)
    assert project.run("-j1").expect(1).tests["test_a"]["message"] == "OSError: leaked"


def test_a_flaky_test_does_not_hide_the_status_that_a_hook_sets(project):
    project.matrix("retries = 1")
    flaky = "def test_b(): assert os.path.exists('seen') or os.mkdir('seen')"
    project.write("test_a.py", f"import os\ndef test_a(): os.environ['LEAK'] = '1'\n{flaky}")
    hook = "import os\ndef pytest_sessionfinish(session):\n    session.exitstatus |= {}"
    project.write("conftest.py", hook.format("'LEAK' in os.environ"))
    assert "exit status to 1" in project.run().expect(1).problems
    (project.root / "seen").rmdir()
    project.write("conftest.py", hook.format("session.exitstatus"))
    assert project.run().expect(0).outcomes == {"test_a": "passed", "test_b": "flaky"}


def test_a_test_that_is_added_during_the_run_is_missed_aloud(project):
    project.matrix()
    added = "pytest.Function.from_parent(request.node.parent, name='late', callobj=lambda: 0)"
    project.write(
        "test_a.py", f"import pytest\ndef test_a(request): request.session.items.append({added})"
    )
    assert "test_a.py::late was added" in project.run().expect(1).problems


def test_a_plugins_own_notes_on_a_report_change_no_outcome(project):
    project.matrix()
    project.write(
        "conftest.py",
        """
        import pytest
        @pytest.hookimpl(wrapper=True)
        def pytest_runtest_makereport():
            report = yield
            report.context = "firefox"
            report.user_properties += [{"ticket": 1}, ("pair", 2)]
            return report
        """,
    )
    project.write("test_a.py", PASSING)
    assert project.run().expect(0).tests["test_ok"]["properties"] == [["pair", "2"]]


def test_an_options_value_is_not_taken_for_a_path(project):
    project.matrix('tests = ["tests"]')
    project.write("pytest.ini", "[pytest]\naddopts = more")
    project.write("more/test_more.py", PASSING)
    project.write("tests/test_a.py", "def test_bad(): assert 0")
    assert len(project.run("--", "--junit-prefix", "more").expect(1).tests) == 2


def test_each_cell_keeps_its_own_junit_file_and_its_own_collect_only(project):
    listing = 'overrides = [{ when.kind = "a", pytest-args = "--collect-only" }]'
    project.matrix(f'pytest-args = "--junitxml={{kind}}.xml"\n{listing}', axes='kind = ["a", "b"]')
    project.write("test_a.py", PASSING)
    cells = project.run().expect(1).record["cells"]
    assert [cell["verdict"] for cell in cells] == ["failed", "passed"]
    for kind, cell in zip("ab", cells, strict=True):
        suites = ElementTree.parse(project.root / f"{kind}.xml").iter("testsuite")
        assert [suite.get("name") for suite in suites] == [cell["id"]]
    project.matrix()
    project.write("conftest.py", "def pytest_configure(config): config.option.xmlpath = 'c.xml'")
    project.run().expect(0)
    assert "test_ok" in (project.root / "c.xml").read_text()
