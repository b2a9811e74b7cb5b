"""The matrices of matrices/, and this project's own checks."""

import sys
import tempfile
from pathlib import Path

import nox

import orchestrator
from orchestrator.environments.uv.tools import uv_path
from orchestrator.machine.host import available_cpus

nox.options.default_venv_backend = "uv|virtualenv"
nox.options.reuse_venv = "yes"
PYPROJECT = nox.project.load_toml("pyproject.toml")
# One more than there are CPUs, since many tests wait for a process.
PYTEST = ["pytest", "-n", str(available_cpus() + 1), "--dist", "worksteal"]
UPSTREAM = ("pytest", "pytest-run-parallel", "pytest-xdist", "nox", "uv")

orchestrator.register()


def install(session, *groups, options=()):
    wanted = nox.project.dependency_groups(PYPROJECT, *groups)
    session.install(*options, "--editable", ".", *wanted, env={"UV_COMPILE_BYTECODE": "1"})


@nox.session
def tests(session):
    """This project's own tests. They need no GPU."""
    install(session, "test")
    session.run(*PYTEST, *session.posargs)


@nox.session(default=False)
def integration(session):
    """The slower tests: real compilers, browsers, CI engines and earlier releases."""
    install(session, "test", "lint")
    session.run(*PYTEST, "tests/integration", *session.posargs)


@nox.session(default=False, venv_backend="uv", reuse_venv=False)
def upstream(session):
    """The tests on the newest releases and pre-releases of pytest, its plugins, nox and uv."""
    with tempfile.TemporaryDirectory() as folder:
        # An override replaces every bound on its package, ours and the cells' too.
        overrides = Path(folder, "overrides.txt")
        overrides.write_text("".join(f"{name}\n" for name in UPSTREAM))
        session.env["UV_OVERRIDE"] = session.env["UPSTREAM_PINS"] = str(overrides)
        install(session, "test", options=["--prerelease=allow"])
        if installed := session.run("uv", "pip", "freeze", "--quiet", silent=True):
            # The cells that the tests make inherit the variable, and get just these versions.
            pins = [pin for pin in installed.split() if pin.partition("==")[0] in UPSTREAM]
            overrides.write_text("\n".join(pins))
            session.log(" ".join(pins))
        # Variants for pytest 8.4 have that number in their ids.
        session.run(*PYTEST, "-m", "not older_tools", "-k", "not 8.4", *session.posargs)


@nox.session(default=False)
def corpus(session):
    """Compare real suites from PyPI with plain pytest. `-- -k NAME` picks one."""
    install(session, "test")
    session.install("xmlschema")
    session.run("pytest", "tests/corpus", "--capture=no", *session.posargs)


@nox.session(python=False, default=False)
def windows(session):
    """The command tests on Windows CPython, under Wine. `-- --short` runs the few that CI does."""
    session.run(sys.executable, "tests/wine", *session.posargs)


@nox.session
def lint(session):
    """ruff, strict mypy and the import contracts."""
    install(session, "test", "lint")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    for system in ("linux", "win32", "darwin"):
        session.run("mypy", "--platform", system)
    session.run("lint-imports", "--no-cache")


@nox.session(python=False, default=False)
def faults(session):
    """Provoke CUDA faults on a real GPU, and check what is made of them."""
    # On top of nox's own environment, so that a host with no network needs only pytest's wheels.
    python = [uv_path(), "run", "--no-project", "--python", sys.executable]
    python += ["--with", "pytest-xdist"]
    tests = ["tests/command/test_cuda_faults.py", "tests/command/test_cuda_libraries.py"]
    options = ["--real-gpu", "-m", "", "-rA", "-n", "auto", "--maxprocesses=12", "--dist=worksteal"]
    session.run(*python, "python", "-m", "pytest", *tests, *options, *session.posargs)


@nox.session(python=False, default=False)
def bench(session):
    """Measure against the peers. `nox -s bench -- --help` lists the benchmarks."""
    session.run(sys.executable, "-m", "benchmarks", *session.posargs)
