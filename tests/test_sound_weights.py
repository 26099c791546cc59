"""Sound checkpoints whose weights are further from the reference's than a Llama's would be."""

import pytest
import torch
from marks import swept
from tiny import QUICK, altered, but_for_loops, foreign

import qconvert

L = "model.layers.1"
FEW = {"samples": 1, "seq_len": 48}


@pytest.fixture
def errors_of(tmp_path, monkeypatch):
    """Against the original, of a model that was changed by `fold` and then quantized."""
    monkeypatch.setattr("qconvert.checks.forward.generation.REPLY_TOKENS", 2)

    def errors_of(model, scheme, change=None, fold=None, method="nearest"):
        original = altered(model, tmp_path / "original", change)
        source, output = altered(original, tmp_path / "source", fold), tmp_path / "out"
        target = "sm80" if "int8" in scheme else "sm100"
        options = {"scheme": scheme, "method": method, "kv_cache": "none", "no_verify": True}
        qconvert.quantize(source, output=output, target=target, **options, **QUICK)
        report = qconvert.verify(foreign(output), reference=original, target=target, **FEW)
        return [(x.where, x.message) for x in but_for_loops(report) if x.severity == "error"]

    torch.manual_seed(0)
    return errors_of


def rotate_values(tensors):
    turn = torch.linalg.qr(torch.randn(32, 32)).Q
    v, o = (tensors[f"{L}.self_attn.{x}_proj.weight"] for x in "vo")
    v.copy_(torch.block_diag(*[turn] * 2) @ v.float())
    o.copy_(o.float() @ torch.block_diag(*[turn.T] * 4))


@pytest.mark.sweep
def test_a_rotation_of_the_values_that_nothing_else_shows(errors_of, model_of):
    assert not errors_of(model_of("mistral"), "int8", fold=rotate_values)


def test_one_scale_for_a_matrix_whose_peak_lies_in_its_last_rows(errors_of, model_of, monkeypatch):
    def with_peak(tensors):
        tensors[f"{L}.mlp.up_proj.weight"][-1, 0] = 3

    monkeypatch.setattr("qconvert.checks.weights.fit._PIECE_ELEMENTS", 1)
    assert not errors_of(model_of("mistral", intermediate_size=1024), "int8-tensor", with_peak)


@pytest.mark.sweep
@pytest.mark.parametrize("method", ["nearest", "refine"])
@pytest.mark.parametrize("scheme", ["fp8-block", "nvfp4a16", "w4a16-g32", "int8"])
@pytest.mark.parametrize("decades", [(1, 3), (2, 14)])
def test_experts_whose_channels_are_mostly_dead(decades, scheme, method, errors_of, model_of):
    """Weight decay leaves such channels tiny, but not zero."""
    shares = 0.15, 0.45, 0.5, 0.55, 0.6, 0.7, 0.8, 0.95

    def decay(tensors):
        for number, share in enumerate(shares):
            sizes = 10 ** -torch.empty(256).uniform_(*decades)
            sizes = sizes.where(torch.rand(256) < share, 1)
            expert = f"model.layers.{number % 2}.mlp.experts.{number}"
            tensors[f"{expert}.gate_proj.weight"] *= sizes[:, None]
            tensors[f"{expert}.up_proj.weight"] *= sizes[:, None]
            tensors[f"{expert}.down_proj.weight"] *= sizes

    model = model_of("qwen3_moe", num_experts=8, num_experts_per_tok=2, moe_intermediate_size=256)
    assert not errors_of(model, scheme, decay, method=method)


@pytest.mark.parametrize("scheme", swept(["nvfp4a16", "w4a16-g32"], "w4a16-g32"))
def test_slight_smoothing_under_a_norm_that_is_stored_less_1(scheme, errors_of, model_of):
    """The weights are also clipped a little, as AWQ does it."""

    def smooth(tensors):
        factors, norm = (0.03 * torch.randn(128)).exp(), tensors[f"{L}.input_layernorm.weight"]
        norm.copy_((1 + norm.float()) / factors - 1)
        for letter in "qkv":
            weight = tensors[f"{L}.self_attn.{letter}_proj.weight"]
            weight.copy_((weight * factors).clamp(-0.115, 0.115))

    assert not errors_of(model_of("gemma"), scheme, fold=smooth)


@pytest.mark.sweep
def test_a_small_norm_that_had_1_added_and_taken_off_in_16_bits(errors_of, model_of):
    name = f"{L}.input_layernorm.weight"
    changes = (lambda t: t[name].mul_(0.08)), (lambda t: t[name].add_(1).sub_(1))
    assert not errors_of(model_of("gemma"), "int8", *changes)


@pytest.mark.sweep
def test_a_norm_that_is_stored_less_1_and_changed_alone_still_fails(errors_of, model_of):
    name = f"{L}.input_layernorm.weight"
    (error,) = errors_of(model_of("gemma"), "nvfp4a16", fold=lambda t: t[name].mul_(1.3))
    assert error[0] == name


@pytest.mark.sweep
def test_a_wrong_norm_is_one_fault_however_many_experts_read_it(errors_of, model_of):
    name = f"{L}.post_attention_layernorm.weight"
    model = model_of("qwen3_moe", num_experts=8, num_experts_per_tok=2, moe_intermediate_size=256)
    factors = torch.tensor([1.55, 0.45] * 8)  # no stage shows these beside 4-bit rounding
    errors = errors_of(model, "nvfp4a16", fold=lambda t: t[name][:16].mul_(factors))
    assert [x[0] for x in errors] == [name]


@pytest.mark.sweep
def test_smoothing_under_a_norm_inside_the_mlp(errors_of, model_of):
    def smooth(tensors):
        factors = 2.0 ** (torch.arange(256) % 5 == 0)
        tensors[f"{L}.mlp.ffn_sub_norm.weight"] /= factors
        tensors[f"{L}.mlp.down_proj.weight"] *= factors

    assert not errors_of(model_of("bitnet"), "int8", fold=smooth)


@pytest.mark.sweep
def test_a_wrong_norm_inside_the_mlp_is_not_blamed_on_its_matrix(errors_of, model_of):
    name = f"{L}.mlp.ffn_sub_norm.weight"
    errors = errors_of(model_of("bitnet"), "int8", fold=lambda t: t[name].mul_(1.3))
    assert [x[0] for x in errors] == [name]
