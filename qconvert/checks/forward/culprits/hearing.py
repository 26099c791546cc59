"""Judges a matrix or a row that stands out by what it makes of real inputs.

GPTQ may move a row by twice its length, in directions that no input takes. A wrong zero point or
group scale moves it as far, but with no regard for the inputs.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from qconvert import thresholds
from qconvert.calibration.sample import Sample
from qconvert.checks.forward.culprits.watch import run_through
from qconvert.checks.forward.rig import Rig, Steps
from qconvert.checks.weights.against_reference import pairing
from qconvert.checks.weights.balance import Suspect
from qconvert.checks.weights.fit import Pair, fit
from qconvert.checks.weights.transforms import in_order
from qconvert.formats.schemes import Scheme
from qconvert.formats.weight import input_round_trip, largest_magnitude, round_trip
from qconvert.runtime.model import Model
from qconvert.runtime.weights import Weights, is_expert

_TOKENS = 256


class Doubt(NamedTuple):
    """About some rows of a matrix, or about all of it."""

    rows: Sequence[int] = ()
    whole: Suspect | None = None


class Outputs(NamedTuple):
    """Squares, as `[rows, tokens]`: of the reference's, of our error, and of nearest rounding's.

    Each row counts per its length. `served_gain` is nearest rounding's error less ours, where the
    inputs are rounded too.
    """

    expected: Tensor
    error: Tensor
    nearest: Tensor
    served_gain: Tensor


def hear(rig: Rig, samples: Sequence[Sample], doubts: Mapping[str, Doubt]) -> Steps[list[Suspect]]:
    """An expert that no token reaches is given the benefit of the doubt."""
    assert rig.run
    contents, reference = rig.contents, rig.run.checkpoint
    neutral = contents.layout.naming.neutral
    ours, seen = {neutral(x): x for x in doubts}, defaultdict[str, list[Tensor]](list)

    def keep(module: str, point: str, values: Tensor) -> None:
        if point == "input" and (name := ours.get(neutral(module))):
            room = _TOKENS - sum(map(len, seen[name]))
            seen[name].append(values.flatten(0, -2)[:room].to("cpu", copy=True))

    run_through(Model(Weights(reference), rig.run.model.dtype, rig.machine, keep), samples, doubts)
    pair_of = pairing(contents, rig.weights, reference, torch.device("cpu"))
    found: list[Suspect | None] = []
    for module, pieces in seen.items():
        inputs, linear = torch.cat(pieces).float(), contents.layout.linears.get(module)
        if len(inputs) < thresholds.LEAST_COUNTED_TOKENS or not (pair := pair_of(module)):
            continue
        if pair.order is not None and linear and linear.role.split == "columns":
            inputs = in_order(inputs, pair.order)
        outputs, doubt = outputs_of(pair, contents.schemes[module], inputs), doubts[module]
        found.append(harmful_rows(module, outputs, doubt.rows))
        of_expert = is_expert(contents.layout, module)
        found.append(doubt.whole and harmful_matrix(doubt.whole, outputs, of_expert))
    yield list(filter(None, found))


def outputs_of(pair: Pair, scheme: Scheme, inputs: Tensor) -> Outputs:
    """`inputs` are the reference's. Smoothing is taken out."""
    fitted = fit(pair, has_groups=False)
    smoothing, is_told = fitted.told_smoothing()
    rounded = input_round_trip(scheme.format, inputs / smoothing) if scheme.inputs else None
    whole, inputs = inputs, inputs * is_told
    # A server rounds the parts of a fused matrix again, under the largest of their scales.
    roundings = 2 if scheme.per_tensor and scheme.weights.type == "float" else 1
    outputs = Outputs(*torch.zeros(4, pair.shape[0], len(inputs)))
    peak = max(largest_magnitude(pair.theirs(*span) * smoothing) for span in pair.spans())
    for start, stop in pair.spans():
        found, expected = pair.read(start, stop)
        nearest = round_trip(scheme, expected * smoothing, peak)
        length = expected.norm(dim=1)[:, None]
        if rounded is not None:
            served = found / fitted.rows.values.nanmedian(), nearest
            ours, theirs = ((x @ rounded.T - expected @ whole.T) / length for x in served)
            outputs.served_gain[start:stop] = (theirs.square() - ours.square()).nan_to_num(0)
        found, nearest, expected = (
            (x @ inputs.T / length).nan_to_num(0)
            for x in (found / smoothing, nearest / smoothing, expected)
        )
        # A row may be smoothed too, but a solver's move would spoil the fit of its factor.
        factors = fitted.rows.values[start:stop, None].nan_to_num(1), fitted.rows.values.nanmedian()
        own, common = ((found / x - expected).square().nan_to_num(torch.inf) for x in factors)
        outputs.error[start:stop] = own.where((own.sum(1) < common.sum(1))[:, None], common)
        outputs.nearest[start:stop] = (nearest - expected).square() * roundings
        outputs.expected[start:stop] = expected.square()
    return outputs


def harmful_rows(module: str, outputs: Outputs, rows: Sequence[int]) -> Suspect | None:
    sizes, errors = outputs.expected.sum(1).sqrt(), outputs.error.sum(1).sqrt()
    sizes = sizes.clamp(min=sizes.median())
    noise = thresholds.ROW_OUTPUT_RATIO * errors.median()
    allowed = (thresholds.ROW_OUTPUT_ERROR * sizes).clamp(min=noise)
    if not (wrong := sorted(row for row in rows if errors[row] > allowed[row])):
        return None
    message = (
        f"some rows of {module} are not the reference's, though the others are; on real inputs, "
        f"row {wrong[0]} is {(errors / sizes)[wrong[0]]:.0%} off"
    )
    return Suspect(module, message, (len(wrong) / len(errors)) ** 0.5, True, rows=tuple(wrong))


def harmful_matrix(suspect: Suspect, outputs: Outputs, of_expert: bool = False) -> Suspect | None:
    """A solver may give up the usual token for a huge one, so it must be far off for both.

    One that was fitted to rounded inputs is off on exact ones, yet beats RTN as it is served.
    And GPTQ overfits an expert that it saw on few tokens, to over 1.5 times RTN's error on others.
    """
    expected, error, nearest, served_gain = (x.sum(0) for x in outputs)
    if served_gain.median() > 0:
        return None
    in_all = [(x.sum() / expected.sum()).sqrt().item() for x in (error, nearest)]
    usual = [(x / expected).sqrt().nanmedian().item() for x in (error, nearest)]
    ratio = thresholds.RTN_ERROR_RATIO if of_expert else thresholds.MATRIX_OUTPUT_RATIO
    floor = thresholds.BF16_STEP
    if not all(ours > ratio * rtn + floor for ours, rtn in (in_all, usual)):
        return None
    heard = f"on real inputs it is {usual[0]:.1%} off, where nearest rounding is {usual[1]:.1%} off"
    return replace(suspect, message=f"{suspect.message}; {heard}", is_certain=True)
