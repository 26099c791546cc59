"""The limits by which one tensor is found at fault, though no stage shows it."""

import math

import pytest
import torch
from handmade import BLOCK, OUT, contents_of, signs, store

from qconvert.checks.forward.culprits.hearing import Outputs, harmful_matrix, harmful_rows
from qconvert.checks.forward.culprits.ranges import Range, judge_range
from qconvert.checks.weights.against_reference import measure
from qconvert.checks.weights.balance import Suspect
from qconvert.checks.weights.fit import Pair, fit
from qconvert.formats.schemes import INT8
from qconvert.runtime.weights import Weights

GATE, UP, DOWN = MLP = [f"{BLOCK}.mlp.{x}_proj" for x in ("gate", "up", "down")]
ORIGINALS = {f"{x}.weight": signs(128, 128, seed=at) for at, x in enumerate(MLP)}
CHEQUERS = (-1.0) ** (torch.arange(128)[:, None] + torch.arange(128))


def turned(weight, sine):
    """Each row by that angle, with its part along the original unchanged."""
    return weight * (1 + math.tan(math.asin(sine)) * CHEQUERS[: len(weight)])


@pytest.fixture
def compare(tmp_path):
    def compare(ours, theirs):
        schemes = {x.removesuffix(".weight"): INT8 for x in ours if x.endswith("proj.weight")}
        contents = contents_of(tmp_path, ours, schemes)
        given = contents, Weights(contents.checkpoint), store(tmp_path, theirs)
        return measure(*given, torch.device("cpu"))

    return compare


@pytest.fixture
def at_fault(compare):
    def at_fault(ours, theirs=None):
        originals = ORIGINALS | (theirs or {})
        return {
            x.where for x in compare(originals | ours, originals)[DOWN].suspects if x.is_certain
        }

    return at_fault


@pytest.mark.parametrize(
    ("rows", "drift", "sine", "is_fault"),
    [
        *((slice(1), 0.27, 0.1, False), (slice(1), 0.29, 0.1, True)),
        *((slice(1), 1, 0.31, False), (slice(1), 1, 0.29, True)),
        *((slice(3, 19), 0.145, 0.1, False), (slice(3, 19), 0.155, 0.1, True)),
        *((slice(0, 24, 2), 0.2, 0.1, False), (slice(0, 26, 2), 0.2, 0.1, True)),
        *((slice(128), 0.175, 0.1, False), (slice(128), 0.185, 0.1, True)),
    ],
)
def test_rows_whose_factor_nothing_undoes(at_fault, rows, drift, sine, is_fault):
    up = turned(ORIGINALS[f"{UP}.weight"], sine)
    up[rows] *= math.exp(drift)
    assert at_fault({f"{UP}.weight": up}) == ({UP} if is_fault else set())


@pytest.mark.parametrize(("columns", "is_fault"), [(15, False), (16, True), (40, True)])
def test_a_run_of_lost_columns(at_fault, columns, is_fault):
    down = ORIGINALS[f"{DOWN}.weight"].clone()
    down[:, 3 : 3 + columns] = 0
    assert at_fault({f"{DOWN}.weight": down}) == ({DOWN} if is_fault else set())


@pytest.mark.parametrize(("length", "counted"), [(0.0048, 32), (0.0052, 128)])
def test_rows_may_be_dead_though_most_are(length, counted):
    weight = ORIGINALS[f"{UP}.weight"].clone()
    weight[32:] *= length
    pair = Pair(*[lambda start, stop: weight[start:stop]] * 2, weight.shape)
    assert fit(pair, False).counts.sum() == counted


@pytest.mark.parametrize(("factor", "is_fault"), [(1.145, False), (1.155, True)])
def test_a_bias_that_has_changed(at_fault, factor, is_fault):
    name, bias = f"{DOWN}.bias", torch.ones(128)
    assert at_fault({name: bias * factor}, {name: bias}) == ({name} if is_fault else set())


@pytest.mark.parametrize(
    ("sine", "others", "is_heard"),
    [(0.33, 0, False), (0.35, 0, True), (0.58, 0.2, False), (0.62, 0.2, True)],
)
def test_which_rows_are_judged_on_real_inputs(compare, sine, others, is_heard):
    theirs = signs(128, 128)
    ours = torch.cat([turned(theirs[:2], sine), turned(theirs[2:], others)])
    found = compare({f"{OUT}.weight": ours}, {f"{OUT}.weight": theirs})[OUT]
    assert (sorted(found.moved_rows), found.wrong_rows) == ([0, 1] * is_heard, [])


def outputs(errors, nearest=0.0):
    errors = torch.tensor(errors)[:, None]
    return Outputs(
        torch.ones_like(errors), errors.square(), torch.full_like(errors, nearest**2), 0 * errors
    )


@pytest.mark.parametrize(
    ("error", "others", "is_fault"),
    [(0.195, 0, False), (0.205, 0, True), (0.39, 0.1, False), (0.41, 0.1, True)],
)
def test_the_output_of_a_moved_row(error, others, is_fault):
    assert bool(harmful_rows(OUT, outputs([error, others, others]), [0])) is is_fault


@pytest.mark.parametrize(
    ("error", "of_expert", "is_fault"),
    [(0.15, False, False), (0.158, False, True), (0.2, True, False), (0.208, True, True)],
)
def test_the_output_of_a_matrix_that_stands_out(error, of_expert, is_fault):
    assert bool(harmful_matrix(Suspect(OUT, "", 1), outputs([error], 0.1), of_expert)) is is_fault


@pytest.mark.parametrize(
    ("error", "least", "is_fault"),
    [(0.155, 0.1, False), (0.165, 0.1, True), (0.039, 0.01, False), (0.041, 0.01, True)],
)
def test_a_range_that_rounds_worse_than_it_need(error, least, is_fault):
    stored, measured = (
        Range("k_scale", 0.01, 4.48, torch.mul),
        torch.tensor([[error, least, -9, 9]]),
    )
    assert [x.is_certain for x in judge_range(stored, measured, "k")] == [True] * is_fault


def fitted(ours, theirs):
    pair = Pair(*(lambda *span, x=x: x[slice(*span)] for x in (ours, theirs)), theirs.shape)
    return fit(pair, has_groups=False)


@pytest.mark.parametrize(("factor", "counts"), [(2.9, True), (3.1, False)])
def test_a_row_of_an_odd_size_says_nothing_of_smoothing(factor, counts):
    ours = torch.ones(8, 128)  # too few for a second fit to those that agree
    ours[0] *= factor * (1 + 0.1 * CHEQUERS[0])
    smoothing = fitted(ours, torch.ones(8, 128)).smoothing
    assert bool(smoothing.max() > 1.001 * smoothing.min()) is counts


@pytest.mark.parametrize(("smoothed", "is_plain"), [(2, True), (3, False)])
def test_how_many_columns_make_a_matrix_smoothed(smoothed, is_plain):
    theirs = signs(128, 128)
    factors, _ = fitted(theirs * (1 + (torch.arange(128) < smoothed)), theirs).told_smoothing()
    assert bool(factors.min() == factors.max()) is is_plain
