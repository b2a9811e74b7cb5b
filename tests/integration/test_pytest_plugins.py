"""Real plugins that relate tests, write reports or rewrite files, with several workers."""

import csv
import json

import pytest
from harness import CELL, PASSING, exhaustive
from their_plugins import as_if_slow

PACKAGES = ["allure-pytest", "inline-snapshot", "pyfakefs", "snapshottest>=1.0.0a1", "syrupy"]
PACKAGES += [
    f"pytest-{name}"
    for name in [
        "bdd",
        "benchmark",
        "csv",
        "dependency",
        "depends",
        "harvest",
        "html",
        "json-report",
        "order",
        "ordering",
        "picked",
        "random-order",
        "reportlog",
        "reverse",
        "shard",
        "split",
        "xdist",
    ]
]
TWO_GROUPS = 'groups.other.paths = "test_a.py::test_second"\n'


def use(project, plugins, settings="", axes=""):
    """All tests share one environment, and each loads only the plugins that it names."""
    project.matrix(f"deps = {PACKAGES}\nthreads = 1\n{settings}", axes=axes)
    project.env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    project.write("pytest.ini", "[pytest]\naddopts = " + " ".join(f"-p {p}" for p in plugins))


def contents(project, pattern):
    return {path.name: path.read_text() for path in project.root.glob(pattern)}


@pytest.mark.parametrize("xdist", [[], exhaustive(["xdist"])], ids=["alone", "with-xdist"])
def test_syrupy_deletes_only_what_no_test_of_the_whole_suite_uses(project, xdist):
    use(project, ["syrupy", *xdist], TWO_GROUPS)
    body = "def test_{0}(snapshot): assert snapshot == '{0}'\n".format
    project.write("test_a.py", body("first") + body("second"))
    project.write("test_b.py", body("third") + body("doomed"))
    project.cli("exec", CELL, "--", "pytest", "--snapshot-update").expect(0)
    before = contents(project, "__snapshots__/*")
    parts = ["--group=other --", "--shard=1/2 --", "--test=test_a.py::test_first --"]
    for part in (*parts, "-- -k second", "--") if xdist else ("-- test_b.py", "--"):
        project.run("-j2", *part.split(), "--snapshot-update").expect(0)
        assert contents(project, "__snapshots__/*") == before
    project.write("test_b.py", body("third"))
    assert "1 snapshot unused" in project.run("-j2").expect(1).cell["summaries"][0]
    project.run("-j2", "--", "--snapshot-update").expect(0)
    after = contents(project, "__snapshots__/*")
    assert after["test_a.ambr"] == before["test_a.ambr"]
    assert "third" in after["test_b.ambr"] and "doomed" not in after["test_b.ambr"]


@pytest.mark.parametrize(
    ("plugin", "test", "flag"),
    [
        ("snapshottest", "(snapshot): snapshot.assert_match('{}')", "--snapshot-update"),
        ("inline_snapshot", "(): assert '{}' in KNOWN", "--inline-snapshot=create,trim"),
    ],
    ids=["snapshottest", "inline-snapshot"],
)
def test_a_plugin_rewrites_files_only_where_one_process_has_run_all(project, plugin, test, flag):
    use(project, [plugin], 'split = "test"')
    project.env.pop("CI", None)  # which turns inline-snapshot off
    start = "from inline_snapshot import snapshot\nKNOWN = snapshot()\n" if "KNOWN" in test else ""
    tests = "".join(f"def test_{name}{test.format(name * 2)}\n" for name in ("first", "second"))
    project.write("test_a.py", start + tests)
    project.run("-j2", "--", flag)
    before = contents(project, "**/*test_a.py")
    assert "".join(before.values()).count("secondsecond") == 2
    use(project, [plugin], TWO_GROUPS)
    assert f"exec {CELL} -- pytest" in project.run("-j2", "--", flag).expect(2).problems
    assert contents(project, "**/*test_a.py") == before


def test_each_cell_has_its_own_reports_with_all_of_its_results(project):
    plugins = ["metadata", "html", "html_fixtures", "pytest_jsonreport", "pytest_reportlog"]
    use(project, [*plugins, "allure_pytest", "pytest_csv"], TWO_GROUPS, 'side = ["a", "b"]')
    project.write("test_a.py", "def test_first(): assert False\ndef test_second(): pass")
    project.write(f"allure-{CELL}-a/stale-result.json", "{}")
    flags = "--html=r.html --json-report --json-report-file=r.json --report-log=r.jsonl --csv=r.csv"
    result = project.run("-j2", "--", *flags.split(), "--alluredir=allure", "--clean-alluredir")
    for cell in result.expect(1).record["cells"]:
        assert "problems" not in cell
        files = contents(project, f"r-{cell['id']}.*")
        html, report, log, table = (
            files[f"r-{cell['id']}.{kind}"] for kind in ("html", "json", "jsonl", "csv")
        )
        assert "1 Failed" in html and "1 Passed" in html
        entries = map(json.loads, log.splitlines())
        allure = contents(project, f"allure-{cell['id']}/*-result.json").values()
        for outcomes in (
            [test["outcome"] for test in json.loads(report)["tests"]],
            [entry["outcome"] for entry in entries if entry.get("when") == "call"],
            [row["status"] for row in csv.DictReader(table.splitlines())],
            [json.loads(text).get("status", "stale") for text in allure],
        ):
            assert sorted(outcomes) == ["failed", "passed"]


@pytest.mark.parametrize(
    ("plugin", "marks", "args"),
    [
        ("order", ("order(2)", "order(1)"), []),
        ("reverse", ("filterwarnings", "filterwarnings"), ["--reverse"]),
        ("dependency", ("dependency(name='a')", "dependency(depends=['a'], scope='session')"), []),
        ("ordering", ("run(order=2)", "run(order=1)"), []),
        ("depends", ("depends(on=['b'])", "depends(name='b')"), []),
    ],
    ids=["order", "reverse", "dependency", "ordering", "depends"],
)
def test_related_tests_run_in_one_worker_in_the_plugins_order(project, plugin, marks, args):
    modules = {
        "order": "pytest_order",
        "ordering": "pytest_ordering",
    }
    use(project, ["xdist", modules.get(plugin, plugin)])
    for name, mark in zip("ab", marks, strict=True):
        project.write(f"test_{name}.py", f"import pytest\n@pytest.mark.{mark}\n{PASSING}")
    order = ["test_a.py", "test_b.py"][:: 1 if plugin == "dependency" else -1]
    as_if_slow(project, order)
    cell = project.run("-j2", "--", *args).expect(0).cell
    assert [test["outcome"] for test in cell["tests"]] == ["passed", "passed"]
    ran = [worker["tests"] for worker in cell["workers"] if worker["tests"]]
    assert ran == [[f"{module}::test_ok" for module in order]]
    [notice] = cell["notices"]
    assert plugin in notice and "one worker" in notice


def test_pytest_split_cuts_the_whole_suite_and_stores_every_duration(project):
    use(project, ["pytest-split"], TWO_GROUPS)
    project.write("test_a.py", "def test_first(): pass\ndef test_second(): pass")
    project.write("test_b.py", "def test_third(): pass\ndef test_fourth(): pass")
    half = project.run("-j2", "--", "--splits=2", "--group=2").expect(0)
    assert (set(half.tests), half.cell["narrowed"]) == ({"test_third", "test_fourth"}, True)
    for part in ([], ["--group=other"]):
        project.run("-j2", *part, "--", "--store-durations", "--clean-durations").expect(0)
        assert len(json.loads((project.root / ".test_durations").read_text())) == 4


def two_modules(project):
    for name in "ab":
        project.write(f"test_{name}.py", "".join(f"def test_{name}{n}(): pass\n" for n in range(4)))
    as_if_slow(project, ["test_a.py", "test_b.py"])


@pytest.mark.parametrize(
    ("plugin", "args", "narrows"),
    [
        ("pytest_shard.pytest_shard", "--num-shards=2 --shard-id=1", True),
        ("picked", "--picked", True),
        ("random_order", "--random-order", False),
    ],
    ids=["shard", "picked", "random-order"],
)
def test_a_plugin_chooses_the_same_tests_as_under_plain_pytest(project, plugin, args, narrows):
    use(project, ["xdist", plugin])
    two_modules(project)
    project.commit()
    project.write("test_b.py", "def test_edited(): pass\ndef test_too(): pass")
    plain = project.cli("exec", CELL, "--", "pytest", "-rp", *args.split()).expect(0).stdout
    passed = {line.split("::")[1] for line in plain.splitlines() if line.startswith("PASSED")}
    result = project.run("-j2", "--", *args.split()).expect(0)
    assert result.outcomes == dict.fromkeys(passed, "passed")
    assert result.cell.get("narrowed", False) == narrows == (len(passed) < 6)


def test_a_cucumber_report_has_every_workers_scenarios(project):
    use(project, ["pytest-bdd"])
    project.write("conftest.py", "from pytest_bdd import given\n@given('a step')\ndef _(): pass")
    for name in "ab":
        project.write(f"{name}.feature", f"Feature: {name}\n  Scenario: one\n    Given a step\n")
        project.write(
            f"test_{name}.py", f"import pytest_bdd\npytest_bdd.scenarios('{name}.feature')"
        )
    as_if_slow(project, ["test_a.py", "test_b.py"])
    project.run("-j2", "--", "--cucumberjson=c.json").expect(0)
    features = json.loads((project.root / "c.json").read_text())
    assert sorted(feature["name"] for feature in features) == ["a", "b"]


def test_benchmarks_are_measured_and_saved_together(project):
    use(project, ["benchmark", "xdist"])
    for name in "ab":
        project.write(f"test_{name}.py", f"def test_{name}(benchmark): benchmark.pedantic(list)")
    as_if_slow(project, ["test_a.py", "test_b.py"])
    result = project.run("-j2", "--", "--benchmark-json=b.json").expect(0)
    assert len(json.loads((project.root / "b.json").read_text())["benchmarks"]) == 2
    assert "benchmark: 2 tests" in result.cell["summaries"][0]


def test_a_test_that_sums_up_the_harvest_sees_every_module(project):
    use(project, ["harvest", "xdist"])
    project.write("test_a.py", "def test_a(results_bag): results_bag.score = 1")
    project.write(
        "test_b.py", "def test_b(session_results_dct): assert len(session_results_dct) == 1"
    )
    as_if_slow(project, ["test_a.py", "test_b.py"])
    project.run("-j2").expect(0)


def test_a_fake_file_system_that_outlasts_a_module_hides_nothing(project):
    use(project, ["pyfakefs.pytest_plugin"])
    project.write("test_a.py", "def test_a(fs_session): fs_session.create_file('/x/y')")
    project.write("test_b.py", "import os\ndef test_b(fs_session): assert os.path.exists('/x/y')")
    assert project.run("-j1").expect(0).outcomes == {"test_a": "passed", "test_b": "passed"}


def test_each_cells_coverage_threshold_and_report_count_whichever_ends_last(project):
    asked = {"a": "--cov-fail-under=100", "b": "--cov-report=xml"}
    overrides = (f'{{ when.kind = "{kind}", pytest-args = "{asked[kind]}" }}' for kind in asked)
    settings = f'deps = "pytest-cov"\npytest-args = "--cov=."\noverrides = [{", ".join(overrides)}]'
    project.matrix(settings, axes='kind = ["a", "b"]')
    project.write("test_a.py", f"{PASSING}def unused():\n    pass")
    assert "is below 100%" in project.run("-j1", "--shard", "1/1").expect(1).stderr
    assert (project.root / "coverage.xml").exists()


def test_no_retry_leaves_a_tests_dependents_skipped_in_a_green_run(project):
    project.matrix('deps = "pytest-dependency"\nretries = 1\nmax-memory = "9GiB"')
    project.write(
        "test_a.py",
        """
        import os, pytest
        @pytest.mark.dependency()
        def test_first(): assert os.path.exists("seen") or os.mkdir("seen")
        @pytest.mark.dependency()
        @pytest.mark.skip
        def test_elsewhere(): pass
        @pytest.mark.dependency(depends=["test_first"])
        def test_second(): assert 0
        """,
    )
    result = project.run().expect(1)
    assert list(result.outcomes.values()) == ["flaky", "skipped", "skipped"]
    assert "test_second may have been skipped for the failure of" in result.problems
    assert "`max-memory` may part" in result.stderr
