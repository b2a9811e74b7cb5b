"""Small real packages for tests to install."""

import contextlib
import functools
import http.server
import json
import threading
import zipfile
from pathlib import Path


def wheel(folder, name, version, source="", requires=(), tag="py3-none-any"):
    folder.mkdir(parents=True, exist_ok=True)
    info = f"{name}-{version}.dist-info"
    needs = "".join(f"Requires-Dist: {one}\n" for one in requires)
    contents = {
        f"{name}.py": f"VERSION = {version!r}\n{source}",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}",
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
    }
    contents[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in (*contents, f"{info}/RECORD"))
    path = folder / f"{name}-{version}-{tag}.whl"
    with zipfile.ZipFile(path, "w") as archive:
        for member, text in contents.items():
            archive.writestr(member, text)
    return path


def pyproject(name, backend="flit_core", more=""):
    module = {"flit_core": "flit_core.buildapi", "setuptools": "setuptools.build_meta"}[backend]
    return (
        f'[build-system]\nrequires = ["{backend}"]\nbuild-backend = "{module}"\n'
        f'[project]\nname = "{name}"\nversion = "1"\ndescription = ""\n{more}'
    )


def compiled(folder, name, dependencies=()):
    """A project for tiny_backend.py. Its `value()` adds up the numbers in all its sources."""
    contents = {
        "pyproject.toml": (
            '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
            f'[project]\nname = "{name}"\nversion = "1"\n'
            f"dependencies = {json.dumps(list(dependencies))}\n"
        ),
        "backend.py": Path(__file__).with_name("tiny_backend.py").read_text(),
        "native/main.c": (
            '#include "part.hxx"\n#ifndef FLAG\n#define FLAG 0\n#endif\nextern int table;\n'
            'int value(void) { return FLAG + PART + table +\n#include "own.inl"\n; }\n'
        ),
        "native/part.hxx": "#define PART 0\n",
        "native/own.inl": "0",
        "native/table.txt": "0",
        f"src/{name}/__init__.py": (
            "import ctypes, os\nfrom . import plain\n"
            "def value():\n"
            "    library = ctypes.CDLL(os.path.join(__path__[0], 'native.so'))\n"
            "    return library.value() + plain.NUMBER\n"
        ),
        f"src/{name}/plain.py": "NUMBER = 0\n",
    }
    for path, text in contents.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text)


def state_of(folder):
    """Each file and link with its mode and dates, but for git's, ours and Python's own."""
    skipped = {".git", ".orchestrator", "__pycache__", ".pytest_cache"}
    paths = (path for path in folder.rglob("*") if skipped.isdisjoint(path.parts))
    statuses = {path: path.lstat() for path in paths if path.is_symlink() or path.is_file()}
    return {path: (s.st_mode, s.st_mtime_ns, s.st_ctime_ns) for path, s in statuses.items()}


@contextlib.contextmanager
def serving(folder):
    """Gives the folder's URL. Answers may be cached for an hour, as a real host's are."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def end_headers(self):
            self.send_header("Cache-Control", "max-age=3600")
            super().end_headers()

    handler = functools.partial(Handler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
