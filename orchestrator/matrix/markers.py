"""The grammar of pytest's `-m` expressions. pytest itself is only installed in the cells."""

from __future__ import annotations

import itertools
import keyword
import re
from collections.abc import Callable, Sequence

from orchestrator.matrix.kinds import Invalid

_TOKEN = re.compile(r"""[ \t]*([(),=]|'[^'\\]*'|"[^"\\]*"|[\w:+.\[\]\\/-]+)[ \t]*""")
_VALUE = re.compile(r"""['"].*|-?\d+|True|False|None""", re.DOTALL)
_END = ""
_MOST_NAMES = 10  # every combination of them is tried
_HasMarker = Callable[[str], bool]


def mistake_in(expression: str) -> str | None:
    """Say why pytest would refuse the expression, or return None if it takes it."""
    try:
        _evaluate(expression, bool)
    except Invalid as error:
        return str(error)
    except RecursionError:
        return "it is nested too deeply"
    return None


def is_covered(expression: str | None, others: Sequence[str]) -> bool:
    """Tell whether `others` are sure to select all that `expression` selects. None selects all."""
    expressions = [*others, *([] if expression is None else [expression])]
    if any(map(mistake_in, expressions)):  # it still holds a placeholder
        return False
    names: dict[str, bool] = {}
    for text in expressions:
        _evaluate(text, lambda name: names.setdefault(name, False))
    if len(names) > _MOST_NAMES:
        return False
    for values in itertools.product((False, True), repeat=len(names)):
        has = dict(zip(names, values, strict=True)).__getitem__
        is_selected = expression is None or _evaluate(expression, has)
        if is_selected and not any(_evaluate(other, has) for other in others):
            return False
    return True


def _evaluate(expression: str, has: _HasMarker) -> bool:
    tokens = _tokens(expression)
    value = _read_operands(tokens, has)
    _expect(tokens, _END)
    return value


def _tokens(expression: str) -> list[str]:
    """Split an expression into tokens, in reverse, so that `pop` gives the next."""
    tokens, position = [], 0
    while position < len(expression):
        if not (found := _TOKEN.match(expression, position)):
            raise Invalid(f"pytest cannot read {expression[position:][:20]!r}")
        tokens.append(found[1])
        position = found.end()
    return [_END, *reversed(tokens)]


def _unexpected(wanted: str, token: str) -> Invalid:
    return Invalid(f"{wanted} should come before {token!r}" if token else f"{wanted} is missing")


def _accept(tokens: list[str], *wanted: str) -> bool:
    if tokens[-1] not in wanted:
        return False
    tokens.pop()
    return True


def _expect(tokens: list[str], wanted: str) -> None:
    if not _accept(tokens, wanted):
        raise _unexpected(repr(wanted) if wanted else "`and` or `or`", tokens[-1])


def _read_operands(tokens: list[str], has: _HasMarker) -> bool:
    alternatives = [_read_operand(tokens, has)]
    while tokens[-1] in ("and", "or"):
        if tokens.pop() == "or":
            alternatives.append(True)
        alternatives[-1] &= _read_operand(tokens, has)
    return any(alternatives)


def _read_operand(tokens: list[str], has: _HasMarker) -> bool:
    if _accept(tokens, "not"):
        return not _read_operand(tokens, has)
    if _accept(tokens, "("):
        value = _read_operands(tokens, has)
        _expect(tokens, ")")
        return value
    name = tokens.pop()
    if name in (_END, "and", "or") or name[0] in "),='\"":
        raise _unexpected("a marker's name", name)
    return has(f"{name}{_read_arguments(tokens)}" if _accept(tokens, "(") else name)


def _read_arguments(tokens: list[str]) -> dict[str, str]:
    arguments: dict[str, str] = {}
    while not arguments or _accept(tokens, ","):
        name = tokens.pop()
        if not name.isidentifier() or keyword.iskeyword(name) or name in arguments:
            raise Invalid("a marker's arguments are distinct name=value pairs")
        _expect(tokens, "=")
        arguments[name] = tokens.pop()
        if not _VALUE.fullmatch(arguments[name]):
            raise Invalid(f"{name} takes text in quotes, a whole number, True, False or None")
    _expect(tokens, ")")
    return arguments
