"""Rows as token ids. Each sample stands alone at its own length, so there is no padding."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from qconvert.calibration.audio_samples import audio_samples
from qconvert.calibration.chat import Rendered, Tokenizer, processor_template, render
from qconvert.calibration.data.rows import Row
from qconvert.calibration.image_samples import Processor, image_sample
from qconvert.calibration.limits import CHARACTERS_PER_TOKEN, check_vocabulary, context_length
from qconvert.calibration.sample import Sample
from qconvert.calibration.shared_prefix import after_opening, common_length, common_starts, openings
from qconvert.checkpoint.read import Checkpoint
from qconvert.errors import QconvertError, first_line, load_failure
from qconvert.models.lookup import any_naming, takes_audio
from qconvert.progress import say

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tokenizer_config.json")
_LONGEST_OPENING = 1 << 20  # characters


@dataclass(frozen=True)
class Taken:
    """A sample and its row. `as_text` is as in `Rendered`."""

    row: Row
    sample: Sample
    is_cut: bool = False
    as_text: tuple[str, ...] = ()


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
        message = f"the tokenizer of {checkpoint.name} does not load: {first_line(error)}"
        raise load_failure(error, message, copy_it) from error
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
    return [x.sample for x in take_samples(rows, tokenizer, checkpoint, count, seq_len, processor)]


def take_samples(
    rows: Iterable[Row],
    tokenizer: Tokenizer,
    checkpoint: Checkpoint,
    count: int,
    seq_len: int,
    processor: Processor | None = None,
) -> list[Taken]:
    """At most `count` samples within the model's context.

    Each is cut `seq_len` after its last image, or after a long opening that it shares with others.
    """
    room = context_length(checkpoint)
    rows = _usable(list(rows), checkpoint)
    rendered = {at: render(x, tokenizer, False) for at, x in enumerate(rows) if not x.has_media}
    # The bundled rows are varied, and stay the same tokens whatever else is read.
    own = {at: x for at, x in rendered.items() if not (rows[at].is_bundled or rows[at].continuous)}
    continued = _continued(rows, own, tokenizer, min(seq_len, room), room)

    def taken_from(at: int, row: Row) -> Iterator[Taken]:
        length = min(row.seq_len or seq_len, room)
        if at in continued:
            yield Taken(row, *continued[at], rendered[at].as_text)
        elif row.sounds:
            pieces = -(-count // len(rows))
            for heard, is_cut in audio_samples(row, processor, checkpoint, length, pieces):
                yield Taken(row, heard, is_cut)
        elif not row.images:
            for sample, is_cut in _windows(rendered[at], row.continuous, tokenizer, count, length):
                yield Taken(row, sample, is_cut, rendered[at].as_text)
        elif not hasattr(processor, "image_processor"):
            raise QconvertError(
                f"the data holds images ({row.images[0].name}), but {checkpoint.name} takes none",
                "give data with only text, or a vision model with its processor files",
            )
        else:
            yield Taken(row, image_sample(row, processor, checkpoint, length))

    every = (x for at, row in enumerate(rows) for x in taken_from(at, row))
    found = (x for x in every if len(x.sample) > 1 or x.row.sounds)
    if not (taken := list(islice(found, count))):
        raise QconvertError("no row is longer than one token", "use longer texts")
    check_vocabulary(max(max(x.sample) for x in taken), checkpoint)
    return taken


def _usable(rows: list[Row], checkpoint: Checkpoint) -> list[Row]:
    """Beside audio, an encoder-decoder gets no text: it would have nothing to listen to."""
    if not (heard := [row for row in rows if row.sounds]):
        return rows
    if not takes_audio(checkpoint):
        raise QconvertError(
            f"the data holds audio ({heard[0].sounds[0].name}), but {checkpoint.name} takes none",
            "give data without audio, or name only the text in --columns",
        )
    if len(heard) == len(rows) or not any_naming(checkpoint).blueprint.encoded:
        return rows
    say(f"Rows without audio are left out, {len(rows) - len(heard):,} in all")
    return heard


def _continued(
    rows: Sequence[Row], texts: dict[int, Rendered], tokenizer: Tokenizer, seq_len: int, room: int
) -> dict[int, tuple[Sample, bool]]:
    """The samples of the rows that have a long opening, and whether each was cut."""
    asked = {at: _before_request(rows[at], tokenizer) for at in texts}
    shared = common_starts([x.text for x in texts.values()])
    ids, requests = [], []
    for (at, (text, add_special_tokens, _)), common in zip(texts.items(), shared, strict=True):
        request = common_length(text, asked[at])
        end = min(max(common, request), _LONGEST_OPENING) + seq_len * CHARACTERS_PER_TOKEN
        ids.append(_encode(tokenizer, text[:end], add_special_tokens))
        system = _encode(tokenizer, text[: min(request, end)], add_special_tokens)
        requests.append(common_length(ids[-1], system))
    starts = openings(ids, requests, seq_len)
    found = zip(texts, ids, starts, strict=True)
    return {at: after_opening(x, start, seq_len, room) for at, x, start in found if start}


def _before_request(row: Row, tokenizer: Tokenizer) -> str:
    """A text that is the row's own up to where its first request begins."""
    first = next((at for at, turn in enumerate(row.messages) if turn["role"] == "user"), None)
    if first is None or not (first or row.tools):
        return ""
    turns = [x | {"content": "\0"} if at == first else x for at, x in enumerate(row.messages)]
    return render(replace(row, messages=tuple(turns)), tokenizer, False).text


def finished_reply_tokens(row: Row, tokenizer: Tokenizer) -> Sample:
    """A conversation up to the last word of its last reply, without the token that ends it."""
    *asked, reply = row.messages
    prompt = prompt_tokens(replace(row, messages=tuple(asked)), tokenizer)
    return prompt + _encode(tokenizer, reply["content"], add_special_tokens=False)


def prompt_tokens(row: Row, tokenizer: Tokenizer) -> Sample:
    """A conversation that ends where the assistant's reply begins."""
    return _encode(tokenizer, *render(row, tokenizer, open_reply=True)[:2])


def _windows(
    rendered: Rendered, is_continuous: bool, tokenizer: Tokenizer, count: int, seq_len: int
) -> Iterator[tuple[Sample, bool]]:
    """Each sample, and whether it left a part of its row unread."""
    end = seq_len * (count if is_continuous else 1) * CHARACTERS_PER_TOKEN
    ids = _encode(tokenizer, rendered.text[:end], rendered.needs_special_tokens)
    # Every window begins as a real request does: with the start token, if the model has one.
    start = ids[:1] if ids[:1] == [tokenizer.bos_token_id] else []
    step = seq_len - len(start)
    for at in range(len(start), len(ids) if is_continuous else len(start) + 1, step):
        yield start + ids[at : at + step], not is_continuous and at + step < len(ids)


def _encode(tokenizer: Tokenizer, text: str, add_special_tokens: bool) -> Sample:
    text = text.encode(errors="replace").decode()  # a tool's schema may hold half a surrogate pair
    return list(tokenizer(text, add_special_tokens=add_special_tokens, verbose=False)["input_ids"])
