"""The configs of `quant_method: fp8` and of NVIDIA's ModelOpt, read as vLLM reads them.

Both parsers raise InvalidConfig, UnknownFormat or Malformed.
"""

from collections.abc import Mapping
from typing import Any

from qconvert.checkpoint.json_files import read_json, strings, typed
from qconvert.checkpoint.location import Location
from qconvert.checkpoint.quantization.declared import InvalidConfig, Quantization, UnknownFormat
from qconvert.errors import QconvertError
from qconvert.formats import foreign
from qconvert.formats.schemes import FP8_BLOCK, FP8_BLOCKWISE, NVFP4, NVFP4_GROUP, NVFP4A16

MODELOPT_FILE = "hf_quant_config.json"

_ALGORITHMS = {
    "FP8": foreign.fp8(per_tensor=True, static=True),
    "FP8_PER_CHANNEL_PER_TOKEN": foreign.fp8(per_tensor=False, static=False),
    "NVFP4": NVFP4,
    "W4A16_NVFP4": NVFP4A16,
}
_NESTED_NVFP4_KEYS = ("group_size", "kv_cache_quant_algo", "exclude_modules")


def parse_fp8(raw: Mapping[str, Any]) -> Quantization:
    timing, block = raw.get("activation_scheme"), raw.get("weight_block_size")
    if timing not in ("static", "dynamic"):
        raise InvalidConfig(f"activation_scheme is {timing!r:.60}, not static or dynamic")
    for key in ("fmt", "store_dtype", "expert_dtype"):
        if raw.get(key) not in (None, "e4m3", "fp8", "float8_e4m3fn"):
            raise UnknownFormat(f"its {key} is {raw[key]!r:.60}")
    scheme = foreign.fp8(per_tensor=True, static=timing == "static")
    if block is not None:
        if len(typed(raw, "weight_block_size", list)) != 2 or timing == "static":
            raise InvalidConfig("weight_block_size needs two sizes, and activation_scheme dynamic")
        if block != [FP8_BLOCK, FP8_BLOCK]:
            raise UnknownFormat(f"its weight_block_size is {block!r:.60}")
        scheme = FP8_BLOCKWISE
    ignore = strings(raw, "ignored_layers", []) or strings(raw, "modules_to_not_convert", [])
    return Quantization(
        (("Linear", foreign.in_dialect(scheme, "fp8")),), tuple(ignore), None, "fp8"
    )


def read_modelopt_file(location: Location) -> dict[str, Any] | None:
    try:
        return read_json(location.path(MODELOPT_FILE)) if MODELOPT_FILE in location.files else None
    except QconvertError as error:
        if not location.is_local(MODELOPT_FILE):  # the download failed, which is no fault of it
            raise
        raise InvalidConfig(f"{MODELOPT_FILE} is not a JSON object") from error


def is_modelopt(raw: Mapping[str, Any]) -> bool:
    """hf_quant_config.json names no method, only its producer."""
    if str(raw.get("quant_method")).lower().startswith("modelopt"):
        return True
    producer, nested = raw.get("producer"), raw.get("quantization")
    is_named = isinstance(producer, dict) and producer.get("name") == "modelopt"
    return isinstance(nested, dict) and (is_named or "modelopt_quant_config" in nested)


def parse_modelopt(raw: Mapping[str, Any]) -> Quantization:
    """Takes the nested form of hf_quant_config.json, and the flat form of config.json."""
    is_nested = "quantization" in raw
    settings = typed(raw, "quantization", dict) if is_nested else raw
    algorithm = typed(settings, "quant_algo", str).upper()
    if algorithm not in _ALGORITHMS:
        raise UnknownFormat(f"its ModelOpt quant_algo is {algorithm!r:.60}")
    scheme = _ALGORITHMS[algorithm]
    if scheme.storage == "nvfp4":
        _check_nvfp4(raw, settings, is_nested)
        groups = typed(raw, "config_groups", dict, {}).values()
        if groups and all(isinstance(x, dict) and not x.get("input_activations") for x in groups):
            scheme = NVFP4A16
    key = "ignore" if "ignore" in raw and not is_nested else "exclude_modules"
    ignore = [x for entry in _entries(settings, key) for x in _expanded(entry)]
    scheme = foreign.in_dialect(scheme, "modelopt")
    targets = (("Linear", scheme), ("ParallelLMHead", scheme))
    return Quantization(targets, tuple(ignore), _kv_strategy(raw, settings), "modelopt")


def _check_nvfp4(raw: Mapping[str, Any], settings: Mapping[str, Any], is_nested: bool) -> None:
    if is_nested and (absent := [key for key in _NESTED_NVFP4_KEYS if key not in settings]):
        raise InvalidConfig(f"for NVFP4, its `quantization` needs the key {absent[0]}")
    if settings.get("group_size") not in (None, NVFP4_GROUP, str(NVFP4_GROUP)):
        raise InvalidConfig(f"group_size is {settings['group_size']!r:.60}, but NVFP4's is 16")
    if raw.get("weight_scale_encoding") or settings.get("weight_scale_encoding"):
        raise UnknownFormat("its block scales are compressed (weight_scale_encoding)")


def _entries(settings: Mapping[str, Any], key: str) -> list[str]:
    return strings(settings, key) if key in settings else []  # null is refused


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
