"""Our schemes in the words of compressed-tensors, and its quantized layers as our tensors."""

from collections.abc import Sequence
from typing import Any

from compressed_tensors.compressors import compress_module
from compressed_tensors.offload import update_offload_parameter
from compressed_tensors.quantization import QuantizationScheme
from compressed_tensors.registry import standardize_lookup_name
from llmcompressor.observers import Observer
from torch import Tensor

from qconvert.checkpoint.quantization import compressed_tensors
from qconvert.checkpoint.quantization.dialects import tensors_of
from qconvert.checkpoint.tensors import TORCH_DTYPES
from qconvert.formats.schemes import Scheme
from qconvert.methods.llmcompressor.reordering import in_its_order
from qconvert.planning.llmcompressor_recipe.formats import SIDES, Group
from qconvert.planning.plan import Plan


def observes_inputs(scheme: Scheme, asked: Group | None) -> bool:
    """A recipe's own static scales are found by the observer that it chose."""
    return scheme.static_inputs and asked is not None and asked.scheme == scheme


def library_scheme(
    scheme: Scheme, asked: Group | None, targets: Sequence[str] = ("Linear",)
) -> QuantizationScheme:
    """It rounds no inputs while it calibrates, so it is told only of those that it observes."""
    content = _described(scheme)["config_groups"]["group_0"] | {"targets": list(targets)}
    content["weights"].pop("actorder", None)
    # Codes must be chosen for the scales as they are stored, though a CPU works in fp32.
    if (kind := tensors_of(scheme, 1, 1)["weight_scale"].dtype) in ("BF16", "F16"):
        content["weights"]["scale_dtype"] = TORCH_DTYPES[kind]
    for side, tuning in asked.tuning.items() if asked and asked.scheme == scheme else ():
        content[side] |= tuning
    if not observes_inputs(scheme, asked):
        content["input_activations"] = None
    return QuantizationScheme.model_validate(content)


def _described(scheme: Scheme) -> dict[str, Any]:
    return compressed_tensors.build({scheme: []}, [], kv_cache=False)


def check_observers(modifier: Any, key: str) -> None:
    """It would look them up only once the model is loaded."""
    known = {*Observer.registered_names(), *Observer.registered_aliases()}
    for scheme in modifier.resolved_config.config_groups.values():
        for side in SIDES:
            name = getattr(getattr(scheme, side), "observer", None)
            if name and standardize_lookup_name(name) not in known:
                names = ", ".join(sorted(known)).replace("-", "_")
                raise ValueError(f"the observer of {side} in {key} is {name}, and none of {names}")


def compressed(plan: Plan, module: str, linear: Any, has_inputs: bool) -> dict[str, Tensor]:
    """By name, as llmcompressor would save them. `has_inputs` takes its static scales too."""
    scheme = plan.schemes[module]
    specs = tensors_of(scheme, *linear.weight.shape)
    if (kind := specs["weight_scale"].dtype) in ("BF16", "F16"):  # AutoRound's may be finer
        update_offload_parameter(linear, "weight_scale", linear.weight_scale.to(TORCH_DTYPES[kind]))
    with in_its_order(linear):
        compress_module(linear, _described(scheme)["format"])
    found = {}
    for suffix, spec in specs.items():
        if has_inputs or not suffix.startswith("input_"):
            tensor = getattr(linear, suffix).detach().to("cpu", TORCH_DTYPES[spec.dtype])
            found[f"{module}.{suffix}"] = tensor.reshape(spec.shape)
    return found
