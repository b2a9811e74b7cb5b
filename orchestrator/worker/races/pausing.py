"""Follow a thread through the suite and the library, and hold it at one place."""

from __future__ import annotations

import dis
import functools
import linecache
import os
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

from ...protocol.trials import Held, Stop, Zone
from ...protocol.unpatched import Real
from .pair import Turns
from .zones import Zones

_STORES = ("STORE_ATTR", "STORE_SUBSCR", "STORE_GLOBAL", "STORE_DEREF", "DELETE_SUBSCR")


def instructions(code: CodeType) -> Iterator[tuple[int, dis.Instruction]]:
    """Each instruction of a function, with its line."""
    lines = {at: line for start, end, line in code.co_lines() for at in range(start, end, 2)}
    for instruction in dis.get_instructions(code):
        yield lines.get(instruction.offset) or 0, instruction


@functools.cache
def _lines_of(code: CodeType) -> set[int | None]:
    return {line for *_, line in code.co_lines()}


def name_of(frame: FrameType) -> str:
    return getattr(frame.f_code, "co_qualname", frame.f_code.co_name)


def process_state() -> dict[str, object]:
    """What all threads of a process share, by its name."""
    state: dict[str, object] = {f"os.environ[{name!r}]": os.environ[name] for name in os.environ}
    state |= {f"sys.{name}": id(getattr(sys, name)) for name in ("stdin", "stdout", "stderr")}
    state |= {"the working folder": Real.getcwd(), "sys.path": [*sys.path], "sys.argv": [*sys.argv]}
    return state | {"the warning filters": id(warnings.filters)}


class Tracer:
    """Traces one thread of a pair. The library's code counts only where the suite has called it."""

    def __init__(self, zones: Zones, turns: Turns, index: int) -> None:
        self._zones, self._turns, self._index = zones, turns, index
        self._process = process_state()
        self._depth: Counter[str] = Counter()
        self._calls = 0  # from the suite into the library

    def __call__(self, frame: FrameType, event: str, _: object) -> Any:
        self._turns.step(self._index)
        if self.is_finished():
            sys.settrace(None)
            return None
        if frame.f_code.co_name == "<module>":  # Python lets one thread at a time import it
            frame.f_trace_lines = False
            self._depth["import"] += 1
            return self._in_import
        zone = self._zones.of_frame(frame)
        if self._depth["import"] or (zone != "suite" and not self._depth["suite"]):
            return None
        if not zone:
            return self._in_callee if frame.f_back and self.looks_inside(frame.f_back) else None
        frame.f_trace_lines = self.wants_lines(frame)
        self._depth[zone] += 1
        if zone == "library" and self._depth[zone] == 1:
            self._calls += 1
            self.at_edge(frame, "call")
        return self._in_frame

    def _in_import(self, frame: FrameType, event: str, _: object) -> Any:
        self._depth["import"] -= event == "return"
        return self._in_import

    def _in_callee(self, frame: FrameType, event: str, _: object) -> Any:
        if event == "line" and frame.f_back:
            self.inside(frame.f_back)
        return self._in_callee

    def _in_frame(self, frame: FrameType, event: str, _: object) -> Any:
        self._turns.step(self._index)
        zone = self._zones.of_frame(frame) or "library"
        self.in_frame(frame, event, zone)
        if event == "return":
            self._depth[zone] -= 1
            if zone == "library" and not self._depth[zone]:
                self.at_edge(frame, "return")
        return self._in_frame

    def is_finished(self) -> bool:
        """Whether the rest of the test may run at full speed."""
        return False

    def wants_lines(self, frame: FrameType) -> bool:
        return False

    def looks_inside(self, caller: FrameType) -> bool:
        return False

    def inside(self, caller: FrameType) -> None:
        """Called for each line of a function outside both zones, if it `looks_inside`."""

    def in_frame(self, frame: FrameType, event: str, zone: Zone) -> None:
        """Called for each event in a frame of the suite or the library."""

    def at_edge(self, frame: FrameType, event: str) -> None:
        """Called as the thread enters or leaves the library."""

    def finish(self) -> None:
        """Called as the test has ended."""

    def file_of(self, frame: FrameType) -> str:
        return self._zones.label(frame.f_globals["__file__"])

    def process_changes(self) -> list[str]:
        now, before = process_state(), self._process
        return sorted(name for name in now | before if now.get(name) != before.get(name))


class Pauser(Tracer):
    """Passes the turn on once, at its `Stop`."""

    def __init__(
        self, zones: Zones, turns: Turns, index: int, stop: Stop, tell: Callable[[Held], None]
    ) -> None:
        super().__init__(zones, turns, index)
        self._stop, self._tell = stop, tell
        self._times = self._steps = 0
        self._caller: FrameType | None = None  # on the line of an `inside`
        self._has_reached = False  # the function of an `after`
        self._write: tuple[FrameType, int] | None = None  # and the instruction's offset
        self.held_for = 0.0

    def is_finished(self) -> bool:
        return self._turns.is_done[1 - self._index]

    def wants_lines(self, frame: FrameType) -> bool:
        stop = self._stop
        is_here = self.file_of(frame) == stop.file and stop.line in _lines_of(frame.f_code)
        self._has_reached |= is_here and stop.at == "after"
        return is_here

    def in_frame(self, frame: FrameType, event: str, zone: Zone) -> None:
        stop = self._stop
        if self._write == (frame, frame.f_lasti) and event == "opcode":
            self._hold(frame)
        elif event == "line" and frame.f_lineno == stop.line:
            self._times += 1
            self._caller = frame if (self._times, stop.at) == (stop.nth, "inside") else None
            if self._times == stop.nth and stop.at == "line":
                self._hold(frame)
            elif self._times == stop.nth and stop.at == "write":
                self._hold_before_write(frame)

    def looks_inside(self, caller: FrameType) -> bool:
        return caller is self._caller and caller.f_lineno == self._stop.line

    def inside(self, caller: FrameType) -> None:
        self._steps += 1
        if self._steps == self._stop.step:
            self._hold(caller)

    def _hold_before_write(self, frame: FrameType) -> None:
        on_line = [found for line, found in instructions(frame.f_code) if line == frame.f_lineno]
        writes = [found for found in on_line if found.opname in _STORES]
        writes = writes or [found for found in on_line if found.opname.startswith("CALL")]
        if writes and writes[-1].offset > frame.f_lasti:
            self._write, frame.f_trace_opcodes = (frame, writes[-1].offset), True
        else:
            self._hold(frame)

    def at_edge(self, frame: FrameType, event: str) -> None:
        if event == "call" and self._stop.at in ("line", "write", "inside"):
            self._process = process_state()
        is_counted = (event, self._calls) == (self._stop.at, self._stop.nth)
        if is_counted or (self._has_reached and event == "return"):
            self._hold(frame)

    def _hold(self, frame: FrameType) -> None:
        self._stop, self._write, self._caller, self._has_reached = Stop("end"), None, None, False
        stack = []
        current: FrameType | None = frame
        while current:
            if self._zones.of_frame(current):
                source = linecache.getline(current.f_globals["__file__"], current.f_lineno).strip()
                stack.append((self.file_of(current), current.f_lineno, name_of(current), source))
            current = current.f_back
        began = Real.clock()
        self._tell(Held(stack=stack, call=self._calls, changes=self.process_changes()))
        self._turns.step(self._index)
        self.held_for = Real.clock() - began
