"""The GPU kernels' logic under Triton's interpreter, against the float64 oracle.

Triton chooses between compiling and interpreting when it is imported, so the bodies of these
tests run in a worker process, and nothing here may import Triton at the top.
"""

import functools
import multiprocessing
import os
import re
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from importlib.util import find_spec
from unittest import mock

import kernel_oracle as oracle
import numpy as np
import pytest
import torch
from marks import swept

from qconvert.kernels import plain
from qconvert.kernels.arranging import in_nibbles
from qconvert.kernels.gpu.architectures import ARCHITECTURES, DECODE_ROWS
from qconvert.targets.gpus import TARGETS

pytestmark = pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")

# The byte ranges of the tensors that the running kernel was given.
_reachable = []


def _start_interpreter():
    os.environ["TRITON_INTERPRET"] = "1"
    np.seterr(all="ignore")
    from triton.runtime import interpreter

    _mend_arithmetic(interpreter)
    _model_turing(interpreter)
    _check_addresses(interpreter.InterpreterBuilder)


def _mend_arithmetic(interpreter):
    """Replace what the interpreter gets silently wrong, so the kernels need no second version."""
    import triton.language as tl

    types = {
        "fp32": torch.float32,
        "fp16": torch.float16,
        "bf16": torch.bfloat16,
        "fp8e4nv": torch.float8_e4m3fn,
        "fp8e4b8": torch.float8_e4m3fnuz,
    }

    def convert(data, source, result, rounding=None):
        """The original truncates to bf16, misrounds to e4m3 and reads e4m3's NaN as 480."""
        raw = torch.from_numpy(data.flatten().view(np.uint8))
        converted = raw.view(types[source.name]).to(types[result.name]).view(torch.uint8).numpy()
        return converted.view(f"u{result.primitive_bitwidth // 8}").reshape(data.shape)

    def values(handle):
        if handle.dtype.scalar == tl.int8:
            return handle.data
        return convert(handle.data, handle.dtype.scalar, tl.float32).view(np.float32)

    def accumulate(a, b, sums):
        total = sums.data + a.astype(np.float64) @ b.astype(np.float64)
        return interpreter.TensorHandle(total.astype(sums.data.dtype), sums.dtype.scalar)

    def dot(self, a, b, sums, *options):
        """The original multiplies the bit patterns of bf16."""
        return accumulate(values(a), values(b), sums)

    def scaled_values(codes, scales, element):
        if element == "e2m1":
            table = np.array([*oracle.E2M1, *(-size for size in oracle.E2M1)])
            found = table[np.stack([codes % 16, codes // 16], 2).reshape(len(codes), -1)]
        else:
            found = np.array([*oracle.E4M3, np.nan, *(-x for x in oracle.E4M3), np.nan])[codes]
        if scales.dtype.scalar == tl.float8e4nv:
            return found * values(scales).repeat(16, 1)
        powers = np.where(scales.data == 255, np.nan, 2.0 ** (scales.data - 127.0))
        return found * powers.repeat(32, 1)

    def dot_scaled(self, a, a_scales, a_format, b, b_scales, b_format, sums, *options):
        """The original reads e4m3 scales as e8m0, and Triton 3.6 has none."""
        left = scaled_values(a.handle.data, a_scales.handle, a_format)
        right = scaled_values(b.handle.data.T, b_scales.handle, b_format)
        return tl.tensor(accumulate(left, right.T, sums.handle), sums.type)

    interpreter._convert_float = convert
    interpreter.InterpreterBuilder.create_dot = dot
    interpreter.TritonSemantic.dot_scaled = dot_scaled
    tl.float8e4b8.to_ir = lambda builder: tl.float8e4b8  # missing in Triton 3.6


# For A, B and C, the (row, column) of a lane's i-th element, where the lane is 4 * g + t.
_FRAGMENTS = {
    "mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32": (
        (np.int8, (8, 16), lambda g, t, i: (g, 4 * t + i)),
        (np.int8, (16, 8), lambda g, t, i: (4 * t + i, g)),
        (np.int32, (8, 8), lambda g, t, i: (g, 2 * t + i)),
    ),
    "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32": (
        (np.float16, (16, 8), lambda g, t, i: (g + 8 * (i // 2), 2 * t + i % 2)),
        (np.float16, (8, 8), lambda g, t, i: (2 * t + i, g)),
        (np.float32, (16, 8), lambda g, t, i: (g + 8 * (i // 2), 2 * t + i % 2)),
    ),
}


def _model_turing(interpreter):
    """The interpreter runs no assembly. This reads the statement and multiplies warp by warp."""
    import triton.language as tl

    def places(place_of, shape):
        lane, i = np.indices((32, shape[0] * shape[1] // 32))
        return (slice(None), *place_of(lane // 4, lane % 4, i))

    def matrices(registers, dtype, shape, place_of):
        elements = np.stack(registers, 1).view(dtype).reshape(len(registers[0]) // 32, 32, -1)
        whole = np.full((len(elements), *shape), np.nan)
        whole[places(place_of, shape)] = elements
        return whole

    def inline_asm(asm, constraints, args, dtype, is_pure, pack):
        name, text = asm.value.split(" ", 1)
        outputs, *inputs = (
            [int(number) for number in re.findall(r"\d+", group)] for group in text.split("},")
        )
        a, b, c = (
            matrices([args[number - len(dtype)].handle.data for number in numbers], *fragment)
            for numbers, fragment in zip(inputs, _FRAGMENTS[name], strict=True)
        )
        sum_type, shape, place_of = _FRAGMENTS[name][2]
        d = (a @ b + c)[places(place_of, shape)].reshape(-1, len(outputs)).astype(sum_type)
        return tuple(
            tl.tensor(interpreter.TensorHandle(d[:, outputs.index(number)], kind), args[-1].type)
            for number, kind in enumerate(dtype)
        )

    tl.inline_asm_elementwise = inline_asm


def _check_addresses(builder):
    """A stray access often goes unnoticed on a CPU, and kills the context on a GPU."""
    load, store = builder.create_masked_load, builder.create_masked_store

    def check(pointers, mask):
        addresses = pointers.data[mask.data.astype(bool)]
        if addresses.size:
            low, high = int(addresses.min()), int(addresses.max())
            assert any(low in span and high in span for span in _reachable), "access out of bounds"

    def checked_load(self, pointers, mask, *rest):
        check(pointers, mask)
        return load(self, pointers, mask, *rest)

    def checked_store(self, pointers, value, mask, *rest):
        check(pointers, mask)
        return store(self, pointers, value, mask, *rest)

    builder.create_masked_load, builder.create_masked_store = checked_load, checked_store


@functools.cache
def _worker():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start_interpreter)


@pytest.fixture(autouse=True, scope="module")
def _stop_worker():
    yield
    _worker().shutdown()
    _worker.cache_clear()


def _call_body(name, arguments):
    globals()[name].__wrapped__(**arguments)


def interpreted(test):
    @functools.wraps(test)
    def in_worker(**arguments):
        _worker().submit(_call_body, test.__name__, arguments).result()

    return in_worker


def _run(launch):
    tensors = [value for value in launch.arguments.values() if isinstance(value, torch.Tensor)]
    sizes = (min(t.nbytes, t.untyped_storage().nbytes()) for t in tensors)  # some are expanded
    _reachable[:] = [
        range(t.data_ptr(), t.data_ptr() + n) for t, n in zip(tensors, sizes, strict=True)
    ]
    launch.run()


def _run_last_program(launch):
    from triton.runtime.interpreter import InterpreterBuilder

    def set_grid_idx(self, *_):
        self.grid_idx = (launch.programs - 1, 0, 0)

    with mock.patch.object(InterpreterBuilder, "set_grid_idx", set_grid_idx):
        _run(replace(launch, programs=1))


def _linear(target, gemm, x, weight, bias=None, run=_run):
    from qconvert.kernels.gpu.launches import describe

    gpu = ARCHITECTURES[TARGETS[target].generation]
    y, launches = describe(oracle.gemm_of(gemm), x, in_nibbles(weight), bias, gpu)
    for launch in launches:
        run(launch)
    return y


def _check_random(target, gemm, leading, n, k, dtype, with_bias=True):
    k = oracle.fitting_width(gemm, k)
    x, weight = oracle.random_input((*leading, k), dtype), oracle.random_weight(gemm, n, k)
    bias = oracle.random_input((n,), dtype) if with_bias else None
    oracle.assert_right(_linear(target, gemm, x, weight, bias), gemm, x, weight, bias)


every_gemm = pytest.mark.parametrize("gemm", swept(oracle.KINDS, *oracle.SWEPT_KINDS))
# Each branch of the kernels once: Turing, scalar, widened by hand, short sums, block-scaled, fnuz.
_PATHS = {
    "sm75": "int8 fp8-weight-only nvfp4-weight-only",
    "sm86": "int8 fp8 fp8-block nvfp4 fp8-weight-only fp8-block-weight-only nvfp4-weight-only",
    "sm90": "fp8",
    "sm120": "fp8 fp8-fnuz fp8-block fp8-block-fnuz nvfp4",
    "gfx942": "fp8-fnuz fp8-block-fnuz",
}
_SWEPT_PATHS = [(x, y) for x in ("sm75", "sm86", "sm120") for y in oracle.SWEPT_KINDS]
_SWEPT_PATHS += [("gfx942", x) for x in oracle.SWEPT_KINDS if "fnuz" in x]
every_path = pytest.mark.parametrize(
    ("target", "gemm"),
    [(name, gemm) for name, gemms in _PATHS.items() for gemm in gemms.split()]
    + [pytest.param(*x, marks=pytest.mark.sweep) for x in _SWEPT_PATHS],
)


@pytest.mark.parametrize(
    ("target", "gemm"),
    swept(
        [(name, gemm) for name in oracle.GPU_TARGETS for gemm in oracle.served_kinds(name)],
        *oracle.SWEPT_KINDS,
        "sm75",  # its instructions are modelled slowly, and it has tests of its own below
        *(name for name in oracle.GPU_TARGETS if name not in _PATHS),
        values=2,
    ),
)
@pytest.mark.parametrize("m", [3, DECODE_ROWS + 1])
@interpreted
def test_every_served_tile_on_a_ragged_shape(target, gemm, m):
    dtype = torch.bfloat16 if TARGETS[target].has_bf16 else torch.float16
    _check_random(target, gemm, (m,), 133, 270, dtype)


@pytest.mark.parametrize(
    ("target", "gemm"),
    [
        ("sm86", "int-weight-only/w4a16-g32-asym"),
        ("sm75", "int-weight-only/w4a16-g128-asym-actorder"),
        ("sm90", "mxfp4-weight-only"),
        ("sm120", "mxfp4"),
        ("gfx950", "mxfp8"),
        ("sm80", "int8/int8-static-asym"),
        ("sm75", "int8/int8-asym"),
        ("sm90", "fp8/fp8-static"),
    ],
)
@interpreted
def test_one_small_case_of_what_is_swept(target, gemm):
    _check_random(target, gemm, (3,), 20, 160, torch.float16)


@pytest.mark.parametrize("target", swept(["sm80", "sm75"], "sm75"))
@interpreted
def test_integers_overflow_fp16_as_on_a_server(target):
    oracle.check_fp16_overflow(functools.partial(_linear, target))


@pytest.mark.sweep
@pytest.mark.parametrize("target", ["sm75", "sm90", "gfx942"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@interpreted
def test_integers_of_every_layout(target, dtype):
    for weight in oracle.integer_layouts(21):
        x = oracle.random_input((3, weight.shape[1]), dtype)
        y = _linear(target, "int-weight-only", x, weight)
        oracle.assert_right(y, "int-weight-only", x, weight)


@every_path
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@interpreted
def test_other_input_types_in_three_dimensions(target, gemm, dtype):
    _check_random(target, gemm, (2, 3), 64, 256, dtype, with_bias=False)


@every_gemm
@pytest.mark.parametrize(("leading", "n", "k"), [((), 1, 1), ((1,), 7, 2100), ((33,), 270, 40)])
@interpreted
def test_extreme_proportions(gemm, leading, n, k):
    _check_random("sm120", gemm, leading, n, k, torch.bfloat16)


@interpreted
def test_more_than_one_band_of_tiles():
    _check_random("sm80", "fp8-weight-only", (9 * 128 + 5,), 260, 16, torch.bfloat16)


@pytest.mark.parametrize("target", ["sm75", "sm80"])
@interpreted
def test_int8_sums_stay_exact_beyond_24_bits(target):
    weight = oracle.random_weight("int8", 32, 4096)
    weight.codes.bitwise_and_(0x7F).bitwise_or_(0x60)
    x = oracle.random_input((2, 4096), torch.float32).abs() + 50
    oracle.assert_right(_linear(target, "int8", x, weight), "int8", x, weight)


@every_path
@interpreted
def test_ties_zero_rows_and_saturation(target, gemm):
    x, weight = oracle.rounding_case(gemm)
    oracle.assert_right(_linear(target, gemm, x, weight), gemm, x, weight, sum_error=2.0**-22)


@every_path
@interpreted
def test_faults_stay_visible(target, gemm):
    linear = functools.partial(_linear, target)
    oracle.check_non_finite_rows(linear, gemm)
    oracle.check_nan_weights(linear, gemm)


every_turing_gemm = pytest.mark.parametrize("gemm", swept(oracle.TURING_KINDS, *oracle.SWEPT_KINDS))


@every_turing_gemm
@pytest.mark.parametrize(("k", "offset"), [(33, 0), (48, 1)])
@interpreted
def test_sm75_reads_rows_that_do_not_start_on_a_word(gemm, k, offset):
    def shifted(matrix):
        memory = matrix.new_empty(offset + matrix.numel())
        return memory[offset:].view(matrix.shape).copy_(matrix)

    k = oracle.fitting_width(gemm, k)
    x, weight = oracle.random_input((13, k), torch.float16), oracle.random_weight(gemm, 20, k)
    y = _linear("sm75", gemm, shifted(x), replace(weight, codes=shifted(weight.codes)))
    oracle.assert_right(y, gemm, x, weight)


@every_turing_gemm
@interpreted
def test_sm75_keeps_faults_visible_in_fp16(gemm):
    """bf16 input would go round the tensor cores."""
    k = oracle.fitting_width(gemm, 48)
    x, weight = oracle.random_input((3, k), torch.float16), oracle.random_weight(gemm, 20, k)
    x[0, 3], x[2, 47] = torch.nan, torch.inf
    y = _linear("sm75", gemm, x, weight)
    assert not y[[0, 2]].isfinite().any()
    oracle.assert_right(y[1], gemm, x[1], weight)
    oracle.check_nan_weights(lambda _, x, w: _linear("sm75", gemm, x.half(), w), gemm)


@every_gemm
@interpreted
def test_strided_input_and_bias(gemm):
    x = oracle.random_input((128, 5), torch.bfloat16).T[:, ::2]
    weight, bias = oracle.random_weight(gemm, 20, 64), oracle.random_input((40,), x.dtype)[::2]
    oracle.assert_right(_linear("sm120", gemm, x, weight, bias), gemm, x, weight, bias)


@every_gemm
@interpreted
def test_no_rows(gemm):
    x, weight = torch.empty(2, 0, 32), oracle.random_weight(gemm, 20, 32)
    assert _linear("sm120", gemm, x, weight, run=pytest.fail).shape == (2, 0, 20)


@pytest.mark.parametrize(
    ("target", "gemm"),
    [("sm120", gemm) for gemm in ("int8", "fp8", "fp8-block", "nvfp4")]
    + [("sm75", "int8"), ("sm75", "nvfp4-weight-only")]
    + [
        pytest.param("sm120", x, marks=pytest.mark.sweep)
        for x in ("mxfp4", "mxfp8", "int8/int8-asym")
    ],
)
@pytest.mark.parametrize(("m", "n", "k"), [(2**23 + 1, 257, 256), (1, 2**23 + 1, 512)])
@interpreted
def test_offsets_beyond_32_bits(target, gemm, m, n, k):
    """Only the last output is computed, so the large tensors' pages are never touched."""
    x, row = torch.empty(m, k, dtype=torch.float16), oracle.random_weight(gemm, 1, k)
    scale_rows = -(-n // 128) if row.storage == "fp8-block" else n
    codes = row.codes.new_empty(n, row.codes.shape[1])
    scale = row.scale.new_empty(scale_rows, row.scale.shape[1])
    x[-1:], codes[-1:], scale[-1:] = oracle.random_input((1, k), x.dtype), row.codes, row.scale
    y = _linear(target, gemm, x, replace(row, codes=codes, scale=scale), run=_run_last_program)
    oracle.assert_right(y[-1:, -1:], gemm, x[-1:], row)


@pytest.mark.parametrize("gemm", oracle.KINDS)
def test_the_oracle_agrees_with_the_plain_definition(gemm):
    linear, k = (
        functools.partial(plain.linear, oracle.gemm_of(gemm)),
        oracle.fitting_width(gemm, 272),
    )
    x, weight = oracle.rounding_case(gemm)
    oracle.assert_right(linear(x, weight), gemm, x, weight, sum_error=2.0**-22)
    x, weight = oracle.random_input((9, k), torch.float32), oracle.random_weight(gemm, 133, k)
    bias = oracle.random_input((133,), torch.float32)
    oracle.assert_right(linear(x, weight, bias), gemm, x, weight, bias)


@pytest.mark.parametrize(
    "name",
    swept(
        ["nvfp4", "w4a16-g32-asym", "fp8-block", "int8", "w8a16-channel"], "int8", "w8a16-channel"
    ),
)
@interpreted
def test_the_solvers_step_gives_the_plain_ones_codes(name):
    from qconvert.formats.schemes import parse_scheme
    from qconvert.kernels.gpu.solver_step import describe
    from qconvert.kernels.solver_step import STEP, Tiles, round_plainly

    torch.manual_seed(0)
    scheme, rows = parse_scheme(name), 41
    size = scheme.searched_group or STEP
    weight = torch.randn(1, rows, 2 * size)
    grid = scheme.format.grid(weight, torch.ones(1, 2 * size), scheme.weights)
    target, members = weight[0].T.reshape(2, size, rows) * 1.2, torch.arange(rows).expand(2, -1)
    scales = grid.scales(target, members, torch.arange(2 * size).view(2, size))
    limits = grid.limits and grid.limits(target, members, scales)
    within, start = torch.randn(2, size, size) / 8, size - STEP
    fused, expected = (Tiles.trying(target, scales, limits, within) for _ in range(2))
    _run(describe(fused, start, grid.element))
    round_plainly(expected, start, grid.snap)
    assert torch.equal(fused.codes[:, start:], expected.codes[:, start:])
    torch.testing.assert_close(fused.left, expected.left)
