"""The limits on how far stored values may be from the reference's.

The original weights are all 1 or -1, and are changed in patterns that cancel in each row and
column. So the errors and cosines are exactly those that the tables give.
"""

import math

import pytest
import torch
from handmade import BLOCK, CONFIG, OUT, Q, contents_of, found, signs, store

from qconvert.checks.weights.against_reference import check_weights, measure
from qconvert.checks.weights.copied import check_fixed, check_lone_changes
from qconvert.checks.weights.fit import column_factors
from qconvert.checks.weights.transforms import find_order, find_rotation
from qconvert.checks.weights.unmerged_adapter import Inputs, Spike, check_fine_tuning
from qconvert.checks.weights.unmerged_adapter import measure as measure_spikes
from qconvert.checks.weights.unquantized import (
    check_embeddings,
    check_mtp,
    check_projector,
)
from qconvert.formats.schemes import INT8, NVFP4
from qconvert.formats.weight import encode
from qconvert.runtime.weights import ServedWeight, Weights

DAMAGED = "error weight-damaged"
EMBEDDINGS = "model.embed_tokens.weight"
ORIGINAL = signs(100, 128)


def chequers(rows=100, width=1):
    return (-1.0) ** (torch.arange(rows)[:, None] + torch.arange(128) // width)


def turned(weight, cosine, rows=None):
    """With its first rows at that angle from where they were, and as long."""
    part = weight[:rows]
    part = part * (cosine + math.sqrt(1 - cosine**2) * chequers(len(part)))
    return torch.cat([part, weight[len(part) :]])


def scaled(weight, factor, rows=2):
    return torch.cat([weight[:rows] * factor, weight[rows:]])


@pytest.fixture
def sides(tmp_path):
    """The contents of a checkpoint, and its reference."""

    def make(ours, theirs, schemes=None):
        base = {f"{Q}.weight": ORIGINAL, f"{BLOCK}.input_layernorm.weight": torch.ones(128)}
        config = None
        if any(name.startswith(PROJECTOR) for name in ours):
            base = {f"language_model.{name}": x for name, x in base.items()}
            config = {"model_type": "llava", "text_config": CONFIG}
        contents = contents_of(tmp_path, base | ours, schemes, config)
        return contents, store(tmp_path, base | theirs, config)

    return make


@pytest.fixture
def compare(sides):
    def compare(module, ours, theirs=ORIGINAL, scheme=INT8):
        name = f"{module}.weight"
        contents, reference = sides({name: ours}, {name: theirs}, {module: scheme})
        return measure(contents, Weights(contents.checkpoint), reference, torch.device("cpu"))

    return compare


@pytest.fixture
def judge(compare):
    return lambda *given, **named: found(check_weights(compare(*given, **named)))


@pytest.mark.parametrize(("cosine", "expected"), [(0.515, None), (0.485, DAMAGED)])
def test_a_row_that_points_elsewhere(judge, cosine, expected):
    assert judge(Q, turned(ORIGINAL, cosine, rows=2)) == expected


@pytest.mark.parametrize(
    ("factor", "expected"), [(0.75, DAMAGED), (0.79, None), (1.27, None), (1.33, DAMAGED)]
)
def test_a_row_of_another_length(judge, factor, expected):
    assert judge(OUT, scaled(ORIGINAL, factor)) == expected


@pytest.mark.parametrize(("length", "expected"), [(0.29, None), (0.31, DAMAGED)])
def test_a_short_row_may_be_lost(judge, length, expected):
    assert judge(Q, scaled(ORIGINAL, 0), scaled(ORIGINAL, length)) == expected


@pytest.mark.parametrize(
    ("cosine", "wrong", "expected"),
    [(0.89, 2, None), (0.91, 2, DAMAGED), (1, 26, None), (1, 24, DAMAGED)],
)
def test_wrong_rows_count_only_where_most_are_alike(judge, cosine, wrong, expected):
    assert judge(Q, scaled(turned(ORIGINAL, cosine), 0, wrong)) == expected


@pytest.mark.parametrize(
    ("error", "far_rows", "expected"),
    [(0.195, 0, None), (0.205, 0, DAMAGED), (0, 240, None), (0, 260, DAMAGED)],
)
def test_a_close_row_is_sound_though_a_quiet_column_has_moved(judge, error, far_rows, expected):
    """The column looks smoothed, which would make the one row in which it is loud look wrong."""
    theirs = signs(1000, 128)
    ours = turned(theirs, 0.95, far_rows)
    ours[-1] *= 1 + error
    ours[:-1, 0], theirs[:-1, 0] = 1.5, 0.06
    ours[-1, 0], theirs[-1, 0] = 1 + error, 1
    assert judge(OUT, ours, theirs) == expected


@pytest.mark.parametrize(("factor", "counts"), [(0.243, False), (0.257, True)])
def test_a_row_that_has_all_but_vanished_says_nothing_of_smoothing(factor, counts):
    ours = scaled(torch.ones(100, 128), factor * (1 + 0.5 * chequers(1)))
    columns = column_factors(ours, torch.ones(100, 128))
    assert bool(columns.max() > 1.001 * columns.min()) is counts


@pytest.mark.parametrize(
    ("in_groups", "in_weights", "expected"),
    [(0.098, 0, None), (0.103, 0, DAMAGED), (0.2, 0.207, None), (0.2, 0.193, DAMAGED)],
)
def test_an_error_that_lies_in_the_block_scales(judge, in_groups, in_weights, expected):
    ours = ORIGINAL * (1 + in_groups * chequers(width=16) + in_weights * chequers())
    assert judge(OUT, ours, scheme=NVFP4) == expected


@pytest.mark.parametrize(
    ("drift", "height", "width", "expected"),
    [
        *((x, 64, 16, DAMAGED) for x in (-0.205, 0.205)),
        *((x, 64, 16, None) for x in (-0.195, 0.195)),
        (-0.5, 32, 32, DAMAGED),
        (-0.5, 32, 16, None),
    ],
)
def test_a_patch_with_a_factor_of_its_own(judge, drift, height, width, expected):
    theirs = signs(256, 128)
    ours = theirs.clone()
    ours[96 : 96 + height, 32 : 32 + width] *= math.exp(drift)
    assert judge(Q, ours, theirs) == expected


@pytest.mark.parametrize(
    ("spread", "rows", "cosine", "expected"),
    [
        (0.039, 64, 1, None),
        (0.041, 64, 1, DAMAGED),
        (0.1, 63, 1, None),
        (0.1, 64, 0.89, None),
        (0.1, 64, 0.91, DAMAGED),
    ],
)
def test_smoothing_that_the_norm_does_not_undo(judge, spread, rows, cosine, expected):
    smoothing = 1 + spread * (torch.arange(128) % 3 - 1)
    assert judge(Q, turned(ORIGINAL[:rows], cosine) * smoothing, ORIGINAL[:rows]) == expected


@pytest.mark.parametrize(
    ("spread", "is_undone", "expected"),
    [(0.145, False, None), (0.155, False, DAMAGED), (0.5, True, None)],
)
def test_smoothing_that_up_does_not_undo(sides, spread, is_undone, expected):
    gate, up, down = names = [f"{BLOCK}.mlp.{x}_proj.weight" for x in ("gate", "up", "down")]
    theirs = {name: signs(128, 128, seed=at) for at, name in enumerate(names)}
    factors = 1 + spread * (torch.arange(128) % 3 - 1)
    undone = theirs[up] / factors[:, None] if is_undone else theirs[up]
    ours = {gate: theirs[gate], up: undone, down: theirs[down] * factors}
    contents, reference = sides(ours, theirs)
    measured = measure(contents, Weights(contents.checkpoint), reference, torch.device("cpu"))
    assert found(check_weights(measured)) == expected


@pytest.mark.parametrize(
    ("scale", "error", "is_changed"),
    [
        *((1, 0.245, False), (1, 0.255, True)),
        *((0.918, 0, True), (0.922, 0, False), (1.078, 0, False), (1.082, 0, True)),
    ],
)
def test_when_a_weight_has_changed(compare, scale, error, is_changed):
    comparisons = compare(OUT, ORIGINAL * (scale + error * chequers()))
    assert comparisons[OUT].is_changed is is_changed


@pytest.mark.parametrize(
    ("angle", "length", "is_rotated"),
    [(0.048, 1, False), (0.052, 1, True), (1, 1.048, True), (1, 1.052, False)],
)
def test_embeddings_that_are_rotated(tmp_path, angle, length, is_rotated):
    cosine, sine = math.cos(angle), math.sin(angle)
    rotation = torch.block_diag(*[torch.tensor([[cosine, sine], [-sine, cosine]])] * 4)
    original = signs(24, 8)
    ours, theirs = (store(tmp_path, {"x": x}) for x in (length * original @ rotation, original))
    assert (find_rotation(ours, "x", theirs, "x") is not None) is is_rotated


@pytest.mark.parametrize(
    ("flipped_signs", "unrelated_rows", "is_found"),
    [(31, 0, True), (33, 0, False), (0, 24, True), (0, 26, False)],
)
def test_channels_that_are_reordered(flipped_signs, unrelated_rows, is_found):
    ours = ORIGINAL.roll(1, 0)
    ours[:, :flipped_signs] *= -1
    ours[:unrelated_rows] = signs(unrelated_rows, 128, seed=1)
    order = find_order([(lambda a, b: ours[a:b], lambda a, b: ORIGINAL[a:b])], 100)
    assert (order is not None) is is_found


@pytest.mark.parametrize("is_mixed_in", [False, True])
def test_channels_that_are_padded_and_reordered(sides, is_mixed_in):
    gate, up, down = names = [f"{BLOCK}.mlp.{x}_proj.weight" for x in ("gate", "up", "down")]
    theirs = {name: signs(128, 128, seed=at) for at, name in enumerate(names)}
    order = torch.arange(144).roll(7)
    order = order if is_mixed_in else torch.cat([order[order < 128], torch.arange(128, 144)])
    ours = {x: torch.cat([theirs[x], torch.zeros(16, 128)])[order] for x in (gate, up)}
    ours[down] = torch.cat([theirs[down], torch.zeros(128, 16)], 1)[:, order]

    def measured():
        contents, reference = sides(ours, theirs)
        return measure(contents, Weights(contents.checkpoint), reference, torch.device("cpu"))

    assert [measured()[x.removesuffix(".weight")].error for x in names] == [0, 0, 0]
    ours[up][20] *= -1
    assert measured()[up.removesuffix(".weight")].wrong_rows == [20]


def test_a_third_of_the_columns_that_their_norm_does_not_undo(sides):
    names = [f"{BLOCK}.mlp.{x}_proj.weight" for x in ("gate", "up", "down")]
    theirs = {name: signs(128, 128, seed=at) for at, name in enumerate(names)}
    theirs[f"{BLOCK}.post_attention_layernorm.weight"] = torch.ones(128)
    ours = theirs | {names[0]: theirs[names[0]] * torch.where(torch.arange(128) < 48, 0.1, 1)}
    contents, reference = sides(ours, theirs)
    measured = measure(contents, Weights(contents.checkpoint), reference, torch.device("cpu"))
    (suspect,) = measured[f"{BLOCK}.mlp.down_proj"].suspects
    assert suspect.is_certain and suspect.where == f"{BLOCK}.mlp.gate_proj"
    assert suspect.columns == tuple(range(48))


def check_plain_projector(contents, reference):
    return check_projector(contents, Weights(contents.checkpoint), reference)


def check_quantized_projector(contents, reference):
    name = "multi_modal_projector.linear_1.weight"
    weight = encode(INT8, Weights(contents.checkpoint).read(contents.checkpoint, name))
    served = Weights(contents.checkpoint, linear=lambda _: ServedWeight("int8", (weight,)))
    return check_projector(contents, served, reference)


PROJECTOR, LAYER = "multi_modal_projector", "error layer-damaged"


@pytest.mark.parametrize(
    ("check", "name", "original", "sound", "damaged", "expected"),
    [
        (check_embeddings, EMBEDDINGS, 1, 1.0152, 1.016, LAYER),
        (check_embeddings, EMBEDDINGS, 0, 0.97e-4, 1.03e-4, LAYER),
        (check_fixed, f"{BLOCK}.self_attn.sinks", 1, 1.0152, 1.016, DAMAGED),
        (check_fixed, f"{BLOCK}.self_attn.sinks", 0, 1.52e-6, 1.6e-6, DAMAGED),
        (check_plain_projector, f"{PROJECTOR}.linear_1.weight", 1, 1.0152, 1.016, LAYER),
        (check_plain_projector, f"{PROJECTOR}.norm.weight", 0, 0.0038, 0.004, LAYER),
        (check_quantized_projector, f"{PROJECTOR}.linear_1.weight", 1, 1.245, 1.255, LAYER),
        (check_plain_projector, f"{PROJECTOR}.linear_1.weight", 0, 1.52e-6, 1.6e-6, LAYER),
        (check_mtp, "mtp.fc.weight", 0, 2.45e-5, 2.55e-5, "warning mtp-damaged"),
        (check_mtp, "mtp.fc.weight", 1, 1.245, 1.255, "warning mtp-damaged"),
    ],
)
def test_a_tensor_that_is_copied(sides, check, name, original, sound, damaged, expected):
    def result(value):
        tensors = ({name: torch.full((1, 1), float(x))} for x in (value, original))
        return found(check(*sides(*tensors)))

    assert (result(sound), result(damaged)) == (None, expected)


@pytest.mark.parametrize(("error", "expected"), [(0.0038, None), (0.004, LAYER)])
def test_a_norms_slack_is_for_each_of_its_values(sides, error, expected):
    tensors = ({f"{PROJECTOR}.norm.weight": torch.full((64,), x)} for x in (error, 0.0))
    assert found(check_plain_projector(*sides(*tensors))) == expected


NORM = f"{BLOCK}.input_layernorm.weight"


@pytest.mark.parametrize(
    ("weight", "norm", "expected"),
    [
        *((1.28, 1, None), (1.32, 1, DAMAGED), (1 / 1.28, 1, None), (1 / 1.32, 1, DAMAGED)),
        *((1, 1.58, None), (1, 1.62, DAMAGED), (1, 0, DAMAGED)),  # the norm may be stored less 1
        (2, 0.5, None),
        *((1 + 0.078 * chequers(1), 2, DAMAGED), (1 + 0.082 * chequers(1), 2, None)),
    ],
)
def test_a_change_that_nothing_makes_up_for(sides, weight, norm, expected):
    ours = {f"{Q}.weight": ORIGINAL * weight, NORM: torch.full((128,), float(norm))}
    contents, reference = sides(ours, {})
    measured = measure(contents, Weights(contents.checkpoint), reference, torch.device("cpu"))
    assert found(check_lone_changes(contents, reference, measured)) == expected


def spike(**changes):
    return Spike(**{"size": 2, "effect": 1, "rest": 1, "rest_effect": 1} | changes)


def judge_spikes(layers, loss=1):
    return found(check_fine_tuning({"mlp.down_proj": layers}, "model.layers", lambda: loss))


@pytest.mark.parametrize(
    ("key", "sound", "tuned"),
    [("rest_effect", 0.84, 0.86), ("rest", 0.89, 0.91), ("rest", 1.05, 1.03), ("effect", 3.1, 2.9)],
)
def test_a_low_rank_error_beside_plain_rounding(key, sound, tuned):
    assert [judge_spikes([spike(**{key: x})] * 2) for x in (sound, tuned)] == [None, DAMAGED]


@pytest.mark.parametrize(
    ("effect", "loss", "expected"), [(0.72, 2.05, DAMAGED), (0.68, 2.05, None), (0.72, 1.95, None)]
)
def test_a_low_rank_error_that_loses_much(effect, loss, expected):
    assert judge_spikes([spike(effect=effect, rest=2)] * 2, loss) == expected


@pytest.mark.parametrize(
    ("tuned", "solved", "clean", "expected"),
    [
        *((1, 0, 0, None), (2, 0, 0, DAMAGED)),
        *((29, 0, 51, None), (30, 0, 50, DAMAGED)),
        *((20, 20, 0, None), (21, 20, 0, DAMAGED)),
    ],
)
def test_how_many_layers_make_a_fine_tune(tuned, solved, clean, expected):
    assert judge_spikes([spike()] * tuned + [spike(rest=2)] * solved + [None] * clean) == expected


@pytest.fixture
def spike_of(sides):
    def find(ours, theirs):
        contents, reference = sides({f"{OUT}.weight": ours}, {f"{OUT}.weight": theirs}, {OUT: INT8})
        inputs = Inputs(contents.layout)
        inputs(OUT, "input", signs(1, 128, 128, seed=5))
        ((only,),) = measure_spikes(
            inputs, contents, Weights(contents.checkpoint), reference
        ).values()
        return only

    return find


SQUARE, NOISE = signs(128, 128, seed=1), signs(128, 128, seed=2)
RANK_ONE = signs(128, 1, seed=3) * signs(1, 128, seed=4)


@pytest.mark.parametrize(
    ("rows", "error", "shared_rows", "stands_out"),
    [
        *((128, 0.01, 6, False), (128, 0.01, 7, True)),  # sizes of 1.35 and 1.44
        *((128, 0.0038, 128, False), (128, 0.0041, 128, True)),
        *((31, 0.01, 128, False), (32, 0.01, 128, True)),
    ],
)
def test_when_a_part_of_an_error_stands_out(spike_of, rows, error, shared_rows, stands_out):
    ours = SQUARE + error * torch.cat([RANK_ONE[:shared_rows], NOISE[shared_rows:]])
    assert (spike_of(ours[:rows], SQUARE[:rows]) is not None) is stands_out


@pytest.mark.parametrize(("cosine", "is_compared"), [(0.89, False), (0.91, True)])
def test_rows_that_point_elsewhere_show_no_fine_tune(spike_of, cosine, is_compared):
    theirs = RANK_ONE * torch.kron(signs(64, 64), torch.tensor([[1, -1], [-1, 1]]))
    ours = theirs + math.tan(math.acos(cosine)) * RANK_ONE
    assert (spike_of(ours, theirs) is not None) is is_compared


@pytest.mark.parametrize(("noise", "expected"), [(0.00215, DAMAGED), (0.00225, None)])
def test_the_rounding_of_a_merged_adapter_is_allowed_for(spike_of, noise, expected):
    """The original is exact in int8, so nothing else explains the noise."""
    assert (
        judge_spikes([spike_of(SQUARE + 0.01 * RANK_ONE + noise * NOISE, SQUARE)] * 2) == expected
    )


@pytest.mark.parametrize(("spread", "is_smoothing"), [(0.0046, False), (0.005, True)])
def test_the_least_smoothing_that_is_taken_out_of_the_error(spike_of, spread, is_smoothing):
    ours = (SQUARE + 0.01 * RANK_ONE) * (1 + spread * chequers(1))
    assert (spike_of(ours, SQUARE).rest < 2) is is_smoothing
