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


class Zones:
    """The suite is the test modules, the conftest files, and what no package owns beside them.

    The library is what the project installed from its own sources, or all else if that is nothing.
    """

    def __init__(self, config: pytest.Config, modules: Iterable[Path], root: str) -> None:
        self.label = functools.cache(lambda path: label(path, root))
        self._suite = {*modules, *map(Path, conftests_of(config))}
        given = (config.invocation_params.dir / argument for argument in config.args)
        folders = {*(module.parent for module in modules), *given}
        self._folders = folders - {Path(root), config.rootpath}
        self._packages: set[str] = set()
        self._own_packages: set[str] = set()
        for distribution in metadata.distributions():
            record = (distribution.read_text("RECORD") or "").splitlines()
            names = {line.partition("/")[0].partition(".")[0] for line in record}
            names.add(str(distribution.name).lower().replace("-", "_"))  # of an editable install
            self._packages |= names
            if '"file:' in (distribution.read_text("direct_url.json") or ""):
                self._own_packages |= names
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
        if package not in self._packages and not self._folders.isdisjoint(path.parents):
            return "suite"
        is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
        is_foreign = is_installed and self._own_packages and package not in self._own_packages
        return None if is_foreign else "library"

    def of_frame(self, frame: FrameType) -> Zone | None:
        file = frame.f_globals.get("__file__")  # hypothesis forges the code's own
        if not isinstance(file, str) or frame.f_code.co_filename.startswith("<"):
            return None
        return self._of_file(str(frame.f_globals.get("__name__")), file)

    def of_module(self, name: str) -> Zone | None:
        return self._of_file(name, _file_of(name))


def _file_of(module: str) -> str:
    return str(inspect.getattr_static(sys.modules.get(module), "__file__", ""))
