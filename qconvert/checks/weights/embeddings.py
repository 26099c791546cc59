"""Every row of the embeddings against the reference's, since a run reads only a few."""

from collections.abc import Iterator

import torch

from qconvert import rules, thresholds
from qconvert.checkpoint.read import Checkpoint
from qconvert.checkpoint.tensors import read_rows
from qconvert.checks.contents import Contents
from qconvert.findings import Finding
from qconvert.models.names import by_neutral_name, neutral_name

_ROWS_AT_ONCE = 2048


def check_embeddings(contents: Contents, reference: Checkpoint) -> Iterator[Finding]:
    module = contents.layout.embeddings
    name = f"{module}.weight"
    originals = by_neutral_name(x for x in reference.specs if ".experts." not in x)
    sides, wrong = ((contents.checkpoint, name), (reference, originals[neutral_name(name)])), []
    for ids in torch.arange(contents.checkpoint.specs[name].shape[0]).split(_ROWS_AT_ONCE):
        ours, theirs = (read_rows(*side, ids).float() for side in sides)
        allowed = thresholds.CAST_ERROR * theirs.norm(dim=1) + thresholds.TINY_NORM
        wrong += ids[(ours - theirs).norm(dim=1) > allowed].tolist()
    if wrong:
        message = f"{len(wrong)} rows of {name} are not the reference's, first row {wrong[0]}"
        yield rules.finding("layer-damaged", module, message)
