"""The first pass of `refine`: goes back through the model, to measure each layer's sensitivity."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from qconvert import rules
from qconvert.calibration.sample import MediaSample, Sample
from qconvert.calibration.shared_prefix import with_opening_of
from qconvert.checkpoint.tensors import read_finite
from qconvert.findings import Finding
from qconvert.methods.calibrate import MethodContext
from qconvert.methods.refine.fold_check import FoldCheck, outputs_of
from qconvert.methods.refine.fold_sites import FoldSite
from qconvert.methods.refine.folds import Fold, Folds, storable
from qconvert.methods.refine.gradient_stats import GradientRecorder, GradientStats
from qconvert.methods.refine.saved_state import ResumePoint, SavedState
from qconvert.methods.refine.smoothing import balance
from qconvert.models import roles
from qconvert.models.layout import Linear
from qconvert.planning.method import (
    BACKWARD_LENGTH,
    EXPERT_TOKENS_AT_ONCE,
    PRICED_TOKENS,
    backward_tokens,
)
from qconvert.planning.plan import Plan
from qconvert.runtime.block import Block
from qconvert.runtime.gradients import backward
from qconvert.runtime.linear import linears_in
from qconvert.runtime.model import Model
from qconvert.runtime.scheduler import Call
from qconvert.runtime.weights import Weights

_IMAGES = 2
_OPENING = 64  # tokens of a long opening, so that the pieces hold what differs between rows
_GOLDEN_RATIO = (1 + 5**0.5) / 2  # its multiples fall in step with no period

# Given a block's statistics by fused name, and folds with its own among them. Its result is saved.
Summarizer = Callable[[dict[str, GradientStats], Folds], dict[str, Tensor]]


@dataclass
class BackwardPass:
    """`blocks` are in the order in which they were passed, each on `tokens` tokens.

    `runs` says how often the model runs each of the decoder's.
    """

    saved: SavedState
    blocks: list[str]
    tokens: int
    runs: dict[str, int]
    folds: Folds = field(default_factory=Folds)
    findings: list[Finding] = field(default_factory=list)


def run_backward_pass(context: MethodContext, name: str, summarize: Summarizer) -> BackwardPass:
    """Goes on from the saved state called `name`. Only a method that balances gets folds."""
    plan, samples, saved = context.plan, context.samples, SavedState(context.work.notes / name)
    resume = saved.resume_point()
    wanted = backward_tokens(sum(map(len, samples)))
    wanted = wanted if plan.method.name == "refine" or plan.budget else PRICED_TOKENS
    has_tower = any(map(plan.layout.is_multimodal, plan.schemes))
    samples = _backward_samples(samples, has_tower, wanted, plan.layout.generates)
    if not resume.is_finished:
        _run(replace(context, samples=samples), saved, resume, summarize)
        saved.save_resume_point(replace(resume, is_finished=True))
    result = BackwardPass(saved, resume.blocks, sum(map(len, samples)), resume.runs)
    for block in result.blocks:
        folds, findings = saved.folds(block, plan.layout)
        result.folds.add(*folds)
        result.findings += findings
    return result


def _run(
    context: MethodContext, saved: SavedState, resume: ResumePoint, summarize: Summarizer
) -> None:
    plan, samples, machine = context.plan, context.samples, context.machine
    recorder = GradientRecorder(plan.layout)
    check = FoldCheck(plan.source, plan.layout, resume.verdicts)
    model = Model(Weights(plan.source, check.folds.read), torch.float32, machine)
    for linear in linears_in(model.network):
        linear.on_gradient = recorder

    def after_block(block: Block, call: Call) -> None:
        stats, own = recorder.take(), Folds()
        linears = plan.layout.by_block.get(block.name, [])
        if plan.method.balances and any(_gains(plan, x) for x in linears):
            folds, findings = _folds(plan, check, block, call, stats)
            saved.save_folds(block.name, folds, findings)
            own.add(*folds)
        saved.save_summary(block.name, summarize(stats, own))
        saved.save_resume_point(resume)

    label = f"Measuring sensitivity on {sum(map(len, samples)):,} tokens"
    at_once = int(EXPERT_TOKENS_AT_ONCE * machine.room)
    backward(model, samples, context.work.scratch, label, after_block, at_once, resume)


def _backward_samples(
    samples: Sequence[Sample], has_tower: bool, wanted: int, may_cut: bool = True
) -> list[Sample]:
    """A pooling model's output depends on both ends of a sample, so its samples stay whole."""
    images: list[Sample] = [x for x in samples if isinstance(x, MediaSample)]
    texts = [with_opening_of(x, _OPENING) for x in samples if not isinstance(x, MediaSample)]
    pieces = [x[at : at + BACKWARD_LENGTH] for x in texts for at in _starts(len(x))]
    texts = _spread(pieces if may_cut else texts)
    chosen = images[: _IMAGES if has_tower else 1]
    count = 0
    for sample in [*texts, *images[len(chosen) :]]:
        if count >= wanted:
            break
        chosen.append(sample)
        count += len(sample)
    return chosen


def _starts(length: int) -> range:
    """A short last piece would be mostly tokens without context."""
    return range(0, max(1, length - BACKWARD_LENGTH // 2), BACKWARD_LENGTH)


def _spread(samples: Sequence[Sample]) -> list[Sample]:
    """So ordered that the first few cover all: users sort their rows, or take kinds in turn."""
    by_place = sorted(range(len(samples)), key=lambda at: at * _GOLDEN_RATIO % 1)
    return [samples[at] for at in by_place]


def _gains(plan: Plan, linear: Linear) -> bool:
    return linear.name in plan.schemes and plan.schemes[linear.name].format.gains_from_smoothing


def _folds(
    plan: Plan, check: FoldCheck, block: Block, call: Call, stats: dict[str, GradientStats]
) -> tuple[list[Fold], list[Finding]]:
    expected, findings = outputs_of(block, call), []
    folds: list[Fold] = []
    for reader, sites in check.sites(block, plan.layout.by_block[block.name], call, expected):
        if not sites and _gains(plan, reader):
            findings.append(_skipped(reader.name))
        folds += filter(None, (_fold(plan, site, stats, block.device) for site in sites))
    if folds and not check.holds(block, call, expected, folds):
        return [], [*findings, _skipped(block.name)]
    return folds, findings


def _skipped(where: str) -> Finding:
    message = f"balancing the channels of {where} would change the model, so they are as they were"
    return rules.finding("balance-skipped", where, message)


def _fold(
    plan: Plan, site: FoldSite, stats: dict[str, GradientStats], device: torch.device
) -> Fold | None:
    """A router must follow its norm. Any other linear that stays in 16 bits stays as it is."""
    linears = filter(None, map(plan.layout.linears.get, site.modules))
    if any(x.name not in plan.schemes and x.role.group != roles.GATES for x in linears):
        return None
    gaining = [x for x in site.readers if _gains(plan, x) and x.fused_name in stats]
    if not gaining:
        return None
    own = [stats[name] for name in dict.fromkeys(x.fused_name for x in gaining)]
    read = partial(_weight, plan, device)
    scheme, writer = plan.schemes[gaining[0].name], plan.layout.linears.get(str(site.writer))
    shares_scale = writer and _gains(plan, writer) and plan.schemes[writer.name].per_tensor
    written = stats.get(writer.fused_name) if writer and shares_scale else None
    fold = balance(site, scheme, own, read, _prior_energy(plan, site), written)
    return fold and Fold(site, storable(site, fold.factors, plan.source), fold.order)


def _weight(plan: Plan, device: torch.device, stats: GradientStats) -> Tensor:
    parts = [read_finite(plan.source, f"{linear.name}.weight") for linear in stats.linears]
    return torch.cat(parts).to(device)


def _prior_energy(plan: Plan, site: FoldSite) -> Tensor:
    """The squared size of what makes each channel: a norm's weight, v's row, or gate's by up's."""
    if site.kind == "norm":
        return (read_finite(plan.source, f"{site.writer}.weight").float() + site.offset).square()
    sizes: list[Tensor] = []
    for module in [x.name for x in site.moved] or [str(site.writer)]:
        weight = read_finite(plan.source, f"{module}.weight")
        rows = torch.linalg.vector_norm(weight, dim=1, dtype=torch.float32).square()
        sizes += rows.split(site.channels) if site.moved else [rows[-site.channels :]]
    return torch.stack(sizes).prod(0)
