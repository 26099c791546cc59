"""`qconvert bench` on the CPU, with small shapes. No test depends on how long anything takes."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import typer
from marks import swept
from typer.testing import CliRunner

from qconvert.cli.bench import bench as command
from qconvert.commands import bench as verb
from qconvert.errors import QconvertError
from qconvert.kernels import cpu, plain, timing
from qconvert.kernels.interface import BUNDLED_GEMMS, all_kinds
from qconvert.kernels.shapes import SHAPES, Shape

SMALL = [Shape("decode", 2, 40, 64), Shape("ragged", 20, 24, 36)]


def invoke(*arguments):
    app = typer.Typer()
    app.command()(command)
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


@pytest.fixture(autouse=True)
def small_shapes_and_a_fixed_clock(monkeypatch):
    def best_seconds(calls, device):
        for call in calls.values():
            call()
        return {name: {"ours": 1e-6, "fp32": 2e-6}.get(name, 3e-6) for name in calls}

    monkeypatch.setattr(verb, "SHAPES", SMALL)
    monkeypatch.setattr(verb, "best_seconds", best_seconds)
    monkeypatch.setattr(verb, "_is_bearable", lambda yardstick, m: m == 2)


def wrong_for_int8(gemm, x, weight, bias=None):
    return plain.linear(gemm, x, weight, bias) * (2 if gemm == "int8" else 1)


@pytest.mark.parametrize("count", swept([6, None], None))
def test_the_json_document(count, monkeypatch):
    kinds = [x for x in all_kinds() if x[0] == "nvfp4" or x in all_kinds()[:count]]
    monkeypatch.setattr(verb, "all_kinds", lambda: kinds)
    result = invoke("--device", "cpu", "--json")
    document = json.loads(result.stdout)
    assert (result.exit_code, document["format"], document["verdict"]) == (0, 1, "pass")
    assert document["execution"]["native"] is False
    assert "emulation" in document["execution"]["kernels"]
    assert {(mean["gemm"], mean["variant"]) for mean in document["means"]} == {
        (gemm, variant.name if variant else "") for gemm, variant in kinds
    }
    decode, prefill = (
        row for row in document["timings"] if (row["gemm"], row["variant"]) == ("int8", "")
    )
    assert decode["tflops"] == pytest.approx(2 * 2 * 40 * 64 / 1e6)
    assert decode["gb_per_second"] == pytest.approx(
        (2 * 64 * 2 + 40 * 64 + 40 * 4 + 2 * 40 * 2) / 1e3
    )
    assert decode["ratios"] == pytest.approx({"platform": 3, "bf16": 3, "fp32": 2})
    assert decode["platform_kernel"] == "torch._int_mm"
    assert prefill["ratios"] == pytest.approx({"fp32": 2})
    # No NVFP4 matrix has 36 columns.
    assert sum(row["gemm"] == "nvfp4" for row in document["timings"]) == 1


def test_a_wrong_kernel_fails_and_is_not_timed(monkeypatch):
    monkeypatch.setattr(cpu, "linear", wrong_for_int8)
    result = invoke("--device", "cpu", "--target", "a100")
    lines = result.stdout.splitlines()
    assert result.exit_code == 1
    assert lines[0].split()[-4:] == ["x", "bf16", "x", "fp32"]
    assert {line.split()[0] for line in lines if " decode " in line} == {
        "fp8-weight-only",
        "fp8-block-weight-only",
        "nvfp4-weight-only",
        "int-weight-only",
        "mxfp4-weight-only",
        "mxfp8-weight-only",
    }
    assert "error[kernel-self-test-failed]: qconvert's CPU kernel gave a wrong" in result.stdout
    assert lines[-1].startswith("FAIL") and "emulation" in lines[-1]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("--device tpu", "unknown device"),
        ("--device cpu --target sm7", "unknown target"),
        ("--device cpu --compile-only", "needs a GPU target"),
        ("--compile-only --target cpu", "needs a GPU target"),
    ],
)
def test_bad_input(arguments, complaint):
    with pytest.raises(QconvertError, match=complaint):
        invoke(*arguments.split())


@pytest.mark.parametrize(("count", "complaint"), [(2, "one device at a time"), (1, "for a V100")])
def test_gpus_that_cannot_be_timed(count, complaint, monkeypatch):
    monkeypatch.setattr(verb, "parse_devices", lambda text: [torch.device("cuda")] * count)
    monkeypatch.setattr(verb, "device_target", lambda device: None)
    monkeypatch.setattr(verb, "device_name", lambda device: "a V100")
    with pytest.raises(QconvertError, match=complaint):
        invoke()


@pytest.mark.parametrize("ok", [True, False])
def test_compile_only_shows_each_kernel(ok, monkeypatch):
    compiling = pytest.importorskip("qconvert.kernels.gpu.compiling")

    def compile_all(target_name, gemms):
        fine = compiling.Compiled("mm", gemms[0], target_name, 2048, 4096, "mma.sync", True, "")
        return [fine if ok or gemms != ["nvfp4"] else replace(fine, ok=False, problem="too big")]

    monkeypatch.setattr(compiling, "compile_all", compile_all)
    text = invoke("--compile-only", "--target", "RTX 5090")
    assert text.exit_code == (0 if ok else 1)
    assert (
        text.stdout.count("2 of 4 KiB") == len(BUNDLED_GEMMS) and ("too big" in text.stdout) != ok
    )
    document = json.loads(invoke("--compile-only", "--target", "12.0", "--json").stdout)
    assert (document["target"], document["verdict"]) == ("sm120", "pass" if ok else "fail")
    assert [kernel["gemm"] for kernel in document["kernels"]] == list(BUNDLED_GEMMS)
    both = json.loads(invoke("--compile-only", "--target", "h100,a100", "--json").stdout)
    assert [x["target"] for x in both["kernels"]] == sorted(["sm80", "sm90"] * len(BUNDLED_GEMMS))


def test_means_are_geometric_and_skip_missing_ratios():
    first = verb.Timing("fp8", SMALL[0], 1.0, 1.0, 2.0, {"fp32": 0.5}, None)
    second = replace(first, tflops=4.0, gb_per_second=8.0, ratios={"fp32": 8.0, "bf16": 3.0})
    decode, prefill = verb.means([first, second, replace(first, shape=SMALL[1])])
    assert (decode.phase, prefill.phase) == ("decode", "prefill")
    assert (decode.tflops, decode.gb_per_second) == pytest.approx((2, 4))
    assert decode.ratios == pytest.approx({"fp32": 2, "bf16": 3})


def test_contenders_take_turns_and_the_first_round_does_not_count(monkeypatch):
    order, readings = [], iter([0.1, 0.1, 5, 9, 3, 7, 4, 8])
    monkeypatch.setattr(timing, "_LEAST_SECONDS", -1)
    monkeypatch.setattr(timing, "cpu_seconds", lambda call: call() or next(readings))
    calls = {name: lambda name=name: order.append(name) for name in "ab"}
    assert timing.best_seconds(calls, torch.device("cpu")) == {"a": 3, "b": 7}
    assert "".join(order) == "abababab"


def test_shapes_cut_for_a_cpu_keep_the_awkward_widths():
    cut = verb._cut_for_cpu(SHAPES)
    assert {3420, 4304} <= {shape.n for shape in cut}
    assert {3420, 4304, 29568} <= {shape.k for shape in cut}
    assert max(shape.m * shape.n * shape.k for shape in cut) <= 2**32


def test_the_command_and_the_shapes_import_no_torch():
    code = "import sys, qconvert.cli.bench, qconvert.kernels.shapes; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
