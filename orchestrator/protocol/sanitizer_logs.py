"""A sanitizer's log files, which a worker reads after each test and the supervisor at its end.

The sanitizer writes into a folder of the worker's, one file for each process. The worker notes
there how far it has read, so that each report is told once, also when the worker dies.
"""

from __future__ import annotations

import contextlib
import json
import mmap
import os
import re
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

_HOST_HEADLINES = (
    r"^(?:\S+: )?runtime error: .*",
    r"(?<=^SUMMARY: )\w+Sanitizer: .*",
    r"(?:(?<=WARNING: )|(?<=ERROR: )|(?<=FATAL: ))\w+Sanitizer: .*",
    r"\w+Sanitizer: CHECK failed.*",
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
    """None if the text holds only remarks, such as a count of suppressions."""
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
    for pattern in _HOST_HEADLINES:
        if found := re.search(pattern, log, re.MULTILINE):
            headline = found[0].strip()
            if "Sanitizer: " not in headline:
                headline = f"UndefinedBehaviorSanitizer: {headline}"
            return Report(headline[:1000], bounded(log.strip()))
    return None


def _condensed(text: str) -> str:
    """compute-sanitizer repeats an error for each thread of the kernel, with the whole stack."""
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
    """The folder of one worker."""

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
    """Whether a program or a library was compiled for one of the host's sanitizers."""
    try:
        with Real.File(path) as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return data.find(INSTRUMENTATION[sanitizer]) >= 0
    except (OSError, ValueError):
        return False
