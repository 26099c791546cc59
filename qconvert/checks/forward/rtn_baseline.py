"""The reference rounded to nearest (RTN), which shows what a scheme must cost on it.

It takes only the schemes and shapes from the checkpoint. All its numbers are the reference's.
Bad smoothing can double what rounding costs, so a block that is far off is also held against the
reference smoothed like it.
"""

from collections.abc import Mapping
from functools import cache, partial
from types import MappingProxyType

import torch
from torch.nn.functional import pad

from qconvert import thresholds
from qconvert.calibration.ranges import INPUT_HEADROOM
from qconvert.checkpoint.quantization.transform_tensors import INPUT_FACTORS
from qconvert.checkpoint.read import Checkpoint, Derived
from qconvert.checkpoint.tensors import as_bytes, read_finite
from qconvert.checks.contents import Contents
from qconvert.checks.forward.reference_run import ReferenceRun
from qconvert.checks.weights.against_reference import comparer, damage_in, pairing
from qconvert.checks.weights.fit import fit
from qconvert.formats.inputs import InputRounding
from qconvert.formats.schemes import Scheme, TensorSpec
from qconvert.formats.weight import (
    QuantizedWeight,
    encode,
    encode_tensor,
    largest_magnitude,
    with_scale,
)
from qconvert.models.layout import Layout
from qconvert.runtime.weights import (
    CacheRounding,
    ServedWeight,
    Serving,
    Weights,
    cache_rounding,
    fused_with,
    is_expert,
    served_weight,
    shares_largest_scale,
    stored_weights,
)
from qconvert.servers.vllm.kv_cache import find_scale

_LEAST_FACTOR = 2.0**-6  # of a column that was rounded away


def smoothing_in(
    block: str, contents: Contents, weights: Weights, run: ReferenceRun
) -> dict[str, torch.Tensor]:
    """The factors on the columns of a block's dense matrices, in the reference's order.

    There are none unless all its factors undo each other, as a fault's would not.
    """
    given = contents, weights, run.checkpoint, torch.device("cpu")
    compare, pair_of, found = comparer(*given), pairing(*given), {}
    for linear in contents.layout.by_block.get(block, []):
        if linear.expert is not None or linear.name not in contents.schemes:
            continue
        own, pair = compare(linear.name), pair_of(linear.name)
        if not (own and pair) or own.residual > thresholds.QUANTIZED_ERROR:
            return {}
        grave = (x for x in own.suspects if x.is_certain or x.size > thresholds.WEIGHT_SCALE_ERROR)
        if damage_in(linear.name, own) or any(grave):
            return {}
        fitted = fit(pair, has_groups=False)
        told, _ = fitted.told_smoothing()
        if told.min() == told.max():
            continue
        # The columns that smoothing made small are rounded worst, and so matter most here.
        factors = (fitted.smoothing / told.median()).clamp(min=_LEAST_FACTOR)
        if pair.order is not None and linear.role.split == "columns":
            factors = factors[pair.order.argsort()][: len(factors) - pair.padding]
        found[linear.name] = factors
    return found


def _with_factors(
    reference: Checkpoint, layout: Layout, smoothing: Mapping[str, torch.Tensor]
) -> Checkpoint:
    """A view in which each layer divides its inputs by them as it runs."""
    if not smoothing:
        return reference
    originals, added = layout.naming.by_neutral(reference.specs), {}
    for module, factors in smoothing.items():
        own = originals[layout.naming.neutral(f"{module}.weight")].removesuffix(".weight")
        read = as_bytes((1 / factors).float()).copy
        added[f"{own}.{INPUT_FACTORS}"] = Derived(TensorSpec("F32", (len(factors),)), read)
    return reference.with_tensors(added)


def rtn_weights(
    run: ReferenceRun,
    contents: Contents,
    serving: Serving,
    smoothing: Mapping[str, torch.Tensor] = MappingProxyType({}),
) -> Weights:
    """They take `run`'s ranges, so the reference must run each block before they do."""
    reference, ranges, layout = run.checkpoint, run.ranges, contents.layout
    # The two may spell a name differently.
    quantized = {layout.naming.neutral(module): module for module in contents.schemes}

    @cache
    def originals() -> dict[str, str]:
        return layout.naming.by_neutral(reference.specs)

    @cache
    def tensor_scale(ours: str) -> float:
        weight = read_finite(reference, originals()[layout.naming.neutral(f"{ours}.weight")])
        return contents.schemes[ours].format.tensor_scale(largest_magnitude(weight))

    def per_tensor(weight: torch.Tensor, ours: str, scheme: Scheme) -> QuantizedWeight:
        if scheme.is_online:
            shared = max(map(tensor_scale, fused_with(layout, ours)))
            return encode_tensor(scheme.format, weight, shared)
        encoded = encode_tensor(scheme.format, weight, tensor_scale(ours))
        if not shares_largest_scale(scheme, serving, is_expert(layout, ours)):
            return encoded
        return with_scale(encoded, max(map(tensor_scale, fused_with(layout, ours))))

    def static_inputs(module: str, scheme: Scheme) -> InputRounding | None:
        """Symmetric for any scheme: a zero point can only make it finer."""
        if not ranges.saw(module, "input"):
            return None
        covered = ranges.largest(module, "input") * INPUT_HEADROOM
        return InputRounding(scheme.format, scheme.format.tensor_scale(covered))

    def linear(module: str) -> ServedWeight | None:
        if (ours := quantized.get(layout.naming.neutral(module))) is None:
            return None
        scheme = contents.schemes[ours]
        weight = read_finite(reference, f"{module}.weight").to(run.model.device)
        if ours in smoothing:
            weight = weight * smoothing[ours].to(weight.device)
        if padded := layout.linears.get(ours):  # so that groups and ranks cut it in the same places
            weight = pad(weight, (0, max(0, padded.columns - weight.shape[1])))
        input_scale = None
        if scheme.has_input_scale and ranges.saw(module, "input"):  # a router's is not seen
            input_scale = ranges.input_global_scale(module)
        if scheme.per_tensor and ours not in smoothing:
            encoded = per_tensor(weight, ours, scheme)
        else:
            encoded = encode(scheme, weight, input_global_scale=input_scale)
        inputs = partial(static_inputs, module, scheme)
        return served_weight(encoded, scheme, ours, layout, serving, inputs)

    has_kv_scales = any(
        find_scale(contents.checkpoint.specs, attention, "k", contents.dialect)
        for attention in layout.attention_modules
    )

    built = {name: x for x, name in run.model.layout.attention_names.items()}
    stored_cache = stored_weights(contents.checkpoint, layout, contents.schemes, serving).cache

    def kv_cache(attention: str) -> CacheRounding | None:
        if not has_kv_scales:  # the server's 1.0 may cost much, but is no fault of the files
            return cache_rounding(serving, lambda kind: torch.ones(1))
        stored = stored_cache(layout.attention_names[built[attention]])

        def scale_of(kind: str) -> torch.Tensor:
            """On the checkpoint's grid, but with the range that the reference needs.

            Where a bias makes a key all but constant, its error is the luck of the grid.
            """
            own = ranges.kv_scale(attention, kind)
            grid = stored.scales[kind].to(own) if stored else own
            return grid * (own / grid).log2().round().exp2()

        return cache_rounding(serving, scale_of)

    return Weights(_with_factors(reference, layout, smoothing), read_finite, linear, kv_cache)
