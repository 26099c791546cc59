"""A model's `quantization_config`: ours written briefly, and anyone's read as vLLM reads it."""

from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from itertools import product
from typing import Any

from qconvert.checkpoint.json_files import Malformed, loosely, strings, typed
from qconvert.checkpoint.quantization import dialects
from qconvert.checkpoint.quantization.config_groups import ARGUMENT_KEYS, GROUP_KEYS, recognise
from qconvert.checkpoint.quantization.declared import (
    InvalidConfig,
    Quantization,
    UnknownFormat,
    matches,
)
from qconvert.formats.schemes import FP8_BLOCK, NVFP4_GROUP, Scheme

__all__ = [
    "ARGUMENT_KEYS",
    "GROUP_KEYS",
    "STOPS_TRANSFORMERS",
    "InvalidConfig",
    "Quantization",
    "UnknownFormat",
    "build",
    "find",
    "matches",
    "new_arguments",
    "parse",
    "parse_raw",
    "without",
    "without_new_arguments",
]

_FP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": NVFP4_GROUP}
_INT8 = {"num_bits": 8, "type": "int"}
_FP8 = {"num_bits": 8, "type": "float"}
_PER_TOKEN = {"strategy": "token", "dynamic": True}
_BLOCKS = {"strategy": "block", "block_structure": [FP8_BLOCK, FP8_BLOCK]}

# By scheme: format, weights, input activations.
_DESCRIPTIONS: dict[str, tuple[str, dict[str, Any], dict[str, Any] | None]] = {
    "int8": ("int-quantized", {**_INT8, "strategy": "channel"}, {**_INT8, **_PER_TOKEN}),
    "fp8-dynamic": ("float-quantized", {**_FP8, "strategy": "channel"}, {**_FP8, **_PER_TOKEN}),
    "fp8-block": (
        "float-quantized",
        {**_FP8, **_BLOCKS},
        {**_FP8, "strategy": "group", "group_size": FP8_BLOCK, "dynamic": True},
    ),
    "nvfp4": ("nvfp4-pack-quantized", _FP4, {**_FP4, "dynamic": "local"}),
    "nvfp4a16": ("nvfp4-pack-quantized", _FP4, None),
}

# transformers takes a config nested under this key for the real one, and raises an error that
# quotes the sentence. vLLM and compressed-tensors pass over the key.
STOPS_TRANSFORMERS = {
    "quantization_config": {"config_groups": "only vLLM loads these experts rightly"}
}

_STATIC = {"symmetric": True, "dynamic": False}
_CONFIG_KEYS = ("quantization_config", "compression_config")
_NEW_ARGUMENTS = ("scale_dtype", "zp_dtype")


def build(
    targets: Mapping[Scheme, Sequence[str]], ignore: Sequence[str], kv_cache: bool
) -> dict[str, Any]:
    """The groups keep the order of `targets`, in which vLLM tries them."""
    formats = {_DESCRIPTIONS[scheme.name][0] for scheme in targets}
    groups = [_group(scheme, entries, len(formats) > 1) for scheme, entries in targets.items()]
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": "mixed-precision" if len(formats) > 1 else formats.pop(),
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        "ignore": list(ignore),
        "kv_cache_scheme": {**_FP8, "strategy": "tensor", **_STATIC} if kv_cache else None,
    }


def _group(scheme: Scheme, targets: Sequence[str], is_mixed: bool) -> dict[str, Any]:
    file_format, weights, inputs = _DESCRIPTIONS[scheme.name]
    common: dict[str, Any] = dict(_STATIC)
    if scheme.storage == "nvfp4":
        common["scale_dtype"] = "torch.float8_e4m3fn"
    return {
        "targets": list(targets),
        "weights": common | weights,
        "input_activations": inputs and common | inputs,
        **({"format": file_format} if is_mixed else {}),
    }


def without(config: Mapping[str, Any]) -> dict[str, Any]:
    """A model's config with no quantization config, at the top or in its text section."""
    kept = {key: value for key, value in config.items() if key not in _CONFIG_KEYS}
    if isinstance(kept.get("text_config"), dict):
        kept["text_config"] = without(kept["text_config"])
    return kept


def new_arguments(config: Mapping[str, Any]) -> Iterator[tuple[str, object]]:
    """The place and value of each key that compressed-tensors has only from 0.13."""
    for where, arguments in _arguments(config):
        yield from ((f"{where}.{x}", arguments[x]) for x in _NEW_ARGUMENTS if x in arguments)


def without_new_arguments(config: Mapping[str, Any]) -> dict[str, Any]:
    """vLLM needs them for none of the schemes that qconvert writes."""
    copy = deepcopy(dict(config))
    for (_, arguments), key in product(_arguments(copy), _NEW_ARGUMENTS):
        arguments.pop(key, None)
    return copy


def _arguments(config: Mapping[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    raw = find(config)
    is_ours = isinstance(raw, dict) and _method(raw) == "compressed-tensors"
    groups = loosely(raw, "config_groups", dict) if is_ours else {}
    for name, side in product(groups, ("weights", "input_activations")):
        yield f"config_groups.{name}.{side}", loosely(loosely(groups, name, dict), side, dict)


def _method(raw: Mapping[str, Any]) -> str:
    return str(raw.get("quant_method")).lower().replace("_", "-")


def find(config: Mapping[str, Any]) -> Any:
    """The raw quantization config of a model's config, or None."""
    text_config = config.get("text_config")
    nested = text_config.get("quantization_config") if isinstance(text_config, dict) else None
    return config.get("quantization_config") or nested or config.get("compression_config")


def parse(config: Mapping[str, Any]) -> Quantization:
    """Raises InvalidConfig or UnknownFormat."""
    return parse_raw(find(config))


def parse_raw(raw: object) -> Quantization:
    """Takes what `find` gives, or the content of ModelOpt's own file."""
    if not raw:
        return Quantization()
    if not isinstance(raw, dict):
        raise InvalidConfig("it is not a JSON object")
    method = _method(raw)
    try:
        if dialects.is_modelopt(raw):
            return dialects.parse_modelopt(raw)
        if method == "fp8":
            return dialects.parse_fp8(raw)
        if method == "compressed-tensors":
            return _parse(raw)
    except Malformed as error:
        raise InvalidConfig(str(error)) from error
    raise UnknownFormat(f"its quant_method is {raw.get('quant_method')!r:.60}")


def _parse(raw: Mapping[str, Any]) -> Quantization:
    if raw.get("transform_config") or typed(raw, "sparsity_config", dict, {}).get("targets"):
        raise UnknownFormat("it uses run-time transforms or sparsity")
    groups = typed(raw, "config_groups", dict, {})
    targets: dict[str, Scheme] = {}
    for name in groups:
        group = typed(groups, name, dict)
        entries = strings(group, "targets")
        # vLLM skips a group for attention: kv_cache_scheme speaks for it.
        if not (len(entries) == 1 and entries[0].endswith("Attention")):
            targets |= dict.fromkeys(entries, recognise(name, group, raw.get("format")))
    has_cache = raw.get("kv_cache_scheme") is not None
    kv_strategy = _kv_strategy(typed(raw, "kv_cache_scheme", dict)) if has_cache else None
    return Quantization(tuple(targets.items()), tuple(strings(raw, "ignore", [])), kv_strategy)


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
