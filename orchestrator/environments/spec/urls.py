"""The URLs that packages come from."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from orchestrator.errors import UsageError


def is_url(text: str) -> bool:
    return re.match(r"\w+://", text) is not None


def path_of_url(url: str) -> Path:
    from urllib.parse import urlparse
    from urllib.request import url2pathname

    try:
        return Path(url2pathname(urlparse(url).path))
    except ValueError as error:
        raise UsageError(f"{url} is not a URL ({error}); write it as file:///path") from None


def url_of_origin(origin: Mapping[str, Any]) -> str:
    """Return the URL that installs again what a package's direct_url.json describes."""
    url: str = origin.get("url", "")
    if vcs := origin.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    return f"{url}#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else url


def without_credentials(text: str) -> str:
    """Drop passwords and tokens from URLs. The `git@` of an ssh URL is neither."""

    def kept(found: re.Match[str]) -> str:
        is_public = re.fullmatch(r"git@|([^:]*:)?\{env:\w+\}@", found[0])
        return found[0] if is_public else ""

    # The host starts after the last @, since user names and passwords may hold one too.
    return re.sub(r"(?<=://)[^/\s\"]+@", kept, text)
