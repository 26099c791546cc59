"""The image probes, through a server's chat route."""

import base64
import io
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from qconvert import thresholds
from qconvert.calibration.image_probes import ImageProbe, image_probes
from qconvert.checks.endpoint import api
from qconvert.checks.endpoint.api import Endpoint, ImageReply
from qconvert.checks.endpoint.client import RequestError
from qconvert.checks.endpoint.probes import Observed

WITH_IMAGE = "with an image"

_TOKENS = 12


@dataclass(frozen=True)
class ImageAnswer:
    """`answer` is None if the reply names none of the probe's choices."""

    probe: str
    reply: str
    answer: str | None
    checkpoint_answer: str | None
    is_flipped: bool
    is_blank: bool


def show_images(
    endpoint: Endpoint, seen: Observed, answers: Sequence[Mapping[str, Any]], zero: str
) -> list[ImageAnswer]:
    """`answers` are the checkpoint's, and `zero` is the text of token 0."""
    expected = {answer["probe"]: answer for answer in answers}
    results = []
    for probe in image_probes():
        reply = seen.attempt(WITH_IMAGE, 0, partial(_ask, endpoint, probe))
        if reply is None:
            continue
        ours, answer = expected.get(probe.name, {}), _answer(probe, reply)
        is_right = ours.get("answer") == probe.answer
        is_sure = is_right and ours["probability"] >= thresholds.CONFIDENT_ANSWER
        is_blank = not reply.stopped and not reply.text.replace(zero, "").strip()
        is_flipped = is_sure and answer != probe.answer
        results.append(
            ImageAnswer(probe.name, reply.text, answer, ours.get("answer"), is_flipped, is_blank)
        )
    return results


def _ask(endpoint: Endpoint, probe: ImageProbe) -> ImageReply:
    file = io.BytesIO()
    probe.row.images[0].open().save(file, "PNG")
    uri = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    ask = partial(api.chat, endpoint, uri, probe.row.messages[-1]["content"])
    try:
        return ask(probe.lead, _TOKENS)
    except RequestError as error:
        if error.kind != "refused":
            raise
    return ask(None, 3 * _TOKENS)  # not every chat template can go on with a reply


def _answer(probe: ImageProbe, reply: ImageReply) -> str | None:
    """The likeliest choice for the first token, as we judge the files; or else the first named."""
    for token, logprob in sorted(reply.first.items(), key=lambda item: -item[1]):
        start = token.strip().lower()
        fitting = [x for x in probe.choices if len(start) > 1 and x.startswith(start)]
        if len(fitting) == 1 and logprob > math.log(thresholds.SERVED_CHOICE_MASS):
            return fitting[0]
    named = re.search(rf"\b({'|'.join(probe.choices)})", reply.text.lower())
    return named[1] if named else None
