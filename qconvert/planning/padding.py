"""Zero-padding of MLP widths. The added channels are zero, so the model's function stays."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, NamedTuple

from qconvert import rules
from qconvert.checkpoint.quantization.dialects import dialect_of
from qconvert.checkpoint.read import Checkpoint
from qconvert.findings import Finding
from qconvert.formats.schemes import Scheme, TensorSpec
from qconvert.models.experts import as_stacked, orientation
from qconvert.models.layout import TOWER_WIDTH, Layout
from qconvert.models.names import split_block_name
from qconvert.models.ranks import ranks_of
from qconvert.models.sections import with_values
from qconvert.planning.shapes import aligned_width, kernel_for, kernels_for, width_multiples
from qconvert.servers.deployment import Deployment
from qconvert.servers.interface import server_of
from qconvert.servers.vllm.lora import fused_widths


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
        return with_values(config, self.padded_widths)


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
        if found is None:
            widths.pop(key, None)

    @cache
    def widened(key: str, found: PaddedAxis) -> PaddedAxis:
        return found._replace(
            padded_size=found.padded_size // widths[key].width * widths[key].padded_width
        )

    tensors = {name: widened(key, found) for name, key, found in along if found and key in widths}
    fits_adapters = server_of(deployment.server).pads_adapters and fused.isdisjoint(widths)
    return Padding(widths, tensors, fits_adapters) if widths else None


def widest(paddings: Iterable[Padding | None]) -> Padding | None:
    """One that suits the schemes of them all, since kernels ask for multiples of powers of two."""
    given = list(filter(None, paddings))
    widths = sorted((y for x in given for y in x.widths.items()), key=lambda x: x[1].padded_width)
    tensors = sorted((y for x in given for y in x.tensors.items()), key=lambda x: x[1].padded_size)
    fits_adapters = all(x.fits_adapters for x in given)
    return Padding(dict(widths), dict(tensors), fits_adapters) if given else None


def _widening(
    key: str, layout: Layout, schemes: Mapping[str, Scheme], deployment: Deployment
) -> Widening | None:
    users = [g[0] for g in layout.served_groups.values() if g[0].width_key == key]
    width, tp = layout.widths[key], ranks_of(users[0].stack, deployment.tp)
    # Each rule: the multiple of the whole width, whether the server needs it, and why.
    multiples = [(tp, True, f"it must divide by tp {tp}")]
    for linear in users:
        scheme = schemes.get(linear.name)
        if not scheme:
            continue
        if dialect_of(scheme).deals_whole_groups:
            group = scheme.weights.group
            multiples.append((group, True, f"{scheme.name} has groups of {group}"))
        for kernel in filter(None, kernels_for(linear, scheme, deployment)):
            needs, prefers = width_multiples(scheme, kernel)
            where = "on each rank"
            multiples.append(
                (needs * tp, True, f"{kernel.name} needs multiples of {needs} {where}")
            )
            faster = f"{kernel.name} is faster on multiples of {prefers} {where}"
            multiples.append((prefers * tp, False, faster))
        if key == TOWER_WIDTH:
            product = deployment.server.product
            multiple = server_of(deployment.server).tower_multiple(layout)
            why = f"{product} quantizes SigLIP's MLP only in multiples of {multiple}"
            multiples.append((multiple, True, why))
    unmet = [rule for rule in multiples if width % rule[0]]
    if not unmet:
        return None
    _, needed, reason = max(unmet, key=lambda rule: (rule[1], rule[0]))
    padded = aligned_width(width, math.lcm(*(rule[0] for rule in multiples)))
    return Widening(width, padded, reason, needed)


def check_skipped_padding(
    layout: Layout, schemes: Mapping[str, Scheme], deployment: Deployment
) -> Iterator[Finding]:
    """The MLPs that a kernel would prefer wider, other than those kept for adapters' sake."""
    spared = fused_widths(layout, deployment)
    for first, *_ in layout.served_groups.values():
        is_output = first.role.width == "mlp" and first.role.split == "columns"
        scheme = schemes.get(first.name) if is_output and first.width_key not in spared else None
        if scheme and (kernel := kernel_for(first, scheme, deployment)):
            multiple = width_multiples(scheme, kernel)[1] * ranks_of(first.stack, deployment.tp)
            if first.columns % multiple:
                message = (
                    f"{first.name} is {first.columns} wide, where {kernel.name} prefers multiples "
                    f"of {multiple}; padding it is not proved to leave this model as it is"
                )
                yield rules.finding("padding-skipped", first.name, message)


def _along_widths(
    layout: Layout, checkpoint: Checkpoint
) -> Iterator[tuple[str, str, PaddedAxis | None]]:
    """Each tensor that has an axis as long as a width, with that axis as it is now.

    Quantized or not, and in MTP layers too: all take their width from the one key.
    """
    blocks = {tuple(x.path for x in own[:99]): name for name, own in layout.by_block.items()}
    in_decoder = [x for x in blocks.values() if not layout.is_multimodal(x)]
    for name, spec in checkpoint.specs.items():
        like = [name]
        if layout.is_speculative(name) and (place := split_block_name(name)):
            # It is built as one of these blocks, perhaps inside a module of its own.
            paths = place.path, place.path.partition(".")[2]
            like = [f"{block}.{path}" for path in paths for block in in_decoder]
        suffix = name.rpartition(".")[2]
        linear = next(filter(None, (layout.linears.get(x.rpartition(".")[0]) for x in like)), None)
        if linear is None:
            yield from _beside_linears(layout, checkpoint, name, like)
            continue
        axis = int(linear.role.split == "columns")
        is_along = suffix in ("weight", "weight_packed") or (suffix == "bias" and axis == 0)
        if linear.width_key and is_along:
            size = spec.shape[axis] * (2 if axis and suffix == "weight_packed" else 1)
            found = PaddedAxis(axis, linear.role.parts, size)
            yield name.removesuffix("_packed"), linear.width_key, found


def _beside_linears(
    layout: Layout, checkpoint: Checkpoint, name: str, like: list[str]
) -> Iterator[tuple[str, str, PaddedAxis | None]]:
    """Such as the MLP of SigLIP's pooling head, or an MTP layer's experts that are stacked."""
    naming, shape = layout.naming, checkpoint.specs[name].shape
    place = next(filter(None, map(naming.place, like)), None)
    along = place and layout.blueprint.along_widths.get(place.targets[0])
    if along and (stacked := as_stacked(naming, place)):
        is_transposed = orientation(checkpoint, {name: stacked})
        axis = 1 if stacked.is_bias else 1 + (is_transposed != (2 in stacked.parts))
        parts = 1 if stacked.is_interleaved else len(stacked.parts)
        yield (
            name,
            along.key,
            None if is_transposed is None else PaddedAxis(axis, parts, shape[axis]),
        )
    elif along:
        size = shape[along.axis] * (2 if along.axis and name.endswith("_packed") else 1)
        yield name.removesuffix("_packed"), along.key, PaddedAxis(along.axis, along.parts, size)
    elif not (place and place.targets[0] in layout.blueprint.tensors):
        # The built model does not have it, so nothing shows that the zeros would do it no harm.
        owners = {x.rsplit(".", 2)[0] for x in like} | {x.rsplit(".", 3)[0] for x in like}
        for first, *_ in layout.served_groups.values():
            is_beside = first.unit.rpartition(".")[0] in owners - {first.block}
            if is_beside and first.width_key and layout.widths[first.width_key] in shape:
                yield name, first.width_key, None
        if layout.is_speculative(name) and len(shape) > 1:  # an MLP under other names, perhaps
            for key, width in layout.widths.items():
                if width in shape and width % layout.decoder.hidden and "." not in key:
                    yield name, key, None
