"""The linear layers of a block, by the last parts of their names."""

import re
from dataclasses import dataclass
from functools import cache
from typing import Literal

# The groups of layers, as a plan lists them.
ATTENTION = "attention"
LINEAR_ATTENTION = "linear attention"
MLP = "MLP"
SHARED_EXPERTS = "shared experts"
EXPERTS = "experts"
GATES = "routers and gates"
TOWER_ATTENTION = "tower attention"
TOWER_MLP = "tower MLP"

Split = Literal["rows", "columns", "none"]
Width = Literal["queries", "keys", "queries+keys", "mlp", "other"]


@dataclass(frozen=True, eq=False)
class Role:
    """`split` is the axis of the `[out, in]` weight that tensor parallelism cuts.

    `fused` is the last name of the server's matrix that holds this one, if that is not its own.
    `parts` counts the projections that are already stacked in it on disk.
    """

    group: str
    split: Split
    width: Width = "other"
    fused: str = ""
    parts: int = 1


def _qkv(group: str) -> dict[str, Role]:
    return {
        "self_attn.q_proj": Role(group, "rows", "queries", "qkv_proj"),
        "self_attn.k_proj": Role(group, "rows", "keys", "qkv_proj"),
        "self_attn.v_proj": Role(group, "rows", "keys", "qkv_proj"),
    }


def _gated(owner: str, group: str, gate: str, up: str, down: str) -> dict[str, Role]:
    return {
        f"{owner}.{gate}": Role(group, "rows", "mlp", "gate_up_proj"),
        f"{owner}.{up}": Role(group, "rows", "mlp", "gate_up_proj"),
        f"{owner}.{down}": Role(group, "columns", "mlp"),
    }


GATED = ("gate_proj", "up_proj", "down_proj")
MIXTRAL_GATED = ("w1", "w3", "w2")

# In the order in which a server stacks them. `E` stands for an expert's number.
DECODER = {
    **_qkv(ATTENTION),
    "self_attn.qkv_proj": Role(ATTENTION, "rows", "queries+keys", parts=3),
    "self_attn.o_proj": Role(ATTENTION, "columns", "queries"),
    "linear_attn.in_proj_qkvz": Role(LINEAR_ATTENTION, "rows"),
    "linear_attn.in_proj_qkv": Role(LINEAR_ATTENTION, "rows", fused="in_proj_qkvz"),
    "linear_attn.in_proj_z": Role(LINEAR_ATTENTION, "rows", fused="in_proj_qkvz"),
    "linear_attn.out_proj": Role(LINEAR_ATTENTION, "columns"),
    "linear_attn.in_proj_ba": Role(GATES, "rows"),
    "linear_attn.in_proj_b": Role(GATES, "rows", fused="in_proj_ba"),
    "linear_attn.in_proj_a": Role(GATES, "rows", fused="in_proj_ba"),
    "mlp.gate_up_proj": Role(MLP, "rows", "mlp", parts=2),
    **_gated("mlp", MLP, *GATED),
    **dict.fromkeys(
        ["mlp.gate", "block_sparse_moe.gate", "mlp.shared_expert_gate"], Role(GATES, "none")
    ),
    **_gated("mlp.shared_expert", SHARED_EXPERTS, *GATED),
    **_gated("mlp.shared_experts", SHARED_EXPERTS, *GATED),
    **_gated("mlp.experts.E", EXPERTS, *GATED),
    **_gated("block_sparse_moe.experts.E", EXPERTS, *MIXTRAL_GATED),
    **_gated("block_sparse_moe.experts.E", EXPERTS, *GATED),  # as llm-compressor saves Mixtral
}

# Multi-head latent attention takes the place of q, k and v.
MLA_DECODER = {
    "self_attn.q_a_proj": Role(ATTENTION, "none", fused="fused_qkv_a_proj"),
    "self_attn.kv_a_proj_with_mqa": Role(ATTENTION, "none", fused="fused_qkv_a_proj"),
    "self_attn.q_proj": Role(ATTENTION, "rows"),
    "self_attn.q_b_proj": Role(ATTENTION, "rows"),
    "self_attn.kv_b_proj": Role(ATTENTION, "rows"),
    "self_attn.o_proj": Role(ATTENTION, "columns"),
    **{path: role for path, role in DECODER.items() if role.group != ATTENTION},
}

TOWER = {
    **_qkv(TOWER_ATTENTION),
    "self_attn.out_proj": Role(TOWER_ATTENTION, "columns", "queries"),
    "attn.qkv": Role(TOWER_ATTENTION, "rows", "queries+keys", parts=3),
    "attn.proj": Role(TOWER_ATTENTION, "columns", "queries"),
    **_gated("mlp", TOWER_MLP, *GATED),
    **dict.fromkeys(["mlp.fc1", "mlp.linear_fc1"], Role(TOWER_MLP, "rows", "mlp")),
    **dict.fromkeys(["mlp.fc2", "mlp.linear_fc2"], Role(TOWER_MLP, "columns", "mlp")),
}

_EXPERT_NUMBER = re.compile(r"(?<=\.experts\.)\d{1,6}(?=\.)")


@cache
def split_expert(path: str) -> tuple[str, int | None]:
    """`mlp.experts.7.up_proj` gives `("mlp.experts.E.up_proj", 7)`."""
    found = _EXPERT_NUMBER.search(path)
    if found is None:
        return path, None
    return f"{path[: found.start()]}E{path[found.end() :]}", int(found[0])
