"""Rows that open alike, as chats with one system prompt do: a sample is what comes after that."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

from qconvert.calibration.sample import ContinuedSample, Sample, context_of

# A shared opening counts as long if it is most of the sample, and has so many tokens.
_LONG = 512
_LONG_IF_CUT = 128
_LEAST_SHARE_OF_ROOM = 4  # a model too short for both still sees this part of its context of it
_REPEATED_LENGTHS = 2


def common_length(one: Sequence[Any], other: Sequence[Any]) -> int:
    ends = range(1, min(len(one), len(other)) + 1)
    return bisect_left(ends, True, key=lambda end: one[:end] != other[:end])


def _shared(items: Sequence[Any], least: int) -> list[list[int]]:
    """For each item, the lengths from `least` up at which others part from it, in order."""
    order = sorted(range(len(items)), key=items.__getitem__)
    between = [common_length(items[a], items[b]) for a, b in pairwise(order)]

    def outwards(lengths: list[int], own: int) -> Iterator[int]:
        shortest = own
        for length in lengths:
            if (shortest := min(shortest, length)) < least:
                return
            if shortest < own:
                yield shortest

    found: list[list[int]] = [[] for _ in items]
    for rank, at in enumerate(order):
        sides = between[:rank][::-1], between[rank:]
        found[at] = sorted({x for side in sides for x in outwards(side, len(items[at]))})
    return found


def common_starts(texts: Sequence[str]) -> list[int]:
    """How many characters each has in common with the most alike of the others."""
    return [max(lengths, default=0) for lengths in _shared(texts, _LONG_IF_CUT)]


def openings(ids: Sequence[Sample], requests: Sequence[int], seq_len: int) -> list[int]:
    """Where each row's sample begins: 0 for most. `requests` are where the user first speaks."""
    starts = []
    shared = _shared(ids, min(seq_len, _LONG_IF_CUT))
    for tokens, request, lengths in zip(ids, requests, shared, strict=True):
        start = 0
        # The shortest that is long enough, so that one more row does not move the others.
        for length in lengths:
            is_cut = len(tokens) - start > seq_len
            least = min(seq_len, _LONG_IF_CUT if is_cut else _LONG)
            if length - start >= least and 2 * (length - start) > min(len(tokens) - start, seq_len):
                start = length
        # A system prompt with the day's date in it is not shared, and is as much in the way.
        starts.append(request if start + seq_len <= request < len(tokens) else start)
    return starts


def after_opening(ids: Sample, start: int, seq_len: int, room: int) -> tuple[Sample, bool]:
    """The tokens from `start` behind their opening, within `room`; and whether they were cut."""
    start -= 1  # so that the first token that differs is predicted
    own = ids[start:][: min(seq_len, room - min(start, room // _LEAST_SHARE_OF_ROOM))]
    opening = _shortened(ids[:start], room - len(own))
    return ContinuedSample(opening + own, len(opening)), start + len(own) < len(ids)


def _shortened(opening: Sample, length: int) -> Sample:
    """Its middle goes: the template's marks stand at both ends."""
    if len(opening) <= length:
        return opening
    return opening[: length // 2] + opening[len(opening) - (length - length // 2) :]


def with_opening_of(sample: Sample, length: int) -> Sample:
    if (context := context_of(sample)) <= length:
        return sample
    return ContinuedSample(_shortened(sample[:context], length) + sample[context:], length)


def _repeats(samples: Sequence[Sample]) -> Iterator[bool]:
    """Whether an earlier sample has each one's opening. By its middle: it may begin with a date."""
    seen = set()
    for sample in samples:
        context = context_of(sample)
        middle = tuple(sample[max(0, context - 2 * _LONG_IF_CUT) : max(1, context - _LONG_IF_CUT)])
        yield bool(context) and middle in seen
        seen |= {middle} if context else set()


def for_calibration(samples: Sequence[Sample], seq_len: int) -> list[Sample]:
    """A very long opening is run whole only once, or it would multiply the cost."""
    length = _REPEATED_LENGTHS * max(seq_len, _LONG)
    pairs = list(zip(samples, _repeats(samples), strict=True))
    repeats = Counter(len(with_opening_of(x, length)) for x, is_repeat in pairs if is_repeat)

    def first(sample: Sample) -> Sample:
        """Rows that were cut are all of one length, and `repeated_tokens` goes by the length."""
        context, own = context_of(sample), len(sample) - context_of(sample)
        is_hidden = context and own > 2 and repeats[len(sample)] > repeats[len(sample) - 1]
        return ContinuedSample(sample[:-1], context) if is_hidden else sample

    return [with_opening_of(x, length) if is_repeat else first(x) for x, is_repeat in pairs]


def repeated_tokens(samples: Sequence[Sample]) -> dict[int, int]:
    """How many first tokens of a sample another has shown already, by the sample's length.

    A layer is told nothing else of a sample. Samples of one length get the least of their counts.
    """
    found: dict[int, int] = {}
    for sample, is_repeat in zip(samples, _repeats(samples), strict=True):
        count = context_of(sample) * is_repeat
        found[len(sample)] = min(count, found.get(len(sample), count))
    return found
