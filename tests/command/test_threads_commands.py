"""What `run --threads` and `exec` do with a group's copies."""

import pytest
from harness import FREE_THREADED

CELL = f"m-py{FREE_THREADED}"


@pytest.mark.exhaustive
def test_threads_in_a_serial_group_show_which_entries_are_no_longer_needed(project):
    project.matrix(
        """
        after-failure = "continue"
        [groups.serial]
        paths = ["test_a.py::test_mended", "test_a.py::test_racing", "test_a.py::test_mocks"]
        uses = ["calm", "stormy"]
        threads = 1
        """,
        FREE_THREADED,
    )
    project.write(
        "test_a.py",
        """
        import pytest
        @pytest.fixture
        def calm(): pass
        @pytest.fixture
        def stormy(): return [1]
        def test_mended(): pass
        @pytest.mark.parametrize("stack", [[1], [1] * 4])
        def test_racing(stack): stack.pop()
        def test_mocks(monkeypatch): pass
        def test_calm(calm): pass
        def test_stormy(stormy): stormy.pop()
        def test_of_another_group(): pass
        """,
    )
    result = project.run("--group", "serial", "--threads", "4").expect(1)
    assert "test_of_another_group" not in result.tests
    assert result.stderr.partition("entries of group serial:\n")[2].splitlines() == [
        "  no longer needed  paths: test_a.py::test_mended (1 test passed with copies)",
        "  still needed      paths: test_a.py::test_racing (1 of 2 tests failed)",
        "  not known         paths: test_a.py::test_mocks (none of its tests passed with copies)",
        "  no longer needed  uses: calm (1 test passed with copies)",
        "  still needed      uses: stormy (1 of 1 test failed)",
    ]
    narrowed = project.run("--group", "serial", "--threads", "4", "--", "-k", "stack1").expect(0)
    assert "but the run left tests out" in narrowed.stderr
    assert "no longer needed" not in narrowed.stderr


def test_exec_of_a_group_has_its_threads_fixtures_and_variables(project):
    project.matrix(
        """
        [groups.trio]
        paths = "test_a.py"
        threads = 3
        fixtures = "per-thread"
        env.COLOUR = "teal"
        """,
        FREE_THREADED,
    )
    project.write(
        "test_a.py",
        """
        import os, sys, pytest
        @pytest.fixture
        def stack(): return [os.environ.get("COLOUR")]
        def test_pop(stack, thread_index): sys.stdout.write(f"<{stack.pop()} {thread_index}>")
        def test_exit(): sys.exit(3)
        """,
    )
    said = project.cli("exec", f"{CELL}-trio", "--", "pytest", "-s", "--tb=no").expect(1).stdout
    assert [f"<teal {n}>" in said for n in range(4)] == [True, True, True, False]
    assert "1 failed, 1 passed" in said
    said = project.cli("exec", CELL, "--", "pytest", "-s", "-k", "pop").expect(0).stdout
    assert said.count("<None ") == 1


def test_one_thread_keeps_the_markers_and_fixtures_and_hides_no_plugins_lines(project):
    project.matrix('threads = 1\npytest-args = ["--strict-markers", "-v"]', FREE_THREADED)
    project.write(
        "conftest.py",
        """
        import pathlib
        def pytest_report_teststatus(report):
            if report.when == "call":
                return "mine", "m", "MINE"
        def pytest_sessionfinish(session):
            config = session.config
            with pathlib.Path("said.txt").open("a") as file:
                for report in config.pluginmanager.get_plugin("terminalreporter").stats["mine"]:
                    print(config.hook.pytest_report_teststatus(report=report, config=config), file=file)
                lines = config.hook.pytest_report_collectionfinish(
                    config=config, start_path=config.rootpath, items=session.items
                )
                print(lines, file=file)
        """,
    )
    project.write(
        "test_a.py",
        """
        import pytest
        @pytest.mark.thread_unsafe(reason="a marker of the plugin")
        def test_a(thread_index, num_parallel_threads, thread_comp):
            thread_comp(value=1)
            assert (thread_index, num_parallel_threads) == (0, 1)
        """,
    )
    project.run().expect(0)
    assert set((project.root / "said.txt").read_text().splitlines()) == {
        "('mine', 'm', 'MINE')",
        "[]",
    }
