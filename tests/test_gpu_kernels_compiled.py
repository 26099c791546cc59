"""The GPU kernels compiled for every target, and launched as far as a machine without one can."""

import json
import re
from contextlib import contextmanager
from dataclasses import asdict, replace
from types import SimpleNamespace
from unittest import mock

import kernel_oracle as oracle
import pytest
import torch
from marks import swept

pytest.importorskip("triton")

from triton.runtime import driver

from qconvert.errors import QconvertError
from qconvert.formats.schemes import packed
from qconvert.formats.weight import decode
from qconvert.kernels import gpu
from qconvert.kernels.arranging import in_nibbles
from qconvert.kernels.gpu import compiling
from qconvert.kernels.gpu.architectures import (
    ARCHITECTURES,
    GPUS,
    SCALAR_TILES,
    Tile,
    Tiles,
    architecture_of,
    triton_version,
)
from qconvert.kernels.gpu.launches import describe

# What the mnemonic must hold where the GPU has an instruction for the stored type.
_NATIVE = {
    "int8": {
        "sm75 sm80 sm86 sm89 sm103 sm120 sm121": ("mma.sync", "s8.s8"),
        "sm90": ("wgmma", "s8.s8"),
        "sm100": ("tcgen05", "kind::i8"),
        "gfx90a gfx942 gfx950": ("v_mfma_i32",),
    },
    "fp8": {
        "sm89 sm120 sm121": ("mma.sync", "e4m3.e4m3"),
        "sm90": ("wgmma", "e4m3.e4m3"),
        "sm100 sm103": ("tcgen05", "kind::f8f6f4"),
        "gfx942": ("v_mfma", "fp8_fp8"),
        "gfx950": ("v_mfma", "f8f6f4"),
    },
    "nvfp4": {
        "sm100 sm103": ("tcgen05", "mxf4nvf4.block_scale"),
        "sm120 sm121": ("mma.sync", "mxf4nvf4.block_scale"),
    },
    "mxfp4": {
        "sm100 sm103": ("tcgen05", "mxf4.block_scale"),
        "sm120 sm121": ("mma.sync", "block_scale", "e2m1.e2m1", "ue8m0"),
        "gfx950": ("v_mfma_scale",),
    },
    "mxfp8": {
        "sm100 sm103": ("tcgen05", "mxf8f6f4.block_scale"),
        "sm120 sm121": ("mma.sync", "block_scale", "e4m3.e4m3", "ue8m0"),
        "gfx950": ("v_mfma_scale",),
    },
    "mxfp4-mxfp8": {
        "sm100 sm103": ("tcgen05", "mxf8f6f4.block_scale"),
        "gfx950": ("v_mfma_scale",),
    },
}


def _expected_words(gemm, target):
    if triton_version() < (3, 8) and (target == "sm121" or (target, gemm) == ("sm100", "int8")):
        target = "sm80"  # older releases know no better instruction for these
    is_widened = gemm.endswith("weight-only")
    by_targets = {} if is_widened else _NATIVE.get(gemm) or _NATIVE[gemm.partition("-")[0]]
    return next((words for names, words in by_targets.items() if target in names.split()), ["f16"])


def _launches(target, kind, m, n, k, dtype=torch.bfloat16):
    gemm, x = oracle.gemm_of(kind), torch.empty(m, k, dtype=dtype, device="meta")
    weight = compiling.empty_weight(gemm, n, k, oracle.variant_of(kind))
    return describe(gemm, x, weight, None, ARCHITECTURES[GPUS[target]])[1]


def _problems(results):
    return [f"{r.gemm} {r.kernel} ({r.config}): {r.problem}" for r in results if not r.ok]


@pytest.mark.parametrize(
    ("target", "kind"),
    swept(
        [(name, kind) for name in oracle.GPU_TARGETS for kind in oracle.served_kinds(name)],
        *oracle.SWEPT_KINDS,
        values=2,
    ),
)
def test_served_kernels_fit_and_use_the_native_instruction(target, kind):
    gemm = oracle.gemm_of(kind)
    assert gpu.supports(gemm, target)
    results = compiling.compile_kind(target, gemm, oracle.variant_of(kind))
    assert _problems(results) == []
    json.dumps([asdict(result) for result in results])
    products = [r for r in results if r.kernel.startswith("gemm")]
    assert len(products) >= 2, "decode and prefill"
    for result in products:
        assert result.shared_bytes <= result.shared_limit
        assert result.shared_bytes > 0 or result.kernel == "gemm_turing"
        is_scalar = "fp32 input" in result.config and (target == "sm75" or "int-" in gemm)
        if is_scalar or (target == "sm75" and gemm.startswith("mx")):
            assert result.instruction is None and "no tensor cores" in result.config
        else:
            assert all(word in result.instruction for word in _expected_words(gemm, target))


@pytest.mark.parametrize(
    ("target", "kind"),
    [
        ("sm86", "int-weight-only/w4a16-g32-asym"),
        ("sm120", "mxfp4"),
        ("sm80", "int8/int8-static-asym"),
    ],
)
def test_one_small_case_of_what_is_swept(target, kind):
    gemm = oracle.gemm_of(kind)
    results = [
        compiling.inspect_launch(x, gemm, target) for x in _launches(target, kind, 1, 64, 256)
    ]
    assert _problems(results) == []
    assert all(word in results[-1].instruction for word in _expected_words(gemm, target))


def test_four_bits_are_read_two_to_a_byte_and_mean_the_same():
    for bits, k, columns in [(4, 256, 128), (4, 255, 255), (8, 256, 256)]:
        weight = oracle.random_weight_of(packed(bits, 32, symmetric=False), 5, k)
        held = in_nibbles(weight)
        assert (held.codes.shape, held.shape) == ((5, columns), (5, k))
        assert torch.equal(decode(held), decode(weight))


@pytest.mark.parametrize(
    ("target", "gemm"),
    [("sm75", "fp8"), ("sm80", "fp8-block"), ("sm89", "fp8-block"), ("sm90", "nvfp4")],
)
def test_another_targets_arithmetic_compiles(target, gemm):
    assert _problems(compiling.compile_kind(target, gemm)) == []


@pytest.mark.parametrize(
    ("target", "gemm", "n", "k"),
    [
        ("sm90", "fp8", 1280, 3420),
        ("sm90", "fp8-block", 3420, 1710),
        ("sm100", "nvfp4", 1152, 4304),
        ("sm120", "nvfp4", 1, 16),
        ("sm86", "nvfp4-weight-only", 8192, 29568),
        ("gfx942", "int8", 1280, 855),
        *swept(
            [
                ("sm90", "int-weight-only/w4a16-g32-asym", 1280, 3420),
                ("sm86", "int-weight-only/w8a16-channel", 133, 855),
                ("gfx942", "int-weight-only", 8192, 29568),
                ("sm100", "mxfp4", 2880, 2880),
                ("sm120", "mxfp8", 1, 32),
                ("gfx950", "mxfp4-amd", 133, 864),
                ("sm90", "mxfp4-weight-only", 2880, 2880),
                ("sm100", "int8/int8-asym", 1280, 855),
            ],
            *oracle.SWEPT_KINDS,
            values=2,
        ),
    ],
)
def test_unaligned_shapes_compile(target, gemm, n, k):
    launches = _launches(target, gemm, 100, n, k, torch.float16)
    assert _problems(compiling.inspect_launch(launch, gemm, target) for launch in launches) == []


@pytest.mark.parametrize("gemm", swept(oracle.TURING_KINDS, *oracle.SWEPT_KINDS))
@pytest.mark.parametrize(("m", "n", "k"), [(1, 4096, 4096), (100, 133, 855), (100, 1, 16)])
def test_sm75_keeps_element_i_in_thread_i(gemm, m, n, k):
    """The inline instruction relies on this, and the interpreter's model of it assumes it."""
    launch = _launches("sm75", gemm, m, n, oracle.fitting_width(gemm, k), torch.float16)[-1]
    warps, source = launch.arguments["num_warps"], compiling.compile_launch(launch, "sm75").asm
    assert re.findall(r"#ttg\.\w+<.*>", source["ttgir"]) == [
        "#ttg.blocked<{sizePerThread = [1], threadsPerWarp = [32], "
        f"warpsPerCTA = [{warps}], order = [0]}}>"
    ]
    assert set(re.findall(r"tensor<((?:\d+x)+)", source["ttgir"])) == {f"{32 * warps}x"}
    assert ".target sm_75" in source["ptx"] and source["cubin"]


def test_sm90_adds_fp8_steps_outside_the_tensor_core():
    """The compiler is free to undo this, and then long sums lose all but 14 bits."""
    source = compiling.compile_launch(_launches("sm90", "fp8", 1, 4096, 4096)[1], "sm90").asm
    assert "math.fma" in source["ttgir"]


@pytest.mark.parametrize("target", ["sm75", "sm90", "sm100"])
def test_int8_rounds_before_it_adds_the_bias(target):
    """The interpreter never fuses a product with a sum, so only the assembly can show this."""
    x = torch.empty(1, 4096, dtype=torch.bfloat16, device="meta")
    weight = compiling.empty_weight("int8", 4096, 4096)
    launch = describe("int8", x, weight, x.new_empty(4096), ARCHITECTURES[GPUS[target]])[1][1]
    assembly = compiling.compile_launch(launch, target).asm["ptx"]
    assert re.search(r"\badd(\.rn)?\.f32", assembly), "no addition stands alone"


def test_a_tile_that_is_too_large_is_reported(monkeypatch):
    deep = Tile(64, 32, 256, 4, 8)
    changed = replace(ARCHITECTURES["blackwell-rtx"], bytes_tiles=Tiles(deep, deep))
    monkeypatch.setitem(ARCHITECTURES, "blackwell-rtx", changed)
    (problem,) = _problems(compiling.compile_kind("sm120", "int8"))
    assert "shared memory" in problem


def test_a_missing_instruction_is_reported(monkeypatch):
    changed = replace(ARCHITECTURES["turing"], is_turing=False, widened_tiles=SCALAR_TILES)
    monkeypatch.setitem(ARCHITECTURES, "turing", changed)
    launch = _launches("sm75", "fp8-weight-only", 1, 64, 64, torch.float16)[0]
    result = compiling.inspect_launch(launch, "fp8-weight-only", "sm75")
    assert not result.ok and "no fp16 matrix instruction" in result.problem


def test_a_compiler_error_is_reported(monkeypatch):
    monkeypatch.setitem(ARCHITECTURES, "ampere", replace(ARCHITECTURES["ampere"], fp8="e4m3"))
    problems = _problems(compiling.compile_kind("sm80", "fp8"))
    assert problems and all("does not compile" in p and "fp8e4nv" in p for p in problems)


@pytest.mark.parametrize("target", ["sm75", "sm120", "gfx942"])
def test_linear_launches_what_was_compiled_on_the_inputs_device(target, monkeypatch):
    """Triton's own launch path runs down to the driver, which is a mock."""
    current, started = ["another card"], []

    @contextmanager
    def select(device):
        current.append(f"{target} {device}")
        yield
        current.pop()

    def launcher(source, metadata):
        return lambda programs, *_: started.append((current[-1], metadata.hash, programs))

    fake = mock.Mock(launcher_cls=launcher, get_current_device=lambda: current[-1])
    fake.get_current_target.return_value = compiling.triton_target(target)
    fake.utils.get_device_properties.return_value = {"max_shared_mem": 64 * 1024}
    fake.utils.load_binary.return_value = (1, 1, 0, 0, 1024)
    monkeypatch.setattr(driver, "_active", fake)
    monkeypatch.setattr(torch.cuda, "device", select)
    monkeypatch.setattr(gpu, "architecture_of", lambda device: ARCHITECTURES[GPUS[target]])

    for gemm in sorted({*oracle.served_gemms(target)} - {*oracle.SWEPT_KINDS}):
        dtype = torch.float16 if target == "sm75" else torch.bfloat16
        x = torch.empty(1, 1, 4096, dtype=dtype, device="meta")
        arguments = (gemm, x, compiling.empty_weight(gemm, 4096, 4096), x.new_empty(4096))
        started.clear()
        assert gpu.linear(*arguments).shape == (1, 1, 4096)
        assert started == [
            (f"{target} meta", compiling.compile_launch(launch, target).hash, launch.programs)
            for launch in describe(*arguments, ARCHITECTURES[GPUS[target]])[1]
        ]


@pytest.mark.parametrize(
    ("hip", "properties", "target"),
    [
        (None, SimpleNamespace(major=12, minor=0), "sm120"),
        ("7.0", SimpleNamespace(major=9, minor=4, gcnArchName="gfx942:sramecc+:xnack-"), "gfx942"),
    ],
)
def test_the_architecture_is_that_of_the_tensors_card(hip, properties, target, monkeypatch):
    second = torch.device("cuda:1")
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_properties", {second: properties}.get)
    assert architecture_of.__wrapped__(second) is ARCHITECTURES[GPUS[target]]


def test_other_devices_are_refused():
    assert not gpu.supports("int8", "cpu") and not gpu.supports("int8", "sm70")
    with pytest.raises(QconvertError, match="no GPU kernels for cpu"):
        gpu.linear("int8", torch.ones(1, 16), oracle.random_weight("int8", 4, 16))
    with pytest.raises(QconvertError, match="no GPU kernels for cpu"):
        compiling.compile_all("cpu")


def test_arguments_that_would_be_misread_are_refused():
    x, weight = torch.ones(1, 32), oracle.random_weight("nvfp4", 4, 32)
    integers = oracle.random_weight("int-weight-only", 4, 32)
    for message, arguments in [
        ("stored as nvfp4", ("int8", x, weight, None)),
        ("must be bf16", ("nvfp4", x.double(), weight, None)),
        ("does not fit", ("nvfp4", torch.ones(2, 16), weight, None)),
        ("does not fit", ("nvfp4", x, weight, torch.ones(3))),
        ("scales of", ("nvfp4", x, replace(weight, scale=weight.scale[:, :1]), None)),
        ("global scale", ("nvfp4", x, replace(weight, input_global_scale=None), None)),
        ("scales of", ("int-weight-only", x, replace(integers, scale=torch.ones(4, 3)), None)),
        ("scales of", ("int-weight-only", x, replace(integers, zero_point=torch.ones(1, 1)), None)),
        ("scales of", ("int-weight-only", x, replace(integers, group_index=torch.zeros(8)), None)),
        ("input's device", ("nvfp4", x, weight.to("meta"), None)),
    ]:
        with pytest.raises(ValueError, match=message):
            describe(*arguments, ARCHITECTURES["blackwell-rtx"])


@pytest.mark.parametrize("target", swept(list(GPUS), *GPUS.keys() - {"sm90"}))
def test_the_solvers_step_compiles(target):
    from qconvert.formats.number_types import E2M1, WHOLE_NUMBERS
    from qconvert.kernels.gpu import solver_step
    from qconvert.kernels.solver_step import Tiles

    shapes = (4, 32, 96), (4, 1, 8, 96), (4, 32, 32)
    tiles, scales, within = (torch.empty(x, device="meta") for x in shapes)
    for element, limits in ((E2M1, None), (WHOLE_NUMBERS, (scales, scales))):
        launch = solver_step.describe(Tiles.trying(tiles, scales, limits, within), 16, element)
        assert compiling.inspect_launch(launch, "solver", target).problem == ""
