"""Tells the scheme of one of compressed-tensors' `config_groups`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from qconvert.checkpoint.json_files import typed
from qconvert.checkpoint.quantization.declared import InvalidConfig, UnknownFormat
from qconvert.formats import foreign
from qconvert.formats.schemes import (
    FP8_BLOCK,
    FP8_BLOCKWISE,
    NVFP4,
    NVFP4_GROUP,
    NVFP4A16,
    Scheme,
    Storage,
)

# compressed-tensors refuses any other key in a group, or in a group's arguments.
_SIDES = ("weights", "input_activations", "output_activations")
GROUP_KEYS = {"targets", "format", *_SIDES}
ARGUMENT_KEYS = {
    *("num_bits", "type", "symmetric", "dynamic", "strategy", "group_size", "block_structure"),
    *("actorder", "scale_dtype", "zp_dtype", "observer", "observer_kwargs"),
}
FORMATS: dict[Storage, str] = {
    "int8": "int-quantized",
    "fp8": "float-quantized",
    "fp8-block": "float-quantized",
    "nvfp4": "nvfp4-pack-quantized",
    "packed-int": "pack-quantized",
}

_LARGEST_GROUP = 1 << 20  # no matrix is as wide
_GROUPED = ("group", "tensor_group")
_STRATEGIES = ("tensor", "channel", "block", "token", "attn_head", *_GROUPED)
_REORDERED = (True, "group", "dynamic")  # the other orders leave no trace in the files


@dataclass(frozen=True)
class _Arguments:
    """`number` is such as int4 or float8, and `group` is 0 where there are no groups."""

    number: str
    strategy: str
    group: int
    block: object
    symmetric: bool
    dynamic: bool
    reordered: bool

    def __str__(self) -> str:
        timing = "dynamic" if self.dynamic else "static"
        symmetry = "" if self.symmetric else " asymmetric"
        size = f" ({self.group or self.block})" if self.group or self.block else ""
        return f"{timing}{symmetry} per-{self.strategy}{size} {self.number}"


def recognise(name: str, group: Mapping[str, Any], default_format: object) -> Scheme:
    """Raises InvalidConfig, UnknownFormat or Malformed."""
    _refuse_other_keys(GROUP_KEYS, name, group)
    weights, inputs, outputs = (
        _arguments(f"{name}.{side}", typed(group, side, dict, {})) for side in _SIDES
    )
    declared = group.get("format") or default_format
    if outputs:
        raise UnknownFormat(f"{name} quantizes its outputs")
    if declared == "marlin-24":
        raise UnknownFormat("it uses sparsity")
    scheme = _scheme(weights, inputs) if weights and not weights.dynamic else None
    if scheme is None:
        found = f"{weights or '16-bit'} weights and {inputs or '16-bit'} inputs"
        raise UnknownFormat(f"{name} has {found}")
    wanted = FORMATS[scheme.storage]
    if declared != wanted and not (declared == "naive-quantized" and "pack" not in wanted):
        raise InvalidConfig(f"{name} is {scheme.name}, whose format is {wanted}, not {declared}")
    return scheme


def _refuse_other_keys(keys: set[str], where: str, content: Mapping[str, Any]) -> None:
    if unknown := sorted(content.keys() - keys, key=str):
        raise InvalidConfig(f"{where} has the unknown key {unknown[0]!r}")


def _arguments(where: str, given: Mapping[str, Any]) -> _Arguments | None:
    """With the defaults of compressed-tensors, and what it refuses."""
    if not given:
        return None
    _refuse_other_keys(ARGUMENT_KEYS, where, given)
    size, block = typed(given, "group_size", int, 0), given.get("block_structure")
    implied = "group" if size > 0 else "channel" if size else "tensor"
    strategy = typed(given, "strategy", str, implied).lower()
    kind, dynamic = typed(given, "type", str, "int").lower(), given.get("dynamic", False)
    order = given.get("actorder")
    order = order.lower() if isinstance(order, str) else order
    timings = ("tensor", "token", *_GROUPED) if dynamic else set(_STRATEGIES) - {"token"}
    refusals = {
        "type": kind not in ("int", "float"),
        "strategy": strategy not in _STRATEGIES,
        "group_size": not -1 <= size <= _LARGEST_GROUP
        or (size > 0) != (strategy in _GROUPED)
        or (strategy == "tensor_group" and size != NVFP4_GROUP),  # vLLM has only NVFP4 for it
        "block_structure": (block is not None) != (strategy == "block"),
        "dynamic": dynamic not in (True, False, "local")
        or strategy not in timings
        or (dynamic == "local" and strategy != "tensor_group"),
        "actorder": order not in (None, False, "weight", "static", *_REORDERED),
    }
    if key := next((key for key, is_refused in refusals.items() if is_refused), None):
        beside = "" if key in ("type", "strategy", "actorder") else f" with strategy {strategy}"
        raise InvalidConfig(f"{where} cannot have {key} {given.get(key)!r:.60}{beside}")
    return _Arguments(
        number=f"{kind}{typed(given, 'num_bits', int, 8)}",
        strategy=strategy,
        group=max(size, 0),
        block=block,
        symmetric=typed(given, "symmetric", bool, True),
        dynamic=bool(dynamic),
        reordered=order in _REORDERED and size > 0,
    )


def _scheme(weights: _Arguments, inputs: _Arguments | None) -> Scheme | None:
    is_packed = weights.number in ("int4", "int8") and weights.strategy in ("channel", "group")
    if is_packed and inputs is None:
        bits = int(weights.number.removeprefix("int"))
        return foreign.packed(bits, weights.group, not weights.symmetric, weights.reordered)
    if not weights.symmetric or weights.reordered or (inputs and inputs.number != weights.number):
        return None
    if _is_nvfp4(weights):
        return NVFP4A16 if inputs is None else NVFP4 if _is_nvfp4(inputs) else None
    if weights.number == "float8" and weights.strategy == "block":
        return _fp8_block(weights, inputs)
    if weights.strategy not in ("tensor", "channel"):
        return None
    per_tensor = weights.strategy == "tensor"
    if inputs is None:
        return foreign.fp8_weight_only(per_tensor) if weights.number == "float8" else None
    if inputs.strategy != ("token" if inputs.dynamic else "tensor"):
        return None
    if weights.number == "int8":
        return foreign.int8(per_tensor, not inputs.dynamic, not inputs.symmetric)
    is_fp8 = weights.number == "float8" and inputs.symmetric
    return foreign.fp8(per_tensor, not inputs.dynamic) if is_fp8 else None


def _is_nvfp4(side: _Arguments) -> bool:
    wanted = ("float4", "tensor_group", NVFP4_GROUP, True)
    return (side.number, side.strategy, side.group, side.symmetric) == wanted


def _fp8_block(weights: _Arguments, inputs: _Arguments | None) -> Scheme | None:
    if weights.block not in ([FP8_BLOCK, FP8_BLOCK], f"{FP8_BLOCK}x{FP8_BLOCK}"):
        return None
    if inputs is None:
        return foreign.FP8_BLOCK_WEIGHT_ONLY
    if not inputs.dynamic:
        raise InvalidConfig("fp8 weights in blocks need dynamic inputs")
    return FP8_BLOCKWISE  # vLLM groups the inputs by the block, whatever their strategy
