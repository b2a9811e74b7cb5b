"""Import a late module in the directory, and with the variables, that pytest started with."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from os import environ

from ...protocol.unpatched import Real


def _set_variables(wanted: Mapping[str, str]) -> None:
    for name in environ.keys() - wanted.keys():
        del environ[name]
    environ.update({name: value for name, value in wanted.items() if environ.get(name) != value})


class ImportState:
    """The directory and the variables that a module is imported with."""

    def __init__(self) -> None:
        self.remember()

    def remember(self) -> None:
        self._directory, self._variables = Real.getcwd(), dict(environ)

    @contextlib.contextmanager
    def as_before_any_test(self) -> Iterator[None]:
        """Restore that state for an import. What the import changes lasts, as under pytest."""
        try:
            directory = Real.getcwd()
        except OSError:  # a test has deleted it
            directory = self._directory
        variables, at_start = dict(environ), (self._directory, self._variables)
        Real.chdir(self._directory)
        _set_variables(self._variables)
        try:
            yield
        finally:
            self.remember()
            if self._directory == at_start[0]:
                Real.chdir(directory)
            removed = at_start[1].keys() - self._variables.keys()
            kept = {name: value for name, value in variables.items() if name not in removed}
            _set_variables(kept | dict(self._variables.items() - at_start[1].items()))
