"""Test ids: a module's path, `::`, and the test's name within it."""

from __future__ import annotations

import posixpath
from typing import NamedTuple

COMMANDS = "command"  # stands for the module in the id of a `command` group's one entry


class TestId(NamedTuple):
    """A parsed id. With no name it stands for a whole module or folder.

    Records and messages hold ids as text; `str()` gives that text back.
    """

    module: str
    name: str = ""  # classes, function and parameters: `TestPool::test_size[4]`

    @classmethod
    def parse(cls, text: str) -> TestId:
        module, _, name = text.partition("::")
        return cls(module, name)

    def __str__(self) -> str:
        return f"{self.module}::{self.name}" if self.name else self.module

    @property
    def function(self) -> TestId:
        """The id without its parameters."""
        return TestId(self.module, self.name.partition("[")[0])

    @property
    def parameters(self) -> str:
        """The parameters with their brackets, or nothing."""
        return self.name[len(self.function.name) :]

    @property
    def scopes(self) -> list[str]:
        """The names of its classes, outermost first, and then of its function."""
        return self.function.name.split("::") if self.name else []

    def holders(self) -> list[str]:
        """Its own id, and those of its function, classes, module and folders."""
        parts = [self.module, *self.scopes]
        found = [str(self), *("::".join(parts[:depth]) for depth in range(1, len(parts) + 1))]
        folder = self.module
        while (parent := posixpath.dirname(folder)) not in ("", folder):
            found.append(folder := parent)
        return [*found, "."]


def command_id(group: str) -> str:
    return f"{COMMANDS}::{group}"


def module_of(test_id: str) -> str:
    """`TestId.parse(test_id).module`, at the speed that loops over every test need."""
    return test_id.partition("::")[0]


def function_of(test_id: str) -> str:
    return str(TestId.parse(test_id).function)
