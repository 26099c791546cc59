"""Of a damaged matrix: is the fault in its scales, its zero points or its codes, and what is it?

Under a wrong scale, each group of codes still points as the reference's weights do. That gives the
scale that each group needs, against which the usual slips are tried.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from qconvert import thresholds
from qconvert.checkpoint.quantization.dialects import dialect_of
from qconvert.checks.contents import Contents
from qconvert.checks.forward.culprits.wording import times
from qconvert.checks.weights.balance import Suspect
from qconvert.checks.weights.fit import Pair, fit
from qconvert.formats.number_types import E4M3
from qconvert.formats.weight import QuantizedWeight
from qconvert.runtime.weights import fused_with, is_expert, load_weight

_OTHERS = 256  # the modules whose scales are tried in its place
_TRIED_SCALES = 1 << 16  # of each, in evenly spaced rows: NVFP4 has 15 million in a 70B's matrix
_E8M0_BIAS = 127
_NET_DRIFT = 0.25  # of the drifts' sizes: in another order, as many scales grow as shrink
_FEW_GROUPS = 3  # a factor for each row and column would explain so few


def with_cause(suspect: Suspect, contents: Contents, pair: Pair) -> Suspect:
    """The suspect as it is, unless a stored scale or zero point explains it."""
    module, scheme = suspect.where, contents.schemes[suspect.where]
    weight, suffixes = _load(contents, module), dialect_of(scheme).suffixes(scheme)
    stored = _scales(weight)
    sums, is_smoothed = _group_sums(weight, pair)
    own, along, original, offset = sums
    stored = stored[: len(own), : own.shape[1]]
    needed = stored * along / own
    if is_smoothed:  # only the balance of factors can tell the size of the whole
        level = (stored / needed).abs().nanmedian() / (suspect.factor or 1)
        along, original, needed = along * level, original * level**2, needed * level
    error, turned = own - 2 * along + original, original - (along.square() / own).nan_to_num(0)
    judged = _judged_groups(suspect, weight, error > thresholds.CLOSE_ROW_ERROR**2 * original)

    def total(values: Tensor) -> float:
        return values[judged].sum().item()

    if weight.zero_point is not None and 2 * total(offset) > total(error):
        names = (f"{module}.{x}" for x in ("weight_zero_point", "qzeros"))
        specs = (contents.unviewed or contents.checkpoint).specs
        name = next((x for x in names if x in specs), module)
        is_moved = judged & (2 * offset > error)
        what = f"{int(is_moved.sum())} of its {is_moved.numel()} groups"
        message = f"{name} is wrong: {what} are the reference's with a constant added"
        return replace(suspect, where=name, message=message)
    is_aligned = total(turned) < thresholds.CLEAR_NOISE**2 * total(original)
    is_sized = suspect.factor is not None or 2 * total(turned) < total(error)
    # AutoRound's scales have either sign. A flipped group whose scale is positive has wrong codes.
    is_flipped = 2 * total((along < 0) * (stored > 0) * original) > total(original)
    if not (is_aligned and is_sized) or is_flipped:
        return suspect
    name, ratios = f"{module}.{suffixes.scale}", stored / needed
    factor = ratios.nanmedian().item()
    is_off = factor > 0 and abs(factor - 1) > thresholds.WEIGHT_SCALE_ERROR
    if is_off and _match(ratios, torch.full_like(ratios, factor)):
        factor, value = suspect.factor or factor, stored.median().item()
        if weight.global_scale is not None and not _is_in_blocks(stored, factor):
            name, value = f"{module}.{suffixes.global_scale}", weight.global_scale.item()
            divides = not dialect_of(scheme).global_scales_multiply
            factor, value = (1 / factor, value) if divides else (factor, 1 / value)
        is_inverted = abs(value**2 / factor - 1) < thresholds.CHANNEL_DRIFT
        fault = "is inverted" if is_inverted else f"is {times(factor)}"
    else:
        slips = _slips(_scales(weight), needed, contents, module)
        fault = next(slips, None) or _some_wrong(ratios, judged)
    name = contents.checkpoint.stacked_name(name) or name
    return replace(suspect, where=name, message=f"{name} {fault}")


def _load(contents: Contents, module: str) -> QuantizedWeight:
    layout, scheme = contents.layout, contents.schemes[module]
    given = fused_with(layout, module), is_expert(layout, module)
    return load_weight(contents.checkpoint, module, scheme, *given)


def _scales(weight: QuantizedWeight) -> Tensor:
    scale = weight.scale.float()
    return (scale - _E8M0_BIAS).exp2().double() if weight.format.has_e8m0_scales else scale.double()


def _groups_of(weight: QuantizedWeight) -> Tensor:
    """Each column's."""
    if weight.group_index is not None:
        return weight.group_index.long()
    columns, block = weight.shape[1], weight.format.block
    return torch.arange(columns) // (block[1] if block else columns // weight.scale.shape[1])


def _group_sums(weight: QuantizedWeight, pair: Pair) -> tuple[Tensor, bool]:
    """For each scale: ours squared, ours times the original, that squared, and the part of the
    squared error that a constant would take away. Also whether the original had to be smoothed.
    """
    groups, smoothing = _groups_of(weight)[: pair.shape[1]], fit(pair, False).smoothing
    count, height = int(groups.max()) + 1, weight.format.block_rows
    sizes = torch.bincount(groups, minlength=count)

    def by_group(values: Tensor) -> Tensor:
        return values.new_zeros(len(values), count).index_add_(1, groups, values)

    # A factor that a whole group shares may be the very fault.
    within = smoothing / (by_group(smoothing[None])[0] / sizes)[groups]
    is_smoothed = bool((within - 1).abs().nanmedian() > thresholds.SMOOTHING_MISMATCH)

    def sums_under(factors: Tensor | int) -> Tensor:
        sums = torch.zeros(4, -(-pair.shape[0] // height), count, dtype=torch.float64)
        for start, stop in pair.spans():
            found, expected = (x.double() for x in pair.read(start, stop))
            expected = expected * factors
            parts = [by_group(x) for x in (found.square(), found * expected, expected.square())]
            parts.append(by_group(found - expected).square() / sizes)
            sums.index_add_(1, torch.arange(start, stop) // height, torch.stack(parts))
        return sums

    def alignment(sums: Tensor) -> float:
        return (sums[1].square() / (sums[0] * sums[2])).nanmedian().item()

    # Under scales with the wrong signs, the columns' factors are noise.
    plain, smoothed = sums_under(1), sums_under(smoothing) if is_smoothed else None
    if smoothed is None or alignment(plain) > alignment(smoothed):
        return plain, False
    return smoothed, True


def _judged_groups(suspect: Suspect, weight: QuantizedWeight, is_far: Tensor) -> Tensor:
    """Those in which the fault was seen: the furthest off of them, if any stand out."""
    rows, groups = (torch.arange(size) for size in is_far.shape)
    chosen = torch.ones_like(is_far)
    if suspect.rows:
        chosen &= torch.isin(rows, torch.tensor(suspect.rows) // weight.format.block_rows)[:, None]
    if suspect.columns:
        chosen &= torch.isin(groups, _groups_of(weight)[list(suspect.columns)])
    return chosen & is_far if suspect.factor is None and (chosen & is_far).any() else chosen


def _match(found: Tensor, wanted: Tensor) -> bool:
    """Whether nearly all are equal, but for what rounding does to a fitted scale."""
    if found.shape != wanted.shape:
        return False
    errors = (found / wanted - 1).abs()
    is_near = errors[errors.isfinite()] < thresholds.WEIGHT_SCALE_ERROR
    return bool(is_near.double().mean() > 1 - thresholds.DRIFTING_SHARE)


def _is_in_blocks(stored: Tensor, factor: float) -> bool:
    """Or else in the global scale, which is chosen so that the largest block scale fills e4m3."""
    return abs(stored.max().item() / factor / E4M3.largest - 1) < thresholds.CHANNEL_DRIFT


def _slips(whole: Tensor, needed: Tensor, contents: Contents, module: str) -> Iterator[str]:
    """`whole` is the stored scale, which may be padded."""

    def cut(scale: Tensor) -> Tensor:
        return scale[: len(needed), : needed.shape[1]]

    some = slice(None, None, -(-needed.numel() // _TRIED_SCALES) | 1)

    def has_pattern(scale: Tensor) -> bool:
        """But for a factor on each row and column, which smoothing leaves in doubt."""
        ratios = cut(scale)[some] / needed[some]
        for axis in (0, 1, 0):
            ratios = ratios / ratios.nanmedian(axis, keepdim=True).values
        return min(needed.shape) > _FEW_GROUPS and _match(ratios, torch.ones_like(ratios))

    stored, is_telling = cut(whole), not has_pattern(whole)

    def fits(scale: Tensor) -> bool:
        return _match(cut(scale)[some], needed[some]) or (is_telling and has_pattern(scale))

    if _match(stored, needed):  # only a few are wrong
        return
    if _match(-stored, needed):
        yield "has the wrong sign"
    if fits(1 / whole):
        yield "is inverted"
    if min(whole.shape) > 1 and fits(whole.reshape(whole.shape[::-1]).T):
        yield "is transposed"
    for axis, word in enumerate(("row", "column")):
        if any(fits(whole.roll(step, axis)) for step in (1, -1)):
            yield f"is shifted by one {word}"
    for other in _others_like(contents, module):
        if (theirs := _scales(_load(contents, other))).equal(whole):
            yield f"is a copy of that of {other}"
        if fits(theirs):
            yield f"is swapped with that of {other}"
    needed = needed.where(needed.isfinite(), stored)
    sides = stored.abs().log(), needed.abs().log()
    drifts = (sides[0] - sides[1]).nan_to_num(0, 0, 0)
    drifts -= drifts.median(0).values  # a fault may have moved the fit of the columns' factors
    is_both_ways = drifts.sum().abs() < _NET_DRIFT * drifts.abs().sum()
    if is_both_ways and _match(*(x.flatten().sort().values for x in (stored, needed))):
        is_rows = stored.shape[1] == 1 or _as_rows(*sides)
        yield f"has its {'rows' if is_rows else 'values'} in another order"


def _as_rows(stored: Tensor, needed: Tensor) -> bool:
    """Whether the first rows that are needed are each stored somewhere. They are logarithms."""
    nearest = torch.cdist(needed[: thresholds.LEAST_CHANNELS], stored, p=1).amin(1)
    return bool(nearest.median() < thresholds.SMOOTHING_MISMATCH * stored.shape[1])


def _others_like(contents: Contents, module: str) -> list[str]:
    """Those of its shape and scheme, the nearest first."""
    if (own := contents.layout.linears.get(module)) is None:
        return []
    others = [
        x
        for x in contents.layout.linears.values()
        if x is not own and (x.rows, x.columns) == (own.rows, own.columns)
        if contents.schemes.get(x.name) == contents.schemes[module]
    ]
    return [x.name for x in sorted(others, key=lambda x: abs(x.layer - own.layer))[:_OTHERS]]


def _some_wrong(ratios: Tensor, judged: Tensor) -> str:
    drift = ratios.abs().log().abs().nan_to_num(0) + (ratios < 0)
    worst = divmod(int((drift * judged).argmax()), drift.shape[1])
    count, factor = int((judged & (drift > thresholds.CHANNEL_DRIFT)).sum()), ratios[worst].item()
    fault = f"is {times(factor)}" if factor > 0 else "has the wrong sign"
    return f"is wrong in {max(count, 1)} of its {ratios.numel()} values: {list(worst)} {fault}"
