"""What a comparison on the probes cannot show: both models read the same tokens, and only a few."""

from collections.abc import Iterator, Sequence

import torch

from qconvert import rules
from qconvert.calibration.data.rows import Row
from qconvert.calibration.tokens import Tokenizer
from qconvert.checkpoint.read import Checkpoint
from qconvert.checkpoint.tensors import read_rows
from qconvert.checks import thresholds
from qconvert.checks.contents import Contents
from qconvert.checks.reference.tokenizer_settings import differs, lost_template
from qconvert.findings import QUANTIZE_AGAIN, Finding
from qconvert.models.names import by_neutral_name, neutral_name

_CHARACTERS_COMPARED = 4000
_ROWS_AT_ONCE = 2048


def check_tokenizer(ours: Tokenizer, theirs: Tokenizer, rows: Sequence[Row]) -> Iterator[Finding]:
    if theirs.chat_template and not ours.chat_template:
        yield lost_template()
    for key in ("eos_token", "bos_token"):
        now, before = getattr(ours, key), getattr(theirs, key)
        is_used = key == "eos_token" or key in str(theirs.chat_template)
        if is_used and before is not None and now != before:
            message = f"{key} is {now!r}, and {before!r} in the reference"
            yield differs(f"tokenizer_config.json: {key}", message)
    for row in rows:
        text = "\n".join([row.text, *(turn["content"] for turn in row.messages)])
        text = text[:_CHARACTERS_COMPARED].strip()
        if ours.encode(text, verbose=False) != theirs.encode(text, verbose=False):
            message = f"the tokenizer gives other tokens than the reference's for {text[:40]!r}"
            yield differs("tokenizer.json", message)
            return
        ids = theirs.encode(text, verbose=False)
        if ours.decode(ids).strip() != theirs.decode(ids).strip():
            message = f"the tokenizer decodes {text[:40]!r} otherwise than the reference's"
            is_spacing = ours.clean_up_tokenization_spaces != theirs.clean_up_tokenization_spaces
            yield differs("tokenizer.json", message, "warning" if is_spacing else "error")
            return


def check_embeddings(contents: Contents, reference: Checkpoint) -> Iterator[Finding]:
    module = contents.layout.embeddings
    name = f"{module}.weight"
    sides = (
        (contents.checkpoint, name),
        (reference, _outside_experts(reference)[neutral_name(name)]),
    )
    wrong = []
    for ids in torch.arange(contents.checkpoint.specs[name].shape[0]).split(_ROWS_AT_ONCE):
        ours, theirs = (read_rows(*side, ids).float() for side in sides)
        allowed = thresholds.CAST_ERROR * theirs.norm(dim=1) + thresholds.TINY_NORM
        wrong += ids[(ours - theirs).norm(dim=1) > allowed].tolist()
    if wrong:
        message = f"{len(wrong)} rows of {name} are not the reference's, first row {wrong[0]}"
        yield rules.finding("layer-damaged", module, message, QUANTIZE_AGAIN)


def _outside_experts(checkpoint: Checkpoint) -> dict[str, str]:
    return by_neutral_name(name for name in checkpoint.specs if ".experts." not in name)
