"""`--max-size`."""

import json
import re
from itertools import product

import pytest
import tiny
import torch

import qconvert
from qconvert.formats.schemes import FP8_DYNAMIC, NVFP4
from qconvert.methods.mixed import _capped
from qconvert.methods.refine.gradient_stats import GradientStats
from qconvert.planning.size_budget import choose, parse_size


def weight_bytes(folder):
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


def schemes_in(folder):
    names = {"uint8": "nvfp4", "float8_e4m3fn": "fp8", "int8": "int8", "bfloat16": "16-bit"}
    return {
        name.rpartition(".")[0]: names[str(tensor.dtype).removeprefix("torch.")]
        for name, tensor in tiny.read_tensors(folder).items()
        if re.search(r"(_proj|\.w\d)\.weight(_packed)?$", name)
    }


@pytest.mark.parametrize(
    ("text", "nbytes"),
    [("18GB", 18 * 10**9), (" 1.5 gib", 3 << 29), ("120m", 12 * 10**7), (".5TB", 5 * 10**11)],
)
def test_sizes(text, nbytes):
    assert parse_size(text) == nbytes


@pytest.mark.parametrize("text", ["18", "0GB", "-1GB", "GB", "1,5GB", "nanGB", ""])
def test_a_size_that_is_unclear_is_refused(text, model_of):
    with pytest.raises(qconvert.QconvertError, match="--max-size"):
        qconvert.plan(model_of(), target="sm120", max_size=text)


def test_the_choice_is_the_best_at_each_size_that_it_reaches():
    choices = (NVFP4, FP8_DYNAMIC, None)
    units = {"a": (1, 9), "b": (3, 2), "c": (2, 30), "d": (5, 11)}
    sizes = {
        k: dict(zip(choices, (9 * n, 16 * n, 32 * n), strict=True)) for k, (n, _) in units.items()
    }
    losses = {k: dict(zip(choices, (x, x / 10, 0), strict=True)) for k, (_, x) in units.items()}

    def total(table, mix):
        return sum(table[unit][choice] for unit, choice in mix.items())

    every = [dict(zip(units, mix, strict=True)) for mix in product(choices, repeat=4)]
    for room in (99, 113, 120, 155, 176, 208, 352):
        mix = choose(sizes, losses, room)
        assert total(sizes, mix) <= room
        assert total(losses, mix) == min(total(losses, x) for x in every if total(sizes, x) <= room)


@pytest.mark.parametrize("method", ["nearest", "refine"])
def test_the_room_goes_to_what_matters(method, model_of, tmp_path):
    def quieten(tensors):  # so that the first block hardly counts
        for name in ("self_attn.o_proj", "mlp.down_proj"):
            tensors[f"model.layers.0.{name}.weight"] *= 0.01

    model = tiny.altered(model_of("qwen3"), tmp_path / "model", quieten)
    output = tmp_path / "out"
    settings = {"target": "sm120", "method": method, "max_size": "480kB", **tiny.QUICK}
    report = qconvert.quantize(model, output=output, **settings)
    assert report.verdict == "pass" and 450_000 < weight_bytes(output) <= 480_000
    found = schemes_in(output)
    assert {scheme for name, scheme in found.items() if ".0.mlp" in name} == {"nvfp4"}
    assert "nvfp4" not in {scheme for name, scheme in found.items() if ".1." in name}
    assert {x["scheme"] for x in report.plan["groups"]} >= {"nvfp4", "fp8-dynamic"}
    assert json.loads((output / "qconvert.json").read_text())["options"]["max_size"] == 480_000


@pytest.mark.parametrize(
    ("target", "scheme", "expected"),
    [("sm80", "auto", {"nvfp4", "int8"}), ("sm120", "fp8-dynamic", {"fp8", "16-bit"})],
)
def test_the_experts_of_a_layer_take_one_scheme(target, scheme, expected, family_of, tmp_path):
    model, output = family_of("mixtral"), tmp_path / "out"
    settings = {"target": target, "scheme": scheme}
    least = qconvert.plan(model, max_size="1MB", **settings).plan["max_size"]["least_bytes"]
    budget = f"{least // 1000 + (700 if scheme == 'auto' else 1300)}kB"
    report = qconvert.quantize(model, output=output, max_size=budget, **settings, **tiny.QUICK)
    assert report.verdict == "pass" and weight_bytes(output) <= parse_size(budget)
    found = schemes_in(output)
    layers = [{x for name, x in found.items() if f".{at}.block" in name} for at in range(2)]
    assert all(len(layer) == 1 for layer in layers) and set.union(*layers) == expected


def test_an_impossible_budget_says_what_is_possible(model_of, command, tmp_path):
    line = "quantize", model_of(), "--target", "sm120", "--samples", 2, "--no-verify", "--max-size"
    refused = command(*line, "200kB")
    assert refused.status == 1 and "size-unreachable" in refused.out
    assert not list(tmp_path.iterdir())
    least = re.search(r"--max-size (\S+) or more", refused.out)[1]
    assert command(*line, least).status == 0
    assert (
        0.97 * parse_size(least) < weight_bytes(tmp_path / "model-mixed-sm120") <= parse_size(least)
    )


def test_a_budget_that_the_original_meets_is_an_error(model_of):
    with pytest.raises(qconvert.QconvertError, match="in 16 bits, so it fits"):
        qconvert.plan(model_of(), target="sm120", max_size="1GB")


def test_older_servers_find_the_fused_names_or_get_one_format(model_of, tmp_path):
    settings = {"target": "sm100", "max_size": "400kB"}
    old = qconvert.plan(model_of(), server="vllm==0.10.0", **settings)
    assert old.plan["max_size"]["schemes"] == ["nvfp4"]
    settings |= {"method": "nearest", "no_verify": True, **tiny.QUICK}
    qconvert.quantize(model_of(), output=tmp_path / "out", **settings)
    groups = tiny.read_config(tmp_path / "out")["quantization_config"]["config_groups"]
    named = groups["group_0"]["targets"]
    fused = {re.sub("[qkv]_proj", "qkv_proj", x) for x in named if re.search(r"\.[qkv]_proj", x)}
    fused |= {x.replace(".up_", ".gate_up_") for x in named if ".up_" in x}
    assert fused and fused <= set(named)
    refused = qconvert.verify(tmp_path / "out", static=True, server="vllm==0.10.0")
    assert any(x.where == "mixed-precision" for x in refused.findings)


def test_one_tokens_huge_gradient_does_not_set_a_price():
    gradients = torch.ones(400, 8).index_fill(0, torch.tensor([0]), 1000).bfloat16()
    columns = gradients.float().square().sum(0)
    capped = _capped(GradientStats([], torch.ones(400, 8), gradients, columns))
    for sums in (capped.rows, capped.columns):
        torch.testing.assert_close(sums, torch.full((8,), 400.0))
