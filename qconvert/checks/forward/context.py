"""What a run of the checkpoint needs, and the report that it fills in."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from qconvert.calibration.image_samples import Processor
from qconvert.calibration.sample import Sample
from qconvert.calibration.tokens import Tokenizer
from qconvert.checks.contents import Contents
from qconvert.reports.report import Report
from qconvert.runtime.model import Machine, Model
from qconvert.runtime.weights import Serving, stored_weights

_DAMAGE = ("layer-damaged", "weight-damaged", "mtp-damaged")


@dataclass(frozen=True)
class ForwardContext:
    """`dtype` is the server's. `kinds` names each sample's. A vision model has a `processor`.

    `transcripts` are the reference's replies to the samples with audio.
    """

    report: Report
    contents: Contents
    serving: Serving
    dtype: str
    machine: Machine
    tokenizer: Tokenizer
    samples: Sequence[Sample]
    kinds: Sequence[str]
    processor: Processor | None
    transcripts: Sequence[Sample] = ()

    @property
    def first_damaged(self) -> str | None:
        return next((x.where for x in self.report.findings if x.code in _DAMAGE), None)

    def served_with(self, **changes: Any) -> Model:
        """The checkpoint, with these changes to `serving`."""
        contents, serving = self.contents, replace(self.serving, **changes)
        weights = stored_weights(contents.checkpoint, contents.layout, contents.schemes, serving)
        return Model(weights, getattr(torch, self.dtype), self.machine)
