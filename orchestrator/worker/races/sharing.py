"""Run a test's own statements from several threads, on the objects that the test has made."""

from __future__ import annotations

import ast
import contextlib
import copy
import inspect
import linecache
import os
import random
import sys
import tempfile
import traceback
from collections.abc import Iterator
from threading import Barrier, Thread
from time import process_time
from types import CodeType, FrameType, ModuleType
from typing import Any, NamedTuple

import pytest

from ...protocol.trials import Trial
from ...protocol.unpatched import Real
from ..cuda import driver
from .guard import Guard, Refused
from .monitor import DEADLOCK_SECONDS, Idleness, Monitor
from .pair import call
from .survey import attribute, is_a
from .zones import Zones

_BATCH = 16  # statements
_PHASE_SECONDS = 0.02
_SLOW_SECONDS = 0.3
_SWITCH_SECONDS = 1e-6


class _Done(BaseException):
    """Unwinds the test, whose objects are no longer as it left them."""


class _Statement(NamedTuple):
    node: ast.stmt
    module: str  # of the library, whose object it uses
    code: CodeType


def _simple_statements(code: CodeType) -> Iterator[ast.stmt]:
    """A function's statements that can run by themselves, each also with two names swapped."""
    source = "".join(linecache.getlines(code.co_filename))
    for function in ast.walk(ast.parse(source)):
        if not isinstance(function, ast.FunctionDef):
            continue
        if code.co_firstlineno == min(
            [function.lineno, *(n.lineno for n in function.decorator_list)]
        ):
            for node in ast.walk(function):
                if isinstance(node, ast.Assert):
                    node = ast.copy_location(ast.Expr(node.test), node)
                if isinstance(node, (ast.Expr, ast.Assign, ast.AugAssign, ast.Delete, ast.For)):
                    yield node
                    yield from _mirrored(node)


def _mirrored(statement: ast.stmt) -> Iterator[ast.stmt]:
    """`f(b, a)` for `f(a, b)`, since two locks that are taken in argument order can deadlock."""
    statement, is_changed = copy.deepcopy(statement), False
    for node in ast.walk(statement):
        match node:
            case (
                ast.Call(args=[ast.Name() as left, ast.Name() as right, *_])
                | ast.BinOp(left=ast.Name() as left, right=ast.Name() as right)
                | ast.Compare(left=ast.Name() as left, comparators=[ast.Name() as right])
            ):
                left.id, right.id, is_changed = right.id, left.id, True
    if is_changed:
        yield statement


class Sharing:
    """Stops a test at its end, or at a line that the seed picks, and lets the threads loose."""

    def __init__(self, trial: Trial, zones: Zones, guard: Guard, monitor: Monitor) -> None:
        self._trial, self._zones, self._guard, self._monitor = trial, zones, guard, monitor
        self._choose = random.Random(trial.seed)
        self._running: list[CodeType] = []
        self._refused: set[int] = set()  # by id, since hashing code is slow
        self._steps = [0] * trial.threads
        self._is_over = False

    def run(self, item: pytest.Function) -> None:
        code = getattr(inspect.unwrap(item.function), "__code__", None)
        nodes = list(_simple_statements(code)) if code else []
        line = self._choose.choice(nodes).lineno if nodes and self._trial.seed % 2 else 0

        def trace(frame: FrameType, event: str, _: object) -> Any:
            if frame.f_code is not code:
                return None
            if event == "return" or (event == "line" and frame.f_lineno == line):
                sys.settrace(None)
                self._share(frame, nodes)
                raise _Done
            return trace

        with contextlib.suppress(BaseException):
            item.ihook.pytest_runtest_setup(item=item)
            sys.settrace(trace)
            call(item)
        sys.settrace(None)
        with contextlib.suppress(BaseException):
            item.ihook.pytest_runtest_teardown(item=item, nextitem=None)

    def _library_module(self, node: ast.stmt, names: dict[str, Any]) -> str | None:
        """The library's module behind a statement's objects, or else behind what it calls."""
        values = []
        for part in ast.walk(node):
            match part:
                case ast.Name(id=name) if name in names:
                    values.append(names[name])
                case ast.Attribute(value=ast.Name(id=name), attr=member) if name in names:
                    values.append(attribute(names[name], member))
        modules = [kind.__module__ for value in values for kind in type(value).__mro__]
        modules += [value.__name__ for value in values if is_a(value, ModuleType)]
        modules += [getattr(value, "__module__", "") for value in values if callable(value)]
        named = (module for module in modules if module and isinstance(module, str))
        return next((name for name in named if self._zones.of_module(name) == "library"), None)

    def _share(self, frame: FrameType, nodes: list[ast.stmt]) -> None:
        names, path = {**frame.f_globals, **frame.f_locals}, frame.f_code.co_filename
        statements = []
        for node in nodes:
            with contextlib.suppress(Exception):  # such as a loop with a `return`
                if module := self._library_module(node, names):
                    code = compile(ast.Module([node], []), path, "exec")
                    statements.append(_Statement(node, module, code))
        file = self._zones.label(path)
        described = [
            (file, each.node.lineno, each.module, ast.unparse(each.node)) for each in statements
        ]
        self._monitor.note({"statements": described})
        if statements:
            # What C code writes under a relative name must not land in the project.
            with tempfile.TemporaryDirectory() as empty, contextlib.ExitStack() as undo:
                undo.callback(os.chdir, os.getcwd())
                os.chdir(empty)
                self._run_threads(statements, names)

    def _phases(self, count: int) -> Iterator[list[int]]:
        """All statements mixed, and in between one or two of them in a tight loop."""
        while True:
            yield list(self._trial.only or range(count))
            for size in () if self._trial.only else (1, 2, 1, 2, 3):
                yield self._choose.sample(range(count), min(size, count))

    def _run_threads(self, statements: list[_Statement], names: dict[str, Any]) -> None:
        trial, make_current = self._trial, driver.context_for_threads()

        def repeat(index: int) -> None:
            if make_current:
                make_current()
            start.wait()
            choose = random.Random(trial.seed * 64 + index)
            while not self._is_over:
                self._execute(choose.choices(self._running, k=_BATCH), names, choose.random() < 0.2)
                self._steps[index] += 1

        start = Barrier(trial.threads + 1)
        threads = [Thread(target=repeat, args=(n,)) for n in range(trial.threads)]
        for thread in threads:
            thread.start()
        sys.setswitchinterval(_SWITCH_SECONDS)
        phases, idleness = self._phases(len(statements)), Idleness()

        def next_phase() -> None:
            running = next(phases)
            self._monitor.note({"running": running})
            self._running = [statements[number].code for number in running]

        next_phase()
        self._monitor.take_output()
        self._guard.level = "nothing"
        start.wait()
        # Time is the processor's, so that a busy machine does not shorten the trial.
        began, spent_before, spent_by_phase = Real.clock(), process_time(), 0.0
        most_seconds = 20 * trial.seconds + 2 * trial.patience + 3 * DEADLOCK_SECONDS
        for _ in self._monitor.polls(most_seconds, lambda: not any(map(Thread.is_alive, threads))):
            if idleness.seconds(tuple(self._steps), threads) > trial.patience + DEADLOCK_SECONDS:
                if not all(map(Thread.is_alive, threads)):  # one has left with a lock that it took
                    self._monitor.give_up()
                self._monitor.end_in_deadlock()
            spent = process_time() - spent_before
            if spent > trial.seconds + _SLOW_SECONDS:
                self._monitor.give_up()  # as when `items.extend(items)` has been repeated
            elif spent > trial.seconds or Real.clock() > began + 10 * trial.seconds:
                self._is_over = True
            elif spent > spent_by_phase + _PHASE_SECONDS and not self._is_over:
                spent_by_phase = spent
                next_phase()
        self._guard.level = "files"

    def _execute(self, batch: list[CodeType], names: dict[str, Any], keeps_names: bool) -> None:
        """With `keeps_names`, what a statement assigns replaces the shared object in this batch."""
        assigned: dict[str, Any] = {}
        for code in batch:
            if self._is_over or id(code) in self._refused:
                continue
            try:
                exec(code, names, assigned if keeps_names else {})
            except Refused:
                self._refused.add(id(code))
            except (SystemError, AssertionError) as error:
                self._judge(error)
            except BaseException:
                pass

    def _judge(self, error: Exception) -> None:
        *_, (frame, line) = traceback.walk_tb(error.__traceback__)
        file, function = frame.f_code.co_filename, frame.f_code.co_name
        is_assert = linecache.getline(file, line).lstrip().startswith(("assert ", "assert("))
        is_librarys = is_assert and self._zones.of_frame(frame) == "library"
        if (is_librarys or isinstance(error, SystemError)) and not self._is_over:
            self._is_over = True
            first, _own_frame, *lines = traceback.format_exception(error, chain=False)
            self._monitor.note({"raised_at": (self._zones.label(file), line, function)})
            self._monitor.note_error(lines[-1], "".join([first, *lines]))
