"""Rows as token ids. Each sample stands alone at its own length, so there is no padding."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice

from qconvert.calibration.chat import Tokenizer, processor_template, render
from qconvert.calibration.limits import CHARACTERS_PER_TOKEN, check_vocabulary, context_length
from qconvert.calibration.processing import Processor, image_sample
from qconvert.calibration.rows import Row
from qconvert.calibration.sample import Sample
from qconvert.checkpoint.read import Checkpoint
from qconvert.errors import QconvertError, first_line

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tokenizer_config.json")


def has_tokenizer(checkpoint: Checkpoint) -> bool:
    return any(file in checkpoint.location.files for file in _TOKENIZER_FILES)


def load_tokenizer(checkpoint: Checkpoint, trust_remote_code: bool) -> Tokenizer:
    from transformers import AutoTokenizer

    copy_it = "copy the original model's tokenizer files into its folder"
    if not has_tokenizer(checkpoint):
        raise QconvertError(f"{checkpoint.name} has no tokenizer", copy_it)
    folder = checkpoint.fetch_side_files()
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # the tokenizers library raises bare Exceptions
        is_custom = "trust_remote_code" in str(error)
        raise QconvertError(
            f"the tokenizer of {checkpoint.name} does not load: {first_line(error)}",
            "if you trust its code, pass --trust-remote-code" if is_custom else copy_it,
        ) from error
    # With its vocabulary file gone, transformers builds an empty tokenizer without a word.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise QconvertError(f"the tokenizer of {checkpoint.name} has no vocabulary", copy_it)
    tokenizer.chat_template = tokenizer.chat_template or processor_template(folder)
    return tokenizer


def tokenize(
    rows: Iterable[Row],
    tokenizer: Tokenizer,
    checkpoint: Checkpoint,
    count: int,
    seq_len: int,
    processor: Processor | None = None,
) -> list[Sample]:
    """At most `count` samples within the model's context, cut `seq_len` after their last image."""
    return [x for _, x in samples_by_row(rows, tokenizer, checkpoint, count, seq_len, processor)]


def samples_by_row(
    rows: Iterable[Row],
    tokenizer: Tokenizer,
    checkpoint: Checkpoint,
    count: int,
    seq_len: int,
    processor: Processor | None = None,
) -> list[tuple[Row, Sample]]:
    def samples_of(row: Row) -> Iterable[Sample]:
        length = min(row.seq_len or seq_len, context_length(checkpoint))
        if not row.images:
            return _samples(row, tokenizer, count, length)
        if processor is None:
            raise QconvertError(
                f"the data holds images ({row.images[0].name}), but {checkpoint.name} takes none",
                "give data with only text, or a vision model with its processor files",
            )
        return [image_sample(row, processor, checkpoint, length)]

    found = ((row, sample) for row in rows for sample in samples_of(row) if len(sample) > 1)
    pairs = list(islice(found, count))
    if not pairs:
        raise QconvertError("no row is longer than one token", "use longer texts")
    check_vocabulary(max(max(sample) for _, sample in pairs), checkpoint)
    return pairs


def finished_reply_tokens(row: Row, tokenizer: Tokenizer) -> Sample:
    """A conversation up to the last word of its last reply, without the token that ends it."""
    *asked, reply = row.messages
    prompt = prompt_tokens(replace(row, messages=tuple(asked)), tokenizer)
    return prompt + _encode(tokenizer, reply["content"], add_special_tokens=False)


def prompt_tokens(row: Row, tokenizer: Tokenizer) -> Sample:
    """A conversation that ends where the assistant's reply begins."""
    return _encode(tokenizer, *render(row, tokenizer, open_reply=True))


def _samples(row: Row, tokenizer: Tokenizer, count: int, seq_len: int) -> Iterator[Sample]:
    text, add_special_tokens = render(row, tokenizer, open_reply=False)
    wanted = seq_len * (count if row.continuous else 1)
    ids = _encode(tokenizer, text[: wanted * CHARACTERS_PER_TOKEN], add_special_tokens)
    # Every window begins as a real request does: with the start token, if the model has one.
    start = ids[:1] if ids[:1] == [tokenizer.bos_token_id] else []
    step = seq_len - len(start)
    for at in range(len(start), len(ids) if row.continuous else len(start) + 1, step):
        yield start + ids[at : at + step]


def _encode(tokenizer: Tokenizer, text: str, add_special_tokens: bool) -> Sample:
    return list(tokenizer(text, add_special_tokens=add_special_tokens, verbose=False)["input_ids"])
