"""The places in a block where channels might be scaled or reordered without changing its function.

These are only candidates, found by the trace. `fold_check.py` tries each on the block itself.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from qconvert.models.layout import Layout, Linear

_OFFSETS = (0.0, 1.0)  # Gemma's norms, and some of Qwen's, are stored less 1


@dataclass(frozen=True)
class FoldSite:
    """The last `channels` outputs of `writer` are divided, and the columns of `readers` multiplied.

    The outputs of the `moved` modules, and those columns, can also be put in another order.
    `repeats` query heads read each of the writer's heads, which have `head_size` channels.
    """

    kind: Literal["norm", "values", "width"]
    channels: int
    writer: str | None
    readers: tuple[Linear, ...]
    moved: tuple[Linear, ...] = ()
    offset: float = 0.0
    head_size: int = 1
    repeats: int = 1

    @property
    def family(self) -> tuple[str, str]:
        """Alike for the same site in each expert, and for each guess at a norm."""
        return self.kind, self.readers[0].path

    @property
    def modules(self) -> list[str]:
        linears = (x.name for x in (*self.readers, *self.moved))
        return list(dict.fromkeys(filter(None, (self.writer, *linears))))


def norm_guesses(
    layout: Layout, linears: Sequence[Linear]
) -> Iterator[tuple[Linear, list[FoldSite]]]:
    """For each set of linears that read one input: the first, and its norm with each offset."""
    readers: dict[str, list[Linear]] = {}
    for linear in (x for x in linears if x.role.split != "columns"):
        readers.setdefault(linear.role.norm or linear.role.source, []).append(linear)
    for members in readers.values():
        first, norm = members[0], layout.norm_before(members[0])
        site = FoldSite("norm", first.columns, norm, tuple(members))
        yield first, [replace(site, offset=offset) for offset in _OFFSETS if norm]


def inner_sites(layout: Layout, linears: Sequence[Linear]) -> Iterator[FoldSite]:
    """Between v and o, and inside each MLP."""
    by_sublayer: dict[object, list[Linear]] = {}
    for linear in (x for x in linears if x.role.width != "other"):
        by_sublayer.setdefault(linear.sublayer, []).append(linear)
    # A later layer that reads the same cache would see the scaled values, and no block shows that.
    shares_values = any(x.is_shared for x in layout.attention.values())
    for *before, reader in by_sublayer.values():
        if not before or reader.role.split != "columns":
            continue
        if reader.role.width == "mlp":
            is_gated = sum(x.role.parts for x in before) == 2
            writer = before[-1].name if is_gated else None
            yield FoldSite("width", reader.columns, writer, (reader,), tuple(before))
        elif reader.stack.is_tower or not shares_values:
            heads, kv_heads = reader.role.heads, reader.role.kv_heads
            size = reader.columns // heads
            if size * heads == reader.columns and heads % kv_heads == 0:
                sharing = {"head_size": size, "repeats": heads // kv_heads}
                yield FoldSite("values", size * kv_heads, before[-1].name, (reader,), (), **sharing)
