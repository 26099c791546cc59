"""Judges a comparison: is the checkpoint broken, and if not, how much does it lose?"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from qconvert.checks.blame import StageError
from qconvert.checks.contents import Contents
from qconvert.checks.replies import Skill
from qconvert.findings import QUANTIZE_AGAIN, Finding
from qconvert.layout.model import HEAD
from qconvert.layout.names import tower_root
from qconvert.runtime.weights import Serving

# docs/verify.md gives the measurements behind these limits.
_DAMAGE_RATIO = 2.0  # times the yardstick's error
_DAMAGE_GAIN = 0.08
_BLOCK_NOISE = 2.0**-8  # one step of bf16
_END_NOISE = 2.0**-6  # the embeddings and the head, which have no yardstick
_QUANTIZED_HEAD_NOISE = 0.25
_OTHER_BASIS = 0.5  # embeddings this far off belong to a rotated model, or to a wrecked one
_COLLAPSE_KL = 2.0
_COLLAPSE_AGREEMENT = 0.5
_ENOUGH_CONFIDENT_TOKENS = 20
_LARGE_KL = 0.15
_OVERCONFIDENCE = 10.0

_AGAIN = f"{QUANTIZE_AGAIN}, or check that --reference is the model that it was made from"


def non_finite(stage: str, dtype: str) -> Finding:
    return Finding(
        "output-not-finite",
        "error",
        stage,
        f'NaN or infinity first appears in {stage}, in {dtype}; replies will be empty or "!!!!"',
        "serve with --dtype bfloat16, on a GPU that has it"
        if dtype == "float16"
        else f"look at that layer's scales, or {QUANTIZE_AGAIN}",
    )


def has_collapsed(metrics: Mapping[str, float]) -> bool:
    enough = metrics["confident_tokens"] >= _ENOUGH_CONFIDENT_TOKENS
    flips = enough and metrics["confident_agreement"] < _COLLAPSE_AGREEMENT
    return flips or metrics["kl_mean"] > _COLLAPSE_KL


def is_rotated(stages: Sequence[StageError], metrics: Mapping[str, float]) -> bool:
    """Good predictions from a wholly different residual stream: blocks cannot be compared."""
    differs = all(
        stage.error > _OTHER_BASIS for stage in stages if stage.kind in ("embeddings", "head")
    )
    predicts = metrics["confident_tokens"] >= _ENOUGH_CONFIDENT_TOKENS and not has_collapsed(
        metrics
    )
    return differs and predicts


def _damage(stage: StageError, noise: float) -> str | None:
    if stage.error > _DAMAGE_RATIO * stage.yardstick + noise:
        return (
            f"is {100 * stage.error:.3g}% off, where nearest rounding is "
            f"{100 * stage.yardstick:.3g}% off"
        )
    if abs(stage.gain) > _DAMAGE_GAIN and stage.error > stage.yardstick + noise:
        size = f"{abs(stage.gain):.0%} too {'strong' if stage.gain > 0 else 'weak'}"
        return f"gives an output that is {size}, as a wrong scale would make it"
    return None


def check_stages(stages: Sequence[StageError], contents: Contents) -> Iterator[Finding]:
    """A damaged expert is named in place of its block."""
    head_noise = _QUANTIZED_HEAD_NOISE if contents.layout.head in contents.schemes else _END_NOISE
    noises = {"embeddings": _END_NOISE, "head": head_noise, "expert": _END_NOISE}
    faults = {x: fault for x in stages if (fault := _damage(x, noises.get(x.kind, _BLOCK_NOISE)))}
    experts = Counter(_block_of(stage) for stage in faults if stage.kind == "expert")
    # Where most experts of a block are off, the fault lies before them.
    few = {block for block, count in experts.items() if 2 * count <= contents.layout.experts}
    blocks = {stage.name for stage in faults if stage.kind == "block"}
    for stage, fault in faults.items():
        if stage.name in few or (stage.kind == "expert" and _block_of(stage) in blocks - few):
            continue
        part = f"{stage.name} with the final norm" if stage.kind == "head" else stage.name
        message = f"given the reference's input, {part} {fault}"
        yield Finding("layer-damaged", "error", stage.name, message, _AGAIN)


def _block_of(expert: StageError) -> str:
    return expert.name.rsplit(".", 3)[0]


def worth_listing(stages: Sequence[StageError]) -> list[StageError]:
    """Of each block's experts, only the one that is furthest beyond the yardstick."""
    worst: dict[str, StageError] = {}
    for stage in sorted(stages, key=lambda stage: stage.error - stage.yardstick):
        if stage.kind == "expert":
            worst[_block_of(stage)] = stage
    return [x for x in stages if x.kind != "expert" or worst[_block_of(x)] is x]


def _seen(metrics: Mapping[str, float]) -> str:
    return f"KL is {metrics['kl_mean']:.3g}, and top-1 agreement {metrics['top1_agreement']:.1%}"


def check_collapse(
    metrics: Mapping[str, float], first_damaged: str | None, fix: str, when: str = ""
) -> Iterator[Finding]:
    if has_collapsed(metrics):
        cause = (
            f"the first layer that goes wrong is {first_damaged}"
            if first_damaged
            else "no layer is worse than nearest rounding, so the scheme is too coarse for it"
        )
        lost = f"{when}the checkpoint no longer predicts as the reference does"
        message, fix = f"{lost}: {_seen(metrics)}; {cause}", _AGAIN if first_damaged else fix
        yield Finding("output-collapse", "error", first_damaged or HEAD, message, fix)


def check_loss(
    metrics: Mapping[str, float], first_damaged: str | None, fix: str
) -> Iterator[Finding]:
    yield from check_collapse(metrics, first_damaged, fix)
    if metrics["kl_mean"] > _LARGE_KL and not (first_damaged or has_collapsed(metrics)):
        message = f"the checkpoint is not broken, but loses much: {_seen(metrics)}"
        yield Finding("loss-large", "warning", "kl_mean", message, fix)


def remedy(contents: Contents, serving: Serving) -> str:
    """For a loss that no damaged layer explains."""
    if serving.cache and not contents.kv_strategy:
        return (
            "serve with --kv-cache-dtype auto; for an fp8 cache, add calibrated e4m3 scales with "
            "`qconvert quantize` or `qconvert repair`"
        )
    if any(tower_root(module) for module in contents.schemes):
        return "leave the tower in 16 bits: drop --quantize-vision, or repair with --restore-vision"
    if any(scheme.storage == "nvfp4" for scheme in contents.schemes.values()):
        return "use an 8-bit --scheme, or --ignore the layers that lose most"
    return "use --kv-cache none or another --scheme, or --ignore the layers that lose most"


def skill(metrics: Mapping[str, float], vocabulary: int) -> Skill:
    """Blind guessing has a perplexity of `vocabulary`; its root is halfway there, in nats."""
    perplexity = metrics.get("reference_perplexity", metrics["perplexity"])
    if perplexity > vocabulary / 2:
        return "chance"
    return "poor" if perplexity > math.sqrt(vocabulary) else "good"


def check_alone(metrics: Mapping[str, float], vocabulary: int) -> Iterator[Finding]:
    """With no reference. A sound model, however weak, is about as wrong as it expects to be."""
    perplexity, expected = metrics["perplexity"], math.exp(metrics["entropy"])
    message = (
        f"perplexity is {perplexity:.4g}, where the model's own confidence implies {expected:.4g} "
        f"and blind guessing gives {vocabulary}"
    )
    fix = "pass --reference to find the layer at fault"
    if metrics["flat_share"]:
        message = f"all logits are equal at {metrics['flat_share']:.0%} of the positions"
        yield Finding("output-collapse", "error", HEAD, message, fix)
    elif skill(metrics, vocabulary) != "good":
        if perplexity > min(2 * vocabulary, _OVERCONFIDENCE * expected):
            yield Finding("output-collapse", "error", HEAD, message, fix)
        else:
            yield Finding("loss-large", "warning", "perplexity", message, fix)
