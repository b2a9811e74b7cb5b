"""Real suites from PyPI give the ids, outcomes and exit status that plain pytest gives them.

`nox -s corpus` runs this, and with `-- -m exhaustive` it gives each test 4 copies. Downloads and
environments are kept in .nox/corpus-cache.
"""

import json
import os
import re
import shutil
import tarfile
from collections import Counter
from pathlib import Path

import pytest
import tomlkit
import xmlschema
from harness import CELL, FREE_THREADED, PYTHON, REPOSITORY, Project

from benchmarks import sdists
from orchestrator.protocol.outcomes import FAILING

HERE = Path(__file__).parent
CACHE = REPOSITORY / ".nox/corpus-cache"
SUITES = tomlkit.parse((HERE / "suites.toml").read_text(encoding="utf-8")).unwrap()
FOR_COPIES = {name: SUITES.pop(name) for name in list(SUITES) if SUITES[name].get("copies-only")}
UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def plugins_of(suite):
    return [*suite["plugins"], *suite.get("added", ())]


def download(requirement):
    archive = CACHE / f"{requirement}.tar.gz"
    if not archive.exists():
        content = sdists.download(requirement)
        CACHE.mkdir(parents=True, exist_ok=True)
        archive.write_bytes(content)
    return archive


def unpacked(name, folder, python=PYTHON, **more):
    suite = {**SUITES, **FOR_COPIES}[name]
    requirement = f"{name}=={suite['version']}"
    with tarfile.open(download(requirement)) as archive:
        archive.extractall(folder / "sdist", filter="data")
    [root] = (folder / "sdist").iterdir()
    project = Project(Path(shutil.move(root, folder / name)), {})
    project.env["ORCHESTRATOR_ENVS"] = str(CACHE / "envs")
    settings = {
        "package": "none",
        "threads": 1,
        "deps": [requirement, *plugins_of(suite), *suite.get("deps", ())],
        "pytest-args": suite.get("args", []),
        **more,
    }
    if "tests" in suite:
        settings["tests"] = suite["tests"]
    project.matrix(tomlkit.dumps(settings), python)
    return project


def run_plainly(project, suite, cell=CELL):
    found = project.root.with_name("plain.json")
    logger = ["-p", "plain_outcomes", f"--outcomes-file={found}"]
    arguments = [*logger, *suite.get("tests", ()), *suite.get("args", ())]
    path = os.pathsep.join(filter(None, (str(HERE), project.env.get("PYTHONPATH"))))
    result = project.cli("exec", cell, "--", "pytest", *arguments, env={"PYTHONPATH": path})
    assert found.exists() and result.code in (0, 1), result.stdout + result.stderr
    return result.code, json.loads(found.read_text(encoding="utf-8"))


def make_a_second_worker_worthwhile(project):
    """These suites are so quick that one worker would take all, which would prove too little."""
    path = project.root / f".orchestrator/history/{CELL}.json"
    history = json.loads(path.read_text(encoding="utf-8"))
    for modules in history["times"].values():
        for times in modules.values():
            times[0] += 60
    path.write_text(json.dumps(history), encoding="utf-8")


def comparable(outcomes):
    """A UUID in an id is new in each process, and plain pytest has no word for `flaky`."""
    return Counter(
        (UUID.sub("UUID", test), "passed" if outcome == "flaky" else outcome)
        for test, outcome in outcomes
    )


@pytest.mark.parametrize("name", SUITES)
def test_the_same_as_plain_pytest(name, tmp_path):
    project = unpacked(name, tmp_path)
    sources = [path for path in project.root.rglob("*") if path.is_file()]
    status, plain = run_plainly(project, SUITES[name])
    assert set(plugins_of(SUITES[name])) <= set(plain["plugins"])
    assert "passed" in plain["outcomes"].values()
    contents = {path: path.read_bytes() for path in sources}

    for is_first in (True, False):
        result = project.run("-j2")
        tests = result.cell["tests"]
        ours = comparable((test.get("nodeid", test["id"]), test["outcome"]) for test in tests)
        assert ours == comparable(plain["outcomes"].items()), result.problems
        result.expect(status)
        assert result.problems == ""
        assert [path for path in sources if path.read_bytes() != contents[path]] == []
        if is_first:
            make_a_second_worker_worthwhile(project)

    workers = result.cell["workers"]
    print(f"\n{name}: {dict(Counter(plain['outcomes'].values()))}, exit status {status}")
    print(f"  tests of each worker: {[len(one['tests']) for one in workers if one['tests']]}")
    if any(one["group"] == "lead" for one in workers):
        print("  with a lead")
    for notice in result.cell.get("notices", ()):
        print(f"  {notice}")
    for summary in result.cell.get("summaries", ()):
        print(f"  a plugin printed: {summary.splitlines()[0][:70]}")


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", [*SUITES, *FOR_COPIES])
def test_with_copies_only_the_tests_that_share_something_differ(name, tmp_path):
    suite = {**SUITES, **FOR_COPIES}[name]
    project = unpacked(name, tmp_path, FREE_THREADED, threads=4, fixtures="per-thread", gil="allow")
    _, plain = run_plainly(project, suite, f"m-py{FREE_THREADED}")
    result = project.run("-j1")
    tests = result.cell["tests"]
    ours = comparable((test.get("nodeid", test["id"]), test["outcome"]) for test in tests)
    expected = comparable(plain["outcomes"].items())
    assert Counter(test for test, _ in ours.elements()) == Counter(
        test for test, _ in expected.elements()
    ), result.problems
    reasons = suite.get("shares", {})
    differing = {
        (test, outcome): next((why for part, why in reasons.items() if part in test), None)
        for test, outcome in ours - expected
    }
    threaded = sum(test["threads"] > 1 for test in tests)
    print(f"\n{name}: {len(tests)} tests, {threaded} with copies")
    for why, count in Counter(differing.values()).most_common():
        print(f"  {count} differ: {why}")
    assert [entry for entry, why in differing.items() if not why or entry[1] not in FAILING] == []
    assert result.problems == ""


def test_the_corpus_is_wide_enough_and_the_manual_names_its_plugins():
    assert len(SUITES) >= 20
    assert len({plugin for suite in SUITES.values() for plugin in suite["plugins"]}) >= 25
    manual = (REPOSITORY / "docs/pytest.md").read_text(encoding="utf-8")
    used = {plugin for suite in SUITES.values() for plugin in plugins_of(suite)}
    assert [plugin for plugin in sorted(used) if f"`{plugin}`" not in manual] == []


def test_junit_is_valid_against_the_schema_in_pytests_own_sdist(project):
    with tarfile.open(download("pytest==8.4.2")) as archive:
        [name] = (name for name in archive.getnames() if name.endswith("/junit-10.xsd"))
        schema = xmlschema.XMLSchema(archive.extractfile(name).read().decode())
    project.matrix("retries = 1", axes='side = ["a", "b"]')
    project.write("conftest.py", "def pytest_sessionfinish(session): session.exitstatus = 7")
    project.write("test_broken.py", "import absent")
    project.write(
        "test_a.py",
        """
        import os, pytest
        def test_passes(record_property): record_property("a<b", "c&d")
        def test_fails(): assert False
        def test_skips(): pytest.skip("not today")
        def test_xfails(): pytest.xfail("known")
        def test_crashes(): os._exit(3)
        def test_flaky(testrun_uid):
            if not os.path.exists(testrun_uid):
                os.mkdir(testrun_uid)
                assert False
        """,
    )
    junit = project.run().expect(1).out / "junit.xml"
    assert "[[PROPERTY|a&lt;b=c&amp;d]]" in junit.read_text(encoding="utf-8")
    schema.validate(junit)
