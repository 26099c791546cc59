"""Tensors that every method copies, and that no stage shows well, against the reference's."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from qconvert import rules, thresholds
from qconvert.checkpoint.read import Checkpoint
from qconvert.checkpoint.tensors import read_rows, read_tensor
from qconvert.checks.contents import Contents
from qconvert.findings import Finding
from qconvert.formats.schemes import FLOAT_DTYPES
from qconvert.formats.weight import decode
from qconvert.runtime.weights import Weights

# They steer routing, or what linear attention forgets.
_CORRECTION = "e_score_correction_bias"
_STEERING = (_CORRECTION, ".A_log", ".dt_bias", ".conv1d.weight", ".sinks")

_ROWS_AT_ONCE = 2048


def check_steering(contents: Contents, reference: Checkpoint) -> Iterator[Finding]:
    ours = contents.checkpoint
    originals = contents.layout.naming.by_neutral(
        x for x in reference.specs if x.endswith(_STEERING)
    )
    for name in ours.specs:
        original = (
            originals.get(contents.layout.naming.neutral(name))
            if name.endswith(_STEERING)
            else None
        )
        if not original or contents.layout.is_speculative(name):
            continue
        found, expected = read_tensor(ours, name), read_tensor(reference, original)
        if name.endswith(_CORRECTION):
            # Only differences between experts count. They may be so much smaller than the values
            # that a cast to 16 bits erases them.
            spread = expected.float() - expected.float().mean()
        else:
            spread = expected = expected.to(found.dtype).float()
        error = _distance(found.float(), expected.float()) / (spread.norm() + thresholds.TINY_NORM)
        if not error <= thresholds.CAST_ERROR:  # it may be NaN
            message = f"{name} is {error:.0%} off the reference's"
            if (now := ours.specs[name].dtype) != (before := reference.specs[original].dtype):
                message += f": it is {now}, and {before} there"
            fix = "run `qconvert repair` with --reference, which restores it"
            yield rules.finding("weight-damaged", name, message, fix)


def check_projector(
    contents: Contents, weights: Weights, reference: Checkpoint
) -> Iterator[Finding]:
    """What lies around a tower's blocks."""
    layout = contents.layout
    originals = contents.layout.naming.by_neutral(filter(layout.is_multimodal, reference.specs))
    for stored in filter(layout.is_multimodal, contents.checkpoint.specs):
        name = stored.removesuffix("_packed")
        module, _, suffix = name.rpartition(".")
        original = originals.get(contents.layout.naming.neutral(name))
        if not original or layout.stack_of(name):
            continue
        served = weights.linear(module) if suffix == "weight" else None
        found = decode(served.shares[0]) if served else read_tensor(contents.checkpoint, name)
        expected = read_tensor(reference, original).float()
        size, distance = expected.norm() + thresholds.TINY_NORM, _distance(found.float(), expected)
        # A tool may add Gemma's 1 to a norm in 16 bits, and take it off again.
        slack = thresholds.BF16_STEP * expected.numel() ** 0.5 if module.endswith("norm") else 0
        allowed = thresholds.QUANTIZED_ERROR if served else thresholds.CAST_ERROR
        if distance > allowed * size + slack:
            message = f"{name} is {distance / size:.0%} off the reference's"
            fix = "run `qconvert repair` with --reference and --restore-vision"
            yield rules.finding("layer-damaged", module, message, fix)


def check_mtp(contents: Contents, reference: Checkpoint) -> Iterator[Finding]:
    """They are never run. Those that are lost altogether have a finding of their own."""
    ours, is_speculative = contents.checkpoint, contents.layout.is_speculative
    stored = set(filter(is_speculative, ours.specs))
    is_split = any(".experts.0." in name for name in stored)
    for name in filter(is_speculative, reference.specs if stored else ()):
        module, fault = name.rpartition(".")[0], None
        if module in contents.schemes or reference.specs[name].dtype not in FLOAT_DTYPES:
            continue
        if name in stored:
            found, expected = (read_tensor(x, name).float() for x in (ours, reference))
            error = _distance(found, expected) / (expected.norm() + thresholds.TINY_NORM)
            is_far = error > thresholds.QUANTIZED_ERROR
            # A stacked gate and up that is padded cannot be cut back at its end.
            is_comparable = "gate_up" not in name or ours.specs[name] == reference.specs[name]
            fault = "is not the reference's" if is_far and is_comparable else None
        elif ".experts." in name and is_split == name.endswith(".weight"):
            fault = "is missing"
        if fault:
            message = f"{name} {fault}: plain decoding works, but speculation with MTP will not"
            yield rules.finding("mtp-damaged", name, message)


def _distance(found: Tensor, expected: Tensor) -> float:
    """`found` may be padded."""
    if found.ndim != expected.ndim or any(map(int.__lt__, found.shape, expected.shape)):
        return math.inf
    return (found[tuple(map(slice, expected.shape))] - expected).norm().item()


def check_embeddings(contents: Contents, reference: Checkpoint) -> Iterator[Finding]:
    """Every row, since a run reads only a few."""
    module, name = contents.layout.embeddings, contents.layout.embedding_tensor
    originals = contents.layout.naming.by_neutral(
        x for x in reference.specs if ".experts." not in x
    )
    sides, wrong = (
        ((contents.checkpoint, name), (reference, originals[contents.layout.naming.neutral(name)])),
        [],
    )
    for ids in torch.arange(contents.checkpoint.specs[name].shape[0]).split(_ROWS_AT_ONCE):
        ours, theirs = (read_rows(*side, ids).float() for side in sides)
        allowed = thresholds.CAST_ERROR * theirs.norm(dim=1) + thresholds.TINY_NORM
        wrong += ids[(ours - theirs).norm(dim=1) > allowed].tolist()
    if wrong:
        message = f"{len(wrong)} rows of {name} are not the reference's, first row {wrong[0]}"
        yield rules.finding("layer-damaged", module, message)
