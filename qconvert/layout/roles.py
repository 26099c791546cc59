"""The linear layers of a decoder block, by the last parts of their names."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Role:
    """`split` is the axis of the `[out, in]` weight that tensor parallelism cuts.

    `fused` is the server's matrix that holds this one. `parts` counts the projections that are
    already stacked in it on disk.
    """

    width: Literal["queries", "keys", "queries+keys", "mlp"]
    split: Literal["rows", "columns"]
    fused: str
    parts: int = 1


ROLES = {
    "self_attn.q_proj": Role("queries", "rows", "self_attn.qkv_proj"),
    "self_attn.k_proj": Role("keys", "rows", "self_attn.qkv_proj"),
    "self_attn.v_proj": Role("keys", "rows", "self_attn.qkv_proj"),
    "self_attn.qkv_proj": Role("queries+keys", "rows", "self_attn.qkv_proj", parts=3),
    "self_attn.o_proj": Role("queries", "columns", "self_attn.o_proj"),
    "mlp.gate_proj": Role("mlp", "rows", "mlp.gate_up_proj"),
    "mlp.up_proj": Role("mlp", "rows", "mlp.gate_up_proj"),
    "mlp.gate_up_proj": Role("mlp", "rows", "mlp.gate_up_proj", parts=2),
    "mlp.down_proj": Role("mlp", "columns", "mlp.down_proj"),
}

# Every block holds one of the sets in each line.
REQUIRED = (
    (("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"), ("self_attn.qkv_proj",)),
    (("self_attn.o_proj",),),
    (("mlp.up_proj",), ("mlp.gate_up_proj",)),
    (("mlp.down_proj",),),
)
