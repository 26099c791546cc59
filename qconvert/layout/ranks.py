"""What each GPU holds of a layer under tensor parallelism."""

from collections.abc import Sequence
from dataclasses import dataclass

from qconvert.layout.model import Layout, Linear


@dataclass(frozen=True)
class RankMatrix:
    """One rank's share of a fused matrix; `parts` are the heights of the projections in it."""

    parts: tuple[int, ...]
    columns: int

    @property
    def rows(self) -> int:
        return sum(self.parts)


def heads_divide(layout: Layout, tp: int) -> bool:
    """KV heads are shared out, or each is copied to several ranks."""
    return layout.heads % tp == 0 and (layout.kv_heads % tp == 0 or tp % layout.kv_heads == 0)


def rank_matrix(layout: Layout, group: Sequence[Linear], tp: int) -> RankMatrix:
    first = group[0]
    if first.role.split == "columns":
        return RankMatrix((first.rows,), first.columns // tp)
    rows = sum(linear.rows for linear in group)
    if first.role.width == "mlp":
        count = sum(linear.role.parts for linear in group)
        return RankMatrix((rows // count // tp,) * count, first.columns)
    head_dim = rows // (layout.heads + 2 * layout.kv_heads)
    keys = max(1, layout.kv_heads // tp) * head_dim
    return RankMatrix((layout.heads // tp * head_dim, keys, keys), first.columns)
