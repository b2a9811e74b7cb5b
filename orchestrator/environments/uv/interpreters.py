"""Find an interpreter, or fetch one. Names and paths lie, so each is asked what it is."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from orchestrator.environments.spec.recipe import locate
from orchestrator.environments.spec.uv_settings import what_forbids_downloads
from orchestrator.environments.uv.tools import Tools
from orchestrator.errors import CannotRun
from orchestrator.machine import host
from orchestrator.matrix.axes import PythonVersion

_DESCRIBE_YOURSELF = (
    "import json, sys, sysconfig; print(json.dumps([sys.implementation.name, "
    "getattr(sys, '_base_executable', sys.executable), '%d.%d.%d' % sys.version_info[:3], "
    "bool(sysconfig.get_config_var('Py_GIL_DISABLED'))]))"
)
_COMPLETE = ".complete"


class Interpreter(NamedTuple):
    """A CPython on this machine, as it describes itself."""

    executable: str
    version: str
    free_threaded: bool

    @property
    def python(self) -> PythonVersion:
        return PythonVersion.parse(self.version)._replace(free_threaded=self.free_threaded)

    def serves(self, request: str) -> bool:
        return PythonVersion.parse(request) in (self.python, self.python.series)


def cache_folder() -> Path:
    import platformdirs

    named = os.environ.get("ORCHESTRATOR_CACHE")
    return Path(named or platformdirs.user_cache_dir("nox-orchestrator")).absolute() / "pythons"


def ask(executable: str | Path) -> Interpreter | None:
    """Have a program describe itself. Return None unless it runs as CPython."""
    try:
        command = [str(executable), "-I", "-S", "-c", _DESCRIBE_YOURSELF]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=30)
        implementation, *described = json.loads(done.stdout)
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return None
    return Interpreter(*described) if implementation == "cpython" else None


def _executable_in(prefix: Path) -> Path:
    return prefix / ("python.exe" if os.name == "nt" else "bin/python")


def _candidates(request: str, tools: Tools) -> Iterator[str | Path]:
    """Yield the programs that may serve the request, the quickest to find first."""
    python = PythonVersion.parse(request)
    minor, suffix = python.series.number, python.suffix
    if minor == "{}.{}".format(*sys.version_info):
        yield sys.executable
    for folder in os.get_exec_path():
        for name in dict.fromkeys((f"python{minor}{suffix}", f"python{minor}")):
            if found := shutil.which(name, path=folder):
                yield found
    for mark in sorted(cache_folder().glob(f"{minor}*/{_COMPLETE}")):
        yield _executable_in(mark.parent)
    pyenv = Path(os.environ.get("PYENV_ROOT") or os.path.expanduser("~/.pyenv"))
    yield from map(_executable_in, sorted(pyenv.glob(f"versions/{minor}.*"), reverse=True))
    with contextlib.suppress(CannotRun):
        find = ["python", "find", "--system", "--no-project", "--no-python-downloads"]
        yield tools.uv([*find, _uv_request(request)], "find Python").strip()


def _uv_request(request: str) -> str:
    python = PythonVersion.parse(request)
    return f"{request}+gil" if python.has_two_builds and not python.free_threaded else request


def find(request: str, tools: Tools) -> Interpreter | None:
    found = map(ask, _candidates(request, tools))
    return next((python for python in found if python and python.serves(request)), None)


def why_no_download(tools: Tools) -> str | None:
    if not tools.may_download_python:
        return "--download-python never"
    return what_forbids_downloads(tools.root)


def _named(interpreter: str, request: str, root: Path) -> Interpreter:
    if not (path := locate(interpreter, root)):
        raise CannotRun(f"interpreter: {interpreter} is not here; install it, or correct the key")
    if not (found := ask(path)):
        raise CannotRun(f"interpreter: {interpreter} does not run as CPython; correct the key")
    if not found.serves(request):
        raise CannotRun(
            f"interpreter: {interpreter} is Python {found.python}, in a cell for {request}; "
            "change it or `python`"
        )
    return found


def obtain(request: str, tools: Tools, interpreter: str | None = None) -> Interpreter:
    """Find or fetch a Python for the request, or check the one that `interpreter` names."""
    if interpreter:
        return _named(interpreter, request, tools.root)
    if found := find(request, tools):
        return found
    if forbidden_by := why_no_download(tools):
        raise CannotRun(
            f"Python {request} is not installed and {forbidden_by} forbids a download; "
            f"put python{request} on PATH"
        )
    failures = []
    for fetch in (_from_conda_forge, _from_uv):
        try:
            fetch(request, tools)
        except CannotRun as error:
            failures.append(str(error))
        if found := find(request, tools):
            return found
    raise CannotRun(
        f"Python {request} is not installed and could not be fetched; put python{request} on PATH",
        *failures,
    )


def _from_conda_forge(request: str, tools: Tools) -> None:
    from filelock import FileLock

    # A cluster's machines of several kinds share one home folder.
    prefix = cache_folder() / "-".join([request, *host.platform().values()])
    prefix.parent.mkdir(parents=True, exist_ok=True)
    python = PythonVersion.parse(request)
    build = python.abi_tag if python.has_two_builds else "cpython"
    with FileLock(f"{prefix}.lock"):
        if (prefix / _COMPLETE).exists() and ask(_executable_in(prefix)):
            return
        tools.say(f"fetching Python {request} from conda-forge")
        shutil.rmtree(prefix, ignore_errors=True)
        script = Path(__file__).with_name("conda_forge.py")
        spec = f"python {python.number}.* *_{build}"
        tools.run([sys.executable, script, spec, prefix], "fetch it from conda-forge")
        (prefix / _COMPLETE).touch()


def _from_uv(request: str, tools: Tools) -> None:
    tools.say(f"fetching Python {request} with uv")
    tools.uv(["python", "install", "--no-bin", _uv_request(request)], "fetch it with uv")
