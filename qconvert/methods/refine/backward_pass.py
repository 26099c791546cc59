"""The first pass of `refine`: goes back through the model, to measure each layer's sensitivity."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from qconvert import rules
from qconvert.calibration.sample import MediaSample, Sample
from qconvert.calibration.shared_prefix import with_opening_of
from qconvert.checkpoint.tensors import read_finite
from qconvert.findings import Finding
from qconvert.methods.calibrate import MethodContext
from qconvert.methods.refine.cache_folds import CacheRecorder, cache_fold
from qconvert.methods.refine.fold_check import FoldCheck
from qconvert.methods.refine.fold_sites import FoldSite
from qconvert.methods.refine.folds import Fold, Folds, storable
from qconvert.methods.refine.gradient_stats import GradientRecorder, GradientStats
from qconvert.methods.refine.saved_state import ResumePoint, SavedState
from qconvert.methods.refine.smoothing import Search, balance, searched
from qconvert.models import roles
from qconvert.models.layout import Linear
from qconvert.planning.method import (
    BACKWARD_LENGTH,
    EXPERT_TOKENS_AT_ONCE,
    PRICED_TOKENS,
    backward_tokens,
    takes_turns,
)
from qconvert.planning.plan import Plan
from qconvert.runtime.block import Block
from qconvert.runtime.gradients import BackwardProgress, backward
from qconvert.runtime.linear import linears_in
from qconvert.runtime.memory import batch_bytes
from qconvert.runtime.model import Machine, Model
from qconvert.runtime.scheduler import Call
from qconvert.runtime.spread.workers import pipeline
from qconvert.runtime.weights import Weights

_IMAGES = 2
_ROOM_OF_A_GPU = 4  # times a CPU's tokens at once: each batch reads all the experts twice
_OPENING = 64  # tokens of a long opening, so that the pieces hold what differs between rows
_GOLDEN_RATIO = (1 + 5**0.5) / 2  # its multiples fall in step with no period

# Given a block's statistics by fused name, and its folds. It may run on a worker.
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
    plan, samples = context.plan, context.samples
    saved = SavedState(context.work.shared_notes / name)
    resume = saved.resume_point()
    wanted = backward_tokens(sum(map(len, samples)))
    wanted = wanted if plan.method.name == "refine" or plan.budget else PRICED_TOKENS
    has_tower = any(map(plan.layout.is_multimodal, plan.schemes))
    samples = _backward_samples(samples, has_tower, wanted, plan.layout.generates)
    if not resume.is_finished:
        _run(replace(context, samples=samples), name, saved, resume, summarize)
        saved.save_resume_point(resume := replace(saved.resume_point(), is_finished=True))
    result = BackwardPass(saved, resume.blocks, sum(map(len, samples)), resume.runs)
    for block in result.blocks:
        folds, findings = saved.folds(block, plan.layout)
        result.folds.add(*folds)
        result.findings += findings
    return result


def _run(
    context: MethodContext, name: str, saved: SavedState, resume: ResumePoint, summarize: Summarizer
) -> None:
    samples, machine = context.samples, context.machine

    def keep(result: _Studied, point: BackwardProgress) -> None:
        if result.folds or result.findings:
            saved.save_folds(point.blocks[-1], result.folds, result.findings)
        saved.save_summary(point.blocks[-1], result.summary)
        saved.save_resume_point(ResumePoint(**vars(point)))

    label = f"Measuring sensitivity on {sum(map(len, samples)):,} tokens"
    room = machine.room * (1 if machine.devices[0].type == "cpu" else _ROOM_OF_A_GPU)
    with pipeline(partial(_Study, context.plan, summarize), machine) as work:
        at_once = int(EXPERT_TOKENS_AT_ONCE * room)
        backward(work, samples, context.work.scratch, label, keep, at_once, resume, name)


@dataclass(frozen=True)
class _Studied:
    folds: list[Fold]
    findings: list[Finding]
    summary: dict[str, Tensor]


class _Study:
    """It is `Traced`."""

    def __init__(self, plan: Plan, summarize: Summarizer, machine: Machine) -> None:
        self._plan, self._summarize = plan, summarize
        self._recorder, self._tried = GradientRecorder(plan.layout), Folds()
        weights = Weights(plan.source, fold=self._tried.apply)
        self.model = Model(weights, torch.float32, machine)
        for linear in linears_in(self.model.network):
            linear.on_gradient = self._recorder
        self._cached = CacheRecorder(plan.turned_kinds)
        for tap in self.model.attention_taps:
            tap.observe = self._cached

    def after_block(self, block: Block, call: Call, verdicts: dict[str, bool]) -> Iterator[Any]:
        plan, sites = self._plan, []
        check = FoldCheck(plan.layout, self._tried, block, call, dict(verdicts))
        if plan.method.balances and any(_gains(plan, x) for x in check.linears):
            sites = list(check.sites())
        paired = list(check.paired_sites(partial(_may_turn, plan)))
        yield check.verdicts
        stats, cached, own = self._recorder.take(), self._cached.take(), Folds()
        findings = [_skipped(x.name) for x, exact in sites if not exact and _gains(plan, x)]
        exact = [site for _, family in sites for site in family]
        folds = _folds(plan, exact, stats, block.device, self.model.room)
        folds += filter(None, (cache_fold(site, cached) for site in paired))
        if folds and not check.holds(folds):
            folds, findings = [], [*findings, _skipped(block.name)]
        own.add(*folds)
        summary = {key: x.cpu() for key, x in self._summarize(stats, own).items()}
        yield _Studied(folds, findings, summary)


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


def _may_turn(plan: Plan, site: FoldSite) -> bool:
    """Where o is smoothed, the factors of the values are spoken for."""
    if site.kind == "values" and _gains(plan, site.readers[0]):
        return False
    schemes = map(plan.schemes.get, site.modules)
    return bool(plan.turned_kinds) and all(x and takes_turns(x) for x in schemes)


def _folds(
    plan: Plan,
    sites: Sequence[FoldSite],
    stats: dict[str, GradientStats],
    device: torch.device,
    room: float,
) -> list[Fold]:
    found = filter(None, (_fold(plan, site, stats, device) for site in sites))
    folds = searched(found, batch_bytes(device, room))
    return [replace(x, factors=storable(x.site, x.factors, plan.source)) for x in folds]


def _skipped(where: str) -> Finding:
    message = f"balancing the channels of {where} would change the model, so they are as they were"
    return rules.finding("balance-skipped", where, message)


def _fold(
    plan: Plan, site: FoldSite, stats: dict[str, GradientStats], device: torch.device
) -> Fold | Search | None:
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
    return balance(site, scheme, own, read, partial(_prior_energy, plan, site, device), written)


def _weight(plan: Plan, device: torch.device, stats: GradientStats) -> Tensor:
    parts = [read_finite(plan.source, f"{linear.name}.weight") for linear in stats.linears]
    return torch.cat(parts).to(device)


def _prior_energy(plan: Plan, site: FoldSite, device: torch.device) -> Tensor:
    """The squared size of what makes each channel: a norm's weight, v's row, or gate's by up's."""
    if site.kind == "norm":
        weight = read_finite(plan.source, f"{site.writer}.weight").to(device, torch.float32)
        return (weight + site.offset).square()
    sizes: list[Tensor] = []
    for module in [x.name for x in site.moved] or [str(site.writer)]:
        weight = read_finite(plan.source, f"{module}.weight").to(device)
        rows = torch.linalg.vector_norm(weight, dim=1, dtype=torch.float32).square()
        sizes += rows.split(site.channels) if site.moved else [rows[-site.channels :]]
    return torch.stack(sizes).prod(0)
