"""Several workers make one session, with or without a lead, in a cell that has no xdist."""

import json
from pathlib import Path

import pytest
from harness import CELL, NOXFILE, PASSING, interrupt, wait_for
from their_plugins import as_if_slow

NOTE = """
    def note(*words):
        with open(os.path.join(os.path.dirname(__file__), "notes.txt"), "a") as file:
            print(*words, file=file)
"""
TWO_GROUPS = 'groups.other.paths = "test_b.py"\n'
NODE_HOOK = "import pytest\n@pytest.hookimpl(optionalhook=True)\ndef pytest_testnodedown(): pass"
AS_XDIST = 'session-hooks = "xdist"\n'


def conftest(project, text):
    project.write("conftest.py", f"\n    import os, pytest{NOTE}" + text.replace("\n    ", "\n"))


def notes(project):
    path = project.root / "notes.txt"
    lines = path.read_text().splitlines()
    path.unlink()
    return lines


def groups_of_workers(cell):
    return sorted(worker["group"] for worker in cell["workers"])


def test_workers_of_all_cells_and_runs_have_their_own_identity_and_need_no_lead(project):
    project.matrix(axes='side = ["a", "b"]')
    project.write(
        "test_a.py",
        """
        import json, os, pathlib, time
        def test_a(worker_id, testrun_uid, pytestconfig, tmp_path_factory):
            assert worker_id == os.environ["PYTEST_XDIST_WORKER"] == pytestconfig.workerinput["workerid"]
            assert int(worker_id[2:]) < int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
            shared = str(tmp_path_factory.getbasetemp().parent)
            pathlib.Path(worker_id + ".json").write_text(json.dumps([testrun_uid, shared]))
            while not os.path.exists("go"):
                time.sleep(0.02)
        """,
    )
    runs = [project.start("-j2"), project.start(f"{CELL}-a")]
    try:
        wait_for(lambda: len(list(project.root.glob("gw*.json"))) == 3)
    finally:
        project.write("go")
    results = [project.finish(*run).expect(0) for run in runs]
    seen = [json.loads((project.root / f"gw{n}.json").read_text()) for n in range(3)]
    assert [len(set(column)) for column in zip(*seen, strict=True)] == [3, 3]
    assert not any(Path(shared, ".lock").exists() for _, shared in seen)
    assert groups_of_workers(results[1].cell) == ["parallel"]
    assert not list((results[0].out / "workers").glob(".*"))


def test_the_lead_prepares_workers_and_sees_every_result_once(project):
    project.matrix(TWO_GROUPS + "retries = 1")
    conftest(
        project,
        """
        def is_lead(config): return not hasattr(config, "workerinput")
        def pytest_configure(config):
            if is_lead(config):
                note("start")
                os.environ["FROM_LEAD"] = "yes"
        @pytest.hookimpl(optionalhook=True)
        def pytest_configure_node(node): node.workerinput["port"] = (1, b"2")
        @pytest.hookimpl(optionalhook=True)
        def pytest_testnodedown(node, error):
            if error: note("died")
            elif "said" in node.workeroutput: note(node.workeroutput["said"])
        def pytest_sessionfinish(session):
            if is_lead(session.config): note("end", session.testsfailed, session.testscollected)
        def pytest_terminal_summary(terminalreporter):
            counts = {name: len(terminalreporter.stats.get(name, [])) for name in ("passed", "rerun", "failed")}
            terminalreporter.write_line(f"seen {counts}")
        """,
    )
    project.write(
        "test_a.py",
        """
        import os
        def test_input(pytestconfig, tmp_path_factory):
            assert (pytestconfig.workerinput["port"], os.environ["FROM_LEAD"]) == ((1, b"2"), "yes")
            (tmp_path_factory.getbasetemp().parent / "shared").touch()
        def test_crash(): os.kill(os.getpid(), 9)
        """,
    )
    project.write(
        "test_b.py",
        """
        import os
        def test_flaky(pytestconfig):
            if not os.path.exists("tried"):
                os.mkdir("tried")
                assert False
            pytestconfig.workeroutput["said"] = "hello"
        """,
    )
    result = project.run("-j2").expect(1)
    assert result.outcomes == {
        "test_input": "passed",
        "test_crash": "crashed",
        "test_flaky": "flaky",
    }
    assert result.problems == ""
    first, *between, last = notes(project)
    assert (first, sorted(between), last) == ("start", ["died", "died", "hello"], "end 1 3")
    assert result.cell["summaries"] == ["seen {'passed': 2, 'rerun': 2, 'failed': 1}"]


def test_a_lead_that_fails_is_red_and_strands_no_worker(project):
    project.matrix(AS_XDIST + TWO_GROUPS)
    conftest(
        project,
        """
        def pytest_sessionstart(session):
            if "PYTEST_XDIST_WORKER" not in os.environ:
                os._exit(3)
        """,
    )
    project.write("test_a.py", PASSING)
    assert "the lead died at start-up: exit code 3" in project.run("-j2").expect(1).problems


def test_the_lead_cleans_up_after_an_interrupt(project):
    project.matrix(AS_XDIST)
    conftest(
        project,
        """
        def pytest_unconfigure(config):
            note("worker" if hasattr(config, "workerinput") else "lead")
        """,
    )
    project.write("test_a.py", "import os, time\ndef test_a(): os.mkdir('began'); time.sleep(99)")
    process, out = project.start()
    wait_for((project.root / "began").exists)
    interrupt(process)
    project.finish(process, out).expect(130)
    assert notes(project)[-1] == "lead"


def test_summaries_flags_and_the_limit_on_warnings_cover_all_workers(project):
    project.matrix(AS_XDIST + TWO_GROUPS)
    conftest(
        project,
        """
        def pytest_terminal_summary(terminalreporter):
            print("passed in all:", len(terminalreporter.stats.get("passed", ())))
        def pytest_unconfigure(): print("goodbye")
        """,
    )
    for name in "ab":
        project.write(
            f"test_{name}.py",
            f"""
            import logging, warnings, pytest
            def test_{name}(): warnings.warn("{name}"); logging.error("from {name}")
            def test_skips_{name}(): pytest.skip("not today")
            """,
        )
    project.write("pytest.log", "from an earlier run")
    result = project.run("--", "-rs", "--max-warnings=1", "--log-file=pytest.log").expect(1)
    assert result.problems == "there were more warnings than --max-warnings allows"
    assert result.cell["summaries"] == ["passed in all: 2\ngoodbye"]
    assert result.cell["report_chars"] == "s"
    logged = (project.root / "pytest.log").read_text().splitlines()
    assert sorted(line.rpartition("from ")[2] for line in logged) == ["a", "b"]


def test_a_finish_that_expects_one_process_gets_one_or_is_told_of_the_rest(project):
    project.matrix()
    conftest(
        project,
        """
        class Late:
            def pytest_sessionfinish(self, session):
                note(*[item.name for item in session.items], "but", *session.config.option.deselect or ())
        def pytest_configure(config): config.pluginmanager.register(Late())
        try: os.mkdir("quick")
        except FileExistsError: __import__("time").sleep(1.5)  # until the other worker has ended
        """,
    )
    for name in "ab":
        project.write(f"test_{name}.py", f"import time\ndef test_{name}(): time.sleep(0.01)")
    as_if_slow(project, ["test_a.py", "test_b.py"])
    result = project.run("-j2").expect(0)
    assert len(result.cell["workers"]) == 2
    assert notes(project) == ["test_a test_b but"]
    [notice] = result.cell["notices"]
    assert notice.startswith("pytest_configure of conftest.py is for a whole session")
    assert notice.endswith('set session-hooks = "xdist"')
    project.run("--test", "test_a.py::test_a").expect(0)
    assert notes(project) == ["test_a but test_b.py::test_b"]


def test_a_file_that_a_last_hook_writes_holds_every_test_and_the_lead_leaves_it(project):
    project.matrix()
    project.write("pytest.ini", "[pytest]")
    project.write("needs_a_lead.py", NODE_HOOK)
    project.write(
        "conftest.py",
        """
        import pathlib, pytest
        pytest_plugins = ["needs_a_lead"]
        SEEN = []
        @pytest.fixture(autouse=True)
        def count(request): SEEN.append(request.node.name)
        def pytest_unconfigure(): pathlib.Path("seen.txt").write_text(" ".join(SEEN))
        """,
    )
    for name in "ab":
        project.write(f"test_{name}.py", f"def test_{name}(): pass")
    as_if_slow(project, ["test_a.py", "test_b.py"])
    cell = project.run("-j2").expect(0).cell
    assert (project.root / "seen.txt").read_text() == "test_a test_b"
    assert "lead" in groups_of_workers(cell)
    assert cell["notices"][0].startswith("pytest_unconfigure of conftest.py is for a whole session")


ASKS = {
    "attribute": "not hasattr(CONFIG[0], 'workerinput')",
    "variable": "'PYTEST_XDIST_WORKER' not in os.environ",
    "at import": "not WAS_WORKER",
}


@pytest.mark.parametrize("is_plain", ASKS.values(), ids=ASKS)
@pytest.mark.parametrize("settings", ["", AS_XDIST], ids=["plain", "xdist"])
def test_a_configure_that_is_kept_from_workers_runs_once(project, settings, is_plain):
    project.matrix(settings)
    start = "WAS_WORKER = os.getenv('PYTEST_XDIST_WORKER')" if "WAS" in is_plain else ""
    conftest(
        project,
        f"""
        {start}
        def pytest_configure(config):
            CONFIG = [config]
            if {is_plain}: note("prepared")
        """,
    )
    for name in "ab":
        project.write(
            f"test_{name}.py",
            f"import os\ndef test_{name}(pytestconfig, worker_id):\n"
            "    assert os.environ['PYTEST_XDIST_WORKER'] == worker_id\n"
            f"    assert hasattr(pytestconfig, 'workerinput') == {bool(settings)}",
        )
    as_if_slow(project, ["test_a.py", "test_b.py"])
    cell = project.run("-j2").expect(0).cell
    assert notes(project) == ["prepared"]
    assert ("lead" in groups_of_workers(cell)) == bool(settings) == ("notices" not in cell)


def test_a_configure_that_only_declares_markers_needs_no_lead_and_no_turns(project):
    project.matrix(TWO_GROUPS + "timeout = 60")
    project.write(
        "conftest.py",
        """
        def pytest_configure(config):
            for name, about in {"slow": "takes long"}.items():
                config.addinivalue_line("markers", ": ".join([name, about]))
        """,
    )
    for own, other in ("ab", "ba"):
        waits = f"    open('{own}', 'w').close()\n    while not os.path.exists('{other}'): time.sleep(0.01)"
        project.write(f"test_{own}.py", f"import os, time\ndef test_{own}():\n{waits}")
    cell = project.run("-j2").expect(0).cell
    assert (groups_of_workers(cell), cell.get("notices")) == (["other", "parallel"], None)


@pytest.mark.parametrize("folder", ["", "deep/er/"], ids=["initial", "found later"])
def test_groups_take_turns_as_plain_pytests(project, folder):
    project.matrix(f'groups.other.paths = "{folder}test_b.py"')
    project.write(
        f"{folder}conftest.py",
        """
        # This comment speaks of workerinput.
        def note(*words): print(*words, file=open("notes.txt", "a"))
        def pytest_runtest_call(item): note(item.name)
        def pytest_sessionfinish(session): note("end", hasattr(session.config, "workerinput"))
        """,
    )
    for name in "ab":
        project.write(f"{folder}test_{name}.py", f"def test_{name}(): pass")
    cell = project.run("-j2").expect(0).cell
    lines = notes(project)
    assert (sorted(lines[::2]), lines[1::2]) == (["test_a", "test_b"], ["end False"] * 2)
    assert "ran in several workers" in cell["notices"][1]


def test_cells_in_separate_nox_sessions_have_their_own_log_files(project):
    project.matrix(axes='side = ["a", "b"]')
    project.write("noxfile.py", NOXFILE)
    project.write("test_a.py", PASSING)
    project.nox("-s", f"{CELL}-a", f"{CELL}-b", "--", "--", "--log-file=t.log").expect(0)
    logs = sorted(path.name for path in project.root.glob("*.log"))
    assert logs == [f"t-{CELL}-a.log", f"t-{CELL}-b.log"]


@pytest.mark.parametrize("place", ["deep/er/conftest.py", "gate.py"])
def test_a_gate_that_asked_for_the_worker_as_it_was_imported_still_closes(project, place):
    is_plugin = place == "gate.py"
    project.matrix('pytest-args = ["-pgate"]\nenv.PYTHONPATH = "{root}"' * is_plugin)
    project.write(
        place,
        """
        import atexit, os, tempfile
        IS_WORKER = "PYTEST_XDIST_WORKER" in os.environ
        atexit.register(os.rmdir, tempfile.mkdtemp(prefix="scratch", dir="."))
        def pytest_sessionfinish(session):
            if not IS_WORKER: session.exitstatus = 1
        """,
    )
    project.write("deep/er/test_a.py", PASSING)
    assert "exit status to 1" in project.run().expect(1).problems
    assert not list(project.root.glob("scratch*"))


@pytest.mark.parametrize("folder", ["", "deep/er/"], ids=["initial", "found later"])
def test_what_a_conftest_leaves_to_the_controller_is_done_first_or_named(project, folder):
    project.write(f"{folder}asking.py", "import os\nWORKER = os.getenv('PYTEST_XDIST_WORKER')")
    project.write(
        f"{folder}conftest.py",
        "from asking import WORKER\nprint(WORKER, file=open('notes.txt', 'a' if WORKER else 'w'))",
    )
    project.write(f"{folder}test_a.py", PASSING)
    project.matrix()
    [notice] = project.run().expect(0).cell["notices"]
    assert notice.endswith('session-hooks = "xdist"')

    project.matrix(AS_XDIST)
    assert "notices" not in project.run().expect(0).cell
    assert [line[:2] for line in notes(project)] == ["No", "gw"]

    project.write(f"{folder}conftest.py", "import os\nBEFORE = dict(os.environ), os.environ.copy()")
    project.matrix()
    assert "notices" not in project.run().expect(0).cell


def test_a_session_hook_does_not_make_a_group_import_the_others_modules(project):
    project.matrix(TWO_GROUPS)
    project.write("conftest.py", "def pytest_sessionstart(): pass")
    for own, other in ("ab", "ba"):
        test = f"def test_{own}(): assert 'test_{other}' not in sys.modules"
        project.write(f"test_{own}.py", f"import sys\n{test}")
    assert len(project.run().expect(0).tests) == 2


def test_a_run_loop_of_the_suites_may_refuse_it_but_runs_no_test_twice(project):
    project.matrix()
    project.write(
        "conftest.py",
        """
        def pytest_runtestloop(session):
            if not all(item.function.__doc__ for item in session.items):
                raise session.Failed("each test needs a docstring")
            for item in session.items:
                item.config.hook.pytest_runtest_protocol(item=item, nextitem=None)
            return True
        """,
    )
    project.write("test_a.py", PASSING)
    project.run().expect(1)
    project.write("test_a.py", "import os\ndef test_a():\n    'Once.'\n    os.mkdir('once')")
    assert "only up to its first test" in project.run().expect(0).cell["notices"][1]


def test_the_lead_passes_over_a_conftest_that_needs_another_groups_variables(project):
    project.matrix(AS_XDIST + 'groups.db = {paths = "deep/db", env.DB = "1"}')
    project.write("conftest.py", "def pytest_sessionstart(): pass")
    skips = "if 'DB' not in os.environ: pytest.skip('', allow_module_level=True)"
    project.write("deep/db/conftest.py", f"import os, pytest\n{skips}")
    project.write("deep/db/test_db.py", "def test_db(): pass")
    project.write("test_a.py", PASSING)
    as_if_slow(project, ["test_a.py"])
    assert project.run("-j1").expect(0).outcomes["test_db"] == "passed"


def test_what_the_lead_derives_from_one_groups_env_does_not_reach_another(project):
    project.matrix(AS_XDIST + 'env.MODE = "a"\ngroups.b = {paths = "test_b.py", env.MODE = "b"}')
    project.write(
        "conftest.py",
        """
        import os
        def pytest_configure(config):
            os.environ.setdefault("BACKEND", os.environ["MODE"])
            if not hasattr(config, "workerinput"): os.environ["PORT"] = "1"
        """,
    )
    for name in "ab":
        check = f"assert (os.environ['BACKEND'], os.environ['PORT']) == ('{name}', '1')"
        project.write(f"test_{name}.py", f"import os\ndef test_{name}(): {check}")
    assert len(project.run("-j1").expect(0).tests) == 2
