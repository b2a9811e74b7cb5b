"""What plugins know of pytest-xdist, offered whether or not it is installed.

Its names are used here alone. tests/command/test_private_names.py compares them with xdist's.
"""

from __future__ import annotations

import argparse
import os
import platform
import sys
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import pytest

WORKER_VARIABLE = "PYTEST_XDIST_WORKER"
VARIABLES = (WORKER_VARIABLE, "PYTEST_XDIST_WORKER_COUNT", "PYTEST_XDIST_TESTRUNUID")
GROUP_MARKER = "xdist_group"
CONTROLLER = "dsession"  # the plugin whose presence means that tests run elsewhere
NODE_HOOKS = ("pytest_configure_node", "pytest_testnodeready", "pytest_testnodedown")

WorkerInput = dict[str, Any]


def is_installed(config: pytest.Config) -> bool:
    return any(map(config.pluginmanager.has_plugin, ("xdist", "xdist.plugin")))


def is_asked_for(option: argparse.Namespace) -> bool:
    return bool(getattr(option, "numprocesses", None))


def schedules_groups(option: argparse.Namespace) -> bool:
    return getattr(option, "dist", None) == "loadgroup"


def turn_off(option: argparse.Namespace) -> None:
    if hasattr(option, "numprocesses"):
        option.numprocesses, option.dist, option.distload, option.tx = 0, "no", False, []


def workerinput(index: int, count: int, uid: str) -> WorkerInput:
    return {"workerid": f"gw{index}", "workercount": count, "testrunuid": uid, "mainargv": sys.argv}


def variables(given: WorkerInput) -> dict[str, str]:
    values = (str(given[key]) for key in ("workerid", "workercount", "testrunuid"))
    return dict(zip(VARIABLES, values, strict=True))


def group_of(item: pytest.Item) -> str:
    """The name under which `--dist loadgroup` would keep a test with others, if any."""
    marks = item.iter_markers(GROUP_MARKER)
    names = {
        str(mark.args[0] if mark.args else mark.kwargs.get("name", "default")) for mark in marks
    }
    return "_".join(sorted(names))


class Fixtures:
    """For a worker in a cell that has no xdist."""

    def __init__(self, given: WorkerInput) -> None:
        self._given = given

    @pytest.fixture(scope="session")
    def worker_id(self) -> str:
        """The worker's name: `gw0`, `gw1` and so on."""
        return str(self._given["workerid"])

    @pytest.fixture(scope="session")
    def testrun_uid(self) -> str:
        """What the workers of one cell in one run have in common."""
        return str(self._given["testrunuid"])


class Hooks:
    """The hooks that a lead calls, for a cell that has no xdist to declare them."""

    @pytest.hookspec
    def pytest_configure_node(self, node: Node) -> None:
        """Add to `node.workerinput` before the worker goes on."""

    @pytest.hookspec
    def pytest_testnodeready(self, node: Node) -> None:
        """The worker has started."""

    @pytest.hookspec
    def pytest_testnodedown(self, node: Node, error: object) -> None:
        """The worker has ended. Unless it died, `node.workeroutput` is there."""

    @pytest.hookspec
    def pytest_xdist_node_collection_finished(self, node: Node, ids: Sequence[str]) -> None:
        """These are the tests that the worker collected."""


def pose_as_controller(config: pytest.Config, workers: int) -> None:
    """Without `--tx` xdist itself stays idle. Call this after it has read its options."""
    if not is_installed(config):
        config.pluginmanager.add_hookspecs(Hooks)
        config.pluginmanager.register(object(), "xdist")
    vars(config.option).update(numprocesses=workers, dist="load", tx=[], maxprocesses=None)


def count_workers(config: pytest.Config, workers: int) -> None:
    """Plugins compare this with the number of workers that they have heard from."""
    config.option.numprocesses = workers


class Node:
    """A worker, as the hooks of a controller are handed it."""

    workeroutput: dict[str, Any]

    def __init__(self, config: pytest.Config, given: WorkerInput) -> None:
        self.config = config
        self.workerinput = given
        spec = SimpleNamespace(id=given["workerid"], popen=True, chdir=None)
        self.gateway = SimpleNamespace(id=spec.id, spec=spec)
        self.workerinfo = {
            "id": spec.id,
            "spec": spec,
            "version": sys.version,
            "version_info": tuple(sys.version_info),
            "sysplatform": sys.platform,
            "platform": platform.platform(),
            "executable": sys.executable,
            "cwd": os.getcwd(),
        }

    def __repr__(self) -> str:
        return f"<WorkerController {self.gateway.id}>"

    def sign(self, report: pytest.TestReport) -> None:
        uid = self.workerinput["testrunuid"]
        vars(report).update(node=self, worker_id=self.gateway.id, testrun_uid=uid)
