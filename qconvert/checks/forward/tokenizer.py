"""The loaded tokenizer against the reference's. No run shows this: both get the same tokens."""

from collections.abc import Iterator, Sequence

from qconvert.calibration.data.rows import Row
from qconvert.calibration.tokens import Tokenizer
from qconvert.checks.reference.tokenizer_settings import differs, lost_template
from qconvert.findings import Finding

_CHARACTERS_COMPARED = 4000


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
        if ours.encode(text, verbose=False) != (ids := theirs.encode(text, verbose=False)):
            message = f"the tokenizer gives other tokens than the reference's for {text[:40]!r}"
            yield differs("tokenizer.json", message)
            return
        if ours.decode(ids).strip() != theirs.decode(ids).strip():
            message = f"the tokenizer decodes {text[:40]!r} otherwise than the reference's"
            is_spacing = ours.clean_up_tokenization_spaces != theirs.clean_up_tokenization_spaces
            yield differs("tokenizer.json", message, "warning" if is_spacing else "error")
            return
