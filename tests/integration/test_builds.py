"""What is built, how often, and with which settings."""

import os
import subprocess
import time

import pytest
from harness import CELL, ORCHESTRATOR, PASSING, posix_only
from packages import compiled, wheel

pytestmark = posix_only
BUILDING = "building its environment"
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
    demo.write("src/demo/test_shipped.py", PASSING)
    demo.run().expect(0)
    assert demo.compiles() == 1
    demo.write("tests/test_more.py", PASSING)
    demo.write("docs/page.txt", "words")
    demo.write("README.md", "words")
    assert BUILDING not in demo.run("--install-only").expect(0).stderr
    demo.write("src/demo/test_shipped.py", "NUMBER = 5")
    code = "import demo.test_shipped as m, sys; open(sys.prefix + '/kept', 'w'); print(m.NUMBER)"
    assert demo.cli("exec", f"{CELL}-n1", "--", "python", "-c", code).expect(0).stdout == "5\n"
    assert demo.compiles() == 0

    demo.write("native/own.inl", "7")
    result = demo.run(env={"VALUE": "7"}).expect(0)
    assert "the contents of the project changed (native/own.inl" in result.stderr
    assert demo.compiles() == 1
    demo.write("native/own.inl", "0")
    code = "import demo, os, sys; print(demo.value(), os.path.exists(sys.prefix + '/kept'))"
    assert demo.cli("exec", f"{CELL}-n1", "--", "python", "-c", code).stdout == "0 True\n"
    assert demo.compiles() == 0


def test_the_build_keys_reach_the_build_the_record_the_lock_and_repro(demo):
    demo.matrix("""
        package = "wheel"
        build-env.CFLAGS = "-DFLAG=3"
        build-ignore = ["notes/*", "!README.md"]
        env.LDFLAGS = "-s"
    """)
    failed = demo.run().expect(1)
    assert "assert 3 == 0" in failed.stdout + failed.stderr
    assert "set build-env.LDFLAGS" in failed.cell["notices"][0]
    demo.write("notes/idea.c")
    assert BUILDING not in demo.run("--install-only").expect(0).stderr
    demo.write("README.md")
    assert "(README.md)" in demo.run("--install-only").expect(0).stderr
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
    demo.compiles()
    assert "src/demo/native.so" in demo.run().expect(1).stderr
    assert demo.compiles() == 0


def test_an_edit_that_keeps_a_files_size_and_date_is_seen(demo):
    demo.matrix()
    source = demo.root / "native/own.inl"
    os.utime(source, (1e9, 1e9))
    time.sleep(2)  # younger files are read on each run anyway
    demo.run("--install-only").expect(0)
    source.write_text("7")
    os.utime(source, (1e9, 1e9))
    assert "(native/own.inl)" in demo.run("--install-only").expect(0).stderr


def test_the_flags_skip_a_build_or_force_one(demo):
    demo.matrix()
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
    for number in (1, 2):
        demo.run(f"{CELL}-n{number}").expect(0)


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


def test_an_edit_while_the_compiler_runs_is_not_taken_for_its_output(demo):
    demo.matrix()
    with (demo.root / "backend.py").open("a") as backend:
        backend.write(
            "\n_real = _compile\ndef _compile(*args):\n"
            "    _real(*args); Path('native/own.inl').write_text('7')\n"
        )
    demo.run().expect(0)
    demo.run(env={"VALUE": "7"}).expect(0)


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
    project.write("lib/native/part.hxx", "#define PART 5\n")
    assert "changed (native/part.hxx" in project.run(env={"VALUE": "5"}).expect(0).stderr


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
    for number in (5, 6, 5, 7):
        source = project.write("value.c", f"int value(void) {{ return {number}; }}")
        if number == 7:  # as from a backup
            os.utime(source, (1e9, 1e9))
        project.cli("exec", "m", "--", "demo").expect(number)


def test_a_new_wheel_changes_only_its_own_files_and_none_in_uvs_cache(demo):
    demo.matrix('package = "wheel"\ntests = "tests"\nconstraints = "unused<{n}"', axes="n = [1, 2]")
    demo.write("src/demo/test_shipped.py", "NUMBER = 1")
    code = """if True:
        import base64, hashlib, importlib.metadata, os, demo.test_shipped as shipped
        for file in importlib.metadata.files("demo"):
            if file.parts[0] == "demo" and file.hash:
                digest = base64.urlsafe_b64encode(hashlib.sha256(file.read_binary()).digest())
                assert digest.decode().rstrip("=") == file.hash.value, file
        print(shipped.NUMBER, os.stat(__import__("demo").plain.__file__).st_ctime_ns, shipped.__file__)
    """

    def look():
        done = demo.cli("exec", f"{CELL}-n2", "--", "python", "-c", code)
        return done.expect(0).stdout.split()

    _, written, path = look()
    os.link(path, demo.root.with_name("as in the cache"))
    demo.write("src/demo/test_shipped.py", "NUMBER = 2")
    assert look() == ["2", written, path]
    assert demo.root.with_name("as in the cache").read_text() == "NUMBER = 1"
