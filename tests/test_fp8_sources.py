"""Models that are published in fp8 are decoded, not taken for weights."""

import pytest
import torch
from tiny import QUICK, altered, but_for_loops, read_config, read_tensors

import qconvert
from qconvert.checkpoint.read import open_checkpoint
from qconvert.checkpoint.tensors import read_tensor
from qconvert.planning.source_model import read_original

DOWN = "model.layers.1.mlp.down_proj.weight"


def as_fp8(source, copy, block, suffix="_scale_inv"):
    """`block` is how many rows and columns share a scale; None is all of them."""

    def encode(tensors):
        generator = torch.Generator().manual_seed(0)
        for name in [x for x in tensors if x.endswith(("_proj.weight", "_proj")) and "lay" in x]:
            *stack, rows, columns = tensors[name].shape
            tall, wide = block[0] or rows, block[1] or columns
            shape = (*stack, -(-rows // tall), -(-columns // wide))
            scale = 2e-3 * (1 + 7 * torch.rand(shape, generator=generator))
            spread = scale.repeat_interleave(tall, -2).repeat_interleave(wide, -1)
            codes = tensors[name] / spread[..., :rows, :columns]
            tensors[name] = codes.to(torch.float8_e4m3fn)
            tensors[name + suffix] = scale.squeeze() if block == (None, None) else scale
        tensors["model.layers.0.self_attn.o_proj.input_scale"] = torch.ones(())

    declared = {"quant_method": "fp8", "weight_block_size": list(block) if all(block) else None}
    return altered(source, copy, encode, lambda config: config.update(quantization_config=declared))


def error(found, expected):
    return ((found.float() - expected.float()).norm() / expected.float().norm()).item()


@pytest.mark.parametrize(
    ("block", "suffix"),
    [
        ((128, 128), "_scale_inv"),
        ((64, 32), "_scale_inv"),
        ((1, None), "_scale"),
        ((None, None), "_scale"),
    ],
)
def test_each_kind_of_scale_is_decoded(model_of, tmp_path, block, suffix):
    original = model_of(intermediate_size=208)  # so the last block is partial
    source = as_fp8(original, tmp_path / "fp8", block, suffix)
    view, _ = read_original(open_checkpoint(source))
    assert view.specs.keys() == read_tensors(original).keys()
    for name, tensor in read_tensors(original).items():
        assert error(read_tensor(view, name), tensor) < 0.04


def test_stacked_fp8_experts_are_decoded(family_of, tmp_path):
    original = family_of("qwen3_vl_moe")
    views = [
        read_original(open_checkpoint(x))[0]
        for x in (as_fp8(original, tmp_path / "fp8", (128, 128)), original)
    ]
    name = "model.language_model.layers.1.mlp.experts.10.up_proj.weight"
    assert 0 < error(*(read_tensor(view, name) for view in views)) < 0.04


def test_an_fp8_source_is_quantized_and_verified_with_a_warning(model_of, tmp_path):
    source = as_fp8(model_of(), tmp_path / "fp8", (128, 128))
    report = qconvert.quantize(source, output=tmp_path / "out", target="sm80", **QUICK)
    codes = [x.code for x in but_for_loops(report)]
    assert (report.verdict, codes) == ("pass", ["source-quantized"])
    assert not [x for x in read_tensors(tmp_path / "out") if x.endswith(("_inv", "input_scale"))]
    assert read_config(tmp_path / "out")["quantization_config"]["format"] == "int-quantized"


def test_our_own_fp8_is_a_source_but_other_formats_are_not(checkpoint_of, model_of, tmp_path):
    view, _ = read_original(open_checkpoint(checkpoint_of()))
    assert error(read_tensor(view, DOWN), read_tensors(model_of())[DOWN]) < 0.04
    unscaled = altered(checkpoint_of(), tmp_path / "bad", lambda t: t.pop(f"{DOWN}_scale"))
    for source, reason in (
        (checkpoint_of("nvfp4"), "not to fp8"),
        (unscaled, "no scales that fit"),
    ):
        with pytest.raises(qconvert.QconvertError, match=reason):
            qconvert.plan(source, target="sm90")
