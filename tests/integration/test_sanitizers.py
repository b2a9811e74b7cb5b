"""The host's three sanitizers, with their real runtimes and a small C extension."""

import re
import sysconfig

import pytest
from compiling import shared_library
from harness import CELL, FREE_THREADED, PASSING, REPOSITORY

from orchestrator.protocol.sanitizer_logs import is_instrumented

# The function with the fault, the start of its report, and what it does to the test.
FAULTS = {
    "thread": ("race", "ThreadSanitizer: data race", "failed"),
    "address": ("overrun", "AddressSanitizer: heap-buffer-overflow", "crashed"),
    "undefined": ("overflow", "UndefinedBehaviorSanitizer: ", "failed"),
}
SUITE = """
    import subprocess, sys
    import faulty, pytest

    def test_guilty(): faulty.{0}()
    def test_innocent(): assert faulty.correct()
    @pytest.mark.xfail
    def test_guilty_of_the_same(): faulty.{0}()
    def test_runs_a_shell(): subprocess.run("true", shell=True, check=True)
    def test_guilty_in_a_child(): subprocess.run([sys.executable, "-c", "import faulty; faulty.{0}()"])
"""


def build(project, flags):
    source = REPOSITORY / "tests/support/faulty_extension.c"
    headers = f"-I{sysconfig.get_path('include')}"
    shared_library(source, project.root / "faulty.so", "-g", headers, *flags.split())


def prepare(project, sanitizer, settings=""):
    build(project, f"-fsanitize={sanitizer}")
    project.matrix(f'sanitizer = "{sanitizer}"\nthreads = 1\n{settings}')


@pytest.mark.parametrize("sanitizer", FAULTS)
def test_a_report_fails_the_test_that_caused_it(project, sanitizer):
    function, headline, outcome = FAULTS[sanitizer]
    prepare(project, sanitizer)
    project.write("test_a.py", SUITE.format(function))
    result = project.run("-j1").expect(1)
    guilty = {"test_guilty": outcome, "test_guilty_of_the_same": outcome}
    innocent = {"test_innocent": "passed", "test_runs_a_shell": "passed"}
    assert result.outcomes == {**guilty, "test_guilty_in_a_child": "failed", **innocent}
    assert not result.problems
    for name in (*guilty, "test_guilty_in_a_child"):
        assert result.tests[name]["message"].startswith(headline)
        assert "#0 " in result.tests[name]["details"]
        assert f" {function} " in result.tests[name]["details"]
    assert "#0 " in result.stderr
    assert "faulty_extension.c:" in "".join(
        result.junit.find(".//*[@name='test_guilty']").itertext()
    )
    assert not list(result.out.glob("workers/*.sanitizer"))


@pytest.mark.parametrize("sanitizer", FAULTS)
def test_correct_code_is_green_and_code_built_without_the_sanitizer_is_red(project, sanitizer):
    # One of the two workers never imports the extension.
    prepare(project, sanitizer, 'isolate = "module"')
    project.write("test_a.py", "import faulty\ndef test_a(): assert faulty.correct()")
    project.write("test_b.py", PASSING)
    project.run("-j1").expect(0)
    build(project, "")
    result = project.run("-j1").expect(1)
    assert set(result.outcomes.values()) == {"passed"}
    assert f"add -fsanitize={sanitizer} to CFLAGS" in result.problems


@pytest.mark.parametrize(
    ("sanitizer", "code"),
    [
        ("thread", "faulty.race()"),
        ("undefined", "import atexit; atexit.register(faulty.overflow)"),
        ("address", "import atexit; atexit.register(faulty.overrun)"),
    ],
)
def test_a_report_outside_any_test_makes_the_cell_red(project, sanitizer, code):
    prepare(project, sanitizer)
    project.write("test_a.py", f"import faulty\n{code}\n{PASSING}")
    result = project.run().expect(1)
    assert result.outcomes == {"test_ok": "passed"}
    assert f"outside any test: {FAULTS[sanitizer][1]}" in result.problems
    assert "faulty_extension.c:" in result.stderr


def test_the_users_suppressions_hold_and_a_retry_excuses_nothing(project):
    suppressing = 'env.TSAN_OPTIONS = "suppressions={root}/known.txt:print_suppressions=1"'
    prepare(project, "thread", f"retries = 1\n{suppressing}")
    project.write("test_a.py", "import faulty\ndef test_a(): faulty.race()")
    project.write("known.txt", "race:another_function\n")
    assert project.run().expect(1).outcomes == {"test_a": "failed"}
    project.write("known.txt", "race:count\n")
    project.run().expect(0)


def test_a_report_fails_a_command_that_exits_with_0(project):
    build(project, "-fsanitize=thread")
    command = 'command = ["python", "-c", "import faulty; faulty.{}()"]'
    groups = [f"groups.{name}.{command.format(name)}" for name in ("race", "correct")]
    project.matrix("\n".join(['sanitizer = "thread"', *groups]))
    entries = {test["group"]: test for test in project.run().expect(1).cell["tests"]}
    assert entries["correct"]["outcome"] == "passed"
    assert entries["race"]["message"].startswith("ThreadSanitizer: data race")


@pytest.mark.parametrize("sanitizer", ["thread", "address"])
def test_exec_loads_the_runtime_and_leaves_reports_on_the_terminal(project, sanitizer):
    function, headline, _ = FAULTS[sanitizer]
    prepare(project, sanitizer)
    result = project.cli("exec", CELL, "--", "python", "-c", f"import faulty; faulty.{function}()")
    assert headline in result.stderr
    assert result.code


@pytest.mark.parametrize("sanitizer", ["address", "thread"])
def test_one_build_with_two_sanitizers_loses_no_report(project, sanitizer):
    prepare(project, sanitizer)
    build(project, f"-fsanitize={sanitizer},undefined")
    project.write("test_a.py", SUITE.format("overflow"))
    tests = project.run().expect(1).tests
    for name in ("test_guilty", "test_guilty_in_a_child"):
        assert tests[name]["message"].startswith("UndefinedBehaviorSanitizer: ")
        assert "faulty_extension.c:" in tests[name]["message"]
    assert tests["test_innocent"]["outcome"] == tests["test_runs_a_shell"]["outcome"] == "passed"


def test_groups_for_address_and_undefined_share_one_build(project):
    build(project, "-fsanitize=address,undefined")
    project.matrix(
        'sanitizer = "address"\ngroups.u = { paths = "test_u.py", sanitizer = "undefined" }'
    )
    for name in "au":
        project.write(
            f"test_{name}.py", f"import faulty\ndef test_{name}(): assert faulty.correct()"
        )
    assert project.run().expect(0).outcomes == {"test_a": "passed", "test_u": "passed"}


@pytest.mark.parametrize(
    ("code", "flag", "expected"),
    [
        ("int f(int *p) { return *p; }", "-fsanitize=address", True),
        ('const char *name = "__asan_init";', "-g", False),
        ("void __asan_init(void) {}", "-g", False),
        ("__attribute__((weak)) void __asan_init(void); void *p = __asan_init;", "-g", False),
    ],
)
def test_only_code_that_needs_the_runtime_counts_as_instrumented(project, code, flag, expected):
    source, library = project.write("a.c", code), project.root / "a.so"
    shared_library(source, library, flag, "-s")
    assert is_instrumented(str(library), "address") == expected
    library.write_bytes(library.read_bytes()[:2000])
    assert not is_instrumented(str(library), "address")
    assert not is_instrumented(str(source), "address")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ('sanitizer = "address"\nenv.CC = "no-such-compiler"', "give its path in `env.LD_PRELOAD`"),
        (
            'sanitizer = "memcheck"\nwrapper = ["compute-sanitizer", "--tool=racecheck"]',
            "`sanitizer` sets --tool",
        ),
    ],
)
def test_a_sanitizer_that_cannot_start_is_one_clear_error(project, settings, message):
    project.matrix(settings)
    project.write("test_a.py", PASSING)
    assert message in project.run().expect(3).problems


def test_check_refuses_an_option_that_the_sanitizer_sets(project):
    project.matrix('sanitizer = "memcheck"\nwrapper = ["compute-sanitizer", "--log-file", "x"]')
    assert "`sanitizer` sets --log-file" in project.cli("check").expect(2).stderr


def test_the_key_alone_builds_cxx_for_the_sanitizer(project):
    source = (REPOSITORY / "tests/support/faulty_extension.c").read_text()
    project.write("faulty.c", source)
    project.write("past.cpp", 'extern "C" int past(int n) { int *a = new int[4](); return a[n]; }')
    extension = 'setuptools.Extension("faulty", ["faulty.c", "past.cpp"])'
    setup = (
        f'setuptools.setup(name="faulty", version="1", py_modules=[], ext_modules=[{extension}])'
    )
    project.write("setup.py", f"import setuptools\n{setup}")
    project.write(
        "tests/test_a.py",
        """
        import ctypes, faulty
        def test_c(): faulty.overrun()
        def test_cxx(): ctypes.CDLL(faulty.__file__).past(4)
        def test_within(): ctypes.CDLL(faulty.__file__).past(3)
        """,
    )
    project.matrix(
        'package = "wheel"\nsanitizer = "address"\nthreads = 1\nbuild-env.CFLAGS = "-O0"'
    )
    outcomes = project.run().expect(1).outcomes
    assert outcomes == {"test_c": "crashed", "test_cxx": "crashed", "test_within": "passed"}


SHARED_COUNTERS = """
    #include <Python.h>
    #include <sched.h>
    static long counters[4];
    static char text[64];
    static PyMutex mutex;
    #define FUNCTION(name, body) \\
        static PyObject *name(PyObject *module, PyObject *given) { body; Py_RETURN_NONE; }
    #define ENTRY(name) {#name, name, METH_O}
    /* Yielding makes others wait for the lock, which takes them into Python's own code. */
    #define COUNT(n) counters[n]++; sched_yield();
    FUNCTION(unlocked, COUNT(0))
    FUNCTION(locked, PyMutex_Lock(&mutex); COUNT(1) PyMutex_Unlock(&mutex))
    FUNCTION(in_section, Py_BEGIN_CRITICAL_SECTION(module); COUNT(2) Py_END_CRITICAL_SECTION())
    FUNCTION(in_two, Py_BEGIN_CRITICAL_SECTION2(module, given); COUNT(3) Py_END_CRITICAL_SECTION2())
    FUNCTION(copies, memcpy(text, PyBytes_AsString(given), PyBytes_Size(given)))
    FUNCTION(wrong_section, Py_BEGIN_CRITICAL_SECTION(given); COUNT(0) Py_END_CRITICAL_SECTION())
    static PyMethodDef methods[] = {
        ENTRY(unlocked), ENTRY(locked), ENTRY(in_section), ENTRY(in_two), ENTRY(copies),
        ENTRY(wrong_section), {NULL}};
    static PyModuleDef_Slot slots[] = {{Py_mod_gil, Py_MOD_GIL_NOT_USED}, {0}};
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "shared", NULL, 0, methods, slots};
    PyMODINIT_FUNC PyInit_shared(void) { return PyModuleDef_Init(&definition); }
"""


def test_a_stock_free_threaded_python_reports_the_extensions_races_and_no_others(project):
    project.write("shared.c", SHARED_COUNTERS)
    project.write(
        "setup.py",
        "from setuptools import Extension, setup\n"
        'setup(name="shared", version="1", py_modules=[], ext_modules=[Extension("shared", ["shared.c"])])',
    )
    project.write(
        "tests/test_a.py",
        """
        import pytest, shared, threading
        TEXTS, TOGETHER = [], threading.Barrier(4)
        def test_python_alone():
            for _ in range(100): TEXTS.append(bytes(999) + b"x"), TEXTS[-1][:500]

        @pytest.mark.parametrize("name", [name for name in dir(shared) if name[0] != "_"])
        def test_calls(name):
            test_python_alone()
            own = bytes(40)
            TOGETHER.wait()
            for _ in range(500): getattr(shared, name)(own)
        """,
    )
    project.matrix('package = "wheel"\nsanitizer = "thread"', FREE_THREADED)
    result = project.run().expect(1)
    assert not result.problems
    assert {test["threads"] for test in result.tests.values()} == {4}
    red = {
        name: re.sub(r"/\S+/", "", test["message"])
        for name, test in result.tests.items()
        if test["outcome"] != "passed"
    }
    assert red == {
        f"test_calls[{name}]": f"ThreadSanitizer: data race shared.c:{line} in {name}"
        for name, line in (("unlocked", 12), ("copies", 16), ("wrong_section", 17))
    }

    racing = "tests/test_a.py::test_calls[unlocked]"
    noisy = project.run("--test", racing, env={"TSAN_OPTIONS": "ignore_noninstrumented_modules=0"})
    [test] = noisy.expect(1).cell["tests"]
    assert test["details"].count("SUMMARY: ") > 1
    assert test["message"].endswith("shared.c:12 in unlocked")
