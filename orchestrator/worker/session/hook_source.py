"""What the code of a plugin's hook shows of its purpose, read before it is called."""

from __future__ import annotations

import ast
import inspect
import sys
import textwrap
import types
from collections.abc import Callable, Iterator

Hook = Callable[..., object]

_MOST_FUNCTIONS = 50
_NOT_FOLLOWED = frozenset((*sys.stdlib_module_names, "_pytest", "pytest", "pluggy"))


def module_source(hook: Hook) -> str:
    """The text of the file that defines a hook, or nothing if there is none."""
    code = getattr(inspect.unwrap(hook), "__code__", None)
    try:
        with open(code.co_filename if code else "", encoding="utf-8", errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def words_reached(hook: Hook) -> set[str]:
    """The names and strings in a hook, and in the helper functions that it refers to."""
    words: set[str] = set()
    owner = getattr(hook, "__self__", None)
    functions: list[object] = [inspect.unwrap(getattr(hook, "__func__", hook))]
    for function in functions:
        if not isinstance(function, types.FunctionType) or len(functions) > _MOST_FUNCTIONS:
            continue
        own = set(_words_of(function.__code__))
        words |= own
        scopes = [function.__globals__, vars(type(owner))]
        modules = (function.__globals__.get(word) for word in own)
        scopes += [vars(one) for one in modules if issubclass(type(one), types.ModuleType)]
        for helper in (scope.get(word) for scope in scopes for word in own):
            if _is_the_suites(helper) and helper not in functions:
                functions.append(helper)
    return words


def _is_the_suites(helper: object) -> bool:
    is_function = type(helper) is types.FunctionType
    return is_function and (helper.__module__ or "").partition(".")[0] not in _NOT_FOLLOWED


def _words_of(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, str):
            yield constant
        elif isinstance(constant, types.CodeType):
            yield from _words_of(constant)


def takes_items_singly(hook: Hook) -> bool:
    """Whether a collection hook only marks, keeps or drops each test for its own sake.

    Such a hook does the same whether it is given all tests at once or one module at a time.
    """
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(hook)))
    except (OSError, TypeError, SyntaxError):
        return False
    parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
    return all(_is_harmless(node, parents) for node in ast.walk(tree) if _is_items(node))


def _is_items(node: ast.AST) -> bool:
    if isinstance(node, ast.Attribute):
        return node.attr == "items" and ast.unparse(node.value).endswith("session")
    return isinstance(node, ast.Name) and node.id == "items"


def _is_harmless(use: ast.AST, parents: dict[ast.AST, ast.AST]) -> bool:
    match parent := parents[use]:
        case ast.For() | ast.comprehension() | ast.If() | ast.UnaryOp() | ast.Delete():
            return True
        case ast.Attribute(attr="remove" | "clear"):
            return True
        case ast.Assign(targets=targets, value=value) if use in targets:
            return isinstance(value, (ast.Name, ast.List, ast.ListComp)) and not _joins(value)
        case ast.Subscript(slice=ast.Slice(lower=None, upper=None, step=None)):
            return _is_harmless(parent, parents)
        case ast.Call(func=ast.Name(id="list" | "tuple" | "filter")):
            return _is_harmless(parent, parents)
        case ast.Attribute(attr="copy"):
            return _is_harmless(parents[parent], parents)
    return False


def _joins(value: ast.AST) -> bool:
    """As in `[*fast, *slow]`, or a comprehension over buckets."""
    if isinstance(value, ast.ListComp):
        return len(value.generators) > 1
    return isinstance(value, ast.List) and bool(value.elts)
