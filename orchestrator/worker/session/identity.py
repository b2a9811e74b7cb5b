"""Give a worker the identity that one of pytest-xdist's would have, or hide it for a while."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
import traceback
from collections.abc import Generator, Iterator, Mapping, MutableMapping
from typing import Any

import pytest

from ...protocol import locks
from ...protocol.messages import Identity
from ..compat import xdist


def _claim_number(identity: Identity) -> int:
    """Take the lowest number that no worker on the machine has."""
    folder = identity["folder"]
    with contextlib.suppress(OSError):
        with contextlib.suppress(FileExistsError):
            os.makedirs(folder)
            os.chmod(folder, 0o777)  # the runs of other users have ports and databases too
        paths = (os.path.join(folder, f"worker-{number}") for number in itertools.count())
        return next(n for n, path in enumerate(paths) if locks.try_lock(path) is not None)
    return identity["index"]  # unique in its own run, at least


def _is_in_a_conftest() -> bool:
    """Whether this thread is importing a conftest file."""
    calls = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(
        (call.co_name, os.path.basename(call.co_filename)) == ("<module>", "conftest.py")
        for call in calls
    )


class WorkerIdentity:
    """xdist's variables, and `workerinput` and `workeroutput` on the config."""

    def __init__(self, identity: Identity, uid: str) -> None:
        number = _claim_number(identity)
        self.input = xdist.workerinput(number, max(identity["count"], number + 1), uid)
        self.output: dict[str, Any] = {}
        self._attributes: dict[str, Any] = {}  # the config's, once there is one
        self._is_shown = self._has_variables = self._has_attributes = True
        self._is_writing = self.was_asked_for = False
        self.has_asking_conftest = False  # one named the variable as it was imported
        self._show(True)

    def attach(self, config: pytest.Config) -> None:
        self.input["testrunuid"] = (
            getattr(config.option, "testrunuid", None) or self.input["testrunuid"]
        )
        self._attributes = vars(config)
        self._show(True)
        if not xdist.is_installed(config):
            config.pluginmanager.register(xdist.Fixtures(self.input))
            about = "run in one worker with the other tests of that name"
            config.addinivalue_line("markers", f"{xdist.GROUP_MARKER}(name): {about}")

    def _show(self, is_shown: bool) -> None:
        self._is_shown, self._is_writing = is_shown, True
        attributes = {"workerinput": self.input, "workeroutput": self.output}
        places: list[tuple[MutableMapping[str, Any], Mapping[str, Any], bool]] = [
            (self._attributes, attributes, self._has_attributes),
            (os.environ, xdist.variables(self.input), self._has_variables),
        ]
        for place, entries, is_wanted in places:
            for name, value in entries.items():
                if is_shown and is_wanted:
                    place[name] = value
                else:
                    place.pop(name, None)
        self._is_writing = False

    def restrict(self, *, variables: bool, attributes: bool) -> None:
        """Say which parts there are from now on, whenever the identity is shown."""
        self._has_variables, self._has_attributes = variables, attributes
        self._show(self._is_shown)

    @contextlib.contextmanager
    def watching_variable(self) -> Iterator[None]:
        """Note whether code asks the environment if it is in a worker."""
        environ: Any = os.environ
        encode = environ.encodekey

        def encode_and_note(name: str) -> object:
            if name == xdist.WORKER_VARIABLE and not self._is_writing:
                self.was_asked_for = True
                # A name in code is interned. One that comes from copying all variables is not.
                self.has_asking_conftest |= name is xdist.WORKER_VARIABLE and _is_in_a_conftest()
            return encode(name)

        environ.encodekey = encode_and_note
        try:
            yield
        finally:
            environ.encodekey = encode

    @contextlib.contextmanager
    def shown(self, is_shown: bool) -> Iterator[None]:
        """With False, the process looks like a plain pytest."""
        before = self._is_shown
        if is_shown == before:
            yield
            return
        self._show(is_shown)
        try:
            yield
        finally:
            self._show(before)


class ShownToTests:
    """A plugin for where tests run inside a hook from which the identity is hidden."""

    def __init__(self, identity: WorkerIdentity) -> None:
        self._identity = identity

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self) -> Generator[None]:
        with self._identity.shown(True):
            return (yield)

    pytest_runtest_call = pytest_runtest_teardown = pytest_runtest_setup
