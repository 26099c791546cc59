"""NVIDIA's ModelOpt, read as vLLM reads it."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from qconvert.checkpoint.json_files import strings, typed
from qconvert.checkpoint.quantization.base import BitsOf, Dialect, Suffixes, built_name
from qconvert.checkpoint.quantization.declared import InvalidConfig, Quantization, UnknownFormat
from qconvert.checkpoint.read import Checkpoint, Derived
from qconvert.formats import fp8
from qconvert.formats.nvfp4 import NVFP4_GROUP
from qconvert.formats.schemes import FP8_DYNAMIC, NVFP4, NVFP4A16, Scheme, scheme_for

_ALGORITHMS = {
    "FP8": scheme_for(fp8.PER_TENSOR, fp8.PER_TENSOR),
    "FP8_PER_CHANNEL_PER_TOKEN": FP8_DYNAMIC,
    "NVFP4": NVFP4,
    "W4A16_NVFP4": NVFP4A16,
}
_NESTED_NVFP4_KEYS = ("group_size", "kv_cache_quant_algo", "exclude_modules")
_ALWAYS_IGNORED = ("vision_tower", "vision_model", "vit_large_projector")


class ModelOpt(Dialect):
    name, title, config_file = "modelopt", "ModelOpt", "hf_quant_config.json"
    global_scales_multiply = always_shares_scales = True
    kv_scheme_needs_scales = False  # it can export a plain cast on purpose

    def claims(self, raw: Mapping[str, Any]) -> bool:
        """hf_quant_config.json names no method, only its producer."""
        if str(raw.get("quant_method")).lower().startswith("modelopt"):
            return True
        producer, nested = raw.get("producer"), raw.get("quantization")
        is_named = isinstance(producer, dict) and producer.get("name") == "modelopt"
        return isinstance(nested, dict) and (is_named or "modelopt_quant_config" in nested)

    def parse(self, raw: Mapping[str, Any]) -> Quantization:
        """Takes the nested form of hf_quant_config.json, and the flat form of config.json."""
        is_nested = "quantization" in raw
        settings = typed(raw, "quantization", dict) if is_nested else raw
        algorithm = typed(settings, "quant_algo", str).upper()
        if algorithm not in _ALGORITHMS:
            raise UnknownFormat(f"its ModelOpt quant_algo is {algorithm!r:.60}")
        scheme = _ALGORITHMS[algorithm]
        if scheme in (NVFP4, NVFP4A16):
            _check_nvfp4(raw, settings, is_nested)
            groups = typed(raw, "config_groups", dict, {}).values()
            lack_inputs = (isinstance(x, dict) and not x.get("input_activations") for x in groups)
            if groups and all(lack_inputs):
                scheme = NVFP4A16
        key = "ignore" if "ignore" in raw and not is_nested else "exclude_modules"
        entries = strings(settings, key) if key in settings else []  # null is refused
        ignore = [x for entry in entries for x in _expanded(entry)]
        targets = tuple((kind, self.own(scheme)) for kind in ("Linear", "ParallelLMHead"))
        return Quantization(self, targets, tuple(ignore), _kv_strategy(raw, settings))

    def ignores(self, declared: Quantization, name: str, fused_name: str) -> bool:
        """Parts of names and globs are tried on the fused name alone."""
        built, entries = built_name(fused_name), (*declared.ignore, *_ALWAYS_IGNORED)
        is_named = super().ignores(declared, name, fused_name)
        return is_named or any(x in built or fnmatchcase(built, x) for x in entries)

    def suffixes(self, scheme: Scheme) -> Suffixes:
        return Suffixes(global_scale="weight_scale_2", input_global_scale="input_scale")

    def spare_suffixes(self, scheme: Scheme) -> tuple[str, ...]:
        return ("input_scale",) if scheme.format.has_global_scale else ()

    def scale_shape(self, scheme: Scheme, rows: int, columns: int) -> tuple[int, ...]:
        is_flat = scheme.weights.strategy == "channel"
        return (rows,) if is_flat else super().scale_shape(scheme, rows, columns)

    def in_view(self, stored: Checkpoint, name: str, bits_of: BitsOf) -> tuple[str, Derived] | None:
        spec = stored.specs[name]
        if spec.dtype != "U8" or not name.endswith(".weight"):
            return None
        return f"{name}_packed", Derived(spec, partial(stored.read, name))


def _check_nvfp4(raw: Mapping[str, Any], settings: Mapping[str, Any], is_nested: bool) -> None:
    if is_nested and (absent := [key for key in _NESTED_NVFP4_KEYS if key not in settings]):
        raise InvalidConfig(f"for NVFP4, its `quantization` needs the key {absent[0]}")
    if settings.get("group_size") not in (None, NVFP4_GROUP, str(NVFP4_GROUP)):
        raise InvalidConfig(f"group_size is {settings['group_size']!r:.60}, but NVFP4's is 16")
    if raw.get("weight_scale_encoding") or settings.get("weight_scale_encoding"):
        raise UnknownFormat("its block scales are compressed (weight_scale_encoding)")


def _expanded(entry: str) -> tuple[str, ...]:
    """vLLM reads `name*` as the module itself and all that lies in it."""
    if len(entry) > 1 and entry.endswith("*") and not entry.endswith(".*"):
        return entry[:-1], f"{entry[:-1]}.*"
    return (entry,)


def _kv_strategy(raw: Mapping[str, Any], settings: Mapping[str, Any]) -> str | None:
    """vLLM turns the fp8 cache on for these, and leaves it off for any that it does not know."""
    keys = ("kv_cache_scheme", "kv_cache_quant_algo")
    given = next((part[key] for key in keys for part in (settings, raw) if part.get(key)), None)
    kind = str(given).lower()
    if isinstance(given, dict) and given.get("type") == "float":
        is_fp8 = given.get("num_bits") == 8 and given.get("dynamic") is False
        kind = "fp8" if is_fp8 else "nvfp4" if given.get("num_bits") == 4 else ""
    if kind == "nvfp4":
        raise UnknownFormat("its KV cache is NVFP4")
    return "tensor" if kind == "fp8" else None


def cache_only() -> dict[str, Any]:
    """The config of 16-bit weights with KV scales. vLLM insists on an algorithm for the layers."""
    return {
        "quant_method": "modelopt",
        "quant_algo": "FP8",
        "ignore": ["*"],
        "kv_cache_scheme": {"dynamic": False, "num_bits": 8, "type": "float"},
    }
