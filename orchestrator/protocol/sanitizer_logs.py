"""Read a sanitizer's logs: in a worker after each test, and in the supervisor at its end.

The sanitizer writes into a folder of the worker's, one file for each process. The worker notes
there how far it has read, so that each report is told once, also when the worker dies.
"""

from __future__ import annotations

import contextlib
import json
import mmap
import os
import re
import struct
from typing import NamedTuple

from .choices import Sanitizer
from .messages import bounded
from .unpatched import Real, read_file

DEVICE_TOOLS: tuple[Sanitizer, ...] = ("memcheck", "racecheck", "initcheck", "synccheck")
# What code that was compiled for each of the other sanitizers calls.
INSTRUMENTATION: dict[Sanitizer, bytes] = {
    "thread": b"__tsan_func_entry",
    "address": b"__asan_init",
    "undefined": b"__ubsan_handle_",
}
LOG_NAME = "log"
_STATE_NAME = "state.json"
# For 32 and 64 bits: where the section headers are; a section's type, start, size and link; a
# symbol's name, binding and section.
_ELF_LAYOUTS = {
    b"\x7fELF\x01": ("=32xI10xHH", "=4xI8xIII", "=I8xBxH"),
    b"\x7fELF\x02": ("=40xQ10xHH", "=4xI16xQQI", "=IBxH16x"),
}
_SHT_DYNSYM, _STB_GLOBAL = 11, 1

_HOST_HEADLINES = (
    r"^(?:.+: )?runtime error: .*",
    r"(?<=^SUMMARY: )\w+Sanitizer: .*",
    r"(?:(?<=WARNING: )|(?<=ERROR: )|(?<=FATAL: ))\w+Sanitizer: .*",
    r"\w+Sanitizer: CHECK failed.*",
)
_RACE_START = re.compile(r"^(?==+\nWARNING: ThreadSanitizer)", re.MULTILINE)
# An access whose first frame outside the runtime is in the interpreter, or in one of its headers.
_IN_PYTHON = re.compile(
    r" of size \d+ at .*\n(?: +#\d+ .*\(lib(?:clang_rt\.)?tsan.*\n)*"
    r" +#\d+ .*(?:\((?:lib)?python3[\w.]*\+0x|/include/python3)"
)
# All that the host's sanitizers say when nothing is wrong, or when that has been reported already.
_HOST_REMARK = re.compile(
    r"^ThreadSanitizer: (reported \d+ warnings|Matched \d+ suppressions.*(\n\d+ \w+:.*)*)"
    r"|^Suppressions used:(\n +\w.*)*|^[-=]+$"
    r"|^WARNING: found \d+ unrecognized flag.*(\n +\S+)*"
    r"|^==\d+==(WARNING: (ASan (doesn't fully support|is ignoring)|\w+Sanitizer failed to allocate)"
    r"|Running thread \d+ was not suspended).*"
    r"|^(False positive error reports may follow|For details see http).*",
    re.MULTILINE,
)
_DEVICE_PREFIX = "========="
# compute-sanitizer's remarks on the process as a whole, each with the lines indented below it.
_DEVICE_REMARK = re.compile(
    rf"^{_DEVICE_PREFIX} (COMPUTE-SANITIZER|\w+ SUMMARY:|Target application|Info:"
    rf"|Error: (process didn't terminate|Target application|No attachable process))"
    rf".*\n?({_DEVICE_PREFIX}  +.*\n?)*",
    re.MULTILINE,
)
# The interpreter's own C frames, and pytest's frames around the test.
_IDLE_FRAMES = re.compile(
    r"\n +Host Frame: .* in (lib)?python[\d.t]*(\.so[\d.]*)?$"
    r"|\n +Host Frame: pytest_pyfunc_call in .*(\n +Host Frame: .*)*",
    re.MULTILINE,
)


class Report(NamedTuple):
    """All that a sanitizer has reported since the last look."""

    headline: str  # the first error, in one line
    text: str  # with the stacks

    @property
    def outside_any_test(self) -> str:
        return f"outside any test: {self.headline}"


def parse(sanitizer: Sanitizer, log: str) -> Report | None:
    """Return the report in a log, or None if it holds only remarks known to be harmless."""
    if sanitizer in DEVICE_TOOLS:
        log = _DEVICE_REMARK.sub("", log.replace("\r\n", "\n"))
        lines = [line.removeprefix(_DEVICE_PREFIX).removeprefix(" ") for line in log.splitlines()]
        text = _condensed("\n".join(lines).strip())
        if not text:
            return None
        what, where, *_ = *(line.strip() for line in text.splitlines()[:2]), ""
        if where.startswith("at "):
            what += f" {where}"
        return Report(f"{sanitizer}: {what}"[:1000], bounded(text))
    if sanitizer == "thread":  # so that one in Python is not the headline, nor crowds others out
        log = "".join(
            sorted(_RACE_START.split(log), key=lambda part: bool(_IN_PYTHON.search(part)))
        )
    for pattern in _HOST_HEADLINES:
        if found := re.search(pattern, log, re.MULTILINE):
            headline = found[0].strip()
            if "Sanitizer: " not in headline:
                headline = f"UndefinedBehaviorSanitizer: {headline}"
            return Report(headline[:1000], bounded(log.strip()))
    if unknown := _HOST_REMARK.sub("", log).strip():
        headline = f"the sanitizer wrote what may be an error: {unknown.splitlines()[0]}"
        return Report(headline[:1000], bounded(log.strip()))
    return None


def _condensed(text: str) -> str:
    """Show each error once. compute-sanitizer repeats it for each thread, with the whole stack."""
    alike: dict[tuple[str, ...], list[str]] = {}
    for error in _IDLE_FRAMES.sub("", text).split("\n\n"):
        lines = error.splitlines()
        frames = (line for line in lines if " Frame: " in line)
        alike.setdefault((*lines[:2], *frames), []).append(error)
    parts = []
    for first, *others in alike.values():
        parts.append(first)
        if others:
            parts.append(f"(and {len(others)} more with the same error and stacks)")
    return "\n\n".join(parts)


class Logs:
    """The sanitizer logs of one worker and its children, and how far they have been read."""

    def __init__(self, files: str) -> None:
        self.folder = f"{files}.sanitizer"
        self._prefix = os.path.join(self.folder, "")
        try:
            state = json.loads(read_file(self._prefix + _STATE_NAME))
        except ValueError:
            state = {}
        self._read: dict[str, int] = state.get("read", {})
        self.was_loaded: bool = state.get("was_loaded", False)

    def unread_sizes(self) -> dict[str, int]:
        sizes = {}
        with contextlib.suppress(OSError):
            for name in Real.listdir(self.folder):
                if name.startswith(LOG_NAME):
                    sizes[name] = Real.stat(self._prefix + name).st_size - self._read.get(name, 0)
        return {name: size for name, size in sizes.items() if size > 0}

    def take_text(self) -> str:
        texts = []
        for name in sorted(self.unread_sizes()):
            start = self._read.get(name, 0)
            data = read_file(self._prefix + name, start)
            self._read[name] = start + len(data)
            texts.append(data.decode(errors="replace"))
        if texts:
            self.save()
        return "\n".join(texts)

    def save(self) -> None:
        state = json.dumps({"read": self._read, "was_loaded": self.was_loaded})
        with contextlib.suppress(OSError), Real.File(self._prefix + _STATE_NAME, "w") as file:
            file.write(state.encode())


def is_instrumented(path: str, sanitizer: Sanitizer) -> bool:
    """Tell whether a program or a library was compiled for one of the host's sanitizers.

    Such code imports the sanitizer's functions. A compiler's library only holds their names.
    """
    return any(name.startswith(INSTRUMENTATION[sanitizer]) for name in dynamic_symbols(path))


def dynamic_symbols(path: str, *, defined: bool = False) -> list[bytes]:
    """Return the symbols that an ELF file needs from others, or else those that it defines."""
    try:
        with Real.File(path) as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            header, section, symbol = _ELF_LAYOUTS[data[:5]]
            start, size, count = struct.unpack_from(header, data)
            sections = [struct.unpack_from(section, data, start + n * size) for n in range(count)]
            _, start, size, link = next(fields for fields in sections if fields[0] == _SHT_DYNSYM)
            names = sections[link][1]
            return [
                data[names + name : data.find(b"\0", names + name)]
                for name, info, home in struct.iter_unpack(symbol, data[start : start + size])
                if (home != 0 if defined else home == 0 and info >> 4 == _STB_GLOBAL)
            ]
    except (OSError, ValueError, LookupError, StopIteration, struct.error):
        return []
