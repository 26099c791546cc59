"""Damage is traced to one tensor, and the finding says what is wrong with it."""

import pytest
import torch
from tiny import altered, but_for_loops, foreign

import qconvert
from qconvert.checkpoint.read import open_checkpoint
from qconvert.checks.contents import read_contents
from qconvert.checks.weights.against_reference import measure, our_rows
from qconvert.runtime.weights import AS_INTENDED, Weights, stored_weights

L = "model.layers.1"
Q, V, OUT = (f"{L}.self_attn.{x}_proj" for x in "qvo")
GATE, UP, DOWN = (f"{L}.mlp.{x}_proj" for x in ("gate", "up", "down"))
SCALE, NORM = "weight_scale", f"{L}.post_attention_layernorm.weight"
FEW = {"samples": 1, "seq_len": 48}


def vary(tensors):
    """Random weights are all of one size, and so would their scales be."""
    generator = torch.Generator().manual_seed(0)
    for name, x in tensors.items():
        if name.endswith("proj.weight"):
            rows = torch.randn(len(x), 1, generator=generator)
            groups = torch.randn(len(x), x.shape[1] // 32, generator=generator)
            x.mul_((0.25 * (rows + groups.repeat_interleave(32, 1))).exp())


@pytest.fixture(scope="module")
def judge(model_of, tmp_path_factory):
    """The first error, or None, after a change to a checkpoint in some scheme."""
    folder, made = tmp_path_factory.mktemp("culprits"), {}
    original = altered(model_of(), folder / "original", vary)

    def judge(scheme, change):
        target = "sm80" if "int8" in scheme else "sm100" if scheme == "fp8-dynamic" else "sm120"
        if scheme not in made:
            made[scheme] = folder / scheme
            options = {"scheme": scheme, "method": "nearest", "no_verify": True, "samples": 4}
            qconvert.quantize(original, output=made[scheme], target=target, seq_len=64, **options)
            foreign(made[scheme])
        bad = altered(made[scheme], tmp_path_factory.mktemp("bad") / "x", change)
        report = qconvert.verify(bad, reference=original, target=target, **FEW)
        return next((x for x in but_for_loops(report) if x.severity == "error"), None)

    return judge


def case(scheme, name, change, words, is_quick=False):
    marks = () if is_quick else pytest.mark.sweep
    return pytest.param(scheme, name, change, words, marks=marks, id=f"{name[15:]} {words}")


def one_row(factor):
    return lambda x: torch.cat([x[:9], x[9:10] * factor, x[10:]])


def one_group(x):
    x[9, 1] *= 4
    return x


def one_patch(x):
    x[64:128, 1] *= 0.6
    return x


def one_zero_point(x):
    x[1] ^= 8  # row 8's, in every group
    return x


ASYM = "w4a16-g32-asym"


@pytest.mark.parametrize(
    ("scheme", "name", "change", "words"),
    [
        case(ASYM, f"{DOWN}.{SCALE}", lambda x: x.T.reshape(x.shape), "is transposed", True),
        case(ASYM, f"{OUT}.{SCALE}", one_group, "1 of its 512 values: [9, 1] is", True),
        case(ASYM, f"{UP}.weight_zero_point", one_zero_point, "with a constant added", True),
        case(ASYM, f"{L}.self_attn.k_scale", lambda x: x / 6, "too small: the keys", True),
        case(ASYM, f"{GATE}.{SCALE}", one_patch, "is wrong in 64 of its"),
        case(ASYM, f"{GATE}.{SCALE}", lambda x: x.flip(0), "its rows in another order"),
        case(ASYM, f"{Q}.{SCALE}", one_row(2), "times too large"),
        case(ASYM, f"{V}.{SCALE}", lambda x: x * 0.8, "times too small"),
        case(ASYM, f"{OUT}.bias", lambda x: x * 1.3, "30% off the reference's"),
        case(ASYM, NORM, lambda x: x * 1.3, "30% off the reference's"),
        case("int8", f"{UP}.{SCALE}", one_row(1.5), "[9, 0] is 1.5 times too large"),
        case("int8", f"{OUT}.{SCALE}", torch.reciprocal, "is inverted"),
        case("int8", f"{DOWN}.{SCALE}", lambda x: x.roll(1, 0), "is shifted by one row"),
        case("int8", f"{V}.{SCALE}", torch.neg, "has the wrong sign"),
        case("fp8-dynamic", f"{L}.self_attn.v_scale", lambda x: x * 2**17, "too large: the values"),
        case("fp8-dynamic", f"{L}.self_attn.q_scale", lambda x: x / 8, "too small: the queries"),
        case("fp8-block", f"{DOWN}.{SCALE}", lambda x: x * 2, "is 2.0 times too large"),
        case("fp8-static", f"{OUT}.input_scale", lambda x: x / 8, "too small: the inputs"),
        case("fp8-static", f"{DOWN}.input_scale", torch.reciprocal, "is inverted: it is"),
        case("int8-static-asym", f"{OUT}.input_zero_point", lambda x: x * 0 + 120, "is 120, where"),
        case("nvfp4", f"{DOWN}.weight_global_scale", lambda x: x * 2, "2.0 times too large"),
        case("nvfp4", f"{OUT}.weight_global_scale", torch.reciprocal, "is inverted"),
        case("nvfp4", f"{OUT}.input_global_scale", lambda x: x * 16, "too large: the inputs"),
    ],
)
def test_a_wrong_scale_or_vector_is_named_with_its_fault(judge, scheme, name, change, words):
    finding = judge(scheme, lambda tensors: tensors.update({name: change(tensors[name])}))
    assert finding.where == name and finding.message.startswith(name) and words in finding.message


@pytest.mark.sweep
@pytest.mark.parametrize("tried", [1 << 16, 256])
def test_swapped_scales_name_each_other(judge, tried, monkeypatch):
    monkeypatch.setattr("qconvert.checks.forward.culprits.weight_scales._TRIED_SCALES", tried)
    one, other = f"{GATE}.{SCALE}", f"{UP}.{SCALE}"
    finding = judge(ASYM, lambda t: t.update({one: t[other], other: t[one]}))
    (partner,) = {one, other} - {finding.where}
    assert f"is swapped with that of {partner.rpartition('.')[0]}" in finding.message


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("module", "change"),
    [(V, lambda x: x.flip(1)), (DOWN, lambda x: x.clamp(-31, 31)), (Q, lambda x: x.T.contiguous())],
)
def test_wrong_codes_are_not_blamed_on_the_scales(judge, module, change):
    name = f"{module}.weight"
    assert judge("int8", lambda t: t.update({name: change(t[name])})).where == module


@pytest.mark.sweep
def test_rows_that_move_without_their_columns_are_at_fault(judge):
    def shift(tensors):
        for name in [x for x in tensors if x.startswith((GATE, UP))]:
            tensors[name] = tensors[name].roll(1, 0)

    assert judge("int8", shift).where in (GATE, UP)


@pytest.mark.sweep
def test_factors_that_undo_each_other_pass(judge):
    def fold(tensors):
        for module, rows, factor in ((Q, 64, 2), (f"{L}.self_attn.k_proj", 32, 0.5)):
            tensors[f"{module}.{SCALE}"][:rows] *= factor
            tensors[f"{module}.bias"][:rows] *= factor

    assert judge("int8", fold) is None


@pytest.mark.sweep
@pytest.mark.parametrize("columns", [slice(33, 61), slice(40, 43)])
def test_a_few_lost_columns_are_found(judge, columns):
    assert judge("int8", lambda t: t[f"{OUT}.weight"][:, columns].zero_()).where == OUT


def test_a_changed_setting_comes_before_the_tensors_that_it_orphans(
    checkpoint_of, model_of, tmp_path
):
    bad = altered(checkpoint_of(), tmp_path / "bad", config=lambda x: x.update(num_hidden_layers=1))
    report = qconvert.verify(bad, reference=model_of(), static=True)
    assert report.findings[0].where == "num_hidden_layers"


@pytest.mark.sweep
def test_damaged_rows_of_a_reordered_mlp_are_not_blamed_on_its_down_projection(judge):
    def reorder_and_damage(tensors):
        order = torch.randperm(256, generator=torch.Generator().manual_seed(0))
        for name in [x for x in tensors if x.startswith((GATE, UP))]:
            tensors[name] = tensors[name][order]
        tensors[f"{DOWN}.weight"] = tensors[f"{DOWN}.weight"][:, order].contiguous()
        tensors[f"{UP}.weight"] = tensors[f"{UP}.weight"].flip(1)

    assert judge("int8", reorder_and_damage).where == UP


@pytest.mark.sweep
def test_scales_that_are_rightly_negative_can_be_too_large(judge):
    def negate_and_double(tensors):
        tensors[f"{DOWN}.weight"] = -tensors[f"{DOWN}.weight"].clamp(min=-127)
        tensors[f"{DOWN}.{SCALE}"] *= -2

    assert f"{DOWN}.{SCALE} is 2.0 times too large" in judge("int8", negate_and_double).message


@pytest.mark.sweep
def test_scales_of_either_sign_can_be_misplaced(judge):
    def sign_and_shift(tensors):
        codes, name = tensors[f"{DOWN}.weight"], f"{DOWN}.{SCALE}"
        signs = (
            torch.randint(2, (len(codes), 1), generator=torch.Generator().manual_seed(0)) * 2 - 1
        )
        tensors[f"{DOWN}.weight"] = codes.clamp(min=-127) * signs.to(codes.dtype)
        tensors[name] = (tensors[name] * signs).roll(1, 0)

    assert f"{DOWN}.{SCALE} is shifted by one row" in judge("int8", sign_and_shift).message


def test_a_matrix_that_is_something_else_fails_however_noisy_the_baseline(judge, monkeypatch):
    """Static int8 may lose so much by itself that no stage stands out."""
    monkeypatch.setattr("qconvert.checks.forward.layer_damage._fault", lambda *_: None)
    monkeypatch.setattr("qconvert.checks.forward.culprits.choice.Culprits._doubts", lambda *_: {})
    name = f"{DOWN}.weight_packed"
    finding = judge(ASYM, lambda t: t.update({name: t[name].roll(1, 0)}))
    assert (finding.code, finding.where) == ("weight-damaged", DOWN)


@pytest.mark.sweep
def test_a_lost_patch_is_found_on_real_inputs(judge):
    finding = judge("int8", lambda t: t[f"{V}.weight"][:20, 50:54].zero_())
    assert finding.where == V


@pytest.mark.sweep
def test_smoothing_of_a_few_channels_under_a_small_norm_passes(model_of, tmp_path):
    """Most factors are 1 whether or not the norm is taken to be stored less 1."""

    def smooth(tensors):
        factors = 2.0 ** (torch.arange(128) % 5 == 0)
        tensors[NORM] /= factors
        for module in (GATE, UP):
            tensors[f"{module}.weight"] *= factors

    original = altered(model_of(), tmp_path / "original", lambda t: t[NORM].mul_(0.2))
    changed = altered(original, tmp_path / "changed", smooth)
    assert qconvert.verify(changed, reference=original, target="sm80", **FEW).verdict == "pass"


@pytest.mark.sweep
def test_reordered_channels_with_all_but_equal_rows_are_told_apart(model_of, tmp_path):
    """GPT-2's first block has such rows."""

    def twin(tensors):
        for name in (f"{GATE}.weight", f"{UP}.weight"):
            tensors[name][1:8] = tensors[name][0]

    def reorder(tensors):
        order = torch.randperm(256, generator=torch.Generator().manual_seed(0))
        for name in [x for x in tensors if x.startswith((GATE, UP))]:
            tensors[name] = tensors[name][order]
        tensors[f"{DOWN}.weight"] = tensors[f"{DOWN}.weight"][:, order].contiguous()

    original = altered(model_of(), tmp_path / "original", twin)
    changed = altered(original, tmp_path / "changed", reorder)
    contents, cpu = read_contents(open_checkpoint(changed)), torch.device("cpu")
    found = measure(contents, Weights(contents.checkpoint), open_checkpoint(original), cpu)
    assert found[DOWN].error < 1e-3


def test_rows_that_start_inside_a_block_get_their_own_scales(checkpoint_of):
    """As a head of 96 channels does."""
    contents = read_contents(open_checkpoint(checkpoint_of("fp8-block")))
    weights = stored_weights(contents.checkpoint, contents.layout, contents.schemes, AS_INTENDED)
    rows = our_rows(weights, UP, torch.device("cpu"))
    assert rows(96, 192).equal(rows(0, 256)[96:192])
