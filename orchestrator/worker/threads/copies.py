"""One run of a test whose copies share its fixtures. `per_thread` builds on this.

When the test is about to change the whole process, its copies are stopped. Unless one had failed
by then, the run is void: it does not count, and the test runs again without copies.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import tempfile
import threading
from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal, NamedTuple, TypedDict

import pytest

from ...protocol.unpatched import Real
from ..compat.pytest_for_copies import Definition
from ..compat.run_parallel import Test
from ..cuda import driver
from ..results import COPY_ERRORS
from .pool import Pool, Task
from .sharing import for_iteration, separable_in, shared_by_copies

__tracebackhide__ = True

_SWITCH_SECONDS = 1e-6  # so that copies interleave on a build with the GIL too
_ALWAYS_SHARED = "no argument, only the globals of the test and of the library"
_COMPANY_SECONDS = 2  # the least that a copy waits for the others before it changes the process


class Account(TypedDict):
    """What the copies of a test did, in plain values that can leave a forked process."""

    threads: int
    why_alone: str
    is_void: bool
    # The rest is for a test that failed.
    note: str  # ends its message
    details: list[str]
    fields: dict[str, Any]


class Change(NamedTuple):
    """A change to the whole process, or something else that only one thread may do."""

    text: str  # what is done, and where
    is_the_tests: bool = True  # and not the library's
    needs_main_thread: bool = False
    is_before_body: bool = False  # a decorator does it, so nothing of the test has run
    is_chdir: bool = False
    assignment: tuple[str, ...] = ()  # a variable's name and its new value


class OneThreadOnly(BaseException):
    """Unwinds a copy that was about to do what only one thread may do."""


def _is_raised(raises: Any, error: BaseException) -> bool:
    if isinstance(raises, (type, tuple)):
        return isinstance(error, raises)
    return hasattr(raises, "matches") and raises.matches(error)


class Copies:
    """Runs a test in several threads at once, and raises the worst that any copy did."""

    def __init__(self, item: pytest.Item, threads: int, iterations: int) -> None:
        self.item = item
        self.twins: list[pytest.Function] = []  # the items of the later copies, if they have any
        self._threads = threads
        self._iterations = iterations
        self.pool = Pool(0)  # until the threads are started
        self._has_cuda_context = False
        self._raised: list[tuple[int, BaseException]] = []
        self._returned: list[object] = []
        self._shared: list[str] = []
        self._separable: list[str] = []
        self._phase: Literal["set-up", "call", "unwatched"] = "set-up"
        self._arrival = threading.Condition()  # a copy has come to a change, or to its end
        self._running: set[int] = set()
        self._changers: set[int] = set()  # copies that have come to a change of the test's own
        self._has_let_through = False  # once one such change went ahead, so do the later ones
        self._began = 0.0
        self._empty_folder = contextlib.ExitStack()
        self._variables = contextlib.ExitStack()  # undoes the assignments that stopped copies
        self._away: set[int | None] = set()  # copies stopped at a chdir, with none to come back
        self._stopped: dict[int | None, Change] = {}  # by copy; None is the main thread
        self._changes_made: dict[str, None] = {}
        self._why_alone = ""
        self.failed_softly = 0  # copies that only a hook's report fails
        self.started = 0  # copies that have begun
        self.is_stuck = False

    def instance_here(self) -> object:
        """The calling copy's own `self`, if it has one."""
        return None

    def stand_ins(self, phase: str) -> dict[str, Callable[[], None]]:
        """The item's methods to replace in the phase `setup` or `call`, with their stand-ins."""
        return {}

    def pass_notes_on(self) -> None:
        """Let every copy see what hooks have left on the item. Shared copies already do."""

    def twins_that_differ(self, read: Collection[str]) -> list[pytest.Function]:
        """The later copies' items that differ from the first's in an attribute in `read`."""
        return []

    @property
    def is_void(self) -> bool:
        """Whether the copies were stopped before any had failed, so the test must run again."""
        return bool(self._stopped) and not (self._failures() or self.failed_softly)

    def before_change(self, change: Change) -> None:
        """Let a change to the process go ahead, go on with one copy, or stop the calling copy."""
        if self._phase == "unwatched" or self.pool.is_in_forked_child:
            return
        if not change.is_the_tests:
            self._changes_made[f"code outside the tests {change.text}"] = None
        elif self._phase == "set-up" and not change.needs_main_thread:
            self._go_alone(change.text)
        elif (self._threads > 1 or change.needs_main_thread) and self._must_stop(change):
            self._stop(change)
        elif self._threads > 1:
            self._changes_made[f"the test {change.text}"] = None

    def before_single_use_fixture(self, reason: str) -> None:
        """Treat a fixture that serves one caller, and was asked for by name, as a change."""
        if self._threads == 1:
            return
        change = Change(reason, needs_main_thread=self._phase == "call")
        if change.needs_main_thread and self.pool.index_here() is None:
            self._stopped.setdefault(None, change)  # a shared fixture asks: see `make_fixture`
        else:
            self.before_change(change)

    def _must_stop(self, change: Change) -> bool:
        """Wait for the other copies, and say whether all that still run have come to a change.

        If they have not, some may be waiting for this one, and to stop it would hang the test.
        """
        index = self.pool.index_here()
        if index is None or index in self._stopped or self._phase == "set-up":
            return True
        if sys.exc_info()[1]:  # the change may be in a `finally`, and a stop would drop the failure
            return False
        with self._arrival:
            self._changers.add(index)
            self._arrival.notify_all()
            self._arrival.wait_for(
                lambda: self._running <= self._changers or self._has_let_through or self._stopped,
                _COMPANY_SECONDS + Real.clock() - self._began,
            )
            have_all_come = len(self._changers) > 1 and self._running <= self._changers
            if self._stopped or change.needs_main_thread:
                return True
            self._has_let_through |= not have_all_come
            self._arrival.notify_all()
            return not self._has_let_through

    def _stop(self, change: Change) -> None:
        with self._arrival:
            if self._phase == "call" and not self._stopped:
                self.pool.on_main(self._move_to_empty_folder)
            index = self.pool.index_here()
            if change.assignment and index not in self._stopped:
                self.pool.on_main(functools.partial(self._assign, *change.assignment))
            if change.is_chdir and index in self._stopped:
                self._away.discard(index)
            elif change.is_chdir:
                self._away.add(index)
            self._stopped.setdefault(index, change)
        raise OneThreadOnly(change.text)

    def _move_to_empty_folder(self) -> None:
        """Protect the user's files from a clean-up that counts on a `chdir` that was stopped."""
        empty = self._empty_folder.enter_context(tempfile.TemporaryDirectory())
        self._empty_folder.callback(os.chdir, os.getcwd())
        os.chdir(empty)

    def _assign(self, name: str, value: str) -> None:
        """Set a variable after all: a clean-up may count on it to point away from real files."""
        before = os.environ.get(name)
        os.environ[name] = value

        @self._variables.callback
        def undo() -> None:
            if os.environ.get(name) == value:  # or else a fixture has restored it
                del os.environ[name]
                os.environ.update({} if before is None else {name: before})

    def _go_alone(self, reason: str) -> None:
        """Go on with the first copy alone, while nothing of the test has run twice."""
        self._threads, self._why_alone = 1, self._why_alone or reason
        if "num_parallel_threads" in getattr(self.item, "fixturenames", ()):
            self._stopped.setdefault(None, Change(reason))  # it would wait for the others

    def skip_if_void(self) -> None:
        if self.is_void:
            pytest.skip("it will run once")

    def call(self, test: Test, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        """Run the test in all copies. pytest calls this on the main thread, in the test's place."""
        self._raised, self._returned = [], []
        self.skip_if_void()
        try:
            if self._start_threads():
                self._run_together(test, args, kwargs)
        finally:
            self.close()
        return self._verdict()

    def _start_threads(self) -> bool:
        """Start and prepare the threads. Returns False on errors, which are left in `_raised`."""
        self.pool = Pool(self._threads)
        make_current = driver.context_for_threads()
        self._has_cuda_context = make_current is not None
        hook = self.item.ihook.pytest_orchestrator_thread_setup

        def prepare(index: int) -> None:
            if make_current:
                make_current()
            hook(item=self.item, index=index)

        if make_current or hook.get_hookimpls():
            self._phase = "unwatched"
            self._in_all(prepare)
            self.started = self._threads if self._raised else 0  # no copy has its fixtures yet
            self._phase = "set-up"
        return not self._raised

    def _in_all(self, function: Callable[[int], object]) -> None:
        indexes = range(self._threads)
        tasks = [self.pool.submit(index, functools.partial(function, index)) for index in indexes]
        self.started = self._threads
        self._wait_for(tasks)
        self._raised += [(n, task.error) for n, task in enumerate(tasks) if task.error is not None]

    def _wait_for(self, tasks: Sequence[Task]) -> None:
        self.pool.wait(lambda: all(task.is_done for task in tasks))

    def _run_together(self, test: Test, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Run the copies. If they are stopped before the test's body, the first runs it alone."""
        self._run_iterations(test, args, kwargs)
        changes = list(self._stopped.values())
        is_before_body = all(change.is_before_body for change in changes)
        if self.is_void and is_before_body and not self._has_let_through:
            self._stopped.clear()
            self._go_alone(changes[0].text)
            if not self._stopped:
                self._raised, self._returned = [], []
                self._run_iterations(test, args, kwargs)

    def _run_iterations(self, test: Test, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        start = threading.Barrier(self._threads, lambda: self._running.update(range(self._threads)))

        def run_copy(index: int) -> None:
            for iteration in range(self._iterations):
                try:
                    try:
                        arguments = self._arguments(kwargs, index, iteration)
                    finally:
                        start.wait()
                    if not self._stopped:
                        self._returned.append(test(*args, **arguments))
                except BaseException as error:
                    self.pool.exit_if_forked(error)
                    if index not in self._stopped:
                        self._raised.append((index, error))
                self.pool.exit_if_forked(None)
                with self._arrival:
                    self._running.discard(index)
                    self._arrival.notify_all()

        interval = sys.getswitchinterval()
        sys.setswitchinterval(_SWITCH_SECONDS)
        self._phase, self._began = "call", Real.clock()
        try:
            self._in_all(run_copy)
        finally:
            self._phase = "unwatched"
            sys.setswitchinterval(interval)
            if not self._away:  # or else the teardown, too, expects to be somewhere else
                self._empty_folder.close()

    def _arguments(self, kwargs: dict[str, Any], index: int, iteration: int) -> dict[str, Any]:
        arguments = for_iteration(kwargs, iteration, f"thread_{index}_iter_{iteration}")
        if "thread_index" in arguments:
            arguments["thread_index"] = index
        return arguments

    def _verdict(self) -> object:
        """Raise the worst error of any copy, or return what the test returned."""
        self.skip_if_void()
        if self._raised:
            raise self._worst_error()
        expected = self._threads * self._iterations
        if not expected or len(self._returned) != expected:
            pytest.fail(f"only {len(self._returned)} of {expected} runs happened", False)
        return next((value for value in self._returned if value is not None), None)

    def _worst_error(self) -> BaseException:
        self.item.stash[COPY_ERRORS] = [error for _, error in self._failures()]
        self.note_what_is_shared()
        return max((error for _, error in self._raised), key=self._severity)

    def note_what_is_shared(self) -> None:
        """Note what the copies share, before a teardown takes the test's instance away."""
        self._shared = shared_by_copies(self.item, is_per_thread=False)
        self._separable = separable_in(self.item)

    def _failures(self) -> list[tuple[int, BaseException]]:
        return [(index, error) for index, error in self._raised if self._severity(error) > 1]

    def _severity(self, error: BaseException) -> int:
        """0 for a skip, 1 for `pytest.xfail()`, 2 for what an xfail marker expects, else 3."""
        unittest = sys.modules.get("unittest")
        if isinstance(error, (pytest.skip.Exception, getattr(unittest, "SkipTest", ()))):
            return 0
        if isinstance(error, pytest.xfail.Exception):
            return 1
        expected = (marker.kwargs.get("raises") for marker in self.item.iter_markers("xfail"))
        return 2 if any(_is_raised(raises, error) for raises in expected) else 3

    def make_fixture(self, definition: Definition, make: Callable[[], object]) -> object:
        """Make a shared fixture that a copy asks for by name, on the main thread."""
        value = self.pool.on_main(make)
        if None in self._stopped:
            self._stop(self._stopped[None])
        if not self._has_cuda_context:  # the fixture may have made the first one
            make_current = self.pool.on_main(driver.context_for_threads)
            if callable(make_current):
                make_current()
        return value

    def close(self) -> None:
        may_end_a_context = not self._has_cuda_context and driver.initialised()
        if not self.pool.close(driver.keep_context if may_end_a_context else None):
            self.is_stuck = True

    def forget(self) -> None:
        """Drop the test's frames and values, since fixtures of wider scope may keep this object."""
        self._empty_folder.close()
        self._variables.close()
        self._raised, self._returned = [], []

    def account(self) -> Account:
        stop = next((change.text for change in self._stopped.values()), "")
        account = Account(
            threads=min(self.started, self._threads),
            why_alone=self._why_alone or stop,
            is_void=self.is_void,
            note="",
            details=[],
            fields={},
        )
        failed = len({index for index, _ in self._failures()}) or self.failed_softly
        if failed and self._threads > 1:
            account["note"] = text = f"{failed} of {self.started} copies failed"
            account["fields"].update(
                failed_copies=failed,
                shared_fixtures=self._shared,
                separable_fixtures=self._separable,
            )
            text += f". They share {', '.join(self._shared) or _ALWAYS_SHARED}."
            if self._separable:
                text += (
                    ' With fixtures = "per-thread" in the matrix, each copy has its own '
                    f"{', '.join(self._separable)}."
                )
            account["details"].append(text)
        if stop:
            account["details"].append(f"A copy had failed before the test was stopped: it {stop}.")
        if changes := list(self._changes_made)[:3]:
            account["details"].append(
                f"The copies share the process, and {', and '.join(changes)}"
                ". If that is meant, mark the test thread_unsafe, or give it threads = 1."
            )
        return account
