"""Workers' logs. With secrets about, they reach the run's folder only once they are masked."""

from __future__ import annotations

import contextlib
import glob
import os
from collections.abc import Mapping
from pathlib import Path

from orchestrator import files
from orchestrator.protocol.masking import masked
from orchestrator.protocol.messages import MAX_TEXT

_MAX_LOG = 8 << 20
_COMMAND_LINE_SHOWN = 150
_CAPTURES = (".out", ".err")  # pytest's capture files, which matter only if their worker dies


def read_bounded(path: Path, start: int = 0, limit: int = MAX_TEXT) -> str:
    """A file's text from `start`, with the middle cut out if there is too much of it."""
    try:
        with path.open("rb") as file:
            cut = file.seek(0, os.SEEK_END) - start - limit
            file.seek(start)
            data = file.read(limit // 2 if cut > 0 else limit)
            if cut > 0:
                file.seek(-(limit // 2), os.SEEK_END)
                data += f"\n[... {cut:,} bytes cut ...]\n".encode() + file.read(limit // 2)
    except OSError:
        return ""
    return _decoded_on_windows(data) if os.name == "nt" else data.decode(errors="replace")


def _decoded_on_windows(data: bytes) -> str:
    """Decode each line as UTF-8 or else the code page, since a garbled secret is not masked."""
    lines = []
    for line in data.replace(b"\r\n", b"\n").split(b"\n"):
        try:
            lines.append(line.decode())
        except UnicodeDecodeError:
            lines.append(line.decode("mbcs", errors="replace"))
    return "\n".join(lines)


class Logs:
    """Says where a worker writes, and moves what it wrote to `folder` when it has ended."""

    def __init__(self, folder: Path, secrets: Mapping[str, str], raw: Path | None = None) -> None:
        self.folder = folder
        self.secrets = secrets
        if raw is None and secrets:
            import tempfile

            raw = Path(tempfile.mkdtemp(prefix="orchestrator-"))
        self.raw = raw or folder

    def prefix(self, worker: str) -> Path:
        """The path that a worker's files have, less their suffixes."""
        return self.raw / worker

    def log(self, worker: str) -> Path:
        return self.raw / f"{worker}.log"

    def events(self, worker: str) -> Path:
        """The file of a worker's events, which the worker masks itself."""
        return self.folder / f"{worker}.jsonl"

    def shortened(self, command_lines: list[str]) -> list[str]:
        """Shorten command lines for a report. Masking comes first, or half a secret would stay."""
        return [masked(line, self.secrets)[:_COMMAND_LINE_SHOWN] for line in command_lines]

    def captured_output(self, worker: str) -> str:
        """What pytest had captured of the phase that was running."""
        texts = ((name[1:], read_bounded(self.raw / (worker + name))) for name in _CAPTURES)
        return "\n".join(f"{f' Captured std{name} ':-^80}\n{text}" for name, text in texts if text)

    def publish(self, worker: str) -> None:
        unmasked = self.raw.glob(f"{glob.escape(worker)}.*") if self.raw != self.folder else None
        for path in unmasked or [self.raw / (worker + name) for name in (".log", *_CAPTURES)]:
            self._publish(path)

    def _publish(self, path: Path) -> None:
        with contextlib.suppress(OSError):
            is_capture, is_private = path.suffix in _CAPTURES, self.raw != self.folder
            if not is_capture and (is_private or path.stat().st_size > _MAX_LOG):
                text = masked(read_bounded(path, limit=_MAX_LOG), self.secrets)
                (self.folder / path.name).write_bytes(text.encode())
            if is_capture or is_private:
                path.unlink()

    def close(self) -> None:
        if self.raw != self.folder and self.raw.is_dir():
            for path in self.raw.iterdir():
                self._publish(path)
            with contextlib.suppress(OSError):
                files.remove_tree(self.raw)
