"""Follow a function's syntax tree with only some of its arguments known.

This is for code that cannot simply be called, because it needs a batch, a cache or a GPU. A branch
whose test can be evaluated is taken or left. Otherwise both sides are read, as uncertain, and
nothing in them is run.
"""

import ast
import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any

from ...source import parsed
from .lazy_import import Placeholder, compiled

UNKNOWN = Placeholder("unknown")
_DEEPEST = 3  # in calls of an object's own methods


@dataclass
class Trace:
    """`reached` has each simple statement that may run, and whether it is sure to."""

    reached: list[tuple[ast.stmt, bool]] = field(default_factory=list)
    error: str = ""  # of a `raise` or an `assert` that is sure to fail
    result: Any = UNKNOWN
    failures: list[str] = field(default_factory=list)  # where the stand-ins fell short

    def statements(self, only_certain: bool = False) -> Iterator[ast.stmt]:
        return (node for node, is_certain in self.reached if is_certain or not only_certain)


@cache
def nodes_in(node: ast.AST) -> tuple[ast.AST, ...]:
    return tuple(ast.walk(node))


@cache
def names_in(node: ast.AST) -> frozenset[str]:
    """Of variables and of attributes."""
    inner = nodes_in(node)
    attributes = (x.attr for x in inner if isinstance(x, ast.Attribute))
    return frozenset((*attributes, *_variables(node)))


@cache
def _variables(node: ast.AST) -> frozenset[str]:
    return frozenset(x.id for x in nodes_in(node) if isinstance(x, ast.Name))


@cache
def _assigned(node: ast.AST) -> tuple[ast.Name | ast.Attribute, ...]:
    places = (x for x in nodes_in(node) if isinstance(x, ast.Name | ast.Attribute))
    return tuple(x for x in places if isinstance(x.ctx, ast.Store))


@cache
def _own_calls(node: ast.AST) -> tuple[tuple[str, ast.Call], ...]:
    calls = (x for x in nodes_in(node) if isinstance(x, ast.Call))
    methods = ((x.func, x) for x in calls if isinstance(x.func, ast.Attribute))
    return tuple((x.attr, call) for x, call in methods if getattr(x.value, "id", "") == "self")


@cache
def _definition(file: str, line: int) -> ast.FunctionDef:
    def search(node: ast.AST) -> Iterator[ast.FunctionDef]:
        for x in ast.iter_child_nodes(node):
            if isinstance(x, ast.stmt) and line <= (x.end_lineno or 0):
                if isinstance(x, ast.FunctionDef) and line <= x.lineno:
                    yield x
                yield from search(x)

    return next(search(parsed(Path(file))))


def follow(function: Any, /, **known: Any) -> Trace:
    """Statements that are sure to run, and whose values are known, do run."""
    trace = Trace()
    trace.result = _Frame(function, known, trace, 0).run(True)
    return trace


class _Frame:
    def __init__(self, function: Any, known: dict[str, Any], trace: Trace, depth: int) -> None:
        function = inspect.unwrap(getattr(function, "__func__", function))
        code = function.__code__
        self.file, self.trace, self.depth = code.co_filename, trace, depth
        self.node = _definition(self.file, code.co_firstlineno)
        self.scope = function.__globals__
        self.values = dict.fromkeys(code.co_varnames + code.co_cellvars, UNKNOWN) | known
        self.result, self.may_have_returned = UNKNOWN, False

    def run(self, is_certain: bool) -> Any:
        self._block(self.node.body, is_certain)
        return UNKNOWN if self.may_have_returned else self.result

    def _value(self, node: ast.expr) -> Any:
        used = {x: self.values[x] for x in _variables(node) if x in self.values}
        if any(x is UNKNOWN for x in used.values()):
            return UNKNOWN
        # As globals too, since a comprehension sees no locals of `eval`.
        scope = used | {x: self.scope[x] for x in ("__builtins__", "__package__")}
        try:
            return eval(compiled(node, self.file), scope)
        except Exception as error:
            self.trace.failures.append(f"{self.file}:{node.lineno}: {error!r}")
            return UNKNOWN

    def _truth(self, node: ast.expr) -> bool | None:
        if isinstance(node, ast.BoolOp):
            decides, is_open = isinstance(node.op, ast.Or), False
            for part in node.values:
                if (truth := self._truth(part)) is decides:
                    return decides
                is_open |= truth is None
            return None if is_open else not decides
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            return None if (truth := self._truth(node.operand)) is None else not truth
        sides = [node.left, *node.comparators] if isinstance(node, ast.Compare) else []
        if any(_is_made_up(self._value(x)) for x in sides):
            return None
        return None if isinstance(value := self._value(node), Placeholder) else bool(value)

    def _block(self, body: Sequence[ast.stmt], is_certain: bool) -> bool:
        """False if it cannot reach its end."""
        # The function itself is taken past its shortcuts, such as one for an empty batch.
        return all(
            self._statement(node, is_certain and not (self.depth and self.may_have_returned))
            for node in body
        )

    def _statement(self, node: ast.stmt, is_certain: bool) -> bool:
        if isinstance(node, ast.If):
            if (truth := self._truth(node.test)) is not None:
                return self._block(node.body if truth else node.orelse, is_certain)
            return self._block(node.body, False) | self._block(node.orelse, False)
        if isinstance(node, ast.With | ast.Try):
            return self._block(node.body, is_certain)
        if isinstance(node, ast.For | ast.While | ast.FunctionDef):
            return self._block(node.body, False) or True
        self.trace.reached.append((node, is_certain))
        if isinstance(node, ast.Raise | ast.Assert):
            return self._passes(node, is_certain)
        for name, call in _own_calls(node):
            self._enter(name, call, is_certain)
        if isinstance(node, ast.Return):
            self.may_have_returned |= not is_certain
            self.result = self._value(node.value) if node.value and is_certain else UNKNOWN
            return False
        self._execute(node, is_certain)
        return not self.trace.error

    def _passes(self, node: ast.Raise | ast.Assert, is_certain: bool) -> bool:
        if isinstance(node, ast.Assert) and self._truth(node.test) is not False:
            return True
        if is_certain and not self.trace.error:
            said = node.exc if isinstance(node, ast.Raise) else node.msg
            text = self._value(said) if said else UNKNOWN
            self.trace.error = ast.unparse(node) if text is UNKNOWN else str(text)
        return False

    def _enter(self, name: str, call: ast.Call, is_certain: bool) -> None:
        owner = self.values.get("self")
        method = inspect.getattr_static(type(owner), name, None)
        if isinstance(method, FunctionType) and self.depth < _DEEPEST:
            names = list(inspect.signature(method).parameters)[1:]
            given = [
                *zip(names, call.args, strict=False),
                *((x.arg, x.value) for x in call.keywords),
            ]
            known = {key: self._value(x) for key, x in given if key} | {"self": owner}
            _Frame(method, known, self.trace, self.depth + 1).run(is_certain)

    def _execute(self, node: ast.stmt, is_certain: bool) -> None:
        is_import = isinstance(node, ast.Import | ast.ImportFrom)
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.BoolOp) and is_certain:
            # `a and b` may be settled by one side alone.
            truth, place = self._truth(node.value), node.targets[0]
            if truth is False and isinstance(place, ast.Name):
                self.values[place.id] = False
                return
        assigned = {x.id for x in _assigned(node) if isinstance(x, ast.Name)}
        scope = {x: self.values[x] for x in _variables(node) if x in self.values}
        scope = {x: y for x, y in scope.items() if y is not UNKNOWN or x not in assigned}
        if is_import or (is_certain and not any(x is UNKNOWN for x in scope.values())):
            scope |= {x: self.scope[x] for x in ("__builtins__", "__package__")}
            try:
                exec(compiled(node, self.file), scope)
            except Exception as error:
                self.trace.failures.append(f"{self.file}:{node.lineno}: {error!r}")
            else:
                self.values |= {x: y for x, y in scope.items() if not x.startswith("__")}
                return
        self.values |= dict.fromkeys(assigned, UNKNOWN)


def _is_made_up(value: Any) -> bool:
    """What a placeholder returned is unknown. One of its constants, such as a dtype, is not."""
    return value is UNKNOWN or (isinstance(value, Placeholder) and "._result" in repr(value))
