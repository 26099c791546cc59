"""Judges the predictions as a whole: have they collapsed, and if not, how much do they lose?"""

import math
from collections.abc import Iterator, Mapping, Sequence

from qconvert import rules, thresholds
from qconvert.checks.contents import Contents
from qconvert.checks.forward.layer_error import StageError
from qconvert.checks.replies import Skill
from qconvert.findings import Finding
from qconvert.formats.packed_int import GROUPS
from qconvert.formats.schemes import Scheme, packed
from qconvert.models.layout import HEAD, Layout
from qconvert.models.names import block_of
from qconvert.runtime.weights import Serving

_ONLINE_REMEDY = (
    "serve it without --quantization fp8; `qconvert quantize` gives fp8 with a scale for each "
    "row, and leaves towers and routers in 16 bits"
)


def non_finite(stage: str, dtype: str) -> Finding:
    where = f"in {stage}, in {dtype}"
    message = f'NaN or infinity first appears {where}; replies will be empty or "!!!!"'
    fix = "serve with --dtype bfloat16, on a GPU that has it" if dtype == "float16" else None
    return rules.finding("output-not-finite", stage, message, fix)


def has_collapsed(metrics: Mapping[str, float]) -> bool:
    enough = metrics["confident_tokens"] >= thresholds.LEAST_COUNTED_TOKENS
    flips = enough and metrics["confident_agreement"] < thresholds.COLLAPSE_AGREEMENT
    return flips or metrics["kl_mean"] > thresholds.COLLAPSE_KL


def is_another_model(
    layout: Layout,
    stages: Sequence[StageError],
    damaged: Sequence[StageError],
    metrics: Mapping[str, float],
) -> bool:
    """It predicts as well as the reference, from other embeddings, blocks and head.

    No converter's fault does that; a fine-tune or a sibling of the same size does.
    """
    decoder = {x.name for x in stages if x.kind == "block" and not layout.is_multimodal(x.name)}
    differing = decoder & {block_of(stage.name) for stage in damaged}
    return (
        {"embeddings", "head"} <= {stage.kind for stage in damaged}
        and len(differing) >= thresholds.OTHER_MODEL_BLOCKS * len(decoder)
        and metrics["perplexity_ratio"] < thresholds.OTHER_MODEL_PERPLEXITY
    )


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
        message = f"{lost}: {_seen(metrics)}; {cause}"
        fix = rules.table()["layer-damaged"].fix if first_damaged else fix
        yield rules.finding("output-collapse", first_damaged or HEAD, message, fix)


def check_loss(
    metrics: Mapping[str, float], first_damaged: str | None, fix: str
) -> Iterator[Finding]:
    yield from check_collapse(metrics, first_damaged, fix)
    if first_damaged or has_collapsed(metrics):
        return
    if metrics["kl_mean"] > thresholds.LARGE_KL:
        message = f"the checkpoint is not broken, but loses much: {_seen(metrics)}"
        yield rules.finding("loss-large", "kl_mean", message, fix)
    flipped, sure = metrics["flipped_tokens"], metrics["sure_tokens"]
    if sure >= thresholds.LEAST_COUNTED_TOKENS and flipped > thresholds.FLIPPED_SHARE * sure:
        message = f"of {sure} tokens that the reference is sure of, the checkpoint drops {flipped}"
        yield rules.finding("answer-flipped", "flipped_tokens", message, fix, severity="warning")


def remedy(
    contents: Contents, serving: Serving, causes: Mapping[str, float], stages: Sequence[StageError]
) -> str:
    """For a loss that no damaged layer explains: the option that goes to its largest cause."""
    cause = max(causes, key=causes.__getitem__, default="weights")
    if cause == "kv_cache" or (serving.cache and not contents.schemes):
        return _cache_remedy(contents)
    if contents.is_online:
        return _ONLINE_REMEDY
    blocks = [x for x in stages if x.kind == "block" and x.yardstick]
    blocks = [x for x in blocks if not contents.layout.is_multimodal(x.name)]
    worst = sorted(blocks, key=lambda stage: -stage.error)[:2]
    ignore = " ".join(f"--ignore {stage.name}" for stage in worst)
    ignore = f", or keep the worst blocks in 16 bits with {ignore}" if worst else ""
    schemes = set(contents.schemes.values())
    if cause == "activations" and any(x.inputs and x.inputs.bits < 8 for x in schemes):
        return f"most is due to the 4-bit inputs: use --scheme nvfp4a16 or fp8-dynamic{ignore}"
    if cause == "activations" and any(x.integer_inputs for x in schemes):
        return f"most is due to the int8 inputs: use --scheme fp8-dynamic or w8a16{ignore}"
    if cause == "activations" and any(x.static_inputs for x in schemes):
        return f"most is due to the inputs' fixed scales: use --scheme fp8-dynamic{ignore}"
    if coarse := next((x for x in schemes if _has_finer_groups(x)), None):
        finer = packed(coarse.weights.bits, min(GROUPS), coarse.weights.symmetric)
        return f"use smaller groups with --scheme {finer.name}, or 8 bits with w8a16{ignore}"
    if not any(x.is_sub_byte for x in schemes):
        return f"try the other 8-bit --scheme{ignore}"
    return f"use --scheme fp8-dynamic or int8{ignore}"


def _has_finer_groups(scheme: Scheme) -> bool:
    is_int4 = scheme.format.is_packed_in_words and scheme.is_sub_byte
    return is_int4 and not 0 < scheme.weights.group <= min(GROUPS)


def image_remedy(contents: Contents, serving: Serving, for_text: str) -> str:
    if serving.cache and not contents.kv_strategy:
        return _cache_remedy(contents)
    if contents.is_online:
        return _ONLINE_REMEDY
    if any(map(contents.layout.is_multimodal, contents.schemes)):
        return "leave the tower in 16 bits: drop --quantize-vision, or repair with --restore-vision"
    return for_text


def _cache_remedy(contents: Contents) -> str:
    if contents.kv_strategy:
        return (
            "most is due to the fp8 cache: serve with --kv-cache-dtype bfloat16, or quantize or "
            "repair with --kv-cache none"
        )
    is_plain = contents.is_online or not contents.schemes
    command = "qconvert quantize --scheme none" if is_plain else "qconvert repair"
    return (
        "serve with --kv-cache-dtype auto; for an fp8 cache, add calibrated e4m3 scales with "
        f"`{command} --kv-cache fp8`"
    )


def skill(metrics: Mapping[str, float], vocabulary: int) -> Skill:
    """Blind guessing has a perplexity of `vocabulary`; its root is halfway there, in nats."""
    perplexity = metrics.get("reference_perplexity", metrics["perplexity"])
    if perplexity > vocabulary / thresholds.CHANCE_FACTOR:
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
        yield rules.finding("output-collapse", HEAD, message, fix)
    elif skill(metrics, vocabulary) != "good":
        is_overconfident = perplexity > thresholds.OVERCONFIDENCE * expected
        if is_overconfident or perplexity > thresholds.CHANCE_FACTOR * vocabulary:
            yield rules.finding("output-collapse", HEAD, message, fix)
        else:
            yield rules.finding("loss-large", "perplexity", message, fix)
