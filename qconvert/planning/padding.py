"""Zero-padding of MLP widths. The added channels are zero, so the model's function stays."""

import math
from collections.abc import Collection, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, NamedTuple

from qconvert.checkpoint.read import Checkpoint
from qconvert.formats.schemes import Scheme, TensorSpec
from qconvert.models import experts, roles
from qconvert.models.layout import TOWER_WIDTH, Layout
from qconvert.models.names import split_block_name, tower_root
from qconvert.models.ranks import ranks_of
from qconvert.models.read import width_key
from qconvert.planning.shapes import aligned_width, kernel_for, width_multiples
from qconvert.servers.deployment import Deployment
from qconvert.servers.vllm.lora import fused_widths
from qconvert.servers.vllm.modules import SIGLIP_MULTIPLE, is_siglip


@dataclass(frozen=True)
class Widening:
    """`needed` is False where the server would run the old width too, only slower."""

    width: int
    padded_width: int
    reason: str
    needed: bool


class PaddedAxis(NamedTuple):
    """Zeros follow each of the `parts` projections that are stacked along the axis."""

    axis: int
    parts: int
    padded_size: int


@lru_cache(256)  # a hundred thousand experts have only a few shapes
def padded_spec(dtype: str, shape: tuple[int, ...], padded: PaddedAxis) -> TensorSpec:
    return TensorSpec(dtype, (*shape[: padded.axis], padded.padded_size, *shape[padded.axis + 1 :]))


@dataclass(frozen=True)
class Padding:
    """`widths` is by key of the config. `tensors` names a quantized linear by its `weight`."""

    widths: dict[str, Widening]
    tensors: dict[str, PaddedAxis]
    fits_adapters: bool

    @property
    def padded_widths(self) -> dict[str, int]:
        return {key: widening.padded_width for key, widening in self.widths.items()}

    def padded_spec(self, name: str, spec: TensorSpec) -> TensorSpec:
        padded = self.tensors.get(name)
        return padded_spec(spec.dtype, spec.shape, padded) if padded else spec

    def padded_config(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """Some configs hold the decoder's keys twice; a key left at its default is added."""
        changed = deepcopy(dict(config))
        for key, width in self.padded_widths.items():
            section, _, leaf = key.rpartition(".")
            if isinstance(nested := changed.get(section or "text_config"), dict):
                nested[leaf] = width
            if not section and (leaf in changed or not isinstance(nested, dict)):
                changed[leaf] = width
        return changed


def plan_padding(
    layout: Layout,
    checkpoint: Checkpoint,
    schemes: Mapping[str, Scheme],
    deployment: Deployment,
    withheld: Collection[str] = (),
    spares_adapters: bool = True,
) -> Padding | None:
    """None where every width suits already, or where padding would change the model.

    The `withheld` widths stay as they are. To spare adapters, so do those that only speed is
    gained from and that they would not survive.
    """
    fused = fused_widths(layout, deployment)
    widths = {
        key: widening
        for key in layout.widths
        if key not in withheld
        and (widening := _widening(key, layout, schemes, deployment))
        and (widening.needed or not (spares_adapters and key in fused))
    }
    if not widths:
        return None
    along = list(_along_widths(layout, checkpoint))
    for _, key, found in along:
        if found is None:  # a norm across the width would count the zeros
            widths.pop(key, None)

    @cache
    def widened(key: str, found: PaddedAxis) -> PaddedAxis:
        return found._replace(
            padded_size=found.padded_size // widths[key].width * widths[key].padded_width
        )

    tensors = {name: widened(key, found) for name, key, found in along if found and key in widths}
    return Padding(widths, tensors, fused.isdisjoint(widths)) if widths else None


def _widening(
    key: str, layout: Layout, schemes: Mapping[str, Scheme], deployment: Deployment
) -> Widening | None:
    users = [g[0] for g in layout.served_groups.values() if g[0].width_key == key]
    width, tp = layout.widths[key], ranks_of(users[0].stack, deployment.tp)
    # Each rule: the multiple of the whole width, whether the server needs it, and why.
    rules = [(tp, True, f"it must divide by tp {tp}")]
    for linear in users:
        scheme = schemes.get(linear.name)
        if scheme and (kernel := kernel_for(linear, scheme, deployment)):
            needs, prefers = width_multiples(scheme, kernel)
            where = "on each rank"
            rules.append((needs * tp, True, f"{kernel.name} needs multiples of {needs} {where}"))
            faster = f"{kernel.name} is faster on multiples of {prefers} {where}"
            rules.append((prefers * tp, False, faster))
        if scheme and key == TOWER_WIDTH and is_siglip(layout):
            why = f"vLLM quantizes SigLIP's MLP only in multiples of {SIGLIP_MULTIPLE}"
            rules.append((SIGLIP_MULTIPLE, True, why))
    unmet = [rule for rule in rules if width % rule[0]]
    if not unmet:
        return None
    _, needed, reason = max(unmet, key=lambda rule: (rule[1], rule[0]))
    padded = aligned_width(width, math.lcm(*(rule[0] for rule in rules)))
    return Widening(width, padded, reason, needed)


def _along_widths(
    layout: Layout, checkpoint: Checkpoint
) -> Iterator[tuple[str, str, PaddedAxis | None]]:
    """Each tensor that has an axis as long as a width, with that axis as it is now.

    Quantized or not, and in MTP layers too: all take their width from the one key.
    """
    for name, spec in checkpoint.specs.items():
        module, _, suffix = name.rpartition(".")
        if linear := layout.linears.get(module):
            axis = int(linear.role.split == "columns")
            is_along = suffix in ("weight", "weight_packed") or (suffix == "bias" and axis == 0)
            if linear.width_key and is_along:
                found = PaddedAxis(axis, linear.role.parts, linear.split_size)
                yield name.removesuffix("_packed"), linear.width_key, found
            continue
        # SigLIP's pooling head has an MLP like a block's.
        place = split_block_name(name.replace(".head.mlp.", ".layers.0.mlp."))
        stack = layout.tower if tower_root(name) else layout.decoder
        if not (place and stack and place.path.startswith(("mlp.", "block_sparse_moe."))):
            continue
        path, _, suffix = roles.split_expert(place.path)[0].rpartition(".")
        if place.path in (experts.GATE_UP, experts.DOWN):
            key = width_key(stack, "mlp.experts.E.down_proj") or ""
            yield name, key, _stacked_axis(checkpoint, name, place.path, stack.hidden)
        elif (role := stack.roles.get(path)) is None:
            keys = (key for key in layout.widths if (key == TOWER_WIDTH) == stack.is_tower)
            yield from ((name, key, None) for key in keys if layout.widths[key] in spec.shape)
        elif role.width == "mlp" and (own_key := width_key(stack, path)):
            axis = int(role.split == "columns")
            if suffix == "weight_packed":
                size = spec.shape[axis] * (1 + axis)
                yield name.removesuffix("_packed"), own_key, PaddedAxis(axis, role.parts, size)
            elif suffix == "weight" or (suffix == "bias" and axis == 0):
                yield name, own_key, PaddedAxis(axis, role.parts, spec.shape[axis])


def _stacked_axis(checkpoint: Checkpoint, name: str, path: str, hidden: int) -> PaddedAxis | None:
    """For the experts of an MTP layer, which stay in their 3-D tensors."""
    transposed = experts.is_transposed(checkpoint, name.removesuffix(path), hidden)
    if transposed is None:
        return None
    is_gate_up = path == experts.GATE_UP
    axis = 2 if transposed == is_gate_up else 1
    return PaddedAxis(axis, 2 if is_gate_up else 1, checkpoint.specs[name].shape[axis])
