"""Which of ModelOpt's algorithms a release loads: alone or in a mix, in dense layers or experts."""

import ast
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from qconvert.checkpoint.quantization.modelopt_algorithms import MIXED
from qconvert.servers.modelopt import ALONE, LEAST_CAPABILITY, MIXES, TAKES_MIX_FOR, key_of
from qconvert.servers.sglang.kernels import FP8_ON_MARLIN

from ..source import Source
from ..syntax import constants, function, functions, run, strings

SERVERS = ("vllm", "sglang")

_FILES = {
    "vllm": "model_executor/layers/quantization/modelopt.py",
    "sglang": "srt/layers/quantization/modelopt_quant.py",
}
# Alone, an algorithm's experts go to the one class of its config, which knows only these.
_OF_EXPERTS = {
    "ModelOptFp8MoEMethod": ["FP8"],
    "ModelOptNvFp4FusedMoE": ["NVFP4", "W4A16_NVFP4"],
    "ModelOptNvFp4FusedMoEMethod": ["NVFP4", "W4A16_NVFP4", "NVFP4_AWQ"],
    "ModelOptMxFp8FusedMoE": ["MXFP8"],
    "ModelOptInt8PbWoMoEMethod": ["INT8_PB_WO"],
}
_ROUTER = "_parse_modelopt_quant_config"


def read(source: Source) -> dict[str, Any]:
    tree = source.tree(_FILES[source.name])
    classes = {x.name: x for x in tree.body if isinstance(x, ast.ClassDef)}
    known, found = constants(tree), dict[str, Any]()
    experts = {x for name in classes for x in _OF_EXPERTS.get(name, ())}
    if source.name == "vllm":
        alone, takes_mix_for = set(known["QUANT_ALGOS"]) - {MIXED}, ["any"]
    else:
        alone = {"FP8"} | _listed(function(classes["ModelOptFp4Config"], "from_config"))
        if _route(source, {"quant_algo": "MXFP8"}) == "mxfp8":  # its own method, with experts
            alone, experts = alone | {"MXFP8"}, experts | {"MXFP8"}
        takes_mix_for = list(_mixes(source))
        if "use_marlin" in ast.unparse(classes["ModelOptFp8LinearMethod"]):
            found[FP8_ON_MARLIN] = True
    found[key_of(ALONE, False)], found[key_of(ALONE, True)] = sorted(alone), sorted(alone & experts)
    if mixed := classes.get("ModelOptMixedPrecisionConfig"):
        for is_experts, kinds in ((False, {"LinearBase"}), (True, {"FusedMoE", "RoutedExperts"})):
            found[key_of(MIXES, is_experts)] = sorted(_chosen(mixed, kinds, known))
        found[TAKES_MIX_FOR] = takes_mix_for
        least = function(mixed, "get_min_capability").body[-1]
        numbers = [x.value for x in ast.walk(least) if isinstance(x, ast.Constant)]
        found |= {LEAST_CAPABILITY: numbers[0]} if numbers else {}
    return found


def _listed(node: ast.AST) -> set[str]:
    """The algorithms in the list that it tests its own against."""
    tests = (x for x in ast.walk(node) if isinstance(x, ast.Compare))
    lists = (x.comparators[0] for x in tests if ast.unparse(x.left) == "quant_method")
    return {text for x in lists if isinstance(x, ast.List) for text in strings(x)}


def _chosen(config: ast.ClassDef, kinds: set[str], known: dict[str, Any]) -> set[str]:
    """Those that `get_quant_method` has a branch for, given a layer of one of these classes."""
    found: set[str] = set()
    for branch in function(config, "get_quant_method").body:
        if not (isinstance(branch, ast.If) and isinstance(branch.test, ast.Call)):
            continue
        if kinds.isdisjoint(x.id for x in ast.walk(branch.test) if isinstance(x, ast.Name)):
            continue
        for test in (x for x in ast.walk(branch) if isinstance(x, ast.If)):
            for compare in (x for x in ast.walk(test.test) if isinstance(x, ast.Compare)):
                if ast.unparse(compare.left) == "quant_algo":
                    other = compare.comparators[0]
                    found |= set(known[other.id]) if isinstance(other, ast.Name) else strings(other)
        called = (x.id for x in ast.walk(branch) if isinstance(x, ast.Name))
        found |= {"INT8_PB_WO" for name in called if name == "ModelOptInt8PbWoMoEMethod"}
    return found


def _mixes(source: Source) -> Iterator[str]:
    """SGLang takes any other mix for DeepSeek's W4AFP8."""
    for name, algorithm, model_type in (
        ("any", "FP8", "llama"),
        ("NVFP4", "NVFP4", "llama"),
        ("nemotron_h", "FP8", "nemotron_h"),
    ):
        settings = {"quant_algo": MIXED, "quantized_layers": {"x": {"quant_algo": algorithm}}}
        if _route(source, settings, model_type) == "modelopt_mixed":
            yield name


def _route(source: Source, settings: dict[str, Any], model_type: str = "llama") -> str | None:
    """The method that SGLang picks for a config."""
    if not (router := functions(source.tree("srt/configs/model_config.py")).get(_ROUTER)):
        return None
    names = run([router], {"unwrap_modelopt_quantization_config": lambda x: x["quantization"]})
    model = SimpleNamespace(hf_config=SimpleNamespace(model_type=model_type, architectures=[]))
    method: str | None = (names[_ROUTER](model, {"quantization": settings}) or {}).get(
        "quant_method"
    )
    return method
