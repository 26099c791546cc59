"""What a run of the checkpoint needs, and what comes of it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from qconvert.calibration.image_samples import Processor
from qconvert.calibration.sample import Sample
from qconvert.calibration.tokens import Tokenizer
from qconvert.checkpoint.read import Checkpoint
from qconvert.checks.contents import Contents
from qconvert.checks.expected_outputs import ExpectedOutputs
from qconvert.findings import Finding
from qconvert.runtime.model import Machine
from qconvert.runtime.weights import Serving


@dataclass(frozen=True)
class ForwardContext:
    """`dtype` is the server's. `kinds` names each sample's. A vision model has a `processor`."""

    contents: Contents
    reference: Checkpoint | None
    serving: Serving
    dtype: str
    machine: Machine
    tokenizer: Tokenizer
    samples: Sequence[Sample]
    kinds: Sequence[str]
    processor: Processor | None = None


@dataclass
class Outcome:
    """`complete` is False if part of the checkpoint was not run as a server would run it."""

    findings: list[Finding] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)
    breakdown: dict[str, Any] = field(default_factory=dict)
    layers: list[dict[str, Any]] = field(default_factory=list)
    replies: list[dict[str, str]] = field(default_factory=list)
    answers: list[dict[str, Any]] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    expectation: ExpectedOutputs | None = None
    complete: bool = True

    @property
    def first_damaged(self) -> str | None:
        return next((x.where for x in self.findings if x.code.endswith("-damaged")), None)
