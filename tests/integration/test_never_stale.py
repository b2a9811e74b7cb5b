"""Random edits, switches of branch and runs. Each run must see what a build from nothing gives."""

import os
import random
import shutil
import subprocess
import sys

import pytest
from harness import PYTHON, Project, posix_only
from packages import compiled, wheel

from orchestrator import files
from orchestrator.environments.spec.recipe import Local, Recipe
from orchestrator.environments.store.folders import Store
from orchestrator.environments.uv.tools import Tools

SEEDS = [0, 1, 2, *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(3, 30))]
PROBE = """
import importlib.util as util, demo, sub
print(demo.value(), sub.value(), util.find_spec("more") is not None)
print(util.find_spec("demo.test_in") and __import__("demo.test_in").test_in.NUMBER)
"""
EDITS = {
    "native/part.hxx": "#define PART {}\n",
    "native/own.inl": "{}",
    "native/table.txt": "{}",
    "src/demo/plain.py": "NUMBER = {}\n",
    "src/demo/test_in.py": "NUMBER = {}\n",
    "sub/native/own.inl": "{}",
    "sub/src/sub/plain.py": "NUMBER = {}\n",
    "tests/test_out.py": "NUMBER = {}\n",
    "README.md": "{}",
}
ACTIONS = {"edit": 6, "switch": 4, "needs": 1, "remove": 1, "flags": 1}


def observed(root, editable, deps, build_env):
    recipe = Recipe(
        PYTHON, deps, (Local(root, editable=editable),), indexes=("wheels",), build_env=build_env
    )
    store = Store(root)
    environment = store.provide(store.spec(recipe), "cell", Tools(root, print))
    try:
        return subprocess.check_output([environment.python, "-B", "-c", PROBE], text=True)
    finally:
        files.release(environment.folder)


def from_nothing(project, scratch, flags):
    """With no part of the product: a clean copy, and its backend called directly."""
    shutil.rmtree(scratch, ignore_errors=True)
    for name in project.git("ls-files", "-co", "--exclude-standard").splitlines():
        if (project.root / name).exists():
            (scratch / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(project.root / name, scratch / name)
    paths = [scratch / "src", scratch / "sub/src"]
    if '"more"' in (scratch / "pyproject.toml").read_text():
        paths += (scratch / "wheels").glob("more-*")
    env = {**os.environ, "CFLAGS": flags, "PYTHONPATH": os.pathsep.join(map(str, paths))}
    python = [sys.executable, "-BS", "-c"]
    for tree in (scratch, scratch / "sub"):
        subprocess.check_call(
            [*python, "import backend; backend.build_editable('.')"], cwd=tree, env=env
        )
    return subprocess.check_output([*python, PROBE], env=env, text=True)


def act(action, project, choose, monkeypatch):
    if action == "edit":
        name = choose.choice(list(EDITS))
        project.write(name, EDITS[name].format(choose.randrange(1, 10)))
    elif action == "switch":
        project.git("add", "-A")
        project.git("commit", "-qm", "work", "--allow-empty")
        project.git("checkout", "-q", choose.choice("ab"))
    elif action == "needs":
        text = (project.root / "pyproject.toml").read_text()
        pair = (
            ('["more", "sub @', '["sub @') if '"more"' in text else ('["sub @', '["more", "sub @')
        )
        project.write("pyproject.toml", text.replace(*pair))
    elif action == "remove":
        name = choose.choice(["src/demo/native.so", "native/table.c", "src/demo/test_in.py"])
        (project.root / name).unlink(missing_ok=True)
    else:
        monkeypatch.setenv("CFLAGS", f"-DFLAG={choose.choice([0, 100])}")


@posix_only
@pytest.mark.parametrize("seed", SEEDS)
def test_a_run_sees_what_a_build_from_nothing_gives(tmp_path, monkeypatch, seed):
    choose = random.Random(seed)
    project = Project(tmp_path / "project", {})
    root = project.root
    monkeypatch.setenv("TINY_LOG", str(tmp_path / "log"))
    monkeypatch.setenv("UV_OFFLINE", "1")
    monkeypatch.delenv("ORCHESTRATOR_ENVS", raising=False)
    monkeypatch.delenv("CFLAGS", raising=False)
    compiled(root, "demo", [f"sub @ {(root / 'sub').as_uri()}"])
    compiled(root / "sub", "sub")
    for name in ("more", "other"):
        wheel(root / "wheels", name, "1")
    project.commit()
    project.write(".gitignore", "__pycache__/\ntable.c\n*.so\n")
    project.git("commit", "-qam", "ignore the outputs")
    for branch in "ab":
        project.git("branch", branch)
    for _ in range(10):
        for action in choose.choices(list(ACTIONS), ACTIONS.values(), k=2):
            act(action, project, choose, monkeypatch)
        editable = choose.random() < [0.9, 0.1, 0.5][seed % 3]
        build_env = choose.choice([{}, {}, {}, {"CFLAGS": "-DFLAG=1000"}])
        seen = observed(root, editable, choose.choice([(), ("other",)]), build_env)
        flags = build_env.get("CFLAGS", os.environ.get("CFLAGS", ""))
        assert seen == from_nothing(project, tmp_path / "nothing", flags)
