"""Which failures count as one cause, and which axis a cause follows."""

import pytest
from records import a_cell, a_failure, a_record, a_test, cells_over

from orchestrator.record.causes import causes

SITE = "../envs/{}/lib/python3.14t/site-packages/"


def crash(test_id, file, function, line=3):
    details = (
        "Thread 0x01 (most recent call first):\n"
        '  File "/src/idle.py", line 1 in idle\n\n'
        "Current thread 0x02 (most recent call first):\n"
        '  File "/usr/lib/python3.14/ctypes/__init__.py", line 9 in string_at\n'
        f'  File "{file}", line {line} in {function}\n'
    )
    return a_test(test_id, "crashed", message="SIGSEGV", details=details)


def out_of_memory(test_id, verdict):
    diagnosis = {"verdict": verdict, "text": "", "state": {}}
    return a_failure(test_id, "CUDAError: OUT_OF_MEMORY", "lib.py:1", diagnosis=diagnosis)


ALIKE = {
    "a missing module, wherever it is imported": (
        a_failure("a.py", "ModuleNotFoundError: No module named 'yaml'", "a.py:1"),
        a_failure("b.py::t", "ModuleNotFoundError: No module named 'yaml'", "b.py:7", "lib.py:2"),
    ),
    "a missing name in two environments": (
        a_failure("a.py", "ImportError: cannot import name 'x' from 'y' (/e/1/y.py)", "a.py:1"),
        a_failure("b.py", "ImportError: cannot import name 'x' from 'y' (/e/2/y.py)", "b.py:1"),
    ),
    "a removed attribute, wherever it is used": (
        a_failure("a.py::t", "AttributeError: module 'np' has no attribute 'float'", "a.py:4"),
        a_failure("b.py::t", "AttributeError: module 'np' has no attribute 'float'", "b.py:9"),
    ),
    "one line of a library with other values": (
        a_failure("a.py::t", "KeyError: 'x'", "a.py:4", SITE.format(1) + "lib.py:8"),
        a_failure("b.py::t", "KeyError: 'y'", "b.py:9", SITE.format(2) + "lib.py:8"),
    ),
    "the parameters of one assertion": (
        a_failure(
            "a.py::t[1]", "assert None (1 of 4 copies failed)", "a.py:4", error="assert None"
        ),
        a_failure("a.py::t[2]", "AssertionError: assert 'a' == 'b'", "a.py:4"),
    ),
    "a library's own assertion": (
        a_failure("a.py::t", "AssertionError", "a.py:4", "lib.py:8"),
        a_failure(
            "a.py::u", "AssertionError (2 of 4)", "a.py:9", "lib.py:8", error="AssertionError"
        ),
    ),
    "one test under two versions of a library": (
        a_failure("a.py::t", "KeyError: 1", "a.py:4", "lib.py:8"),
        a_failure("a.py::t", "KeyError: 1", "a.py:4", "lib.py:11"),
    ),
    "colours in an old record": (
        a_failure("a.py::t", "\x1b[31mKeyError: 1\x1b[0m", "\x1b[1mlib.py\x1b[0m:8"),
        a_failure("b.py::t", "KeyError: 1", "lib.py:8"),
    ),
    "crashes in one function": (
        crash("a.py::t", "/one/src/lib.py", "read"),
        crash("b.py::t", "/other/src/lib.py", "read", line=4),
    ),
}
APART = {
    "two missing modules behind one helper": (
        a_failure("a.py::t", "ModuleNotFoundError: No module named 'yaml'", "lib.py:2"),
        a_failure("a.py::u", "ModuleNotFoundError: No module named 'toml'", "lib.py:2"),
    ),
    "two assertions with the same words": (
        a_failure("a.py::t", "AssertionError: the sums are not equal", "a.py:4"),
        a_failure("a.py::u", "AssertionError: the sums are not equal", "a.py:9"),
    ),
    "two calls of pytest.fail, with --tb=native": (
        a_failure("a.py::t", "Failed: it is all wrong", "a.py:4", "_pytest/outcomes.py:1"),
        a_failure("a.py::u", "Failed: it is all wrong", "a.py:9", "_pytest/outcomes.py:1"),
    ),
    "two tests that check through one helper": (
        a_failure("a.py::t", "assert 1 == 2", "a.py:4", "a.py:1"),
        a_failure("a.py::u", "assert 1 == 2", "a.py:9", "a.py:1"),
    ),
    "commonplace errors in two places": (
        a_failure("a.py::t", "IndexError: list index out of range", "lib.py:4"),
        a_failure("a.py::u", "IndexError: list index out of range", "lib.py:9"),
    ),
    "two callers of the standard library": (
        a_failure("a.py::t", "KeyError: 'A'", "a.py:4", "/usr/lib/python3.12/os.py:7"),
        a_failure("a.py::u", "KeyError: 'B'", "a.py:9", "/usr/lib/python3.12/os.py:7"),
    ),
    "two errors from one checking function": (
        a_failure("a.py::t", "CUDAError: INVALID_CONTEXT", "lib.py:8"),
        a_failure("a.py::u", "CUDAError: ILLEGAL_ADDRESS", "lib.py:8"),
    ),
    "two diagnoses": (out_of_memory("a.py::t", "address-space"), out_of_memory("a.py::u", "full")),
    "crashes in two functions": (
        crash("a.py::t", "/src/lib.py", "read"),
        crash("a.py::u", "/src/lib.py", "write"),
    ),
    "two tests with no traceback": (
        a_test("a.py::t", "failed", message="this test poisoned the CUDA context: 700"),
        a_test("a.py::u", "failed", message="this test poisoned the CUDA context: 700"),
    ),
}


@pytest.mark.parametrize("name", [*ALIKE, *APART])
def test_what_counts_as_one_cause(name):
    one, other = {**ALIKE, **APART}[name]
    found = causes(a_record(a_cell(one), a_cell(other, id="d")))
    assert [len(cause.failures) for cause in found] == ([2] if name in ALIKE else [1, 1])


def test_problems_come_first_and_then_the_largest_cause():
    problem = {"kind": "failed", "message": "the GIL came on", "details": "in /envs/1/a.so"}
    small, *large = a_failure("a.py::t", "assert 0"), *ALIKE["the parameters of one assertion"]
    record = a_record(
        a_cell(small, *large, problems=[problem]),
        a_cell(id="d", problems=[{**problem, "details": "in /envs/2/a.so"}]),
        problems=[{"kind": "failed", "message": "coverage is too low"}],
    )
    assert [(cause.title, len(cause.cells), cause.test_ids) for cause in causes(record)] == [
        ("the GIL came on", 2, []),
        ("coverage is too low", 0, []),
        ("assert None", 1, ["a.py::t[1]", "a.py::t[2]"]),
        ("assert 0", 1, ["a.py::t"]),
    ]


@pytest.mark.parametrize(
    ("is_red", "follows"),
    [
        (lambda python, cuda: python == "3.14t", "only with python = 3.14t"),
        (lambda python, cuda: python != "3.9", "only with python = 3.14, 3.14t"),
        (lambda *axes: axes == ("3.14", "13"), "only with python = 3.14 and cuda = 13"),
        (lambda *axes: axes in (("3.14", "13"), ("3.9", "12")), None),
        (lambda *_: True, None),
    ],
)
def test_the_axis_that_a_cause_follows(is_red, follows):
    def tests_of(python, cuda):
        broken = a_failure("a.py", "ImportError: no", "a.py:1")
        return [broken if is_red(python, cuda) else a_test("a.py::t")]

    cells = cells_over(tests_of, python=["3.9", "3.14", "3.14t"], cuda=["12", "13"])
    [cause] = causes(a_record(*cells))
    assert cause.follows == follows


def test_a_skip_elsewhere_is_no_evidence_for_an_axis():
    def tests_of(python):
        return [a_failure("a::t", "assert 0") if python == "3.14t" else a_test("a::t", "skipped")]

    [cause] = causes(a_record(*cells_over(tests_of, python=["3.14", "3.14t"])))
    assert cause.follows is None


def test_failures_that_only_copies_have_are_joined_by_fixture_or_module():
    def raced(test_id, failed=3, **fields):
        place = f"{test_id.partition('::')[0]}:{ord(test_id[-1])}"
        return a_failure(test_id, "assert 0", place, threads=4, failed_copies=failed, **fields)

    shares = {"uses": ["db"], "shared_fixtures": ["db"]}
    threaded = a_cell(
        *(raced("a.py::a"), raced("a.py::b"), raced("a.py::c", 4), raced("a.py::d", 4)),
        *(raced("b.py::e", **shares), raced("c.py::f", **shares), raced("c.py::g")),
    )
    found = causes(a_record(threaded, a_cell(a_test("a.py::c"), id="with the GIL")))
    assert [cause.test_ids for cause in found] == [
        ["a.py::a", "a.py::b", "a.py::c"],
        ["b.py::e", "c.py::f"],
        ["a.py::d"],  # nothing shows that it passes on one thread
        ["c.py::g"],
    ]
    assert found[1].title.startswith("only with copies, tests that use the fixture db")
