"""compressed-tensors: anyone's read as vLLM reads it, and ours written briefly."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from qconvert.checkpoint.json_files import loosely, strings, typed
from qconvert.checkpoint.quantization import packing
from qconvert.checkpoint.quantization.base import BitsOf, Dialect, Suffixes
from qconvert.checkpoint.quantization.config import find_object
from qconvert.checkpoint.quantization.declared import (
    InvalidConfig,
    Quantization,
    UnknownFormat,
    matches,
)
from qconvert.checkpoint.quantization.packed_checks import check_pack_quantized
from qconvert.checkpoint.quantization.transforms import KINDS, online, parse_transforms
from qconvert.checkpoint.read import Checkpoint, Derived
from qconvert.findings import Finding
from qconvert.formats.base import Arguments
from qconvert.formats.lazy_torch import Tensor, torch
from qconvert.formats.mx import MX_GROUP
from qconvert.formats.nvfp4 import NVFP4_GROUP
from qconvert.formats.packed_int import PackedInt, ragged_index
from qconvert.formats.schemes import FP8_DYNAMIC, Scheme, TensorSpec, scheme_for
from qconvert.formats.weight import QuantizedWeight

# compressed-tensors refuses any other key in a group, or in a group's arguments.
_SIDES = ("weights", "input_activations", "output_activations")
GROUP_KEYS = {"targets", "format", *_SIDES}
ARGUMENT_KEYS = {
    *("num_bits", "type", "symmetric", "dynamic", "strategy", "group_size", "block_structure"),
    *("actorder", "scale_dtype", "zp_dtype", "observer", "observer_kwargs"),
}

# transformers takes a config nested under this key for the real one, and raises an error that
# quotes its text. Servers and compressed-tensors pass over the key.
_NESTED = "quantization_config"

_LARGEST_GROUP = 1 << 20  # no matrix is as wide
_GROUPED = ("group", "tensor_group")
STRATEGIES = ("tensor", "channel", "block", "token", "attn_head", *_GROUPED)
_REORDERED = (True, "group", "dynamic")  # the other orders leave no trace in the files
_NEW_ARGUMENTS = ("scale_dtype", "zp_dtype")
_SCALE_DTYPES = {"F32": None, "F8_E4M3": "torch.float8_e4m3fn", "U8": "torch.uint8"}
# The weights that the library's compressor for each format takes: their type, bits and group.
_HOLDS: dict[str, tuple[object, ...]] = {
    "int-quantized": ("int",),
    "pack-quantized": ("int",),
    "float-quantized": ("float",),
    "nvfp4-pack-quantized": ("float", 4, NVFP4_GROUP),
    "mxfp4-pack-quantized": ("float", 4, MX_GROUP),
    "mxfp8-quantized": ("float", 8, MX_GROUP),
}
_FP8 = {"num_bits": 8, "type": "float"}


class CompressedTensors(Dialect):
    name = title = "compressed-tensors"
    has_common_kv_loader = False

    def parse(self, raw: Mapping[str, Any]) -> Quantization:
        if typed(raw, "sparsity_config", dict, {}).get("targets"):
            raise UnknownFormat("it uses sparsity")
        transforms = parse_transforms(raw)
        if odd := next((x.kind for x in online(transforms) if x.kind not in KINDS), None):
            raise UnknownFormat(f"it has a transform of the type {odd!r:.60}")
        for entry in (x for one in online(transforms) for x in (*one.targets, *one.ignore)):
            matches(entry, "")  # it must compile, also if no layer comes to try it
        groups = typed(raw, "config_groups", dict, {})
        targets: dict[str, Scheme] = {}
        for name in groups:
            group = typed(groups, name, dict)
            entries = strings(group, "targets")
            # vLLM skips a group for attention: kv_cache_scheme speaks for it.
            if not (len(entries) == 1 and entries[0].endswith("Attention")):
                targets |= dict.fromkeys(entries, _stored_scheme(name, group, raw.get("format")))
        has_cache = raw.get("kv_cache_scheme") is not None
        kv_strategy = _kv_strategy(typed(raw, "kv_cache_scheme", dict)) if has_cache else None
        ignore = strings(raw, "ignore", [])
        return Quantization(self, tuple(targets.items()), tuple(ignore), kv_strategy, transforms)

    def ignores(self, declared: Quantization, name: str, fused_name: str) -> bool:
        pairs = product(declared.ignore, dict.fromkeys((fused_name, name)))
        return any(declared.matcher.matches(entry, known) for entry, known in pairs)

    def suffixes(self, scheme: Scheme) -> Suffixes:
        return Suffixes("weight_packed") if "pack" in _file_format(scheme) else Suffixes()

    def scale_shape(self, scheme: Scheme, rows: int, columns: int) -> tuple[int, ...]:
        group = scheme.weights.group
        return (rows, -(-columns // group)) if group else super().scale_shape(scheme, rows, columns)

    def tensors(self, scheme: Scheme, rows: int, columns: int) -> dict[str, TensorSpec]:
        if not scheme.format.is_packed_in_words:
            return super().tensors(scheme, rows, columns)
        bits, group = scheme.weights.bits, scheme.weights.group
        groups = -(-columns // group) if group else 1
        found = {
            "weight_packed": TensorSpec("I32", (rows, packing.words_for(columns, bits))),
            "weight_scale": TensorSpec("BF16", (rows, groups)),
            "weight_shape": TensorSpec("I64", (2,)),
        }
        if not scheme.weights.symmetric:
            found["weight_zero_point"] = TensorSpec("I32", (packing.words_for(rows, bits), groups))
        if scheme.weights.reordered:
            found["weight_g_idx"] = TensorSpec("I32", (columns,))
        return found

    def check_values(self, stored: Checkpoint, module: str, scheme: Scheme) -> Iterable[Finding]:
        is_packed = scheme.format.is_packed_in_words
        return check_pack_quantized(stored, module, scheme.weights) if is_packed else ()

    def in_view(self, stored: Checkpoint, name: str, bits_of: BitsOf) -> tuple[str, Derived] | None:
        if stored.specs[name].dtype != "I32" or not name.endswith(".weight_packed"):
            return None
        bits = bits_of(module := name.rpartition(".")[0])
        rows, columns = stored.specs[name].shape[0], packing.packed_columns(stored, module, bits)

        def read() -> np.ndarray:
            codes = packing.unpack(stored.read(name).reshape(rows, -1), bits, columns)
            return codes.ravel().view(np.uint8)

        return f"{module}.weight", Derived(TensorSpec("I8", (rows, columns)), read)

    def load(self, view: Checkpoint, module: str, scheme: Scheme) -> QuantizedWeight:
        from qconvert.checkpoint.tensors import read_tensor

        weight, how = super().load(view, module, scheme), scheme.weights
        if not isinstance(scheme.format, PackedInt):
            return weight
        rows, columns = weight.shape
        index, zero_point = ragged_index(columns, how.group or columns), None
        if how.reordered:
            index = read_tensor(view, f"{module}.weight_g_idx").long()
        if not how.symmetric:
            raw = view.read(f"{module}.weight_zero_point")
            values = packing.unpack_zero_points(raw, how.bits, rows, weight.scale.shape[1])
            zero_point = torch.from_numpy(values).float()
        return replace(weight, zero_point=zero_point, group_index=index)


COMPRESSED_TENSORS = CompressedTensors()


def stopping_transformers(server: str) -> dict[str, Any]:
    return {_NESTED: {"config_groups": f"only {server} loads these experts rightly"}}


def stops_transformers(described: Mapping[str, Any]) -> bool:
    return isinstance(described.get(_NESTED, {}).get("config_groups"), str)


def stored_tensors(scheme: Scheme, weight: QuantizedWeight) -> dict[str, Tensor]:
    """What is written, by suffix."""
    if scheme.format.is_packed_in_words:
        return _packed_tensors(weight.to("cpu"), scheme.weights)
    if scheme.per_tensor:
        weight = replace(weight, scale=weight.scale.unique())  # more than one is refused
    suffixes = COMPRESSED_TENSORS.suffixes(scheme)
    return {getattr(suffixes, field): tensor for field, tensor in weight.tensors().items()}


def _packed_tensors(weight: QuantizedWeight, how: Arguments) -> dict[str, Tensor]:
    found = {
        "weight_packed": torch.from_numpy(packing.pack(weight.codes.numpy(), how.bits)),
        "weight_scale": weight.scale.bfloat16(),
        "weight_shape": torch.tensor(weight.shape),
    }
    if weight.zero_point is not None:
        words = packing.pack_zero_points(weight.zero_point.to(torch.int8).numpy(), how.bits)
        found["weight_zero_point"] = torch.from_numpy(words)
    if how.reordered and weight.group_index is not None:
        found["weight_g_idx"] = weight.group_index.int()
    return found


def _file_format(scheme: Scheme) -> str:
    if scheme.format.codes_per_byte > 1:
        return f"{scheme.storage}-pack-quantized"
    if scheme.format.has_e8m0_scales:
        return f"{scheme.storage}-quantized"
    return f"{'pack' if scheme.format.is_packed_in_words else scheme.weights.type}-quantized"


def build(
    targets: Mapping[Scheme, Sequence[str]], ignore: Sequence[str], kv_cache: bool
) -> dict[str, Any]:
    """The groups keep the order of `targets`, in which vLLM tries them."""
    formats = {_file_format(scheme) for scheme in targets}
    groups = [_group(scheme, entries, len(formats) > 1) for scheme, entries in targets.items()]
    cache = {**_FP8, "strategy": "tensor", "symmetric": True, "dynamic": False}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": "mixed-precision" if len(formats) > 1 else next(iter(formats), "dense"),
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        "ignore": list(ignore),
        "kv_cache_scheme": cache if kv_cache else None,
    }


def with_scales_per_head(described: Mapping[str, Any]) -> dict[str, Any]:
    """No other dialect has them."""
    cache = build({}, [], kv_cache=True)["kv_cache_scheme"] | {"strategy": "attn_head"}
    own = described if COMPRESSED_TENSORS.claims(described) else cache_only()
    return {**own, "kv_cache_scheme": cache}


def cache_only() -> dict[str, Any]:
    """The config of 16-bit weights with KV scales.

    Some releases of vLLM need the key `config_groups`, and others apply `ignore` to attention too,
    so both are there and empty. transformers fails without a group, and finds 16-bit experts only
    under one in fp8. It alone reads the nested config, whose group matches nothing.
    """
    for_transformers = build({FP8_DYNAMIC: []}, [], kv_cache=False)
    return build({}, [], kv_cache=True) | {_NESTED: for_transformers}


def _group(scheme: Scheme, targets: Sequence[str], is_mixed: bool) -> dict[str, Any]:
    def spelled(side: Arguments) -> dict[str, Any]:
        keys = {
            "symmetric": side.symmetric,
            "dynamic": "local" if side.dynamic and scheme.has_input_scale else side.dynamic,
            "scale_dtype": _SCALE_DTYPES[scheme.format.scale_dtype],
            "num_bits": side.bits,
            "type": side.type,
            "strategy": side.strategy,
            "group_size": side.group or None,
            "block_structure": list(side.block) or None,
            "actorder": "group" if side.reordered else None,
        }
        return {key: value for key, value in keys.items() if value is not None}

    # transformers goes by the group alone, and would take W4A8 for one code in each byte.
    is_unusual = scheme.format.is_packed_in_words and scheme.inputs
    return {
        "targets": list(targets),
        "weights": spelled(scheme.weights),
        "input_activations": scheme.inputs and spelled(scheme.inputs),
        **({"format": _file_format(scheme)} if is_mixed or is_unusual else {}),
    }


def new_arguments(config: Mapping[str, Any]) -> Iterator[tuple[str, object]]:
    """The place and value of each key that compressed-tensors has only from 0.13."""
    for where, arguments in sides(config):
        yield from ((f"{where}.{x}", arguments[x]) for x in _NEW_ARGUMENTS if x in arguments)


def without_arguments(config: Mapping[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    copy = deepcopy(dict(config))
    for (_, arguments), key in product(sides(copy), keys):
        arguments.pop(key, None)
    return copy


def form_of(arguments: Mapping[str, Any]) -> str:
    """Names those of a side's arguments that releases of the library take differently."""
    dynamic, block = arguments.get("dynamic", False), arguments.get("block_structure")
    words = [f"strategy {_strategy(arguments)}"]
    words += [f"dynamic {str(dynamic).lower()}"] * bool(dynamic)
    words += [f"a block_structure of type {type(block).__name__}"] * (block is not None)
    return " with ".join(words)


def _strategy(arguments: Mapping[str, Any]) -> str:
    size = loosely(arguments, "group_size", int)
    implied = "group" if size > 0 else "channel" if size else "tensor"
    return loosely(arguments, "strategy", str).lower() or implied


def sides(config: Mapping[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """The place and the arguments of each group's weights and inputs."""
    raw = find_object(config)
    groups = loosely(raw, "config_groups", dict) if COMPRESSED_TENSORS.claims(raw) else {}
    for name, side in product(groups, ("weights", "input_activations")):
        yield f"config_groups.{name}.{side}", loosely(loosely(groups, name, dict), side, dict)


def _stored_scheme(name: str, group: Mapping[str, Any], default_format: object) -> Scheme:
    declared = group.get("format") or default_format
    scheme = recognise(name, {**group, "format": declared})
    wanted = _file_format(scheme)
    if declared != wanted and not (declared == "naive-quantized" and "pack" not in wanted):
        raise InvalidConfig(f"{name} is {scheme.name}, whose format is {wanted}, not {declared}")
    return scheme


def recognise(name: str, group: Mapping[str, Any]) -> Scheme:
    """The scheme of one of `config_groups`. Raises InvalidConfig, UnknownFormat or Malformed."""
    _refuse_other_keys(GROUP_KEYS, name, group)
    weights, inputs, outputs = (
        arguments_in(f"{name}.{side}", typed(group, side, dict, {})) for side in _SIDES
    )
    if outputs:
        raise UnknownFormat(f"{name} quantizes its outputs")
    if group.get("format") == "marlin-24":
        raise UnknownFormat("it uses sparsity")
    if weights is None:
        raise UnknownFormat(f"{name} has 16-bit weights and {inputs or '16-bit'} inputs")
    try:
        is_unpacked = group.get("format") in ("int-quantized", "naive-quantized")
        scheme = scheme_for(weights, inputs, in_words=not is_unpacked)
    except LookupError as error:
        held = _HOLDS.get(declared := str(group.get("format")), ())
        if held != (weights.type, weights.bits, weights.group)[: len(held)]:
            raise InvalidConfig(f"{name} has {weights} weights, unlike {declared}") from error
        raise UnknownFormat(f"{name} has {error}") from error
    if weights.block and inputs and not inputs.dynamic:
        raise InvalidConfig("fp8 weights in blocks need dynamic inputs")
    # Nothing else tells MXFP8 from fp8 with a floating-point scale for each 32 values.
    is_mxfp8 = scheme.format.has_e8m0_scales and not scheme.is_sub_byte
    if is_mxfp8 and not str(group["weights"].get("scale_dtype")).endswith("uint8"):
        if group.get("format") == _file_format(scheme):
            raise InvalidConfig(f"{name}.weights needs scale_dtype torch.uint8 to be MXFP8")
        raise UnknownFormat(f"{name} has {weights} weights whose scales are not e8m0")
    return scheme


def _refuse_other_keys(keys: set[str], where: str, content: Mapping[str, Any]) -> None:
    if unknown := sorted(content.keys() - keys, key=str):
        raise InvalidConfig(f"{where} has the unknown key {unknown[0]!r}")


def arguments_in(where: str, given: Mapping[str, Any]) -> Arguments | None:
    """With the defaults of compressed-tensors, and what it refuses."""
    if not given:
        return None
    _refuse_other_keys(ARGUMENT_KEYS, where, given)
    size, block = typed(given, "group_size", int, 0), given.get("block_structure")
    strategy = typed(given, "strategy", str, _strategy(given)).lower()
    kind, dynamic = typed(given, "type", str, "int").lower(), given.get("dynamic", False)
    order = given.get("actorder")
    order = order.lower() if isinstance(order, str) else order
    timings = ("tensor", "token", *_GROUPED) if dynamic else set(STRATEGIES) - {"token"}
    refusals = {
        "type": kind not in ("int", "float"),
        "strategy": strategy not in STRATEGIES,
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
    if isinstance(block, str) and re.fullmatch(r"[0-9]{1,9}x[0-9]{1,9}", block):
        block = list(map(int, block.split("x")))
    return Arguments(
        type=kind,
        bits=typed(given, "num_bits", int, 8),
        strategy=strategy,
        group=max(size, 0),
        block=tuple(block) if isinstance(block, list) else (),
        symmetric=typed(given, "symmetric", bool, True),
        dynamic=bool(dynamic),
        reordered=order in _REORDERED and size > 0,
    )


def _kv_strategy(scheme: Mapping[str, Any]) -> str:
    # vLLM reads this dictionary raw, so no key has a default.
    is_fp8 = all(scheme.get(key) == value for key, value in _FP8.items())
    if not (
        is_fp8 and scheme.get("symmetric") and scheme.get("strategy") in ("tensor", "attn_head")
    ):
        raise InvalidConfig(
            "kv_cache_scheme must spell out num_bits 8, type float, symmetric true and "
            "strategy tensor or attn_head"
        )
    return str(scheme["strategy"])
