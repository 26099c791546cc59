"""Pads the widths of a quantized checkpoint. No stored code or scale changes."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from qconvert import rules
from qconvert.checkpoint.quantization.compressed_tensors import COMPRESSED_TENSORS, stored_tensors
from qconvert.checkpoint.quantization.dialects import tensors_of
from qconvert.checkpoint.read import Checkpoint, Derived
from qconvert.checkpoint.tensors import read_tensor
from qconvert.findings import Finding
from qconvert.formats.padding import pad_parts
from qconvert.formats.schemes import Scheme
from qconvert.planning.padding import PaddedAxis, padded_spec, plan_padding
from qconvert.planning.unquantized.output import served_schemes
from qconvert.repairs.state import RepairState, derived
from qconvert.servers.deployment import Deployment


def pad(state: RepairState, deployment: Deployment) -> list[Finding]:
    """The new codes stand for 0, and their scales are 1."""
    source, view = state.checkpoint, state.view
    as_cached = replace(deployment, fp8_kv=bool(state.kv_strategy))
    served = state.schemes or served_schemes(state.layout, as_cached)
    padding = plan_padding(state.layout, view, served, deployment)
    if padding is None:
        return []
    added: dict[str, Derived] = {}
    for name, padded in padding.tensors.items():
        module, _, suffix = name.rpartition(".")
        scheme = state.schemes.get(module) if suffix == "weight" else None
        sizes = _stored_sizes(module, scheme, padded) if scheme else {name: padded.padded_size}
        block = scheme.format.block_rows if scheme and padded.parts > 1 else 1
        if block > 1 and source.specs[name].shape[0] % (padded.parts * block):
            state.left.append(f"{module} cannot be padded: a block spans its gate and up")
            return []
        if scheme and scheme.format.is_packed_in_words:
            added |= _padded_words(view, module, scheme, padded)
        for stored, size in sizes.items():
            if spec := source.specs.get(stored):
                along = padded._replace(padded_size=size)
                compute = partial(_padded, source, stored, along)
                added[stored] = derived(padded_spec(spec.dtype, spec.shape, along), compute)
    state.change(added)
    state.checkpoint = replace(state.checkpoint, config=padding.padded_config(source.config))
    state.layout = state.layout.with_widths(padding.padded_widths)
    for key, x in padding.widths.items():
        state.changed.append(f"padded {key} from {x.width} to {x.padded_width}: {x.reason}")
    if padding.fits_adapters:
        return []
    message = "gate and up were padded in one matrix, so the original's LoRA adapters no longer fit"
    state.changed.append(message)
    return [rules.finding("adapters-misplaced", next(iter(padding.widths)), message)]


def _stored_sizes(module: str, scheme: Scheme, padded: PaddedAxis) -> dict[str, int]:
    """The new length along the padded axis, of the tensors to which values can be appended."""
    codes, scales, *_ = tensors_of(scheme, padded.padded_size, padded.padded_size).items()
    plain = [codes] * (not scheme.format.is_packed_in_words) + [scales] * (not scheme.per_tensor)
    return {f"{module}.{suffix}": spec.shape[padded.axis] for suffix, spec in plain}


def _padded(source: Checkpoint, name: str, padded: PaddedAxis) -> Tensor:
    value = 1 if name.endswith("_scale") else 0
    return pad_parts(
        read_tensor(source, name), padded.axis, padded.parts, padded.padded_size, value
    )


def _padded_words(
    view: Checkpoint, module: str, scheme: Scheme, padded: PaddedAxis
) -> Iterator[tuple[str, Derived]]:
    """All but the scales of packed integers."""
    shape = padded_spec("I8", view.specs[f"{module}.weight"].shape, padded).shape
    specs = tensors_of(scheme, *shape)

    def compute(suffix: str) -> Tensor:
        weight = COMPRESSED_TENSORS.load(view, module, scheme)
        codes, zeros = pad_parts(weight.codes, *padded), weight.zero_point
        if zeros is not None:
            size = specs["weight_scale"].shape[padded.axis]
            zeros = pad_parts(zeros, padded.axis, padded.parts, size)
            # New columns may fill up the last group, whose code for 0 is its zero point.
            new = torch.arange(weight.shape[1], shape[1])
            codes[:, new] = zeros[:, new // (scheme.weights.group or shape[1])].to(codes.dtype)
        return stored_tensors(scheme, replace(weight, codes=codes, zero_point=zeros))[suffix]

    for suffix in specs.keys() - {"weight_scale"}:
        yield f"{module}.{suffix}", derived(specs[suffix], partial(compute, suffix))
