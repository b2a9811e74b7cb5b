"""Fill the placeholders of a matrix, in two passes.

Axes and vars are filled when the matrix is read. `{root}` and `{env:NAME}` wait until a cell
runs, so that the record holds no secret and no path of the machine that wrote it. `{out}` then
becomes `OUT`, which is replaced each time that its command starts.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from orchestrator.errors import suggest
from orchestrator.matrix.kinds import Invalid

_NAME = r"env:\w+|[A-Za-z_][\w-]*"
TOKEN = re.compile(rf"\{{\{{(?:({_NAME})\}}\}})?|\{{({_NAME})\}}")
# What {commit} becomes in [ci]. Each service puts the commit in its place, once that is known.
COMMIT = "@ORCHESTRATOR_COMMIT@"
OUT = "\0out"  # no setting or variable can hold a NUL
_MAX_LENGTH = 100_000
_PLAIN_VALUE = re.compile(r"[\w@%+=:,./-]*", re.ASCII)
_QUOTING = re.compile(r"""\\?['"]|\\[\\$]|\$\(|[()]""")
_COMMENT = re.compile(r"(?m)^\s*#.*\n")


def key_of(name: str) -> str:
    return name.replace("-", "_")


def strings_in(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Yield every string below a value, with its dotted key."""
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, dict):
        for name, item in value.items():
            yield from strings_in(item, f"{key}.{name}" if key else name)
    elif isinstance(value, list):
        for item in value:
            yield from strings_in(item, key)


def names_in(value: Any) -> set[str]:
    tokens = (token for _, text in strings_in(value) for token in TOKEN.finditer(text))
    return {token[2] for token in tokens if token[2]}


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {key: map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [map_strings(item, change) for item in value]
    return value


def cell_values(cell: str, axes: Mapping[str, str], variables: Mapping[str, str]) -> dict[str, str]:
    """Return what a cell's placeholders stand for. An axis wins over a var, and both over ours."""
    values = {"cell": escaped(cell), **{key_of(name): value for name, value in variables.items()}}
    values.update((key_of(axis), escaped(value)) for axis, value in axes.items())
    if "cuda" in axes:
        values.update(zip(("cuda_major", "cuda_minor"), axes["cuda"].split("."), strict=False))
    return values


def fill(text: str, values: Mapping[str, str], within: tuple[str, ...] = ()) -> str:
    """Fill in axes and vars. Escapes stay for `finish`."""
    if isinstance(text, ShellLine):
        return _fill_shell_line(text, values)

    def replacement(token: re.Match[str]) -> str:
        name = token[2]
        if not name or name == "root" or name.startswith("env:"):
            return token[0]
        if name == "out" and name not in values:
            return token[0]
        if name in within or len(within) > 20:
            raise Invalid(f"the var {{{name}}} refers to itself; break the cycle")
        if key_of(name) not in values:
            raise Invalid(_unknown(name, values))
        value = values[key_of(name)]
        return fill(value, values, (*within, name)) if "{" in value else value

    filled = TOKEN.sub(replacement, text)
    if len(filled) > _MAX_LENGTH:
        raise Invalid(f"grows past {_MAX_LENGTH} characters; shorten it or its vars")
    return filled


def _unknown(name: str, values: Mapping[str, str]) -> str:
    if key_of(name) == "cuda_minor" and "cuda_major" in values:
        return '{cuda_minor} needs a cuda value with a minor version, such as "13.0"'
    if name == "commit":
        return "{commit} has a value only under [ci]; a test can read it with `git rev-parse HEAD`"
    advice = suggest(name, {*values, "root", "out", "cuda_major", "cuda_minor"} - {key_of(name)})
    return f"unknown placeholder {{{name}}}; {advice} (for a literal brace, write {{{{)"


def finish(text: str, root: str, environ: Mapping[str, str] | None) -> str:
    """Fill in `{root}`, escapes and, given an `environ`, `{env:NAME}`."""

    def replacement(token: re.Match[str]) -> str:
        escaped, name = token.groups()
        if not name:
            return f"{{{escaped}}}" if escaped else "{"
        if name == "root":
            return root
        if name == "out":
            return OUT
        if environ is None or not name.startswith("env:"):
            return token[0]
        if name[4:] not in environ:
            raise Invalid(f"{{{name}}} is not set; export {name[4:]} and run again")
        return environ[name[4:]]

    return TOKEN.sub(replacement, text)


def escaped(text: str) -> str:
    """Escape a text so that it comes out of both passes as it went in."""
    return re.sub(rf"\{{(?:(?:{_NAME})(\}}))?", r"{\g<0>\1", text)  # {{name}}, or a lone {{


class ShellLine(str):
    """Text that a shell will run. It is filled in one pass, and `${NAME}` is the shell's own."""


class ForeignLine(ShellLine):
    """Text for another shell than bash, for which no value can be quoted."""


def _fill_shell_line(line: str, values: Mapping[str, str]) -> str:
    """Fill a line of `ci.before`, quoting each value so that it cannot become code."""
    filled, position = "", 0
    for token in TOKEN.finditer(line):
        filled += line[position : token.start()]
        position = token.end()
        if token[2] and line.endswith("$", 0, token.start()):
            filled += token[0]
            continue
        text = fill(token[0], values)
        if late := names_in(text):
            raise Invalid(
                f"{{{min(late)}}} has no value before a job starts; "
                "the line runs in the project's root, and reads a variable as $NAME"
            )
        text = finish(text, "", None)
        if token[2] and not _PLAIN_VALUE.fullmatch(text):
            if isinstance(line, ForeignLine):
                raise Invalid(
                    f"{token[0]} is {text!r}, which only bash can take as text; "
                    "export it in a line before this step, and read that variable"
                )
            text = _as_text(text, _open_quote(filled))
        filled += text
    return filled + line[position:]


def _as_text(value: str, open_quote: str) -> str:
    quoted = value.replace("'", "'\\''")
    return f"{open_quote}'{quoted}'{open_quote}"


def _open_quote(start_of_line: str) -> str:
    """Return the quote character that is still open at the end of this text, if any."""
    opened = [""]
    for mark in _QUOTING.findall(_COMMENT.sub("", start_of_line)):
        inside = opened[-1]
        if inside == "'":
            if mark.endswith("'"):  # a backslash escapes nothing here
                opened.pop()
        elif inside == '"':
            if mark == '"':
                opened.pop()
            elif mark == "$(":
                opened.append("")
        elif mark in ("'", '"'):
            opened.append(mark)
        elif mark in ("(", "$("):
            opened.append("")
        elif mark == ")" and len(opened) > 1:
            opened.pop()
    return opened[-1]
