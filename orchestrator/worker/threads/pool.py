"""The threads of one test's copies, and the calls between them and the main thread."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable
from contextvars import Context, ContextVar, Token, copy_context
from queue import Empty, SimpleQueue
from typing import Any

from ...protocol.unpatched import Real

__tracebackhide__ = True

_POLL_SECONDS = 0.1
_UNSET = object()
_DECIMAL_SETTINGS = ("prec", "rounding", "Emin", "Emax", "capitals", "clamp", "traps")


class Task:
    """A call that one thread makes for another, and how it ended."""

    def __init__(self, function: Callable[[], object]) -> None:
        self._function: Callable[[], object] | None = function
        self._value: object = None
        self.error: BaseException | None = None
        self.is_done = False

    def run(self) -> None:
        function, self._function = self._function, None
        assert function is not None
        try:
            self._value = function()
        except BaseException as error:
            self.error = error
        self.is_done = True

    def result(self) -> object:
        if self.error is not None:
            raise self.error
        return self._value


class Pool:
    """One thread for each copy. While the main thread waits, it runs the calls that they send."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._pid = Real.getpid()
        self._inboxes: list[SimpleQueue[Task | None]] = [SimpleQueue() for _ in range(size)]
        self._for_main: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._unfinished: list[list[Task]] = [[] for _ in range(size)]
        self._followers = [Follower() for _ in range(size)]
        self._main_follower = Follower()
        self._own = threading.local()
        self._threads: list[threading.Thread] = []
        try:
            for index in range(size):
                thread = threading.Thread(target=self.serve, args=(index,))
                thread.start()
                self._threads.append(thread)
        except BaseException:
            self.close()
            raise

    def index_here(self) -> int | None:
        """Which copy the calling thread runs, if any."""
        return getattr(self._own, "index", None)

    def serve(self, index: int) -> None:
        """Run a copy's tasks until it is dismissed. A task may call this again."""
        self._own.index = index
        while task := self._inboxes[index].get():
            task.run()
            self.exit_if_forked(task.error)
            del task
            self.wake_main()

    def dismiss(self, index: int) -> None:
        """End the copy's innermost `serve`."""
        self._inboxes[index].put(None)

    @property
    def is_in_forked_child(self) -> bool:
        return Real.getpid() != self._pid

    def exit_if_forked(self, error: BaseException | None) -> None:
        """End the process if it is a child that a test forked: it has no main thread to tell."""
        if self.is_in_forked_child:
            code = error.code if isinstance(error, SystemExit) else error
            Real.exit(code if isinstance(code, int) else int(code is not None))

    def submit(self, index: int, function: Callable[[], object]) -> Task:
        context = copy_context()

        def in_step() -> object:
            self._followers[index].follow(context)
            return function()

        task = Task(in_step)
        self._unfinished[index] = [
            earlier for earlier in self._unfinished[index] if not earlier.is_done
        ]
        self._unfinished[index].append(task)
        self._inboxes[index].put(task)
        return task

    def show_to_hooks(self, context: Context) -> None:
        """Give the main thread a copy's context variables, so that hooks build on its fixtures'."""
        self._main_follower.start_from_here()
        self._main_follower.follow(context)
        for follower in self._followers:
            follower.start_from_here()

    def is_busy(self, index: int) -> bool:
        return not all(task.is_done for task in self._unfinished[index])

    def wake_main(self) -> None:
        self._for_main.put(None)

    def wait(self, is_over: Callable[[], bool]) -> None:
        """Work for the copies on the main thread until `is_over`, which is polled and may raise."""
        while not is_over():
            work = None
            with contextlib.suppress(Empty):
                work = self._for_main.get(timeout=_POLL_SECONDS)
            if work:
                work()

    def on_main(self, function: Callable[[], object]) -> object:
        """Have the main thread make a call for the calling copy, and return its result."""
        task = Task(function)
        finished: SimpleQueue[Context] = SimpleQueue()

        def work() -> None:
            task.run()
            finished.put(copy_context())

        self._for_main.put(work)
        self._followers[self._own.index].follow(finished.get())
        return task.result()

    def close(self, last_call: Callable[[], None] | None = None) -> bool:
        """End the threads, each after `last_call`. Returns whether all of them could be ended."""
        self._main_follower.undo()
        threads, self._threads = self._threads, []
        is_stuck = [self.is_busy(index) for index in range(len(threads))]
        for index, thread in enumerate(threads):
            if last_call:
                self._inboxes[index].put(Task(last_call))
            self.dismiss(index)
            if not is_stuck[index]:
                thread.join()
        return not any(is_stuck)


class Follower:
    """Keeps a thread's context variables in step with another's, such as the one of the hooks."""

    def __init__(self) -> None:
        self._known: dict[ContextVar[Any], object] = {}
        self._undo: dict[ContextVar[Any], tuple[object, Token[Any]]] = {}

    def start_from_here(self) -> None:
        """Take the calling thread's present values as known, so that they are not repeated."""
        self._known = {variable: _unshared(value) for variable, value in copy_context().items()}

    def follow(self, context: Context) -> None:
        for variable in {*context, *self._known}:
            value, before = context.get(variable, _UNSET), self._known.get(variable, _UNSET)
            if _is_same(value, before):
                continue
            self._known[variable] = _unshared(value)
            if variable in self._undo and _is_same(value, self._undo[variable][0]):
                variable.reset(self._undo.pop(variable)[1])  # back to this thread's own value
            elif value is not _UNSET:
                self._undo[variable] = before, variable.set(_unshared(value))

    def undo(self) -> None:
        """Take back each value that was repeated here, unless something has replaced it since."""
        for variable, (_, token) in self._undo.items():
            if _is_same(variable.get(_UNSET), self._known[variable]):
                variable.reset(token)
        self._known, self._undo = {}, {}


def _is_decimal(value: object) -> bool:
    """Whether this is a `decimal` context, which is changed in place and so cannot be shared."""
    return type(value) is getattr(sys.modules.get("decimal"), "Context", None)


def _unshared(value: Any) -> Any:
    return value.copy() if _is_decimal(value) else value


def _is_same(value: object, other: object) -> bool:
    if _is_decimal(value) and _is_decimal(other):
        return all(getattr(value, name) == getattr(other, name) for name in _DECIMAL_SETTINGS)
    return value is other
