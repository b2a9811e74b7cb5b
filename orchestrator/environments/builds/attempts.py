"""What one run has tried to build, so that no other cell of it tries again."""

from pathlib import Path
from typing import NamedTuple

from orchestrator.errors import CannotRun


class Attempts(NamedTuple):
    """Shared by the threads that build a run's environments."""

    made: set[Path]  # environments, and builds of source trees
    failed: dict[tuple[object, ...], CannotRun]  # by source tree, interpreter and settings
