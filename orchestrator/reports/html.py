"""report.html: one file that needs no network."""

from __future__ import annotations

import binascii
import hashlib
from pathlib import Path

from orchestrator.files import writing
from orchestrator.record.types import Record
from orchestrator.reports.common import ENTITIES, legible
from orchestrator.reports.page import data
from orchestrator.reports.summary import headline

_PAGE = Path(__file__).with_name("page")
# They become one script, so each can use the names of the others.
_SCRIPTS = (
    *("dom", "view", "lists", "record", "filters"),
    *("tests", "causes", "overview", "timeline", "findings", "main"),
)


def _read(name: str) -> str:
    return (_PAGE / name).read_text(encoding="utf-8")


def _source(text: str) -> str:
    digest = binascii.b2a_base64(hashlib.sha256(text.encode()).digest(), newline=False)
    return f"'sha256-{digest.decode()}'"


def _policy(style: str, script: str) -> str:
    """The content security policy: only this style and script apply, and nothing is fetched."""
    return (
        f"default-src 'none'; style-src {_source(style)}; script-src {_source(script)}; "
        "base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
    )


def write_html(record: Record, path: Path) -> None:
    style, script = _read("style.css"), "\n".join(_read(f"{name}.js") for name in _SCRIPTS)
    # The headline stands in the markup, for viewers that run no script.
    words = {
        name: legible(text).translate(ENTITIES) for name, text in headline(record)._asdict().items()
    }
    before, after = _read("template.html").split("{data}")
    with writing(path) as file:
        file.write(before.format(policy=_policy(style, script), style=style, **words))
        file.writelines(data.pieces(record))
        file.write(after.format(script=script))
