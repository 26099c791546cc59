"""Puts the probes to a server alone, in a batch, concurrently and with an image."""

import base64
import io
import math
import re
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import cycle, islice
from typing import Any, TypeVar

from qconvert import thresholds
from qconvert.calibration.image_probes import ImageProbe, image_probes
from qconvert.checks.endpoint import api
from qconvert.checks.endpoint.api import Endpoint, ImageReply, Reply, Scores
from qconvert.checks.endpoint.client import RequestError
from qconvert.checks.expected_outputs import ExpectedOutputs, Prompted, Scored
from qconvert.checks.replies import REPLY_TOKENS
from qconvert.progress import progress

ALONE, BATCH, CONCURRENT = MODES = ("alone", "in a batch", "concurrently")
WITH_IMAGE = "with an image"
LONG_PROMPT = "(the evaluation texts, joined)"
LONG_TOKENS = 1500

# The logits of a whole prompt take much of a server's memory.
_MOST_TEXTS = 9
_MOST_TOKENS = 4096
_THREADS = 8
SPARE_TOKENS = (
    6  # SGLang's longest prompt is 7 tokens short of its context (get_request_length_limits)
)
_IMAGE_REPLY_TOKENS = 12

T = TypeVar("T")


@dataclass(frozen=True)
class Failure:
    mode: str
    tokens: int  # of the longest prompt
    error: RequestError


@dataclass
class Observed:
    """By mode, then by the number of the text or prompt. What failed is absent."""

    texts: list[Scored]
    prompts: list[Prompted]
    scores: dict[str, dict[int, Scores]] = field(default_factory=dict)
    replies: dict[str, dict[int, Reply]] = field(default_factory=dict)
    rescored: dict[str, dict[int, list[float]]] = field(default_factory=dict)
    failures: list[Failure] = field(default_factory=list)

    @property
    def has_given_up(self) -> bool:
        """After these, every further request would cost a time-out or tell nothing."""
        return any(x.error.kind in ("slow", "gone", "denied", "redirected") for x in self.failures)

    def attempt(self, mode: str, tokens: int, ask: Callable[[], T]) -> T | None:
        if self.has_given_up:
            return None
        try:
            return ask()
        except RequestError as error:
            self.failures.append(Failure(mode, tokens, error))
            return None


def observe(endpoint: Endpoint, expectation: ExpectedOutputs) -> Observed:
    room = min(endpoint.max_length or _MOST_TOKENS, _MOST_TOKENS) - SPARE_TOKENS
    texts = [_cut(text, room - 1) for text in _chosen(expectation.scored)]
    prompts = [x for x in expectation.prompts if len(x.ids) + REPLY_TOKENS < room]
    if texts and room > 2 * REPLY_TOKENS:
        # Some kernels go wrong only on long prompts, so there is one however short the texts.
        tokens = cycle(token for text in texts for token in text.ids)
        length = min(LONG_TOKENS, room - REPLY_TOKENS - 1)
        prompts.append(Prompted(LONG_PROMPT, list(islice(tokens, length))))
    seen = Observed(texts, prompts)
    with progress("Asking the server", 2 * len(MODES)) as advance:
        for mode in MODES:
            if endpoint.dialect:
                ids = [text.ids for text in texts]
                seen.scores[mode] = ask_in(seen, mode, ids, partial(api.score, endpoint))
            advance(1)
            seen.replies[mode] = _generate(endpoint, seen, mode)
            advance(1)
        if endpoint.dialect:
            _rescore(endpoint, seen)
    return seen


def beside_expectation(seen: Observed, expectation: ExpectedOutputs) -> Observed:
    """The same answers, with what the files have been found to say to the same probes."""

    def known(text: Scored) -> Scored:
        length = len(text.ids)
        same = (x for x in expectation.scored if x.ids[:length] == text.ids)
        return _cut(next(same, text), length)

    replied = {tuple(prompt.ids): prompt for prompt in expectation.prompts}
    prompts = [replied.get(tuple(prompt.ids), prompt) for prompt in seen.prompts]
    return replace(seen, texts=list(map(known, seen.texts)), prompts=prompts)


def _chosen(texts: Sequence[Scored]) -> list[Scored]:
    usable = [text for text in texts if len(text.ids) > 1]
    first, rest = usable[: _MOST_TEXTS - 1], usable[_MOST_TEXTS - 1 :]
    return first + sorted(rest, key=lambda text: len(text.ids))[-1:]


def _cut(text: Scored, length: int) -> Scored:
    ids = list(text.ids[:length])

    def cut(values: list[T] | None) -> list[T] | None:
        return values[: len(ids) - 1] if values else None

    logprobs = cut(text.logprobs), cut(text.reference_logprobs)
    return Scored(ids, *logprobs, cut(text.top), cut(text.confidence))


def ask_in(
    seen: Observed,
    mode: str,
    prompts: Sequence[list[int]],
    ask: Callable[[Sequence[list[int]]], list[T]],
) -> dict[int, T]:
    def send(numbers: Sequence[int]) -> dict[int, T]:
        group = [prompts[number] for number in numbers]
        answers = seen.attempt(mode, max(map(len, group)), lambda: ask(group))
        return dict(zip(numbers, answers, strict=True)) if answers else {}

    numbers = list(range(len(prompts)))
    groups = [numbers] if mode == BATCH and numbers else [[number] for number in numbers]
    if mode == CONCURRENT:
        with ThreadPoolExecutor(_THREADS) as pool:
            parts = list(pool.map(send, groups))
    else:
        parts = [send(group) for group in groups]
    return {number: answer for part in parts for number, answer in part.items()}


def _generate(endpoint: Endpoint, seen: Observed, mode: str) -> dict[int, Reply]:
    def ask(prompts: Sequence[list[int]]) -> list[Reply]:
        try:
            return api.generate(endpoint, prompts, REPLY_TOKENS, logprobs=True)
        except RequestError as error:
            if error.kind == "not-finite":
                seen.failures.append(Failure(mode, max(map(len, prompts)), error))
            elif error.kind != "refused":
                raise
        # Without logprobs, the server gives what its users would see.
        return api.generate(endpoint, prompts, REPLY_TOKENS, logprobs=False)

    return ask_in(seen, mode, [prompt.ids for prompt in seen.prompts], ask)


def _rescore(endpoint: Endpoint, seen: Observed) -> None:
    """Writing a token and reading a prompt take different kernels: one can check the other."""
    known: dict[tuple[int, ...], list[Scores] | None] = {}
    for mode, replies in seen.replies.items():
        for number, reply in replies.items():
            if not reply.ids or len(reply.ids) != len(reply.logprobs):
                continue
            whole = [*seen.prompts[number].ids, *reply.ids]
            if tuple(whole) not in known:
                ask = partial(api.score, endpoint, [whole])
                known[tuple(whole)] = seen.attempt(ALONE, len(whole), ask)
            if scores := known[tuple(whole)]:
                seen.rescored.setdefault(mode, {})[number] = scores[0].logprobs[-len(reply.ids) :]


@dataclass(frozen=True)
class ImageAnswer:
    """`answer` is None if the reply names none of the probe's choices."""

    probe: str
    reply: str
    answer: str | None
    checkpoint_answer: str | None
    is_flipped: bool
    is_blank: bool


def show_images(endpoint: Endpoint, seen: Observed, zero: str) -> list[ImageAnswer]:
    """`zero` is the text of token 0."""
    results = []
    for probe in image_probes():
        reply = seen.attempt(WITH_IMAGE, 0, partial(_ask_about, endpoint, probe))
        if reply is None:
            continue
        is_blank = not reply.stopped and not reply.text.replace(zero, "").strip()
        answer = _answer(probe, reply)
        results.append(ImageAnswer(probe.name, reply.text, answer, None, False, is_blank))
    return results


def beside_answers(
    images: Sequence[ImageAnswer], answers: Sequence[Mapping[str, Any]]
) -> list[ImageAnswer]:
    """`answers` are the checkpoint's."""
    expected = {answer["probe"]: answer for answer in answers}
    right = {probe.name: probe.answer for probe in image_probes()} if images else {}

    def judged(image: ImageAnswer) -> ImageAnswer:
        ours = expected.get(image.probe, {})
        is_right = ours.get("answer") == right[image.probe]
        is_sure = is_right and ours["probability"] >= thresholds.CONFIDENT_ANSWER
        is_flipped = is_sure and image.answer != right[image.probe]
        return replace(image, checkpoint_answer=ours.get("answer"), is_flipped=is_flipped)

    return list(map(judged, images))


def _ask_about(endpoint: Endpoint, probe: ImageProbe) -> ImageReply:
    file = io.BytesIO()
    probe.row.images[0].open().save(file, "PNG")
    uri = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    ask = partial(api.chat, endpoint, uri, probe.row.messages[-1]["content"])
    try:
        return ask(probe.lead, _IMAGE_REPLY_TOKENS)
    except RequestError as error:
        if error.kind != "refused":
            raise
    return ask(None, 3 * _IMAGE_REPLY_TOKENS)  # not every chat template can go on with a reply


def _answer(probe: ImageProbe, reply: ImageReply) -> str | None:
    """The likeliest choice for the first token, as we judge the files; or else the first named."""
    for token, logprob in sorted(reply.first.items(), key=lambda item: -item[1]):
        start = token.strip().lower()
        fitting = [x for x in probe.choices if len(start) > 1 and x.startswith(start)]
        if len(fitting) == 1 and logprob > math.log(thresholds.SERVED_CHOICE_MASS):
            return fitting[0]
    named = re.search(rf"\b({'|'.join(probe.choices)})", reply.text.lower())
    return named[1] if named else None
