"""Where a job finds the project, and where it gets nox-orchestrator."""

from __future__ import annotations

import json
import re
from importlib import metadata
from pathlib import Path

from orchestrator.environments.spec.urls import url_of_origin
from orchestrator.errors import UsageError


def folder_in_repository(root: Path) -> str:
    """Return the root's path within its repository, with a final slash; empty at the top."""
    top = next((folder for folder in (root, *root.parents) if (folder / ".git").exists()), root)
    folder = "".join(f"{part}/" for part in root.relative_to(top).parts)
    # Both services read an artifact's path as a glob with variables, and share no escape.
    if not re.fullmatch(r"[\w .+@/-]*", folder):
        raise UsageError(
            f"a pipeline cannot name the folder {folder!r}; "
            "rename it with letters, digits, spaces and . _ + @ -"
        )
    return folder


def own_origin() -> str | None:
    """Return the URL that this copy was installed from, if another machine can reach it.

    A bare name is no fallback: the project is not on PyPI, so anyone could take its name there.
    """
    try:
        text = metadata.distribution("nox-orchestrator").read_text("direct_url.json")
    except metadata.PackageNotFoundError:
        return None
    origin = json.loads(text or "{}")
    return None if origin.get("url", "file:").startswith("file:") else url_of_origin(origin)
