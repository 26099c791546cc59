"""What a sound server of a checkpoint must say. A field is None where the model was not run."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Scored:
    """An evaluation text. Entry i of each list is about the token that follows `ids[: i + 1]`."""

    ids: list[int]
    logprobs: list[float] | None = None  # the checkpoint's, of ids[1:], by our own arithmetic
    reference_logprobs: list[float] | None = None
    top: list[int] | None = None  # the checkpoint's likeliest next token at each position
    confidence: list[float] | None = None  # its probability


@dataclass(frozen=True)
class Prompted:
    text: str
    ids: list[int]
    reply: list[int] | None = None  # the checkpoint's greedy reply


@dataclass
class ExpectedOutputs:
    scored: list[Scored] = field(default_factory=list)
    prompts: list[Prompted] = field(default_factory=list)
    answers: list[dict[str, Any]] = field(default_factory=list)  # to the image probes
    decode: Callable[[list[int]], str] = str
    kl: float | None = None  # the checkpoint's mean KL, a measure of its rounding noise
    vectors: dict[tuple[int, ...], list[float]] = field(default_factory=dict)  # an embedder's
    cosine: float | None = None  # their mean cosine to the reference's
