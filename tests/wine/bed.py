"""A Wine prefix with Windows CPython and a copy of this checkout.

Everything that makes up for a gap in Wine is here, and none of it is in the product.
"""

import asyncio
import contextlib
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from functools import partial
from pathlib import Path

import rattler
from rattler.index import index_fs
from rattler.package_streaming import download_to_path

from orchestrator.environments.uv.tools import uv_path

REPOSITORY = Path(__file__).resolve().parents[2]
HOST_PYTHON = r"C:\host\Scripts\python.exe"
PACKAGES = "wine wine64 binutils-mingw-w64-x86-64"
# Folders on drive C, and what conda-forge puts in each.
PYTHONS = {"python312": "python 3.12.* *_cpython", "python314t": "python 3.14.* *_cp314t"}
TO_FETCH = "python 3.13.* *_cp313t"  # all that the bed's copy of conda-forge holds

_ASSEMBLER, _LINKER = "x86_64-w64-mingw32-as", "x86_64-w64-mingw32-ld"
_DISABLED = (
    "mscoree",  # Wine would offer to download Mono
    "mshtml",  # and Gecko
    "winemenubuilder.exe",  # it would write to the user's desktop menus
    "winedbg.exe",  # it would hold a crashed process
    "mountmgr.sys",  # each `stat` would wait for it
    "_wmi.pyd",  # Wine 8 aborts in it, and `platform` does without
    "_wmi.cp313t-win_amd64.pyd",
    "_wmi.cp314t-win_amd64.pyd",
)
# Wine 8 lacks CopyFile2, which `shutil` does without, and what `os.getppid` calls.
_SITE_CUSTOMIZE = """\
import _winapi, os
del _winapi.CopyFile2
os.getppid = lambda: __import__("psutil").Process().ppid()
"""
_OF_THIS_SYSTEM = ("VIRTUAL_ENV", "SHELL", "DISPLAY", "WAYLAND_DISPLAY", "PIP_FIND_LINKS", "TMPDIR")


class Bed:
    """Takes a folder to keep the prefix in, and runs Windows programs there."""

    def __init__(self, folder):
        self.prefix = folder / "prefix"
        self.drive_c = self.prefix / "drive_c"
        self._drive_d = folder / "drive_d"
        self._stamps = folder / "stamps"
        self.checkout = self.drive_c / "checkout"
        self.env = {
            **{k: v for k, v in os.environ.items() if k not in _OF_THIS_SYSTEM},
            "WINEPREFIX": str(self.prefix),
            "WINEDEBUG": os.environ.get("WINEDEBUG", "-all"),
            # Microsoft's C runtime comes with conda-forge's Python. Wine's own sets too few errnos.
            "WINEDLLOVERRIDES": ",".join(_DISABLED) + "=d;ucrtbase=n,b",
            "WINEPATH": r"C:\host\Scripts;C:\python314t",
            "ORCHESTRATOR_CONDA_CHANNEL": "file:///C:/channel",
            "UV_PYTHON_INSTALL_MIRROR": "file:///C:/no-pythons-of-uv",
            "LC_ALL": "C.UTF-8",
        }
        self.env.pop("PYTHONDONTWRITEBYTECODE", None)

    @contextlib.contextmanager
    def running(self):
        """Bring the bed up to date, and end all its processes afterwards."""
        if not all(map(shutil.which, ("wine", "wineserver", _LINKER))):
            sys.exit(f"the bed needs Wine and MinGW's linker: apt-get install {PACKAGES}")
        self.prefix.mkdir(parents=True, exist_ok=True)
        try:
            # Wine's services would keep open the output of the program that first needs them.
            self._detached("wineserver", "--persistent")
            self._detached("wine", "wineboot")
            self._update()
            yield self
        finally:
            subprocess.run(["wineserver", "--kill"], env=self.env, check=False)
            subprocess.run(["wineserver", "--wait"], env=self.env, check=False)

    def _detached(self, *command):
        nowhere = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        subprocess.run(command, env=self.env, start_new_session=True, check=True, **nowhere)

    def run(self, *command):
        """In the copy of the checkout, with pipes for streams as in CI. Returns the exit code."""
        process = subprocess.Popen(
            ["wine", *command],
            cwd=self.checkout,
            env=self.env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        # A process that Wine starts by itself may keep the pipe open, so its end is not awaited.
        copying = threading.Thread(target=_copy_to_output, args=[process.stdout], daemon=True)
        copying.start()
        code = process.wait()
        copying.join(2)
        return code

    def _must_run(self, *command):
        if code := self.run(*command):
            sys.exit(f"the bed could not be built: {' '.join(command)} gave exit code {code}")

    def _update(self):
        self._copy_checkout()
        self._once("windows", "10", self._set_up_windows)
        for folder, spec in PYTHONS.items():
            self._once(folder, spec, partial(self._install_python, folder, spec))
            (self.drive_c / folder / "Lib/sitecustomize.py").write_text(_SITE_CUSTOMIZE)
        self._once("channel", TO_FETCH, self._fill_channel)
        wanted = (REPOSITORY / "pyproject.toml").read_text(encoding="utf-8")
        self._once("host", wanted, self._install_host)

    def _once(self, name, inputs, step):
        stamp, digest = self._stamps / name, hashlib.sha256(inputs.encode()).hexdigest()
        if not stamp.exists() or stamp.read_text() != digest:
            print(f"bed: setting up {name}", flush=True)
            step()
            self._stamps.mkdir(exist_ok=True)
            stamp.write_text(digest)

    def _copy_checkout(self):
        """A copy, so that the bytecode and state of Windows stay out of the checkout."""
        shutil.rmtree(self.checkout, ignore_errors=True)
        listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
        for name in subprocess.check_output(listing, cwd=REPOSITORY, text=True).split("\0"):
            if (REPOSITORY / name).is_file():
                (self.checkout / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(REPOSITORY / name, self.checkout / name)

    def _set_up_windows(self):
        self._must_run("winecfg", "-v", "win10")
        self._drive_d.mkdir(exist_ok=True)
        letter = self.prefix / "dosdevices/d:"
        letter.unlink(missing_ok=True)
        letter.symlink_to(self._drive_d)
        library = self.drive_c / "windows/system32/bcryptprimitives.dll"
        if not library.exists():
            _link_random_numbers(library)

    def _install_python(self, folder, spec):
        target, windows = self.drive_c / folder, rattler.Subdir("win-64")
        asyncio.run(rattler.install(_solve(spec), target, platform=windows, show_progress=False))

    def _fill_channel(self):
        """Behind a TLS proxy, py-rattler under Wine cannot check a certificate's revocation."""
        channel = self.drive_c / "channel"
        shutil.rmtree(channel, ignore_errors=True)

        async def fill(records):
            for record in records:
                (folder := channel / record.subdir).mkdir(parents=True, exist_ok=True)
                await download_to_path(rattler.Client(), record.url, folder / record.file_name)
            await index_fs(channel)

        asyncio.run(fill(_solve(TO_FETCH)))

    def _install_host(self):
        """The environment that runs the tests, with the checkout's copy as an editable install."""
        with tempfile.TemporaryDirectory() as folder:
            fetch = ["pip", "install", "-q", "--python-platform=windows", "--target", folder, "uv"]
            subprocess.run([uv_path(), *fetch, "--python", sys.executable], check=True)
            uv = str(next(Path(folder).rglob("uv.exe")))
            self._must_run(uv, "venv", "-q", "--clear", "--python", r"C:\python312", r"C:\host")
            install = ["pip", "install", "-q", "--python", HOST_PYTHON, "pytest-rerunfailures"]
            self._must_run(uv, *install, "--editable", ".", "--group", "test")


def _copy_to_output(pipe):
    while data := os.read(pipe.fileno(), 1 << 16):
        while data:
            data = data[os.write(1, data) :]


def _solve(spec):
    channel = os.environ.get("ORCHESTRATOR_CONDA_CHANNEL", "conda-forge")
    return asyncio.run(rattler.solve([channel], [spec], platforms=["win-64", "noarch"]))


def _link_random_numbers(library):
    """Rust programs, such as uv, take their random numbers from a DLL that Wine 8 lacks."""
    with tempfile.TemporaryDirectory() as folder:
        exports, empty = Path(folder, "exports.def"), Path(folder, "empty.o")
        exports.write_text("EXPORTS ProcessPrng=advapi32.SystemFunction036\n")
        subprocess.run([_ASSEMBLER, "-o", empty], input=b"", check=True)
        subprocess.run([_LINKER, "--dll", "--entry=0", "-o", library, empty, exports], check=True)
