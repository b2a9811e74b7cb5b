"""real compiled projects in 4 cells of one Python, run again after an edit"""

import itertools
import os
import shutil
import sys

from benchmarks.bench import NOX, ORCHESTRATOR, Bench, fastest, show_ratio
from benchmarks.sdists import unpack
from orchestrator.environments.uv import conda_forge
from orchestrator.machine.host import available_cpus

# The release, a C file, a module of quick tests, and pytest's arguments for that module.
PROJECTS = {
    "bottleneck": (
        "1.6.1",
        "bottleneck/src/reduce_template.c",
        "bottleneck/tests/list_input_test.py",
        "--pyargs bottleneck.tests.list_input_test",
    ),
    "mapbox-earcut": ("2.1.0", "src/main.cpp", *["tests/test_earcut.py"] * 2),
    "markupsafe": ("3.0.4", "src/markupsafe/_speedups.c", *["tests/test_escape.py"] * 2),
    "ujson": (
        "6.1.0",
        "src/ujson/decode.c",
        "tests/test_ujson.py",
        "tests/test_ujson.py -k test_encode_",
    ),
}
VERSIONS = ["3.7", "3.8", "3.9", "3.10"]  # of idna, so that no two cells share an environment
RUN = [ORCHESTRATOR, "run", "m", "--out", "out"]
TUNED = "tox-uv, one shared wheel"


def _configure(bench, tests):
    keys = f'package = "wheel"\ndeps = ["idna=={{idna}}"]\npytest-args = {tests.split()}\n'
    bench.matrix(f"{keys}threads = 1", axes=f"idna = {VERSIONS}")
    bench.write(
        "peer.py",
        f"""
        import nox

        @nox.session(venv_backend="uv", allow_parallel=True, reuse_venv=True)
        @nox.parametrize("idna", {VERSIONS})
        def tests(session, idna):
            session.install(".", "pytest", f"idna=={{idna}}")
            session.run("pytest", *{tests.split()})
        """,
    )
    for name, more in (("tox.ini", ""), ("tuned.ini", "package = wheel\nwheel_build_env = .pkg\n")):
        sections = (
            f"[testenv:v{number}]\n{more}deps =\n  pytest\n  idna=={version}\n"
            f"commands = pytest {tests}\n"
            for number, version in enumerate(VERSIONS)
        )
        bench.write(name, "\n".join(sections))


def _with_ccache(bench):
    """The start of a command that finds ccache, which no other contestant does."""
    if shutil.which("ccache") or shutil.which("sccache"):
        sys.exit("take ccache and sccache off PATH: this benchmark fetches its own")
    prefix, folder = bench.folder / "ccache", bench.folder / "only-ccache"
    bench.call([sys.executable, conda_forge.__file__, "ccache", prefix])
    folder.mkdir()
    (folder / "ccache").symlink_to(prefix / "bin/ccache")
    return ["env", f"PATH={os.environ['PATH']}:{folder}", f"CCACHE_DIR={bench.folder}/objects"]


def measure(bench):
    ours = {"orchestrator run": RUN, "the same with ccache": [*_with_ccache(bench), *RUN]}
    tox = bench.install("peers", "tox-uv") / "tox"
    for name in os.environ.get("BENCH_PROJECT", " ".join(PROJECTS)).split():
        (bench.folder / name).mkdir()
        _measure_project(Bench(bench.folder / name, bench.rounds), name, tox, ours)


def _measure_project(bench, name, tox, ours):
    version, source, module, tests = PROJECTS[name]
    source_tree = unpack(f"{name}=={version}", bench.folder / name)
    shutil.copytree(source_tree, bench.root, dirs_exist_ok=True)
    _configure(bench, tests)
    jobs = str(available_cpus())
    in_parallel = [tox, "run-parallel", "-e", "v0,v1,v2,v3", "-p", jobs]
    peers = {"nox with uv": [NOX, "-f", "peer.py", "-j", jobs], "tox-uv": in_parallel}
    contestants = {
        **peers,
        TUNED: [*in_parallel, "-c", "tuned.ini"],
        **ours,
    }
    # Each has a tree of its own, or one would profit from another's build folder.
    trees = {
        contestant: shutil.copytree(bench.root, bench.folder / f"tree{number}")
        for number, contestant in enumerate(contestants)
    }
    numbers = itertools.count()

    def editing(path, line):
        def edit(contestant):
            bench.root = trees[contestant]
            with (bench.root / path).open("a") as file:
                file.write(line.format(next(numbers)))

        return edit

    for what, edit, is_first in (
        ("a test", editing(module, "\nEDIT = {}\n"), True),
        ("a C file", editing(source, "\nint edit_{};\n"), False),
    ):
        seconds = bench.race(contestants, rounds=3, before=edit, warm_up=is_first)
        print(f"  {name} {version}, after an edit to {what}:")
        for peer in (*sorted(peers, key=lambda peer: peer != fastest(seconds, peers)), TUNED):
            for own in ours:
                show_ratio(own, seconds[own], peer, seconds[peer])
    for own in ours:
        bench.root = trees[own]
        assert [cell["verdict"] for cell in bench.record()["cells"]] == ["passed"] * 4
