"""MXFP4 and MXFP8 in compressed-tensors, with that library as the judge."""

import pytest
import tiny
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
from compressed_tensors.quantization.utils.mxfp_utils import generate_mx_scales
from served import served_logits
from tiny import altered, by_code, read_config, read_tensors
from transformers import AutoModelForCausalLM

import qconvert
from qconvert.checkpoint.read import open_checkpoint
from qconvert.checkpoint.tensors import TORCH_DTYPES, as_bytes
from qconvert.formats import mx
from qconvert.formats.schemes import MXFP4, MXFP8, WRITTEN
from qconvert.formats.weight import decode, encode
from qconvert.kernels.simd import encoders
from qconvert.methods.refine.matrix import column_metric, round_matrices
from qconvert.runtime.weights import load_weight
from qconvert.servers.support import support
from qconvert.servers.versions import parse_server
from qconvert.targets.gpus import TARGETS
from scripts import llmcompressor_quantize

sweep = pytest.mark.sweep
NAMES = ("mxfp4", "mxfp4a16", "mxfp8", "mxfp8a16")
DOWN = "model.layers.1.mlp.down_proj"
PLAIN = {"method": "nearest", "kv_cache": "none"}


@pytest.fixture
def written(checkpoint_of):
    return lambda name: checkpoint_of(name, "sm100", **PLAIN)


def errors(report):
    return [(x.code, x.where) for x in report.findings if x.severity == "error"]


@pytest.mark.parametrize("name", NAMES)
def test_their_preset_scales_and_decoder_are_ours(written, model_of, name):
    folder, scheme = written(name), WRITTEN[name]
    config = QuantizationConfig.model_validate(read_config(folder)["quantization_config"])
    group, preset = config.config_groups["group_0"], preset_name_to_scheme(name.upper(), ["Linear"])
    for side in ("weights", "input_activations"):
        ours, theirs = (
            x and x.model_dump(exclude={"observer", "zp_dtype"})
            for x in (getattr(group, side), getattr(preset, side))
        )
        assert ours == theirs
    tensors = read_tensors(folder).items()
    stored = {k.rpartition(".")[2]: x for k, x in tensors if k.startswith(f"{DOWN}.weight")}
    peaks = read_tensors(model_of())[f"{DOWN}.weight"].unflatten(1, (-1, 32)).abs().amax(2)
    assert torch.equal(
        stored["weight_scale"], generate_mx_scales(peaks, scheme.weights.bits).byte()
    )
    theirs = BaseCompressor.get_value_from_registry(config.format).decompress(stored, group)
    ours = decode(load_weight(open_checkpoint(folder), DOWN, scheme, [DOWN], False))
    assert torch.equal(theirs["weight"].float(), ours)


@pytest.mark.parametrize(
    ("gemm", "peak", "scale", "rounded"),
    [
        ("mxfp4", 6.0, 1, 6.0),
        ("mxfp4", 6.25, 2, 6.0),
        (mx.AMD_FP4, 6.75, 1, 6.0),
        (mx.AMD_FP4, 7.0, 2, 8.0),
        ("mxfp8", 448.0, 1, 448.0),
        (mx.FP4_BY_FP8, 450.0, 2, 448.0),
    ],
)
def test_where_an_inputs_scale_doubles(gemm, peak, scale, rounded):
    x = torch.zeros(1, 64)
    x[0, 3] = -peak
    values, scales = mx.round_input(x, gemm)
    assert mx.widen_e8m0(scales)[0, 0] == scale
    assert torch.equal(mx.apply_scales(values, scales), x.sign() * rounded)


@pytest.mark.parametrize("dtype", ["BF16", *(pytest.param(x, marks=sweep) for x in ("F16", "F32"))])
@pytest.mark.parametrize("scheme", [MXFP4, MXFP8])
def test_the_compiled_encoder_gives_the_same_bytes(scheme, dtype):
    every = torch.arange(1 << 16).to(torch.int16).view(TORCH_DTYPES[dtype.replace("F32", "BF16")])
    every = every.nan_to_num(0, 0, 0).to(TORCH_DTYPES[dtype])
    shuffled = every[torch.randperm(1 << 16, generator=torch.Generator().manual_seed(0))]
    weight = torch.cat([every, every.view(32, -1).T.flatten(), shuffled]).view(-1, 96)

    def compiled():
        array = as_bytes(weight).view(encoders.ARRAY_TYPES[dtype]).reshape(weight.shape)
        return encoders.encoder_of(scheme)(array, 1.0)

    expected, (codes, scales) = encode(scheme, weight), compiled()
    assert scales.tobytes() == as_bytes(expected.scale).tobytes()
    assert codes.tobytes() == as_bytes(expected.codes).tobytes()
    weight[0, 40], weight[1, 0] = torch.nan, -torch.inf
    assert compiled()[1][[0, 1], [1, 0]].tolist() == [mx.E8M0_NAN] * 2


@pytest.mark.parametrize("scheme", [MXFP4, MXFP8])
def test_the_solver_loses_less_than_nearest(scheme):
    generator = torch.Generator().manual_seed(0)
    weight, mixing, tokens = (torch.randn(x, 96, generator=generator) for x in (40, 96, 512))
    weight[3] = 0
    tokens = tokens @ (mixing * torch.logspace(0, -2, 96)[:, None])
    columns = column_metric((tokens.T @ tokens)[None], None, 96, scheme)
    solved = round_matrices(scheme, weight[None], columns, None)
    ours, nearest = (
        ((decode(x) - weight) @ tokens.T).norm() for x in (solved, encode(scheme, weight))
    )
    assert ours < 0.8 * nearest
    assert solved.scale.min() > 0 and not decode(solved)[3].any()


def test_a_doubled_scale_fails_and_is_blamed(written, model_of, tmp_path):
    broken = altered(written("mxfp4"), tmp_path / "x", lambda x: x[f"{DOWN}.weight_scale"].add_(1))
    report = qconvert.verify(broken, reference=model_of(), **tiny.QUICK)
    assert [x for x in errors(report) if x[0] == "layer-damaged"] == [
        ("layer-damaged", f"{DOWN}.weight_scale")
    ]
    assert DOWN in by_code(report)["layer-damaged"].message


@pytest.mark.parametrize(
    ("damage", "code"),
    [
        (lambda x: x[2, 1].fill_(255), "scale-not-finite"),
        (lambda x: x[2, 1].fill_(158), "scale-implausible"),
        (lambda x: x[2, 1].fill_(157), None),
        (lambda x: x.fill_(0), "scale-implausible"),
        (lambda x: x[2].fill_(0), None),
    ],
)
def test_stored_exponents(written, tmp_path, damage, code):
    name = f"{DOWN}.weight_scale"
    broken = altered(written("mxfp8"), tmp_path / "x", lambda x: damage(x[name]))
    assert errors(qconvert.verify(broken, static=True)) == [(code, name)] * bool(code)


def test_mxfp8_must_say_that_its_scales_are_bytes(written, tmp_path):
    def forget(config):
        del config["quantization_config"]["config_groups"]["group_0"]["weights"]["scale_dtype"]

    broken = altered(written("mxfp8"), tmp_path / "x", config=forget)
    assert errors(qconvert.verify(broken, static=True)) == [("config-invalid", "config.json")]


@pytest.mark.parametrize("scheme", ["mxfp4a16", "mxfp8"])
def test_another_group_size_contradicts_the_format(written, tmp_path, scheme):
    def widen(config):
        config["quantization_config"]["config_groups"]["group_0"]["weights"]["group_size"] = 64

    broken = altered(written(scheme), tmp_path / "x", config=widen)
    assert errors(qconvert.verify(broken, static=True)) == [("config-invalid", "config.json")]


GPUS = ("sm75", "sm80", "sm90", "sm100", "sm120", "gfx942", "gfx950")


@pytest.mark.parametrize(
    ("name", "server", "experts", "statuses"),
    [
        ("mxfp4", "vllm", False, "no fallback fallback native flag fallback native"),
        ("mxfp4", "vllm==0.21", False, "no fallback fallback fallback fallback no no"),
        ("mxfp4a16", "vllm==0.13", False, "no no no no no no no"),
        ("mxfp4a16", "vllm==0.14", False, "no native native native native no no"),
        ("mxfp4a16", "vllm==0.14", True, "no no no no no no no"),
        ("mxfp4", "vllm", True, "no fallback fallback native fallback fallback native"),
        ("mxfp8", "vllm", False, "unconfirmed fallback fallback native native fallback native"),
        ("mxfp8", "vllm==0.19", False, "no no no no no no no"),
        ("mxfp8", "vllm==0.23", True, "unconfirmed fallback fallback native fallback no no"),
        ("mxfp4", "sglang", False, "no fallback fallback fallback fallback no no"),
        ("mxfp4a16", "sglang", True, "no no no no no no no"),
        ("mxfp4a16", "sglang==0.5.23", False, "no no no no no no no"),
        ("mxfp8", "sglang", False, "no no no no no no no"),
    ],
)
def test_what_runs_where(name, server, experts, statuses):
    found = (support(WRITTEN[name], TARGETS[x], parse_server(server), experts) for x in GPUS)
    assert [x.status for x in found] == statuses.split()


def test_what_the_server_needs_or_does_unasked(written, tmp_path):
    def static(folder, target, **options):
        return qconvert.verify(folder, static=True, target=target, **options)

    folder = written("mxfp4a16")
    assert "inputs-rounded" in by_code(static(folder, "sm100"))
    assert "--linear-backend marlin" in static(folder, "sm120").serve_command
    assert errors(static(folder, "sm80", dtype="float16")) == [("dtype-unsupported", "dtype")]
    half = altered(folder, tmp_path / "half", config=lambda x: x.update(dtype="float16"))
    assert "--dtype bfloat16" in static(half, "sm80").serve_command


def test_widths_that_32_does_not_divide(model_of):
    options = {"scheme": "mxfp4", "target": "sm100", "tp": 2}
    report = qconvert.plan(model_of(intermediate_size=200), **options)
    assert report.verdict == "pass"
    assert "256" in str(report.plan["padding"])
    report = qconvert.plan(model_of(head_dim=24), **options)
    assert errors(report)[0][0] == "shape-unsupported"
    assert "groups of 32" in by_code(report)["shape-unsupported"].message


@sweep
@pytest.mark.parametrize("name", NAMES)
def test_transformers_loads_it_and_computes_what_we_do(written, model_of, name):
    model, loading = AutoModelForCausalLM.from_pretrained(
        written(name), dtype=torch.bfloat16, output_loading_info=True
    )
    assert not any(loading.values())
    ids = torch.tensor([sample := tiny.sample_ids(96)])
    ours = served_logits(written(name), sample, torch.bfloat16)
    original = AutoModelForCausalLM.from_pretrained(model_of(), dtype=torch.float32)
    theirs, loss = model(ids).logits[0].float(), (ours - original(ids).logits[0]).norm()
    assert (ours - theirs).norm() < (0.9 if WRITTEN[name].inputs else 0.4) * loss


@sweep
@pytest.mark.parametrize("name", NAMES)
def test_llm_compressors_checkpoints_pass(model_of, tmp_path, name):
    llmcompressor_quantize.quantize_without_data(str(model_of()), tmp_path / "peer", name.upper())
    for target in ("sm100", "sm80"):
        report = qconvert.verify(
            tmp_path / "peer", reference=model_of(), target=target, **tiny.QUICK
        )
        assert (report.verdict, report.schemes) == ("pass", [name]), report.findings


@sweep
@pytest.mark.parametrize(
    ("family", "name", "target", "options"),
    [
        ("llama", "mxfp4", "gfx950", {"method": "refine", "tp": 2}),
        ("llama", "mxfp8", "sm120", {"method": "refine"}),
        ("llama", "mxfp4a16", "sm90", {"max_size": "0.4MB"}),
        ("qwen3_moe", "mxfp4", "sm100", {}),
        ("qwen3_moe", "mxfp8", "sm80", {"tp": 2}),
    ],
)
def test_quantize(model_of, family_of, tmp_path, family, name, target, options):
    source = model_of(intermediate_size=200) if family == "llama" else family_of(family)
    settings = {"scheme": name, "target": target, **tiny.QUICK, **options}
    report = qconvert.quantize(source, output=tmp_path / "out", **settings)
    assert (report.verdict, name in report.schemes) == ("pass", True), report.findings


@sweep
@pytest.mark.parametrize("name", ["mxfp4", "mxfp8"])
def test_repair_pads_and_restores_the_config(model_of, tmp_path, name):
    source, first = model_of(intermediate_size=224), tmp_path / "first"
    qconvert.quantize(source, output=first, scheme=name, target="sm100", no_verify=True, **PLAIN)
    broken = altered(first, tmp_path / "x", config=lambda x: x.pop("quantization_config"))
    output = tmp_path / "out"
    report = qconvert.repair(broken, output=output, target="sm100", tp=2, **tiny.QUICK)
    assert (report.verdict, report.schemes) == ("pass", [name]), report.findings
    old, new = (
        decode(load_weight(open_checkpoint(x), DOWN, WRITTEN[name], [DOWN], False))
        for x in (first, output)
    )
    assert torch.equal(new, torch.nn.functional.pad(old, (0, 32)))


@sweep
def test_a_weight_that_is_not_finite_is_refused(model_of, tmp_path):
    source = altered(model_of(), tmp_path / "x", lambda x: x[f"{DOWN}.weight"][3].fill_(torch.inf))
    with pytest.raises(qconvert.QconvertError, match=DOWN):
        qconvert.quantize(source, output=tmp_path / "out", scheme="mxfp4", target="sm100", **PLAIN)
