"""Smoothing scales a weight's columns, and the norm before it by the inverse. Is the pair whole?"""

from collections.abc import Callable
from functools import lru_cache

from torch import Tensor

from qconvert import thresholds
from qconvert.checkpoint.read import Checkpoint
from qconvert.checkpoint.tensors import read_tensor
from qconvert.models.layout import Linear
from qconvert.models.names import by_neutral_name, neutral_name

# The first that a block has is the one that feeds it.
_BEFORE_ATTENTION = ("input_layernorm",)
_BEFORE_MLP = ("pre_feedforward_layernorm", "post_attention_layernorm", "input_layernorm")


def imbalance_between(
    checkpoint: Checkpoint, reference: Checkpoint
) -> Callable[[Linear, Tensor], float]:
    """The function takes a linear's column factors, and gives the median channel's mismatch."""
    originals = by_neutral_name(x for x in reference.specs if x.endswith("layernorm.weight"))

    @lru_cache(4)
    def factors(block: str, norms: tuple[str, ...]) -> list[Tensor]:
        names = (f"{block}.{norm}.weight" for norm in norms)
        name = next((x for x in names if x in checkpoint.specs), "")
        if neutral_name(name) not in originals:
            return []
        ours = read_tensor(checkpoint, name).float()
        theirs = read_tensor(reference, originals[neutral_name(name)]).float()
        return [ours / theirs, (1 + ours) / (1 + theirs)]  # Gemma's norms are stored less 1

    def imbalance(linear: Linear, columns: Tensor) -> float:
        reads_a_norm = linear.role.split == "rows" and linear.role.width != "other"
        if linear.stack.is_tower or not reads_a_norm or linear.rows < thresholds.SMOOTHING_ROWS:
            return 0.0
        norms = _BEFORE_MLP if linear.role.width == "mlp" else _BEFORE_ATTENTION
        choices = factors(f"{linear.stack.prefix}.{linear.layer}", norms)
        products = (columns * x for x in choices if x.shape == columns.shape)
        spreads = [(x / x.nanmedian() - 1).abs().nanmedian().nan_to_num().item() for x in products]
        return min(spreads, default=0.0)

    return imbalance
