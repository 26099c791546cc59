"""The places in a block where channels might be scaled, reordered or turned, and keep its function.

These are only candidates, found by the trace. `fold_check.py` tries each on the block itself.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from qconvert.models.layout import Layout, Linear
from qconvert.models.names import block_of, split_expert
from qconvert.models.pairs import NEIGHBOURS, Heads, attention_heads, possible_spans
from qconvert.models.roles import GATES

_OFFSETS = (0.0, 1.0)  # Gemma's norms, and some of Qwen's, are stored less 1


@dataclass(frozen=True)
class FoldSite:
    """The last `channels` outputs of `writer` are divided, and the columns of `readers` multiplied.

    The outputs of the `moved` modules, and those columns, can also be put in another order.
    `repeats` query heads read each of the writer's heads, which have `head_size` channels.

    With a `span`, a head's channels are in pairs that can be turned: see `models/pairs.py`.
    The reader of `keys` gives the queries, so its first rows are multiplied, and not its columns.
    In a fused writer, `later_rows` follow the keys.
    """

    kind: Literal["norm", "keys", "values", "width"]
    channels: int
    writer: str | None
    readers: tuple[Linear, ...]
    moved: tuple[Linear, ...] = ()
    offset: float = 0.0
    head_size: int = 1
    repeats: int = 1
    span: int | None = None
    later_rows: int = 0

    @property
    def attention(self) -> str:
        return self.readers[0].name.rpartition(".")[0]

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
    """For each set of linears that read one input: one of them, and its norm with each offset."""
    readers: dict[str, list[Linear]] = {}
    for linear in (x for x in linears if x.role.split != "columns"):
        readers.setdefault(linear.role.norm or linear.role.source, []).append(linear)
    for members in readers.values():
        first = min(members, key=lambda x: x.role.group == GATES)  # a router is never quantized
        norm = _foldable_norm(layout, members)
        site = FoldSite("norm", first.columns, norm, tuple(members))
        yield first, [replace(site, offset=offset) for offset in _OFFSETS if norm]


def _foldable_norm(layout: Layout, readers: Sequence[Linear]) -> str | None:
    """It must have a weight for each channel, and no reader that is stored in another form."""
    if (norm := layout.norm_before(readers[0])) is None:
        return None
    built = min(x for x in layout.spellings(norm) if f"{x}.weight" in layout.stored)
    block, role = block_of(built), readers[0].role
    traced = layout.blueprint.blocks[block][1].roles
    wanted = {f"{block}.{path}" for path, x in traced.items() if x.norm == role.norm}
    held = {split_expert(x)[0] for y in readers if not y.expert for x in layout.spellings(y.name)}
    fits = {(x.columns,) for x in readers} == {layout.blueprint.tensors[f"{built}.weight"]}
    return norm if fits and wanted <= held else None


def reaches_other_blocks(layout: Layout, site: FoldSite) -> bool:
    """Through tied weights, or through what a later layer reads from the cache."""
    is_cached = site.kind in ("keys", "values") and not site.readers[0].stack.is_tower
    if is_cached and any(x.is_shared for x in layout.attention.values()):
        return True
    tied = layout.blueprint.tied
    names = {f"{x}.weight" for module in site.modules for x in layout.spellings(module)}
    return not names.isdisjoint({*tied, *tied.values()})


def pair_guesses(layout: Layout, linears: Sequence[Linear]) -> Iterator[list[FoldSite]]:
    """For an attention's keys, each way that RoPE may pair them. Then its values."""

    def site(kind: Literal["keys", "values"], cached: Heads, other: Heads, span: int) -> FoldSite:
        sides = cached.stop - cached.start, cached.linear.name, (other.linear,)
        repeats, later = other.number // cached.number, cached.linear.rows - cached.stop
        return FoldSite(
            kind, *sides, (), head_size=cached.size, repeats=repeats, span=span, later_rows=later
        )

    for q, k, v, o in attention_heads(layout, linears):
        yield [site("keys", k, q, span) for span in possible_spans(k.linear.stack, k.size)]
        yield [site("values", v, o, NEIGHBOURS)]


def inner_sites(layout: Layout, linears: Sequence[Linear]) -> Iterator[FoldSite]:
    """Between v and o, and inside each MLP."""
    by_sublayer: dict[object, list[Linear]] = {}
    for linear in (x for x in linears if x.role.width != "other"):
        by_sublayer.setdefault(linear.sublayer, []).append(linear)
    for *before, reader in by_sublayer.values():
        if not before or reader.role.split != "columns":
            continue
        if reader.role.width == "mlp":
            is_gated = sum(x.role.parts for x in before) == 2
            writer = before[-1].name if is_gated else None
            yield FoldSite("width", reader.columns, writer, (reader,), tuple(before))
        else:
            heads, kv_heads = reader.role.heads, reader.role.kv_heads
            size = reader.columns // heads
            is_even = size * heads == reader.columns and heads % kv_heads == 0
            if is_even and size * kv_heads <= before[-1].rows:
                sharing = {"head_size": size, "repeats": heads // kv_heads}
                yield FoldSite("values", size * kv_heads, before[-1].name, (reader,), (), **sharing)
