"""Degenerate replies. They count only where the reference's reply to the same prompt is sound."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Literal

from qconvert import rules, thresholds
from qconvert.findings import Finding

REPLY_TOKENS = 40
_REPEATED_TEXT = re.compile(r"(.{1,48}?)\1{3,}", re.S)

# How well the model predicts text: the reference if there is one, or else the checkpoint. At
# chance, it picks token 0 as readily as any other. A poor one that also loops has collapsed.
Skill = Literal["good", "poor", "chance"]

_FAULTS = {
    "reply-token-zero": 'is a run of token 0 ("!!!!" in many vocabularies)',
    "reply-loop": "repeats a few tokens without end",
    "reply-empty": "is empty",
}


def degeneration(reply: Sequence[int]) -> str | None:
    """The code of what is wrong with a reply, if anything is."""
    if any(x == 0 and len(list(run)) >= thresholds.ZERO_RUN for x, run in groupby(reply)):
        return "reply-token-zero"
    tail = reply[-thresholds.LOOP_TOKENS :]
    periods = range(1, thresholds.LOOP_PERIOD + 1)
    if len(reply) == REPLY_TOKENS and any(tail[period:] == tail[:-period] for period in periods):
        return "reply-loop"
    return None if reply else "reply-empty"


def _repeats_itself(reply: Sequence[int]) -> bool:
    length = thresholds.LOOP_PERIOD
    runs = [tuple(reply[at : at + length]) for at in range(len(reply) - length + 1)]
    return len(set(runs)) < len(runs)


def reads_as_degenerate(reply: str) -> bool:
    """For a reply of which only the text was kept."""
    repeated = max((len(x[0]) for x in _REPEATED_TEXT.finditer(reply)), default=0)
    return not reply.strip() or (repeated >= thresholds.LOOP_TOKENS and 2 * repeated > len(reply))


def check_reference(
    replies: Sequence[Sequence[int]], perplexity: float, vocabulary: int, skill: Skill
) -> Iterator[Finding]:
    """No fault of the checkpoint, which may be true to it. A small base model loops often too."""
    count = sum(degeneration(reply) is not None for reply in replies)
    is_looping = 2 * count > len(replies) and (skill != "good" or count == len(replies))
    if is_looping or perplexity > thresholds.DEGENERATE_FACTOR * vocabulary:
        message = (
            f"the original model itself is degenerate: its perplexity is {perplexity:.4g}, where "
            f"blind guessing gives {vocabulary}"
        )
        looping = f", and {count} of its {len(replies)} replies repeat a few tokens or are empty"
        message += looping if count else ""
        yield rules.finding("reference-degenerate", "reference", message)


def check_replies(
    prompts: Sequence[str],
    replies: Sequence[Sequence[int]],
    reference_replies: Sequence[Sequence[int]] | None,
    first_damaged: str | None,
    skill: Skill,
    kl: float | None = None,
) -> Iterator[Finding]:
    """`kl` was measured on inputs of the prompts' kind."""
    faults = {
        prompt: code
        for index, (prompt, reply) in enumerate(zip(prompts, replies, strict=True))
        if (code := degeneration(reply))
        and not (reference_replies and degeneration(reference_replies[index]))
    }
    # Greedy decoding of a sound model loops now and then; on most prompts it is a fault.
    is_widespread = 2 * len(faults) > len(prompts)
    # Rounding may tip a near tie in a user's only recording, or anywhere in an untrained model.
    # A small KL excuses no more than that: it is a mean, in which each reply's start is lost.
    may_be_ties = len(faults) <= thresholds.TIPPED_REPLIES or skill == "chance"
    if may_be_ties and kl is not None and kl < thresholds.SMALL_KL and not first_damaged:
        is_widespread = False
    # A small base model repeats whole sentences, and a little noise shortens them to a loop.
    is_prone = 2 * sum(map(_repeats_itself, reference_replies or ())) > len(prompts)
    for prompt, code in faults.items():
        message = f"the reply to {prompt!r} {_FAULTS[code]}"
        message += "; the reference's is sound" if reference_replies else ""
        message += f"; the first layer that goes wrong is {first_damaged}" if first_damaged else ""
        if code == "reply-token-zero":
            fails = is_widespread or skill != "chance"
        else:
            fails = is_widespread and (reference_replies is not None or skill == "poor")
            fails &= not (is_prone and code == "reply-loop")
        where = first_damaged or "generation"
        yield rules.finding(code, where, message, severity="error" if fails else "warning")
