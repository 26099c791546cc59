"""A recipe whose weights need no data: llmcompressor gets one fused matrix at a time."""

from collections.abc import Callable, Sequence
from threading import Lock
from typing import Any

import torch
from compressed_tensors.quantization import initialize_module_for_quantization
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.modifiers.quantization.calibration import (
    initialize_observer,
    observe,
    update_qparams,
)
from llmcompressor.observers.fusion import FusionHandler

from qconvert.checkpoint.output.write import ShardWriter
from qconvert.checkpoint.tensors import put_tensor
from qconvert.methods.llmcompressor.calling import calling
from qconvert.methods.llmcompressor.modifiers import check_arguments
from qconvert.methods.llmcompressor.schemes import compressed, library_scheme
from qconvert.methods.source import read_padded
from qconvert.planning.plan import Plan


def recipe_rounding(plan: Plan) -> Callable[[Sequence[str], ShardWriter], None]:
    """The function that it returns writes the modules of a fused matrix."""
    assert plan.method.recipe
    groups, one_at_a_time = plan.method.recipe.groups_of(plan.layout), Lock()
    with calling(plan, []):
        check_arguments(plan)

    def round_group(modules: Sequence[str], writer: ShardWriter) -> None:
        step, asked = groups[plan.layout.linears[modules[0]].unit]
        scheme = plan.schemes[modules[0]]
        with one_at_a_time:  # torch has threads of its own, and each matrix is held several times
            weights = [read_padded(plan, f"{module}.weight") for module in modules]
            with calling(plan, []):
                described = {"group": library_scheme(scheme, asked)}
                modifier = QuantizationModifier(**step.arguments, config_groups=described)
                (resolved,) = modifier.resolved_config.config_groups.values()
                linears = [_observed(weight, resolved) for weight in weights]
                if scheme.format.has_global_scale:  # a server keeps one for a fused matrix
                    FusionHandler.fuse((x.weight_observer, x) for x in linears)
                observe(linears, "weight")
                update_qparams(linears, "weight")
                pairs = zip(modules, linears, strict=True)
                parts = [compressed(plan, *pair, has_inputs=False) for pair in pairs]
            for name, tensor in (pair for part in parts for pair in part.items()):
                put_tensor(writer, name, tensor)

    return round_group


def _observed(weight: torch.Tensor, scheme: Any) -> Any:
    """An observer that searches takes the first GPU, as in llmcompressor. The others need none."""
    searches = "minmax" not in scheme.weights.observer
    if searches and torch.accelerator.is_available():
        weight = weight.to(torch.accelerator.current_accelerator())
    linear = torch.nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    linear.weight = torch.nn.Parameter(weight, requires_grad=False)
    initialize_module_for_quantization(linear, scheme)
    initialize_observer(linear, "weight")
    return linear
