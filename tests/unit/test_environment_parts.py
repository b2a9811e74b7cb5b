import os
import re
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import posix_only
from packages import pyproject, wheel

from orchestrator import files
from orchestrator.cli.main import main
from orchestrator.environments.builds.trees import Tree, differences
from orchestrator.environments.locks.pylock import lock_path, why_stale
from orchestrator.environments.spec import layout, variables
from orchestrator.environments.spec.recipe import recipe_for
from orchestrator.environments.spec.urls import without_credentials
from orchestrator.environments.spec.uv_settings import UvSettings, what_forbids_downloads
from orchestrator.environments.spec.wheel_tags import best_wheels
from orchestrator.environments.store.folders import Store, remove
from orchestrator.environments.store.manifest import Manifest
from orchestrator.environments.uv import interpreters
from orchestrator.environments.uv.tools import Tools, uv_path
from orchestrator.errors import UsageError
from orchestrator.machine import host
from orchestrator.matrix.files import read_pyproject
from orchestrator.matrix.model import bind, make_cell
from orchestrator.matrix.project import load_project


@pytest.mark.parametrize(
    "login", ["me@corp.example:pw", "me:p@ss", "git@corp.example:pw", "token", "me%40corp:pw"]
)
def test_a_login_leaves_its_url_whole(login):
    text = f"pkg @ https://{login}@example.com/a@v1 and more"
    assert without_credentials(text) == "pkg @ https://example.com/a@v1 and more"


def test_a_password_that_is_a_placeholder_stays_beside_an_address():
    url = "https://me@corp.example:{env:TOKEN}@example.com/simple"
    assert without_credentials(url) == url


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[project]\ndynamic = true", "project.dynamic: expected a list"),
        ('[build-system]\nbuild-backend = ["a"]', "build-system.build-backend: expected text"),
        ("[[tool.uv.sources]]\na = 1", "tool.uv.sources: expected a table"),
        ("[tool.uv.sources]\na = [{ path = 1 }]", "tool.uv.sources.a.path: expected text"),
        ("[tool]\nuv = 1", "tool.uv: expected a table"),
        ("a." * 60 + "a = 1", "nested too deeply"),
        ("a." * 5000 + "a = 1", "line 1: the key a.a."),
        ("\n[" + "a." * 5000 + "a]", "line 2: the key"),
        ("x = { " + '"a" . ' * 5000 + "a = 1 }", "at most 1000 characters"),
        ("a" * 200_000 + " = 1", "at most 1000 characters"),
        ("```toml\na = 1\n```", "remove the lines with ```"),
        ("x = " + "[" * 5000, "nested too deeply"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_pyproject_gets_one_short_error(tmp_path, text, message):
    (tmp_path / "pyproject.toml").write_text(text)
    with pytest.raises(UsageError, match=re.escape(message)) as error:
        read_pyproject(tmp_path / "pyproject.toml")
    assert len(str(error.value)) < 400


def test_long_texts_and_comments_are_no_keys(tmp_path):
    long = "a." * 5000 + "a = 1"
    text = f'# {long}\na = "{long}"\nb = """\n{long}"""\nc = [\n  ["{long}"],\n  \'{long}\']'
    (tmp_path / "pyproject.toml").write_text(text)
    assert read_pyproject(tmp_path / "pyproject.toml") == {
        "a": long,
        "b": long,
        "c": [[long], long],
    }


def cell_of(**settings):
    settings = {key.replace("_", "-"): value for key, value in settings.items()}
    return make_cell("cell", "m", {"python": "3.12"}, settings)


def test_a_long_chain_of_requirement_files_is_refused(tmp_path):
    for number in range(60):
        (tmp_path / f"{number}.txt").write_text(f"-r {number + 1}.txt")
    with pytest.raises(UsageError, match=r"51\.txt: is reached through more than 50 files"):
        recipe_for(cell_of(requirements=["0.txt"]), tmp_path)


def folder_of(root, **settings):
    return Store(root).spec(recipe_for(cell_of(**settings), root)).folder


def test_each_build_key_names_another_environment_and_lock(tmp_path):
    keys = [
        {},
        {"build_env": {"A": "1"}},
        {"build_env": {"A": "2"}},
        {"config_settings": {"a": ["1"]}},
        {"build_ignore": ["a"]},
        {"resolution": "lowest"},
        {"prerelease": "allow"},
        {"refresh": ["a"]},
        {"interpreter": sys.executable},
    ]
    assert len({folder_of(tmp_path, **one) for one in keys}) == len(keys)
    assert len({lock_path(cell_of(**one), tmp_path) for one in keys}) == len(keys)
    assert folder_of(tmp_path, deps=["a", "b"], env={"A": "1"}) == folder_of(
        tmp_path, deps=["b", "a"]
    )


def test_a_lock_of_the_first_release_is_still_fresh(project):
    keys = 'deps = ["idna"]\nrequirements = "r.txt"\nconstraints = ["idna<3.9"]'
    project.matrix(f'{keys}\ndependency-groups = ["test"]', python="3.11")
    project.write("r.txt", "six\n")
    more = 'dependencies = ["mdurl"]\n[dependency-groups]\ntest = ["tomli"]'
    project.write("pyproject.toml", pyproject("demo", more=more))
    lock = '[tool.nox-orchestrator]\ninputs = "99982506796efb96"'
    project.write("matrices/locks/pylock.py311-3f5a5a.toml", lock)
    cell = bind(load_project(project.root).cells[0], project.root, {})
    assert why_stale(cell, recipe_for(cell, project.root), project.root) is None


def test_uv_settings_count_wherever_uv_finds_them(tmp_path, monkeypatch):
    root = tmp_path / "project"
    root.mkdir()
    monkeypatch.delenv("UV_OFFLINE", raising=False)
    monkeypatch.setenv("UV_CONSTRAINT", "limits.txt")
    (root / "limits.txt").write_text("-c more.txt")
    seen = set()
    for path, text in [
        (root / "more.txt", "a<1"),
        (root / "more.txt", "a<2"),
        (tmp_path / "uv.toml", 'resolution = "lowest"'),
    ]:
        path.write_text(text)
        seen.add(folder_of(root))
    assert len(seen) == 3
    (tmp_path / "uv.toml").write_text('resolution = "lowest"\noffline = true')
    assert folder_of(root) in seen
    assert what_forbids_downloads(root) == "uv's setting `offline`"


def test_a_dependency_on_another_drive_keeps_its_whole_path(tmp_path, monkeypatch):
    def no_way(path, start=None):
        raise ValueError("path is on mount 'D:', start on mount 'C:'")

    wheel(tmp_path / "d/wheels", "demo", "1")
    (tmp_path / "d/needs.txt").write_text("demo")
    drive = (tmp_path / "d").as_posix()
    monkeypatch.setattr(os.path, "relpath", no_way)
    keys = {"requirements": [f"{drive}/needs.txt"], "indexes": [f"{drive}/wheels"]}
    recipe = recipe_for(cell_of(deps=[f"{drive}/wheels/*.whl"], **keys), tmp_path / "c")
    assert [one.path.parent for one in recipe.local] == [tmp_path / "d/wheels"]
    assert f"the contents of {drive}/wheels" in Store(tmp_path / "c").spec(recipe).inputs


def test_check_points_from_env_to_the_key_for_builds(project, monkeypatch, capsys):
    project.matrix('env = { CFLAGS = "-g", UV_RESOLUTION = "lowest-direct", OTHER = "1" }')
    monkeypatch.chdir(project.root)
    assert main(["check"]) == 0
    warnings = [line for line in capsys.readouterr().err.splitlines() if "warning" in line]
    assert [line.rpartition(" set ")[2] for line in warnings] == ["build-env.CFLAGS", "resolution"]


def test_threads_look_for_uv_one_at_a_time(monkeypatch):
    inside = threading.Lock()

    def find():
        assert inside.acquire(blocking=False)
        time.sleep(0.02)
        inside.release()
        return "uv"

    monkeypatch.setattr("uv.find_uv_bin", find)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: uv_path.__wrapped__(), range(4))) == ["uv"] * 4


def test_a_free_threaded_cell_takes_an_abi3t_wheel():
    axes = {"os": "windows", "arch": "x86_64"}
    names = ["a-1-cp315-abi3t-win_amd64.whl", "b-1-cp315-abi3-win_amd64.whl"]
    assert best_wheels(names, {**axes, "python": "3.15t"}) == names[:1]


def test_an_environment_whose_base_interpreter_moved_is_damaged(tmp_path):
    folder, base = tmp_path / "env", tmp_path / "python"
    layout.python_in(folder).parent.mkdir(parents=True)
    layout.python_in(folder).write_text("a launcher")
    base.write_text("the interpreter")
    stamp = layout.interpreter_stamp(folder, str(base))
    manifest = Manifest(str(base), stamp, [], "", {}, {}, {}, {}, {}, [])
    assert manifest.damage(folder) is None
    base.rename(tmp_path / "moved")
    assert "interpreter has changed" in manifest.damage(folder)


def test_a_fetch_leaves_the_interpreter_of_another_kind_of_machine(tmp_path, monkeypatch):
    def fetch(tools, command, purpose):
        command[-1].mkdir()

    monkeypatch.setenv("ORCHESTRATOR_CACHE", str(tmp_path))
    monkeypatch.setattr(Tools, "run", fetch)
    for arch in ("x86_64", "aarch64"):
        monkeypatch.setattr(host, "platform", lambda arch=arch: {"os": "linux", "arch": arch})
        interpreters._from_conda_forge("3.99", Tools(tmp_path, print))
    assert len(list(tmp_path.glob("pythons/3.99*/.complete"))) == 2


def test_an_environment_that_another_host_uses_is_not_removed(tmp_path):
    folder = tmp_path / "py3.12-0"
    (folder / "locked").mkdir(parents=True)
    (folder / layout.OWNER).touch()
    (folder / "locked/file").touch(0o400)
    (folder / "locked").chmod(0o500)
    mark = folder / ".in-use-another_host-99999999"
    mark.touch()
    assert not remove(folder)
    os.utime(mark, (0, 0))
    assert remove(folder)
    assert not folder.exists()


def test_an_environment_that_is_claimed_as_a_run_takes_it_is_not_used(tmp_path, monkeypatch):
    store = Store(tmp_path)
    spec = store.spec(recipe_for(cell_of(), tmp_path))._replace(folder=tmp_path / "env")
    spec.folder.mkdir()
    manifest = Manifest("python", None, [], "", {}, {}, {}, {}, {}, [])
    manifest.write(spec.folder)
    assert store.ready(spec).folder == spec.folder
    mark_in_use = files.mark_in_use

    def claimed_first(folder):
        manifest._replace(is_updating=True).write(folder)
        mark_in_use(folder)

    monkeypatch.setattr(files, "mark_in_use", claimed_first)
    assert store.ready(spec) is None
    assert not files.is_in_use(spec.folder)


def test_a_file_counts_unless_it_is_known_not_to(project):
    counted = {
        *("README.md", ".cargo/config.toml", "tests/helper.c", "pyproject.toml", "docs/long.md"),
        *("pkg/__init__.py", "pkg/tests/data.json", "native/CMakeLists.txt", "notes/kept.txt"),
    }
    left_out = {
        *("tests/test_a.py", "tests/data.json", "docs/conf.py", "conftest.py", "notes/idea.c"),
        *("native/CMakeCache.txt", "pkg.egg-info/SOURCES.txt", "build/lib/a.py", "env/pyvenv.cfg"),
    }
    for name in counted | left_out:
        project.write(name)
    project.write("pyproject.toml", 'project.readme = "docs/long.md"')
    assert Tree(project.root, project.root, ["notes", "!notes/kept.txt"]).files == counted


@posix_only
def test_a_copy_has_the_files_behind_links_and_no_way_back_to_the_tree(project, tmp_path):
    root = project.root
    project.write("tests/shared/a.txt", "a")
    project.write("../outside/b.txt", "b").chmod(0o700)
    project.write("pkg/c.txt", "c")
    targets = {"in": "../tests/shared", "out": "../../outside", "whole": root / "pkg/c.txt"}
    for name, target in {**targets, "loop": "..", "far": tmp_path, "dangling": "none"}.items():
        (root / "pkg" / name).symlink_to(target)
    tree = Tree(root, root, [])
    place, stamps = tree.copy(tmp_path / "copy")
    assert stamps == tree.stamps()
    paths = [place / "pkg" / name for name in ("in/a.txt", "out/b.txt", "whole")]
    assert [path.read_text() for path in paths] == ["a", "b", "c"]
    assert all(
        path.resolve().is_relative_to(tmp_path / "copy") for path in (*paths, *place.rglob("*"))
    )
    assert not (place / "pkg/out").resolve().is_relative_to(place)
    (tmp_path / "outside/b.txt").chmod(0o600)
    assert differences(stamps, tree.stamps()) == ["../outside/b.txt"]


@pytest.mark.parametrize(
    ("setting", "variable", "is_refused"),
    [("", "", False), ("false", "", True), ("false", "1", False), ("true", "0", True)],
)
def test_bytecode_is_compiled_unless_the_user_says_no(tmp_path, setting, variable, is_refused):
    (tmp_path / "uv.toml").write_text(setting and f"compile-bytecode = {setting}")
    settings = UvSettings.read(tmp_path, {"UV_COMPILE_BYTECODE": variable})
    assert settings.refuses_bytecode == is_refused


def test_a_build_script_inside_a_package_names_variables_and_other_modules_do_not(tmp_path):
    texts = {
        "setup.py": 'setup(cffi_modules=["src/app/_build.py:ffi"])',
        "src/app/__init__.py": "",
        "src/app/_build.py": 'os.getenv("FOR_THE_BUILD")',
        "src/app/cli.py": 'os.getenv("AT_RUN_TIME")',
    }
    (tmp_path / "src/app").mkdir(parents=True)
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    assert variables.named_by_a_build(tmp_path, texts) == ["FOR_THE_BUILD"]
