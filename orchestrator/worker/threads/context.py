"""Keep a copy's context variables in step with the main thread's, where pytest's hooks run."""

from __future__ import annotations

import sys
from contextvars import Context, ContextVar, Token, copy_context
from typing import Any

_UNSET = object()
_DECIMAL_SETTINGS = ("prec", "rounding", "Emin", "Emax", "capitals", "clamp", "traps")


def _is_decimal(value: object) -> bool:
    """Whether this is a `decimal` context, which is changed in place and so cannot be shared."""
    return type(value) is getattr(sys.modules.get("decimal"), "Context", None)


def _own(value: Any) -> Any:
    return value.copy() if _is_decimal(value) else value


def _is_same(value: object, other: object) -> bool:
    if _is_decimal(value) and _is_decimal(other):
        return all(getattr(value, name) == getattr(other, name) for name in _DECIMAL_SETTINGS)
    return value is other


class Follower:
    """Repeats in the calling thread what has changed in another thread's context."""

    def __init__(self) -> None:
        self._known: dict[ContextVar[Any], object] = {}
        self._undo: dict[ContextVar[Any], tuple[object, Token[Any]]] = {}

    def start_from_here(self) -> None:
        """Take the calling thread's present values as known, so that they are not repeated."""
        self._known = {variable: _own(value) for variable, value in copy_context().items()}

    def follow(self, context: Context) -> None:
        for variable in {*context, *self._known}:
            value, before = context.get(variable, _UNSET), self._known.get(variable, _UNSET)
            if _is_same(value, before):
                continue
            self._known[variable] = _own(value)
            if variable in self._undo and _is_same(value, self._undo[variable][0]):
                variable.reset(self._undo.pop(variable)[1])  # back to this thread's own value
            elif value is not _UNSET:
                self._undo[variable] = before, variable.set(_own(value))

    def undo(self) -> None:
        """Take back each value that was repeated here, unless something has replaced it since."""
        for variable, (_, token) in self._undo.items():
            if _is_same(variable.get(_UNSET), self._known[variable]):
                variable.reset(token)
        self._known, self._undo = {}, {}
