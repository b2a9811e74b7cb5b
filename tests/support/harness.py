"""Drive the real command on a temporary project."""

import json
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import textwrap
import time
import xml.etree.ElementTree as ElementTree
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).resolve().parents[2]
WINDOWS = os.name == "nt"
_SUFFIX = "t" if sysconfig.get_config_var("Py_GIL_DISABLED") else ""
PYTHON = "{}.{}{}".format(*sys.version_info[:2], _SUFFIX)
CELL = f"m-py{PYTHON}"
FREE_THREADED = "3.14t"
ORCHESTRATOR = [sys.executable, "-m", "orchestrator"]
NOX = [sys.executable, "-m", "nox"]
NOXFILE = "import orchestrator\n\norchestrator.register()\n"
BUILDING = ": building its environment"  # not the line of a slow run, which is "still building"
PASSING = "def test_ok():\n    assert True\n"

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and processes")
windows_only = pytest.mark.skipif(not WINDOWS, reason="needs Windows")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")

_NOT_INHERITED = ("PYTEST_", "GITHUB_", "NOX", "CUDA_VISIBLE", "COV_CORE", "COVERAGE_")
_NOT_INHERITED += ("PYTHONDONTWRITEBYTECODE", "PYTHONHASHSEED", "FORCE_COLOR")

_PRESS_CTRL_C = """
import ctypes, sys
kernel = ctypes.windll.kernel32
kernel.FreeConsole()
assert kernel.AttachConsole(int(sys.argv[1]))
kernel.SetConsoleCtrlHandler(None, True)
assert kernel.GenerateConsoleCtrlEvent(0, 0)
"""


def exhaustive(*values, **options):
    """A case that runs only with `-m exhaustive`."""
    return pytest.param(*values, marks=pytest.mark.exhaustive, **options)


def interrupt(process):
    """Ctrl-C for a run from `Project.start`. On Windows all processes of its console get it."""
    if WINDOWS:
        subprocess.run([sys.executable, "-c", _PRESS_CTRL_C, str(process.pid)], check=True)
    else:
        process.send_signal(signal.SIGINT)


def wait_for(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return value


def most_at_once(workers):
    return max(
        sum(other["started"] <= one["started"] < other["ended"] for other in workers)
        for one in workers
    )


class Result:
    """A finished command, and the reports in its `out` folder."""

    def __init__(self, done, out=None):
        self.code, self.stdout, self.stderr = done.returncode, done.stdout, done.stderr
        self.out = out

    def expect(self, code):
        __tracebackhide__ = True
        assert self.code == code, f"exit code {self.code}\n{self.stdout}\n{self.stderr}"
        assert f'{Path("orchestrator/cli/main.py")}", line' not in self.stderr, self.stderr
        return self

    @property
    def record(self):
        return json.loads((self.out / "report.json").read_text(encoding="utf-8"))

    @property
    def cell(self):
        [cell] = self.record["cells"]
        return cell

    @property
    def tests(self):
        """The only cell's entries by their short names: what follows the file, else the file."""
        entries = self.cell["tests"]
        tests = {test["id"].partition("::")[2] or test["id"]: test for test in entries}
        assert len(tests) == len(entries), "short names are ambiguous here"
        return tests

    @property
    def outcomes(self):
        return {name: test["outcome"] for name, test in self.tests.items()}

    @property
    def problems(self):
        return "\n".join(problem["message"] for problem in self.cell.get("problems", []))

    @property
    def junit(self):
        return ElementTree.parse(self.out / "junit.xml").getroot()


class Project:
    def __init__(self, root, env):
        self.root = root
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(_NOT_INHERITED)}
        # Most environments here run one test, which imports little of what would be compiled.
        self.env = {**inherited, "PYTHONIOENCODING": "utf-8", "UV_COMPILE_BYTECODE": "0", **env}
        self._runs = 0
        root.mkdir(parents=True, exist_ok=True)

    def write(self, name, text=""):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text), encoding="utf-8", newline="\n")
        return path

    def matrix(self, text="", python=PYTHON, name="m", axes=""):
        """A matrix of `text`, followed by a python axis and any more `axes`."""
        axes = f"[axes]\npython = {json.dumps(python)}\n{axes}\n"
        return self.write(f"matrices/{name}.toml", f"{textwrap.dedent(text)}\n{axes}")

    def _options(self, env, cwd):
        return {
            "cwd": cwd or self.root,
            "env": {**self.env, **(env or {})},
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
            "encoding": "utf-8",
            "errors": "replace",
        }

    def call(self, *command, env=None, cwd=None, out=None):
        words = [str(word) for word in command]
        return Result(subprocess.run(words, timeout=500, **self._options(env, cwd)), out)

    def cli(self, *args, **options):
        return self.call(*ORCHESTRATOR, *args, **options)

    def nox(self, *args, **options):
        return self.call(*NOX, *args, **options)

    def new_out(self):
        self._runs += 1
        return self.root.with_name(f"{self.root.name}-out{self._runs}")

    def reporting(self, command, *args, **options):
        """A command that takes --out, with a new folder for it."""
        out = self.new_out()
        return self.cli(command, "--out", out, *args, out=out, **options)

    def run(self, *args, **options):
        return self.reporting("run", *args, **options)

    def start(self, *args, env=None, command="run"):
        """Start a run, and return its process and its folder."""
        out = self.new_out()
        words = [*ORCHESTRATOR, command, "--out", str(out), *args]
        own_console = subprocess.CREATE_NO_WINDOW if WINDOWS else 0
        return subprocess.Popen(words, creationflags=own_console, **self._options(env, None)), out

    def finish(self, process, out):
        stdout, stderr = process.communicate(timeout=300)
        return Result(subprocess.CompletedProcess([], process.returncode, stdout, stderr), out)

    def git(self, *args):
        if WINDOWS and not shutil.which("git"):
            pytest.skip("needs git")
        settings = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        return self.call("git", *settings, *args).expect(0).stdout.strip()

    def commit(self):
        self.write(".gitignore", "__pycache__/\n.pytest_cache/\n")
        self.git("init", "-q")
        self.git("add", "-A")
        self.git("commit", "-qm", "a state to test")

    def clone(self, name):
        other = Project(self.root.with_name(name), self.env)
        self.git("clone", "-q", self.root, other.root)
        return other
