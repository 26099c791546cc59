"""The compiled CPU GEMMs against the float64 oracle, `formats/` and `plain.linear`."""

import ctypes
import math
import mmap
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import kernel_oracle as oracle
import pytest
import torch
from kernel_oracle import (
    KINDS,
    SWEPT_KINDS,
    assert_right,
    fitting_width,
    random_input,
    random_weight,
)
from marks import swept
from torch.profiler import ProfilerActivity, profile

from qconvert.formats import fp8, int8, mx, nvfp4
from qconvert.formats.inputs import codes_of
from qconvert.formats.number_types import E4M3, E4M3_FNUZ
from qconvert.formats.schemes import FORMATS
from qconvert.formats.weight import QuantizedWeight, decode
from qconvert.kernels import plain
from qconvert.kernels.arranging import sorted_by_group
from qconvert.kernels.cpu import direct, pairs, panels
from qconvert.kernels.cpu import gemm as dispatch
from qconvert.kernels.shapes import SHAPES
from qconvert.kernels.simd import jit

GEMMS = swept(KINDS, *SWEPT_KINDS)
ONE_FOR_EACH_STORAGE = swept(
    ["int8", "fp8", "fp8-block", "nvfp4", "mxfp4", "mxfp8", *(x for x in KINDS if "int-" in x)],
    *SWEPT_KINDS,
)

pytestmark = pytest.mark.skipif(not jit.can_compile(), reason="this CPU has no fp16 conversions")


@pytest.fixture(autouse=True)
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(params=["direct", "panels", "pairs"])
def each_loop(request, monkeypatch):
    if request.param == "pairs" and not jit.has_fast_bf16_pairs():
        pytest.skip("this CPU multiplies no bf16 pairs")
    # What would not be exact in pairs still goes to panels.
    monkeypatch.setattr(pairs, "_LEAST_ROWS", 0 if request.param == "pairs" else math.inf)
    monkeypatch.setattr(pairs, "_LEAST_PRODUCTS", 0)
    monkeypatch.setattr(direct, "suits", lambda m, n, k: request.param == "direct")
    monkeypatch.setattr(dispatch, "plain", None)  # a silent fallback must not pass for the loop


def linear(kind, *operands):
    return dispatch.linear(oracle.gemm_of(kind), *operands)


def case(gemm, m, n, k, dtype=torch.bfloat16):
    k = fitting_width(gemm, k)
    return random_input((m, k), dtype), random_weight(gemm, n, k), random_input((n,), dtype)


@pytest.mark.parametrize("gemm", GEMMS)
def test_ragged_shapes(gemm, each_loop):
    for shape in [
        (2, 1, 1),
        (5, 37, 100),
        (16, 130, 1025),
        (83, 1030, 275),
        (170, 35, 2100),
        (530, 9, 33),
    ]:
        operands = case(gemm, *shape)
        assert_right(linear(gemm, *operands), gemm, *operands)


@pytest.mark.parametrize(
    "gemm", ["int-weight-only/w4a16-g32-asym", "mxfp4", "int8/int8-static-asym"]
)
def test_one_small_case_of_what_is_swept(gemm, each_loop):
    operands = case(gemm, 37, 21, 1120)
    assert_right(linear(gemm, *operands), gemm, *operands)


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_integers_of_every_layout(dtype, each_loop):
    for weight in oracle.integer_layouts(21):
        x = random_input((5, weight.shape[1]), dtype)
        assert_right(linear("int-weight-only", x, weight), "int-weight-only", x, weight)


def test_integers_overflow_fp16_as_on_a_server():
    oracle.check_fp16_overflow(linear)
    oracle.check_fp16_overflow(plain.linear)


def test_a_ranks_share_of_integers_needs_no_index_where_it_holds_whole_groups():
    for weight in oracle.integer_layouts(3):
        k = weight.shape[1]
        for start, stop in (0, k // 3), (k // 3, k):
            assert torch.equal(decode(weight.columns(start, stop)), decode(weight)[:, start:stop])
    assert random_weight("int-weight-only", 3, 512).columns(256, 512).group_index is None


def test_reordered_columns_are_sorted_where_their_groups_are_of_one_size():
    weight = random_weight("int-weight-only/w4a16-g128-asym-actorder", 3, 384)
    arranged, order = sorted_by_group(weight)
    assert arranged.group_index is None
    assert torch.equal(decode(arranged), decode(weight)[:, order])
    share = weight.columns(0, 192)
    assert sorted_by_group(share)[0] is share


def test_an_index_beyond_the_groups_is_not_followed():
    x, weight, bias = case("int-weight-only/w4a16-g128-asym-actorder", 2, 4, 256)
    weight.group_index[7] = 1 << 40
    with pytest.raises(IndexError):
        linear("int-weight-only", x, weight, bias)


@pytest.mark.parametrize("gemm", ONE_FOR_EACH_STORAGE)
def test_a_single_row(gemm):
    for n, k in [(3, 7), (133, 2100)]:
        operands = case(gemm, 1, n, k)
        assert_right(linear(gemm, *operands), gemm, *operands)


@pytest.mark.parametrize("gemm", ONE_FOR_EACH_STORAGE)
def test_real_widths(gemm):
    for k in sorted({shape.k for shape in SHAPES}):
        operands = case(gemm, 4, 36, k)
        assert_right(linear(gemm, *operands), gemm, *operands)


@pytest.mark.parametrize("gemm", GEMMS)
def test_ties_zero_rows_and_saturation(gemm):
    x, identity = oracle.rounding_case(gemm)
    assert_right(linear(gemm, x, identity), gemm, x, identity)


def rounded_by_formats(gemm, x, weight):
    if weight.inputs:
        codes, scale, zero_point = codes_of(x, weight.inputs)
        return codes - zero_point, scale
    if gemm.startswith("mx"):
        return mx.apply_scales(*mx.round_input(x, gemm)), torch.ones(1)
    if gemm == "int8":
        return int8.round_input(x)
    if gemm == "nvfp4":
        alpha = weight.input_global_scale.reciprocal() * weight.global_scale.reciprocal()
        return nvfp4.apply_scales(*nvfp4.round_input(x, weight.input_global_scale)), alpha
    kind = E4M3_FNUZ if gemm.endswith("fnuz") else E4M3
    if weight.storage == "fp8":
        return fp8.round_input(x, kind)
    codes, scales = fp8.round_input_groups(x, kind)
    return codes * scales.repeat_interleave(128, 1)[:, : x.shape[1]], torch.ones(1)


@pytest.mark.parametrize(
    "gemm", swept([x for x in KINDS if "weight-only" not in x and "tensor" not in x], *SWEPT_KINDS)
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_rounded_inputs_equal_those_of_formats(gemm, dtype):
    sizes = torch.logspace(-7 if dtype == torch.float16 else -30, 2, 200)[:, None]
    spread = random_input((200, fitting_width(gemm, 1100)), torch.float32) * sizes
    for x in spread, oracle.rounding_case(gemm)[0]:
        x, k = x.clamp(-6e4, 6e4).to(dtype), x.shape[1]
        weight = random_weight(gemm, 1, k)
        found = panels.rounded_input(oracle.gemm_of(gemm), x, weight)
        values, scales = rounded_by_formats(gemm, x.float(), weight)
        assert torch.equal(found[:, :k], values)
        assert torch.equal(found[:, -1:], scales.expand(len(x), 1))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_int8_is_bit_identical_to_plain_where_fp32_sums_are_not_exact(dtype, each_loop):
    generator = torch.Generator().manual_seed(0)
    x = (torch.rand(7, 29568, generator=generator) / 4 + 0.75).to(dtype)
    codes = torch.randint(-128, -100, (21, 29568), generator=generator, dtype=torch.int8)
    weight = QuantizedWeight(FORMATS["int8"], codes, torch.rand(21, 1, generator=generator) / 1000)
    bias = random_input((21,), dtype)
    assert torch.equal(linear("int8", x, weight, bias), plain.linear("int8", x, weight, bias))


@pytest.mark.parametrize(
    "gemm", swept([x for x in KINDS if x.endswith("only") and "fp" in x], *SWEPT_KINDS)
)
def test_every_weight_code_is_decoded(gemm, each_loop):
    weight = random_weight(gemm, 130, 288)
    assert len(weight.codes.view(torch.uint8).unique()) >= 254
    torch.testing.assert_close(
        linear(gemm, torch.eye(288), weight), decode(weight).T, rtol=2e-7, atol=0
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_output_is_rounded_as_torch_rounds(dtype):
    every_value = torch.arange(-(2**15), 2**15).short().view(dtype).float()
    ties = ((every_value[1:].double() + every_value[:-1].double()) / 2).float()
    nan_with_every_bit = torch.tensor([0x7FFFFFFF], dtype=torch.int32).view(torch.float32)
    bias = torch.cat([every_value, ties, torch.tensor([65520.0, 3.4e38]), nan_with_every_bit])
    y = linear("int8", torch.zeros(1, 1, dtype=dtype), random_weight("int8", len(bias), 1), bias)
    torch.testing.assert_close(y[0], bias.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("gemm", GEMMS)
def test_faults_stay_visible(gemm, each_loop):
    def with_bias(gemm, x, weight):  # the types that other tests have already compiled
        return linear(gemm, x, weight, x.new_zeros(weight.shape[0]))

    oracle.check_non_finite_rows(with_bias, gemm)
    oracle.check_nan_weights(with_bias, gemm)


@pytest.mark.parametrize("field", ["global_scale", "input_global_scale"])
def test_a_nan_global_scale_gives_nan(field, each_loop):
    x, weight, bias = case("nvfp4", 3, 5, 32)
    spoilt = replace(weight, **{field: torch.tensor([math.nan])})
    assert linear("nvfp4", x, spoilt, bias).isnan().all()


def test_any_rank_and_strides(each_loop):
    _, weight, bias = case("fp8", 1, 20, 48)
    strided = random_input((2, 96, 5), torch.bfloat16).transpose(1, 2)[..., ::2]
    for x in strided, strided[0, 0], strided[:1, :1].expand(3, 2, 48):
        assert_right(linear("fp8", x, weight, bias), "fp8", x, weight, bias)
    assert linear("fp8", strided[:, :0], weight, bias).shape == (2, 0, 20)


def test_ambient_torch_modes_change_nothing(each_loop):
    operands = case("int8", 40, 50, 1100)
    expected = linear("int8", *operands)
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        assert torch.equal(linear("int8", *operands), expected)


@pytest.mark.parametrize("gemm", ["int8", "nvfp4"])
def test_threads_change_nothing(gemm, each_loop):
    def on_three_threads(operands):
        torch.set_num_threads(3)
        return linear(gemm, *operands)

    for shape in [(5, 300, 1100), (200, 400, 1100)]:
        operands = case(gemm, *shape)
        with ThreadPoolExecutor(1) as another_python_thread:
            y = another_python_thread.submit(on_three_threads, operands).result()
        assert_right(y, gemm, *operands)


def test_a_torch_without_openmp_runs_on_one_thread(monkeypatch):
    monkeypatch.setattr(jit, "_openmp_parallel", lambda: None)
    torch.set_num_threads(2)
    operands = case("int8", 200, 100, 600)
    assert_right(linear("int8", *operands), "int8", *operands)


def test_the_loop_for_avx512_registers(monkeypatch):
    monkeypatch.setattr(direct, "register_lanes", lambda: 16)
    monkeypatch.setattr(direct._multiply, "_entries", {})
    operands = case("fp8", 7, 37, 1100)
    assert_right(linear("fp8", *operands), "fp8", *operands)


def test_a_cpu_without_fp16_conversions_gets_the_plain_kernel(monkeypatch):
    monkeypatch.setattr(dispatch, "can_compile", lambda: False)
    monkeypatch.setattr(jit.Kernel, "__call__", None)
    operands = case("fp8", 3, 5, 32)
    assert_right(linear("fp8", *operands), "fp8", *operands)


def test_malformed_operands_raise_instead_of_reading_out_of_bounds():
    x, weight, bias = case("fp8", 4, 32, 64)
    for operands in [
        (x[:, :48], weight, bias),
        (x, replace(weight, scale=weight.scale[:5]), bias),
        (x, weight, bias[:5]),
    ]:
        with pytest.raises(RuntimeError):
            linear("fp8", *operands)


def test_a_strided_weight_is_not_misread():
    x, weight, bias = case("int8", 4, 32, 64)
    strided = replace(weight, codes=weight.codes.T.contiguous().T)
    assert_right(linear("int8", x, strided, bias), "int8", x, weight, bias)


def at_the_end_of_memory(tensor):
    """A copy that an unreadable page follows, as the end of a mapped file may be."""
    size = tensor.nbytes + -tensor.nbytes % mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), dtype=torch.uint8)
    guard = ctypes.c_void_p(memory.data_ptr() + size)
    assert ctypes.CDLL(None).mprotect(guard, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    return memory[size - tensor.nbytes : size].view(tensor.dtype).view(tensor.shape).copy_(tensor)


@pytest.mark.parametrize("gemm", ONE_FOR_EACH_STORAGE)
@pytest.mark.parametrize("m", [1, 4])
def test_nothing_is_read_past_the_end_of_an_operand(gemm, m, each_loop):
    x, weight, bias = case(gemm, m, 129, 129)
    guarded = replace(weight, **{k: at_the_end_of_memory(v) for k, v in weight.tensors().items()})
    y = linear(gemm, at_the_end_of_memory(x), guarded, at_the_end_of_memory(bias))
    assert_right(y, gemm, x, weight, bias)


def test_more_rows_than_are_rounded_at_once(each_loop):
    operands = case("int8", 4100, 9, 40)
    assert_right(linear("int8", *operands), "int8", *operands)


@pytest.mark.parametrize("m", [8, 160])
def test_no_decoded_copy_of_the_weight_is_made(m):
    x, weight, bias = case("fp8", m, 4096, 4096)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        linear("fp8", x, weight, bias)
    allocated = sum(max(0, event.self_cpu_memory_usage) for event in recording.events())
    assert 0 < allocated < weight.codes.nbytes
