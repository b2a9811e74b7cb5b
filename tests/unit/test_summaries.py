"""The terminal's summary and GitHub's, from records written by hand."""

import io
import shlex

import pytest
from records import a_cell, a_failure, a_record, a_test, a_worker

from orchestrator.reports import github, summary
from orchestrator.reports.common import legible, printable, rerun_command
from orchestrator.reports.terminal import Style, print_summary


def printed(record, **style):
    stream = io.StringIO()
    print_summary(record, "", Style(**style), stream)
    return stream.getvalue()


@pytest.fixture
def on_github(monkeypatch, tmp_path):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary"))

    def publish(record):
        stream = io.StringIO()
        github.publish(record, tmp_path, stream)
        return stream.getvalue().splitlines(), (tmp_path / "summary").read_text(encoding="utf-8")

    return publish


def many_causes(count):
    """One cause with 60 tests, and then `count` with one each."""
    large = [a_failure(f"a.py::t{n}", "ImportError: no yaml", "a.py:1") for n in range(60)]
    small = [a_failure(f"b.py::t{n}", f"assert bug{n}", f"b.py:{n}") for n in range(count)]
    return [*large, *small]


def test_every_cause_is_named_and_none_is_repeated_unasked():
    record = a_record(a_cell(*many_causes(300)))
    text = printed(record)
    assert all(f"FAILED assert bug{n}" in text for n in range(300))
    assert text.count("E   ImportError: no yaml") == 1
    assert text.count("\n") < 500
    assert "-v prints all 360 failures" in text

    verbose = printed(record, verbose=True)
    assert verbose.count("E   ImportError: no yaml") == 60
    before_any_repeat = verbose.partition("a.py::t1 in c")[0]
    assert all(f"E   assert bug{n}\n" in before_any_repeat for n in range(300))


def test_a_few_failures_are_all_named_though_they_share_a_cause():
    text = printed(a_record(a_cell(*many_causes(0)[:2])))
    assert "  2 tests in c\n    a.py::t0\n    a.py::t1\n  orchestrator run" in text


def test_a_long_traceback_keeps_its_failing_lines_and_a_lone_one_is_whole():
    source = "    \x1b[94mpass\x1b[39m\n" * 200
    details = f"{source}>   check()\n\na.py:201: \n{source}>   raise Odd\nE   Odd\n\nlib.py:9: Odd"
    failure = a_failure("a.py::t", "Odd", details=details, output="noise\n" * 500 + "last words")
    text = printed(a_record(a_cell(failure), a_cell(failure, id="d")))
    assert text.count("\n") < 60
    assert all(line in text for line in (">   check()", "E   Odd", "lib.py:9", "last words"))
    assert "\x1b" not in text
    assert printed(a_record(a_cell(failure))).count("noise") == 500


def test_a_long_crash_keeps_the_thread_that_crashed():
    idle = 'Thread 0x01 (most recent call first):\n  File "idle.py", line 1 in wait\n\n' * 30
    own = 'Current thread 0x02 (most recent call first):\n  File "lib.py", line 9 in read\n\n'
    crash = a_test("a.py::t", "crashed", message="SIGSEGV", details=idle + own + idle)
    assert "line 9 in read" in printed(a_record(a_cell(crash), a_cell(crash, id="d")))


def test_annotations_go_to_ten_distinct_causes_with_problems_first(on_github):
    problem = {"kind": "error", "message": "no wheel for numpy"}
    broken = [a_cell(id=name, problems=[problem]) for name in "de"]
    lines, markdown = on_github(a_record(a_cell(*many_causes(12)), *broken))
    assert [line.split("::")[2].partition("%0A")[0] for line in lines] == [
        "no wheel for numpy",
        "ImportError: no yaml",
        *(f"assert bug{n}" for n in range(8)),
        "The summary has 4 more causes.",
    ]
    assert [line.startswith("::error ") for line in lines] == [True] * 10 + [False]
    assert markdown.count("<details>") == 14


def test_the_step_summary_stays_below_a_mebibyte(on_github):
    noise = "\N{GRINNING FACE}" * 5000
    tests = [
        a_failure(f"a.py::t{n}{noise}", f"assert {noise}", f"a.py:{n}", output=noise * 9)
        for n in range(300)
    ]
    _, markdown = on_github(a_record(a_cell(*tests)))
    assert len(markdown.encode()) < 2**20


@pytest.mark.parametrize(
    "text",
    ["::error::x", "a\n \t::add-mask::x", "a\r::error::x", "\xa0::error::x", "a ##[error]x"],
)
def test_no_text_is_a_command_to_the_runner(monkeypatch, text):
    monkeypatch.delenv("GITHUB_ACTIONS", raising=False)
    assert printable(text) == legible(text)
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    for line in printable(text).splitlines():
        assert not line.lstrip().startswith("::") and "##[" not in line
    assert printable("a.py::test_a\n::1") == "a.py::test_a\n::1"


def test_the_headline_gives_the_reason_that_the_counts_do_not():
    missing = {"kind": "missing", "message": "no record of shard 2/3"}
    record = a_record(a_cell(a_test("a::t"), problems=[missing]))
    assert printed(record).endswith("FAILED: 1 passed in 1 cell; no record of shard 2/3\n")


def test_threaded_tests_are_counted_with_the_top_reasons_for_the_rest(on_github):
    reasons = ["uses caplog"] * 4 + ["is a coroutine"] * 2 + ["rare", "rarer"]
    tests = [a_test(f"a::one{n}", single_thread_reason=why) for n, why in enumerate(reasons)]
    tests += [a_test(f"a::many{n}", threads=4) for n in range(5)]
    tests += [a_test(f"a::ipc{n}", group="ipc") for n in range(3)]
    tests += [a_test("a::s", "skipped"), a_test("b.py", "error"), a_test("command::c", group="c")]
    record = a_record(a_cell(*tests))
    expected = (
        "threaded: 5 of 16 tests; the rest ran on one thread:\n"
        "      4  uses caplog\n"
        "      3  group ipc has one thread\n"
        "      2  is a coroutine\n"
        "      2  2 other reasons\n"
    )
    assert expected in printed(record)
    assert expected in on_github(record)[1]


def test_a_python_with_the_gil_is_the_reason_unless_the_matrix_chose_one_thread():
    def reason(**settings):
        with_gil = a_cell(a_test("a::t"), facts={"free_threaded": False}, settings=settings)
        return summary.threading(a_record(a_cell(a_test("a::t", threads=4)), with_gil))[1]

    assert reason().endswith("1  one thread is the default for a Python with the GIL")
    assert reason(threads=1).endswith("1  group g has one thread")


def test_only_sharing_that_per_thread_would_end_points_to_it():
    def advice(settings, **fields):
        failure = a_failure("a::t", "x", threads=4, shared_fixtures=["db", "box"], **fields)
        return "".join(summary.advice(a_record(a_cell(failure, settings=settings))))

    assert 'shared box. With fixtures = "per-thread"' in advice({}, separable_fixtures=["box"])
    assert "shared db (1), box (1)." in advice({})
    assert advice({}, separable_fixtures=[]) == ""
    assert advice({"groups": {"g": {"fixtures": "per-thread"}}}) == ""


def lazy_cell(test_id, imported_first, modules="ab", **fields):
    """Each letter is a module. The worker has imported them all, some only after a test."""
    after = [int(place >= imported_first) for place in range(len(modules))]
    worker = a_worker("w", modules=list(modules), imported_after=after)
    failure = a_failure(test_id, "x", worker="w", **fields)
    return a_cell(failure, workers=[worker], lazy_modules=list(modules))


@pytest.mark.parametrize(
    ("cells", "lines"),
    [
        pytest.param([lazy_cell("a::t", 1)], 1, id="a test ran before an import"),
        pytest.param([lazy_cell("b", 1)], 1, id="an import failed after a test"),
        pytest.param([lazy_cell("a::t", 1), lazy_cell("b", 1)], 1, id="once for a run"),
        pytest.param([lazy_cell("a::t", 2)], 0, id="all was imported first"),
        pytest.param([lazy_cell("a", 1)], 0, id="the first import failed"),
        pytest.param([lazy_cell("a::t", 0, "a")], 0, id="one module"),
        pytest.param([lazy_cell("command::g", 1)], 0, id="a command"),
        pytest.param([lazy_cell("a::t", 1, threads=4, failed_copies=1)], 0, id="a race"),
        pytest.param([lazy_cell("a::t", 1), a_cell(a_failure("a::t", "x"))], 0, id="also eager"),
    ],
)
def test_only_a_failure_that_a_late_import_can_explain_points_to_collect(cells, lines):
    assert "".join(summary.advice(a_record(*cells))).count('collect = "all"') == lines


def test_setup_commands_are_listed_and_advice_comes_last(on_github):
    setup = [{"run": ["make", "a b"], "outcome": "passed", "seconds": 2.5, "output": ""}]
    cells = [a_cell(a_test("a::t"), id=name, setup=setup, advice=["Split it."]) for name in "cd"]
    record = a_record(*cells, verdict="passed")
    text = printed(record)
    assert "passed     2.5 s  make 'a b'  in c and 1 more" in text
    assert text.endswith("c and 1 more: Split it.\n\nPASSED: 2 passed in 2 cells\n")
    markdown = on_github(record)[1]
    assert "make 'a b'" in markdown and "Split it." in markdown


def test_what_plugins_print_is_shown_once_for_the_cells_that_agree(on_github):
    skipped = a_test("a.py::t", "skipped", message="no tty")
    cells = [a_cell(id=name, summaries=["3 snapshots passed."]) for name in "cd"]
    record = a_record(*cells, a_cell(skipped, id="e", report_chars="s"))
    assert " from pytest in c and 1 more " in printed(record)
    for text in (printed(record), on_github(record)[1]):
        assert text.count("3 snapshots passed.") == text.count("SKIPPED [1] a.py: no tty") == 1


def test_a_rate_counts_rounds_and_not_retries():
    outcomes = [(0, "failed"), (0, "passed"), (1, "failed"), (1, "failed"), (2, "passed")]
    attempts = [a_test("", outcome, round=round) for round, outcome in outcomes]
    record = a_record(a_cell(a_failure("a::t", "x", attempts=attempts)))
    assert summary.failure_rates(record) == [" 33%  1 of 3 rounds  a::t in c"]


@pytest.mark.parametrize(
    ("test", "under_nox", "expected"),
    [
        (a_test("a.py::t[a b]"), False, "orchestrator run c '--test=a.py::t[a b]' -- -W error"),
        (a_test("a.py::t"), True, "nox -s c -- --test=a.py::t -- -W error"),
        (a_test("command::g"), False, "orchestrator run c --group=g"),
        (None, False, "orchestrator run c -- -W error"),
    ],
)
def test_the_command_that_runs_a_failure_again(test, under_nox, expected):
    command = rerun_command(a_cell(pytest_args=["-W", "error"]), test, under_nox)
    assert shlex.split(command) == shlex.split(expected)
