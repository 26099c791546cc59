"""What a linear layer of a block is for."""

from typing import Literal, NamedTuple

# The groups of layers, as a plan lists them.
ATTENTION = "attention"
LINEAR_ATTENTION = "linear attention"  # Mamba's mixers and short convolutions too
MLP = "MLP"
GATES = "routers and gates"
SHARED_EXPERTS = "shared experts"
PROJECTIONS = "other projections"
EXPERTS = "experts"
TOWER_ATTENTION = "tower attention"
TOWER_MLP = "tower MLP"

IN_ORDER = (
    *(ATTENTION, LINEAR_ATTENTION, MLP, GATES, SHARED_EXPERTS, PROJECTIONS, EXPERTS),
    *(TOWER_ATTENTION, TOWER_MLP),
)
GATED = ("gate_proj", "up_proj", "down_proj")  # an expert's matrices, in transformers' words

Split = Literal["rows", "columns", "none"]
Width = Literal["queries", "keys", "queries+keys", "mlp", "other"]


class Role(NamedTuple):
    """Its paths lie in a block, and are spelled as in transformers."""

    group: str
    split: Split  # the axis of the `[out, in]` weight that tensor parallelism cuts
    width: Width = "other"  # what the length of that axis counts
    parts: int = 1  # the projections that are stacked in it
    sublayer: str = ""  # alike for the matrices of one attention, or of one MLP
    source: str = ""  # alike for those that read the same input
    norm: str = ""  # the norm that gives that input, if nothing but linear layers reads it
    width_key: str | None = None  # the config's key for its MLP's width, if padding is exact
    heads: int = 0
    kv_heads: int = 0
    is_transposed: bool = False  # it is stored as `[in, out]`
    fused: str = ""  # the last name of the server's matrix that holds it, if not its own
    position: int = 0  # in that matrix
