"""Finds the angles by which a method has turned pairs of a head's channels, as `refine` does.

q and k get the same angles, and so do v and o. The reference that is turned by them therefore
computes what it did before, and a weight that was turned alone is still seen to differ.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from qconvert import thresholds
from qconvert.checks.weights.fit import Pair, Turn
from qconvert.models.layout import Layout
from qconvert.models.pairs import NEIGHBOURS, Heads, attention_heads, partners, possible_spans

_ELEMENTS_AT_ONCE = 1 << 21
_OUTPUT_ROWS = 256  # of o, whose columns are turned

Pairing = Callable[[str], Pair | None]


class _Found(NamedTuple):
    """For each head and channel. `agreement` is near 1 if the angle explains the pair."""

    angles: Tensor
    agreement: Tensor


def with_turns(layout: Layout, pair_of: Pairing) -> Pairing:
    @lru_cache(1)
    def turns_in(block: str) -> dict[str, Turn]:
        turns: dict[str, Turn] = {}
        for q, k, v, o in attention_heads(layout, layout.by_block[block]):
            _add_turns(turns, k, q, possible_spans(k.linear.stack, k.size), pair_of)
            _add_turns(turns, v, o, [NEIGHBOURS], pair_of)
        return turns

    def turned(module: str) -> Pair | None:
        pair, linear = pair_of(module), layout.linears.get(module)
        if not (pair and linear and module.rpartition(".")[0] in layout.attention):
            return pair
        if (turn := turns_in(linear.block).get(module)) is None:
            return pair
        rows = pair.theirs

        def theirs(start: int, stop: int) -> Tensor:
            if linear.role.split == "columns":
                return turn.apply(rows(start, stop).T).T
            first = min(start, int(turn.partners[start:stop].min()))
            last = max(stop, int(turn.partners[start:stop].max()) + 1)
            # A row that is read only as a partner may lack its own.
            others = (turn.partners[first:last] - first).clamp(0, last - first - 1)
            own = Turn(others, turn.angles[first:last])
            return own.apply(rows(first, last))[start - first : stop - first]

        return pair._replace(theirs=theirs, turn=None if linear.role.split == "columns" else turn)

    return turned


def _add_turns(
    turns: dict[str, Turn], cached: Heads, other: Heads, spans: list[int], pair_of: Pairing
) -> None:
    """`other` has several heads for each of the `cached` ones. Whichever is clearest decides."""
    if not (first := _whole(cached, pair_of)) or (span := _span(first, cached, spans)) is None:
        return
    if not (second := _whole(other, pair_of)):
        return
    found = [_in_all_heads(*x, span) for x in ((first, cached), (second, other))]
    angles, agreement = (
        torch.cat([x.view(cached.number, -1, cached.size) for x in both], 1)
        for both in zip(*found, strict=True)
    )
    best = agreement.max(1, keepdim=True)
    angles = angles.gather(1, best.indices) * (best.values > thresholds.ALIKE_COSINE)
    for heads in (cached, other):
        length, own = heads.linear.split_size, slice(heads.start, heads.stop)
        turn = turns.setdefault(heads.linear.name, Turn(torch.arange(length), torch.zeros(length)))
        starts = torch.arange(heads.start, heads.stop, heads.size)[:, None]
        turn.partners[own] = (starts + torch.tensor(partners(heads.size, span))).flatten()
        turn.angles[own] = angles.expand(-1, heads.number // cached.number, -1).flatten()


def _whole(heads: Heads, pair_of: Pairing) -> Pair | None:
    pair = pair_of(heads.linear.name)
    return pair if pair and pair.shape == (heads.linear.rows, heads.linear.columns) else None


def _span(pair: Pair, heads: Heads, spans: list[int]) -> int | None:
    """None unless the first head is turned, or the last: one of them may be damaged."""
    for start in dict.fromkeys((heads.start, heads.stop - heads.size)):
        sides = pair.read(start, start + heads.size)
        found = {span: _measure(*sides, heads.size, span) for span in spans}
        span = max(spans, key=lambda x: found[x].agreement.mean().item())
        angles, agreement = found[span]
        is_turned = (agreement > thresholds.ALIKE_COSINE) & (angles.abs() > thresholds.LEAST_TURN)
        if is_turned.float().mean() > thresholds.TURNED_PAIRS:
            return span
    return None


def _in_all_heads(pair: Pair, heads: Heads, span: int) -> _Found:
    if heads.linear.role.split == "columns":
        ours, theirs = pair.read(0, min(_OUTPUT_ROWS, pair.shape[0]))
        return _measure(ours.T, theirs.T, heads.size, span)
    step = heads.size * max(1, _ELEMENTS_AT_ONCE // heads.size // pair.shape[1])
    pieces = (pair.read(x, min(x + step, heads.stop)) for x in range(heads.start, heads.stop, step))
    found = [_measure(*sides, heads.size, span) for sides in pieces]
    return _Found(*map(torch.cat, zip(*found, strict=True)))


def _measure(ours: Tensor, theirs: Tensor, size: int, span: int) -> _Found:
    """Two rows are one of complex numbers, whose angles no factor on a column or a pair changes."""
    ours, theirs = (normalize(x, dim=0).unflatten(0, (-1, size)) for x in (ours, theirs))
    others = torch.tensor(partners(size, span), device=ours.device)
    beside, their_beside = ours[:, others], theirs[:, others]
    along = ours * theirs + beside * their_beside
    across = ours * their_beside - beside * theirs
    sums = torch.stack([x.sum(2) for x in (along, across, torch.hypot(along, across))]).cpu()
    angles = torch.atan2(sums[1], sums[0]).nan_to_num(0)
    agreement = (torch.hypot(sums[0], sums[1]) / sums[2]).nan_to_num(0, 0, 0)
    return _Found(angles, agreement * (angles.abs() < thresholds.LARGEST_TURN))
