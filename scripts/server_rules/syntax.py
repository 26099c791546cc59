"""Take values and functions out of a file that cannot be imported here."""

import __future__

import ast
from collections.abc import Iterable, Iterator
from contextlib import suppress
from copy import copy
from typing import Any

from .index import Unreadable


def assignments(statements: Iterable[ast.AST]) -> Iterator[tuple[str, ast.expr]]:
    for node in statements:
        if isinstance(node, ast.Assign):
            yield ast.unparse(node.targets[0]), node.value
        elif isinstance(node, ast.AnnAssign) and node.value:
            yield ast.unparse(node.target), node.value


def constants(tree: ast.Module) -> dict[str, Any]:
    """Those of a module's globals that need nothing from elsewhere, and call no function."""
    found: dict[str, Any] = {}
    for name, value in assignments(tree.body):
        calls = (x.func for x in ast.walk(value) if isinstance(x, ast.Call))
        if all(isinstance(x, ast.Attribute) and x.attr == "items" for x in calls):
            with suppress(NameError):
                found[name] = eval(compile(ast.Expression(value), name, "eval"), dict(found))
    return found


def strings(node: ast.AST) -> set[str]:
    values = (x.value for x in ast.walk(node) if isinstance(x, ast.Constant))
    return {x for x in values if isinstance(x, str)}


def functions(tree: ast.AST) -> dict[str, ast.FunctionDef]:
    """Methods too. Of two with one name, the outer or the first."""
    found = [x for x in ast.walk(tree) if isinstance(x, ast.FunctionDef)]
    return {x.name: x for x in reversed(found)}


def function(tree: ast.AST, name: str) -> ast.FunctionDef:
    if name not in (found := functions(tree)):
        raise Unreadable(f"it has no function {name}")
    return found[name]


def run(statements: Iterable[ast.stmt], names: dict[str, Any]) -> dict[str, Any]:
    """In `names`, which it returns. Functions lose their decorators, and annotations stay text."""
    body = [copy(x) for x in statements]
    for node in body:
        if isinstance(node, ast.FunctionDef):
            node.decorator_list = []
    flags = __future__.annotations.compiler_flag
    exec(compile(ast.Module(body, []), "<release>", "exec", flags), names)
    return names
