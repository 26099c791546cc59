"""Each weight against the reference's, where that means something: it finds a few wrong rows or
misplaced block scales, which are lost in the noise of rounding, and points to a block's bad tensor.

Smoothing scales rows and columns, so only directions are compared. An MLP's channels are matched
up if they were reordered. A weight that is unlike the reference's throughout may be rotated, and
then nothing is said about it.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache

import torch
from torch import Tensor

from qconvert import rules, thresholds
from qconvert.checkpoint.quantization.transform_tensors import channel_maps
from qconvert.checkpoint.read import Checkpoint
from qconvert.checkpoint.tensors import read_rows
from qconvert.checks.contents import Contents
from qconvert.checks.weights.transforms import (
    Rows,
    find_order,
    imbalance_between,
    mismatch,
    with_mean_turned,
)
from qconvert.findings import Finding
from qconvert.formats.fp8 import FP8_BLOCK
from qconvert.formats.nvfp4 import NVFP4_GROUP
from qconvert.formats.weight import decode
from qconvert.models.layout import Linear
from qconvert.progress import progress
from qconvert.runtime.weights import Weights

_PIECE_ELEMENTS = 1 << 19


@dataclass(frozen=True)
class WeightComparison:
    """`cosine` and `scale` are the median row's. `wrong_rows` differ though most do not.

    `group_error` is the relative error that lies in the size of groups of 16, if most does.
    `smoothing` is how far the median column's factor is from 1.
    `imbalance` is the part of its columns' smoothing that the norm before it does not undo.
    `unmatched` is the same for a down projection, and the rows of its gate and up.
    """

    error: float
    cosine: float
    scale: float
    wrong_rows: list[int]
    group_error: float
    imbalance: float = 0.0
    smoothing: float = 0.0
    unmatched: float = 0.0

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


def comparer(
    contents: Contents, weights: Weights, reference: Checkpoint, device: torch.device
) -> Callable[[str], WeightComparison | None]:
    """The function takes a module, and gives None if the reference has no weight that fits it."""
    layout = contents.layout
    originals = layout.naming.by_neutral(reference.specs)
    imbalance = imbalance_between(contents.checkpoint, layout, reference)
    widening: dict[object, list[Linear]] = {}
    for x in layout.linears.values():
        if x.role.width == "mlp" and x.role.split == "rows":
            widening.setdefault(x.sublayer, []).append(x)

    @lru_cache(1)
    def order_of(mlp: object) -> Tensor | None:
        sides, widths = [], set()
        for x in widening.get(mlp, []):
            name = originals.get(layout.naming.neutral(f"{x.name}.weight"))
            shape = reference.specs[name].shape if name else ()
            if not name or shape[1:] != (x.columns,) or shape[0] > x.rows:
                return None
            # Of a stacked gate and up, the gate is enough.
            widths.add(shape[0] // x.role.parts)
            sides.append((our_rows(weights, x.name, device), plain_rows(reference, name, device)))
        return find_order(sides, widths.pop()) if len(widths) == 1 else None

    # Each channel's factor, in the matrices of dense MLPs that have been compared.
    along_width: dict[str, Tensor | None] = {}

    def unmatched(down: Linear, columns: Tensor) -> float:
        before = [x.name for x in widening.get(down.sublayer, ())]
        for module in (x for x in before if x not in along_width):  # as in another worker's share
            compare(module)
        return _unmatched(columns, *map(along_width.get, before)) if len(before) == 2 else 0.0

    def compare(module: str) -> WeightComparison | None:
        along_width[module] = None
        linear = layout.linears.get(module)
        original = originals.get(layout.naming.neutral(f"{module}.weight"))
        shape = reference.specs[original].shape if original else ()
        # The second half of a padded, stacked matrix starts elsewhere.
        is_shifted = linear and linear.role.parts > 1 and shape[:1] != (linear.rows,)
        fits = len(shape) == 2 and all(map(int.__le__, shape, layout.shape_of(module)))
        if not original or not fits or is_shifted:
            return None
        # No method scales what is added to the residual stream, nor the logits.
        has_fixed_rows = linear is None or linear.role.split == "columns"
        in_mlp = linear and linear.role.width == "mlp"
        order = order_of(linear.sublayer) if linear and in_mlp else None
        theirs = _reordered(reference, original, device, order, int(has_fixed_rows))
        sides = our_rows(weights, module, device), theirs
        scheme = contents.schemes.get(module)
        has_groups = scheme is not None and not scheme.format.has_row_scales
        sums, smoothing = _row_sums(*sides, (shape[0], shape[1]), has_groups)
        spread = (smoothing - 1).abs().median().item()
        found = replace(_summarise(sums, has_fixed_rows), smoothing=spread)
        if not (linear and found.cosine > thresholds.ALIKE_COSINE):
            return found
        if in_mlp and linear.expert is None and min(shape) >= thresholds.SMOOTHING_ROWS:
            if has_fixed_rows:
                found = replace(found, unmatched=unmatched(linear, smoothing))
            else:
                along_width[module] = sums[0] / sums[1]
        return replace(found, imbalance=imbalance(linear, smoothing))

    return compare


def _unmatched(columns: Tensor, gate: Tensor | None, up: Tensor | None) -> float:
    """A factor passes through up, whichever of the two that is, and through a gate with ReLU."""
    if gate is None or up is None or gate.shape != up.shape:
        return 0.0
    return mismatch(columns, (gate, up, gate * up))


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
    if order is None or size % len(order):
        return plain_rows(reference, name, device)
    index = torch.cat([order + start for start in range(0, size, len(order))])
    if axis == 0:
        return plain_rows(reference, name, device, index)
    rows = plain_rows(reference, name, device)
    return lambda start, stop: rows(start, stop)[:, index.to(device)]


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
    return lambda start, stop: torch.cat([decode(x.rows(start, stop)) for x in shares], 1)


def _row_count(view: Checkpoint, module: str) -> int:
    return (view.specs.get(f"{module}.weight") or view.specs[f"{module}.weight_packed"]).shape[0]


def _row_sums(
    ours: Rows, theirs: Rows, shape: tuple[int, int], has_groups: bool
) -> tuple[Tensor, Tensor]:
    """For each row, sums of products of ours, the original, and the original smoothed like ours.

    Also the factor by which each column is smoothed.
    """
    rows, columns = shape
    step = FP8_BLOCK * max(2, _PIECE_ELEMENTS // columns // FP8_BLOCK)
    # Made at once: small results among freed pieces would keep the heap from reusing them.
    sums, smoothing = torch.empty(6, rows, dtype=torch.float64), None
    for start in range(0, rows, step):
        stop = min(start + step, rows)
        found, expected = ours(start, stop)[:, :columns], theirs(start, stop)
        product, squares = found * expected, expected.square()
        if smoothing is None:  # each column's factor, from the first rows
            smoothing = column_factors(product, squares)
        own = torch.linalg.vector_norm(found, dim=1).square()
        plain = product.sum(1), squares.sum(1)
        along, fitted = product.mul_(smoothing), squares.mul_(smoothing.square())
        if has_groups and columns % NVFP4_GROUP == 0:
            along, fitted = (x.unflatten(1, (-1, NVFP4_GROUP)).sum(2) for x in (along, fitted))
        else:
            along, fitted = along.sum(1, keepdim=True), fitted.sum(1, keepdim=True)
        by_groups = (along.square() / fitted).nan_to_num(0, 0, 0).sum(1)
        sums[:, start:stop] = torch.stack([along.sum(1), fitted.sum(1), by_groups, own, *plain])
    assert smoothing is not None
    return sums, smoothing.cpu()


def column_factors(product: Tensor, squares: Tensor) -> Tensor:
    """Rows may be scaled too, as v's and up's are, so the two are fitted in turn.

    Rows count alike from half the median's length up. A few of q and k may be thirty times as long,
    and GPTQ may have moved just those far.
    """
    sizes = squares.sum(1)
    weights = (sizes[sizes > 0].nanmedian() / sizes).nan_to_num(0, 0, 0).clamp(max=4)
    columns = (weights @ product / (weights @ squares)).nan_to_num(0, 0, 0).abs()
    for _ in range(2):
        rows = (product @ columns / (squares @ columns.square())).nan_to_num(0, 0, 0).abs()
        # Each row counts alike, whatever its factor; the median row's stays with the columns.
        median = rows.median()
        shares = torch.where(rows > thresholds.LEAST_ROW_FACTOR * median, median / rows, 0)
        counted = weights * (shares > 0)
        columns = ((shares * counted) @ product / (counted @ squares)).nan_to_num(0, 0, 0).abs()
    return columns


def _summarise(sums: Tensor, has_fixed_rows: bool) -> WeightComparison:
    along, fitted, by_groups, own, plain_along, original = sums
    cosine = (along / (own * fitted).sqrt()).nan_to_num(0, 0, 0)
    counts = original > thresholds.SMALL_ROW**2 * original.median()
    if not counts.any():
        return WeightComparison(0.0, 1.0, 1.0, [], 0.0)
    wrong = cosine < thresholds.UNLIKE_COSINE
    if has_fixed_rows:
        # A wrong scale shows in both the length and the part along the original. GPTQ may turn
        # a row far, to serve one huge token, and so change only one of them.
        sizes = torch.stack([(own / fitted).sqrt(), along / fitted])
        factors = sizes / sizes[:, counts].median(1, keepdim=True).values
        most = thresholds.ROW_SCALE
        wrong |= (factors > most).all(0) | (factors < 1 / most).all(0)
    plain_error = own - 2 * plain_along + original
    # The columns' factors come from the first rows, where GPTQ may have moved a quiet column far.
    is_close = plain_error < thresholds.CLOSE_ROW_ERROR**2 * original
    if is_close[counts].double().mean() > thresholds.MOST_ROWS:  # so nothing is smoothed
        wrong &= ~is_close
    is_alike = (cosine[counts] > thresholds.ALIKE_COSINE).double().mean() > thresholds.MOST_ROWS
    # Of what a factor for the whole row leaves unexplained, a factor for each group would explain:
    explained = ((by_groups / own).nan_to_num(0, 0, 0) - cosine.square())[counts].median()
    is_in_scales = explained > thresholds.GROUP_ERROR_SHARE * (1 - cosine.square())[counts].median()
    error = plain_error.sum().clamp(min=0) / original.sum()
    return WeightComparison(
        error=error.sqrt().item(),
        cosine=cosine[counts].median().item(),
        scale=(plain_along / original)[counts].median().item(),
        wrong_rows=(wrong & counts).nonzero().flatten().tolist() if is_alike else [],
        group_error=explained.clamp(min=0).sqrt().item() if is_in_scales else 0.0,
    )


def check_weights(comparisons: Mapping[str, WeightComparison]) -> Iterator[Finding]:
    for module, found in comparisons.items():
        if found.group_error > thresholds.GROUP_ERROR:
            message = (
                f"the codes of {module} match the reference, but its block scales are "
                f"{found.group_error:.0%} off, as if they were in another order"
            )
        elif found.imbalance > thresholds.SMOOTHING_MISMATCH:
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
        else:
            continue
        yield rules.finding("weight-damaged", module, message)


def suspect_in(comparisons: Mapping[str, WeightComparison], stage: str) -> str | None:
    """The one weight of a damaged stage that stands out from the others, if one does."""
    inside = {name: x for name, x in comparisons.items() if name.startswith(f"{stage}.")}
    far = [k for k, x in inside.items() if x.is_scaled or x.error > thresholds.QUANTIZED_ERROR]
    unlike = [name for name, x in inside.items() if x.cosine < thresholds.UNLIKE_COSINE]
    if len(unlike) == 1 and len(inside) > 1:
        return f"{unlike[0]} is nothing like the reference's"
    if len(far) != 1 or len(inside) == 1:
        return None
    x = inside[far[0]]
    is_scaled = x.cosine > thresholds.ALIKE_COSINE and x.is_scaled
    how = f"{x.scale:.3g} times" if is_scaled else f"{x.error:.0%} off"
    return f"{far[0]} is {how} the reference's"
