"""What each GPU holds of a layer under tensor parallelism."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from qconvert.models.layout import Layout, Linear, Stack

_MIXER_HEADS = re.compile(r"(linear|mamba)_\w*heads")


@dataclass(frozen=True)
class RankMatrix:
    """One rank's share of a fused matrix; `parts` are the heights of the projections in it."""

    parts: tuple[int, ...]
    columns: int

    @property
    def rows(self) -> int:
        return sum(self.parts)


def head_counts(layout: Layout) -> dict[str, int]:
    """The decoder's heads that must be shared out evenly, by their key in the config."""
    settings = layout.decoder.settings.items()
    found = {k: count for k, count in settings if type(count) is int and _MIXER_HEADS.fullmatch(k)}
    heads = math.gcd(*(x.heads for x in layout.attention.values()))
    return {"num_attention_heads": heads, **found}


def heads_divide(layout: Layout, tp: int) -> bool:
    """KV heads are shared out, or each is copied to several ranks."""
    kv_heads = {x.kv_heads for x in layout.attention.values() if not x.latent}
    divide = all(count % tp == 0 for count in head_counts(layout).values())
    return divide and all(count % tp == 0 or tp % count == 0 for count in kv_heads)


def ranks_of(stack: Stack, tp: int) -> int:
    """A tower whose heads do not divide can only be served whole on each rank."""
    return 1 if stack.is_tower and stack.heads % tp else tp


def rank_matrix(group: Sequence[Linear], tp: int) -> RankMatrix:
    first = group[0]
    tp = 1 if first.role.split == "none" else ranks_of(first.stack, tp)
    if first.role.split == "columns":
        return RankMatrix((first.rows,), first.columns // tp)
    return RankMatrix(tuple(rows for x in group for rows in _rank_rows(x, tp)), first.columns)


def _rank_rows(linear: Linear, tp: int) -> tuple[int, ...]:
    heads, kv_heads = linear.role.heads, linear.role.kv_heads
    if linear.role.width == "keys":
        return (linear.rows // min(tp, kv_heads),)
    if linear.role.width == "queries+keys":
        head_dim = linear.rows // (heads + 2 * kv_heads)
        keys = max(1, kv_heads // tp) * head_dim
        return heads // tp * head_dim, keys, keys
    return (linear.rows // linear.role.parts // tp,) * linear.role.parts
