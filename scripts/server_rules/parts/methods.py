"""The values of `quant_method`, and of ModelOpt's `quant_algo`, that a release may take."""

import ast
import re
from typing import Any

from qconvert.servers.releases.quantization import ALGORITHMS

from ..source import Source, Unreadable, parsed
from ..syntax import assignments, constants, function, strings

SERVERS = ("vllm", "sglang")

_FOLDERS = {"vllm": "model_executor/layers/quantization", "sglang": "srt/layers/quantization"}
_OVERRIDE = "override_quantization_method"
_METHOD = re.compile(r"[a-z][a-z0-9_-]+")


def read(source: Source) -> dict[str, Any]:
    """A method counts if some platform has it, or if another's class may claim it."""
    folder = _FOLDERS[source.name]
    tree = source.tree(f"{folder}/__init__.py")
    tables = [x for name, x in assignments(tree.body) if re.search("Methods|_METHODS", name)]
    calls = (x for x in ast.walk(tree) if isinstance(x, ast.Call))
    tables += [x for x in calls if ast.unparse(x.func).endswith("_METHODS.update")]
    if not (methods := {x for table in tables for x in strings(table)}):
        raise Unreadable(f"{folder}/__init__.py has no table of methods")
    for file in source.files(f"{folder}/**/*.py"):
        if f"def {_OVERRIDE}" in file.read_text(encoding="utf-8"):
            tests = ast.walk(function(parsed(file), _OVERRIDE))
            compared = (x for x in tests if isinstance(x, ast.Compare) and _asks_for_method(x))
            methods |= {x for test in compared for y in test.comparators for x in strings(y)}
    found: dict[str, Any] = {x: True for x in methods if _METHOD.fullmatch(x)}
    if source.has(modelopt := f"{folder}/modelopt.py"):
        found[ALGORITHMS] = constants(source.tree(modelopt)).get("QUANT_ALGOS")
    return found


def _asks_for_method(test: ast.Compare) -> bool:
    return "method" in ast.unparse(test.left)
