"""Workers that start on a guess or stand by change no outcome."""


def test_a_spare_neither_minds_a_second_import_nor_overlaps_a_teardown(project):
    project.matrix('threads = 1\nafter-failure = "restart"\nsession-hooks = "xdist"')
    project.write(
        "conftest.py",
        """
        def pytest_collectreport(report):
            if report.failed and not is_worker:
                open("the lead saw an error", "w").close()

        def pytest_sessionstart(session):
            global is_worker
            is_worker = hasattr(session.config, "workerinput")
        """,
    )
    project.write(
        "test_a.py",
        """
        import os
        print(file=open("imports", "a"), flush=True)
        os.mkdir("once")
        def test_a(): pass
        """,
    )
    project.write(
        "test_b.py",
        """
        import os, time, pytest

        @pytest.fixture(scope="module", autouse=True)
        def scratch():
            os.mkdir("scratch")
            yield
            time.sleep(0.5)
            os.rmdir("scratch")

        @pytest.mark.parametrize("number", range(6))
        def test_b(number):
            deadline = time.monotonic() + 60
            while number == 3 and len(open("imports").read()) < 2 and time.monotonic() < deadline:
                time.sleep(0.05)
            assert number not in (0, 1, 3)
        """,
    )
    result = project.run("-j3").expect(1)
    assert len((project.root / "imports").read_text()) > 1
    red = {name: outcome for name, outcome in result.outcomes.items() if outcome != "passed"}
    assert red == {f"test_b[{number}]": "failed" for number in (0, 1, 3)}
    assert not (project.root / "the lead saw an error").exists()


def test_a_group_whose_tests_are_left_out_needs_no_wrapper(project):
    project.matrix('threads = 1\n[groups.ipc]\npaths = ["ipc"]\nwrapper = ["no-such-program"]')
    project.write("ipc/test_ipc.py", "def test_ipc(): pass")
    project.write("test_a.py", "def test_a(): pass")
    assert project.run("--", "--ignore=ipc").expect(0).outcomes == {"test_a": "passed"}
