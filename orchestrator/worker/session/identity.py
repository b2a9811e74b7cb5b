"""Give a worker the identity that one of pytest-xdist's would have."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import pytest

from ...protocol import locks
from ...protocol.messages import Identity
from ..compat import pytest_internals, xdist
from . import known_plugins


def claim(identity: Identity, uid: str) -> xdist.WorkerInput:
    """Take the lowest number that no worker on the machine has, and set xdist's variables."""
    index = identity["index"]  # unique in its own run, at least
    folder = identity["folder"]
    with contextlib.suppress(OSError):
        with contextlib.suppress(FileExistsError):
            os.makedirs(folder)
            os.chmod(folder, 0o777)  # the runs of other users have ports and databases too
        paths = (os.path.join(folder, f"worker-{number}") for number in itertools.count())
        index = next(n for n, path in enumerate(paths) if locks.try_lock(path) is not None)
    given = xdist.workerinput(index, max(identity["count"], index + 1), uid)
    os.environ.update(xdist.variables(given))
    return given


def attach(config: pytest.Config, given: xdist.WorkerInput, on_asking: Callable[[], None]) -> None:
    """Add `workerinput` and `workeroutput`. Whoever asks for them may be expecting a lead.

    Plugins that the supervisor already looks after see neither, and pytest's own need no lead.
    """
    values = {"workerinput": given, "workeroutput": {}}

    def find(_: object, name: str) -> Any:
        if name in values:
            module = sys._getframe(1).f_globals.get("__name__", "")
            package = known_plugins.package_of_module(module)
            known = known_plugins.KNOWN.get(package)
            if not (known and known.plain):
                if name == "workerinput" and package not in ("_pytest", known_plugins.OWN_PACKAGE):
                    on_asking()
                return values[name]
        raise AttributeError(f"'Config' object has no attribute {name!r}")

    config.__class__ = type("Config", (type(config),), {"__getattr__": find})
    for hook in config.hook.pytest_configure.get_hookimpls():
        known = known_plugins.KNOWN.get(known_plugins.package_of(hook.plugin))
        if known and known.plain:
            pytest_internals.surround_hook(hook, functools.partial(_without, xdist.WORKER_VARIABLE))
    if not xdist.is_installed(config):
        config.pluginmanager.register(xdist.Fixtures())
        about = "run in one worker with the other tests of that name"
        config.addinivalue_line("markers", f"{xdist.GROUP_MARKER}(name): {about}")


@contextlib.contextmanager
def _without(variable: str) -> Iterator[None]:
    value = os.environ.pop(variable, None)
    try:
        yield
    finally:
        if value is not None:
            os.environ[variable] = value
