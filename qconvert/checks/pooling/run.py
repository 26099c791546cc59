"""Runs a pooling model beside its reference, and judges its layers and its outputs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from qconvert import rules, thresholds
from qconvert.calibration.sample import ImageSample
from qconvert.checks.expected_outputs import ExpectedOutputs
from qconvert.checks.forward import quality
from qconvert.checks.forward.cases import Case, evaluation_cases
from qconvert.checks.forward.comparison import Comparison
from qconvert.checks.forward.context import ForwardContext
from qconvert.checks.forward.fp16_headroom import check_headroom, fp16_headroom
from qconvert.checks.forward.reference_cache import sample_digest
from qconvert.checks.forward.reference_run import ReferenceRun
from qconvert.checks.forward.rig import rig_for
from qconvert.checks.forward.run import find_damage, stop_at
from qconvert.checks.forward.shares import compare
from qconvert.checks.pooling import metrics
from qconvert.findings import Finding
from qconvert.models.layout import POOLED, Layout
from qconvert.reports.pooling import grade_of, seen
from qconvert.runtime.pooling import Pooler
from qconvert.servers.interface import server_of


@dataclass
class _Comparison(Comparison):
    outputs: dict[Case, metrics.Outputs] = field(default_factory=dict)

    @property
    def tables(self) -> list[dict[Case, Any]]:
        return [self.outputs]

    def _score(self, case: Case, final: Tensor, reference_final: Tensor | None) -> bool:
        theirs = final if reference_final is None else reference_final
        self.outputs[case] = metrics.Outputs(case.sample, final.cpu(), theirs.cpu())
        return bool(final.isfinite().all())


def run_pooling_checks(
    context: ForwardContext, run: ReferenceRun | None
) -> tuple[bool, ExpectedOutputs | None]:
    """Fills in the report. Gives False if a quantized part of the checkpoint was not run, and
    what a server of the checkpoint must give.
    """
    report, contents, layout = context.report, context.contents, context.contents.layout
    cases = evaluation_cases(context.samples)
    if cases[-1].has_media:  # so that the tower's blocks are compared too
        cases[-1] = replace(cases[-1], is_blamed=True)
    with rig_for(context, run) as rig:
        subject, reference, peaks = rig.subject, rig.reference, rig.peaks
        comparison, measured = compare(rig, _Comparison, cases)
        if reference:
            find_damage(context, rig, comparison, measured)
    if comparison.non_finite:
        fault = quality.non_finite(comparison.non_finite, context.dtype)
        return stop_at([fault], report, "the comparison of outputs: they are not finite")

    outputs, headroom = [comparison.outputs[case] for case in cases], fp16_headroom(peaks)
    report.metrics = {"tokens": sum(map(len, context.samples)), "samples": len(cases)}
    report.metrics |= {"fp16_headroom": min(headroom.values())} if headroom else {}
    refuses_fp16 = server_of(contents.server).refuses_float16(contents.checkpoint.config)
    report.findings += check_headroom(headroom, not refuses_fp16)
    if reference:
        found, rows = metrics.measure(outputs, layout.task, contents.checkpoint.config)
        report.metrics |= found
        report.breakdown["samples"] = rows
        report.findings += _check_loss(context, comparison)
    else:
        report.findings += check_alone(outputs)
    assert subject.pooler
    report.skipped += _heads_not_run(layout, subject.pooler, reference is not None)
    has_images = any(isinstance(x, ImageSample) for x in context.samples)
    idle = [
        x for x in layout.stacks.values() if x.is_tower and not (has_images and x is layout.tower)
    ]
    for tower in idle:
        compared = "; its weights were compared with the reference's" * bool(reference)
        report.skipped.append(f"running the tower {tower.prefix}: only text was tried{compared}")
    expected = ExpectedOutputs(cosine=report.metrics.get("cosine_mean"))
    if layout.task == "embed" and not subject.pooler.not_run:
        texts = (x for x in outputs if not isinstance(x.sample, ImageSample))
        expected.vectors = {tuple(x.sample): x.ours.flatten().tolist() for x in texts}
    return not any(layout.stack_of(module) in idle for module in contents.schemes), expected


def _check_loss(context: ForwardContext, comparison: Comparison) -> Iterator[Finding]:
    report, damaged = context.report, context.first_damaged
    fix = quality.remedy(context.contents, context.serving, {}, comparison.stages)
    if metrics.has_collapsed(report.metrics):
        message = f"the outputs have little to do with the reference's: {seen(report.metrics)}"
        fix = rules.table()["layer-damaged"].fix if damaged else fix
        yield rules.finding("output-collapse", damaged or POOLED, message, fix)
    elif grade_of(report.metrics) == "large" and not damaged:
        message = f"the checkpoint is not broken, but loses much: {seen(report.metrics)}"
        yield rules.finding("loss-large", POOLED, message, fix)


def check_alone(outputs: Sequence[metrics.Outputs]) -> Iterator[Finding]:
    """With no reference, all that shows is an output that does not depend on the input."""
    rows = torch.cat([x.ours for x in outputs])
    inputs = len({sample_digest(x.sample) for x in outputs})
    if inputs >= thresholds.LEAST_POOLED_INPUTS and (rows == rows[0]).all():
        message = f"all {inputs} inputs get the very same output"
        fix = "pass --reference to find the layer at fault"
        yield rules.finding("output-collapse", POOLED, message, fix)


def _heads_not_run(layout: Layout, pooler: Pooler, is_compared: bool) -> Iterator[str]:
    """A stored matrix without a place is a head that only vLLM's class has, as in reward models."""
    outer = (x for x in layout.other_matrices if not (layout.stack_of(x) or "lm_head" in x))
    unplaced = [x for x in outer if not layout.naming.place(f"{x}.weight")]
    is_spare = layout.task != "token_embed"  # such as the head that it was pretrained with
    parts = {
        "transformers has no class with that head": [] if is_spare else unplaced,
        "qconvert unpickles nothing, and runs only the usual kinds of step": [
            step.folder for step in pooler.not_run
        ],
    }
    for why, names in parts.items():
        if names:
            compared = "; the files were compared with the reference's" * is_compared
            yield f"running {', '.join(names[:4])}: {why}, so figures are from before it{compared}"
