"""Tell when the tests imported a source tree in place of the wheel that the cell installed.

pytest puts the folder above a test's package first on the path, so in a flat layout the tree wins.
"""

from __future__ import annotations

import glob
import json
import os
import sys
import sysconfig
from collections.abc import Iterator
from importlib.machinery import EXTENSION_SUFFIXES

from ..link import Link

_ADVICE = (
    'Run the installed tests with pytest-args = ["--pyargs"] and the package\'s name in `tests`, '
    'move the package to src/, or set package = "editable".'
)


def _files_of_local_wheels(site: str) -> Iterator[str]:
    for origin in glob.glob(os.path.join(glob.escape(site), "*.dist-info", "direct_url.json")):
        with open(origin, encoding="utf-8") as file:
            source = json.load(file)
        if source["url"].startswith("file:") and not source.get("dir_info", {}).get("editable"):
            with open(os.path.join(os.path.dirname(origin), "RECORD"), encoding="utf-8") as record:
                yield from (line.partition(",")[0] for line in record)


def report_shadowed(link: Link) -> None:
    """Report modules that came from outside the wheel. A library makes the cell red."""
    if not os.path.exists(os.path.join(sys.prefix, "orchestrator-owner")):
        return  # the environment is the user's own, and so is the choice of what it imports
    site = sysconfig.get_path("platlib")
    for path in _files_of_local_wheels(site):
        name = path.partition(".")[0].removesuffix("/__init__").replace("/", ".")
        is_library = path.endswith(tuple(EXTENSION_SUFFIXES))
        is_at_the_top = path.endswith(".py") and "." not in name and name not in ("test", "tests")
        if not (is_library or is_at_the_top):
            continue
        loaded = getattr(sys.modules.get(name), "__file__", None)
        if not loaded or os.path.realpath(loaded).startswith(os.path.realpath(site) + os.sep):
            continue
        message = f"the tests imported {name} from {loaded}, not from the cell's wheel"
        if is_library:
            link.problem(message, _ADVICE)
            return
        link.notice(f"{message}. {_ADVICE}")
