"""What a comparison on the probes cannot show: both models read the same tokens, and only a few."""

from collections.abc import Iterator, Sequence

import torch

from qconvert.calibration.rows import Row
from qconvert.calibration.tokens import Tokenizer
from qconvert.checkpoint.read import Checkpoint
from qconvert.checkpoint.tensors import read_rows, read_tensor
from qconvert.checks.contents import Contents
from qconvert.findings import QUANTIZE_AGAIN, Finding
from qconvert.formats.weight import decode
from qconvert.layout.names import neutral_name, split_block_name
from qconvert.runtime.weights import Weights

COPY_TOKENIZER = "copy the reference's tokenizer files into the checkpoint"

_CHARACTERS_COMPARED = 4000
_ROWS_AT_ONCE = 2048
_ROW_NOISE = 2.0**-6  # well above a cast from one 16-bit type to the other
_QUANTIZED_NOISE = 0.25  # well above NVFP4's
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


def check_embeddings(contents: Contents, reference: Checkpoint) -> Iterator[Finding]:
    module = contents.layout.embeddings
    name = f"{module}.weight"
    sides = (
        (contents.checkpoint, name),
        (reference, _by_neutral_name(reference)[neutral_name(name)]),
    )
    wrong = []
    for ids in torch.arange(contents.checkpoint.specs[name].shape[0]).split(_ROWS_AT_ONCE):
        ours, theirs = (read_rows(*side, ids).float() for side in sides)
        allowed = _ROW_NOISE * theirs.norm(dim=1) + _SMALLEST_ROW
        wrong += ids[(ours - theirs).norm(dim=1) > allowed].tolist()
    if wrong:
        message = f"{len(wrong)} rows of {name} are not the reference's, first row {wrong[0]}"
        yield Finding("layer-damaged", "error", module, message, QUANTIZE_AGAIN)


def check_projector(
    contents: Contents, weights: Weights, reference: Checkpoint
) -> Iterator[Finding]:
    """What lies around a tower's blocks belongs to no stage, so it is compared tensor by tensor."""
    layout, originals = contents.layout, _by_neutral_name(reference)
    for stored in contents.checkpoint.specs:
        name = stored.removesuffix("_packed")
        module, _, suffix = name.rpartition(".")
        original = originals.get(neutral_name(name))
        if not original or split_block_name(name) or not layout.is_visual(name):
            continue
        served = weights.linear(module) if suffix == "weight" else None
        ours = (
            decode(served.shares[0]) if served else read_tensor(contents.checkpoint, name).float()
        )
        theirs = read_tensor(reference, original).float()
        error = (ours - theirs).norm() / (theirs.norm() + _SMALLEST_ROW)
        if error > (_QUANTIZED_NOISE if served else _ROW_NOISE):
            message = f"{name} is {error:.0%} off the reference's"
            fix = "run `qconvert repair` with --reference and --restore-vision"
            yield Finding("layer-damaged", "error", module, message, fix)


def _by_neutral_name(checkpoint: Checkpoint) -> dict[str, str]:
    return {neutral_name(name): name for name in checkpoint.specs if ".experts." not in name}
