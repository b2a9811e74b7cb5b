"""A variable that marks the processes of a run, and their descendants, as ours."""

from __future__ import annotations

from collections.abc import Mapping

LINEAGE = "ORCHESTRATOR_LINEAGE"


def mark_of(run_mark: str, name: str) -> str:
    """The mark of one worker or command of a run, or of all its builds."""
    return f"{run_mark}/{name}/"


def marked(environ: Mapping[str, str], mark: str) -> dict[str, str]:
    """Marks add up, so that a run inside a test belongs to both runs."""
    return {**environ, LINEAGE: f"{environ.get(LINEAGE, '')} {mark}".strip()}
