"""What `triage --apply` writes, for each way of laying a matrix out."""

import pytest
from records import a_record

from orchestrator.matrix.project import load_project
from orchestrator.protocol import selectors
from orchestrator.triage.findings import Finding
from orchestrator.triage.remedies import edits

AXES = '\n[axes]\npython = "3.14t"\nv = ["a", "b"]\n'
BY_CELL = '{ when.v = "a", groups.g.env.V = "a" }, { when.v = "b", groups.g.env.V = "b" }'
LAYOUTS = {
    "tables": '[groups.g]  # ours\npaths = "t"\nenv.V = "{v}"' + AXES,
    "dotted": 'groups.g.paths = "t"  # ours\ngroups.g.env.V = "{v}"' + AXES,
    "inline": 'groups = { g = { paths = "t", env.V = "{v}" } }  # ours' + AXES,
    "by cell": f'groups.g.paths = "t"  # ours\noverrides = [{BY_CELL}]' + AXES,
    "inherited": 'extends = "_base.toml"  # ours' + AXES,
}


def write_matrix(root, text):
    (root / "matrices").mkdir()
    (root / "matrices/_base.toml").write_text('groups.g = { paths = "t", env.V = "{v}" }')
    (root / "matrices/m.toml").write_text(text)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_tests_move_to_one_thread_and_keep_their_settings(tmp_path, layout):
    write_matrix(tmp_path, LAYOUTS[layout])
    findings = [
        Finding(f"m-py3.14t-{v}", f"t/test_x.py::{name}[1]", "threads", (), {}, "", "g")
        for name in ("test_a", "test_b")
        for v in "ab"
    ]
    [edit] = edits(findings, load_project(tmp_path), a_record())
    edit.write()
    project = load_project(tmp_path)
    for cell in project.cells:
        for name, threads in (("test_a", 1), ("test_b", 1), ("test_c", 4)):
            test_id = f"t/test_x.py::{name}[1]"
            group = next(
                g for g in cell.groups if any(selectors.takes(e, test_id) for e in g.paths)
            )
            assert (group.threads, group.env) == (threads, {"V": cell.axes["v"]})
    assert "# ours" in edit.after
    assert list(edits(findings, project, a_record())) == []


def race(test_id, group, **more):
    return Finding("m-py3.14t-a", test_id, "threads", (), {}, "", group, **more)


@pytest.mark.parametrize("groups", [["g"], ["parallel"], ["g", "parallel"]])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_only_the_groups_that_need_them_get_their_own_fixtures(tmp_path, layout, groups):
    write_matrix(tmp_path, LAYOUTS[layout])
    tests = {"g": "t/test_x.py::test_a", "parallel": "test_y.py::test_a"}
    findings = [race(tests[name], name, passes_with_own_fixtures=True) for name in groups]
    [edit] = edits(findings, load_project(tmp_path), a_record())
    edit.write()
    project = load_project(tmp_path)
    for cell in project.cells:
        assert cell.group_names == ["g", "parallel"]
        assert [one.name for one in cell.groups if one.fixtures == "per-thread"] == groups
    assert edit.after.count("per-thread") == 1
    assert list(edits(findings, project, a_record())) == []


@pytest.mark.parametrize(
    "text", ["", '[groups.serial]\npaths = ["old.py"]\nthreads = 1\n', 'groups.g.paths = "t"']
)
def test_a_fixture_makes_one_entry_and_takes_no_test_from_another_group(tmp_path, text):
    write_matrix(tmp_path, text + AXES)
    tests = [
        {"id": f"test_{n}.py::test", "group": "parallel", "threads": 4, "uses": ["runner"]}
        for n in range(20)
    ]
    findings = [race(test["id"], "parallel") for test in tests[:-1]]
    # It would pass with its own fixtures, but leaves with the others, so nothing more is needed.
    findings.append(race(tests[-1]["id"], "parallel", passes_with_own_fixtures=True))
    record = {"cells": [{"id": "m-py3.14t-a", "tests": tests}]}
    [edit] = edits(findings, load_project(tmp_path), record)
    edit.write()
    project = load_project(tmp_path)
    serial, rest = project.cells[0].groups[-2:]
    assert (serial.uses, serial.threads, rest.fixtures) == (("runner",), 1, "shared")
    assert serial.paths == (("old.py",) if "old" in text else ())
    assert list(edits(findings, project, record)) == []


@pytest.mark.parametrize("where", ["", "groups.g."])
def test_a_setting_that_the_user_wrote_stays(tmp_path, where):
    write_matrix(tmp_path, f'collect = "lazy"\n{where}fixtures = "shared"\n{LAYOUTS["dotted"]}')
    shares = race("t/test_x.py::test_a", "g", passes_with_own_fixtures=True)
    imports = Finding("m-py3.14t-a", "t/test_x.py::test_b", "imports", (), {}, "", "g")
    [edit] = edits([shares, imports], load_project(tmp_path), a_record())
    assert edit.after.startswith(edit.before.rstrip())
    assert "per-thread" not in edit.after
    assert '"all"' not in edit.after


@pytest.mark.parametrize(
    "text", ['extends = "_base.toml"', 'groups.g.paths = "t"\ngroups.h.paths = "u"']
)
def test_no_entry_takes_a_test_or_a_parameter_from_another_group(tmp_path, text):
    write_matrix(tmp_path, text + AXES)
    origin = "h" if "groups.h" in text else "parallel"
    racing = [f"u/test_x.py::{name}[1]" for name in ("test_a", "test_b")]
    tests = [{"id": name, "group": origin, "threads": 4} for name in racing]
    tests.append({"id": "u/test_x.py::test_a[slow]", "group": "g", "threads": 1})
    record = {"cells": [{"id": "m-py3.14t-a", "tests": tests}]}
    [edit] = edits([race(name, origin) for name in racing], load_project(tmp_path), record)
    edit.write()
    [serial] = (group for group in load_project(tmp_path).cells[0].groups if group.threads == 1)
    assert serial.paths == ("u/test_x.py::test_a[1]", "u/test_x.py::test_b")
