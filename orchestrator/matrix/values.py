"""The kinds of value that belong to one key or a few: requirements, commands, CI steps."""

from __future__ import annotations

import re
from typing import Any

from orchestrator.matrix import markers, placeholders
from orchestrator.matrix.kinds import (
    FLAG,
    PATH,
    TEXT,
    Invalid,
    Kind,
    Place,
    Table,
    expected,
    list_of,
    mapping_of,
    read_text,
    table_of,
)
from orchestrator.matrix.placeholders import ForeignLine, ShellLine


def _read_word(value: Any, place: Place) -> str:
    return str(value).lower() if isinstance(value, bool) else read_text(value, place)


WORD = Kind(_read_word, {"type": ["string", "number", "boolean"]})
WORDS = list_of(WORD)
TEXTS = list_of(TEXT)
PATHS = list_of(PATH)
ENV = mapping_of(TEXT, r"[^=\0]+", "a variable's name cannot hold =")


def not_empty(kind: Kind, advice: str) -> Kind:
    def read(value: Any, place: Place) -> Any:
        if value in ([], "", [""]):
            raise Invalid(f"is empty{advice}")
        return kind.read(value, place)

    return Kind(read, {**kind.schema, "not": {"enum": [[], ""]}})


def _read_command(value: Any, place: Place) -> Any:
    if isinstance(value, str) and len(value.split()) > 1:
        raise Invalid(
            'is not run by a shell; write a list of words, such as ["make", "tests"], '
            'or ["bash", "-c", "LINE"]'
        )
    return TEXTS.read(value, place)


COMMAND = not_empty(Kind(_read_command, TEXTS.schema), "; name a program and its arguments")


def _read_dependency(value: Any, place: Place) -> str:
    text = read_text(value, place).strip()
    if not text or (text.startswith("-") and not text.startswith("-e ")):
        raise expected("a requirement or a path; uv's options go in uv.toml", value)
    return text.replace("\\", "/")


def _read_bindings(value: Any, place: Place) -> str | bool:
    return False if value is False or value == "false" else _read_dependency(value, place)


DEPENDENCIES = list_of(Kind(_read_dependency, {"type": "string"}))
BINDINGS = Kind(_read_bindings, {"anyOf": [{"type": "string"}, {"const": False}]})


def _read_tests(value: Any, place: Place) -> Any:
    return False if value is False else PATHS.read(value, place)


TESTS = Kind(_read_tests, {"anyOf": [*PATHS.schema["anyOf"], {"const": False}]})


def _read_environment(value: Any, place: Place) -> Any:
    if isinstance(value, list):
        return COMMAND.read(value, place)
    if not (isinstance(value, str) and value.strip()):
        raise expected('"current", a path, or a command as a list of words', value)
    return PATH.read(value, place)


ENVIRONMENT = Kind(_read_environment, TEXTS.schema)


def _read_lock(value: Any, place: Place) -> Any:
    if value is True:
        raise expected('a file such as "uv.lock", or false', value)
    return False if value is False or value == "false" else PATH.read(value, place)


LOCK = Kind(_read_lock, BINDINGS.schema)


def _read_markers(value: Any, place: Place) -> str:
    if isinstance(value, list):
        value = " or ".join(f"({_read_markers(item, place)})" for item in value)
    text = read_text(value, place)
    # With a placeholder, it is read again once that is filled.
    if not placeholders.names_in(text) and (mistake := markers.mistake_in(text)):
        wanted = expected('a pytest -m expression such as "slow and not ipc"', value)
        raise Invalid(f"{wanted}: {mistake}")
    return text


MARKERS = Kind(_read_markers, TEXTS.schema)


def _read_pattern(value: Any, place: Place) -> str:
    text = read_text(value, place)
    if not text:
        raise Invalid("is empty, which would excuse every failure; name the error")
    try:
        re.compile(text)
    except (re.error, OverflowError, RecursionError) as error:
        raise Invalid(f"not a regular expression: {error}") from None
    return text


ERROR_PATTERN = Kind(_read_pattern, {"type": "string"})


def _read_passed_through(value: Any, place: Place) -> Any:
    if isinstance(value, dict):
        return {key: _read_passed_through(item, place) for key, item in value.items()}
    if isinstance(value, list):
        return [_read_passed_through(item, place) for item in value]
    return value if isinstance(value, int) else read_text(value, place)


PASSED_THROUGH = Kind(_read_passed_through, {"type": ["string", "array", "object"]})


def _read_line(value: Any, place: Place) -> ShellLine:
    if not isinstance(value, str) or not value.strip():
        raise expected("a shell line in quotes", value)
    return ShellLine(read_text(value, place))


def _read_action(value: Any, place: Place) -> str:
    text = read_text(value, place)
    is_action = re.fullmatch(r"\./[\w ./+@-]*|docker://[\w./:@-]+|[\w.-]+/[\w./-]+@[\w./+-]+", text)
    if placeholders.COMMIT in text:
        raise Invalid("GitHub reads an action's name before any job runs; remove {commit}")
    if not is_action and not placeholders.names_in(text):
        raise expected('an action such as "owner/name@v1" or "./.github/actions/name"', value)
    return text


def _read_shell(value: Any, place: Place) -> str:
    text = read_text(value, place)
    is_shell = re.fullmatch(r"bash|sh|pwsh|powershell|cmd|python|\w[\w ./:=+-]* \{0\}", text)
    if not is_shell and not placeholders.names_in(text):
        shells = 'bash, sh, pwsh, powershell, cmd, python, or a command such as "bash -el {0}"'
        raise expected(shells, value)
    return text


_INPUTS = mapping_of(WORD, r"[A-Za-z_][A-Za-z0-9_-]*", "use letters, digits, _ and -")
_STEP_TABLE = table_of(
    {
        "run": Kind(_read_line, {"type": "string"}).described("A shell line."),
        "shell": Kind(_read_shell, {"type": "string"}).described("What runs the line."),
        "continue-on-error": FLAG.described("The job goes on if this step fails."),
        "uses": Kind(_read_action, {"type": "string"}).described("An action, on GitHub only."),
        "with": _INPUTS.described("The action's inputs."),
        "env": _INPUTS.described("The action's variables."),
    }
)


def _read_ci_step(value: Any, place: Place) -> Table:
    if not isinstance(value, dict):
        return {"run": _read_line(value, place)}
    if ("run" in value) == ("uses" in value):
        raise Invalid("give a step either `run` or `uses`")
    if "run" in value and value.keys() & {"with", "env"}:
        raise Invalid("`with` and `env` are for `uses`; a shell line can export its own variables")
    if "uses" in value and "shell" in value:
        raise Invalid("`shell` is for `run`; remove it")
    step: Table = _STEP_TABLE.read(value, place)
    if "run" in step and step.get("shell", "bash") != "bash":
        step["run"] = ForeignLine(step["run"])
    return step


CI_STEP = Kind(_read_ci_step, {"anyOf": [{"type": "string"}, _STEP_TABLE.schema]})
