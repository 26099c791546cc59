"""The GPU kernels on this machine's GPU, against the float64 oracle."""

from dataclasses import replace

import kernel_oracle as oracle
import pytest
import rehearsal
import torch
from rehearsal import CUT, IS_REHEARSAL, needs_a_device, needs_a_real_gpu

from qconvert.errors import QconvertError
from qconvert.kernels.arranging import on_device
from qconvert.kernels.gpu.architectures import DECODE_ROWS, architecture_of
from qconvert.kernels.shapes import SHAPES

pytestmark = needs_a_device
every_gemm = pytest.mark.parametrize("gemm", oracle.KINDS)


def linear(kind, x, weight, bias=None):
    return rehearsal.linear(oracle.gemm_of(kind), x, on_device(weight, x.device), bias)


def _usable(index):
    device = torch.device("cuda", index)
    try:
        architecture_of(device)
    except QconvertError as error:
        pytest.skip(error.message)
    return device


@pytest.fixture
def device():
    yield torch.device("cpu") if IS_REHEARSAL else _usable(0)
    torch.cuda.empty_cache()


def _sum_error(gemm, device):
    """Tensor cores truncate as they add, so they stray further than fp32 rounding would."""
    is_fp8 = gemm.startswith("fp8") and "weight-only" not in gemm
    is_short = is_fp8 and not IS_REHEARSAL and architecture_of(device).short_fp8_sums
    return 2.0**-7 if is_short else 2.0**-9


def _check_random(gemm, leading, n, k, dtype, device, with_bias=True):
    k = oracle.fitting_width(gemm, k)
    x = oracle.random_input((*leading, k), dtype, device)
    weight = oracle.random_weight(gemm, n, k, device)
    bias = oracle.random_input((n,), dtype, device) if with_bias else None
    y = linear(gemm, x, weight, bias)
    oracle.assert_right(y, gemm, x, weight, bias, _sum_error(gemm, device))


@every_gemm
@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: f"{shape.m}x{shape.n}x{shape.k}")
def test_real_shapes(gemm, shape, device):
    has_bf16 = IS_REHEARSAL or torch.cuda.is_bf16_supported(including_emulation=False)
    dtype = torch.bfloat16 if has_bf16 else torch.float16
    _check_random(gemm, (-(-shape.m // CUT),), shape.n // CUT, shape.k // CUT, dtype, device)


@every_gemm
@pytest.mark.parametrize("m", [0, 1, DECODE_ROWS])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_ragged_three_dimensional_input(gemm, m, dtype, device):
    _check_random(gemm, (3, m), 133, 855, dtype, device, with_bias=False)


@every_gemm
def test_ties_zero_rows_and_saturation(gemm, device):
    x, weight = oracle.rounding_case(gemm, device)
    oracle.assert_right(linear(gemm, x, weight), gemm, x, weight, sum_error=2.0**-20)


@every_gemm
def test_a_non_finite_row_stays_visible(gemm, device):
    oracle.check_non_finite_rows(linear, gemm, device, sum_error=_sum_error(gemm, device))


@every_gemm
def test_a_nan_weight_stays_visible(gemm, device):
    oracle.check_nan_weights(linear, gemm, device)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_integers_of_every_layout(dtype, device):
    gemm = "int-weight-only"
    for weight in oracle.integer_layouts(133, device):
        x = oracle.random_input((3, weight.shape[1]), dtype, device)
        y = linear(gemm, x, weight)
        oracle.assert_right(y, gemm, x, weight, sum_error=_sum_error(gemm, device))


def test_integers_overflow_fp16_as_on_a_server(device):
    oracle.check_fp16_overflow(linear, device)


@every_gemm
def test_a_card_that_is_not_the_current_one(gemm):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    with torch.cuda.device(0):
        _check_random(gemm, (5,), 133, 855, torch.float16, _usable(1))
        assert torch.cuda.current_device() == 0


@needs_a_real_gpu
@pytest.mark.parametrize(
    "gemm", ["int8", "fp8", "fp8-block", "nvfp4", "nvfp4-weight-only", "int-weight-only", "mxfp4"]
)
@pytest.mark.parametrize(("m", "n", "k"), [(2**23 + 128, 256, 256), (3, 2**19 + 128, 8192)])
def test_more_than_2_to_the_31_elements(gemm, m, n, k, device):
    """The last rows of both operands lie beyond a 32-bit offset; the rest are zero."""
    if torch.cuda.mem_get_info(device)[0] < 12 * 2**30:
        pytest.skip("needs 12 GiB of free GPU memory")

    def after_zeros(tail, rows):
        raw = tail.view(torch.uint8)
        return torch.nn.functional.pad(raw, (0, 0, rows - len(tail), 0)).view(tail.dtype)

    x = oracle.random_input((3, k), torch.float16, device)
    tail = oracle.random_weight(gemm, 128, k, device)
    scale_rows = n // 128 if tail.storage == "fp8-block" else n
    codes, scale = after_zeros(tail.codes, n), after_zeros(tail.scale, scale_rows)
    y = linear(gemm, after_zeros(x, m), replace(tail, codes=codes, scale=scale))
    oracle.assert_right(y[-3:, -128:], gemm, x, tail, sum_error=_sum_error(gemm, device))
