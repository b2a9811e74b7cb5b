"""Tell the suite's code from the library's, and both from Python's and pytest's."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Iterable
from importlib import metadata
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from types import FrameType

import pytest

from ...protocol.trials import Zone, label
from ..compat.pytest_internals import conftests_of

_TOOLS = sys.stdlib_module_names | {"_orchestrator", "_pytest", "pluggy", "pytest"}
# A helper that is taken for the library costs a finding too many, and never one too few.
_FOLDERS = ("test", "tests", "testing")


class Zones:
    """The suite is the test modules, the conftest files, and the folders of tests around them.

    The library is what the project installed from its own sources, or all else if that is nothing.
    """

    def __init__(self, config: pytest.Config, modules: Iterable[Path], root: str) -> None:
        self.label = functools.cache(lambda path: label(path, root))
        self._suite = {*modules, *map(Path, conftests_of(config))}
        self._tests: set[int] = set()  # the code of those that a library's class provides
        self._folders = {
            next((folder for folder in module.parents if folder.name.lower() in _FOLDERS), None)
            for module in self._suite
        } - {Path(root), *Path(root).parents}
        self._own_packages: set[str] = set()
        for distribution in metadata.distributions():
            if '"file:' in (distribution.read_text("direct_url.json") or ""):
                record = (distribution.read_text("RECORD") or "").splitlines()
                self._own_packages |= {line.partition("/")[0].partition(".")[0] for line in record}
        self._of_file = functools.cache(self._zone_of)
        # Asking now also saves each fork the work.
        library = [name for name in sys.modules.copy() if self.of_module(name) == "library"]
        self.has_native_code = any(
            _file_of(name).endswith((*EXTENSION_SUFFIXES,)) for name in library
        )

    def _zone_of(self, module: str, file: str) -> Zone | None:
        path, package = Path(file), module.partition(".")[0]
        if path in self._suite:
            return "suite"
        if package in _TOOLS:
            return None
        # A subpackage such as numpy.testing may be there for the library's users.
        offered = () if package in _FOLDERS else set(module.split(".")[1:]) - {"tests"}
        if any(folder in self._folders and folder.name not in offered for folder in path.parents):
            return "suite"
        is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
        is_foreign = is_installed and self._own_packages and package not in self._own_packages
        return None if is_foreign else "library"

    def add_test(self, item: pytest.Function) -> None:
        self._tests.add(id(getattr(inspect.unwrap(item.function), "__code__", None)))

    def of_frame(self, frame: FrameType) -> Zone | None:
        file = frame.f_globals.get("__file__")  # hypothesis forges the code's own
        if not isinstance(file, str) or frame.f_code.co_filename.startswith("<"):
            return None
        if id(frame.f_code) in self._tests:
            return "suite"
        return self._of_file(str(frame.f_globals.get("__name__")), file)

    def of_module(self, name: str) -> Zone | None:
        return self._of_file(name, _file_of(name))


def _file_of(module: str) -> str:
    return str(inspect.getattr_static(sys.modules.get(module), "__file__", ""))
