"""Broken, or only lossy? Each stage's error is judged against what nearest rounding costs there."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

from qconvert import rules, thresholds
from qconvert.checks.contents import Contents
from qconvert.checks.forward.layer_error import StageError
from qconvert.checks.weights.balance import Suspect
from qconvert.findings import Finding
from qconvert.models.names import block_of

_WORDING = {"head": "{} with the final norm", "scores": "the product of q and k in {}"}


def find_faults(stages: Sequence[StageError], contents: Contents) -> dict[StageError, str]:
    """What is wrong with each damaged stage, as the end of a sentence."""
    noises = defaultdict(lambda: thresholds.CAST_ERROR, block=thresholds.BF16_STEP)
    if contents.declared and contents.declared.transforms:  # 16-bit weights were rounded again
        noises["block"] = thresholds.CAST_ERROR
    if contents.layout.head in contents.schemes:
        noises["head"] = thresholds.QUANTIZED_ERROR
    return {x: fault for x in stages if (fault := _fault(x, noises[x.kind]))}


def _fault(stage: StageError, noise: float) -> str | None:
    # Rounding shrinks an output, and better methods shrink it less: anything between is sound.
    own_gain, shrinkage = stage.gain + stage.yardstick_gain, stage.yardstick_gain
    excess = max(own_gain - max(shrinkage, 0), min(shrinkage, 0) - own_gain)
    error = min(stage.error, stage.error_of_weights or math.inf)
    ratio = thresholds.TRADED_ERROR_RATIO if stage.is_traded else thresholds.RTN_ERROR_RATIO
    if error > ratio * stage.yardstick + noise:
        own, rtn = 100 * stage.error, 100 * stage.yardstick
        return f"is {own:.3g}% off, where nearest rounding is {rtn:.3g}% off"
    gains = {"block": thresholds.BLOCK_GAIN, "expert": thresholds.EXPERT_GAIN}
    allowed = gains.get(stage.kind, thresholds.PART_GAIN)  # embeddings and the head have no gain
    if excess > allowed + thresholds.GAIN_PER_RTN_ERROR * stage.yardstick and stage.error > noise:
        size = f"{abs(stage.gain):.0%} too {'strong' if stage.gain > 0 else 'weak'}"
        return f"gives an output that is {size}, as a wrong scale would make it"
    return None


def check_stages(
    faults: dict[StageError, str], experts: int, culprit_of: Callable[[StageError], Suspect | None]
) -> Iterator[Finding]:
    """One finding for each block, which names the tensor or the narrowest part that explains it."""
    by_block = defaultdict(list)
    for stage in faults:
        by_block[block_of(stage.name)].append(stage)
    for block, stages in by_block.items():
        few = [stage for stage in stages if stage.kind == "expert"]
        if 2 * len(few) > experts:  # the fault lies before them
            few = []
        parts = [stage for stage in stages if stage.kind in ("scores", "gate", "part")]
        for stage in few or parts[:1] or stages[:1]:
            what = _WORDING.get(stage.kind, "{}").format(stage.name)
            message = f"given the reference's input, {what} {faults[stage]}"
            where = stage.name if few else block
            if culprit := culprit_of(stage):
                where, message = culprit.where, f"{culprit.message}; {message}"
            yield rules.finding("layer-damaged", where, message)


def list_layers(
    stages: Sequence[StageError], faults: dict[StageError, str], headroom: dict[str, float]
) -> list[dict[str, Any]]:
    """A report's `layers`. Of a block's experts, the damaged ones and the furthest off."""
    worst = {
        block_of(stage.name): stage
        for stage in sorted(stages, key=lambda stage: stage.error - stage.yardstick)
        if stage.kind == "expert"
    }
    damaged = {block_of(stage.name) for stage in faults}
    return [
        {key: value for key, value in asdict(x).items() if key != "is_traded"}
        | {
            "damaged": x in faults or (x.kind == "block" and x.name in damaged),
            "fp16_headroom": headroom.get(x.name),
        }
        for x in stages
        if x.kind != "expert" or x in faults or worst[block_of(x.name)] is x
    ]
