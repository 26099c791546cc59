"""Compiles a file into its top-level definitions, so that each can be run when it is first needed.

A constructor is made to go on after a statement that fails. Most of one is about shapes and
kernels, which stand-ins cannot give, and which decide no tensor's name.
"""

import __future__

import ast
import hashlib
import marshal
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from types import CodeType
from typing import Any

FAILED = "__failed__"  # called in place of a statement that fails; gives what its targets take
STAR = "*"
# An import is its level, its module, and the name taken from it, or "" for the module itself.
Definition = CodeType | tuple[int, str, str]

_SALT = (sys.version + Path(__file__).read_text(encoding="utf-8")).encode()
_BLOCKS = ("body", "orelse", "finalbody", "handlers")


def definitions(file: Path, cache: Path) -> dict[str, list[Definition]]:
    """What binds each name, in order. Most files are the same in the next release."""
    text = file.read_bytes()
    kept = cache / hashlib.sha256(_SALT + file.name.encode() + text).hexdigest()
    if not kept.exists():
        cache.mkdir(parents=True, exist_ok=True)
        partial = kept.with_suffix(".partial")
        partial.write_bytes(marshal.dumps(_compiled(ast.parse(text), file.name)))
        partial.replace(kept)
    return dict(marshal.loads(kept.read_bytes()))


def _compiled(tree: ast.Module, file: str) -> dict[str, list[Definition]]:
    found: dict[str, list[Definition]] = defaultdict(list)
    for statement in (x for top in tree.body for x in _at_run_time(top)):
        if isinstance(statement, ast.Import | ast.ImportFrom):
            for name, imported in _imports(statement):
                found[name].append(imported)
        elif names := set(_bound(statement)):
            if isinstance(statement, ast.ClassDef):
                _prepare(statement)
            flags = __future__.annotations.compiler_flag
            code = compile(ast.Module([statement], []), file, "exec", flags, dont_inherit=True)
            for name in names:
                found[name].append(code)
    return dict(found)


def _at_run_time(statement: ast.stmt) -> list[ast.stmt]:
    if isinstance(statement, ast.If) and ast.unparse(statement.test).endswith("TYPE_CHECKING"):
        return statement.orelse if not isinstance(statement.test, ast.UnaryOp) else statement.body
    return [statement]


def _imports(statement: ast.Import | ast.ImportFrom) -> Iterator[tuple[str, Definition]]:
    for alias in statement.names:
        if isinstance(statement, ast.ImportFrom):
            yield alias.asname or alias.name, (statement.level, statement.module or "", alias.name)
        else:
            top = alias.name.partition(".")[0]
            yield alias.asname or top, (0, alias.name if alias.asname else top, "")


def _bound(node: Any) -> Iterator[str]:
    """Setting an attribute or an item of something counts as a part of its definition."""
    if isinstance(node, ast.ClassDef | ast.FunctionDef):
        yield node.name
    elif isinstance(node, ast.Import | ast.ImportFrom):
        yield from (name for name, _ in _imports(node))
    for target in _targets(node):
        while isinstance(target, ast.Attribute | ast.Subscript):
            target = target.value
        if isinstance(target, ast.Name):
            yield target.id
    if isinstance(node, ast.If | ast.Try | ast.ExceptHandler | ast.With | ast.For):
        for inner in (x for block in _BLOCKS for x in getattr(node, block, ())):
            yield from _bound(inner)


def _targets(node: ast.AST) -> list[ast.expr]:
    if isinstance(node, ast.AnnAssign) and node.value:
        return [node.target]
    targets = node.targets if isinstance(node, ast.Assign) else []
    return [x for y in targets for x in (y.elts if isinstance(y, ast.Tuple) else [y])]


def _prepare(definition: ast.ClassDef) -> None:
    for method in (x for x in definition.body if isinstance(x, ast.FunctionDef)):
        if method.name in ("__init__", "__init_subclass__", "__post_init__"):
            method.body = list(map(_going_on, method.body))
        elif method.name.lstrip("_").startswith("forward"):  # never run, and slow to compile
            method.body = [ast.copy_location(ast.Pass(), method)]


def _going_on(statement: ast.stmt) -> ast.stmt:
    if isinstance(statement, ast.If | ast.For | ast.With):
        for block in (getattr(statement, x, []) for x in _BLOCKS):
            block[:] = map(_going_on, block)
    at: Any = {"lineno": statement.lineno, "col_offset": 0}
    call = ast.Call(ast.Name(FAILED, ast.Load(), **at), [], [], **at)
    targets = [x for x in _targets(statement) if type(x) in (ast.Name, ast.Attribute)]
    instead = ast.Assign(targets, call, **at) if targets else ast.Expr(call, **at)
    handler = ast.ExceptHandler(ast.Name("Exception", ast.Load(), **at), None, [instead], **at)
    return ast.Try([statement], [handler], [], [], **at)
