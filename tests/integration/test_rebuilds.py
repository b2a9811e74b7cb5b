"""A setuptools build reuses an object or an environment only where it would make the same."""

import itertools
import os
import random
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from harness import FREE_THREADED, PYTHON, linux_only
from packages import pyproject

from orchestrator.environments.builds import stand_ins

pytestmark = [
    linux_only,
    pytest.mark.skipif(not (shutil.which("gcc") or os.environ.get("CI")), reason="needs gcc"),
]


@pytest.fixture
def compiled(project, tmp_path):
    """Puts a gcc on PATH that notes each source. Returns those since the last call."""
    log, gcc = tmp_path / "log", tmp_path / "bin/gcc"
    gcc.parent.mkdir()
    gcc.write_text(f"""#!/bin/sh
        case " $* " in *" -c "*) echo "$*" >> {log}; eval "$MEANWHILE";; esac
        exec {shutil.which("gcc")} "$@"
    """)
    gcc.chmod(0o755)
    project.env.update(PATH=f"{gcc.parent}:{project.env['PATH']}", CC="gcc")

    def since():
        words = log.read_text().split() if log.exists() else []
        log.unlink(missing_ok=True)
        return sorted(word for word in words if word.endswith(".c"))

    return since


@pytest.fixture
def gcc(project, compiled, tmp_path):
    """Compiles a.c through a stand-in, and returns the object or None."""
    folder = tmp_path / "stand ins"

    def call(*flags, **env):
        (project.root / "a.o").unlink(missing_ok=True)
        env["PATH"] = f"{folder}:{project.env['PATH']}"
        done = project.call("gcc", *flags, "-c", "a.c", "-o", "a.o", env=env)
        return None if done.code else (project.root / "a.o").read_bytes()

    with stand_ins.placed(folder, project.root, project.env):
        yield call


@pytest.mark.parametrize("seed", range(2))
def test_after_any_edit_the_object_is_the_compilers_own(project, gcc, compiled, seed):
    choose = random.Random(seed)
    source = """
        #include <part.h>
        #if __has_include("extra.h")
        int has_extra;
        #endif
        int value(void) {{ /*{}*/ return PART + FLAG + {}; }}
    """
    edits = {
        "a.c": lambda n: source.format(" " * choose.randrange(2), n),
        "late/part.h": lambda n: f"#define PART {n}",
        "early/part.h": lambda n: f"#define PART 1{n}",
        "extra.h": lambda n: f"int extra = {n};",
    }
    for name in ("a.c", "late/part.h"):
        project.write(name, edits[name](0))
    made = 0
    for _ in range(25):
        name = choose.choice(list(edits))
        if name in ("early/part.h", "extra.h") and choose.random() < 0.7:
            (project.root / name).unlink(missing_ok=True)
        else:
            project.write(name, edits[name](choose.randrange(2)))
        flags = ["-g", "-Iearly", "-I", "late", f"-DFLAG={int(choose.random() < 0.2)}"]
        flags += ["-O2"] if choose.random() < 0.2 else []
        subprocess.check_call(["gcc", *flags, "-c", "a.c", "-o", "own.o"], cwd=project.root)
        assert gcc(*flags) == (project.root / "own.o").read_bytes()
        made += len(compiled())
    assert made < 25


def test_headers_in_a_new_build_environment_count_by_their_contents(project, gcc, compiled):
    project.write("a.c", "#include <part.h>\nint value = PART;")
    made = []
    for name, number in ((".tmpA", 1), (".tmpB", 1), (".tmpC", 2)):
        folder = project.write(f"{name}/part.h", f"#define PART {number}").parent
        assert gcc(f"-I{folder}", VIRTUAL_ENV=str(folder))
        made.append(len(compiled()))
    assert made == [1, 0, 1]


@pytest.mark.parametrize(
    ("flags", "source"),
    [
        (["--coverage"], ""),
        (["-ftest-coverage"], ""),
        (["-fprofile-use=flags"], ""),
        (["-MD"], ""),
        (["-gsplit-dwarf"], ""),
        (["@flags"], ""),
        ([], '__asm__(".incbin \\"flags\\"");'),
    ],
)
def test_a_call_that_touches_other_files_is_always_made(project, gcc, compiled, flags, source):
    project.write("a.c", f"int value;\n{source}")
    project.write("flags", "-O1")
    assert gcc(*flags) and gcc(*flags)
    assert compiled() == ["a.c", "a.c"]


@pytest.mark.parametrize("python", [PYTHON, FREE_THREADED])
def test_a_pythons_own_flags_are_known(project, gcc, compiled, python):
    project.matrix(python=python)
    code = "import sysconfig as s; print(*map(s.get_config_var, ('CC', 'CFLAGS', 'CCSHARED')))"
    _, *flags = shlex.split(project.cli("exec", "m", "--", "python", "-c", code).expect(0).stdout)
    project.write("a.c", "int value;")
    assert gcc(*flags) and gcc(*flags)
    assert compiled() == ["a.c"]


def test_a_source_that_is_edited_while_it_is_compiled_leaves_no_object(project, gcc):
    project.write("a.c", "int value = 1;")
    edited = gcc(MEANWHILE="echo 'int value = 2;' > a.c")
    project.write("a.c", "int value = 1;")
    assert gcc() != edited


@pytest.mark.parametrize("package", ["wheel", "editable"])
def test_setuptools_compiles_what_an_edit_reaches_and_no_more(project, compiled, package):
    project.write("pyproject.toml", pyproject("demo", "setuptools"))
    project.write(
        "setup.py",
        """
        from setuptools import Extension, setup
        setup(packages=["demo"], package_dir={"": "src"}, ext_modules=[Extension("demo.native", ["a.c", "b.c"])])
        """,
    )
    project.write(
        "src/demo/__init__.py",
        "import ctypes, glob\nvalue = ctypes.CDLL(*glob.glob(__path__[0] + '/native*')).value()",
    )
    project.write("a.c", '#include "part.h"\nextern int b;\nint value(void) { return PART + b; }')
    project.write("b.c", "int b = 10;")
    project.write("part.h", "#define PART 1")
    project.write(
        "test_a.py", "import demo, os\ndef test_it(): assert demo.value == int(os.environ['VALUE'])"
    )
    project.matrix(
        f'package = "{package}"\nconstraints = "unused<{{n}}"\nthreads = 1', axes="n = [1, 2]"
    )

    def run(value, *args, code=0):
        result = project.run(*args, env={"VALUE": str(value)}).expect(code)
        return compiled(), result

    assert run(11)[0] == ["a.c", "b.c"]
    project.write("part.h", "#define PART 2")  # setuptools itself would miss this
    assert run(12)[0] == ["a.c"]
    if package == "wheel":
        project.write("b.c", "int b = a typo;")
        made, result = run(12, code=3)
        assert made == ["b.c"], "neither a new environment nor the second cell must try again"
        assert all("typo" in cell["problems"][0]["details"] for cell in result.record["cells"])
        project.write("b.c", "int b = 20;")
        assert run(22, "--refresh")[0] == ["a.c", "b.c"]


@pytest.mark.parametrize(
    ("requires", "backend", "setup", "compiler", "suits"),
    [
        ("setuptools", 'build-backend = "setuptools.build_meta"', "", "gcc", True),
        ("setuptools", 'build-backend = "hooks"\nbackend-path = ["."]', "", "gcc", True),
        ("setuptools", "", "run(['cmake', '.'])", "gcc", False),
        ("setuptools", "", "", "sccache gcc", False),
        ("meson-python", 'build-backend = "mesonpy"', "", "gcc", False),
    ],
)
def test_other_build_systems_and_caches_keep_the_real_compiler(
    project, requires, backend, setup, compiler, suits
):
    project.write("pyproject.toml", f'[build-system]\nrequires = ["{requires}"]\n{backend}')
    project.write("setup.py", setup)
    assert stand_ins.suit(project.root, {"CC": compiler}) == suits


def test_the_objects_that_were_used_last_are_kept(project, gcc, compiled, tmp_path, monkeypatch):
    for number in (1, 2, 3, 1):
        project.write("a.c", f"int value = {number};")
        monkeypatch.setattr(stand_ins, "_MOST_BYTES", 2 * len(gcc()))
    with stand_ins.placed(tmp_path / "more", project.root, {}):
        compiled()
    made = []
    for number in (1, 3, 2):
        project.write("a.c", f"int value = {number};")
        assert gcc()
        made.append(len(compiled()))
    assert made == [0, 0, 1]


def test_the_build_environment_is_kept_while_only_sources_change(own_project):
    project = own_project
    project.env["CC"] = "gcc"
    project.write("pyproject.toml", pyproject("demo", "setuptools"))
    setup = """
        import importlib.util, os, subprocess, sys
        from setuptools import Extension, setup
        if "bdist_wheel" in sys.argv:
            assert not importlib.util.find_spec("demo"), "an earlier build is importable"
            subprocess.check_call(["pygmentize", "-V"])
            with open(os.environ["PLACES"], "a") as file:
                print(sys.prefix, bool(importlib.util.find_spec("iniconfig")), file=file)
        setup(
            packages=["demo"], package_dir={{"": "src"}}, ext_modules=[Extension("demo.native", ["a.c"])],
            scripts=["tool"], setup_requires={},
        )
    """
    project.write("setup.py", setup.format(["pygments"]))
    project.write("src/demo/__init__.py")
    project.write(
        "tool",
        "#!python\nimport ctypes, demo, glob\nprint(ctypes.CDLL(*glob.glob(demo.__path__[0] + '/native*')).value())",
    )
    project.matrix('package = "wheel"')
    places, numbers = project.root.with_name("places"), itertools.count(1)

    def after_an_edit():
        """Where it was built, and whether the second requirement was there."""
        number = next(numbers)
        project.write("a.c", f"int value(void) {{ return {number}; }}")
        done = project.cli("exec", "m", "--", "tool", env={"PLACES": str(places)}).expect(0)
        assert done.stdout == f"{number}\n"
        place, has_more = places.read_text().splitlines()[-1].rsplit(" ", 1)
        return Path(place).is_relative_to(project.root), has_more == "True"

    assert [after_an_edit() for _ in range(3)] == [(False, False), (True, False), (True, False)]
    project.write("setup.py", setup.format(["pygments", "iniconfig"]))
    assert [after_an_edit() for _ in range(2)] == [(False, True), (True, True)]
    for damaged in project.root.glob(".orchestrator/builds/environment-*/lib/*/*/setuptools"):
        shutil.rmtree(damaged)
    assert after_an_edit() == (False, True)
    project.cli("clean", "--all").expect(0)
    assert [one.name for one in project.root.glob(".orchestrator/builds/*") if one.is_dir()] == []
