"""The projector, MTP layers and embeddings against the reference's. No stage shows them well."""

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
from qconvert.models.names import block_of
from qconvert.runtime.weights import Weights

_ROWS_AT_ONCE = 2048


def check_projector(
    contents: Contents, weights: Weights, reference: Checkpoint
) -> Iterator[Finding]:
    """What lies around a tower's blocks, and those blocks that no run judges: an audio tower's."""
    layout = contents.layout
    originals = contents.layout.naming.by_neutral(filter(layout.is_multimodal, reference.specs))
    settled = set(smoothed_blocks(contents, reference))
    for stored in filter(layout.is_multimodal, contents.checkpoint.specs):
        name = stored.removesuffix("_packed")
        module, _, suffix = name.rpartition(".")
        original = originals.get(contents.layout.naming.neutral(name))
        block = block_of(name) if layout.stack_of(name) else None
        if not original or (block and (block in settled or not layout.in_copied_tower(name))):
            continue
        served = weights.linear(module) if suffix == "weight" else None
        found = decode(served.shares[0]) if served else read_tensor(contents.checkpoint, name)
        expected = read_tensor(reference, original).float()
        size, off = expected.norm() + thresholds.TINY_NORM, distance(found.float(), expected)
        # A tool may add Gemma's 1 to a norm in 16 bits, and take it off again.
        slack = thresholds.BF16_STEP * expected.numel() ** 0.5 if module.endswith("norm") else 0
        allowed = thresholds.QUANTIZED_ERROR if served else thresholds.CAST_ERROR
        if off > allowed * size + slack:
            message = f"{name} is {off / size:.0%} off the reference's"
            fix = "run `qconvert repair` with --reference and --restore-vision"
            yield rules.finding("layer-damaged", module, message, fix)
            settled |= {block} if block else set()


def smoothed_blocks(contents: Contents, reference: Checkpoint) -> Iterator[str]:
    """Those of an audio tower that another tool quantized after moving scales into their norms."""
    layout, ours = contents.layout, contents.checkpoint
    blocks = {block_of(x) for x in contents.schemes if layout.in_copied_tower(x)}
    originals = (
        layout.naming.by_neutral(filter(layout.is_multimodal, reference.specs)) if blocks else {}
    )
    for name in (x for x in ours.specs if x.endswith("norm.weight") and block_of(x) in blocks):
        if original := originals.get(layout.naming.neutral(name)):
            found, expected = (
                read_tensor(ours, name).float(),
                read_tensor(reference, original).float(),
            )
            if distance(found, expected) > thresholds.CAST_ERROR * expected.norm():
                yield block_of(name)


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
            error = distance(found, expected) / (expected.norm() + thresholds.TINY_NORM)
            is_far = error > thresholds.QUANTIZED_ERROR
            # A stacked gate and up that is padded cannot be cut back at its end.
            is_comparable = "gate_up" not in name or ours.specs[name] == reference.specs[name]
            fault = "is not the reference's" if is_far and is_comparable else None
        elif ".experts." in name and is_split == name.endswith(".weight"):
            fault = "is missing"
        if fault:
            message = f"{name} {fault}: plain decoding works, but speculation with MTP will not"
            yield rules.finding("mtp-damaged", name, message)


def distance(found: Tensor, expected: Tensor) -> float:
    """`found` may be padded."""
    if found.ndim != expected.ndim or any(map(int.__lt__, found.shape, expected.shape)):
        return math.inf
    return (found[tuple(map(slice, expected.shape))] - expected).norm().item()


def check_embeddings(contents: Contents, reference: Checkpoint) -> Iterator[Finding]:
    """Every row, since a run reads only a few."""
    layout, name = contents.layout, contents.layout.embedding_tensor
    originals = layout.naming.by_neutral(x for x in reference.specs if ".experts." not in x)
    original = originals[layout.naming.neutral(name)]
    if message := wrong_rows((contents.checkpoint, name), (reference, original)):
        yield rules.finding("layer-damaged", layout.embeddings, message)


def wrong_rows(*sides: tuple[Checkpoint, str]) -> str | None:
    """Says which differ in a table, ours first. Few rows are in memory at a time."""
    count, wrong = min(x.specs[name].shape[0] for x, name in sides), []
    for ids in torch.arange(count).split(_ROWS_AT_ONCE):
        ours, theirs = (read_rows(*side, ids).float() for side in sides)
        allowed = thresholds.CAST_ERROR * theirs.norm(dim=1) + thresholds.TINY_NORM
        wrong += ids[(ours - theirs).norm(dim=1) > allowed].tolist()
    what = f"{len(wrong)} rows of {sides[0][1]} are not the reference's"
    return f"{what}, first row {wrong[0]}" if wrong else None
