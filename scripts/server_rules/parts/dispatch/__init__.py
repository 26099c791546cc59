"""Which class a release of SGLang gives each scheme on each GPU, and how it matches entries.

The release's own CompressedTensorsConfig is asked, about layers that are stand-ins.
"""

import ast
import logging
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any
from unittest.mock import MagicMock

import compressed_tensors.quantization  # noqa: F401  (slow, so before the releases' processes fork)
import torch

from qconvert.checkpoint.quantization import compressed_tensors as dialect
from qconvert.formats import fp8, int8
from qconvert.formats.base import Arguments
from qconvert.formats.schemes import SCHEMES, Scheme, scheme_for
from qconvert.servers.sglang.kernels import dispatch_key

from ...source import Source, Unreadable
from .layers import REFUSALS, layer_of
from .matching import read_matching
from .stand_ins import Machine

SERVERS = ("sglang",)

_QUANTIZATION = "srt/layers/quantization"
# By generation: what torch reports as its capability, and what SGLang's questions are answered.
_MACHINES: dict[str, tuple[tuple[int, int] | None, str]] = {
    "turing": ((7, 5), "is_cuda"),
    "ampere": ((8, 0), "is_cuda"),
    "ada": ((8, 9), "is_cuda"),
    "hopper": ((9, 0), "is_cuda is_sm90 is_sm90_supported"),
    "blackwell-dc": ((10, 0), "is_cuda is_sm100 is_sm100_supported is_blackwell"),
    "blackwell-rtx": ((12, 0), "is_cuda is_sm120 is_sm120_supported is_blackwell"),
    "cdna2": ((9, 0), "is_hip"),
    "cdna3": ((9, 4), "is_hip is_fp8_fnuz"),
    "cdna4": ((9, 5), "is_hip is_gfx95_supported"),
    "cpu": (None, "is_cpu cpu_has_amx_support"),
}
_SIZE = 1024  # of the layers, which suits every scheme
_MARKS = {  # a name in a file, which only the releases with the feature have
    "pads NVFP4 for Marlin": ("marlin_utils_fp4.py", "padded_size_n"),
    "pads rows for Marlin": ("compressed_tensors/schemes/compressed_tensors_wNa16.py", "n_padded"),
    "ModelOpt's W4A16_NVFP4": ("modelopt_quant.py", "class ModelOptNvFp4A16"),
    "gpt-oss on sm120": ("mxfp4.py", "is_sm120"),
    "gpt-oss with MXFP8 inputs on sm120": ("mxfp4.py", "cutlass_sm120"),
    "gpt-oss on a CPU": ("mxfp4.py", "_is_cpu"),
}
_FLAGS = ("mm_enable_dp_encoder", "limit_mm_data_per_request", "speculative_draft_model_revision")


def read(source: Source) -> dict[str, Any]:
    """For each scheme, in dense layers or experts: the generations by class, or by error."""
    logging.disable(logging.CRITICAL)
    for name in ("info_once", "warning_once"):
        setattr(logging.Logger, name, MagicMock())
    found: dict[str, dict[str, dict[str, str]]] = defaultdict(lambda: defaultdict(dict))
    for generation in _MACHINES:
        config_class = _config_class(source, generation)
        for scheme, experts in product(_schemes(), (False, True)):
            outcome, text = _try(config_class, scheme, experts)
            own = found[dispatch_key(scheme, experts)][outcome]
            own[text] = f"{own.get(text, '')} {generation}".strip()
    return {
        **{key: dict(outcomes) for key, outcomes in found.items()},
        "matching": read_matching(_config_class(source, "hopper")),
        "least capability": dict(_least_capabilities(source)),
        "features": sorted(_features(source)),
    }


def _schemes() -> Iterator[Scheme]:
    """Those that qconvert writes or reads. One size of group stands for the others."""
    yield from SCHEMES.values()
    for format in (fp8, int8):
        by_tensor = replace(format.PER_CHANNEL, strategy="tensor")
        inputs = [format.PER_TOKEN, by_tensor, None]
        inputs += [replace(x, symmetric=False) for x in inputs if x and format is int8]
        pairs = product((format.PER_CHANNEL, by_tensor), inputs)
        others = (scheme_for(*x) for x in pairs if x[1] or format is fp8)
        yield from (x for x in others if x.name not in SCHEMES)
    yield scheme_for(fp8.PER_BLOCK, None)
    for bits, group, symmetric in product((4, 8), (0, 128), (True, False)):
        strategy = "group" if group else "channel"
        yield scheme_for(Arguments("int", bits, strategy, group, symmetric=symmetric), None)


def _config_class(source: Source, generation: str) -> Any:
    capability, facts = _MACHINES[generation]
    facts += " is_blackwell_supported" * ("is_blackwell" in facts)
    absent = MagicMock(side_effect=RuntimeError())
    vars(torch.cuda)["get_device_capability"] = (lambda *_: capability) if capability else absent
    machine = Machine(source, dict.fromkeys(facts.split(), True))
    return machine.load("compressed_tensors").CompressedTensorsConfig


def _try(config_class: Any, scheme: Scheme, experts: bool) -> tuple[str, str]:
    """A dense layer's class checks the weights' strategy only when it makes its parameters."""
    layer = layer_of("FusedMoE" if experts else "RowParallelLinear")
    try:
        config = config_class.from_config(dialect.build({scheme: ["Linear"]}, [], False))
        method = config.get_quant_method(layer, "mlp.experts" if experts else "mlp.down_proj")
        if not experts:
            method.create_weights(layer, _SIZE, [_SIZE], _SIZE, _SIZE, torch.bfloat16)
    except Exception as error:
        # Where SGLang reads `num_bits` of the inputs of a scheme that has none, it stops too.
        if not isinstance(error, REFUSALS) and "'NoneType' object" not in str(error):
            raise Unreadable(f"{scheme.name}: {error!r}") from error
        text = "".join(map(str, error.args)).partition(": num_bits")[0].partition(", supp")[0]
        return "errors", " ".join(text.partition(" Current cap")[0].split())[:120]
    name = type(getattr(layer, "scheme", method)).__name__
    return "classes", name.removeprefix("CompressedTensors").removesuffix("Method")


def _features(source: Source) -> Iterator[str]:
    yield from ["sglang serve"] * source.has("cli/serve.py")
    for feature, (file, mark) in _MARKS.items():
        if source.has(path := f"{_QUANTIZATION}/{file}") and mark in source.text(path):
            yield feature
    files = [source.package / "srt/server_args.py", *source.package.glob("srt/arg_groups/**/*.py")]
    arguments = "".join(file.read_text(encoding="utf-8") for file in files)
    yield from (f"--{x.replace('_', '-')}" for x in _FLAGS if f"    {x}: " in arguments)


def _least_capabilities(source: Source) -> Iterator[tuple[str, int]]:
    """Of the other tools' formats, by class: the last number that `get_min_capability` gives."""
    for file in ("fp8.py", "modelopt_quant.py"):
        classes = (
            x for x in source.tree(f"{_QUANTIZATION}/{file}").body if type(x) is ast.ClassDef
        )
        for owner, method in ((x, y) for x in classes for y in x.body):
            if isinstance(method, ast.FunctionDef) and method.name == "get_min_capability":
                numbers = [x.value for x in ast.walk(method.body[-1]) if type(x) is ast.Constant]
                yield from ((owner.name, x) for x in numbers[-1:] if isinstance(x, int))
