"""Measures a model's activations, block by block."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import itemgetter

import torch
from torch import Tensor

from qconvert import rules
from qconvert.calibration.bundled_images import calibration_image_rows
from qconvert.calibration.data.rows import Row
from qconvert.calibration.data_summary import account
from qconvert.calibration.image_samples import load_processor, processor_for
from qconvert.calibration.key_noise import KeyNoise
from qconvert.calibration.pooling_samples import pooling_processor, pooling_samples
from qconvert.calibration.ranges import Ranges
from qconvert.calibration.sample import AudioSample, MediaSample, Sample
from qconvert.calibration.shared_prefix import for_calibration, repeated_tokens
from qconvert.calibration.tokens import load_tokenizer, take_samples
from qconvert.checkpoint.output.work import Work
from qconvert.checkpoint.read import Checkpoint
from qconvert.checkpoint.tensors import read_finite
from qconvert.errors import BadSource
from qconvert.findings import Finding
from qconvert.formats.schemes import Scheme
from qconvert.methods.block_hook import BlockHook, HookedPass
from qconvert.methods.meter import ENOUGH_ROUTED_TOKENS, Meter, Point, Seen, Step
from qconvert.models.layout import Layout, Linear
from qconvert.models.sections import has_vision
from qconvert.planning.method import ONE_WAVE_BYTES, ONE_WAVE_SAMPLES
from qconvert.planning.plan import Plan
from qconvert.progress import progress, say
from qconvert.runtime.model import Machine, Model
from qconvert.runtime.passes import count_steps
from qconvert.runtime.scheduler import Call, schedule
from qconvert.runtime.spread.workers import Pipeline, pipeline
from qconvert.runtime.transcription import with_replies
from qconvert.runtime.weights import Weights
from qconvert.servers.vllm.architectures.runner import is_pooling
from qconvert.servers.vllm.dtypes import serving_dtype
from qconvert.servers.vllm.loader import read_layout

_ROWS_PER_IMAGE = 4
_IMAGES = range(5, 31)  # at least one of each kind


@dataclass(frozen=True)
class Data:
    """`is_bundled` is False for a user's rows."""

    rows: Sequence[Row]
    samples: int
    seq_len: int
    is_bundled: bool


@dataclass
class Calibration:
    """`samples` counts those that came from the rows."""

    ranges: Ranges = field(default_factory=Ranges)
    key_noise: KeyNoise = field(default_factory=KeyNoise)
    samples: int = 0
    findings: list[Finding] = field(default_factory=list)


@dataclass
class MethodContext:
    """What a method works with. `plan` changes as the cache and the mix are chosen."""

    plan: Plan
    samples: Sequence[Sample]
    machine: Machine
    work: Work
    result: Calibration


def calibrate(
    weights: Weights, layout: Layout, points: Sequence[Point], data: Data, machine: Machine
) -> Calibration:
    result = Calibration()
    samples = calibration_samples(weights, data, machine, result)
    measure(weights, layout, points, samples, machine, result)
    return result


def calibrated_scales(plan: Plan, ranges: Ranges) -> dict[str, Tensor]:
    """The planned tensors that come from `ranges`."""
    scale = ranges.head_scales if plan.method.has_scales_per_head else ranges.kv_scale
    scales = {name: scale(*point) for name, point in plan.kv_scales.items()}
    return scales | input_scales(plan.schemes, plan.layout.linears.values(), ranges)


def input_scales(
    schemes: Mapping[str, Scheme], linears: Iterable[Linear], ranges: Ranges
) -> dict[str, Tensor]:
    """By name. `linears` hold whole fused matrices, and all of a layer's experts or none."""
    found: dict[str, Tensor] = {}
    for modules in sharing_inputs(schemes, linears):
        for suffix, value in ranges.input_scales(schemes[modules[0]], *modules).items():
            found |= {f"{module}.{suffix}": value for module in modules}
    return found


def sharing_inputs(schemes: Mapping[str, Scheme], linears: Iterable[Linear]) -> list[list[str]]:
    """A server keeps one input scale for a fused matrix, and one static scale for all experts."""
    groups = defaultdict(list)
    for x in linears:
        if (scheme := schemes.get(x.name)) and scheme.calibrates_inputs:
            is_of_layer = scheme.static_inputs and x.expert is not None
            groups[(x.unit, x.role.split) if is_of_layer else (x.fused_name,)].append(x.name)
    return list(groups.values())


def check_runnable(source: Checkpoint, trust_remote_code: bool) -> None:
    load_tokenizer(source, trust_remote_code)
    if has_vision(source.config) and not is_pooling(source):
        load_processor(source, trust_remote_code)
    machine = Machine((torch.device("cpu"),), trust_remote_code=trust_remote_code)
    Model(Weights(source), torch.float32, machine)


def measure(
    weights: Weights,
    layout: Layout,
    points: Sequence[Point],
    samples: Sequence[Sample],
    machine: Machine,
    result: Calibration,
    hook: BlockHook | None = None,
    stage: str = "calibrate",
) -> None:
    """Adds to `result`. Refuses, rather than let a scale be written that saw no data."""
    experts = {module.rpartition(".")[0] for module, point in points if point == "input"}
    rounder = hook.rounder if hook else None
    with pipeline(partial(Meter, weights, experts, rounder), machine) as steps:
        meter, model = steps.state, steps.state.model
        meter.seen = Seen(result.ranges, result.key_noise)
        check = partial(_check_ranges, weights.checkpoint, layout, result.ranges, meter.dtype)
        samples = _one_wave(model, samples, hook.method.wave_share, result) if hook else samples
        run: Callable[[Sequence[Call], Callable[..., None]], None] = partial(_run_block, steps)
        if hook:
            run = HookedPass(steps, hook, points, check, repeated_tokens(samples)).run_block
        size = f"{len(samples)} samples, {sum(map(len, samples)):,} tokens"
        verb = "Distilling" if hook and hook.method.distills else "Refining"
        label = f"{verb if hook else 'Calibrating'} on {size}"
        with progress(label, count_steps(model, samples), "refine" if hook else stage) as advance:
            for wave in [samples] if hook else model.waves(samples):
                with schedule([model.job(sample) for sample in wave]) as passes:
                    for calls in passes:
                        run(calls, partial(advance, len(calls)))
                    steps.finish()
    check(points)
    for expert, count in meter.seen.routed.items():
        if count < ENOUGH_ROUTED_TOKENS:
            message = (
                f"{expert} was routed {count} calibration tokens, fewer than "
                f"{ENOUGH_ROUTED_TOKENS}, so it is also shown others of the layer's tokens"
            )
            result.findings.append(rules.finding("expert-rarely-routed", expert, message))


def _run_block(steps: Pipeline[Meter], calls: Sequence[Call], done: Callable[[], None]) -> None:
    """The samples meet at a block's experts, so those of such a block stay together."""
    meter = steps.state
    block = meter.model.blocks[calls[0].block]
    step = Step(meter.routed_in(block))
    for seen in steps.run_in_shares(Meter.run, calls, step, may_split=not block.experts):
        meter.seen.add(seen)
    done()


def _one_wave(
    model: Model, samples: Sequence[Sample], share: float, result: Calibration
) -> Sequence[Sample]:
    """As many as memory holds at once, with their share of the images and the audio."""
    kinds = [[x for x in samples if isinstance(x, MediaSample) == has] for has in (True, False)]
    wave = model.waves(interleaved(*kinds), ONE_WAVE_BYTES, ONE_WAVE_SAMPLES, share)[0]
    if len(wave) < len(samples):
        is_count = len(wave) == ONE_WAVE_SAMPLES
        why = "which is its limit" if is_count else "as many as memory holds at once"
        message = f"refine used {len(wave)} of the {len(samples)} samples, {why}"
        message += ", once the GPU had run out of memory" * (model.room < 1)
        fix = "nothing" if is_count else None
        result.samples = min(result.samples, len(wave))
        result.findings.append(rules.finding("calibration-cut", "--samples", message, fix))
    return wave


def interleaved(*kinds: Sequence[Sample]) -> list[Sample]:
    """So that the first few, however many, have their share of each kind."""
    places = [(at / len(kind), x) for kind in kinds for at, x in enumerate(kind)]
    return [sample for _, sample in sorted(places, key=itemgetter(0))]


def calibration_samples(
    weights: Weights, data: Data, machine: Machine, result: Calibration
) -> list[Sample]:
    """Image tokens pass through the decoder, so a vision model's scales always see some."""
    source, trusted = weights.checkpoint, machine.trust_remote_code
    tokenizer = load_tokenizer(source, trusted)
    if (layout := read_layout(source)).generates:
        processor = processor_for(source, data.rows, trusted)
        take = partial(take_samples, tokenizer=tokenizer, checkpoint=source)
    else:
        processor = pooling_processor(source, layout, trusted)
        take = partial(pooling_samples, tokenizer=tokenizer, checkpoint=source, layout=layout)
    take = partial(take, seq_len=data.seq_len, processor=processor)
    taken = take(data.rows, count=data.samples)
    say(account("Calibration data", taken))
    samples = for_calibration([x.sample for x in taken], data.seq_len)
    if any(isinstance(x, AudioSample) for x in samples):
        dtype = getattr(torch, serving_dtype(source.config))
        samples = with_replies(Model(weights, dtype, machine), samples)
    result.samples = len(samples)
    if processor is None or (layout.generates and not has_vision(source.config)):
        return samples
    count = min(max(len(samples) // _ROWS_PER_IMAGE, _IMAGES[0]), _IMAGES[-1])
    images = calibration_image_rows(count)
    if any(row.images for row in data.rows):  # flat images have extremes that photographs lack
        images = images[:: _IMAGES[0]]
    elif not data.is_bundled:
        message = f"the calibration data has no images, so {count} bundled ones were added"
        result.findings.append(rules.finding("calibration-images-added", "--calibration", message))
    return samples + [x.sample for x in take(images, count=count)]


def _check_ranges(
    source: Checkpoint, layout: Layout, ranges: Ranges, dtype: torch.dtype, points: Sequence[Point]
) -> None:
    for module, point in points:
        if not ranges.saw(module, point):
            raise BadSource(
                f"calibration never reached the {point} of {module}",
                f"pass --ignore {module}" if point == "input" else "pass --kv-cache none",
            )
        if not math.isfinite(ranges.largest(module, point)):
            read_finite(source, layout.embedding_tensor)  # the one tensor not checked so far
            raise BadSource(
                f"the model overflows in {dtype}: the {point} of {module} is not finite",
                "if its config.json says float16, change that to bfloat16",
            )
