"""int8: weights scaled per output channel, inputs per token. All arguments are fp32."""

import torch
from torch import Tensor

from qconvert.formats.number_types import INT8_LARGEST
from qconvert.formats.scales import divide, weight_scale


def encode(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Codes `[N, K]` and scales `[N, 1]`."""
    scale = weight_scale(weight.abs().amax(1, keepdim=True), INT8_LARGEST)
    return (weight / scale).round_().clamp_(-INT8_LARGEST, INT8_LARGEST).to(torch.int8), scale


def round_input(x: Tensor) -> tuple[Tensor, Tensor]:
    """Codes (as fp32) and scales `[M, 1]`, as vLLM computes them: a zero row has scale 0."""
    amax = x.abs().amax(1, keepdim=True)
    multiplier = torch.where(amax > 0, amax.new_tensor(INT8_LARGEST) / amax, 0.0)
    return (x * multiplier).round_().clamp_(-128, 127), divide(amax, INT8_LARGEST)
