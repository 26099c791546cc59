"""Measures the original model's activations, block by block."""

import math
from collections import deque
from collections.abc import Sequence

import torch

from qconvert.calibration.ranges import Ranges
from qconvert.checkpoint.tensors import read_finite
from qconvert.errors import QconvertError
from qconvert.layout.model import EMBEDDINGS
from qconvert.planning.plan import Plan
from qconvert.runtime.model import Machine, Model
from qconvert.runtime.passes import final_states
from qconvert.runtime.weights import Weights
from qconvert.targets.dtypes import serving_dtype


def measure_ranges(plan: Plan, samples: Sequence[list[int]], machine: Machine) -> Ranges:
    """Refuses, rather than let a scale be written that saw no data."""
    ranges = Ranges()
    dtype = getattr(torch, serving_dtype(plan.source.config))
    model = Model(Weights(plan.source), dtype, machine, ranges)
    for fault in model.faults:
        raise QconvertError(f"{plan.source.name}: {fault.message}", "download the model again")
    label = f"Calibrating on {len(samples)} samples, {sum(map(len, samples)):,} tokens"
    deque(final_states(model, samples, label), maxlen=0)

    for module, point in _points_needed(plan):
        if not ranges.saw(module, point):
            raise QconvertError(
                f"calibration never reached the {point} of {module}",
                f"pass --ignore {module}" if point == "input" else "pass --kv-cache none",
            )
        if not math.isfinite(ranges.largest(module, point)):
            read_finite(plan.source, f"{EMBEDDINGS}.weight")  # the one tensor not checked so far
            raise QconvertError(
                f"the original model overflows in {dtype}: the {point} of {module} is not finite",
                "if its config.json says float16, change that to bfloat16",
            )
    return ranges


def _points_needed(plan: Plan) -> list[tuple[str, str]]:
    points = [(name, "input") for name, scheme in plan.schemes.items() if scheme.has_input_scale]
    return [*points, *plan.kv_scales.values()]
