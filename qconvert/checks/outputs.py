"""Judges a comparison: is the checkpoint broken, and if not, how much does it lose?"""

import math
from collections.abc import Iterator, Mapping, Sequence

from qconvert.checks.blame import StageError
from qconvert.checks.contents import Contents
from qconvert.checks.replies import Skill
from qconvert.findings import QUANTIZE_AGAIN, Finding
from qconvert.layout.model import EMBEDDINGS, HEAD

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
        stage.error > _OTHER_BASIS for stage in stages if stage.name in (EMBEDDINGS, HEAD)
    )
    predicts = metrics["confident_tokens"] >= _ENOUGH_CONFIDENT_TOKENS and not has_collapsed(
        metrics
    )
    return differs and predicts


def check_stages(stages: Sequence[StageError], contents: Contents) -> Iterator[Finding]:
    head_noise = _QUANTIZED_HEAD_NOISE if HEAD in contents.schemes else _END_NOISE
    for stage in stages:
        noise = {EMBEDDINGS: _END_NOISE, HEAD: head_noise}.get(stage.name, _BLOCK_NOISE)
        part = f"{HEAD} with the final norm" if stage.name == HEAD else stage.name
        if stage.error > _DAMAGE_RATIO * stage.yardstick + noise:
            fault = (
                f"is {100 * stage.error:.3g}% off, where nearest rounding is "
                f"{100 * stage.yardstick:.3g}% off"
            )
        elif abs(stage.gain) > _DAMAGE_GAIN and stage.error > stage.yardstick + noise:
            size = f"{abs(stage.gain):.0%} too {'strong' if stage.gain > 0 else 'weak'}"
            fault = f"gives an output that is {size}, as a wrong scale would make it"
        else:
            continue
        message = f"given the reference's input, {part} {fault}"
        yield Finding("layer-damaged", "error", stage.name, message, _AGAIN)


def check_loss(
    metrics: Mapping[str, float], contents: Contents, first_damaged: str | None
) -> Iterator[Finding]:
    seen = f"KL is {metrics['kl_mean']:.3g}, and top-1 agreement {metrics['top1_agreement']:.1%}"
    if has_collapsed(metrics):
        cause = (
            f"the first layer that goes wrong is {first_damaged}"
            if first_damaged
            else "no layer is worse than nearest rounding, so the scheme is too coarse for it"
        )
        message = f"the checkpoint no longer predicts as the reference does: {seen}; {cause}"
        fix = _AGAIN if first_damaged else _remedy(contents)
        yield Finding("output-collapse", "error", first_damaged or HEAD, message, fix)
    elif metrics["kl_mean"] > _LARGE_KL and not first_damaged:
        message = f"the checkpoint is not broken, but loses much: {seen}"
        yield Finding("loss-large", "warning", "kl_mean", message, _remedy(contents))


def _remedy(contents: Contents) -> str:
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
