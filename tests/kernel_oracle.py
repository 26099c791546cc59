"""A float64 oracle for the GEMM kernels, and inputs for them. Runs on any device.

It shares no arithmetic with qconvert: values come from tables built from each format's
definition, and rounding searches those tables.
"""

import math

import torch

from qconvert.formats.schemes import FORMATS, SCHEMES
from qconvert.formats.weight import QuantizedWeight
from qconvert.kernels.interface import BUNDLED_GEMMS
from qconvert.servers.lookup import serving_kernel
from qconvert.servers.vllm.versions import NEWEST
from qconvert.targets.gpus import TARGETS

GEMMS = list(BUNDLED_GEMMS)
BY_FORMAT = {scheme.storage: scheme for scheme in BUNDLED_GEMMS.values()}
GPU_TARGETS = [name for name in TARGETS if name != "cpu"]


def served_gemms(target):
    kernels = (serving_kernel(scheme, TARGETS[target], NEWEST) for scheme in SCHEMES.values())
    return sorted({kernel.gemm for kernel in kernels if kernel})


def _magnitudes(count, mantissa_bits, bias):
    steps = 2**mantissa_bits
    fields = (divmod(code, steps) for code in range(count))
    return [(m / steps + (e > 0)) * 2.0 ** (max(e, 1) - bias) for e, m in fields]


E2M1 = _magnitudes(8, 1, bias=1)
E4M3 = _magnitudes(127, 3, bias=7)
E4M3_FNUZ = _magnitudes(127, 3, bias=8)  # up to 224, where vLLM stops
INT8 = list(range(128))


def _as_fp32(x):
    """One float64 operation and this rounding give what the fp32 operation gives."""
    return x.float().double()


def _nearest(x, magnitudes):
    table = x.new_tensor(magnitudes)
    middles, size = (table[1:] + table[:-1]) / 2, x.abs().contiguous()
    below, above = torch.bucketize(size, middles), torch.bucketize(size, middles, right=True)
    return table[torch.where(below % 2 == 0, below, above)] * x.sign()


def _look_up(codes, magnitudes):
    values = [*magnitudes, *(-size for size in magnitudes)]
    return torch.tensor(values, dtype=torch.float64, device=codes.device)[codes.int()]


def _e4m3_values(codes):
    return _look_up(codes.view(torch.uint8), [*E4M3, math.nan])


def _group_amax(x, size):
    """For each element, the largest magnitude in its group."""
    padded = torch.nn.functional.pad(x.abs(), (0, -x.shape[1] % size))
    return padded.unflatten(1, (-1, size)).amax(2).repeat_interleave(size, 1)[:, : x.shape[1]]


def _int8_input(x):
    amax = x.abs().amax(1, keepdim=True)
    multiplier = torch.where(amax > 0, _as_fp32(127 / amax), 0)
    return _nearest(_as_fp32(x * multiplier), INT8), _as_fp32(amax / 127)


def _rounded_input(gemm, x, weight):
    if gemm.endswith("weight-only"):
        return x
    if gemm == "int8":
        return torch.mul(*_int8_input(x))
    if gemm == "nvfp4":
        divisor = weight.input_global_scale.double()
        sixth = _as_fp32(_group_amax(x, 16) * _as_fp32(x.new_tensor(1 / 6)))
        scale = _nearest(_as_fp32(divisor * sixth), E4M3)
        multiplier = _as_fp32(1 / _as_fp32(scale * _as_fp32(1 / divisor)))
        return _nearest(_as_fp32(x * torch.where(scale > 0, multiplier, 0)), E2M1) * scale / divisor
    table = E4M3_FNUZ if gemm.endswith("fnuz") else E4M3
    if weight.storage == "fp8-block":
        scale = _as_fp32(_as_fp32(_group_amax(x, 128).clamp(min=1e-10)) / table[-1])
        return _nearest(_as_fp32(x / scale), table) * scale
    scale = _as_fp32((x.abs().amax(1, keepdim=True) / table[-1]).clamp(min=1 / table[-1] / 512))
    return _nearest(_as_fp32(x * _as_fp32(1 / scale)), table) * scale


def _weight_values(weight):
    n, k = weight.shape
    if weight.storage == "nvfp4":
        nibbles = torch.stack([weight.codes % 16, weight.codes // 16], 2).flatten(1)
        scale = _e4m3_values(weight.scale).repeat_interleave(16, 1)
        return _look_up(nibbles, E2M1) * scale / weight.global_scale.double()
    scale = weight.scale.double()
    if weight.storage == "fp8-block":
        scale = scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[:n, :k]
    return (weight.codes if weight.storage == "int8" else _e4m3_values(weight.codes)) * scale


def _exact_int8(x, weight, bias):
    """The sum is an integer, so the three fp32 operations that follow leave no freedom."""
    codes, scale = _int8_input(x)
    y = _as_fp32(codes @ weight.codes.double().T)
    y = _as_fp32(_as_fp32(y * weight.scale.double().T) * scale)
    return (y if bias is None else y + bias.double()).float()


def assert_right(y, gemm, x, weight, bias=None, sum_error=2.0**-17):
    """int8 must match bit for bit, and the others but for the rounding of the sum and the result.

    `sum_error` is relative to the root of the squared terms: the size that a sum typically has.
    """
    n, k = weight.shape
    assert (y.shape, y.dtype, y.device) == ((*x.shape[:-1], n), x.dtype, x.device)
    y, x = y.reshape(-1, n), x.reshape(-1, k).double()
    rounded = _rounded_input(gemm, x, weight)
    # A few rows of the weight at a time: a large one in float64 would fill a small card.
    for start in range(0, n, 1024):
        piece, found = weight.rows(start, start + 1024), y[:, start : start + 1024]
        shift = None if bias is None else bias[start : start + 1024].double()
        if gemm == "int8":
            expected, allowed = _exact_int8(x, piece, shift).to(y.dtype).double(), 0
        else:
            values, kind = _weight_values(piece), torch.finfo(y.dtype)
            expected = rounded @ values.T + (0 if shift is None else shift)
            allowed = (expected.abs() + kind.smallest_normal) * kind.eps / 2
            allowed += sum_error * (rounded.square() @ values.square().T).sqrt()
        wrong = ~((found.double() - expected).abs() <= allowed)
        if wrong.any():
            row, column = wrong.nonzero()[0].tolist()
            raise AssertionError(
                f"{gemm}: {int(wrong.sum())} of {wrong.numel()} outputs are wrong, the first at "
                f"[{row}, {start + column}]: {found[row, column]} for {expected[row, column]}"
            )


def random_input(shape, dtype, device="cpu"):
    """Rows and columns differ in size, so a scale taken from the wrong place shows."""
    generator = torch.Generator(device).manual_seed(1)

    def normal(*size):
        return torch.randn(size, generator=generator, device=device)

    return (normal(*shape) * (normal(*shape[:-1], 1) / 2 + normal(shape[-1]) / 2).exp()).to(dtype)


def random_weight(gemm, n, k, device="cpu"):
    """Every finite code occurs, the subnormals and minus zero among them."""
    generator = torch.Generator(device).manual_seed(2)

    def random_bytes(stop, *size):
        return torch.randint(stop, size, generator=generator, device=device, dtype=torch.uint8)

    def scales(*size):
        return (torch.rand(size, generator=generator, device=device) + 0.1) / 2000

    storage = BUNDLED_GEMMS[gemm].storage
    if storage == "nvfp4":
        scale = random_bytes(127, n, k // 16).view(torch.float8_e4m3fn)
        divisors = torch.tensor([[9000.7], [93.3]], device=device)
        return QuantizedWeight(FORMATS[storage], random_bytes(256, n, k // 2), scale, *divisors)
    codes = random_bytes(256, n, k)
    if storage == "int8":
        return QuantizedWeight(FORMATS[storage], codes.view(torch.int8), scales(n, 1))
    codes = codes.masked_fill_(codes & 0x7F == 0x7F, 0x80).view(torch.float8_e4m3fn)
    size = (-(-n // 128), -(-k // 128)) if storage == "fp8-block" else (n, 1)
    return QuantizedWeight(FORMATS[storage], codes, scales(*size))


def fitting_width(gemm, k):
    """NVFP4 stores whole groups of 16 only."""
    return k + -k % 16 if BUNDLED_GEMMS[gemm].storage == "nvfp4" else k


def _identity(gemm, k, device):
    """Its product is the rounded input, so that one wrong code shows."""
    storage, eye = BUNDLED_GEMMS[gemm].storage, torch.eye(k, device=device)
    if storage == "nvfp4":
        codes = (2 * eye[:, 0::2] + 32 * eye[:, 1::2]).to(torch.uint8)
        scale = eye.new_ones(k, k // 16).to(torch.float8_e4m3fn)
        return QuantizedWeight(FORMATS[storage], codes, scale, eye.new_ones(1), eye.new_ones(1))
    scale = eye.new_ones((k // 128, k // 128) if storage == "fp8-block" else (k, 1))
    codes = eye.to(torch.int8 if storage == "int8" else torch.float8_e4m3fn)
    return QuantizedWeight(FORMATS[storage], codes, scale)


def _around_ties(magnitudes):
    """Every value, every tie and the fp32 neighbours of each tie."""
    table = torch.tensor(magnitudes, dtype=torch.float32)
    ties = (table[1:] + table[:-1]) / 2
    return torch.cat([table, ties, ties.nextafter(table[1:]), ties.nextafter(table[:-1])])


def rounding_case(gemm, device="cpu"):
    """An fp32 input of ties, zero rows, and rows that meet the scales' floors and ceilings."""
    table = {"int8": INT8, "nvfp4": E2M1}.get(BUNDLED_GEMMS[gemm].storage, E4M3)
    values = _around_ties(table)
    values = torch.cat([values, -values])
    # The largest value leads each group of 16, which makes every scale exactly 1.
    values = torch.nn.functional.pad(values, (0, -len(values) % 120)).view(-1, 15)
    ties = torch.nn.functional.pad(values, (1, 0), value=table[-1]).view(-1, 128)
    rows = [ties, torch.zeros(1, 128), *(ties[:2] * size for size in (1e-15, 3e-6, 2e-3, 1e4))]
    if gemm == "nvfp4":  # groups whose scales are ties themselves
        tops = 6 * _around_ties(E4M3)[-376:]
        rows.append((tops[:, None] * torch.linspace(-1, 0.9, 16)).view(-1, 128))
    return torch.cat(rows).to(device), _identity(gemm, 128, device)


def check_non_finite_rows(linear, gemm, device="cpu", **tolerance):
    x = random_input((5, 160), torch.bfloat16, device)
    weight = random_weight(gemm, 40, 160, device)
    x[0, 3], x[2, 159], x[3, 130] = math.nan, math.inf, -math.inf
    y = linear(gemm, x, weight)
    assert not y[[0, 2, 3]].isfinite().any(), "a fault in the input was hidden"
    assert_right(y[[1, 4]], gemm, x[[1, 4]], weight, **tolerance)


def check_nan_weights(linear, gemm, device="cpu"):
    x = random_input((3, 160), torch.bfloat16, device)
    weight = random_weight(gemm, 130, 160, device)
    spoilt = [2, 7]
    if weight.storage == "int8":
        weight.scale[spoilt] = math.nan
    elif weight.storage == "nvfp4":
        weight.scale.view(torch.uint8)[2, 0] = 0x7F
        weight.scale.view(torch.uint8)[7, 9] = 0xFF
    else:
        weight.codes.view(torch.uint8)[2, 0] = 0x7F
        weight.codes.view(torch.uint8)[7, 159] = 0xFF
        weight.scale[-1, -1] = math.nan
        spoilt += [128, 129] if weight.storage == "fp8-block" else [129]
    for row in linear(gemm, x, weight):
        found = row.isnan().nonzero().flatten().tolist()
        assert found == spoilt, f"NaN in columns {found}, not {spoilt}"
