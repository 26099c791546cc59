"""The places in a block where channels might be scaled or reordered without changing its function.

These are only candidates, found by name. `fold_check.py` tries each on the block itself.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from qconvert.formats.schemes import TensorSpec
from qconvert.models import roles
from qconvert.models.layout import Linear

_BEFORE_ATTENTION: tuple[str, ...] = ("input_layernorm", "norm1", "layer_norm1")
_BEFORE_MLP = ("pre_feedforward_layernorm", "post_attention_layernorm", "norm2", "layer_norm2")
_INNER_NORMS = {
    "self_attn.q_b_proj": "self_attn.q_a_layernorm",
    "self_attn.kv_b_proj": "self_attn.kv_a_layernorm",
}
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
    block: str, linears: Sequence[Linear], specs: Mapping[str, TensorSpec]
) -> Iterator[list[FoldSite]]:
    """For each set of linears that read one input, the norms that may give it."""
    readers: dict[tuple[str, ...], list[Linear]] = {}
    for linear in (x for x in linears if x.role.split != "columns"):
        in_mlp = linear.path.startswith(("mlp.", "block_sparse_moe."))
        inner = _INNER_NORMS.get(linear.path)
        norms = (inner,) if inner else _BEFORE_MLP if in_mlp else _BEFORE_ATTENTION
        readers.setdefault(norms, []).append(linear)
    for norms, members in readers.items():
        shape = (members[0].columns,)
        yield [
            FoldSite("norm", shape[0], f"{block}.{norm}", tuple(members), offset=offset)
            for norm in norms
            if (spec := specs.get(f"{block}.{norm}.weight")) and spec.shape == shape
            for offset in _OFFSETS
        ]


def inner_sites(linears: Sequence[Linear]) -> Iterator[FoldSite]:
    """Between v and o, and inside each MLP."""
    by_owner: dict[str, list[Linear]] = {}
    for linear in (x for x in linears if x.role.width != "other"):
        by_owner.setdefault(linear.name.rpartition(".")[0], []).append(linear)
    for *before, reader in by_owner.values():
        if not before or reader.role.split != "columns":
            continue
        if reader.role.width == "mlp":
            is_gated = sum(x.role.parts for x in before) == 2
            writer = before[-1].name if is_gated else None
            yield FoldSite("width", reader.columns, writer, (reader,), tuple(before))
        elif reader.role.group in (roles.ATTENTION, roles.TOWER_ATTENTION):
            heads, kv_heads = reader.stack.heads, reader.stack.kv_heads
            size = reader.columns // heads
            if size * heads == reader.columns and heads % kv_heads == 0:
                sharing = {"head_size": size, "repeats": heads // kv_heads}
                yield FoldSite("values", size * kv_heads, before[-1].name, (reader,), (), **sharing)
