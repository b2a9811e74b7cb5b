"""Set contestants up, run them in alternation, and print ratios."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import sysconfig
import textwrap
import time
from pathlib import Path

from orchestrator.environments.uv.tools import uv_path

_SUFFIX = "t" if sysconfig.get_config_var("Py_GIL_DISABLED") else ""
PYTHON = "{}.{}{}".format(*sys.version_info[:2], _SUFFIX)
ORCHESTRATOR = shutil.which("orchestrator", path=sysconfig.get_path("scripts"))
NOX = shutil.which("nox", path=sysconfig.get_path("scripts"))
NOXFILE = "import orchestrator\n\norchestrator.register()\n"


class Bench:
    def __init__(self, folder, rounds):
        self.folder = folder
        self.root = folder / "project"
        self.root.mkdir()
        self.rounds = rounds

    def write(self, name, text):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))

    def matrix(self, text="", axes="", name="m"):
        axes = f'[axes]\npython = "{PYTHON}"\n{axes}\n'
        self.write(f"matrices/{name}.toml", f"{textwrap.dedent(text)}\n{axes}")

    def small_tests(self, folder, modules, each=100):
        body = "".join(f"def test_{n}():\n    assert {n} + 1 == {n + 1}\n\n" for n in range(each))
        for module in range(modules):
            self.write(f"{folder}/test_{Path(folder).name}_{module}.py", body)

    def install(self, name, *requirements):
        """An environment with just these, compiled as ours are. Returns its scripts' folder."""
        home = self.folder / name
        self.call([uv_path(), "venv", "--python", sys.executable, home])
        self.call(
            [uv_path(), "pip", "install", "--compile-bytecode", "--python", home, *requirements]
        )
        return home / ("Scripts" if os.name == "nt" else "bin")

    def call(self, command, expect=0, cwd=None):
        """Run a command to its end. With `expect=None`, tests may pass or fail."""
        env = {
            k: v for k, v in os.environ.items() if k not in ("VIRTUAL_ENV", "NOX_CURRENT_SESSION")
        }
        env["PATH"] += os.pathsep + os.path.dirname(uv_path())
        done = subprocess.run(
            command, cwd=cwd or self.root, env=env, capture_output=True, text=True
        )
        if done.returncode not in ((0, 1) if expect is None else (expect,)):
            output = done.stdout[-3000:] + done.stderr[-3000:]
            sys.exit(f"{command} exited with {done.returncode}\n{output}")
        return done

    def record(self, out="out"):
        return json.loads((self.root / out / "report.json").read_text())

    def expect_passes(self, count, out="out"):
        self.expect_outcomes("passed", count, out)

    def expect_outcomes(self, outcome, count, out):
        tests = [test for cell in self.record(out)["cells"] for test in cell["tests"]]
        assert [test["outcome"] for test in tests] == [outcome] * count

    def race(self, contestants, rounds, *, before=lambda name: None, warm_up=True, expect=0):
        """Seconds of each whole process, by contestant. The order turns from round to round."""
        names = list(contestants)
        seconds = {name: [] for name in names}
        self.processor_seconds = {name: [] for name in names}  # with their children's
        for number in range(-warm_up, self.rounds or rounds):
            turn = max(number, 0) % len(names)
            for name in names[turn:] + names[:turn]:
                before(name)
                start, used = time.perf_counter(), sum(os.times()[2:4])
                self.call(contestants[name], expect)
                if number >= 0:
                    seconds[name].append(time.perf_counter() - start)
                    self.processor_seconds[name].append(sum(os.times()[2:4]) - used)
                    if seconds[name][-1] > 10:
                        print(f"    {name}: {seconds[name][-1]:.1f} s", flush=True)
        return seconds


def show_ratio(name, own, against, baseline):
    """Ratios are taken within each round, so that drift in the machine cancels."""
    ratios = [one / other for one, other in zip(own, baseline, strict=True)]
    print(
        f"  {name:<34}{statistics.median(ratios):5.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        f" of {against}; {statistics.median(own):.3g} s"
        f" against {statistics.median(baseline):.3g} s,"
        f" {len(ratios)} rounds",
        flush=True,
    )


def show_all(seconds, against):
    for name, own in seconds.items():
        if name != against:
            show_ratio(name, own, against, seconds[against])


def fastest(seconds, names):
    return min(names, key=lambda name: statistics.median(seconds[name]))
