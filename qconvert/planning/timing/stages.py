"""The stages through which `quantize` takes a plan, in their order, and the work of each."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from qconvert.checkpoint.quantization.quantized_source import decoded_from
from qconvert.options import DEFAULT_SEQ_LEN, QuantizeOptions
from qconvert.planning.method import (
    ONE_WAVE_SAMPLES,
    PRICED_TOKENS,
    RARE_EXPERT_TOKENS,
    backward_tokens,
    varied_rows,
)
from qconvert.planning.plan import Plan
from qconvert.planning.timing import passes
from qconvert.planning.timing.counts import Counts, Device
from qconvert.planning.timing.passes import Shapes, Text
from qconvert.targets.fleet import architectures

_BUNDLED_TOKENS = 84 * DEFAULT_SEQ_LEN
_EVALUATION = Text(12, 3000)
_HELD_OUT, _USUAL_TRIALS = Text(19, 6000), 4
_TOKENS_FOR_A_RANGE, _KEY_NOISE_SAMPLES = 4096, 4

DEVICE, DISK = "device", "disk"


@dataclass(frozen=True)
class Stage:
    """Stages of one `kind` share a rate. Without one, those of the same `family` lend theirs.

    Its time is `told_by` the one `progress` that bears its `name`, by any that run in it, or by
    none. `counts` must be done block after block, and what is `spread` may overlap on workers.
    """

    name: str
    kind: str
    family: str
    counts: Counts
    spread: Counts = Counts()  # noqa: RUF009 (it is frozen)
    told_by: Literal["own", "any", "none"] = "own"


def planned_text(options: QuantizeOptions) -> Text:
    """The most that calibration may read."""
    tokens = options.num_samples * options.max_seq_len
    tokens = tokens if options.calibration else min(tokens, _BUNDLED_TOKENS)
    if options.distill and options.calibration:
        added, length = varied_rows(options.num_samples, options.max_seq_len)
        return Text(options.num_samples + added, tokens + added * length)
    return Text(options.num_samples, tokens)


def stages_of(plan: Plan, options: QuantizeOptions, text: Text, device: Device) -> list[Stage]:
    shapes, is_calibrated = passes.shapes_of(plan), plan.needs_calibration
    # The first of these that runs a model imports torch, so each case has its own fixed cost.
    start = "start, to calibrate" if is_calibrated else "start"
    stages = [_between("start", start, shapes.source_bytes * is_calibrated)]
    stages += _calibrated(plan, shapes, text, device) if is_calibrated else [_writing(plan, shapes)]
    stages += [_searching(plan, shapes, text, device)] if plan.kl_target else []
    uses = {"to verify": not options.no_verify, "to serve": options.serves, "warm": is_calibrated}
    check = ", ".join(["check", *(x for x in uses if uses[x])])
    stages.append(_between("check", check, shapes.output_bytes))
    if not options.no_verify:
        compared, beside = passes.comparing(shapes, _EVALUATION), passes.beside_comparing(shapes)
        judged = passes.judging(shapes, device) if plan.layout.generates else Counts()
        others = max(0, len(architectures(plan.deployment.fleet)) - 1)
        judged += (compared + beside + judged) * others
        stages.append(Stage("compare", "compare", DEVICE, compared, beside))
        stages.append(Stage("judge", "judge", DEVICE, judged, told_by="any"))
    return stages


def _between(name: str, kind: str, hashed_bytes: int) -> Stage:
    return Stage(name, kind, DISK, Counts(disk=hashed_bytes), told_by="none")


def _writing(plan: Plan, shapes: Shapes) -> Stage:
    in_torch = decoded_from(plan.source.unmerged) or plan.source.merge or plan.method.recipe
    counts = Counts(disk=shapes.source_bytes + shapes.output_bytes)
    return Stage("write", "write, in torch" if in_torch else "write", DISK, counts)


def _calibrated(plan: Plan, shapes: Shapes, text: Text, device: Device) -> Iterator[Stage]:
    """As `methods.calibrated` goes."""
    method = plan.method
    if plan.kv_scales and plan.deployment.may_keep_16_bit_kv:
        few = min(text.samples, _KEY_NOISE_SAMPLES)
        if plan.is_mixed or not method.rounds_alone:
            counts = passes.forward(shapes, Text(few, text.tokens * few // max(1, text.samples)))
            yield Stage("keys", "keys", DEVICE, passes.loading(shapes) + counts)
    tokens = min(text.tokens, backward_tokens(text.tokens))
    if plan.is_mixed:
        is_whole = method.name == "refine" or plan.budget
        priced = passes.rounding(shapes) * (len(plan.budget.schemes) if plan.budget else 2)
        some = tokens if is_whole else min(tokens, PRICED_TOKENS)
        yield from _backward("mix", plan, shapes, some, priced, device)
    if method.name == "refine":
        yield from _backward(
            "study", plan, shapes, tokens, passes.sensitivities(shapes, tokens), device
        )
        yield _refining(plan, shapes, text, tokens, device)
        return
    if method.holds_model:
        names = " ".join(x.modifier for x in method.recipe.steps) if method.recipe else method.name
        yield Stage("load", "load", "load", passes.loading(shapes))
        yield Stage("llmcompressor", names, names, passes.by_llmcompressor(shapes, text, names))
    if plan.calibrated_points:
        has_inputs = any(x.calibrates_inputs for x in set(plan.schemes.values()))
        rare = passes.rare_experts(shapes, text, _TOKENS_FOR_A_RANGE) * has_inputs
        counts = passes.loading(shapes) + passes.forward(shapes, text) + rare
        yield Stage("calibrate", "calibrate", DEVICE, counts)
    if not method.holds_model:
        yield _writing(plan, shapes)


def _searching(plan: Plan, shapes: Shapes, text: Text, device: Device) -> Stage:
    """The weights in 8 bits, the reference's pass, and the trials."""
    counts = passes.loading(shapes) + passes.forward(shapes, _HELD_OUT)
    counts += passes.head(shapes, _HELD_OUT.tokens) * 2 + Counts(disk=2 * shapes.output_bytes)
    counts *= 1 + _USUAL_TRIALS * max(1, len(architectures(plan.deployment.fleet)))
    if plan.method.name == "refine" and plan.scheme.is_sub_byte:
        again = _refining(
            plan, shapes, text, min(text.tokens, backward_tokens(text.tokens)), device
        )
        counts += again.counts + again.spread
    return Stage("search", "search", DEVICE, counts, told_by="any")


def _backward(
    name: str, plan: Plan, shapes: Shapes, tokens: int, summaries: Counts, device: Device
) -> Iterator[Stage]:
    kept = Counts(moved=2, disk=2) * (shapes.layers * tokens * shapes.hidden)
    forward = passes.loading(shapes) + passes.forward(shapes, passes.pieces(tokens), True)
    yield Stage(f"{name} forward", "forward", DEVICE, forward + passes.head(shapes, tokens) * 2)
    schemes = set(plan.schemes.values())
    is_searched = any(x.format.gains_from_smoothing and x.inputs for x in schemes)
    if is_smoothed := plan.method.balances and is_searched:
        summaries += passes.smoothing(shapes)
    counts = passes.going_back(shapes, tokens, device) + kept
    yield Stage(name, name + ", smoothed" * is_smoothed, DEVICE, counts, summaries)


def _refining(plan: Plan, shapes: Shapes, text: Text, backward: int, device: Device) -> Stage:
    """It takes one wave of samples."""
    paused = 6 * (1 + bool(plan.layout.experts)) * shapes.hidden * text.tokens
    room = device.wave_bytes * plan.method.wave_share
    share = min(1, ONE_WAVE_SAMPLES / max(1, text.samples), room / max(1, paused))
    text = Text(max(1, round(text.samples * share)), round(text.tokens * share))
    counts = passes.loading(shapes) + passes.forward(shapes, text) + passes.hessians(shapes, text)
    counts += passes.rare_experts(shapes, text, RARE_EXPERT_TOKENS)
    kind = "refine" + ", searching scales" * any(x.group for x in shapes.matrices)
    solving = passes.solving(shapes, backward, device)
    if plan.method.distills:  # each block waits for the one before
        counts += passes.distilling(shapes, text) + solving
        return Stage("refine", f"{kind}, distilled", DEVICE, counts)
    return Stage("refine", kind, DEVICE, counts, solving)
