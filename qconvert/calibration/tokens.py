"""Rows as token ids. Each sample stands alone at its own length, so there is no padding."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from jinja2 import TemplateError

from qconvert.calibration.rows import Row
from qconvert.checkpoint.read import Checkpoint
from qconvert.errors import QconvertError, first_line

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tokenizer_config.json")
# No token of real text is longer on average, so the rest of a long row need not be tokenized.
_CHARACTERS_PER_TOKEN = 32

Tokenizer = Any
Sample = list[int]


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
    return tokenizer


def tokenize(
    rows: Iterable[Row], tokenizer: Tokenizer, checkpoint: Checkpoint, count: int, seq_len: int
) -> list[Sample]:
    """At most `count` samples, each of at most `seq_len` tokens and within the model's context."""
    context = checkpoint.config.get("max_position_embeddings")
    seq_len = min(seq_len, context) if isinstance(context, int) and context > 1 else seq_len
    found = chain.from_iterable(_samples(row, tokenizer, count, seq_len) for row in rows)
    samples = list(islice((sample for sample in found if len(sample) > 1), count))
    if not samples:
        raise QconvertError("no row is longer than one token", "use longer texts")
    vocabulary = checkpoint.config.get("vocab_size")
    if isinstance(vocabulary, int) and (largest := max(map(max, samples))) >= vocabulary:
        raise QconvertError(
            f"the tokenizer of {checkpoint.name} gives token {largest}, but the model has "
            f"only {vocabulary}",
            "use the tokenizer that belongs to this model",
        )
    return samples


def prompt_tokens(row: Row, tokenizer: Tokenizer) -> Sample:
    """A conversation that ends where the assistant's reply begins."""
    return _encode(tokenizer, *_render(row, tokenizer, open_reply=True))


def _samples(row: Row, tokenizer: Tokenizer, count: int, seq_len: int) -> Iterator[Sample]:
    text, add_special_tokens = _render(row, tokenizer, open_reply=False)
    wanted = seq_len * (count if row.continuous else 1)
    ids = _encode(tokenizer, text[: wanted * _CHARACTERS_PER_TOKEN], add_special_tokens)
    # Every window begins as a real request does: with the start token, if the model has one.
    start = ids[:1] if ids[:1] == [tokenizer.bos_token_id] else []
    step = seq_len - len(start)
    for at in range(len(start), len(ids) if row.continuous else len(start) + 1, step):
        yield start + ids[at : at + step]


def _encode(tokenizer: Tokenizer, text: str, add_special_tokens: bool) -> Sample:
    return list(tokenizer(text, add_special_tokens=add_special_tokens, verbose=False)["input_ids"])


def _render(row: Row, tokenizer: Tokenizer, open_reply: bool) -> tuple[str, bool]:
    """The row's text, and whether the tokenizer must still add its special tokens."""
    if not row.messages:
        return row.text, True
    if not tokenizer.chat_template:
        turns = [f"{turn['role'].capitalize()}: {turn['content']}" for turn in row.messages]
        return "\n\n".join([*turns, *(["Assistant:"] if open_reply else [])]), True
    options = {"tools": row.tools, "tokenize": False, "add_generation_prompt": open_reply}
    for messages in (list(row.messages), _without_system_role(row.messages)):
        try:
            return tokenizer.apply_chat_template(messages, **options), False
        except (TemplateError, TypeError, ValueError) as error:
            problem = first_line(error)
    raise QconvertError(
        f"the model's chat template refuses the conversation that starts "
        f"{row.messages[0]['content'][:40]!r}: {problem}",
        "correct that row or the template, or give plain `text` rows",
    )


def _without_system_role(messages: tuple[dict[str, Any], ...]) -> list[dict[str, Any]]:
    """Some templates, such as Gemma 2's, have no system role: it joins the first request."""
    if len(messages) < 2 or messages[0]["role"] != "system":
        return list(messages)
    system, first, *rest = messages
    return [{**first, "content": f"{system['content']}\n\n{first['content']}"}, *rest]
