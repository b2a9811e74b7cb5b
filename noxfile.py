"""The matrices of matrices/, and this project's own checks."""

import sys

import nox

import orchestrator
from orchestrator.environments.uv.tools import uv_path
from orchestrator.machine.host import available_cpus

nox.options.default_venv_backend = "uv|virtualenv"
nox.options.reuse_venv = "yes"
PYPROJECT = nox.project.load_toml("pyproject.toml")
# One more than there are CPUs, since many tests wait for a process.
PYTEST = ["pytest", "-n", str(available_cpus() + 1), "--dist", "worksteal"]

orchestrator.register()


def install(session, *groups):
    wanted = nox.project.dependency_groups(PYPROJECT, *groups)
    session.install("--editable", ".", *wanted, env={"UV_COMPILE_BYTECODE": "1"})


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
    options = ["--real-gpu", "-rA", "-n", "auto", "--maxprocesses", "12", "--dist", "worksteal"]
    session.run(*python, "python", "-m", "pytest", *tests, *options, *session.posargs)


@nox.session(python=False, default=False)
def bench(session):
    """Measure against the peers. `nox -s bench -- --help` lists the benchmarks."""
    session.run(sys.executable, "-m", "benchmarks", *session.posargs)
