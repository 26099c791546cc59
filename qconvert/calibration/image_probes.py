"""Images with a one-word answer, scored at a single position. None is used for calibration."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from qconvert.calibration import drawings
from qconvert.calibration.chat import Tokenizer
from qconvert.calibration.data.images import Picture
from qconvert.calibration.data.rows import Row, image_row
from qconvert.calibration.image_samples import Processor, image_sample
from qconvert.calibration.sample import ImageSample
from qconvert.checkpoint.read import Checkpoint
from qconvert.errors import QconvertError

_SIZE = (224, 224)  # whole patches of 14, 16, 28 and 32 pixels


@dataclass(frozen=True)
class ImageProbe:
    """After `lead`, the reply's next word should be `answer`, which is one of `choices`."""

    name: str
    row: Row
    lead: str
    choices: tuple[str, ...]
    answer: str


# Each: the question, the lead, and choices with different initials, for tokenizers that spell them.
_Question = tuple[str, str, tuple[str, ...]]
_COLOUR = (
    "What color is this image? Answer in one word.",
    "The color is",
    ("red", "green", "blue", "yellow", "white", "purple", "orange"),
)
_SHAPE = (
    "What shape is in this image?",
    "The shape in the image is a",
    ("circle", "square", "triangle", "heart"),
)
_WORD = (
    "Read the word in this image. What does it refer to?",
    "The word refers to",  # after "the word is", models open a quotation
    ("house", "water", "music", "garden"),
)


def image_probes() -> list[ImageProbe]:
    """Four flat colours, which upset an 8-bit KV cache most, then a shape and a word."""
    flats = [
        _probe(f"flat {colour}", partial(drawings.flat, _SIZE, colour), _COLOUR, colour)
        for colour in ("red", "green", "blue", "yellow")
    ]
    circle = partial(drawings.shapes, _SIZE, "circle", 1, "black", "white")
    word = partial(drawings.lettering, _SIZE, "water", "black", "white")
    return [
        *flats,
        _probe("black circle", circle, _SHAPE, "circle"),
        _probe("written word", word, _WORD, "water"),
    ]


def probe_sample(probe: ImageProbe, processor: Processor, checkpoint: Checkpoint) -> ImageSample:
    """The prompt whose next token is one of `choice_tokens`."""
    lead, _ = _lead_and_choices(probe, processor.tokenizer)
    return image_sample(probe.row, processor, checkpoint, 0, open_reply=True, lead=lead)


def choice_tokens(probe: ImageProbe, tokenizer: Tokenizer) -> list[int]:
    """The token by which each choice would continue `probe_sample`. They all differ."""
    return _lead_and_choices(probe, tokenizer)[1]


def _probe(name: str, draw: Callable[[], Any], question: _Question, answer: str) -> ImageProbe:
    text, lead, choices = question
    row = image_row(Picture(f"the probe {name!r}", draw), text)
    return ImageProbe(name, row, lead, choices, answer)


def _lead_and_choices(probe: ImageProbe, tokenizer: Tokenizer) -> tuple[str, list[int]]:
    encode = partial(tokenizer.encode, add_special_tokens=False)
    replies = [encode(f"{probe.lead} {choice}") for choice in probe.choices]
    # Where a space is a token of its own, every choice starts with it: it joins the prompt.
    for lead in (probe.lead, f"{probe.lead} "):
        start = encode(lead)
        at = len(start)
        tokens = [reply[at] for reply in replies if reply[:at] == start and reply[at:]]
        if len(set(tokens)) == len(replies):
            return lead, tokens
    raise QconvertError(
        f"the tokenizer does not tell the words {', '.join(probe.choices)} apart",
        "use the tokenizer that belongs to this model",
    )
