"""Judges a server's logprobs against ours, and against its own in other circumstances.

The measure is the gap: the mean absolute difference between two sets of logprobs of the same
tokens. docs/endpoint.md explains the limits.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean, pstdev

from qconvert import thresholds
from qconvert.checks.endpoint.api import Scores
from qconvert.checks.endpoint.probes import ALONE, Observed
from qconvert.formats.schemes import Scheme

Decode = Callable[[list[int]], str]


@dataclass(frozen=True)
class Difference:
    """`is_other` if it is no damage: the server predicts as well, but as another model."""

    text: str
    is_other: bool = False


def gap(first: Sequence[float], second: Sequence[float]) -> float:
    return fmean(abs(a - b) for a, b in zip(first, second, strict=True))


def rounding_noise(seen: Observed, kl: float | None, schemes: list[Scheme]) -> float:
    """The gap that quantizing opened, which bounds that between two sound runs."""
    known = [(x.logprobs, x.reference_logprobs) for x in seen.texts]
    if apart := [abs(a - b) for x, y in known if x and y for a, b in zip(x, y, strict=True)]:
        return fmean(apart)
    if kl is not None:
        return math.sqrt(2 * max(kl, 0))
    is_coarse = not schemes or any(x.weights.bits < 8 for x in schemes)
    return thresholds.NOISE_IN_4_BITS if is_coarse else thresholds.NOISE_IN_8_BITS


def gap_limit(noise: float) -> float:
    return thresholds.GAP_RATIO * noise + thresholds.GAP_FLOOR


def window_limit(noise: float) -> float:
    return thresholds.WINDOW_GAP_RATIO * noise + thresholds.WINDOW_GAP_FLOOR


def _pairs(seen: Observed, mode: str) -> Iterator[tuple[int, list[float], list[float]]]:
    """Each text's number, its logprobs from the server, and ours, or else the server's alone."""
    for number, scores in seen.scores.get(mode, {}).items():
        alone = seen.scores[ALONE].get(number) if mode != ALONE else None
        if expected := seen.texts[number].logprobs or (alone and alone.logprobs):
            yield number, scores.logprobs, expected


def _joined(seen: Observed, mode: str) -> tuple[list[float], list[float]]:
    rows = list(_pairs(seen, mode))
    return [x for row in rows for x in row[1]], [x for row in rows for x in row[2]]


def difference(seen: Observed, mode: str, noise: float, kl: float | None) -> Difference | None:
    theirs, ours = _joined(seen, mode)
    if len(ours) < thresholds.LEAST_SERVED_TOKENS:
        return None
    apart, losses = gap(theirs, ours), [b - a for a, b in zip(theirs, ours, strict=True)]
    loss = fmean(losses)
    doubt = thresholds.LOSS_STANDARD_ERRORS * pstdev(losses) / math.sqrt(len(losses))
    perplexities = f"perplexity {_perplexity(theirs):.4g} against {_perplexity(ours):.4g}"
    is_as_good = loss < thresholds.OTHER_MODEL_LOSS * apart
    is_skilled = fmean(ours) > thresholds.SKILLED_LOGPROB
    is_other = is_as_good and is_skilled and apart > thresholds.OTHER_MODEL_GAP
    windows = list(_windows(seen, mode, noise))
    if apart > gap_limit(noise):
        limit = f"where rounding explains {gap_limit(noise):.3g}"
        text = f"by {apart:.3g} nats a token, {limit} ({perplexities})"
        return Difference(text + _extent(windows), is_other)
    # Rounding moves logprobs both ways, but damage mostly down: that shows sooner.
    if loss > (noise**2 / 2 if kl is None else kl) + thresholds.LOSS_FLOOR + doubt:
        return Difference(f"and are worse by more than rounding explains ({perplexities})")
    if bad := [x for x in windows if x.gap > x.limit]:
        worst = max(bad, key=lambda x: x.gap / x.limit)
        place = f"from token {worst.start:,} of a text of {worst.length:,}"
        text = f"by {worst.gap:.3g} nats a token {place}, where rounding explains {worst.limit:.3g}"
        return Difference(text + _extent(windows))
    return None


@dataclass(frozen=True)
class _Window:
    start: int
    length: int  # of its text
    gap: float
    limit: float


def _windows(seen: Observed, mode: str, noise: float) -> Iterator[_Window]:
    size = thresholds.WINDOW_TOKENS
    for number, theirs, ours in _pairs(seen, mode):
        original = seen.texts[number].reference_logprobs
        for start in range(0, len(ours), size):
            start = max(0, min(start, len(ours) - size))  # so that the last is whole too
            part = slice(start, start + size)
            if len(ours[part]) >= thresholds.LEAST_SERVED_TOKENS:
                local = max(noise, gap(ours[part], original[part]) if original else 0)
                apart = gap(theirs[part], ours[part])
                yield _Window(start, len(ours) + 1, apart, window_limit(local))


def _extent(windows: Sequence[_Window]) -> str:
    bad = [x for x in windows if x.gap > x.limit]
    good = [x for x in windows if x.gap <= x.limit]
    if bad and good and min(x.length for x in bad) > (longest := max(x.length for x in good)):
        return f"; texts of up to {longest:,} tokens agree"
    if bad and good and (start := min(x.start for x in bad)) > max(x.start for x in good):
        return f"; the first {start:,} tokens of each text agree"
    return ""


def _perplexity(logprobs: Sequence[float]) -> float:
    return math.exp(min(-fmean(logprobs), 100))


def perplexity_alone(seen: Observed) -> float | None:
    logprobs = [x for scores in seen.scores.get(ALONE, {}).values() for x in scores.logprobs]
    return _perplexity(logprobs) if logprobs else None


def is_the_original(seen: Observed, noise: float) -> bool:
    """Far closer to the reference than the checkpoint can be."""
    pairs = [
        pair
        for number, scores in seen.scores.get(ALONE, {}).items()
        if (original := seen.texts[number].reference_logprobs)
        for pair in zip(scores.logprobs, original, strict=True)
    ]
    if len(pairs) < thresholds.LEAST_SERVED_TOKENS or noise < thresholds.GAP_FLOOR:
        return False
    return fmean(abs(a - b) for a, b in pairs) < thresholds.ORIGINAL_GAP * noise


def has_other_tokenizer(seen: Observed, decode: Decode) -> bool:
    """Only whole words count: servers spell spaces and parts of characters in their own ways."""
    same = [
        word == spelling.strip(" ▁Ġ")
        for number, scores in seen.scores.get(ALONE, {}).items()
        for token, spelling in zip(seen.texts[number].ids[1:], scores.spellings, strict=False)
        if spelling and (word := decode([token]).strip()).isalpha() and word.isascii()
    ]
    refusals = (x.error.said for x in seen.failures if x.error.kind == "refused")
    is_respelled = len(same) >= thresholds.LEAST_SERVED_TOKENS and fmean(same) < 0.5
    return is_respelled or any("vocab" in refusal.lower() for refusal in refusals)


def _hits(scores: Scores, tokens: Sequence[int] | None, decode: Decode) -> list[bool]:
    return [
        top == token if isinstance(top, int) else top.strip() == decode([token]).strip()
        for (top, _), token in zip(scores.top, tokens or [], strict=False)
    ]


def is_overconfident(seen: Observed, decode: Decode) -> bool:
    """A sound model, however weak, is right about as often as it expects to be."""
    alone = seen.scores.get(ALONE, {})
    hits = [x for n, scores in alone.items() for x in _hits(scores, seen.texts[n].ids[1:], decode)]
    expected = [math.exp(logprob) for scores in alone.values() for _, logprob in scores.top]
    if len(hits) < thresholds.LEAST_SERVED_TOKENS:
        return False
    return fmean(expected) > thresholds.HIT_RATIO * fmean(hits) + thresholds.HIT_FLOOR


def decoding_gap(seen: Observed, mode: str) -> float | None:
    """Between the logprobs of replies as they were written, and as read back as prompts."""
    rescored = seen.rescored.get(mode, {})
    written = [x for number in rescored for x in seen.replies[mode][number].logprobs]
    read = [x for logprobs in rescored.values() for x in logprobs]
    return gap(written, read) if len(read) >= thresholds.LEAST_SERVED_TOKENS else None


def measure(seen: Observed, noise: float, decode: Decode) -> dict[str, float]:
    alone = seen.scores.get(ALONE, {})
    if not alone:
        return {}
    metrics = {
        "tokens": sum(len(scores.logprobs) for scores in alone.values()),
        "longest": max(len(seen.texts[number].ids) for number in alone),
        "perplexity": _perplexity([x for scores in alone.values() for x in scores.logprobs]),
        "rounding_gap": noise,
        "gap_limit": gap_limit(noise),
    }
    theirs, ours = _joined(seen, ALONE)
    if ours:
        metrics |= {"gap": gap(theirs, ours), "checkpoint_perplexity": _perplexity(ours)}
    judged: list[tuple[bool, float]] = []
    for number, scores in alone.items():
        text = seen.texts[number]
        judged += zip(_hits(scores, text.top, decode), text.confidence or [], strict=False)
    if judged:
        metrics["top1_agreement"] = fmean(hit for hit, _ in judged)
    if confident := [hit for hit, confidence in judged if confidence >= thresholds.SURE_TOKEN]:
        metrics["confident_agreement"] = fmean(confident)
    between = [
        gap(scores.logprobs, alone[number].logprobs)
        for mode, by_text in seen.scores.items()
        for number, scores in by_text.items()
        if mode != ALONE and number in alone
    ]
    if between:
        metrics["batch_gap"] = max(between)
    if decoding := [x for mode in seen.rescored if (x := decoding_gap(seen, mode)) is not None]:
        metrics["decoding_gap"] = max(decoding)
    return metrics
