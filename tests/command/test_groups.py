"""Which tests run, in which group, in which process."""

import json
import shlex

from harness import CELL, FREE_THREADED, PASSING, PYTHON, most_at_once, posix_only

NOTING = """
    import os, threading, pytest

    @pytest.fixture(autouse=True)
    def note(request, record_property):
        record_property("pid", os.getpid())
        record_property("flavour", os.environ.get("FLAVOUR"))
        with open("ran", "a") as file:
            print(request.node.name, file=file)
"""


def noted(test, name):
    return dict(test["properties"])[name]


def ran(project):
    return (project.root / "ran").read_text().split()


def sleepers(count, seconds):
    body = "".join(f"def test_{n}():\n    time.sleep({seconds})\n" for n in range(count))
    return f"import time\n{body}"


def test_each_test_runs_once_in_the_first_group_that_selects_it(project):
    project.matrix("""
        env.FLAVOUR = "plain"
        groups.ipc = { paths = ["tests/ipc", "tests/*.py::*shared*"], env.FLAVOUR = "ipc" }
        groups.slow.markers = "slow and not quick"
        groups.idle.paths = "tests/nothing"
    """)
    project.write("conftest.py", NOTING)
    project.write("tests/ipc/test_a.py", "import pytest\n@pytest.mark.slow\ndef test_ipc(): pass")
    project.write(
        "tests/test_b.py",
        """
        import pytest
        def test_plain(): pass
        def test_shared_x(): pass
        @pytest.mark.slow
        def test_slow(): pass
        @pytest.mark.slow
        @pytest.mark.quick
        def test_both(): pass
        """,
    )
    result = project.run("m").expect(0)
    groups = {name: test["group"] for name, test in result.tests.items()}
    assert groups == {
        **dict.fromkeys(("test_ipc", "test_shared_x"), "ipc"),
        **dict.fromkeys(("test_plain", "test_both"), "parallel"),
        "test_slow": "slow",
    }
    assert sorted(ran(project)) == sorted(groups)
    processes = {(noted(test, "pid"), test["group"]) for test in result.tests.values()}
    assert len(processes) == len({pid for pid, _ in processes})
    assert [noted(result.tests[n], "flavour") for n in ("test_ipc", "test_slow")] == [
        "ipc",
        "plain",
    ]
    assert "idle" not in {worker["group"] for worker in result.cell["workers"]}
    assert "groups.idle.paths: tests/nothing matches no test" in result.stderr
    assert "groups.idle.paths: tests/nothing" in project.cli("check").expect(2).stderr
    assert project.run(f"{CELL}-slow").expect(0).outcomes == {"test_slow": "passed"}


def test_a_worker_imports_only_what_it_is_given_unless_told_to_collect_all(project):
    for name in "ab":
        project.write(
            f"tests/test_{name}.py",
            f"import sys\ndef test_{name}(record_property):\n"
            "    record_property('seen', [m for m in sys.modules if m[:5] == 'test_'])",
        )
    for collect, seen in (("lazy", ["test_a"]), ("all", ["test_a", "test_b"])):
        project.matrix(f'collect = "{collect}"\ngroups.a.paths = "tests/test_a.py"')
        result = project.run().expect(0)
        assert (noted(result.tests["test_a"], "seen"), len(result.tests)) == (str(seen), 2)


def test_shared_fixtures_are_made_once_and_their_teardown_errors_count(project):
    project.matrix()
    project.write(
        "tests/conftest.py",
        """
        import pytest
        @pytest.fixture(scope="session", autouse=True)
        def once():
            print("session", file=open("ran", "a"), flush=True)
            yield
            raise OSError("at the very end")
        """,
    )
    for name in "abc":
        project.write(f"tests/test_{name}.py", f"def test_{name}(): pass")
    result = project.run("-j1").expect(1)
    assert ran(project) == ["session"]
    assert result.outcomes == {"test_a": "passed", "test_b": "passed", "test_c": "error"}
    assert "at the very end" in result.tests["test_c"]["message"]


def test_isolate_and_max_tests_bring_fresh_processes(project):
    project.write("conftest.py", NOTING)
    for name in "ab":
        project.write(f"test_{name}.py", "".join(f"def test_{name}{n}(): pass\n" for n in range(2)))
    for setting, processes in (
        ('isolate = "module"', 2),
        ('isolate = "test"', 4),
        ("max-tests = 3", 2),
    ):
        project.matrix(setting)
        tests = project.run("-j1").expect(0).tests
        assert len({noted(test, "pid") for test in tests.values()}) == processes
        assert ran(project)[-4:] == ["test_a0", "test_a1", "test_b0", "test_b1"]


def test_workers_split_and_exclusive_decide_what_runs_at_once(project):
    project.matrix("""
        groups.one.paths = "one"
        groups.alone = { paths = "alone", exclusive = true, workers = "auto" }
        groups.spread = { paths = "spread", workers = 2, split = "test" }
    """)
    for name in ("one/test_a", "one/test_b", "alone/test_c", "alone/test_d"):
        project.write(f"{name}.py", sleepers(1, 0.5))
    project.write("spread/test_e.py", sleepers(12, 0.5))
    project.write("test_whole.py", sleepers(4, 0.5))
    workers = project.run("-j8").expect(0).cell["workers"]
    [alone] = [worker for worker in workers if worker["group"] == "alone"]
    assert all(most_at_once([alone, other]) == 1 for other in workers if other is not alone)
    busy = sorted(worker["group"] for worker in workers if worker["tests"])
    assert busy == ["alone", "one", "parallel", "spread", "spread"]


def test_cells_share_one_supervisor_and_the_longest_work_starts_first(project):
    project.matrix(axes='flavour = ["a", "b"]')
    project.write("test_a_short.py", PASSING)
    project.write("test_z_long.py", sleepers(1, 0.3))
    first = project.run("-j1").expect(0)
    workers = [worker for cell in first.record["cells"] for worker in cell["workers"]]
    assert most_at_once(workers) == 1
    assert [suite.get("name") for suite in first.junit] == [f"{CELL}-a", f"{CELL}-b"]
    assert workers[0]["modules"] == ["test_a_short.py", "test_z_long.py"]
    again = project.run("-j2", "--where", "flavour=a").expect(0)
    tests = sorted(again.cell["tests"], key=lambda test: test["at"])
    assert tests[0]["id"].startswith("test_z") or len(again.cell["workers"]) == 2


@posix_only
def test_a_wrapper_goes_around_the_worker_and_its_exit_code_counts(project):
    project.write("test_a.py", "import os\ndef test_a(): assert os.environ['WRAPPED']")
    project.write("wrap.sh", 'echo wrapper says hello\nWRAPPED=1 "$@"\nexit $CODE\n')
    project.matrix('wrapper = ["sh", "{root}/wrap.sh"]')
    project.run(env={"CODE": "0"}).expect(0)
    result = project.run(env={"CODE": "9"}).expect(1)
    assert "at shutdown: exit code 9" in result.problems
    assert "wrapper says hello" in (result.out / result.cell["workers"][0]["log"]).read_text()
    project.matrix('wrapper = "no-such-program"')
    assert "see `wrapper`" in project.run().expect(3).problems


def test_the_worker_leaves_no_trace_in_the_cell_or_in_a_nested_pytest(project):
    project.matrix()
    project.write("inner/check_it.py", "def test_inner(): assert False")
    project.write(
        "test_a.py",
        """
        import importlib.util, subprocess, sys
        def test_host_is_out_of_reach():
            assert not any(map(importlib.util.find_spec, ["orchestrator", "nox", "selectors_", "boot"]))
        def test_nested():
            assert subprocess.call([sys.executable, "-m", "pytest", "inner/check_it.py"]) == 1
        """,
    )
    assert set(project.run().expect(0).outcomes) == {"test_host_is_out_of_reach", "test_nested"}


@posix_only
def test_the_printed_command_runs_just_that_test_in_a_root_with_spaces(project):
    project.root = project.root.with_name("mön projet $HOME")
    project.matrix(axes='flavour = ["a", "b"]')
    project.write(
        "tests/test_a.py",
        """
        import pytest
        @pytest.mark.parametrize("text", ["fine", "it's $(a) ::[b]"])
        def test_a(text): assert text == "fine"
        """,
    )
    lines = project.run().expect(1).stderr.splitlines()
    _, _, *args = shlex.split(next(line for line in lines if line.startswith("  orchestrator run")))
    assert project.run(*args).expect(1).outcomes == {"test_a[it's $(a) ::[b]]": "failed"}


def test_list_and_show_need_no_tests_and_mark_other_machines(project):
    project.write("matrices/_base.toml", "timeout = 7")
    project.matrix('extends = "_base.toml"', FREE_THREADED, axes='arch = ["ppc64le"]')
    project.matrix(name="n", axes='[[include]]\npython = "3.12"\narch = "ppc64le"')
    project.write("conftest.py", "raise SystemExit('imported')")
    listed = json.loads(project.cli("list", "m", "--json").expect(0).stdout)
    axes, cell = {"python": "3.14t", "arch": "ppc64le"}, "m-py3.14t-ppc64le"
    assert listed == [{"id": cell, "matrix": "m", "axes": axes, "groups": ["parallel"]}]
    assert "for another machine: ppc64le" in project.cli("list").stdout
    assert "timeout = 7" in project.cli("show", cell).stdout.partition("# matrices/_base.toml")[0]
    project.cli("check").expect(0)
    assert project.run(cell).expect(3).cell["verdict"] == "error"
    project.write("conftest.py")
    project.write("test_a.py", PASSING)
    result = project.run("n").expect(0)
    assert (result.cell["id"], "left out 1" in result.stderr) == (f"n-py{PYTHON}", True)
    assert "did you mean 'm-py3.14t-ppc64le'" in project.run("m-py3.14-ppc64le").expect(2).stderr


def test_tests_that_only_a_groups_env_reveals_are_run(project):
    project.matrix("""
        groups.special = { paths = "special", env.SPECIAL = "1" }
        groups.slow = { markers = "slow", env.SLOW = "1" }
    """)
    project.write(
        "conftest.py", "import os\ncollect_ignore = ['special'] * ('SPECIAL' not in os.environ)"
    )
    project.write("special/test_s.py", "def test_special(): pass")
    project.write("test_a.py", PASSING)
    project.write(
        "test_b.py",
        """
        import os, pytest
        if "SLOW" not in os.environ: pytest.skip(allow_module_level=True)
        @pytest.mark.slow
        def test_slow(): pass
        """,
    )
    for jobs in ("-j1", "-j4"):
        assert project.run(jobs).expect(0).outcomes.keys() >= {
            "test_special",
            "test_slow",
            "test_ok",
        }


def test_with_no_gpu_only_the_gpu_groups_imports_are_excused(project):
    project.matrix('missing-gpu = "skip"\ngpus = 1\ngroups.host = { markers = "host", gpus = 0 }')
    project.write("tests/gpu/conftest.py", "raise OSError('no driver')")
    project.write("tests/gpu/test_g.py", PASSING)
    project.write("tests/test_h.py", f"import pytest\n@pytest.mark.host\n{PASSING}")
    no_gpu = {"CUDA_VISIBLE_DEVICES": ""}
    result = project.run(env=no_gpu).expect(0)
    assert result.cell["verdict"] == "partial"
    assert result.outcomes == {"tests/gpu": "not-run", "test_ok": "passed"}
    project.write("tests/test_typo.py", "def (")
    project.run(env=no_gpu).expect(1)


def test_a_narrowed_run_still_finds_the_modules_that_only_a_groups_env_shows(project):
    project.matrix('groups.ipc = { paths = ["ipc"], env.IPC = "1", exclusive = true }')
    project.write(
        "conftest.py", "import os\ncollect_ignore = [] if 'IPC' in os.environ else ['ipc']"
    )
    project.write("test_a.py", "def test_a(): pass")
    project.write("ipc/test_b.py", "def test_b(): assert 0")
    assert project.run("--", "-m", "not slow").expect(1).outcomes["test_b"] == "failed"
    assert len(project.run("--test", "test_a.py::test_a").expect(0).cell["workers"]) == 1
