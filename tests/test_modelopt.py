"""ModelOpt's mixes, blocks, MXFP8 and AWQ: written here by its rules, and exported by itself."""

import copy
import json
import re
from functools import cache

import pytest
import tiny
import torch
from marks import swept
from served import served_logits
from tiny import altered, by_code, read_tensors

import qconvert
from qconvert.checkpoint.quantization.declared import InvalidConfig, UnknownFormat
from qconvert.checkpoint.quantization.dialects import parse_raw
from qconvert.checkpoint.quantization.quantized_source import decode_source
from qconvert.checkpoint.read import open_checkpoint
from qconvert.checkpoint.tensors import read_tensor
from qconvert.formats.schemes import FP8_BLOCKWISE, MXFP8, NVFP4, packed
from qconvert.formats.weight import encode

L = "model.layers.1"
DOWN, K = f"{L}.mlp.down_proj", f"{L}.self_attn.k_proj"
FACTORS = "model.layers.0.self_attn.o_proj.pre_quant_scale"
CONFIG = "quantization_config"
SIZES = {"family": "qwen2", "num_key_value_heads": 4, "tie_word_embeddings": False}
SAMPLE = tiny.sample_ids(48)
GROUPS = {"W4A16_AWQ": 64, "W4A8_AWQ": 128, "INT8_PB_WO": 32}
MIX = {"self_attn": "FP8", "mlp": "NVFP4"}


def stored(algorithm, weight):
    """By suffix. The tiny models' inputs stay well below the 45 that `input_scale` covers."""
    if "NVFP4" in algorithm:
        x = encode(NVFP4, weight, torch.tensor([2688.0]))
        scales = {"weight_scale_2": 1 / x.global_scale[0], "input_scale": torch.tensor(45 / 2688)}
        return {"weight": x.codes, "weight_scale": x.scale, **scales}
    if algorithm in ("FP8", "W8A16_FP8"):
        scale = weight.abs().max() / 448
        codes = (weight / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
        return {"weight": codes, "weight_scale": scale, "input_scale": torch.tensor(0.1)}
    if algorithm == "FP8_BLOCK_SCALES":
        x = encode(FP8_BLOCKWISE, weight)
        return {"weight": x.codes, "weight_scale_inv": x.scale}
    if algorithm == "FP8_PB_WO":
        x = encode(FP8_BLOCKWISE, weight)
        return {"weight": x.codes, "weight_scale": x.scale[:, None, :, None].contiguous()}
    if algorithm in ("MXFP8", "INT8_PB_WO"):
        x = encode(MXFP8 if algorithm == "MXFP8" else packed(8, GROUPS[algorithm]), weight)
        return {"weight": x.codes, "weight_scale": x.scale}
    x = encode(packed(4, GROUPS[algorithm]), weight)
    pairs = (x.codes[0::2] & 15 | x.codes[1::2] << 4).view(torch.uint8)
    more = {"weight_scale_2": torch.tensor(1e-3), "input_scale": torch.tensor(0.2)}
    return {"weight": pairs, "weight_scale": x.scale, **(more if "A8" in algorithm else {})}


def convert(source, folder, algorithms, **more):
    """`algorithms` is one, or a mix by a part of the layers' names."""
    is_mix, layers = isinstance(algorithms, dict), {}

    def quantize(tensors):
        generator = torch.Generator().manual_seed(0)
        for name in [x for x in tensors if re.search(r"(proj|\.w\d)\.weight$", x)]:
            module, weight = name.removesuffix(".weight"), tensors[name].float()
            own = next(x for k, x in algorithms.items() if k in name) if is_mix else algorithms
            if own.endswith("AWQ") and re.search("o_proj|down_proj|w2", name):
                factors = (
                    2 ** (2 * torch.rand(weight.shape[1], generator=generator) - 1)
                ).bfloat16()
                tensors[f"{module}.pre_quant_scale"], weight = factors, weight / factors
            tensors.update({f"{module}.{key}": x for key, x in stored(own, weight).items()})
            layers[module] = {"quant_algo": own, "group_size": GROUPS.get(own)}

    def declare(config):
        raw = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
        raw = raw if is_mix else {**next(iter(layers.values())), "ignore": ["lm_head"]}
        config[CONFIG] = {"quant_method": "modelopt", **raw, **more}

    return altered(source, folder, quantize, declare)


@pytest.fixture(scope="module")
def made(model_of, family_of, tmp_path_factory):
    kept = {}

    def make(algorithms, experts=False):
        if (key := (repr(algorithms), experts)) not in kept:
            source = family_of("mixtral", intermediate_size=128) if experts else model_of(**SIZES)
            kept[key] = convert(source, tmp_path_factory.mktemp("modelopt") / "out", algorithms)
        return kept[key]

    return make


def errors(report):
    return [(x.code, x.where) for x in report.findings if x.severity == "error"]


def static(folder, **options):
    return errors(qconvert.verify(folder, static=True, **{"target": "b200"} | options))


def run(folder, reference, **options):
    settings = {"target": "b200", "samples": 1, "seq_len": 48} | options
    return qconvert.verify(folder, reference=reference, **settings)


def changed(name, how):
    def apply(tensors):
        tensors[name] = how(tensors.get(name)) if how else None
        if how is None:
            del tensors[name]

    return apply


EVERY = [MIX, "W4A16_AWQ", "W4A8_AWQ", "NVFP4_AWQ", "FP8_PB_WO", "MXFP8", "INT8_PB_WO", "W8A16_FP8"]


@pytest.mark.parametrize("algorithm", swept(EVERY, *EVERY[2:]), ids=str)
def test_each_is_run_and_a_doubled_scale_is_blamed(made, model_of, tmp_path, algorithm):
    """Also those that vLLM refuses. Block 0 is sound, and must not be blamed."""
    suffix = "weight_scale_2" if "NVFP4" in str(algorithm) else "weight_scale"
    double = changed(f"{DOWN}.{suffix}", lambda x: x + 1 if algorithm == "MXFP8" else x * 2)
    report = run(altered(made(algorithm), tmp_path / "bad", double), model_of(**SIZES))
    refused = [("format-unserved", CONFIG)] * ("AWQ" in algorithm)
    assert errors(report) == [*refused, ("layer-damaged", f"{DOWN}.{suffix}")]
    assert "is 2.0 times too large" in by_code(report)["layer-damaged"].message


@pytest.mark.sweep
@pytest.mark.parametrize("algorithm", EVERY, ids=str)
def test_sound_ones_have_no_fault_of_their_own(made, model_of, algorithm):
    server = "sglang" if algorithm == "NVFP4_AWQ" else "vllm"
    report = run(made(algorithm), model_of(**SIZES), server=server)
    assert errors(report) == [("format-unserved", CONFIG)] * ("W4A" in algorithm)
    assert 0 < report.metrics["kl_mean"] < 0.05


@pytest.mark.sweep
def test_lost_factors_are_blamed(made, model_of, tmp_path):
    bad = altered(made("NVFP4_AWQ"), tmp_path / "bad", changed(f"{DOWN}.pre_quant_scale", None))
    assert errors(run(bad, model_of(**SIZES), server="sglang")) == [("weight-damaged", DOWN)]


@pytest.mark.parametrize("algorithm", EVERY, ids=str)
def test_each_is_a_source(made, model_of, algorithm):
    source = decode_source(open_checkpoint(made(algorithm)))
    original = read_tensors(model_of(**SIZES))
    assert source.specs.keys() == original.keys()
    for name in (f"{DOWN}.weight", f"{K}.weight"):
        error = (read_tensor(source, name) - original[name]).norm() / original[name].norm()
        # The random factors widen int4's groups. Left out, they would cost 0.4.
        assert error < (0.22 if "4" in str(algorithm) else 0.04)


@pytest.mark.parametrize(
    ("algorithm", "name", "how", "code"),
    [
        ("W4A16_AWQ", FACTORS, lambda x: x[:64].clone(), "tensor-shape"),
        ("W4A16_AWQ", FACTORS, lambda x: x * torch.inf, "scale-not-finite"),
        ("W4A16_AWQ", FACTORS, torch.zeros_like, "scale-not-positive"),
        ("W4A16_AWQ", FACTORS, lambda x: x.int(), "tensor-dtype"),
        ("W4A16_AWQ", f"{DOWN}.weight_scale", None, "scale-missing"),
        ("W4A16_AWQ", f"{DOWN}.weight_scale", lambda x: x[:, :2].contiguous(), "tensor-shape"),
        ("W4A8_AWQ", f"{DOWN}.input_scale", None, "scale-missing"),
        ("FP8_PB_WO", f"{DOWN}.weight_scale", lambda x: x.view(1, 2), "tensor-shape"),
        ("MXFP8", f"{DOWN}.weight_scale", lambda x: x.float(), "tensor-dtype"),
        (MIX, FACTORS, lambda _: torch.ones(128), "tensor-unexpected"),
    ],
    ids=lambda x: None if callable(x) else str(x),
)
def test_findings_name_the_tensor(made, tmp_path, algorithm, name, how, code):
    found = static(altered(made(algorithm), tmp_path / "bad", changed(name, how)))
    assert [x for x in found if x[0] != "format-unserved"] == [(code, name)]


@pytest.mark.parametrize("server", ["vllm", "sglang"])
def test_a_mix_is_looked_up_as_the_servers_do(made, tmp_path, server):
    def with_layers(name, change):
        edit = lambda x: change(x[CONFIG]["quantized_layers"])  # noqa: E731
        return static(altered(made(MIX), tmp_path / name, config=edit), server=server)

    assert static(made(MIX), server=server) == []
    assert with_layers("part", lambda x: x.pop(K)) == []  # q speaks for the fused matrix
    assert with_layers("lost", lambda x: x.pop(DOWN)) == [
        ("quantized-but-undeclared", f"{DOWN}.weight")
    ]
    other = with_layers("other", lambda x: x[K].update(quant_algo="W8A16_FP8"))
    assert ("fused-scheme-mismatch", f"{L}.self_attn.qkv_proj") in other


def test_sglang_finds_no_fused_matrix_of_a_class_that_declares_none(model_of, tmp_path):
    folder = convert(model_of(), tmp_path / "llama", MIX)
    assert static(folder) == []
    assert dict(static(folder, server="sglang")).keys() == {"entries-misread"}


def test_a_mix_may_be_only_in_its_own_file_and_list_experts_as_one(made, tmp_path):
    def move(config):
        settings = config.pop(CONFIG)
        layers = settings["quantized_layers"].items()
        settings["quantized_layers"] = {re.sub(r"\.\d+\.w\d$", "", k): x for k, x in layers}
        own = {"producer": {"name": "modelopt"}, "quantization": settings}
        (tmp_path / "moved" / "hf_quant_config.json").write_text(json.dumps(own))

    folder = made({"self_attn": "FP8", "experts": "NVFP4"}, experts=True)
    for each in (folder, altered(folder, tmp_path / "moved", config=move)):
        report = qconvert.verify(each, static=True, target="b200")
        assert errors(report) == []
        assert report.schemes == ["fp8-tensor-static (ModelOpt)", "nvfp4 (ModelOpt)"]


BLOCKS, AWQ_MIX = {"self_attn": "FP8_PB_WO", "mlp": "NVFP4"}, MIX | {"mlp": "W4A16_AWQ"}
NATIVE = BLOCKS | {"self_attn": "FP8_BLOCK_SCALES"}
Q, GATE = "model.layers.0.self_attn.q_proj", "model.layers.0.mlp.gate_proj"
EXPERT = "model.layers.0.block_sparse_moe.experts.0"


@pytest.mark.parametrize(
    ("algorithm", "server", "target", "where"),
    [
        ("NVFP4_AWQ", "vllm", "b200", CONFIG),
        ("NVFP4_AWQ", "sglang==0.5.16", "b200", CONFIG),
        ("NVFP4_AWQ", "sglang==0.5.17", "b200", None),
        ("NVFP4_AWQ", "sglang", "h100", FACTORS),
        ("W4A8_AWQ", "sglang", "h100", CONFIG),
        ("FP8_PB_WO", "vllm", "h100", None),
        ("FP8_PB_WO", "sglang", "h100", CONFIG),
        ("MXFP8", "sglang==0.5.17", "b200", CONFIG),
        ("MXFP8", "sglang", "b200", None),
        (MIX, "vllm==0.23", "a100", CONFIG),
        (MIX, "vllm==0.25", "t4", None),
        (MIX, "sglang==0.5.14", "b200", CONFIG),
        (MIX, "sglang", "a100", None),
        ({"proj": "FP8"}, "sglang", "b200", CONFIG),
        (AWQ_MIX, "vllm", "b200", GATE),
        (BLOCKS, "vllm==0.28", "b200", Q),
        (BLOCKS, "vllm==0.29", "b200", None),
        (BLOCKS, "sglang", "b200", f"{Q}.weight_scale"),
        (NATIVE, "sglang", "b200", None),
        (NATIVE, "vllm", "b200", Q),
    ],
    ids=str,
)
def test_what_each_release_loads(made, algorithm, server, target, where):
    found = static(made(algorithm), server=server, target=target)
    assert found == [("format-unserved", where)] * bool(where)


@pytest.mark.parametrize(
    ("algorithm", "server", "target", "expected"),
    [
        ("MXFP8", "sglang", "h100", "scheme-unsupported"),
        ("MXFP8", "sglang", "mi300x", "scheme-unconfirmed"),
        (MIX, "sglang==0.5.16", "a100", "scheme-unsupported"),
    ],
    ids=str,
)
def test_where_sglang_has_no_kernel_or_may_have_none(made, algorithm, server, target, expected):
    report = qconvert.verify(made(algorithm), static=True, server=server, target=target)
    assert expected in by_code(report)


def test_the_remedy_names_a_release_that_loads_it(made):
    def fix(algorithm, server):
        report = qconvert.verify(made(algorithm), static=True, target="b200", server=server)
        return next(x.fix for x in report.findings if x.severity == "error")

    assert "serve it with SGLang" in fix("NVFP4_AWQ", "vllm")
    assert "upgrade to vLLM 0.29.0" in fix(BLOCKS, "vllm==0.28")
    assert "upgrade to vLLM 0.17.0" in fix(MIX, "vllm==0.16")
    assert "serve it" not in fix("W4A16_AWQ", "vllm")


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("algorithm", "server", "where"),
    [
        ("FP8_PB_WO", "vllm", f"{EXPERT}.w1"),
        ("NVFP4_AWQ", "sglang", f"{EXPERT}.w2.pre_quant_scale"),
        ({"self_attn": "FP8", "experts": "FP8_PB_WO"}, "vllm", f"{EXPERT}.w1.weight_scale"),
        ({"self_attn": "FP8", "experts": "FP8_BLOCK_SCALES"}, "vllm", None),
    ],
    ids=str,
)
def test_what_each_release_loads_in_experts(made, algorithm, server, where):
    found = static(made(algorithm, experts=True), server=server)
    assert found == [("format-unserved", where)] * bool(where)


def test_vllm_takes_mxfp8_only_in_bf16_and_blocks_only_whole(made, model_of, tmp_path):
    assert static(made("MXFP8"), dtype="float16") == [("dtype-unsupported", "dtype")]
    ragged = convert(model_of(**SIZES, intermediate_size=192), tmp_path / "ragged", "FP8_PB_WO")
    assert "shape-unsupported" in dict(static(ragged, target="a100"))


def mix(**layer):
    return {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"x": layer}}


@pytest.mark.parametrize(
    ("raw", "error"),
    [
        ({"quant_algo": "MIXED_PRECISION"}, InvalidConfig),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"x": "FP8"}}, InvalidConfig),
        (mix(), InvalidConfig),
        (mix(quant_algo="IQ2_XXS"), UnknownFormat),
        (mix(quant_algo="NVFP4", group_size=32), InvalidConfig),
        (mix(quant_algo="NVFP4", weight_scale_encoding="csf"), UnknownFormat),
        ({"quant_algo": "FP8_PB_WO", "group_size": 64}, UnknownFormat),
        ({"quant_algo": "W4A16_AWQ", "group_size": 0}, InvalidConfig),
        ({"quant_algo": "W4A16_AWQ", "has_zero_point": True}, UnknownFormat),
        ({"quant_algo": "INT8_PB_WO"}, InvalidConfig),
    ],
)
def test_configs_that_are_unknown_or_invalid(raw, error):
    with pytest.raises(error):
        parse_raw({"quant_method": "modelopt", **raw})


# It gives a matrix of one block a scale without axes, which is not the shape that servers take.
WIDE = SIZES | {"hidden_size": 256, "head_dim": 64}


@pytest.fixture(scope="module")
def exported(model_of, tmp_path_factory):
    """nvidia-modelopt's own export, and the model as it emulates it, if it can on a CPU."""
    quantization = pytest.importorskip("modelopt.torch.quantization")
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.export.unified_export_hf import requantize_resmooth_fused_llm_layers
    from transformers import AutoModelForCausalLM

    @cache
    def make(name):
        settings = copy.deepcopy(getattr(quantization, name))
        if name == "NVFP4_DEFAULT_CFG":  # and so a mix
            in_fp8 = {"cfg": {"num_bits": (4, 3), "axis": None}}
            names = (f"*self_attn*{side}_quantizer" for side in ("weight", "input"))
            settings["quant_cfg"] += [{"quantizer_name": x, **in_fp8} for x in names]
        network = AutoModelForCausalLM.from_pretrained(model_of(**WIDE), dtype="float32")
        folder, ids = tmp_path_factory.mktemp(name) / "out", torch.tensor([tiny.sample_ids(256)])
        with torch.no_grad():
            quantization.quantize(network, settings, lambda x: x(ids))
            requantize_resmooth_fused_llm_layers(network)  # the export rounds them anew
            logits = network(torch.tensor([SAMPLE])).logits[0] if "INT4" in name else None
            export_hf_checkpoint(network, export_dir=folder)
        tiny.make_tokenizer().save_pretrained(folder)
        return folder, logits

    return make


PRESETS = ["NVFP4_DEFAULT_CFG", "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG", "MXFP8_DEFAULT_CFG"]


@pytest.mark.sweep
@pytest.mark.parametrize("name", [*PRESETS, "INT4_AWQ_CFG", "W4A8_AWQ_BETA_CFG"])
def test_its_own_exports_are_sound(exported, model_of, name):
    (folder, theirs), source = exported(name), model_of(**WIDE)
    assert errors(run(folder, source)) == [("format-unserved", CONFIG)] * ("AWQ" in name)
    if theirs is not None:
        assert (served_logits(folder, SAMPLE, torch.float32) - theirs).norm() < 0.01 * theirs.norm()


@pytest.mark.sweep
@pytest.mark.parametrize("name", PRESETS)
def test_its_own_decoders_give_our_weights(exported, name):
    from modelopt.torch.quantization import qtensor

    folder, _ = exported(name)
    own = {k.rpartition(".")[2]: x for k, x in read_tensors(folder).items() if DOWN in k}
    ours = read_tensor(decode_source(open_checkpoint(folder)), f"{DOWN}.weight")
    kind, settings = {
        "NVFP": ("NVFP4", {"double_scale": own.get("weight_scale_2"), "block_sizes": {-1: 16}}),
        "FP8_": ("FP8", {"block_sizes": {-1: 128, -2: 128}}),
        "MXFP": ("MXFP8", {}),
    }[name[:4]]
    scale = own["weight_scale"].squeeze((1, 3)) if kind == "FP8" else own["weight_scale"]
    codes = getattr(qtensor, f"{kind}QTensor")(ours.shape, torch.float32, own["weight"])
    theirs = codes.dequantize(torch.float32, scale=scale, **settings)
    torch.testing.assert_close(ours.float(), theirs, atol=0, rtol=2**-8)  # a source is in bf16
