"""Carry out a plan of trials as the worker starts, each in a fork where that is safe."""

from __future__ import annotations

import contextlib
import gc
import json
import os
import random
import signal
import sys
import threading
import traceback
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from ...protocol.ids import module_of
from ...protocol.trials import TRIALS, Held, Plan, Trial, trial_from
from ...protocol.unpatched import Real
from ..collect.collection import Collection
from ..compat.pytest_internals import basetemp_of, recording_warnings
from ..cuda import driver
from ..health.cell_check import gil_is_on
from ..health.sanitizer import SanitizerWatch
from ..link import Link
from ..results import error_text
from .guard import Guard
from .monitor import Monitor
from .pair import Pair
from .pausing import Pauser, Tracer
from .sharing import Sharing
from .survey import Surveyor
from .zones import Zones

_SURVEY_SECONDS = 20


class Trials:
    """Runs before the worker's loop, which then has nothing left to do."""

    def __init__(self, link: Link, collection: Collection, plan: Plan) -> None:
        self._link, self._collection, self._plan = link, collection, plan
        self._items: dict[str, Any] = {}
        self._old: set[int] = set()  # objects that were there before any test
        self._never_left = contextlib.ExitStack()  # or the worker would report a trial's warnings
        self._monitor: Monitor  # of the running trial

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:  # only a subtest is reported here
            self._monitor.note_error("a subtest failed", report.longreprtext)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        plan, worker = self._plan, self._link.config
        listed = json.loads(Path(plan["folder"], TRIALS).read_bytes())
        numbers = range(len(listed)) if plan["only"] is None else [plan["only"]]
        trials = {number: trial_from(listed[number]) for number in numbers}
        tests = (test for trial in trials.values() for test in (trial.test, trial.other) if test)
        for module in dict.fromkeys(map(module_of, tests)):
            self._items.update(self._collection.load(session, module))
        zones = Zones(session.config, self._collection.paths, worker["root"])
        basetemp = basetemp_of(session.config)
        gc.unfreeze()
        objects = gc.get_objects()
        self._old = {*map(id, objects), *map(id, gc.get_referents(*objects))}
        del objects
        gc.freeze()
        end = Real.clock() + plan["seconds"]
        for number, trial in trials.items():
            try:
                self._monitor = Monitor(
                    os.path.join(plan["folder"], str(number)), worker["secrets"]
                )
            except FileExistsError:
                continue
            self._link.begin("start-up")
            began, may_fork = Real.clock(), plan["only"] is None and _can_fork()
            self._monitor.note({"forked": may_fork})
            if sys.platform == "linux" and may_fork and (child := os.fork()):
                status = os.waitpid(child, 0)[1]
                if os.WIFSIGNALED(status) and os.WTERMSIG(status) != signal.SIGKILL:
                    self._monitor.note({"signal": signal.Signals(os.WTERMSIG(status)).name})
                elif os.WIFEXITED(status) and status:
                    self._monitor.note({"exit_code": os.WEXITSTATUS(status)})
            else:
                self._monitor.begin()
                try:
                    self._try(trial, zones, Guard(worker["root"], basetemp))
                except BaseException:
                    self._monitor.note({"void": traceback.format_exc(limit=-1).strip()})
                self._monitor.note({"ended": True})
                if may_fork:
                    Real.exit(0)
            self._finish(began)
            if not may_fork:
                self._link.emit({"e": "abort", "kind": "failed", "message": "", "details": ""})
                Real.exit(0)
            if Real.clock() > end:
                break
        return (yield)

    def _finish(self, began: float) -> None:
        worker = self._link.config
        watch = worker["sanitizer"] != "none" and SanitizerWatch(
            worker["sanitizer"], worker["files"]
        )
        if watch and (report := watch.new_report()):
            self._monitor.note({"error": report.headline, "report": report.text})
        self._monitor.note({"seconds": Real.clock() - began})
        self._monitor.close()

    def _try(self, trial: Trial, zones: Zones, guard: Guard) -> None:
        items = [self._items.get(test) for test in (trial.test, trial.other or trial.test)]
        first, second = items
        if not (isinstance(first, pytest.Function) and isinstance(second, pytest.Function)):
            return self._monitor.note({"void": "it is not a test function that each worker finds"})
        if first.get_closest_marker("thread_unsafe") or second.get_closest_marker("thread_unsafe"):
            return self._monitor.note({"void": "it is marked thread_unsafe"})
        random.seed(0)
        self._never_left.enter_context(recording_warnings(first.config, "runtest", first))
        zones.add_test(first)
        zones.add_test(second)
        if trial.method == "share":
            Sharing(trial, zones, guard, self._monitor).run(first)
            gc.collect()
            return None
        is_pause, pair = trial.method == "pause", Pair(first, second)
        guard.level = "watching" if first is not second else "files"
        try:
            with pair.set_up():
                if is_pause and guard.level == "files":
                    guard.level = "watching"
                failure = (self._pause if is_pause else self._survey)(trial, zones, pair)
                guard.level = "files"
                if failure:
                    self._note_failure(zones, *failure)
        except BaseException as error:
            self._monitor.note({"void": f"its set-up ends in {error_text(error).splitlines()[0]}"})
        self._monitor.note({"files": guard.files[-10:]})
        if guard.refused:
            self._monitor.note({"void": guard.refused})
        return None

    def _note_failure(self, zones: Zones, item: pytest.Item, error: BaseException) -> None:
        if isinstance(error, (pytest.skip.Exception, pytest.xfail.Exception)):
            self._monitor.note({"void": error_text(error).splitlines()[0]})
            return
        *_, (frame, number) = traceback.walk_tb(error.__traceback__)
        code = frame.f_code
        self._monitor.note({"raised_at": (zones.label(code.co_filename), number, code.co_name)})
        item.config.option.tbstyle = "short"
        details = item.repr_failure(pytest.ExceptionInfo.from_exception(error))
        self._monitor.note_error(error_text(error), str(details))

    def _survey(self, trial: Trial, zones: Zones, pair: Pair) -> Any:
        surveyor = Surveyor(zones, pair, self._old)
        tracers = surveyor, Tracer(zones, pair.turns, 1)
        failure = pair.run(tracers, _SURVEY_SECONDS, _SURVEY_SECONDS, self._monitor)
        self._monitor.note(surveyor.findings())
        if self._link.config["gil_must_stay_off"] and gil_is_on():
            self._monitor.note({"has_turned_gil_on": True})
        self._monitor.note(
            {"longest_wait": pair.longest_wait, "has_native_code": zones.has_native_code}
        )
        return failure

    def _pause(self, trial: Trial, zones: Zones, pair: Pair) -> Any:
        turns = pair.turns

        def hold_first(held: Held) -> None:
            self._monitor.note({"held": held})
            if trial.until.at != "start":
                turns.pass_on(0)
            end = Real.clock() + trial.wait
            while Real.clock() < end:  # a sleep would pass for being blocked
                turns.step(0)

        def hold_second(held: Held) -> None:
            self._monitor.note({"other_held": held})
            turns.pass_on(1)

        turns.holder = int(trial.hold.at == "start")
        first = Pauser(zones, turns, 0, trial.hold, hold_first)
        tracers = first, Pauser(zones, turns, 1, trial.until, hold_second)
        failure = pair.run(
            tracers, trial.patience, 3 * trial.patience + trial.seconds, self._monitor
        )
        self._monitor.note({"held_for": first.held_for})
        return failure


def _can_fork() -> bool:
    return sys.platform == "linux" and threading.active_count() == 1 and not driver.initialised()
