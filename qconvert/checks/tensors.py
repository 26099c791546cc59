"""The quantization config against the stored tensors, both ways. vLLM checks neither."""

import re
from collections.abc import Iterable, Iterator, Mapping

from qconvert.checks.contents import Contents
from qconvert.findings import QUANTIZE_AGAIN, Finding
from qconvert.formats.schemes import FLOAT_DTYPES, Scheme, TensorSpec
from qconvert.layout.completeness import wrong_shape
from qconvert.layout.model import split_layer_name

_QUANTIZED_SUFFIXES = (
    *("weight_packed", "weight_scale", "weight_scale_inv", "weight_scale_2", "weight_global_scale"),
    *("weight_zero_point", "weight_shape", "weight_g_idx"),
    *("input_scale", "input_global_scale", "input_zero_point"),
)
# What vLLM takes as a KV scale, or passes over.
_SKIPPED = re.compile(r"\.([qkv]|kv|prob)_(scale|zero_point)$|\.bias$|rotary_emb\.")


def check_tensors(contents: Contents) -> Iterator[Finding]:
    specs = contents.checkpoint.specs
    for module in (*contents.layout.linears, *contents.layout.other_matrices):
        stored = {
            suffix: specs[f"{module}.{suffix}"]
            for suffix in ("weight", *_QUANTIZED_SUFFIXES)
            if f"{module}.{suffix}" in specs
        }
        if scheme := contents.schemes.get(module):
            yield from _check_quantized(module, stored, scheme)
        else:
            yield from _check_unquantized(module, stored)
    yield from _check_fused_schemes(contents)


def _check_unquantized(module: str, stored: Mapping[str, TensorSpec]) -> Iterator[Finding]:
    for suffix, spec in stored.items():
        if suffix != "weight" or spec.dtype not in FLOAT_DTYPES:
            yield Finding(
                "quantized-but-undeclared",
                "error",
                f"{module}.{suffix}",
                f"the config leaves {module} unquantized, but the file holds its {suffix} "
                f"as {spec.dtype}",
                f"in quantization_config, make `targets` match {module}, and `ignore` not",
            )
            return


def _check_quantized(
    module: str, stored: Mapping[str, TensorSpec], scheme: Scheme
) -> Iterator[Finding]:
    if "weight" in stored and stored["weight"].dtype in FLOAT_DTYPES:
        yield Finding(
            "declared-but-unquantized",
            "error",
            f"{module}.weight",
            f"the config says {scheme.name}, but {module}.weight is {stored['weight'].dtype}; "
            "a server fails on it, or casts it and answers with garbage",
            f'add "{module}" to `ignore` and drop its scales, or {QUANTIZE_AGAIN}',
        )
        return
    packed = stored.get("weight_packed")
    rows, columns = (packed or stored["weight"]).shape[-2:]
    expected = scheme.tensors(rows, columns * 2 if packed else columns)
    for suffix, spec in expected.items():
        yield from _compare(f"{module}.{suffix}", stored.get(suffix), spec, scheme)
    for suffix in stored:
        if suffix not in expected:
            name = f"{module}.{suffix}"
            message = f"{scheme.name} has no place for {name}, so a server refuses it"
            yield Finding(
                "tensor-unexpected",
                "error",
                name,
                message,
                f"correct the config, or {QUANTIZE_AGAIN}",
            )


def _compare(
    name: str, found: TensorSpec | None, expected: TensorSpec, scheme: Scheme
) -> Iterator[Finding]:
    if found is None and name.endswith("_scale"):
        message = f"{name} is missing; vLLM starts without a word and uses uninitialised memory"
        yield Finding("scale-missing", "error", name, message, QUANTIZE_AGAIN)
    elif found is None:
        yield Finding(
            "tensor-missing", "error", name, f"{scheme.name} needs {name}", QUANTIZE_AGAIN
        )
    elif found.dtype not in (FLOAT_DTYPES if expected.dtype == "F32" else (expected.dtype,)):
        message = f"{name} is {found.dtype}, where {scheme.name} stores {expected.dtype}"
        yield Finding(
            "tensor-dtype", "error", name, message, f"correct the config, or {QUANTIZE_AGAIN}"
        )
    elif (found.shape or (1,)) != expected.shape:
        yield wrong_shape(name, found.shape, expected.shape)


def _check_fused_schemes(contents: Contents) -> Iterator[Finding]:
    for name, group in contents.layout.fused_groups().items():
        schemes = {linear.name: contents.schemes.get(linear.name) for linear in group}
        if len(set(schemes.values())) > 1:
            parts = ", ".join(f"{x} is {s.name if s else '16-bit'}" for x, s in schemes.items())
            yield Finding(
                "fused-scheme-mismatch",
                "error",
                name,
                f"vLLM joins these into one matrix with one scheme, but {parts}",
                f"{QUANTIZE_AGAIN}, treating all of them alike",
            )


def check_unplaced(names: Iterable[str], contents: Contents) -> Iterator[Finding]:
    """Of the tensors that the unquantized model lacks, those that vLLM has no place for either."""
    for name in names:
        layer, _ = split_layer_name(name) or (None, "")
        is_mtp = name.startswith(("mtp.", "model.mtp")) or (layer or 0) >= contents.layout.layers
        if is_mtp or name.rpartition(".")[2] in _QUANTIZED_SUFFIXES or _SKIPPED.search(name):
            continue
        yield Finding(
            "tensor-unexpected",
            "warning" if layer is None else "error",  # some families skip whole prefixes
            name,
            f"the model has no place for {name}, and vLLM refuses tensors that it cannot place",
            "remove it, or correct config.json if the model should use it",
        )
