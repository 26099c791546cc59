"""The `quantization_config` of compressed-tensors: written briefly, and read as vLLM reads it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import regex

from qconvert.checkpoint.json_files import Malformed, strings, typed
from qconvert.formats.schemes import FP8_BLOCK, NVFP4_GROUP, SCHEMES, Scheme

_PATTERN_SECONDS = 1.0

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

# compressed-tensors refuses any other key in a group, or in a group's arguments.
_SIDES = ("weights", "input_activations", "output_activations")
GROUP_KEYS = {"targets", "format", *_SIDES}
ARGUMENT_KEYS = {
    *("num_bits", "type", "symmetric", "dynamic", "strategy", "group_size", "block_structure"),
    *("actorder", "scale_dtype", "zp_dtype", "observer", "observer_kwargs"),
}
_DEFAULTS = {**_INT8, "strategy": "tensor", "symmetric": True, "dynamic": False}


_STATIC = {"symmetric": True, "dynamic": False}
_CONFIG_KEYS = ("quantization_config", "compression_config")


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


class InvalidConfig(ValueError):
    """A server would refuse this config."""


class UnknownFormat(ValueError):
    """The config may be sound, but describes something that qconvert cannot decode."""


@dataclass(frozen=True)
class Quantization:
    """What a config declares. The default is an unquantized model."""

    targets: tuple[tuple[str, Scheme], ...] = ()
    ignore: tuple[str, ...] = ()
    kv_strategy: str | None = None

    def scheme_of(self, name: str, fused_name: str, server_class: str) -> Scheme | None:
        """The scheme that vLLM builds for a module, which it knows as (part of) `fused_name`."""
        if any(matches(entry, known) for entry in self.ignore for known in (fused_name, name)):
            return None
        for known in (fused_name, name):
            for target, scheme in self.targets:
                if matches(target, known):
                    return scheme
        by_class = (s for target, s in self.targets if target.lower() in server_class.lower())
        return next(by_class, None)


def matches(entry: str, name: str) -> bool:
    """A plain entry is a whole name; one that starts with `re:` is anchored at the start only."""
    if not entry.startswith("re:"):
        return entry == name
    try:
        return regex.match(entry[3:], name, timeout=_PATTERN_SECONDS) is not None
    except regex.error as error:
        raise InvalidConfig(f"{entry!r} is not a regular expression: {error}") from error
    except TimeoutError as error:
        raise InvalidConfig(f"the pattern {entry!r} never finishes on {name}") from error


def find(config: Mapping[str, Any]) -> Any:
    """The raw quantization config of a model's config, or None."""
    text_config = config.get("text_config")
    nested = text_config.get("quantization_config") if isinstance(text_config, dict) else None
    return config.get("quantization_config") or nested or config.get("compression_config")


def parse(config: Mapping[str, Any]) -> Quantization:
    """Raises InvalidConfig or UnknownFormat."""
    raw = find(config)
    if not raw:
        return Quantization()
    if not isinstance(raw, dict):
        raise InvalidConfig("it is not a JSON object")
    if raw.get("quant_method") != "compressed-tensors":
        raise UnknownFormat(f"its quant_method is {raw.get('quant_method')!r}")
    try:
        return _parse(raw)
    except Malformed as error:
        raise InvalidConfig(str(error)) from error


def _parse(raw: Mapping[str, Any]) -> Quantization:
    if raw.get("transform_config") or typed(raw, "sparsity_config", dict, {}).get("targets"):
        raise UnknownFormat("it uses run-time transforms or sparsity")
    groups = typed(raw, "config_groups", dict, {})
    targets: dict[str, Scheme] = {}
    for name in groups:
        group = _only(GROUP_KEYS, name, typed(groups, name, dict))
        scheme = _recognise(name, group, raw.get("format"))
        targets |= dict.fromkeys(strings(group, "targets"), scheme)
    has_cache = raw.get("kv_cache_scheme") is not None
    kv_strategy = _kv_strategy(typed(raw, "kv_cache_scheme", dict)) if has_cache else None
    return Quantization(tuple(targets.items()), tuple(strings(raw, "ignore", [])), kv_strategy)


def _only(keys: set[str], where: str, content: dict[str, Any]) -> dict[str, Any]:
    if unknown := sorted(content.keys() - keys):
        raise InvalidConfig(f"{where} has the unknown key {unknown[0]!r}")
    return content


def _recognise(name: str, group: Mapping[str, Any], default_format: object) -> Scheme:
    weights, inputs, outputs = (
        _only(ARGUMENT_KEYS, f"{name}.{side}", typed(group, side, dict, {})) for side in _SIDES
    )
    for scheme, (file_format, our_weights, our_inputs) in _DESCRIPTIONS.items():
        if outputs or not (_agrees(weights, our_weights) and _agrees(inputs, our_inputs)):
            continue
        declared = group.get("format") or default_format
        unpacked = declared == "naive-quantized" and SCHEMES[scheme].storage != "nvfp4"
        if declared != file_format and not unpacked:
            raise InvalidConfig(
                f"{name} is {scheme}, whose format is {file_format}, not {declared}"
            )
        return SCHEMES[scheme]
    raise UnknownFormat(f"{name} has {_describe(weights)} weights and {_describe(inputs)} inputs")


def _agrees(found: dict[str, Any], wanted: dict[str, Any] | None) -> bool:
    if not found or not wanted:
        return not found and not wanted
    return all((_DEFAULTS | found).get(key) == value for key, value in (_DEFAULTS | wanted).items())


def _describe(arguments: dict[str, Any]) -> str:
    if not arguments:
        return "16-bit"
    given = _DEFAULTS | arguments
    timing = "dynamic" if given["dynamic"] else "static"
    symmetry = "" if given["symmetric"] else " asymmetric"
    return f"{timing}{symmetry} per-{given['strategy']} {given['type']}{given['num_bits']}"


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
