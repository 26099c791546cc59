"""Measures a model's activations, block by block."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from qconvert.calibration.bundled_images import calibration_image_rows
from qconvert.calibration.processing import load_processor
from qconvert.calibration.ranges import Ranges
from qconvert.calibration.rows import Row
from qconvert.calibration.sample import Sample
from qconvert.calibration.tokens import load_tokenizer, tokenize
from qconvert.checkpoint.read import Checkpoint
from qconvert.checkpoint.tensors import read_finite
from qconvert.errors import QconvertError
from qconvert.findings import Finding
from qconvert.layout.families import has_vision
from qconvert.layout.model import Layout
from qconvert.runtime.experts import Expert
from qconvert.runtime.model import Machine, Model
from qconvert.runtime.passes import final_states
from qconvert.runtime.weights import Weights
from qconvert.targets.dtypes import serving_dtype

ENOUGH_ROUTED_TOKENS = 256
_BORROWED_TOKENS = 4096  # evenly spaced; every token would cost a pass of each idle expert
_ROWS_PER_IMAGE = 4
_IMAGES = range(5, 31)  # at least one of each kind

Point = tuple[str, str]  # a module, and `input`, `q`, `k` or `v`


@dataclass(frozen=True)
class Data:
    """`is_bundled` is False for a user's rows."""

    rows: Sequence[Row]
    samples: int
    seq_len: int
    is_bundled: bool


@dataclass
class Calibration:
    """`samples` counts those that came from the rows."""

    ranges: Ranges = field(default_factory=Ranges)
    samples: int = 0
    findings: list[Finding] = field(default_factory=list)


def calibrate(
    weights: Weights, layout: Layout, points: Sequence[Point], data: Data, machine: Machine
) -> Calibration:
    """Refuses, rather than let a scale be written that saw no data."""
    source, result = weights.checkpoint, Calibration()
    samples = _samples(source, data, machine.trust_remote_code, result)
    dtype = getattr(torch, serving_dtype(source.config))
    model = Model(weights, dtype, machine, result.ranges)
    for fault in model.faults:
        raise QconvertError(f"{source.name}: {fault.message}", "download the model again")
    routed: dict[str, int] = {}
    with_scales = {module.rpartition(".")[0] for module, point in points if point == "input"}

    def top_up(expert: Expert, tokens: Tensor, count: int) -> None:
        if expert.name in with_scales:
            routed[expert.name] = routed.get(expert.name, 0) + count
            if routed[expert.name] < ENOUGH_ROUTED_TOKENS:
                expert(_widest_choice(tokens))

    model.visit_experts(top_up)
    label = f"Calibrating on {len(samples)} samples, {sum(map(len, samples)):,} tokens"
    deque(final_states(model, samples, label), maxlen=0)
    _check_ranges(source, layout, points, result.ranges, dtype)
    result.findings += _starved(routed)
    return result


def _samples(
    source: Checkpoint, data: Data, trust_remote_code: bool, result: Calibration
) -> list[Sample]:
    """Image tokens pass through the decoder, so a vision model's scales always see some."""
    tokenizer = load_tokenizer(source, trust_remote_code)
    processor = load_processor(source, trust_remote_code) if has_vision(source.config) else None
    samples = tokenize(data.rows, tokenizer, source, data.samples, data.seq_len, processor)
    result.samples = len(samples)
    if processor is None:
        return samples
    count = min(max(len(samples) // _ROWS_PER_IMAGE, _IMAGES[0]), _IMAGES[-1])
    images = calibration_image_rows(count)
    if any(row.images for row in data.rows):  # flat images have extremes that photographs lack
        images = images[:: _IMAGES[0]]
    elif not data.is_bundled:
        message = f"the calibration data has no images, so {count} bundled ones were added"
        fix = "to calibrate on your own, put images in --calibration"
        result.findings.append(
            Finding("calibration-images-added", "note", "--calibration", message, fix)
        )
    return samples + tokenize(images, tokenizer, source, count, data.seq_len, processor)


def _widest_choice(tokens: Tensor) -> Tensor:
    """Some of the tokens, among them the one with the largest value."""
    largest = tokens.abs().amax(1).argmax()
    return torch.cat([tokens[:: -(-len(tokens) // _BORROWED_TOKENS)], tokens[largest, None]])


def _check_ranges(
    source: Checkpoint, layout: Layout, points: Sequence[Point], ranges: Ranges, dtype: torch.dtype
) -> None:
    for module, point in points:
        if not ranges.saw(module, point):
            raise QconvertError(
                f"calibration never reached the {point} of {module}",
                f"pass --ignore {module}" if point == "input" else "pass --kv-cache none",
            )
        if not math.isfinite(ranges.largest(module, point)):
            read_finite(source, f"{layout.embeddings}.weight")  # the one tensor not checked so far
            raise QconvertError(
                f"the model overflows in {dtype}: the {point} of {module} is not finite",
                "if its config.json says float16, change that to bfloat16",
            )


def _starved(routed: dict[str, int]) -> Iterator[Finding]:
    for expert, count in routed.items():
        if count < ENOUGH_ROUTED_TOKENS:
            message = (
                f"{expert} was routed {count} calibration tokens, fewer than "
                f"{ENOUGH_ROUTED_TOKENS}, so its scales come from all the layer's tokens"
            )
            fix = "nothing; more --samples would reach more experts"
            yield Finding("expert-rarely-routed", "note", expert, message, fix)
