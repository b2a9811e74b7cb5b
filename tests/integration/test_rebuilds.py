"""What real backends see in a build, and what carries over from one build to the next."""

import os
import shutil
import tarfile
import time

import pytest
from harness import BUILDING, CELL, PASSING, exhaustive, linux_only
from packages import pyproject, serving, state_of, wheel

pytestmark = linux_only


def shown(project, code, cell="m", **env):
    return project.cli("exec", cell, "--", "python", "-c", code, env=env).expect(0).stdout.strip()


def native(project):
    """A setuptools project whose `demo.value` is what its two C files add up to."""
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
    project.write("part.h", "#define PART (char)-1")


@pytest.mark.skipif(not (shutil.which("ccache") or os.environ.get("CI")), reason="needs ccache")
def test_ccache_compiles_what_an_edit_or_a_variable_reaches_and_no_more(project, tmp_path):
    log, gcc = tmp_path / "log", tmp_path / "bin/gcc"
    gcc.parent.mkdir()
    gcc.write_text(f"""#!/bin/sh
        case " $* " in *" -c "*) echo "$*" >> {log};; esac
        exec {shutil.which("gcc")} $NIX_CFLAGS_COMPILE "$@"
    """)
    gcc.chmod(0o755)
    path = f"{gcc.parent}:{project.env['PATH']}"
    project.env.update(PATH=path, CC="gcc", CCACHE_DIR=str(tmp_path / "objects"))
    native(project)
    project.matrix('package = "wheel"')

    def value_and_compiled(char):
        log.write_text("")
        value = shown(
            project, "import demo; print(demo.value)", NIX_CFLAGS_COMPILE=f"-f{char}-char"
        )
        return value, sorted(word for word in log.read_text().split() if word.endswith(".c"))

    assert value_and_compiled("signed") == ("9", ["a.c", "b.c"])
    project.write("part.h", "#define PART (char)-2")
    assert value_and_compiled("signed") == ("8", ["a.c"])
    assert value_and_compiled("unsigned") == ("264", ["a.c", "b.c"])


def test_a_failed_build_is_reported_with_the_trees_paths_and_tried_once(project, tmp_path):
    project.write("pyproject.toml", pyproject("demo", "setuptools"))
    log = tmp_path / "log"
    project.write("a.c")
    project.write(
        "setup.py", f"import os\nopen('{log}', 'a').write('x')\nexit(os.path.abspath('a.c'))"
    )
    project.matrix('package = "wheel"\nconstraints = "unused<{n}"', axes="n = [1, 2]")
    cells = project.run().expect(3).record["cells"]
    assert [cell["problems"][0]["details"] for cell in cells] == [f"{project.root}/a.c"] * 2
    assert log.read_text() == "x"


def test_the_build_environment_is_kept_and_obeys_uvs_settings_for_builds(own_project):
    project = own_project
    for version in "123":
        wheel(project.root / "wheels", "demo_tool", version)
    setup = """
        import setuptools, sys
        if "bdist_wheel" in sys.argv:
            import demo_tool, os
            open(sys.prefix + "/builds", "a").write("x")
            said = demo_tool.VERSION, os.environ["WORD"], open(sys.prefix + "/builds").read()
            open("demo.py", "w").write("print(*%r)" % (said,))
        setuptools.setup(py_modules=["demo"], setup_requires=["demo_tool"])
    """
    project.write("setup.py", setup)
    settings = """[tool.uv]
        find-links = ["wheels"]
        constraint-dependencies = ["demo_tool<2"]
        build-constraint-dependencies = ["demo_tool<3"]
        extra-build-variables.demo.WORD = "word"
    """
    project.write("pyproject.toml", pyproject("demo", "setuptools", settings))
    project.matrix('package = "wheel"\ncwd = "matrices"')
    assert shown(project, "import demo") == "2 word x"
    project.write("more.txt")
    assert shown(project, "import demo") == "2 word xx"
    for damaged in project.root.glob(".orchestrator/builds/*/env/lib/*/*/setuptools"):
        shutil.rmtree(damaged)
    project.write("more.txt", "more")
    assert shown(project, "import demo") == "2 word x"
    project.cli("clean", "--all").expect(0)
    assert [path for path in project.root.glob(".orchestrator/builds/*") if path.is_dir()] == []


@pytest.mark.parametrize("checkout", [exhaustive("clone"), "worktree"])
def test_a_build_reads_git_and_a_sibling_folder_and_writes_nothing(project, checkout):
    project.write(
        "python/pyproject.toml",
        """
        build-system.requires = ["setuptools", "setuptools-scm"]
        project = { name = "demo", dynamic = ["version"] }
        tool.setuptools_scm = { root = "..", version_file = "src/demo/_version.py" }
        """,
    )
    project.write(
        "python/setup.py",
        """
        import os, setuptools, shutil
        shutil.copy(os.path.join(os.pardir, "common", "made.py"), "src/demo")
        setuptools.setup()
        """,
    )
    project.write("python/src/demo/__init__.py")
    project.write("python/tests/test_a.py", PASSING)
    project.write("common/made.py", "N = 1")
    project.matrix('package = "wheel"').parent.rename(project.root / "python/matrices")
    project.commit()
    project.git("tag", "v1.0")
    if checkout == "worktree":
        project.git("worktree", "add", "../other")
        project.root = project.root.with_name("other")
    top, project.root = project.root, project.root / "python"
    code = "from demo import made, _version, __path__ as p; import os; print(made.N, _version.version[:3], os.path.exists(p[0] + '/data.txt'))"
    before = state_of(top)
    assert shown(project, code) == "1 1.0 False"
    assert state_of(top) == before
    project.write("tests/test_a.py", f"{PASSING}# edited")
    assert BUILDING not in project.run("--install-only").expect(0).stderr
    project.git("tag", "-d", "v1.0")
    project.git("tag", "v2.0")
    project.write("src/demo/data.txt")
    assert shown(project, code) == "1 2.0 False"
    project.git("add", "src/demo/data.txt")
    assert shown(project, code) == "1 2.1 True"
    project.write("../common/made.py", "N = 2")
    assert shown(project, code) == "2 2.1 True"


def test_a_build_that_needs_the_tests_gets_them(project):
    project.write("pyproject.toml", pyproject("demo", "setuptools"))
    setup = "import os, setuptools, shutil\nshutil.copy(os.path.join('tests', 'data'), 'demo.py')"
    project.write("setup.py", f"{setup}\nsetuptools.setup(py_modules=['demo'])")
    project.matrix('package = "wheel"')
    for number in "12":
        project.write("tests/data", f"print({number})")
        assert shown(project, "import demo") == number


def test_a_failed_build_gets_what_was_left_out_whatever_it_says(project, tmp_path):
    project.write("python/pyproject.toml", pyproject("demo", "setuptools"))
    setup = f"""
        import pathlib, setuptools
        open("{tmp_path}/log", "a").write("x")
        made = [*pathlib.Path("..", "build").glob("*.a")] or exit("run make first")
        assert open("a.c").read() == "good"
        open("demo.py", "wb").write(made[0].read_bytes())
        setuptools.setup(py_modules=["demo"])
    """
    project.write("python/setup.py", setup)
    project.write("python/a.c", "good")
    project.matrix('package = "wheel"').parent.rename(project.root / "python/matrices")
    project.commit()
    project.write(".gitignore", "build")
    project.write("build/CMakeCache.txt")
    project.root /= "python"
    for number in "12":
        project.write("../build/made.a", f"print({number})")
        assert shown(project, "import demo") == number

    project.write("setup.py", setup.replace('"..", "build"', '"../build"'))
    assert "left out" not in project.run("--install-only", "--refresh").expect(0).stderr
    project.write("tests/test_a.py")
    project.write("a.c", "bad")
    (tmp_path / "log").unlink()
    project.run().expect(3)
    assert (tmp_path / "log").read_text() == "x"


def test_a_wheel_has_what_its_backend_would_silently_take(project):
    shipped = ["template/tests/test_a.py", "template/docs/a.md", "static/node_modules/a.js"]
    for name in (*shipped, "template/pyproject.toml", "__init__.py"):
        project.write(f"src/demo/{name}")
    taken = ["docs/demo.1", "dist/bundle.js", "build/made.a"]
    for name in (*taken, "ab_test.py", "build/lib/deleted.py"):
        project.write(name)
    project.write("pyproject.toml", pyproject("demo", "setuptools"))
    setup = """
        from glob import glob
        from setuptools import setup
        setup(
            py_modules=["ab_test"], packages=["demo"], package_dir={"demo": "src/demo"},
            package_data={"demo": ["**/*"]},
            data_files=[("share", glob("docs/*.1") + glob("dist/*.js") + glob("build/*.a"))],
        )
    """
    project.write("setup.py", setup)
    with (project.write("data/samples.bin")).open("wb") as large:
        large.truncate(200 << 20)
    project.matrix('package = "wheel"')
    assert "200 MiB of data;" in project.run("--install-only").expect(0).stderr
    record = shown(project, "import importlib.metadata as m; print(*m.files('demo'))")
    for name in (*shipped, *map(os.path.basename, taken), "ab_test.py"):
        assert name in record
    assert "deleted.py" not in record


def test_hatchling_obeys_a_gitignore_that_names_our_folder(project):
    system = 'build-system = { requires = ["hatchling"], build-backend = "hatchling.build" }'
    project.write("pyproject.toml", f'{system}\nproject = {{ name = "demo", version = "1" }}')
    project.write(".gitignore", ".orchestrator/\n*.csv")
    for name in ("__init__.py", "table.csv", "table.txt"):
        project.write(f"src/demo/{name}")
    project.matrix('package = "wheel"')
    code = "import demo, glob; print(glob.glob('table*', root_dir=demo.__path__[0]))"
    assert shown(project, code) == "['table.txt']"


def test_files_that_git_ignores_keep_the_order_of_their_dates(project):
    project.write("pyproject.toml", pyproject("demo", "setuptools"))
    setup = """
        import os, setuptools, shutil
        if os.path.getmtime("demo.in") > os.path.getmtime("demo.py"):
            shutil.copy("demo.in", "demo.py")
        setuptools.setup(py_modules=["demo"])
    """
    project.write("setup.py", setup)
    project.matrix('package = "wheel"\ncwd = "matrices"')
    project.commit()
    project.write(".gitignore", "demo.*")
    os.utime(project.write("demo.py", "print('old')"), (time.time() - 5,) * 2)
    project.write("demo.in", "print('new')")
    assert shown(project, "import demo") == "new"


AGAINST = """
    import pathlib, setuptools, demo_core
    pathlib.Path("ext.py").write_text(f"WITH = {demo_core.VERSION!r}")
    setuptools.setup(name="ext", version="1", py_modules=["ext"], install_requires=["demo_core"])
"""


@pytest.mark.parametrize(
    ("source", "setting"),
    [
        ("tree", "no-build-isolation = true"),
        exhaustive("tree", 'no-build-isolation-package = ["ext"]'),
        (
            "tree",
            'extra-build-dependencies.ext = [{ requirement = "demo_core", match-runtime = true }]',
        ),
        exhaustive("sdist", "no-build-isolation = true"),
        ("sdist", 'no-build-isolation-package = ["ext"]'),
    ],
)
def test_an_extension_is_built_against_each_cells_packages(project, tmp_path, source, setting):
    for version in "12":
        wheel(tmp_path / "index/demo-core", "demo_core", version)
    project.write("ext-1/setup.py", AGAINST)
    project.write("uv.toml", setting)
    (tmp_path / "index/ext").mkdir()
    with tarfile.open(tmp_path / "index/ext/ext-1.tar.gz", "w:gz") as archive:
        archive.add(project.root / "ext-1", "ext-1")
    project.write(
        "test_a.py", "import demo_core, ext\ndef test_a(): assert ext.WITH == demo_core.VERSION"
    )
    ext = "./ext-1" if source == "tree" else "ext"
    with serving(tmp_path / "index") as url:
        deps = f'deps = ["{ext}", "demo_core=={{core}}", "setuptools"]'
        project.matrix(f'{deps}\nindexes = "{url}"', axes="core = [1, 2]")
        cells = project.run().expect(0).record["cells"]
    assert [cell["packages"]["demo-core"] for cell in cells] == ["1", "2"]


def test_download_serves_a_backends_later_requests_and_an_explicit_index(own_project, tmp_path):
    project = own_project
    wheel(tmp_path / "index/demo-lib", "demo_lib", "1")
    project.write(
        "setup.py", "import setuptools\nsetuptools.setup(py_modules=[], setup_requires=['idna'])"
    )
    project.matrix('package = "wheel"')
    with serving(tmp_path / "index") as url:
        more = f"""dependencies = ["demo_lib"]
            [tool.uv]
            sources.demo_lib.index = "own"
            index = [{{ name = "own", url = "{url}", explicit = true }}]
        """
        project.write("pyproject.toml", pyproject("demo", "setuptools", more))
        project.cli("download", tmp_path / "wheels").expect(0)
    project.cli("clean", "--all").expect(0)
    project.write("test_a.py", f"import demo_lib\n{PASSING}")
    offline = {"UV_OFFLINE": "1", "UV_CACHE_DIR": str(tmp_path / "empty")}
    project.run(CELL, "--wheels", tmp_path / "wheels", env=offline).expect(0)


@pytest.mark.parametrize("how", [exhaustive("file"), exhaustive("group"), "workspace"])
def test_resolving_and_locking_write_nothing_into_a_tree(project, how):
    wheel(project.root / "the wheels", "demo_lib", "1")
    setup = 'name="sub", version="3", py_modules=["sub"], extras_require={"more": ["demo_lib"]}'
    project.write("sub/setup.py", f"import setuptools\nsetuptools.setup({setup})")
    project.write("sub/sub.py", "import demo_lib")
    project.write("needs/all.txt", "-r more.txt")
    project.write("needs/more.txt", "./sub[more]")
    source = "workspace = true, editable = false" if how == "workspace" else 'path = "sub"'
    if how == "workspace":
        dynamic = '["version", "optional-dependencies"]'
        project.write("sub/pyproject.toml", f'[project]\nname = "sub"\ndynamic = {dynamic}')
    project.write(
        "pyproject.toml",
        f"""
        dependency-groups.test = ["sub[more]==3"]
        tool.uv.sources.sub = {{ {source} }}
        tool.uv.workspace.members = {["sub"] if how == "workspace" else []}
        """,
    )
    keys = 'requirements = "needs/all.txt"' if how == "file" else 'dependency-groups = "test"'
    project.matrix(f'{keys}\nindexes = "the wheels"')
    project.write("tests/test_a.py", f"import sub\n{PASSING}")
    before = state_of(project.root / "sub")
    assert project.run().expect(0).cell["sources"] == {"sub": "./sub"}
    project.cli("lock").expect(0)
    assert project.run("--locked").expect(0).cell["sources"] == {"sub": "./sub"}
    assert state_of(project.root / "sub") == before
