"""Random changes to a project of each backend. Each cell must see what a clean copy gives.

STALE_STEPS sets the number of steps, and STALE_SEED the first seed. `-m ""` runs every case.
"""

import itertools
import os
import random
import shutil
import subprocess
import sys

import backends
import pytest
from harness import CELL, ORCHESTRATOR, exhaustive, linux_only
from packages import state_of

from orchestrator.environments.uv.tools import uv_path

STEPS = int(os.environ.get("STALE_STEPS", 2))
SEED = int(os.environ.get("STALE_SEED", 0))
FLAGS = (0, 100)
QUICK = {
    *(("setuptools", "wheel"), ("scikit-build-core", "editable")),
    *(("hatchling", "wheel"), ("flit", "editable")),
}


class Changes:
    """Each public method is one kind of change."""

    def __init__(self, project, backend, choose):
        self._project, self._backend, self._choose = project, backend, choose
        self._numbers = itertools.count(1)

    def _part(self):
        return self._project.root / f"src/pkg/part_{self._choose.choice('abc')}.txt"

    def _new_part(self):
        (part := self._part()).unlink(missing_ok=True)
        return part

    def edit_source(self):
        number = self._choose.randrange(10)
        if self._backend == "flit":
            self._project.write(
                "src/pkg/__init__.py", f'__version__ = "{number}"\nfast = lambda: 0\n'
            )
        else:
            self._project.write("native/number.h", f"#define NUMBER {number}\n")

    def edit_part(self):
        self._new_part().write_text(str(next(self._numbers)))

    def edit_behind_a_link(self):
        name = self._choose.choice(["common/inside.txt", "../outside.txt"])
        self._project.write(name, str(next(self._numbers)))

    def edit_test(self):
        self._project.write("tests/test_a.py", f"N = {next(self._numbers)}")

    def rename(self):
        if (part := self._part()).exists():
            part.rename(self._part())

    def remove(self):
        self._new_part()

    def link(self):
        # flit refuses to build with a link that leaves the project.
        outside = [] if self._backend == "flit" else ["../../../outside.txt"]
        self._new_part().symlink_to(self._choose.choice(["../../common/inside.txt", *outside]))

    def change_mode(self):
        if (part := self._part()).exists():
            part.chmod(part.stat().st_mode ^ 0o111)

    def add(self):
        self._project.git("add", "src")

    def commit(self):
        self._project.git("add", "-A")
        self._project.git("commit", "-qm", "work", "--allow-empty")

    def tag(self):
        self.commit()
        self._project.git("tag", f"v{next(self._numbers)}.0")


class Oracle:
    """With no part of the product: uv builds a clean copy, and installs it into a new place."""

    def __init__(self, project, folder, package):
        self._project, self._folder, self._package = project, folder, package

    def __call__(self, flag):
        project, folder = self._project, self._folder / str(flag)
        shutil.rmtree(folder, ignore_errors=True)
        made = project.git("ls-files", "--others", "--ignored", "--exclude-standard", "--directory")
        made = {project.root / name for name in (*made.splitlines(), ".orchestrator")}
        copy = folder / "project"
        shutil.copytree(
            project.root,
            copy,
            symlinks=True,
            ignore=lambda below, names: [n for n in names if project.root / below / n in made],
        )
        shutil.copy(project.root.with_name("outside.txt"), folder)
        if self._package == "wheel":  # for which the tests are not there to be changed
            project.call("git", "checkout", "-q", "--", "tests", cwd=copy).expect(0)
        env = {**project.env, "CFLAGS": f"-O0 -DFLAG={flag}"}
        subprocess.check_call([uv_path(), "venv", "-q", f"-p{sys.executable}", folder / "env"])
        editable = ["--editable"] * (self._package == "editable")
        install = [uv_path(), "pip", "install", "-q", f"-p{folder / 'env'}"]  # nox sets UV_PYTHON
        subprocess.check_call([*install, *editable, copy], env=env)
        probe = [folder / "env/bin/python", "-B", "-c", backends.PROBE]
        return subprocess.check_output(probe, env=env, text=True)


def edit_during_a_build(project, changes):
    """Make one edit to start a build, and another once that has been announced."""
    changes.edit_source()
    changes.edit_part()
    command = [*ORCHESTRATOR, "exec", f"{CELL}-flag0", "--", "true"]
    with subprocess.Popen(
        command, cwd=project.root, env=project.env, stderr=subprocess.PIPE
    ) as run:
        run.stderr.readline()
        for _ in range(5):
            changes.edit_source()
            try:
                run.wait(0.15)
            except subprocess.TimeoutExpired:
                continue
        run.communicate()


def cases():
    for case in itertools.product(backends.BACKENDS, ("wheel", "editable")):
        yield case if case in QUICK else exhaustive(*case)


@linux_only
@pytest.mark.parametrize("backend, package", list(cases()))
def test_a_cell_sees_what_a_clean_copy_gives(project, tmp_path, backend, package):
    choose = random.Random(f"{SEED} {backend} {package}")
    backends.write(project, backend)
    keys = f'package = "{package}"\nbuild-env.CFLAGS = "-O0 -DFLAG={{flag}}"'
    project.matrix(keys, axes=f"flag = {list(FLAGS)}")
    for name in ("common/inside.txt", "../outside.txt", "src/pkg/part_a.txt", "tests/test_a.py"):
        project.write(name, "0")
    project.commit()
    project.write(".gitignore", "__pycache__/\n*.so\n*.egg-info\nbuild/\n")
    if backend == "cython":
        project.write("native/.gitignore", "fast.c")
    changes, oracle = (
        Changes(project, backend, choose),
        Oracle(project, tmp_path / "clean", package),
    )
    changes.tag()
    kinds = [name for name in vars(Changes) if name[0] != "_"]
    story = []
    for step in range(STEPS + 1):
        for kind in choose.choices([*kinds, "during"], k=3 * bool(step)):
            story.append(kind)
            edit_during_a_build(project, changes) if kind == "during" else getattr(changes, kind)()
        # The first step builds for both cells, so that each has something to keep wrongly.
        for flag in [choose.choice(FLAGS)] if step else FLAGS:
            story.append(flag)
            before = state_of(project.root)
            probe = ["exec", f"{CELL}-flag{flag}", "--", "python", "-B", "-c", backends.PROBE]
            seen = project.cli(*probe)
            if (backend, package) == ("cython", "editable") and seen.code == 3:
                assert 'set package = "wheel"' in seen.stderr  # the cells would share their C
                (project.root / "native/fast.c").unlink()
                seen = project.cli(*probe)
            seen.expect(0)
            assert package == "editable" or state_of(project.root) == before, story
            assert not step or seen.stdout == oracle(flag), story
