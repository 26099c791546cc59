"""NVIDIA's ModelOpt, read as vLLM reads it."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import numpy as np

from qconvert import rules
from qconvert.checkpoint.floats import read_floats
from qconvert.checkpoint.json_files import strings, typed
from qconvert.checkpoint.quantization import modelopt_algorithms as algorithms
from qconvert.checkpoint.quantization.base import BitsOf, Dialect, Suffixes, built_name
from qconvert.checkpoint.quantization.declared import InvalidConfig, Quantization, UnknownFormat
from qconvert.checkpoint.quantization.modelopt_algorithms import ModelOptScheme
from qconvert.checkpoint.quantization.transform_tensors import INPUT_FACTORS, channel_maps
from qconvert.checkpoint.read import Checkpoint, Derived
from qconvert.findings import Finding
from qconvert.formats.lazy_torch import Tensor
from qconvert.formats.packed_int import ragged_index
from qconvert.formats.schemes import FLOAT_DTYPES, SCALAR, Scheme, TensorSpec
from qconvert.formats.weight import QuantizedWeight

_NESTED_NVFP4_KEYS = ("group_size", "kv_cache_quant_algo", "exclude_modules")
_ALWAYS_IGNORED = ("vision_tower", "vision_model", "vit_large_projector")
_NATIVE_SCALE = "weight_scale_inv"
# In a mix, a server looks for a fused matrix under any of its parts, and under either prefix.
_PARTS = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_PREFIXES = ("language_model.model.", "model.language_model.")


class ModelOpt(Dialect):
    name, title, config_file = algorithms.METHOD, algorithms.TITLE, "hf_quant_config.json"
    global_scales_multiply = always_shares_scales = True
    kv_scheme_needs_scales = False  # it can export a plain cast on purpose
    all_suffixes = (*Dialect.all_suffixes, INPUT_FACTORS)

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
        if algorithm == algorithms.MIXED:
            targets = _layers(settings)
        else:
            scheme = _only_scheme(algorithm, raw, settings, is_nested)
            targets = tuple((kind, scheme) for kind in ("Linear", "ParallelLMHead"))
        key = "ignore" if "ignore" in raw and not is_nested else "exclude_modules"
        entries = strings(settings, key) if key in settings else []  # null is refused
        ignore = [x for entry in entries for x in _expanded(entry)]
        return Quantization(self, targets, tuple(ignore), _kv_strategy(raw, settings))

    def completed(self, declared: Quantization, stored: Checkpoint) -> Quantization:
        """In a mix, the scales of blocks have either name."""
        owners = (x.rpartition(".")[0] for x in stored.specs if x.endswith(_NATIVE_SCALE))
        native = {name for x in owners for name in self.names_tried(x, x)}

        def as_stored(entry: str, scheme: Scheme) -> Scheme:
            assert isinstance(scheme, ModelOptScheme)
            is_native = scheme.is_mixed and scheme.weights.block and entry in native
            return replace(scheme, has_native_scales=True) if is_native else scheme

        return replace(declared, targets=tuple((x, as_stored(x, y)) for x, y in declared.targets))

    def names_tried(self, name: str, fused_name: str) -> Iterable[str]:
        owner, _, leaf = fused_name.rpartition(".")
        built = built_name(fused_name)
        names = [built, name, *(f"{owner}.{part}" for part in _PARTS.get(leaf, ()))]
        if built.endswith(".experts"):  # some families keep them in stacks beside their router
            names += [built.removesuffix("experts") + part for part in _PARTS["gate_up_proj"]]
        swapped = (
            new + x.removeprefix(old)
            for old, new in (_PREFIXES, _PREFIXES[::-1])
            for x in names
            if x.startswith(old)
        )
        return dict.fromkeys([*names, *swapped, *[leaf] * (leaf == "lm_head")])

    def ignores(self, declared: Quantization, name: str, fused_name: str) -> bool:
        """Parts of names and globs are tried on the fused name alone."""
        built, entries = built_name(fused_name), declared.ignore
        entries += () if is_mixed(declared) else _ALWAYS_IGNORED
        is_named = super().ignores(declared, name, fused_name)
        return is_named or any(x in built or fnmatchcase(built, x) for x in entries)

    def suffixes(self, scheme: Scheme) -> Suffixes:
        if isinstance(scheme, ModelOptScheme) and scheme.has_native_scales:
            return Suffixes(scale=_NATIVE_SCALE)
        return Suffixes(global_scale="weight_scale_2", input_global_scale="input_scale")

    def spare_suffixes(self, scheme: Scheme) -> tuple[str, ...]:
        """AWQ's factors are absent where they were folded into the layer before."""
        was_static = scheme.format.has_global_scale or scheme.per_tensor
        is_awq = isinstance(scheme, ModelOptScheme) and scheme.is_awq
        return ("input_scale",) * was_static + (INPUT_FACTORS,) * is_awq

    def scale_shape(self, scheme: Scheme, rows: int, columns: int) -> tuple[int, ...]:
        if scheme.weights.strategy == "channel":
            return (rows,)
        if group := scheme.weights.group:
            return rows, -(-columns // group)
        shape = super().scale_shape(scheme, rows, columns)
        is_spread = scheme.weights.block and self.suffixes(scheme).scale != _NATIVE_SCALE
        return (shape[0], 1, shape[1], 1) if is_spread else shape

    def tensors(self, scheme: Scheme, rows: int, columns: int) -> dict[str, TensorSpec]:
        found = super().tensors(scheme, rows, columns)
        if _is_int4(scheme):
            found["weight"] = TensorSpec("U8", (rows // 2, columns))
            # The range of the fp8 in which TensorRT-LLM holds the decoded weight.
            found |= {"weight_scale_2": SCALAR} if scheme.inputs else {}
        return found

    def check_values(self, stored: Checkpoint, module: str, scheme: Scheme) -> Iterator[Finding]:
        if not (spec := stored.specs.get(name := f"{module}.{INPUT_FACTORS}")):
            return
        shape = self.matrix_shape(stored, module, scheme)
        if spec.dtype not in FLOAT_DTYPES:
            yield rules.finding("tensor-dtype", name, f"{name} is {spec.dtype}, not a float")
        elif shape and spec.shape != shape[1:]:
            message = f"{name} has the shape {list(spec.shape)}, for {shape[1]} inputs"
            yield rules.finding("tensor-shape", name, message)
        elif not np.isfinite(values := read_floats(stored, name)).all():
            yield rules.finding("scale-not-finite", name, f"{name} holds NaN or infinity")
        elif values.size and values.min() <= 0:
            message = f"{name} holds {values.min():g}, which erases or turns an input"
            yield rules.finding("scale-not-positive", name, message)

    def matrix_shape(
        self, stored: Checkpoint, module: str, scheme: Scheme
    ) -> tuple[int, int] | None:
        shape = super().matrix_shape(stored, module, scheme)
        return (2 * shape[0], shape[1]) if shape and _is_int4(scheme) else shape

    def in_view(self, stored: Checkpoint, name: str, bits_of: BitsOf) -> tuple[str, Derived] | None:
        """Both NVFP4 and int4 are bytes named `weight`. NVFP4's scales are in fp8."""
        spec = stored.specs[name]
        if spec.dtype != "U8" or not name.endswith(".weight"):
            return None
        scale = stored.specs.get(f"{name}_scale")
        has_rows = scale and scale.shape[:1] == spec.shape[:1]
        is_nvfp4 = (
            scale.dtype == "F8_E4M3" or has_rows if scale else f"{name}_scale_2" in stored.specs
        )
        if is_nvfp4:
            return f"{name}_packed", Derived(spec, partial(stored.read, name))
        rows, columns = spec.shape
        return name, Derived(TensorSpec("I8", (2 * rows, columns)), partial(_int4, stored, name))

    def load(self, view: Checkpoint, module: str, scheme: Scheme) -> QuantizedWeight:
        weight = super().load(view, module, scheme)
        if scheme.weights.block:
            return replace(weight, scale=weight.scale.view(len(weight.scale), -1))
        if scheme.weights.type == "int":
            return replace(weight, group_index=ragged_index(weight.shape[1], scheme.weights.group))
        return weight

    def decode(self, view: Checkpoint, module: str, scheme: Scheme) -> Tensor:
        return channel_maps(view, module, "cpu").folded(super().decode(view, module, scheme))


def is_mixed(declared: Quantization) -> bool:
    return any(isinstance(x, ModelOptScheme) and x.is_mixed for _, x in declared.targets[:1])


def _is_int4(scheme: Scheme) -> bool:
    return scheme.weights.number == "int4"


def _int4(stored: Checkpoint, name: str) -> np.ndarray:
    """A byte holds two rows of one column, in two's complement: the even row in its low half."""
    pairs = stored.read(name).reshape(stored.specs[name].shape)
    halves = np.stack([pairs << 4, pairs], axis=1).view(np.int8)
    return (halves >> 4).ravel().view(np.uint8)


def _only_scheme(
    algorithm: str, raw: Mapping[str, Any], settings: Mapping[str, Any], is_nested: bool
) -> Scheme:
    encoding = raw.get("weight_scale_encoding") or settings.get("weight_scale_encoding")
    scheme = algorithms.scheme_of(algorithm, {**settings, "weight_scale_encoding": encoding})
    if not scheme.format.has_global_scale:
        return scheme
    if is_nested and (absent := [key for key in _NESTED_NVFP4_KEYS if key not in settings]):
        raise InvalidConfig(f"for NVFP4, its `quantization` needs the key {absent[0]}")
    groups = typed(raw, "config_groups", dict, {}).values()
    lack_inputs = (isinstance(x, dict) and not x.get("input_activations") for x in groups)
    if groups and all(lack_inputs) and not scheme.is_awq:
        return algorithms.scheme_of(algorithms.WEIGHT_ONLY_NVFP4, settings)
    return scheme


def _layers(settings: Mapping[str, Any]) -> tuple[tuple[str, Scheme], ...]:
    """A server gives all of a layer's experts the algorithm of the first that is listed."""
    if not (layers := typed(settings, "quantized_layers", dict, {})):
        raise InvalidConfig(f"{algorithms.MIXED} needs quantized_layers")
    targets: dict[str, Scheme] = {}
    for name in layers:
        if (built := built_name(name)) not in targets and not name.startswith("re:"):
            own = typed(layers, name, dict)
            targets[built] = algorithms.scheme_of(typed(own, "quant_algo", str).upper(), own, True)
    return tuple(targets.items())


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
