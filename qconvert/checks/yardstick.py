"""The yardstick: the reference rounded to nearest, which shows what a scheme must cost on it.

It takes only the schemes and shapes from the checkpoint. All its numbers are the reference's.
"""

import torch
from torch.nn.functional import pad

from qconvert.calibration.ranges import Ranges
from qconvert.checkpoint.read import Checkpoint
from qconvert.checkpoint.tensors import read_finite
from qconvert.checks.contents import Contents
from qconvert.formats.weight import encode
from qconvert.layout.names import neutral_name
from qconvert.runtime.weights import (
    CacheRounding,
    ServedWeight,
    Serving,
    Weights,
    cache_rounding,
    served_weight,
)


def yardstick_weights(
    reference: Checkpoint,
    contents: Contents,
    serving: Serving,
    ranges: Ranges,
    device: torch.device,
) -> Weights:
    """`ranges` observes the reference, which must run each block before the yardstick does."""
    layout = contents.layout
    # The two may spell a name differently.
    quantized = {neutral_name(module): module for module in contents.schemes}

    def linear(module: str) -> ServedWeight | None:
        if (twin := quantized.get(neutral_name(module))) is None:
            return None
        scheme = contents.schemes[twin]
        weight = read_finite(reference, f"{module}.weight").to(device)
        if padded := layout.linears.get(twin):  # so that groups and ranks cut it in the same places
            weight = pad(weight, (0, max(0, padded.columns - weight.shape[1])))
        input_scale = None
        if scheme.has_input_scale and ranges.saw(module, "input"):  # a router's is not seen
            input_scale = ranges.input_global_scale(module)
        encoded = encode(scheme.storage, weight, input_global_scale=input_scale)
        return served_weight(encoded, scheme, twin, layout, serving)

    def cache(attention: str) -> CacheRounding | None:
        return cache_rounding(serving, lambda kind: ranges.kv_scale(attention, kind))

    return Weights(reference, read_finite, linear, cache)
