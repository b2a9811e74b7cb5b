"""A plugin that is registered late gets the same care as one that pytest starts with."""

import pytest
from harness import PASSING


def test_the_lead_does_not_start_the_session_of_a_plugin_that_a_configure_registers(project):
    project.matrix()
    project.write("pytest.ini", "[pytest]\npythonpath = .")
    project.write(
        "needs_a_lead.py",
        "import pytest\n@pytest.hookimpl(optionalhook=True)\ndef pytest_testnodedown(): pass",
    )
    project.write(
        "conftest.py",
        """
        pytest_plugins = ["needs_a_lead"]
        def note(word): print(word, file=open("notes.txt", "a"))
        class Server:
            def pytest_sessionstart(self): note("start")
            def pytest_sessionfinish(self): note("stop")
        def pytest_configure(config): config.pluginmanager.register(Server())
        """,
    )
    project.write("test_a.py", PASSING)
    cell = project.run("-j2").expect(0).cell
    assert "lead" in [worker["group"] for worker in cell["workers"]]
    assert (project.root / "notes.txt").read_text().split() == ["start", "stop"]


@pytest.mark.parametrize("jobs", ["-j1", "-j2"])
def test_a_collection_hook_that_a_test_module_loads_is_shown_all_tests(project, jobs):
    project.matrix('groups.other.paths = "test_c.py"')
    project.write("pytest.ini", "[pytest]\npythonpath = .")
    project.write(
        "choosy.py",
        """
        import pytest
        def pytest_collection_modifyitems(items):
            if [item.name for item in items] != ["test_a", "test_b", "test_c", "test_d"]:
                for item in items:
                    item.add_marker(pytest.mark.skip(reason="needs the others"))
        """,
    )
    for name in "acd":
        project.write(f"test_{name}.py", f"def test_{name}(): pass")
    project.write("test_b.py", "pytest_plugins = ['choosy']\ndef test_b(): assert False")
    project.write("test_e.py", "import no_such_module")
    result = project.run(jobs).expect(1)
    others = dict.fromkeys(["test_a", "test_c", "test_d"], "passed")
    assert result.outcomes == {"test_b": "failed", "test_e.py": "error", **others}
    [notice] = result.cell["notices"]
    assert "pytest_collection_modifyitems of choosy" in notice and 'collect = "all"' in notice
