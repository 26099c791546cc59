"""`refine` turns pairs of a head's channels for an fp8 KV cache. Nothing else may notice."""

import math
import shutil

import peft_adapters as peft
import pytest
import tiny
import torch
from marks import swept
from test_refine import assert_same_function, passed_back, plan_of

import qconvert
from qconvert import QconvertError
from qconvert.adapters.folds import read_folds
from qconvert.formats.fp8 import through_cache
from qconvert.methods.refine import saved_state
from qconvert.methods.refine.cache_folds import cache_fold
from qconvert.methods.refine.cache_noise import ANGLES, SIZES, noise_table
from qconvert.methods.refine.fold_sites import pair_guesses
from qconvert.methods.refine.folds import Folds
from qconvert.reports.figures import cache_trade
from qconvert.reports.report import Report

sweep = pytest.mark.sweep
REFINE = {"target": "h100", "method": "refine", "kv_cache": "fp8", "no_verify": True, **tiny.QUICK}
ATTENTION = "model.layers.1.self_attn"


def fp8_plan(model, **changes):
    return plan_of(model, **{"scheme": "fp8", "target": "h100", "kv_cache": "fp8"} | changes)


@pytest.fixture(scope="module")
def turned(checkpoint_of):
    return checkpoint_of("fp8-dynamic", "h100", method="refine")


def test_the_table_foretells_the_error_of_real_rounding():
    torch.manual_seed(0)
    values = torch.tensor([9.0, -4.0]) + torch.randn(1, 20000, 2)
    gradients = torch.randn(1, 20000, 1) * torch.tensor([1.0, 0.7])
    (table,) = noise_table(values, gradients, torch.tensor([[0], [1]]), 1, 0.0)
    for angle, size in ((0, 0), (7, 20), (30, 5), (41, 27)):
        shift = torch.polar(*torch.tensor([2 ** (size / SIZES), angle / ANGLES * math.pi / 2]))
        moved = torch.view_as_real(torch.view_as_complex(values) * shift)
        errors = torch.view_as_complex(through_cache(moved, torch.ones(1)) - moved) / shift
        real = (torch.view_as_real(errors) * gradients).sum(2).square().sum()
        assert table[angle, size].item() == pytest.approx(real.item(), rel=0.1)
    assert table.max() > 3 * table.min()


def test_the_scores_of_unseen_tokens_lose_less_on_the_grid_that_is_chosen(model_of):
    """As in real heads, q and k are nearly constant, and nearly at right angles in each pair."""
    layout = fp8_plan(model_of()).layout
    site = next(pair_guesses(layout, layout.by_block["model.layers.1"]))[0]
    torch.manual_seed(0)
    means = torch.polar(5 + 5 * torch.rand(2, 1, 16), 7 * torch.rand(2, 1, 16))

    def drawn(mean):
        values = torch.cat([mean.real, mean.imag], 2)
        return values + 0.4 * torch.randn(len(mean), 300, 32)

    def tokens():
        return drawn((means * (-0.3 + 1j)).repeat_interleave(2, 0)), drawn(means)

    def error(q, k, folds):
        rounded = []
        for kind, x in (("q", q), ("k", k)):
            rows = folds.rows(f"{ATTENTION}.{kind}_proj", 32 * len(x))
            x = rows.apply(x.mT.flatten(0, 1), 0).view(-1, 32, 300).mT if rows else x
            rounded.append(through_cache(x, torch.tensor(folds.grid(ATTENTION, kind) or 1.0)))
        found, expected = (a @ b.repeat_interleave(2, 0).mT for a, b in (rounded, (q, k)))
        return (found - expected).square().mean()

    q, k = tokens()
    seen = {
        (ATTENTION, "q"): (q, k.repeat_interleave(2, 0)),
        (ATTENTION, "k"): (k, 2**0.5 * q[::2]),
    }
    (folds := Folds()).add(cache_fold(site, seen))
    assert error(*(unseen := tokens()), folds) < 0.4 * error(*unseen, Folds())


@pytest.mark.parametrize(
    ("family", "changes", "spans"),
    swept(
        [
            ("phi3", {"partial_rotary_factor": 0.5}, {"keys": 16, "values": 0}),  # fused
            ("qwen3", {}, {"values": 0}),  # q and k have norms
            ("llama", {}, {"keys": 32, "values": 0}),
            ("cohere", {}, {"keys": 0, "values": 0}),  # interleaved
            ("glm", {}, {"keys": 0, "values": 0}),  # and partial
            ("gemma2", {}, {"keys": 32, "values": 0}),
            ("olmo", {"clip_qkv": 8.0}, {}),
            ("gpt_neox", {"num_key_value_heads": 4}, {}),  # fused head by head
        ],
        *("llama", "cohere", "glm", "gemma2", "olmo", "gpt_neox"),
    ),
)
def test_only_exact_turns_are_made(family, changes, spans, model_of, tmp_path):
    plan = fp8_plan(model_of(family, **changes))
    result = passed_back(plan, tmp_path)
    for block in result.blocks:
        folds, findings = result.saved.folds(block, plan.layout)
        assert {x.site.kind: x.site.span for x in folds} == spans and not findings
        assert all(x.angles.abs().mean() > 0.1 for x in folds)
    assert_same_function(plan, result.folds)


@sweep
def test_a_block_without_rope_does_not_vouch_for_the_others(tmp_path):
    kinds = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 64}
    plan = fp8_plan(tiny.make_model(tmp_path / "model", "cohere2", **kinds))
    result = passed_back(plan, tmp_path)
    spans = [result.saved.folds(x, plan.layout)[0][0].site.span for x in result.blocks]
    assert spans == [32, 0]
    assert_same_function(plan, result.folds)


@sweep
@pytest.mark.parametrize("family", ["qwen2_5_vl", "mixtral", "qwen3_5"])
def test_images_experts_and_gated_attention_keep_their_function(family, family_of, tmp_path):
    plan = fp8_plan(family_of(family))
    folds = passed_back(plan, tmp_path).folds
    is_turned = [folds.grid(x, y) is not None for x in plan.layout.attention for y in "kv"]
    assert is_turned and set(is_turned) == {family != "qwen3_5"}
    assert_same_function(plan, folds)


@pytest.mark.parametrize(
    ("changes", "kinds"),
    [
        ({}, "qkv"),
        ({"target": "sm120"}, "kv"),
        ({"target": "sm120,h100"}, "qkv"),
        ({"method": "auto"}, ""),
        ({"kv_cache": "none"}, ""),
    ],
)
def test_adapters_fit_unless_refine_meets_an_fp8_cache(changes, kinds, model_of):
    plan = fp8_plan(model_of("qwen3"), **changes)
    assert plan.turned_kinds == tuple(kinds) and plan.fits_adapters == (not kinds)


def test_the_scales_lie_on_the_grid_that_the_folds_count_on(turned):
    tensors = tiny.read_tensors(turned)
    steps = {x: tensors[f"{ATTENTION}.{x}_scale"].log2().item() for x in "qkv"}
    assert steps["q"] % 1 == steps["v"] % 1 == 0
    assert steps["k"] * SIZES == pytest.approx(round(steps["k"] * SIZES), abs=1e-3)


def test_saved_folds_come_back_whole(model_of, tmp_path):
    layout = fp8_plan(model_of()).layout
    site = next(pair_guesses(layout, layout.by_block["model.layers.1"]))[0]
    values = {x: 3 + torch.rand(heads, 9, 32) for x, heads in (("q", 4), ("k", 2))}
    fold = cache_fold(site, {(ATTENTION, kind): (x, x) for kind, x in values.items()})
    (saved := saved_state.SavedState(tmp_path)).save_folds("block", [fold], [])
    (found,), _ = saved.folds("block", layout)
    assert (found.site, found.grid) == (site, fold.grid) and found.angles.equal(fold.angles)


def judged(folder, reference):
    given = {"reference": reference, "target": "h100", "dtype": "float32", **tiny.QUICK}
    return qconvert.verify(folder, **given)


def test_verify_passes_it_without_its_record(turned, model_of, tmp_path):
    folder = tiny.foreign(shutil.copytree(turned, tmp_path / "copy"))
    (folder / "qconvert.folds").unlink()
    report = judged(folder, model_of())
    assert report.verdict == "pass" and not tiny.but_for_loops(report)


@sweep
@pytest.mark.parametrize(
    ("family", "changes", "scheme"),
    [
        ("phi3", {"partial_rotary_factor": 0.5}, "fp8-dynamic"),
        ("phi3", {}, "int8"),
        ("llama", {}, "int8"),
        ("llama", {}, "w8a16"),
        ("cohere", {}, "fp8-block"),
        ("qwen3", {}, "fp8-tensor-static"),
    ],
)
def test_verify_passes_other_families_and_schemes(family, changes, scheme, model_of, tmp_path):
    model = model_of(family, **changes)
    qconvert.quantize(model, output=tmp_path / "out", scheme=scheme, **REFINE)
    moves = read_folds(tmp_path / "out" / "qconvert.folds").values()
    assert any(x.rows.angles is not None for x in moves)
    report = judged(tiny.foreign(tmp_path / "out"), model)
    assert report.verdict == "pass", report.findings


def lose_rows(codes):
    codes.view(torch.uint8)[40:42] = codes.view(torch.uint8)[40:42].roll(1, 1)


@pytest.mark.parametrize("matrix", swept(["q", "k", "v", "o"], "q", "k", "o"))
def test_two_wrong_rows_of_a_turned_matrix_are_still_named(matrix, turned, model_of, tmp_path):
    name = f"{ATTENTION}.{matrix}_proj"
    damaged = tiny.altered(turned, tmp_path / "copy", lambda x: lose_rows(x[f"{name}.weight"]))
    errors = [x for x in judged(damaged, model_of()).findings if x.severity == "error"]
    assert errors and {x.where.removesuffix(".weight") for x in errors} == {name}


@sweep
def test_keys_that_were_not_turned_with_their_queries_fail(
    turned, checkpoint_of, model_of, tmp_path
):
    plain = tiny.read_tensors(checkpoint_of("fp8-dynamic", "h100"))
    keys = {name: x for name, x in plain.items() if name.startswith(f"{ATTENTION}.k_proj.")}
    report = judged(tiny.altered(turned, tmp_path / "copy", lambda x: x.update(keys)), model_of())
    assert report.verdict == "fail"


@pytest.mark.parametrize("family", swept(["llama", "phi3"], "phi3"))
def test_an_adapter_is_turned_too(family, model_of, tmp_path, monkeypatch):
    from test_adapt import assert_exact, refine_run, unrounded

    base, seen, study = model_of(family), [], refine_run.study

    def watched(context):
        seen.extend([context.plan, (backward := study(context)).folds])
        return backward

    monkeypatch.setattr(refine_run, "study", watched)
    qconvert.quantize(base, output=tmp_path / "out", scheme="fp8", **REFINE)
    unrounded(*seen, tmp_path / "exact")
    settings = {"target_modules": "all-linear", "bias": "all"}
    assert_exact(base, tmp_path / "out", tmp_path / "exact", tmp_path, **settings)


def test_dora_on_turned_rows_is_refused(turned, model_of, tmp_path):
    peft.trained(model_of(), tmp_path / "adapter", use_dora=True, target_modules=["q_proj"])
    with pytest.raises(QconvertError, match=r"pairs of rows were turned.*--adapter"):
        qconvert.adapt(tmp_path / "adapter", checkpoint=turned, output=tmp_path / "new")


def test_the_report_weighs_a_16_bit_cache_only_where_the_cache_loses_most(turned, model_of):
    report = Report(metrics={"kl_mean": 0.04})
    assert not list(cache_trade(report))
    report.breakdown["causes"] = {"weights": 0.01, "activations": 0.02, "kv_cache": 0.019}
    assert not list(cache_trade(report))
    report.breakdown["causes"]["kv_cache"] = 0.03
    said = " ".join(cache_trade(report))
    assert "50% of the loss" in said and "KL of about 0.02," in said and "half as many" in said
    report.capacity = qconvert.verify(turned, static=True, target="h100").capacity
    report.capacity[0] |= {"tp": 2}  # where 16-bit weights need two cards
    report.capacity[0]["after"]["by_tp"] = {"1": 620_000, "2": 2_000_000}
    assert "310,000 tokens of cache in place of 620,000, on 1 x" in " ".join(cache_trade(report))
    assert "--kv-cache none" in said
    by_flag = qconvert.verify(model_of(), static=True, kv_cache_dtype="fp8", target="h100")
    report.findings = by_flag.findings
    assert "a 16-bit --kv-cache-dtype would leave" in " ".join(cache_trade(report))
