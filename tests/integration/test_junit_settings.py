"""What pytest's JUnit settings and pytest-timeout come to, beside plain pytest."""

import xml.etree.ElementTree as ElementTree

import pytest
from harness import CELL, FREE_THREADED, PASSING, PYTHON, exhaustive
from their_plugins import common_plugins

SUITE = """
    import logging, sys, time, pytest

    @pytest.fixture(autouse=True)
    def talks(record_testsuite_property):
        record_testsuite_property("board", "<b>")
        print("said-out"), print("said-err", file=sys.stderr), logging.error("said-log")
        time.sleep(0.2)

    def test_ok(record_xml_attribute): record_xml_attribute("assertions", "3")
    class TestInner:
        def test_bad(self): assert 0
    def test_renamed(record_xml_attribute): record_xml_attribute("classname", "other")
"""


def facts(root):
    def said(case, tag):
        text = "".join(element.text for element in case.findall(tag))
        return {word for word in ("said-out", "said-err", "said-log") if word in text}

    cases = {
        case.get("name"): (
            {name: value for name, value in case.items() if name not in ("time", "group")},
            float(case.get("time")) >= 0.2,
            said(case, "system-out"),
            said(case, "system-err"),
        )
        for case in root.iter("testcase")
    }
    return cases, root.find("testsuite/properties/*[@name='board']").get("value")


@pytest.mark.parametrize(
    ("version", "settings"),
    [
        ("9", "junit_family=xunit1 junit_logging=all junit_duration_report=call"),
        exhaustive("8.4", "junit_logging=out-err junit_log_passing_tests=false"),
    ],
)
def test_junit_says_what_pytests_own_would(project, version, settings):
    project.matrix(common_plugins(version))
    project.write("pytest.ini", "\n".join(["[pytest]", "junit_suite_name=own", *settings.split()]))
    project.write("tests/test_a.py", SUITE)
    project.cli("exec", CELL, "--", "pytest", "--junit-prefix=gpu", "--junitxml=p.xml").expect(1)
    result = project.run("--", "--junit-prefix=gpu").expect(1)
    assert not result.problems
    assert facts(result.junit) == facts(ElementTree.parse(project.root / "p.xml"))
    assert result.junit.find("testsuite").get("name") == "own"
    for file in ("p.xml", result.out / "junit.xml"):
        assert "no test changed" in project.cli("diff", file, result.out).expect(0).stdout


def test_diff_takes_one_cell_of_many(project):
    project.matrix('env.MODE = "{mode}"', axes='mode = ["good", "bad"]')
    project.write("test_a.py", "import os\ndef test_a(): assert os.environ['MODE'] == 'good'")
    project.write("p.xml", '<testsuite><testcase classname="test_a" name="test_a"/></testsuite>')
    diff = "diff", "p.xml", project.run().expect(1).out, "--cell"
    assert "(1 result compared)" in project.cli(*diff, f"{CELL}-good").expect(0).stdout
    assert "1 newly failing" in project.cli(*diff, f"{CELL}-bad").expect(1).stdout
    assert f"{CELL}-good" in project.cli(*diff, f"{CELL}-god").expect(2).stderr


@pytest.mark.parametrize("python", [PYTHON, exhaustive(FREE_THREADED)])
def test_the_thread_method_of_pytest_timeout_is_a_timeout_with_its_stack(project, python):
    project.matrix('deps = "pytest-timeout"', python)
    project.write("pytest.ini", "[pytest]\ntimeout = 1.5\ntimeout_method = thread")
    stuck = "import os, time\ndef test_stuck(): time.sleep(60)\ndef test_exits(): os._exit(1)\n"
    project.write("test_a.py", stuck + PASSING)
    result = project.run().expect(1)
    assert result.outcomes == {
        "test_stuck": "timeout",
        "test_exits": "crashed",
        "test_ok": "passed",
    }
    assert result.tests["test_stuck"]["message"] == "timed out after 1.5 s"
    assert "line 2 in test_stuck" in result.tests["test_stuck"]["details"]
