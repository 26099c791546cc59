"""Whole forward passes over many samples."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from qconvert.progress import progress
from qconvert.runtime.block import Block
from qconvert.runtime.model import Model
from qconvert.runtime.walk import Call, walk


def run_block(block: Block, calls: Sequence[Call]) -> None:
    for call in calls:
        call.output = block.run(call)


def final_states(model: Model, samples: Sequence[list[int]], label: str) -> Iterator[Tensor]:
    """Each sample's final hidden states, with one block's weights in memory at a time."""
    with progress(label, len(samples) * len(model.blocks)) as advance:
        for wave in model.waves(samples):
            with walk([model.job(sample) for sample in wave]) as passes:
                for calls in passes:
                    block = model.blocks[calls[0].block]
                    run_block(block, calls)
                    block.unload()
                    advance(len(calls))
            yield from passes.finish()
