"""What a comparison runs: the evaluation samples, and probes judged at their last token."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from qconvert.calibration.data.sources import finished_exchanges
from qconvert.calibration.image_probes import image_probes, probe_sample
from qconvert.calibration.image_samples import Processor
from qconvert.calibration.sample import MediaSample, Sample, context_of
from qconvert.calibration.tokens import Tokenizer, finished_reply_tokens
from qconvert.checkpoint.read import Checkpoint

BLAME_TOKENS = 512  # the first samples, up to this many tokens, also measure each block alone
_LONGEST_BLAMED = 4096  # a longer one is not worth its memory, unless it is the first
TRACED_TOKENS = 384  # of the first samples, on which the loss is traced to its causes
_TRACED_WITH_OPENINGS = 2048  # each cause runs them again

Use = Literal["evaluation", "image probe", "ending"]


@dataclass(frozen=True, eq=False)
class Case:
    sample: Sample
    use: Use
    is_blamed: bool = False
    is_traced: bool = False

    @property
    def has_media(self) -> bool:
        return isinstance(self.sample, MediaSample)


def in_order(cases: Sequence[Case]) -> list[Case]:
    """That in which they are run: the blamed come first."""
    return sorted(cases, key=lambda case: not case.is_blamed)


def evaluation_cases(samples: Sequence[Sample]) -> list[Case]:
    cases, start, counted = [], 0, 0
    for sample in samples:
        is_blamed = start < BLAME_TOKENS and (start == 0 or len(sample) <= _LONGEST_BLAMED)
        # After a long opening, the first sample alone may have only a few tokens that count.
        is_needed = counted < TRACED_TOKENS and start + len(sample) <= _TRACED_WITH_OPENINGS
        cases.append(Case(sample, "evaluation", is_blamed, is_blamed or is_needed))
        start += len(sample)
        counted += len(sample) - context_of(sample)
    return cases


def make_cases(
    samples: Sequence[Sample],
    tokenizer: Tokenizer,
    processor: Processor | None,
    checkpoint: Checkpoint,
) -> list[Case]:
    cases = evaluation_cases(samples)
    cases += [Case(finished_reply_tokens(row, tokenizer), "ending") for row in finished_exchanges()]
    probes = image_probes() if processor else []
    # The last probe is not flat, so its patches differ from each other.
    return cases + [
        Case(probe_sample(probe, processor, checkpoint), "image probe", probe is probes[-1])
        for probe in probes
    ]
