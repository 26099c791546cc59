"""Do the factors on a sublayer's tensors undo each other? If not, whose is the odd one?

A method may rescale a channel only if it puts the inverse on the tensor that meets it: a norm and
the columns that read it, q's rows and k's, v's rows and o's columns, up's rows and down's columns.
So along each such chain the factors multiply to 1, however the checkpoint was smoothed.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from qconvert import thresholds
from qconvert.checks.weights.fit import Factors, Fit
from qconvert.checks.weights.transforms import in_order
from qconvert.models.layout import Layout, Linear

# A vector as it is stored, and the reference's. None if either lacks it.
Vectors = Callable[[str], tuple[Tensor, Tensor] | None]
Axis = Literal["rows", "columns"]

_VANISHED = 1e-6  # for a factor of 0 or less, which has no logarithm


@dataclass(frozen=True)
class Suspect:
    """A module, or a tensor of it. `size` ranks the suspects, as a relative error of at most 1.

    One that `is_certain` is a fault even where no stage shows it. A matrix may be `factor` times
    too large, throughout or in these `rows` or `columns`.
    """

    where: str
    message: str
    size: float
    is_certain: bool = False
    factor: float | None = None
    rows: tuple[int, ...] = ()
    columns: tuple[int, ...] = ()


class _Link(NamedTuple):
    """One tensor's part in a chain. `lines` has its row or column for each channel of the chain."""

    module: str
    axis: Axis
    factors: Factors
    lines: Tensor

    @property
    def logs(self) -> Tensor:
        return self.factors.values[self.lines].clamp(min=_VANISHED).log()

    def at(self, index: Tensor) -> "_Link":
        return self._replace(lines=self.lines[index.flatten()])


def suspects_in(
    layout: Layout, fits: Mapping[str, Fit], vectors: Vectors, order: Tensor | None
) -> Iterator[Suspect]:
    """`fits` are those of one sublayer's matrices. `order` is that of an MLP's channels."""
    linears = sorted((layout.linears[x] for x in fits), key=lambda x: x.role.position)
    writer = next(x for x in linears if x.role.split == "columns")
    readers = [x for x in linears if x is not writer]
    levelled = {module: _levelled(x) for module, x in fits.items()}
    norms = {x.name: layout.norm_before(x) for x in readers}  # MLA has several
    inner = vectors(f"{layout.norm_before(writer)}.weight")  # BitNet has one
    if inner and len(inner[0]) == writer.columns:
        norms[writer.name] = layout.norm_before(writer)
    for norm in filter(None, dict.fromkeys(norms.values())):
        columns = [levelled[name][1].values for name in norms if norms[name] == norm]
        if odd := list(_odd_in_norm(norm, columns, vectors)):
            yield from odd
            return
    links = []
    for x in readers:
        rows, own = levelled[x.name]
        before = vectors(f"{norms[x.name]}.weight")
        own = own._replace(values=_after_norm(own.values, before))
        level, is_whole = own.values.nanmedian(), bool(before and len(before[0]) == x.columns)
        yield from _judge([_link(x, "columns", own._replace(values=own.values / level))], is_whole)
        links.append(_link(x, "rows", rows._replace(values=rows.values * level)))
        yield from _odd_vector(f"{x.name}.bias", [links[-1].factors.values], vectors, order)
    rows, own = levelled[writer.name]
    yield from _judge([_link(writer, "rows", rows)])
    yield from _odd_vector(f"{writer.name}.bias", [], vectors)
    last = _link(writer, "columns", own._replace(values=_after_norm(own.values, inner)))
    ways = _mlp(links, last) if writer.role.width == "mlp" else _attention(links, last, readers)
    for chain in min(ways, key=_imbalance, default=()):
        yield from _judge(chain)


def _levelled(fit: Fit) -> tuple[Factors, Factors]:
    """The rows' factors and the columns', with the median row's moved to the columns."""
    rows, level = fit.rows, fit.rows.values.nanmedian()
    columns = fit.columns._replace(values=fit.columns.values * level)
    return rows._replace(values=rows.values / level), columns


def _link(linear: Linear, axis: Axis, factors: Factors) -> _Link:
    return _Link(linear.name, axis, factors, torch.arange(len(factors.values)))


def _after_norm(columns: Tensor, norm: tuple[Tensor, Tensor] | None) -> Tensor:
    if norm is None or norm[0].shape != columns.shape:
        return columns
    # Gemma's norms are stored less 1.
    ways = (columns * ((norm[0] + x) / (norm[1] + x)).nan_to_num(1, 1, 1) for x in (0, 1))

    def doubt(factors: Tensor) -> float:
        """Their spread. Their level may be the fault, and only settles a tie."""
        logs = factors.clamp(min=_VANISHED).log()
        spread = (logs - logs.nanmedian()).abs().clamp(max=1).nanmean()
        return (spread + thresholds.BF16_STEP * logs.nanmedian().abs()).item()

    return min(ways, key=doubt)


Chains = Sequence[Sequence[_Link]]


def _mlp(readers: Sequence[_Link], down: _Link) -> list[Chains]:
    """Each way in which its factors may be meant to cancel. A squared ReLU takes up's twice."""
    width = len(down.lines)
    if any(len(x.lines) % width for x in readers) or not readers:
        return []
    parts = [x.at(run) for x in readers for run in torch.arange(len(x.lines)).split(width)]
    return [[[*parts * times, down]] for times in ((1, 2) if len(parts) == 1 else (1,))]


def _attention(links: Sequence[_Link], out: _Link, readers: Sequence[Linear]) -> list[Chains]:
    """A stacked q, k and v holds them one after another, or by group of heads."""
    heads = max((x.role.heads for x in readers), default=0)
    if not heads or len(out.lines) % heads:
        return []
    size, sizes = len(out.lines) // heads, [len(x.lines) for x in links]
    groups, rest = divmod(sum(sizes) - heads * size, 2 * size)
    if rest or groups < 1 or heads % groups:
        return []
    widths, each = [heads * size, groups * size, groups * size], heads // groups
    shared = torch.arange(groups * size).view(groups, 1, size).expand(-1, each, -1)
    if sizes == widths:
        ways = [list(links)]
    elif len(links) == 1:
        rows = torch.arange(sizes[0])
        by_group = rows.view(groups, each + 2, size).split([each, 1, 1], 1)
        ways = [[links[0].at(x) for x in way] for way in (rows.split(widths), by_group)]
    else:
        return []
    return [[[q, k.at(shared)], [v.at(shared), out]] for q, k, v in ways]


def _imbalance(chains: Chains) -> float:
    totals = (torch.stack([x.logs for x in chain]).sum(0) for chain in chains)
    return sum((x - x.nanmedian()).abs().clamp(max=1).nanmean().item() for x in totals)


def _judge(chain: Sequence[_Link], is_whole: bool = False) -> Iterator[Suspect]:
    """A chain that `is_whole` has no unknown link, which might undo any share of its factors."""
    logs = torch.stack([x.logs for x in chain])
    noise = torch.stack([x.factors.noise[x.lines] for x in chain]).amax(0)
    total = logs.sum(0)
    if int(total.isfinite().sum()) < thresholds.LEAST_CHANNELS:
        return
    level, levels = total.nanmedian().item(), logs.nanmedian(1).values
    off = (total - level).nan_to_num(0)
    alone, together = _stand_out(off, noise)
    is_sure = bool((alone | together).any())
    wrong = alone | together if is_sure else _has_vanished(off)
    is_even = bool((off.abs() < thresholds.CHANNEL_DRIFT).float().mean() > thresholds.MOST_ROWS)
    if wrong.any():
        shares = ((logs - levels[:, None]) * off.sign())[:, wrong].mean(1)
        odd = chain[int(shares.argmax())]
        places = tuple(odd.lines[wrong].unique().tolist())
        factor = off[wrong].median().exp().item()
        message = (
            f"{len(places)} {odd.axis} of {odd.module} are rescaled, and nothing undoes that: "
            f"the first is number {places[0]}, and the median factor {factor:.3g}"
        )
        if factor < thresholds.CAST_ERROR:
            message = f"{len(places)} {odd.axis} of {odd.module} are lost, from number {places[0]}"
        # A solver moves single columns too far to judge them.
        is_certain = (
            (is_whole or is_even or _is_alone(odd, chain))
            and is_sure
            and (odd.axis == "rows" or bool(together.any()))
        )
        size = (off * wrong).clamp(-1, 1).square().mean().sqrt().item()
        found = Suspect(odd.module, message, size if is_sure else size / 4, is_certain)
        yield replace(found, rows=places) if odd.axis == "rows" else replace(found, columns=places)
    if abs(level) > thresholds.WEIGHT_SCALE_ERROR:
        # The one that accounts for it all; or where all are smoothed, the furthest that way.
        is_all = (levels - level).abs() < thresholds.WEIGHT_SCALE_ERROR
        odd = chain[int((levels * math.copysign(1, level) + is_all / _VANISHED).argmax())]
        factor = math.exp(level / sum(x.module == odd.module for x in chain))
        is_certain = is_even and abs(level) > thresholds.CHAIN_DRIFT
        message = f"{odd.module} is {factor:.3g} times the reference's"
        yield Suspect(odd.module, message, -math.expm1(-abs(level)), is_certain, factor)


def _is_alone(odd: _Link, chain: Sequence[_Link]) -> bool:
    """Whether the others have no factors at all, so that no unknown fold can explain its own."""
    others = [x.logs for x in chain if x is not odd]
    drifts = ((x - x.nanmedian()).abs() > thresholds.CHANNEL_DRIFT for x in others)
    return bool(others) and all(1 - x.float().mean() > thresholds.PLAIN_COLUMNS for x in drifts)


def _stand_out(off: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """The channels that are off by so much that one is enough; and those that are so in numbers.

    Rounding, clipping and solvers turn a channel when they change its length. A scale does not.
    """
    allowed = thresholds.WEIGHT_SCALE_ERROR + thresholds.DRIFT_PER_NOISE * noise
    is_clear = noise < thresholds.CLEAR_NOISE
    drifts = is_clear & (off.abs() > thresholds.CHANNEL_DRIFT)
    if drifts.float().mean() > thresholds.DRIFTING_SHARE:
        return is_clear & (off.abs() > allowed), drifts
    run = thresholds.LEAST_CHANNELS
    starts = (drifts | _has_vanished(off)).unfold(0, run, 1).all(1)
    in_runs = torch.nn.functional.pad(starts, (run - 1, run - 1)).unfold(0, run, 1).any(1)
    return is_clear & (off.abs() > allowed), in_runs


def _has_vanished(off: Tensor) -> Tensor:
    return off < math.log(thresholds.LEAST_ROW_FACTOR)


def _odd_in_norm(norm: str, columns: Sequence[Tensor], vectors: Vectors) -> Iterator[Suspect]:
    """Its weight and its bias take the same factors, so each also vouches for the other."""
    weight, bias = f"{norm}.weight", f"{norm}.bias"
    for name, other in ((weight, bias), (bias, weight)):
        witnesses = [1 / x for x in columns]
        if (beside := vectors(other)) and beside[0].shape == beside[1].shape:
            witnesses.append(beside[0] / beside[1])
        yield from _odd_vector(name, witnesses, vectors, offsets=(0, 1) if name == weight else (0,))


def _odd_vector(
    name: str,
    witnesses: Sequence[Tensor],
    vectors: Vectors,
    order: Tensor | None = None,
    offsets: Sequence[int] = (0,),
) -> Iterator[Suspect]:
    """One that has changed, and not by the factors of any of the `witnesses`."""
    if (pair := vectors(name)) is None or len(pair[0]) < len(pair[1]):
        return
    ours, theirs = pair
    if order is not None and (len(theirs) < len(order) or len(theirs) % len(order) == 0):
        theirs = torch.cat([in_order(x, order) for x in theirs.split(len(order))])
    ours = ours[: len(theirs)]
    size = ((ours - theirs).norm() / (theirs.norm() + thresholds.TINY_NORM)).item()
    plain = size
    if 1 in offsets and ours.equal((theirs + 1).bfloat16().float() - 1):
        return  # a tool has added Gemma's 1 in 16 bits, and taken it off again
    for factors in witnesses if size > thresholds.CAST_ERROR else ():
        if factors.shape == ours.shape:
            size = min(size, *(_off(ours + x, theirs + x, factors, x > 0) for x in offsets))
    if size > thresholds.SMOOTHING_MISMATCH:
        message = (
            f"{name} is {plain:.0%} off the reference's, and no other tensor makes up for that"
        )
        yield Suspect(name, message, min(size, 1), size > thresholds.VECTOR_DRIFT)


def _off(ours: Tensor, theirs: Tensor, factors: Tensor, is_offset: bool) -> float:
    """From the reference's times the factors, of which some are unknown and a few ill fitted."""
    expected = (theirs * factors).where(factors.isfinite(), ours)
    is_moved = (factors - 1).abs() > thresholds.WEIGHT_SCALE_ERROR
    # Slight smoothing changes a norm that is stored less 1 by much of its size.
    is_slight = is_offset and _share_a_pattern(ours / theirs, factors)
    if is_slight or is_moved.float().mean() > thresholds.DRIFTING_SHARE:
        return (ours / (theirs * factors) - 1).abs().nanmedian().nan_to_num(1).item()
    errors = (ours - expected).abs()
    is_kept = errors <= errors.quantile(thresholds.PLAIN_COLUMNS)
    # Where nothing is smoothed, an offset would only make the error look smaller.
    sizes = (expected - 1 if is_offset else expected)[is_kept]
    return (errors[is_kept].norm() / sizes.norm()).nan_to_num(1).item()


def _share_a_pattern(one: Tensor, other: Tensor) -> bool:
    """Whether two sets of factors rise and fall together, whatever their levels."""
    logs = torch.stack([one, other]).log()
    logs = (logs - logs.nanmedian(1, keepdim=True).values).nan_to_num(0, 0, 0)
    return bool(torch.cosine_similarity(logs[0], logs[1], dim=0) > thresholds.UNLIKE_COSINE)
