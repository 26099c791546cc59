"""Other tools' checkpoints, made by llm-compressor or by renaming."""

import json
import re
import subprocess
import sys
from functools import cache

import numpy as np
import pytest
import tiny
import torch
from served import served_logits
from tiny import altered, by_code, read_tensors

import qconvert
from qconvert.checkpoint.quantization import modelopt_algorithms, packing
from qconvert.checkpoint.quantization.declared import InvalidConfig, UnknownFormat
from qconvert.checkpoint.quantization.dialects import parse_raw
from qconvert.checkpoint.read import open_checkpoint
from qconvert.checkpoint.tensors import read_tensor
from qconvert.checks.contents import read_contents
from qconvert.checks.self_test.kernel_choice import choose_kernels
from qconvert.checks.self_test.run import SelfTest
from qconvert.formats import fp8, int8
from qconvert.formats.base import Arguments
from qconvert.formats.inputs import InputRounding, rounded
from qconvert.formats.schemes import FORMATS, scheme_for
from qconvert.formats.weight import decode
from qconvert.planning.source_model import read_original
from qconvert.runtime.weights import Serving, stored_weights
from qconvert.servers.lookup import serving_kernel
from qconvert.servers.vllm.versions import NEWEST
from qconvert.targets.gpus import TARGETS

L = "model.layers.1"
DOWN, K, UP = f"{L}.mlp.down_proj", f"{L}.self_attn.k_proj", f"{L}.mlp.up_proj"
SAMPLE = tiny.sample_ids(64)

INT8, FP8 = {"num_bits": 8, "type": "int"}, {"num_bits": 8, "type": "float"}
CHANNEL, TENSOR = {"strategy": "channel"}, {"strategy": "tensor"}
TOKEN, ASYM = {"strategy": "token", "dynamic": True}, {"symmetric": False}
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
# One checkpoint holds them all, a scheme for each fused matrix: name, weights and inputs.
MIXED = {
    r"0\.self_attn\.[qkv]": ("int8-tensor-static", INT8 | TENSOR, INT8 | TENSOR),
    r"0\.self_attn\.o": ("int8-asym", INT8 | CHANNEL, INT8 | TOKEN | ASYM),
    r"0\.mlp\.(gate|up)": ("int8-static-asym", INT8 | CHANNEL, INT8 | TENSOR | ASYM),
    r"0\.mlp\.down": ("fp8-static", FP8 | CHANNEL, FP8 | TENSOR),
    r"1\.self_attn\.[qkv]": ("w8a16-channel", INT8 | CHANNEL, None),
    r"1\.self_attn\.o": ("fp8a16", FP8 | CHANNEL, None),
    r"1\.mlp\.(gate|up)": ("w4a16-g32", INT4, None),
    r"1\.mlp\.down": ("w4a16-g32-asym", INT4 | ASYM, None),
}


def group(weights, inputs=None, targets=("Linear",)):
    return {"targets": list(targets), "weights": weights, "input_activations": inputs}


@pytest.fixture(scope="module")
def mixed(model_of, tmp_path_factory):
    """The checkpoint, and the logits of llm-compressor's own emulation of it."""
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from transformers import AutoModelForCausalLM

    groups = {
        name: group(weights, inputs, [rf"re:.*\.{place}_proj$"])
        for place, (name, weights, inputs) in MIXED.items()
    }
    network = AutoModelForCausalLM.from_pretrained(model_of(), dtype="float32")
    rows = [{"input_ids": tiny.sample_ids(256, seed)} for seed in range(4)]
    tokenizer, folder = tiny.make_tokenizer(), tmp_path_factory.mktemp("mixed") / "out"
    oneshot(
        model=network,
        processor=tokenizer,
        dataset=Dataset.from_list(rows),
        recipe=QuantizationModifier(config_groups=groups, ignore=["lm_head"]),
        num_calibration_samples=len(rows),
        pipeline="basic",
    )
    with torch.no_grad():
        logits = network(torch.tensor([SAMPLE])).logits[0]
    network.save_pretrained(folder, save_compressed=True)
    tokenizer.save_pretrained(folder)
    return folder, logits


def declare(raw):
    return lambda config: config.update(quantization_config=raw)


def per_tensor_fp8(tensors):
    """From 16 bits. The tiny models' inputs stay well below the 45 that this scale covers."""
    for name in [name for name in tensors if re.search(r"(proj|\.w\d)\.weight$", name)]:
        scale = tensors[name].float().abs().max() / 448
        tensors[name] = (tensors[name].float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale"] = scale
        tensors[name.replace(".weight", ".input_scale")] = torch.tensor(0.1)


def modelopt_nvfp4(tensors):
    """From our NVFP4, with its KV scales."""
    for name in list(tensors):
        tensor = tensors.pop(name)
        if name.endswith("_global_scale"):
            name = name.replace("weight_global_scale", "weight_scale_2")
            tensors[name.replace("input_global", "input")] = 1 / tensor[0]
        elif not name.endswith(".q_scale"):
            tensors[re.sub(r"([kv])_scale$", r"\1_proj.\1_scale", name).removesuffix("_packed")] = (
                tensor
            )


def modelopt_file(algorithm, cache=None, exclude=("lm_head",)):
    settings = {"quant_algo": algorithm, "kv_cache_quant_algo": cache, "group_size": 16}
    settings["exclude_modules"] = list(exclude)
    return {"producer": {"name": "modelopt"}, "quantization": settings}


STATIC_FP8 = {"quant_method": "fp8", "activation_scheme": "static"}
BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
MODELOPT_FP8 = {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ["lm_head*"]}


@pytest.fixture(scope="module")
def made(model_of, checkpoint_of, mixed, tmp_path_factory):
    @cache
    def make(kind):
        copy = tmp_path_factory.mktemp(kind) / "out"
        if kind == "mixed":
            return mixed[0]
        if kind != "modelopt-nvfp4":
            raw = {"fp8": STATIC_FP8, "modelopt-fp8": MODELOPT_FP8}[kind]
            return altered(model_of(), copy, per_tensor_fp8, declare(raw))
        altered(
            checkpoint_of("nvfp4"), copy, modelopt_nvfp4, lambda x: x.pop("quantization_config")
        )
        (copy / "qconvert.json").unlink()
        (copy / "hf_quant_config.json").write_text(json.dumps(modelopt_file("NVFP4", "FP8")))
        return copy

    return make


def static(folder, target="sm89", **options):
    return qconvert.verify(folder, static=True, target=target, **options)


def served(folder, module, target="sm89", **options):
    contents = read_contents(open_checkpoint(folder))
    serving = Serving(TARGETS[target], NEWEST, **{"tp": 1, "cache": None} | options)
    weights = stored_weights(contents.checkpoint, contents.layout, contents.schemes, serving)
    return weights.linear(module)


def errors(report):
    return [(x.code, x.where) for x in report.findings if x.severity == "error"]


def test_we_compute_what_llm_compressor_does(mixed):
    folder, theirs = mixed
    ours = served_logits(folder, SAMPLE, torch.float32)
    assert (ours - theirs).norm() < 0.02 * theirs.norm()  # quantizing costs ten times that
    assert set(static(folder).schemes) == {name for name, *_ in MIXED.values()}


@pytest.mark.parametrize("kind", ["mixed", "fp8", "modelopt-nvfp4"])
def test_sound_ones_pass_by_emulation(made, model_of, kind):
    report = qconvert.verify(made(kind), reference=model_of(), target="sm89", samples=1, seq_len=64)
    assert (report.verdict, errors(report)) == ("pass", []), report.findings
    assert not report.execution["native"]
    assert report.kv_cache_dtype.startswith("fp8") == (kind == "modelopt-nvfp4")


def change(name, how):
    def apply(tensors):
        if how is None:
            del tensors[name]
        else:
            tensors[name] = how(tensors.get(name))

    return apply


@pytest.mark.parametrize(
    ("kind", "name", "how"),
    [
        ("mixed", f"{DOWN}.weight_zero_point", lambda x: x.flip(0)),
        ("fp8", f"{DOWN}.input_scale", lambda x: x / 500),
    ],
)
def test_damage_that_only_a_run_shows_names_its_layer(made, model_of, tmp_path, kind, name, how):
    bad = altered(made(kind), tmp_path / "bad", change(name, how))
    report = qconvert.verify(bad, reference=model_of(), target="sm89", samples=1, seq_len=64)
    assert by_code(report)["layer-damaged"].where.startswith(L)


@pytest.mark.parametrize(
    ("kind", "name", "how", "code"),
    [
        ("mixed", f"{DOWN}.weight_zero_point", None, "tensor-missing"),
        ("mixed", f"{DOWN}.weight_zero_point", torch.zeros_like, "zero-point-implausible"),
        ("mixed", f"{DOWN}.weight_scale", lambda x: x.T.contiguous(), "tensor-shape"),
        ("mixed", f"{DOWN}.weight_shape", lambda x: x.flip(0), "tensor-shape"),
        ("mixed", f"{UP}.weight_zero_point", lambda _: torch.ones(1), "tensor-unexpected"),
        ("mixed", "model.layers.0.mlp.up_proj.input_zero_point", None, "tensor-missing"),
        ("mixed", "model.layers.0.mlp.down_proj.input_scale", None, "scale-missing"),
        ("fp8", f"{K}.input_scale", torch.zeros_like, "scale-not-positive"),
        ("fp8", f"{K}.weight_scale", lambda x: x.repeat(64, 1), "tensor-shape"),
        ("fp8", f"{K}.weight", lambda x: x.bfloat16(), "declared-but-unquantized"),
        ("modelopt-fp8", f"{K}.input_scale", lambda x: x * 1e-20, "scale-implausible"),
        ("modelopt-nvfp4", f"{DOWN}.weight_scale_2", None, "scale-missing"),
        ("modelopt-nvfp4", f"{DOWN}.weight_scale_2", torch.neg, "scale-not-positive"),
        ("modelopt-nvfp4", f"{K}.weight_scale_2", lambda x: x * 2, "fused-scale-mismatch"),
        ("modelopt-nvfp4", f"{K}.k_scale", None, "kv-scale-missing"),
    ],
)
def test_findings_name_the_tensor_on_disk(made, tmp_path, kind, name, how, code):
    report = static(altered(made(kind), tmp_path / "bad", change(name, how)))
    assert errors(report) == [(code, name)]
    assert kind == "mixed" or "repair" not in by_code(report)[code].fix  # it refuses the others


@pytest.mark.parametrize(
    ("kind", "raw", "where"),
    [
        ("fp8", STATIC_FP8 | {"modules_to_not_convert": [DOWN]}, f"{DOWN}.weight"),
        ("fp8", STATIC_FP8 | {"ignored_layers": [L]}, None),  # whole names only
        (
            "modelopt-fp8",
            MODELOPT_FP8 | {"ignore": ["lm_head", "*1.mlp.down_proj*"]},
            f"{DOWN}.weight",
        ),
        ("modelopt-fp8", MODELOPT_FP8 | {"ignore": ["lm_head", "*.k_proj"]}, None),  # it is fused
        ("modelopt-fp8", MODELOPT_FP8 | {"ignore": []}, "lm_head.weight"),
        ("modelopt-nvfp4", modelopt_file("NVFP4", "FP8", ["head", DOWN]), f"{DOWN}.weight"),
    ],
)
def test_exclusions_match_as_in_vllm(made, tmp_path, kind, raw, where):
    report = static(altered(made(kind), tmp_path / "other", config=declare(raw)))
    assert [place for _, place in errors(report)] == ([where] if where else [])
    assert ("quantization-configs-differ" in by_code(report)) == (kind == "modelopt-nvfp4")


def test_modelopts_scales_are_the_inverse_of_ours(made, checkpoint_of):
    theirs, ours = (
        served(x, K, "sm120").shares[0] for x in (made("modelopt-nvfp4"), checkpoint_of("nvfp4"))
    )
    torch.testing.assert_close(decode(theirs), decode(ours))
    torch.testing.assert_close(theirs.input_global_scale, ours.input_global_scale)


def test_fused_fp8_parts_are_rounded_again_except_by_weight_only_kernels(made):
    scales = {x: read_tensors(made("fp8"))[f"{L}.self_attn.{x}_proj.weight_scale"] for x in "qkv"}
    least = min(scales, key=scales.get)
    module = f"{L}.self_attn.{least}_proj"
    assert served(made("fp8"), module).shares[0].scale[0] == max(scales.values())
    assert served(made("fp8"), module, "sm80").shares[0].scale[0] == scales[least]
    assert served(made("fp8"), module).shares[0].inputs.scale == pytest.approx(0.1)
    assert served(made("fp8"), module, "sm80").shares[0].inputs is None
    assert served(made("fp8"), module, round_inputs=False).shares[0].inputs is None
    assert served(made("modelopt-fp8"), module, "sm80").shares[0].scale[0] == max(scales.values())


def test_a_group_index_is_followed_checked_and_needs_an_older_vllm(mixed, tmp_path):
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

    order = torch.randperm(256, generator=torch.Generator().manual_seed(0))
    before = served(mixed[0], DOWN).shares[0]

    def reorder(tensors):
        tensors[f"{DOWN}.weight_packed"] = pack_to_int32(before.codes[:, order], 4)
        tensors[f"{DOWN}.weight_g_idx"] = (order // 32).int()

    def say_so(config):
        for each in config["quantization_config"]["config_groups"].values():
            each["weights"]["actorder"] = None if each["weights"]["symmetric"] else "group"

    folder = altered(mixed[0], tmp_path / "reordered", reorder, say_so)
    after = torch.cat([decode(share) for share in served(folder, DOWN, tp=2).shares], dim=1)
    assert torch.equal(after, decode(before)[:, order])
    assert errors(static(folder)) == [("server-fault", "actorder")]
    assert errors(static(folder, server="vllm==0.24")) == []
    bad = altered(folder, tmp_path / "bad", change(f"{DOWN}.weight_g_idx", lambda x: x * 0 - 1))
    assert errors(static(bad, server="0.24")) == [("group-index-invalid", f"{DOWN}.weight_g_idx")]


@pytest.mark.parametrize("bits", [4, 8])
def test_rows_that_end_inside_a_word_unpack(bits):
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

    values = torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), (11, 13), dtype=torch.int8)
    across, down = (pack_to_int32(values, bits, axis).numpy().view(np.uint8) for axis in (1, 0))
    assert np.array_equal(packing.unpack(across, bits, 13), values)
    assert np.array_equal(packing.unpack_zero_points(down.ravel(), bits, 11, 13), values)


def test_static_rounding_saturates_but_hides_no_infinity():
    x = torch.tensor([[0.26, -70.0, 70.0, torch.inf]])
    assert rounded(x, InputRounding(FORMATS["int8"], 0.5, 10)).tolist() == [
        [0.5, -69.0, 58.5, torch.inf]
    ]
    assert rounded(x, InputRounding(FORMATS["fp8"], 0.125)).tolist() == [
        [0.25, -56.0, 56.0, torch.inf]
    ]


def test_experts_share_one_input_scale(family_of, tmp_path):
    expert = f"{L}.block_sparse_moe.experts"

    def convert(tensors):
        per_tensor_fp8(tensors)
        tensors[f"{expert}.7.w2.input_scale"] = torch.tensor(0.25)

    folder = altered(family_of("mixtral"), tmp_path / "moe", convert, declare(STATIC_FP8))
    assert errors(static(folder)) == []
    scales = [served(folder, f"{expert}.2.{leaf}").shares[0].inputs.scale for leaf in ("w1", "w2")]
    assert scales == pytest.approx([0.1, 0.25])


def test_stacked_fp8_experts_are_cut_with_their_scales(family_of, tmp_path):
    source = family_of("qwen3_vl_moe", text={"moe_intermediate_size": 128})
    experts = "model.language_model.layers.1.mlp.experts"

    def convert(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            count, rows, columns = tensors[name].shape
            scale = 2.0 ** torch.randint(-9, -5, (count, rows // 128, columns // 128))
            spread = scale.repeat_interleave(128, 1).repeat_interleave(128, 2)
            tensors[name] = (tensors[name] / spread).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = scale

    others = [x.removesuffix(".weight") for x in read_tensors(source) if ".experts." not in x]
    raw = BLOCK_FP8 | {"ignored_layers": others}
    folder = altered(source, tmp_path / "stacked", convert, declare(raw))
    assert errors(static(folder)) == []
    ours = decode(served(folder, f"{experts}.3.up_proj").shares[0])
    original = read_tensors(source)[f"{experts}.gate_up_proj"][3, :, 128:].T
    assert (ours - original).norm() < 0.04 * original.norm()
    name = f"{experts}.down_proj_scale_inv"
    bad = altered(folder, tmp_path / "bad", change(name, None))
    assert errors(static(bad)) == [("scale-missing", name)]


def test_a_group_cannot_lie_on_two_ranks(model_of, tmp_path):
    def convert(tensors):
        for name in [name for name in tensors if name.endswith("proj.weight")]:
            shape = tensors.pop(name).shape
            tensors[f"{name}_packed"] = torch.ones(shape[0], shape[1] // 8, dtype=torch.int32)
            tensors[f"{name}_scale"] = torch.ones(shape[0], shape[1] // 128)
            tensors[f"{name}_shape"] = torch.tensor(shape)

    raw = compressed("pack-quantized", INT4 | {"group_size": 128}) | {"ignore": ["lm_head"]}
    folder = altered(model_of(), tmp_path / "w4a16", convert, declare(raw))
    assert errors(static(folder)) == []
    assert errors(static(folder, tp=2)) == [
        ("shape-unsupported", "model.layers.0.self_attn.o_proj")
    ]


@pytest.mark.parametrize(
    ("scheme", "target", "experts", "runs"),
    [
        (scheme_for(int8.PER_CHANNEL, Arguments("int", 8, "tensor")), "sm80", False, True),
        (scheme_for(int8.PER_CHANNEL, Arguments("int", 8, "tensor")), "sm80", True, False),
        (scheme_for(fp8.PER_TENSOR, fp8.PER_TENSOR), "sm90", True, True),
        (scheme_for(fp8.PER_TENSOR, fp8.PER_TOKEN), "sm90", True, False),
        (scheme_for(fp8.PER_CHANNEL, None), "gfx942", False, True),  # from 0.36
        (scheme_for(fp8.PER_CHANNEL, None), "gfx942", True, False),
        (modelopt_algorithms.scheme_of("FP8", {}), "sm75", False, False),
        (scheme_for(Arguments("int", 4, "group", 128, symmetric=False), None), "cpu", False, True),
        (scheme_for(Arguments("int", 8, "group", 128), None), "cpu", False, False),
    ],
)
def test_which_targets_have_a_kernel(scheme, target, experts, runs):
    assert (serving_kernel(scheme, TARGETS[target], NEWEST, experts) is not None) == runs


@pytest.mark.parametrize("kind", ["mixed", "fp8"])
def test_integers_and_static_inputs_are_native_after_a_test_of_their_own(made, monkeypatch, kind):
    pytest.importorskip("triton")
    choice, tested = "qconvert.checks.self_test.kernel_choice", []
    monkeypatch.setattr(f"{choice}.device_target", lambda _: TARGETS["sm90"])
    monkeypatch.setattr(
        f"{choice}.run.self_test", lambda _, cases, __: tested.extend(cases) or SelfTest([], True)
    )
    contents, serving = (
        read_contents(open_checkpoint(made(kind))),
        Serving(TARGETS["sm90"], NEWEST, 1, None),
    )
    assert choose_kernels(contents, serving, [torch.device("cuda")], torch.bfloat16).native
    special = {x for x in contents.schemes.values() if x.static_inputs or x.storage == "packed-int"}
    assert special and special <= {case[-1] for case in tested}


def compressed(file_format, weights, inputs=None):
    groups = {"group_0": group(weights, inputs)}
    return {"quant_method": "compressed-tensors", "format": file_format, "config_groups": groups}


@pytest.mark.parametrize(
    ("raw", "error"),
    [
        ({"quant_method": "hqq", "bits": 4}, UnknownFormat),
        ({"quant_method": "fp8"}, InvalidConfig),
        (BLOCK_FP8 | {"activation_scheme": "static"}, InvalidConfig),
        (BLOCK_FP8 | {"weight_block_size": [1, 32]}, UnknownFormat),
        (BLOCK_FP8 | {"expert_dtype": "fp4"}, UnknownFormat),
        (BLOCK_FP8 | {"ignored_layers": "lm_head"}, InvalidConfig),
        (modelopt_file("W4A8_MXFP4_FP8"), UnknownFormat),
        (modelopt_file("MIXED_PRECISION"), InvalidConfig),
        (modelopt_file("NVFP4", "NVFP4"), UnknownFormat),
        (modelopt_file(None), InvalidConfig),
        ({"quant_method": "modelopt", "quantization": {"quant_algo": "NVFP4"}}, InvalidConfig),
        (compressed("pack-quantized", INT4 | {"num_bits": 3}), UnknownFormat),
        (compressed("pack-quantized", INT4, INT8 | TENSOR), UnknownFormat),
        (
            compressed("mxfp4-pack-quantized", INT4 | {"type": "float", "group_size": 64}),
            InvalidConfig,
        ),
        (compressed("int-quantized", INT8 | CHANNEL), InvalidConfig),
        (compressed("pack-quantized", INT4 | {"group_size": None}), InvalidConfig),
        (compressed("pack-quantized", INT4 | CHANNEL), InvalidConfig),
        (compressed("int-quantized", INT8, INT8 | {"strategy": "token"}), InvalidConfig),
    ],
)
def test_configs_that_are_unknown_or_invalid(raw, error):
    with pytest.raises(error):
        parse_raw(raw)


def test_repair_keeps_llm_compressors_mix_as_it_computes(mixed, tmp_path):
    report = qconvert.repair(mixed[0], target="sm89", output=tmp_path / "out", no_verify=True)
    assert (report.verdict, set(report.schemes)) == ("pass", {x for x, *_ in MIXED.values()})
    ours = served_logits(tmp_path / "out", SAMPLE, torch.float32)
    assert (ours - mixed[1]).norm() < 0.02 * mixed[1].norm()


@pytest.mark.parametrize("kind", ["fp8", "modelopt-nvfp4"])
def test_repair_refuses_them(made, tmp_path, kind):
    with pytest.raises(qconvert.QconvertError, match="verifies but does not write"):
        qconvert.repair(made(kind), target="sm89", output=tmp_path / "out")


def test_static_checks_import_no_torch(made):
    code = (
        "import sys, qconvert\n"
        "assert all(qconvert.verify(x, static=True).verdict == 'pass' for x in sys.argv[1:])\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, made("mixed"), made("modelopt-nvfp4")], check=True)


@pytest.mark.parametrize("kind", ["mixed", "modelopt-nvfp4"])
def test_another_tools_codes_are_a_source(made, model_of, kind):
    view, _ = read_original(open_checkpoint(made(kind)))
    original = read_tensors(model_of())
    assert view.specs.keys() == original.keys()
    for name, tensor in original.items():
        assert (read_tensor(view, name) - tensor).float().norm() <= 0.13 * tensor.float().norm()
    assert "source-quantized" in by_code(qconvert.plan(made(kind), target="sm90"))
