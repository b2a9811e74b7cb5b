"""What is built, how often, and with which settings."""

import os
import subprocess
import time

import pytest
from harness import BUILDING, CELL, ORCHESTRATOR, PASSING, posix_only
from packages import compiled, pyproject, wheel

pytestmark = posix_only
VALUE = "import os, demo\ndef test_value(): assert demo.value() == int(os.environ['VALUE'])"


@pytest.fixture
def demo(project, tmp_path):
    """A compiled project. `compiles()` counts its builds since the last call."""
    log = tmp_path / "log"
    project.env.update(TINY_LOG=str(log), VALUE="0")
    compiled(project.root, "demo")
    project.write("tests/test_value.py", VALUE)

    def compiles():
        count = len(log.read_text().split()) if log.exists() else 0
        log.unlink(missing_ok=True)
        return count

    project.compiles = compiles
    return project


@pytest.mark.parametrize("package", ["wheel", "editable"])
def test_cells_share_a_build_and_only_a_source_edit_makes_another(demo, package):
    keys = f'package = "{package}"\ntests = "tests"\nconstraints = "unused<{{n}}"'
    demo.matrix(keys, axes="n = [1, 2]")
    demo.write(".gitignore", "table.c")
    demo.git("init", "-q")
    demo.run().expect(0)
    assert demo.compiles() == 1
    demo.write("tests/test_more.py", PASSING)
    demo.write("docs/page.txt", "words")
    assert BUILDING not in demo.run("--install-only").expect(0).stderr
    code = "import sys; open(sys.prefix + '/kept', 'w')"
    demo.cli("exec", f"{CELL}-n1", "--", "python", "-c", code).expect(0)

    demo.write("native/own.inl", "7")
    result = demo.run(env={"VALUE": "7"}).expect(0)
    assert "the contents of the project changed (native/own.inl" in result.stderr
    assert demo.compiles() == 1
    demo.write("native/own.inl", "0")
    code = "import demo, os, sys; print(demo.value(), os.path.exists(sys.prefix + '/kept'))"
    assert demo.cli("exec", f"{CELL}-n1", "--", "python", "-c", code).stdout == "0 True\n"
    assert demo.compiles() == (package == "editable")


def test_the_build_keys_reach_the_build_the_record_the_lock_and_repro(demo):
    demo.matrix("""
        package = "wheel"
        build-env.CFLAGS = "-DFLAG=3"
        build-ignore = ["notes/*", "!docs/read.md"]
        env.LDFLAGS = "-s"
    """)
    failed = demo.run().expect(1)
    assert "assert 3 == 0" in failed.stdout + failed.stderr
    assert "set build-env.LDFLAGS" in failed.cell["notices"][0]
    demo.write("notes/idea.c")
    assert BUILDING not in demo.run("--install-only").expect(0).stderr
    demo.write("docs/read.md")
    assert "(docs/read.md)" in demo.run("--install-only").expect(0).stderr
    lock = demo.root / demo.cli("lock").expect(0).stdout.strip()
    assert 'CFLAGS = "-DFLAG=3"' in lock.read_text()

    demo.matrix('package = "wheel"\nconfig-settings.flags = "-DFLAG=4"')
    assert "run `orchestrator lock`" in demo.run("--locked").expect(2).stderr
    demo.run(env={"VALUE": "4"}).expect(0)
    replay = demo.reporting("repro", failed.out, env={"VALUE": "3"}).expect(0)
    assert "builds with: CFLAGS=-DFLAG=3" in replay.stderr
    assert "differs: demo is another build" in replay.stderr


def test_a_branch_gets_its_own_library_back(demo):
    demo.matrix()
    demo.write("native/own.inl", "1")
    demo.commit()
    demo.write(".gitignore", "__pycache__/\ntable.c\n*.so\n")
    demo.git("commit", "-qam", "ignore the outputs")
    demo.run().expect(1)
    demo.git("checkout", "-qb", "mended")
    demo.write("native/own.inl", "0")
    demo.matrix('deps = "iniconfig"')
    demo.git("commit", "-qam", "mend it")
    demo.run().expect(0)
    demo.git("checkout", "-q", "-")
    demo.run().expect(1)


def test_an_edit_that_keeps_a_files_size_and_date_is_seen(demo):
    demo.matrix()
    source = demo.root / "native/own.inl"
    os.utime(source, (1e9, 1e9))
    time.sleep(2)  # younger files are read on each run anyway
    demo.run("--install-only").expect(0)
    source.write_text("7")
    os.utime(source, (1e9, 1e9))
    assert "(native/own.inl)" in demo.run("--install-only").expect(0).stderr


@pytest.mark.exhaustive
def test_the_flags_skip_a_build_or_force_one(demo):
    demo.matrix('package = "wheel"')
    assert "has no finished build" in demo.run("--no-build").expect(3).problems
    demo.run().expect(0)
    assert "CFLAGS changed" in demo.run(env={"CFLAGS": "-DFLAG=2", "VALUE": "2"}).expect(0).stderr
    demo.compiles()
    demo.run("--refresh").expect(0)
    assert demo.compiles() == 1
    assert "notices" not in demo.run("--no-build").expect(0).cell
    demo.write("native/own.inl", "not C")
    demo.run().expect(3)
    [notice] = demo.run("--no-build").expect(0).cell["notices"]
    assert "stale build: the contents of the project changed (native/own.inl)" in notice


def test_editable_cells_that_build_differently_do_not_share_a_tree(demo):
    demo.matrix('build-env.CFLAGS = "-DFLAG={n}"\nenv.VALUE = "{n}"', axes="n = [1, 2]")
    result = demo.run().expect(3)
    assert sorted(cell["verdict"] for cell in result.record["cells"]) == ["error", "passed"]
    assert 'set package = "wheel"' in result.stderr
    [refused] = [cell["id"] for cell in result.record["cells"] if cell["verdict"] == "error"]
    assert "kept native/table.c, src/demo/native.so from" in demo.run(refused).expect(3).problems
    (demo.root / "src/demo/native.so").unlink()
    demo.run(refused).expect(0)


def test_a_wheel_does_not_take_what_an_editable_cell_generated(demo):
    with (demo.root / "backend.py").open("a") as backend:
        backend.write(
            "\nmade = Path('native/own.inl')\n"
            "if not made.exists() or made.stat().st_mtime < Path('backend.py').stat().st_mtime:\n"
            "    made.write_text(os.environ['N'])\n"
        )
    (demo.root / "native/own.inl").unlink()
    for number, package in enumerate(("editable", "wheel")):
        demo.matrix(f'package = "{package}"\nbuild-env.N = "{number}"')
        demo.run(env={"VALUE": str(number)}).expect(0)


def test_an_environment_is_not_changed_under_another_run(demo):
    demo.matrix('package = "wheel"')
    code = "import sys, demo; print(flush=True); sys.stdin.read(); print(demo.value())"
    command = [*ORCHESTRATOR, "exec", "m", "--", "python", "-c", code]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=demo.root, env=demo.env, **pipes) as user:
        user.stdout.readline()
        demo.write("native/own.inl", "7")
        assert "another run uses it" in demo.run(env={"VALUE": "7"}).expect(0).stderr
        assert user.communicate()[0] == "0\n"
    assert "environments removed: 1" in demo.cli("clean").expect(0).stderr


@pytest.mark.parametrize(("package", "first"), [("wheel", "0"), ("editable", "7")])
def test_an_edit_while_the_compiler_runs_is_not_taken_for_its_output(demo, package, first):
    demo.matrix(f'package = "{package}"')
    with (demo.root / "backend.py").open("a") as backend:
        backend.write(
            "\n_real = _compile\ndef _compile(*args):\n    _real(*args)\n"
            f"    if (path := Path('{demo.root}/native/own.inl')).read_text() == '0':\n"
            "        path.write_text('7')\n"
        )
    demo.run(env={"VALUE": first}).expect(0)
    demo.run(env={"VALUE": "7"}).expect(0)


def test_a_variable_that_a_script_names_counts(demo):
    demo.matrix('package = "wheel"')
    with (demo.root / "backend.py").open("a") as backend:
        backend.write("\nflag = os.environ.get\nos.environ['CFLAGS'] = flag('MAX_JOBS', '')\n")
    demo.run().expect(0)
    result = demo.run(env={"MAX_JOBS": "-DFLAG=2", "VALUE": "2"}).expect(0)
    assert "MAX_JOBS changed" in result.stderr


@pytest.mark.parametrize("how", ["relative", "group", "project", "found-by-installing"])
def test_a_local_dependency_is_watched_however_it_is_named(project, tmp_path, how):
    project.env.update(TINY_LOG=str(tmp_path / "log"), VALUE="0")
    compiled(project.root / "lib", "demo")
    url = f"demo @ {(project.root / 'lib').as_uri()}"
    project.write("pyproject.toml", f'[dependency-groups]\ntest = ["{url}"]')
    wheel(project.root / "dist", "outer", "1", requires=[url])
    keys = {"relative": 'deps = "demo @ ./lib"', "group": 'dependency-groups = "test"'}
    if how == "project":
        compiled(project.root, "top", [url])
        keys["project"] = ""
    project.matrix(keys.get(how, 'deps = "dist/*.whl"'))
    project.write("test_value.py", VALUE)
    project.run("--install-only").expect(0)
    if how in keys:
        assert (tmp_path / "log").read_text().split().count("lib") == 1
    if how != "project":  # whose editable build leaves files beside the other tree
        assert BUILDING not in project.run("--install-only").expect(0).stderr
    project.write("lib/native/part.hxx", "#define PART 5\n")
    project.run(env={"VALUE": "5"}).expect(0)


def test_editable_trees_do_not_make_each_other_stale(demo):
    compiled(demo.root / "lib", "lib")
    demo.matrix('deps = "-e ./lib"')
    demo.run().expect(0)
    assert BUILDING not in demo.run().expect(0).stderr


def test_c_that_a_hatchling_hook_compiles_if_it_is_newer(project):
    project.write(
        "pyproject.toml",
        """
        build-system = { requires = ["hatchling"], build-backend = "hatchling.build" }
        project = { name = "demo", version = "1", scripts.demo = "demo:value" }
        [tool.hatch.build.hooks.custom]
    """,
    )
    project.write(
        "hatch_build.py",
        """
        import subprocess
        MAKE = "[ build/value.o -nt value.c ] || cc -c -fPIC value.c -o build/value.o"
        from hatchling.builders.hooks.plugin.interface import BuildHookInterface
        class Hook(BuildHookInterface):
            def initialize(self, version, data):
                subprocess.check_call(f"mkdir -p build; {MAKE}", shell=True)
                subprocess.check_call("cc -shared build/value.o -o demo/native.so".split())
    """,
    )
    project.write(
        "demo/__init__.py", "import ctypes\nvalue = ctypes.CDLL(__path__[0] + '/native.so').value"
    )
    project.matrix()
    for number in (5, 6, 5):
        project.write("value.c", f"int value(void) {{ return {number}; }}")
        project.cli("exec", "m", "--", "demo").expect(number)


def test_a_new_wheel_leaves_no_bytecode_of_the_old_one(project):
    """Python trusts bytecode after an edit within one second, and this kind after any edit."""
    project.write("pyproject.toml", pyproject("demo"))
    project.matrix('package = "wheel"')
    code = """if True:
        import demo, py_compile
        py_compile.compile(demo.__file__, invalidation_mode=py_compile.PycInvalidationMode.UNCHECKED_HASH)
        exit(demo.NUMBER)
    """
    for number in (5, 6):
        project.write("src/demo.py", f"NUMBER = {number}")
        project.cli("exec", "m", "--", "python", "-c", code).expect(number)
