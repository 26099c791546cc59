"""AWQ and GPTQ checkpoints: their tensors, their configs, and what each server makes of them."""

import json
import random
import shlex
from functools import cache

import pytest
import torch
from marks import swept
from qweight import (
    AWQ,
    GPTQ,
    as_gptq,
    awq_model,
    compressed_tensors_model,
    gptq_model,
    packed_model,
    rounded,
)
from tiny import altered, by_code, read_tensors

import qconvert
from qconvert.checkpoint.quantization.declared import InvalidConfig, UnknownFormat
from qconvert.checkpoint.quantization.dialects import DIALECTS, parse_raw
from qconvert.checkpoint.read import open_checkpoint
from qconvert.checkpoint.tensors import read_tensor
from qconvert.checks.contents import read_contents
from qconvert.formats.schemes import Scheme
from qconvert.formats.weight import decode
from qconvert.planning.source_model import read_original
from qconvert.runtime.weights import Serving, stored_weights
from qconvert.servers.qweight.facts import packing_of
from qconvert.servers.vllm.versions import NEWEST

L = "model.layers.1"
DOWN = f"{L}.mlp.down_proj"
V2 = {"checkpoint_format": "gptq_v2"}
KINDS = {
    "ct": lambda *x: compressed_tensors_model(*x, sym=True),
    "ct-asym": lambda *x: compressed_tensors_model(*x, sym=False),
    "awq": awq_model,
    "awq-sym": lambda *x: awq_model(*x, sym=True),
    "gptq": gptq_model,
    "gptq-v2": lambda *x: gptq_model(*x, **V2),
    "gptq-asym": lambda *x: gptq_model(*x, sym=False),
    "gptq-v2-asym": lambda *x: gptq_model(*x, sym=False, **V2),
    "desc-act": lambda *x: gptq_model(*x, desc_act=True),
    "3-bit": lambda *x: gptq_model(*x, bits=3),
}


@pytest.fixture(scope="module")
def made(model_of, tmp_path_factory):
    return cache(lambda kind: KINDS[kind](model_of(), tmp_path_factory.mktemp(kind) / "out"))


def static(folder, target="a100", **options):
    return qconvert.verify(folder, static=True, no_reference=True, target=target, **options)


def run(folder, reference, **options):
    options = {"target": "a100", "samples": 1, "seq_len": 64} | options
    return qconvert.verify(folder, reference=reference, **options)


def errors(report):
    return [(x.code, x.where) for x in report.findings if x.severity == "error"]


def declare(**changes):
    return lambda config: config["quantization_config"].update(changes)


def change(name, how):
    return lambda tensors: tensors.update({name: how(tensors[name]).contiguous()})


def served(folder, module=DOWN, tp=1):
    contents = read_contents(open_checkpoint(folder))
    serving = Serving(None, NEWEST, tp, None)
    weights = stored_weights(contents.checkpoint, contents.layout, contents.schemes, serving)
    return torch.cat([decode(share) for share in weights.linear(module).shares], 1)


@pytest.mark.parametrize(
    "kinds",
    [
        ("ct", "awq-sym", "gptq"),
        pytest.param(("ct-asym", "awq", "gptq-asym", "gptq-v2-asym"), marks=pytest.mark.sweep),
    ],
)
def test_the_same_codes_get_the_same_kl(made, model_of, kinds):
    reports = [run(made(kind), model_of(), server="vllm==0.21", dtype="float16") for kind in kinds]
    assert [errors(x) for x in reports] == [[]] * len(kinds)
    assert {x.verdict for x in reports} == {"pass"}
    (kl,) = {x.metrics["kl_mean"] for x in reports}
    assert kl > 0


@pytest.mark.parametrize(
    ("kind", "suffix"), [("ct", "weight_scale"), ("awq", "scales"), ("gptq", "scales")]
)
def test_a_doubled_scale_fails_and_is_named(made, model_of, tmp_path, kind, suffix):
    doubled = altered(made(kind), tmp_path / "x", change(f"{DOWN}.{suffix}", lambda x: 2 * x))
    report = run(doubled, model_of())
    assert report.verdict == "fail"
    finding = by_code(report)["layer-damaged"]
    assert finding.where == f"{DOWN}.{suffix}" and "is 2.0 times too large" in finding.message


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize(
    "how",
    [
        {"sym": True, "group_size": -1},
        {"sym": False, "desc_act": True},
        {"sym": False, "group_size": 64, **V2},
    ],
)
def test_gptq_is_decoded_on_each_rank_and_as_a_source(model_of, tmp_path, bits, how):
    folder = gptq_model(model_of(), tmp_path / "x", bits=bits, **how)
    x, original = GPTQ | how, read_tensors(model_of())[f"{DOWN}.weight"]
    expected = rounded(original, bits, x["group_size"], x["sym"], x["desc_act"]).weight
    assert torch.equal(served(folder, tp=2), expected)
    view, _ = read_original(open_checkpoint(folder))
    assert torch.equal(read_tensor(view, f"{DOWN}.weight"), expected.bfloat16())


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_auto_rounds_gptq_layer_judges_our_decoder(model_of, tmp_path, bits):
    from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

    layers = {}

    def pack(module, weight):
        codes, linear = rounded(weight, bits, sym=False), torch.nn.Linear(*weight.T.shape, False)
        linear.weight.data = codes.weight
        layers[module] = layer = QuantLinear(bits, 32, *weight.T.shape, bias=False)
        layer.pack(linear, codes.scales.float(), codes.zeros, None, "cpu")
        return layer.state_dict()

    folder = packed_model(model_of(), tmp_path / "x", pack, GPTQ | {"bits": bits, "sym": False})
    theirs = layers[DOWN](torch.eye(256, dtype=torch.float16)).T
    assert torch.equal(served(folder).half(), theirs)


def test_auto_rounds_awq_layer_judges_our_decoder(model_of, tmp_path):
    from auto_round.export.export_to_awq.utils import WQLinear_GEMM, dequantize_gemm

    def pack(_, weight):
        codes, linear = rounded(weight, sym=False), torch.nn.Linear(*weight.T.shape, False)
        linear.weight.data = codes.weight
        scales, zeros = codes.scales.T.float(), codes.zeros.T
        layer = WQLinear_GEMM.from_linear(linear, 4, 32, False, scales, zeros, device="cpu")
        return layer.state_dict()

    folder = packed_model(model_of(), tmp_path / "x", pack, AWQ)
    stored = (read_tensors(folder)[f"{DOWN}.{x}"] for x in ("qweight", "qzeros", "scales"))
    assert torch.equal(served(folder).half(), dequantize_gemm(*stored, 4, 32).T)


@pytest.mark.parametrize("producer", ["auto-gptq", "gptqmodel"])
def test_a_zero_point_of_0_wraps_in_the_kernel_and_not_in_a_source(model_of, tmp_path, producer):
    meant = {}

    def pack(module, weight):
        codes = meant[module] = rounded(weight, sym=False)
        codes.zeros[2, 1] *= module != DOWN
        stored = as_gptq(codes)
        if producer == "gptqmodel":  # it subtracts from whole words
            stored["qzeros"] = as_gptq(codes, offset=0)["qzeros"] - 0x11111111
        return stored

    config = GPTQ | {"sym": False, "meta": {"quantizer": [f"{producer}:1"]}}
    folder, expected = packed_model(model_of(), tmp_path / "x", pack, config), meant[DOWN]
    steps = (expected.weight - served(folder))[2, 32:64] / expected.scales[2, 1]
    assert steps.tolist() == [16] * 32
    found = by_code(static(folder, server="vllm==0.21", dtype="float16"))["zero-point-implausible"]
    assert (found.severity, found.where) == ("warning", f"{DOWN}.qzeros")
    view, _ = read_original(open_checkpoint(folder))
    assert torch.equal(read_tensor(view, f"{DOWN}.weight"), expected.weight.bfloat16())


@pytest.mark.parametrize(("kind", "stated"), [("gptq", "gptq_v2"), ("gptq-v2", "gptq")])
def test_only_marlin_passes_over_the_wrong_convention(made, tmp_path, kind, stated):
    folder = altered(made(kind), tmp_path / "x", config=declare(checkpoint_format=stated))
    assert torch.equal(served(folder), served(made(kind)))
    assert not errors(on_marlin := static(folder))
    assert f"to {kind.replace('-', '_')}" in by_code(on_marlin)["zero-point-implausible"].fix
    assert errors(static(folder, "t4", server="vllm==0.13"))[0][0] == "zero-point-implausible"


@pytest.mark.parametrize(
    ("kind", "target", "server", "options", "expected"),
    [
        ("gptq", "t4", "vllm==0.9", {}, None),
        ("gptq", "mi300x", "vllm==0.21", {}, "dtype-unsupported"),
        ("gptq", "mi300x", "vllm", {}, None),
        ("gptq", "a100", "sglang", {}, None),
        ("gptq", "t4", "sglang==0.5.19", {}, None),
        ("gptq", "t4", "sglang==0.5.20", {}, "scheme-unsupported"),
        ("gptq-v2", "a100", "vllm==0.9", {}, None),
        ("gptq-v2", "t4", "vllm==0.11.0", {}, "scheme-unsupported"),
        ("gptq-v2", "t4", "vllm==0.11.1", {}, None),
        ("gptq-asym", "a100", "vllm==0.21", {}, "dtype-unsupported"),
        ("gptq-asym", "a100", "vllm==0.21", {"dtype": "float16"}, None),
        ("gptq-asym", "a100", "vllm==0.22", {}, "server-fault"),
        ("gptq-v2-asym", "a100", "sglang==0.5.19", {"dtype": "float16"}, "scheme-unsupported"),
        ("3-bit", "a100", "vllm==0.21", {"dtype": "float16"}, None),
        ("3-bit", None, "vllm", {}, "server-fault"),
        ("desc-act", "a100", "vllm==0.29", {"tp": 2}, None),
        ("desc-act", "a100", "vllm==0.30", {}, "server-fault"),
        ("desc-act", "h100", "sglang", {}, None),
        ("awq", "t4", "vllm==0.9", {}, None),
        ("awq", "a100", "vllm==0.9", {"tp": 2}, None),
        ("awq", "mi300x", "vllm==0.18", {}, "dtype-unsupported"),
        ("awq", "mi300x", "vllm==0.19", {}, None),
        ("awq", "h100", "sglang", {}, None),
        ("awq", "mi300x", "sglang", {}, "dtype-unsupported"),
    ],
)
def test_what_each_release_runs(made, kind, target, server, options, expected):
    report = static(made(kind), target, server=server, **options)
    assert [code for code, _ in errors(report)] == [expected] * bool(expected)


def test_what_only_an_earlier_release_loads_fails_and_is_still_measured(made, model_of):
    report = run(made("desc-act"), model_of())
    assert (report.verdict, errors(report)) == ("fail", [("server-fault", "desc_act")])
    assert "--server vllm==0.29" in by_code(report)["server-fault"].fix
    assert report.metrics["kl_mean"] > 0


def test_a_rank_must_hold_whole_groups_even_with_an_index(model_of, tmp_path):
    source = model_of(intermediate_size=384)
    for at, make in enumerate((awq_model, lambda *x, **y: gptq_model(*x, desc_act=True, **y))):
        folder = make(source, tmp_path / str(at), group_size=128)
        assert not errors(static(folder, server="vllm==0.29"))
        assert {x for x, _ in errors(static(folder, server="vllm==0.29", tp=2))} == {
            "shape-unsupported"
        }


def test_experts_groups_are_halved_to_fit_a_rank_except_for_sglangs_gptq(family_of, tmp_path):
    source = family_of("qwen3_moe", moe_intermediate_size=128, head_dim=64)
    awq, gptq = (f(source, tmp_path / f.__name__, group_size=128) for f in (awq_model, gptq_model))
    assert not errors(static(awq, tp=2)) + errors(static(gptq, tp=2))
    assert not errors(static(awq, tp=2, server="sglang")) + errors(static(gptq, server="sglang"))
    assert {x for x, _ in errors(static(gptq, tp=2, server="sglang"))} == {"shape-unsupported"}


@pytest.mark.sweep
@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "deepseek_v3"])
@pytest.mark.parametrize("make", [awq_model, gptq_model])
def test_sound_experts_pass(family_of, tmp_path, family, make):
    report = run(make(family_of(family), tmp_path / "x"), family_of(family))
    assert (report.verdict, errors(report)) == ("pass", [])


def test_dynamic_overrides_are_tried_in_order_on_fused_names(model_of, tmp_path):
    dynamic = {
        r"+:.*\.1\.mlp\.down_proj": {"bits": 8, "group_size": 64},
        r"-:.*\.mlp\.": {},
        r".*\.0\.self_attn\.(qkv|[qkv])_proj": {"group_size": -1},
    }

    def own(module):
        is_qkv = ".0.self_attn" in module and "o_proj" not in module
        return (
            dynamic[r"+:.*\.1\.mlp\.down_proj"]
            if module == DOWN
            else {"group_size": -1}
            if is_qkv
            else {}
        )

    pattern = r"(attn\.\w+|1\.mlp\.down_proj)\.weight$"
    folder = gptq_model(model_of(), tmp_path / "x", pattern, own, dynamic=dynamic)
    report = static(folder, server="vllm==0.9")
    assert not errors(report)
    assert set(report.schemes) == {
        f"{x} (GPTQ)" for x in ("w4a16-channel", "w4a16-g32", "w8a16-g64")
    }
    assert torch.equal(
        served(folder), rounded(read_tensors(model_of())[f"{DOWN}.weight"], 8, 64).weight
    )
    *first, (_, last) = dynamic.items()
    by_part = dict(first) | {r".*\.0\.self_attn\.[qkv]_proj": last}
    folder = altered(folder, tmp_path / "y", config=declare(dynamic=by_part))
    assert errors(static(folder))[0] == ("tensor-shape", "model.layers.0.self_attn.q_proj.scales")
    assert not errors(static(folder, server="sglang"))


@pytest.mark.parametrize(
    ("make", "named", "learnt"),
    [
        (awq_model, {"modules_to_not_convert": ["down_proj"]}, "0.11.1"),
        (gptq_model, {"dynamic": {"-:.*down_proj": {}}}, "0.11.0"),
    ],
)
def test_16_bit_layers_are_named_or_found_in_the_files(model_of, tmp_path, make, named, learnt):
    folder = make(model_of(), tmp_path / "x", r"(?<!down)_proj\.weight$")
    assert not errors(static(folder))
    assert learnt in by_code(static(folder, server="vllm==0.10.2"))["server-fault"].fix
    assert bool(errors(static(folder, server="sglang"))) == (make is awq_model)
    folder = altered(folder, tmp_path / "y", config=declare(**named))
    assert not errors(static(folder, server="vllm==0.9")) + errors(static(folder, server="sglang"))


@pytest.mark.parametrize("raw", [AWQ, GPTQ])
def test_a_config_with_no_codes_at_all_fails(model_of, tmp_path, raw):
    stale = altered(model_of(), tmp_path / "x", config=lambda x: x.update(quantization_config=raw))
    assert "declared-but-unquantized" in dict(errors(static(stale)))


def test_only_the_listed_modules_are_quantized(made, tmp_path):
    attention = [[f"self_attn.{x}_proj" for x in "qkv"], ["self_attn.o_proj"]]
    listed = [*attention, ["mlp.gate_proj", "mlp.up_proj"], ["mlp.down_proj"]]
    whole, part = (
        altered(
            made("gptq"), tmp_path / str(len(x)), config=declare(modules_in_block_to_quantize=x)
        )
        for x in (listed, listed[:-1])
    )
    assert not errors(static(whole))
    assert [x for x, _ in errors(static(part))] == ["quantized-but-undeclared"]


@pytest.mark.parametrize("make", [awq_model, gptq_model])
def test_a_quantized_head_must_be_declared(model_of, tmp_path, make):
    folder = make(model_of(), tmp_path / "x", r"(_proj|lm_head)\.weight$", lm_head=True)
    assert not errors(static(folder))
    assert served(folder, "lm_head").shape == (272, 128)
    folder = altered(folder, tmp_path / "y", config=declare(lm_head=False))
    assert errors(static(folder)) == [("quantized-but-undeclared", "lm_head.qweight")]


@pytest.mark.parametrize(
    ("kind", "file", "content"),
    [
        ("awq", "quant_config.json", {"zero_point": True, "q_group_size": 32, "w_bit": 4}),
        ("gptq", "quantize_config.json", {k: x for k, x in GPTQ.items() if k != "quant_method"}),
    ],
)
def test_a_config_in_the_tools_own_file_needs_a_flag(made, tmp_path, kind, file, content):
    folder = altered(made(kind), tmp_path / "x", config=lambda x: x.pop("quantization_config"))
    (folder / file).write_text(json.dumps(content))
    report = static(folder)
    assert (errors(report), "server-flag-needed" in by_code(report)) == ([], True)
    assert shlex.split(report.serve_command)[-2:] == ["--quantization", kind]
    both = altered(made(kind), tmp_path / "y")
    (both / file).write_text(json.dumps(content))
    assert "quantization-configs-differ" not in by_code(static(both))
    (both / file).write_text(json.dumps(content).replace("32", "64"))
    assert "quantization-configs-differ" in by_code(static(both))


@pytest.fixture(scope="module")
def with_zero_biases(model_of, tmp_path_factory):
    def pack(_, weight):
        return as_gptq(rounded(weight)) | {"bias": torch.zeros(len(weight), dtype=torch.float16)}

    folder = tmp_path_factory.mktemp("biases") / "x"
    return packed_model(model_of("mistral"), folder, pack, GPTQ)


def test_autogptqs_zero_biases_do_no_harm(with_zero_biases, model_of):
    report = run(with_zero_biases, model_of("mistral"))
    assert (report.verdict, errors(report)) == ("pass", [])


def test_it_is_a_source_with_a_warning(with_zero_biases, tmp_path):
    options = {"target": "a100", "scheme": "int8", "method": "nearest", "no_verify": True}
    report = qconvert.quantize(with_zero_biases, output=tmp_path / "out", **options)
    assert (report.verdict, "source-quantized" in by_code(report)) == ("pass", True)
    suffixes = {x.rpartition(".")[2] for x in read_tensors(tmp_path / "out")}
    assert suffixes == {"weight", "weight_scale"}


@pytest.mark.parametrize(
    "config", [None, declare(bits=5), lambda x: x.pop("quantization_config")], ids=range(3)
)
def test_repair_refuses_it_by_its_name_whatever_the_config(made, tmp_path, config):
    folder = altered(made("gptq"), tmp_path / "x", config=config)
    with pytest.raises(qconvert.QconvertError, match=r"cannot repair.*GPTQ.*does not write"):
        qconvert.repair(folder, target="a100", output=tmp_path / "out")


@pytest.mark.parametrize("kind", swept(["awq", "gptq"], "gptq"))
def test_an_overflow_in_float16_is_blamed_on_its_layer(model_of, tmp_path, kind):
    def enlarge(tensors):
        for name in ("gate_proj", "up_proj"):
            tensors[f"{L}.mlp.{name}.weight"] *= 256
        tensors[f"{DOWN}.weight"] /= 256

    source = altered(model_of(), tmp_path / "source", enlarge)
    folder = altered(
        KINDS[kind](source, tmp_path / "x"),
        tmp_path / "y",
        config=lambda x: x.update(dtype="float16"),
    )
    found = by_code(run(folder, source))["output-not-finite"]
    assert found.where.startswith(L)
    assert "--dtype bfloat16" in found.fix
    cured = run(folder, source, dtype="bfloat16")
    assert (cured.verdict, "fp16-overflow" in by_code(cured)) == ("pass", True)
    on_rocm = run(folder, source, target="mi300x", server="vllm==0.18")
    cure = f"upgrade to vLLM {'0.19.0' if kind == 'awq' else '0.22.0'} or later"
    assert cure in by_code(on_rocm)["output-not-finite"].fix


@pytest.mark.parametrize(
    ("kind", "damage", "config", "expected"),
    [
        ("gptq", ("qzeros", lambda x: x.T), {}, ("tensor-shape", "qzeros")),
        ("gptq", ("qweight", lambda x: x.short()), {}, ("tensor-dtype", "qweight")),
        ("gptq", ("g_idx", lambda x: x[:-1]), {}, ("tensor-shape", "g_idx")),
        ("gptq", ("g_idx", lambda x: x.flip(0)), {}, ("group-index-invalid", "g_idx")),
        ("desc-act", ("g_idx", lambda x: x + 1), {}, ("group-index-invalid", "g_idx")),
        ("desc-act", None, {"desc_act": False}, ("group-index-invalid", "g_idx")),
        ("gptq-asym", None, {"sym": True}, ("zero-point-implausible", "qzeros")),
        ("gptq", None, {"group_size": 64}, ("tensor-shape", "scales")),
        ("gptq", None, {"bits": 8}, ("tensor-shape", "qweight")),
        ("awq", ("qzeros", torch.zeros_like), {}, ("zero-point-implausible", "qzeros")),
        ("awq", ("scales", lambda x: x * float("nan")), {}, ("scale-not-finite", "scales")),
        ("awq", ("scales", torch.zeros_like), {}, ("scale-not-positive", "scales")),
        ("awq", None, GPTQ, ("tensor-shape", "qweight")),
    ],
)
def test_a_tensor_that_disagrees_is_named(made, tmp_path, kind, damage, config, expected):
    tensors = damage and change(f"{DOWN}.{damage[0]}", damage[1])
    folder = altered(made(kind), tmp_path / "x", tensors, declare(**config))
    found = errors(static(folder, server="vllm==0.29"))
    assert expected in [(code, where.rpartition(".")[2]) for code, where in found]
    assert not damage or all(where.startswith(DOWN) for _, where in found)


DAMAGES = {
    "lost": lambda x: None,
    "short": lambda x: x[:-1],
    "narrow": lambda x: x[..., :-1],
    "empty": lambda x: x[:0],
    "twice": lambda x: torch.cat([x, x]),
    "turned": lambda x: x.reshape(1, -1) if x.ndim == 1 else x.flatten(),
    "deep": lambda x: x[None],
    "lone": lambda x: x.flatten()[0],
    "bytes": lambda x: x.to(torch.uint8),
    "cast": lambda x: x.int() if x.is_floating_point() else x.float(),
}


@pytest.mark.parametrize("seed", swept(range(12), *range(1, 12)))
def test_no_damaged_tensor_gives_a_traceback_or_goes_unnamed(made, tmp_path, seed):
    chosen = random.Random(seed)
    for at in range(25):
        kind = chosen.choice(["ct", "ct-asym", "awq", "gptq", "gptq-v2-asym", "desc-act", "3-bit"])
        tensors = read_tensors(made(kind))
        name = chosen.choice([x for x in sorted(tensors) if "_proj." in x and "bias" not in x])
        how = chosen.choice(list(DAMAGES))
        if (how, name[-5:]) == ("lost", "g_idx") and kind != "desc-act":
            continue  # it is optional

        def damage(tensors, name=name, how=how):
            if (new := DAMAGES[how](tensors.pop(name))) is not None:
                tensors[name] = new.contiguous()

        folder = altered(made(kind), tmp_path / str(at), damage)
        report = static(folder, "t4", server="vllm==0.13")
        said = [f"{x.where} {x.message} {x.also}" for x in report.findings if x.severity == "error"]
        assert any(name in x for x in said), (kind, name, how, said)
        with pytest.raises(qconvert.QconvertError):
            qconvert.plan(folder, target="a100")


def test_another_awq_layout_is_refused_and_only_its_name_is_not(made, tmp_path):
    named = altered(made("awq"), tmp_path / "x", config=declare(version="gemv"))
    assert not errors(static(named))

    def turn(tensors):
        tensors |= {
            k: x.T.contiguous() for k, x in tensors.items() if k.endswith(("qweight", "scales"))
        }

    found = by_code(static(altered(named, tmp_path / "y", turn)))["config-invalid"]
    assert "qweight is packed for the version gemv" in found.message


_OPTIMUM = {"damp_percent": 0.01, "true_sequential": True, "dataset": None, "use_exllama": True}
_MODEL_CLOUD = {"checkpoint_format": "gptq", "lm_head": False, "pack_dtype": "int32", "meta": {}}


@pytest.mark.parametrize(
    ("raw", "expected"),
    [
        (AWQ | {"group_size": 128, "modules_to_not_convert": None}, "w4a16-g128-asym (AWQ)"),
        (AWQ | {"version": "GEMM", "backend": "autoawq", "do_fuse": False}, "w4a16-g32-asym (AWQ)"),
        (GPTQ | _OPTIMUM | {"modules_in_block_to_quantize": None}, "w4a16-g32 (GPTQ)"),
        (GPTQ | {"group_size": -1, "desc_act": True, "bits": 8}, "w8a16-channel (GPTQ)"),
        (GPTQ | _MODEL_CLOUD | {"dynamic": None, "desc_act": True}, "w4a16-g32-actorder (GPTQ)"),
        (GPTQ | V2 | {"bits": 2, "sym": False}, "w2a16-g32-asym (GPTQ v2)"),
        ({"quant_method": "auto-round", "bits": 4, "group_size": 64}, "w4a16-g64 (AutoRound)"),
        (AWQ | {"bits": 8}, InvalidConfig),
        (GPTQ | {"bits": 5}, InvalidConfig),
        (GPTQ | {"bits": "4"}, InvalidConfig),
        (GPTQ | {"group_size": 0}, InvalidConfig),
        (GPTQ | {"dynamic": {"x": 4}}, InvalidConfig),
        (GPTQ | {"modules_in_block_to_quantize": [[1]]}, InvalidConfig),
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, InvalidConfig),
        (GPTQ | {"checkpoint_format": "marlin"}, UnknownFormat),
        ({"quant_method": "auto-round", "bits": 4, "data_type": "mx_fp"}, UnknownFormat),
    ],
)
def test_configs(raw, expected):
    if isinstance(expected, str):
        assert [x.name for x in parse_raw(raw).schemes] == [expected]
    else:
        with pytest.raises(expected):
            parse_raw(raw)


def test_the_servers_rules_know_each_dialects_packing():
    for name, dialect in DIALECTS.items():
        scheme = Scheme("", "", None, None, dialect=name)
        assert packing_of(scheme) == getattr(dialect, "packing", None)
