"""Whole forward passes over many samples."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from qconvert.calibration.sample import AudioSample, ImageSample, MediaSample, Sample
from qconvert.progress import progress
from qconvert.runtime.model import Model
from qconvert.runtime.scheduler import schedule

_POSITIONS_AT_ONCE = 128  # logits are the largest tensors of a pass


def count_steps(model: Model, samples: Sequence[Sample]) -> int:
    """One for each block that each sample meets."""
    in_tower = len(model.blocks) - len(model.decoder)
    with_media = sum(isinstance(sample, MediaSample) for sample in samples)
    return len(samples) * len(model.decoder) + with_media * in_tower


def scored_positions(sample: Sample) -> Iterator[tuple[Tensor, Tensor]]:
    """A few positions at a time, with the tokens that follow them."""
    tokens, positions = torch.tensor(sample), torch.arange(len(sample))
    if isinstance(sample, ImageSample):
        # No model learns to predict what follows within an image, or what leads into one.
        in_image = torch.tensor([*sample.is_image, False])
        positions = positions[~(in_image[:-1] | in_image[1:])]
    if isinstance(sample, AudioSample):
        positions = positions[sample.prompt - 1 :]
    for some in positions.split(_POSITIONS_AT_ONCE):
        yield some, tokens[some[some < len(sample) - 1] + 1]


def final_states(model: Model, samples: Sequence[Sample], label: str) -> Iterator[Tensor]:
    """Each sample's final hidden states, with one block's weights in memory at a time."""
    with progress(label, count_steps(model, samples)) as advance:
        for wave in model.waves(samples):
            with schedule([model.job(sample) for sample in wave]) as passes:
                for calls in passes:
                    model.run_block(calls).unload()
                    advance(len(calls))
            yield from passes.finish()
