"""`--distill` on tiny models."""

import json
import shutil

import families
import pytest
import tiny
import torch
from marks import swept

import qconvert
from qconvert import thresholds
from qconvert.checkpoint.output import write
from qconvert.checkpoint.read import open_checkpoint
from qconvert.methods.distill import rounding
from qconvert.methods.distill.limits import allowed_share
from qconvert.methods.distill.refit import Miss, weight_change
from qconvert.methods.distill.residual import residual_writers
from qconvert.methods.refine.hessian import Hessian
from qconvert.runtime.model import Machine, Model
from qconvert.runtime.scheduler import schedule
from qconvert.runtime.weights import Weights

SETTINGS = {"target": "sm100", "kv_cache": "none", "no_verify": True, **tiny.QUICK}


def fitted(errors_of, samples=16):
    generator, hessian, misses = torch.Generator().manual_seed(0), Hessian(), []
    for _ in range(samples):
        x = torch.randn(64, 48, generator=generator) * torch.linspace(0.5, 3, 48)
        hessian.add(x)
        misses.append(Miss(x, errors_of(x, torch.randn(64, 32, generator=generator))))
    x = torch.cat([miss.inputs for miss in misses])
    plain = torch.linalg.lstsq(x, torch.cat([miss.errors for miss in misses])).solution.T
    return weight_change(misses, hessian.mean(), None, torch.ones(32)), plain, x


def test_the_fit_undoes_an_error_that_the_inputs_explain():
    wrong = torch.randn(32, 48, generator=torch.Generator().manual_seed(1))
    change, _, x = fitted(lambda x, noise: x @ wrong.T + noise)
    assert (x @ (change - wrong).T).square().sum() < 0.25 * (x @ wrong.T).square().sum()


def test_the_fit_leaves_noise_alone():
    change, plain, x = fitted(lambda x, noise: noise)
    assert (x @ change.T).square().sum() < 0.02 * (x @ plain.T).square().sum()


def test_one_sample_or_dead_inputs_change_nothing():
    assert not fitted(lambda x, noise: x[:, :32], samples=1)[0].any()
    dead = [Miss(torch.zeros(8, 16), torch.ones(8, 4))] * 2
    assert weight_change(dead, torch.zeros(16, 16), None, torch.ones(4)).eq(0).all()


@pytest.mark.parametrize(("of_inputs", "most"), [(0.0, 0.01), (0.05, 0.7 * 1.5 * 0.01)])
def test_a_change_that_wins_nothing_back_stays_near_the_weights_own_error(of_inputs, most):
    torch.manual_seed(0)
    weight, change, noise, x, of_x = torch.randn(5, 256, 256)
    given = weight, weight + 0.01 * noise, x, x + of_inputs * of_x
    assert allowed_share(0.1 * change, *given) * 0.1 == pytest.approx(most, rel=0.05)


def test_many_columns_are_not_rescaled():
    torch.manual_seed(0)
    weight, noise, x = torch.randn(3, 256, 256)
    change = weight * 0.3 * (torch.arange(256) % 4 == 0)
    assert 0.3 * allowed_share(change, weight, weight + noise, x, x) < thresholds.CHANNEL_DRIFT


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("llama", ["self_attn.o_proj", "mlp.down_proj"]),
        ("qwen3_moe", ["self_attn.o_proj"]),
        ("olmo2", []),  # norms follow the layers
    ],
)
def test_the_writers_to_the_residual_stream_are_found(family, expected, model_of, family_of):
    folder = family_of(family) if family in families.ALL else model_of(family)
    model = Model(Weights(open_checkpoint(folder)), torch.bfloat16, Machine((torch.device("cpu"),)))
    with schedule([model.job(tiny.sample_ids(32, 0))]) as passes:
        found = residual_writers(model.blocks[0], next(iter(passes))[0])
    assert found == [f"model.layers.0.{x}" for x in expected]


def kl_of(model, output, **settings):
    qconvert.quantize(model, output=output, **SETTINGS | settings)
    report = qconvert.verify(output, samples=4, seq_len=128, dtype="float32")
    assert report.verdict == "pass", report.findings
    return report.metrics["kl_mean"]


def test_it_makes_up_for_channels_that_the_rounding_of_inputs_wipes_out(model_of, tmp_path):
    """They are copies of other channels, so a fit can read them from there."""

    def with_copies(tensors):
        table = tensors["model.embed_tokens.weight"]
        table[:, 1:64] = table[:, 65:]
        for name in (x for x in tensors if x.endswith("input_layernorm.weight")):
            tensors[name][:64:16] *= 64
        for name in (x for x in tensors if x.endswith(tuple(f"{y}_proj.weight" for y in "qkv"))):
            tensors[name][:, :64:16] /= 64

    model = tiny.altered(model_of(), tmp_path / "model", with_copies)
    settings = {"scheme": "nvfp4", "samples": 12, "seq_len": 128}
    plain, distilled = (
        kl_of(model, tmp_path / str(x), distill=x, **settings) for x in (False, True)
    )
    assert distilled < 0.3 * plain
    written, source = tiny.read_tensors(tmp_path / "True"), tiny.read_tensors(model)
    assert all(written[x].equal(source[x]) for x in source if "norm" in x)  # so adapters fit
    assert json.loads((tmp_path / "True" / "qconvert.json").read_text())["options"]["distill"]
    assert "distill: true" in (tmp_path / "True" / "README.md").read_text()


@pytest.mark.parametrize(
    ("family", "scheme", "method"),
    swept(
        [
            ("qwen3_moe", "w4a16-g64", "auto"),
            ("deepseek_v3", "nvfp4", "refine"),
            ("qwen3_5_moe", "nvfp4", "auto"),
            ("qwen3_vl", "fp8-block", "refine"),
            ("gemma3", "int8-static-asym", "refine"),
            ("llava", "fp8-tensor-static", "auto"),
        ],
        "deepseek_v3",
        "qwen3_5_moe",
        "qwen3_vl",
        "gemma3",
        "llava",
    ),
)
def test_experts_and_towers_pass(family, scheme, method, family_of, tmp_path):
    settings = {"scheme": scheme, "method": method, "quantize_vision": family in families.VISION}
    kl_of(family_of(family), tmp_path / "out", distill=True, **settings)


@pytest.mark.parametrize("scheme", swept(["nvfp4", "int8", "mxfp4"], "int8", "mxfp4"))
def test_a_resumed_run_of_a_padded_model_gives_the_same_bytes(
    scheme, model_of, tmp_path, monkeypatch
):
    model = model_of("phi3", intermediate_size=200, num_hidden_layers=3)
    settings = SETTINGS | {"scheme": scheme, "tp": 2, "method": "refine", "distill": True}
    monkeypatch.setattr(write, "SHARD_BYTES", 40_000)
    assert qconvert.quantize(model, output=tmp_path / "whole", **settings).plan["padding"]
    blocks = []

    def stopping(block, call):
        blocks.append(block.name)
        if len(blocks) == 3:
            raise KeyboardInterrupt
        return residual_writers(block, call)

    monkeypatch.setattr(rounding, "residual_writers", stopping)
    with pytest.raises(KeyboardInterrupt):
        qconvert.quantize(model, output=tmp_path / "resumed", **settings)
    qconvert.quantize(model, output=tmp_path / "resumed", **settings)
    assert blocks[3:] == ["model.layers.2"]
    for shard in (tmp_path / "whole").glob("model*.safetensors"):
        assert shard.read_bytes() == (tmp_path / "resumed" / shard.name).read_bytes()


def test_the_users_rows_are_joined_by_bundled_ones(model_of, tmp_path, command):
    rows = tmp_path / "rows.jsonl"
    rows.write_text("".join(json.dumps({"text": f"Row {x} of my own. " * 9}) + "\n" for x in "abc"))
    line = ["--target", "sm120", "--distill", "--calibration", rows, "--seq-len", "32"]
    shown = command("quantize", model_of(), "-o", tmp_path / "out", "--no-verify", *line)
    assert "adds 3 bundled rows" in shown.err and "Distilling on 6 samples" in shown.err
    record = json.loads((tmp_path / "out" / "qconvert.json").read_text())
    assert record["options"]["samples"] == 3


@pytest.mark.parametrize(
    "other", [{"method": "nearest"}, {"method": "gptq"}, {"scheme": "none"}, {"target_kl": 0.1}]
)
def test_what_runs_no_solver_is_refused(other, model_of):
    with pytest.raises(qconvert.QconvertError, match="distill"):
        qconvert.plan(model_of(), target="sm120", distill=True, **other)


def test_it_is_never_dropped_for_a_model_that_cannot_run(model_of, tmp_path):
    model = shutil.copytree(model_of(), tmp_path / "model", ignore=shutil.ignore_patterns("token*"))
    with pytest.raises(qconvert.QconvertError, match="tokenizer"):
        qconvert.quantize(model, output=tmp_path / "out", scheme="fp8", distill=True, **SETTINGS)
