"""Fails, and names the module to adapt, when pytest, pytest-cov or xdist moves a name that we use."""

import ast

import pytest
from harness import CELL, REPOSITORY, exhaustive
from their_plugins import common_plugins

WORKER = REPOSITORY / "orchestrator/worker"
OF_PYTEST = """
    import contextlib, io, os, pathlib, sys, warnings
    import pytest
    from orchestrator.worker.compat import pytest_internals as internals

    @pytest.mark.skipif(False, reason="x")
    def test_marker_test(request):
        assert internals.marker_test("skipif(reason='x') and not other")(request.node)
        assert not internals.marker_test("skipif(reason='y')")(request.node)

    def test_parse_arguments(pytestconfig):
        assert internals.parse_arguments(pytestconfig, ["-vk", "x"]).keyword == "x"

    def test_paths_among(pytestconfig):
        assert internals.paths_among(pytestconfig, ["a", "-k", "x", "b"]) == ["a", "b"]

    def test_recording_warnings(pytestconfig):
        seen = []
        class Listener:
            def pytest_warning_recorded(self, when): seen.append(when)
        pytestconfig.pluginmanager.register(Listener())
        with internals.recording_warnings(pytestconfig, "collect", None):
            warnings.warn("late")
        assert seen[-1] == "collect"

    def test_has_wide_parameters(request):
        assert internals.has_wide_parameters(request.session)

    @pytest.mark.parametrize("wide", [1], scope="session")
    def test_is_given_wide_parameters(request, wide):
        assert internals.is_given_wide_parameters(request.node)
        assert not internals.is_given_wide_parameters(request.session.items[0])

    def test_tests_in(request):
        file = request.node.parent
        request.session._collection_cache[file] = pytest.CollectReport("", "passed", None, [])
        assert internals.tests_in(request.session, file)

    def test_excuse_arguments(request):
        request.session._notfound += [("broken.py::a", []), ("whole.py::typo", [])]
        internals.excuse_arguments(request.session, lambda name: name.startswith("broken"))
        assert [name for name, _ in request.session._notfound] == ["whole.py::typo"]

    def test_before_each_hook(pytestconfig):
        seen = []
        with internals.before_each_hook(pytestconfig, lambda name, hooks, given: seen.append((name, given))):
            pytestconfig.hook.pytest_deselected(items=[])
        pytestconfig.hook.pytest_deselected(items=[])
        assert seen == [("pytest_deselected", {"items": []})]

    def test_limits_warnings(pytestconfig, monkeypatch):
        assert not internals.limits_warnings(pytestconfig)
        if pytest.version_tuple >= (9, 1):
            monkeypatch.setattr(pytestconfig.option, "max_warnings", 0)
            assert internals.limits_warnings(pytestconfig)

    def test_conftests_of_and_load_conftest(pytestconfig):
        path = pathlib.Path("deep/conftest.py").resolve()
        assert str(path) not in internals.conftests_of(pytestconfig)
        internals.load_conftest(pytestconfig, path)
        assert str(path) in internals.conftests_of(pytestconfig)

    def test_catch_junit_calls(request):
        seen = []
        take_attributes = internals.catch_junit_calls(request.config, lambda *pair: seen.append(pair))
        request.getfixturevalue("record_testsuite_property")("a", 1)
        request.getfixturevalue("record_xml_attribute")("b", 2)
        assert (seen, take_attributes(), take_attributes()) == ([("a", "1")], {"b": "2"}, {})

    def test_basetemp_of(pytestconfig, tmp_path):
        assert tmp_path.is_relative_to(internals.basetemp_of(pytestconfig))

    def test_capture_into_files(pytestconfig):
        internals.capture_into_files(pytestconfig, "named")
        os.write(2, b"said")
        assert pathlib.Path("named.err").read_text() == "said"

    def test_stop_caching_failures(pytestconfig):
        before = len(pytestconfig.pluginmanager.get_plugins())
        internals.stop_caching_failures(pytestconfig)
        assert len(pytestconfig.pluginmanager.get_plugins()) == before - 2

    def test_drop_own_sections_and_hide_progress(pytestconfig):
        reporter = pytest.TerminalReporter(pytestconfig, written := io.StringIO())
        internals.drop_own_sections(reporter)
        internals.hide_progress(reporter)
        reporter.pytest_runtest_logstart("a.py::a", ("a.py", 0, "a"))
        reporter.summary_stats()
        assert written.getvalue() == ""

    def test_terminal_into(pytestconfig):
        with internals.terminal_into(pytestconfig, written := io.StringIO()):
            pytestconfig.get_terminal_writer().write("said")
        assert written.getvalue() == "said"

    def test_surround_hook_and_silence(pytestconfig):
        seen = []
        class Listener:
            def pytest_deselected(self): seen.append("hook")
        @contextlib.contextmanager
        def around():
            seen.append("before")
            yield
        pytestconfig.pluginmanager.register(listener := Listener())
        caller = pytestconfig.hook.pytest_deselected
        [hook] = [hook for hook in caller.get_hookimpls() if hook.plugin is listener]
        internals.surround_hook(hook, around)
        caller(items=[])
        internals.silence(pytestconfig, listener, ["pytest_deselected"])
        caller(items=[])
        assert seen == ["before", "hook"]
        internals.replace_hook(hook, print)
        assert hook.function is print

    def test_choose_basetemp(pytestconfig, tmp_path_factory):
        internals.choose_basetemp(pytestconfig, lambda make: make() / "own")
        assert tmp_path_factory.mktemp("x").parent.name == "own"

    def test_reopened(request):
        item = pytest.Function.from_parent(request.node.parent, name="x", callobj=lambda: None)
        item.funcargs = None
        with internals.reopened(item):
            assert item.funcargs == {} and len(item.stash) == 1

    class TestTeardown:
        @pytest.fixture(scope="class")
        @staticmethod
        def broken():
            yield
            raise KeyError

        @pytest.fixture(scope="class")
        @staticmethod
        def surrounded(pytestconfig):
            seen = []
            internals.surround_teardowns(pytestconfig, lambda fixture: contextlib.nullcontext(seen.append(fixture.argname)))
            return seen

        def test_tear_down_has_teardown_before_noting_teardown_errors_and_surround_teardowns(self, request, surrounded, broken):
            outside = request.session.items[0]
            assert internals.has_teardown_before(request.session, outside)
            with internals.noting_teardown_errors(request.session) as errors, pytest.raises(KeyError):
                internals.tear_down(request.session, outside)
            assert (len(errors), surrounded) == (1, ["broken"])
            assert not internals.has_teardown_before(request.session, outside)
"""
OF_XDIST_AND_COVERAGE = """
    import inspect, os, types, pytest
    from xdist import newhooks
    from orchestrator.worker.compat import cov as coverage, xdist

    def pytest_configure_node(node):
        config, ours = node.config, xdist.Node(node.config, node.workerinput)
        assert xdist.is_installed(config) and config.pluginmanager.has_plugin(xdist.CONTROLLER)
        assert xdist.is_asked_for(config.option) and xdist.schedules_groups(config.option)
        assert ours.gateway.id == node.gateway.id and repr(ours) == repr(node)
        for name, hook in inspect.getmembers(xdist.Hooks, inspect.isfunction):
            theirs = inspect.signature(getattr(newhooks, name)).parameters
            assert [*inspect.signature(hook).parameters] == ["self", *theirs]
        turned_off = types.SimpleNamespace(numprocesses=1)
        xdist.turn_off(turned_off)
        assert vars(turned_off).keys() <= vars(config.option).keys()

    def pytest_testnodedown(node):
        assert xdist.Node(node.config, node.workerinput).workerinfo.keys() <= node.workerinfo.keys()

    @pytest.fixture
    def in_a_worker(request):
        given = request.config.workerinput
        assert xdist.workerinput(0, 1, "").keys() <= given.keys()
        assert xdist.variables(given).items() <= os.environ.items()
        assert any(line.startswith(xdist.GROUP_MARKER) for line in request.config.getini("markers"))

    def pytest_terminal_summary(config):
        early = config.known_args_namespace
        assert coverage.is_measured(early), "pytest-cov"
        assert {"cov_fail_under", "cov_report"} <= vars(early).keys(), "pytest-cov"
        plugin = coverage.plugin_of(config)
        assert "cov_fail_under" in coverage.settings_of(config), "pytest-cov"
        assert coverage.data_file_of(plugin).endswith(".coverage"), "pytest-cov"
        text, total, least = coverage.findings_of(plugin)
        assert "TOTAL" in text and total > least == 1, "pytest-cov"
"""


def probe(project, advice, *args):
    command = ["exec", CELL, "--", "pytest", "-p", "no:randomly", *args]
    result = project.cli(*command, env={"PYTHONPATH": str(REPOSITORY)})
    assert result.code == 0, f"{advice}\n{result.stdout}\n{result.stderr}"


@pytest.mark.parametrize("version", [exhaustive("8.4"), "9"])
def test_pytest_still_has_the_names_that_we_use(project, version):
    project.matrix(common_plugins(version))
    project.write("deep/conftest.py")
    wide = "import pytest\n@pytest.fixture(scope='session', params=[1])\ndef wide(): pass"
    project.write("conftest.py", wide)
    project.write("test_names.py", OF_PYTEST)
    advice = "pytest has changed inside; adapt orchestrator/worker/compat/pytest_internals.py"
    probe(project, advice, "test_names.py")


def test_xdist_and_pytest_cov_still_have_the_names_that_we_use(project):
    project.matrix(common_plugins("9"))
    project.write("conftest.py", OF_XDIST_AND_COVERAGE)
    project.write("test_a.py", "def test_a(in_a_worker): pass")
    advice = "xdist or pytest-cov has changed; adapt orchestrator/worker/compat"
    probe(project, advice, "-n1", "--dist=loadgroup", "--cov=.", "--cov-fail-under=1")


def test_each_function_that_uses_a_private_name_of_pytest_is_probed():
    tree = ast.parse((WORKER / "compat/pytest_internals.py").read_text(encoding="utf-8"))
    functions = [node.name for node in tree.body if isinstance(node, ast.FunctionDef)]
    assert [name for name in functions if f"internals.{name}(" not in OF_PYTEST] == []


def private_names(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        match node:
            case ast.ImportFrom(module=str(module), level=0) if module.startswith("_pytest"):
                yield module
            case (
                ast.Attribute(value=ast.Name(id="self" | "cls" | "os" | "sys" | "atexit"))
                | ast.Attribute(attr="_replace")
            ):
                pass
            case ast.Attribute(attr=name) if name.startswith("_") and not name.endswith("__"):
                yield name


def test_no_other_module_of_the_worker_uses_one():
    modules = [path for path in WORKER.rglob("*.py") if path.parent.name != "compat"]
    assert len({path.parent for path in modules}) > 3
    assert [(path.name, name) for path in modules for name in private_names(path)] == []
