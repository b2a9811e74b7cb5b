"""`diff` and `flaky`, on records written by hand."""

import itertools

import pytest
from records import a_cell, a_failure, a_record, a_test, cells_over

from orchestrator.errors import UsageError
from orchestrator.record.diff import compare
from orchestrator.record.flakiness import flakes
from orchestrator.record.junit_reader import read_junit
from orchestrator.reports.comparisons import diff_lines, flaky_lines
from orchestrator.reports.junit import ids_by_names, write_junit


def changes(old_tests, new_tests):
    diff = compare(a_record(a_cell(*old_tests)), a_record(a_cell(*new_tests)))
    return [(change.kind, change.id) for change in diff.changes]


def one(outcome="passed", **fields):
    return [a_test("a.py::t", outcome, **fields)]


@pytest.mark.parametrize(
    ("old", "new", "kinds"),
    [
        (one(), one("crashed"), ["newly_failing"]),
        (one("skipped"), one("error"), ["newly_failing"]),
        ([], one("failed"), ["newly_failing"]),
        (one("failed"), one("timeout"), ["still_failing"]),
        (one("failed"), one(seconds=9), ["mended"]),
        (one("failed", threads=4), one(), ["mended", "no_longer_threaded"]),
        (one("failed"), one("skipped"), ["newly_skipped"]),
        (one(), one("xfailed"), ["newly_skipped"]),
        (one(), one("not-run"), ["newly_skipped"]),
        (one("xfailed"), one("skipped"), ["newly_skipped"]),
        (one("skipped"), one(), ["no_longer_skipped"]),
        (one("failed"), [], ["gone"]),
        ([], one(), ["added"]),
        (one(threads=4), one(), ["no_longer_threaded"]),
        (one(seconds=1), one(seconds=2), ["slower"]),
        (one(seconds=0.01), one(seconds=0.4), []),
        (one(seconds=10), one(seconds=19), []),
        (one(seconds=1), one(seconds=4, threads=4), []),
        (one(), one("flaky"), []),
        (one("xfailed"), one("xfailed"), []),
    ],
)
def test_what_became_of_a_test(old, new, kinds):
    assert changes(old, new) == [(kind, "a.py::t") for kind in kinds]


def test_a_module_that_does_not_import_stands_for_its_tests():
    tests = [a_test("a.py::t"), a_test("a.py::u")]
    broken, skipped = [a_test("a.py", "error")], [a_test("a.py", "skipped")]
    assert changes(tests, broken) == [("newly_failing", "a.py")]
    assert changes(tests, skipped) == [("newly_skipped", "a.py")]
    assert changes(broken, tests) == [("mended", "a.py")]
    assert changes(broken, one("failed")) == [("mended", "a.py"), ("newly_failing", "a.py::t")]


def test_parameters_that_were_replaced_get_a_note_and_lost_ones_do_not():
    def notes(*names):
        old = a_cell(a_test("a.py::t[11:54]"), a_test("a.py::t[11:55]"))
        new = a_cell(*(a_test(f"a.py::{name}") for name in names))
        return "".join(compare(a_record(old), a_record(new)).notes)

    assert notes("t[11:56]", "t[11:57]").startswith("a.py::t has as many new parameters")
    assert notes("t[11:56]", "u[11:57]") == ""


def test_the_text_names_causes_cells_and_all_that_differs():
    def run(commit, tests_of, numpy, driver, build):
        cells = cells_over(tests_of, python=["3.14", "3.14t"])
        for cell in cells:
            cell.update(packages={"numpy": numpy, "six": "1"}, builds={"own": build}, settings={})
            cell["facts"] = {"python": "3.14.7", "driver": driver}
        return a_record(*cells, source={"commit": commit * 40, "dirty": False})

    def before(python):
        return [a_test("a.py::t"), a_test("a.py::u", threads=4), a_test("a.py::v")]

    def after(python):
        first = a_failure("a.py::t", "assert 0") if python == "3.14t" else a_test("a.py::t")
        return [first, a_test("a.py::u", single_thread_reason="uses caplog")]

    old, new = run("a", before, "2.0", "575", "b1"), run("b", after, "2.1", "580", "b2")
    new["cells"][0]["facts"]["python"] = "3.14.8"
    diff = compare(old, new)
    assert diff.is_worse and not compare(new, old).is_worse
    assert "\n".join(diff_lines(diff, verbose=False)).split("\n\n") == [
        "newly failing: 1 test\n"
        "  FAILED assert 0\n"
        "    a.py::t  in m-3.14t\n"
        "    orchestrator run m-3.14t --test=a.py::t",
        "gone: 1 test\n  a.py::v  in all 2 cells",
        "no longer threaded: 1 test\n  a.py::u  (uses caplog)  in all 2 cells",
        "what differs\n"
        "  commit: aaaaaaaaaaaa -> bbbbbbbbbbbb\n"
        "  driver: 575 -> 580  in all 2 cells\n"
        "  python: 3.14.7 -> 3.14.8  in m-3.14\n"
        "  build own: b1 -> b2  in all 2 cells\n"
        "  numpy: 2.0 -> 2.1  in all 2 cells",
        "1 newly failing, 1 gone, 1 no longer threaded (4 results compared)",
    ]


def test_a_cell_that_stops_installing_or_comes_in_red_is_worse():
    old = a_record(a_cell(*one(), packages={"six": "1"}), a_cell(id="left"))
    uninstalled = a_cell(problems=[{"kind": "error", "message": "no wheel"}])
    diff = compare(old, a_record(uninstalled))
    assert (diff.new_problems, diff.differences) == ([("c", "no wheel")], [])
    assert (diff.is_worse, diff.cells_gone) == (True, ["left"])
    assert compare(old, a_record(a_cell(*one()), a_cell(*one("failed"), id="new"))).is_worse


def test_our_junit_file_reads_back_as_its_record(tmp_path):
    def tests_of(python):
        outcomes = ("passed", "failed", "skipped", "xfailed", "crashed")
        return [a_test(f"t/a.b/c.py::C::t[{name}.x]", name, threads=4) for name in outcomes]

    record = a_record(*cells_over(tests_of, python=["3.13", "3.14"]))
    record["cells"][0]["problems"] = [{"kind": "failed", "message": "the GIL came on"}]
    record["problems"] = [{"kind": "failed", "message": "coverage is too low"}]
    write_junit(record, tmp_path / "junit.xml")
    read = read_junit(tmp_path / "junit.xml", ids_by_names(record))
    diff = compare(record, read)
    assert {change.kind for change in diff.changes} == {"still_failing"}
    assert (diff.new_problems, diff.mended_problems, diff.cells_gone) == ([], [], [])
    assert {test["threads"] for cell in read["cells"] for test in cell["tests"]} == {4}


def test_a_failure_of_copies_keeps_its_bare_error_through_junit(tmp_path):
    failure = a_test("a.py::t", "failed", message="Odd (2 of 4 copies failed)", error="Odd")
    write_junit(a_record(a_cell(failure)), tmp_path / "junit.xml")
    assert read_junit(tmp_path / "junit.xml", {})["cells"][0]["tests"][0]["error"] == "Odd"


@pytest.mark.parametrize("text", ["", "<testsuite>", "<a/>", '<?xml version="1.0" encoding="x"?>'])
def test_a_file_that_is_not_junit_is_refused(tmp_path, text):
    (tmp_path / "a.xml").write_text(text)
    with pytest.raises(UsageError, match=r"a\.xml: is not a JUnit file"):
        read_junit(tmp_path / "a.xml", {})


CLOCK = itertools.count(1)


def night(commit, outcome, dirty=False, **cell):
    now = next(CLOCK)
    source = {"source": {"commit": commit, "dirty": dirty}} if commit else {}
    return a_record(a_cell(*one(outcome, at=now), **cell), started=now, **source)


def rates(*records):
    return [(flake.failed, flake.runs, flake.commits) for flake in flakes(records)]


def test_flaky_needs_a_pass_and_a_failure_on_the_same_code_in_the_same_cell():
    assert rates(night("a", "passed"), night("a", "crashed")) == [(1, 2, ["a"])]
    assert rates(night("a", "passed"), night("b", "failed")) == []
    assert rates(night("a", "passed"), night("a", "failed", id="other")) == []
    assert rates(night("a", "skipped"), night("a", "failed")) == []
    assert rates(night("a", "passed", dirty=True), night("a", "failed", dirty=True)) == []


def test_the_rate_counts_each_run_once_and_leaves_out_broken_commits():
    failure = night("a", "failed")
    others = [night("a", "passed"), night("b", "passed"), night("broken", "failed")]
    assert rates(failure, failure, *others) == [(1, 3, ["a"])]


def test_a_pass_on_retry_is_flaky_within_one_record():
    record = night("a", "flaky", dirty=True)
    record["cells"][0]["tests"][0]["attempts"] = [*one("failed", at=1), *one(at=2)]
    assert rates(record) == [(1, 2, ["a with changes"])]


def test_flaky_says_what_weakens_its_finding():
    records = [
        night(None, outcome, packages={"numpy": version, "six": "1"})
        for outcome, version in (("passed", "2.0"), ("failed", "2.1"))
    ]
    text = "\n".join(flaky_lines(flakes(records), records))
    assert "never passed with the same numpy\n" in text
    assert "runs outside git count as one commit (2 records)" in text
