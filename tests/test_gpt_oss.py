"""gpt-oss in the form in which it is published, with transformers' decoder as the judge."""

import json
import struct

import pytest
import tiny
import torch
from tiny import altered, by_code, read_config, read_tensors
from transformers import AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import qconvert
from qconvert.checkpoint.read import open_checkpoint
from qconvert.checkpoint.tensors import read_tensor
from qconvert.checks.contents import read_contents
from qconvert.formats.schemes import MXFP4A16, TensorSpec
from qconvert.formats.weight import decode, encode
from qconvert.planning.source_model import read_original
from qconvert.runtime.weights import load_weight

sweep = pytest.mark.sweep
NAME, EXPERTS = "mxfp4a16 (gpt-oss)", "model.layers.1.mlp.experts"
DECLARED = {
    "modules_to_not_convert": [
        *("model.layers.*.self_attn", "model.layers.*.mlp.router"),
        *("model.embed_tokens", "lm_head"),
    ],
    "quant_method": "mxfp4",
}
# At tp 2, a rank's 48 channels are no whole groups.
SIZES = {"intermediate_size": 96, "num_local_experts": 4, "num_experts_per_tok": 2}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    def with_biases(tensors):
        for name in (x for x in tensors if x.endswith("_proj_bias")):
            tensors[name] += 0.1 * torch.randn_like(tensors[name])

    folder = tmp_path_factory.mktemp("gpt-oss")
    return altered(tiny.make_model(folder / "a", "gpt_oss", **SIZES), folder / "b", with_biases)


@pytest.fixture(scope="module")
def published(original):
    def pack(tensors):
        for name in [
            x for x in tensors if x.endswith(("experts.gate_up_proj", "experts.down_proj"))
        ]:
            stack = tensors.pop(name).mT
            weight = encode(MXFP4A16, stack.flatten(0, 1))
            tensors[f"{name}_blocks"] = weight.codes.view(*stack.shape[:2], -1, 16)
            tensors[f"{name}_scales"] = weight.scale.view(*stack.shape[:2], -1)

    def declare(config):
        del config["dtype"]  # as in the real one
        config["quantization_config"] = DECLARED

    return altered(original, original.with_name("published"), pack, declare)


def decoded(tensors, stack):
    return convert_moe_packed_tensors(*(tensors[f"{stack}_{x}"] for x in ("blocks", "scales")))


def test_transformers_decodes_any_bytes_as_we_do(published, tmp_path):
    def scramble(tensors):
        for stack in ("gate_up_proj", "down_proj"):
            tensors[f"{EXPERTS}.{stack}_blocks"].random_(256)
            tensors[f"{EXPERTS}.{stack}_scales"].random_(2, 250)

    folder = altered(published, tmp_path / "random", scramble)
    tensors, stored = read_tensors(folder), open_checkpoint(folder)
    gate_up, down = (decoded(tensors, f"{EXPERTS}.{x}")[2].T for x in ("gate_up_proj", "down_proj"))
    contents, (source, _) = read_contents(stored), read_original(stored)
    for leaf, theirs in {"gate": gate_up[::2], "up": gate_up[1::2], "down": down}.items():
        module = f"{EXPERTS}.2.{leaf}_proj"
        weight = load_weight(contents.checkpoint, module, contents.schemes[module], [module], True)
        assert torch.equal(decode(weight), theirs.float())
        assert torch.equal(read_tensor(source, f"{module}.weight"), theirs)
    bias = read_tensor(contents.checkpoint, f"{EXPERTS}.2.up_proj.bias")
    assert torch.equal(bias, tensors[f"{EXPERTS}.gate_up_proj_bias"][2, 1::2])


@pytest.mark.parametrize(
    ("options", "gemm"),
    [
        ({"target": "sm90", "tp": 2}, "mxfp4-weight-only"),
        pytest.param({"target": "sm100", "server": "sglang"}, "mxfp4-mxfp8", marks=sweep),
    ],
)
def test_it_passes_against_its_original(published, original, options, gemm):
    report = qconvert.verify(published, reference=original, **options, **tiny.QUICK)
    assert (report.verdict, report.schemes, report.dtype) == ("pass", [NAME], "bfloat16")
    assert gemm in str(report.execution)
    assert report.metrics["kl_mean"] > 0


def test_a_doubled_scale_is_blamed(published, original, tmp_path):
    broken = altered(published, tmp_path / "x", lambda x: x[f"{EXPERTS}.down_proj_scales"].add_(1))
    report = qconvert.verify(broken, reference=original, target="sm90", **tiny.QUICK)
    errors = [x.where for x in report.findings if x.severity == "error"]
    assert (report.verdict, errors[0]) == ("fail", f"{EXPERTS}.0.down_proj.weight_scale")


@sweep
def test_without_a_16_bit_reference(published, tmp_path):
    options = {"target": "sm90", **tiny.QUICK}
    assert qconvert.verify(published, no_reference=True, **options).verdict == "pass"
    assert qconvert.verify(published, **options).verdict == "incomplete"
    copy = altered(published, tmp_path / "copy")
    report = qconvert.verify(copy, reference=published, **options)
    assert report.verdict == "pass"
    assert "source-quantized" in by_code(report)
    broken = altered(published, tmp_path / "x", lambda x: x[f"{EXPERTS}.down_proj_scales"].add_(1))
    assert qconvert.verify(broken, reference=published, **options).verdict == "fail"


def changed(name, how):
    return lambda tensors: tensors.update({name: how(tensors[name]).contiguous()})


BLOCKS, SCALES, BIAS = (f"{EXPERTS}.gate_up_proj_{x}" for x in ("blocks", "scales", "bias"))


@pytest.mark.parametrize(
    ("damage", "code", "where"),
    [
        (lambda x: x.pop(SCALES), "scale-missing", SCALES),
        (lambda x: x.pop(BLOCKS), "tensor-missing", BLOCKS),
        (lambda x: x.pop(BIAS), "tensor-missing", BIAS),
        (changed(BLOCKS, lambda x: x.flatten(2)), "tensor-shape", BLOCKS),
        (changed(BLOCKS, lambda x: x[:3]), "tensor-shape", BLOCKS),
        (changed(SCALES, lambda x: x.mT), "tensor-shape", SCALES),
        (changed(SCALES, torch.Tensor.bfloat16), "tensor-dtype", SCALES),
        (lambda x: x[SCALES][3, 5].fill_(255), "scale-not-finite", SCALES),
        (lambda x: x[SCALES][3, 5].fill_(200), "scale-implausible", SCALES),
        (lambda x: x[SCALES][3].fill_(0), "scale-implausible", SCALES),
    ],
)
def test_damaged_stacks_are_named(published, tmp_path, damage, code, where):
    broken = altered(published, tmp_path / "x", damage)
    report = qconvert.verify(broken, static=True, target="sm90")
    assert [(x.code, x.where) for x in report.findings if x.severity == "error"] == [(code, where)]


def test_a_config_that_disagrees_with_the_stacks(published, original, tmp_path):
    lost = altered(published, tmp_path / "a", config=lambda x: x.pop("quantization_config"))
    stale = altered(
        original, tmp_path / "b", None, lambda x: x.update(quantization_config=DECLARED)
    )
    for folder, code in ((lost, "quantized-but-undeclared"), (stale, "declared-but-unquantized")):
        assert by_code(qconvert.verify(folder, static=True))[code].severity == "error"


@pytest.mark.parametrize(
    ("server", "target", "verdict"),
    [
        *(("vllm", x, "pass") for x in ("sm80", "sm100", "sm120", "gfx942")),
        ("vllm", "sm75", "fail"),
        ("vllm==0.10.0", "sm90", "fail"),
        ("sglang", "sm90", "pass"),
        ("sglang", "gfx942", "fail"),
    ],
)
def test_where_it_is_served(published, server, target, verdict):
    report = qconvert.verify(published, static=True, target=target, server=server)
    assert report.verdict == verdict, report.findings


@pytest.mark.parametrize("scheme", ["mxfp4a16", pytest.param("mxfp4", marks=sweep)])
def test_quantize_writes_that_form(original, published, tmp_path, scheme):
    options = {"scheme": scheme, "target": "sm90", "tp": 2, "method": "nearest", "no_verify": True}
    report = qconvert.quantize(original, output=tmp_path / "out", **options)
    assert (report.verdict, report.schemes) == ("pass", [NAME])
    assert read_config(tmp_path / "out")["quantization_config"] == DECLARED
    ours, expected = read_tensors(tmp_path / "out"), read_tensors(published)
    assert ours.keys() == expected.keys()
    assert all(torch.equal(ours[name], expected[name]) for name in ours)


@sweep
@pytest.mark.parametrize("method", ["auto", "refine"])
def test_refine_writes_it_too_and_transformers_loads_it(original, published, tmp_path, method):
    options = {"target": "sm90", "samples": 8, "seq_len": 128}
    output = tmp_path / "out"
    report = qconvert.quantize(original, output=output, scheme="mxfp4a16", method=method, **options)
    assert report.verdict == "pass", report.findings
    _, loading = AutoModelForCausalLM.from_pretrained(output, output_loading_info=True)
    assert not any(loading.values())


@pytest.mark.parametrize(
    "options", [{"kv_cache": "fp8"}, {"ignore": ["*.1.mlp.experts"]}, {"max_size": "0.5MB"}]
)
def test_what_that_form_cannot_hold_is_refused(original, options):
    with pytest.raises(qconvert.QconvertError, match="only as it is published"):
        qconvert.plan(original, scheme="mxfp4", target="sm90", **options)


def test_as_a_source_it_is_decoded_exactly(published, tmp_path):
    options = {"scheme": "none", "target": "sm90", "kv_cache": "none", "no_verify": True}
    qconvert.quantize(published, output=tmp_path / "out", **options)
    ours, stored = read_tensors(tmp_path / "out"), read_tensors(published)
    for stack in (f"{EXPERTS}.gate_up_proj", f"{EXPERTS}.down_proj"):
        assert torch.equal(ours[stack], decoded(stored, stack))
        assert torch.equal(ours[f"{stack}_bias"], stored[f"{stack}_bias"])


@sweep
@pytest.mark.parametrize("scheme", ["int8", "mxfp4a16"])
def test_as_a_source_for_a_scheme(published, tmp_path, scheme):
    options = {"scheme": scheme, "target": "sm80", "method": "refine", **tiny.QUICK}
    report = qconvert.quantize(published, output=tmp_path / "out", **options)
    assert report.verdict == "pass", report.findings
    assert "source-quantized" in by_code(report)
    if scheme == "mxfp4a16":
        stack = f"{EXPERTS}.down_proj"
        assert torch.equal(
            *(decoded(read_tensors(x), stack) for x in (tmp_path / "out", published))
        )


def write_sparse_20b(folder):
    """openai/gpt-oss-20b's sizes and tensors, in a file that is all holes."""
    specs = dict.fromkeys(("model.embed_tokens.weight", "lm_head.weight"), (201088, 2880))
    specs["model.norm.weight"] = (2880,)
    for block in (f"model.layers.{x}" for x in range(24)):
        own = {"self_attn.sinks": (64,)}
        own |= {f"{x}_layernorm.weight": (2880,) for x in ("input", "post_attention")}
        linears = {"q": (4096, 2880), "k": (512, 2880), "v": (512, 2880), "o": (2880, 4096)}
        linears = {f"self_attn.{k}_proj": x for k, x in linears.items()}
        for name, shape in (*linears.items(), ("mlp.router", (32, 2880))):
            own |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
        for stack, rows in (("gate_up_proj", 5760), ("down_proj", 2880)):
            ends = {"blocks": (32, rows, 90, 16), "scales": (32, rows, 90), "bias": (32, rows)}
            own |= {f"mlp.experts.{stack}_{end}": shape for end, shape in ends.items()}
        specs |= {f"{block}.{name}": shape for name, shape in own.items()}
    header, size = {}, 0
    for name, shape in specs.items():
        spec = TensorSpec("U8" if name.endswith(("_blocks", "_scales")) else "BF16", shape)
        header[name] = {"dtype": spec.dtype, "shape": shape}
        header[name]["data_offsets"] = [size, size := size + spec.nbytes]
    text = json.dumps(header).encode()
    tiny.make_tokenizer().save_pretrained(folder)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for name in (x for x in specs if x.endswith("_scales")):
            file.seek(8 + len(text) + header[name]["data_offsets"][0])
            for _ in range(32):  # one byte in each expert
                file.write(b"\x79")
                file.seek(specs[name][1] * 90 - 1, 1)
        file.truncate(8 + len(text) + size)
    yarn = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}
    config = {
        **{"architectures": ["GptOssForCausalLM"], "model_type": "gpt_oss", "vocab_size": 201088},
        **{"hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 24},
        **{"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64},
        **{"num_local_experts": 32, "num_experts_per_tok": 4, "sliding_window": 128},
        **{"layer_types": ["sliding_attention", "full_attention"] * 12, "eos_token_id": 2},
        **{"rope_theta": 150000, "rope_scaling": yarn, "max_position_embeddings": 131072},
        **{"tie_word_embeddings": False, "quantization_config": DECLARED},
    }
    (folder / "config.json").write_text(json.dumps(config))
    return size


@sweep
def test_at_the_size_of_gpt_oss_20b(tmp_path):
    size = write_sparse_20b(tmp_path)
    assert round(size / 1e9, 2) == 13.76
    for tp in (1, 8):
        report = qconvert.verify(tmp_path, static=True, target="h100", tp=tp)
        assert (report.verdict, report.schemes) == ("pass", [NAME]), report.findings
        report = qconvert.plan(tmp_path, target="h100", tp=tp, scheme="mxfp4")
        assert (report.verdict, report.plan["output_bytes"]) == ("pass", size), report.findings
