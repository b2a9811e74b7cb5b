"""From a red run to a green one: what triage finds among many failures, and what it writes."""

import json

import pytest
import tomlkit
from harness import FREE_THREADED
from packages import wheel

RUNNER = """
    import threading, time, pytest
    OWNER = {}

    @pytest.fixture
    def runner():
        def invoke():
            OWNER["now"] = threading.get_ident()
            time.sleep(0.005)
            return OWNER["now"] == threading.get_ident()
        return invoke
"""


def matrix_of(project):
    return tomlkit.parse((project.root / "matrices/m.toml").read_text()).unwrap()


@pytest.mark.exhaustive
def test_hundreds_of_failures_become_one_fixture_and_one_setting(project):
    project.matrix('after-failure = "continue"\npytest-args = "--tb=short"', FREE_THREADED)
    project.write("conftest.py", RUNNER)
    for module in range(8):
        lines = [f"def test_races_{n}(runner): assert runner(), 'no. {n}'" for n in range(25)]
        lines += [f"def test_fine_{n}(): pass" for n in range(30)]
        project.write(f"test_{module}.py", "\n".join(lines))
    project.write(
        "test_self.py",
        """
        class TestQueue:
            def setup_method(self): self.jobs = ["one"]
            def test_take(self): assert self.jobs.pop() == "one"
        """,
    )
    result = project.cli("triage", project.run().expect(1).out, "--apply", "--json").expect(1)
    findings = json.loads(result.stdout)
    assert len(findings) > 190
    assert {one["cause"] for one in findings} == {"threads"}
    tried = [
        (one["shared_fixtures"], one["passes_with_own_fixtures"])
        for one in findings
        if not one["like"]
    ]
    assert tried == [(["runner"], False), (["self"], True)]
    written = matrix_of(project)
    assert written["fixtures"] == "per-thread"
    assert written["groups"] == {"serial": {"uses": ["runner"], "threads": 1}}
    tests = project.run().expect(0).cell["tests"]
    assert sum(test["threads"] == 4 for test in tests) == 8 * 30 + 1


@pytest.mark.exhaustive
def test_the_check_adds_a_race_that_hid_in_the_first_run(project):
    project.matrix(python=FREE_THREADED)
    project.write("conftest.py", RUNNER)
    project.write("test_a.py", "def test_shows(runner): assert runner()")
    project.write(
        "test_b.py",
        """
        import os
        def test_hides(request): assert "HIDE" in os.environ or request.getfixturevalue("runner")()
        def test_fine(): pass
        def test_bug(): assert False
        """,
    )
    out = project.run(env={"HIDE": "1"}).expect(1).out
    result = project.cli("triage", out, "--apply").expect(1)
    assert "the check found test_b.py::test_hides racing too" in result.stderr
    assert "showed no further race in 4 runs" in result.stderr
    paths = matrix_of(project)["groups"]["serial"]["paths"]
    assert paths == ["test_a.py::test_shows", "test_b.py::test_hides"]


def test_a_test_that_needs_another_modules_import_makes_the_cell_import_everything(project):
    project.matrix("threads = 1")
    project.write("test_a.py", "import wsgiref\ndef test_a(): assert wsgiref.util")
    project.write("test_b.py", "import wsgiref.util\ndef test_b(): pass")
    result = project.cli("triage", project.run("-j1").expect(1).out, "--apply", "--json").expect(1)
    assert [one["cause"] for one in json.loads(result.stdout)] == ["imports"]
    assert "does not mend" not in result.stderr
    assert matrix_of(project)["collect"] == "all"
    project.run("-j1").expect(0)


@pytest.mark.exhaustive
def test_since_names_the_bump_that_broke_a_test(project):
    names, wheels = ("alpha", "beta", "gamma"), project.root / "wheels"

    def run_with(version):
        for name in names:
            wheel(wheels, name, version)
        deps = [f"wheels/{name}-{version}-py3-none-any.whl" for name in names]
        project.matrix(f"threads = 1\ndeps = {json.dumps(deps)}")
        return project.run()

    project.write(
        "test_a.py",
        """
        import os, beta
        def test_bumped(): assert beta.VERSION == "1"
        def test_edited(): int(os.environ["NUMBER"])
        """,
    )
    project.env["NUMBER"] = "1"
    green = run_with("1").expect(0)
    project.env["NUMBER"] = "one"
    red = run_with("2").expect(1)
    result = project.cli("triage", red.out, "--since", green.out, "--json").expect(1)
    found = {one["test"].partition("::")[2]: one for one in json.loads(result.stdout)}
    bumped, edited = found["test_bumped"], found["test_edited"]
    assert (bumped["cause"], bumped["culprits"]) == ("dependency", ["beta"])
    assert bumped["versions"] == {"beta": {"old": "1", "new": "2"}}
    assert (edited["cause"], edited["culprits"]) == ("always", [])

    project.matrix(name="other")
    unrelated = project.run("other").out
    assert "same matrix" in project.cli("triage", red.out, "--since", unrelated).expect(2).stderr


@pytest.mark.parametrize("fixtures", ["shared", "per-thread"])
def test_the_real_fixtures_that_serve_one_caller_run_once(project, fixtures):
    project.matrix(f'deps = ["pytest-benchmark", "syrupy"]\nfixtures = "{fixtures}"', FREE_THREADED)
    project.write(
        "test_a.py",
        """
        def test_benchmark(benchmark): assert benchmark(sum, range(10)) == 45
        def test_snapshot(snapshot): assert snapshot == 1
        """,
    )
    tests = project.run("--", "--snapshot-update", "--benchmark-disable").expect(0).tests
    for name in ("benchmark", "snapshot"):
        assert f"uses the fixture {name}" in tests[f"test_{name}"]["single_thread_reason"]


@pytest.mark.exhaustive
def test_an_edit_during_the_check_is_not_overwritten(project):
    matrix = project.matrix(python=FREE_THREADED)
    project.write("conftest.py", RUNNER)
    project.write("test_a.py", "def test_shows(runner): assert runner()")
    project.write(
        "test_b.py",
        """
        import os
        def test_hides(request):
            if "HIDE" not in os.environ:
                print("# saved meanwhile", file=open("matrices/m.toml", "a"), flush=True)
                assert request.getfixturevalue("runner")()
        """,
    )
    out = project.run(env={"HIDE": "1"}).expect(1).out
    said = project.cli("triage", out, "--apply").expect(1).stderr
    assert "edited during the check" in said
    assert "wrote matrices/m.toml" in said
    assert "# saved meanwhile" in matrix.read_text()
