"""Each weight against the reference's, where that means something: it finds a few wrong rows or
misplaced block scales, which are lost in the noise of rounding, and points to a block's bad tensor.

Smoothing scales rows and columns, so only directions are compared. An MLP's channels are matched
up if they were reordered, and a head's if they were turned in pairs. A weight that is unlike the
reference's throughout may be rotated, and then nothing is said about it.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import torch
from torch import Tensor

from qconvert import rules, thresholds
from qconvert.checkpoint.quantization.transform_tensors import channel_maps
from qconvert.checkpoint.read import Checkpoint
from qconvert.checkpoint.tensors import read_rows, read_tensor
from qconvert.checks.contents import Contents
from qconvert.checks.weights.balance import Suspect, Vectors, suspects_in
from qconvert.checks.weights.fit import Fit, Pair, Turn, fit
from qconvert.checks.weights.tiles import Patch, odd_patch
from qconvert.checks.weights.transforms import (
    Rows,
    find_order,
    imbalance_between,
    in_order,
    is_in_place,
    mismatch,
    with_mean_turned,
)
from qconvert.checks.weights.turns import with_turns
from qconvert.findings import Finding
from qconvert.formats.fp8 import FP8_BLOCK
from qconvert.formats.weight import decode
from qconvert.models.layout import Linear, grouped
from qconvert.progress import progress
from qconvert.runtime.weights import Weights

_FITS_KEPT = 32  # those of a block without its experts, whose matrices follow each other
_MOVED_ROWS = 16


@dataclass(frozen=True)
class WeightComparison:
    """`cosine` and `scale` are the median row's. `wrong_rows` differ though most do not.

    `group_error` is the relative error that lies in the size of groups of 16, if most does.
    `smoothing` is how far the median column's factor is from 1.
    `imbalance` is the part of its columns' smoothing that the norm before it does not undo.
    `unmatched` is the same for a down projection, and the rows of its gate and up.
    `residual` is the error that no factor on a row or column explains.
    `moved_rows` are the furthest of those that a solver may have turned. Only a run can tell.
    `patch` has a factor that neither its rows nor its columns have.
    `suspects` are those of its sublayer, if it is the matrix that ends one.
    """

    error: float
    cosine: float
    scale: float
    wrong_rows: list[int]
    group_error: float
    imbalance: float = 0.0
    smoothing: float = 0.0
    unmatched: float = 0.0
    residual: float = 0.0
    moved_rows: tuple[int, ...] = ()
    patch: Patch | None = None
    suspects: tuple[Suspect, ...] = ()

    @property
    def is_scaled(self) -> bool:
        return abs(self.scale - 1) > thresholds.WEIGHT_SCALE_ERROR

    @property
    def is_changed(self) -> bool:
        """By more than rounding."""
        is_smoothed = self.smoothing > thresholds.WEIGHT_SCALE_ERROR
        return self.is_scaled or is_smoothed or self.error > thresholds.QUANTIZED_ERROR


def measure(
    contents: Contents, weights: Weights, reference: Checkpoint, device: torch.device
) -> dict[str, WeightComparison]:
    modules, compare = compared_modules(contents), comparer(contents, weights, reference, device)
    found = {}
    with progress("Comparing weights", len(modules)) as advance:
        for module in modules:
            if comparison := compare(module):
                found[module] = comparison
            advance(1)
    return found


def compared_modules(contents: Contents) -> list[str]:
    layout = contents.layout
    modules = [*layout.linears, *([layout.head] * (layout.head in layout.other_matrices))]
    # Other tools also quantize what lies outside the blocks.
    outside = (x for x in contents.schemes if x != layout.head and not layout.stack_of(x))
    return modules + [
        x for x in outside if not (layout.is_multimodal(x) or layout.is_speculative(x))
    ]


def pairing(
    contents: Contents, weights: Weights, reference: Checkpoint, device: torch.device
) -> Callable[[str], Pair | None]:
    """The function takes a module, and gives None if the reference has no weight that fits it."""
    layout = contents.layout
    originals = layout.naming.by_neutral(reference.specs)
    widening = grouped(filter(_widens, layout.linears.values()), lambda x: str(x.sublayer))
    narrowing = {str(x.sublayer): x for x in layout.linears.values() if x.role.split == "columns"}

    @lru_cache(1)
    def order_of(mlp: str) -> Tensor | None:
        sides, widths = [], set()
        for x in widening.get(mlp, []):
            name = originals.get(layout.naming.neutral(f"{x.name}.weight"))
            shape = reference.specs[name].shape if name else ()
            if not name or shape[1:] != (x.columns,) or shape[0] > x.rows:
                return None
            # Of a stacked gate and up, the gate is enough.
            widths.add((shape[0] // x.role.parts, x.rows // x.role.parts))
            sides.append((our_rows(weights, x.name, device), plain_rows(reference, name, device)))
        if len(widths) != 1:
            return None
        width, padded = widths.pop()
        if any(is_in_place([side], width) for side in sides):
            return None
        # Where the rows are damaged, the columns that read them still show the order.
        columns = columns_of(mlp, width)
        if columns and is_in_place(columns, width):
            return None
        # Together they tell apart channels whose rows are all but equal.
        ways = filter(None, ([*sides, *columns], sides, columns))
        orders = (find_order(x, width, padded) for x in ways)
        return next((x for x in orders if x is not None), None)

    def columns_of(mlp: str, width: int) -> list[tuple[Rows, Rows]]:
        """The tops of its down projection's columns, as rows."""
        down = narrowing.get(mlp)
        if not down or not (name := originals.get(layout.naming.neutral(f"{down.name}.weight"))):
            return []
        if reference.specs[name].shape != (down.rows, width):
            return []
        count = min(down.rows, FP8_BLOCK)
        ours = our_rows(weights, down.name, device)(0, count).T
        theirs = plain_rows(reference, name, device)(0, count).T
        return [(lambda start, stop: ours[start:stop], lambda start, stop: theirs[start:stop])]

    def pair(module: str) -> Pair | None:
        linear = layout.linears.get(module)
        original = originals.get(layout.naming.neutral(f"{module}.weight"))
        shape = reference.specs[original].shape if original else ()
        # The second half of a padded, stacked matrix starts elsewhere.
        is_shifted = linear and linear.role.parts > 1 and shape[:1] != (linear.rows,)
        fits = len(shape) == 2 and all(map(int.__le__, shape, layout.shape_of(module)))
        if not original or not fits or is_shifted:
            return None
        order = order_of(str(linear.sublayer)) if linear and linear.role.width == "mlp" else None
        axis, sizes = int(_has_fixed_rows(linear)), list(shape)
        theirs = _reordered(reference, original, device, order, axis)
        sizes[axis] += (padding := 0 if order is None else max(0, len(order) - shape[axis]))
        ours = our_rows(weights, module, device)
        return Pair(ours, theirs, (sizes[0], sizes[1]), order, padding=padding)

    return with_turns(layout, pair)


def _widens(linear: Linear) -> bool:
    return linear.role.width == "mlp" and linear.role.split == "rows"


def _has_fixed_rows(linear: Linear | None) -> bool:
    """No method scales what is added to the residual stream, nor the logits."""
    return linear is None or linear.role.split == "columns"


def comparer(
    contents: Contents, weights: Weights, reference: Checkpoint, device: torch.device
) -> Callable[[str], WeightComparison | None]:
    """The function takes a module, and gives None if the reference has no weight that fits it."""
    layout, pair_of = contents.layout, pairing(contents, weights, reference, device)
    imbalance = imbalance_between(contents.checkpoint, layout, reference)
    stored_vectors = vectors_of(contents, reference)
    split = (x for x in layout.linears.values() if x.role.split != "none")
    sublayers = grouped(split, lambda x: str(x.sublayer))

    @lru_cache(_FITS_KEPT)
    def fitted(module: str) -> tuple[Fit, WeightComparison, Tensor | None, Turn | None] | None:
        if (pair := pair_of(module)) is None:
            return None
        scheme = contents.schemes.get(module)
        found = fit(pair, scheme is not None and not scheme.format.has_row_scales)
        has_fixed_rows = _has_fixed_rows(layout.linears.get(module))
        return found, _summarise(found, has_fixed_rows, scheme is not None), pair.order, pair.turn

    def vectors(name: str) -> tuple[Tensor, Tensor] | None:
        """A bias is turned with its rows."""
        both, module = stored_vectors(name), name.removesuffix(".bias")
        turn = own[3] if both and module in layout.linears and (own := fitted(module)) else None
        return (both[0], turn.apply(both[1])) if both and turn else both

    def alike(linears: Sequence[Linear]) -> dict[str, Fit]:
        """Empty unless each is like the reference's, and large enough for factors to be told."""
        fits = {}
        for x in linears:
            own = fitted(x.name)
            if not own or own[1].cosine <= thresholds.ALIKE_COSINE:
                return {}
            if min(own[0].sums.shape[1], x.columns) < thresholds.SMOOTHING_ROWS:
                return {}
            fits[x.name] = own[0]
        return fits

    def compare(module: str) -> WeightComparison | None:
        if (own := fitted(module)) is None:
            return None
        (_, found, order, _), linear = own, layout.linears.get(module)
        if not (linear and found.cosine > thresholds.ALIKE_COSINE):
            return found
        found = replace(found, imbalance=imbalance(linear, own[0].columns.values))
        members = sublayers.get(str(linear.sublayer), [])
        writers = [x for x in members if x.role.split == "columns"]
        if writers != [linear] or not (fits := alike(members)):
            return found
        before = [fits[x.name].rows.values for x in members if _widens(x) and x.expert is None]
        if len(before) == 2 and before[0].shape == before[1].shape and not linear.role.norm:
            # A factor passes through up, whichever of the two that is, and through a ReLU.
            choices = *before, before[0] * before[1]
            found = replace(found, unmatched=mismatch(own[0].columns.values, choices))
        return replace(found, suspects=tuple(suspects_in(layout, fits, vectors, order)))

    return compare


def vectors_of(contents: Contents, reference: Checkpoint) -> Vectors:
    ours, naming = contents.checkpoint, contents.layout.naming
    originals = naming.by_neutral(x for x, spec in reference.specs.items() if len(spec.shape) == 1)

    @lru_cache(_FITS_KEPT)
    def vectors(name: str) -> tuple[Tensor, Tensor] | None:
        if name not in ours.specs or not (original := originals.get(naming.neutral(name))):
            return None
        return read_tensor(ours, name).float().flatten(), read_tensor(reference, original).float()

    return vectors


def oriented(
    rotation: Tensor, contents: Contents, weights: Weights, reference: Checkpoint
) -> Tensor:
    """Of the two rotations that centered embeddings allow, the one that the weights took.

    For a matrix W that adds to the stream, W W^T shows it, however its inputs were rotated.
    """
    layout, cpu = contents.layout, torch.device("cpu")
    adding = (x for x in layout.linears.values() if x.role.split == "columns")
    linear = next((x for x in adding if not x.stack.is_tower and x.rows == len(rotation)), None)
    originals = layout.naming.by_neutral(reference.specs)
    if not linear or not (name := originals.get(layout.naming.neutral(f"{linear.name}.weight"))):
        return rotation
    ours = our_rows(weights, linear.name, cpu)(0, linear.rows)
    theirs = plain_rows(reference, name, cpu)(0, linear.rows)
    expected = theirs @ theirs.sum(0)  # W W^T times a row of ones

    def agreement(turn: Tensor) -> float:
        return ((ours @ (turn.sum(0) @ ours)) @ (expected @ turn)).item()

    return max(rotation, with_mean_turned(rotation), key=agreement)


def plain_rows(
    checkpoint: Checkpoint, name: str, device: torch.device, order: Tensor | None = None
) -> Rows:
    rows = torch.arange(checkpoint.specs[name].shape[0]) if order is None else order
    if checkpoint.is_whole_when_read(name):
        whole = read_rows(checkpoint, name, rows)
        return lambda start, stop: whole[start:stop].to(device).float()
    return lambda start, stop: read_rows(checkpoint, name, rows[start:stop]).to(device).float()


def _reordered(
    reference: Checkpoint, name: str, device: torch.device, order: Tensor | None, axis: int
) -> Rows:
    size = reference.specs[name].shape[axis]
    if order is None or (size > len(order) and size % len(order)):
        return plain_rows(reference, name, device)
    index = torch.cat([order + start for start in range(0, size, len(order))])
    if axis == 0:
        rows = plain_rows(reference, name, device, index.clamp(max=size - 1))
        is_own = (index < size).to(device)[:, None]
        return lambda start, stop: rows(start, stop) * is_own[start:stop]
    whole = plain_rows(reference, name, device)
    return lambda start, stop: in_order(whole(start, stop), index)


def our_rows(weights: Weights, module: str, device: torch.device) -> Rows:
    """With what is done to the layer's channels as it runs, which the stored weight undoes."""
    rows = _stored_rows(weights, module, device)
    maps = channel_maps(weights.checkpoint, module, device)
    if maps.of_output is None:
        return lambda start, stop: maps.with_inputs_folded(rows(start, stop))
    whole = maps.folded(rows(0, _row_count(weights.checkpoint, module)))
    return lambda start, stop: whole[start:stop]


def _stored_rows(weights: Weights, module: str, device: torch.device) -> Rows:
    served = weights.linear(module)
    if served is None:
        return plain_rows(weights.checkpoint, f"{module}.weight", device)
    shares = [share.to(device) for share in served.shares]

    def rows(start: int, stop: int) -> Tensor:
        first = start - start % shares[0].format.block_rows  # a head may start inside a block
        return torch.cat([decode(x.rows(first, stop)) for x in shares], 1)[start - first :]

    return rows


def _row_count(view: Checkpoint, module: str) -> int:
    return (view.specs.get(f"{module}.weight") or view.specs[f"{module}.weight_packed"]).shape[0]


def _summarise(found: Fit, has_fixed_rows: bool, is_quantized: bool) -> WeightComparison:
    along, fitted, by_groups, own, plain_along, original, plain_own = found.sums
    cosine, counts = found.cosines, found.counts
    if not counts.any():
        return WeightComparison(0.0, 1.0, 1.0, [], 0.0)
    wrong = cosine < thresholds.UNLIKE_COSINE
    sizes = torch.stack([(own / fitted).sqrt(), along / fitted])
    factors, most = sizes / sizes[:, counts].median(1, keepdim=True).values, thresholds.ROW_SCALE
    if has_fixed_rows:
        # A wrong scale shows in both the length and the part along the original. GPTQ may turn
        # a row far, to serve one huge token, and so change only one of them.
        wrong |= (factors > most).all(0) | (factors < 1 / most).all(0)
    moved = torch.zeros_like(wrong)
    if is_quantized:
        # What a solver adds to a row leaves the original in it, and cancels on real inputs.
        is_turned = cosine < thresholds.TURNED_COSINE
        wrong &= ~(is_turned & (factors[1] > thresholds.UNLIKE_COSINE))
        noise = found.rows.noise
        moved = is_turned & ~wrong & (noise > thresholds.TURNED_RATIO * noise[counts].median())
    plain_error = plain_own - 2 * plain_along + original
    # The columns' factors come from the first rows, where GPTQ may have moved a quiet column far.
    is_close = plain_error < thresholds.CLOSE_ROW_ERROR**2 * original
    if is_close[counts].double().mean() > thresholds.MOST_ROWS:  # so nothing is smoothed
        wrong, moved = wrong & ~is_close, moved & ~is_close
    is_alike = (cosine[counts] > thresholds.ALIKE_COSINE).double().mean() > thresholds.MOST_ROWS
    # Of what a factor for the whole row leaves unexplained, a factor for each group would explain:
    explained = ((by_groups / own).nan_to_num(0, 0, 0) - cosine.square())[counts].median()
    is_in_scales = explained > thresholds.GROUP_ERROR_SHARE * (1 - cosine.square())[counts].median()
    error = plain_error.sum().clamp(min=0) / original.sum()
    furthest = cosine.where(moved & counts, 1).argsort()[: int((moved & counts).sum())]
    return WeightComparison(
        error=error.sqrt().item(),
        cosine=cosine[counts].median().item(),
        scale=(plain_along / original)[counts].median().item(),
        wrong_rows=(wrong & counts).nonzero().flatten().tolist() if is_alike else [],
        group_error=explained.clamp(min=0).sqrt().item() if is_in_scales else 0.0,
        smoothing=(found.smoothing - 1).abs().median().item(),
        residual=found.rows.noise[counts].square().mean().sqrt().item(),
        moved_rows=tuple(furthest[:_MOVED_ROWS].tolist()) if is_alike else (),
        patch=odd_patch(found.tiles) if is_alike else None,
    )


def check_weights(comparisons: Mapping[str, WeightComparison]) -> Iterator[Finding]:
    for module, found in comparisons.items():
        if suspect := damage_in(module, found):
            yield rules.finding("weight-damaged", module, suspect.message)


def damage_in(module: str, found: WeightComparison) -> Suspect | None:
    """What is a fault in any model, with or without a run."""
    if (size := found.group_error) > thresholds.GROUP_ERROR:
        message = (
            f"the codes of {module} match the reference, but its block scales are "
            f"{size:.0%} off, as if they were in another order"
        )
        return Suspect(module, message, size, True)
    if found.imbalance > thresholds.SMOOTHING_MISMATCH:
        message = (
            f"the columns of {module} and the norm before it are not smoothed alike: the "
            f"median channel is {found.imbalance:.0%} off"
        )
    elif found.unmatched > thresholds.MLP_SMOOTHING_MISMATCH:
        message = (
            f"the columns of {module} are rescaled, and nothing before it undoes that: the "
            f"median channel is {found.unmatched:.0%} off"
        )
    elif rows := found.wrong_rows:
        message = (
            f"{len(rows)} rows of {module} are not the reference's, though the others are; "
            f"the first is row {rows[0]}"
        )
        return Suspect(module, message, found.residual, True, rows=tuple(rows))
    elif patch := found.patch:
        message = (
            f"a part of {module} is {patch.factor:.3g} times the reference's, though the rest of "
            f"its rows is not; it starts near row {patch.rows[0]} and column {patch.columns[0]}"
        )
        size = min(1.0, abs(patch.factor - 1) * patch.share**0.5)
        return Suspect(module, message, size, True, rows=patch.rows, columns=patch.columns)
    else:
        return None
    return Suspect(module, message, 0.0, True)  # the fault may as well be the other tensor's
