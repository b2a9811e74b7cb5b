"""What earlier releases said only in words is a field once their record is read."""

import json

import pytest
from records import a_cell, a_record, a_test

from orchestrator.record.store import read_one

SHARED = "2 of 4 copies failed. They share db, box."
SEPARABLE = f'{SHARED} With fixtures = "per-thread" in the matrix, each copy has its own db, box.'


def read(folder, cell):
    (folder / "report.json").write_text(json.dumps(a_record(cell)))
    return read_one(folder)["cells"][0]


@pytest.mark.parametrize(
    ("written", "added"),
    [
        ({"message": "assert f(1) (2 of 4 copies failed)"}, {"error": "assert f(1)"}),
        ({"message": "Odd (setUp failed in copy 2 of 4)"}, {"error": "Odd"}),
        (
            {"message": "Odd (fixture 'port' failed in copy 2 of 4)"},
            {"error": "Odd", "blamed_fixture": "port"},
        ),
        ({"message": "Failed: fixture 'port' cannot exist twice: a"}, {"blamed_fixture": "port"}),
        ({"details": SEPARABLE}, {"separable_fixtures": ["db", "box"]}),
        ({"details": SHARED}, {"separable_fixtures": []}),
        ({"single_thread_reason": "ended before its body ran"}, {"ended_early": True}),
        ({"message": "Odd (4 copies)", "details": "2 of 4 copies failed."}, {}),
        ({"message": "a (1 of 2 copies failed)", "error": "as today's worker said"}, {}),
    ],
)
def test_a_result_and_its_attempts_gain_fields(tmp_path, written, added):
    attempt = a_test("a::t", "failed", **written)
    [test] = read(tmp_path, a_cell({**attempt, "attempts": [attempt]}))["tests"]
    assert [test] == test.pop("attempts") == [{**attempt, **added}]


def test_a_cell_gains_the_reason_why_it_had_no_gpu(tmp_path):
    notices = ["the hook did not run: odd", "groups a, b did not run: no driver: none found"]
    assert read(tmp_path, a_cell(notices=notices))["why_no_gpu"] == "no driver: none found"
