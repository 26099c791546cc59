"""The half of `verify` that runs the model: sets the trial up, and reports its outcome."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from qconvert.calibration.processing import load_processor
from qconvert.calibration.rows import Row
from qconvert.calibration.tokens import has_tokenizer, load_tokenizer, samples_by_row
from qconvert.checkpoint.read import Checkpoint
from qconvert.checks.contents import Contents
from qconvert.checks.execution import choose_kernels
from qconvert.checks.expectation import Expectation
from qconvert.checks.fidelity import COPY_TOKENIZER, check_tokenizer
from qconvert.checks.forward import AnotherModel, run_checks
from qconvert.checks.trial import Trial
from qconvert.errors import QconvertError
from qconvert.findings import Finding
from qconvert.kernels.devices import describe_run, parse_devices
from qconvert.layout.families import has_vision
from qconvert.reports.report import Report
from qconvert.runtime.model import Machine
from qconvert.runtime.weights import CACHE_TYPES, Serving
from qconvert.targets.gpus import Target
from qconvert.verbs.reference import another_model


@dataclass(frozen=True)
class Request:
    target: Target | None
    rows: Sequence[Row]
    samples: int
    seq_len: int
    device: str
    require_native: bool
    trust_remote_code: bool


def run_trial(
    report: Report, contents: Contents, reference: Checkpoint | None, request: Request
) -> tuple[bool, Expectation | None]:
    """Fills in the report. Gives False if something was skipped that the user did not ask to
    skip, and what a server of the checkpoint must say.
    """
    assert report.dtype and report.kv_cache_dtype
    checkpoint = contents.checkpoint
    if not has_tokenizer(checkpoint):
        if reference and has_tokenizer(reference):
            message = "the checkpoint has no tokenizer, so a server cannot start"
            lost = Finding("file-missing", "error", "tokenizer.json", message, COPY_TOKENIZER)
            report.findings.append(lost)
        report.skipped.append("the forward pass: there is no tokenizer")
        return False, None
    tokenizer = load_tokenizer(checkpoint, request.trust_remote_code)
    if reference and has_tokenizer(reference):
        original = load_tokenizer(reference, request.trust_remote_code)
        report.findings += check_tokenizer(tokenizer, original, request.rows)
    is_visual = has_vision(checkpoint.config)
    processor = load_processor(checkpoint, request.trust_remote_code) if is_visual else None
    pairs = samples_by_row(
        request.rows, tokenizer, checkpoint, request.samples, request.seq_len, processor
    )
    samples, kinds = [sample for _, sample in pairs], [_kind(row) for row, _ in pairs]

    serving = Serving(request.target, report.tp, CACHE_TYPES.get(report.kv_cache_dtype))
    devices = parse_devices(request.device)
    kernels = choose_kernels(contents, serving, devices, getattr(torch, report.dtype))
    if request.require_native and not kernels.native:
        raise QconvertError(
            f"--require-native: the run would be {kernels.description}",
            "run without --require-native to see the findings",
        )
    machine = Machine(tuple(devices), kernels.linear, request.trust_remote_code)
    trial = Trial(
        contents, reference, serving, report.dtype, machine, tokenizer, samples, kinds, processor
    )
    try:
        outcome = run_checks(trial)
    except AnotherModel as error:
        raise another_model(str(report.reference), str(error)) from error
    report.execution = describe_run(devices, kernels.native, kernels.description)
    report.findings += [*kernels.findings, *outcome.findings]
    report.skipped += outcome.skipped
    report.metrics, report.layers, report.replies = outcome.metrics, outcome.layers, outcome.replies
    report.answers, report.breakdown = outcome.answers, outcome.breakdown
    return outcome.complete, getattr(outcome, "expectation", None)


def _kind(row: Row) -> str:
    return row.kind or ("images" if row.images else "chat" if row.messages else "text")
