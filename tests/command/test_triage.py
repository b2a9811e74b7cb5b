import json

import pytest
from harness import CELL, FREE_THREADED

RACING = """
    import threading, time
    SEEN = {}
    def test_{name}():
        SEEN["{name}"] = threading.get_ident()
        time.sleep(0.05)
        assert SEEN["{name}"] == threading.get_ident()
"""


@pytest.mark.exhaustive
def test_apply_keeps_the_file_and_its_change_makes_the_next_run_pass(project):
    text = '# Ours.\n[groups.own]  # café\npaths = "test_b.py"\nenv.A = "{python}"\n\n[axes]\npython = "3.14t"\n'
    path = project.write("matrices/m.toml")
    path.write_bytes(text.replace("\n", "\r\n").encode("utf-16"))
    for module, names in (("a", "x"), ("b", "z")):
        project.write(
            f"test_{module}.py", "".join(RACING.replace("{name}", name) for name in names)
        )
    run = project.run().expect(1)
    said = project.cli("triage", run.out, "--apply").expect(1).stdout
    assert "the copies share test_a.SEEN, of the test's own" in said
    after = path.read_bytes().decode("utf-16")
    assert after.startswith(text.replace("\n", "\r\n"))
    assert after.count("\n") == after.count("\r\n")
    assert after.count("# the copies share test_") == 2
    result = project.run().expect(0)
    assert [test["group"] for test in result.tests.values()] == ["serial", "own-serial"]
    assert (
        '"3.14t"'
        in project.cli("show", f"m-py{FREE_THREADED}-own-serial").stdout.partition("env.A")[2]
    )


def test_one_signature_is_tried_once_and_follows_its_axis(project):
    project.matrix('env.KIND = "{kind}"\nthreads = 1', axes='kind = ["a", "b"]')
    project.write(
        "test_a.py",
        """
        import os, pytest
        @pytest.mark.parametrize("n", range(5))
        def test_a(n): assert os.environ["KIND"] == "a", n
        """,
    )
    result = project.cli("triage", project.run().out, "--json").expect(1)
    findings = json.loads(result.stdout)
    assert {(one["cell"], one["cause"], one["follows"]) for one in findings} == {
        (f"{CELL}-b", "always", "only with kind = b")
    }
    assert [one["like"] for one in findings] == [None, *["test_a.py::test_a[0]"] * 4]
    assert "5 always; 8 trials and 1 in bulk" in result.stderr


def test_the_budget_ends_a_triage(project):
    project.matrix()
    project.write(
        "test_a.py", "import os, time\ndef test_a():\n    time.sleep(int(os.environ['NAP'])); 1 / 0"
    )
    out = project.run(env={"NAP": "0"}).out
    result = project.cli("triage", out, "--json", "--budget", "1", env={"NAP": "999"}).expect(1)
    [finding] = json.loads(result.stdout)
    assert (finding["cause"], "budget ran out" in finding["note"]) == ("unreproduced", True)


@pytest.mark.exhaustive
def test_tests_that_fail_in_one_helper_for_different_reasons_are_told_apart(project):
    project.matrix("threads = 1")
    project.write(
        "test_a.py",
        """
        SPOILT = []
        def check(is_right): assert is_right
        def test_spoils(): SPOILT.append(1)
        def test_victim(): check(not SPOILT)
        def test_bug(): check(False)
        """,
    )
    findings = json.loads(project.cli("triage", project.run().out, "--json").expect(1).stdout)
    assert [one["cause"] for one in findings] == ["order", "always"]
