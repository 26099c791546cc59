"""Changes to stored weights that need no data."""

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from qconvert.checkpoint.quantization.compressed_tensors import stored_tensors
from qconvert.checkpoint.quantization.dialects import suffixes_of, tensors_of
from qconvert.checkpoint.read import Checkpoint, Derived
from qconvert.checkpoint.row_chunks import pieces
from qconvert.checkpoint.tensors import read_tensor
from qconvert.formats.narrowing import narrow
from qconvert.formats.number_types import E4M3, round_to, widen_e4m3
from qconvert.formats.schemes import SCALAR, Scheme, TensorSpec
from qconvert.formats.weight import decode, encode
from qconvert.models import roles
from qconvert.models.layout import Layout
from qconvert.planning.served_types import is_fp32, plan_cast
from qconvert.repairs.state import RepairState, derived
from qconvert.runtime.weights import load_weight
from qconvert.servers.interface import server_of
from qconvert.targets.gpus import Target


def decode_unservable(state: RepairState, broken: Collection[str]) -> None:
    """A server builds some layers in 16 bits whatever the config says. SigLIP's MLP is padded."""
    layout, schemes, server = state.layout, state.schemes, server_of(state.server)
    in_mlp = {x.name for x in layout.linears.values() if x.role.group == roles.TOWER_MLP}
    is_paddable = in_mlp if server.breaks_tower_multiple(layout) else set()
    candidates = (x for x in schemes if x not in is_paddable and x not in broken)
    modules = [
        module
        for module in candidates
        if server.is_always_16_bit(layout, module, only_if_sure=True)
    ]
    source, added, removed = state.view, {}, []
    for module in modules:
        scheme = schemes.pop(module)
        compute = partial(_decoded, source, module, scheme)
        added[f"{module}.weight"] = derived(TensorSpec("BF16", layout.shape_of(module)), compute)
        removed += [f"{module}.{suffix}" for suffix in suffixes_of(scheme)]
    state.change(added, removed)
    state.note(f"decoded what {state.server.product} cannot take quantized", modules)


def unify_schemes(state: RepairState, broken: Collection[str]) -> bool:
    """A server gives a fused matrix, or a layer's experts, one scheme. False if all have one.

    The odd members are rounded to the coarsest, since the others' loss cannot be undone.
    """
    source, schemes, units = state.view, state.schemes, defaultdict(list)
    for linear in state.layout.linears.values():
        units[linear.unit].append(linear)
    added, removed, odd = {}, [], []
    for members in units.values():
        used = Counter(schemes[x.name] for x in members if x.name in schemes)
        scheme = max(used, key=lambda x: (-x.weights.bits, used[x]), default=None)
        if scheme is None or any(x.name in broken for x in members):
            continue
        for linear in (x for x in members if schemes.get(x.name) != scheme):
            old, module = schemes.get(linear.name), linear.name
            removed += [f"{module}.{x}" for x in (suffixes_of(old) if old else ["weight"])]
            for suffix, spec in tensors_of(scheme, linear.rows, linear.columns).items():
                if not suffix.startswith("input"):  # calibration adds that
                    compute = partial(_encoded, source, module, old, scheme, suffix)
                    added[f"{module}.{suffix}"] = derived(spec, compute)
            schemes[module] = scheme
            odd.append(module)
    state.change(added, removed)
    state.note("rounded to the scheme of its fused group", odd)
    return bool(odd)


def _encoded(
    source: Checkpoint, module: str, old: Scheme | None, new: Scheme, suffix: str
) -> Tensor:
    weight = _decoded(source, module, old) if old else read_tensor(source, f"{module}.weight")
    return stored_tensors(new, encode(new, weight))[suffix]


def _decoded(source: Checkpoint, module: str, scheme: Scheme) -> Tensor:
    weight = load_weight(source, module, scheme.without_input_scale(), [module], is_expert=False)
    return decode(weight).bfloat16()


def unify_global_scales(state: RepairState, bad: Collection[str]) -> None:
    """Each group takes its smallest, the widest range, so that no block scale overflows.

    Block scales are rescaled to match. That is exact for a ratio that is a power of two, and
    otherwise rounds each once more, by at most 6%.
    """
    source, added, groups = state.checkpoint, {}, []
    for fused, group in state.layout.fused_groups.items():
        scheme = state.schemes.get(group[0].name)
        if not (scheme and scheme.format.has_global_scale and len(group) > 1):
            continue
        for suffix in suffixes_of(scheme)[2:]:
            names = [f"{linear.name}.{suffix}" for linear in group]
            if any(name in bad or name not in source.specs for name in names):
                continue
            values = {name: read_tensor(source, name).float().reshape(1) for name in names}
            least = min(values.values(), key=Tensor.item)
            for name in (name for name, value in values.items() if value != least):
                groups.append(fused)
                added[name] = derived(SCALAR, least.clone)
                blocks = name.replace("weight_global_scale", "weight_scale")
                if blocks != name and blocks in source.specs:
                    compute = partial(_rescaled, source, blocks, least / values[name])
                    added[blocks] = derived(source.specs[blocks], compute)
    state.change(added)
    state.note("unified global scales", dict.fromkeys(groups))


def _rescaled(source: Checkpoint, name: str, factor: Tensor) -> Tensor:
    old = widen_e4m3(read_tensor(source, name))
    new = round_to(old * factor, E4M3).clamp(min=2.0**-9)  # the least that is not zero
    return torch.where(old > 0, new, old).to(torch.float8_e4m3fn)


def store_as_served(
    state: RepairState, original: tuple[Checkpoint, Layout] | None, target: Target
) -> None:
    """What is left in fp32, or was restored in it, takes the type in which it is served."""
    source = state.checkpoint
    is_wanted = is_fp32(source, state.layout) or bool(original and is_fp32(*original))
    cast = plan_cast(source, state.layout, target, is_wanted)
    specs = cast.specs(source.specs)
    # Damage stays as it is, for the verification to report.
    if names := sorted(cast.names - state.not_finite.keys()):
        read = partial(_narrowed, source)
        state.change({x: Derived(specs[x], partial(read, x, specs[x].dtype)) for x in names})
        state.checkpoint = replace(state.checkpoint, config=cast.config(source.config))
        state.note(f"stored in {cast.dtype}, as it is served", names)


def _narrowed(source: Checkpoint, name: str, dtype: str) -> np.ndarray:
    parts = (narrow(name, x.view(np.float32), dtype) for x in pieces(source, name, None))
    return np.concatenate([np.empty(0, np.uint8), *(x.view(np.uint8).ravel() for x in parts)])
