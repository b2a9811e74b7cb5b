"""Measure the cell from the inside, and check that it is what its name says."""

from __future__ import annotations

import contextlib
import glob
import importlib.metadata
import json
import os
import re
import sys
import sysconfig
import time
from collections.abc import Iterator
from importlib.machinery import EXTENSION_SUFFIXES, ExtensionFileLoader, ModuleSpec
from typing import Any

from ...protocol.messages import OWNER, Facts
from ..cuda import driver
from ..gauges import mapped_files
from ..link import Link

_LIBRARY = re.compile(r"/(lib(?:cu(?!rl|ps|rses)|nv(?!idia)|nccl)[\w-]*\.so(?:\.\d+)*)$")
# The other libraries number their releases apart from the toolkit's.
_TOOLKIT_MAJOR = re.compile(
    r"lib(?:cudart|nvrtc|nvJitLink|nvfatbin|cublas|cublasLt|cupti)(?:-\w+)?\.so\.(\d+)"
)
_IF_SHADOWED = (
    'Run the installed tests with pytest-args = ["--pyargs"] and the package\'s name in `tests`, '
    'move the package to src/, or set package = "editable".'
)


def gil_is_on() -> bool:
    return bool(getattr(sys, "_is_gil_enabled", lambda: True)())


def _bindings_version() -> str | None:
    if imported := getattr(sys.modules.get("cuda.bindings"), "__version__", None):
        return str(imported)
    try:
        return importlib.metadata.version("cuda-bindings")
    except importlib.metadata.PackageNotFoundError:
        return None


def _cuda_facts() -> Facts:
    """Read the driver, the GPU and, on Linux, the CUDA libraries of this process."""
    facts: Facts = {}
    if cuda := driver.initialised():
        with contextlib.suppress(Exception):
            facts["driver_cuda"] = cuda.version()
            for device in cuda.active_devices()[:1]:
                facts["gpu"] = cuda.device_name(device)
    paths = sorted(mapped_files())
    if libraries := {found[1]: path for path in paths if (found := _LIBRARY.search(path))}:
        facts["libraries"] = libraries
    return facts


class CellCheck:
    """Reports the interpreter, the GIL and the CUDA libraries, and objects to the wrong ones."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._worker = link.config
        self._gil_was_on = gil_is_on()
        self._gil_culprit: str | None = None
        self._libraries_read_at = 0.0
        self._bindings_were_imported = False
        self._folders_warned_of: set[str] = set()
        if not self._gil_was_on:
            self._watch_extension_modules()

    def is_the_named_cell(self) -> bool:
        version = sys.version.split()[0]
        free_threaded = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
        self._report(
            {"python": version, "free_threaded": free_threaded, "gil_enabled": gil_is_on()}
        )
        number, wants_free = self._worker["python"], self._worker["free_threaded"]
        if list(sys.version_info[: len(number)]) != number or wants_free != free_threaded:
            named = ".".join(map(str, number)) + ("t" if wants_free else "")
            build = "free-threaded" if free_threaded else "with the GIL"
            return self._mismatch(f"Python is {version} {build}, not {named}: {sys.executable}")
        if self._gil_was_on and self._worker["gil_must_stay_off"]:
            return self._mismatch("the GIL was on at start: see PYTHON_GIL and the .pth files")
        return self._has_the_named_bindings()

    def _has_the_named_bindings(self) -> bool:
        version, major = _bindings_version(), self._worker["cuda_major"]
        self._report({"cuda_bindings": version})
        if major is None or (version or "").split(".")[0] == str(major):
            return True
        if version is None and not self._worker["has_bindings"]:
            return True
        found = f"cuda-bindings is {version}" if version else "cuda-bindings is not installed"
        return self._mismatch(f"{found}, in a CUDA {major} cell: see `deps` and `bindings`")

    def _report(self, facts: Facts) -> None:
        self._link.emit({"e": "facts", "facts": facts})

    def _mismatch(self, message: str) -> bool:
        self._link.emit({"e": "abort", "kind": "failed", "message": message, "details": ""})
        return False

    def _watch_extension_modules(self) -> None:
        """Note which extension turns the GIL on. Filters can drop Python's own warning."""
        create_module = ExtensionFileLoader.create_module

        def watched(loader: ExtensionFileLoader, spec: ModuleSpec) -> Any:
            was_on = gil_is_on()
            try:
                return create_module(loader, spec)
            finally:
                if not was_on and gil_is_on():
                    self._gil_culprit = spec.name

        ExtensionFileLoader.create_module = watched  # type: ignore[method-assign,assignment]

    def check_gil(self, during: str) -> None:
        if self._gil_was_on or not gil_is_on():
            return
        time.sleep(0.05)  # it is on for a moment whenever another thread loads an extension
        if not gil_is_on():
            return
        self._gil_was_on = True
        self._report({"gil_enabled": True})
        culprit = f"importing {self._gil_culprit}" if self._gil_culprit else "something"
        message = f"{culprit} turned the GIL on"
        if self._worker["gil_must_stay_off"]:
            advice = 'Have the extension declare Py_mod_gil, or set gil = "force-off" or "allow".'
            self._link.problem(message, f"This happened during {during}. {advice}")
        else:
            self._link.notice(message)

    def note_cuda(self, *, last: bool = False) -> None:
        """Report what CUDA ran on, but not after every test: reading the memory map is slow."""
        has_bindings = "cuda.bindings" in sys.modules
        if has_bindings and not self._bindings_were_imported:
            self._bindings_were_imported = True
            self._has_the_named_bindings()
        major = self._worker["cuda_major"]
        if not (has_bindings or major or driver.loaded()):
            return
        if not last and time.monotonic() - self._libraries_read_at < 1:
            return
        self._libraries_read_at = time.monotonic()
        if facts := _cuda_facts():
            self._report(facts)
        for name, path in facts.get("libraries", {}).items():
            found, folder = _TOOLKIT_MAJOR.match(name), path.rpartition("/")[0]
            loaded_major = int(found[1]) if found else major
            if major and loaded_major != major and folder not in self._folders_warned_of:
                self._folders_warned_of.add(folder)
                advice = f"name packages that are built for CUDA {major} in `deps`"
                if has_bindings and "site-packages" not in path:
                    advice = 'add "cuda-bindings[all]" to `deps` to install its own libraries'
                self._link.notice(
                    f"this CUDA {major} cell loaded {path}, which is CUDA {loaded_major}; {advice}"
                )


def _files_of_local_wheels(site: str) -> Iterator[str]:
    for origin in glob.glob(os.path.join(glob.escape(site), "*.dist-info", "direct_url.json")):
        with open(origin, encoding="utf-8") as file:
            source = json.load(file)
        if source["url"].startswith("file:") and not source.get("dir_info", {}).get("editable"):
            with open(os.path.join(os.path.dirname(origin), "RECORD"), encoding="utf-8") as record:
                yield from (line.partition(",")[0] for line in record)


def report_shadowed(link: Link) -> None:
    """Report modules that came from a source tree and not the wheel. A library makes the cell red.

    pytest puts the folder above a test's package first on the path, so a flat layout's tree wins.
    """
    if not os.path.exists(os.path.join(sys.prefix, OWNER)):
        return  # the environment is the user's own, and so is the choice of what it imports
    site = sysconfig.get_path("platlib")
    for path in _files_of_local_wheels(site):
        name = path.partition(".")[0].removesuffix("/__init__").replace("/", ".")
        is_library = path.endswith(tuple(EXTENSION_SUFFIXES))
        is_at_the_top = path.endswith(".py") and "." not in name and name not in ("test", "tests")
        if not (is_library or is_at_the_top):
            continue
        loaded = getattr(sys.modules.get(name), "__file__", None)
        if not loaded or os.path.realpath(loaded).startswith(os.path.realpath(site) + os.sep):
            continue
        message = f"the tests imported {name} from {loaded}, not from the cell's wheel"
        if is_library:
            link.problem(message, _IF_SHADOWED)
            return
        link.notice(f"{message}. {_IF_SHADOWED}")
