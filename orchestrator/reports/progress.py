"""Progress while a run goes: live on a terminal, plain lines elsewhere."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, TextIO, cast

from orchestrator.record.types import FAILING, Result, Test

if TYPE_CHECKING:
    from rich.live import Live

Row = tuple[str, str, int, int, int]  # cell, what it is doing, done, planned, failed

_PLAIN_EVERY = 15.0
_LIVE_EVERY = 0.1
_LIVE_AFTER = 0.5  # a shorter run is not worth importing rich for
_LIVE_ROWS = 20


class ProgressDisplay:
    """A run's `Listener` for people. It prints only the first failure of each cause."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._is_live = stream.isatty()
        self._live: Live | None = None
        self._seen: set[Hashable] = set()
        self._due = time.monotonic() + (_LIVE_AFTER if self._is_live else _PLAIN_EVERY)

    def say(self, text: str) -> None:
        from orchestrator.reports.common import printable  # not before the first worker starts

        if self._live:
            self._live.console.print(printable(text), markup=False, highlight=False, emoji=False)
        else:
            with contextlib.suppress(OSError):  # a closed terminal must not cost the reports
                print(printable(text), file=self._stream, flush=True)

    def result(self, cell: str, test_id: str, result: Result, verbose: bool) -> None:
        if verbose or (result["outcome"] in FAILING and self._is_new_cause(test_id, result)):
            self.say(f"{cell}: {result['outcome'].upper()} {test_id}")

    def _is_new_cause(self, test_id: str, result: Result) -> bool:
        from orchestrator.record.causes import signatures

        marks = signatures(cast(Test, {**result, "id": test_id}))
        is_new = self._seen.isdisjoint(marks)
        self._seen.update(marks)
        return is_new

    def show(self, progress: Sequence[Row]) -> None:
        now = time.monotonic()
        if now < self._due:
            return
        self._due = now + (_LIVE_EVERY if self._is_live else _PLAIN_EVERY)
        if self._is_live:
            with contextlib.suppress(OSError):
                self._draw(progress)
            return
        for cell, doing, done, planned, failed in progress:
            if doing == "building":
                self.say(f"{cell}: still building its environment")
            elif doing == "setting up":
                self.say(f"{cell}: still running its setup")
            elif doing not in ("done", "waiting"):
                self.say(f"{cell}: {_counts(done, planned, failed)} ({doing})")

    def _draw(self, progress: Sequence[Row]) -> None:
        from rich.console import Console
        from rich.live import Live
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        if self._live is None:
            self._live = Live(
                console=Console(file=self._stream), auto_refresh=False, transient=True
            )
            self._live.start()
        grid = Table.grid(padding=(0, 2))
        busiest = sorted(progress, key=lambda row: row[1] in ("done", "waiting"))[:_LIVE_ROWS]
        for cell, doing, done, planned, failed in (row for row in progress if row in busiest):
            colour = "red" if failed else "green"
            bar = ProgressBar(
                max(planned, 1), done, 24, complete_style=colour, finished_style=colour
            )
            grid.add_row(Text(cell), bar, Text(_counts(done, planned, failed)), Text(doing, "dim"))
        self._live.update(grid, refresh=True)

    def close(self) -> None:
        if self._live:
            with contextlib.suppress(OSError):
                self._live.stop()
            self._live = None


def _counts(done: int, planned: int, failed: int) -> str:
    counts = f"{done} done, {planned} found so far"
    return f"{counts}, {failed} failed" if failed else counts
