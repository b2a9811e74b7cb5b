"""Watch over a trial: note what it sees, tell a blocked thread from a slow one, and end a hang."""

from __future__ import annotations

import faulthandler
import json
import os
import sys
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping

from ...protocol.masking import masked
from ...protocol.messages import bounded
from ...protocol.outcomes import without_colours
from ...protocol.trials import Outcome
from ...protocol.unpatched import Real, read_file
from ..gauges import GIB, Process

DEADLOCK_SECONDS = 1  # beyond the test's own waits
_FIXTURE_SECONDS = 60
_POLL_SECONDS = 0.002
_FROZEN_SECONDS = 4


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


class Monitor:
    """Makes a trial's two files, unless another worker has."""

    def __init__(self, path: str, secrets: Mapping[str, str]) -> None:
        self._secrets = secrets
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
        self._outcome = os.open(path, flags | os.O_EXCL, 0o600)
        self._stacks = os.open(f"{path}.stacks", flags, 0o600)

    def note(self, outcome: Outcome) -> None:
        Real.write(self._outcome, f"{json.dumps(outcome)}\n".encode())

    def note_error(self, text: str, details: str) -> None:
        text, details = (masked(without_colours(part), self._secrets) for part in (text, details))
        self.note({"error": text.partition("\n")[0][:300], "details": bounded(details)})

    def close(self) -> None:
        os.close(self._outcome)
        os.close(self._stacks)

    def begin(self) -> None:
        """Call this in the trial's own process."""
        faulthandler.enable(self._stacks)
        self._end_after(_FIXTURE_SECONDS)
        if sys.platform != "win32":
            import resource

            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    def take_output(self) -> None:
        """Keep what C code says as it dies. Call it after the set-up, whose end restores both."""
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        os.dup2(self._stacks, 2)

    def _end_after(self, seconds: float) -> None:
        """Write all stacks and exit, unless this is called again in time. It needs no GIL."""
        faulthandler.dump_traceback_later(seconds, file=self._stacks, exit=True)

    def end_in_deadlock(self) -> None:
        self._end_after(0.01)  # `dump_traceback` would wait for the other threads
        Real.sleep(_FIXTURE_SECONDS)

    def give_up(self) -> None:
        self.note({"void": "it takes too long or too much memory", "ended": True})
        Real.exit(0)

    def polls(self, seconds: float, is_over: Callable[[], bool]) -> Iterator[None]:
        """Yield until `is_over`. A trial that takes too long or too much memory ends here, void."""
        process, began, armed = Process(), Real.clock(), 0.0
        most_memory = process.resident() + GIB
        while not is_over():
            if Real.clock() > began + seconds or process.resident() > most_memory:
                self.give_up()
            if Real.clock() > armed + 1:  # a deadlock may hold the GIL, and so stop this thread too
                self._end_after(_FROZEN_SECONDS)
                armed = Real.clock()
            yield
            Real.sleep(_POLL_SECONDS)
        self._end_after(_FIXTURE_SECONDS)
