"""Judges a row that points elsewhere by what it makes of real inputs.

GPTQ may move a row by twice its length, in directions that no input takes. A wrong zero point or
group scale moves it as far, but with no regard for the inputs.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from qconvert import thresholds
from qconvert.calibration.sample import Sample
from qconvert.checks.forward.culprits.watch import run_through
from qconvert.checks.forward.rig import Rig, Steps
from qconvert.checks.weights.against_reference import pairing
from qconvert.checks.weights.balance import Suspect
from qconvert.checks.weights.fit import Pair, fit
from qconvert.runtime.model import Model
from qconvert.runtime.weights import Weights

_TOKENS = 256


def hear_rows(
    rig: Rig, samples: Sequence[Sample], moved: Mapping[str, Sequence[int]]
) -> Steps[list[Suspect]]:
    """An expert that no token reaches is given the benefit of the doubt."""
    assert rig.run
    neutral, reference = rig.contents.layout.naming.neutral, rig.run.checkpoint
    ours, seen = {neutral(x): x for x in moved}, defaultdict[str, list[Tensor]](list)

    def keep(module: str, point: str, values: Tensor) -> None:
        if point == "input" and (name := ours.get(neutral(module))):
            room = _TOKENS - sum(map(len, seen[name]))
            seen[name].append(values.flatten(0, -2)[:room].to("cpu", copy=True))

    run_through(Model(Weights(reference), rig.run.model.dtype, rig.machine, keep), samples, moved)
    pair_of = pairing(rig.contents, rig.weights, reference, torch.device("cpu"))
    found = []
    for module, pieces in seen.items():
        if pair := pair_of(module):
            inputs, linear = torch.cat(pieces).float(), rig.contents.layout.linears.get(module)
            if pair.order is not None and linear and linear.role.split == "columns":
                inputs = inputs[:, pair.order]
            if suspect := harmful_rows(module, pair, inputs, moved[module]):
                found.append(suspect)
    yield found


def harmful_rows(module: str, pair: Pair, inputs: Tensor, rows: Sequence[int]) -> Suspect | None:
    """`inputs` are the reference's. Outputs and their errors count per length of the row."""
    fitted = fit(pair, has_groups=False)
    is_told = fitted.columns.noise < thresholds.CLEAR_NOISE
    smoothing = fitted.smoothing.where(is_told, fitted.smoothing[is_told].nanmedian())
    # A column whose factor cannot be told would add an error that the checkpoint does not have.
    is_plain = (smoothing / smoothing.median() - 1).abs().median() < thresholds.WEIGHT_SCALE_ERROR
    inputs = inputs if is_plain else inputs * is_told
    errors, outputs = torch.empty(2, pair.shape[0])
    for start, stop in pair.spans():
        found, expected = pair.read(start, stop)
        length = expected.norm(dim=1)
        found, expected = found / smoothing @ inputs.T, expected @ inputs.T
        # The row may be smoothed too. Its factor shows in the weights, or else in the outputs.
        in_weights = fitted.rows.values[start:stop, None].nan_to_num(1)
        typical = fitted.rows.values.nanmedian()
        ways = [(found / x - expected).norm(dim=1) for x in (in_weights, typical)]
        errors[start:stop] = torch.fmin(*ways) / length
        outputs[start:stop] = expected.norm(dim=1) / length
    sizes = outputs.clamp(min=outputs.nanmedian())
    noise = thresholds.ROW_OUTPUT_RATIO * errors.nanmedian()
    allowed = (thresholds.ROW_OUTPUT_ERROR * sizes).clamp(min=noise)
    if not (wrong := sorted(row for row in rows if not errors[row] <= allowed[row])):
        return None
    error = (errors / sizes)[wrong[0]].item()
    message = (
        f"some rows of {module} are not the reference's, though the others are; on real inputs, "
        f"row {wrong[0]} is {error:.0%} off"
    )
    return Suspect(module, message, (len(wrong) / len(errors)) ** 0.5, True, rows=tuple(wrong))
