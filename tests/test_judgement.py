"""Broken or only lossy: what must pass, what must be named, and the statistics."""

import json

import pytest
import torch
from tiny import QUICK, altered, but_for_loops, by_code, foreign

import qconvert
from qconvert.checks.forward.generation import check_endings
from qconvert.checks.forward.metrics import metrics, score
from qconvert.checks.weights import against_reference
from qconvert.checks.weights.fit import Pair, column_factors, fit

L = "model.layers.1"
PLAIN = {"attention_bias": False, "mlp_bias": False}


def verify(folder, **options):
    return qconvert.verify(folder, **(QUICK | options))


def quantized(source, output, scheme="nvfp4"):
    options = {"scheme": scheme, "target": "sm120", "method": "nearest", "no_verify": True, **QUICK}
    qconvert.quantize(source, output=output, **options)
    return foreign(output)


def smooth_and_permute(tensors):
    generator = torch.Generator().manual_seed(0)
    for layer in ("model.layers.0", L):
        factors = 2 ** torch.randn(128, generator=generator).mul(0.5)
        tensors[f"{layer}.input_layernorm.weight"] /= factors
        for part in "qkv":
            tensors[f"{layer}.self_attn.{part}_proj.weight"] *= factors
        order = torch.randperm(256, generator=generator)
        for part, axis in (("gate", 0), ("up", 0), ("down", 1)):
            name = f"{layer}.mlp.{part}_proj.weight"
            tensors[name] = tensors[name].index_select(axis, order)


def rotate(tensors):
    """As QuaRot does: each norm is folded into its readers, and the residual stream is turned."""
    turn, _ = torch.linalg.qr(torch.randn(128, 128, generator=torch.Generator().manual_seed(0)))
    readers = {"model.norm": ["lm_head"]}
    for layer in ("model.layers.0", L):
        readers[f"{layer}.input_layernorm"] = [f"{layer}.self_attn.{x}_proj" for x in "qkv"]
        readers[f"{layer}.post_attention_layernorm"] = [
            f"{layer}.mlp.{x}_proj" for x in ("gate", "up")
        ]
        for name in (f"{layer}.self_attn.o_proj.weight", f"{layer}.mlp.down_proj.weight"):
            tensors[name] = (turn.T @ tensors[name].float()).bfloat16()
    for norm, modules in readers.items():
        for name in (f"{module}.weight" for module in modules):
            tensors[name] = (tensors[name].float() * tensors[f"{norm}.weight"] @ turn).bfloat16()
        tensors[f"{norm}.weight"].fill_(1)
    tensors["model.embed_tokens.weight"] = (
        tensors["model.embed_tokens.weight"].float() @ turn
    ).bfloat16()


@pytest.mark.parametrize("change", [smooth_and_permute, rotate])
def test_an_equivalent_model_passes_and_a_fault_in_it_is_still_named(model_of, tmp_path, change):
    original = model_of(**PLAIN)
    sound = quantized(altered(original, tmp_path / "changed", change), tmp_path / "sound")
    assert but_for_loops(verify(sound, reference=original)) == []
    name = f"{L}.self_attn.o_proj.weight_global_scale"
    bad = altered(sound, tmp_path / "bad", lambda tensors: tensors[name].mul_(1.5))
    finding = by_code(verify(bad, reference=original))["layer-damaged"]
    where = L if change is rotate else name  # rotated weights are not compared
    assert (finding.where, finding.count, f"{L}.self_attn " in finding.message) == (where, 1, True)


def test_int8_that_is_badly_balanced_is_lossy_but_not_damaged(model_of, tmp_path):
    def unread(tensors):
        for part in ("gate", "up"):
            tensors[f"{L}.mlp.{part}_proj.weight"][:, 0] = 0

    original, norm = altered(model_of(), tmp_path / "model", unread), "post_attention_layernorm"
    source = altered(original, tmp_path / "changed", lambda t: t[f"{L}.{norm}.weight"][0].mul_(64))
    report = verify(quantized(source, tmp_path / "out", "int8"), reference=original)
    (mlp,) = (x for x in report.layers if x["name"] == f"{L}.mlp")
    assert mlp["error_of_weights"] < 2 * mlp["yardstick"] < mlp["error"]
    assert report.verdict == "pass"


def test_the_tensor_that_stands_out_in_a_damaged_block_is_named(checkpoint_of, tmp_path):
    name = f"{L}.self_attn.k_proj"
    bad = altered(checkpoint_of(), tmp_path / "bad", lambda t: t[f"{name}.weight_scale"].mul_(2))
    report = verify(bad)
    assert f"{name}.weight_scale is 2.0 times too large" in by_code(report)["layer-damaged"].message
    assert [x["name"] for x in report.layers if x["damaged"] and x["kind"] == "block"] == [L]


def test_a_few_wrong_rows_are_found_below_the_noise(checkpoint_of, tmp_path):
    name = f"{L}.mlp.up_proj"  # whose rows `refine` has reordered
    bad = altered(
        checkpoint_of("nvfp4"), tmp_path / "bad", lambda t: t[f"{name}.weight_packed"][-2:].zero_()
    )
    (finding,) = but_for_loops(verify(bad))
    assert (finding.code, finding.where, "row 254" in finding.message) == (
        "weight-damaged",
        name,
        True,
    )


@pytest.mark.parametrize(
    ("kept", "added", "start", "is_fault"),
    [(0.72, 1.7, 0, False), (0.95, 4.2, 0, False), (0.95, 4.2, 64, True), (0.6, 0.0, 0, True)],
)
def test_a_row_that_gptq_turned_is_judged_on_real_inputs(
    model_of, tmp_path, kept, added, start, is_fault
):
    """GPTQ moves rows of SmolLM2 as far as the first two, along inputs that hardly occur."""

    def silence(tensors):
        for leaf in ("weight", "bias"):
            tensors[f"{L}.mlp.up_proj.{leaf}"][:64] *= 0.01

    def turn(tensors):
        row = tensors[f"{L}.mlp.down_proj.weight"][7]
        move = added * row[start : start + 64].roll(1)
        row[: 64 if added else None] *= kept
        row[start : start + 64] += move

    original = altered(model_of(), tmp_path / "original", silence)
    out = quantized(altered(original, tmp_path / "changed", turn), tmp_path / "out")
    assert ("weight-damaged" in by_code(verify(out, reference=original))) == is_fault


def test_smoothing_that_makes_rounding_worse_is_lossy_but_not_damaged(model_of, tmp_path):
    def smooth(tensors):
        factors = torch.ones(128)
        factors[::3] = 16
        tensors[f"{L}.post_attention_layernorm.weight"] /= factors
        for part in ("gate", "up"):
            tensors[f"{L}.mlp.{part}_proj.weight"] *= factors

    def mlp_of(source, name):
        report = verify(quantized(source, tmp_path / name, "w8a16-g64"), reference=model_of())
        return report.verdict, next(x for x in report.layers if x["name"] == f"{L}.mlp")

    verdict, smoothed = mlp_of(altered(model_of(), tmp_path / "changed", smooth), "smoothed")
    assert smoothed["error"] > 2 * mlp_of(model_of(), "plain")[1]["yardstick"] + 2**-6
    assert verdict == "pass"


def test_misplaced_block_scales_are_found_below_the_noise(checkpoint_of, tmp_path):
    name = f"{L}.mlp.gate_proj"

    def shift(tensors):
        scales = tensors[f"{name}.weight_scale"].view(torch.uint8)
        scales.copy_(scales.roll(1, dims=1))

    finding = by_code(verify(altered(checkpoint_of("nvfp4"), tmp_path / "bad", shift)))[
        "weight-damaged"
    ]
    assert (finding.where, finding.count) == (f"{name}.weight_scale", 1)
    assert "is shifted by one column" in finding.message


def test_smoothing_that_left_the_norm_out_is_found_below_the_noise(model_of, tmp_path):
    def smooth_weights(tensors):
        factors = 1 + 0.12 * torch.randn(128, generator=torch.Generator().manual_seed(0))
        for part in ("gate", "up"):
            tensors[f"{L}.mlp.{part}_proj.weight"] *= factors

    bad = quantized(altered(model_of(), tmp_path / "changed", smooth_weights), tmp_path / "bad")
    (finding,) = but_for_loops(verify(bad, reference=model_of()))
    assert finding.where in (f"{L}.mlp.gate_proj", f"{L}.mlp.up_proj")
    assert "columns of" in finding.message and "nothing undoes that" in finding.message


def test_a_lost_end_token_fails(model_of, tmp_path):
    def always_stop(tensors):  # one channel that nothing changes, and only the end token reads
        tensors["model.embed_tokens.weight"][:, 0] = 8
        tensors["lm_head.weight"][2, 0] = 2

    source = altered(model_of(), tmp_path / "model", always_stop)
    bad = altered(source, tmp_path / "bad", lambda tensors: tensors["lm_head.weight"][2].zero_())
    assert "reply-endless" in by_code(verify(bad, reference=source))
    stops, goes_on = torch.tensor([0.0, 9]), torch.tensor([9.0, 0])
    assert not list(check_endings([(goes_on, goes_on)] * 4, {1}, ""))
    assert not list(check_endings([(goes_on, stops), *[(stops, stops)] * 3], {1}, ""))


def test_values_beyond_float16_warn_and_name_the_layer(checkpoint_of, tmp_path):
    def rebalance(tensors):
        tensors[f"{L}.mlp.up_proj.weight_scale"] *= 2.0**20
        tensors[f"{L}.mlp.up_proj.bias"] *= 2.0**20
        tensors[f"{L}.mlp.down_proj.weight_scale"] /= 2.0**20

    report = verify(altered(checkpoint_of(), tmp_path / "wide", rebalance))
    assert [(x.code, x.severity, x.where) for x in but_for_loops(report)] == [
        ("fp16-overflow", "warning", L)
    ]
    first, second = (x["fp16_headroom"] for x in report.layers if x["kind"] == "block")
    assert first > 1000 and second == report.metrics["fp16_headroom"] < 1


def test_a_sibling_of_the_same_shape_is_another_model_not_a_fault(
    checkpoint_of, model_of, tmp_path
):
    def fine_tune(tensors):
        generator = torch.Generator().manual_seed(0)
        for tensor in tensors.values():
            tensor += 0.3 * tensor.float().std() * torch.randn(tensor.shape, generator=generator)

    with pytest.raises(qconvert.QconvertError, match="another model"):
        verify(checkpoint_of(), reference=altered(model_of(), tmp_path / "sibling", fine_tune))


def test_the_causes_are_what_separate_runs_measure(checkpoint_of):
    def run(**options):
        return verify(checkpoint_of(), dtype="float32", **options)

    report, no_cache = run(), run(kv_cache_dtype="bfloat16").metrics["kl_mean"]
    weights = run(kv_cache_dtype="bfloat16", target="sm80").metrics["kl_mean"]
    expected = [weights, no_cache - weights, report.metrics["kl_mean"] - no_cache]
    assert list(report.breakdown["causes"].values()) == pytest.approx(expected, rel=0.02)
    assert 0 < report.metrics["noise_floor_kl"] < weights / 4


def test_the_default_probes_are_of_each_kind_and_one_is_long(model_of, command):
    source = model_of(max_position_embeddings=4096)
    result = command("verify", source, "--reference", source, "--kv-cache-dtype", "fp8", "--json")
    report = json.loads(result.out)
    kinds, positions = report["breakdown"]["kinds"], report["breakdown"]["positions"]
    assert [x["name"] for x in kinds] == [
        "chat",
        "prose",
        "code",
        "maths",
        "tools",
        "languages",
        "long",
    ]
    assert (kinds[-1]["tokens"], positions[-1]["start"]) == (1536, 1024)
    for rows in (kinds, positions, report["breakdown"]["histogram"]):
        assert sum(row["tokens"] for row in rows) == report["metrics"]["tokens"]
    causes = report["breakdown"]["causes"]
    assert causes["weights"] == causes["activations"] == 0 < causes["kv_cache"]
    assert all(set(reply) == {"prompt", "reply", "reference_reply"} for reply in report["replies"])


def test_statistics_equal_their_definitions():
    generator = torch.Generator().manual_seed(0)
    pairs = [
        ((theirs := torch.randn(50, 9, generator=generator)) + noise * theirs.roll(1, 1), theirs)
        for noise in (0.1, 0.3, 0.5, 0.2)
    ]
    scores = [score(*pair, torch.zeros(49, dtype=torch.long)) for pair in pairs]
    each = torch.stack([sample["kl"] for sample in scores])
    found = metrics(scores)
    assert found["kl_stderr"] == pytest.approx(each.mean(1).std().item() / 2)
    assert found["kl_stderr"] > 3 * each.std().item() / 200**0.5  # tokens alone would flatter
    assert found["kl_median"] == pytest.approx(each.flatten().sort().values[99:101].mean().item())
    assert each.flatten().sort().values[-3] <= found["kl_p99"] < found["kl_max"] == each.max()
    ratio = found["perplexity"] / found["reference_perplexity"]
    assert found["perplexity_ratio"] == pytest.approx(ratio)


def test_a_damaged_tower_or_projector_is_named(family_of, tmp_path):
    sound = quantized(family_of("llava"), tmp_path / "sound", "fp8-dynamic")
    block, projector = (
        "vision_tower.vision_model.encoder.layers.0",
        "multi_modal_projector.linear_2",
    )

    def damage(tensors):
        tensors[f"{block}.mlp.fc2.weight"] *= 1.3
        tensors[f"{projector}.weight"] = tensors[f"{projector}.weight"].T.contiguous()

    report = verify(altered(sound, tmp_path / "bad", damage), reference=family_of("llava"))
    finding = by_code(report)["layer-damaged"]
    assert (finding.where, finding.also) == (f"{block}.mlp.fc2", (projector,))


def summary_of(ours, theirs):
    pair = Pair(*(lambda *span, x=x: x[slice(*span)] for x in (ours, theirs)), theirs.shape)
    return against_reference._summarise(fit(pair, False), has_fixed_rows=True, is_quantized=True)


@pytest.mark.parametrize("smoothing", [0, 1])
def test_a_quiet_column_that_gptq_moved_does_not_accuse_another_row(smoothing):
    """As in llm-compressor's fp8 GPTQ of SmolLM2-360M."""
    torch.manual_seed(0)
    theirs = torch.randn(512, 4096)
    theirs[:256, 5], theirs[362, 5] = 0.01, 64
    ours = theirs.clone()
    ours[87, 5] = 6
    found = summary_of(ours * (1 + smoothing * torch.rand(4096)), theirs)
    assert (found.wrong_rows, found.moved_rows) == ([], ())


def test_a_blown_group_does_not_set_the_columns_factors():
    torch.manual_seed(0)
    theirs = torch.randn(256, 256)
    ours = theirs * (1 + torch.rand(256))
    ours[3, :64] *= 1000
    found = summary_of(ours, theirs)
    assert [*found.wrong_rows, *found.moved_rows] == [3] and found.cosine > 0.999


def test_long_rows_that_gptq_moved_far_do_not_set_the_columns_factors():
    """As in the last block of pythia-70m after SmoothQuant and GPTQ, which is sound."""
    torch.manual_seed(0)
    original, factors = torch.randn(1024, 128), torch.rand(128) + 1
    original[::8] *= 20
    found = original + 0.1 * torch.randn_like(original)
    found[::8] += 20 * torch.randn(128, 128)
    fitted = column_factors(found * factors * original, original.square())
    assert (fitted / factors - 1).abs().median() < 0.02
    assert not column_factors(original * 0, original * 0).any()
