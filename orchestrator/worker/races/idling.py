"""Tell a thread that is blocked from one that is slow."""

from __future__ import annotations

import faulthandler
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator

from ...protocol.trials import Outcome
from ...protocol.unpatched import Real, read_file
from ..gauges import GIB, Process

Note = Callable[[Outcome], None]

DEADLOCK_SECONDS = 1  # beyond the test's own waits
FIXTURE_SECONDS = 60
_POLL_SECONDS = 0.002
_FROZEN_SECONDS = 5


def is_running(thread: threading.Thread) -> bool:
    """Whether Linux says that a thread uses or waits for a CPU or a disk. Elsewhere, False."""
    state = read_file(f"/proc/self/task/{thread.native_id}/stat").rpartition(b")")[2]
    return state[1:2] in (b"R", b"D")


class Idleness:
    """How long some threads have made no step and used no CPU."""

    def __init__(self) -> None:
        self._steps: Hashable = None
        self._since = Real.clock()

    def seconds(self, steps: Hashable, threads: Iterable[threading.Thread]) -> float:
        if steps != self._steps or any(map(is_running, threads)):
            self._steps, self._since = steps, Real.clock()
        return Real.clock() - self._since


def end_after(seconds: float) -> None:
    """Write all stacks and exit, unless this is called again in time. It needs no GIL."""
    faulthandler.dump_traceback_later(seconds, file=2, exit=True)


def end_in_deadlock() -> None:
    end_after(0.01)  # `dump_traceback` would wait for the other threads
    Real.sleep(FIXTURE_SECONDS)


def give_up(note: Note) -> None:
    note({"void": "it takes too long or too much memory", "ended": True})
    Real.exit(0)


def polls(seconds: float, is_over: Callable[[], bool], note: Note) -> Iterator[None]:
    """Yield until `is_over`. A trial that takes too long or too much memory ends here, void."""
    process, began, armed = Process(), Real.clock(), 0.0
    most_memory = process.resident() + GIB
    while not is_over():
        if Real.clock() > began + seconds or process.resident() > most_memory:
            give_up(note)
        if Real.clock() > armed + 1:  # a deadlock may hold the GIL, and so stop this thread too
            end_after(_FROZEN_SECONDS)
            armed = Real.clock()
        yield
        Real.sleep(_POLL_SECONDS)
    end_after(FIXTURE_SECONDS)
