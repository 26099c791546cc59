"""What a comparison on the probes cannot show: both models read the same tokens, and only a few."""

import re
from collections.abc import Iterator, Sequence

import torch

from qconvert.calibration.rows import Row
from qconvert.calibration.tokens import Tokenizer
from qconvert.checkpoint.read import Checkpoint
from qconvert.checkpoint.tensors import read_rows
from qconvert.checks.contents import Contents
from qconvert.checks.side_files import TEMPLATE
from qconvert.checks.tokenizer_settings import differs, lost_template
from qconvert.errors import first_line
from qconvert.findings import QUANTIZE_AGAIN, Finding
from qconvert.layout.names import by_neutral_name, neutral_name

_CHAT = [
    {"role": "user", "content": "Is this shown"},
    {"role": "assistant", "content": "It is"},
    {"role": "user", "content": "And this"},
]
_CHARACTERS_COMPARED = 4000
_ROWS_AT_ONCE = 2048
_ROW_NOISE = 2.0**-6  # well above a cast from one 16-bit type to the other
_SMALLEST_ROW = 1e-4  # untrained rows can be too small for float16


def check_tokenizer(ours: Tokenizer, theirs: Tokenizer, rows: Sequence[Row]) -> Iterator[Finding]:
    if theirs.chat_template and not ours.chat_template:
        yield lost_template()
    elif theirs.chat_template:
        yield from _check_chat(ours, theirs)
    if theirs.eos_token_id is not None and ours.eos_token_id != theirs.eos_token_id:
        message = f"eos_token is {ours.eos_token!r}, and {theirs.eos_token!r} in the reference"
        yield differs("tokenizer_config.json: eos_token", message)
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


def _check_chat(ours: Tokenizer, theirs: Tokenizer) -> Iterator[Finding]:
    """Templates are reworded on purpose, so only the turns and the tokens that mark them count."""
    marks = {str(x) for x in theirs.added_tokens_decoder.values() if x.special and str(x).strip()}

    def outline(tokenizer: Tokenizer) -> list[str] | str:
        try:
            text = tokenizer.apply_chat_template(_CHAT, tokenize=False, add_generation_prompt=True)
        except Exception as error:  # a template can raise anything
            return first_line(error)
        start = text.find(_CHAT[0]["content"])  # a default system prompt may come before
        parts = sorted({*marks, *(turn["content"] for turn in _CHAT)}, key=len, reverse=True)
        return re.findall("|".join(map(re.escape, parts)), text[max(start, 0) :])

    found, expected = outline(ours), outline(theirs)
    if isinstance(expected, str):
        return
    if isinstance(found, str):
        yield differs(TEMPLATE, f"the chat template fails on a plain conversation: {found}")
        return
    rest = iter(found)
    if lost := next((part for part in expected if part not in rest), None):
        yield differs(
            TEMPLATE, f"the chat template leaves out {lost!r:.40}, unlike the reference's"
        )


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
        allowed = _ROW_NOISE * theirs.norm(dim=1) + _SMALLEST_ROW
        wrong += ids[(ours - theirs).norm(dim=1) > allowed].tolist()
    if wrong:
        message = f"{len(wrong)} rows of {name} are not the reference's, first row {wrong[0]}"
        yield Finding("layer-damaged", "error", module, message, QUANTIZE_AGAIN)


def _outside_experts(checkpoint: Checkpoint) -> dict[str, str]:
    return by_neutral_name(name for name in checkpoint.specs if ".experts." not in name)
