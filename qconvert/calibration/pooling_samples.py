"""Rows as a pooling model gets them: texts or pairs, without a chat template, cut as it cuts."""

import re
import sys
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from qconvert.calibration.bundled_images import calibration_image_rows
from qconvert.calibration.chat import Tokenizer
from qconvert.calibration.data.rows import Row
from qconvert.calibration.image_samples import Processor, image_sample, load_processor
from qconvert.calibration.limits import CHARACTERS_PER_TOKEN, check_vocabulary
from qconvert.calibration.sample import ImageSample, PairSample, Sample
from qconvert.calibration.tokens import Taken
from qconvert.checkpoint.json_files import loosely
from qconvert.checkpoint.pooling_files import length_settings
from qconvert.checkpoint.read import Checkpoint
from qconvert.errors import QconvertError
from qconvert.models.layout import Layout

_QUERY_CHARACTERS, _PASSAGE_CHARACTERS = 160, 400
_PASSAGES = 3  # of a bundled text
_SENTENCE_END = re.compile(r"(?<=[.?!])\s|(?<=[。？！])|\n")  # noqa: RUF001


class _Input(NamedTuple):
    row: Row
    text: str
    second: str | None = None


def longest_input(tokenizer: Tokenizer, checkpoint: Checkpoint, layout: Layout) -> int:
    """In tokens. A server refuses a longer one, or cuts it if it is asked to."""
    settings = layout.decoder.settings
    room = loosely(settings, "max_position_embeddings", int) or sys.maxsize
    stated = loosely(length_settings(checkpoint.location)[1], "max_seq_length", int)
    limit = stated if stated > 1 else tokenizer.model_max_length
    if limit > room and any("position" in name for name in layout.blueprint.lookups):
        # RoBERTa counts its positions from after the padding token's number.
        offset = loosely(settings, "pad_token_id", int) + 1
        room -= offset if offset < room // 2 else 0
    return int(min(room, limit))


def pooling_processor(checkpoint: Checkpoint, layout: Layout, trusted: bool) -> Processor | None:
    """None unless images pass through the blocks that text does, and it takes one so."""
    if layout.tower and not layout.blueprint.modules.entry:
        with suppress(QconvertError):
            processor = load_processor(checkpoint, trusted)
            _image_sample(calibration_image_rows(1)[0], processor, checkpoint, 2)
            return processor
    return None


def pooling_samples(
    rows: Sequence[Row],
    tokenizer: Tokenizer,
    checkpoint: Checkpoint,
    layout: Layout,
    count: int,
    seq_len: int,
    processor: Processor | None,
    in_passages: bool = False,
) -> list[Taken]:
    """At most `count` rows. `in_passages` cuts bundled ones up, so that there is much to rank."""
    room = longest_input(tokenizer, checkpoint, layout)
    is_lower = length_settings(checkpoint.location)[1].get("do_lower_case") is True

    def taken(given: _Input) -> Taken:
        row, length = given.row, min(given.row.seq_len or seq_len, room)
        if row.sounds or (row.images and processor is None):
            raise QconvertError(
                f"{row.origin} holds {'audio' if row.sounds else 'an image'}, which qconvert "
                f"cannot give {checkpoint.name}",
                "give data with only text",
            )
        if row.images:
            return Taken(row, _image_sample(row, processor, checkpoint, length))
        texts = [x[: length * CHARACTERS_PER_TOKEN] for x in given[1:] if x is not None]
        texts = [(x.lower() if is_lower else x).encode(errors="replace").decode() for x in texts]
        whole = len(tokenizer(*texts, verbose=False)["input_ids"])
        encoded = tokenizer(*texts, truncation=True, max_length=length, verbose=False)
        sample: Sample = list(encoded["input_ids"])[:room]
        if given.second is not None:
            sample = PairSample(sample, encoded.get("token_type_ids", [])[:room], given.text)
        return Taken(row, sample, whole > len(sample))

    rows = list(islice(_windows(rows, min(seq_len, room)), count))
    inputs = (x for at in range(len(rows)) for x in _inputs(rows, at, layout.task, in_passages))
    if not (found := [x for x in map(taken, inputs) if x.sample]):
        raise QconvertError("no row has a token", "use longer texts")
    check_vocabulary(max(max(x.sample) for x in found), checkpoint)
    return found


def _windows(rows: Sequence[Row], tokens: int) -> Iterator[Row]:
    """A long text file is many rows, at about three characters to a token."""
    for row in rows:
        if not row.continuous:
            yield row
            continue
        for found in re.finditer(rf"(?s)\S.{{0,{3 * tokens}}}(?=\s|$)|\S{{1,{tokens}}}", row.text):
            yield Row(text=found[0], kind=row.kind, origin=row.origin)


def _inputs(rows: Sequence[Row], at: int, task: str, in_passages: bool) -> list[_Input]:
    row = rows[at]
    if row.documents:
        if task in ("rerank", "classify"):
            return [_Input(row, row.text, x) for x in row.documents]
        return [_Input(row, x) for x in (row.text, *row.documents)]
    is_split = in_passages and row.is_bundled and row.kind != "long"
    if row.has_media or not (is_split or task == "rerank"):
        return [_Input(row, row.plain_text)]
    query, rest = _query_and_rest(row)
    passages = textwrap.wrap(rest, _PASSAGE_CHARACTERS)[:_PASSAGES] if is_split else [rest]
    if task != "rerank":
        return [_Input(row, x) for x in (query, *passages)]
    # A reranker also meets documents that are beside the point.
    unrelated = _query_and_rest(rows[at - 1])[1][:_PASSAGE_CHARACTERS]
    has_other = len(rows) > 1 and (in_passages or at % 2)
    return [_Input(row, query, x) for x in (*passages, *[unrelated] * has_other)]


def _query_and_rest(row: Row) -> tuple[str, str]:
    """A request and its reply, or else a text's first sentence and what follows."""
    said = [turn["content"] for turn in row.messages if turn["role"] != "system"]
    if len(said) > 1 and said[0] and said[1]:
        return said[0], "\n".join(said[1:])
    text = row.plain_text.strip()
    query = _SENTENCE_END.split(text, maxsplit=1)[0][:_QUERY_CHARACTERS]
    return query, text[len(query) :].strip() or text


def _image_sample(row: Row, processor: Processor, checkpoint: Checkpoint, length: int) -> Sample:
    """A retriever's processor takes a page alone, and adds the prompt that it was trained with."""
    if not hasattr(processor, "process_images"):
        return image_sample(row, processor, checkpoint, length)
    inputs = dict(processor.process_images([row.images[0].open()], return_tensors="pt"))
    ids = inputs.pop("input_ids")[0].tolist()
    inputs = {key: x for key, x in inputs.items() if key not in ("attention_mask", "labels")}
    return ImageSample(ids, inputs, [False] * len(ids))
