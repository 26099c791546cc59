"""What servers and plans make of packed integers, and of the other kinds of int8 and fp8."""

from dataclasses import replace

import pytest
import tiny
from test_planning import headers
from tiny import by_code

import qconvert
from qconvert.formats.schemes import WRITTEN, parse_scheme
from qconvert.formats.w4a8 import W4a8
from qconvert.planning.advice import with_advice
from qconvert.planning.method import default_method
from qconvert.planning.plan import make_plan
from qconvert.servers.deployment import Deployment
from qconvert.servers.generated import part
from qconvert.servers.support import support
from qconvert.servers.versions import parse_server
from qconvert.servers.vllm.formats.chosen_kernels import key_of
from qconvert.targets.gpus import TARGETS, parse_target, usable_memory

SMOL = {"hidden": 576, "width": 1536, "heads": 9, "kv_heads": 3}


def deployment(card, server=None, tp=1, **others):
    release = parse_server(server)
    return Deployment(parse_target(card), release, tp, False, usable_memory(card), **others)


def plan(source, scheme, *where, **others):
    chosen = parse_scheme(scheme)
    here = deployment(*where, **others)
    return with_advice(make_plan(source, chosen, here, method=default_method(chosen)))


def errors(made):
    return [x.code for x in made.findings if x.severity == "error"]


def deep(source, layers):
    first = {k: x for k, x in source.specs.items() if ".layers.0." in k}
    more = {k.replace(".0.", f".{n}."): x for n in range(layers) for k, x in first.items()}
    config = source.config | {"num_hidden_layers": layers, "max_position_embeddings": 131072}
    return replace(source, config=config, specs=source.specs | more)


@pytest.mark.parametrize(
    ("scheme", "target", "server", "dense", "experts"),
    [
        ("w4a16", "sm80", "0.9.1", "Marlin", "Marlin"),
        ("w4a16", "sm90", "0.36", "Machete", "Marlin"),
        ("w4a16-g32", "sm90", "0.36", "Humming", "Marlin"),
        ("w4a16", "sm100", "0.9.2", None, "Marlin"),  # it picks Machete, which is Hopper's
        ("w4a16", "sm75", "0.11", None, "Marlin"),
        ("w4a16", "sm75", "0.12", "Exllama", "Marlin"),
        ("w4a16", "gfx942", "0.9.1", None, None),
        ("w4a16", "gfx942", "0.12", "Conch", "Triton"),
        ("w4a16", "gfx942", "0.36", "Triton", "Triton"),
        ("w4a16", "cpu", "0.13", None, None),
        ("w4a16", "cpu", "0.14.1", "CPU WNA16", None),
        ("w4a16-asym", "sm86", "0.22", "Marlin", None),
        ("w4a16-asym", "sm86", "0.23", "Marlin", "Marlin"),
        ("w4a16-channel", "gfx942", "0.36", "Triton", None),
        ("w8a16", "sm80", "0.27", "Marlin", None),
        ("w8a16", "cpu", "0.36", None, None),
        ("w8a16-asym", "sm80", "0.20", None, None),
        ("w8a16-asym", "sm80", "0.36", "Humming", None),
        ("int8-asym", "gfx942", "0.19", None, "Triton"),
        ("int8-asym", "gfx942", "0.36", "Triton", "Triton"),
        ("fp8-static", "sm90", "0.36", "CUTLASS", None),
        ("fp8a16", "gfx942", "0.35", None, None),
    ],
)
def test_the_kernel_of_each_release(scheme, target, server, dense, experts):
    here = deployment(target, f"vllm=={server}")
    kernels = (here.kernel(parse_scheme(scheme), x) for x in (False, True))
    assert [x and x.name for x in kernels] == [dense, experts]


def test_every_release_was_asked_about_every_integer_scheme_that_is_written():
    table = part("vllm", "kernels")
    series = {x.numbers[:2] for x in part("vllm", "pins").releases}
    assert {x.numbers[:2] for x in table.releases} == series
    integers = (x for x in WRITTEN.values() if x.weights.type == "int")
    for scheme in (x for x in integers if not isinstance(x.format, W4a8)):  # see test_w4a8.py
        assert all(table.get(x, key_of(scheme, True)) for x in table.releases)


def test_int8_experts_are_refused_on_rocm_in_some_releases():
    releases = (parse_server(f"vllm=={x}") for x in ("0.19", "0.20", "0.26", "0.27"))
    found = [support(WRITTEN["int8"], TARGETS["gfx942"], x, True).status for x in releases]
    assert found == ["native", "no", "no", "native"]


def test_weight_only_fp8_names_the_variable_that_some_releases_need():
    made = plan(headers(), "fp8a16", "sm90", "vllm==0.24")
    assert "VLLM_TEST_FORCE_FP8_MARLIN=1" in by_code(made)["server-flag-needed"].fix
    assert "server-flag-needed" not in by_code(plan(headers(), "fp8a16", "sm90", "vllm==0.25"))


@pytest.mark.parametrize(
    ("scheme", "tp", "server", "padded"),
    [
        ("w4a16", 1, None, 29568),
        ("w4a16", 4, None, 29696),
        ("w4a16", 4, "sglang", 29696),
        ("w8a16-g64", 2, None, 29568),
        ("w4a16-g64", 2, "vllm==0.11", 29696),  # Marlin's tiles
        ("w4a16-g32-asym", 8, None, 29696),
    ],
)
def test_an_mlp_is_padded_to_whole_groups_on_each_rank(scheme, tp, server, padded):
    made = plan(headers(), scheme, "sm80", server, tp)
    assert made.config["intermediate_size"] == padded
    assert not errors(made) and made.fits_adapters == (server != "sglang")


@pytest.mark.parametrize(
    ("scheme", "where", "others"),
    [
        ("w4a16", ("sm86",), "w4a16-g64 or w4a16-g32 or w4a16-channel"),
        ("w8a16-asym", ("sm86",), "w8a16-g64-asym or w8a16-g32-asym or w8a16-channel-asym"),
        ("w8a16-g64", ("gfx942", "vllm==0.30"), "w8a16-channel"),
    ],
)
def test_what_cannot_be_padded_is_refused_with_the_groups_that_would_do(scheme, where, others):
    made = plan(headers(**SMOL), scheme, *where)
    (fix,) = {x.fix.partition(";")[0] for x in made.findings if x.severity != "note"}
    assert fix == f"use --scheme {others}"
    assert not any(errors(plan(headers(**SMOL), x, *where)) for x in others.split(" or "))


def test_only_float16_has_a_kernel_for_odd_shapes_in_old_releases():
    refused = plan(headers(**SMOL), "w4a16-g64", "sm80", "vllm==0.11")
    assert "`--dtype float16`" in by_code(refused)["shape-unsupported"].message
    assert not errors(plan(headers(**SMOL), "w4a16-g64", "sm80", "vllm==0.11", is_float16=True))


def test_verify_judges_shapes_in_the_type_that_is_served(model_of, tmp_path):
    model, output = model_of(hidden_size=192), tmp_path / "out"
    options = {"scheme": "w4a16-g64", "method": "nearest", "kv_cache": "none", "no_verify": True}
    qconvert.quantize(model, output=output, target="sm80", **options)
    old = {"server": "vllm==0.18", "static": True}
    assert "shape-unsupported" in by_code(qconvert.verify(output, **old))
    assert "shape-unsupported" not in by_code(qconvert.verify(output, dtype="float16", **old))


def test_a_fused_mlp_takes_smaller_groups_so_that_adapters_fit(model_of):
    model = model_of("phi3", intermediate_size=192)
    made = qconvert.plan(model, target="sm86", scheme="w4a16").plan
    assert made["fits_adapters"] and not made["padding"]
    assert made["shares"].keys() == {"w4a16-g128", "w4a16-g64"}
    padded = qconvert.plan(model, target="sm86", scheme="w4a16", method="nearest").plan
    assert padded["padding"][0]["padded_width"] == 256 and not padded["fits_adapters"]


@pytest.mark.parametrize(
    ("scheme", "target", "server", "taken"),
    [
        ("w4a16-g32", "sm80", "0.9.1", "w4a16-g32"),
        ("w4a16-g32-asym", "sm80", "0.22", "w4a16-g32"),
        ("w4a16-g32-asym", "sm80", "0.36", "w4a16-g32-asym"),
        ("w4a16-channel", "gfx942", "0.36", "w4a16-g128"),
        ("fp8-static", "sm90", "0.36", "fp8-dynamic"),
        ("fp8-tensor-static", "sm90", "0.36", "fp8-tensor-static"),
        ("int8-static", "sm80", "0.36", "int8"),
        ("fp8a16-block", "sm90", "0.36", "fp8-block"),
    ],
)
def test_experts_take_the_nearest_scheme_that_has_a_kernel(
    family_of, scheme, target, server, taken
):
    model = family_of("mixtral")
    report = qconvert.plan(model, target=target, scheme=scheme, server=f"vllm=={server}")
    assert report.verdict == "pass"
    assert {x["scheme"] for x in report.plan["groups"] if x["name"] == "experts"} == {taken}
    assert ("scheme-substituted" in by_code(report)) == (taken != scheme)


def test_a_model_that_fits_only_in_4_bits_is_told_so():
    source = deep(headers(5120, 27648, 40, 8), 64)  # Qwen2.5-32B
    refused = plan(source, "int8", "a10")
    assert "--scheme w4a16-g128" in by_code(refused)["memory-insufficient"].fix
    assert not errors(plan(source, "w4a16", "a10"))
    too_large = plan(deep(headers(), 80), "int8", "a10")
    assert "w4a16" not in by_code(too_large)["memory-insufficient"].fix


@pytest.mark.parametrize(
    ("scheme", "card", "code", "better"),
    [
        ("nvfp4", "l4", "scheme-fallback", "w4a16-g64"),
        ("fp8-dynamic", "a100", "scheme-fallback", "w8a16-g64"),
        ("int8", "b200", "server-flag-needed", "w8a16-g64"),
        ("nvfp4a16", "mi300x", "scheme-unsupported", "w4a16-g64"),
    ],
)
def test_the_plan_names_integers_where_they_suit_the_card_better(scheme, card, code, better):
    assert f"--scheme {better}," in by_code(plan(headers(**SMOL), scheme, card))[code].fix
    assert not [x for x in plan(headers(**SMOL), better, card).findings if x.severity != "note"]


def test_no_advice_names_a_scheme_that_a_member_of_the_fleet_refuses(model_of):
    fleet = {"scheme": "fp8-dynamic", "server": "vllm==0.32"}
    for target, is_named in (("a100,t4", True), ("a100,cpu", False)):
        report = qconvert.plan(model_of(), target=target, **fleet)
        assert ("w8a16" in by_code(report)["scheme-fallback"].fix) == is_named


def test_a_budget_mixes_int4_with_what_the_release_loads_beside_it(model_of):
    def schemes(fraction, **options):
        whole = qconvert.plan(model_of(), target="sm80").plan["source_bytes"]
        report = qconvert.plan(model_of(), max_size=f"{whole * fraction / 1000}kB", **options)
        assert report.verdict == "pass"
        return report.plan["max_size"]["schemes"]

    int4 = {"scheme": "w4a16-g64", "target": "sm80"}
    assert schemes(0.55, server="vllm==0.9.1", **int4) == ["w4a16-g64", "w8a16-g64"]
    assert schemes(0.55, scheme="w4a16-g64", target="cpu") == ["w4a16-g64", "int8"]
    assert schemes(0.55, target="sm80") == ["nvfp4a16", "int8"]
    assert schemes(0.8, target="gfx942") == ["fp8-dynamic"]
    assert schemes(0.5, target="gfx942") == ["w4a16-g128", "w8a16-g128"]


@pytest.mark.sweep
def test_a_mix_of_int4_and_w8a16_meets_its_budget_and_passes(model_of, tmp_path):
    whole = qconvert.plan(model_of(), target="sm80").plan["source_bytes"]
    options = {"scheme": "w4a16-g64", "max_size": f"{whole * 0.52 / 1000}kB", **tiny.QUICK}
    report = qconvert.quantize(model_of(), output=tmp_path / "out", target="a10", **options)
    assert report.verdict == "pass" and set(report.schemes) == {"w4a16-g64", "w8a16-g64"}
    assert sum(x.stat().st_size for x in (tmp_path / "out").glob("*.safetensors")) <= whole * 0.52
