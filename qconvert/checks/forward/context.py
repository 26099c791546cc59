"""What a run of the checkpoint needs, and the report that it fills in."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from qconvert.calibration.image_samples import Processor
from qconvert.calibration.sample import Sample
from qconvert.calibration.tokens import Tokenizer
from qconvert.checks.contents import Contents
from qconvert.findings import Finding
from qconvert.reports.report import Report
from qconvert.runtime.model import Machine
from qconvert.runtime.weights import Serving

_DAMAGE = ("layer-damaged", "weight-damaged", "mtp-damaged")


class Placed(NamedTuple):
    """How one process computes: a report's `execution`, and what its self-test found."""

    execution: dict[str, Any]
    findings: tuple[Finding, ...]


@dataclass(frozen=True)
class ForwardContext:
    """`dtype` is the server's. `kinds` names each sample's. A vision model has a `processor`.

    On a worker, `place` gives a machine its kernels. `ran` gets an entry for each result of one.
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
    place: Callable[[Machine], tuple[Machine, Placed]]
    ran: list[Placed]
    transcripts: Sequence[Sample] = ()

    @property
    def first_damaged(self) -> str | None:
        return next((x.where for x in self.report.findings if x.code in _DAMAGE), None)
