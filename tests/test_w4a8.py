"""int4 weights with int8 or fp8 inputs, in compressed-tensors."""

from functools import cache

import pytest
import tiny
import torch
from marks import swept
from served import served_logits
from tiny import altered, read_config, read_tensors

import qconvert
from qconvert.formats import fp8, int8
from qconvert.formats.schemes import packed, parse_scheme, scheme_for
from qconvert.formats.weight import decode, encode
from qconvert.kernels import plain
from qconvert.servers.lookup import serving_kernel
from qconvert.servers.versions import parse_server
from qconvert.targets.gpus import TARGETS

SAMPLE = tiny.sample_ids(48)
DOWN = "model.layers.1.mlp.down_proj"
SIZES = {"num_key_value_heads": 4}
W4A8, W4AFP8 = parse_scheme("W4A8"), parse_scheme("W4AFP8")
UNPACKED = scheme_for(packed(4).weights, int8.PER_TOKEN, in_words=False)
UNPACKED_FP8 = scheme_for(packed(4).weights, fp8.PER_TOKEN, in_words=False)


@pytest.fixture(scope="module")
def theirs(model_of, tmp_path_factory):
    """llm-compressor's checkpoint, and the logits of its own emulation."""

    @cache
    def make(preset, file_format=None):
        from llmcompressor import oneshot
        from llmcompressor.modifiers.quantization import QuantizationModifier
        from transformers import AutoModelForCausalLM

        network = AutoModelForCausalLM.from_pretrained(model_of(**SIZES), dtype="float32")
        step = QuantizationModifier(scheme=preset, targets="Linear", ignore=["lm_head"])
        oneshot(model=network, recipe=step, pipeline="datafree")
        with torch.no_grad():
            logits = network(torch.tensor([SAMPLE])).logits[0]
        folder = tmp_path_factory.mktemp(preset) / "out"
        network.save_pretrained(folder, save_compressed=True, quantization_format=file_format)
        tiny.make_tokenizer().save_pretrained(folder)
        return folder, logits

    return make


def errors(report):
    return [(x.code, x.where) for x in report.findings if x.severity == "error"]


@pytest.mark.parametrize(
    ("preset", "file_format", "target", "scheme"),
    [
        ("W4A8", None, "cpu", UNPACKED),
        pytest.param("W4A8", "pack-quantized", "a100", W4A8, marks=pytest.mark.sweep),
        pytest.param("W4AFP8", "pack-quantized", "h100", W4AFP8, marks=pytest.mark.sweep),
    ],
)
def test_llm_compressors_pass(theirs, model_of, preset, file_format, target, scheme):
    (folder, logits), source = theirs(preset, file_format), model_of(**SIZES)
    loss = (served_logits(source, SAMPLE, torch.float32) - logits).norm()
    # The same codes. The kernels round inputs, and CUTLASS weights, otherwise than it does.
    assert (served_logits(folder, SAMPLE, torch.float32) - logits).norm() < 0.45 * loss
    report = qconvert.verify(folder, reference=source, target=target, samples=1, seq_len=48)
    assert (report.verdict, report.schemes) == ("pass", [scheme.name])


def test_no_gpu_runs_one_code_to_a_byte(theirs):
    report = qconvert.verify(theirs("W4A8")[0], static=True, target="h100")
    assert errors(report) == [("scheme-unsupported", "sm90")]
    assert "pack-quantized" in report.findings[0].message


@pytest.mark.parametrize("scheme", swept(["w4afp8", "w4a8-g64"], "w4a8-g64"))
def test_ours_are_the_librarys_and_a_doubled_scale_fails(model_of, tmp_path, scheme):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig

    source, folder, quick = model_of(**SIZES), tmp_path / "out", {"samples": 1, "seq_len": 48}
    options = {"scheme": scheme, "target": "h100", "kv_cache": "none", "method": "nearest"}
    qconvert.quantize(source, output=folder, no_verify=True, **options)
    config = QuantizationConfig.model_validate(read_config(folder)["quantization_config"])
    tensors = read_tensors(folder)
    stored = {x: tensors[f"{DOWN}.{x}"] for x in ("weight_packed", "weight_scale", "weight_shape")}
    compressor = BaseCompressor.get_value_from_registry(config.format)
    found = compressor.decompress(stored, config.config_groups["group_0"])["weight"]
    expected = decode(encode(parse_scheme(scheme), read_tensors(source)[f"{DOWN}.weight"]))
    assert torch.equal(found, expected.bfloat16())

    bad = altered(folder, tmp_path / "bad", lambda x: x[f"{DOWN}.weight_scale"].mul_(2))
    report = qconvert.verify(bad, reference=source, **quick)
    assert errors(report) == [("layer-damaged", f"{DOWN}.weight_scale")]
    in_fp16 = errors(qconvert.verify(folder, static=True, dtype="float16"))
    assert in_fp16 == [("dtype-unsupported", "dtype")] * (scheme == "w4afp8")


def test_cutlass_rounds_the_scales_and_the_weights_to_e4m3():
    def e4m3(x):
        return x.to(torch.float8_e4m3fn).float()

    torch.manual_seed(0)
    weight = encode(W4AFP8, torch.randn(8, 512) * torch.rand(512).sort().values)
    x = e4m3(torch.randn(3, 512) * 50)
    x[:, 0] = 448  # so that its scale is 1

    def expected(start, stop):
        scale = weight.scale[:, start // 128 : stop // 128]
        row = scale.amax(1, keepdim=True) / 448
        small = e4m3(e4m3(scale / row) / 8).repeat_interleave(128, 1)
        return x[:, : stop - start] @ (e4m3(weight.codes[:, start:stop] * small) * 8 * row).T

    for start, stop in ((0, 512), (0, 256), (256, 512)):  # a rank scales by its own groups
        found = plain.linear(W4AFP8.gemm, x[:, : stop - start], weight.columns(start, stop))
        torch.testing.assert_close(found, expected(start, stop), atol=1e-2, rtol=1e-5)
    exact = x @ decode(weight).T
    assert 0.005 < (expected(0, 512) - exact).norm() / exact.norm() < 0.06


def test_torchs_own_kernel_computes_what_we_do():
    torch.manual_seed(0)
    weight, x = encode(UNPACKED, torch.randn(32, 256)), torch.randn(5, 256) + 1
    biased = (weight.codes + 8).to(torch.uint8)
    pairs, sizes = biased[:, 1::2] << 4 | biased[:, ::2], (128, 256, 32)
    held = torch.ops.aten._dyn_quant_pack_4bit_weight(pairs, weight.scale.bfloat16(), None, *sizes)
    real = torch.ops.aten._dyn_quant_matmul_4bit(x, held, *sizes)
    rounding = (x @ decode(weight).T - real).norm()
    assert (plain.linear(UNPACKED.gemm, x, weight) - real).norm() < 0.2 * rounding


@pytest.mark.parametrize(
    ("scheme", "server", "target", "experts", "gemm"),
    [
        (W4A8, "vllm==0.25", "sm80", False, None),
        (W4A8, "vllm==0.26", "sm80", False, "int-weight-only"),
        (W4A8, "vllm", "sm90", True, None),
        (W4A8, "sglang", "sm90", False, None),
        (UNPACKED, "vllm==0.10.0", "cpu", False, None),
        (UNPACKED, "vllm==0.10.1", "cpu", False, UNPACKED.gemm),
        (UNPACKED, "vllm", "cpu", True, UNPACKED.gemm),
        (W4AFP8, "vllm==0.12", "sm90", False, None),
        (W4AFP8, "vllm==0.13", "sm90", False, "w4afp8"),
        (W4AFP8, "vllm", "sm90", True, "w4afp8"),
        (W4AFP8, "vllm", "sm100", False, None),
        (W4AFP8, "sglang", "sm90", False, None),
        (W4AFP8, "sglang==0.5.15.post1", "sm90", True, None),
        (W4AFP8, "sglang==0.5.16", "sm90", True, "w4afp8"),
        (UNPACKED_FP8, "vllm", "sm90", False, None),
        (scheme_for(packed(4, 64).weights, fp8.PER_TOKEN), "vllm", "sm90", False, None),
    ],
)
def test_kernels(scheme, server, target, experts, gemm):
    kernel = serving_kernel(scheme, TARGETS[target], parse_server(server), experts)
    assert (kernel and kernel.gemm) == gemm
