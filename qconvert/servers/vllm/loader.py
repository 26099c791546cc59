"""A checkpoint's layout as vLLM loads it."""

from collections import Counter
from functools import lru_cache

from qconvert.checkpoint.read import Checkpoint
from qconvert.models import roles
from qconvert.models.experts import split_stacks
from qconvert.models.layout import Layout
from qconvert.models.lookup import naming_of
from qconvert.models.read import lay_out
from qconvert.models.roles import Role

_FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "w1", "up_proj", "w3"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
}
_FUSED_IN = {x: (fused, at) for fused, parts in _FUSED.items() for at, x in enumerate(parts)}


@lru_cache(4)  # a run builds several models of one checkpoint
def read_layout(checkpoint: Checkpoint) -> Layout:
    """Of a view whose experts are split. Raises UnsupportedLayout."""
    return lay_out(checkpoint, naming_of(checkpoint), _served_roles)


def split_experts(checkpoint: Checkpoint, in_fp8: bool = False) -> Checkpoint:
    """Raises UnsupportedLayout."""
    return split_stacks(checkpoint, naming_of(checkpoint), roles.GATED, in_fp8)


def _served_roles(found: dict[str, Role]) -> dict[str, Role]:
    def matrix(name: str) -> tuple[str, str, str]:
        owner, _, leaf = name.rpartition(".")
        return owner, _FUSED_IN.get(leaf, (leaf,))[0], found[name].source

    def served(name: str, role: Role) -> Role:
        if sizes[matrix(name)] == 1:
            return role
        fused, position = _FUSED_IN[name.rpartition(".")[2]]
        return role._replace(fused=fused, position=position)

    sizes = Counter(map(matrix, found))
    return {name: served(name, role) for name, role in found.items()}
