"""Whole forward passes over many samples."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from qconvert.calibration.sample import ImageSample, Sample
from qconvert.progress import progress
from qconvert.runtime.block import Block
from qconvert.runtime.model import Model
from qconvert.runtime.walk import Call, walk


def run_block(block: Block, calls: Sequence[Call]) -> None:
    for call, output in zip(calls, block.run(calls), strict=True):
        call.output = output


def count_steps(model: Model, samples: Sequence[Sample]) -> int:
    """One for each block that each sample meets."""
    in_tower = sum(block.in_tower for block in model.blocks)
    with_images = sum(isinstance(sample, ImageSample) for sample in samples)
    return len(samples) * (len(model.blocks) - in_tower) + with_images * in_tower


def final_states(model: Model, samples: Sequence[Sample], label: str) -> Iterator[Tensor]:
    """Each sample's final hidden states, with one block's weights in memory at a time."""
    with progress(label, count_steps(model, samples)) as advance:
        for wave in model.waves(samples):
            with walk([model.job(sample) for sample in wave]) as passes:
                for calls in passes:
                    block = model.blocks[calls[0].block]
                    run_block(block, calls)
                    block.unload()
                    advance(len(calls))
            yield from passes.finish()
