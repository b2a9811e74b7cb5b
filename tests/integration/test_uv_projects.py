"""A project's own lock, its workspace and its sources, and the check of a built cell."""

import json
import re
import sys

import pytest
from harness import CELL, PASSING, PYTHON, posix_only
from packages import pyproject

from orchestrator.environments.uv.tools import uv_path

ROOT = '[project]\nname = "root"\nversion = "1"\nrequires-python = ">=3.10"\n'
OLD_SIX = "import six\ndef test_a(): assert six.__version__ == '1.15.0'"
OUR_SIX = "import six\ndef test_a(): assert six.OURS"
WORKSPACE = '[tool.uv.workspace]\nmembers = ["packages/*"]\n'


def uv(project, *args):
    return project.call(uv_path(), *args, f"--python={sys.executable}").expect(0)


def locked(project, more="", *pins):
    head = pyproject("demo", more='requires-python = ">=3.10"\ndependencies = ["six"]\n')
    project.write("pyproject.toml", head + more)
    project.write("demo.py")
    project.write("test_a.py", OLD_SIX)
    uv(project, "lock", "-Psix==1.15.0", *pins)
    return project.root / "uv.lock"


def member(project, more=""):
    project.write("packages/six/pyproject.toml", pyproject("six", more=more))
    project.write("packages/six/six.py", "OURS = True")
    project.write("test_a.py", OUR_SIX)


def test_a_cell_gets_the_locked_versions(project):
    groups = '[dependency-groups]\ndev = ["mdurl"]\nother = ["idna", "pytest"]'
    lock = locked(project, groups, "-Pidna==3.7", "-Ppytest==8.4.1")
    before = lock.read_bytes()
    project.matrix('lock = "uv.lock"\ndeps = "idna"')
    first = project.run().expect(0)
    packages = first.cell["packages"]
    assert (packages["idna"], packages["pytest"]) == ("3.7", "8.4.1")
    assert "mdurl" not in packages
    assert "pytest-run-parallel" in packages
    assert first.cell["settings"]["lock"] == "uv.lock"
    [answer] = project.root.glob(".orchestrator/built/lock-*")  # written whenever uv is asked
    written = answer.stat().st_mtime_ns
    assert "building" not in project.run().expect(0).stderr
    assert answer.stat().st_mtime_ns == written
    project.matrix('lock = "uv.lock"\ndeps = "idna>3.7"\nrefresh = "idna"')
    assert project.run().expect(0).cell["packages"]["six"] == "1.15.0"

    project.matrix('lock = "uv.lock"\ndeps = "idna>3.7"')
    assert "uv.lock has idna 3.7, and the cell needs idna>3.7" in project.run().expect(2).stderr
    project.matrix('lock = "uv.lock"')
    path = project.root / "pyproject.toml"
    path.write_text(path.read_text().replace('"six"', '"six>=1"'))
    for command in ("run", "check"):
        assert "m.toml: lock: uv.lock is stale" in project.cli(command).expect(2).stderr
    assert lock.read_bytes() == before
    lock.unlink()
    assert project.reporting("repro", first.out, CELL).expect(0).cell["packages"] == packages


@pytest.mark.parametrize(
    ("settings", "text", "said"),
    [
        ('lock = "sub/uv.lock"', "", "does not exist"),
        ("lock = 0", "", "m.toml: lock: "),
        ('lock = "poetry.lock"', "", "is neither"),
        ('lock = "uv.lock"', "package = 3", "is damaged"),
        ('lock = "uv.lock"', "[[", "uv.lock"),
        ('lock = "uv.lock"\nresolution = "lowest"', "", "leaves `resolution` no choice"),
    ],
)
def test_a_bad_lock_is_refused(project, settings, text, said):
    project.write("pyproject.toml", ROOT)
    project.write("uv.lock", text)
    project.matrix(settings)
    assert said in project.cli("check").expect(2).stderr


def test_a_locked_hash_is_checked(project):
    lock = locked(project)
    lock.write_text(re.sub(r"sha256:\w{8}", "sha256:00000000", lock.read_text()))
    project.matrix('lock = "uv.lock"')
    assert "Hash mismatch" in project.run().expect(3).stderr


def test_extras_that_conflict_get_their_own_versions(project):
    more = '[project.optional-dependencies]\nold = ["idna<3.7"]\nnew = ["idna>=3.7,<3.9"]\n'
    more += '[tool.uv]\nconflicts = [[{ extra = "old" }, { extra = "new" }]]'
    lock = locked(project, more)
    path = project.root / "pyproject.toml"
    path.write_text(path.read_text().replace(",<3.9", ""))
    uv(project, "lock")
    assert 'version = "3.8"' in lock.read_text()
    project.matrix('lock = "uv.lock"\nextras = "{kind}"', axes='kind = ["old", "new"]')
    cells = project.run().expect(0).record["cells"]
    assert [cell["packages"]["idna"] for cell in cells] == ["3.6", "3.8"]


def test_a_branch_stays_at_its_locked_commit(project):
    other = type(project)(project.root.with_name("six"), project.env)
    other.write("pyproject.toml", pyproject("six"))
    other.write("six.py", "OURS = True")
    other.commit()
    source = f'[tool.uv.sources]\nsix = {{ git = "{other.root.as_uri()}" }}'
    project.write("pyproject.toml", f'{ROOT}dependencies = ["six"]\n{source}')
    project.write("test_a.py", OUR_SIX)
    uv(project, "lock")
    other.write("six.py", "OURS = False")
    other.commit()
    project.matrix('lock = "uv.lock"\npackage = "none"\ndeps = "six"')
    project.run().expect(0)


def test_a_pylock_and_our_own_locks(project):
    locked(project)
    uv(project, "export", "-o", "pylock.toml")
    project.matrix('lock = "pylock.toml"')
    project.cli("download", "wheels").expect(0)
    project.run("--wheels", "wheels").expect(0)
    project.cli("lock").expect(0)
    project.run("--locked", env={"UV_OVERRIDE": str(project.write("o.txt", "idna"))}).expect(0)
    uv(project, "export", "-o", "pylock.toml", "-Psix==1.16.0")
    assert "the project's lock changed" in project.run("--locked").expect(2).stderr
    project.write("pyproject.toml", pyproject("demo", more='dependencies = ["six", "idna"]'))
    assert "is stale: it lacks idna" in project.cli("check").expect(2).stderr


def test_init_names_the_lock_and_a_run_mentions_an_unused_one(project):
    locked(project, '[dependency-groups]\ntest = ["pytest"]', "-Ppytest==7.4.4")
    project.write("test_a.py", PASSING)
    project.matrix('lock = "uv.lock"')
    assert "has pytest 7.4.4, and the cell needs" in project.cli("check").expect(2).stderr
    for settings, count in (("", 1), ("lock = false", 0)):
        project.matrix(settings, axes='kind = ["a", "b"]')
        assert json.dumps(project.run().expect(0).record).count("uv.lock is not used") == count
    for pin, line in (("7.4.4", "lock = false"), ("8.4.1", 'lock = "uv.lock"')):
        next(project.root.glob("matrices/*.toml")).unlink()
        uv(project, "lock", f"-Ppytest=={pin}")
        project.cli("init").expect(0)
        assert line in (project.root / "matrices/tests.toml").read_text().splitlines()


@pytest.mark.exhaustive
def test_toxs_runner_for_the_lock_is_carried_over(project):
    locked(project, '[dependency-groups]\ndev = ["pytest", "mdurl"]\ndocs = ["idna"]')
    project.write("tox.ini", "[testenv]\nrunner = uv-venv-lock-runner\ncommands = pytest")
    assert "left out" not in project.cli("init", "--from", "tox").expect(0).stderr
    assert {"mdurl", "idna"} & project.run().expect(0).cell["packages"].keys() == {"mdurl"}


def test_a_member_uses_the_lock_above_it(project):
    project.write("pyproject.toml", WORKSPACE)
    app = type(project)(project.root / "packages/app", project.env)
    locked(app)
    app.matrix('lock = "../../uv.lock"')
    app.cli("run").expect(0)


def test_locked_versions_go_into_the_layer_and_what_is_below_counts(project, tmp_path):
    locked(project, '[tool.uv]\noverride-dependencies = ["mdurl>=0.1"]', "-Ppytest==8.4.1")
    theirs = tmp_path / "theirs"
    uv(project, "venv", theirs)
    project.call(
        uv_path(), "pip", "install", "-p", theirs, "pytest", "six", "idna", "mdurl"
    ).expect(0)
    settings = f'lock = "uv.lock"\nenvironment = "{theirs.as_posix()}"\n'
    project.matrix(settings + 'deps = "idna"')
    assert project.run().expect(0).cell["layer"] == ["demo", "six"]
    project.matrix(settings + 'deps = "mdurl==0.1.0"')
    assert "asks for mdurl==0.1.0 and got" in project.run().expect(3).problems


@pytest.mark.parametrize(
    ("tables", "settings"),
    [
        (WORKSPACE, 'deps = "six"'),
        (WORKSPACE, 'deps = "python-dateutil==2.9.0"'),
        (WORKSPACE + '[dependency-groups]\na = ["six"]', 'dependency-groups = "a"'),
        ('[tool.uv.sources]\nSix = { path = "packages/six" }', 'requirements = "r.txt"'),
        (
            '[dependency-groups]\na = ["six"]\n'
            '[tool.uv.sources]\nsix = { path = "packages/six", group = "a" }',
            'deps = "six>=1"',
        ),
    ],
    ids=["deps", "indirect", "group", "file", "limited"],
)
def test_a_member_or_a_source_never_comes_from_the_index(project, tables, settings):
    member(project)
    path = project.root / "packages/six/pyproject.toml"
    path.write_text(path.read_text().replace('"1"', '"1.16"'))
    project.write("pyproject.toml", ROOT + tables)
    project.write("r.txt", "-r more.txt")
    project.write("more.txt", "six  # ours")
    project.matrix(f'package = "none"\n{settings}')
    assert project.run().expect(0).cell["sources"]["six"].endswith("./packages/six")


def test_our_lock_goes_stale_with_a_member_or_uvs_settings(project):
    member(project)
    project.write("pyproject.toml", ROOT)
    project.matrix('package = "none"\ndeps = "six"')
    project.cli("lock").expect(0)
    [lock] = project.root.glob("matrices/locks/*")
    lock.write_text(re.sub(r'(?m)^project = ".*"$', "", lock.read_text()))  # as it once was written
    project.run("--locked", "--install-only").expect(0)
    project.write("pyproject.toml", ROOT + WORKSPACE)
    assert "from an index" in project.run("--locked").expect(2).stderr
    project.cli("lock").expect(0)
    project.run("--locked").expect(0)
    member(project, 'dependencies = ["idna"]')
    assert "a workspace member" in project.run("--locked").expect(2).stderr
    member(project)
    project.write(
        "pyproject.toml", f'{ROOT}[tool.uv]\noverride-dependencies = ["idna"]\n{WORKSPACE}'
    )
    assert "[tool.uv]" in project.run("--locked").expect(2).stderr
    project.cli("lock").expect(0)
    project.run("--locked").expect(0)


def test_an_override_cannot_replace_what_the_matrix_names(project):
    tables = '[dependency-groups]\na = [{ include-group = "b" }]\nb = ["six==1.12.0"]\n[tool.uv]\n'
    project.write("pyproject.toml", f'{ROOT}{tables}override-dependencies = ["six>=1.12"]')
    project.write("test_a.py", PASSING)
    project.write("r.txt", "six==1.12.0")
    for settings in ('deps = "six==1.12.0"', 'requirements = "r.txt"', 'dependency-groups = "a"'):
        project.matrix(f'package = "none"\n{settings}')
        assert "asks for six==1.12.0 and got 1.1" in project.run().expect(3).problems
    deps = ["six", f"six==1.12.0; python_version != '{PYTHON.rstrip('t')}'"]
    project.matrix(f'package = "none"\nconstraints = "six<1.16"\ndeps = {json.dumps(deps)}')
    first = project.run().expect(0)
    replay = project.reporting("repro", first.out, CELL).expect(0)
    assert replay.cell["packages"]["six"] == "1.15.0"


@posix_only
def test_a_path_in_env_does_not_hide_the_cells_python(project):
    project.write("bin/python", "#!/bin/sh\nexit 1").chmod(0o755)
    project.write("bin/tool", "#!/bin/sh\npython -c 'import pytest'").chmod(0o755)
    project.write("test_a.py", "import os\ndef test_a(): assert os.system('tool') == 0")
    project.matrix("""
        env.PATH = "{root}/bin:{env:PATH}"
        setup = [{ run = ["tool"] }]
        groups = { rest = {}, smoke = { command = ["tool"] } }
    """)
    project.run().expect(0)
    project.cli("exec", "m", "--", "tool").expect(0)


def test_one_cells_setup_does_not_reach_another(project):
    install = json.dumps([uv_path(), "pip", "install", "six"])
    project.matrix(
        f'env.KIND = "{{kind}}"\noverrides = [{{ when.kind = "a", setup = [{{ run = {install} }}] }}]',
        axes='kind = ["a", "b"]',
    )
    project.write(
        "test_a.py", "import sys\ndef test_a(): open('seen', 'a').write(sys.prefix + '\\n')"
    )
    project.run().expect(0)
    assert len(set((project.root / "seen").read_text().splitlines())) == 2


def test_exec_refuses_copies_on_another_plugin(project):
    project.matrix('deps = "pytest-run-parallel<0.10"\ngroups.all.threads = 2')
    said = project.cli("exec", f"{CELL}-all", "--", "pytest").expect(3).stderr
    assert "threads and iterations need" in said


def test_pyargs_names_a_package_from_any_cwd(project):
    project.write("pyproject.toml", pyproject("demo"))
    project.write("demo/__init__.py")
    project.write("demo/test_a.py", "def test_a(): assert 'site-packages' in __file__")
    project.write("empty/keep")
    for settings in (
        'pytest-args = ["--pyargs", "demo"]',
        'pytest-args = ["--pyargs"]\ntests = "demo"',
    ):
        project.matrix(f'package = "wheel"\ncwd = "empty"\n{settings}')
        assert list(project.run().expect(0).outcomes.values()) == ["passed"]


def test_a_path_in_a_pylock_is_never_taken_from_the_index(project):
    entry = '[[packages]]\nname = "idna"\ndirectory = {path = "vendor/idna"}'
    project.write("pylock.toml", f'lock-version = "1.0"\ncreated-by = "pip"\n{entry}')
    project.write("vendor/idna/pyproject.toml", '[project]\nname = "idna"\nversion = "1"')
    project.write("vendor/idna/idna.py", "OURS = True")
    project.write("test_a.py", "import idna\ndef test_a(): assert idna.OURS")
    project.matrix('lock = "pylock.toml"\ndeps = ["idna"]')
    assert "has idna from a path; add that path" in project.run().expect(2).stderr
    project.matrix('lock = "pylock.toml"\ndeps = ["./vendor/idna"]')
    project.run().expect(0)
