"""Find the lines that a test runs, and those that touch state which another thread can see.

Those only order the trials and name their findings. What the test itself changes under the library
also helps to tell whose race it is.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import inspect
import types
from collections import Counter
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

from ...protocol.trials import Outcome, Touch, Zone
from .pair import Pair
from .pausing import Tracer, instructions, name_of
from .zones import Zones

_LOOKS_AT_A_LINE = 3
_MOST_VISITS = 30  # to a function, since tracing its lines is slow
_MOST_OBJECTS = 200
_MISSING = object()
_CODE = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, types.MethodType)
_CODE += (CodeType, FrameType, property, classmethod, staticmethod, types.MethodDescriptorType)  # type: ignore[assignment]
_PLAIN = (str, bytes, int, float, type(None))
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "DELETE_ATTR")

Read = Callable[[], object]


def is_a(value: object, kinds: Any) -> bool:
    """`isinstance` without asking the object, which may be a proxy."""
    return issubclass(type(value), kinds)


@functools.cache
def _chains(code: CodeType) -> dict[int, list[list[str]]]:
    """For each line, its dotted names: "GLOBAL", "DEREF" or "FAST", a variable, and attributes."""
    found: dict[int, list[list[str]]] = {}
    chain: list[str] = []
    for line, instruction in instructions(code):
        name, value = instruction.opname, instruction.argval
        if name in _ATTRIBUTES:
            chain.append(value)
        elif name.endswith(("_GLOBAL", "_DEREF")) or "LOAD_FAST" in name:
            for variable in value if isinstance(value, tuple) else [value]:
                chain = [name.split("_")[1], variable]
                found.setdefault(line, []).append(chain)
        elif name not in ("COPY", "DUP_TOP", "EXTENDED_ARG"):
            chain = []
    return found


def attribute(holder: object, name: str) -> object:
    """Read an attribute without running any code of its holder's."""
    value = inspect.getattr_static(holder, name, _MISSING)
    if is_a(value, types.MemberDescriptorType) and not is_a(holder, type):
        with contextlib.suppress(AttributeError):
            return value.__get__(holder)
    return value


def _contents(value: object) -> list[int]:
    """The identities of an object and of those near it."""
    found, level = [id(value)], [value]
    for _ in range(3):
        level = [member for member in level if not is_a(member, _CODE + _PLAIN)]
        for member in level:  # a dict that is made on first use must not look like a change
            with contextlib.suppress(Exception):
                object.__getattribute__(member, "__dict__")
        level = gc.get_referents(*level)
        found += [len(level), *map(id, level[-_MOST_OBJECTS:])]
        del level[_MOST_OBJECTS:]
    return found


class Surveyor(Tracer):
    """Looks at a line's objects before and after it. `old` are those from before any test."""

    def __init__(self, zones: Zones, pair: Pair, old: set[int]) -> None:
        super().__init__(zones, pair.turns, 0)
        self._old = old
        self._times: Counter[tuple[str, int]] = Counter()
        self._calls_of = Counter[int]()
        self._steps_inside = Counter[tuple[str, int, int]]()
        self._files: dict[str, Zone] = {}
        self._touches: dict[tuple[str, int, str, str], Touch] = {}
        self._watched: dict[FrameType, list[tuple[Touch, Read, object, list[int]]]] = {}
        self._written: list[str] = []
        self._changes: set[str] = set()
        self._new: dict[tuple[str, str, str], Read] = {}  # by the file and function that read it
        self._as_left: dict[tuple[str, str, str], object] = {}  # by the last call into the library
        self._patched: set[tuple[str, str, str]] = set()
        first, second = (item.funcargs for item in pair.items)
        self._names = {
            id(value): f"the fixture {name}"
            for name, value in first.items()
            if value is second.get(name) and not is_a(value, _CODE + _PLAIN)
        }
        self._is_suites = dict.fromkeys(self._names.values(), True)

    def _touch(self, touch: Touch) -> None:
        file, line, _, deed, state = touch
        self._touches.setdefault((file, line, deed, state), touch)

    def wants_lines(self, frame: FrameType) -> bool:
        calls = self._calls_of[id(frame.f_code)] = self._calls_of[id(frame.f_code)] + 1
        return calls <= _MOST_VISITS

    def looks_inside(self, caller: FrameType) -> bool:
        return bool(self._watched.get(caller))

    def inside(self, caller: FrameType) -> None:
        for touch, *_ in self._watched.get(caller, [])[:1]:
            self._steps_inside[touch[:3]] += 1

    def at_edge(self, frame: FrameType, event: str) -> None:
        self.finish()
        if event == "return":
            with contextlib.suppress(Exception):
                self._as_left = {key: read() for key, read in self._new.items()}

    def finish(self) -> None:
        left, self._as_left = self._as_left, {}
        with contextlib.suppress(Exception):
            self._patched.update(key for key in left if self._new[key]() is not left[key])

    def in_frame(self, frame: FrameType, event: str, zone: Zone) -> None:
        if event in ("line", "return"):
            with contextlib.suppress(Exception):  # some proxies defeat even `getattr_static`
                self._look(frame, event, zone)

    def _look(self, frame: FrameType, event: str, zone: Zone) -> None:
        for (file, line, nth, _, state), read, _kept, before in self._watched.pop(frame, ()):
            if _contents(read()) != before:
                self._touch((file, line, nth, "writes", state))
                self._written.append(state)
        if event == "return":
            return
        place = self.file_of(frame), frame.f_lineno
        self._files[place[0]] = min(zone, self._files.get(place[0], zone))  # "library", if any is
        self._times[place] = nth = self._times[place] + 1
        while self._written:
            self._touch((*place, nth, "follows a write", self._written.pop()))
        if nth > _LOOKS_AT_A_LINE:
            frame.f_trace_lines = nth <= 10 * _MOST_VISITS
            return
        if zone == "suite":
            self._changes.update(self.process_changes())
        watched = self._watched[frame] = []
        for chain in _chains(frame.f_code).get(frame.f_lineno, ()):
            for state, read in self._shared_along(frame, chain, zone == "suite"):
                touch: Touch = (*place, nth, "reads", state)
                watched.append((touch, read, value := read(), _contents(value)))
                if not is_a(value, _CODE) and value is not _MISSING:
                    self._touch(touch)
                if zone == "library" and id(value) not in self._old:
                    self._new[place[0], name_of(frame), state] = read

    def _shared_along(
        self, frame: FrameType, chain: list[str], is_suites: bool
    ) -> Iterator[tuple[str, Read]]:
        """Name each step of a dotted name that another thread can reach, and say how to read it."""
        kind, variable, *attributes = chain
        state: str | None
        if kind == "GLOBAL":
            read: Read = functools.partial(frame.f_globals.get, variable, _MISSING)
            state = f"{frame.f_globals.get('__name__')}.{variable}"
        else:
            value = frame.f_locals.get(variable, _MISSING)
            read, state = lambda: value, self._names.get(id(value))
            if not state and id(value) in self._old and not is_a(value, _CODE + _PLAIN):
                state = f"{variable} in {frame.f_code.co_name}"
        for name in [*attributes, None]:
            holder = read()
            if state:
                is_suites = self._is_suites.setdefault(state, is_suites)
                if not is_a(holder, _CODE + _PLAIN):
                    self._names.setdefault(id(holder), state)
                yield state, read
            if name is None or holder is _MISSING:
                return
            if is_a(holder, types.ModuleType):
                owner = str(attribute(holder, "__name__"))
                state, is_suites = f"{owner}.{name}", self._zones.of_module(owner) == "suite"
            elif is_a(holder, type):
                state = f"{type.__getattribute__(holder, '__name__')}.{name}"
            elif state or attribute(holder, name) is attribute(type(holder), name):
                holder, state = holder if state else type(holder), f"{type(holder).__name__}.{name}"
            read = functools.partial(attribute, holder, name)

    def findings(self) -> Outcome:
        lines: dict[str, list[int]] = {}
        for file, line in self._times:
            lines.setdefault(file, []).append(line)
        writes = {touch[:3] for touch in self._touches.values() if touch[3] == "writes"}
        return Outcome(
            lines=lines,
            zones=self._files,
            touches=list(self._touches.values()),
            steps_inside=[
                (*visit, n) for visit, n in self._steps_inside.items() if visit in writes
            ],
            suites_own=[state for state, is_suites in self._is_suites.items() if is_suites],
            changes=sorted(self._changes),
            patched=sorted(self._patched),
        )
