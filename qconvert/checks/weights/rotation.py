"""Whether a checkpoint's residual stream is the reference's, turned by a rotation."""

import torch
from torch import Tensor

from qconvert import thresholds
from qconvert.checkpoint.read import Checkpoint
from qconvert.checkpoint.tensors import read_rows

_ROWS_PER_CHANNEL = 3


def find_rotation(
    checkpoint: Checkpoint, name: str, reference: Checkpoint, reference_name: str
) -> Tensor | None:
    """R such that the checkpoint's embeddings are the reference's times R, unless that is 1.

    SpinQuant and QuaRot fold such a matrix into the weights. Once it is known, a block can be fed
    the reference's input, and be judged like any other.
    """
    count, hidden = checkpoint.specs[name].shape
    rows = torch.linspace(0, count - 1, min(count, _ROWS_PER_CHANNEL * hidden)).long()
    ours = read_rows(checkpoint, name, rows).float()
    theirs = read_rows(reference, reference_name, rows).float()
    if _is_near(ours, theirs) or not _is_near(ours.norm(dim=1), theirs.norm(dim=1)):
        return None
    left, _, right = torch.linalg.svd(theirs.T @ ours)
    rotation = left @ right
    return rotation if _is_near(theirs @ rotation, ours) else None


def _is_near(found: Tensor, expected: Tensor) -> bool:
    return bool((found - expected).norm() <= thresholds.ROTATION_ERROR * expected.norm())
