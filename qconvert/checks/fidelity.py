"""What a comparison on the probes cannot show: both models read the same tokens, and only a few."""

from collections.abc import Iterator, Sequence

import torch

from qconvert.calibration.rows import Row
from qconvert.calibration.tokens import Tokenizer
from qconvert.checkpoint.read import Checkpoint
from qconvert.checkpoint.tensors import read_rows
from qconvert.findings import QUANTIZE_AGAIN, Finding
from qconvert.layout.model import EMBEDDINGS

COPY_TOKENIZER = "copy the reference's tokenizer files into the checkpoint"

_CHARACTERS_COMPARED = 4000
_ROWS_AT_ONCE = 2048
_ROW_NOISE = 2.0**-6  # well above a cast from one 16-bit type to the other
_SMALLEST_ROW = 1e-4  # untrained rows can be too small for float16


def check_tokenizer(ours: Tokenizer, theirs: Tokenizer, rows: Sequence[Row]) -> Iterator[Finding]:
    if theirs.chat_template and not ours.chat_template:
        message = "the reference has a chat template and the checkpoint none, so chat requests fail"
        yield Finding("file-missing", "error", "chat_template.jinja", message, COPY_TOKENIZER)
    for row in rows:
        text = "\n".join([row.text, *(turn["content"] for turn in row.messages)])
        text = text[:_CHARACTERS_COMPARED].strip()
        if ours.encode(text, verbose=False) != theirs.encode(text, verbose=False):
            message = f"the tokenizer gives other tokens than the reference's for {text[:40]!r}"
            yield Finding("tokenizer-differs", "error", "tokenizer.json", message, COPY_TOKENIZER)
            return


def check_embeddings(checkpoint: Checkpoint, reference: Checkpoint) -> Iterator[Finding]:
    name = f"{EMBEDDINGS}.weight"
    wrong = []
    for ids in torch.arange(reference.specs[name].shape[0]).split(_ROWS_AT_ONCE):
        ours, theirs = (read_rows(side, name, ids).float() for side in (checkpoint, reference))
        allowed = _ROW_NOISE * theirs.norm(dim=1) + _SMALLEST_ROW
        wrong += ids[(ours - theirs).norm(dim=1) > allowed].tolist()
    if wrong:
        message = f"{len(wrong)} rows of {name} are not the reference's, first row {wrong[0]}"
        yield Finding("layer-damaged", "error", EMBEDDINGS, message, QUANTIZE_AGAIN)
